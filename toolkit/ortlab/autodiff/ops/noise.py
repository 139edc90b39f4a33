"""Dropout and random numbers.

Dropout is the only operator whose seed the runtime lets a caller set between runs. So all other
noise is a hash of a key that a Dropout draws, and one seed repeats a whole step.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from ortlab.autodiff.builder import Builder
from ortlab.autodiff.rules import differentiates, lowers
from ortlab.autodiff.tensors import (
    positions,
)
from ortlab.autodiff.values import FLOAT, Node, Value

_NOTE = "Follows the session's seed, not the node's."
_MASK = 2**32 - 1


@lowers("Dropout", always=True, note=_NOTE)
def dropout(
    g: Builder, x: Value, ratio: Value | None = None, training: Value | None = None, *, seed: int = 0
) -> list[Value]:
    ratio = ratio or g.tensor(0.5)
    if training is None or any(
        value.constant is not None and not value.constant.any() for value in (training, ratio)
    ):
        return [x, g.Expand(True, g.Shape(x))]
    if ratio.constant is not None and training.constant is not None and ratio.constant.item() == 1:
        return [x * 0, g.Expand(False, g.Shape(x))]
    if g.fixed_noise:
        rate = ratio * g.as_float(training)
        kept = _uniform(g, g.Shape(x)) > rate
        return [x * g.as_float(kept) / (1 - rate), kept]
    return g.emit("Dropout", [x, ratio, training], {}, 2)


@differentiates("Dropout", whole_node=True)
def dropout_gradient(g: Builder, node: Node, dys: list[Value]) -> Value:
    _, ratio, training = node.reads
    return dys[0] * g.as_float(node.outputs[1]) * g.Reshape(g.Where(training, 1 / (1 - ratio), 1.0), [])


def _uniform(g: Builder, shape: Any) -> Value:
    """Numbers strictly between 0 and 1."""
    _, bits = g.emit("Dropout", [np.ones((2, 32), np.float32), 0.5, True], {}, 2)
    keys = g.ReduceSum(g.as_int(bits) * g.constant(2 ** np.arange(32)), [1], keepdims=0)
    g.draws += 1
    if g.fixed_noise:
        keys = g.constant(np.random.default_rng(g.draws).integers(_MASK, size=2))
    state = positions(g, g.ConstantOfShape(shape))
    for turn in range(4):  # Kept to 32 bits, so that no product overflows.
        state = g.BitwiseXor(state, g.Gather(keys, turn % 2))
        state = g.BitwiseAnd(g.BitwiseXor(state, state / 2**16) * 0x45D9F3B, _MASK)
    return (g.as_float(state / 2**9) + 0.5) / 2**23


@lowers("RandomUniform", "RandomUniformLike", always=True, note=_NOTE)
def uniform(
    g: Builder,
    like: Value | None = None,
    *,
    dtype: int = FLOAT,
    high: float = 1.0,
    low: float = 0.0,
    seed: float = 0,
    shape: Sequence[int] = (),
) -> Value:
    return low + (high - low) * _uniform(g, g.Shape(like) if like else list(shape))


@lowers("RandomNormal", "RandomNormalLike", always=True, note=_NOTE)
def normal(
    g: Builder,
    like: Value | None = None,
    *,
    dtype: int = FLOAT,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float = 0,
    shape: Sequence[int] = (),
) -> Value:
    radius, angle = (_uniform(g, g.Shape(like) if like else list(shape)) for _ in range(2))
    return mean + scale * g.Sqrt(-2 * g.Log(radius)) * g.Cos(2 * math.pi * angle)


@lowers("Bernoulli", always=True, note=_NOTE)
def bernoulli(g: Builder, chance: Value, *, dtype: int = FLOAT, seed: float = 0) -> Value:
    return g.Cast(_uniform(g, g.Shape(chance)) < chance, to=dtype)


@lowers("Multinomial", always=True, note=_NOTE)
def multinomial(
    g: Builder, logits: Value, *, dtype: int = onnx.TensorProto.INT32, sample_size: int = 1, seed: float = 0
) -> Value:
    gumbel = -g.Log(-g.Log(_uniform(g, [g.dim(logits, 0), sample_size, g.dim(logits, 1)])))
    return g.Cast(g.ArgMax(g.Unsqueeze(g.detach(logits), [1]) + gumbel, axis=2, keepdims=0), to=dtype)
