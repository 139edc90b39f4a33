"""Holds out a part of the data for validation."""

from typing import Any

import numpy as np

from ortlab.base.arrays import Array
from ortlab.base.errors import DataError

HELD_OUT_NAMES = ("val", "valid", "validation", "dev", "test")


class Split(tuple[Any, Any]):
    """A pair `(inputs, target)` from `ortlab.read_data`, ready for `fit`.

    Attributes:
        columns: For a table, the names of the columns in `inputs`.
        target: The name of the column or array that is the target, or a list of several.
    """

    columns: list[str] | None = None
    target: str | list[str] | None = None


def split_rows(
    labels: Array, holdout: float, seed: int, own_rows: int | None = None, by_class: bool = True
) -> tuple[Array, Array]:
    """The rows to train on, and those to hold out. Each class keeps at least one for training.

    `own_rows` is how many of the first rows are for training, if the data came split.
    """
    count, rows = len(labels), np.arange(len(labels))
    if not count:
        raise DataError("The data has no rows.")
    if own_rows is not None:
        return rows[:own_rows], rows[own_rows:] if holdout else rows[:0]
    if not holdout:
        return rows, rows[:0]
    if count < 2:
        raise DataError("The data has one row, so none can be held out. Set the share held out to 0.")
    order, held = (
        np.random.default_rng(seed).permutation(count),
        min(max(round(count * holdout), 1), count - 1),
    )
    if by_class and labels.ndim == 1 and labels.dtype.kind != "f":
        # Spread each class evenly over the order, so that any first part of it has its share of each.
        classes = _class_numbers(labels)[order]
        sizes, places = np.bincount(classes), np.empty(count)
        places[np.argsort(classes, kind="stable")] = rows - np.repeat(np.cumsum(sizes) - sizes, sizes)
        turns = (places + 0.5) / sizes[classes] + (places == sizes[classes] - 1)
        first = np.flatnonzero(turns <= np.partition(turns, held - 1)[held - 1])
        order = order[first[np.argsort(turns[first], kind="stable")]]
    is_held = np.zeros(count, bool)
    is_held[order[:held]] = True
    return rows[~is_held], rows[is_held]


def _class_numbers(labels: Array) -> Array:
    """In the smallest type, which NumPy sorts fastest. Texts are not sorted at all."""
    if labels.dtype == object:
        texts = labels.tolist() if isinstance(labels[0], str) else list(map(str, labels))
        places = {text: at for at, text in enumerate(set(texts))}
        numbers = np.fromiter(map(places.__getitem__, texts), int, len(texts))
    else:
        numbers = np.searchsorted(np.unique(labels), labels)
    return numbers.astype(np.min_scalar_type(numbers.max()))
