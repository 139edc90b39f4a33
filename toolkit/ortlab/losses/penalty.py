"""A loss on the size of the weights."""

from __future__ import annotations

from dataclasses import KW_ONLY
from typing import Any

from ortlab.autodiff.values import Value
from ortlab.base.errors import DataError, real_number
from ortlab.losses.base import Needs, Values
from ortlab.losses.graphs import ForeignLoss
from ortlab.losses.heads import Head
from ortlab.losses.targets import Form, Sizes, Target
from ortlab.model.traced import Traced


class Penalty(ForeignLoss, name="penalty", offered=False):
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

    _: KW_ONLY
    l1: float = 0.0
    l2: float = 0.0
    samples_meet = False
    _needs = Needs(target="none", outputs="none")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(l1=real_number("l1", self.l1), l2=real_number("l2", self.l2))
        self._set(reduction="mean")  # A sum would be divided by the batch size.

    def _choose_outputs(self, heads: list[Head]) -> list[Head]:
        return heads[:1]  # It reads none, so any will do.

    def _prepare(self, given: Any, heads: list[Head], shapes: list[Sizes]) -> Target:
        if given is not None:
            raise DataError("A Penalty has no target. List it after a loss that has: ['mse', Penalty(...)].")
        return Target((), Form((len(shapes[0]),), ()))

    def _usual_form(self, heads: list[Head]) -> Form:
        return Form((len(heads[0].shape or ()),), ())

    def _values(self, traced: Traced, heads: list[Head], targets: list[Value], form: Form) -> Values:
        g, total = traced.g, traced.g.tensor(0.0)
        for tensor, weight in traced.weights.items():
            if tensor.kind == "weight" and len(tensor.shape) > 1:
                if self.l1:
                    total = total + self.l1 * g.ReduceSum(g.Abs(weight), keepdims=0)
                if self.l2:
                    total = total + self.l2 / 2 * g.ReduceSum(weight * weight, keepdims=0)
        return Values(total, None, None)
