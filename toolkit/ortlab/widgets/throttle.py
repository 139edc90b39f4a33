"""Keeps a view's updates rare."""

import threading
import time
import weakref
from collections.abc import Callable

_ALL = weakref.WeakSet["Throttle"]()


def flush_all() -> None:
    """Make each call that is waiting."""
    for throttle in list(_ALL):
        throttle.flush()


class Throttle:
    """Calls a function at most every `interval` seconds, and once more after the last request.

    After two seconds of steady requests it slows to `later`, since the browser shares the cores with the run.
    All throttles keep one beat, so that the page is painted once for all views.
    """

    def __init__(self, function: Callable[[], None], interval: float = 0.25, later: float = 1.0) -> None:
        self._function, self._interval, self._later = function, interval, later
        self._lock = threading.RLock()
        self._due = self._busy_since = 0.0
        self._timer: threading.Timer | None = None
        _ALL.add(self)

    def request(self) -> None:
        if self._timer is not None:  # The usual case in a fast loop, and the cheap one.
            return
        with self._lock:
            if (wait := self._due - time.monotonic()) <= 0:
                self.now()
            elif self._timer is None:
                self._timer = threading.Timer(wait, self._call)
                self._timer.daemon = True
                self._timer.start()

    def now(self) -> None:
        self._busy_since = time.monotonic()
        self._call()

    def flush(self) -> None:
        if self._timer is not None:
            self._call()

    def _call(self) -> None:
        with self._lock:
            self.cancel()
            self._function()
            now = time.monotonic()
            gap = self._later if now - self._busy_since > 2 else self._interval
            self._due = (now // gap + 1) * gap

    def cancel(self) -> None:
        with self._lock:
            if self._timer is not None:
                self._timer.cancel()
            self._timer = None
