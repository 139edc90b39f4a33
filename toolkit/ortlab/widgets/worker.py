"""Views that measure something in the background, and only while their tab is open."""

import threading
import time
from typing import Any

import traitlets

from ortlab.api.session import Session
from ortlab.base.errors import Error
from ortlab.widgets.view import View, in_clicks

_SHARE = 0.03  # Of a run's time, at most.
_LEAST_GAP = 0.25  # Seconds.


class MeasuringView(View):
    """`_measure` runs in a thread of its own, so that Stop is answered meanwhile."""

    state: Any = traitlets.Dict().tag(sync=True)
    measuring = traitlets.Bool().tag(sync=True)

    def __init__(self, session: Session, arguments: dict[str, Any]) -> None:
        """`arguments` are those of the Workbench's runs."""
        self._session, self._arguments = session, arguments
        self._is_open, self._wanted, self._rested_at = False, False, 0.0
        self._is_due = False  # Whether a step has come since the last measuring began.
        self._thread: threading.Thread | None = None
        self._starting = threading.Lock()
        super().__init__(session.core.events, session.model.core.events)
        if self._listens_when_closed():
            self._attach()

    def show(self, is_open: bool) -> None:
        self._is_open = is_open
        self._detach()
        if is_open or self._listens_when_closed():
            self._attach()
        self._changed("shown")

    def _listens_when_closed(self) -> bool:
        return False

    def wait(self) -> None:
        if thread := self._thread:
            thread.join()

    def _measure(self) -> None:
        raise NotImplementedError

    def _follows_a_run(self) -> bool:
        return self._session.status == "running"

    def _changed(self, kind: str) -> None:
        if not self._is_open or kind in ("epoch", "update_norms"):
            return
        if kind not in ("step", "values"):
            self._request()
        elif not self._is_due:
            self._is_due = True
            self._wait_for_a_turn()

    def _wait_for_a_turn(self) -> None:
        """Steps come in thousands, so the measuring rests between its turns."""
        if not self._is_open or not self._undo:
            self._is_due = False
        elif not self._is_due:
            return
        elif (rest := self._rested_at - time.monotonic()) <= 0:
            self._request()
        else:
            timer = threading.Timer(min(rest, 1), self._wait_for_a_turn)
            timer.daemon = True
            timer.start()

    def _request(self) -> None:
        with self._starting:
            self._wanted, self._is_due, self._rested_at = True, False, float("inf")
            if self._thread is None:
                self._thread = threading.Thread(target=self._work, name="ortlab measuring")
                self._thread.start()

    def _work(self) -> None:
        self.measuring, started = True, time.monotonic()
        while True:
            with self._starting:
                if not self._wanted:
                    now, self._thread, self.measuring = time.monotonic(), None, False
                    self._rested_at = now + max((now - started) / _SHARE, _LEAST_GAP)
                    return
                self._wanted, started = False, time.monotonic()
            try:
                self._measure()
                self.error = ""
            except Exception as error:  # Nobody waits for this thread, so the page must say it.
                own = isinstance(error, Error)
                self.state, self.error = (
                    {},
                    in_clicks(str(error)) if own else f"{type(error).__name__}: {error}",
                )
