"""Other forms for what a GPU has no kernel for. Each would otherwise send a tensor to the CPU and back."""

import math
from typing import Any

import numpy as np

from ortlab.autodiff.builder import Builder
from ortlab.autodiff.ops.activations import spelled_out_log_softmax
from ortlab.autodiff.ops.convolution_gradients import input_gradient, taps_of
from ortlab.autodiff.rules import on_gpu
from ortlab.autodiff.shapes import Type
from ortlab.autodiff.tensors import concatenated, reshape_like
from ortlab.autodiff.values import FLOAT, Value


@on_gpu("Size")
def size(g: Builder, x: Value) -> Any:
    if x.shape is None:
        return g.ReduceProd(g.Shape(x), keepdims=0)
    return math.prod(g.dims(x), start=g.tensor(1))


@on_gpu("LogSoftmax")
def log_softmax(g: Builder, x: Value, *, axis: int = -1) -> Any:
    """CUDA has this kernel, and for CUDA 12 none for the ReduceMax that spelling it out takes."""
    return spelled_out_log_softmax(g, x, axis=axis) if g.target.gpu == "webgpu" else NotImplemented


@on_gpu("Equal")
def equal(g: Builder, a: Value, b: Value) -> Any:
    return (a >= b) & (a <= b) if g.target.gpu == "cuda" and a.dtype == FLOAT else NotImplemented


@on_gpu("Sum")
def total(g: Builder, first: Value, *others: Value) -> Value:
    return sum(others, first)


@on_gpu("Sign")
def sign(g: Builder, x: Value) -> Any:
    return g.as_float(x > 0) - g.as_float(x < 0) if x.dtype == FLOAT else NotImplemented


def max_pool(g: Builder, x: Value, window: dict[str, Any]) -> Value:
    """The provider does not tell where each maximum lay. So the backward pass compares each tap with it."""
    kernel = window["kernel_shape"]
    spatial, taps = len(kernel), math.prod(kernel)
    form = {name: list(window.get(name) or [1] * spatial) for name in ("strides", "dilations")}
    form |= {"pads": list(window.get("pads") or [0, 0] * spatial)}
    with g.tracked(False):
        (y,) = g.emit("MaxPool", [x], window)

    def backward(dy: Value) -> list[Value]:
        axes, planes = range(2, x.rank), [g.dim(x, 0) * g.dim(x, 1), 1]
        padded = g.Pad(x, form["pads"], float(np.finfo(np.float32).min), axes) if any(form["pads"]) else x
        shares, left = [], dy
        for tap in taps_of(g, padded, axes, g.dims(y)[2:], kernel, form):
            share = left * g.as_float(tap >= y)
            left = left - share  # The first of equal values takes all.
            shares.append(g.Reshape(share, [*planes, *g.dims(y)[2:]], allowzero=1))
        # Picking the taps is a convolution with one 1 in each filter.
        filters = g.constant(np.eye(taps, dtype=np.float32).reshape(taps, 1, *kernel))
        like = g.emit(
            "Reshape", [x, [*planes, *g.dims(x)[2:]]], {}, types=[Type(FLOAT, (None, 1, *x.sizes[2:]))]
        )[0]
        return [
            reshape_like(
                g, input_gradient(g, concatenated(g, shares, 1), like, filters, form | {"group": 1}), x
            )
        ]

    return g.as_one(lambda: y, [x], backward)
