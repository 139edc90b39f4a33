"""Chooses each next token, with transformers' settings."""

import dataclasses
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ortlab.base.errors import DivergedError, UsageError, listing, real_number, whole_number
from ortlab.graph.signature import Array

# Settings of transformers that are not followed, each with the value at which it does nothing.
_UNFOLLOWED: dict[str, Any] = {
    **dict.fromkeys("num_beams num_beam_groups num_return_sequences guidance_scale typical_p".split(), 1),
    **dict.fromkeys("epsilon_cutoff eta_cutoff encoder_no_repeat_ngram_size penalty_alpha".split(), 0),
    "encoder_repetition_penalty": 1,
    "token_healing": False,
    **dict.fromkeys(
        "constraints dola_layers exponential_decay_length_penalty force_words_ids forced_decoder_ids "
        "max_time sequence_bias stop_strings top_h watermarking_config".split()
    ),
}
# These concern speed or beams, or describe the file. None changes a token of greedy search or sampling.
_HARMLESS = frozenset(
    "_commit_hash _from_model_config assistant_confidence_threshold assistant_lookbehind cache_config "
    "cache_implementation compile_config disable_compile diversity_penalty early_stopping is_assistant "
    "length_penalty low_memory max_cache_len max_matching_ngram_size num_assistant_tokens "
    "num_assistant_tokens_schedule prefill_chunk_size prompt_lookup_num_tokens remove_invalid_values "
    "renormalize_logits target_lookbehind transformers_version trust_remote_code use_cache".split()
)
# Harmless in a file. A caller who passes one expects more than tokens back.
_FURTHER_RESULTS = frozenset(
    "output_attentions output_hidden_states output_logits output_scores return_dict_in_generate".split()
)


