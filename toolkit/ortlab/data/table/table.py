"""A table's columns by name, whatever file or frame they came from."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ortlab.base.arrays import Array
from ortlab.base.errors import DataError, listing, suggestion, warn
from ortlab.data.table import cells
from ortlab.data.table.cells import folded

if TYPE_CHECKING:
    from pandas import DataFrame

_SAMPLED = 1000  # Cells that tell what a column holds.


@dataclass
class Table:
    """Each column holds numbers, truth values, datetime64, vectors, or text with "" for a gap.

    Text is parsed only when its numbers are asked for, so a column that is not used raises nothing.

    Attributes:
        source: What messages call the table.
        lines: For a file, the line that each row is on.
        decimal: The decimal mark, if it was given.
        usual_decimal: The mark that goes with the file's separator, or None if either may.
        marks: The decimal mark that a column's own numbers prove, by column name.
        categories: The order that a frame states for a column's categories.
        named: Whether the columns came with names.
    """

    source: str
    columns: dict[str, Array]
    lines: Array | None = None
    decimal: str | None = None
    usual_decimal: str | None = "."
    marks: dict[str, str] = field(default_factory=dict)
    categories: dict[str, list[str]] = field(default_factory=dict)
    named: bool = True

    @property
    def rows(self) -> int:
        return len(next(iter(self.columns.values()), ()))

    def take(self, rows: Array | slice) -> "Table":
        columns = {name: column[rows] for name, column in self.columns.items()}
        return replace(self, columns=columns, lines=None if self.lines is None else self.lines[rows])

    def lookup(self, name: str) -> str | None:
        """The column's own name. Letter case and punctuation count only where they must."""
        if name in self.columns:
            return name
        near = [each for each in self.columns if folded(each) == folded(name)]
        return near[0] if len(near) == 1 else None

    def find(self, name: object) -> str:
        """As `lookup`, or by position, and a lack is an error."""
        names = list(self.columns)
        if isinstance(name, int | np.integer) and not isinstance(name, bool):
            if -len(names) <= name < len(names):
                return names[name]
            if str(name) not in names:
                raise DataError(f"{self.source} has {len(names)} columns, so none is at position {name}.")
        if (found := self.lookup(str(name))) is None:
            raise DataError(f"{self.source} has no column {name!r}. {suggestion(str(name), names)}")
        return found

    def holds_vectors(self, name: str) -> bool:
        return isinstance(self.columns[name][0], list | np.ndarray)

    def is_numeric(self, name: str) -> bool:
        """Whether the column holds numbers, so that any other text in it is a mistake and not a name."""
        column = self.columns[name]
        if column.dtype.kind != "O" or self.holds_vectors(name):
            return column.dtype.kind != "M"
        filled = _sampled(column)
        if len(filled) < _SAMPLED / 10 < len(column):  # It is mostly gaps.
            filled = _sampled(column[column != ""])
        numerals = set(filter(cells.is_number, set(filled)))
        words = [each for each in filled if each not in numerals]
        if not words or len(words) > 0.3 * len(filled):
            return not words
        # Neither many ticket codes among ticket numbers, nor "3+" among a few small counts.
        distinct = len(set(filled))
        return len(set(words)) <= max(2, 0.05 * len(filled)) and (distinct > 8 or distinct > len(filled) / 2)

    def numbers(self, name: str, missing_ok: bool = False, words_ok: bool = False) -> Array:
        """With `words_ok`, a cell that is no number counts as missing, with a warning."""
        found = self.columns[name]
        if found.dtype.kind in "biu":
            return found
        if found.dtype.kind == "M":
            raise DataError(f"{self.source}: the column '{name}' must hold numbers, but it holds dates.")
        if found.dtype.kind == "O":
            found = self._stacked(name) if self.holds_vectors(name) else self._parsed(name, words_ok)
        bad = (np.isinf(found) if missing_ok else ~np.isfinite(found)).reshape(len(found), -1).any(1)
        if bad.any():
            what = "infinity" if np.isinf(found[bad.argmax()]).any() else "no value"
            raise self.fault(name, int(bad.argmax()), f"has {what}. Fill it in, or remove the row")
        return found

    def texts(self, name: str, missing_ok: bool = False) -> Array:
        found = self.columns[name]
        if found.dtype.kind != "O" or self.holds_vectors(name):
            found = as_texts(found)
        if not missing_ok and (empty := found == "").any():
            raise self.fault(name, int(empty.argmax()), "has no value. Fill it in, or remove the row")
        return found

    def to_frame(self, names: Iterable[str], as_text: Iterable[str] = ()) -> "DataFrame":
        """Numbers that are written as text are parsed, since a frame does not know their decimal mark."""
        import pandas

        columns: dict[str, Any] = {}
        as_text = set(as_text)
        for name in names:
            column = self.columns[name]
            if name in self.categories:
                column = pandas.Categorical(_with_none(column), self.categories[name])
            elif column.dtype.kind == "O" and not self.holds_vectors(name):
                if name not in as_text and self.is_numeric(name):
                    column = self.numbers(name, missing_ok=True, words_ok=True)
                else:
                    column = pandas.Series(_with_none(column), dtype=object, copy=False)
            elif column.dtype.kind == "f":
                self.numbers(name, missing_ok=True)  # Here an error can still give the line of an infinity.
            elif column.dtype.kind == "i" and column.itemsize < 4:
                column = column.astype(np.int32)  # Bytes would overflow in the user's own arithmetic.
            columns[name] = column
        return pandas.DataFrame(columns, copy=False)

    def place(self, row: int) -> str:
        return f"row {row}" if self.lines is None else f"line {self.lines[row]}"

    def places(self, rows: Array) -> str:
        more = f" and {len(rows) - 3:,} more" if len(rows) > 3 else ""
        return ", ".join(self.place(row) for row in rows[:3]) + more

    def fault(self, name: str, row: int, what: str) -> DataError:
        return DataError(f"{self.source}, {self.place(row)}: the column '{name}' {what}.")

    def _stacked(self, name: str) -> Array:
        column = self.columns[name]
        if len(shapes := {np.shape(cell) for cell in column}) > 1:
            raise DataError(f"{self.source}: the lists in '{name}' differ in length: {listing(shapes)}.")
        found = np.stack(column.tolist())
        if found.dtype.kind not in "biuf":
            raise DataError(f"{self.source}: the lists in '{name}' must hold numbers.")
        return found

    def _parsed(self, name: str, words_ok: bool) -> Array:
        codes, texts = factorized(self.columns[name])
        mark = self._decimal_mark(name, texts)
        values = [cells.value_in(text, mark) for text in texts]
        if words := [at for at, value in enumerate(values) if value is None]:
            mixed = [at for at in words if cells.is_number(texts[at])]
            if mixed or not words_ok:
                first = (mixed or words)[0]
                how = f" with '{mark}' as the decimal mark" if mixed else ""
                what = f"holds {texts[first][:40]!r}, which is not a number{how}"
                raise self.fault(name, int((codes == first).argmax()), what)
            warn(
                f"{self.source}, {self.places(np.flatnonzero(np.isin(codes, words)))}: the column '{name}' "
                f"holds {listing(texts[at][:40] for at in words)} among its numbers. That counts as missing."
            )
        parsed: Array = np.array(values, np.float64)[codes]
        return parsed

    def _decimal_mark(self, name: str, texts: list[str]) -> str:
        """A column's own numbers decide. Other columns and the separator only count where those do not."""
        if own := self.decimal or self.marks.get(name) or cells.proved_mark(texts):
            return own
        if (doubtful := cells.first_ambiguous(texts)) is None:
            return "."
        advice = "Say which mark is the decimal one: decimal=',' or decimal='.'"
        row, others = int((self.columns[name] == doubtful).argmax()), set(self.marks.values())
        if not others and self.usual_decimal == "." and "." in doubtful:
            return "."  # A program that writes decimal commas separates its cells by something else.
        if len(others) != 1:
            raise self.fault(name, row, f"holds {doubtful!r}, which can be read in two ways. {advice}")
        (mark,) = others
        if mark not in doubtful and mark != self.usual_decimal:
            warn(
                f"{self.source}, {self.place(row)}: the column '{name}' holds {doubtful!r}, which is read as "
                f"{cells.number_in(doubtful, mark):g}, as '{next(iter(self.marks))}' suggests. {advice}."
            )
        return mark


