"""A history as a bounded number of points, however long it grows."""

import bisect
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ortlab.graph.signature import Array
from ortlab.training.history import History

MOST_MEASURES = 8
Window = tuple[int, int]


class Thinned:
    """A growing series in a bounded number of buckets. Each keeps its extremes, so no spike is lost."""

    def __init__(self, most: int = 400) -> None:
        self._most, self._width, self._taken = most, 1, 0
        self._buckets = np.zeros((0, 3))

    def of(self, series: Sequence[float]) -> Array:
        """Rows of step, lowest, mean and highest. Reads only what was added since the last call."""
        count = len(series)
        while count > self._most * self._width:
            pairs = self._buckets[: len(self._buckets) // 2 * 2].reshape(-1, 2, 3)
            self._buckets = np.stack([pairs[..., 0].min(1), pairs[..., 1].mean(1), pairs[..., 2].max(1)], 1)
            self._width *= 2
            self._taken = len(self._buckets) * self._width
        whole = count // self._width * self._width
        self._buckets = np.concatenate([self._buckets, _summary(series[self._taken : whole], self._width)])
        self._taken = whole
        rows = np.concatenate([self._buckets, _summary(series[whole:count], max(count - whole, 1))])
        return np.column_stack([np.minimum(np.arange(1, len(rows) + 1) * self._width, count), rows])


def _summary(values: Sequence[float], width: int) -> Array:
    rows = np.reshape(values, (-1, width))
    return np.stack([rows.min(1), rows.mean(1), rows.max(1)], 1)


class Series:
    """Values at `steps`; or, without those, one for each step."""

    def __init__(self, values: list[float], steps: list[int] | None, most: int) -> None:
        self.values, self.steps, self._most = values, steps, most
        self._span: tuple[int, int | None] = (0, None)
        self._thinned, self._part = Thinned(most), list[float]()

    def rows(self, window: Window | None = None) -> Array:
        """Within a window, the points are finer."""
        start, end = 0, None
        if window and self.steps is None:
            start, end = max(window[0] - 1, 0), window[1]
        elif window and self.steps is not None:  # With a point on each side, so that lines leave the window.
            start, end = (
                max(bisect.bisect_left(self.steps, window[0]) - 1, 0),
                bisect.bisect_right(self.steps, window[1]) + 1,
            )
        if (start, end) != self._span:
            self._span, self._thinned, self._part = (start, end), Thinned(self._most), []
        if window:
            self._part += self.values[start + len(self._part) : end]
        rows = self._thinned.of(self._part if window else self.values)
        rows[:, 0] = (
            rows[:, 0] + start
            if self.steps is None
            else [self.steps[start + int(at) - 1] for at in rows[:, 0]]
        )
        return rows


class Curves:
    """Follows one history. `series` is by measure, and then by "training" or "validation"."""

    def __init__(self, history: History, most: int = 400) -> None:
        self.history, self._most, self._read = history, most, 0
        self.series = {"loss": {"training": Series(history.loss, None, most)}}
        self._rate, self._by_pattern = Series(history.lr, None, most), dict[str, Series]()

    def rows(self, window: Window | None = None) -> dict[str, dict[str, Array]]:
        """The rate comes last, under "lr": by pattern, if it has any."""
        for epoch in self.history.epochs[self._read :]:
            self._read += 1
            for key, value in epoch.items():
                name, kind = key.removeprefix("val_"), "validation" if key.startswith("val_") else "training"
                if key in ("epoch", "step", "loss") or not math.isfinite(value):
                    continue
                if name in self.series or len(self.series) < MOST_MEASURES:
                    own = self.series.setdefault(name, {}).setdefault(kind, Series([], [], self._most))
                    assert own.steps is not None
                    own.values.append(value)
                    own.steps.append(int(epoch["step"]))
        found = {
            name: {kind: each.rows(window) for kind, each in kinds.items()}
            for name, kinds in self.series.items()
        }
        return found | ({"lr": self._rates(window)} if self.history.lr else {})

    def _rates(self, window: Window | None) -> dict[str, Array]:
        plain, found = self._rate.rows(window), {}
        for pattern, values in list(self.history.rates.items())[:MOST_MEASURES]:
            rows = self._by_pattern.setdefault(pattern, Series(values, None, self._most)).rows(window)
            found[pattern] = rows = rows[~np.isnan(rows).any(1)]
            plain = plain[~np.isin(plain[:, 0], rows[:, 0])]
        if found and len(plain):  # A single rate is that of the pattern "*".
            rows = np.concatenate([plain, found.get("*", plain[:0])])
            found["*"] = rows[np.argsort(rows[:, 0])]
        return {f"pattern {key}": rows for key, rows in found.items()} or {"training": plain}


def across_seeds(runs: list[dict[str, dict[str, Array]]]) -> dict[str, dict[str, Array]]:
    """The mean of the runs' means, between their lowest and highest, at each step that any has."""
    joined: dict[str, dict[str, Any]] = {}
    for name, kind in {(measure, own): None for run in runs for measure in run for own in run[measure]}:
        tables = [run[name][kind] for run in runs if len(run.get(name, {}).get(kind, ()))]
        if tables:
            steps = max(tables, key=lambda rows: rows[-1, 0])[:, 0]
            values = np.array([np.interp(steps, rows[:, 0], rows[:, 2], right=np.nan) for rows in tables])
            spread = [function(values, 0) for function in (np.nanmin, np.nanmean, np.nanmax)]
            joined.setdefault(name, {})[kind] = np.column_stack([steps, *spread])
    return joined


def smoothed(values: Array, keep: float) -> Array:
    """An exponential mean, corrected for starting at zero."""
    total, weight, found = 0.0, 0.0, []
    for value in values:
        total, weight = keep * total + value, keep * weight + 1
        found.append(total / weight)
    return np.array(found)
