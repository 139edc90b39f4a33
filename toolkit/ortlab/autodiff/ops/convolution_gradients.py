"""A convolution's two gradients: in blocks, by the training wheel's kernel, or as convolutions themselves."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

from ortlab.autodiff.blocked import layout
from ortlab.autodiff.blocked.convolution import Convolution
from ortlab.autodiff.builder import Builder
from ortlab.autodiff.shapes import Type
from ortlab.autodiff.targets import CONV_GRADIENT, CONV_INPUT_GRADIENT, CONV_WEIGHT_GRADIENT
from ortlab.autodiff.tensors import END, concatenated, either, move_axis, zeros_like
from ortlab.autodiff.values import FLOAT, Value

Form = dict[str, Any]  # A Conv's dilations, group, pads and strides, all spelled out.
_LEAST_CHANNELS, _MOST_TAPS = 16, 25


def input_gradient(g: Builder, dy: Value, x: Value, weight: Value, form: Form) -> Value:
    if (blocked := _blocked(g, dy, x, weight, form)) and blocked.has_input_gradient:
        inputs = [dy, weight, *g.dims(x)[2:]]
        return g.emit(CONV_INPUT_GRADIENT, inputs, form, types=[Type(FLOAT, x.shape)])[0]
    # With groups, and other than two axes, the kernel writes zeros past the end of this gradient.
    if CONV_GRADIENT in g.target.kernels and (form["group"] == 1 or weight.rank == 4):
        return _by_kernel(g, dy, x, weight, form, 0)
    spatial, kernel = weight.rank - 2, [size for size in weight.sizes[2:] if isinstance(size, int)]
    if max(form["strides"]) == 1 and len(kernel) == spatial:
        reach = [(taps - 1) * step for taps, step in zip(kernel, form["dilations"], strict=True)]
        pads = [whole - pad for whole, pad in zip(reach * 2, form["pads"], strict=True)]
        if min(pads) >= 0:
            flipped = g.Slice(weight, [-1] * spatial, [-END] * spatial, range(2, 2 + spatial), [-1] * spatial)
            return _conv(g, dy, _swap_within_groups(g, flipped, form["group"]), form | {"pads": pads})
    (whole,) = g.emit("ConvTranspose", [dy, weight], form | {"pads": [0, 0] * spatial})
    before = form["pads"][:spatial]
    after = [g.dim(x, at + 2) + pad - g.dim(whole, at + 2) for at, pad in enumerate(before)]
    return g.Pad(whole, [*(-pad for pad in before), *after], None, range(2, 2 + spatial))


def weight_gradient(g: Builder, dy: Value, x: Value, weight: Value, form: Form) -> Value:
    """`x` convolved with `dy`, with samples as channels, and with strides and dilations swapped."""
    if (blocked := _blocked(g, dy, x, weight, form)) and blocked.has_weight_gradient:
        return g.emit(CONV_WEIGHT_GRADIENT, [dy, x], form, types=[Type(FLOAT, weight.shape)])[0]
    if CONV_GRADIENT in g.target.kernels:
        return _by_kernel(g, dy, x, weight, form, 1)
    rank, groups = weight.rank, form["group"]
    sizes = [size for size in weight.sizes if isinstance(size, int)]
    if (
        groups == 1
        and len(sizes) == rank
        and sizes[1] >= _LEAST_CHANNELS
        and math.prod(sizes[2:]) <= _MOST_TAPS
    ):
        return _tap_by_tap(g, dy, x, sizes, form)
    swap = [1, 0, *range(2, rank)]
    if groups == 1:
        images = g.Transpose(x, perm=swap)
    else:
        n, channels, *image = (g.dim(x, axis) for axis in range(rank))
        apart = g.Reshape(x, [n, groups, channels / groups, *image], allowzero=1)
        turned = g.Transpose(apart, perm=[2, 1, 0, *range(3, rank + 1)])
        images = g.Reshape(turned, [channels / groups, n * groups, *image], allowzero=1)
    swapped = form | {"strides": form["dilations"], "dilations": form["strides"]}
    taps = _conv(g, images, g.Transpose(dy, perm=swap), swapped)
    if max(form["strides"]) > 1:  # A stride can leave the end of the input unread, which shows as more taps.
        taps = g.Slice(taps, [0] * (rank - 2), g.dims(weight)[2:], range(2, rank))
    return g.Transpose(taps, perm=swap)


def _tap_by_tap(g: Builder, dy: Value, x: Value, shape: list[int], form: Form) -> Value:
    """One matrix product for each tap, over all samples and positions. It keeps the kernel's tiles full."""
    kernel = shape[2:]
    axes, rows = range(1, len(shape) - 1), g.Flatten(g.Transpose(dy, perm=[1, 0, *range(2, len(shape))]))
    image = g.Transpose(x, perm=[0, *range(2, len(shape)), 1])
    image = g.Pad(image, form["pads"], None, axes) if any(form["pads"]) else image
    products = [
        g.Unsqueeze(rows @ g.Flatten(part, axis=-1), [0])
        for part in taps_of(g, image, axes, [g.dim(dy, axis + 1) for axis in axes], kernel, form)
    ]
    return g.Reshape(g.Transpose(concatenated(g, products, 0), perm=[1, 2, 0]), shape)


def taps_of(
    g: Builder, padded: Value, axes: range, sizes: list[Value], kernel: list[int], form: Form
) -> Iterator[Value]:
    """For each tap of a sliding window, what it reads at each of the `sizes` positions."""
    for tap in itertools.product(*map(range, kernel)):
        starts = [at * step for at, step in zip(tap, form["dilations"], strict=True)]
        spans = zip(sizes, form["strides"], starts, strict=True)
        ends = [(size - 1) * stride + start + 1 for size, stride, start in spans]
        yield g.Slice(padded, starts, ends, axes, form["strides"])


def _blocked(g: Builder, dy: Value, x: Value, weight: Value, form: Form) -> Convolution | None:
    found = Convolution.of(g, weight.shape, form)
    return (
        found
        if found and (layout.channels(x), layout.channels(dy)) == (found.inputs, found.filters)
        else None
    )


def _by_kernel(g: Builder, dy: Value, x: Value, weight: Value, form: Form, which: int) -> Value:
    """Of its two outputs, the kernel skips the one that nothing reads. No samples would kill the process."""
    like, types = (x, weight)[which], [Type(FLOAT, x.shape), Type(FLOAT, weight.shape)]
    return either(
        g,
        g.dim(x, 0) > 0,
        lambda: g.emit(CONV_GRADIENT, [dy, x, weight], form, types=types)[which],
        lambda: zeros_like(g, like),
        like.shape,
    )


def _conv(g: Builder, x: Value, weight: Value, form: Form) -> Value:
    return g.emit("Conv", [x, weight], form)[0]


def _swap_within_groups(g: Builder, weight: Value, groups: int) -> Value:
    filters, channels, *kernel = g.dims(weight)
    apart = g.Reshape(weight, [groups, filters / groups, channels, *kernel])
    return g.Reshape(move_axis(g, apart, 1, 2), [channels * groups, filters / groups, *kernel])
