"""Runs the user's own graph on a model's current weights."""

from typing import Any

import numpy as np

from ortlab.errors import DataError
from ortlab.graph.signature import FLOATS, Port
from ortlab.inference.feeds import Feeds, Signature
from ortlab.model.model import Model
from ortlab.model.runnable import inference_graph
from ortlab.runtime.bound import BoundGraph


class Forward:
    def __init__(self, model: Model, threads: int | None) -> None:
        self.signature = Signature(model._to_run())
        self._model, self._threads = model, threads
        self._built: tuple[int, BoundGraph] | None = None
        ports = map(Port.of, model._contents.skeleton.graph.output)
        self._float_types = {port.name: port.numpy_type for port in ports if port.dtype in FLOATS}

    def run(self, feeds: Feeds) -> dict[str, Any]:
        """Every output by name, for one batch that the graph takes."""
        model = self._model
        with model._lock:
            if self._built is None or self._built[0] != model._revision:
                self._built = (
                    model._revision,
                    inference_graph(model._to_run().skeleton, model._contents, self._threads),
                )
            return self._built[1].run(feeds)

    def predict(self, inputs: Any) -> Any:
        size = self.signature.only_batch
        feeds = self.signature.clean(inputs, any_length=size is not None)
        fits = size is None or self.signature.rows(feeds) == size
        outputs = self.run(feeds) if fits or size is None else self._in_batches(feeds, size)
        outputs |= {
            name: outputs[name].astype(dtype, copy=False) for name, dtype in self._float_types.items()
        }
        return next(iter(outputs.values())) if len(outputs) == 1 else outputs

    def _in_batches(self, feeds: Feeds, size: int) -> dict[str, Any]:
        """Fills a last short batch by repeating its last row, and drops those results."""
        count = self.signature.rows(feeds)
        with self._model._lock:
            parts = [
                self.run(self.signature.take(feeds, np.minimum(np.arange(at, at + size), count - 1)))
                for at in range(0, count, size)
            ]
        for name, first in parts[0].items():
            if np.shape(first)[:1] != (size,):
                raise DataError(
                    f"This graph takes batches of {size} only, and its output '{name}' has no row for each "
                    f"sample. Give it {size} rows, not {count}."
                )
        return {name: np.concatenate([part[name] for part in parts])[:count] for name in parts[0]}
