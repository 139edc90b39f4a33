"""Tells from the first lines of a CSV file how it is laid out: its separator, its header and its width."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ortlab.base.errors import DataError
from ortlab.data.table.cells import is_gap, is_number

SPACES = " "
_SAMPLED_ROWS, _SAMPLED_CELLS, _MOST_COLUMNS = 200, 20_000, 200_000
Row = list[str]


class Layout(NamedTuple):
    """`header` has a name or "" for each column, and the rows begin after `skipped` lines.

    `cells` is the most cells in a line, with the empty ones at its end. `sample` has the first rows.
    """

    separator: str
    header: Row
    skipped: int
    cells: int
    sample: list[Row]


def records(lines: Iterable[str], separator: str) -> Iterator[tuple[int, int, Row]]:
    """Each row that has any text, with the number of lines before it and the number of its last line."""
    if separator == SPACES:
        lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
    reader, before = csv.reader(lines, delimiter=separator, skipinitialspace=True), 0
    for row in reader:
        if any(cells := [cell.strip() for cell in row]):
            yield before, reader.line_num, cells
        before = reader.line_num


def filled_length(row: Row) -> int:
    return next((at for at in range(len(row), 0, -1) if row[at - 1]), 0)


def layout_of(lines: list[str], source: str, separator: str | None = None) -> Layout:
    separator = separator or _separator(lines)
    found = [each for each in _first_records(lines, separator) if not each[2][0].startswith("sep=")]
    if not found:
        raise DataError(f"{source} has no rows.")
    uncommented = [row for *_, row in found if not row[0].startswith("#")] or [row for *_, row in found]
    usual = Counter(sum(map(bool, row)) for row in uncommented).most_common(1)[0][0]
    cells = Counter(map(len, uncommented)).most_common(1)[0][0]
    if cells > _MOST_COLUMNS:
        raise DataError(f"{source} has over {_MOST_COLUMNS:,} columns. Save it as .npz.")
    if separator == SPACES and found[0][2][0] == "#" and len(found[0][2]) == cells + 1:
        del found[0][2][0]  # As np.savetxt marks its header.
    while len(found) > 1 and _is_above_table(found[0][2], found[1][2], usual, cells):
        del found[0]
    (skipped, last, first), sample = found[0], [row for *_, row in found[1:]]
    sample = [row for row in sample if len(row) == cells or not row[0].startswith("#")]
    if not _is_header(first, sample):
        sample, header = [first, *sample], []
    else:
        skipped, header = last, [re.sub(r"^# (?!of )", "", first[0]), *first[1:]]
        header = [" ".join(name.split()) for name in header]
    lengths = Counter(map(filled_length, sample))
    width = lengths.most_common(1)[0][0] if lengths else 0
    if header and len(header) == width - 1 and len({row[0] for row in sample}) == len(sample) > 1:
        if not all(row[0].isdecimal() for row in sample) and is_number(sample[0][0]):
            raise DataError(f"{source}: the header has {len(header)} names, and the rows have {width} cells.")
        header = ["", *header]  # R gives its row names no cell in the header.
    if header and len(header) < width:
        raise DataError(f"{source}: the header has {len(header)} names, and the rows have {width} cells.")
    width = max(width, filled_length(header)) if header else max(width, cells)
    header = [*header, *[""] * width][:width]
    return Layout(separator, header, skipped, max([width, *map(len, sample)]), sample)


def _first_records(lines: list[str], separator: str) -> list[tuple[int, int, Row]]:
    found, cells = [], 0
    for record in itertools.islice(records(lines, separator), _SAMPLED_ROWS):
        found.append(record)
        if (cells := cells + len(record[2])) > _SAMPLED_CELLS and len(found) > 20:
            break
    return found


def _separator(lines: list[str]) -> str:
    """The one that cuts the most lines into the same number of cells. A comma may be a decimal mark."""
    if stated := re.match(r'"?sep=(.)', "".join(lines[:1])):  # Excel's hint.
        return stated[1]
    lines = [line for line in lines if not line.startswith("#")] or lines
    scores = {each: _evenness(lines, each) for each in (",", ";", "\t", "|", SPACES)}
    best = max(",;\t|", key=lambda each: (scores[each][0], scores[each][0] > 0 and each != ","))
    # Sentences have spaces too, so those must also cut out more numbers.
    (even, numeric), (best_even, best_numeric) = scores[SPACES], scores[best]
    if best_even > 0.6 and numeric < 0.5:
        return best
    return SPACES if even > 0.6 and even * (1 + numeric) > best_even * (1 + best_numeric) + 0.05 else best


def _evenness(lines: list[str], separator: str) -> tuple[float, float]:
    """The share of the rows that have the usual number of cells, and the share of numbers among those."""
    try:
        rows = [row for *_, row in _first_records(lines, separator)]
    except csv.Error:
        return 0, 0
    counts = Counter(len(row) for row in rows if len(row) > 1)
    if not counts:
        return 0, 0
    width, count = counts.most_common(1)[0]
    cells = [cell for row in rows[-20:] if len(row) == width for cell in row[:50]]
    numbers = sum(is_number(cell) and not cell.endswith(",") and " " not in cell for cell in cells)
    return count / len(rows), numbers / max(len(cells), 1)


def _is_above_table(row: Row, following: Row, usual: int, cells: int) -> bool:
    """Whether this is a title or a comment. A title fills fewer cells than the table's rows do."""
    filled, numbers = sum(map(bool, row)), sum(map(is_number, row))
    if row[0].startswith("#") and (
        len(row) != cells or (following[0].startswith("#") and _are_names(following))
    ):
        return True
    if len(row) > cells == len(following) and filled > cells and _are_names(following) and not numbers:
        return True  # A title that has the separator in it.
    if filled >= usual or numbers == filled or (filled == usual - 1 and not row[0]):
        return False
    if numbers and len(row) == cells and sum(map(bool, following)) >= usual and not _are_names(following):
        return False  # A row with gaps, in a table with no header.
    return filled == 1 or 2 * filled <= usual or (len(following) > len(row) and _are_names(following))


