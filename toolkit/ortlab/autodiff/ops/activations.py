"""Activation functions."""

import math
from typing import Any

import numpy as np

from ortlab.autodiff.builder import Builder
from ortlab.autodiff.rules import differentiates, lowers
from ortlab.autodiff.tensors import (
    Gradients,
)
from ortlab.autodiff.values import Value

_TANH_GELU = math.sqrt(2 / math.pi)
_LARGEST = float(np.finfo(np.float32).max)


def _either(g: Builder, dy: Value, positive: Value, above: Any, below: Any) -> Value:
    return dy * g.Where(positive, above, below)


@differentiates("Relu")
def relu(g: Builder, dy: Value, y: Value, x: Value) -> Value:
    # 0 at 0, and 1 for any normal float above: three times as fast as a comparison and a cast.
    return dy * g.HardSigmoid(y, alpha=_LARGEST, beta=0.0)


@differentiates("Sigmoid")
def sigmoid(g: Builder, dy: Value, y: Value, x: Value) -> Value:
    return dy * y * (1 - y)


@differentiates("LeakyRelu")
def leaky_relu(g: Builder, dy: Value, y: Value, x: Value, *, alpha: float = 0.01) -> Value:
    return _either(g, dy, x > 0, 1.0, alpha)


@differentiates("PRelu", broadcasts=True)
def prelu(g: Builder, dy: Value, y: Value, x: Value, slope: Value) -> Gradients:
    return _either(g, dy, x > 0, 1.0, slope), dy * g.Min(x, 0.0)


@differentiates("Elu")
def elu(g: Builder, dy: Value, y: Value, x: Value, *, alpha: float = 1.0) -> Value:
    return _either(g, dy, x > 0, 1.0, alpha * g.Exp(g.Min(x, 0.0)))


@differentiates("Celu")
def celu(g: Builder, dy: Value, y: Value, x: Value, *, alpha: float = 1.0) -> Value:
    return dy * g.Exp(g.Min(x, 0.0) / alpha)


@differentiates("Selu")
def selu(
    g: Builder, dy: Value, y: Value, x: Value, *, alpha: float = 1.6732632, gamma: float = 1.050701
) -> Value:
    return gamma * elu(g, dy, y, x, alpha=alpha)


@differentiates("ThresholdedRelu")
def thresholded_relu(g: Builder, dy: Value, y: Value, x: Value, *, alpha: float = 1.0) -> Value:
    return dy * g.as_float(x > alpha)


@differentiates("Shrink")
def shrink(g: Builder, dy: Value, y: Value, x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    return dy * g.as_float(g.Abs(x) > lambd)


@differentiates("HardSigmoid")
def hard_sigmoid(
    g: Builder, dy: Value, y: Value, x: Value, *, alpha: float = 0.2, beta: float = 0.5
) -> Value:
    return dy * (_between_0_and_1(g, y) * alpha)


def _between_0_and_1(g: Builder, y: Value) -> Value:
    """1 or 0, for a `y` that is never beyond them. The steps are faster than comparisons and a cast."""
    return g.HardSigmoid(y, alpha=_LARGEST, beta=0.0) - g.HardSigmoid(y, alpha=2.0**24, beta=1 - 2.0**24)


@lowers("HardSwish")
def hard_swish(g: Builder, x: Value) -> Value:
    with g.tracked(False):
        gate = g.HardSigmoid(x, alpha=1 / 6, beta=0.5)
    return g.as_one(
        lambda: x * gate, [x], lambda dy: [dy * (gate + (gate - 0.5) * _between_0_and_1(g, gate))]
    )


@differentiates("Softplus")
def softplus(g: Builder, dy: Value, y: Value, x: Value) -> Value:
    return dy * g.Exp(x - y)  # The sigmoid. The runtime's own is too coarse far below zero.


@differentiates("Softsign")
def softsign(g: Builder, dy: Value, y: Value, x: Value) -> Value:
    return dy / (1 + g.Abs(x)) / (1 + g.Abs(x))


@lowers("Mish", always=True)  # The runtime's own overflows.
def mish(g: Builder, x: Value) -> Value:
    return x * g.Tanh(g.Softplus(x))


@lowers("Gelu")
def exact_gelu(g: Builder, x: Value, *, approximate: str = "none") -> Any:
    if approximate != "none":
        return NotImplemented
    with g.tracked(False):
        scaled = x * math.sqrt(0.5)
        below = g.HardSigmoid(g.Erf(scaled), alpha=0.5, beta=0.5)

    def backward(dy: Value) -> Gradients:
        return [dy * (below + x * g.Exp(-0.5 * math.log(2 * math.pi) - scaled * scaled))]

    return g.as_one(lambda: x * below, [x], backward)


@differentiates("Gelu")
def tanh_gelu(g: Builder, dy: Value, y: Value, x: Value, *, approximate: str = "tanh") -> Value:
    x = g.Clip(x, -10.0, 10.0)  # The slope is flat out there, and the cube would overflow.
    tanh = g.Tanh(x * (_TANH_GELU + _TANH_GELU * 0.044715 * (x * x)))
    inner = _TANH_GELU + 3 * _TANH_GELU * 0.044715 * (x * x)
    return dy * 0.5 * (1 + tanh + x * (1 - tanh * tanh) * inner)


@differentiates("Clip", broadcasts=True, note="As in torch.clamp, a value on a bound passes its gradient.")
def clip(
    g: Builder, dy: Value, y: Value, x: Value, low: Value | None = None, high: Value | None = None
) -> Gradients:
    raised = x if low is None else g.Max(x, low)
    return (
        dy * g.as_float(y.equals(x)),
        low and (lambda: dy * g.as_float((x < low) & y.equals(low))),
        high and (lambda: dy * g.as_float(raised > high)),
    )


@differentiates("Softmax", note="A fully masked row that the graph itself sets to zero gets a zero gradient.")
def softmax(g: Builder, dy: Value, y: Value, x: Value, *, axis: int = -1) -> Value:
    if y in g.guarded:
        y = g.Where(g.IsNaN(y), 0.0, y)
    return y * (dy - g.ReduceSum(dy * y, [axis]))


def spelled_out_log_softmax(g: Builder, x: Value, *, axis: int = -1) -> Value:
    with g.tracked(False):
        shifted = x - g.ReduceMax(x, [axis])
        y = shifted - g.Log(g.ReduceSum(g.Exp(shifted), [axis]))
    return g.as_one(lambda: y, [x], lambda dy: [log_softmax(g, dy, y, x, axis=axis)])


@lowers("LogSoftmax")
def log_softmax_of_pixels(g: Builder, x: Value, *, axis: int = -1) -> Any:
    """The runtime would transpose twice, and then work on one pixel at a time."""
    inner = g.target.checked and x.shape and axis % x.rank < x.rank - 1
    return spelled_out_log_softmax(g, x, axis=axis) if inner else NotImplemented


@differentiates("LogSoftmax")
def log_softmax(g: Builder, dy: Value, y: Value, x: Value, *, axis: int = -1) -> Value:
    return dy - g.Exp(y) * g.ReduceSum(dy, [axis])
