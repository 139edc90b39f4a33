"""Turns texts into token ids, with the `tokenizers` library."""

import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from ortlab.base import files
from ortlab.base.errors import DataError, ModelError, warn
from ortlab.data.preprocessor import Preparation
from ortlab.data.text import passages
from ortlab.data.text.samples import Pair, Sample, Words, as_samples, holds_text
from ortlab.graph.signature import Array

INPUTS = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
IGNORED = -100  # The label of a token that does not count.
MOST_TOKENS = 2**24
_COUNTED_AT_ONCE = 1024
# The tokenizer joins every overflowing part of one text with every one of the other. So a pair is first
# cut to this many characters for each token that fits.
_MOST_CHARACTERS = 64


@dataclass(frozen=True, repr=False)
class TextPreparation(Preparation):
    """Tokenizes each batch, and pads it to its longest text.

    Attributes:
        tokenizer: The content of `tokenizer.json`. Its own padding and truncation are not used.
        inputs: Which of `INPUTS` the graph takes.
        max_length: The most tokens of a sample, or None for no limit.
        fixed_length: Whether the graph takes no other length than `max_length`.
        settings: The publisher's `tokenizer_config.json`.
        causal: Whether the model predicts the next token.
        tags: Whether the model gives each word a class.
        columns: The column that `read_data` took the texts from, or its two for pairs.
    """

    kind: ClassVar[str] = "text"

    tokenizer: str
    inputs: Sequence[str]
    pad_id: int = 0
    max_length: int | None = None
    fixed_length: bool = False
    settings: Mapping[str, Any] = field(default_factory=dict)
    causal: bool = False
    tags: bool = False
    columns: Sequence[str] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "inputs", tuple(self.inputs))
        object.__setattr__(self, "columns", tuple(map(str, self.columns)))
        if not isinstance(self.tokenizer, str) or not isinstance(self.settings, dict):
            raise TypeError("the tokenizer must be a string, and its settings an object")
        if "input_ids" not in self.inputs or not set(self.inputs) <= set(INPUTS):
            raise ValueError(f"a tokenizer does not give the inputs {self.inputs!r:.80}")
        if not isinstance(self.pad_id, int) or not 0 <= self.pad_id < 2**31:
            raise ValueError(f"{self.pad_id!r:.40} is no id of a token")
        limited = isinstance(self.max_length, int) and 0 < self.max_length <= MOST_TOKENS
        if not limited and (self.fixed_length or self.max_length is not None):
            raise ValueError(f"max_length must be from 1 to {MOST_TOKENS}")

    def __getstate__(self) -> dict[str, Any]:
        return self.get_config()

    def get_config(self) -> dict[str, Any]:
        config = {each.name: getattr(self, each.name) for each in dataclasses.fields(self)}
        return config | {"inputs": list(self.inputs), "columns": list(self.columns)}

    def describe(self) -> list[tuple[str, str]]:
        kind = type(self.uncut.model).__name__
        return [
            *(("column", name) for name in self.columns),
            ("tokenizer", f"{kind}, {self.uncut.get_vocab_size():,} tokens"),
            ("longest text", f"{self.max_length:,} tokens" if self.max_length else "any"),
            ("padding", "to that length" if self.fixed_length else "to the longest text of a batch"),
        ]

    def for_new_head(self, tags: bool) -> "TextPreparation":
        return dataclasses.replace(self, tags=tags, causal=False, columns=())

    def with_columns(self, names: Sequence[str]) -> "TextPreparation":
        return self if tuple(names) == self.columns else dataclasses.replace(self, columns=names)

    @functools.cached_property
    def uncut(self) -> Any:
        """The `tokenizers.Tokenizer`, which neither pads nor cuts."""
        return parse_tokenizer(self.tokenizer)

    @functools.cached_property
    def _cutting(self) -> Any:
        """A second one, since threads share both."""
        tokenizer = parse_tokenizer(self.tokenizer)
        if self.max_length is not None:
            side = "left" if self.settings.get("truncation_side") == "left" else "right"
            tokenizer.enable_truncation(self.max_length, direction=side)
        return tokenizer

    def accepts(self, raw: Any) -> bool:
        return holds_text(raw) or (self.causal and isinstance(raw, os.PathLike))

    def samples(self, raw: Any) -> list[Any]:
        """A whole data set, which for a language model may be a text file."""
        if self.causal and passages.names_a_file(raw):
            return list(passages.read(files.as_path(raw), self.uncut, self.max_length))
        return self.checked(raw)

    def checked(self, raw: Any) -> list[Sample]:
        """The samples, with a warning if some are too long. Those of an earlier call pass as they are."""
        if isinstance(raw, list) and raw and all(isinstance(each, Sample) for each in raw):
            return raw
        if isinstance(raw, os.PathLike):
            return self.samples(raw)
        samples = as_samples(raw, self.tags, self.columns)
        if cut := self._count_cut(samples):
            warn(
                f"{cut:,} of {len(samples):,} texts {'is' if cut == 1 else 'are'} longer than the model's "
                f"{self.max_length:,} tokens, and cut off there."
            )
        return samples

    def __call__(self, raw: Any) -> dict[str, Array]:
        return self.padded(self.encode(self.checked(raw)))

    def with_target(self, raw: Any, target: Any) -> tuple[dict[str, Array], Any]:
        """A word's tag goes to its first piece. Its other pieces, special tokens and padding are ignored."""
        samples = self.checked(raw)
        encodings = self.encode(samples)
        inputs = self.padded(encodings)
        if self.causal and target is None and "attention_mask" not in inputs:  # Nothing else shows padding.
            return inputs, self._filled([each.ids for each in encodings], len(inputs["input_ids"].T), IGNORED)
        if not self.tags or not _has_rows(target):
            return inputs, target
        if len(target) != len(samples):
            raise DataError(f"There are {len(samples)} texts, but {len(target)} lists of tags.")
        rows = []
        for sample, encoding, tags in zip(samples, encodings, target, strict=True):
            words = sample if isinstance(sample, Words) else None
            if words is None or len(words) != len(tags):
                raise DataError(
                    f"Each sample must be a list of words with one tag for each, but {sample!r:.80} has "
                    f"{len(tags)} tags."
                )
            row = [IGNORED] * len(encoding)
            for word, place in first_pieces(words, encoding).items():
                row[place] = tags[word]
            rows.append(row)
        names = any(isinstance(tag, str) for row in rows for tag in row)
        return inputs, self._filled(rows, inputs["input_ids"].shape[1], IGNORED, object if names else None)

    def encode(self, samples: Sequence[Sample]) -> list[Any]:
        """A `tokenizers.Encoding` for each."""
        return [self._cutting.encode(*self._texts(sample)) for sample in samples]

    def padded(self, encodings: Sequence[Any]) -> dict[str, Array]:
        lengths = [max(len(each), 1) for each in encodings]  # Attention needs a token even of an empty text.
        length = (self.fixed_length and self.max_length) or max(lengths)
        if "attention_mask" not in self.inputs and min(lengths) < max(lengths) and not self._ignores_padding:
            warn(
                "The graph has no input 'attention_mask', so a text's result may depend on the longer texts "
                "of its batch. Export the model with that input."
            )
        mask = self._filled([[1] * each for each in lengths], length, 0)
        inputs = {
            "input_ids": self._filled([each.ids for each in encodings], length, self.pad_id),
            "attention_mask": mask,
            "token_type_ids": self._filled([each.type_ids for each in encodings], length, 0),
            "position_ids": np.maximum(mask.cumsum(1) - 1, 0),
        }
        return {name: inputs[name] for name in self.inputs}

    def words(self, sample: Sample, encoding: Any, length: int) -> list[tuple[int, dict[str, Any]]]:
        """Each word, with the place of its first piece in a batch of that `length`.

        In a text that did not come as words, they are the tokenizer's, with their `start` and `end`.
        """
        before = length - len(encoding) if self._pads_left else 0
        if isinstance(sample, Words):
            places = first_pieces(sample, encoding)
            return [(before + place, {"word": sample[word]}) for word, place in places.items()]
        spans: dict[tuple[int, int], list[int]] = {}
        pieces = zip(encoding.sequence_ids, encoding.word_ids, encoding.offsets, strict=True)
        for place, (side, word, (start, end)) in enumerate(pieces):
            if word is not None:
                spans.setdefault((side, word), [place, start, end])[2] = end
        found, texts = [], self._texts(sample)
        for (side, _), (place, start, end) in spans.items():
            if word := texts[side][start:end].lstrip():
                found.append((before + place, {"word": word, "start": end - len(word), "end": end}))
        return found

    @property
    def _ignores_padding(self) -> bool:
        return self.causal or self.fixed_length

    @property
    def _pads_left(self) -> bool:
        """Some graphs read the last position. A language model's loss is right only with padding after it."""
        return self.settings.get("padding_side") == "left" and not self.causal

    def _filled(
        self, rows: Sequence[Sequence[Any]], length: int, filler: int, dtype: Any = np.int64
    ) -> Array:
        gaps = ([filler] * (length - len(row)) for row in rows)
        joined = zip(gaps, rows, strict=True) if self._pads_left else zip(rows, gaps, strict=True)
        return np.array([[*first, *second] for first, second in joined], dtype)

    def _texts(self, sample: Sample) -> tuple[str, ...]:
        if not isinstance(sample, Pair):
            return (" ".join(sample) if isinstance(sample, Words) else sample,)
        most = _MOST_CHARACTERS * (self.max_length or MOST_TOKENS)
        keeps_end = self.settings.get("truncation_side") == "left"
        return tuple(text[-most:] if keeps_end else text[:most] for text in sample)

    def _count_cut(self, samples: Sequence[Sample]) -> int:
        if self.max_length is None:
            return 0
        # A token stands for at least one byte, so most texts need no look.
        room = self.max_length - self.uncut.num_special_tokens_to_add(True) - 2
        long = [
            texts if len(texts) == 2 else texts[0]
            for texts in map(self._texts, samples)
            if sum(len(text.encode()) for text in texts) > room
        ]
        return sum(
            len(encoding) > self.max_length
            for start in range(0, len(long), _COUNTED_AT_ONCE)
            for encoding in self.uncut.encode_batch_fast(long[start : start + _COUNTED_AT_ONCE])
        )


def parse_tokenizer(content: str) -> Any:
    from tokenizers import Tokenizer

    try:
        tokenizer = Tokenizer.from_str(content)
    except (KeyboardInterrupt, MemoryError):
        raise
    except BaseException as error:  # A panic of the library is no Exception.
        raise ModelError(f"The model's tokenizer cannot be read: {error}") from error
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def first_pieces(words: Sequence[str], encoding: Any) -> dict[int, int]:
    """The place of each word's first token, by the word's number. A word that was cut off has none."""
    ends = np.cumsum([len(word) + 1 for word in words]) - 1  # A space belongs to the word after it.
    starts = [start for start, _ in encoding.offsets]
    owners, places = np.searchsorted(ends, starts, side="right").tolist(), dict[int, int]()
    for place, (word, text) in enumerate(zip(owners, encoding.sequence_ids, strict=True)):
        if text is not None and word < len(words):
            places.setdefault(word, place)
    return places


def _has_rows(target: Any) -> bool:
    first = next(iter(target), None) if hasattr(target, "__len__") and not isinstance(target, Mapping) else 0
    return hasattr(first, "__len__") and not isinstance(first, str) and getattr(first, "ndim", 1) > 0