def _are_names(row: Row) -> bool:
    return not any(map(is_number, row))


def _is_header(first: Row, rest: list[Row]) -> bool:
    """It is, unless it looks like the rows below it."""
    rest = [row for row in rest if len(row) >= len(first)] or rest
    columns = [[row[at] for row in rest if at < len(row) and not is_gap(row[at])] for at in range(len(first))]
    numeric = [
        at for at, cells in enumerate(columns) if 2 * sum(map(is_number, cells[:20])) > len(cells[:20])
    ]
    if not numeric:
        repeated = sum(cell in cells for cell, cells in zip(first, columns, strict=True))
        is_sentence = any(
            len(cell.split()) > 6 and 2 * sum(len(each.split()) > 6 for each in cells) > len(cells)
            for cell, cells in zip(first, columns, strict=True)
        )
        recurs = first in rest[1:-1] and len(set(first)) == len(first) > 2  # As when files are joined.
        return recurs or (2 * repeated < len(first) and not (is_sentence and len(first) < 4))
    if any(not is_gap(first[at]) and not is_number(first[at]) and first[at][0] != "#" for at in numeric):
        return True
    return _counts(first, rest) or (not first[0] and numeric == [0])


def _counts(first: Row, rest: list[Row]) -> bool:
    """Whether a row of numbers counts the columns, as 0, 1, 2 and the years 2021, 2022, 2023 do."""

    def steps(row: Row) -> set[int]:
        return {int(b) - int(a) for a, b in itertools.pairwise(row)}

    places = [at for at, cell in enumerate(first) if cell.isdecimal() and len(cell) < 7]
    numbers = [first[at] for at in places]
    if len(numbers) < 2 or len(numbers) != sum(map(is_number, first)):
        return False
    years = all(1800 <= int(each) <= 2200 for each in numbers) and len(set(numbers)) == len(numbers)
    below = [[row[at] for at in places] for row in rest if len(row) > places[-1]]
    whole = [row for row in below if all(cell.isdecimal() and len(cell) < 7 for cell in row)]
    if years:
        return 2 * sum(all(1800 <= int(cell) <= 2200 for cell in row) for row in whole) <= len(below)
    counted = (
        numbers[:-1] if len(numbers) > 3 else numbers
    )  # The last may be the target's, which begins anew.
    from_start = counted[0] == "0" or (counted[0] == "1" and len(counted) > 4)
    enough = len(counted) > 2 or len(numbers) < len(first)
    return from_start and enough and steps(counted) == {1} and not any(steps(row) == {1} for row in whole[:1])
