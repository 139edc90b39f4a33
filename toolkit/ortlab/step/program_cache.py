"""A session's compiled programs, by what they were compiled from."""

import math
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ortlab.autodiff import dims
from ortlab.base.errors import DataError
from ortlab.data.encoder import Feeds
from ortlab.model import kernel_check
from ortlab.model.state import ModelState
from ortlab.step.compiling import NothingToReuse, StepGraph, StepSpec
from ortlab.step.feature_cache import FeatureCache, Reuse
from ortlab.step.memory import Memory
from ortlab.step.objective import Batch
from ortlab.step.programs import EvalProgram, TrainingProgram

_MOST = 4  # Of each kind. Steps may alternate between heads, and each program has gradients of its own.
# Bytes, for the programs of other sets of trainable weights, which make a toggle back quick.
DORMANT_BUDGET = {"cpu": 2**30, "gpu": 2**28}


class _Entry(NamedTuple):
    """`program` is None where a feature cache was asked for and would not pay. `size` is in bytes."""

    program: Any
    size: int = 0


class ProgramCache:
    """Its tables are replaced and never changed, so an interrupt finds them whole. The latest is last."""

    def __init__(self, model: ModelState, memory: Memory, threads: int | None) -> None:
        self._model, self._memory, self._threads = model, memory, threads
        self._training: dict[StepSpec, _Entry] = {}
        self._evaluation: dict[StepSpec, _Entry] = {}
        self._on_host = memory.device.kind == "cpu"
        self._last: tuple[object, TrainingProgram] | None = None

    def training(self, batch: Batch, learning: frozenset[str]) -> TrainingProgram:
        """It has a feature cache if the batch allows one, and if that pays."""
        reuse, forms = batch.reuse if self._on_host else None, batch.forms
        for form in forms:
            if form.by_place:
                _check_places(batch)
        # Most steps are like the last. Comparing with that is quicker than making a spec and hashing it.
        asked = self._model.revision, batch.terms, forms, learning, reuse and reuse.key
        if self._last is not None and asked == self._last[0]:
            return self._last[1]
        self._last = None
        spec = self._spec(batch, learning, reuse, training=True)._replace(shares=True)
        entry = self._training.get(spec)
        self._training = self._beside(spec, self._training)  # This frees memory before more is taken.
        entry = entry or self._build(TrainingProgram, spec, reuse, batch.feeds)
        self._training = {**self._training, spec: entry}
        program: TrainingProgram = entry.program or self.training(batch._replace(reuse=None), learning)
        self._last = asked, program
        return program

    def evaluation(self, batch: Batch, by_sample: bool = False) -> EvalProgram:
        reuse = batch.reuse if self._on_host else None
        spec = self._spec(batch, frozenset(), reuse, training=False)._replace(by_sample=by_sample)
        if spec not in self._evaluation:
            self._evaluation = self._beside(spec, self._evaluation)
            self._evaluation = {**self._evaluation, spec: self._build(EvalProgram, spec, reuse, batch.feeds)}
        program: EvalProgram | None = self._evaluation[spec].program
        return program or self.evaluation(batch._replace(reuse=None), by_sample)

    def _spec(self, batch: Batch, learning: frozenset[str], reuse: Reuse | None, training: bool) -> StepSpec:
        model, target = self._model, self._memory.device.target
        cache = reuse and (reuse.key, model.trainable)
        return StepSpec(model.revision, batch.terms, batch.forms, learning, training, target, True, cache)

    def _beside(self, spec: StepSpec, entries: dict[StepSpec, _Entry]) -> dict[StepSpec, _Entry]:
        """The other entries that are worth keeping, now that `spec` is wanted."""
        kept, room = list[tuple[StepSpec, _Entry]](), DORMANT_BUDGET["cpu" if self._on_host else "gpu"]
        for other, entry in reversed(entries.items()):
            if other == spec or other.revision != spec.revision:
                continue
            if other.learning != spec.learning:
                if entry.size > room:
                    continue
                room -= entry.size
                if other.cache and entry.program and isinstance(entry.program.bound, FeatureCache):
                    entry.program.bound.before_change(self._model.contents.tensors)  # Drops its features.
            elif spec.cache and other.cache and other.cache != spec.cache:
                continue  # Its features are another data set's, or another part's.
            if sum(each.program is not None for _, each in kept) < _MOST - 1 and len(kept) < 2 * _MOST:
                kept.append((other, entry))
        return dict(reversed(kept))

    def _build(self, kind: Callable[..., Any], spec: StepSpec, reuse: Reuse | None, feeds: Feeds) -> _Entry:
        model = self._model
        if reuse and model.trainable.issuperset(t.name for t in model.contents.tensors if t.kind == "weight"):
            return _Entry(None)
        kernel_check.check(model, feeds, self._threads)
        try:
            graph = StepGraph(model, spec, reuse)
            return _Entry(kind(graph, self._threads, self._memory), _size_of(graph, feeds))
        except NothingToReuse:
            return _Entry(None)


def _size_of(graph: StepGraph, feeds: Feeds) -> int:
    """Roughly what a program holds on to after a run: gradients, integer weights, and the runtime's arena."""
    given = {
        symbol: size
        for name, value in graph.inputs.items()
        for symbol, size in zip(value.shape or (), getattr(feeds[name], "shape", ()), strict=False)
        if isinstance(symbol, dims.Symbol)
    }
    shapes = [shape and [dims.evaluate(size, given) for size in shape] for shape in graph.kept_shapes()]
    known = [math.prod(shape) for shape in shapes if shape is not None and None not in shape]  # type: ignore[arg-type]
    activations = len(shapes) * statistics.fmean(known or [0])
    gradients = sum(tensor.size for tensor in graph.gradients)
    return int(4 * (activations + 2 * gradients) + graph.model.contents.without_floats.ByteSize())


def _check_places(batch: Batch) -> None:
    if batch.rows is not None and not np.array_equal(batch.rows, np.arange(len(batch.rows))):
        raise DataError(
            "The loss's weight has a factor for each row of a batch, but fit shuffles the rows and cuts them "
            "into batches. Put the factors into the data, where they stay with their rows: "
            "fit({'x': x, 'labels': y, 'sample_weight': weights}), with your model's input name for 'x'."
        )
