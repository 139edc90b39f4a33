"""Cuts a text file into the passages that a language model trains on."""

import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ortlab.base import files
from ortlab.base.errors import DataError
from ortlab.data.table.csv_files import encoding_of
from ortlab.data.text.samples import Text

SUFFIXES = (".txt", ".text", ".md", ".rst")
TOKENS = 128  # Of a passage. A step's largest tensor has the vocabulary's size for each token of the batch.
_CHARACTERS_AT_ONCE = 2**16


def names_a_file(raw: Any) -> bool:
    if isinstance(raw, str):
        return "\n" not in raw and raw.lower().endswith(SUFFIXES)
    return isinstance(raw, os.PathLike)


def read(path: Path, tokenizer: Any, max_length: int | None) -> Iterator[Text]:
    """Passages that join to the whole text."""
    text = _read_text(path).replace("\r\n", "\n")
    if not text.strip():
        raise DataError(f"'{path}' holds no text.")
    # Tokenized alone, a passage may gain a token at its start.
    size = max(min(TOKENS, max_length or TOKENS) - tokenizer.num_special_tokens_to_add(False) - 1, 1)
    start = 0
    while start < len(text):
        part = text[start : start + _CHARACTERS_AT_ONCE]
        cuts = _cuts(tokenizer.encode(part, add_special_tokens=False), size)
        if len(cuts) == 1 or start + len(part) == len(text):
            cuts.append(len(part))
        yield from (Text(part[begin:end]) for begin, end in itertools.pairwise(cuts))
        start += cuts[-1]


def _read_text(path: Path) -> str:
    with files.reading(path) as file:
        content = file.read()
    return content.decode(encoding_of(content, f"'{path}'"))


def _cuts(encoding: Any, size: int) -> list[int]:
    """Where passages of up to `size` tokens begin: at the start of a word, unless that is far back."""
    offsets, words, cuts, at = encoding.offsets, encoding.word_ids, [0], size
    while at < len(offsets):
        at = next((each for each in range(at, at - size // 2, -1) if words[each] != words[each - 1]), at)
        # Some tokenizers leave the space before a word out of its offsets.
        if (cut := min(offsets[at - 1][1], offsets[at][0])) > cuts[-1]:
            cuts.append(cut)
        at += size
    return cuts
