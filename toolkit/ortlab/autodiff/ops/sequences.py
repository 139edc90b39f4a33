"""Sequences whose items are known while the graph is built. They dissolve into those items."""

from collections.abc import Sequence

from ortlab.autodiff.builder import Builder
from ortlab.autodiff.rules import lowers
from ortlab.autodiff.tensors import (
    narrow,
    stack,
)
from ortlab.autodiff.values import FLOAT, Unsupported, Value

_NOTE = "The length of the sequence and the position must be constants."


def _holding(g: Builder, items: Sequence[Value]) -> Value:
    (sequence,) = g.emit("SequenceConstruct", items, {}) if items else g.emit("SequenceEmpty", [], {})
    sequence.items = list(items)
    return sequence


def _items(sequence: Value) -> list[Value]:
    if sequence.items is None:
        raise Unsupported("the length of its sequence is not known before the run")
    return list(sequence.items)


@lowers("SequenceConstruct", always=True, note=_NOTE)
def construct(g: Builder, *items: Value) -> Value:
    return _holding(g, items)


@lowers("SequenceEmpty", always=True, note=_NOTE)
def empty(g: Builder, *, dtype: int = FLOAT) -> Value:
    (sequence,) = g.emit("SequenceEmpty", [], {"dtype": dtype})
    sequence.items = []
    return sequence


@lowers("SequenceAt", always=True, note=_NOTE)
def item(g: Builder, sequence: Value, position: Value) -> Value:
    source = sequence.node
    if sequence.items is None and source and source.op == "SplitToSequence" and source.reads[1:]:
        x, size = source.reads
        if size.shape == () and position.ints("position")[0] >= 0:  # Equal parts of a free axis.
            start = g.as_int(size) * position.ints("position")[0]
            return narrow(g, x, source.attributes.get("axis", 0), start, start + g.as_int(size))
    return _items(sequence)[position.ints("position")[0]]


@lowers("SequenceInsert", always=True, note=_NOTE)
def insert(g: Builder, sequence: Value, tensor: Value, position: Value | None = None) -> Value:
    items = _items(sequence)
    items.insert(position.ints("position")[0] if position else len(items), tensor)
    return _holding(g, items)


@lowers("SequenceErase", always=True, note=_NOTE)
def erase(g: Builder, sequence: Value, position: Value | None = None) -> Value:
    items = _items(sequence)
    gone = items.pop(position.ints("position")[0] if position else -1)
    return _holding(g, items) if items else empty(g, dtype=gone.dtype)


@lowers("SequenceLength", always=True, note=_NOTE)
def length(g: Builder, sequence: Value) -> Value:
    return g.tensor(len(_items(sequence)))


@lowers("ConcatFromSequence", always=True, note=_NOTE)
def join(g: Builder, sequence: Value, *, axis: int, new_axis: int = 0) -> Value:
    return stack(g, _items(sequence), axis) if new_axis else g.Concat(*_items(sequence), axis=axis)


@lowers("SplitToSequence", always=True, note=_NOTE)
def split(g: Builder, x: Value, sizes: Value | None = None, *, axis: int = 0, keepdims: int = 1) -> Value:
    if sizes is not None and sizes.rank == 1 and isinstance(count := sizes.sizes[0], int):
        return _holding(g, g.op("Split", [x, g.as_int(sizes)], {"axis": axis}, count))
    (total,), (step,) = g.dim(x, axis).ints("length"), sizes.ints("split") if sizes else [1]
    lengths = [min(step, total - start) for start in range(0, total, step)]
    parts = g.op("Split", [x, lengths], {"axis": axis}, len(lengths))
    return _holding(g, parts if sizes or keepdims else [g.Squeeze(part, [axis]) for part in parts])
