"""Runs a language model's graphs token by token, and keeps the attention cache in between."""

import copy
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from onnx import ModelProto

from ortlab.analysis.padding import hides_tokens
from ortlab.base.errors import ModelError, listing
from ortlab.data.language import PAST, PRESENT, empty_cache
from ortlab.graph import reading
from ortlab.graph.index import GraphIndex
from ortlab.graph.signature import Array
from ortlab.inference.served import Served, serve_file, serve_model
from ortlab.model.contents import Contents
from ortlab.model.state import ModelState


class Graph:
    """`masks` are the inputs with which it can hide any token. `metadata` is its model without the nodes."""

    def __init__(self, name: str, served: Served, skeleton: ModelProto) -> None:
        self.name, self._server, self.weights = name, served.server, served.weights
        self.ports, self.outputs = {port.name: port for port in served.inputs}, served.server.outputs
        self.cached = [name for name in self.ports if name.startswith(PAST)]
        self.one_row = served.only_batch == 1
        self.metadata, uses = (
            ModelProto(metadata_props=skeleton.metadata_props),
            GraphIndex.of_model(skeleton),
        )
        self.masks = {name for name in self.ports if name.endswith("_mask") and hides_tokens(uses, name)}
        self._resident = frozenset(name for name in self.outputs if name != "logits")

    @classmethod
    def of_file(cls, path: Path, settings: tuple[Any, ...]) -> "Graph":
        opened = reading.read(path)
        try:
            return cls(path.name, serve_file(opened, path, settings), opened.skeleton)
        except ModelError:  # Too new for the runtime as it is. A real fault comes up again.
            return cls.of_model(ModelState(Contents.of(opened), ()), settings, path.name)

    @classmethod
    def of_model(cls, model: ModelState, settings: tuple[Any, ...], name: str = "The model") -> "Graph":
        return cls(name, serve_model(model, settings), model.contents.without_weights)

    def placed(self) -> "Graph":
        """The same graph with the current weights on its device, so that they are not sent for each token."""
        twin = copy.copy(self)
        twin.weights = self._server.placed(self.weights)
        return twin

    def run(self, known: dict[str, Any]) -> dict[str, Any]:
        if unknown := [name for name in self.ports if name not in known]:
            raise ModelError(
                f"'{self.name}' takes {listing(unknown)}, which generate does not know how to give."
            )
        feeds = {name: known[name] for name in self.ports}
        for name, given in feeds.items():
            if type(given) is np.ndarray:
                feeds[name] = np.asarray(given, self.ports[name].numpy_type, order="C")
        results = self._server.call(self.weights | feeds, None, self._resident)
        return dict(zip(self.outputs, results, strict=True))


class Graphs(NamedTuple):
    """The one for the prompt, the one for each later token, and the encoder if there is any.

    `revision` is that of the model which they were made from. It is kept here, so that one assignment
    changes both, and an interrupt cannot come between.
    """

    first: Graph
    later: Graph
    encoder: Graph | None
    revision: int

    def placed(self) -> "Graphs":
        first, encoder = self.first.placed(), self.encoder and self.encoder.placed()
        return Graphs(
            first, first if self.later is self.first else self.later.placed(), encoder, self.revision
        )

    @property
    def take_padding(self) -> bool:
        """Whether a padded row is sure to give what it gives alone."""
        decoders = (self.first, self.later)
        if self.encoder is not None:
            crossing = all("encoder_attention_mask" in graph.masks for graph in decoders)
            return crossing and "attention_mask" in self.encoder.masks
        return all("attention_mask" in graph.masks and "position_ids" in graph.ports for graph in decoders)


class Stream:
    """Rows that run together. With an encoder, `ids` is its input, and the decoder begins with `start`."""

    def __init__(self, graphs: Graphs, ids: Array, mask: Array, start: int | None) -> None:
        self._graphs, first = graphs, graphs.first
        self._known: dict[str, Any] = {
            name: empty_cache(first.ports[name], len(ids)) for name in first.cached
        }
        if graphs.encoder is not None:
            states = graphs.encoder.run({"input_ids": ids, "attention_mask": mask})
            self._known |= {
                "encoder_hidden_states": next(iter(states.values())),
                "encoder_attention_mask": mask,
            }
            ids, mask = np.full((len(ids), 1), start), np.ones((len(ids), 1), np.int64)
        self._ids, self._mask, self._begun = ids, mask, False

    def append(self, tokens: Array) -> None:
        self._ids = np.column_stack([self._ids, tokens])
        self._mask, self._begun = np.column_stack([self._mask, np.ones_like(tokens)]), True

    def logits(self) -> Array:
        """For each row's next token."""
        graph, mask = self._graphs.later if self._begun else self._graphs.first, self._mask
        new = slice(-1, None) if self._begun and graph.cached else slice(None)
        self._known |= {
            "input_ids": self._ids[:, new],
            "position_ids": np.maximum(mask.cumsum(1) - 1, 0)[:, new],
            "cache_position": np.arange(mask.shape[1])[new],
            "attention_mask": mask,
            "decoder_attention_mask": mask,
            "use_cache_branch": np.array([self._begun]),
            "num_logits_to_keep": np.array(1),
        }
        outputs = graph.run(self._known)
        for name, value in outputs.items():
            # The encoder's part never changes. A merged decoder later returns stand-ins for it.
            if name.startswith(PRESENT) and not (self._begun and ".encoder." in name):
                self._known[PAST + name.removeprefix(PRESENT)] = value
        if outputs["logits"].ndim != 3:
            raise ModelError(f"The logits of '{graph.name}' are not [batch, length, tokens].")
        return np.asarray(outputs["logits"][:, -1])


def streams(graphs: Graphs, ids: Array, mask: Array, start: int | None) -> list[tuple[Array, Stream]]:
    """Each with its rows. Where padding is unsafe it is cut out, and rows of one length run together."""
    alone = any(graph.one_row for graph in (graphs.first, graphs.later, graphs.encoder) if graph)
    if graphs.take_padding and not alone:
        return [(np.arange(len(ids)), Stream(graphs, ids, mask, start))]
    keys, found = np.arange(len(ids)) if alone else mask.sum(1), []
    for key in np.unique(keys):
        rows = np.flatnonzero(keys == key)
        tokens = ids[rows][mask[rows] == 1].reshape(len(rows), -1)
        found.append((rows, Stream(graphs, tokens, np.ones_like(tokens), start)))
    return found
