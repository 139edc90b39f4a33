"""Turns data as people bring it into arrays that the runtime reads correctly."""

import math
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ortlab.errors import DataError

Array = NDArray[Any]
_ONE_THREAD = 4096  # Elements of a dot product. MKL shares out more than these.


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
        raise DataError(f"{what} has masked values, the first{_where(np.ma.getmaskarray(given))}.")
    if hasattr(given, "toarray"):
        return np.asarray(given.toarray())
    try:
        if isinstance(given, list | tuple) and given and hasattr(given[0], "detach"):
            given = [as_array(row, what) for row in given]
        return np.asarray(given)
    except (ValueError, TypeError, RuntimeError) as error:
        raise DataError(f"{what} is not an array: its rows must all have one length.") from error


def numbers(given: Any, dtype: np.dtype[Any], what: str, finite: bool = True) -> Array:
    """A C-ordered array of `dtype`. Refuses whatever the conversion would change."""
    array = as_array(given, what)
    if array.dtype == object:
        array = _from_objects(array, what)
    if array.dtype.type.__module__ == "ml_dtypes":  # bfloat16 and the 8-bit floats.
        array = array.astype(np.float32)
    if array.dtype.kind not in "biuf":
        holds = "text" if array.dtype.kind in "UST" else f"{array.dtype} values"
        raise DataError(f"{what} must hold numbers, but it holds {holds}.")
    if finite and array.dtype.kind == "f" and not np.isfinite(array).all():
        bad = ~np.isfinite(array)
        raise DataError(f"{what} holds {'NaN' if np.isnan(array[bad][0]) else 'infinity'}{_where(bad)}.")
    if array.dtype == dtype:
        return array if array.flags.c_contiguous and array.flags.aligned else array.copy(order="C")
    with np.errstate(all="ignore"):
        converted = np.asarray(array, dtype, order="C")
    changed = np.isinf(converted) & np.isfinite(array) if dtype.kind == "f" else converted != array
    if changed.any():
        first = array[changed][0]
        why = "is not a whole number" if dtype.kind in "iu" and first % 1 else f"does not fit {dtype}"
        raise DataError(f"{what} holds {first}{_where(changed)}, which {why}.")
    return converted


def sum_of_squares(array: Array) -> float:
    """NaN or infinite if any number is, or is huge.

    It goes in short rows. For a long one BLAS starts threads, which then spin on the cores that a step needs.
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
        at = f" in row {index[0]}" if index else ""
        try:
            text = entry.decode() if isinstance(entry, bytes) else entry
            if isinstance(text, str):
                text.encode()
        except UnicodeError as error:
            raise DataError(f"{what} holds text that is not valid UTF-8{at}.") from error
        if not isinstance(text, str):
            found = "a missing value" if _is_missing(text) else f"{type(text).__name__} {text!r:.40}"
            raise DataError(f"{what} must hold text, but it holds {found}{at}.")
        array[index] = str(text)
    return np.asarray(array, order="C")


def _from_objects(array: Array, what: str) -> Array:
    """Frames with mixed or nullable columns, and series of vectors, come as objects."""
    for index, entry in np.ndenumerate(array):
        if _is_missing(entry):
            raise DataError(
                f"{what} holds a missing value (NaN or None)" + (f" in row {index[0]}." if index else ".")
            )
    return as_array(array.tolist(), what)


def _is_missing(entry: object) -> bool:
    return (
        entry is None
        or type(entry).__name__ in ("NAType", "NaTType")
        or (isinstance(entry, float) and math.isnan(entry))
    )


def _where(bad: Array) -> str:
    return f" in row {np.unravel_index(np.argmax(bad), bad.shape)[0]}" if bad.ndim else ""
