"""`session.report`: what a model answers for each sample, and how well."""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from ortlab.base import display, tables
from ortlab.base.errors import UsageError, whole_number
from ortlab.graph.signature import Array
from ortlab.inspection.confusion_matrix import Tally
from ortlab.inspection.predictions import IGNORED, Answers, answers_of
from ortlab.inspection.samples import Sample, depict
from ortlab.step.objective import Batch
from ortlab.training.engine import Engine
from ortlab.training.sources import as_source

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_CLASSES = 5000  # In a confusion matrix, which then takes 200 MB.
SHOWN = 24  # Samples that are kept to be looked at: the worst, and the first of each cell.
_MOST_KEPT = 4000


class Report:
    """What a model predicts for each sample. Made by `session.report`, and shows as a picture.

    What does not apply to the task is None. With several losses, the predictions are the first one's.

    Attributes:
        task: "classes", "labels" (several for each sample), "values" (a regression), or "loss" for a loss
            inside the graph.
        predictions: For each sample its class, named as the target names it; or else the model's output.
        targets: The right answers, in the same form. An ignored label is -1, or None among names.
        losses: The loss that each sample would have alone.
        classes: The names of the rows and columns of `confusion`.
    """

    def __init__(self, parts: list[Answers], names: Sequence[Any] | None, samples: dict[int, Sample]) -> None:
        self.task, self._width, self._samples = parts[0].task, max(part.width for part in parts), samples
        self.losses = np.concatenate([part.losses for part in parts])
        found, true = [part.predictions for part in parts], [part.targets for part in parts]
        self.predictions, self.targets = _joined(found), _joined(true)
        self._tally = tally = Tally(self.task, self._width, _flat(true), _flat(found))
        self.classes: list[Any] | None = None
        if self.task in ("classes", "labels"):
            self.classes = [*(names or ()), *range(len(names or ()), self._width)][: self._width]
        if self.task == "classes":
            counted = tally.true != IGNORED
            tally.found, tally.true = tally.found[counted], tally.true[counted]
            self._cells = self.targets, self.predictions
            if names and self.predictions.dtype != object:
                named = np.array([*(self.classes or ()), None], object)
                self.predictions, self.targets = (
                    np.array(named[each].tolist()) for each in self._cells[::-1]
                )

    def worst(self, n: int = 10) -> Array:
        """Find the samples that the model does worst on.

        Args:
            n: How many to find.

        Returns:
            Their indices in the data, from the highest loss down.

        Example:
            >>> x, y = ortlab.toys.points("blobs")
            >>> report = ortlab.Session(ortlab.toys.mlp([2, 2])).report((x, y))
            >>> x[report.worst(5)].shape
            (5, 2)
        """
        keys = np.where(np.isnan(self.losses), np.inf, self.losses)
        return np.argsort(-keys, kind="stable")[: whole_number("n", n, least=0)]

    def in_cell(self, true: int, predicted: int) -> Array:
        """Find the samples behind one count of the confusion matrix.

        Args:
            true: The row: the right class's place in `classes`.
            predicted: The column: the predicted class's place.

        Returns:
            Their indices in the data.

        Example:
            >>> x, y = ortlab.toys.points("blobs")
            >>> report = ortlab.Session(ortlab.toys.mlp([2, 2])).report((x, y))
            >>> len(report.in_cell(0, 1)) == int(report.confusion[0, 1])
            True
        """
        if self.task != "classes":
            raise UsageError("Only a classifier's report has a confusion matrix.")
        if self._cells[0].ndim == 1 and self._cells[0].dtype != object:
            return np.flatnonzero((self._cells[0] == true) & (self._cells[1] == predicted))
        return np.flatnonzero(
            [((a == true) & (b == predicted)).any() for a, b in zip(*self._cells, strict=True)]
        )

    @cached_property
    def confusion(self) -> Array | None:
        """Counts with the true classes in rows, and the predicted in columns; for up to 5,000 classes."""
        if self.task != "classes":
            return None
        if self._width > MOST_CLASSES:
            raise UsageError(f"A confusion matrix has at most {MOST_CLASSES} classes, not {self._width}.")
        cells = np.bincount(self._tally.true * self._width + self._tally.found, minlength=self._width**2)
        return cells.reshape(self._width, self._width)

    @property
    def accuracy(self) -> float | None:
        """The share of the predictions that are right. With a label for each token, tokens are counted."""
        return (
            float(np.mean(self._tally.found == self._tally.true))
            if self.classes and self._tally.true.size
            else None
        )

    @property
    def support(self) -> Array | None:
        """How many samples truly have each class."""
        return self._tally.counts[1] if self.classes else None

    @property
    def precision(self) -> Array | None:
        """For each class, the share of its predictions that are right; 0 if there are none."""
        return self._tally.counts[0] / np.maximum(self._tally.counts[2], 1) if self.classes else None

    @property
    def recall(self) -> Array | None:
        """For each class, the share of its samples that are found; 0 if there are none."""
        return self._tally.counts[0] / np.maximum(self._tally.counts[1], 1) if self.classes else None

    @property
    def mean_absolute_error(self) -> float | None:
        """For a regression, how far a prediction lies from its target on average."""
        return (
            float(np.abs(self._tally.found - self._tally.true).mean(dtype=float))
            if self.task == "values"
            else None
        )

    @property
    def r2(self) -> float | None:
        """For a regression, the share of the targets' variance that is explained, averaged over outputs."""
        if self.task != "values":
            return None
        columns = -1 if self.predictions.dtype != object else 1
        rows = len(self.losses) if columns == -1 else -1
        found, true = (
            each.astype(float).reshape(rows, columns) for each in (self._tally.found, self._tally.true)
        )
        missed, spread = ((found - true) ** 2).sum(0), ((true - true.mean(0)) ** 2).sum(0)
        return float(np.mean(1 - np.divide(missed, spread, out=(missed > 0).astype(float), where=spread > 0)))

    def scores(self) -> dict[str, float]:
        """Gather the overall results.

        Returns:
            The mean `loss`, and `accuracy` for a classifier, or `mean absolute error` and `R²`.

        Example:
            >>> x, y = ortlab.toys.points("blobs")
            >>> report = ortlab.Session(ortlab.toys.mlp([2, 2])).report((x, y))
            >>> list(report.scores())
            ['loss', 'accuracy']
        """
        found = {"accuracy": self.accuracy, "mean absolute error": self.mean_absolute_error, "R²": self.r2}
        return {"loss": float(self.losses.mean())} | {
            key: each for key, each in found.items() if each is not None
        }

    def plot(self) -> Figure:
        """Draw the confusion matrix, or predictions against targets, and the worst samples.

        Returns:
            A matplotlib figure.

        Example:
            >>> x, y = ortlab.toys.points("blobs")
            >>> report = ortlab.Session(ortlab.toys.mlp([2, 2])).report((x, y))
            >>> report.plot().savefig("report.png")
        """
        return cast("Figure", display.presenter().report_figure(self))

    def _repr_png_(self) -> Any:
        return display.presenter().png_of(self.plot())

    def __repr__(self) -> str:
        scores = "".join(f", {name} {value:.3g}" for name, value in self.scores().items())
        return f"Report({len(self.losses):,} samples{scores})"


