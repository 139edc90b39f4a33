"""`Session.export_step`: a whole training step as one graph of standard operators."""

import contextlib
import importlib.resources
import string
from collections.abc import Mapping

import numpy as np
import onnx
from onnx import ModelProto, TensorProto, helper, numpy_helper

from ortlab.autodiff import emitting
from ortlab.autodiff.shapes import Type
from ortlab.autodiff.targets import EXPORTED
from ortlab.autodiff.values import FLOAT, INT, Origin, Value
from ortlab.base import files, tables
from ortlab.base.errors import ModelError, NothingToTrainError, UsageError
from ortlab.export import step_state
from ortlab.export.step_state import COUNTS, SEED, STEPS, UPDATES
from ortlab.graph import editing, modes, walking, writing
from ortlab.graph.signature import Array, Port, shape_text
from ortlab.model.tensor import Tensor
from ortlab.model.traced import Traced
from ortlab.optim.base import Optimizer
from ortlab.optim.foreign import Block, Torch
from ortlab.step import formulas
from ortlab.step.compiling import StepGraph, StepSpec
from ortlab.step.state import groups
from ortlab.training.trainer import Trainer

_STATIC = importlib.resources.files("ortlab.export").joinpath("static")


def export(trainer: Trainer, folder: files.PathLike) -> None:
    place, optimizer = files.as_path(folder), trainer.optimizer
    if isinstance(optimizer, Torch):
        raise UsageError(
            f"A graph cannot hold this optimizer: {optimizer.recipe()}. Use a rule from ortlab.optim."
        )
    if trainer.accumulate > 1:
        raise UsageError("An exported step updates the weights every time. Set session.accumulate = 1.")
    with trainer.model.lock:
        trainer.model.catch_up()
        step = _Step(trainer, optimizer.as_rule() if isinstance(optimizer, Block) else optimizer)
        model = step.to_model()
        contents = {
            "step.onnx": model.SerializeToString(),
            "predict.onnx": _prediction(trainer, step.state).SerializeToString(),
            step_state.FILE: step_state.encode(step.state, step.rate),
            "trainer.js": _STATIC.joinpath("trainer.js").read_bytes(),
            "README.md": _readme(model, step.rate).encode(),
        }
    files.make_folder(place)
    with contextlib.ExitStack() as pending:  # Every file is written before any is replaced.
        for name, content in contents.items():
            file = pending.enter_context(files.replacing(place / name))
            file.write(content)
            file.flush()


class _Step:
    """`state` has the present value of all that a step changes. `rate` is the present value of `lr`."""

    def __init__(self, trainer: Trainer, optimizer: Optimizer) -> None:
        model, run = trainer.model, trainer.state
        graph = self._graph = StepGraph(model, StepSpec.of(model, *trainer.usual_loss(), target=EXPORTED))
        if not graph.gradients:
            raise NothingToTrainError(
                "The loss depends on no trainable weight, so there is nothing to export."
            )
        g = self._g = graph.g
        g.tracking, g.origin = False, Origin("optimizer", "optimizer")
        self.state: dict[str, Array] = {}
        self._old: dict[str, Value] = {}
        self._new: dict[str, Value] = {}
        self._lr = g.value(Type(FLOAT, ()))
        for tensor in (*graph.gradients, *graph.statistics):
            self._declare(tensor.name, tensor.array, graph.weights[tensor])
        self._new |= {tensor.name: value for tensor, value in graph.statistics.items()}
        self._update(trainer, optimizer)
        numbers = [*graph.gradients.values(), *(value * 1e-20 for value in self._new.values())]
        finite = ((g.ReduceSum(formulas.squares(g, numbers), keepdims=0) + graph.loss) * 0).equals(0)
        self._new = {name: g.Where(finite, value, self._old[name]) for name, value in self._new.items()}
        self._declare(STEPS, np.array(run.steps + run.steps_elsewhere, np.int64))
        self._declare(UPDATES, np.array(run.optimizer.updates, np.int64))
        self._new |= {name: self._old[name] + g.as_int(finite) for name in (STEPS, UPDATES, COUNTS)}
        self._new[SEED] = self._declare(SEED, np.array(trainer.seed % 2**32, np.int64))

    def _declare(self, name: str, array: Array, value: Value | None = None) -> Value:
        if name in self.state:
            raise ModelError(f"An exported step needs the name '{name}' for its state. Rename that weight.")
        self.state[name] = array
        self._old[name] = value or self._g.value(Type(INT if array.dtype == np.int64 else FLOAT, array.shape))
        return self._old[name]

    def _update(self, trainer: Trainer, optimizer: Optimizer) -> None:
        g, tensors = self._g, list(self._graph.gradients)
        settings, kind = optimizer.settings_for(tensors), trainer.optimizer.state_kind()
        state = trainer.state.optimizer.fitted(
            trainer.optimizer, settings, tensors, lambda t: t.array, settings
        )
        rates, names = optimizer.rates_at(state.updates), sorted(settings)
        self.rate = list(rates.values())[-1] or max(rates.values())
        counts = self._declare(
            COUNTS, np.array([state.updates - state.missed[name] for name in names], np.int64)
        )
        gradients = {tensor.name: value for tensor, value in self._graph.gradients.items()}
        slopes = formulas.clipped(g, gradients, optimizer.clip_norm)
        for (pattern, rule), members in groups(state, settings):
            lr = self._lr if rates[pattern] == self.rate else self._lr * (rates[pattern] / self.rate)
            step = g.as_float(g.Gather(counts, names.index(members[0]))) + 1
            for name in members:
                keys = {moment: step_state.moment_key(name, kind, moment) for moment in state.slots[name]}
                old = {
                    m: self._declare(key, trainer.memory.read(state.slots[name][m]))
                    for m, key in keys.items()
                }
                self._new[name], new = formulas.updated(g, rule, self._old[name], slopes[name], old, lr, step)
                self._new |= {key: new[moment] for moment, key in keys.items()}

    def to_model(self) -> ModelProto:
        graph = self._graph
        targets = (
            ["target"] if len(graph.targets) == 1 else [f"target{at}" for at in range(len(graph.targets))]
        )
        for name in graph.inputs.keys() & {*targets, "lr", "loss"}:
            raise ModelError(
                f"An exported step needs the name '{name}', which an input has. Rename the input."
            )
        named = dict(zip(graph.targets, targets, strict=True)) | {self._lr: "lr"}
        named |= {value: f"state/{name}" for name, value in self._old.items()}
        outputs = {"ortlab~loss": graph.loss} | {f"next/{name}": self._new[name] for name in self.state}
        model = _finished(graph, named, outputs)
        for output, value in zip(model.graph.output[1:], self._old.values(), strict=True):
            output.type.CopyFrom(
                helper.make_tensor_type_proto(value.dtype, [int(str(n)) for n in value.sizes])
            )
        model.graph.node.append(helper.make_node("Identity", ["ortlab~loss"], ["loss"]))
        model.graph.output[0].CopyFrom(helper.make_tensor_value_info("loss", FLOAT, []))
        if model.graph.input[-1].name == writing.SEED:
            del model.graph.input[-1]
            model.graph.initializer.append(numpy_helper.from_array(np.array([0], np.int64), "ortlab~axis"))
            parts = {f"ortlab~{name}": [f"state/{name}", "ortlab~axis"] for name in (SEED, STEPS)}
            ahead = [helper.make_node("Unsqueeze", reads, [name]) for name, reads in parts.items()]
            ahead.append(helper.make_node("Concat", list(parts), [writing.SEED], axis=0))
            editing.replace(model.graph.node, [*ahead, *model.graph.node])
        return model