@dataclass(frozen=True)
class Decoding:
    max_new_tokens: int | None = None
    max_length: int | None = None
    min_new_tokens: int | None = None
    min_length: int = 0
    do_sample: bool = False
    temperature: float = 1.0
    top_k: int | None = 50
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    bad_words_ids: Any = ()
    suppress_tokens: Any = ()
    begin_suppress_tokens: Any = ()
    forced_bos_token_id: int | None = None
    forced_eos_token_id: Any = None
    bos_token_id: int | None = None
    eos_token_id: Any = None
    pad_token_id: int | None = None
    decoder_start_token_id: int | None = None

    @classmethod
    def of(cls, stored: Mapping[str, Any], given: Mapping[str, Any]) -> "Decoding":
        """As in transformers, an argument of None switches a stored setting off."""
        if unknown := [
            name
            for name, value in given.items()
            if not _is_understood(name, value) or (name in _FURTHER_RESULTS and value)
        ]:
            raise UsageError(
                f"generate does not take {listing(unknown)}. It decodes greedily or by sampling, with "
                f"{listing(_FOLLOWED, 30)}, seed and streamer."
            )
        settings = {name: value for name, value in stored.items() if value is not None} | dict(given)
        if unfollowed := [name for name, value in settings.items() if not _is_understood(name, value)]:
            warnings.warn(
                f"The model's configuration sets {listing(unfollowed, 30)}, which generate does not follow. "
                "Its tokens may differ from those of transformers.",
                stacklevel=5,
            )
        chosen = {name: settings[name] for name in _FOLLOWED if settings.get(name) is not None}
        for name in ("pad_token_id", "bos_token_id", "eos_token_id"):
            if _plain(chosen.get(name)) == -1 and (name == "pad_token_id" or name not in given):
                del chosen[name]  # Some configurations say so that there is none.
        chosen["top_k"] = settings.get("top_k", cls.top_k)
        return cls(**chosen)

    def __post_init__(self) -> None:
        for name in _FOLLOWED:
            value = getattr(self, name)
            if name.endswith(("eos_token_id", "suppress_tokens")):
                object.__setattr__(self, name, _tokens(name, value))
            elif name.endswith(("_tokens", "_length", "_id", "_k", "_size")) and value is not None:
                object.__setattr__(self, name, whole_number(name, _plain(value), least=0))
        words = _plain(self.bad_words_ids)
        if not isinstance(words, list | tuple):
            raise UsageError(f"bad_words_ids must be a list of lists of token ids, not {words!r:.60}.")
        object.__setattr__(self, "bad_words_ids", [_tokens("bad_words_ids", word) for word in words])
        real_number("temperature", self.temperature, positive=self.do_sample)
        real_number("repetition_penalty", self.repetition_penalty, positive=True)
        real_number("top_p", self.top_p, below=1 + 1e-9)
        real_number("min_p", self.min_p, below=1 + 1e-9)

    @property
    def ends(self) -> list[int]:
        return list(self.eos_token_id)

    def budget(self, length: int, positions: int | None = None) -> int:
        """How many tokens may follow `length` given ones, in a model that has so many `positions`."""
        if self.max_new_tokens is not None:
            return self.max_new_tokens
        most = min(length + 20, positions or length + 20) if self.max_length is None else self.max_length
        if most <= length:
            raise UsageError(
                f"The prompt has {length} tokens, and max_length is {most}, which counts the prompt too. "
                "Pass max_new_tokens."
            )
        return most - length

    def choose(
        self,
        logits: Array,
        so_far: Array,
        made: int,
        random: np.random.Generator,
        padding: Array | None = None,
        last: bool = False,
    ) -> Array:
        """`padding` is the number of tokens that stand before each row's text."""
        scores: Array = logits.astype(np.float32)
        if not np.isfinite(scores.max(1)).all():
            raise DivergedError("The model's logits hold NaN or infinity.")
        if self.repetition_penalty != 1:
            for row, tokens in enumerate(so_far):
                own = _within(tokens[0 if padding is None else padding[row] :], scores)
                seen, penalty = scores[row, own], self.repetition_penalty
                scores[row, own] = np.where(seen < 0, seen * penalty, seen / penalty)
        if so_far is not None:
            self._restrict(scores, so_far, made, last)
        if self.do_sample:
            scores = self._narrowed(scores / self.temperature) + random.gumbel(size=scores.shape)
        return np.asarray(scores.argmax(1))

    def _restrict(self, scores: Array, so_far: Array, made: int, last: bool) -> None:
        """In transformers' order."""
        length, size = so_far.shape[1], self.no_repeat_ngram_size
        if 0 < size <= length:
            grams = np.lib.stride_tricks.sliding_window_view(so_far, size, axis=1)
            repeats = (grams[..., :-1] == so_far[:, None, length - size + 1 :]).all(-1)
            for row, own in enumerate(repeats):
                scores[row, _within(grams[row, own, -1], scores)] = -np.inf
        for *start, token in filter(None, self.bad_words_ids):
            if (start or token not in self.ends) and len(start) <= length and token < scores.shape[1]:
                scores[(so_far[:, length - len(start) :] == start).all(1), token] = -np.inf
        if length < self.min_length if self.min_new_tokens is None else made < self.min_new_tokens:
            scores[:, _within(self.ends, scores)] = -np.inf
        opens = length == 1 and self.forced_bos_token_id is not None
        for applies, forced in ((opens, [self.forced_bos_token_id]), (last, self.forced_eos_token_id)):
            if applies and forced:
                scores[:] = -np.inf
                scores[:, _within(forced, scores)] = 0
        scores[:, _within(self.suppress_tokens, scores)] = -np.inf
        if made == (length - made == 1 and self.forced_bos_token_id is not None):
            scores[:, _within(self.begin_suppress_tokens, scores)] = -np.inf

    def _narrowed(self, scores: Array) -> Array:
        if self.top_k and self.top_k < scores.shape[1]:
            scores = np.where(scores < np.partition(scores, -self.top_k)[:, [-self.top_k]], -np.inf, scores)
        if self.top_p < 1:
            ranked = -np.sort(-scores)
            mass = np.exp(ranked - ranked[:, :1]).cumsum(1)
            last = (mass < self.top_p * mass[:, -1:]).sum(1, keepdims=True)
            scores = np.where(scores < np.take_along_axis(ranked, last, 1), -np.inf, scores)
        if self.min_p:
            scores = np.where(scores < scores.max(1, keepdims=True) + np.log(self.min_p), -np.inf, scores)
        return scores


_FOLLOWED = [field.name for field in dataclasses.fields(Decoding)]
SETTINGS = frozenset({*_FOLLOWED, *_UNFOLLOWED})


def _is_understood(name: str, value: Any) -> bool:
    if name in _FOLLOWED or name in _HARMLESS or name in _FURTHER_RESULTS:
        return True
    return name in _UNFOLLOWED and (value is None or _plain(value) in (_UNFOLLOWED[name], []))


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _tokens(name: str, given: Any) -> list[int]:
    given = _plain(given)
    listed = [] if given is None else given if isinstance(given, list | tuple) else [given]
    return [whole_number(name, token, least=0, most=2**62) for token in listed]


def _within(tokens: Any, scores: Array) -> Array:
    """A tokenizer can have ids for which the model has no score."""
    ids = np.asarray(tokens, np.int64)
    return np.asarray(ids[ids < scores.shape[1]])
