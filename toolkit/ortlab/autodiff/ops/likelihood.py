"""ONNX's loss operators. The runtime's own kernels read out of bounds for a bad label."""

import numpy as np

from ortlab.autodiff.builder import Builder
from ortlab.autodiff.rules import lowers
from ortlab.autodiff.shapes import Type
from ortlab.autodiff.targets import CROSS_ENTROPY_GRADIENT
from ortlab.autodiff.tensors import (
    END,
)
from ortlab.autodiff.values import FLOAT, Value


def picked(
    g: Builder, log_probabilities: Value, labels: Value, axis: int, weights: Value | None, ignored: int | None
) -> tuple[Value, Value]:
    """The log-probability of each label, and the weight that each counts with."""
    labels = g.as_int(labels)
    counted = g.Expand(True, g.Shape(labels)) if ignored is None else ~labels.equals(ignored)
    # A negative label would count from the end. Moved out of range, it raises.
    safe = g.Where(labels < 0, END, labels) * g.as_int(counted)
    chosen = g.Squeeze(g.GatherElements(log_probabilities, g.Unsqueeze(safe, [axis]), axis=axis), [axis])
    weight = g.as_float(counted) if weights is None else g.as_float(counted) * g.Gather(weights, safe)
    return g.Where(counted, chosen, 0.0), weight


def small_cross_entropy(g: Builder, scores: Value, labels: Value, ignored: int | None) -> Value:
    """The mean, in a few nodes instead of thirty. Only for labels that are known to be in range."""
    if CROSS_ENTROPY_GRADIENT not in g.target.kernels:
        return _one_hot_cross_entropy(g, scores, labels, ignored)
    form = {"reduction": "mean", "ignore_index": -1 if ignored is None else ignored}
    with g.tracked(False):
        loss, logs = g.emit("SoftmaxCrossEntropyLoss", [scores, labels], form, 2)

    def backward(dy: Value) -> list[Value]:
        return g.emit(CROSS_ENTROPY_GRADIENT, [dy, logs, labels], form, types=[Type(FLOAT, scores.shape)])

    return g.as_one(lambda: loss, [scores], backward)


def _one_hot_cross_entropy(g: Builder, scores: Value, labels: Value, ignored: int | None) -> Value:
    classes = np.arange(int(str(scores.sizes[1])))
    with g.tracked(False):
        # An ignored label has no column, so its row is all zeros.
        chosen = g.Unsqueeze(labels, [1]).equals(g.constant(np.where(classes == ignored, -END, classes)))
        hot, logs = g.as_float(chosen), g.LogSoftmax(scores, axis=1)
        count = g.ReduceSum(hot, keepdims=0)
        loss = g.ReduceSum(g.Where(chosen, logs, 0.0), keepdims=0) / -count

    def backward(dy: Value) -> list[Value]:
        return [(g.Exp(logs) * g.ReduceSum(hot, [1]) - hot) * (dy / count)]

    return g.as_one(lambda: loss, [scores], backward)


@lowers("NegativeLogLikelihoodLoss", always=True)
def negative_log_likelihood(
    g: Builder,
    scores: Value,
    labels: Value,
    weights: Value | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Value:
    g.labels.append((labels, scores, ignore_index))
    chosen, weight = picked(g, scores, labels, 1, weights, ignore_index)
    if reduction == "none":
        return -chosen * weight
    total = -g.ReduceSum(chosen * weight, keepdims=0)
    return total if reduction == "sum" else total / g.ReduceSum(weight, keepdims=0)


@lowers("SoftmaxCrossEntropyLoss", always=True)
def softmax_cross_entropy(
    g: Builder,
    scores: Value,
    labels: Value,
    weights: Value | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> list[Value]:
    logs = g.LogSoftmax(scores, axis=1)
    return [
        negative_log_likelihood(g, logs, labels, weights, ignore_index=ignore_index, reduction=reduction),
        logs,
    ]
