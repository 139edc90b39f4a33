"""Runs the user's own graph on a model's current weights."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from ortlab.autodiff import dims
from ortlab.base.errors import DataError
from ortlab.data.datasets import Samples, is_dataset
from ortlab.data.encoder import LABEL_KEYS, Encoder, Feeds
from ortlab.data.items import split_item, split_labels
from ortlab.data.whole import WholeInputs
from ortlab.graph.signature import FLOATS, Port
from ortlab.inference.joining import in_pieces, joined
from ortlab.model.runnable import inference_graph
from ortlab.model.state import ModelState
from ortlab.runtime.bound import BoundGraph

DEFAULT_BATCH = 32
_LARGEST = 2**22  # Elements that the largest tensor of one run of `predict` should have at most.
_UNKNOWN_ROWS = 64  # Of one run, where the size of some tensor shows only when it runs.


class Forward:
    def __init__(self, model: ModelState, threads: int | None) -> None:
        self.encoder = self.signature = Encoder.of(model)
        self.output_axes = model.runnable().output_axes
        self._model, self._threads = model, threads
        self._built: tuple[int, BoundGraph] | None = None
        ports = map(Port.of, model.contents.without_weights.graph.output)
        self._float_types = {port.name: port.numpy_type for port in ports if port.dtype in FLOATS}
        self._limit: tuple[Any, int] = None, 1  # The shapes of a sample, and the rows of one run for them.

    def run(self, feeds: Feeds) -> dict[str, Any]:
        """Every output by name, for one batch that the graph takes."""
        model = self._model
        with model.lock:
            if self._built is None or self._built[0] != model.revision:
                self._built = (
                    model.revision,
                    inference_graph(model.runnable().skeleton, model.contents, self._threads),
                )
            return self._built[1].run(feeds)

    def predict(self, inputs: Any) -> Any:
        with self._model.lock:  # One set of weights for all batches, also during a background run.
            if (batches := self._batches(inputs)) is None:
                outputs = self._predict(inputs)
            else:
                self._model.runnable().require_axes()
                outputs = joined(list(map(self._predict, batches)), self.output_axes)
        return next(iter(outputs.values())) if len(outputs) == 1 else outputs

    def _predict(self, inputs: Any) -> dict[str, Any]:
        encoder, runnable = self.encoder, self._model.runnable()
        if isinstance(inputs, Mapping) and (
            "input_ids" in inputs or not inputs.keys().isdisjoint(LABEL_KEYS)
        ):
            inputs, _ = split_labels(inputs, encoder, ())
        few = type(inputs) is np.ndarray and inputs.size <= _LARGEST // 1024  # Not worth sizing.
        if not encoder.only_batch and (few or not runnable.apart or None in self.output_axes.values()):
            return self._in_file_types(encoder.clean(inputs))
        whole = WholeInputs(encoder, inputs)
        size = encoder.only_batch or self._rows_of_one_run(whole)
        if whole.rows == size or (whole.rows < size and not encoder.only_batch):
            return self._in_file_types(whole.take(slice(0, size)))
        runnable.require_axes()
        fill = bool(encoder.only_batch)
        return in_pieces(
            lambda rows: self._in_file_types(whole.take(rows)), whole.rows, size, fill, self.output_axes
        )

    def _in_file_types(self, feeds: Feeds) -> dict[str, Any]:
        outputs = self.run(feeds)
        return outputs | {
            name: outputs[name].astype(dtype, copy=False) for name, dtype in self._float_types.items()
        }

    def _rows_of_one_run(self, whole: WholeInputs) -> int:
        """From the proved shapes, and not from a clock, so that the same call gives the same bits."""
        if whole.rows == 1:
            return 1
        shapes = {name: getattr(array, "shape", ()) for name, array in whole.take(slice(0, 1)).items()}
        if shapes != self._limit[0]:
            contents = self._model.contents
            types = {
                name: kind.shape for name, kind in contents.types.items() if name in contents.uses.from_inputs
            }
            given = {
                symbol: size
                for name, shape in shapes.items()
                for symbol, size in zip(types.get(name) or (), shape, strict=False)
                if isinstance(symbol, dims.Symbol)
            }
            sizes = [
                [None if size is None else dims.evaluate(size, given) for size in shape]
                for shape in types.values()
                if shape is not None
            ]
            known = [math.prod(filter(None, shape)) for shape in (*sizes, *shapes.values())]
            rows = max(_LARGEST // max(known, default=1), 1)
            certain = len(sizes) == len(types) > 0 and not any(None in shape for shape in sizes)
            self._limit = shapes, rows if certain else min(max(rows // 32, 1), _UNKNOWN_ROWS)
        return self._limit[1]

    def _batches(self, given: Any) -> Iterator[Any] | None:
        """The inputs of each batch of a loader or a data set. None if `given` is inputs itself."""
        if type(given) is np.ndarray:
            return None
        if is_dataset(given):
            return self._cut(Samples(self, given, ()))
        if not isinstance(given, Iterable) or isinstance(given, Mapping | tuple | str | bytes):
            return None
        if hasattr(given, "shape") or isinstance(given, range):
            return None
        if isinstance(given, list) and not (given and self._is_batch(given[0])):
            return None
        return map(self._inputs_of, given, itertools.count(1))

    def _cut(self, samples: Samples) -> Iterator[Any]:
        for group in samples.groups(DEFAULT_BATCH):
            if samples.is_batch(group[0]):
                yield from map(self._inputs_of, group, itertools.count(1))
            else:
                yield samples.collate(group)[0]

    def _inputs_of(self, item: Any, number: int) -> Any:
        return item if hasattr(item, "shape") else split_item(item, self.encoder, (), f"batch {number}")[0]

    def _is_batch(self, item: Any) -> bool:
        """For the first item of a list, which could also be a row, or one of several inputs."""
        ports = list(self.encoder.ports.values())
        if not all(port.dtype for port in ports) or (hasattr(item, "shape") and len(ports) != 1):
            return False
        if isinstance(item, Mapping):
            return True
        try:
            first = next(iter(self.encoder.by_name(self._inputs_of(item, 1)).values()), None)
        except DataError:
            return False
        shape = getattr(first, "shape", None)
        return shape is not None and ports[0].shape is not None and len(shape) == len(ports[0].shape)
