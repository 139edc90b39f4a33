"""Training curves, live."""

from typing import Any

import numpy as np
import traitlets

from ortlab.arrays import numbers
from ortlab.drawing import curves
from ortlab.errors import UsageError, listing
from ortlab.training.history import History
from ortlab.training.session import Session
from ortlab.widgets.throttle import Throttle
from ortlab.widgets.view import View, expect, script


class LossPlot(View):
    """The loss of each step and each validation result. It sends a few hundred points at most."""

    _esm = script("loss_plot")
    data: Any = traitlets.Dict().tag(sync=True)

    def __init__(self, session: Session | None = None) -> None:
        self._session = None if session is None else expect(session, Session, "LossPlot")
        self._history, self._thinned = session.history if session else History(), curves.Thinned()
        self._throttle = Throttle(self._refresh)
        super().__init__(*([session._events] if session else []))
        self._attach()
        self._undo.append(self._throttle.cancel)
        self._throttle.now()

    @property
    def history(self) -> History:
        return self._session.history if self._session else self._history

    def log(self, loss: Any = None, **validation: Any) -> None:
        """For a loop of your own: add a step's `loss`, or results such as `val_accuracy` at this step."""
        if self._session is not None:
            raise UsageError("This plot follows a session. For a loop of your own, make one with LossPlot().")
        if unknown := [name for name in validation if not name.startswith("val_")]:
            raise UsageError(f"log takes loss, and names that start with val_; not {listing(unknown)}.")
        history, results = self._history, {name: _number(name, value) for name, value in validation.items()}
        if loss is not None:
            history.loss.append(_number("loss", loss))
        if results:
            history.epochs.append({"epoch": len(history.epochs) + 1, "step": len(history.loss), **results})
        self._throttle.request()

    def _changed(self, kind: str) -> None:
        (self._throttle.request if kind in ("step", "epoch") else self._throttle.now)()

    def _refresh(self) -> None:
        history = self.history
        if history is not self._history:
            self._history, self._thinned = history, curves.Thinned()
        loop = (
            self._session._loop if self._session and self._session.status in ("running", "paused") else None
        )
        self.data = {
            "until": loop.first_step + loop.steps if loop and loop.steps else None,
            "loss": self._thinned.of(history.loss).tolist(),
            "validation": list(curves.validation_series(history).items()),
            "marks": history.marks[-20:],
        }

    def _still(self) -> dict[str, Any]:
        return {"image/png": self._history.plot()._repr_png_()} if self._history.loss else {}


def _number(name: str, value: Any) -> float:
    array = numbers(value, np.dtype(np.float64), f"The {name}")
    if array.size != 1:
        raise UsageError(f"{name} must be one number, but has shape {list(array.shape)}.")
    return float(array.item())
