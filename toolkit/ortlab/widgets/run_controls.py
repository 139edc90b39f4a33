"""The buttons that drive a background run."""

import threading
import time
from collections import deque
from typing import Any

import traitlets

from ortlab.errors import whole_number
from ortlab.training.control import Control
from ortlab.training.session import Session
from ortlab.widgets.throttle import Throttle
from ortlab.widgets.view import View, script


class RunControls(View):
    """No handler waits for a step, so that a click is answered at once. `arguments` are those of `start`."""

    _esm = script("run_controls")
    state: Any = traitlets.Dict().tag(sync=True)

    def __init__(self, session: Session, arguments: dict[str, Any], endless: bool = False) -> None:
        self._session, self._arguments, self._endless = session, arguments, endless
        self._throttle = Throttle(self._refresh)
        self._recent = deque[tuple[float, int]](maxlen=12)  # When steps ended, and which.
        self._last_step = (0.0, 0)
        self._begun: Control | None = None
        super().__init__(session.core.events)
        self._attach()
        self._throttle.now()

    def _attach(self) -> None:
        super()._attach()
        self._undo.append(self._throttle.cancel)

    def _changed(self, kind: str) -> None:
        if kind == "step":
            self._last_step = time.monotonic(), self._session.core.engine.progress.steps
        elif kind in ("status", "reset"):
            self._recent, self._last_step = deque(maxlen=12), (0.0, 0)
        (self._throttle.request if kind in ("step", "epoch") else self._throttle.now)()

    def _speed(self) -> float | None:
        """Steps a second, lately. The first step of a run, which builds the graph, does not count."""
        recent, last = self._recent, self._last_step
        if last[1] and (not recent or last[1] > recent[-1][1]):
            recent.append(last)
        seconds = recent[-1][0] - recent[0][0] if recent else 0
        return (recent[-1][1] - recent[0][1]) / seconds if seconds > 0 else None

    def _refresh(self) -> None:
        session, loop, control = self._session, self._session.core.loop, self._session.core.control
        steps, status, speed = len(session.history.loss), session.status, self._speed()
        total = loop.steps if loop is not None and not self._endless else None
        done = min(steps - loop.first_step, total) if loop and total else 0
        with self.hold_sync():
            self.state = {
                "status": "stopping" if control and control.active and control.stopping() else status,
                "steps": steps,
                "epochs": len(session.history.epochs),
                "done": None if self._endless else done / total if total else float(status == "finished"),
                "speed": speed if status == "running" else None,
                "left": (total - done) / speed if total and speed and status == "running" else None,
                "settings": {}
                if self._endless
                else {name: self._arguments[name] for name in ("epochs", "batch_size")},
            }
            if control is not None and control.error is not None:
                self.error = f"{type(control.error).__name__}: {control.error}"

    def _start(self, paused: bool) -> None:
        self._session.start(**self._arguments, paused=paused)
        self._begun = self._session.core.control

    def _sleep(self) -> None:
        """A run that was begun here ends with its buttons. Start goes on from where it stopped."""
        if self._begun is not None:
            self._begun.stop(wait=True)
        super()._sleep()

    def _on_start(self) -> None:
        if self._session.status == "paused":
            self._session.resume()
        else:
            self._start(paused=False)

    def _on_pause(self) -> None:
        self._session.pause(wait=False)

    def _on_step(self) -> None:
        if self._session.status == "running":
            self._session.pause(wait=False)
        elif self._session.status != "paused":
            self._start(paused=True)
        self._session.advance(wait=False)

    def _on_stop(self) -> None:
        self._session.stop(wait=False)
        self._throttle.now()

    def _on_reset(self) -> None:
        if self._session.status in ("running", "paused"):
            self._on_stop()
            threading.Thread(target=self._session.reset, name="ortlab reset", daemon=True).start()
        else:
            self._session.reset()

    def _on_setting(self, name: str, value: Any) -> None:
        self._arguments[name] = whole_number(name, value)
        self._throttle.now()
