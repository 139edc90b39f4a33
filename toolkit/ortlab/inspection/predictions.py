"""A batch's outputs and targets, taken apart by sample; and those of all batches, counted."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from ortlab.base.errors import DataError, Error
from ortlab.graph.signature import Array
from ortlab.losses.targets import IGNORED, Predictions
from ortlab.losses.term import Term
from ortlab.step.objective import Batch
from ortlab.step.programs import EvalProgram, Evaluated
from ortlab.training.metrics import are_masks, class_counts
from ortlab.training.trainer import Trainer


class SampleResults(NamedTuple):
    """The arrays have a row for each sample. `losses` are NaN if the loss has no value for one sample.

    `term` is the place of the loss whose `predictions` these are.
    """

    predictions: Predictions | None
    losses: Array
    term: int

    def first(self, count: int) -> "SampleResults":
        own = self.predictions
        own = own and own._replace(found=own.found[:count], true=own.true[:count])
        return SampleResults(own, self.losses[:count], self.term)


def by_sample(trainer: Trainer, batch: Batch) -> tuple[SampleResults, list[float]]:
    """Also returns the value of each term for the whole batch."""
    program, count = trainer.eval_program(batch, by_sample=True), batch.samples
    whole = program.run(batch)
    losses = (
        _each_alone(trainer, program, batch, whole) if whole.sample_losses is None else whole.sample_losses
    )
    found = [
        term.predictions(outputs[0], target)
        for term, outputs, target in zip(batch.terms, whole.outputs, batch.targets, strict=True)
    ]
    at = min(range(len(found)), key=lambda at: _distance(batch.terms[at], found[at]))
    term, predictions = batch.terms[at], found[at]
    if predictions is not None:
        if np.isnan(whole.outputs[at][0]).any():
            raise DataError(
                f"The output '{term.heads[0].name}' holds NaN, so there are no predictions to report."
            )
        arrays = [_rows(each, count) for each in (predictions.found, predictions.true)]
        if are_masks(predictions):  # A report keeps every pixel.
            arrays = [each.astype(np.min_scalar_type(-predictions.width)) for each in arrays]
        predictions = predictions._replace(found=arrays[0], true=arrays[1])
    return SampleResults(predictions, np.broadcast_to(losses, count).astype(np.float64), at), whole.parts


def _distance(term: Term, found: Predictions | None) -> tuple[int, bool]:
    """Of several losses, a report follows the one with the least: a classifier's, and of all its classes."""
    tasks = ["classes", "labels", "ranks", "values", None]
    return tasks.index(found and found.task), found is not None and term.ignored_label in range(found.width)


def _rows(array: Array, count: int) -> Array:
    """A copy with a row for each sample. A graph may merge samples and positions into one axis."""
    array = np.array(array, ndmin=1)
    if len(array) % count:
        raise DataError(f"An output or target has {len(array)} rows, which {count} samples cannot share.")
    return array if len(array) == count else array.reshape(count, -1, *array.shape[1:])


def _each_alone(trainer: Trainer, program: EvalProgram, batch: Batch, whole: Evaluated) -> Array:
    """For a loss whose formula gives one number: runs each sample as a batch of its own."""
    encoder, count = trainer.forward.encoder, batch.samples
    none, alone = np.full(count, np.nan), []
    if any(term.loss.samples_meet and term.needs.target == "arrays" for term in batch.terms):
        return none  # The loss says so itself.
    try:
        for row in range(count):
            rows = np.full(encoder.only_batch or 1, row)
            targets = batch.targets_of(rows)
            parts = program.run(Batch(encoder.take(batch.feeds, rows), batch.terms, targets)).parts
            alone.append(
                [part if own.denominator else np.nan for part, own in zip(parts, targets, strict=True)]
            )
    except (Error, IndexError):  # The whole batch ran, so it is the lone sample that the loss cannot take.
        return none
    # No mean or sum of the samples' own values gives the batch's, if they meet in the loss.
    for part, own in zip(whole.parts, np.array(alone).T, strict=True):
        own, slack = own[~np.isnan(own)], 1e-4 * abs(part) + 1e-6
        if not (
            own.size and (own.min() - slack <= part <= own.max() + slack or abs(own.sum() - part) <= slack)
        ):
            return none
    return np.asarray(np.nan_to_num(alone) @ [term.loss.scale for term in batch.terms])


class Outcomes:
    """The predictions of all batches. It counts batch by batch, since masks have a great many answers."""

    def __init__(self, parts: list[Predictions]) -> None:
        self.width = max((part.width for part in parts), default=0)
        self.parts = [part._replace(width=self.width) for part in parts]

    @cached_property
    def counts(self) -> Array:
        """For each class, how often it is found rightly, is true, and is predicted."""
        return np.sum([class_counts(part) for part in self.parts], 0)

    def values(self) -> tuple[Array, Array]:
        """For a regression, the true and the predicted values, flat."""
        true, found = ([getattr(part, side).reshape(-1) for part in self.parts] for side in ("true", "found"))
        return np.concatenate(true), np.concatenate(found)

    def points(self, most: int = 1000) -> Array:
        """For a regression, up to `most` rows of a true value and its prediction."""
        true, found = self.values()
        every = -(-len(true) // most) or 1
        return np.column_stack([true[::every], found[::every]])

    def busiest(self, most: int) -> list[int]:
        """Up to `most` classes, those with the most mistakes."""
        right, true, found = self.counts
        return np.sort(np.lexsort((-true, 2 * right - true - found))[:most]).tolist()  # type: ignore[no-any-return]

    def among(self, chosen: list[int]) -> Array:
        """The rows and columns of the confusion matrix for these classes, however many others there are."""
        side = len(chosen) + 1
        place, cells = np.full(self.width, side - 1), np.zeros(side**2, np.int64)
        place[chosen] = np.arange(len(chosen))
        for part in self.parts:
            counted = part.true != IGNORED
            found, counts = np.unique(
                place[part.true[counted]] * side + place[part.found[counted]], return_counts=True
            )
            cells[found] += counts
        return cells.reshape(side, side)[:-1, :-1]
