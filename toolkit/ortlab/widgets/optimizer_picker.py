"""A form for a session's optimizer."""

from __future__ import annotations

import math
from collections.abc import Callable
from html import escape
from typing import Any

import traitlets

from ortlab.api.session import Session
from ortlab.apps import optimizer_form as forms
from ortlab.base.config import code_of
from ortlab.base.errors import Error, UsageError
from ortlab.optim import base
from ortlab.schedules import Schedule, rate_at
from ortlab.widgets.throttle import Throttle
from ortlab.widgets.view import View, expect, script

_USUAL_UPDATES = 1000  # A schedule's length, where no run's length is known.


class OptimizerPicker(View):
    """A form for a session's optimizer and schedule, with the same choice as Python code.

    A valid entry is assigned to `session.optimizer` at once. A bad one is flagged, and changes nothing.

    Args:
        session: Whose optimizer it shows. The kinds on offer include your subclasses of `optim.Optimizer`.

    Attributes:
        code: The Python that makes the present choice.
        form: The fields that the page shows.
        faults: The message for each field that holds a bad entry.
        preview: The points of the schedule's curve.
        error: The message that the widget shows after a click has failed, or nothing.

    Example:
        >>> ortlab.widgets.OptimizerPicker(ortlab.Session(ortlab.toys.mlp([2, 2]))).code
        'session.optimizer = ortlab.optim.AdamW(lr=0.001)'
    """

    _esm = script("optimizer_picker")
    form: Any = traitlets.Dict().tag(sync=True)
    faults: Any = traitlets.Dict().tag(sync=True)
    preview: Any = traitlets.List().tag(sync=True)
    code = traitlets.Unicode().tag(sync=True)
    _present = traitlets.Int().tag(sync=True)

    def __init__(self, session: Session) -> None:
        self._session = expect(session, Session, "OptimizerPicker")
        self._typed: dict[str, Any] = {}  # A typed weight decay, kept when the kind changes.
        self._fitted: Any = None  # The schedule, if this form sized it to the run's length.
        self._is_editing, self._throttle = False, Throttle(self._show_present)
        super().__init__(session.core.events, base.EVENTS)
        self._attach()
        self._changed("optimizer")

    def _attach(self) -> None:
        super()._attach()
        self._undo.append(self._throttle.cancel)

    def _follows_a_run(self) -> bool:
        return self._session.status == "running"

    def _changed(self, kind: str) -> None:
        if kind in ("step", "status") and self.preview:
            (self._throttle.request if kind == "step" else self._throttle.now)()
        elif kind == "reset":
            self._refit()
            self._show_present()
        elif kind in ("optimizer", "optimizers"):
            optimizer = self._session.optimizer
            with self.hold_sync():
                self.form, self.error = forms.form_of(optimizer), ""
                if not self._is_editing and kind == "optimizer":
                    self.faults, self._typed = {}, {}
                self.code = f"session.optimizer = {code_of(optimizer)}"
                rates = forms.rates_of(optimizer)
                span = max(self._span(rate) for rate in rates.values())
                self.preview = [[key, _points(rate, span)] for key, rate in rates.items()] if span else []
                self._show_present()

    def _show_present(self) -> None:
        self._present = self._updates_made() if self.preview else 0

    def _span(self, rate: Any) -> int:
        if not callable(rate):
            return 0
        made = self._updates_made()
        return max(rate.span, made) if isinstance(rate, Schedule) else max(2 * made, _USUAL_UPDATES)

    def _updates_made(self) -> int:
        return self._session.core.state.optimizer.updates

    def _steps_ahead(self) -> int | None:
        """Those left in the run; or, with none, as many as the last one had."""
        session, loop = self._session, self._session.core.run
        if loop is None or not loop.steps:
            return None
        active = session.status in ("running", "paused")
        return loop.first_step + loop.steps - len(session.history.loss) if active else loop.steps

    def _place(self) -> tuple[int, int]:
        steps = self._steps_ahead()
        return self._updates_made(), -(-steps // self._session.accumulate) if steps else _USUAL_UPDATES

    def _assign(self, optimizer: base.Optimizer, fitted: bool | None = None) -> None:
        """`fitted` says whether its schedule is sized to the run. By default that stays as it was."""
        fitted = self._is_fitted() if fitted is None else fitted
        self._is_editing = True
        try:
            self._session.optimizer = optimizer
        finally:
            self._is_editing = False
        self._fitted = optimizer.lr if fitted else None

    def _is_fitted(self) -> bool:
        return self._fitted is not None and self._fitted == self._session.optimizer.lr

    def _refit(self) -> None:
        if self._is_fitted():
            try:
                self._assign(forms.spanning(self._session.optimizer, *self._place()))
            except Error as error:  # The data no longer fits, so the length of a run is not known.
                self.error = str(error)

    def _on_kind(self, kind: str) -> None:
        self._assign(forms.with_kind(self._session.optimizer, kind, self._typed))
        self.faults = {}

    def _on_schedule(self, schedule: str) -> None:
        optimizer, fitted = self._session.optimizer, schedule in forms.SCHEDULES
        place: tuple[int, ...] = self._place() if fitted else ()
        if fitted and not self._is_fitted() and (own := forms.place_of(optimizer)):
            place, fitted = own, False  # The user has said where it lies, in Python or by typing.
        self._assign(forms.with_schedule(optimizer, schedule, *place), fitted)
        self.faults = {}

    def _on_field(self, name: str, text: str) -> None:
        if [name, text] in self.form["fields"]:
            self._edit(name, lambda optimizer: optimizer, typed=name == "weight_decay")
        else:
            self._edit(
                name,
                lambda optimizer: forms.with_field(optimizer, name, text),
                name == "weight_decay",
                name in forms.SPAN,
            )

    def _on_patterns(self, name: str, rows: list[list[str]]) -> None:
        def change(optimizer: base.Optimizer) -> base.Optimizer:
            changed = forms.with_patterns(optimizer, name, rows)
            for pattern, _ in rows:
                self._session.model.core.matching(pattern.strip())
            return changed

        self._edit(name, change, typed=name == "weight_decay")

    def _edit(
        self, name: str, change: Callable[[base.Optimizer], base.Optimizer], typed: bool, moves: bool = False
    ) -> None:
        try:
            self._assign(change(self._session.optimizer), False if moves else None)
        except Error as error:
            self.faults = {**self.faults, name: str(error)}
            return
        self.faults = {key: text for key, text in self.faults.items() if key != name}
        if typed:
            self._typed = {name: getattr(self._session.optimizer, name)}

    def _still(self) -> dict[str, Any]:
        return {"text/html": f"<samp>{escape(self.code)}</samp>"}


class RunPicker(OptimizerPicker):
    """The picker of a Workbench, which knows how long its next run will be."""

    def __init__(self, session: Session, steps_ahead: Callable[[], int | None]) -> None:
        self._tell_steps = steps_ahead
        super().__init__(session)

    def before_run(self, is_new: bool) -> None:
        for name, fault in self.faults.items():
            raise UsageError(f"Mend the optimizer's {name} first. {fault}")
        if is_new:
            self._refit()

    def use_rate(self, rate: float) -> None:
        self._edit("lr", lambda optimizer: forms.with_highest_rate(optimizer, rate), typed=False)

    def _steps_ahead(self) -> int | None:
        return self._tell_steps()

    def __repr__(self) -> str:
        return "OptimizerPicker()"


def _points(rate: Any, span: int) -> list[list[float]]:
    points = []
    for step in sorted({math.ceil(span * part / 200) for part in range(201)}):
        try:
            points.append([step, rate_at(rate, step)])
        except (Error, LookupError, ArithmeticError, ValueError):
            break  # A user's function may be defined only as far as the run goes.
    return points
