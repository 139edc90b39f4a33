"""Gradient norms and update sizes for open views, taken now and then."""

import math
import time
from collections.abc import Mapping

from ortlab.arrays import sum_of_squares
from ortlab.graph.signature import Array
from ortlab.model.core import UpdateNorms
from ortlab.model.model import Model

_SHARE = 0.02  # Of the time, at most.


class NormMeter:
    """`before` and `after` go around an update. Without a view they do nothing."""

    def __init__(self, model: Model) -> None:
        self._model, self._next = model, 0.0
        self._taken: dict[str, tuple[float, Array]] = {}
        self._cost, self._fresh = 0.0, False

    def before(self, weights: Mapping[str, Array], gradients: Mapping[str, Array]) -> None:
        if self._model.core.norm_readers and (now := time.monotonic()) >= self._next:
            self._taken = {name: (_norm(gradients[name]), weight.copy()) for name, weight in weights.items()}
            self._cost = time.monotonic() - now

    def after(self, weights: Mapping[str, Array]) -> None:
        if not self._taken:
            return
        started, norms, (taken, self._taken) = time.monotonic(), {}, (self._taken, {})
        for name, (gradient, old) in taken.items():
            size = _norm(old)
            old -= weights[name]
            norms[name] = UpdateNorms(gradient, _norm(old), size)
        self._model.core.update_norms, self._fresh = norms, True
        # On a whole second, when the views are updated anyway.
        self._next = math.ceil(started + (self._cost + time.monotonic() - started) / _SHARE)

    def hurry(self) -> None:
        """Read the next update, which will stay on show."""
        self._next = 0.0

    def announce(self) -> None:
        """Call without the model's lock."""
        if self._fresh:
            self._fresh = False
            self._model.core.events.emit("update_norms")

    def clear(self) -> None:
        self._model.core.update_norms, self._fresh, self._next = {}, True, 0.0


def _norm(array: Array) -> float:
    return math.sqrt(min(sum_of_squares(array), 1e300))
