"""Text generation on ONNX files in Optimum's naming, or on a model that is being trained."""

from __future__ import annotations

import contextlib
import functools
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ortlab.api.model import Model
from ortlab.base.arrays import numbers
from ortlab.base.errors import DataError, ModelError, UsageError, whole_number
from ortlab.base.files import PathLike
from ortlab.base.resource_errors import guarded
from ortlab.base.typing import ArrayLike, Outputs, Setting, Streamer
from ortlab.data.preprocessor import Preprocessor
from ortlab.data.text import TextPreparation
from ortlab.data.text.samples import Text, as_samples, holds_text
from ortlab.graph.signature import Array
from ortlab.inference.decoding import Decoding
from ortlab.inference.token_graphs import Graph, Graphs, streams
from ortlab.model import origin
from ortlab.pretrained import configs, conversion, graph_files, repository, tokenizer_files
from ortlab.pretrained.repository import Repository
from ortlab.runtime import api
from ortlab.runtime.devices import Device

_INT64 = np.dtype(np.int64)


@guarded
class Generator:
    """Generates text or tokens with a decoder-only or an encoder-decoder language model.

    It is safe to call from several threads.

    Args:
        folder: A folder that `ortlab.export_generator` or Optimum wrote, or one graph in it, such as
            `onnx/model_q4.onnx`; also on the Hub, as `"hf://org/name"`. Or a `Model`, whose current weights
            each call then uses.
        io_binding: Whether the attention cache stays in the runtime's own buffers from token to token.
        device: Where it runs: "cpu", "webgpu", "cuda" or "cuda:N".
        threads: How many threads the runtime uses. By default it chooses.

    Example:
        >>> import onnx.parser
        >>> graph = onnx.parser.parse_model('''<ir_version: 10, opset_import: ["": 21]>
        ...     counter (int64[N, T] input_ids) => (float[N, T, 3] logits)
        ...     <float[3, 3] next = {0, 9, 0, 0, 0, 9, 9, 0, 0}> { logits = Gather(next, input_ids) }''')
        >>> generator = ortlab.Generator(ortlab.load(graph))  # This model counts 0, 1, 2, 0 and so on.
        >>> generator.generate([[0]], max_new_tokens=4, eos_token_id=None).tolist()
        [[0, 1, 2, 0, 1]]
    """

    def __init__(
        self,
        folder: PathLike | Model,
        io_binding: bool = True,
        device: str = "cpu",
        *,
        threads: int | None = None,
    ) -> None:
        Device.named(device)
        settings = self._settings = (bool(io_binding), device, api.thread_count(threads))
        self._model = folder if isinstance(folder, Model) else None
        self._repository: Repository | None
        if isinstance(folder, Model):
            opened = origin.first_origin_of(folder.core)
            self._repository, name = repository.locate(opened.path) if opened else (None, None)
            with folder.core.lock:
                revision = folder.core.revision
                first = later = Graph.of_model(folder.core, settings)
            home = self._repository
            if opened and repository.is_on_hub(opened.source) and "encoder_hidden_states" in first.ports:
                home, name = repository.locate(opened.source)
        else:
            self._repository, name = repository.locate(folder)
            home = self._repository if name else conversion.with_graphs(self._repository)
            revision, (name, later_name) = 0, graph_files.decoders(home, name)
            first = Graph.of_file(home.graph_path(name), settings)
            later = first if later_name == name else Graph.of_file(home.graph_path(later_name), settings)
        if "logits" not in first.outputs:
            raise ModelError(f"'{first.name}' has no output 'logits', so it is no language model.")
        encoder = None
        if "encoder_hidden_states" in first.ports:
            if home is None or name is None:
                raise ModelError("This decoder needs its encoder. Load it from beside encoder_model.onnx.")
            encoder = Graph.of_file(home.graph_path(graph_files.encoder_beside(home, name)), settings)
        self._graphs = Graphs(first, later, encoder, revision)
        self._stored = configs.generation(first.metadata, self._repository)

    def generate(
        self,
        input_ids: str | Sequence[str] | ArrayLike,
        attention_mask: ArrayLike | None = None,
        *,
        seed: int | None = None,
        streamer: Streamer | None = None,
        **settings: Setting,
    ) -> str | list[str] | Outputs:
        """Continue prompts, by greedy search or by sampling. There is no beam search.

        The usual call is `generate("Once upon a time", max_new_tokens=20)`.

        Args:
            input_ids: A text or a list of texts, if the model has a tokenizer. Or the prompts' tokens, as
                [batch, length]; for a decoder-only model, pad those on the left.
            attention_mask: 1 for a token, and 0 for padding.
            seed: Makes sampling repeatable.
            streamer: Its `put` gets the first tokens and then each new one, and its `end` is called last.
            settings: These have `transformers`' meanings, and default to the model's stored ones, which None
                switches off. Length: `max_new_tokens`, `max_length`, `min_new_tokens`, `min_length`.
                Sampling: `do_sample`, `temperature`, `top_k`, `top_p`, `min_p`. Restrictions:
                `repetition_penalty`, `no_repeat_ngram_size`, `bad_words_ids`, `suppress_tokens`,
                `begin_suppress_tokens`, `forced_bos_token_id`, `forced_eos_token_id`. Special tokens:
                `eos_token_id`, `pad_token_id`, `bos_token_id`, `decoder_start_token_id`.

        Returns:
            A text for a text, and a list for several. Otherwise token ids as [batch, length]: a torch tensor
            if `input_ids` is one, or else a NumPy array. With no encoder, it begins with the prompt.

        Example:
            >>> import onnx.parser
            >>> graph = onnx.parser.parse_model('''<ir_version: 10, opset_import: ["": 21]>
            ...     counter (int64[N, T] input_ids) => (float[N, T, 3] logits)
            ...     <float[3, 3] next = {0, 9, 0, 0, 0, 9, 9, 0, 0}> { logits = Gather(next, input_ids) }''')
            >>> ortlab.Generator(ortlab.load(graph)).generate([[0]], eos_token_id=2).tolist()
            [[0, 1, 2]]
        """
        settings.pop("token_type_ids", None)
        try:
            decoding = self._decoding(settings)
            prompts = None
            if holds_text(input_ids):
                if attention_mask is not None:
                    raise UsageError("Texts need no attention_mask. Pass one only with token ids.")
                prompts = _Prompts(self._tokenizer(), input_ids, self._graphs.encoder is None, decoding)
            given = (prompts.ids, prompts.mask) if prompts else (input_ids, attention_mask)
            ids, mask = self._prompt(*given, decoding)
            random = np.random.default_rng(None if seed is None else whole_number("seed", seed, least=0))
            columns = []
            # A background run waits, so that the cache and the weights belong together.
            with self._model.core.lock if self._model else contextlib.nullcontext():
                for column in self._tokens(self._current().placed(), ids, mask, decoding, random):
                    columns.append(column.reshape(len(ids), -1))
                    if streamer is not None:
                        streamer.put(column.copy())
        finally:
            if streamer is not None:  # Also after an error, or its reader would wait for ever.
                streamer.end()
        tokens, torch = np.concatenate(columns, 1), sys.modules.get("torch")
        if prompts:
            texts = prompts.continued(tokens[:, columns[0].shape[1] :])
            return texts[0] if isinstance(input_ids, str) else texts
        if torch and isinstance(input_ids, torch.Tensor):
            return torch.from_numpy(tokens).to(input_ids.device)
        return tokens

    def __reduce__(self) -> Any:
        raise UsageError(
            "A Generator holds runtime sessions and cannot be pickled or copied. Save its model, and make a "
            "new Generator from that."
        )

    def _decoding(self, given: dict[str, Any]) -> Decoding:
        stored = self._stored.settings
        if self._model is not None and not stored and "eos_token_id" not in given:
            warnings.warn(
                "The model's end tokens are unknown, since no generation_config.json lies beside its file. "
                "Pass eos_token_id, or None for no end.",
                stacklevel=4,
            )
        return Decoding.of(stored, given)

    def _current(self) -> Graphs:
        model = self._model
        if model is not None and self._graphs.revision != model.core.revision:
            graph = Graph.of_model(model.core, self._settings)
            self._graphs = Graphs(graph, graph, self._graphs.encoder, model.core.revision)
        return self._graphs

    def _tokenizer(self) -> TextPreparation:
        own = self._model.core.preprocessor.preparation if self._model else None
        if isinstance(own, TextPreparation):
            return own
        if self._published_tokenizer is None:
            raise ModelError(
                "This model has no tokenizer, so it takes only token ids. Put its tokenizer.json into its "
                "folder, as tokenizer.save_pretrained(folder) does."
            )
        return self._published_tokenizer

    @functools.cached_property
    def _published_tokenizer(self) -> TextPreparation | None:
        reader = self._graphs.encoder or self._graphs.first
        if isinstance(own := Preprocessor.of(reader.metadata).preparation, TextPreparation):
            return own
        if self._repository is None:
            return None
        config = configs.model_config(self._repository)
        return tokenizer_files.read(self._repository, config, reader.ports, causal=True, tags=False)

    def _prompt(self, input_ids: Any, attention_mask: Any, decoding: Decoding) -> tuple[Array, Array]:
        ids = np.atleast_2d(numbers(input_ids, _INT64, "input_ids"))
        if attention_mask is None:
            hides = decoding.pad_token_id is not None and decoding.pad_token_id not in decoding.ends
            attention_mask = ids != decoding.pad_token_id if hides else np.ones_like(ids)
        mask = np.atleast_2d(numbers(attention_mask, _INT64, "attention_mask"))
        if ids.ndim != 2 or not ids.size or mask.shape != ids.shape:
            raise DataError(
                "input_ids and attention_mask must both be [batch, length] and not empty, but are "
                f"{list(ids.shape)} and {list(mask.shape)}."
            )
        if ids.min() < 0:
            raise DataError(f"input_ids holds {ids.min()}, which is no token.")
        if not np.isin(mask, (0, 1)).all() or not mask.any(1).all():
            raise DataError("attention_mask must hold only 0 and 1, and a 1 in every row.")
        if self._graphs.encoder is None and not mask[:, -1].all():
            raise DataError(
                "A decoder-only model needs its padding on the left: set tokenizer.padding_side = 'left'."
            )
        return ids, mask

    def _tokens(
        self, graphs: Graphs, ids: Array, mask: Array, decoding: Decoding, random: np.random.Generator
    ) -> Iterator[Array]:
        start = (
            decoding.bos_token_id
            if decoding.decoder_start_token_id is None
            else decoding.decoder_start_token_id
        )
        text, padding = ids, mask.argmax(1)
        if graphs.encoder is not None:
            if start is None:
                raise ModelError(
                    "An encoder-decoder model needs decoder_start_token_id, from generation_config.json or "
                    "as an argument."
                )
            text, padding = np.full((len(ids), 1), start), np.zeros_like(padding)
        elif decoding.forced_bos_token_id is not None and ids.shape[1] > 1:
            warnings.warn("forced_bos_token_id has no effect after a prompt of several tokens.", stacklevel=4)
        budget = decoding.budget(text.shape[1], self._stored.positions)
        running = streams(graphs, ids, mask, start)
        order = np.argsort(np.concatenate([rows for rows, _ in running]))
        filler = next(iter([*decoding.ends, 0])) if decoding.pad_token_id is None else decoding.pad_token_id
        ended = np.zeros(len(ids), bool)
        yield text
        for made in range(budget):
            logits = np.concatenate([stream.logits() for _, stream in running])[order]
            chosen = decoding.choose(logits, text, made, random, padding, made == budget - 1)
            tokens = np.where(ended, filler, chosen)
            yield tokens
            ended |= np.isin(tokens, decoding.ends)
            if ended.all():
                return
            text = np.column_stack([text, tokens])
            for rows, stream in running:
                stream.append(chosen[rows])  # Not `tokens`: the padding id may be out of range.


class _Prompts:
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
