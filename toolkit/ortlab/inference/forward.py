"""Runs the user's own graph on a model's current weights."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ortlab.autodiff import dims
from ortlab.data.datasets import Collator, is_dataset, open_dataset
from ortlab.data.encoder import LABEL_KEYS, Encoder, Feeds
from ortlab.data.items import WEIGHT_KEY, Wanted, gives_batches, inputs_of_batch, split_pair
from ortlab.data.loader import Loader
from ortlab.data.roles import Roles
from ortlab.data.whole import ArrayInputs, WholeData, open_inputs
from ortlab.graph.signature import FLOATS, Port
from ortlab.inference.joining import in_pieces, joined
from ortlab.model.runnable import inference_graph
from ortlab.model.state import ModelState
from ortlab.runtime.executable import Executable

_LARGEST = 2**22  # Elements that the largest tensor of one run of `predict` should have at most.
_UNKNOWN_ROWS = 64  # Of one run, where the size of some tensor shows only when it runs.


def encoder_for(model: ModelState) -> Encoder:
    runnable = model.runnable()
    roles = Roles.of(model.contents.uses, (port.name for port in runnable.inputs))
    return Encoder(runnable.inputs, runnable.only_batch, True, runnable.input_axes, model.preprocessor, roles)


class Forward:
    def __init__(self, model: ModelState, threads: int | None) -> None:
        self.encoder = encoder_for(model)
        self.output_axes = model.runnable().output_axes
        self._model, self._threads = model, threads
        self._built: tuple[int, Executable] | None = None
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
        inputs = self._without_labels(inputs)
        with self._model.lock:  # One set of weights for all batches, also during a background run.
            batches = self.batches(inputs)
            parts = [self._predict(inputs)] if batches is None else list(map(self._predict, batches))
            if batches is None or (len(parts) == 1 and self.encoder.is_raw(inputs)):
                (outputs,) = parts
            else:
                self._model.runnable().require_axes()
                outputs = joined(parts, self.output_axes)
        return next(iter(outputs.values())) if len(outputs) == 1 else outputs

    def _predict(self, inputs: Any) -> dict[str, Any]:
        encoder, runnable = self.encoder, self._model.runnable()
        few = type(inputs) is np.ndarray and inputs.size <= _LARGEST // 1024  # Not worth sizing.
        if not encoder.only_batch and (few or not runnable.apart or None in self.output_axes.values()):
            return self._in_file_types(encoder.clean(inputs))
        whole = ArrayInputs(encoder, inputs)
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

    def _rows_of_one_run(self, whole: ArrayInputs) -> int:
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

    def _without_labels(self, inputs: Any) -> Any:
        if type(inputs) is np.ndarray or not isinstance(inputs, Mapping):
            return inputs
        spare = not inputs.keys().isdisjoint(("input_ids", WEIGHT_KEY, *LABEL_KEYS))
        raw = any(map(self.encoder.is_raw, inputs.values()))
        return split_pair(inputs, None, self.encoder, Wanted()).inputs if spare or raw else inputs

    def batches(self, given: Any) -> Iterator[Any] | None:
        """The inputs of each batch of raw samples, a data set or a loader. None for other inputs."""
        encoder = self.encoder
        if type(given) is np.ndarray and given.dtype.kind not in "OUST":
            return None
        if is_dataset(given):
            collator = Collator(encoder, Wanted(), self.run)
            loader = Loader(open_dataset(given), is_batch=collator.is_batch)
        elif encoder.is_raw(given):
            return (raw.content.inputs for raw in Loader(WholeData(open_inputs(encoder, given), [])).whole())
        elif gives_batches(given, encoder):
            loader = Loader(given, None)
        else:
            return None
        return (
            self._without_labels(inputs_of_batch(raw.content[0], encoder, f"batch {number}"))
            if raw.ready
            else collator.collate(raw.content).inputs
            for number, raw in enumerate(loader.whole(), 1)
        )
