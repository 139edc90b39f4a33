"""Operators that reshape, join, cut and repeat."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ortlab.autodiff.builder import Builder
from ortlab.autodiff.rules import differentiates, lowers
from ortlab.autodiff.tensors import (
    Gradients,
    clamp,
    gradient_of_move,
    reshape_like,
    zeros_like,
)
from ortlab.autodiff.values import Node, Unsupported, Value


@differentiates("Reshape", "Flatten", "Squeeze", "Unsqueeze")
def reshape(
    g: Builder, dy: Value, y: Value, x: Value, how: Value | None = None, *, axis: int = 1, allowzero: int = 0
) -> Value:
    return reshape_like(g, dy, x)


@differentiates("Transpose")
def transpose(g: Builder, dy: Value, y: Value, x: Value, *, perm: Sequence[int] = ()) -> Value:
    return g.Transpose(dy, perm=np.argsort(perm).tolist())


@differentiates("Expand", broadcasts=True)
def expand(g: Builder, dy: Value, y: Value, x: Value, shape: Value) -> Value:
    return dy


@differentiates("Tile")
def tile(g: Builder, dy: Value, y: Value, x: Value, repeats: Value) -> Value:
    pairs = [size for at, own in enumerate(g.dims(x)) for size in (g.Gather(repeats, at), own)]
    return (
        g.ReduceSum(g.Reshape(dy, pairs, allowzero=1), range(0, 2 * x.rank, 2), keepdims=0) if pairs else dy
    )


@differentiates("Concat")
def concat(g: Builder, dy: Value, y: Value, *parts: Value, axis: int) -> Gradients:
    return g.op("Split", [dy, [g.dim(part, axis) for part in parts]], {"axis": axis}, len(parts))


@differentiates("Split", whole_node=True)
def split(g: Builder, node: Node, dys: list[Value | None]) -> Value:
    parts = [dy or zeros_like(g, y) for dy, y in zip(dys, node.outputs, strict=True)]
    return g.Concat(*parts, axis=node.attributes.get("axis", 0))


@differentiates("Slice")
def cut(
    g: Builder,
    dy: Value,
    y: Value,
    x: Value,
    starts: Value,
    ends: Value,
    axes: Value | None = None,
    steps: Value | None = None,
) -> Value:
    count = starts.shape[0] if starts.shape else None
    unit_steps = steps is None or (steps.constant is not None and (steps.constant == 1).all())
    if not unit_steps or not isinstance(count, int):
        return gradient_of_move(g, dy, x, lambda indices: g.Slice(indices, starts, ends, axes, steps))
    axes = g.as_int(axes or g.tensor(range(count)))
    starts, sizes = g.as_int(starts), g.Gather(g.Shape(x), axes)
    before = clamp(g, g.Where(starts < 0, g.Min(starts, 0) + sizes, starts), 0, sizes)
    after = sizes - before - g.Gather(g.Shape(y), axes)
    return g.Pad(dy, g.Concat(before, after, axis=0), None, axes)


@lowers("Pad")
def pad(
    g: Builder,
    x: Value,
    pads: Value,
    filler: Value | None = None,
    axes: Value | None = None,
    *,
    mode: str = "constant",
) -> Any:
    if mode == "constant":
        return NotImplemented
    padded = axes.ints("list of axes") if axes else range(x.rank)
    for at, axis in enumerate(padded):
        before, after = g.Gather(pads, at), g.Gather(pads, at + len(padded))
        if any(side.constant is None or side.constant.any() for side in (before, after)):
            x = g.Gather(x, _sources(g, g.dim(x, axis), before, after, mode), axis=axis)
    return x


def _sources(g: Builder, size: Value, before: Value, after: Value, mode: str) -> Value:
    """The input position that each output position copies. Negative pads crop first."""
    first, kept = g.Max(-before, 0), size + g.Min(before, 0) + g.Min(after, 0)
    place = g.Range(-g.Max(before, 0), kept + g.Max(after, 0), 1)
    if mode == "edge":
        return first + clamp(g, place, 0, kept - 1)
    if mode == "wrap":
        return first + place % g.Max(kept, 1)
    if mode == "reflect":
        period = g.Max(2 * (kept - 1), 1)
        return first + g.Min(place % period, period - place % period)
    raise Unsupported(f"its mode is '{mode}'")


@differentiates("Pad")
def pad_gradient(
    g: Builder,
    dy: Value,
    y: Value,
    x: Value,
    pads: Value,
    filler: Value | None = None,
    axes: Value | None = None,
    *,
    mode: str = "constant",
) -> Gradients:
    return (
        lambda: g.Pad(dy, -pads, None, axes),
        None,
        filler
        and (lambda: reshape_like(g, g.ReduceSum(dy * g.Pad(zeros_like(g, x), pads, 1.0, axes)), filler)),
    )


@differentiates("Trilu")
def triangle(g: Builder, dy: Value, y: Value, x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    return g.Trilu(dy, k, upper=upper)


@lowers("ReverseSequence", always=True)  # For a length of 0, the runtime returns zeros.
def reverse_any_sequence(
    g: Builder, x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0
) -> list[Value]:
    lengths = lengths + g.as_int(lengths.equals(0))
    return g.emit("ReverseSequence", [x, lengths], {"batch_axis": batch_axis, "time_axis": time_axis})


@differentiates("ReverseSequence")
def reverse_sequence(
    g: Builder, dy: Value, y: Value, x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0
) -> Value:
    return g.ReverseSequence(dy, lengths, batch_axis=batch_axis, time_axis=time_axis)


@differentiates("DepthToSpace")
def depth_to_space(g: Builder, dy: Value, y: Value, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    return space_to_depth(g, dy, blocksize=blocksize, mode=mode)


@lowers("SpaceToDepth", always=True)  # The runtime has no `mode`.
def space_to_depth(g: Builder, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    n, c, h, w = g.dims(x)
    blocks = g.Reshape(x, [n, c, h / blocksize, blocksize, w / blocksize, blocksize])
    order = [0, 3, 5, 1, 2, 4] if mode == "DCR" else [0, 1, 3, 5, 2, 4]
    return g.Reshape(g.Transpose(blocks, perm=order), [n, c * blocksize**2, h / blocksize, w / blocksize])
