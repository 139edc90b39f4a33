"""Gives text labels their class numbers, and keeps the names."""

import re
from typing import Any

import numpy as np

from ortlab.base.arrays import Array, as_array, texts
from ortlab.base.errors import DataError, listing
from ortlab.data.preprocessor import Preprocessor, TargetInfo

_NUMERAL = re.compile(r"-?[0-9]+(\.[0-9]+)?")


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


def as_names(given: Any, record: Preprocessor, output: str) -> Array | None:
    """The labels as strings, or None if they are numbers of columns.

    A table's classes may be called 1, 2 and 3. Numbers are then those names, and not columns.
    """
    if (text := as_text(given)) is not None or not has_numeral_classes(record, output):
        return text
    array = as_array(given, "The target")
    if array.dtype.kind not in "iuf" or array.shape[1:] not in ((), (1,)):
        return None
    by_number = {float(name): name for name in record.classes[output]}
    values, places = np.unique(array, return_inverse=True)
    names = [by_number.get(value, f"{value:g}") for value in values.tolist()]
    return np.array(names, object)[places].reshape(array.shape)


def has_numeral_classes(record: Preprocessor, output: str) -> bool:
    names = record.classes.get(output, [])
    if record.target is None or record.target.kind != "classes" or not all(map(_NUMERAL.fullmatch, names)):
        return False
    return any(float(name) != at for at, name in enumerate(names))


def multi_hot(rows: list[Any], output: str, count: int, record: Preprocessor, learn: bool) -> Array:
    """For a collection of names in each row: 1 in the column of each, and 0 in the others."""
    names = texts([name for row in rows for name in row], "The target")
    hot = np.zeros((len(rows), count), np.float32)
    places = np.repeat(np.arange(len(rows)), list(map(len, rows)))
    hot[places, class_numbers(names, [], output, count, record, learn)] = 1
    if learn and record.target is None:
        record.target = TargetInfo("labels")
    return hot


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
            + (" For other classes, use model.replace_head." if learn else "")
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
