"""Text generation on ONNX files in Optimum's naming, or on a model that is being trained."""

import contextlib
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from ortlab import files
from ortlab.arrays import numbers
from ortlab.errors import DataError, ModelError, UsageError, whole_number
from ortlab.exhaustion import guarded
from ortlab.graph.signature import Array
from ortlab.inference import model_folder
from ortlab.inference.decoding import Decoding
from ortlab.inference.token_graphs import Graph, Graphs, streams
from ortlab.model import origin
from ortlab.model.model import Model
from ortlab.runtime import api
from ortlab.runtime.devices import Device

_INT64 = np.dtype(np.int64)


@guarded
class Generator:
    """Generates with a decoder-only or an encoder-decoder model. Safe from several threads.

    Args:
        folder: A folder in Optimum's layout, or one of its graphs, such as `onnx/model_q4.onnx`. Or a
            `Model`, whose current weights each call then uses.
        io_binding: Whether the attention cache stays in the runtime's own buffers from token to token.
        device: "cpu", "webgpu", "cuda" or "cuda:N".
        threads: For the runtime. By default, one for each core.

    Example:
        >>> ortlab.Generator("distilgpt2/").generate([[464, 1266]], max_new_tokens=5)  # doctest: +SKIP
    """

    def __init__(
        self,
        folder: files.PathLike | Model,
        io_binding: bool = True,
        device: str = "cpu",
        *,
        threads: int | None = None,
    ) -> None:
        Device.named(device)
        settings = self._settings = (bool(io_binding), device, api.thread_count(threads))
        self._model = folder if isinstance(folder, Model) else None
        if isinstance(folder, Model):
            path = origin.path_of(folder)
            with folder.core.lock:
                self._revision = folder.core.revision
                first = later = Graph.of_model(folder, settings)
        else:
            path, later_path = model_folder.graphs_at(files.as_path(folder))
            first = Graph.of_file(path, settings)
            later = first if later_path == path else Graph.of_file(later_path, settings)
        if "logits" not in first.outputs:
            raise ModelError(f"'{first.name}' has no output 'logits', so it is no language model.")
        encoder = None
        if "encoder_hidden_states" in first.ports:
            if path is None:
                raise ModelError("This decoder needs its encoder. Load it from beside encoder_model.onnx.")
            encoder = Graph.of_file(model_folder.encoder_beside(path), settings)
        self._graphs = Graphs(first, later, encoder)
        self._stored = model_folder.settings_for(first.metadata, path)

    def generate(
        self,
        input_ids: Any,
        attention_mask: Any = None,
        *,
        seed: int | None = None,
        streamer: Any = None,
        **settings: Any,
    ) -> Any:
        """The token ids, as `transformers` returns them, and as a torch tensor if `input_ids` is one.

        Args:
            input_ids: [batch, length]. For a decoder-only model, any padding is on the left.
            attention_mask: 0 for padding, and 1 for a token.
            seed: Makes sampling repeatable.
            streamer: Its `put` gets the first tokens and then each new one, and its `end` is called last.
            settings: Those of `transformers` for greedy search and sampling, such as `max_new_tokens`.

        Example:
            >>> generator.generate(**tokenizer(["Hello"]), do_sample=True, seed=0)  # doctest: +SKIP
        """
        settings.pop("token_type_ids", None)
        columns = []
        try:
            decoding = self._decoding(settings)
            ids, mask = self._prompt(input_ids, attention_mask, decoding)
            random = np.random.default_rng(None if seed is None else whole_number("seed", seed, least=0))
            with self._current() as graphs:
                for column in self._tokens(graphs, ids, mask, decoding, random):
                    columns.append(column.reshape(len(ids), -1))
                    if streamer is not None:
                        streamer.put(column.copy())
        finally:
            if streamer is not None:  # Or a reader in another thread would wait for ever.
                streamer.end()
        tokens, torch = np.concatenate(columns, 1), sys.modules.get("torch")
        return (
            torch.from_numpy(tokens).to(input_ids.device)
            if torch and isinstance(input_ids, torch.Tensor)
            else tokens
        )

    def __reduce__(self) -> Any:
        raise UsageError(
            "A Generator holds runtime sessions and cannot be pickled or copied. Save its model, and make a "
            "new Generator from that."
        )

    def _decoding(self, given: dict[str, Any]) -> Decoding:
        stored = self._stored.generation
        if self._model is not None and not stored and "eos_token_id" not in given:
            warnings.warn(
                "The model's end tokens are unknown, since no generation_config.json lies beside its file. "
                "Pass eos_token_id, or None for no end.",
                stacklevel=4,
            )
        return Decoding.of(stored, given)

    @contextlib.contextmanager
    def _current(self) -> Iterator[Graphs]:
        """A background run waits, so that the cache and the weights belong together."""
        if (model := self._model) is None:
            yield self._graphs
            return
        with model.core.lock:
            if self._revision != model.core.revision:
                graph = Graph.of_model(model, self._settings)
                self._graphs, self._revision = Graphs(graph, graph, self._graphs.encoder), model.core.revision
            yield self._graphs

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
                stream.append(chosen[rows])  # The filler may be no token of the model's.
