"""Gathers and scatters."""

import functools
import math
from typing import Any

from onnx import TensorProto

from ortlab.autodiff.builder import Builder
from ortlab.autodiff.rules import differentiates, lowers
from ortlab.autodiff.tensors import (
    Gradients,
    along,
    arange,
    floats,
    gradient_of_move,
    nonzero,
    positions,
    reshape_like,
    scatter_add,
    zeros_like,
)
from ortlab.autodiff.values import FLOAT, INT, Layer, Unsupported, Value

_INTEGERS = [TensorProto.DataType.Value(f"{sign}INT{bits}") for sign in ("", "U") for bits in (8, 16, 32, 64)]


@differentiates("Gather")
def gather(g: Builder, dy: Value, y: Value, x: Value, indices: Value, *, axis: int = 0) -> Value:
    size = x.sizes[axis]
    if indices.constant is not None and indices.shape == () and isinstance(size, int):  # As in x[0].
        before = int(indices.constant) % size
        sizes, one = g.dims(x), g.tensor(1)
        outer, inner = (
            math.prod(part, start=one) for part in (sizes[: axis % x.rank], sizes[axis % x.rank + 1 :])
        )
        rows = g.Reshape(dy, [outer, 1, inner], allowzero=1)
        dx = reshape_like(g, g.Pad(rows, [0, before, 0, 0, size - 1 - before, 0]), x)
        if size > 1:
            dx.only = Layer(axis % x.rank, before, rows)
        return dx
    return scatter_add(g, g.dims(x), indices, dy, axis)


@differentiates("GatherElements")
def gather_elements(g: Builder, dy: Value, y: Value, x: Value, indices: Value, *, axis: int = 0) -> Value:
    return g.ScatterElements(zeros_like(g, x), indices, dy, axis=axis, reduction="add")


@lowers("GatherND", always=True)  # The runtime takes only 64-bit indices.
def gather_nd_indices(g: Builder, x: Value, indices: Value, *, batch_dims: int = 0) -> list[Value]:
    return g.emit("GatherND", [x, g.as_int(indices)], {"batch_dims": batch_dims})


@differentiates("GatherND")
def gather_nd(g: Builder, dy: Value, y: Value, x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    return gradient_of_move(g, dy, x, lambda places: g.GatherND(places, indices, batch_dims=batch_dims))


@differentiates("Compress")
def compress(
    g: Builder, dy: Value, y: Value, x: Value, condition: Value, *, axis: int | None = None
) -> Value:
    form = {} if axis is None else {"axis": axis}
    return gradient_of_move(g, dy, x, lambda places: g.Compress(places, condition, **form))


@lowers("Unique", note="The first of equal values gets the gradient.")
def unique(g: Builder, x: Value, *, axis: int | None = None, sorted: int = 1) -> list[Value]:
    form = {"sorted": sorted} if axis is None else {"sorted": sorted, "axis": axis}
    _, first, *rest = g.emit("Unique", [g.detach(x)], form, 4)
    first.shape = first.shape or (g.symbols.fresh(),)
    return [g.Gather(g.Reshape(x, [-1]) if axis is None else x, first, axis=axis or 0), first, *rest]


@lowers("OneHot")
def one_hot(g: Builder, indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    hot = g.OneHot(g.as_int(indices), g.as_int(depth), floats(g, 0, 1), axis=axis)
    return g.Where(hot > 0, g.Gather(values, 1), g.Gather(values, 0))


@lowers("ScatterND", always=True)  # The runtime's own loses terms when indices repeat.
def scatter_nd(g: Builder, x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Any:
    if reduction == "none" and not g.follows(x, updates):
        return g.emit("ScatterND", [x, g.as_int(indices), updates], {})
    places = positions(g, x)
    if indices.shape and indices.shape[-1] == 0:  # Each update is the whole tensor.
        places = g.Expand(places, g.Shape(updates))
    else:
        places = g.GatherND(places, indices)
    flat = (g.Reshape(part, [-1]) for part in (x, places, updates))
    return reshape_like(g, g.ScatterElements(*flat, reduction=reduction), x)


@lowers("ScatterElements", always=True)  # The runtime has no mean.
def scatter_mean(
    g: Builder, x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Any:
    if reduction != "mean" or x.dtype not in (FLOAT, *_INTEGERS):
        return NotImplemented
    add = functools.partial(g.ScatterElements, axis=axis, reduction="add")
    if x.dtype == FLOAT:
        return add(x, indices, updates) / add(zeros_like(g, x) + 1, indices, zeros_like(g, updates) + 1)
    wide = x.dtype if x.dtype == TensorProto.UINT64 else INT
    own, new = (g.Cast(each, to=wide) for each in (x, updates))
    counts = add(own * 0 + 1, indices, new * 0 + 1)
    shares = g.GatherElements(counts, indices, axis=axis)
    # Each term is divided first, since their sum may not fit the type. The mean is rounded down.
    rest = add(own - own / counts * counts, indices, new - new / shares * shares)
    return g.Cast(add(own / counts, indices, new / shares) + (rest - rest % counts) / counts, to=x.dtype)


@differentiates("ScatterElements", note="With max or min, ties share the gradient equally.")
def scatter_elements(
    g: Builder,
    dy: Value,
    y: Value,
    x: Value,
    indices: Value,
    updates: Value,
    *,
    axis: int = 0,
    reduction: str = "none",
) -> Gradients:
    def pick(source: Value) -> Value:
        return g.GatherElements(source, indices, axis=axis)

    def put(into: Value, parts: Value, how: str) -> Value:
        return g.ScatterElements(into, indices, parts, axis=axis, reduction=how)

    if reduction == "add":
        return dy, None, pick(dy)
    if reduction == "none":  # Where indices repeat, only the last update stands.
        order = positions(g, updates)
        last = pick(put(g.Expand(0, g.Shape(x)), order, "none")).equals(order)
        return put(dy, zeros_like(g, updates), "none"), None, pick(dy) * g.as_float(last)
    if reduction == "mul":
        zero, factors = g.as_float(updates.equals(0)), nonzero(g, updates)
        other_zeros = pick(put(zeros_like(g, x), zero, "add")) - zero
        others = pick(put(x, factors, "mul")) / factors * g.as_float(other_zeros.equals(0))
        return put(dy, updates, "mul"), None, pick(dy) * others
    if reduction in ("max", "min"):
        own, theirs = g.as_float(x.equals(y)), g.as_float(updates.equals(pick(y)))
        share = dy / put(own, theirs, "add")
        return share * own, None, pick(share) * theirs
    raise Unsupported(f"its reduction is '{reduction}'")


@lowers("TensorScatter", always=True)
def tensor_scatter(
    g: Builder,
    cache: Value,
    update: Value,
    starts: Value | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Value:
    places = along(g, arange(g, g.dim(update, axis)), axis, cache.rank)
    if starts is not None:
        places = places + along(g, starts, 0, cache.rank)
    if mode == "circular":
        places = places % g.dim(cache, axis)
    return g.ScatterElements(cache, g.Expand(places, g.Shape(update)), update, axis=axis)
