"""Pooling."""

import functools
from collections.abc import Sequence
from typing import Any

from ortlab.lowering.builder import Builder
from ortlab.lowering.rules import differentiates, lowers
from ortlab.lowering.tensors import (
    along,
    arange,
    nonzero,
    reshape_like,
    scatter_add,
    transpose_filter,
)
from ortlab.lowering.values import Node, Value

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


@lowers("MaxPool")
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
) -> list[Value]:
    window = _window(auto_pad, ceil_mode, dilations, kernel_shape, pads, strides)
    y, places = g.emit("MaxPool", [x], window, 2)
    if storage_order:
        _, places = g.emit("MaxPool", [g.detach(x)], {**window, "storage_order": 1}, 2)
    return [y, places]


@differentiates("MaxPool", whole_node=True, note="The first of equal values gets the gradient, as in torch.")
def max_pool_gradient(g: Builder, node: Node, dys: list[Value]) -> Value:
    x, places = node.reads[0], node.outputs[1]
    return reshape_like(g, scatter_add(g, [g.Size(x)], places, dys[0] * g.as_float(places >= 0), 0), x)


@lowers("MaxUnpool")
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
        plain = (
            line["auto_pad"] in ("NOTSET", "VALID")
            and not line["ceil_mode"]
            and not any(line.get("pads", ()))
        )
        if plain and dilation == 1 and stride >= kernel:  # No overlap: each input has one output at most.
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
