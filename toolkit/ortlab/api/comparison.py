"""`ortlab.compare`."""

from __future__ import annotations

import itertools
import math
import statistics
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ortlab.api.loading import load
from ortlab.api.model import Model
from ortlab.api.predictor import Predictor
from ortlab.api.session import Session
from ortlab.base import tables
from ortlab.base.errors import UsageError
from ortlab.base.resource_errors import guarded
from ortlab.base.typing import Array, Data, ModelSource
from ortlab.data.encoder import Feeds
from ortlab.data.text import TextPreparation
from ortlab.inference import classification, input_batches
from ortlab.inference.forward import Forward
from ortlab.model import origin
from ortlab.pretrained import repository

if TYPE_CHECKING:
    from pandas import DataFrame

_BATCH = 16
_TIMED_SAMPLES, _TIMED_SECONDS = 8, 0.3  # For each model.
_NOTES = (
    "agreement: the share of the first model's answers, or of its outputs' variance, that a model keeps.",
    "latency: the median time of one prepared sample in a Predictor, on this machine's CPU.",
)


class ComparisonTable(Mapping[str, dict[str, float]]):
    """A read-only dict of each model's figures, from `ortlab.compare`. It shows as a table.

    The figures are `loss` and the metrics of `session.evaluate`, then `agreement`, `bytes` and
    `milliseconds`.
    """

    def __init__(self, rows: dict[str, dict[str, float]]) -> None:
        self._rows = rows

    def __getitem__(self, name: str) -> dict[str, float]:
        return dict(self._rows[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    def to_frame(self) -> DataFrame:
        """Give the figures as a table.

        Returns:
            A pandas DataFrame with a row for each model, whose name is the index.

        Example:
            >>> comparison = ortlab.compare({"small": ortlab.toys.mlp([2, 2])}, ortlab.toys.points("blobs"))
            >>> list(comparison.to_frame())
            ['loss', 'accuracy', 'agreement', 'bytes', 'milliseconds']
        """
        return tables.as_frame(list(self._rows.values())).set_axis(list(self._rows))

    def _cells(self) -> list[list[str]]:
        last = {"agreement": "agreement", "bytes": "file size", "milliseconds": "latency"}
        headings = {key: key for row in self._rows.values() for key in row if key not in last} | last
        cells = [[name, *(_text(key, row.get(key)) for key in headings)] for name, row in self._rows.items()]
        return [["model", *headings.values()], *cells]

    def __repr__(self) -> str:
        return tables.as_text(self._cells(), left=1)

    def _repr_html_(self) -> str:
        return tables.as_html(self._cells(), left=1, notes=_NOTES)


@guarded
def compare(models: Mapping[str, Model | ModelSource], data: Data) -> ComparisonTable:
    """Measure several models on the same data: how good, how alike, how large and how fast each is.

    Each prepares the data in its own way, and is judged by the loss that a `Session` would choose for it.
    Agreement is the share of samples, tokens or pixels that get the first model's class. For outputs that
    are no classes, it is R², with the first model's output as the truth. Latency is that of one sample.

    Args:
        models: By name, each a `Model` or what `ortlab.load` takes. None of them is changed.
        data: As for `session.evaluate`. Inputs with no target serve too, and give no loss or metric.

    Returns:
        A `ComparisonTable`. It shows as a table.

    Example:
        >>> model = ortlab.toys.mlp([2, 256, 256, 2])
        >>> found = ortlab.compare({"float": model, "int8": model.quantize()}, ortlab.toys.points("moons"))
        >>> found["int8"]["bytes"] < found["float"]["bytes"] / 3
        True
    """
    if not isinstance(models, Mapping) or not models:
        raise UsageError('compare takes a dict of models by name, such as {"float": model, "int8": twin}.')
    if isinstance(data, Iterator):
        raise UsageError(
            "compare reads the data several times, and an iterator ends after once. Pass a list."
        )
    entrants = [_Entrant(given) for given in models.values()]
    rows = [entrant.evaluate(data) for entrant in entrants]
    agreements, times = _agreements(entrants, data), _latencies(entrants)
    for row, entrant, agreement, milliseconds in zip(rows, entrants, agreements, times, strict=True):
        row |= {"agreement": agreement, "bytes": entrant.bytes, "milliseconds": milliseconds}
    return ComparisonTable(dict(zip(map(str, models), rows, strict=True)))


class _Entrant:
    """One of the models, and a predictor on its saved file, as it would be deployed."""

    def __init__(self, given: Model | ModelSource) -> None:
        self.model = given.copy() if isinstance(given, Model) else load(given)
        state = self.model.core
        self.forward, self.samples = Forward(state, None), list[Feeds]()
        self.scores = classification.Scores.of(state.contents, state.preprocessor)
        text = state.preprocessor.preparation
        # Otherwise a sample's answer would depend on its batch, and not be that of `classify`.
        shows_no_padding = isinstance(text, TextPreparation) and "attention_mask" not in text.inputs
        self.batch_size = 1 if shows_no_padding or self.scores.one_by_one else _BATCH
        self._is_causal = isinstance(text, TextPreparation) and text.causal
        self.classifies = bool(state.preprocessor.classes or self.scores.classes)
        with tempfile.TemporaryDirectory(prefix="ortlab-") as folder:
            self.model.save(Path(folder, "model.onnx"))
            self.predictor = Predictor(Path(folder, "model.onnx"))
            opened = origin.origin_of(state)
            path = opened.path if opened else Path(folder, "model.onnx")
            parts = [path, *(path.parent / name for name in repository.data_files(path))]
            self.bytes = sum(part.stat().st_size for part in parts)

    def evaluate(self, data: Data) -> dict[str, float]:
        if not self._is_causal and not input_batches.has_target(self.forward.encoder, data):
            self.classifies |= self.scores.output == "logits" or self.scores.form != "logits"
            return {}
        session = Session(self.model)
        if getattr(session.loss, "samples_meet", False):  # It ranks a batch, so all models need the same.
            return session.evaluate(data, _BATCH)
        results = session.evaluate(data, self.batch_size)
        self.classifies |= any(name.endswith("accuracy") for name in results)
        return results

    def answers(self, inputs: Any) -> Array:
        """A row for each sample, token or pixel: its classes, or else its values."""
        encoder = self.forward.encoder
        feeds = encoder.clean(inputs, any_length=True)
        if len(self.samples) < _TIMED_SAMPLES:
            rows = range(min(encoder.rows(feeds), _TIMED_SAMPLES))
            self.samples += [encoder.take(feeds, slice(row, row + 1)) for row in rows]
        values, own = self.scores.read(self.predictor(feeds))
        if (mask := feeds.get("attention_mask")) is not None and values.shape[:-1] == mask.shape:
            values = values[mask != 0]
        if not self.classifies or self.scores.hidden:
            return values.reshape(len(values), -1)
        by_class = np.moveaxis(values, 1, -1) if values.ndim > 3 else np.atleast_2d(values.T).T
        record = self.model.core.preprocessor
        return classification.decisions(by_class.reshape(-1, by_class.shape[-1]), self.scores, record, own)


def _agreements(entrants: list[_Entrant], data: Data) -> list[float]:
    first = entrants[0].forward
    batches: list[Iterator[Any]]
    if input_batches.is_stream(first.encoder, data):  # A loader may shuffle, so all read it together.
        batches = list(itertools.tee(first.batches(data) or (), len(entrants)))
    else:
        size = min(each.batch_size for each in entrants)
        batches = [input_batches.of_whole(each.forward.encoder, data, size) for each in entrants]
    errors, count, sums, squares = np.zeros(len(entrants)), 0, np.zeros(1), 0.0
    by_class = False
    for inputs in zip(*batches, strict=True):
        answers = [entrant.answers(own) for entrant, own in zip(entrants, inputs, strict=True)]
        truth, count = answers[0], count + len(answers[0])
        by_class = truth.dtype.kind != "f"
        for at, own in enumerate(answers):
            if own.shape != truth.shape or own.dtype.kind != truth.dtype.kind:
                errors[at] = math.nan
            else:
                errors[at] += (own != truth).any(1).sum() if by_class else np.square(own - truth).sum()
        if not by_class and sums.size in (1, truth.shape[1]):
            sums, squares = sums + truth.sum(0), squares + np.square(truth).sum()
    total = count if by_class else squares - np.square(sums).sum() / count
    return [1.0 if error == 0 else float(1 - error / total) if total > 0 else math.nan for error in errors]


def _latencies(entrants: list[_Entrant]) -> list[float]:
    """The models take turns, so that a change in the machine's load affects all alike."""
    times: list[list[float]] = [[] for _ in entrants]
    end = time.perf_counter() + _TIMED_SECONDS * len(entrants)
    while not times[0] or (time.perf_counter() < end and len(times[0]) < 200):
        for entrant, own in zip(entrants, times, strict=True):
            entrant.predictor(entrant.samples[0])  # The last model's idle threads may still be spinning.
            for sample in entrant.samples:
                started = time.perf_counter()
                entrant.predictor(sample)
                own.append(time.perf_counter() - started)
    return [1000 * statistics.median(own) for own in times]


def _text(key: str, value: float | None) -> str:
    if value is None or math.isnan(value):
        return ""
    if key == "bytes":
        return tables.bytes_text(value)
    return f"{value:.3g} ms" if key == "milliseconds" else f"{value:.4f}"