def _prediction(trainer: Trainer, state: Mapping[str, Array]) -> ModelProto:
    core = trainer.model
    traced = Traced(
        modes.for_inference(core.runnable().skeleton), core.contents, target=EXPORTED._replace(seeded=False)
    )
    named = {
        value: f"state/{tensor.name}" for tensor, value in traced.weights.items() if tensor.name in state
    }
    return _finished(traced, named, {name: traced.scores(name) for name in traced.outputs})


def _finished(traced: Traced, named: Mapping[Value, str], outputs: Mapping[str, Value]) -> ModelProto:
    """The graph, with the model's inputs and the `named` ones. The other weights are stored in it."""
    frozen: dict[Tensor, Value] = {
        tensor: value for tensor, value in traced.weights.items() if value not in named
    }
    model = emitting.to_model(traced.g, [*traced.inputs.values(), *named], outputs)
    graph, renamed = model.graph, {value.name: name for value, name in named.items()}
    read = {name for node in graph.node for name in walking.reads(node)}
    frozen = {tensor: value for tensor, value in frozen.items() if value.name in read}
    if model.ByteSize() + sum(4 * tensor.size for tensor in frozen) > writing.EXTERNAL_ABOVE:
        raise ModelError(
            "The frozen weights take over 2 GB, which is more than one ONNX file, or a browser, holds."
        )
    for tensor, value in frozen.items():
        renamed[value.name] = f"frozen/{tensor.name}"
        graph.initializer.append(numpy_helper.from_array(tensor.array, renamed[value.name]))
    editing.redirect(graph, renamed)
    for entry in graph.input:
        entry.name = renamed.get(entry.name, entry.name)
    for node in (node for body in walking.graphs(graph) for node in body.node):
        if node.domain not in ("", "ai.onnx.ml") or not onnx.defs.has(node.op_type, domain=node.domain):
            raise ModelError(
                f"The node '{node.name.rpartition('#')[0]}' needs {node.op_type} of the domain "
                f"'{node.domain or 'ai.onnx'}' in its {node.doc_string} pass, which has no "
                "form in standard operators."
            )
    return model


def _readme(model: ModelProto, rate: float) -> str:
    ports = [Port.of(entry) for entry in model.graph.input if not entry.name.startswith("state/")]
    lines = [
        f"    {tables.shown(name)}: {TensorProto.DataType.Name(dtype).lower()} {shape_text(shape)}"
        for name, dtype, shape in ports
    ]
    template = string.Template(_STATIC.joinpath("README.md").read_text("utf-8"))
    return template.substitute(inputs="\n".join(lines), rate=f"{rate:g}")
