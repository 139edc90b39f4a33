"""The errors that ortlab raises on purpose."""

from __future__ import annotations

import difflib
import inspect
import math
import operator
import warnings
from collections.abc import Iterable
from numbers import Real


class Error(Exception):
    """The base of every error that ortlab raises on purpose. Its message names the cause and the way out.

    Example:
        >>> try:
        ...     ortlab.load("missing.onnx")
        ... except ortlab.Error as error:
        ...     print(type(error).__name__)
        FileError
    """


class InstallationError(Error, ImportError):
    """ONNX Runtime, or another package that the call needs, is missing or damaged. See `ortlab.doctor`."""


class FileError(Error):
    """A file cannot be read or written, or the disk is full."""


class ModelError(Error):
    """The graph is invalid, or cannot do what was asked of it."""


class NothingToTrainError(ModelError):
    """The loss depends on no trainable weight."""


class OutOfMemoryError(Error, MemoryError):
    """A batch or a model needs more memory than there is. It is also a `MemoryError`."""


class ExtensionError(Error):
    """An op library cannot be registered, or a Python op failed."""


class DataError(Error, ValueError):
    """Inputs or targets do not fit the model: a wrong shape, NaN, a label out of range, and the like."""

    _place: tuple[int, ...] = ()  # The index of the value at fault, where the message names its row.


class UsageError(Error, ValueError):
    """An argument is wrong, or the call makes no sense in the current state."""


class UnknownNameError(UsageError, KeyError):
    """A lookup by name found nothing."""

    __str__ = Exception.__str__  # KeyError would put the sentence in quotes.


class DivergedError(Error):
    """A step produced NaN or infinity, and was not applied. The message names the node that made it."""


class LoneSampleError(DivergedError):
    """BatchNorm got one value for each channel, which has no variance."""


def warn(message: str) -> None:
    """A warning that points at the caller's own line, however deep in ortlab it arises."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "ortlab":
        frame, level = frame.f_back, level + 1
    del frame  # If it is this function's own frame, the variable would make a reference cycle.
    warnings.warn(message, stacklevel=level)


def listing(names: Iterable[object], limit: int = 6) -> str:
    """Quoted names for an error message, cut short where there are many."""
    quoted = [repr(name) for name in names]
    rest = f" and {len(quoted) - limit} more" if len(quoted) > limit else ""
    return ", ".join(quoted[:limit]) + rest if quoted else "none"


def suggestion(wrong: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known names, or else the first few."""
    names = list(known)
    near = difflib.get_close_matches(wrong, names, n=3)
    return f"Did you mean {listing(near)}?" if near else f"There are: {listing(names)}."


def whole_number(name: str, value: object, least: int = 1, most: float = math.inf) -> int:
    """`value` as an int, if it is a whole number of at least `least`."""
    try:
        number = None if isinstance(value, bool) else operator.index(value)  # type: ignore[arg-type]
    except TypeError:  # An array has `__index__` too, whatever it holds.
        number = None
    if number is None or number < least:
        raise UsageError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    if number > most:
        raise UsageError(f"{name} must be at most {most}, not {value!r}.")
    return number


def real_number(
    name: str, value: object, least: float = 0, below: float = math.inf, positive: bool = False
) -> float:
    """`value` as a float, if it is from `least` up to, but not including, `below`."""
    if (
        isinstance(value, bool)
        or not isinstance(value, Real)
        or not least <= float(value) < below
        or (positive and value == 0)
    ):
        bound = "" if below == math.inf else f" and below {below:g}"
        raise UsageError(
            f"{name} must be a number {'above' if positive else 'of at least'} {least:g}{bound}, not "
            f"{value!r}."
        )
    return float(value)
