"""What a sweep found."""

from __future__ import annotations

import math
import statistics
from typing import TYPE_CHECKING, Any, NamedTuple

from ortlab.api.model import Model
from ortlab.base import display, tables
from ortlab.base.files import PathLike
from ortlab.training.history import History

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame


class Trial(NamedTuple):
    """One run of a sweep.

    Attributes:
        optimizer: The name of its optimizer. A `Session` takes it for that optimizer, with its settings.
        trainable: The name of its set of trainable weights.
        seed: Its seed.
        history: Its losses and results.
        error: Why it failed, or None.
        seconds: How long it trained.
    """

    optimizer: str
    trainable: str
    seed: int
    history: History
    error: str | None
    seconds: float

    @property
    def results(self) -> dict[str, float]:
        """The results of the weights that it ended with, such as `val_loss`. A failed trial has none."""
        last = {} if self.error else self.history.results
        return {name: value for name, value in last.items() if name not in ("epoch", "step")}


class Sweep:
    """What `ortlab.sweep` found. It shows as a table of means and standard deviations over the seeds.

    The best choice comes first and is marked, and a click on a heading sorts by that column. A sentence
    under the table says whether the best one's lead is beyond the seeds' spread.

    Attributes:
        trials: Every `Trial`, in the order of the optimizers, then the trainable sets, then the seeds.
        best: With `keep_best`, the best single trial. None otherwise, or if no trial finished.
        best_model: A `Model` with that trial's weights, or None.
    """

    def __init__(
        self,
        trials: list[Trial],
        best: Trial | None = None,
        best_model: Model | None = None,
        criterion: tuple[str, int] | None = None,
    ) -> None:
        self.trials, self.best, self.best_model = trials, best, best_model
        self._criterion = criterion  # The result to rank by, with 1 if lower is better, or else -1.

    @property
    def failed(self) -> list[Trial]:
        """The trials that ended in an error."""
        return [trial for trial in self.trials if trial.error]

    @property
    def histories(self) -> dict[str, list[History]]:
        """For each choice, the histories of its seeds that did not fail. `LossPlot` takes this."""
        return {
            name: [trial.history for trial in trials if not trial.error]
            for name, trials in self._groups().items()
        }

    def to_frame(self) -> DataFrame:
        """Put the trials into a table. This needs pandas.

        Returns:
            A row for each trial, with its choices, its seed, its results, `seconds` and `error`.

        Example:
            >>> model, data = ortlab.toys.mlp([2, 2]), ortlab.toys.points("blobs")
            >>> ortlab.sweep(model, data, seeds=2, progress=False).to_frame()["seed"].tolist()
            [0, 1]
        """
        return tables.as_frame(self._columns())

    def to_csv(self, path: PathLike) -> None:
        """Write the rows of `to_frame` as CSV. This needs no pandas.

        Args:
            path: The file to write.

        Example:
            >>> model, data = ortlab.toys.mlp([2, 2]), ortlab.toys.points("blobs")
            >>> ortlab.sweep(model, data, progress=False).to_csv("trials.csv")
        """
        tables.write_csv(self._columns(), path)

    def plot(self) -> Figure:
        """Draw the mean of each choice by epoch, in a band from its lowest seed to its highest.

        Returns:
            A Matplotlib figure.

        Example:
            >>> model, data = ortlab.toys.mlp([2, 2]), ortlab.toys.points("blobs")
            >>> ortlab.sweep(model, data, seeds=2, epochs=3, progress=False).plot().savefig("sweep.png")
        """
        figure: Figure = display.presenter().sweep_figure(self.histories)
        return figure

    def _measures(self) -> list[str]:
        return list(dict.fromkeys(name for trial in self.trials for name in trial.results))

    def _columns(self) -> dict[str, list[Any]]:
        def field(*names: str) -> dict[str, list[Any]]:
            return {name: [getattr(trial, name) for trial in self.trials] for name in names}

        measured = {name: [trial.results.get(name) for trial in self.trials] for name in self._measures()}
        labels = {"optimizer": [str(trial.optimizer) for trial in self.trials]}
        return labels | field("trainable", "seed") | measured | field("seconds", "error")

    def _groups(self) -> dict[str, list[Trial]]:
        varied = [at for at in (0, 1) if len({trial[at] for trial in self.trials}) > 1] or [0]
        groups: dict[str, list[Trial]] = {}
        for trial in self.trials:
            groups.setdefault(" · ".join(str(trial[at]) for at in varied), []).append(trial)
        return groups

    def _table(self) -> tuple[list[list[str]], list[str], tables.Sorting]:
        groups, measures = self._groups(), self._measures()

        def score(choice: str, measure: str) -> Score:
            values = [each.results[measure] for each in groups[choice] if measure in each.results]
            return Score(choice, values, len(groups[choice]))

        judge, sign = self._criterion or ("val_loss" if "val_loss" in measures else "loss", 1)
        ranked = _best_first([score(choice, judge) for choice in groups], sign)
        rows, keys, winners = [["Choice", "Seeds", *measures]], [], _winners(ranked)
        places = {choice: at for at, choice in enumerate(groups)}
        for choice, _, tried in ranked:
            finished = sum(not trial.error for trial in groups[choice])
            count = f"{finished} of {tried}" if finished < tried else str(finished)
            scores = [score(choice, measure) for measure in measures]
            rows.append([f"{choice} (best)" if choice in winners else choice, count, *map(str, scores)])
            keys.append([places[choice], finished, *(each.mean for each in scores)])
        column = rows[0].index(judge, 2) if judge in measures else 0
        notes = list(filter(None, [_verdict(ranked, judge), *self._trial_notes()]))
        return rows, notes, tables.Sorting(keys, column, sign < 0, len(winners))

    def _trial_notes(self) -> list[str]:
        def name(trial: Trial) -> str:
            return f"{trial.optimizer}, {trial.trainable}, seed {trial.seed}"

        kept = [f"Best single trial, kept as best_model: {name(self.best)}."] if self.best else []
        failures = [f"Failed: {name(each)}. {each.error}" for each in self.failed]
        if len(failures) > 5:
            failures[5:] = [f"{len(failures) - 5} more failed."]
        return kept + failures

    def __repr__(self) -> str:
        rows, notes, _ = self._table()
        return "\n".join([tables.as_text(rows, 1), *(tables.shown(note, 400) for note in notes)])

    def _repr_html_(self) -> str:
        rows, notes, sorting = self._table()
        return tables.as_html(rows, 1, notes, sorting)


