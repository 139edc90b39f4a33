"""Finds where a step's NaN or infinity came from, and gives advice that fits."""

import contextlib
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ortlab.autodiff import emitting
from ortlab.autodiff.values import FLOAT, Node, Value
from ortlab.base.arrays import Array
from ortlab.base.errors import DivergedError, Error, LoneSampleError, listing
from ortlab.step.compiling import StepGraph, StepSpec
from ortlab.step.objective import Batch
from ortlab.step.programs import TrainingProgram, numbered

if TYPE_CHECKING:
    from ortlab.training.trainer import Trainer

_FINITE, _INFINITE, _NAN = 0, 1, 2
_HUGE = 1e6  # No sound weight, input or target is this large.
_GROWTH = 1000  # Times a weight's first size.
_GO_BACK = "go back with session.reset() or a checkpoint, and then use a lower learning rate or clip_norm"
_DOMAINS = frozenset("Log Sqrt Pow Div Reciprocal Acos Asin Acosh Atanh Mod ReduceLogSum ReduceL2".split())


class _Fault(NamedTuple):
    """A node that made NaN or infinity, what it made, and the float arrays that it read."""

    node: Node
    made: Array
    read: list[Array]
    rows: list[int]


def diverged(trainer: "Trainer", program: TrainingProgram, batch: Batch, loss: float) -> DivergedError:
    """Call under the model's lock. It runs the step again, with a probe on every value."""
    what, tensor = f"the loss is {loss}", None
    if math.isfinite(loss):
        norms = trainer.memory.norms([*program.gradients.values(), *program.statistics.values()])
        tensor = program.changes[int(np.argmax(norms))]
        kind = "new value" if tensor in program.statistics else "gradient"
        what = f"the {kind} of '{tensor.name}' is NaN or overflows"
    faults: list[_Fault] = []
    where = ""
    try:
        graph = StepGraph(trainer.model, StepSpec.of(trainer.model, batch.terms, batch.forms))
        end = graph.loss if tensor is None else (graph.gradients | graph.statistics)[tensor]
        faults = _Search(trainer, graph, batch).faults(end)
        where = "".join(_described(fault, later=at > 0) for at, fault in enumerate(faults))
    except (Error, MemoryError) as error:
        where = f" The search for the node failed: {error}"
    step = f"at step {trainer.state.steps + 1}"
    lone = tensor in program.statistics and trainer.forward.encoder.rows(batch.feeds) == 1
    if lone and faults and faults[-1].node.op == "Div":
        return LoneSampleError(
            f"The BatchNorm '{faults[-1].node.origin.name}' got one value for each channel {step}, "
            "which has no variance. Nothing was changed in this step. Use a batch size of two or more."
        )
    return DivergedError(
        f"Training diverged {step}: {what}.{where} Nothing was changed in this step. "
        f"{_advice(trainer, batch, faults)}"
    )


class _Search:
    def __init__(self, trainer: "Trainer", graph: StepGraph, batch: Batch) -> None:
        self._trainer, self._graph, self._batch = trainer, graph, batch

    def faults(self, end: Value) -> list[_Fault]:
        """The first node on the way to `end` that made NaN, after the one that gave it an infinity, if any.

        It walks back from `end`, since masks and imputers hold infinity and NaN that do no harm.
        """
        nodes = emitting.needed(self._graph.g.nodes, [end])
        states = self._states(nodes, end)
        place = {id(node): at for at, node in enumerate(nodes)}
        makers: dict[int, Value] = {}  # By state, the earliest value so far.
        value: Value | None = end
        while value is not None and value.node is not None and (state := states.get(value, _FINITE)):
            makers[min([state, *makers])] = value
            bad = [each for each in value.node.reads if states.get(each) and each.node is not None]
            value = min(bad, key=lambda each: (-states[each], place[id(each.node)]), default=None)
        found = [makers[state] for state in sorted(makers)]
        if len({each.node.origin for each in found if each.node}) == 1:
            found = found[:1]
        return [self._fault(each) for each in found]

    def _states(self, nodes: Sequence[Node], end: Value) -> dict[Value, int]:
        """Two numbers come back for each value, so that this takes little more memory than the step."""
        g = self._graph.g
        # Only the outputs that are read exist in the runtime's graph.
        read = {value for node in nodes for value in node.reads} | {end}
        values = [each for node in nodes for each in node.outputs if each.dtype == FLOAT and each in read]
        values = [each for each in values if each.container is None and each.constant is None]
        with g.tracked(False):
            counts = [
                g.ReduceSum(g.as_float(test(value)), keepdims=0)
                for value in values
                for test in (g.IsInf, g.IsNaN)
            ]
        found = self._run(counts) if counts else []
        return {
            value: _NAN if nans else _INFINITE if infinite else _FINITE
            for value, infinite, nans in zip(values, found[::2], found[1::2], strict=True)
        }

    def _fault(self, value: Value) -> _Fault:
        assert value.node is not None
        made, *read = self._run([value, *(each for each in value.node.reads if each.dtype == FLOAT)])
        return _Fault(value.node, made, read, self._rows(value, made))

    def _rows(self, value: Value, made: Array) -> list[int]:
        """Empty where no axis is known to hold the samples, as in a weight's gradient."""
        signature, batch = self._trainer.forward.encoder, self._batch
        count, inputs = signature.rows(batch.feeds), self._graph.inputs
        sizes = {own[axis] for name, axis in signature.axes.items() if (own := inputs[name].shape)}
        shape: Sequence[Any] = value.shape or [None] * made.ndim
        axes = [at for at, size in enumerate(shape) if size in sizes]
        if not axes and made.shape[:1] == (count,) and not isinstance(shape[0], int):
            axes = [0] if set(signature.axes.values()) == {0} else []
        if not axes or made.shape[axes[0]] != count:
            return []
        bad = np.isnan(made) if np.isnan(made).any() else np.isinf(made)
        rows = np.flatnonzero(np.moveaxis(bad, axes[0], 0).reshape(count, -1).any(1))
        return sorted((rows if batch.rows is None else batch.rows[rows]).tolist())

    def _run(self, values: list[Value]) -> list[Array]:
        trainer, graph = self._trainer, self._graph
        with trainer.model.lock:  # It brings a device's weights to the host.
            bound = graph.bind(numbered(values), {}, trainer.threads)
            feeds = self._batch.named([each.name for each in graph.targets])
            return list(bound.run(feeds, (trainer.seed, trainer.state.steps)).values())


