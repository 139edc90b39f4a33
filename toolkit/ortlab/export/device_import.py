"""`Session.from_artifacts`."""

from pathlib import Path
from typing import Any

from onnx import ModelProto, helper, numpy_helper

from ortlab.base import files
from ortlab.base.errors import Error, FileError, UsageError
from ortlab.export import kernel_moments, settings, stock_graphs
from ortlab.export.device_export import notes_of
from ortlab.graph import reading
from ortlab.graph.signature import Array, to_float32
from ortlab.model.contents import Contents
from ortlab.model.state import ModelState
from ortlab.model.tensor import Tensor
from ortlab.optim.foreign import Block, rule_of
from ortlab.runtime import artifacts, checkpoints
from ortlab.runtime import optimizer as graphs
from ortlab.step.state import OptimizerState
from ortlab.training.running import new_trainer
from ortlab.training.trainer import Trainer


def load(folder: files.PathLike, given: dict[str, Any]) -> Trainer:
    try:
        return _load(files.as_path(folder), given)
    except Error:
        raise
    except (LookupError, ValueError, AttributeError) as error:
        raise FileError(
            f"The artifacts in '{folder}' are damaged, or do not belong together: {error!r}"
        ) from error


def _load(folder: Path, given: dict[str, Any]) -> Trainer:
    # `generate_artifacts` can put a prefix before each name.
    found = sorted(folder.glob(f"*{artifacts.EVAL}.onnx"), key=lambda path: len(path.name))
    if not found or (len(found) > 1 and found[0].stem != artifacts.EVAL):
        raise FileError(f"'{folder}' must hold one {artifacts.EVAL}.onnx, but holds {len(found)}.")
    prefix = found[0].stem.removesuffix(artifacts.EVAL)
    evaluation = reading.parse_file(found[0])
    checkpoint = checkpoints.read(folder / f"{prefix}{artifacts.CHECKPOINT}")
    values = checkpoint.trainable | checkpoint.frozen
    if (notes := notes_of(evaluation)) is not None:
        if notes["format"] > 1:
            raise FileError(f"The artifacts in '{folder}' are from a newer ortlab. Upgrade ortlab.")
        contents = _own_contents(notes, values)
        if "loss" not in given and (missing := settings.missing_code(notes["loss"])):
            raise UsageError(
                f"These artifacts were made with the Python loss '{missing['loss']}'. Pass it again as loss=."
            )
        loss = given.get("loss") or settings.decode(notes["loss"], {})
    else:
        training = reading.parse_file(folder / f"{prefix}{artifacts.TRAINING}.onnx")
        forward, loss = stock_graphs.take_apart(evaluation, training, values)
        contents = Contents.of(reading.read(forward))
    trainable = [
        tensor
        for tensor in contents.tensors
        if tensor.initializer in checkpoint.trainable and tensor.kind != "buffer"
    ]
    for tensor in trainable:
        tensor.embedded = False
    path = folder / f"{prefix}{artifacts.OPTIMIZER}.onnx"
    optimizer = given.get("optimizer") or read_optimizer(reading.parse_file(path), checkpoint.rate)
    trainer = new_trainer(
        ModelState(contents, [tensor.name for tensor in trainable]),
        **given | {"loss": loss, "optimizer": optimizer},
    )
    trainer.check_patterns(trainer.optimizer)
    if "optimizer" not in given:
        slots = {}
        for tensor in trainable:
            if len(moments := checkpoint.moments.get(tensor.initializer, [])) == len(graphs.MOMENTS):
                first, second = (to_float32(moment).reshape(tensor.shape) for moment in moments)
                recipe = optimizer.recipe()
                scale = recipe.attributes.get("epsilon", 1) if isinstance(recipe, graphs.Recipe) else 1
                slots[tensor.name] = kernel_moments.as_slot(optimizer.state_kind(), first, second, scale)
        state = OptimizerState(optimizer.state_kind(), checkpoint.step, slots, dict.fromkeys(slots, 0))
        trainer.state.optimizer = state
    for name, tensor in trainer.tensors().items():  # A loss may have parameters of its own.
        if name not in trainer.model.by_any_name and name in values:
            tensor.array[...] = values[name]
    return trainer


def _own_contents(notes: Any, values: dict[str, Array]) -> Contents:
    skeleton = reading.parse(notes["graph"], "The graph stored in the artifacts")
    stored, tensors = dict(reading.float_tensors(skeleton)), []
    for name, initializer, kind, reason, copies, embedded in notes["tensors"]:
        proto = stored[initializer]
        array = (numpy_helper.to_array(proto).copy() if embedded else values[initializer]).reshape(
            tuple(proto.dims)
        )
        proto.ClearField("raw_data")
        dtype = helper.tensor_dtype_to_np_dtype(proto.data_type)
        tensors.append(
            Tensor(name, initializer, kind, reason, array.astype(dtype, copy=False), dict(copies), embedded)
        )
        tensors[-1].array = to_float32(array)
    return Contents(skeleton, tensors)


def read_optimizer(model: ModelProto, rate: float | None) -> Any:
    """The kind comes from the graph's one optimizer node. The graph holds no rate; ORT's default is 0.001."""
    if (notes := notes_of(model)) is not None:
        optimizer = settings.decode(notes, {})
        return optimizer if rate is None else optimizer.replace(lr=rate)
    lr = 1e-3 if rate is None else rate
    return rule_of(model, lr) or Block(model, lr)
