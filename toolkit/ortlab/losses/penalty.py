"""A loss on the size of the weights."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ortlab.autodiff.values import Value
from ortlab.base.errors import DataError, real_number
from ortlab.losses.base import Form, Sizes, Target
from ortlab.losses.graphs import InGraph
from ortlab.losses.heads import Head
from ortlab.model.traced import Traced


@dataclass(frozen=True, kw_only=True)
class Penalty(InGraph):
    """A loss on the size of the weights. It takes no target, so list it after another loss.

        loss = l1 * sum(|w|) + l2 * sum(w²) / 2

    The sums run over all weights with two or more axes, so biases and the scales of normalization layers
    are left out. torch has no such class: there you add these sums to the loss yourself.

    Args:
        l1: Pushes every weight towards 0 equally hard, so that those of little use end there.
        l2: Pushes large weights hardest. Its gradient is that of SGD's `weight_decay`.
        scale: Multiplies both.
        output: Has no effect here.
        reduction: Has no effect here.
        weight: Must be None.

    Example:
        >>> loss = ["cross_entropy", ortlab.losses.Penalty(l1=1e-3)]
        >>> ortlab.Session(ortlab.toys.mlp([2, 8, 2]), loss).step(*ortlab.toys.points("xor")) > 0
        True
    """

    l1: float = 0.0
    l2: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("l1", "l2"):
            object.__setattr__(self, name, real_number(name, getattr(self, name)))
        object.__setattr__(self, "reduction", "mean")  # A sum would be divided by the batch size.

    def prepare(self, given: Any, heads: list[Head], shapes: list[Sizes]) -> Target:
        if given is not None:
            raise DataError("A Penalty has no target. List it after a loss that has: ['mse', Penalty(...)].")
        return super().prepare(given, heads, shapes)

    def build(self, traced: Traced, heads: list[Head], targets: list[Value], form: Form) -> Value:
        g, total = traced.g, traced.g.tensor(0.0)
        for tensor, weight in traced.weights.items():
            if tensor.kind == "weight" and len(tensor.shape) > 1:
                if self.l1:
                    total = total + self.l1 * g.ReduceSum(g.Abs(weight), keepdims=0)
                if self.l2:
                    total = total + self.l2 / 2 * g.ReduceSum(weight * weight, keepdims=0)
        return total
