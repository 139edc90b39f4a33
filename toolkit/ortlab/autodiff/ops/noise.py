"""Dropout and random numbers.

All noise is a hash of two keys. They come from the graph's seed, so that a step repeats on any runtime and
device. A body runs many times with one seed, and some graphs have none. There a Dropout draws the keys: it is
the only operator whose seed the runtime lets a caller set between runs.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from ortlab.autodiff.builder import Builder
from ortlab.autodiff.rules import differentiates, lowers
from ortlab.autodiff.tensors import (
    arange,
    narrow,
    reshape_like,
)
from ortlab.autodiff.values import FLOAT, Node, Value

_NOTE = "Follows the session's seed, not the node's."
_MASK = 2**32 - 1
_THIN = 12  # Up to 15 products of 10-bit numbers add up exactly in float32.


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
    if _is_seeded(g):
        rate = g.Reshape(ratio * g.as_float(training), [])
        kept = _kept(g, g.detach(x), rate)
        return [x * (kept * (1 / (1 - rate))), kept > 0]
    return g.emit("Dropout", [x, ratio, training], {}, 2)


@differentiates("Dropout", whole_node=True)
def dropout_gradient(g: Builder, node: Node, dys: list[Value]) -> Value:
    _, ratio, training = node.reads
    return dys[0] * g.as_float(node.outputs[1]) * g.Reshape(g.Where(training, 1 / (1 - ratio), 1.0), [])


def _is_seeded(g: Builder) -> bool:
    return g.seed is not None and not g.depth


def _mixed(g: Builder, state: Value, key: Value) -> Value:
    """Kept to 32 bits, so that no product overflows."""
    state = g.BitwiseXor(state, key)
    return g.BitwiseAnd(g.BitwiseXor(state, state / 2**16) * 0x45D9F3B, _MASK)


def _keys(g: Builder) -> Value:
    g.draws += 1
    if g.seed is None or not _is_seeded(g):
        _, bits = g.emit("Dropout", [np.ones((2, 32), np.float32), 0.5, True], {}, 2)
        return g.ReduceSum(g.as_int(bits) * g.constant(2 ** np.arange(32)), [1], keepdims=0)
    # All draws of a step share these nodes.
    keys = g.tensor([0x243F6A88, 0x13198A2E])
    for turn in range(4):
        keys = _mixed(g, keys, g.BitwiseAnd(g.Gather(g.seed, turn // 2), _MASK))
    return g.BitwiseXor(keys, g.constant(np.random.default_rng(g.draws).integers(_MASK, size=2)))


def _random_bits(g: Builder, shape: Any) -> Value:
    """Integers below 2**32."""
    keys, state = _keys(g), g.Reshape(arange(g, g.ReduceProd(shape, keepdims=0)), shape, allowzero=1)
    for turn in range(4):
        state = _mixed(g, state, g.Gather(keys, turn % 2))
    return state


def _uniform(g: Builder, shape: Any) -> Value:
    """Numbers strictly between 0 and 1."""
    return (g.as_float(_random_bits(g, shape) / 2**9) + 0.5) / 2**23


def _kept(g: Builder, x: Value, rate: Value) -> Value:
    """Ones in the shape of `x`, each of which is 0 instead with the chance `rate`.

    Hashing every element would take longer than most layers, and a GPU has no 64-bit integers. So two thin
    random matrices of 10-bit numbers are multiplied. That is exact in float32, and the low 10 bits of the
    product are uniform. A random fraction for each column supplies the finer bits.
    """
    count = g.Size(x)
    side = g.as_int(g.Sqrt(g.as_float(count))) + 1
    table = g.as_float(_random_bits(g, [2 * _THIN + 2, side]) / 2**22)
    if (
        g.target.gpu
    ):  # The runtime keeps on the CPU whatever comes from sizes alone. This zero comes from `x`.
        table = table + 0 * g.ReduceSum(g.as_float(narrow(g, g.Reshape(x, [-1]), 0, 0, 1) > 0))
    left, right, offset, fraction = g.op("Split", [table, [_THIN, _THIN, 1, 1]], {"axis": 0}, 4)
    turns = g.Gemm(left, right * 2.0**-10, offset * 2.0**-10, transA=1)
    square = g.as_float(turns - g.Floor(turns) >= rate - (fraction + 0.5) * 2.0**-20)
    return reshape_like(g, narrow(g, g.Reshape(square, [-1]), 0, 0, count), x)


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
