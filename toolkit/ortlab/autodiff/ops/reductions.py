"""Sums, extremes and norms over axes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ortlab.autodiff.builder import Builder
from ortlab.autodiff.ops.scan import scan
from ortlab.autodiff.rules import differentiates, lowers
from ortlab.autodiff.tensors import (
    flip,
    move_axis,
    nonzero,
    zeros_like,
)
from ortlab.autodiff.values import Node, Unsupported, Value


def _spread(g: Builder, reduced: Value, axes: Value | None, keepdims: int) -> Value:
    """`reduced`, shaped to broadcast against the input of the reduction."""
    if keepdims or axes is None or axes.shape == (0,):
        return reduced
    if axes.shape is None or not all(isinstance(size, int) for size in axes.shape):
        raise Unsupported("the number of its axes is computed at run time")
    return g.Unsqueeze(reduced, axes)


@differentiates("ReduceSum")
def total(
    g: Builder,
    dy: Value,
    y: Value,
    x: Value,
    axes: Value | None = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Value:
    return g.Expand(_spread(g, dy, axes, keepdims), g.Shape(x))


@differentiates("ReduceMean")
def mean(
    g: Builder,
    dy: Value,
    y: Value,
    x: Value,
    axes: Value | None = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Value:
    count = g.as_float(g.Size(x) / g.Max(g.Size(y), 1))
    return total(g, dy / count, y, x, axes, keepdims=keepdims)


@differentiates("ReduceMax", "ReduceMin", note="Ties share the gradient equally.")
def extreme(
    g: Builder,
    dy: Value,
    y: Value,
    x: Value,
    axes: Value | None = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Value:
    wins = g.as_float(x.equals(_spread(g, y, axes, keepdims)))
    ties = g.ReduceSum(wins, axes, noop_with_empty_axes=noop_with_empty_axes)
    return wins * (_spread(g, dy, axes, keepdims) / g.Max(ties, 1.0))


@differentiates("ReduceProd")
def product(
    g: Builder,
    dy: Value,
    y: Value,
    x: Value,
    axes: Value | None = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Value:
    zero, factors = g.as_float(x.equals(0)), nonzero(g, x)
    other_zeros = g.ReduceSum(zero, axes, noop_with_empty_axes=noop_with_empty_axes) - zero
    others = g.ReduceProd(factors, axes, noop_with_empty_axes=noop_with_empty_axes) / factors
    return _spread(g, dy, axes, keepdims) * others * g.as_float(other_zeros.equals(0))


def _summing(
    op: str, before: Callable[[Builder, Value], Value], after: Callable[[Builder, Value], Value]
) -> None:
    @lowers(op, always=True)  # With no axes to sum over, the runtime skips the other steps too.
    def rule(
        g: Builder, x: Value, axes: Value | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Any:
        if not noop_with_empty_axes and not g.follows(x):
            return NotImplemented
        if noop_with_empty_axes and axes is None:
            return after(g, before(g, x))
        return after(
            g, g.ReduceSum(before(g, x), axes, keepdims=keepdims, noop_with_empty_axes=noop_with_empty_axes)
        )


_summing("ReduceL1", lambda g, x: g.Abs(x), lambda g, y: y)
_summing("ReduceL2", lambda g, x: x * x, lambda g, y: g.Sqrt(y))
_summing("ReduceLogSum", lambda g, x: x, lambda g, y: g.Log(y))
_summing("ReduceSumSquare", lambda g, x: x * x, lambda g, y: y)


@lowers("ReduceLogSumExp")
def log_sum_exp(
    g: Builder, x: Value, axes: Value | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Value:
    form = {"keepdims": keepdims, "noop_with_empty_axes": noop_with_empty_axes}
    peak = g.Max(g.ReduceMax(g.detach(x), axes, **form), float(np.finfo(np.float32).min))
    return peak + g.Log(g.ReduceSum(g.Exp(x - _spread(g, peak, axes, keepdims)), axes, **form))


@differentiates("CumSum")
def running_sum(
    g: Builder, dy: Value, y: Value, x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0
) -> Value:
    return g.CumSum(dy, axis, exclusive=exclusive, reverse=int(not reverse))


@lowers("CumProd", always=True, note="The axis must be a constant.")
def running_product(g: Builder, x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
    def step(so_far: Value, factor: Value) -> list[Value]:
        return [so_far * factor, so_far if exclusive else so_far * factor]

    (at,) = axis.ints("axis")
    rows = move_axis(g, x, at, 0)
    ones = g.Expand(g.Cast(1, to=x.dtype), g.dims(rows)[1:])
    (products,) = scan(g, step, [ones], [flip(g, rows) if reverse else rows]).stacked
    return move_axis(g, flip(g, products) if reverse else products, 0, at)


@differentiates("TopK", whole_node=True)
def top_k(g: Builder, node: Node, dys: list[Value]) -> Value:
    axis = node.attributes.get("axis", -1)
    return g.ScatterElements(zeros_like(g, node.reads[0]), node.outputs[1], dys[0], axis=axis)
