"""A session's curves, live."""

from typing import Any

import traitlets

from ortlab.drawing import curves
from ortlab.training.session import Session
from ortlab.widgets.view import Throttle, View, expect, script


class LossPlot(View):
    """The loss of each step and each validation result. It sends a few hundred points at most."""

    _esm = script("loss_plot")
    data: Any = traitlets.Dict().tag(sync=True)

    def __init__(self, session: Session) -> None:
        self._session = expect(session, Session, "LossPlot")
        self._history, self._thinned = session.history, curves.Thinned()
        self._throttle = Throttle(self._refresh)
        super().__init__(session._events)
        self._undo.append(self._throttle.cancel)
        self._throttle.now()

    def _changed(self, kind: str) -> None:
        (self._throttle.request if kind in ("step", "epoch") else self._throttle.now)()

    def _refresh(self) -> None:
        history = self._session.history
        if history is not self._history:
            self._history, self._thinned = history, curves.Thinned()
        self.data = {
            "loss": self._thinned.of(history.loss).tolist(),
            "validation": list(curves.validation_series(history).items()),
            "marks": history.marks[-20:],
        }

    def _still(self) -> dict[str, Any]:
        return {"image/png": self._history.plot()._repr_png_()} if self._history.loss else {}
