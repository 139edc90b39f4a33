"""Pooling."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from ortlab.autodiff import shortcuts
from ortlab.autodiff.blocked.layout import channels
from ortlab.autodiff.builder import Builder
from ortlab.autodiff.ops import gpu
from ortlab.autodiff.rules import differentiates, lowers
from ortlab.autodiff.shapes import Type
from ortlab.autodiff.targets import MAX_POOL_GRADIENT
from ortlab.autodiff.tensors import (
    along,
    arange,
    front_padding,
    nonzero,
    positions,
    reshape_like,
    scatter_add,
    transpose_filter,
)
from ortlab.autodiff.values import FLOAT, Node, Value

Ints = Sequence[int]


def _window(
    auto_pad: str, ceil_mode: int, dilations: Ints, kernel_shape: Ints, pads: Ints, strides: Ints
) -> dict[str, Any]:
    lists = {"dilations": dilations, "kernel_shape": kernel_shape, "pads": pads, "strides": strides}
    return {
        "auto_pad": auto_pad,
        "ceil_mode": ceil_mode,
        **{name: list(given) for name, given in lists.items() if given},
    }


def _is_irregular(window: dict[str, Any]) -> bool:
    return bool(window["ceil_mode"]) or window["auto_pad"].startswith("SAME")


def _padding(g: Builder, x: Value, window: dict[str, Any]) -> tuple[Value, dict[str, Any]]:
    """The padding that an irregular window needs, and the same window for an input that has it.

    The runtime miscounts the positions of such a window.
    """
    spatial = len(window["kernel_shape"])
    plain = {name: window.get(name, [1] * spatial) for name in ("kernel_shape", "dilations", "strides")}
    pads = window.get("pads", [0, 0] * spatial)
    before, needed = [], []
    for at, (kernel, dilation, stride) in enumerate(zip(*plain.values(), strict=True)):
        size, extent = g.dim(x, at + 2), (kernel - 1) * dilation + 1
        if window["auto_pad"].startswith("SAME"):
            last = (size - 1) / stride * stride
            total = g.Max(last + extent - size, 0)
            front = front_padding(total, window["auto_pad"])
        else:
            front, back = g.tensor(pads[at]), g.tensor(pads[at + spatial])
            rounding = stride - 1 if window["auto_pad"] == "NOTSET" else 0
            # A window that would start in the padding behind the data is left out.
            last = g.Min(size + front + back - extent + rounding, size + front - 1) / stride * stride
        before.append(front)
        needed.append(last + extent - size - front)
    return g.tensor(before + needed), plain


def _padded(g: Builder, x: Value, pads: Value, filler: Any = None) -> Value:
    return g.Pad(x, pads, filler, range(2, x.rank))


@lowers("MaxPool", always=True)
def max_pool(
    g: Builder,
    x: Value,
    *,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    kernel_shape: Ints,
    pads: Ints = (),
    storage_order: int = 0,
    strides: Ints = (),
) -> Any:
    window = _window(auto_pad, ceil_mode, dilations, kernel_shape, pads, strides)
    if x.dtype != FLOAT or not (g.follows(x) or _is_irregular(window)):
        return NotImplemented
    if g.follows(x) and (before := shortcuts.source(x, "Relu")):
        # The two commute, and after the pooling there is less to rectify. Only ties at 0 have other places.
        form = window | {"storage_order": storage_order}
        return [g.Relu(g.op("MaxPool", before, form, 2)[0]), g.op("MaxPool", [g.detach(x)], form, 2)[1]]
    source, numbers = x, None
    if storage_order:  # Each image is numbered column by column.
        order = [0, 1, *reversed(range(2, x.rank))]
        numbers = g.Transpose(positions(g, g.Transpose(g.detach(x), perm=order)), perm=order)
    if _is_irregular(window):
        needed, window = _padding(g, x, window)
        source, numbers = _padded(g, x, needed, -math.inf), _padded(g, numbers or positions(g, x), needed)
    y, places = g.emit("MaxPool", [source], window, 2)
    if g.target.gpu:
        y = gpu.max_pool(g, source, window)
    elif (
        g.target.block
        and channels(source) >= g.target.block
        and _tiles(window)
        and math.prod(kernel_shape) <= 16
    ):
        y = _max_pool_in_blocks(g, source, window)
    return [y, places if numbers is None else g.Gather(g.Reshape(numbers, [-1]), places)]


def _tiles(window: dict[str, Any]) -> bool:
    """Whether each window begins where the last one ends."""
    abuts = window.get("strides") == window["kernel_shape"] and max(window.get("dilations", [1])) == 1
    return abuts and not any(window.get("pads", ()))


def _max_pool_in_blocks(g: Builder, x: Value, window: dict[str, Any]) -> Value:
    """Comparing each tap with the maximum is several times as fast as the kernel that tells its place."""
    with g.tracked(False):
        (y,) = g.emit("MaxPool", [x], window)
    kind = [Type(FLOAT, x.shape)]
    return g.as_one(lambda: y, [x], lambda dy: g.emit(MAX_POOL_GRADIENT, [dy, x, y], window, types=kind))


@lowers("AveragePool", always=True)
def irregular_average_pool(
    g: Builder,
    x: Value,
    *,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = (),
    kernel_shape: Ints,
    pads: Ints = (),
    strides: Ints = (),
) -> Any:
    window = _window(auto_pad, ceil_mode, dilations, kernel_shape, pads, strides)
    if not _is_irregular(window):
        return NotImplemented
    amounts, window = _padding(g, x, window)
    means = g.AveragePool(_padded(g, x, amounts), **window)
    if count_include_pad and auto_pad != "NOTSET":
        return means
    counted = g.Expand(1.0, [1, 1, *g.dims(x)[2:]])
    if count_include_pad and any(pads):  # As in torch, padding counts, and what hangs over it does not.
        counted, amounts = _padded(g, counted, g.tensor(pads), 1.0), amounts - g.tensor(pads)
    return means / g.AveragePool(_padded(g, counted, amounts), **window)


@lowers("LpPool", always=True)
def irregular_lp_pool(
    g: Builder,
    x: Value,
    *,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    kernel_shape: Ints,
    p: int = 2,
    pads: Ints = (),
    strides: Ints = (),
) -> Any:
    window = _window(auto_pad, ceil_mode, dilations, kernel_shape, pads, strides)
    if not _is_irregular(window):
        return NotImplemented
    needed, window = _padding(g, x, window)
    return g.LpPool(_padded(g, x, needed), p=p, **window)


@differentiates("MaxPool", whole_node=True, note="The first of equal values gets the gradient, as in torch.")
def max_pool_gradient(g: Builder, node: Node, dys: list[Value]) -> Value:
    x, form = node.reads[0], node.attributes
    # For a window that holds only -inf or the lowest float, the runtime gives a place in the channel before.
    places, kernel = g.Max(node.outputs[1], _first_places(g, x, dys[0], form)), form["kernel_shape"]
    if _tiles(form):
        apart = {"kernel_shape": kernel, "strides": kernel}  # No two windows share a place.
        return g.emit("MaxUnpool", [dys[0], places, g.Shape(x)], apart, types=[Type(FLOAT, x.shape)])[0]
    return reshape_like(g, scatter_add(g, [g.Size(x)], places, dys[0], 0), x)


def _first_places(g: Builder, x: Value, y: Value, form: dict[str, Any]) -> Value:
    """The flat index in `x` of each window's first element."""
    spatial = len(form["kernel_shape"])
    strides, dilations = (form.get(name, [1] * spatial) for name in ("strides", "dilations"))
    place, size = g.tensor(0), g.tensor(1)
    for at in range(spatial):
        start = arange(g, g.dim(y, at + 2)) * strides[at] - form.get("pads", [0] * spatial)[at]
        inside = g.Min(g.Max(start, start % dilations[at]), g.dim(x, at + 2) - 1)
        place, size = place * g.dim(x, at + 2) + along(g, inside, at, spatial), size * g.dim(x, at + 2)
    n, c = g.dim(x, 0), g.dim(x, 1)
    return g.Reshape(arange(g, n * c) * size, [n, c, *[1] * spatial], allowzero=1) + place


