"""`session.report`, before training and now."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import traitlets

from ortlab.apps.data_preview import as_page
from ortlab.apps.project import Project
from ortlab.apps.run_store import untrained
from ortlab.base.errors import DataError
from ortlab.base.tables import shown
from ortlab.inspection.report import SHOWN, Report, caption, has_sample_losses
from ortlab.widgets.view import script, style
from ortlab.widgets.worker import MeasuringView

_MOST_CLASSES, _WORST = 20, 12


class Results(MeasuringView):
    _esm = script("chart", "results")
    _css = style("workbench")
    cell: Any = traitlets.Dict().tag(sync=True)

    def __init__(self, project: Project) -> None:
        self._project = project
        self._reports: dict[str, Report] = {}
        self._before: Report | None = None
        self._before_is_for: object = None
        self._cell: tuple[str, int, int] | None = None
        super().__init__(project.session, project.arguments)

    def _measure(self) -> None:
        session, held_out = self._session, self._arguments["validation"]
        data, size = self._arguments["data"] if held_out is None else held_out, self._arguments["batch_size"]
        if isinstance(data, Iterator):
            raise DataError("An iterator gives its batches once, and training needs them. Pass a list.")
        steps, core = self._project.steps, session.model.core
        reports = {"now": session.report(data, size)}
        if session.core.first_values.values:
            # A reset begins a new history, and may have changed which weights are the first.
            key = core.contents, session.loss, id(session.history), dict(core.preprocessor.classes)
            if self._before is None or key != self._before_is_for:
                self._before, self._before_is_for = untrained(session).report(data, size), key
            if steps or not np.array_equal(self._before.losses, reports["now"].losses):
                reports = {"before": self._before} | reports
        self._reports = reports
        titles = {"before": "Before training", "now": f"After {steps:,} steps" if steps else "Now"}
        chosen = reports["now"]._tally.busiest(_MOST_CLASSES) if reports["now"].task == "classes" else []
        with self.hold_sync():
            self.state = {
                "about": f"{len(reports['now'].losses):,} {self._samples_are()}",
                "sides": [
                    {"key": key, "title": titles[key]} | _side(each, chosen) for key, each in reports.items()
                ],
            }
            self._show_cell()

    def _samples_are(self) -> str:
        if self._arguments["validation"] is None:
            return "training samples, since none are held out"
        return (
            "samples, some of which were trained on"
            if self._project.holds_out_trained_samples
            else "held-out samples"
        )

    def _on_cell(self, side: str | None, true: int = 0, predicted: int = 0) -> None:
        self._cell = None if side is None else (side, true, predicted)
        self._show_cell()

    def _show_cell(self) -> None:
        report = self._reports.get(self._cell[0]) if self._cell else None
        if (
            not self._cell
            or not report
            or report.task != "classes"
            or max(self._cell[1:]) >= len(report.classes or ())
        ):
            self.cell = {}
            return
        (side, true, predicted), names = self._cell, report.classes or []
        indices = report.in_cell(true, predicted)
        samples = _samples(report, indices[:SHOWN])
        part = f"{len(samples)} of " * (len(samples) < len(indices))
        self.cell = {
            "at": [side, true, predicted],
            "title": shown(f"True {names[true]}, predicted {names[predicted]}: {part}{len(indices):,}", 120),
            "samples": samples,
        }


def _side(report: Report, chosen: list[int]) -> dict[str, Any]:
    """Both sides show the same classes: those `chosen` for the later one."""
    side = {
        "scores": [
            [name, value if math.isfinite(value) else None] for name, value in report.scores().items()
        ],
        "worst": _samples(report, report.worst(_WORST)) if has_sample_losses(report) else [],
    }
    if report.task == "values":
        points = report._tally.points(600)
        side["points"] = points[np.isfinite(points).all(1)].tolist()
    if report.classes:
        chosen = chosen or list(range(min(len(report.classes), _MOST_CLASSES)))
        measures = np.column_stack([report.precision, report.recall, report.support])  # type: ignore[list-item]
        side["classes"] = [[at, shown(str(report.classes[at]), 24), *measures[at].tolist()] for at in chosen]
        side["left_out"] = len(report.classes) - len(chosen)
        side["counts"] = report._tally.among(chosen).tolist() if report.task == "classes" else None
    return side


def _samples(report: Report, indices: Any) -> list[dict[str, Any]]:
    return [
        {"index": at, "caption": caption(report, at), "loss": f"{report.losses[at]:.3g}"}
        | as_page(report._samples[at])
        for at in indices.tolist()
        if at in report._samples
    ]
