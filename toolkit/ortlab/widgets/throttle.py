"""Keeps a view's updates rare."""

import threading
import time
from collections.abc import Callable


class Throttle:
    """Calls a function at most every `interval` seconds, and once more after the last request."""

    def __init__(self, function: Callable[[], None], interval: float = 0.25) -> None:
        self._function, self._interval = function, interval
        self._lock = threading.RLock()
        self._due = 0.0
        self._timer: threading.Timer | None = None

    def request(self) -> None:
        if self._timer is not None:  # The usual case in a fast loop, and the cheap one.
            return
        with self._lock:
            if (wait := self._due - time.monotonic()) <= 0:
                self.now()
            elif self._timer is None:
                self._timer = threading.Timer(wait, self.now)
                self._timer.daemon = True
                self._timer.start()

    def now(self) -> None:
        with self._lock:
            self.cancel()
            self._function()
            self._due = time.monotonic() + self._interval

    def cancel(self) -> None:
        with self._lock:
            if self._timer is not None:
                self._timer.cancel()
            self._timer = None
