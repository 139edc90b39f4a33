"""What the Workbench does, with no widget in it."""

import math
from typing import Any

from ortlab.api.session import Session
from ortlab.apps import fitting
from ortlab.apps.data_split import DataSplit
from ortlab.apps.file_access import FileAccess
from ortlab.apps.project import Project
from ortlab.apps.run_list import PRESENT, RunList
from ortlab.apps.run_store import KeptRun
from ortlab.apps.script import Opening
from ortlab.base import tables
from ortlab.base.errors import DataError, UsageError
from ortlab.base.events import Events


class Controller:
    """Has a project for each model that was trained here, of which one is the present.

    `settings` are the arguments of `session.start` but the data. `events` announces "project" when the
    present project or its data is another.
    """

    def __init__(self, access: FileAccess, settings: dict[str, Any], keep_bytes: int) -> None:
        self.access, self.runs, self.events = access, RunList(keep_bytes), Events()
        self.project: Project | None = None
        self._settings, self._earlier = settings, list[Project]()

    @property
    def working(self) -> Project:
        if self.project is None:
            raise UsageError("This Workbench has no model and data yet. Choose them first.")
        return self.project

    def open_given(self, session: Session, data: Any, validation: Any) -> None:
        """For a model and data from Python. A target that does not fit may only need another head or loss."""
        if not session.model.diagnose().missing:
            try:
                fitting.sources_of(session, self._settings | {"data": data, "validation": validation})
            except DataError:
                sets = [each for each in (data, validation) if each is not None]
                if not fitting.wanted_by(*sets) or not all(
                    fitting.inputs_fit(session, each) for each in sets
                ):
                    raise
        self.open(session, Opening(session, self.access.home), "")
        self.working.use(DataSplit(data, validation))
        self.working.note_run(score=True)
        self.events.emit("project")

    def open(self, session: Session, opening: Opening, title: str) -> None:
        """Another model, which `use` then gives its data. The last one's run is kept."""
        self._leave()
        self._earlier = [each for each in self._earlier if each.session is not session]
        self.project = Project(session, opening, title, self._settings, self.runs)

    def use(self, split: DataSplit) -> None:
        """Other data. Weights that have trained on what it holds out are kept as a run, and reset.

        The caller announces the project, once the model suits the data.
        """
        project = self.working
        name = project.keep_run()
        project.use(split)
        project.note_run(score=False)
        if project.holds_out_trained_samples and not split.was_trained_on(project.store.first_trained_on):
            project.reset()
            kept = f" That training is kept as {name}." if name else ""
            project.tell(
                f"The model had trained on samples that are now held out, so it starts afresh.{kept}"
            )

    def restore(self, name: str | None) -> None:
        """A run comes back with its model and its data. With None, the present model becomes the original."""
        before = self.working
        split = before.split
        if name is not None:
            run = (store := self.runs.store_of(name)).runs[name]
            if (weights := run.weights) is None:
                raise UsageError(f"The weights of {name!r} are not kept. Raise keep_mb for later runs.")
            if store is not before.store:
                project = next(each for each in reversed(self._earlier) if each.store is store)
                self._leave()
                self._earlier.remove(project)
                self.project, run.weights = (
                    project,
                    weights,
                )  # Keeping the last run may have taken their room.
                project.follow()
        self.working.restore(name)
        if self.project is not before or before.split is not split:
            self.events.emit("project")

    def last_good_run(self) -> str | None:
        good = (
            name
            for name, run in reversed(self.runs.runs.items())
            if run.weights is not None and not run.diverged
        )
        return next(good, None)

    def rows(self) -> list[dict[str, Any]]:
        """The table of runs."""
        project = self.working
        titles = {each.store: each.title for each in self._earlier if each.store is not project.store}
        return [
            {
                "name": name,
                "model": "" if name == PRESENT else titles.get(self.runs.store_of(name), ""),
                "settings": run.settings,
                "steps": f"{run.steps:,}",
                "scores": _scores_text(run),
                "marks": _marks(run, project.split),
                "kept": run.weights is not None,
                "current": name == PRESENT,
            }
            for name, run in project.rows().items()
        ]

    def _leave(self) -> None:
        if (project := self.project) is not None:
            project.keep_run()
            project.let_go()
            self._settings = {name: project.arguments[name] for name in self._settings}
            self._earlier = [each for each in (*self._earlier, project) if self.runs.has_runs(each.store)]


def _scores_text(run: KeptRun) -> str:
    if run.scores is None:
        return "not scored"
    first = sorted(run.scores.items(), key=lambda pair: not pair[0].endswith("accuracy"))[:3]
    return tables.shown(", ".join(f"{name} {score_text(name, value)}" for name, value in first), 120)


def score_text(name: str, value: float) -> str:
    if not math.isfinite(value):
        return "not finite"
    return f"{value:.1%}" if name.endswith("accuracy") else f"{value:.3g}"


def _marks(run: KeptRun, present: DataSplit | None) -> list[str]:
    """Why a row's scores cannot be compared with the others."""
    marks = {
        "diverged": run.diverged,
        "on training data": run.scores is not None
        and (run.split.validation is None or run.split.was_trained_on(run.trained_on)),
        "other split": present is not None and not run.split.is_same(present),
    }
    return [mark for mark, holds in marks.items() if holds]
