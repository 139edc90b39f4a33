"""Ends a long run of the runtime when the user interrupts, and recovers from one that ran out of memory."""

import _thread
import contextlib
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from ortlab.runtime import api

T = TypeVar("T")
Feeds = Mapping[str, Any]
_BRIEF = 0.005  # Seconds. Listening for signals would add a tenth to a very small step.


class Abandoned(BaseException):
    """Another thread ended this thread's run. Like an interrupt, it is no error."""


class Stopper:
    """Lets any thread end what one thread is running, after the node that is at work."""

    def __init__(self) -> None:
        self.options = api.quiet_run_options()
        self.gives_up: Callable[[], bool] = bool  # If not, a run that was ended begins again.

    def end_run(self) -> None:
        self.options.terminate = True


class _OfThread(threading.local):
    def __init__(self) -> None:
        self.stopper = Stopper()


_OWN = _OfThread()


def own_stopper() -> Stopper:
    return _OWN.stopper


class _Listener:
    """Python runs a signal's handler only when the runtime has returned. But it writes the signal's number to
    a socket at once, where this thread hears it."""

    def __init__(self, stopper: Stopper) -> None:
        self.process, self.displaced = os.getpid(), -1
        self._ends = socket.socketpair()
        self._ends[1].setblocking(False)
        self.socket = self._ends[1].fileno()
        # Not one of `threading`'s, which other tools would wait for or report as left over.
        _thread.start_new_thread(self._listen, (stopper,))

    def _listen(self, stopper: Stopper) -> None:
        self._ends[0].setblocking(True)
        while numbers := self._ends[0].recv(64):
            if signal.SIGINT in numbers:
                stopper.end_run()
            if self.displaced not in (-1, self.socket):  # An event loop's, which waits for the same news.
                with contextlib.suppress(OSError):
                    os.write(self.displaced, numbers)


_listener: _Listener | None = None


def _listening(run: Callable[[Feeds, Any], T], feeds: Feeds, stopper: Stopper) -> T:
    global _listener
    if threading.current_thread() is not threading.main_thread():
        return run(feeds, stopper.options)
    if _listener is None or _listener.process != os.getpid():
        _listener = _Listener(stopper)
    displaced: list[int] = []
    try:
        displaced.extend(
            map(signal.set_wakeup_fd, [_listener.socket])
        )  # No interrupt can come between these.
        _listener.displaced = displaced[0]
        return run(feeds, stopper.options)
    finally:
        if displaced:
            signal.set_wakeup_fd(displaced[0])


class Runner:
    """Makes the runs of one graph. They must change nothing but their outputs, since one may be repeated."""

    def __init__(self, steady: bool) -> None:
        self._steady = steady  # Whether the size of the inputs bounds the time. A Loop can take any.
        self._brief = -1  # The most bytes of inputs that have had a brief run.

    def __call__(self, run: Callable[[Feeds, Any], T], feeds: Feeds) -> T:
        """`run` takes the feeds and the runtime's RunOptions."""
        size = 0
        for given in feeds.values():
            size += getattr(given, "nbytes", 0)
        try:
            if size <= self._brief:
                return run(feeds, api.QUIET)
            started = time.monotonic()
            result = _until_done(run, feeds)
        except (MemoryError, *api.FAILURES) as error:
            if not api.ran_out_of_memory(error):
                raise
            _shrink_arena(run, feeds)
            raise api.out_of_memory(error) from error
        if self._steady and time.monotonic() - started < _BRIEF:
            self._brief = size
        return result


def _until_done(run: Callable[[Feeds, Any], T], feeds: Feeds) -> T:
    stopper = _OWN.stopper
    while True:
        stopper.options.terminate = False
        if stopper.gives_up():
            raise Abandoned
        try:
            return _listening(run, feeds, stopper)
        except KeyboardInterrupt as interrupt:
            raise interrupt from None  # The runtime's complaint would bury it.
        except api.FAILURES:
            if not stopper.options.terminate:
                raise


def _shrink_arena(run: Callable[[Feeds, Any], object], feeds: Feeds) -> None:
    """The arena would go on asking for blocks of the size that failed. A run that ends at once resets it."""
    options = api.quiet_run_options()
    options.terminate = True
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    with contextlib.suppress(MemoryError, *api.FAILURES):
        run(feeds, options)
