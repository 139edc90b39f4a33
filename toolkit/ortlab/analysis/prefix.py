"""Finds the first part of a graph that gives the same for a sample in any batch, and at any step."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from onnx import TensorProto

from ortlab.analysis.axis_flow import AxisFlow
from ortlab.analysis.subscripts import BATCH
from ortlab.autodiff import rules
from ortlab.autodiff.dims import Symbol
from ortlab.autodiff.emitting import needed
from ortlab.autodiff.values import Body, Node, Value

_NUMBERS = frozenset(range(TensorProto.FLOAT, TensorProto.UINT64 + 1)) - {TensorProto.STRING}


class Prefix(NamedTuple):
    """`results` are what the rest of the graph reads of `nodes`, each with the axis of its samples."""

    nodes: list[Node]
    results: dict[Value, int]


def find(
    nodes: Sequence[Node],
    outputs: Sequence[Value],
    inputs: Sequence[Value],
    changing: Collection[Value],
    batch: Symbol,
) -> Prefix:
    """The samples lie along axis 0 of `inputs`, of size `batch`. `changing` values differ between steps."""
    nodes, flow = needed(nodes, outputs), AxisFlow(outputs[0].g.symbols)
    for value in inputs:
        if value.shape and value.shape[0] is batch:
            flow.follow(BATCH, value, 0)
    flow.start(inputs)
    late, from_data = {value.name for value in changing}, {value.name for value in inputs}
    axes = dict[str, int]()  # Of the values that could be kept for each sample.
    for node in nodes:
        reads, made = {value.name for value in node.operands}, [value.name for value in node.outputs]
        if not (reads.isdisjoint(late) and _repeats(node) and flow.keeps_apart(node)):
            late.update(made)
        # Work on frozen weights and on sizes is left to whichever part needs it.
        elif not reads.isdisjoint(from_data) and node.op not in ("Shape", "Size"):
            from_data.update(made)
            for value in node.outputs:
                place = flow.places(value).get(BATCH)
                if place is not None and place.outer == 1 and value.dtype in _NUMBERS:
                    axes[value.name] = place.axis
    read = [*(value for node in needed(nodes, outputs, axes) for value in node.operands), *outputs]
    results = {value.name: value for value in read if value.name in axes}
    return Prefix(needed(nodes, results.values()), {value: axes[name] for name, value in results.items()})


def _repeats(node: Node) -> bool:
    """Nothing is known of a custom operator, and a body may hold anything."""
    has_body = any(isinstance(value, Body) for value in node.attributes.values())
    return node.phase == "forward" and node.op not in rules.RANDOM and "::" not in node.op and not has_body
