"""Text generation on ONNX files in Optimum's naming."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ortlab import files
from ortlab.arrays import numbers
from ortlab.errors import DataError, FileError, ModelError, listing, whole_number
from ortlab.graph.signature import Array, Port
from ortlab.inference.decoding import Decoding
from ortlab.inference.served import serve_file
from ortlab.runtime import api
from ortlab.runtime.devices import Device

PAST, PRESENT = "past_key_values.", "present."
_INT64 = np.dtype(np.int64)
# The graph for the prompt, and the one for each later token, in order of preference.
_DECODERS = [
    ("decoder_model_merged", "decoder_model_merged"),
    ("decoder_model", "decoder_with_past_model"),
    ("decoder_model", "decoder_model"),
    ("model", "model"),
]


class _Graph:
    def __init__(self, path: Path, settings: tuple[Any, ...]) -> None:
        self.name = path.name
        served = serve_file(path, settings)
        self.server, self.ports = served.server, {port.name: port for port in served.inputs}
        self.cached = [name for name in self.ports if name.startswith(PAST)]
        self._resident = frozenset(name for name in self.server.outputs if name != "logits")

    def run(self, known: dict[str, Any]) -> dict[str, Any]:
        if unknown := [name for name in self.ports if name not in known]:
            raise ModelError(
                f"'{self.name}' takes {listing(unknown)}, which generate does not know how to give."
            )
        feeds = {name: known[name] for name in self.ports}
        for name, given in feeds.items():
            if type(given) is np.ndarray:
                feeds[name] = np.ascontiguousarray(given, self.ports[name].numpy_type)
        return dict(zip(self.server.outputs, self.server.run(feeds, None, self._resident), strict=True))


class Generator:
    """Generates with a decoder-only or an encoder-decoder model. Safe from several threads.

    With `io_binding`, the attention cache stays in the runtime's own buffers from token to token.
    """

    def __init__(
        self,
        folder: files.PathLike,
        io_binding: bool = True,
        device: str = "cpu",
        *,
        threads: int | None = None,
    ) -> None:
        Device.named(device)
        settings = (
            bool(io_binding),
            device,
            api.thread_count(threads),
        )
        top = files.as_path(folder)
        choices = [
            (home, pair)
            for home in (top, top / "onnx")
            for pair in _DECODERS
            if all((home / f"{name}.onnx").is_file() for name in pair)
        ]
        if not choices:
            raise FileError(
                f"'{folder}' holds no model.onnx, decoder_model.onnx or decoder_model_merged.onnx."
            )
        home, (first, later) = choices[0]
        self._config = _read_json(top / "config.json")
        self._defaults = self._config | _read_json(top / "generation_config.json")
        self._first = _Graph(home / f"{first}.onnx", settings)
        self._later = self._first if later == first else _Graph(home / f"{later}.onnx", settings)
        if "logits" not in self._first.server.outputs:
            raise ModelError(f"'{self._first.name}' has no output 'logits', so it is no language model.")
        self._encoder = (
            _Graph(home / "encoder_model.onnx", settings)
            if "encoder_hidden_states" in self._first.ports
            else None
        )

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

        `streamer.put` gets the first tokens and then each new one, and `streamer.end` is called last.
        """
        settings.pop("token_type_ids", None)
        decoding = Decoding.of(self._defaults, settings)
        ids, mask = self._prompt(input_ids, attention_mask, decoding)
        random = np.random.default_rng(None if seed is None else whole_number("seed", seed, least=0))
        columns = []
        try:
            for column in self._tokens(ids, mask, decoding, random):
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
        if self._encoder is None and not mask[:, -1].all():
            raise DataError(
                "A decoder-only model needs its padding on the left: set tokenizer.padding_side = 'left'."
            )
        if (
            self._encoder is None
            and not mask.all()
            and "position_ids" not in self._first.ports
            and self._config.get("model_type") == "gpt2"
        ):
            raise DataError(
                "This file has no input position_ids, so padding would shift the positions. Export it again."
            )
        return ids, mask

    def _tokens(
        self, ids: Array, mask: Array, decoding: Decoding, random: np.random.Generator
    ) -> Iterator[Array]:
        known: dict[str, Any] = {}
        if self._encoder is not None:
            if decoding.decoder_start_token_id is None:
                raise ModelError(
                    "An encoder-decoder model needs decoder_start_token_id, from config.json or as an "
                    "argument."
                )
            states = self._encoder.run({"input_ids": ids, "attention_mask": mask})
            known = {"encoder_hidden_states": next(iter(states.values())), "encoder_attention_mask": mask}
            ids = np.full((len(ids), 1), decoding.decoder_start_token_id)
            mask = np.ones_like(ids)
        yield ids
        known |= {name: self._empty_cache(self._first.ports[name], len(ids)) for name in self._first.cached}
        ended, filler = (
            np.zeros(len(ids), bool),
            next(iter([*decoding.ends, 0])) if decoding.pad_token_id is None else decoding.pad_token_id,
        )
        for made in range(decoding.budget(ids.shape[1])):
            graph = self._later if made else self._first
            new = slice(-1, None) if made and graph.cached else slice(None)
            positions = np.maximum(mask.cumsum(1) - 1, 0)
            known |= {
                "input_ids": ids[:, new],
                "position_ids": positions[:, new],
                "use_cache_branch": np.array([made > 0]),
            }
            known |= {"attention_mask": mask, "decoder_attention_mask": mask}
            outputs = graph.run(known)
            for name, value in outputs.items():
                # The encoder's part never changes. A merged decoder later returns stand-ins for it.
                if name.startswith(PRESENT) and not (made and ".encoder." in name):
                    known[PAST + name.removeprefix(PRESENT)] = value
            tokens = np.where(ended, filler, decoding.choose(outputs["logits"][:, -1], ids, made, random))
            yield tokens
            ended |= np.isin(tokens, decoding.ends)
            if ended.all():
                return
            ids, mask = np.column_stack([ids, tokens]), np.column_stack([mask, np.ones_like(tokens)])

    def _empty_cache(self, port: Port, batch: int) -> Array:
        _, heads, _, width = port.shape if port.shape and len(port.shape) == 4 else (None,) * 4
        if not isinstance(heads, int) or not isinstance(width, int):
            raise ModelError(
                f"The input '{port.name}' must be declared as [batch, heads, length, width], with fixed "
                "heads and width."
            )
        return np.zeros((batch, heads, 0, width), port.numpy_type)


def _read_json(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {}
    with files.reading(path) as file:
        try:
            content = json.load(file)
        except (ValueError, RecursionError) as error:
            raise FileError(f"'{path}' is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise FileError(f"'{path}' must hold a JSON object.")
    return content
