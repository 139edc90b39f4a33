"""`session.report`: what a model answers for each sample, and how well."""

from __future__ import annotations

import heapq
import math
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from ortlab.base import display, tables
from ortlab.base.errors import UsageError, whole_number
from ortlab.graph.signature import Array
from ortlab.inspection.predictions import Outcomes, SampleResults, by_sample
from ortlab.inspection.samples import Sample, depict, with_masks
from ortlab.step.objective import Batch
from ortlab.training import evaluation, metrics
from ortlab.training.sources import as_source
from ortlab.training.trainer import Trainer

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_CLASSES = 5000  # In a confusion matrix, which then takes 200 MB.
SHOWN = 24  # Samples that are kept to be looked at: the worst, and the first of each cell.
_MOST_KEPT = 4000
NO_SAMPLE_LOSSES = (
    "This loss has a value only for a whole batch, and none for one sample, so none is the worst."
)


class Report:
    """What a model predicts for each sample. Made by `session.report`, and shows as a picture.

    What does not apply to the task is None. With several losses, the predictions are the first classifier's,
    or else the first one's.

    Attributes:
        task: "classes", "labels" (several for each sample), "values" (a regression), "ranks" (an embedder's
            search within each batch), or "loss" where only that is known.
        predictions: For each sample its class, named as the target names it; the rank of its passage, from 1;
            or else the model's output. A mask holds class numbers.
        targets: The right answers, in the same form. An ignored label is -1, or None among names.
        losses: Each sample's own loss, without its `sample_weight`. All are NaN if the loss has a value only
            for a whole batch.
        classes: The names of the rows and columns of `confusion`.
    """

    def __init__(
        self,
        parts: list[SampleResults],
        loss: float,
        names: Sequence[Any] | None,
        samples: dict[int, Sample],
        tags: bool,
    ) -> None:
        self._loss, self._samples, self._names, self._tags = loss, samples, names, tags
        self.losses = np.concatenate([part.losses for part in parts])
        if any(np.isnan(part.losses).all() for part in parts) and math.isfinite(loss):
            self.losses[:] = np.nan  # A last batch of one sample would otherwise seem to have a value.
        found = [part.predictions for part in parts if part.predictions]
        found = found if len(found) == len(parts) and len({each.task for each in found}) == 1 else []
        self.task: str = found[0].task if found else "loss"
        self._tally = Outcomes(found)
        self._cells = _joined([each.true for each in found]), _joined([each.found for each in found])
        self.targets, self.predictions = self._cells
        self._masks = any(map(metrics.are_masks, found))
        self.classes: list[Any] | None = None
        if self.task in ("classes", "labels"):
            width = self._tally.width
            self.classes = [*(names or ()), *range(len(names or ()), width)][:width]
        if self.task == "classes" and names and self.predictions.dtype != object and not self._masks:
            named = np.array([*(self.classes or ()), None], object)
            self.targets, self.predictions = (np.array(named[each].tolist()) for each in self._cells)

    def worst(self, n: int = 10) -> Array:
        """Find the samples that the model does worst on.

        Args:
            n: How many to find.

        Returns:
            Their indices in the data, from the highest loss down.

        Raises:
            UsageError: The loss has no value for one sample.

        Example:
            >>> x, y = ortlab.toys.points("blobs")
            >>> report = ortlab.Session(ortlab.toys.mlp([2, 2])).report((x, y))
            >>> x[report.worst(5)].shape
            (5, 2)
        """
        if not has_sample_losses(self):
            raise UsageError(NO_SAMPLE_LOSSES)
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
        if (width := self._tally.width) > MOST_CLASSES:
            raise UsageError(f"A confusion matrix has at most {MOST_CLASSES} classes, not {width}.")
        return self._tally.among(list(range(width)))

    @property
    def accuracy(self) -> float | None:
        """The share of the predictions that are right. With a label for each token, tokens are counted."""
        if not self.classes and self.task != "ranks":
            return None
        right, counted = np.sum([metrics.answer_counts(part) for part in self._tally.parts], 0)
        return float(right / counted) if counted else None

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
    def f1(self) -> Array | None:
        """For each class, the harmonic mean of its precision and its recall."""
        return np.nan_to_num(metrics.f1(self._tally.counts)) if self.classes else None

    @property
    def iou(self) -> Array | None:
        """For masks, each class's intersection over union, over all pixels. NaN for one that never occurs."""
        return metrics.iou(self._tally.counts) if self._masks else None

    @property
    def mean_absolute_error(self) -> float | None:
        """For a regression, how far a prediction lies from its target on average."""
        if self.task != "values":
            return None
        return float(np.abs(np.subtract(*self._tally.values())).mean(dtype=float))

    @property
    def r2(self) -> float | None:
        """For a regression, the share of the targets' variance that is explained, averaged over outputs."""
        if self.task != "values":
            return None
        columns = -1 if self.predictions.dtype != object else 1
        rows = len(self.losses) if columns == -1 else -1
        true, found = (each.astype(float).reshape(rows, columns) for each in self._tally.values())
        missed, spread = ((found - true) ** 2).sum(0), ((true - true.mean(0)) ** 2).sum(0)
        return float(np.mean(1 - np.divide(missed, spread, out=(missed > 0).astype(float), where=spread > 0)))

    def scores(self) -> dict[str, float]:
        """Gather the overall results.

        Returns:
            The mean `loss`, and `accuracy` for a classifier, or `mean absolute error` and `R²`. Masks add
            `IoU`, and tags or several labels add `F1`: each the mean over the classes that occur. For tags
            such as "B-PER", `F1` counts whole entities instead.

        Example:
            >>> x, y = ortlab.toys.points("blobs")
            >>> report = ortlab.Session(ortlab.toys.mlp([2, 2])).report((x, y))
            >>> list(report.scores())
            ['loss', 'accuracy']
        """
        found = {"loss": self._loss, "accuracy": self.accuracy}
        found |= {"mean absolute error": self.mean_absolute_error, "R²": self.r2}
        parts = self._tally.parts
        if self.iou is not None:
            found["IoU"] = metrics.mean_of_present(self.iou)
        elif self.task == "labels":
            found["F1"] = metrics.mean_of_present(metrics.f1(self._tally.counts))
        elif self._tags and all(part.true.ndim == 2 for part in parts) and any(map(metrics.are_tags, parts)):
            counts = np.sum([metrics.tag_counts(part, self._names) for part in parts], 0)
            found["F1"] = metrics.mean_of_present(metrics.f1(counts))
        return {key: each for key, each in found.items() if each is not None}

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


