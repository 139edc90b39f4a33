"""Keeping a step whole in the face of other threads and of interrupts."""

import _signal  # type: ignore[import-not-found]  # `signal` wraps it in enums, which doubles a small step.
import signal
import threading
from types import FrameType
from typing import Any


class FairLock:
    """A re-entrant lock that a busy loop cannot keep to itself.

    A training thread takes a plain lock again before a waiting thread wakes. Here a waiter holds
    the turnstile, which the loop must pass first.
    """

    def __init__(self) -> None:
        self._turnstile = threading.Lock()
        self._lock = threading.RLock()

    @property
    def held(self) -> bool:
        """Whether this thread holds the lock."""
        return bool(self._lock._is_owned())  # type: ignore[attr-defined]

    def __enter__(self) -> None:
        if self.held:
            self._lock.acquire()
            return
        try:
            with self._turnstile:
                self._lock.acquire()
        except BaseException:
            if self.held:  # An interrupt came just after the lock was taken.
                self._lock.release()
            raise

    def __exit__(self, *_: object) -> None:
        self._lock.release()


class Uninterrupted:
    """Holds back Ctrl-C and Jupyter's interrupt until the block has ended."""

    def __enter__(self) -> None:
        self._previous: Any = None
        self._interrupted = False
        if threading.current_thread() is threading.main_thread():
            self._previous = _signal.signal(_signal.SIGINT, self._note)

    def _note(self, number: int, frame: FrameType | None) -> None:
        self._interrupted = True

    def __exit__(self, *_: object) -> None:
        if self._previous is not None:
            _signal.signal(_signal.SIGINT, self._previous)
        if self._interrupted:
            signal.raise_signal(signal.SIGINT)
