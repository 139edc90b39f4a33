"""Tells a view that the weights have changed, at no cost to the steps in between."""

import threading
import time
from collections.abc import Callable, Collection

from ortlab.model.core import ModelCore
from ortlab.model.tensor import Tensor

_SOONEST, _BUSY, _SHARE = 0.2, 1.0, 0.03  # Seconds; seconds during a run; and its share of the time.


class WeightWatch:
    """After `arm`, the next change calls `refresh` once, a little later, on a thread of its own."""

    def __init__(self, core: ModelCore, refresh: Callable[[], None]) -> None:
        self._core, self._refresh = core, refresh
        self._armed, self._due = False, 0.0
        self._timer: threading.Timer | None = None

    def arm(self) -> None:
        """Call before reading the weights. It waits for a step in progress."""
        if not self._armed and self._timer is None:
            with self._core.lock:
                self._armed = True
                self._core.watch(self)

    def disarm(self) -> None:
        self._armed = False
        if (timer := self._timer) is not None:
            timer.cancel()
        self._timer = None

    def before_change(self, tensors: Collection[Tensor]) -> None:
        if self._armed:
            self._armed = False
            self._timer = timer = threading.Timer(max(self._due - time.monotonic(), _SOONEST), self._fire)
            timer.daemon = True
            timer.start()

    def _fire(self) -> None:
        self._timer, started = None, time.monotonic()
        self._refresh()
        self._due = started + max(_BUSY, min((time.monotonic() - started) / _SHARE, 10))
