"""Training curves and timing charts."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np

from ortlab.graph.signature import Array
from ortlab.training.history import History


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


def validation_series(history: History) -> dict[str, list[list[float]]]:
    """[step, value] pairs for each validation result."""
    series: dict[str, list[list[float]]] = {}
    for epoch in history.epochs[:: len(history.epochs) // 400 + 1] + history.epochs[-1:]:
        for name, value in epoch.items():
            if name.startswith("val_") and np.isfinite(value):
                points = series.setdefault(name.removeprefix("val_"), [])
                points += [[epoch["step"], value]] * (not points or points[-1][0] != epoch["step"])
    return series


def _figure(width: float, height: float) -> Any:
    from matplotlib.figure import Figure

    class Shown(Figure):
        """A figure that a notebook shows although pyplot does not know it."""

        def _repr_png_(self) -> bytes:
            self.savefig(file := io.BytesIO(), format="png", metadata={"Software": None})
            return file.getvalue()

    return Shown(figsize=(width, height), layout="constrained", dpi=90)


def timing_figure(milliseconds: dict[str, float]) -> Any:
    figure = _figure(6.5, 1.7)
    panel = figure.subplots()
    panel.bar_label(panel.barh(list(milliseconds)[::-1], list(milliseconds.values())[::-1]), fmt=" {:.3g}")
    panel.set_xlabel("milliseconds a call")
    panel.spines[["top", "right"]].set_visible(False)
    return figure


def history_figure(history: History) -> Any:
    series = validation_series(history)
    names = ["loss", *(name for name in series if name != "loss")]
    figure = _figure(min(4.2 * len(names) + 1, 11), 2.9)
    panels = figure.subplots(1, len(names), squeeze=False, sharex=True)[0]
    steps, lowest, mean, highest = Thinned(2000).of(history.loss).T
    panels[0].fill_between(steps, lowest, highest, color="C0", alpha=0.25, linewidth=0)
    panels[0].plot(steps, mean, color="C0", linewidth=1, label="training")
    for name, panel in zip(names, panels, strict=True):
        if name in series:
            panel.plot(*np.transpose(series[name]), "o-", color="C1", markersize=3, label="validation")
        for step, _ in history.marks[-50:]:
            panel.axvline(step, color="gray", linestyle=":", linewidth=1)
        panel.set_title(name, parse_math=False)
        panel.set_xlabel("step")
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].legend(frameon=False)
    return figure
