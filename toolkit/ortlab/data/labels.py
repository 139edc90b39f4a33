"""Gives text labels their class numbers, and keeps the names."""

from typing import Any

import numpy as np

from ortlab.base.arrays import Array, as_array, texts
from ortlab.base.errors import DataError, listing
from ortlab.data.preprocessor import Preprocessor


def as_text(given: Any) -> Array | None:
    """The labels as strings, or None if they are not text."""
    if given is None or getattr(getattr(given, "dtype", None), "kind", "O") not in "OUST":
        return None
    if hasattr(given, "tocsr") or hasattr(given, "detach"):
        return None
    array = as_array(given, "The target")
    if array.dtype.kind not in "OUST" or not any(isinstance(each, str | bytes) for each in array.flat):
        return None
    return texts(given, "The target")


def categories_of(given: Any) -> list[str]:
    """A pandas Categorical states its classes and their order, also those that it does not hold."""
    categories = getattr(getattr(given, "dtype", None), "categories", None)
    return [] if categories is None else [str(each) for each in categories]


def class_numbers(
    labels: Array, stated: list[str], output: str, count: int, preprocessor: Preprocessor, learn: bool
) -> Array:
    """Classes are numbered in the `stated` order or else sorted, and later ones follow while there is room.

    Without `learn`, only labels that hold all `count` classes can give a model its first names.
    """
    flat, known = labels.reshape(-1).tolist(), preprocessor.classes.get(output, [])
    present = set(flat)
    if new := sorted(present.difference(known)):
        if not known and present.issubset(digits := [str(at) for at in range(count)]):
            names = digits  # Sorted as text, "10" would come before "2".
        else:
            ordered = [name for name in stated if name not in known]
            if len(known) + len(ordered) > count:
                ordered = [name for name in ordered if name in present]
            names = [*known, *(ordered or new)]
        _check(known, names, new[0], output, count, learn or names == [str(at) for at in range(count)])
        preprocessor.classes, known = preprocessor.classes | {output: names}, names
    columns = {name: at for at, name in enumerate(known)}
    return np.array([columns[label] for label in flat], np.int64).reshape(labels.shape)


def _check(known: list[str], names: list[str], new: str, output: str, count: int, learn: bool) -> None:
    if known and (len(names) > count or not learn):
        raise DataError(
            f"The target holds the label {new!r}, but the model's classes are {listing(known, 12)}."
        )
    if len(names) > count:
        raise DataError(
            f"The target has {len(names)} labels, {listing(names, 12)}, but the output '{output}' has "
            f"{count} classes. model.replace_head({len(names)}) makes room for all."
        )
    if len(names) < count and not learn:
        raise DataError(
            f"The model has no class names yet, and the labels {listing(names)} do not settle its {count} "
            "classes. Train on text labels first, or pass class numbers."
        )