@lowers("MaxUnpool", always=True)  # The runtime's own writes out of bounds for a bad index.
def max_unpool(
    g: Builder,
    x: Value,
    places: Value,
    shape: Value | None = None,
    *,
    kernel_shape: Ints,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    if shape is None:
        n, c, *sizes = g.dims(x)
        trimmed = [pads[at] + pads[at + len(sizes)] if pads else 0 for at in range(len(sizes))]
        grown = zip(sizes, strides or [1] * len(sizes), kernel_shape, trimmed, strict=True)
        shape = g.tensor(
            [n, c, *((size - 1) * stride + (kernel - trim) for size, stride, kernel, trim in grown)]
        )
    flat = (g.Reshape(part, [-1]) for part in (g.ConstantOfShape(shape), places, x))
    return g.Reshape(g.ScatterElements(*flat), shape)


def _unpool(g: Builder, dy: Value, x: Value, op: str, window: dict[str, Any], **form: int) -> Value:
    """The transpose of a linear pooling, which works on each axis apart."""
    spatial = len(window["kernel_shape"])
    for at in range(spatial):
        line = {
            name: given[at::spatial] if isinstance(given, list) else given for name, given in window.items()
        }
        (kernel,), (dilation,), (stride,) = (
            line.get(name, [1]) for name in ("kernel_shape", "dilations", "strides")
        )
        length = g.dim(x, at + 2)
        if (
            not any(line.get("pads", ())) and dilation == 1 and stride >= kernel
        ):  # No overlap: each input has one output at most.
            place, count = arange(g, length), g.dim(dy, at + 2)
            read = g.as_float((place % stride < kernel) & (place / stride < count))
            share = along(g, read / kernel if op == "AveragePool" else read, at + 2, spatial + 2)
            dy = g.Gather(dy, g.Min(place / stride, count - 1), axis=at + 2) * share
        else:
            apply = functools.partial(_pool_rows, g, op, line | form)
            dy = transpose_filter(g, dy, at + 2, length, (kernel - 1) * dilation + 1, apply)
    return dy


def _pool_rows(g: Builder, op: str, attributes: dict[str, Any], rows: Value) -> Value:
    return g.Squeeze(g.op(op, [g.Unsqueeze(rows, [1])], attributes)[0], [1])


@differentiates("AveragePool")
def average_pool(
    g: Builder,
    dy: Value,
    y: Value,
    x: Value,
    *,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = (),
    kernel_shape: Ints,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    window = _window(auto_pad, ceil_mode, dilations, kernel_shape, pads, strides)
    return _unpool(g, dy, x, "AveragePool", window, count_include_pad=count_include_pad)


@differentiates("LpPool")
def lp_pool(
    g: Builder,
    dy: Value,
    y: Value,
    x: Value,
    *,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    kernel_shape: Ints,
    p: int = 2,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    window = _window(auto_pad, ceil_mode, dilations, kernel_shape, pads, strides)
    spread = _unpool(g, dy / g.Pow(nonzero(g, y), p - 1.0), x, "LpPool", window, p=1)
    return spread * g.Sign(x) * g.Pow(g.Abs(x), p - 1.0)


@differentiates("GlobalAveragePool")
def global_average_pool(g: Builder, dy: Value, y: Value, x: Value) -> Value:
    return g.Expand(dy / g.as_float(g.Size(x) / g.Max(g.Size(y), 1)), g.Shape(x))


@lowers("GlobalMaxPool", note="The first of equal values gets the gradient, as in torch.")
def global_max_pool(g: Builder, x: Value) -> Value:
    rows = g.Reshape(x, [0, 0, -1])
    peaks = g.GatherElements(rows, g.ArgMax(rows, axis=2), axis=2)
    return g.Reshape(peaks, [0, 0] + [1] * (x.rank - 2))


@lowers("GlobalLpPool")
def global_lp_pool(g: Builder, x: Value, *, p: int = 2) -> Value:
    return g.Pow(g.ReduceSum(g.Pow(g.Abs(x), float(p)), range(2, x.rank)), 1 / p)
