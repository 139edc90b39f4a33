"""The finished runs, side by side."""

from typing import Any

import traitlets

from ortlab.apps.workbench import Controller
from ortlab.base import tables
from ortlab.widgets.loss_plot import SessionPlot
from ortlab.widgets.view import View, script, style

_MOST_CURVES = 20


class RunsView(View):
    _esm = script("runs")
    _css = style("workbench")
    state: Any = traitlets.Dict().tag(sync=True)

    def __init__(self, controller: Controller, plot: SessionPlot) -> None:
        self._controller, self._runs, self._plot = controller, controller.runs, plot
        super().__init__(controller.working.events)
        self._attach()
        self._changed("runs")

    def _changed(self, kind: str) -> None:
        runs = self._runs
        drawn = list(runs.runs.items())[-_MOST_CURVES:]
        self.state = {
            "rows": self._controller.rows(),
            "first_drawn": len(runs.runs) - len(drawn),
            "forgotten": runs.forgotten,
            "memory": f"{tables.bytes_text(runs.used)} of {runs.budget / 2**20:g} MB",
        }
        self._plot.lay_under({name: run.history for name, run in drawn})

    def table(self) -> str:
        rows = [
            [row["name"], row["settings"], row["steps"], ", ".join([row["scores"], *row["marks"]])]
            for row in self.state["rows"]
        ]
        return tables.as_html([["Run", "Settings", "Steps", "Held out"], *rows], 2) if rows else ""

    def _on_restore(self, name: str | None) -> None:
        self._controller.working.ask_before_keeping()
        self._controller.restore(name)

    def _on_rename(self, name: str, new: str) -> None:
        if name in self._runs.runs:  # A rename comes twice: on Enter, and on losing focus.
            self._runs.rename(name, tables.shown(new.strip(), 60))
            self._changed("runs")

    def _on_forget(self, name: str) -> None:
        self._runs.forget(name)
        self._changed("runs")

    def _on_recall(self) -> None:
        self._runs.recall()
        self._changed("runs")
