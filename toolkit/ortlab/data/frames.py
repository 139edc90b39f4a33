"""Reads a data frame of any make by the names of its columns."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from ortlab.base.arrays import Array, numbers, surely_finite, texts
from ortlab.base.errors import DataError, listing, suggestion, warn
from ortlab.data.preprocessor import Preprocessor


def is_frame(given: Any) -> bool:
    """The class is asked, since a lazy frame would work out its columns."""
    return hasattr(type(given), "columns") and not isinstance(given, tuple)


def as_pandas(frame: Any) -> Any:
    """A lazy frame is computed. Only an Enum states an order: a polars Categorical shares its with others."""
    import narwhals
    import pandas

    if isinstance(frame, pandas.DataFrame):
        return frame
    wrapped = narwhals.from_native(frame, pass_through=True)
    if isinstance(wrapped, narwhals.LazyFrame):
        wrapped = wrapped.collect()
    if not isinstance(wrapped, narwhals.DataFrame):
        raise DataError(f"Cannot read a {type(frame).__name__} as a table. Convert it to a pandas DataFrame.")
    columns: dict[str, Any] = {}
    for series in wrapped.iter_columns():  # One by one, since polars' own conversion needs pyarrow.
        if isinstance(series.dtype, narwhals.Enum):
            columns[series.name] = pandas.Categorical(series.to_list(), series.dtype.categories)
        elif isinstance(series.dtype, narwhals.Categorical):
            columns[series.name] = pandas.Categorical(series.to_list())
        else:
            values = series.to_numpy()
            columns[series.name] = values if values.ndim == 1 else list(values)
    return pandas.DataFrame(columns, copy=False)


def stated_categories(given: Any) -> list[str]:
    """The order that a pandas Categorical or a polars Enum gives its categories, also those that it lacks."""
    kind = getattr(given, "dtype", None)
    if type(kind).__name__ not in ("CategoricalDtype", "Enum"):
        return []
    return [str(each) for each in kind.categories]  # type: ignore[union-attr]


def names_of(frame: Any) -> list[str]:
    return [str(name) for name in as_pandas(frame).columns]


def are_positions(names: list[str]) -> bool:
    """Whether these are the names that an array or a file without a header gives its columns."""
    return all(name in (str(at), f"column {at + 1}", f"column_{at}") for at, name in enumerate(names))


def spelled_as_input(column: str) -> str:
    """skl2onnx makes a C identifier of a column's name."""
    name = re.sub(r"[^\w+]", "_", column)
    return f"_{name}" if re.match("[0-9]", name) else name


def column_for_each(frame: Any, inputs: Sequence[str]) -> dict[str, Any]:
    """For a model that takes a column as each input. Other columns are left out."""
    frame = as_pandas(frame)
    names, chosen = names_of(frame), {}
    places: dict[str, list[int]] = {}
    for at, name in enumerate(names):
        places.setdefault(spelled_as_input(name), []).append(at)
    for name in inputs:
        alike = places.get(spelled_as_input(name), [])
        found = [at for at in alike if names[at] == name] or alike
        if not found:
            raise DataError(f"The frame has no column for the input '{name}'. {suggestion(name, names)}")
        if len(found) > 1:
            raise DataError(
                f"The columns {listing(names[at] for at in found)} all fit the input '{name}'. Keep one."
            )
        chosen[name] = frame.iloc[:, found]
    return chosen


def aligned(frame: Any, port: str, record: Preprocessor, learn: bool) -> Any:
    """The columns that `port` was trained on, in that order. With `learn`, the first frame sets them."""
    frame = as_pandas(frame)
    places = trained_order(names_of(frame), port, record, learn)
    return frame if places is None else frame.iloc[:, places]


