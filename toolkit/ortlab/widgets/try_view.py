"""A sample of the user's own, and what the model makes of it."""

from typing import Any

import traitlets

from ortlab.apps.project import Project
from ortlab.apps.trying import Trial
from ortlab.base.errors import Error
from ortlab.widgets.view import script, style
from ortlab.widgets.worker import MeasuringView


class TryView(MeasuringView):
    """The answers come first, and the slower explanation after them."""

    _esm = script("try")
    _css = style("workbench")
    form: Any = traitlets.Dict().tag(sync=True)
    sample: Any = traitlets.Dict().tag(sync=True)
    explanation: Any = traitlets.Dict().tag(sync=True)

    def __init__(self, project: Project) -> None:
        self._trial = Trial(project)
        super().__init__(project.session, project.arguments)
        self._show_form()

    def show(self, is_open: bool) -> None:
        trial = self._trial
        if not is_open:
            trial.rest()
        elif trial.sample is None and trial.has_samples and trial.kind != "prompt":
            self._received(self, {"action": "another"}, [])
        super().show(is_open)

    def _changed(self, kind: str) -> None:
        if kind in ("graph", "shown"):
            self._show_form()
        super()._changed(kind)

    def _show_form(self) -> None:
        trial = self._trial
        self.form = {"kind": trial.kind, "fields": trial.fields(), "has_samples": trial.has_samples}

    def _measure(self) -> None:
        trial, sample = self._trial, self._trial.sample
        self.state = {"answers": [] if sample is None else trial.answers()}
        if sample is None or sample is not trial.sample:
            return
        try:
            found = trial.explanation()
            self.explanation = {"html": found._repr_html_()} if found else {}
        except Error as error:  # Some outputs have none, such as a class for each pixel.
            self.explanation = {"why_not": str(error)}

    def _taken(self) -> None:
        self.sample, self.explanation = self._trial.shown, {}
        self._request()

    def _on_text(self, text: str) -> None:
        self._trial.take_text(text)
        self._taken()

    def _on_row(self, row: dict[str, str]) -> None:
        self._trial.take_row(row)
        self._taken()

    def _on_picture(self, content: Any) -> None:
        self._trial.take_picture(bytes(content))
        self._taken()

    def _on_another(self) -> None:
        self._trial.take_from_data()
        self._taken()
