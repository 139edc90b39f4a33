"""Turns a torch loss into nodes, for an export. A trace freezes Python's values, so it is put to the test."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, helper

from ortlab.autodiff import emitting, tracing
from ortlab.autodiff.builder import Builder
from ortlab.autodiff.shapes import Type
from ortlab.autodiff.values import Value
from ortlab.base.errors import Error, ModelError, UsageError
from ortlab.graph.signature import Array, inputs_of
from ortlab.losses.base import Values
from ortlab.losses.graphs import ForeignLoss, replay
from ortlab.losses.heads import Head
from ortlab.losses.targets import Form, Target
from ortlab.losses.torch_loss import TorchCall
from ortlab.model.tensor import Tensor
from ortlab.model.traced import Traced
from ortlab.runtime.executable import Executable
from ortlab.torch_export import running

Axes = list[tuple[int, int]]  # Each is an array's place in a list, and one of its axes.
_LARGEST_TRIAL = 1025
_WAY_OUT = (
    "Write it with tensor operations alone (output.shape[0] for len(output), torch.where for if, no loop "
    "over the samples), or as an ortlab.losses.Loss."
)


class TracedTorch(ForeignLoss):
    """`parameters` are the module's, by their names in `graph`."""

    graph: ModelProto
    parameters: dict[str, Tensor]

    def _tensors(self) -> Sequence[Tensor]:
        return list(self.parameters.values())

    def _values(self, traced: Traced, heads: list[Head], targets: list[Value], form: Form) -> Values:
        stored = {name: traced.weights[tensor] for name, tensor in self.parameters.items()}
        each = replay(traced, self.graph, [*(traced.scores(head.name) for head in heads), *targets], stored)
        return Values(each, None, 0 if each.shape else None)


def trace(call: TorchCall, heads: list[Head], tensors: Sequence[Tensor]) -> tuple[TracedTorch, Form]:
    """The same loss as a graph, from its last batch; and the form of its targets."""
    if call.last is None:
        raise UsageError("A torch loss is traced on a batch that it has seen. Take a step first.")
    outputs, target = call.last
    several, axis = isinstance(target, tuple | list), heads[0].sample_axis
    samples = None if axis is None else outputs[0].shape[axis]
    targets = list(target) if several else [] if target is None else [target]
    ragged = isinstance(target, list) and len(target) == samples
    if ragged or not all(isinstance(each, np.ndarray) for each in targets):
        raise ModelError("An exported step takes arrays, but this torch loss has a ragged or named target.")
    torch, count = running.import_torch(), len(outputs)

    class Wrapped(torch.nn.Module):  # type: ignore[name-defined, misc]
        def __init__(self) -> None:
            super().__init__()
            self.function = call.loss.function

        def forward(self, tensors: tuple[Any, ...]) -> Any:
            rest = tensors[count:]
            return call.apply(tensors[:count], rest if several else next(iter(rest), None))

    arrays, groups = [*outputs, *targets], _free_axes(heads, outputs, targets)
    example = arrays
    for group in groups:  # torch takes a size of 1 for a constant.
        example = _resized(example, group, max(example[group[0][0]].shape[group[0][1]], 2))
    graph, bounds = _exported(Wrapped(), example)
    _verify(graph, Wrapped(), _trials(example, groups, bounds))
    parameters = {f"function.{name}": tensor for name, tensor in zip(call.parameters, tensors, strict=True)}
    form = Target((), Form(tuple(output.ndim for output in outputs), ()))
    for at, array in enumerate(targets):
        form = form.with_array(f"target{at}" if several else "target", array)
    return TracedTorch(graph, parameters, scale=call.loss.scale, reduction=call.loss.reduction), form.form


def _free_axes(heads: list[Head], outputs: list[Array], targets: list[Array]) -> list[Axes]:
    """Axes that the graph leaves open, in groups that had one size: the samples, a length, and so on."""
    groups: dict[tuple[bool, int], Axes] = {}
    for at, (head, output) in enumerate(zip(heads, outputs, strict=True)):
        for axis, size in enumerate(output.shape):
            if head.shape is None or not isinstance(head.shape[axis], int):
                groups.setdefault((axis == (head.sample_axis or 0), size), []).append((at, axis))
    for at, target in enumerate(targets, len(outputs)):
        first = (heads[0].sample_axis or 0) if target.shape == outputs[0].shape else 0
        for axis, size in enumerate(target.shape):
            groups.get((axis == first, size), []).append((at, axis))
    return list(groups.values())


def _resized(arrays: list[Array], axes: Axes, size: int) -> list[Array]:
    arrays = list(arrays)
    for at, axis in axes:
        arrays[at] = arrays[at].take(np.arange(size)[::-1], axis, mode="wrap")
    return arrays


def _trials(arrays: list[Array], groups: list[Axes], bounds: set[int]) -> Iterator[list[Array]]:
    yield [arrays[0] * np.float32(0.9), *arrays[1:]]
    for group in groups:
        size = arrays[group[0][0]].shape[group[0][1]]
        for other in sorted({1, size + 1, 2 * size + 1} | bounds):
            yield _resized(arrays, group, other)


def _exported(module: Any, arrays: list[Array]) -> tuple[ModelProto, set[int]]:
    """The graph; and sizes just outside those that the trace is for, as after `if size > 8`."""
    torch = running.import_torch()
    free = tuple(dict.fromkeys(range(array.ndim), torch.export.Dim.AUTO) for array in arrays)
    try:
        with running.exporting("the loss function"):
            given = (tuple(map(torch.tensor, arrays)),)
            program = torch.export.export(module, given, dynamic_shapes=(free,), strict=False)
            graph: ModelProto = running.to_onnx(program).model_proto
    except ModelError as error:
        raise ModelError(f"{error} {_WAY_OUT}") from error
    edges = (edge for span in program.range_constraints.values() for edge in (span.lower - 1, span.upper + 1))
    return graph, {int(edge) for edge in edges if 1 < edge < _LARGEST_TRIAL}


def _verify(graph: ModelProto, module: Any, trials: Iterable[list[Array]]) -> None:
    torch, executable = running.import_torch(), None
    for arrays in trials:
        try:
            with torch.no_grad():
                expected = np.asarray(module(tuple(map(torch.tensor, arrays))))
        except Exception:  # The function itself does not take this size.
            continue
        executable = executable or _opened(graph, arrays)
        try:
            (found,) = executable.call({f"x{at}": np.asarray(a, order="C") for at, a in enumerate(arrays)})
            holds = found.shape == expected.shape and np.allclose(found, expected, 1e-3, 1e-5, equal_nan=True)
        except Error:
            holds = False
        if not holds:
            raise ModelError(
                f"The loss function cannot be exported: traced on one batch, it gives other results than "
                f"torch for an output of shape {list(arrays[0].shape)}. {_WAY_OUT}"
            )


def _opened(graph: ModelProto, arrays: list[Array]) -> Executable:
    """The same nodes as in the export, for inputs of any size."""
    g = Builder()
    inputs = [
        g.value(Type(helper.np_dtype_to_tensor_dtype(array.dtype), (None,) * array.ndim), f"x{at}")
        for at, array in enumerate(arrays)
    ]
    given = {entry.name: value for entry, value in zip(inputs_of(graph.graph), inputs, strict=True)}
    result = tracing.trace(g, graph, given)[graph.graph.output[0].name]
    return Executable(emitting.to_model(g, inputs, {"loss": result}), threads=1)
