"""Losses on the difference between output and target. Each is a mean over all elements."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from ortlab.autodiff.builder import Builder
from ortlab.autodiff.tensors import reshape_like
from ortlab.autodiff.values import Value
from ortlab.base.arrays import numbers, surely_finite
from ortlab.base.errors import real_number
from ortlab.losses.base import FLOAT32, Form, Loss, Sizes, Target, check_broadcasts, factors, shaped_like
from ortlab.losses.heads import Head
from ortlab.model.traced import Traced


class _Regression(Loss):
    """`weight` has a factor for each element, and is broadcast against the output."""

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "weight", factors("weight", self.weight))

    def _mean_weight(self) -> float:
        """torch divides by the sum of the weights."""
        return float(np.asarray(self.weight).mean())

    def _of(self, g: Builder, error: Value) -> Value:
        raise NotImplementedError

    def prepare(self, given: Any, heads: list[Head], shapes: list[Sizes]) -> Target:
        array = shaped_like(numbers(given, FLOAT32, "The target"), shapes[0], heads[0].name)
        check_broadcasts("weight", self.weight, array.shape)
        return Target(
            (array,), Form((array.ndim,), (("target", FLOAT32, array.ndim),)), array.size, surely_finite
        )

    def build(self, traced: Traced, heads: list[Head], targets: list[Value], form: Form) -> Value:
        g, output = traced.g, traced.scores(heads[0].name)
        # The reshape makes a wrong target an error on a device too, where nothing checks it first.
        each = self._of(g, output - reshape_like(g, targets[0], output))
        if self.weight is not None:
            each = each * g.constant(
                np.array(self.weight) / (self._mean_weight() if self.reduction == "mean" else 1)
            )
        return self.reduced(g, each)


@dataclass(frozen=True, kw_only=True)
class MSE(_Regression):
    """The mean squared error, for predicting numbers. Its name is "mse".

        loss = mean((output - target)²)

    It matches `torch.nn.functional.mse_loss`, except that a target of another shape is an error, and is
    never broadcast. Axes of size 1 do not matter.

    Args:
        output: The output, or tensor inside the graph, that the loss is on. By default the only float output,
            or the one called `logits`.
        scale: The factor of this loss in a sum of several.
        reduction: "mean" or "sum".
        weight: A factor for each element, broadcast against the output. The mean divides by their sum.

    Example:
        >>> model = ortlab.toys.mlp([1, 1])
        >>> model.parameters["head.weight"].value, model.parameters["head.bias"].value = [[1]], [0]  # y = x
        >>> ortlab.Session(model, ortlab.losses.MSE()).step([[1], [3]], [0, 0])  # (1 + 9) / 2
        5.0
    """

    def _of(self, g: Builder, error: Value) -> Value:
        return g.Pow(error, 2.0)


@dataclass(frozen=True, kw_only=True)
class L1(_Regression):
    """The mean absolute error, for predicting numbers. Outliers sway it less than `MSE`. Its name is "l1".

        loss = mean(|output - target|)

    It matches `torch.nn.functional.l1_loss`, except that a target of another shape is an error, and is
    never broadcast. Axes of size 1 do not matter.

    Args:
        output: The output, or tensor inside the graph, that the loss is on. By default the only float output,
            or the one called `logits`.
        scale: The factor of this loss in a sum of several.
        reduction: "mean" or "sum".
        weight: A factor for each element, broadcast against the output. The mean divides by their sum.

    Example:
        >>> model = ortlab.toys.mlp([1, 1])
        >>> model.parameters["head.weight"].value, model.parameters["head.bias"].value = [[1]], [0]  # y = x
        >>> ortlab.Session(model, ortlab.losses.L1()).step([[1], [3]], [0, 0])  # (1 + 3) / 2
        2.0
    """

    def _of(self, g: Builder, error: Value) -> Value:
        return g.Abs(error)


@dataclass(frozen=True, kw_only=True)
class Huber(_Regression):
    """A loss for predicting numbers: squared for small errors, and linear for large. Its name is "huber".

        e = |output - target|
        loss = mean(e² / 2  if e <= delta  else  delta * (e - delta / 2))

    It matches `torch.nn.functional.huber_loss`, except that a target of another shape is an error, and is
    never broadcast. Axes of size 1 do not matter.

    Args:
        output: The output, or tensor inside the graph, that the loss is on. By default the only float output,
            or the one called `logits`.
        scale: The factor of this loss in a sum of several.
        reduction: "mean" or "sum".
        weight: A factor for each element, broadcast against the output. As in torch, the mean still divides
            by the number of elements.
        delta: The error at which the loss turns from squared to linear.

    Example:
        >>> model = ortlab.toys.mlp([1, 1])
        >>> model.parameters["head.weight"].value, model.parameters["head.bias"].value = [[1]], [0]  # y = x
        >>> ortlab.Session(model, ortlab.losses.Huber()).step([[1], [3]], [0, 0])  # (0.5 + 2.5) / 2
        1.5
    """

    delta: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "delta", real_number("delta", self.delta, positive=True))

    def _mean_weight(self) -> float:
        """For this loss alone, torch divides by the number of elements."""
        return 1.0

    def _of(self, g: Builder, error: Value) -> Value:
        inner = g.Clip(error, -self.delta, self.delta)
        return inner * (error - 0.5 * inner)
