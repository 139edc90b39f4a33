"""Finds the rows of a file that are no samples: comments, units, a repeated header, totals and notes."""

import re

import numpy as np

from ortlab.base.arrays import Array
from ortlab.base.errors import DataError, warn
from ortlab.data.table import cells
from ortlab.data.table.table import Table

_TOTAL = re.compile(
    r"((grand|sub) ?)?(totals?|totale|totaal|sum|summe|somme|suma|gesamt|mean|average|avg|合計|合计)\W*",
    re.IGNORECASE,
)
_MOST_BELOW = 20  # Rows of totals and notes.


def without_stray_rows(table: Table) -> Table:
    """Each row that is left out is named in a warning, but for comments."""
    if not table.columns or not table.rows:
        raise DataError(f"{table.source} has no rows.")
    first, *others = table.columns.values()
    if first.dtype == object and others:
        marked = np.flatnonzero(first.astype("U1") == "#").tolist()
        if comments := [row for row in marked if not any(_text(column, row) for column in others)]:
            table = table.take(np.delete(np.arange(table.rows), comments))
    if table.named and len(repeated := _repeated_headers(table)):
        table = _without(table, repeated, "repeats the header")
    if table.named and _holds_units(table):
        table = _without(table, np.array([0]), "has no numbers, and is taken for a second line of the header")
    for _ in range(_MOST_BELOW):
        if table.rows < 2 or not (reason := _why_below_table(table)):
            break
        warn(f"{table.source}, {table.place(table.rows - 1)}: {reason}, and is left out.")
        table = table.take(slice(-1))
    if not table.rows:
        raise DataError(f"{table.source} has no rows.")
    return table


def _text(column: Array, row: int) -> str:
    return cells.text_of(column[row : row + 1].tolist()[0])


def _without(table: Table, rows: Array, reason: str) -> Table:
    warn(f"{table.source}, {table.places(rows)}: the row {reason}. It is left out.")
    return table.take(np.delete(np.arange(table.rows), rows))


def _repeated_headers(table: Table) -> Array:
    if any(column.dtype != object for column in table.columns.values()):
        return np.arange(0)
    same = np.ones(table.rows, bool)
    for name, column in table.columns.items():
        same &= column == name
    return np.flatnonzero(same)


def _holds_units(table: Table) -> bool:
    """Whether the first row has words in several columns of numbers, and a number in none."""
    if table.rows < 3:
        return False
    first, below = [_text(column, 0) for column in table.columns.values()], table.take(slice(1, 50))
    if any(map(cells.is_number, first)):
        return False
    pairs = zip(table.columns, first, strict=True)
    return sum(not cells.is_gap(cell) and below.is_numeric(name) for name, cell in pairs) > 1


def _why_below_table(table: Table) -> str:
    columns = list(table.columns.values())
    last = [_text(column, table.rows - 1) for column in columns]
    for cell, column in zip(last, columns, strict=True):
        if _TOTAL.fullmatch(cell) and not (column[:-1] == cell).any():
            return f"the row '{cell}' is taken for totals"
    if len(last) > 1 and not any(last[1:]) and not cells.is_number(last[0]):
        return f"{last[0][:40]!r} is taken for a note"
    # With no label, only the sums tell. Two columns of 0 and 1 must not pass for them.
    sums = [(c[-1], c[:-1]) for c in columns if c.dtype.kind in "if" and c[-1] == c[-1]]
    add_up = all(np.isclose(total, np.nansum(above, dtype=np.float64), rtol=1e-4) for total, above in sums)
    if add_up and sum(np.count_nonzero(above) > 2 for _, above in sums) > 1:
        return "the row holds the totals of those above"
    return ""