def _with_none(texts: Array) -> Array:
    """For a gap, which is how pandas shows one."""
    if (empty := texts == "").any():
        texts = texts.copy()
        texts[empty] = None
    return texts


def _sampled(column: Array) -> list[str]:
    return [each for each in column[:: len(column) // _SAMPLED + 1] if not cells.is_gap(each)]


def are_whole(values: Array) -> bool:
    if values.dtype.kind != "f":
        return values.dtype.kind in "biu"
    return bool(
        np.isfinite(values).all() and not (values % 1).any() and np.abs(values).max(initial=0) <= 2**53
    )


def factorized(column: Any) -> tuple[Array, list[Any]]:
    """A number for each cell, and the distinct cells as they appear. Any missing one is a last None."""
    import pandas

    codes, distinct = pandas.factorize(column)
    if not (missing := codes < 0).any():
        return codes, distinct.tolist()
    codes[missing] = len(distinct)
    return codes, [*distinct.tolist(), None]


def as_texts(column: Array) -> Array:
    """An object array of `str`, with "" for each missing cell."""
    if column.dtype.kind == "M":
        column = column.astype("datetime64[s]")
    if column.dtype == np.float32:  # 0.1 must not become 0.10000000149.
        column = column.astype(str).astype(np.float64)
    try:
        codes, distinct = factorized(column)
    except TypeError:  # Lists and dicts have no hash.
        codes, distinct = np.arange(len(column)), column.tolist()
    texts: Array = np.array([cells.text_of(each) for each in distinct], object)[codes]
    return texts
