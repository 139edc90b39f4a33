"""Lets other threads pause, step and stop a training loop."""

import atexit
import contextlib
import copy
import math
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable
from typing import Literal

from ortlab.base.errors import UsageError, warn
from ortlab.base.locking import FairLock, Uninterrupted
from ortlab.base.resource_errors import clear_frames
from ortlab.runtime.running import Stopper, own_stopper

Status = Literal["idle", "running", "paused", "finished", "stopped", "failed"]
_CONTROLS = weakref.WeakSet["Control"]()
_POLL = 0.2  # Seconds. An interrupt can swallow a wake-up call, so a waiter also looks by itself.


class Control:
    """The loop calls `proceed` before each step. A method that waits does so only in other threads.

    An interrupt can break off any Python code, cleanup included. So a foreground run is active only while
    its caller holds `claim`, whose release is C code; and waiting does without `threading.Condition`.
    """

    def __init__(self, announce: Callable[[], None], paused: bool = False) -> None:
        self.claim = threading.Lock()
        self.error: BaseException | None = None
        self.thread: threading.Thread | None = None
        self.background = False
        self.waiting: str | None = None  # Why the run cannot go on for now, as a sentence.
        self._announce = announce
        self._stopper: Stopper | None = None
        self._changing = FairLock()
        self._waiters = set[queue.SimpleQueue[None]]()
        self.paused, self._stopping, self._resting = paused, False, False
        self._allowed = 0  # Steps to take in spite of the pause.
        self._outcome: Status | None = None
        _CONTROLS.add(self)

    @property
    def status(self) -> Status:
        if not self.active:
            return self._outcome or "stopped"
        return "paused" if self.paused or self.waiting else "running"

    @property
    def active(self) -> bool:
        return (self.claim.locked() or self.background) and self._outcome is None

    def stopping(self) -> bool:
        return self._stopping

    def run(self, loop: Callable[[], None]) -> None:
        self.thread, self._stopper = threading.current_thread(), own_stopper()
        outcome: Status = "stopped"
        try:
            self._announce()
            loop()
            outcome = "stopped" if self._stopping else "finished"
        except Exception as error:
            self.error, outcome = error if self.background else _without_traceback(error), "failed"
            raise
        finally:
            self._outcome, self.waiting = outcome, None
            self._wake()
            self._announce()

    def start(self, loop: Callable[[], None]) -> None:
        with Uninterrupted():
            self.thread = threading.Thread(
                target=self._work, args=[loop], name="ortlab training", daemon=True
            )
            self.thread.start()
            self.background = True

    def _work(self, loop: Callable[[], None]) -> None:
        self.background = True
        try:
            self.run(loop)
        except Exception as error:  # It is kept for `wait` and the widgets, but not the arrays of its frames.
            del loop
            clear_frames(error)

    def proceed(self) -> bool:
        if self.paused:
            if not self._allowed:
                self._announce()
            self._resting = True
            self._wake()
            self._sleep_until(lambda: not self.paused or self._allowed or self._stopping)
            with self._changing:
                self._resting, self._allowed = False, max(self._allowed - 1, 0)
        return not self._stopping

    def hold(self, why: str, until: Callable[[], object]) -> None:
        """The loop waits here for something that only another thread can change."""
        self.waiting = why
        self._wake()
        self._announce()
        warn(why)
        self._sleep_until(lambda: until() or self._stopping, poll=0.05)
        self.waiting = None
        self._announce()

    def pause(self, wait: bool) -> None:
        self._change(paused=True)
        self._wait_until(lambda: not wait or not self.paused or self._resting or self.waiting)

    def resume(self) -> None:
        self._change(paused=False)

    def advance(self, steps: int, wait: bool) -> None:
        with self._changing:
            if self.status != "paused":
                raise UsageError(f"advance takes steps of a paused run, and this one is {self.status}.")
            self._allowed += steps
        self._wake()
        self._wait_until(lambda: not wait or not self.paused or self.waiting or self._has_advanced())

    def _has_advanced(self) -> bool:
        with self._changing:
            return self._resting and not self._allowed

    def stop(self, wait: bool) -> None:
        self._stopping = True
        if self._stopper and self.active and self._stopper.gives_up == self.stopping:
            self._stopper.end_run()
        self._wake()
        if wait:
            self.join()

    def join(self, timeout: float | None = None) -> None:
        self._wait_until(lambda: False, timeout)
        if not self.active and self.background and self.thread not in (None, threading.current_thread()):
            self.thread.join(timeout)

    def after_fork(self) -> None:
        """The child has only the thread that forked."""
        if self.thread is not threading.current_thread():
            self._outcome, self.waiting = self._outcome or "stopped", None

    def _change(self, paused: bool) -> None:
        with self._changing:
            self.paused, self._allowed = paused, 0
        self._wake()
        self._announce()

    def _wake(self) -> None:
        for waiter in self._waiters.copy():
            waiter.put(None)

    def _wait_until(self, reached: Callable[[], object], timeout: float | None = None) -> None:
        if self.thread is not threading.current_thread():
            self._sleep_until(lambda: reached() or not self.active, timeout)

    def _sleep_until(
        self, reached: Callable[[], object], timeout: float | None = None, poll: float = _POLL
    ) -> None:
        calls, end = queue.SimpleQueue[None](), math.inf if timeout is None else time.monotonic() + timeout
        try:
            self._waiters.add(calls)
            while not reached() and (left := end - time.monotonic()) > 0:
                with contextlib.suppress(queue.Empty):
                    calls.get(timeout=min(left, poll))
        finally:
            self._waiters.discard(calls)


def _without_traceback(error: Exception) -> Exception:
    """The caller's frames hold the session, which would then hold itself."""
    try:
        return copy.copy(error)
    except TypeError:  # Its class takes other arguments than it keeps.
        return error


@atexit.register
def _stop_all() -> None:
    """A thread that is inside the runtime when Python exits aborts the process."""
    for control in [each for each in _CONTROLS if each.background]:
        control.stop(wait=False)
        control.join(timeout=60)


def _end_runs_in_child() -> None:
    for control in list(_CONTROLS):
        control.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_end_runs_in_child)
