"""Tells the columns that name a row, or hold sentences, from those that describe it."""

import re

import numpy as np

from ortlab.data.table.cells import folded
from ortlab.data.table.table import Table, are_whole

_ID_WORDS = ("id", "uuid", "guid")
_ROW_NAMES = frozenset("index idx row rows rowname rownames rownumber unnamed0 no nr serial serialno".split())
_TIME_WORDS = frozenset("t x time year month week day hour minute second step age n".split())


def words_of(name: str) -> list[str]:
    return [each.lower() for each in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def is_named_like_id(name: str) -> bool:
    words = words_of(name)
    return folded(name) in _ROW_NAMES or bool(words and (words[-1] in _ID_WORDS or words[0] == "id"))


def is_id(table: Table, name: str) -> bool:
    """Whether a column is named like an id and hardly repeats a value, or comes first and counts the rows."""
    column = table.columns[name]
    if is_named_like_id(name):
        if table.holds_vectors(name) or (
            column.dtype.kind == "f" and not are_whole(column[column == column])
        ):
            return False
        return 2 * len(set(column[:10_000].tolist())) > len(column[:10_000])
    first, *others = table.columns
    if name != first or not others or column.dtype.kind not in "iu" or len(column) < 30:
        return False
    # The training part has gaps where rows were held out.
    counts = 0 <= column[0] <= 10 and column[-1] <= 2 * len(column) and (np.diff(column) > 0).all()
    return bool(counts) and _TIME_WORDS.isdisjoint(words_of(name))


def holds_sentences(table: Table, name: str) -> bool:
    cells = [cell for cell in table.columns[name][:200] if isinstance(cell, str) and cell]
    return bool(cells) and np.mean([len(cell.split()) for cell in cells]).item() >= 4


def sentence_columns(table: Table) -> list[str]:
    return [
        name
        for name, column in table.columns.items()
        if column.dtype == object and holds_sentences(table, name)
    ]
