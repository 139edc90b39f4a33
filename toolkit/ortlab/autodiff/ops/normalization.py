"""Normalization layers."""

from collections.abc import Sequence
from typing import Any

from ortlab.autodiff.builder import Builder
from ortlab.autodiff.rules import lowers
from ortlab.autodiff.tensors import (
    along,
    narrow,
    nonzero,
    per_channel,
    reshape_like,
)
from ortlab.autodiff.values import Unsupported, Value


def _trailing(x: Value, axis: int) -> range:
    return range(axis if axis < 0 else axis - x.rank, 0)


def _standardize(g: Builder, rows: Value, axis: int, epsilon: float, statistics: bool = False) -> list[Value]:
    """`rows` with mean 0 and variance 1 from `axis` on; and on request its mean, and 1 over its deviation."""
    axes = _trailing(rows, axis)

    def parts() -> list[Value]:
        mean = g.ReduceMean(rows, axes)
        centred = rows - mean
        inverse = g.Reciprocal(g.Sqrt(g.ReduceMean(centred * centred, axes) + epsilon))
        return [centred * inverse, mean, inverse]

    def backward(dy: Value) -> list[Value]:
        y, _, inverse = parts()
        return [(dy - g.ReduceMean(dy, axes) - y * g.ReduceMean(dy * y, axes)) * inverse]

    y = g.as_one(lambda: parts()[0], [rows], backward)
    return [y, *parts()[1:]] if statistics else [y]


@lowers("LayerNormalization", always=True)  # The runtime's own is NaN when the mean is far from 0.
def layer_norm(
    g: Builder,
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Value]:
    y, mean, inverse = _standardize(g, x, axis, epsilon, statistics=True)
    return [y * scale if bias is None else y * scale + bias, mean, inverse]


@lowers("RMSNormalization", "SimplifiedLayerNormalization", always=True)
def rms_norm(
    g: Builder, x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Value]:
    inverse = g.Reciprocal(g.Sqrt(g.ReduceMean(x * x, _trailing(x, axis)) + epsilon))
    return [x * inverse * scale, inverse]


@lowers("InstanceNormalization")
def instance_norm(g: Builder, x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    return _standardize(g, x, 2, epsilon)[0] * along(g, scale, 1, x.rank) + along(g, bias, 1, x.rank)


@lowers("GroupNormalization", always=True)
def group_norm(
    g: Builder,
    x: Value,
    scale: Value,
    bias: Value,
    *,
    epsilon: float = 1e-5,
    num_groups: int,
    stash_type: int = 1,
) -> Value:
    y = reshape_like(g, _standardize(g, g.Reshape(x, [0, num_groups, -1]), -1, epsilon)[0], x)
    return y * along(g, scale, 1, x.rank) + along(g, bias, 1, x.rank)


@lowers(
    "BatchNormalization", always=True, note="In training mode the running variance is unbiased, as in torch."
)
def batch_norm(
    g: Builder,
    x: Value,
    scale: Value,
    bias: Value,
    running_mean: Value,
    running_var: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> Any:
    if not training_mode and not g.follows(x, scale, bias, running_mean, running_var):
        return NotImplemented
    if x.rank == 1:
        column = g.Unsqueeze(x, [1])
        form = {"epsilon": epsilon, "momentum": momentum, "training_mode": training_mode}
        y, *statistics = g.op("BatchNormalization", [column, scale, bias, running_mean, running_var], form)
        return [g.Squeeze(y, [1]), *statistics]

    def channels(vector: Value) -> Value:
        return along(g, vector, 1, x.rank)

    if not training_mode:
        return (x - channels(running_mean)) * channels(scale / g.Sqrt(running_var + epsilon)) + channels(bias)
    if g.depth:
        raise Unsupported("it updates running statistics inside a loop or a branch")
    with g.tracked(False):
        mean = per_channel(g, g.ReduceMean, x, x.rank)
        centred = x - channels(mean)
        variance = per_channel(g, g.ReduceMean, centred * centred, x.rank)
        inverse = g.Reciprocal(g.Sqrt(variance + epsilon))
        gain = channels(scale * inverse)
        count = g.as_float(g.Size(x) / g.dim(x, 1))

    def backward(dy: Value) -> list[Value]:
        dbias = per_channel(g, g.ReduceSum, dy, x.rank)
        dscale = per_channel(g, g.ReduceSum, dy * centred, x.rank) * inverse
        each = -scale * inverse / count
        dx = dy * gain + channels(dbias * each) + centred * channels(dscale * inverse * each)
        return [dx, dscale, dbias]

    updated = []
    for running, observed in ((running_mean, mean), (running_var, variance * (count / (count - 1)))):
        g.updates[running] = g.updates.get(running, running) * momentum + observed * (1 - momentum)
        updated.append(g.updates[running])
    return [g.as_one(lambda: centred * gain + channels(bias), [x, scale, bias], backward), *updated]


@lowers("MeanVarianceNormalization", always=True)
def mean_variance_norm(
    g: Builder, x: Value, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9
) -> Value:
    centred = x - g.ReduceMean(x, axes)
    return centred / (g.Sqrt(g.ReduceMean(centred * centred, axes)) + epsilon)


@lowers("LpNormalization")
def lp_norm(g: Builder, x: Value, *, axis: int = -1, p: int = 2) -> Value:
    norm = g.ReduceL1(x, [axis]) if p == 1 else g.ReduceL2(x, [axis])
    return x * (g.Sign(norm) / nonzero(g, norm))


@lowers("LRN")
def local_response_norm(
    g: Builder, x: Value, *, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0, size: int
) -> Value:
    channels = g.dim(x, 1)
    squares = g.Pad(x * x, [(size - 1) // 2, size // 2], None, [1])
    nearby = g.Sum(*(narrow(g, squares, 1, at, channels + at) for at in range(size)))
    return x * g.Pow(bias + alpha / size * nearby, -beta)
