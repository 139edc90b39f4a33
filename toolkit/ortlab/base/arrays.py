"""Turns data as people bring it into arrays that the runtime reads correctly."""

import math
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ortlab.base.errors import DataError

Array = NDArray[Any]
_ONE_THREAD = 4096  # The longest dot product that MKL computes on one thread.


def as_array(given: Any, what: str) -> Array:
    """`given` as a NumPy array of whatever type, without a copy where that is possible."""
    if type(given) is np.ndarray:
        return given
    if given is None:
        raise DataError(f"{what} is missing.")
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(given, torch.Tensor):
        tensor = given.detach().to_dense()
        return np.asarray(
            (
                tensor.float() if "float8" in str(tensor.dtype) or tensor.dtype == torch.bfloat16 else tensor
            ).numpy(force=True)
        )
    if np.ma.is_masked(given):
        raise _refusal(f"{what} has masked values, the first", np.ma.getmaskarray(given))
    if hasattr(given, "toarray"):
        return np.asarray(given.toarray())
    try:
        if isinstance(given, list | tuple) and given and hasattr(given[0], "detach"):
            given = [as_array(row, what) for row in given]
        return np.asarray(given)
    except (ValueError, TypeError, RuntimeError) as error:
        raise DataError(f"{what} is not an array: its rows must all have one length.") from error


def numbers(
    given: Any, dtype: np.dtype[Any], what: str, finite: bool = True, allow_nan: bool = False
) -> Array:
    """A C-ordered array of `dtype`. Refuses whatever the conversion would change."""
    array = as_array(given, what)
    if array.dtype == dtype and array.flags.carray and (not finite or surely_finite(array)):
        return array
    if array.dtype == object:
        array = _from_objects(array, what, allow_nan)
    if array.dtype.type.__module__ == "ml_dtypes":  # bfloat16 and the 8-bit floats.
        array = array.astype(np.float32)
    if array.dtype.kind not in "biuf":
        holds = "text" if array.dtype.kind in "UST" else f"{array.dtype} values"
        raise DataError(f"{what} must hold numbers, but it holds {holds}.")
    with np.errstate(all="ignore"):
        converted = np.require(array, dtype, ("C", "A"))
    if dtype.kind == "f" and (array.dtype.kind == "b" or surely_finite(converted)):
        return converted
    if finite and array.dtype.kind == "f":
        bad = np.isinf(array) if allow_nan else ~np.isfinite(array)
        if bad.any():
            raise _refusal(f"{what} holds {'NaN' if np.isnan(array[bad][0]) else 'infinity'}", bad)
    if array.dtype == dtype:
        return converted
    changed = np.isinf(converted) & np.isfinite(array) if dtype.kind == "f" else converted != array
    if changed.any():
        first = array[changed][0]
        why = "is not a whole number" if dtype.kind in "iu" and first % 1 else f"does not fit {dtype}"
        raise _refusal(f"{what} holds {first}", changed, f", which {why}")
    return converted


def renumber(error: DataError, rows: slice | Array, axis: int = 0) -> None:
    """Rewrites an error about the slice `rows`, so that it gives the row's number in the whole array."""
    if len(error._place) > axis:
        at = error._place[axis]
        row = (rows.start or 0) + at if isinstance(rows, slice) else rows[at]
        error.args = (str(error).replace(f" in row {error._place[0]}", f" in row {row}", 1),)
        error._place = ()


def sum_of_squares(array: Array) -> float:
    """The sum is NaN or infinite if any number is NaN, infinite or huge.

    It adds up short rows: for a long row BLAS starts threads, which then spin on the cores that a step needs.
    """
    if array.size <= _ONE_THREAD:
        return float(np.vdot(array, array))
    flat, whole = array.reshape(-1), array.size - array.size % _ONE_THREAD
    rows, rest = flat[:whole].reshape(-1, _ONE_THREAD), flat[whole:]
    with np.errstate(all="ignore"):
        return sum(np.vecdot(rows, rows).tolist(), float(np.vdot(rest, rest)))


def surely_finite(array: Array) -> bool:
    """A quick test for a C-ordered array. It is false for huge values too."""
    return array.dtype.kind != "f" or math.isfinite(sum_of_squares(array))


def texts(given: Any, what: str) -> Array:
    """An object array of `str`. The runtime would read None as 'None', and bytes as "b'...'"."""
    array = np.array(
        given if isinstance(given, list | tuple | str | bytes) else as_array(given, what), object
    )
    for index, entry in np.ndenumerate(array):
        try:
            text = entry.decode() if isinstance(entry, bytes) else entry
            if isinstance(text, str):
                text.encode()
        except UnicodeError as error:
            raise _refusal(f"{what} holds text that is not valid UTF-8", index) from error
        if not isinstance(text, str):
            found = "a missing value" if _is_missing(text) else f"{type(text).__name__} {text!r:.40}"
            raise _refusal(f"{what} must hold text, but it holds {found}", index)
        array[index] = str(text)
    return np.asarray(array, order="C")


def _from_objects(array: Array, what: str, allow_nan: bool) -> Array:
    """Converts an array of Python objects, which a list with None in it or a series of vectors gives."""
    missing = np.array(list(map(_is_missing, array.flat)), bool).reshape(array.shape)
    if missing.any() and not allow_nan:
        raise _refusal(f"{what} holds a missing value (NaN or None)", missing)
    return as_array(np.where(missing, math.nan, array).tolist(), what)


def _is_missing(entry: object) -> bool:
    return (
        entry is None
        or type(entry).__name__ in ("NAType", "NaTType")
        or (isinstance(entry, float) and math.isnan(entry))
    )


def _refusal(fault: str, where: Array | tuple[int, ...], why: str = "") -> DataError:
    """`where` is the index of the bad value, or a mask of all of them."""
    place = where if isinstance(where, tuple) else np.unravel_index(np.argmax(where), where.shape)
    error = DataError(fault + (f" in row {place[0]}" if place else "") + f"{why}.")
    error._place = tuple(map(int, place))
    return error
