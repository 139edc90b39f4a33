"""Chooses each next token, with transformers' settings."""

import dataclasses
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ortlab.errors import DivergedError, UsageError, listing, real_number, whole_number
from ortlab.graph.signature import Array

# Settings of transformers that change the tokens, and that are not followed.
_UNFOLLOWED = (
    "num_beams no_repeat_ngram_size forced_bos_token_id forced_eos_token_id suppress_tokens "
    "bad_words_ids min_length"
).split()


@dataclass(frozen=True)
class Decoding:
    max_new_tokens: int | None = None
    max_length: int | None = None
    min_new_tokens: int = 0
    do_sample: bool = False
    temperature: float = 1.0
    top_k: int | None = 50
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    eos_token_id: Any = None
    pad_token_id: int | None = None
    decoder_start_token_id: int | None = None

    @classmethod
    def of(cls, stored: Mapping[str, Any], given: Mapping[str, Any]) -> "Decoding":
        names = [field.name for field in dataclasses.fields(cls)]
        if unknown := [
            name for name in given if name not in names and (name, given[name]) != ("num_beams", 1)
        ]:
            raise UsageError(
                f"generate does not take {listing(unknown)}. It decodes greedily or by sampling, with "
                f"{listing(names, 20)}, seed and streamer."
            )
        if unfollowed := [
            name
            for name in _UNFOLLOWED
            if stored.get(name) and name not in given and (name, stored[name]) != ("num_beams", 1)
        ]:
            warnings.warn(
                f"The model's configuration sets {listing(unfollowed)}, which generate does not follow.",
                stacklevel=3,
            )
        defaults = {name: stored[name] for name in names if stored.get(name) is not None}
        if "max_length" in given:
            defaults.pop("max_new_tokens", None)
        return cls(**defaults | {name: value for name, value in given.items() if name in names})

    def __post_init__(self) -> None:
        for name in (
            "max_new_tokens",
            "max_length",
            "min_new_tokens",
            "top_k",
            "pad_token_id",
            "decoder_start_token_id",
        ):
            if getattr(self, name) is not None:
                whole_number(name, getattr(self, name), least=0)
        for token in self.ends:
            whole_number("eos_token_id", token, least=0)
        real_number("temperature", self.temperature, positive=self.do_sample)
        real_number("repetition_penalty", self.repetition_penalty, positive=True)
        real_number("top_p", self.top_p, below=1 + 1e-9)

    @property
    def ends(self) -> list[int]:
        ends = self.eos_token_id
        return [] if ends is None else list(ends) if isinstance(ends, list | tuple) else [ends]

    def budget(self, length: int) -> int:
        """How many tokens may follow `length` given ones."""
        if self.max_new_tokens is not None:
            return self.max_new_tokens
        return 20 if self.max_length is None else self.max_length - length

    def choose(self, logits: Array, so_far: Array, made: int, random: np.random.Generator) -> Array:
        scores: Array = logits.astype(np.float32)
        if not np.isfinite(scores.max(1)).all():
            raise DivergedError("The model's logits hold NaN or infinity.")
        if self.repetition_penalty != 1:
            seen = np.take_along_axis(scores, so_far, 1)
            np.put_along_axis(
                scores,
                so_far,
                np.where(seen < 0, seen * self.repetition_penalty, seen / self.repetition_penalty),
                1,
            )
        if made < self.min_new_tokens:
            scores[:, self.ends] = -np.inf
        if self.do_sample:
            scores = self._narrowed(scores / self.temperature) + random.gumbel(size=scores.shape)
        return np.asarray(scores.argmax(1))

    def _narrowed(self, scores: Array) -> Array:
        if self.top_k and self.top_k < scores.shape[1]:
            scores = np.where(scores < np.partition(scores, -self.top_k)[:, [-self.top_k]], -np.inf, scores)
        if self.top_p < 1:
            ranked = -np.sort(-scores)
            mass = np.exp(ranked - ranked[:, :1]).cumsum(1)
            last = (mass < self.top_p * mass[:, -1:]).sum(1, keepdims=True)
            scores = np.where(scores < np.take_along_axis(ranked, last, 1), -np.inf, scores)
        return scores
