"""Accuracy, F1, IoU and errors. Each follows from counts, which add up over batches."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ortlab.graph.signature import Array
from ortlab.losses.targets import IGNORED, Predictions

_STARTS, _GOES_ON, _ENDS = "BSU", "IEL", "ESLU"  # The first letters of tags, in BIO, BIOES and BILOU.


def are_masks(predictions: Predictions) -> bool:
    """Whether there is an answer for each pixel."""
    task, _, true, *_ = predictions
    return task in ("classes", "labels") and true.ndim - (task == "labels") >= 3


def are_tags(predictions: Predictions) -> bool:
    """Whether there is a class for each position of a sequence."""
    return predictions.task == "classes" and predictions.true.ndim == 2 and predictions.true.shape[1] > 1


def answer_counts(predictions: Predictions) -> Array:
    """How many answers are right, and how many count."""
    counted = predictions.true != IGNORED
    return np.array(
        [np.count_nonzero((predictions.found == predictions.true) & counted), counted.sum()], float
    )


def class_counts(predictions: Predictions) -> Array:
    """Three rows: how often each class is found rightly, is true, and is predicted."""
    task, found, true, width, _ = predictions
    if task == "labels":
        return np.array([each.reshape(-1, width).sum(0) for each in (found & true, true, found)])
    found, true = found[counted := true != IGNORED], true[counted]
    return np.array([np.bincount(each, minlength=width) for each in (true[found == true], true, found)])


def tag_counts(predictions: Predictions, names: Sequence[Any] | None) -> Array:
    """`class_counts`; or for tags such as "B-PER", one column that counts whole entities, as CoNLL does."""
    tags = [str(name) for name in names or ()]
    marked = [tag for tag in tags if tag[1:2] in ("-", "_", "") and tag[:1] in (*_STARTS, *_GOES_ON)]
    if len(tags) != predictions.width or not marked or set(tags) - set(marked) != {"O"}:
        return class_counts(predictions)
    counts = np.zeros((3, 1), np.int64)
    for found, true in zip(predictions.found, predictions.true, strict=True):
        counted = true != IGNORED
        wanted, given = (set(_entities([tags[at] for at in row[counted].tolist()])) for row in (true, found))
        counts[:, 0] += len(wanted & given), len(wanted), len(given)
    return counts


def error_sums(predictions: Predictions) -> Array:
    """The sums of the absolute and of the squared errors, and their number."""
    errors = np.abs(predictions.found.astype(np.float64) - predictions.true)
    return np.array([errors.sum(), np.square(errors).sum(), errors.size])


def f1(counts: Array) -> Array:
    """For each class of `class_counts`. NaN for one that is neither true nor predicted."""
    return _ratio(2 * counts[0], counts[1] + counts[2])


def iou(counts: Array) -> Array:
    """The intersection over the union, likewise."""
    return _ratio(counts[0], counts[1] + counts[2] - counts[0])


def mean_of_present(scores: Array) -> float:
    present = scores[~np.isnan(scores)]
    return float(present.mean()) if present.size else float("nan")


def results_of(counts: Mapping[str, Array]) -> dict[str, float]:
    """The metrics that these sums give, by the names that `evaluate` reports."""
    found = {}
    if "answers" in counts:
        found["accuracy"] = float(_ratio(*counts["answers"]))
    if "tags" in counts:
        found["f1"] = mean_of_present(f1(counts["tags"]))
    if "masks" in counts:
        found["iou"] = mean_of_present(iou(counts["masks"]))
    if "errors" in counts:
        absolute, squared, number = counts["errors"]
        found |= {"mae": float(absolute / number), "rmse": float(np.sqrt(squared / number))}
    return found


def _ratio(part: Any, whole: Any) -> Array:
    return np.asarray(np.divide(part, whole, out=np.full(np.shape(part), np.nan), where=whole != 0))


def _entities(tags: list[str]) -> Iterator[tuple[str, int, int]]:
    """Each one's type, start and end. A tag that cannot go on with the one before starts a new entity."""
    start, kind = None, ""
    for at, tag in enumerate([*tags, "O"]):
        if start is not None and not (
            tag[0] in _GOES_ON and tag[2:] == kind and tags[at - 1][0] not in _ENDS
        ):
            yield kind, start, at
            start = None
        if start is None and tag != "O":
            start, kind = at, tag[2:]
