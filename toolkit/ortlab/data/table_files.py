"""CSV files, Parquet files and data frames, as columns by name."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ortlab.base import files
from ortlab.base.errors import DataError, FileError, InstallationError, listing, suggestion
from ortlab.graph.signature import Array

MOST_CSV_BYTES = 500 * 2**20
_SEPARATORS, _SAMPLED_LINES = ",;\t|", 200
_MISSING = frozenset(["", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-"])
_TRUTH = {"true": "1", "false": "0", "yes": "1", "no": "0"}
_NUMBER = re.compile(r"[-+\u2212]?[\d.,'\s]*\d[.,]?([eE][-+]?\d+)?")
_GROUPED = r"[-+]?[1-9]\d{{0,2}}(\{0}\d{{3}})+(\{1}\d*)?"
_SPELLING = str.maketrans({"\u2212": "-", "'": "", " ": "", "\xa0": "", "\u202f": ""})


@dataclass
class Table:
    """A CSV file's columns hold text. `lines` has the line of the file on which each row ends."""

    source: str
    columns: dict[str, Array]
    lines: Sequence[int] | None = None
    decimal: str | None = "."  # None if the file does not show which mark it uses.

    @property
    def rows(self) -> int:
        return len(next(iter(self.columns.values())))

    def find(self, name: object) -> str:
        """The column's own name. Letter case and punctuation count only where they must."""
        if str(name) in self.columns:
            return str(name)
        if len(near := [each for each in self.columns if folded(each) == folded(str(name))]) == 1:
            return near[0]
        raise DataError(f"{self.source} has no column {name!r}. {suggestion(str(name), self.columns)}")

    def is_numeric(self, name: str) -> bool:
        """Whether most cells are numbers, so that any other cell is a mistake and not a name."""
        column = self.columns[name]
        if column.dtype.kind in "biuf" or isinstance(column[0], list | np.ndarray):
            return True
        cells = [text for cell in column[:: -(-len(column) // 1000)] if (text := _text(cell))]
        cells = [cell for cell in cells if cell.lower() not in _MISSING]
        return sum(bool(_NUMBER.fullmatch(cell)) for cell in cells) > 0.7 * len(cells)

    def numbers(self, name: str, missing_ok: bool = False) -> Array:
        column = self.columns[name]
        if column.dtype.kind in "biuf":
            found = column
        elif isinstance(column[0], list | np.ndarray):  # A vector in each cell.
            if len(shapes := {np.shape(cell) for cell in column}) > 1:
                raise DataError(f"{self.source}: the lists in '{name}' differ in length: {listing(shapes)}.")
            found = np.stack(column.tolist())
            if found.dtype.kind not in "biuf":
                raise DataError(f"{self.source}: the lists in '{name}' must hold numbers.")
        else:
            found = self._parse(name, [_text(cell) for cell in column])
        bad = (np.isinf(found) if missing_ok else ~np.isfinite(found)).reshape(len(found), -1).any(1)
        if bad.any():
            what = "infinity" if np.isinf(found[bad.argmax()]).any() else "no value"
            raise self.fault(name, int(bad.argmax()), f"has {what}. Fill it in, or remove the row")
        return found

    def texts(self, name: str, missing_ok: bool = False) -> Array:
        found = np.array([_text(cell) for cell in self.columns[name]], object)
        if not missing_ok and (empty := found == "").any():
            raise self.fault(name, int(empty.argmax()), "has no value. Fill it in, or remove the row")
        return found

    def fault(self, name: str, row: int, what: str) -> DataError:
        place = f"row {row}" if self.lines is None else f"line {self.lines[row]}"
        return DataError(f"{self.source}, {place}: the column '{name}' {what}.")

    def _parse(self, name: str, cells: list[str]) -> Array:
        found = np.empty(len(cells))
        grouping = {".": ",", ",": ".", None: ""}[self.decimal]
        grouped = re.compile(_GROUPED.format(grouping or ",", self.decimal or "."))
        for row, cell in enumerate(cells):
            if (lower := cell.lower()) in _MISSING or lower in _TRUTH:
                found[row] = float(_TRUTH.get(lower, "nan"))
                continue
            text = cell.translate(_SPELLING)
            if self.decimal is None and ("," in text or "." in text):
                advice = "Say which mark is the decimal one: decimal=',' or decimal='.'"
                raise self.fault(name, row, f"holds {cell!r}, which can be read in two ways. {advice}")
            if grouping and grouping in text:
                text = text.replace(grouping, "") if grouped.fullmatch(text) else "?"
            try:
                found[row] = float(text.replace(",", ".").replace("_", "?"))
            except ValueError:
                mixed = f" with '{self.decimal}' as the decimal mark" * bool(_NUMBER.fullmatch(cell))
                raise self.fault(name, row, f"holds {cell[:40]!r}, which is not a number{mixed}") from None
        return found


def folded(name: str) -> str:
    return re.sub(r"[\W_]+", "", name).casefold()


def from_frame(frame: Any) -> Table:
    names = _unique([str(name) for name in frame.columns], "The frame")
    columns = {name: np.asarray(frame[own]) for name, own in zip(names, frame.columns, strict=True)}
    return _checked(Table("The frame", columns))


def read_parquet(path: Path) -> Table:
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise InstallationError("A Parquet file needs pyarrow: pip install pyarrow") from error
    with files.reading(path) as file:
        try:
            table = pyarrow.parquet.read_table(file)
        except pyarrow.ArrowException as error:
            raise FileError(f"'{path}' is not a valid Parquet file: {error}") from error
    names = _unique(table.column_names, f"'{path.name}'")
    columns = {name: column.to_numpy() for name, column in zip(names, table.columns, strict=True)}
    kept = {name: column for name, column in columns.items() if not name.startswith("__index_level_")}
    return _checked(Table(f"'{path.name}'", kept))


def read_csv(path: Path, decimal: str | None) -> Table:
    """The separator, the header and the decimal mark are told from the content."""
    source = f"'{path.name}'"
    with files.reading(path) as file:
        content = file.read(MOST_CSV_BYTES + 1)
    if len(content) > MOST_CSV_BYTES:
        raise FileError(f"{source} is over {MOST_CSV_BYTES // 2**20} MB. Save it as Parquet or .npz.")
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise FileError(f"{source} is not UTF-8 text (byte {error.start}). Save it as CSV UTF-8.") from error
    try:
        separator = max(_SEPARATORS, key=lambda each: _evenness(text[: 2**20], each))
        numbered = list(_rows(text, separator, strict=True))
    except csv.Error as error:
        raise DataError(f"{source} is not a valid CSV file: {error}. Check its quotation marks.") from error
    if not numbered:
        raise DataError(f"{source} has no rows.")
    # A title above the table fills fewer cells than the table's rows do.
    usual = Counter(sum(map(bool, row)) for _, row in numbered[:_SAMPLED_LINES]).most_common(1)[0][0]
    while (filled := sum(map(bool, numbered[0][1]))) < usual and _is_title(numbered[0][1], filled, usual):
        del numbered[0]
    first, rest = numbered[0][1], [row for _, row in numbered[1:_SAMPLED_LINES]]
    header = numbered.pop(0)[1] if _is_header(first, rest) else [""] * len(first)
    width = max(_length(header), Counter(_length(row) for row in (first, *rest)).most_common(1)[0][0])
    for line, row in numbered:
        if len(row) < width or any(row[width:]):
            raise DataError(f"{source}, line {line}: it has {len(row)} cells, and the table has {width}.")
    if any(header) and len(header) < width:
        raise DataError(f"{source}: the header has {len(header)} names, and the rows have {width} cells.")
    cells = np.array([row[:width] for _, row in numbered], object).reshape(len(numbered), width)
    # pandas and R write their row index under no name. Spreadsheets leave empty columns.
    kept = [at for at in range(width) if header[at] or (any(cells[:, at]) and (at or not any(header)))]
    names = _unique([header[at] or f"column {place}" for place, at in enumerate(kept, 1)], source)
    columns = {name: cells[:, at] for name, at in zip(names, kept, strict=True)}
    lines = [line for line, _ in numbered]
    return _checked(Table(source, columns, lines, decimal or _decimal_mark(cells, separator)))


def _rows(text: str, separator: str, strict: bool = False) -> Any:
    lines = io.StringIO(text, newline="")
    reader = csv.reader((line.rstrip(" ") for line in lines), delimiter=separator, skipinitialspace=True)
    for row in reader:
        cells = [cell.strip() for cell in row]
        if any(cells) and not cells[0].startswith(("# ", "sep=")):
            if strict and any(cell.count("\n") > 100 for cell in row):
                raise csv.Error(f"a quoted cell runs on to line {reader.line_num}")
            yield reader.line_num, cells


def _evenness(text: str, separator: str) -> tuple[int, bool]:
    """How many rows this separator cuts into the same number of cells. A comma may be a decimal mark."""
    try:
        counts = Counter(len(row) for _, row in itertools.islice(_rows(text, separator), _SAMPLED_LINES))
    except csv.Error:
        return 0, False
    del counts[1]
    return max(counts.values(), default=0), bool(counts) and separator != ","


def _length(row: list[str]) -> int:
    return max((at for at, cell in enumerate(row, 1) if cell), default=0)


def _is_title(row: list[str], filled: int, usual: int) -> bool:
    lacks_only_an_index_name = filled == usual - 1 and not row[0]
    numbers = sum(bool(_NUMBER.fullmatch(cell)) for cell in row)
    return not lacks_only_an_index_name and (filled == 1 or 2 * filled <= usual) and numbers < filled


def _is_header(first: list[str], rest: list[list[str]]) -> bool:
    """It is, unless it has numbers wherever the next rows have, and they do not just count the columns."""
    numeric = [
        at
        for at in range(len(first))
        if 2 * sum(bool(_NUMBER.fullmatch(row[at])) for row in rest if at < len(row)) > len(rest)
    ]
    names = [cell for cell in first if cell]
    counts = len(names) > 2 and names[:-1] == [str(at) for at in range(len(names) - 1)]
    words = any(first[at].lower() not in _MISSING and not _NUMBER.fullmatch(first[at]) for at in numeric)
    return not numeric or words or counts


def _decimal_mark(cells: Array, separator: str) -> str | None:
    """The mark in the first number that can be read in only one way. Beside commas, 1.234 is one such."""
    for cell in cells.flat:
        if ("," in cell or "." in cell) and _NUMBER.fullmatch(cell):
            text, last = cell.translate(_SPELLING), max(".,", key=cell.rfind)
            if text.count(last) > 1:
                if re.fullmatch(_GROUPED.format(last, "~"), text):
                    return "." if last == "," else ","
            elif not re.fullmatch(_GROUPED.format(last, "~"), text) or (last == "." and separator == ","):
                return last
    return None


def _text(cell: Any) -> str:
    if cell is None or type(cell).__name__ in ("NAType", "NaTType") or cell != cell:
        return ""
    return str(cell).strip()


def _unique(names: list[str], source: str) -> list[str]:
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise DataError(f"{source} has more than one column named {listing(twice)}. Rename them.")
    return names


def _checked(table: Table) -> Table:
    if not table.columns or not table.rows:
        raise DataError(f"{table.source} has no rows.")
    return table