def _described(fault: _Fault, later: bool) -> str:
    node, made = fault.node, "NaN" if np.isnan(fault.made).any() else "infinity"
    who = "the loss" if node.origin.name == "loss" else f"the node '{node.origin.name}' ({node.origin.op})"
    who = f"the gradient of {who}" if node.phase == "backward" else who
    rows = f" in row{'s' * (len(fault.rows) > 1)} {listing(fault.rows, 8)}" if fault.rows else ""
    if later:
        return f" Then {who} turned that into NaN{rows}."
    source = ""
    with contextlib.suppress(ValueError):  # Nothing that it read is finite.
        finite = np.concatenate([each[np.isfinite(each)] for each in fault.read])
        source = f", from values between {finite.min():.3g} and {finite.max():.3g}"
    return f" The first {made} came from {who}{rows}{source}."


def _advice(trainer: "Trainer", batch: Batch, faults: list[_Fault]) -> str:
    with trainer.model.lock:
        tensors = [each for each in trainer.tensors().values() if each.kind != "constant"]
        sizes = {tensor: _largest(tensor.array) for tensor in tensors}
    for tensor, size in sizes.items():
        first = trainer.first_values.values.get(tensor)
        if not math.isfinite(size) and tensor.kind == "weight":
            way = (
                _GO_BACK
                if first is not None and math.isfinite(_largest(first))
                else "assign it finite values"
            )
            return (
                f"The weight '{tensor.name}' holds NaN or infinity, and no learning rate mends that: {way}."
            )
        if first is not None and tensor.kind == "weight" and size > _GROWTH * max(_largest(first), 1):
            return (
                f"The weights are ruined already: '{tensor.name}' has grown to {size:.3g}. Going on from "
                f"here does not help at any rate: {_GO_BACK}."
            )
    given = [(f"The input '{name}'", array) for name, array in batch.feeds.items()]
    given += [("The target", array) for target in batch.targets for array in target.arrays]
    for name, array in given:
        if (
            isinstance(array, np.ndarray)
            and array.dtype.kind == "f"
            and _largest(array[~np.isnan(array)]) > _HUGE
        ):
            return f"{name} holds values as large as {np.nanmax(np.abs(array)):.3g}. Scale the data."
    if faults and any(np.isnan(each).any() for each in faults[0].read):
        return "It read a missing value (NaN) of the inputs, in a place that the graph does not impute."
    if (
        faults
        and faults[0].node.origin.op in _DOMAINS
        and max(map(_largest, faults[0].read), default=0) < _HUGE
    ):
        return (
            "That operator is not defined, or has no slope, at some of these values. Keep them inside its "
            "domain, in the data or in the graph."
        )
    if not trainer.state.optimizer.updates:
        return (
            "No update has been made yet, so the cause is in the data or the model. Try scaling the inputs."
        )
    return f"Scale the inputs; or, if the loss had been rising, {_GO_BACK}."


def _largest(array: Array) -> float:
    return float(np.maximum(array.max(initial=0), -array.min(initial=0)))
