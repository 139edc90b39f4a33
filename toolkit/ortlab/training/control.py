"""Lets other threads pause, step and stop a training loop."""

import atexit
import contextlib
import threading
import weakref
from collections.abc import Callable
from typing import Literal

from ortlab.errors import UsageError

Status = Literal["idle", "running", "paused", "finished", "stopped", "failed"]
_LIVE = weakref.WeakSet["Control"]()


class Control:
    """The loop calls `proceed` before each step. A method that waits does so only in other threads."""

    def __init__(self, announce: Callable[[], None], paused: bool = False) -> None:
        self.error: BaseException | None = None
        self.thread: threading.Thread | None = None
        self._announce = announce
        self._changed = threading.Condition()
        self._paused, self._stopping, self._resting = paused, False, False
        self._allowed = 0  # Steps to take in spite of the pause.
        self._outcome: Status | None = None

    @property
    def status(self) -> Status:
        return self._outcome or ("paused" if self._paused else "running")

    @property
    def active(self) -> bool:
        return self._outcome is None

    def stopping(self) -> bool:
        return self._stopping

    def run(self, loop: Callable[[], None]) -> None:
        self.thread, outcome = threading.current_thread(), "stopped"
        try:
            self._announce()
            loop()
            outcome = "stopped" if self._stopping else "finished"
        except Exception as error:
            self.error, outcome = error, "failed"
            raise
        finally:
            with self._changed:
                self._outcome = outcome  # type: ignore[assignment]
                self._changed.notify_all()
            self._announce()

    def start(self, loop: Callable[[], None]) -> None:
        def work() -> None:
            with contextlib.suppress(Exception):  # Kept in `error`, for `wait` and the widgets.
                self.run(loop)

        _LIVE.add(self)
        self.thread = threading.Thread(target=work, name="ortlab training", daemon=True)
        self.thread.start()

    def proceed(self) -> bool:
        if self._paused:
            if not self._allowed:
                self._announce()
            with self._changed:
                self._resting = True
                self._changed.notify_all()
                self._changed.wait_for(lambda: not self._paused or self._allowed or self._stopping)
                self._resting, self._allowed = False, max(self._allowed - 1, 0)
        return not self._stopping

    def pause(self, wait: bool) -> None:
        self._change(paused=True)
        self._wait_until(lambda: not wait or not self._paused or self._resting)

    def resume(self) -> None:
        self._change(paused=False)

    def advance(self, steps: int, wait: bool) -> None:
        with self._changed:
            if self.status != "paused":
                raise UsageError(f"advance takes steps of a paused run, and this one is {self.status}.")
            self._allowed += steps
            self._changed.notify_all()
        self._wait_until(lambda: not wait or not self._paused or (self._resting and not self._allowed))

    def stop(self, wait: bool) -> None:
        with self._changed:
            self._stopping = True
            self._changed.notify_all()
        if wait:
            self.join()

    def join(self, timeout: float | None = None) -> None:
        self._wait_until(lambda: False, timeout)
        if not self.active and self in _LIVE and self.thread not in (None, threading.current_thread()):
            self.thread.join(timeout)

    def _change(self, paused: bool) -> None:
        with self._changed:
            self._paused, self._allowed = paused, 0
            self._changed.notify_all()
        self._announce()

    def _wait_until(self, reached: Callable[[], object], timeout: float | None = None) -> None:
        if self.thread is not threading.current_thread():
            with self._changed:
                self._changed.wait_for(lambda: reached() or not self.active, timeout)


@atexit.register
def _stop_all() -> None:
    """A thread that is inside the runtime when Python exits aborts the process."""
    for control in list(_LIVE):
        control.stop(wait=False)
        control.join(timeout=60)
