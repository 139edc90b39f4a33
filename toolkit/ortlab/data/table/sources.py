"""Opens a table: a CSV file, a workbook, a Parquet file, or a frame of any make."""

import csv
import io
import re
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from ortlab.base import files
from ortlab.base.arrays import Array, as_array
from ortlab.base.errors import DataError, FileError, InstallationError, UsageError, listing, suggestion, warn
from ortlab.data import frames
from ortlab.data.table import cells
from ortlab.data.table.csv_files import parse_csv, unique_names
from ortlab.data.table.table import Table, as_texts

TEXT, WORKBOOKS, PARQUET = (
    (".csv", ".tsv", ".txt", ".data"),
    (".xlsx", ".xlsm", ".xls", ".ods"),
    (".parquet", ".pq"),
)
SUFFIXES = (*TEXT, *WORKBOOKS, *PARQUET)
MOST_CSV_BYTES = 500 * 2**20
MOST_SHEET_CELLS = 50_000_000


def open_table(given: Any, decimal: str | None = None, sheet: str | None = None) -> Table:
    if decimal not in (None, ".", ","):
        raise UsageError(f"decimal is '.' or ',', not {decimal!r:.40}.")
    if isinstance(given, Table):
        return given
    if frames.is_frame(given):
        return table_of(given, decimal=decimal)
    path = files.as_path(given)
    source = f"'{path.name}'"
    if path.suffix.lower() in PARQUET:
        with files.reading(path) as file:
            return table_of(_parquet_frame(file, path), source, decimal)
    content = _content(path)
    if path.suffix.lower() in WORKBOOKS:
        return parse_csv(_sheet_as_csv(content, source, sheet), source, decimal, ",")
    return parse_csv(content, source, decimal)


def table_of(frame: Any, source: str = "The frame", decimal: str | None = None) -> Table:
    frame = frames.as_pandas(frame)
    names = unique_names(frames.names_of(frame), source)
    if not names or not len(frame):
        raise DataError(f"{source} has no rows.")
    table = Table(source, {}, decimal=decimal, named=not frames.are_positions(names))
    for name, (_, series) in zip(names, frame.items(), strict=True):
        stated = getattr(series.dtype, "categories", None)
        if stated is not None and stated.dtype.kind not in "M":
            table.categories[name] = as_texts(stated.to_numpy()).tolist()
        table.columns[name] = _column(series)
    return table


def target_table(given: Any, name: Any = None) -> Table:
    """The target of a pair `(frame, target)`. It is `named` if its columns have names of their own."""
    import narwhals
    import pandas

    own = getattr(given, "name", None)
    if isinstance(
        series := narwhals.from_native(given, series_only=True, pass_through=True), narwhals.Series
    ):
        given = frames.as_pandas(series.alias("target").to_frame().to_native()).iloc[:, 0]
    if frames.is_frame(given):
        return table_of(given, "The target")
    if not hasattr(given, "iloc") and not isinstance(given, pandas.Categorical):
        listed = isinstance(given, list) and any(
            isinstance(each, list | set) and all(isinstance(label, str) for label in each)
            for each in given[:100]
        )
        given = [sorted(each) for each in given] if listed else as_array(given, "The target")
        if not listed and given.ndim > 1:
            return table_of(pandas.DataFrame(given.reshape(len(given), -1)), "The target")
    name = next((each for each in (name, own) if isinstance(each, str) and each), None)
    table = table_of(pandas.Series(given).to_frame(name or "target"), "The target")
    table.named = name is not None
    return table


def _column(series: Any) -> Array:
    import pandas

    if series.dtype.kind == "O" and not isinstance(series.dtype, pandas.CategoricalDtype):
        holds = pandas.api.types.infer_dtype(series)
        if holds in ("integer", "floating", "mixed-integer-float", "decimal"):
            series = series.astype("Float64")
        elif isinstance(series.iloc[0], list | np.ndarray):
            return np.asarray(series)
    if series.dtype.kind == "M":  # The time on the clock counts, wherever that clock was.
        return np.asarray(series.dt.tz_localize(None).astype("datetime64[us]"))
    if series.dtype.kind == "m":
        series = series.dt.total_seconds()
    if series.dtype.kind not in "biuf":
        return as_texts(series.to_numpy(object))
    if isinstance(series.dtype, np.dtype):
        return np.asarray(series)
    gaps = series.isna().any()
    return np.asarray(series.to_numpy(np.float64, na_value=np.nan) if gaps else series.tolist())


