"""Finds the texts in a table."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from ortlab.base.errors import DataError, UsageError, listing, warn
from ortlab.data.text.samples import holds_text
from ortlab.graph.signature import Array

_SAMPLED = 1000
_WORDS = 2  # The mean number from which a column's cells count as sentences.


def text_columns(
    table: Any, targets: Collection[str], text: str | int | Sequence[str] | None, recorded: Sequence[str] = ()
) -> list[str]:
    """The column that `text` names, or its two for pairs.

    By default those that were `recorded` at an earlier read, or else the only one with sentences.
    """
    if text is None and recorded and all(name in table.columns and name not in targets for name in recorded):
        return list(recorded)
    if text is None:
        return [_with_sentences(table, targets)]
    names = [table.find(name) for name in (text if isinstance(text, list | tuple) else [text])]
    if len(names) not in (1, 2):
        raise UsageError(f"text is one column, or two for pairs, not {len(names)}.")
    if both := set(names) & set(targets):
        raise DataError(f"The column {listing(both)} is both the text and the target.")
    return names


def read_texts(table: Any, names: Sequence[str]) -> Array:
    """A text or a pair for each row, in an array of objects."""
    columns = []
    for name in names:
        if table.holds_vectors(name):  # Lists of words.
            columns.append([list(cell) for cell in table.columns[name]])
            continue
        texts = table.texts(name, missing_ok=True)
        if len(empty := np.flatnonzero(texts == "")):
            warn(f"{table.source}, {table.places(empty)}: '{name}' has no value, so its text is empty.")
        columns.append(texts.tolist())
    samples = columns[0] if len(columns) == 1 else zip(*columns, strict=True)
    return np.fromiter(samples, object, table.rows)


def _with_sentences(table: Any, targets: Collection[str]) -> str:
    words: dict[str, float] = {
        name: _mean_words(table, name) for name in table.columns if name not in targets
    }
    found = [name for name, mean in words.items() if mean >= _WORDS] or [n for n in words if words[n]]
    if len(found) == 1:
        return found[0]
    if not found:
        raise DataError(f"The model reads text, but {table.source} has none besides the target.")
    raise DataError(
        f"{table.source} has several columns of text: {listing(found)}. Choose one with text={found[0]!r}, "
        f"or two for pairs with text={found[:2]!r}."
    )


def _mean_words(table: Any, name: str) -> float:
    """0 for a column that holds no text, and 1 for one of categories or dates."""
    column = table.columns[name]
    cells = column[:: len(column) // _SAMPLED + 1]
    if table.holds_vectors(name):
        return float(np.mean([len(cell) for cell in cells])) if holds_text(list(cells)) else 0
    if column.dtype.kind != "O" or table.is_numeric(name):
        return 0
    cells = [cell for cell in cells if cell]
    if len(set(cells)) < min(len(cells) / 10, 20):
        return 1
    return max(float(np.mean([sum(map(_words_in, cell.split())) for cell in cells])), 1)


def _words_in(run: str) -> float:
    """Chinese, Japanese and Thai put no spaces between words."""
    unspaced = sum("\u0e00" <= each <= "\u0eff" or "\u3040" <= each <= "\u9fff" for each in run)
    return max(unspaced / 2, any(map(str.isalpha, run)))