def caption(report: Report, index: int) -> str:
    """A sample's truth and prediction in a few words."""
    if report.task == "loss" or np.size(report.predictions[index]) > 1:
        return f"loss {report.losses[index]:.3g}"
    true, found = (np.asarray(each[index]).item() for each in (report.targets, report.predictions))
    return tables.shown(f"{true:.4g} → {found:.4g}" if report.task == "values" else f"{true} → {found}", 60)


def report(engine: Engine, data: Any, batch_size: int) -> Report:
    source, parts = as_source(engine, data, batch_size), list[Answers]()
    gallery = _Gallery(engine, getattr(data, "columns", None))
    with engine.model.lock:  # One set of weights for all batches, also during a background run.
        for batch, repeats in source.whole():
            part = answers_of(engine, batch)
            if repeats > 1:
                part = Answers(*part[:2], *(None if each is None else each[:1] for each in part[2:]))  # type: ignore[arg-type]
            gallery.add(batch, part)
            parts.append(part)
        head = batch.terms[0].heads[0]
        names = engine.model.schema.classes.get(head.name) or head.classes
    return Report(parts, names, gallery.samples())


class _Gallery:
    """Keeps samples as they pass, since a loader may not give them again in the same order."""

    def __init__(self, engine: Engine, columns: Sequence[str] | None) -> None:
        self._engine, self._columns, self._seen = engine, columns, 0
        self._cells, self._kept = Counter[tuple[int, int]](), dict[int, Sample]()
        self._worst: list[tuple[float, int, Sample]] = []

    def add(self, batch: Batch, part: Answers) -> None:
        simple = part.task == "classes" and part.targets is not None and part.targets.ndim == 1
        cells = list(zip(part.targets.tolist(), part.predictions.tolist(), strict=True)) if simple else []  # type: ignore[union-attr]
        for row, loss in enumerate(np.where(np.isnan(part.losses), np.inf, part.losses).tolist()):
            index, sample = self._seen + row, None
            if cells and self._wants(cells[row]):
                sample = self._kept[index] = self._depict(batch, row)
            if len(self._worst) < SHOWN or loss > self._worst[0][0]:
                add = heapq.heappush if len(self._worst) < SHOWN else heapq.heapreplace
                add(self._worst, (loss, -index, sample or self._depict(batch, row)))
        self._seen += len(part.losses)

    def samples(self) -> dict[int, Sample]:
        return self._kept | {-index: sample for _, index, sample in self._worst}

    def _wants(self, cell: tuple[int, int]) -> bool:
        """Whether to keep a sample of this confusion cell. As the gallery fills, each cell gets fewer."""
        self._cells[cell] += 1
        most = SHOWN if len(self._kept) < _MOST_KEPT // 2 else 2 if len(self._kept) < _MOST_KEPT else 0
        return self._cells[cell] <= most

    def _depict(self, batch: Batch, row: int) -> Sample:
        axes = self._engine.model.runnable().input_axes
        own = {
            name: np.asarray(array.take([row], axes[name]).squeeze(axes[name]))
            for name, array in batch.feeds.items()
            if axes.get(name) is not None and isinstance(array, np.ndarray)
        }
        return depict(own, self._columns) if own else Sample(None, "")


def _joined(parts: list[Any]) -> Any:
    """Batches of different lengths give an array of arrays."""
    if parts[0] is None:
        return None
    if len({part.shape[1:] for part in parts}) == 1:
        return np.concatenate(parts)
    return np.fromiter((row for part in parts for row in part), object)


def _flat(parts: list[Any]) -> Array:
    return np.zeros(0) if parts[0] is None else np.concatenate([part.reshape(-1) for part in parts])
