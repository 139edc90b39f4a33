"""Runs the user's own graph on a model's current weights."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ortlab.data.feeds import Feeds, Signature
from ortlab.errors import DataError
from ortlab.graph.signature import FLOATS, Port
from ortlab.model.model import Model
from ortlab.model.runnable import inference_graph
from ortlab.runtime.bound import BoundGraph


class Forward:
    def __init__(self, model: Model, threads: int | None) -> None:
        self.signature = Signature(model.core.runnable().inputs, model.core.runnable().only_batch)
        self._model, self._threads = model, threads
        self._built: tuple[int, BoundGraph] | None = None
        ports = map(Port.of, model.core.contents.without_weights.graph.output)
        self._float_types = {port.name: port.numpy_type for port in ports if port.dtype in FLOATS}

    def run(self, feeds: Feeds) -> dict[str, Any]:
        """Every output by name, for one batch that the graph takes."""
        model = self._model
        with model.core.lock:
            if self._built is None or self._built[0] != model.core.revision:
                self._built = (
                    model.core.revision,
                    inference_graph(model.core.runnable().skeleton, model.core.contents, self._threads),
                )
            return self._built[1].run(feeds)

    def predict(self, inputs: Any) -> Any:
        size = self.signature.only_batch
        feeds = self.signature.clean(inputs, any_length=size is not None)
        with self._model.core.lock:
            fits = size in (None, self.signature.rows(feeds))
            outputs = self.run(feeds) if fits else in_batches(self.run, self.signature, feeds)
        outputs |= {
            name: outputs[name].astype(dtype, copy=False) for name, dtype in self._float_types.items()
        }
        return next(iter(outputs.values())) if len(outputs) == 1 else outputs


def in_batches(run: Callable[[Feeds], dict[str, Any]], signature: Signature, feeds: Feeds) -> dict[str, Any]:
    """For a graph with one batch size. A last short batch is filled with repeats, whose results go."""
    count, size = signature.rows(feeds), signature.only_batch or 1
    parts = [
        run(signature.take(feeds, np.minimum(np.arange(at, at + size), count - 1)))
        for at in range(0, count, size)
    ]
    if not parts or any(np.shape(first)[:1] != (size,) for first in parts[0].values()):
        raise DataError(
            f"This graph takes batches of {size} only, and its outputs cannot be joined. Give it {size} "
            f"rows, not {count}."
        )
    return {name: np.concatenate([part[name] for part in parts])[:count] for name in parts[0]}
