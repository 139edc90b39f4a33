"""Texts as a language model's prompts, and its tokens as texts again."""

from typing import Any

import numpy as np

from ortlab.base.errors import DataError
from ortlab.data.text import TextPreparation
from ortlab.data.text.samples import Text, as_samples
from ortlab.graph.signature import Array
from ortlab.inference.decoding import Decoding


class Prompts:
    """`ids` and `mask` are padded on the left for a model that `continues` its prompt, else on the right."""

    def __init__(self, preparation: TextPreparation, raw: Any, continues: bool, decoding: Decoding) -> None:
        self._tokenizer, self._continues, self._ends = preparation.uncut, continues, decoding.ends
        self._texts = [raw] if isinstance(raw, str) else list(raw)
        if not all(isinstance(sample, Text) for sample in as_samples(self._texts, tags=False)):
            raise DataError("Each prompt must be one text.")
        start = [] if decoding.bos_token_id is None else [decoding.bos_token_id]
        self._rows = [self._tokenizer.encode(text).ids or start for text in self._texts]
        longest, limit = max(map(len, self._rows)), preparation.max_length
        if not all(self._rows):
            raise DataError("A prompt is empty, and the model has no bos_token_id to begin with.")
        if limit is not None and longest > limit:
            raise DataError(f"A prompt has {longest:,} tokens, and the model reads {limit:,}. Shorten it.")
        self.ids = np.full((len(self._rows), longest), preparation.pad_id, np.int64)
        self.mask = np.zeros_like(self.ids)
        for at, row in enumerate(self._rows):
            place = slice(longest - len(row), None) if continues else slice(len(row))
            self.ids[at, place], self.mask[at, place] = row, 1

    def continued(self, new: Array) -> list[str]:
        """Each prompt as it was given, and then the text of its `new` tokens up to their end."""
        texts = []
        for text, prompt, tokens in zip(self._texts, self._rows, new.tolist(), strict=True):
            tokens = tokens[: next((at for at, token in enumerate(tokens) if token in self._ends), None)]
            if not self._continues:
                texts.append(self._tokenizer.decode(tokens))
                continue
            # Decoded alone, the first new token could lose the space before it.
            known = len(self._tokenizer.decode(prompt))
            texts.append(text + self._tokenizer.decode(prompt + tokens)[known:])
        return texts
