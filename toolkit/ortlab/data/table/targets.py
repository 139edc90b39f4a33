"""Finds a table's target, and tells what kind of thing it is: classes, several labels, or numbers."""

import itertools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ortlab.base.arrays import Array
from ortlab.base.errors import DataError, listing, warn
from ortlab.data.matching import Interface, named_target, width_of
from ortlab.data.table import cells, roles
from ortlab.data.table.cells import folded
from ortlab.data.table.table import Table, are_whole, factorized

_FEW_CLASSES, _MANY_CLASSES = 10, 200
_LABEL_SEPARATORS = ";|,"


class Target(NamedTuple):
    """`values` has a number or a class's name for each row, or else a column for each of `names`.

    For one column of text, `names` are the classes in the order that a frame stated, if it did.
    """

    columns: list[str]
    values: Array
    names: list[str]


def target_columns(table: Table, given: Any, model: Interface | None) -> list[str]:
    """Those that a model has learned come in its own order."""
    decided = model.record.target.columns if model and model.record.target else ()
    learned = [table.find(name) for name in decided] if all(map(table.lookup, decided)) else []
    if given is not None:
        names = [
            table.find(name) for name in (given if isinstance(given, list | tuple) and given else [given])
        ]
        return learned if set(names) == set(learned) else list(dict.fromkeys(names))
    if learned:
        return learned
    name, doubt = usual_target(table, model)
    if doubt or (decided and table.named):
        doubt = doubt or f"since {table.source} lacks {listing(decided)}"
        warn(f"The target is taken to be '{name}', {doubt}. To choose another, give target=.")
    return [name]


def usual_target(table: Table, model: Interface | None) -> tuple[str, str]:
    """The likeliest column, and why, if there is any doubt.

    It is one with a telling name; or else the only one of text that no input takes; or else the last.
    """
    ports = model.inputs if model else []
    taken = {folded(port.name) for port in ports}
    if model is not None:
        taken.update(folded(name) for port in ports for name in model.record.columns.get(port.name, ()))
    names = [name for name in table.columns if folded(name) not in taken] or list(table.columns)
    names = [name for name in names if named_target([name]) or not _is_free_text(table, name)] or names
    named, folds = named_target(names), set(map(folded, table.columns))
    if named and named != names[-1] and folded(named) == "y" and "x" in folds:
        return names[-1], f"the last column, since '{named}' looks like a coordinate"
    if named:
        sure = named == names[-1] or folded(named) != "class" or not table.named
        return named, "" if sure else f"for its name, and not the last column, '{names[-1]}'"
    varied = [
        name for name in names if not roles.is_id(table, name) and not _is_constant(table, name)
    ] or names
    texts = [name for name in varied if not table.is_numeric(name) and not roles.holds_sentences(table, name)]
    width = width_of(model.inputs[0]) if model else None
    numbers_fill_it = sum(map(table.is_numeric, varied)) == width
    if len(texts) == 1 and texts[0] != names[-1] and numbers_fill_it:
        return texts[0], "the only column of text"
    if varied[-1] != names[-1] and (roles.is_id(table, names[-1]) or len(names) - 1 != width):
        return varied[-1], f"the last column that is no id and has several values, which '{names[-1]}' is not"
    if len(texts) > 1 and texts[-1] == names[-1]:
        return names[-1], f"the last of the columns of text, {listing(texts)}"
    plain = (
        len(names) == 1
        or texts == names[-1:]
        or (model is not None and (len(varied) - 1 == width or len(names) - 1 == width or not table.named))
    )
    return names[-1], "" if plain else "the last column"


def _is_free_text(table: Table, name: str) -> bool:
    cells = table.columns[name][:1000]
    if cells.dtype != object or table.holds_vectors(name) or table.is_numeric(name):
        return False
    return len(set(cells)) > max(0.7 * len(cells), 1 if roles.holds_sentences(table, name) else 20)


def _is_constant(table: Table, name: str) -> bool:
    column = table.columns[name]
    return len(column) > 3 and not table.holds_vectors(name) and bool((column == column[0]).all())


def with_target(table: Table, columns: list[str], labels: Sequence[str]) -> Table:
    """The rows that have a target, with a warning of the others. A list of `labels` may be empty."""
    lacking = np.zeros(table.rows, bool)
    for name in columns:
        column = table.columns[name]
        if table.holds_vectors(name):
            continue
        if column.dtype != object:
            lacking |= column != column
        elif len(columns) > 1 or not (labels or _label_separator(column)):
            weak = table.is_numeric(name)
            gaps = {text for text in set(column) if cells.is_gap(text, weak)}
            lacking |= np.fromiter((text in gaps for text in column), bool) if gaps else False
    if lacking.all():
        raise DataError(f"{table.source}: no row has a value in {listing(columns)}.")
    if not lacking.any():
        return table
    rows = np.flatnonzero(lacking)
    warn(
        f"{table.source}, {table.places(rows)}: the target {listing(columns)} has no value, so "
        + ("that row is left out." if len(rows) == 1 else f"those {len(rows):,} rows are left out.")
    )
    return table.take(~lacking)


