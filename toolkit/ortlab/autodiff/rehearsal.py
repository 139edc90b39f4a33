"""What the backward pass would do for each node, at a tenth of the cost of writing it."""

from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from ortlab.autodiff.backward import backward
from ortlab.autodiff.builder import Builder, settings_of
from ortlab.autodiff.dims import Size
from ortlab.autodiff.shapes import Type
from ortlab.autodiff.values import Node, Value


class Rehearsed(NamedTuple):
    """The operators of one node's gradient, and the forward values whose contents they read."""

    ops: list[str]
    kept: list[Value]


def rehearse(g: Builder, nodes: Sequence[Node], outputs: Iterable[Value]) -> dict[Node, Rehearsed]:
    """For each node that a gradient from `outputs` passes. Of alike nodes, only one is worked out."""
    reached, found = {output for output in outputs if output.active}, {}
    alike: dict[Hashable, tuple[list[str], list[int]]] = {}
    g.phase = "backward"
    for node in reversed(list(nodes)):
        present = tuple([output in reached for output in node.outputs])
        if not any(present):
            continue
        reads = node.reads
        reached.update(value for value in reads if value.active)
        own, key = reads + node.outputs, (present, _form(g, node))
        if key in alike:
            ops, places = alike[key]
            found[node] = Rehearsed(ops, [own[at] for at in places])
            continue
        found[node] = ops, kept = _worked_out(g, node, present)
        names = [value.name for value in own]
        if all(value.name in names for value in kept):
            alike[key] = ops, [names.index(value.name) for value in kept]
    return found


def _form(g: Builder, node: Node) -> Hashable:
    """All that a rule can see of a node. Symbols and values count by which of them are the same."""
    if node.rule or node.captures:
        return node
    same: dict[Size | Value, int] = {}
    values = [
        value
        and (
            same.setdefault(value, len(same)),
            value.active,
            value.dtype,
            value.shape
            and tuple(
                [size if type(size) is int else ~same.setdefault(size, len(same)) for size in value.shape]
            ),
            (value.known is not None or value.items is not None) and value,
            value in g.guarded,
        )
        for value in (*node.inputs, *node.outputs)
    ]
    return node.op, node.refusal, settings_of(node.attributes), *values


def _worked_out(g: Builder, node: Node, present: Sequence[bool]) -> Rehearsed:
    seeds = [
        (y, g.value(Type(y.dtype, y.shape))) for y, used in zip(node.outputs, present, strict=True) if used
    ]
    pending = list(backward(g, [node], seeds).gradients.values())
    made, kept = dict[Node, None](), dict[str, Value]()
    while pending:
        if (maker := (value := pending.pop()).node) is None or maker.phase != "backward":
            if value.known is None and all(value is not dy for _, dy in seeds):
                kept[value.name] = value
        elif maker not in made:
            made[maker] = None
            pending += () if maker.op in ("Shape", "Size") else maker.operands
    return Rehearsed([each.op.rpartition("::")[2] for each in reversed(made)], list(kept.values()))
