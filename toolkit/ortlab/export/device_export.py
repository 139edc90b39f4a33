"""`Session.export_artifacts`."""

import base64
import json
from typing import Any

from onnx import ModelProto, helper

from ortlab.autodiff.shapes import Type
from ortlab.autodiff.targets import ON_DEVICE_API
from ortlab.autodiff.values import BOOL
from ortlab.base import files
from ortlab.base.errors import ModelError, UsageError
from ortlab.export import settings
from ortlab.graph import writing
from ortlab.optim.base import Optimizer
from ortlab.optim.foreign import Block
from ortlab.runtime import artifacts
from ortlab.runtime.optimizer import for_device, write_graph
from ortlab.step.compiling import StepGraph, StepSpec
from ortlab.training.trainer import Trainer

METADATA = "ortlab"


def export(trainer: Trainer, folder: files.PathLike, ort_format: bool, nominal_checkpoint: bool) -> None:
    model, optimizer = trainer.model, trainer.optimizer
    optimizer_graph = for_device(_optimizer_graph(optimizer))
    with model.lock:
        terms, forms = trainer.usual_loss()
        spec = StepSpec.of(model, terms, forms, target=ON_DEVICE_API)
        training = StepGraph(model, spec)
        gradients = training.gradients
        if not gradients:
            raise ModelError("The loss depends on no trainable weight, so there is nothing to export.")
        for value in (*training.inputs.values(), *training.weights.values()):
            if value.name.endswith("_grad"):
                raise ModelError(
                    f"The on-device API takes the name '{value.name}' for a gradient's. Rename that tensor."
                )
        # The same nodes as in a session's step, which only commits statistics later and sums no gradients.
        g, loss, name = training.g, training.loss, training.unused("loss")
        with g.tracked(False):
            for tensor, value in training.statistics.items():
                inputs = [training.weights[tensor], value, g.tensor(True)]
                (written,) = g.emit(
                    "com.microsoft::InPlaceAccumulatorV2", inputs, {}, types=[Type(BOOL, (1,))]
                )
                loss = g.Where(g.Reshape(written, []), loss, loss)  # Only what an output needs is run.
        outputs = {name: loss} | {f"{tensor.initializer}_grad": value for tensor, value in gradients.items()}
        training_graph = training.to_model(outputs, training.targets)
        artifacts.add_accumulators(training_graph, {tensor.initializer: tensor.shape for tensor in gradients})

        # The model's outputs keep their names, which `export_model_for_inferencing` asks for.
        evaluation = StepGraph(model, spec._replace(learning=frozenset(), training=False))
        eval_graph = evaluation.to_model({name: evaluation.loss, **evaluation.outputs}, evaluation.targets)
        del eval_graph.graph.output[1:]

        _annotate(eval_graph, _model_notes(trainer))
        rate = optimizer.rates_at(trainer.state.optimizer.updates)["*"]
        _annotate(optimizer_graph, settings.encode(optimizer.replace(lr=rate), "optimizer"))
        artifacts.write(
            folder,
            {
                artifacts.TRAINING: training_graph,
                artifacts.EVAL: eval_graph,
                artifacts.OPTIMIZER: optimizer_graph,
            },
            {tensor.initializer: tensor.array for tensor in gradients},
            {tensor.initializer: tensor.array for tensor in training.weights if tensor not in gradients},
            ort_format,
            nominal_checkpoint,
        )


def _optimizer_graph(optimizer: Optimizer) -> ModelProto:
    if isinstance(optimizer, Block):
        return optimizer.graph(optimizer.clip_norm)
    recipe = (
        "it takes one rate and one decay for all weights" if optimizer.by_pattern() else optimizer.recipe()
    )
    if isinstance(recipe, str):
        raise UsageError(
            f"The on-device API runs one SGD or AdamW node, and cannot run this {type(optimizer).__name__}: "
            f"{recipe}. Use SGD, Adam, AdamW or RMSprop; or session.export_step, which takes any rule."
        )
    return write_graph(recipe, optimizer.clip_norm)


def _model_notes(trainer: Trainer) -> dict[str, Any]:
    """The user's own graph without its weights, so that `from_artifacts` gives that back."""
    contents = trainer.model.contents
    constants = {tensor.initializer: tensor.in_file_type() for tensor in contents.tensors if tensor.embedded}
    return {
        "format": 1,
        "graph": writing.filled(contents.without_floats, constants).SerializeToString(),
        "tensors": [
            [t.name, t.initializer, t.kind, t.reason, list(t.copies.items()), t.embedded]
            for t in contents.tensors
        ],
        "loss": [settings.encode(loss, "loss") for loss in trainer.objective.losses],
    }


def _annotate(model: ModelProto, notes: Any) -> None:
    helper.set_model_props(
        model,
        {METADATA: json.dumps(notes, default=lambda data: {"$base64": base64.b64encode(data).decode()})},
    )


def notes_of(model: ModelProto) -> Any:
    def revive(entry: dict[str, Any]) -> Any:
        return base64.b64decode(entry["$base64"]) if entry.keys() == {"$base64"} else entry

    return next(
        (
            json.loads(entry.value, object_hook=revive)
            for entry in model.metadata_props
            if entry.key == METADATA
        ),
        None,
    )
