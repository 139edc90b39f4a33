"""Convolutions."""

import functools
from collections.abc import Sequence
from typing import Any

from ortlab.autodiff.builder import Builder
from ortlab.autodiff.ops.convolution_gradients import input_gradient, weight_gradient
from ortlab.autodiff.ops.patches import Patches, may_pay
from ortlab.autodiff.rules import differentiates, lowers
from ortlab.autodiff.tensors import (
    Gradients,
    along,
    arange,
    front_padding,
    per_channel,
    reshape_like,
)
from ortlab.autodiff.values import Unsupported, Value

Ints = Sequence[int]


def _extents(g: Builder, weight: Value, dilations: Ints) -> list[Value]:
    kernel = g.dims(weight)[2:]
    return [(size - 1) * step + 1 for size, step in zip(kernel, dilations or [1] * len(kernel), strict=True)]


def _form(weight: Value, dilations: Ints, group: int, strides: Ints, pads: Ints = ()) -> dict[str, Any]:
    ones = [1] * (weight.rank - 2)
    return {
        "dilations": list(dilations or ones),
        "group": group,
        "strides": list(strides or ones),
        "pads": list(pads or [0, 0] * len(ones)),
    }


@lowers("Conv", always=True)  # The runtime has no SAME padding with dilations.
def conv(
    g: Builder,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Any:
    if auto_pad == "NOTSET":
        if not g.follows(x, weight, bias) and not (g.tuned and g.tracking and weight.shape):
            return NotImplemented
        return _tuned_conv(g, x, weight, bias, _form(weight, dilations, group, strides, pads))
    form = _form(weight, dilations, group, strides)
    if auto_pad == "VALID":
        return g.Conv(x, weight, bias, **form)
    sizes = [g.dim(x, axis) for axis in range(2, weight.rank)]
    totals = [
        g.Max((size - 1) / stride * stride + extent - size, 0)
        for size, stride, extent in zip(sizes, form["strides"], _extents(g, weight, dilations), strict=True)
    ]
    before = [front_padding(total, auto_pad) for total in totals]
    amounts = g.tensor([*before, *(total - front for total, front in zip(totals, before, strict=True))])
    if amounts.constant is None:
        return g.Conv(g.Pad(x, amounts, None, range(2, weight.rank)), weight, bias, **form)
    return g.Conv(x, weight, bias, **{**form, "pads": amounts.ints("padding")})


def _tuned_conv(g: Builder, x: Value, weight: Value, bias: Value | None, form: dict[str, Any]) -> Value:
    with g.tracked(False):
        (usual,) = g.emit("Conv", [x, weight, bias], form)
        patches = Patches(g, x, weight, form) if may_pay(x, weight, form) else None

    def forward() -> Value:
        if patches is None:
            return usual
        y = patches.either(
            usual, lambda: patches.forward(bias), lambda: g.emit("Conv", [x, weight, bias], form)[0]
        )
        y.shape = usual.shape
        return y

    def backward(dy: Value) -> Gradients:
        dx, dw = (
            functools.partial(each, g, dy, x, weight, form) for each in (input_gradient, weight_gradient)
        )
        return (
            lambda: patches.either(x, lambda: patches.input_gradient(dy), dx) if patches else dx(),
            lambda: patches.either(weight, lambda: patches.weight_gradient(dy), dw) if patches else dw(),
            lambda: per_channel(g, g.ReduceSum, dy, weight.rank),
        )

    return g.as_one(forward, [x, weight, bias] if bias else [x, weight], backward)


@lowers("ConvTranspose")
def conv_transpose(
    g: Builder,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    """The whole transposed convolution, and then the window of it that the attributes ask for."""
    form, spatial = _form(weight, dilations, group, strides), weight.rank - 2
    (y,) = g.emit("ConvTranspose", [x, weight], form)
    before, after = [], []
    for at in range(spatial):
        extra = output_padding[at] if output_padding else 0
        if output_shape or auto_pad.startswith("SAME"):
            wanted = output_shape[at - spatial] if output_shape else g.dim(x, at + 2) * form["strides"][at]
            total = g.dim(y, at + 2) + extra - wanted
            front = front_padding(g.Max(total, 0), auto_pad)
            back = total - front
        else:
            front, back = (g.tensor(pads[at + side] if pads else 0) for side in (0, spatial))
        before.append(-front)
        after.append(extra - back)
    amounts = g.tensor(before + after)
    if amounts.constant is None or amounts.constant.any():
        y = g.Pad(y, amounts, None, range(2, weight.rank))
    return y if bias is None else y + along(g, bias, 1, weight.rank)


@differentiates("ConvTranspose")
def conv_transpose_gradient(
    g: Builder,
    dy: Value,
    y: Value,
    x: Value,
    weight: Value,
    *,
    dilations: Ints,
    group: int,
    pads: Ints,
    strides: Ints,
) -> Gradients:
    form = _form(weight, dilations, group, strides)
    return lambda: g.Conv(dy, weight, **form), lambda: weight_gradient(g, x, dy, weight, form)


@differentiates("Col2Im")
def col2im(
    g: Builder,
    dy: Value,
    y: Value,
    x: Value,
    image: Value,
    block: Value,
    *,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    (spatial,) = image.sizes
    if not isinstance(spatial, int):
        raise Unsupported("the rank of its image is unknown")
    columns = g.Pad(dy, pads, None, range(2, 2 + spatial)) if any(pads) else dy
    for at in reversed(range(spatial)):
        taps = arange(g, g.Gather(block, at)) * (dilations[at] if dilations else 1)
        starts = g.Range(0, g.dim(columns, at + 2) - g.Gather(taps, -1), strides[at] if strides else 1)
        columns = g.Gather(columns, g.Unsqueeze(taps, [1]) + starts, axis=at + 2)
    rank = 2 + 2 * spatial
    return reshape_like(g, g.Transpose(columns, perm=[0, 1, *range(2, rank, 2), *range(3, rank, 2)]), x)
