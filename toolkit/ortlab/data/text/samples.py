"""The forms in which people give texts, as one list of samples."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ortlab.base.errors import DataError, listing
from ortlab.data import frames

_FIRST_KEYS, _SECOND_KEY = ("text", "tokens", "words"), "text_pair"


# A sample of one of these classes has been checked, and counted if it is too long.
class Text(str):
    __slots__ = ()


class Pair(tuple[str, str]):
    __slots__ = ()


class Words(list[str]):
    """A text that comes split into words. It is read with a space between them."""

    __slots__ = ()


Sample = Text | Pair | Words


def holds_text(raw: Any) -> bool:
    """Looks at no more than the first value that is not missing."""
    if isinstance(raw, str):
        return True
    if isinstance(raw, Mapping):
        return any(key in raw and holds_text(raw[key]) for key in _FIRST_KEYS)
    if isinstance(raw, np.ndarray):
        return raw.dtype.kind in "UT" or (raw.dtype.kind == "O" and _first_is_text(raw.flat))
    if frames.is_frame(raw):
        return any(holds_text(column) for _, column in frames.as_pandas(raw)[:8].items())
    if isinstance(raw, Sequence) or hasattr(raw, "to_list") or hasattr(raw, "to_pylist"):
        return _first_is_text(raw if isinstance(raw, Sequence) else _as_list(raw[:8]))
    return False


def _first_is_text(items: Any) -> bool:
    present = (each for each in items if not _is_missing(each) and not (isinstance(each, list) and not each))
    return holds_text(next(present, None))


def _is_missing(item: Any) -> bool:
    return item is None or (isinstance(item, float) and math.isnan(item))


def _as_list(raw: Any) -> list[Any]:
    if hasattr(raw, "to_pylist"):
        return list(raw.to_pylist())
    return list(raw.to_list() if hasattr(raw, "to_list") else raw)


def as_samples(raw: Any, tags: bool, columns: Sequence[str] = ()) -> list[Sample]:
    """A list of two strings is a pair of texts, unless the model `tags` each word.

    `columns` are those of a frame that the model learned from.
    """
    items: list[Any]
    if isinstance(raw, str) or (isinstance(raw, np.ndarray) and not raw.ndim):
        items = [str(raw)]
    elif frames.is_frame(raw):
        items = _from_frame(frames.as_pandas(raw), columns)
    elif isinstance(raw, Mapping):
        first = next(raw[key] for key in _FIRST_KEYS if key in raw)
        if isinstance(first, str):
            items = [raw]
        else:
            items = _zipped(first, raw[_SECOND_KEY]) if _SECOND_KEY in raw else _as_list(first)
    elif (
        type(raw) is tuple and len(raw) == 2 and not tags and not any(isinstance(x, str | tuple) for x in raw)
    ):
        items = _zipped(*raw)
    else:
        items = _as_list(raw)
    if not items:
        raise DataError("There are no texts.")
    return [_sample(item, row, tags) for row, item in enumerate(items)]


def _from_frame(frame: Any, columns: Sequence[str]) -> list[Any]:
    """Two columns are a pair only if the model learned so. One of them may as well hold the labels."""
    texts = {str(name): column for name, column in frame.items() if holds_text(column)}
    names = list(columns) if columns and texts.keys() >= set(columns) else list(texts)
    if len(columns) == 2 and names != list(columns):
        raise DataError(f"The model reads pairs from {listing(columns)}, but the frame has {listing(texts)}.")
    if len(names) > 1 and names != list(columns):
        raise DataError(
            f"The frame has several columns of text: {listing(names)}. Pass one of them, or a tuple of two "
            "for pairs."
        )
    return _as_list(texts[names[0]]) if len(names) == 1 else _zipped(*(texts[name] for name in names))


def _zipped(first: Any, second: Any) -> list[Any]:
    if len(first) != len(second):
        raise DataError(f"Pairs need equally many texts on both sides, not {len(first)} and {len(second)}.")
    return list(zip(_as_list(first), _as_list(second), strict=True))


def _sample(item: Any, row: int, tags: bool) -> Sample:
    if isinstance(item, Mapping) and (key := next((key for key in _FIRST_KEYS if key in item), None)):
        item = (item[key], item[_SECOND_KEY]) if _SECOND_KEY in item else item[key]
    if isinstance(item, Pair | Words):
        return item
    if not isinstance(item, list | tuple | np.ndarray):
        return Text(_checked(item, row))
    parts = [_checked(part, row) for part in item]
    if len(parts) == 2 and not tags:
        return Pair(parts)
    if len(parts) > 1 and not tags and any(len(part.split()) > 1 for part in parts):
        raise DataError(
            f"Row {row} holds {len(parts)} texts. A sample is one text, a pair of texts, or a list of words."
        )
    return Words(parts)


def _checked(text: Any, row: int) -> str:
    if not isinstance(text, str):
        advice = " Leave that row out, or give it ''." if _is_missing(text) else ""
        raise DataError(f"Row {row} holds {text!r:.40} in place of a text.{advice}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise DataError(
            f"The text in row {row} holds half of a surrogate pair at position {error.start}, which is no "
            "character. Read its file in the right encoding."
        ) from error
    return str(text)
