"""The buttons that drive a background run."""

import re
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import traitlets

from ortlab.api.session import Session
from ortlab.base.errors import DivergedError, UsageError, whole_number
from ortlab.data.datasets import is_dataset
from ortlab.model import custom_ops
from ortlab.training.control import Control
from ortlab.training.sources import as_source
from ortlab.widgets.throttle import Throttle
from ortlab.widgets.view import View, in_clicks, script

_MENDING = ("reset", "optimizer", "loss", "graph", "values", "trainable", "extensions")


class RunControls(View):
    """No handler waits for a step, so that a click is answered at once. `arguments` are those of `start`.

    `before_run` is called before a run starts, with whether it is a new one. `reset` is the Reset button.
    """

    _esm = script("run_controls")
    state: Any = traitlets.Dict().tag(sync=True)

    def __init__(self, session: Session, arguments: dict[str, Any], endless: bool = False) -> None:
        self._endless, self._throttle = endless, Throttle(self._refresh)
        self.before_run: Callable[[bool], None] = lambda is_new: None
        self._session, self._runs = session, 0
        super().__init__()
        self._go_over_to(session, arguments)

    def _go_over_to(self, session: Session, arguments: dict[str, Any]) -> None:
        with self._switching():
            self._session, self._arguments = session, arguments
            self.reset: Callable[[], None] = session.reset
            self._recent = deque[tuple[float, int]](maxlen=12)  # When steps ended, and which.
            self._last_step = (0.0, 0)
            self._begun: Control | None = None
            self._first_epoch = 0  # Of the run that Start began, which Start goes on with after Stop.
            self._latest = self._reported = session.core.control
            self._away_from_first = self._is_starting = False
            self._sources = [session.core.events, session.model.core.events, custom_ops.EVENTS]
            self.error = self._notice = ""
        self._throttle.now()

    def start(self) -> None:
        if self._session.status == "paused":
            self._session.resume()
        elif self._session.status != "running":
            self._start(paused=False)

    def allow_reset(self, notice: str) -> None:
        """The weights are not the first ones, although there are no steps."""
        self._away_from_first, self._notice = True, notice
        self._throttle.now()

    def steps_ahead(self) -> int | None:
        """Those left in the run, or else those that Start would take. None for data of unknown length."""
        session, loop = self._session, self._session.core.loop
        if loop and session.status in ("running", "paused"):
            return loop.steps and loop.first_step + loop.steps - len(session.history.loss)
        engine, epochs = session.core.engine, self._epochs_left()
        count = as_source(engine, self._arguments["data"], self._arguments["batch_size"], learn=True).count
        done = engine.progress.cursor.batches if epochs else 0
        return count and count * (epochs or self._arguments["epochs"]) - done

    def _epochs_left(self) -> int:
        """Of a run that was begun here and broken off; or 0."""
        session = self._session
        if self._begun is not session.core.control or session.status not in ("stopped", "failed"):
            return 0
        return max(self._first_epoch + int(self._arguments["epochs"]) - len(session.history.epochs), 0)

    def _attach(self) -> None:
        super()._attach()
        self._undo.append(self._throttle.cancel)

    def _follows_a_run(self) -> bool:
        return self._session.status == "running"

    def _changed(self, kind: str) -> None:
        if kind == "step":
            self._last_step = time.monotonic(), self._session.core.engine.progress.steps
            self._throttle.request()
            return
        if kind in ("status", "reset"):
            self._recent, self._last_step = deque(maxlen=12), (0.0, 0)
        if kind == "reset":
            self._away_from_first, self._notice = False, ""
        diverged = self._reported is not None and isinstance(self._reported.error, DivergedError)
        if kind in (_MENDING[:5] if diverged else _MENDING):
            self.error = ""
        if kind != "update_norms":
            (self._throttle.request if kind in ("epoch", "values") else self._throttle.now)()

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
        data = self._arguments["data"]
        with self.hold_sync():
            if control is not None and control is not self._latest:
                self._latest, self.error = control, ""
                self._runs += control is not self._begun and not self._is_starting
            active = control is not None and control.active
            self.state = {
                "status": "stopping" if control and active and control.stopping() else status,
                "in_a_cell": bool(control and active and not control.background),
                "waiting": in_clicks(control.waiting) if control and control.waiting else None,
                "runs": self._runs,
                "has_data": self._has_data(),
                "endless": self._endless,
                "can_reset": active or steps > 0 or status == "failed" or self._away_from_first,
                "steps": steps,
                "epochs": len(session.history.epochs),
                "done": None if self._endless else done / total if total else float(status == "finished"),
                "speed": speed if status == "running" else None,
                "left": (total - done) / speed if total and speed and status == "running" else None,
                "settings": {}
                if self._endless
                else {name: self._arguments[name] for name in ("epochs", "batch_size")},
                "ready_batches": not isinstance(data, tuple | dict) and not is_dataset(data),
            }
            if control is not None and control.error is not None and control is not self._reported:
                self._reported, self.error = control, self._explained(control.error)

    def _has_data(self) -> bool:
        return True

    def _start(self, paused: bool) -> None:
        left, self._is_starting = self._epochs_left(), True
        try:
            self.before_run(not left)
            first = self._first_epoch if left else len(self._session.history.epochs)
            with self._showing_warnings():
                self._session.start(
                    **{**self._arguments, "epochs": left or self._arguments["epochs"]}, paused=paused
                )
            self._begun, self._first_epoch = self._session.core.control, first
        finally:
            self._is_starting = False

    def _unseen(self) -> None:
        """A run that was begun here ends with its buttons. Start goes on from where it stopped."""
        if self._begun is not None:
            self._begun.stop(wait=True)

    def _take(self, settings: dict[str, Any] | None) -> None:
        """A click brings the fields as they are typed, so that none is left behind."""
        if self._session.status not in ("running", "paused"):
            for name, value in (settings or {}).items():
                self._on_setting(name, value)

    def _on_start(self, settings: dict[str, Any] | None = None) -> None:
        self._take(settings)
        self.start()

    def _on_pause(self) -> None:
        self._session.pause(wait=False)

    def _on_step(self, settings: dict[str, Any] | None = None) -> None:
        self._take(settings)
        if self._session.status == "running":
            self._session.pause(wait=False)
        elif self._session.status != "paused":
            self._start(paused=True)
        self._session.advance(wait=False)

    def _on_stop(self) -> None:
        self._session.stop(wait=False)
        self._throttle.now()

    def _on_reset(self, runs: int | None = None) -> None:
        """`runs` counts those from cells that the page had seen. A click waits while a cell runs."""
        if runs not in (None, self._runs):
            self._notice = "Reset was clicked before a cell trained, so it was left out."
        elif self._session.status in ("running", "paused"):
            self._on_stop()
            threading.Thread(target=self.reset, name="ortlab reset", daemon=True).start()
        else:
            self.reset()

    def _on_setting(self, name: str, value: Any) -> None:
        label, text = name.replace("_", " ").capitalize(), str(value).strip()
        if not re.fullmatch(r"\d{1,12}", text) or not int(text):
            raise UsageError(f"{label} must be a whole number of at least 1, not {text[:30] or 'nothing'}.")
        self._arguments[name] = whole_number(name, int(text))
        self._throttle.now()
