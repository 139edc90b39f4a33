"""Notes which settings each step used, and marks their changes in the history."""

import operator
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ortlab.base.errors import listing
from ortlab.losses.base import Loss
from ortlab.losses.term import Term
from ortlab.optim.base import Optimizer

_ARROW = "\N{RIGHTWARDS ARROW}"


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
            changes.append(_optimizer_change(earlier.optimizer, self.optimizer))
        changes += _trainable_changes(earlier.trainable & existing, self.trainable)
        if earlier.given is not self.given:
            changes.append(f"loss {_ARROW} {' + '.join(type(loss).__name__ for loss in self.losses)}")
        return changes


def _losses_of(terms: tuple[Term, ...]) -> tuple[Loss, ...]:
    """The losses as they were given: a single one may serve several outputs."""
    first = terms[0].loss
    single = all(term.loss is first for term in terms) and len({t.heads[0].name for t in terms}) == len(terms)
    return (first,) if single else tuple(term.loss for term in terms)


def _optimizer_change(old: Optimizer, new: Optimizer) -> str:
    before, after = old.get_config(), new.get_config()
    if type(old) is not type(new) or before.get("cls") is not after.get("cls"):
        name = _text(after.get("cls", type(new)))  # A torch optimizer goes by its class there.
        return name + (f" {new.lr:g}" if isinstance(new.lr, float) else "")
    changed = (name for name in {**before, **after} if before.get(name) != after.get(name))
    return ", ".join(
        f"{name} {_text(before.get(name))} {_ARROW} {_text(after.get(name))}" for name in changed
    )


def _trainable_changes(old: frozenset[str], new: frozenset[str]) -> Iterator[str]:
    for verb, names in (("froze", old - new), ("unfroze", new - old)):
        if names:
            yield f"{verb} {listing(sorted(names), 2)}"


def _text(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:g}"
    if isinstance(value, Mapping):
        return "/".join(map(_text, value.values()))
    if callable(value):
        return str(getattr(value, "__name__", type(value).__name__))
    return "off" if value is None else f"{value!r:.30}"
