"""Reads a CSV file with pandas, a piece at a time, into the smallest types that hold its values."""

import contextlib
import csv
import io
import itertools
import unicodedata
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ortlab.base.arrays import Array
from ortlab.base.errors import DataError, FileError, listing, warn
from ortlab.data.table import cells
from ortlab.data.table.csv_layout import SPACES, Layout, filled_length, layout_of, records
from ortlab.data.table.stray_rows import without_stray_rows
from ortlab.data.table.table import Table, factorized

_HEAD_CHARACTERS = 2**20
_PIECE_CELLS, _PIECE_BYTES = 2**21, 2**22
_SMALL_BYTES = 2**23  # Up to here, importing pandas takes more time and memory than reading the file.
# pandas reads these itself.
_NO_WORDS = frozenset(["true", "false", "inf", "-inf", *(each.lower() for each in cells.GAPS)])
_Cell = tuple[int, int, list[str]]  # Its column, its row and its lines.


@dataclass
class _Text:
    """A file's bytes, which are decoded a little at a time."""

    content: bytes
    encoding: str

    def lines(self, skipped: int = 0) -> io.TextIOWrapper:
        text = io.TextIOWrapper(io.BytesIO(self.content), self.encoding, "replace")
        for _ in range(skipped):
            text.readline()
        return text


def parse_csv(content: bytes, source: str, decimal: str | None, separator: str | None = None) -> Table:
    """The separator, the header and the decimal mark are told from the content."""
    text = _Text(content, encoding_of(content, source))
    if separator is None and _has_literal_quotes(text):
        text = _Text(_rewritten((line.rstrip("\n").split("\t") for line in text.lines()), "\t"), "utf_8")
    try:
        layout = layout_of(text.lines().readlines(_HEAD_CHARACTERS), source, separator)
        if not layout.sample:
            raise DataError(f"{source} has no rows.")
        marks = {at: mark for at in range(len(layout.header)) if (mark := _proved_in_sample(layout, at))}
        columns = _checked_columns(text, layout, source, decimal, marks)
    except csv.Error as error:
        raise DataError(f"{source} is not a valid CSV file: {error}. Check its quotation marks.") from error
    header, named = layout.header, any(layout.header)
    multiline = list(_multiline_cells(columns[: len(header)])) if b'"' in content else []
    lines = _line_numbers(len(columns[0]), multiline, layout.skipped)
    _check_quotes(columns[: len(header)], multiline, layout.separator, lines, source)
    # pandas and R write their row index under no name. Spreadsheets leave empty columns.
    kept = [at for at, name in enumerate(header) if name or _filled(columns[at]).any()]
    if named and not header[0] and kept[0] == 0 and _is_row_index(columns[0]):
        warn(f"{source}: the first column has no name, and is left out as the rows' index.")
        del kept[0]
    names = unique_names([header[at] or f"column {place}" for place, at in enumerate(kept, 1)], source)
    table = Table(
        source,
        {name: columns[at] for name, at in zip(names, kept, strict=True)},
        lines,
        decimal,
        {",": ".", ";": ","}.get(layout.separator),
        {name: marks[at] for name, at in zip(names, kept, strict=True) if at in marks},
        named=named,
    )
    if not (filled := _filled_rows(columns)).all():
        table = table.take(filled)
    return without_stray_rows(table)


def unique_names(names: list[str], source: str) -> list[str]:
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise DataError(f"{source} has more than one column named {listing(twice)}. Rename them.")
    return names


def encoding_of(content: bytes, source: str) -> str:
    from charset_normalizer import from_bytes

    # Left to choose among all code pages, it takes Western files for Central European ones.
    found = from_bytes(content, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=10)
    fitting = [name for match in found for name in match.could_be_from_charset]
    if not fitting:
        raise FileError(f"{source} is not text in UTF-8, UTF-16 or Windows-1252. Save it as CSV UTF-8.")
    return "utf_8_sig" if "utf_8" in fitting else fitting[0]  # Other text is never valid UTF-8 by chance.


