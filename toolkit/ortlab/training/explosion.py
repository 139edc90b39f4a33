"""Warns of a loss that grows without bound, long before it is infinite."""

import math

from ortlab.base.errors import warn

_GROWTH = 100  # Times the first loss.
_LEAST_FIRST = 0.1  # A model that starts out trained has losses near 0, and a hard batch is no explosion.
_STEPS = 3  # Past the limit, since one odd batch is none either.


class ExplosionAlarm:
    """It warns once, and again only after the loss has been back at its first level."""

    def __init__(self) -> None:
        self._losses: object = None
        self._first, self._limit, self._over, self._warned = 0.0, math.inf, 0.0, False

    def note(self, losses: object, loss: float, step: int) -> None:
        if losses is not self._losses:  # Another loss has another scale.
            self._losses, self._first, self._over, self._warned = losses, loss, 0.0, False
            self._limit = _GROWTH * max(abs(loss), _LEAST_FIRST)
        elif loss > self._limit:
            self._over += _STEPS if loss > _GROWTH**2 * self._limit else 1
            if self._over >= _STEPS and not self._warned:
                self._warned = True
                warn(
                    f"The loss is exploding: it began at {self._first:.3g}, and is {loss:.3g} at step "
                    f"{step}. Go back with session.reset() or a checkpoint, and then use a "
                    "lower learning rate, clip_norm, or scaled inputs and targets."
                )
        elif self._over:
            self._over = (
                max(min(self._over, _STEPS) - 0.25, 0.0) if loss <= 2 * self._limit / _GROWTH else self._over
            )
            self._warned = self._warned and self._over > 0