def _parquet_frame(file: Any, path: Path) -> Any:
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise InstallationError("A Parquet file needs pyarrow: pip install pyarrow") from error
    try:
        table = pyarrow.parquet.read_table(file)
    except pyarrow.ArrowException as error:
        raise FileError(f"'{path}' is not a valid Parquet file: {error}") from error
    unique_names(table.column_names, f"'{path.name}'")
    index = [name for name in table.column_names if name.startswith("__index_level_")]
    return table.drop_columns(index).to_pandas(ignore_metadata=True)


def sheet_names(path: files.PathLike) -> list[str]:
    """A workbook's sheets that hold anything, the largest first. Any other file has none."""
    if (path := files.as_path(path)).suffix.lower() not in WORKBOOKS:
        return []
    return [sheet.name for sheet in _sheets(_content(path), f"'{path.name}'")]


def _content(path: Path) -> bytes:
    with files.reading(path) as file:
        if path.stat().st_size > MOST_CSV_BYTES:
            raise FileError(
                f"'{path.name}' is over {MOST_CSV_BYTES // 2**20} MB. Save it as Parquet or .npz."
            )
        return file.read()


def _sheets(content: bytes, source: str) -> list[Any]:
    from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    try:
        _check_size(content, source)
        book = CalamineWorkbook.from_filelike(io.BytesIO(content))
        sheets = [
            book.get_sheet_by_name(each.name, load_merged_cells=False)
            for each in book.sheets_metadata
            if each.typ == SheetTypeEnum.WorkSheet and each.visible == SheetVisibleEnum.Visible
        ]
    except (CalamineError, zipfile.BadZipFile) as error:
        raise FileError(f"{source} is not a valid workbook: {error}") from error
    if not (sheets := [sheet for sheet in sheets if sheet.start is not None]):
        raise DataError(f"{source} has no rows.")
    return sorted(sheets, key=lambda each: -each.height * each.width)


def _sheet_as_csv(content: bytes, source: str, name: str | None) -> bytes:
    """As CSV, a sheet's title, header and totals are found as in any other file."""
    sheets = {sheet.name: sheet for sheet in _sheets(content, source)}
    if name is None:
        name, *others = sheets
        if others:
            warn(f"{source}: its largest sheet, '{name}', is read. For {listing(others)}, give sheet=.")
    if not isinstance(name, str) or (sheet := sheets.get(name)) is None:
        raise DataError(f"{source} has no sheet {name!r:.60} with any cells. {suggestion(str(name), sheets)}")
    text = io.TextIOWrapper(io.BytesIO(), "utf_8_sig", newline="")
    rows = sheet.to_python(skip_empty_area=False)  # So that a line's number is the row's.
    csv.writer(text).writerows([_written(cell) for cell in row] for row in rows)
    return text.detach().getvalue()


def _written(cell: Any) -> str:
    """A true number gets a spelling that no decimal mark could make another."""
    text = cells.text_of(cell)
    return f"{text}0" if isinstance(cell, float) and text[-4:-3] == "." and "e" not in text else text


def _check_size(content: bytes, source: str) -> None:
    """calamine makes room for a sheet's whole rectangle, and ends the process if there is none."""
    if not content.startswith(b"PK"):
        return
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        if sum(each.file_size for each in archive.infolist()) > 4 * MOST_CSV_BYTES:
            raise FileError(f"{source} unpacks to over {4 * MOST_CSV_BYTES // 2**20} MB. Save it as CSV.")
        for name in archive.namelist():
            if name.startswith("xl/worksheets/") and name.endswith(".xml"):
                with archive.open(name) as sheet:
                    corner = re.search(rb'<dimension ref="\w+:([A-Z]{1,3})(\d{1,8})"', sheet.read(4096))
                if corner and _column_number(corner[1]) * int(corner[2]) > MOST_SHEET_CELLS:
                    raise FileError(
                        f"{source} reaches to the cell {(corner[1] + corner[2]).decode()}, which makes over "
                        f"{MOST_SHEET_CELLS:,} cells. Delete what lies beyond the table, or save it as CSV."
                    )


def _column_number(letters: bytes) -> int:
    return sum((letter - ord("A") + 1) * 26**place for place, letter in enumerate(reversed(letters)))