def _proved_in_sample(layout: Layout, at: int) -> str | None:
    return cells.proved_mark(row[at] for row in layout.sample if at < len(row))


def _checked_columns(
    text: _Text, layout: Layout, source: str, decimal: str | None, marks: dict[int, str]
) -> list[Array]:
    """pandas pads a short row in silence, so the separators are counted, and any doubt is looked into."""
    proved = set(marks.values())
    mark = decimal or ("," if proved == {","} else ".")
    trusted = decimal is not None or (layout.separator == "," and "," not in proved)
    doubtful = set() if trusted else {at for at in range(layout.cells) if marks.get(at) != mark}
    with contextlib.suppress(ValueError):  # Of which pandas' ParserError is one.
        if len(text.content) <= _SMALL_BYTES and mark == ".":
            return _plain_numbers(text, layout, doubtful)
    with contextlib.suppress(ValueError):
        columns = _columns(text, layout, mark, doubtful)
        if _is_rectangular(text, layout, columns):
            return columns
    separator = "\t" if layout.separator == SPACES else layout.separator
    text = _Text(_rewritten(_regular_rows(text, layout, source), separator), "utf_8")
    even = layout._replace(separator=separator, cells=len(layout.header))
    return _columns(text, even, mark, doubtful)


def _plain_numbers(text: _Text, layout: Layout, doubtful: set[int]) -> list[Array]:
    """For a file of nothing but numbers, one row on each line. Any other raises ValueError."""
    if not all(map(cells.is_number, layout.sample[0])):
        raise ValueError("It has text.")
    separator = None if layout.separator == SPACES else layout.separator
    with warnings.catch_warnings(action="ignore"):
        values = np.loadtxt(text.lines(layout.skipped), delimiter=separator, comments=None, ndmin=2)
    columns = [_compact(column) for column in values.T]
    fractions = any(columns[at].dtype == np.float64 for at in doubtful if at < len(columns))
    lines = sum(1 for _ in text.lines(layout.skipped))
    if values.shape != (lines, len(layout.header)) or fractions or _hides_thousands(layout, doubtful):
        raise ValueError("It has empty lines, or numbers that can be read in two ways.")
    return columns


def _hides_thousands(layout: Layout, doubtful: set[int]) -> bool:
    return (
        cells.first_ambiguous(row[at] for row in layout.sample for at in doubtful if at < len(row))
        is not None
    )


def _columns(text: _Text, layout: Layout, mark: str, doubtful: set[int]) -> list[Array]:
    """A column is read again, as text, if it turns out to hold some, or if its decimal mark is `doubtful`."""
    parts: list[list[Array]] = [[] for _ in range(layout.cells)]
    texts, again = {at for at in range(layout.cells) if _has_words(layout, at)}, set[int]()
    gaps = {at: cells.GAPS for at in range(layout.cells) if at not in texts}
    types = {at: "category" if _repeats(layout, at) else object for at in texts}
    for piece in _pieces(text, layout, decimal=mark, na_values=gaps, dtype=types):
        for at, series in piece.items():
            if at in texts:
                parts[at].append(_tidied(series))
            elif at in again or not _continues(
                parts[at], values := series.to_numpy(), at in doubtful, layout, at
            ):
                again.add(at)
                parts[at].clear()
            else:
                parts[at].append(_compact(values))
    if again:
        for piece in _pieces(text, layout, usecols=sorted(again), dtype=object, na_filter=False):
            for at, series in piece.items():
                parts[at].append(_tidied(series))
    return [np.concatenate(parts.pop()) for _ in range(layout.cells)][::-1]


def _has_words(layout: Layout, at: int) -> bool:
    found = (row[at] for row in layout.sample[:20] if at < len(row) and not row[0].startswith("#"))
    return any(not cells.is_number(cell) and cell.lower() not in _NO_WORDS for cell in found)


