"""Losses on the difference between output and target. Each is a mean over all elements."""

from __future__ import annotations

from dataclasses import KW_ONLY
from typing import Any

import numpy as np

from ortlab.autodiff.builder import Builder
from ortlab.autodiff.values import Value
from ortlab.base.arrays import numbers, surely_finite
from ortlab.base.errors import real_number
from ortlab.base.typing import ArrayLike
from ortlab.losses.base import Loss, Needs
from ortlab.losses.heads import Head
from ortlab.losses.targets import FLOAT32, Sizes, Target, differs_by_place, factors, shaped_like


class _Regression(Loss):
    _: KW_ONLY
    weight: ArrayLike | None = None
    _needs = Needs()

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(weight=factors("weight", self.weight))

    def _weighted(self, g: Builder, each: Value, by_their_sum: bool = True) -> Value:
        if self.weight is None:
            return each
        weight = np.array(self.weight)
        return each * g.constant(
            weight / weight.mean() if by_their_sum and self.reduction == "mean" else weight
        )

    def _class_count(self, head: Head, shape: Sizes, rank: int) -> None:
        return None

    def _prepare(self, given: Any, heads: list[Head], shapes: list[Sizes]) -> Target:
        (head,), (shape,) = heads, shapes
        array = shaped_like(numbers(given, FLOAT32, "The target"), shape, head.name)
        by_place = differs_by_place("weight", self.weight, shape, head.sample_axis or 0)
        return Target.of("target", array, shape, "values", by_place=by_place)._replace(admits=surely_finite)

    def _counts(self, target: Target) -> int:
        return target.arrays[0].size


class MSE(_Regression, name="mse"):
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

    def formula(self, g: Builder, output: Value, target: Value) -> Value:
        return self._weighted(g, g.Pow(output - target, 2.0))


class L1(_Regression, name="l1"):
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

    def formula(self, g: Builder, output: Value, target: Value) -> Value:
        return self._weighted(g, g.Abs(output - target))


class Huber(_Regression, name="huber"):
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

    _: KW_ONLY
    delta: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(delta=real_number("delta", self.delta, positive=True))

    def formula(self, g: Builder, output: Value, target: Value) -> Value:
        error = output - target
        inner = g.Clip(error, -self.delta, self.delta)
        return self._weighted(g, inner * (error - 0.5 * inner), by_their_sum=False)
