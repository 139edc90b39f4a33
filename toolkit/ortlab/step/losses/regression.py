"""Losses on the difference between output and target. Each is a mean over all elements."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ortlab.arrays import numbers, surely_finite
from ortlab.autodiff.builder import Builder
from ortlab.autodiff.tensors import reshape_like
from ortlab.autodiff.values import Value
from ortlab.errors import real_number
from ortlab.model.traced import Traced
from ortlab.step.losses.base import FLOAT32, Form, Loss, Sizes, Target, check_broadcasts, factors, shaped_like
from ortlab.step.losses.heads import Head


class _Regression(Loss):
    """`weight` has a factor for each element, and is broadcast against the output."""

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "weight", factors("weight", self.weight))

    def _mean_weight(self) -> float:
        """torch divides by the sum of the weights."""
        return float(np.mean(self.weight))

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
    def _of(self, g: Builder, error: Value) -> Value:
        return g.Pow(error, 2.0)


@dataclass(frozen=True, kw_only=True)
class L1(_Regression):
    def _of(self, g: Builder, error: Value) -> Value:
        return g.Abs(error)


@dataclass(frozen=True, kw_only=True)
class Huber(_Regression):
    """Half the square up to `delta`, and straight beyond."""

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
