"""A form for a session's optimizer."""

import math
from html import escape
from typing import Any

import traitlets

from ortlab.errors import Error
from ortlab.step.schedules import Schedule, rate_at
from ortlab.training.session import Session
from ortlab.training.source_code import code_of
from ortlab.widgets import optimizer_form as forms
from ortlab.widgets.view import View, expect, script


class OptimizerPicker(View):
    """A valid entry is assigned to `session.optimizer` at once. A bad one is flagged and changes nothing."""

    _esm = script("optimizer_picker")
    form: Any = traitlets.Dict().tag(sync=True)
    faults: Any = traitlets.Dict().tag(sync=True)
    preview: Any = traitlets.List().tag(sync=True)
    code = traitlets.Unicode().tag(sync=True)

    def __init__(self, session: Session) -> None:
        self._session = expect(session, Session, "OptimizerPicker")
        super().__init__(session.core.events)
        self._attach()
        self._changed("optimizer")

    def _changed(self, kind: str) -> None:
        if kind != "optimizer":
            return
        optimizer = self._session.optimizer
        with self.hold_sync():
            self.form, self.faults = forms.form_of(optimizer), {}
            self.code = f"session.optimizer = {code_of(optimizer)}"
            self.preview = (
                self._rates(optimizer.lr)
                if isinstance(optimizer.lr, Schedule) or callable(optimizer.lr)
                else []
            )

    def _rates(self, rate: Any) -> list[list[float]]:
        span = rate.span if isinstance(rate, Schedule) else max(2 * len(self._session.history.loss), 1000)
        points = []
        for step in sorted({math.ceil(span * part / 200) for part in range(201)}):
            try:
                points.append([step, rate_at(rate, step)])
            except (Error, LookupError, ArithmeticError, ValueError):
                break  # A user's function may be defined only as far as the run goes.
        return points

    def _on_kind(self, kind: str) -> None:
        self._session.optimizer = forms.with_kind(self._session.optimizer, kind)

    def _on_schedule(self, schedule: str) -> None:
        self._session.optimizer = forms.with_schedule(self._session.optimizer, schedule)

    def _on_field(self, name: str, text: str) -> None:
        try:
            self._session.optimizer = forms.with_field(self._session.optimizer, name, text)
        except Error as error:
            self.faults = {**self.faults, name: str(error)}

    def _still(self) -> dict[str, Any]:
        return {"text/html": f"<code>{escape(self.code)}</code>"}