def _repeats(layout: Layout, at: int) -> bool:
    return 2 * len({row[at] for row in layout.sample if at < len(row)}) < len(layout.sample)


def _tidied(series: Any) -> Array:
    """Equal cells share one string. An accent is one character with its letter, as it is outside macOS."""
    codes, distinct = factorized(series.to_numpy() if series.dtype == object else series.array)
    tidied: Array = np.array(
        [unicodedata.normalize("NFC", cells.text_of(each).strip()) for each in distinct], object
    )[codes]
    return tidied


def _continues(earlier: list[Array], values: Array, doubtful: bool, layout: Layout, at: int) -> bool:
    """Whether pandas read these as numbers, or as truth values like the earlier ones, beyond doubt."""
    if values.dtype.kind not in "bif" or (earlier and (earlier[0].dtype == bool) != (values.dtype == bool)):
        return False
    # Whole numbers with gaps are floats too, but have no mark that could be misread.
    return not (
        doubtful
        and values.dtype.kind == "f"
        and (np.nansum(values % 1) > 0 or _hides_thousands(layout, {at}))
    )


def _pieces(text: _Text, layout: Layout, **options: Any) -> Iterator[Any]:
    import pandas

    with pandas.read_csv(
        text.lines(layout.skipped),
        sep=r"\s+" if layout.separator == SPACES else layout.separator,
        names=range(layout.cells),
        index_col=False,
        skipinitialspace=True,
        skip_blank_lines=False,  # They count as lines.
        keep_default_na=False,
        low_memory=False,
        chunksize=max(_PIECE_CELLS // layout.cells, 100),
        **options,
    ) as reader:
        yield from reader


def _compact(values: Array) -> Array:
    """A copy in the smallest type that holds the same values: a digit must not take eight bytes."""
    if values.dtype.kind == "f":
        if (values[:64] % 1 > 0).any() or np.isinf(values).any() or (values % 1 > 0).any():
            return values.copy()
        size = np.fmax.reduce(np.abs(values), initial=0)
        if size > 2**53 or np.isnan(values).any():
            return values.astype(np.float32 if size <= 2**24 else np.float64)
    elif values.dtype.kind == "b":
        return values.copy()
    least, most = values.min(initial=0), values.max(initial=0)
    fitting = (
        each
        for each in (np.int8, np.int16, np.int32)
        if np.iinfo(each).min <= least <= most <= np.iinfo(each).max
    )
    return values.astype(next(fitting, np.int64))


def _filled(column: Array) -> Array:
    filled: Array = column != "" if column.dtype == object else column == column
    return filled


def _filled_rows(columns: list[Array]) -> Array:
    filled = np.zeros(len(columns[0]), bool)
    for column in columns:
        if (filled := filled | _filled(column)).all():
            break
    return filled


def _is_row_index(column: Array) -> bool:
    values = column[_filled(column)]
    return len(set(values[:1000].tolist())) == len(values[:1000]) and column.dtype != np.float64


def _is_rectangular(text: _Text, layout: Layout, columns: list[Array]) -> bool:
    """Whether every row surely has the same number of cells, and nothing beyond the header's last."""
    if any(_filled(column).any() for column in columns[len(layout.header) :]):
        return False
    filled = _filled_rows(columns)
    if layout.separator == SPACES:
        return bool(_filled(columns[-1])[filled].all())
    content, found, quoted = np.frombuffer(text.content, np.uint8), 0, 0
    has_quotes = b'"' in text.content
    for start in range(0, len(content), _PIECE_BYTES):
        piece = content[start : start + _PIECE_BYTES]
        separators = piece == ord(layout.separator)
        if not has_quotes:
            found += int(np.count_nonzero(separators))
            continue
        quotes = np.flatnonzero(piece == ord('"'))
        before = np.searchsorted(np.flatnonzero(separators), np.append(quotes, len(piece)))
        found += int(
            np.diff(before, prepend=0)[quoted::2].sum()
        )  # Every other stretch is outside the quotes.
        quoted = (quoted + len(quotes)) % 2
    above = itertools.islice(csv.reader(text.lines(), delimiter=layout.separator), layout.skipped)
    spare = found - sum(max(len(row) - 1, 0) for row in above) - (layout.cells - 1) * int(filled.sum())
    # An empty row has all its separators, or none.
    return spare == 0 or spare == (layout.cells - 1) * int((~filled).sum())


def _regular_rows(text: _Text, layout: Layout, source: str) -> Iterator[list[str]]:
    """The rows at the table's width, each on its own line. A comment or a note becomes one cell."""
    width, written = len(layout.header), 0
    note: DataError | None = None
    for before, line, row in records(text.lines(), layout.separator):
        if line <= layout.skipped:
            continue
        if len(row) < width or filled_length(row) > width:
            fault = DataError(f"{source}, line {line}: it has {len(row)} cells, and the table has {width}.")
            if not row[0].startswith("#"):
                if line > before + 1:
                    raise note or DataError(f"{fault} Check its quotation marks.")
                if cells.is_number(row[0]) or (cells.is_number(row[-1]) and len(row) == width + 1):
                    raise note or fault
                note = note or fault
            row = [layout.separator.join(row[: filled_length(row)]), *[""] * width]
        elif note:
            raise note
        yield from itertools.repeat([], before - written)
        yield row[:width]
        written = line


def _has_literal_quotes(text: _Text) -> bool:
    """Many programs write tabs and never quote. Each line is then a row, even with an odd quote in it."""
    odd, tabs = False, text.lines().readline().count("\t")
    for line in text.lines() if tabs and b'"' in text.content else ():
        if line.strip() and line.count("\t") != tabs:
            return False
        odd = odd or line.count('"') % 2 == 1
    return odd


def _rewritten(rows: Iterator[list[str]], separator: str) -> bytes:
    content = io.TextIOWrapper(io.BytesIO(), "utf_8", newline="")
    csv.writer(content, delimiter=separator, lineterminator="\n").writerows(rows)
    return content.detach().getvalue()


def _multiline_cells(columns: list[Array]) -> Iterator[_Cell]:
    for at, column in enumerate(columns):
        if column.dtype == object and any(
            "\n" in "".join(column[start : start + 4096].tolist()) for start in range(0, len(column), 4096)
        ):
            yield from ((at, row, cell.split("\n")) for row, cell in enumerate(column) if "\n" in cell)


def _line_numbers(rows: int, multiline: list[_Cell], skipped: int) -> Array:
    taken = np.ones(rows, np.int32)
    for _, row, lines in multiline:
        taken[row] += len(lines) - 1
    numbers: Array = skipped + np.cumsum(taken, dtype=np.int32) - taken + 1
    return numbers


def _check_quotes(
    columns: list[Array], multiline: list[_Cell], separator: str, numbers: Array, source: str
) -> None:
    """A stray quotation mark makes one cell of all up to the next. That cell's ends fit the other columns."""
    width, known = len(columns), dict[int, set[str]]()

    def fits(cell: str, at: int) -> bool:
        if columns[at].dtype != object:
            return cells.is_number(cell)
        return cell.strip() in (known.get(at) or known.setdefault(at, set(columns[at])))

    for at, row, lines in multiline:
        after, before = lines[0].split(separator), lines[-1].split(separator)
        if width > 1 and len(after) >= width - at and len(before) > at:
            ends = [*before[:at], "", *after[len(after) - (width - at - 1) :]]
            if all(fits(cell, place) for place, cell in enumerate(ends) if place != at):
                raise DataError(
                    f"{source}, line {numbers[row]}: a quotation mark opens there, and joins the next "
                    f"{len(lines) - 1} lines to one cell. Remove it, or double it."
                )