def has_sample_losses(report: Report) -> bool:
    return not (np.isnan(report.losses).all() and math.isfinite(report._loss))  # noqa: SLF001


def caption(report: Report, index: int) -> str:
    """A sample's truth and prediction in a few words."""
    if report.task == "ranks":
        return f"rank {report.predictions[index]}"
    if report.task == "labels" and np.ndim(report.predictions[index]) == 1:
        names = np.array(report.classes, object)
        sides = (", ".join(map(str, names[each[index] > 0])) for each in (report.targets, report.predictions))
        return tables.shown(" → ".join(side or "none" for side in sides), 60)
    if report.task == "loss" or np.size(report.predictions[index]) > 1:
        return f"loss {report.losses[index]:.3g}"
    true, found = (np.asarray(each[index]).item() for each in (report.targets, report.predictions))
    return tables.shown(f"{true:.4g} → {found:.4g}" if report.task == "values" else f"{true} → {found}", 60)


def report(trainer: Trainer, data: Any, batch_size: int) -> Report:
    source, parts, sums = as_source(trainer, data, batch_size), list[SampleResults](), list[list[float]]()
    gallery = _Gallery(trainer, getattr(data, "columns", None))
    with trainer.model.lock:  # One set of weights for all batches, also during a background run.
        for batch, repeats in evaluation.whole_batches(trainer, source):
            part, values = by_sample(trainer, batch)
            evaluation.add_parts(sums, batch, values, repeats)
            parts.append(part.first(max(len(part.losses) // repeats, 1)))
            gallery.add(batch, parts[-1])
        term = batch.terms[part.term]
        names = evaluation.class_names(trainer.model, term)
    return Report(parts, evaluation.mean_loss(sums), names, gallery.samples(), tags=not term.needs.next_token)


class _Gallery:
    """Keeps samples as they pass, since a loader may not give them again in the same order."""

    def __init__(self, trainer: Trainer, columns: Sequence[str] | None) -> None:
        self._trainer, self._columns, self._seen = trainer, columns, 0
        self._cells, self._kept = Counter[tuple[int, int]](), dict[int, Sample]()
        self._worst: list[tuple[float, int, Sample]] = []

    def add(self, batch: Batch, part: SampleResults) -> None:
        found, cells = part.predictions, []
        if found and found.task == "classes" and found.true.ndim == 1:
            cells = list(zip(found.true.tolist(), found.found.tolist(), strict=True))
        for row, loss in enumerate(np.where(np.isnan(part.losses), np.inf, part.losses).tolist()):
            index, sample = self._seen + row, None
            if cells and self._wants(cells[row]):
                sample = self._kept[index] = self._depict(batch, part, row)
            if len(self._worst) < SHOWN or loss > self._worst[0][0]:
                add = heapq.heappush if len(self._worst) < SHOWN else heapq.heapreplace
                add(self._worst, (loss, -index, sample or self._depict(batch, part, row)))
        self._seen += len(part.losses)

    def samples(self) -> dict[int, Sample]:
        return self._kept | {-index: sample for _, index, sample in self._worst}

    def _wants(self, cell: tuple[int, int]) -> bool:
        """Whether to keep a sample of this confusion cell. As the gallery fills, each cell gets fewer."""
        self._cells[cell] += 1
        most = SHOWN if len(self._kept) < _MOST_KEPT // 2 else 2 if len(self._kept) < _MOST_KEPT else 0
        return self._cells[cell] <= most

    def _depict(self, batch: Batch, part: SampleResults, row: int) -> Sample:
        axes = self._trainer.model.runnable().input_axes
        own = {
            name: np.asarray(array.take([row], axes[name]).squeeze(axes[name]))
            for name, array in batch.feeds.items()
            if axes.get(name) is not None and isinstance(array, np.ndarray)
        }
        preparation, found = self._trainer.model.preprocessor.preparation, part.predictions
        sample = depict(own, self._columns, preparation) if own else Sample(None, "")
        if found is None or sample.pixels is None or found.true.ndim - (found.task == "labels") != 3:
            return sample
        if found.task == "labels":  # Where masks overlap, the last one shows.
            numbers = np.arange(1, found.width + 1)
            return with_masks(sample, *((each[row] * numbers).max(-1) for each in (found.true, found.found)))
        return with_masks(sample, found.true[row], found.found[row]) if found.task == "classes" else sample


def _joined(parts: list[Any]) -> Any:
    """Batches of different lengths give an array of arrays."""
    if not parts:
        return None
    if len({part.shape[1:] for part in parts}) == 1:
        return np.concatenate(parts)
    return np.fromiter((row for part in parts for row in part), object)
