"""Keeping a step whole in the face of other threads, of interrupts and of forks."""

import _signal  # type: ignore[import-not-found]  # `signal` wraps it in enums, which doubles a small step.
import _thread
import importlib
import os
import signal
import threading
import time
import weakref
from types import FrameType
from typing import Any


class FairLock(_thread.RLock):  # type: ignore[misc]
    """A re-entrant lock that a busy loop cannot keep to itself, and that an interrupt cannot leave held.

    A training thread takes a plain lock again before a waiting thread wakes. Here a waiter holds the
    turnstile, which the loop must pass first.

    Python raises an interrupt where a Python function begins and where any call returns. So `__exit__`
    stays the inherited one, which is C, and `__enter__` undoes an `acquire` that has just returned.
    """

    def __init__(self) -> None:
        self.delays_fork = False  # Set for the lock of a model that trains in the background.
        self._turnstile = threading.Lock()
        _LOCKS.add(self)

    @property
    def held(self) -> bool:
        """Whether this thread holds the lock."""
        return bool(self._is_owned())  # type: ignore[attr-defined]

    def __enter__(self) -> None:  # type: ignore[override]
        if self._is_owned():  # type: ignore[attr-defined]
            try:
                self.acquire()
            except BaseException:
                self.release()
                raise
            return
        try:
            with self._turnstile:
                self.acquire()
        except BaseException:
            if self._is_owned():  # type: ignore[attr-defined]
                self.release()
            raise

    def wait_for(self, seconds: float) -> bool:
        """Takes the lock if that is possible in time. The caller releases it."""
        if self.held or not self._turnstile.acquire(timeout=seconds):
            return False
        try:
            return self.acquire(timeout=seconds)
        finally:
            self._turnstile.release()

    def free_in_child(self) -> None:
        """A forked child has only the thread that forked, so no other will ever release the lock."""
        self._turnstile = threading.Lock()
        if not self.held:
            self._at_fork_reinit()  # type: ignore[attr-defined]


_LOCKS = weakref.WeakSet[FairLock]()
_FORK_PATIENCE = 2.0  # Seconds, for all locks together.
_taken_for_fork: dict[int, list[FairLock]] = {}


def _before_fork() -> None:
    """Waits for other threads' steps, whose half-written weights and held mutexes a child would inherit."""
    taken = _taken_for_fork[threading.get_ident()] = []
    end = time.monotonic() + _FORK_PATIENCE
    with Uninterrupted():
        for lock in [each for each in _LOCKS if each.delays_fork]:
            if lock.wait_for(max(end - time.monotonic(), 0)):
                taken.append(lock)


def _after_fork() -> None:
    for lock in _taken_for_fork.pop(threading.get_ident(), ()):
        lock.release()


def _in_child() -> None:
    _after_fork()
    for lock in list(_LOCKS):
        lock.free_in_child()


if hasattr(os, "register_at_fork"):
    # Its own hook blocks thread pools, which a step uses. The hook that is registered later runs first.
    importlib.import_module("concurrent.futures.thread")
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)


class Uninterrupted:
    """Holds back Ctrl-C and Jupyter's interrupt until the block has ended."""

    _previous: Any = None
    _interrupted = False

    def __enter__(self) -> None:
        try:  # noqa: SIM105  # `suppress` would take longer than all the rest.
            self._previous = _signal.signal(_signal.SIGINT, self._note)
        except ValueError:  # Only the main thread gets interrupts.
            pass

    def _note(self, number: int, frame: FrameType | None) -> None:
        self._interrupted = True

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if self._previous is not None:
            _signal.signal(_signal.SIGINT, self._previous)
        if self._interrupted:
            signal.raise_signal(signal.SIGINT)
