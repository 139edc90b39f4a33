"""The buttons that drive a background run."""

import threading
import time
from collections import deque
from typing import Any

import traitlets

from ortlab.api.session import Session
from ortlab.apps.project import Project
from ortlab.apps.runner import SETTINGS, Runner, stopped_early
from ortlab.base.errors import DivergedError
from ortlab.base.events import Events
from ortlab.data.datasets import is_dataset
from ortlab.model import custom_ops
from ortlab.training.control import Control
from ortlab.widgets.throttle import Throttle
from ortlab.widgets.view import View, in_clicks, script

_DIVERGED = "This run diverged, and its weights are of no use. Press Reset, and lower the learning rate."
_NEXT = "Next, look at the Results, Try a sample of your own, or Save the model."
_MENDING = ("reset", "optimizer", "loss", "graph", "values", "trainable", "extensions")


class RunControls(View):
    """Shows a `Runner`, with the speed of its run. `arguments` are those of `session.start`."""

    _esm = script("run_controls")
    state: Any = traitlets.Dict().tag(sync=True)

    def __init__(self, session: Session, arguments: dict[str, Any], endless: bool = False) -> None:
        self._endless, self._throttle = endless, Throttle(self._refresh)
        self._session, self._runs = session, 0
        super().__init__()
        self._go_over_to(session, arguments)

    def _go_over_to(self, session: Session, arguments: dict[str, Any]) -> None:
        self._show(Runner(session, arguments))

    def _show(self, runner: Runner, *sources: Events) -> None:
        session = runner.session
        with self._switching():
            self._runner, self._session, self._arguments = runner, session, runner.arguments
            self._recent = deque[tuple[float, int]](maxlen=12)  # When steps ended, and which.
            self._last_step = (0.0, 0)
            self._latest = self._reported = session.core.control
            self._sources = [session.core.events, session.model.core.events, custom_ops.EVENTS, *sources]
            self.error = self._notice = ""
        self._throttle.now()

    @property
    def _begun(self) -> Control | None:
        return self._runner.begun

    def start(self) -> None:
        if self._runner.is_active:
            self._runner.start()
        else:
            self._start(paused=False)

    def _attach(self) -> None:
        super()._attach()
        self._undo.append(self._throttle.cancel)

    def _follows_a_run(self) -> bool:
        return self._session.status == "running"

    def _changed(self, kind: str) -> None:
        if kind == "step":
            self._last_step = time.monotonic(), self._session.core.state.steps
            self._throttle.request()
            return
        if kind in ("status", "reset"):
            self._recent, self._last_step = deque(maxlen=12), (0.0, 0)
        if kind == "reset":
            self._notice = ""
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
        session, loop, control = self._session, self._session.core.run, self._session.core.control
        steps, status, speed = len(session.history.loss), session.status, self._speed()
        total = loop.steps if loop is not None and not self._endless else None
        done = min(steps - loop.first_step, total) if loop and total else 0
        data = self._arguments["data"]
        with self.hold_sync():
            if control is not None and control is not self._latest:
                self._latest, self.error = control, ""
                self._runs += control is not self._begun and not self._runner.is_starting
            active = control is not None and control.active
            self.state = {
                "status": "stopping" if control and active and control.stopping() else status,
                "in_a_cell": bool(control and active and not control.background),
                "waiting": in_clicks(control.waiting) if control and control.waiting else None,
                "runs": self._runs,
                "has_data": self._has_data(),
                "endless": self._endless,
                "can_reset": active or steps > 0 or status == "failed",
                "steps": steps,
                "epochs": len(session.history.epochs),
                "done": None if self._endless else done / total if total else float(status == "finished"),
                "speed": speed if status == "running" else None,
                "left": (total - done) / speed if total and speed and status == "running" else None,
                "settings": {} if self._endless else {name: self._arguments[name] for name in SETTINGS},
                "ready_batches": not isinstance(data, tuple | dict) and not is_dataset(data),
            } | self._more_state()
            if control is not None and control.error is not None and control is not self._reported:
                self._reported, self.error = control, self._explained(control.error)

    def _has_data(self) -> bool:
        return True

    def _more_state(self) -> dict[str, Any]:
        return {}

    def _start(self, paused: bool) -> None:
        with self._showing_warnings():
            self._runner.begin(paused)

    def _reset(self) -> None:
        self._session.reset()

    def _unseen(self) -> None:
        """A run that was begun here ends with its buttons. Start goes on from where it stopped."""
        if self._begun is not None:
            self._begun.stop(wait=True)

    def _take(self, settings: dict[str, Any] | None) -> None:
        """A click brings the fields as they are typed, so that none is left behind."""
        if not self._runner.is_active:
            for name, value in (settings or {}).items():
                self._on_setting(name, value)

    def _on_start(self, settings: dict[str, Any] | None = None) -> None:
        self._take(settings)
        self.start()

    def _on_pause(self) -> None:
        self._session.pause(wait=False)

    def _on_step(self, settings: dict[str, Any] | None = None) -> None:
        self._take(settings)
        if not self._runner.is_active:
            self._start(paused=True)
        self._runner.step()

    def _on_stop(self) -> None:
        self._session.stop(wait=False)
        self._throttle.now()

    def _on_reset(self, runs: int | None = None) -> None:
        """`runs` counts those from cells that the page had seen. A click waits while a cell runs."""
        if runs not in (None, self._runs):
            self._notice = "Reset was clicked before a cell trained, so it was left out."
        elif self._runner.is_active:
            self._on_stop()
            threading.Thread(target=self._reset, name="ortlab reset", daemon=True).start()
        else:
            self._reset()

    def _on_setting(self, name: str, value: Any) -> None:
        self._runner.set(name, value)
        self._throttle.now()


class ProjectControls(RunControls):
    """Those of a Workbench, whose Reset keeps the run."""

    def __init__(self, project: Project) -> None:
        self._project = project
        super().__init__(project.session, project.arguments)

    def _go_over_to(self, session: Session, arguments: dict[str, Any]) -> None:
        self._show(self._project.runner, self._project.events)

    def _more_state(self) -> dict[str, Any]:
        project, session, warning = self._project, self._session, ""
        state: dict[str, Any] = {"stops_early": self._runner.stops_early, "note": project.note}
        if project.origin or project.note:
            state["can_reset"] = True
        if session.status == "finished" and project.split and project.split.title and not project.runs.runs:
            state["note"] = _NEXT
        if (best := session.history.kept) and not self._runner.is_active:
            state["note"] = f"The model has the weights of epoch {best['epoch']}, its best."
        if stopped_early(session):
            state |= {"status": "stopped early", "done": 1}
        if not self._runner.is_active and session.history.loss and project.has_diverged:
            warning = "" if session.status == "failed" else _DIVERGED
            state["note"] = ""
        return state | {"warning": warning or project.warning_of_leak()}

    def _reset(self) -> None:
        self._project.reset()

    def _on_reset(self, runs: int | None = None) -> None:
        self._project.ask_before_keeping()
        super()._on_reset(runs)

    def _on_stop_early(self, wanted: bool) -> None:
        self._runner.stop_early(bool(wanted))
        self._throttle.now()