def trained_order(names: list[str], port: str, record: Preprocessor, learn: bool) -> list[int] | None:
    """Where each column of training is among `names`. None if they are to be read as they stand."""
    known = record.columns.get(port)
    if names == known or (len(names) == 1 and known is None):
        return None
    if known is not None and not set(known).issubset(names):
        if len(names) != len(known) or not (
            are_positions(names) or are_positions(known) or (learn and set(known).isdisjoint(names))
        ):
            missing = [name for name in known if name not in names]
            others = [name for name in names if name not in known]
            raise DataError(
                f"The frame lacks the column {listing(missing)}, which '{port}' was trained on."
                + (f" It has {listing(others)} besides." if others else "")
            )
        if not are_positions(known):
            warn(
                f"The frame has none of the columns that '{port}' was trained on, {listing(known)}, so it "
                "is read by position."
            )
        learn, known = learn and not are_positions(names), None
    if known is None:
        if learn:
            record.columns = record.columns | {port: names}
        return None
    counts = Counter(names)
    if repeated := [name for name in known if counts[name] > 1 or len(set(known)) < len(known)]:
        twice = max(repeated, key=known.count)
        raise DataError(f"The column '{twice}' is there twice, so the frame cannot be put in order.")
    places = {name: at for at, name in enumerate(names)}
    return [places[name] for name in known]


def frame_values(
    frame: Any, dtype: np.dtype[Any], record: Preprocessor, learn: bool, finite: bool, allow_nan: bool
) -> Array:
    """A checked array, in any layout. pandas itself would make an object of each value of a mixed frame."""
    frame = as_pandas(frame)
    plain = all(isinstance(kind, np.dtype) and kind.kind in "biuf" for kind in set(frame.dtypes))
    if plain and dtype.kind == "f":
        with np.errstate(all="ignore"):
            values: Array = frame.to_numpy(dtype)
        if surely_finite(values.ravel("K")):
            return values
    values = np.empty(frame.shape, dtype, order="F")
    for at, name in enumerate(names_of(frame)):
        column, what = frame.iloc[:, at], f"The column '{name}'"
        if dtype.kind == "O":
            values[:, at] = texts(column, what)
            continue
        converted = numbers(_numeric(column, name, record, learn), dtype, what, finite, allow_nan)
        if converted.ndim > 1:
            if frame.shape[1] == 1:
                return converted
            raise DataError(f"{what} holds arrays. Give each of their numbers a column.")
        values[:, at] = converted
    return values


def _numeric(column: Any, name: str, record: Preprocessor, learn: bool) -> Any:
    if name in record.categories and column.dtype.kind == "O":
        column = column.astype("category")  # Plain text will do, once its categories are known.
    kind = column.dtype
    if (categories := getattr(kind, "categories", None)) is not None:
        codes = column.cat.codes.to_numpy()
        if categories.dtype.kind in "biuf":
            values = np.asarray(categories)
        else:
            values = _codes([str(each) for each in categories], codes, name, record, learn)
        return values[codes] if (codes >= 0).all() else np.append(values, np.nan)[codes]
    if hasattr(kind, "na_value") and kind.kind in "biuf":
        if column.hasnans:
            return column.to_numpy(np.float64, na_value=np.nan)
        return column.to_numpy(getattr(kind, "numpy_dtype", None))
    return column


def _codes(categories: list[str], used: Array, name: str, record: Preprocessor, learn: bool) -> Array:
    """The number of each category. pandas' own codes differ between frames that hold other categories."""
    known = record.categories.get(name)
    if learn and (new := [each for each in categories if each not in (known or ())]):
        known = [*(known or ()), *new]
        record.categories = record.categories | {name: known}
    if known is None:
        raise DataError(
            f"The column '{name}' holds text categories, which get their numbers in training. Train first, "
            f"or pass numbers: frame[{name!r}].cat.codes."
        )
    places = {category: at for at, category in enumerate(known)}
    for code in np.unique(used[used >= 0]):
        if categories[code] not in places:
            raise DataError(
                f"The column '{name}' holds {categories[code]!r}, but its categories in training were "
                f"{listing(known, 12)}."
            )
    return np.array([places.get(category, -1) for category in categories], np.int64)
