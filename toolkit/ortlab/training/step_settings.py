"""Notes which settings each step used, and marks their changes in the history."""

import operator
from typing import Any, NamedTuple

from ortlab.losses.base import Loss
from ortlab.losses.term import Term
from ortlab.optim.base import Optimizer
from ortlab.training import marks


class StepSettings(NamedTuple):
    """What one step used, whatever was assigned while it ran.

    `given` is the loss as the user gave it. New layers make the `losses` anew from it, which is no change.
    """

    optimizer: Optimizer
    trainable: frozenset[str]
    losses: tuple[Loss, ...]
    accumulate: int
    given: Any

    def following(
        self,
        optimizer: Optimizer,
        trainable: frozenset[str],
        terms: tuple[Term, ...],
        accumulate: int,
        given: Any,
    ) -> "StepSettings":
        """The settings of the next step: this same object, unless they differ."""
        losses = self.losses
        if not (len(losses) == len(terms) == 1 and losses[0] is terms[0].loss):
            own = _losses_of(terms)
            losses = losses if len(own) == len(losses) and all(map(operator.is_, own, losses)) else own
        if losses is not self.losses:
            return StepSettings(optimizer, trainable, losses, accumulate, given)
        same = optimizer is self.optimizer and accumulate == self.accumulate
        if same and (trainable is self.trainable or trainable == self.trainable):
            return self
        return StepSettings(optimizer, trainable, losses, accumulate, self.given)

    def changes_since(self, earlier: "StepSettings", existing: frozenset[str]) -> list[str]:
        """In a few words each. A weight that is no longer `existing` was not frozen."""
        changes = []
        if earlier.optimizer != self.optimizer:
            changes.append(marks.of_optimizer(earlier.optimizer, self.optimizer))
        changes += marks.of_trainable(earlier.trainable & existing, self.trainable)
        if earlier.given is not self.given:
            changes.append(marks.of_losses(self.losses))
        return changes


def _losses_of(terms: tuple[Term, ...]) -> tuple[Loss, ...]:
    """The losses as they were given: a single one may serve several outputs."""
    first = terms[0].loss
    single = all(term.loss is first for term in terms) and len({t.heads[0].name for t in terms}) == len(terms)
    return (first,) if single else tuple(term.loss for term in terms)