class Score(NamedTuple):
    """One result of one choice: a value for each seed that finished, and the number of seeds tried."""

    choice: str
    values: list[float]
    tried: int

    @property
    def mean(self) -> float:
        return sum(self.values) / len(self.values) if self.values else math.nan

    @property
    def spread(self) -> float | None:
        """The standard deviation over the seeds, where there is one."""
        return statistics.stdev(self.values) if len(self.values) > 1 and math.isfinite(self.mean) else None

    def __str__(self) -> str:
        mean = f"{self.mean:.3g}" if self.values else ""
        return mean if self.spread is None else f"{mean} ± {self.spread:.1g}"


def _best_first(scores: list[Score], sign: int) -> list[Score]:
    """`sign` is 1 if lower is better, else -1. Choices without a finite mean come last."""
    return sorted(scores, key=lambda each: sign * each.mean if math.isfinite(each.mean) else math.inf)


def _winners(ranked: list[Score]) -> list[str]:
    """The choices that share the best mean. A single choice wins nothing."""
    is_race = len(ranked) > 1 and math.isfinite(ranked[0].mean)
    return [each.choice for each in ranked if is_race and each.mean == ranked[0].mean]


def _verdict(ranked: list[Score], measure: str) -> str:
    """A lead is beyond the spread if it exceeds the two choices' standard deviations added together.

    The best must lead every other choice so, since a third with a wide spread may be as good as it.
    """
    if not (tied := _winners(ranked)):
        return ""
    best, *others = (each for each in ranked if math.isfinite(each.mean))
    if len(tied) > 1:
        return f"{len(tied)} choices tie for the best {measure}."
    opening = f"{tables.shown(best.choice, 60)} has the best {measure}"
    if len(best.values) < best.tried:
        return f"{opening}, but only {len(best.values)} of its {best.tried} seeds finished."
    if not others:
        return f"{opening}. No other choice has one."
    if best.spread is None:
        return f"{opening}. One seed cannot tell whether its lead is luck: try seeds=3."
    margins = [(abs(each.mean - best.mean), best.spread + (each.spread or 0), each) for each in others]
    lead, spread, rival = next((each for each in margins if each[0] <= each[1]), margins[0])
    opening += f". Its lead of {lead:.2g} over {tables.shown(rival.choice, 60)} is"
    if lead <= spread:
        return f"{opening} within the seeds' spread of {spread:.2g}, so it may be luck."
    caution = " Two seeds are few to judge by." if best.tried == 2 else ""
    return f"{opening} beyond the seeds' spread of {spread:.2g}.{caution}"
