"""A batch's outputs and targets, taken apart by sample."""

from typing import Any, Literal, NamedTuple

import numpy as np

from ortlab.base.errors import DataError
from ortlab.graph.signature import Array
from ortlab.losses.classification import BCE, CrossEntropy
from ortlab.losses.regression import L1, MSE
from ortlab.step.objective import Batch
from ortlab.training.engine import Engine

Task = Literal["classes", "labels", "values", "loss"]  # "labels": several for each sample.
IGNORED = -1


class Answers(NamedTuple):
    """The arrays have a row for each sample. Classes are column indices, and `width` counts them."""

    task: Task
    width: int
    predictions: Array | None
    targets: Array | None
    losses: Array


def answers_of(engine: Engine, batch: Batch) -> Answers:
    """Predictions are those of the first loss' output. A sample's loss is what it would have alone."""
    program, count = engine.eval_program(batch), engine.forward.signature.rows(batch.feeds)
    loss, head = batch.terms[0].loss, batch.terms[0].heads[0]
    target, output = batch.targets[0], program.run(batch)[2][0]
    axis = engine.model.runnable().output_axes.get(head.name) or 0
    task, width, predictions, targets, losses = "loss", 0, None, None, None
    if output.ndim and target.arrays:
        if np.isnan(output).any():
            raise DataError(f"The output '{head.name}' holds NaN, so there are no predictions to report.")
        given = target.arrays[0]
        class_axis = target.form.axis if isinstance(loss, CrossEntropy) else None
        if class_axis is None and given.dtype.kind in "iu" and (output.ndim, given.ndim) == (2, 1):
            class_axis = 1 - axis
        if class_axis is not None:
            task, width, class_axis = "classes", output.shape[class_axis], class_axis % output.ndim
            labels = given.argmax(class_axis) if given.ndim == output.ndim else given
            labels = np.where(labels == getattr(loss, "ignore_index", None), IGNORED, labels)
            predictions, targets = (
                _by_sample(each, axis - (axis > class_axis), count)
                for each in (output.argmax(class_axis), labels)
            )
            if given.ndim == 1 and output.shape == (count, width) and _is_plain(batch, CrossEntropy):
                losses = _cross_entropies(output, labels, bool(head.squash))
        elif isinstance(loss, BCE):
            scores = output if target.form.axis is None else output[..., 1:]
            sides = (scores > (0.5 if head.squash else 0), given > 0.5)
            predictions, targets = (_by_sample(each, axis, count).astype(np.int64) for each in sides)
            task, width = ("labels", predictions.shape[1]) if predictions.ndim == 2 else ("classes", 2)
            if width == 1:
                task, width, predictions, targets = "classes", 2, predictions[:, 0], targets[:, 0]
        elif given.size == output.size:
            task, predictions = "values", _by_sample(output, axis, count).copy()
            targets = _by_sample(given.reshape(output.shape), axis, count).copy()
            if _is_plain(batch, MSE) or _is_plain(batch, L1):
                errors = np.abs(predictions.astype(np.float64) - targets).reshape(count, -1)
                losses = (errors**2 if isinstance(loss, MSE) else errors).mean(1)
    if losses is None:
        losses = np.array([program.run(_alone(engine, batch, row, count))[0] for row in range(count)])
    if task == "classes" and targets is not None:
        losses[(targets == IGNORED).reshape(count, -1).all(1)] = 0
    return Answers(task, width, predictions, targets, losses)  # type: ignore[arg-type]


def _is_plain(batch: Batch, kind: Any) -> bool:
    loss = batch.terms[0].loss
    return len(batch.terms) == 1 and bool(loss == kind(output=loss.output))


def _cross_entropies(scores: Array, labels: Array, are_probabilities: bool) -> Array | None:
    """None where a probability has underflowed: only the graph still has the logits."""
    scores = scores.astype(np.float64)
    own = scores[np.arange(len(labels)), labels]
    if are_probabilities:
        return -np.log(own) if own.min() > 1e-30 else None
    peak = scores.max(1)
    return np.asarray(np.log(np.exp(scores - peak[:, None]).sum(1)) + peak - own)


def _by_sample(array: Array, axis: int, count: int) -> Array:
    """A graph may merge samples and positions into one axis."""
    array = np.moveaxis(array, axis, 0)
    if len(array) % count:
        raise DataError(f"An output or target has {len(array)} rows, which {count} samples cannot share.")
    return array if len(array) == count else array.reshape(count, -1, *array.shape[1:])


def _alone(engine: Engine, batch: Batch, row: int, count: int) -> Batch:
    """One sample as a batch; repeated, for a graph with one batch size."""
    signature, axes = engine.forward.signature, engine.model.runnable().output_axes
    rows, targets = np.full(signature.only_batch or 1, row), []
    for term, target in zip(batch.terms, batch.targets, strict=True):
        arrays = []
        for array in target.arrays:
            axis, class_axis = axes.get(term.heads[0].name) or 0, target.form.axis
            axis -= class_axis is not None and array.ndim < target.form.ranks[0] and axis > class_axis
            each = array.shape[axis] // count
            arrays.append(array.take((rows[:, None] * each + np.arange(each)).reshape(-1), axis))
        targets.append(target._replace(arrays=tuple(arrays)))
    return Batch(signature.take(batch.feeds, rows), batch.terms, tuple(targets))
