"""The buttons that drive a background run."""

from typing import Any

import traitlets

from ortlab.errors import whole_number
from ortlab.training.session import Session
from ortlab.widgets.throttle import Throttle
from ortlab.widgets.view import View, script


class RunControls(View):
    """No handler waits for a step, so that a click is answered at once."""

    _esm = script("run_controls")
    state: Any = traitlets.Dict().tag(sync=True)

    def __init__(self, session: Session, data: Any, settings: dict[str, Any]) -> None:
        self._session, self._data, self._settings = session, data, settings
        self._throttle = Throttle(self._refresh)
        super().__init__(session._events)
        self._attach()
        self._undo.append(self._throttle.cancel)
        self._throttle.now()

    def _changed(self, kind: str) -> None:
        (self._throttle.request if kind in ("step", "epoch") else self._throttle.now)()

    def _refresh(self) -> None:
        session, loop, control = self._session, self._session._loop, self._session._control
        steps, done = len(session.history.loss), 0.0
        if loop is not None and loop.steps:
            done = min((steps - loop.first_step) / loop.steps, 1)
        with self.hold_sync():
            self.state = {
                "status": session.status,
                "steps": steps,
                "epochs": len(session.history.epochs),
                "done": done,
                "settings": {name: self._settings[name] for name in ("epochs", "batch_size")},
            }
            if control is not None and control.error is not None:
                self.error = f"{type(control.error).__name__}: {control.error}"

    def _on_start(self) -> None:
        if self._session.status == "paused":
            self._session.resume()
        else:
            self._session.start(self._data, **self._settings)

    def _on_pause(self) -> None:
        self._session.pause(wait=False)

    def _on_step(self) -> None:
        if self._session.status != "paused":
            self._session.start(self._data, **self._settings, paused=True)
        self._session.advance(wait=False)

    def _on_stop(self) -> None:
        self._session.stop(wait=False)

    def _on_reset(self) -> None:
        self._session.reset()

    def _on_setting(self, name: str, value: Any) -> None:
        self._settings[name] = whole_number(name, value)
        self._throttle.now()
