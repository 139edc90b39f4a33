"""What a sweep found."""

import math
import statistics
from typing import Any, NamedTuple

from ortlab import display, files, tables
from ortlab.model.model import Model
from ortlab.training.history import History


class Trial(NamedTuple):
    """`optimizer` and `trainable` are the names of its choices. `error` says why it failed, if it did."""

    optimizer: str
    trainable: str
    seed: int
    history: History
    error: str | None
    seconds: float

    @property
    def results(self) -> dict[str, float]:
        """Those of its last epoch. A failed trial has none."""
        last = self.history.epochs[-1] if self.history.epochs and not self.error else {}
        return {name: value for name, value in last.items() if name not in ("epoch", "step")}


class Sweep:
    """Shows as a table of means and standard deviations over the seeds.

    After `sweep(..., keep_best=True)`, `best` is the best trial and `best_model` has its weights. Both are
    None otherwise, or if no trial finished.
    """

    def __init__(
        self, trials: list[Trial], best: Trial | None = None, best_model: Model | None = None
    ) -> None:
        self.trials, self.best, self.best_model = trials, best, best_model

    @property
    def failed(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.error]

    @property
    def histories(self) -> dict[str, list[History]]:
        """For each choice, those of its seeds that did not fail. `LossPlot` takes this."""
        return {
            name: [trial.history for trial in trials if not trial.error]
            for name, trials in self._groups().items()
        }

    def to_frame(self) -> Any:
        """A pandas DataFrame with a row for each trial."""
        return tables.as_frame(self._columns())

    def to_csv(self, path: files.PathLike) -> None:
        tables.write_csv(self._columns(), path)

    def plot(self) -> Any:
        """The mean of each choice by epoch, in a band from its lowest to its highest seed."""
        return display.presenter().sweep_figure(self.histories)

    def _measures(self) -> list[str]:
        return list(dict.fromkeys(name for trial in self.trials for name in trial.results))

    def _columns(self) -> dict[str, list[Any]]:
        def field(*names: str) -> dict[str, list[Any]]:
            return {name: [getattr(trial, name) for trial in self.trials] for name in names}

        measured = {name: [trial.results.get(name) for trial in self.trials] for name in self._measures()}
        return field("optimizer", "trainable", "seed") | measured | field("seconds", "error")

    def _groups(self) -> dict[str, list[Trial]]:
        varied = [at for at in (0, 1) if len({trial[at] for trial in self.trials}) > 1] or [0]
        groups: dict[str, list[Trial]] = {}
        for trial in self.trials:
            groups.setdefault(" · ".join(str(trial[at]) for at in varied), []).append(trial)
        return groups

    def _table(self) -> tuple[list[list[str]], list[str]]:
        def spread(values: list[float]) -> str:
            if len(values) < 2 or not all(map(math.isfinite, values)):
                return f"{sum(values) / len(values):.3g}" if values else ""
            return f"{statistics.fmean(values):.3g} ± {statistics.stdev(values):.1g}"

        measures = self._measures()
        rows = [["Choice", "Seeds", *measures]]
        for name, trials in self._groups().items():
            results = [trial.results for trial in trials if not trial.error]
            count = f"{len(results)}" + f" of {len(trials)}" * (len(results) < len(trials))
            rows.append(
                [name, count, *(spread([each[key] for each in results if key in each]) for key in measures)]
            )
        notes = [
            f"Failed: {each.optimizer}, {each.trainable}, seed {each.seed}. {each.error}"
            for each in self.failed
        ]
        notes = notes[:5] + [f"{len(notes) - 5} more failed."] * (len(notes) > 5)
        if best := self.best:
            notes.insert(
                0, f"Best, kept as best_model: {best.optimizer}, {best.trainable}, seed {best.seed}."
            )
        return rows, notes

    def __repr__(self) -> str:
        rows, notes = self._table()
        return "\n".join([tables.as_text(rows, 1), *(tables.shown(note, 400) for note in notes)])

    def _repr_html_(self) -> str:
        rows, notes = self._table()
        return tables.as_html(rows, 1, notes)