def read_target(table: Table, columns: list[str], labels: Sequence[str] = ()) -> Target:
    """`labels` are those of a model that has several for each sample."""
    if len(columns) > 1:
        values = np.column_stack([table.numbers(name) for name in columns])
        return Target(
            columns, values.astype(np.float32 if values.dtype.kind != "f" else values.dtype), columns
        )
    (name,) = columns
    column = table.columns[name]
    if column.dtype.kind == "M":
        raise DataError(f"{table.source}: the target '{name}' holds dates. Turn them into numbers first.")
    listed = table.holds_vectors(name) and any(
        isinstance(each, str) for cell in column[:100] for each in cell
    )
    if listed or (
        column.dtype == object and not table.holds_vectors(name) and (labels or _label_separator(column))
    ):
        return _several_labels(table, name, labels)
    if table.is_numeric(name) and name not in table.categories:
        values = table.numbers(name)
        was_whole = values.dtype.kind in "iu" or (table.lines is not None and values.dtype.kind == "f")
        return Target(columns, values.astype(np.int64) if was_whole and are_whole(values) else values, [])
    values = table.texts(name)
    _check_spellings(table, name, values)
    return Target(columns, values, table.categories.get(name, []))


def _check_spellings(table: Table, name: str, values: Array) -> None:
    spellings: dict[str, str] = {}
    for label in dict.fromkeys(values):
        key = cells.spelling_key(label).rstrip(".") or label
        if (first := spellings.setdefault(key.casefold() if len(key) > 1 else key, label)) != label:
            how = f"holds {label!r}, and earlier {first!r}. Spell a class in one way"
            raise table.fault(name, values.tolist().index(label), how)


def _label_separator(column: Array) -> str:
    """What stands between the labels in cells such as "red;round". Each part must occur in other company."""
    distinct = set(column[:10_000])
    for separator in _LABEL_SEPARATORS:
        joined = [text for text in distinct if separator in text and not cells.is_number(text)]
        parts = {part.strip() for text in distinct if text for part in text.split(separator)}
        alone = sum(all(part.strip() in distinct for part in text.split(separator)) for text in joined)
        if joined and len(parts) < len(distinct - {""}) and 2 * alone > len(joined):
            return separator
    return ""


def _several_labels(table: Table, name: str, known: Sequence[str]) -> Target:
    column = table.columns[name]
    if table.holds_vectors(name):
        codes, groups = np.arange(len(column)), [list(map(str, cell)) for cell in column]
    else:
        separators = _label_separator(column) or "".join(set(_LABEL_SEPARATORS) - set("".join(known)))
        codes, texts = factorized(column)
        parts = (re.split(f"[{separators}\0]", text) for text in texts)
        groups = [[part.strip() for part in each if not cells.is_gap(part, weak=False)] for each in parts]
    names = list(known) or sorted(set(itertools.chain(*groups)))
    if not known and not table.holds_vectors(name):
        warn(f"{table.source}: the cells of '{name}' are read as lists of the labels {listing(names)}.")
    places, hot = (
        {label: at for at, label in enumerate(names)},
        np.zeros((len(groups), len(names)), np.float32),
    )
    for at, group in enumerate(groups):
        if new := [label for label in group if label not in places]:
            how = f"holds {new[0]!r}, but the model's labels are {listing(names, 12)}"
            raise table.fault(name, int((codes == at).argmax()), how)
        hot[at, [places[label] for label in group]] = 1
    return Target([name], hot[codes], names)


def kind_of(values: Array) -> str:
    """ "classes", "labels" or "numbers", by the values alone."""
    if values.ndim > 1:
        shares = values.min() >= 0 and np.allclose(values.sum(1), 1, atol=1e-3)
        return "classes" if shares else "labels" if np.isin(values, (0, 1)).all() else "numbers"
    if values.dtype.kind not in "iuf":
        return "classes"
    distinct, counts = np.unique(values, return_counts=True)
    if not are_whole(distinct) or (values.dtype.kind == "f" and len(distinct) > 2):
        return "numbers"
    few = len(distinct) <= 2 or (len(distinct) <= _FEW_CLASSES and 2 * len(distinct) <= len(values))
    return (
        "classes"
        if few or (len(distinct) <= _MANY_CLASSES and are_numbered_classes(distinct, counts))
        else "numbers"
    )


def are_numbered_classes(distinct: Array, counts: Array) -> bool:
    """Classes are numbered from 0 or 1 with no gap, and none is rare. Counts and scores have thin tails."""
    numbered = distinct[0] in (0, 1) and distinct[-1] - distinct[0] == len(distinct) - 1
    return bool(numbered and counts.min() >= max(counts.max() / 5, 2))


def class_names(values: Array, stated: Sequence[str] = ()) -> list[str]:
    """In the stated order, or else sorted: numbers by their value."""
    present = [cells.text_of(each) for each in set(values.tolist())]
    if stated:
        return list(stated)
    by_value = all(name.lstrip("-").isdecimal() for name in present)
    return sorted(present, key=int) if by_value else sorted(present)
