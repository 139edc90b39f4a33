"""Tells a view that the weights have changed, at no cost to the steps in between."""

import threading
import time
from collections.abc import Callable, Collection

from ortlab.model.state import ModelState
from ortlab.model.tensor import Tensor

_SOONEST, _BUSY, _LATEST = 0.2, 1.0, 10.0  # Seconds to a refresh: at first, during a run, and at most.
_SHARE = 0.03  # Of a run's time.


class WeightWatch:
    """After `arm`, and while `wanted`, a change calls `refresh` a little later, on a thread of its own."""

    def __init__(self, core: ModelState, refresh: Callable[[], None], wanted: Callable[[], bool]) -> None:
        self._core, self._refresh, self._wanted = core, refresh, wanted
        self._armed, self._due = False, 0.0
        self._timer: threading.Timer | None = None

    def arm(self) -> None:
        """Call before reading the weights."""
        if self._armed or self._timer is not None:
            return
        if any(run.active for run in self._core.runs):  # A click must not wait for a step.
            self._refresh_soon()
        else:
            self._watch()

    def disarm(self) -> None:
        self._armed = False
        if (timer := self._timer) is not None:
            timer.cancel()
        self._timer = None

    def before_change(self, tensors: Collection[Tensor]) -> None:
        if self._armed:
            self._armed = False
            self._refresh_soon()

    def _watch(self) -> None:
        with self._core.lock:
            self._armed, self._timer = True, None
            self._core.watch(self)

    def _refresh_soon(self) -> None:
        self._timer = timer = threading.Timer(max(self._due - time.monotonic(), _SOONEST), self._fire)
        timer.daemon = True
        timer.start()

    def _fire(self) -> None:
        if not self._wanted():
            self._timer = None
            return
        self._watch()
        started = time.monotonic()
        self._due = started + _BUSY
        self._refresh()
        self._due = started + max(_BUSY, min((time.monotonic() - started) / _SHARE, _LATEST))
