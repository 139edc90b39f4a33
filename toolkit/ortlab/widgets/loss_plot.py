"""Training curves, live."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import traitlets

from ortlab.api.session import Session
from ortlab.base.arrays import numbers
from ortlab.base.errors import UsageError, whole_number
from ortlab.base.tables import shown
from ortlab.base.typing import ArrayLike
from ortlab.drawing import curves, figures
from ortlab.experiments.results import Sweep
from ortlab.graph.signature import Array
from ortlab.training.history import History
from ortlab.widgets.throttle import Throttle
from ortlab.widgets.view import View, script, style

MOST_RUNS = 30
_POINTS = 400  # The most points in one curve. A panel's curves together get four times as many.


class _Run:
    """A session, or the histories of several seeds."""

    def __init__(self, given: Session | list[History]) -> None:
        self.given, self._curves, self._most = given, list[curves.Curves](), 0

    @property
    def histories(self) -> list[History]:
        return [self.given.history] if isinstance(self.given, Session) else self.given

    def rows(self, window: curves.Window | None, most: int) -> dict[str, dict[str, Array]]:
        histories = self.histories
        if most != self._most or [id(each.history) for each in self._curves] != list(map(id, histories)):
            self._curves, self._most = [curves.Curves(history, most) for history in histories], most
        rows = [each.rows(window) for each in self._curves]
        return rows[0] if len(rows) == 1 else curves.across_seeds(rows)


class LossPlot(View):
    """Shows training curves, live. Point at one for its values, and drag across it to zoom.

    Args:
        session: A session to follow, a history, the result of `ortlab.sweep`, or a dict of up to 30 runs by
            name. There, a list of histories is one run, drawn as a band. Leave it out to `log` your own loop.

    Attributes:
        smoothing: How much the loss curve is smoothed, from 0 to 0.99. Assignable.
        log_scale: Whether the loss has a logarithmic axis. Assignable.
        data: The points that the page draws. For the full values, use `history`.
        error: The message that the widget shows after a click has failed, or nothing.

    Example:
        >>> session = ortlab.Session(ortlab.toys.mlp([2, 2]))
        >>> plot = ortlab.widgets.LossPlot(session)
        >>> history = session.fit(ortlab.toys.points("blobs"), epochs=2, progress=False)
        >>> len(plot.history.epochs)
        2
    """

    _esm = script("chart", "loss_plot")
    _css = style("loss_plot")
    data: Any = traitlets.Dict().tag(sync=True)
    smoothing = traitlets.Float(0.8, min=0, max=0.99).tag(sync=True)
    log_scale = traitlets.Bool(False).tag(sync=True)

    def __init__(
        self,
        session: Session | History | Sweep | Mapping[str, Session | History | list[History]] | None = None,
    ) -> None:
        self._own = History() if session is None else None
        self._runs: dict[str, _Run] = {}
        self._faint: dict[str, _Run] = {}
        self._drawn: tuple[object, dict[str, Any]] = None, {}
        self._window: curves.Window | None = None
        self._throttle = Throttle(self._refresh)
        super().__init__()
        given = session.histories if isinstance(session, Sweep) else self._own or session
        for name, run in given.items() if isinstance(given, Mapping) else [("this run", given)]:
            self._add(run, name)
        self._attach()
        self._throttle.now()

    @property
    def history(self) -> History:
        """The history of the first run, or what `log` has recorded."""
        return next((history for run in self._runs.values() for history in run.histories), History())

    def add(self, run: Session | History | list[History], name: str | None = None) -> LossPlot:
        """Show another run, to compare it with those in the plot.

        Args:
            run: A session, a history, or a list of histories, which is drawn as a band.
            name: Its name in the legend. By default, a number.

        Returns:
            The plot itself.

        Example:
            >>> model, data = ortlab.toys.mlp([2, 2]), ortlab.toys.points("blobs")
            >>> adam, sgd = (ortlab.Session(model.copy(), optimizer=name) for name in ("Adam", "SGD"))
            >>> ortlab.widgets.LossPlot({"Adam": adam.fit(data)}).add(sgd.fit(data), "SGD")
            LossPlot()
        """
        self._add(run, name or f"run {len(self._runs) + 1}")
        self._detach()
        self._attach()
        self._throttle.now()
        return self

    def zoom(self, first: int | None = None, last: int | None = None) -> LossPlot:
        """Show only some steps, in finer detail. With no arguments, show all again.

        Args:
            first: The first step to show. By default, the run's first.
            last: The last one. By default, the run's last.

        Returns:
            The plot itself.

        Example:
            >>> history = ortlab.Session(ortlab.toys.mlp([2, 2])).fit(ortlab.toys.points("blobs"))
            >>> ortlab.widgets.LossPlot(history).zoom(2, 8)
            LossPlot()
        """
        start = whole_number("first", first or 0, least=0)
        self._window = (
            None
            if first is last is None
            else (start, whole_number("last", 2**53 if last is None else last, least=start + 1))
        )
        self._throttle.now()
        return self

    def log(
        self, loss: ArrayLike | None = None, *, lr: ArrayLike | None = None, **results: ArrayLike
    ) -> None:
        """Record a step or some results of your own training loop, in a plot that has no session.

        Args:
            loss: The loss of one step: a number, or a tensor that holds one. Each counts as a step.
            lr: That step's learning rate. It holds until the next is given.
            results: Other numbers at this step, such as `val_loss=` or `val_accuracy=`.

        Example:
            >>> plot = ortlab.widgets.LossPlot()
            >>> for loss in (0.9, 0.5, 0.4):
            ...     plot.log(loss, lr=0.01)
            >>> plot.log(val_loss=0.45)
            >>> plot.history
            History(3 steps, 1 epochs, val_loss=0.45)
        """
        if (history := self._own) is None:
            raise UsageError("This plot follows a session. For a loop of your own, make one with LossPlot().")
        if results.keys() & {"step", "epoch"}:
            raise UsageError("log counts steps and epochs itself: each loss is a step.")
        measured = {name: _number(name, value) for name, value in results.items()}
        rate, loss = (
            None if value is None else _number(name, value) for name, value in (("lr", lr), ("loss", loss))
        )
        if loss is not None:
            history.loss.append(loss)
        if rate is not None or history.lr:  # A rate holds until the next is given.
            history.lr += [history.lr[-1] if history.lr else rate or 0.0] * (
                len(history.loss) - len(history.lr)
            )
            if rate is not None and history.lr:
                history.lr[-1] = rate
        if measured:
            history.epochs.append({"epoch": len(history.epochs) + 1, "step": len(history.loss), **measured})
        self._throttle.request()

    def _add(self, run: Any, name: str) -> None:
        run = [run] if isinstance(run, History) else run
        if not isinstance(run, Session) and not (
            isinstance(run, list) and all(isinstance(each, History) for each in run)
        ):
            raise UsageError(f"LossPlot takes an ortlab.Session, History or sweep, not {type(run).__name__}.")
        if len(self._runs) >= MOST_RUNS:
            raise UsageError(f"A plot shows at most {MOST_RUNS} runs.")
        self._runs = self._runs | {str(name): _Run(run)}
        self._sources = list(
            {
                id(each.given): each.given.core.events
                for each in self._runs.values()
                if isinstance(each.given, Session)
            }.values()
        )

    def _attach(self) -> None:
        super()._attach()
        self._undo.append(self._throttle.cancel)

    def _follows_a_run(self) -> bool:
        sessions = (run.given for run in self._runs.values() if isinstance(run.given, Session))
        return bool(self._undo) and any(session.status == "running" for session in sessions)

    def _changed(self, kind: str) -> None:
        self._window = None if kind == "reset" else self._window
        (self._throttle.request if kind in ("step", "epoch") else self._throttle.now)()

    def _on_zoom(self, first: int | None, last: int | None) -> None:
        self.zoom(first, last)

    def _refresh(self) -> None:
        runs, faint, window = self._runs, self._faint, self._window
        most, first = (
            min(_POINTS, 4 * _POINTS // max(len(runs) + len(faint), 1)),
            next(iter(runs.values()), _Run([])).given,
        )
        loop = (
            first.core.run if isinstance(first, Session) and first.status in ("running", "paused") else None
        )
        marks = [mark for mark in self.history.marks if not window or window[0] <= mark[0] <= window[1]]
        self.data = {
            "until": loop.first_step + loop.steps if loop and loop.steps else None,
            "steps": max(
                (len(history.loss) for run in runs.values() for history in run.histories), default=0
            ),
            "reach": max((len(run.histories[0].loss) for run in faint.values()), default=0),
            "window": window,
            "marks": [[step, shown(text, 120)] for step, text in marks[-50:]],
            "runs": [
                {
                    "name": shown(name, 60),
                    "faint": run.given is not runs.get(name, _Run([])).given,
                    # As float64 bytes: rows of step, lowest, mean and highest.
                    "curves": [
                        [shown(measure, 60), shown(kind, 60), rows.tobytes()]
                        for measure, kinds in run.rows(window, most).items()
                        for kind, rows in kinds.items()
                    ],
                }
                for name, run in (*runs.items(), *faint.items())
            ],
        }

    def _still(self) -> dict[str, Any]:
        runs = {
            name: run.histories
            for name, run in (self._runs | self._faint).items()
            if any(each.loss for each in run.histories)
        }
        histories = [history for each in runs.values() for history in each]
        if not histories:
            return {}
        key = list(runs), [(id(each), len(each.loss), len(each.epochs), each.loss[-1:]) for each in histories]
        if key != self._drawn[0]:
            figure = figures.sweep_figure(runs) if histories[1:] else histories[0].plot()
            self._drawn = key, {"image/png": figures.png_of(figure)}
        return self._drawn[1]


class SessionPlot(LossPlot):
    """The plot of a `fit` or a Workbench."""

    _held: dict[str, Any] | None = None

    def lay_under(self, runs: Mapping[str, History]) -> None:
        """Show earlier runs, faintly."""
        self._faint = {name: _Run([history]) for name, history in runs.items()}
        self._throttle.now()

    def hold(self) -> None:
        """Stay as it is now, whatever the session does next."""
        self._detach()
        self._runs, self._sources = {name: _Run([self.history]) for name in self._runs}, []
        self._throttle.now()
        self._held = self._still()

    def _still(self) -> dict[str, Any]:
        return super()._still() if self._held is None else self._held

    def __repr__(self) -> str:
        return "LossPlot()"


def _number(name: str, value: Any) -> float:
    if type(value) is float and value - value == 0:
        return value
    array = numbers(value, np.dtype(np.float64), f"The {name}")
    if array.size != 1:
        raise UsageError(f"{name} must be one number, but has shape {list(array.shape)}.")
    return float(array.item())
