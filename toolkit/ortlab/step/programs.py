"""Compiled steps, bound to their buffers and ready to run."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ortlab.autodiff.values import Value
from ortlab.base import heap
from ortlab.graph.signature import Array
from ortlab.runtime.devices import CPU
from ortlab.runtime.executable import Executable, Seed
from ortlab.step import formulas
from ortlab.step.compiling import NothingToReuse, StepGraph
from ortlab.step.feature_cache import FeatureCache
from ortlab.step.halves import Halves
from ortlab.step.memory import HostMemory, Memory
from ortlab.step.objective import Batch
from ortlab.step.padding import beats_feature_cache
from ortlab.step.shards import Bindings, Sharding

_LARGE = 2**24  # Bytes.


def numbered(items: Sequence[Any]) -> dict[str, Any]:
    """Names for a graph's outputs."""
    return {f"ortlab~result{at}": item for at, item in enumerate(items)}


class TrainingProgram:
    """Forward and backward in one run. It writes only to its own buffers, so a bad step can be dropped."""

    def __init__(
        self, graph: StepGraph, threads: int | None, memory: Memory | None = None, profiled: bool = False
    ) -> None:
        if graph.reuse and beats_feature_cache(graph):
            raise NothingToReuse
        memory = memory or HostMemory(graph.model)
        self._names = [value.name for value in graph.targets]
        self.tensors, self.changes = list(graph.gradients), [*graph.gradients, *graph.statistics]
        self.gradients = dict(zip([t.name for t in self.tensors], memory.zeros(self.tensors), strict=True))
        self.statistics = dict(zip(graph.statistics, memory.zeros(list(graph.statistics)), strict=True))
        self.spec = graph.spec
        self.needs_cross_check = memory.device != CPU
        # Integer weights are part of the graph, which is copied several times on its way into the runtime.
        self._leaves_garbage = graph.model.contents.without_floats.ByteSize() > _LARGE
        values: list[Value] = [*graph.gradients.values(), *graph.statistics.values()]
        buffers = [*self.gradients.values(), *self.statistics.values()]
        # On a device the graph sums the squares itself, so that only those sums come back.
        self._squares = np.zeros(len(values), np.float32)
        self._measure = memory.measure(list(self.gradients.values()), list(self.statistics.values()))
        if self._measure is None and values:
            with graph.g.tracked(False):
                values, buffers = [*values, formulas.squares(graph.g, values)], [*buffers, self._squares]
        scalars = [graph.loss] if graph.parts == [graph.loss] else [graph.loss, *graph.parts]
        self._scalars = [np.zeros((), np.float32) for _ in scalars]
        buffers += self._scalars
        self._buffers = numbered(buffers)
        outputs, weights = numbered([*values, *scalars]), memory.weights(graph.weights)
        self._bind = functools.partial(
            graph.bind, outputs, self._buffers, weights=weights, device=memory.device, profiled=profiled
        )
        self._threads, self._sharding = threads, None
        if memory.device == CPU and not profiled and not self._leaves_garbage:
            names = list(self._buffers)
            gradients = dict(zip(names, self.gradients.values(), strict=False))
            bindings = Bindings(self._bind, gradients, names[-len(scalars) :], self._names)
            self._sharding = Sharding.of(graph, threads, bindings)
        if self._sharding is None:  # Nothing else will be bound, so the builder can go.
            self.bound = self._bind(threads)
            del self._bind

    @functools.cached_property
    def bound(self) -> Executable | Halves | FeatureCache:
        return self._bind(self._threads)

    def run(self, batch: Batch, seed: Seed = (0, 0)) -> tuple[float, list[float]]:
        """The loss and its parts."""
        if self._sharding and (result := self._sharding.run(batch)):
            return result
        self.bound.run(batch.named(self._names), seed)
        if self._leaves_garbage:
            self._leaves_garbage = False
            heap.release()
        scalars = [each.item() for each in self._scalars]
        return scalars[0], scalars[1:] or scalars

    def reported_norms(self) -> dict[str, float]:
        """On a device: each gradient's norm in the last run."""
        return dict(zip(self.gradients, map(math.sqrt, self._squares.tolist()), strict=False))

    def norm(self) -> float:
        """Of all gradients together. It is NaN or infinite if any gradient or statistic is."""
        if self._measure is not None:
            return self._measure()
        squares, count = self._squares.tolist(), len(self.gradients)
        return math.sqrt(sum(squares[:count]) + 0 * sum(squares[count:]))


class Evaluated(NamedTuple):
    """`parts` and `outputs` are by term. `sample_losses` is None unless the spec asks."""

    loss: float
    parts: list[float]
    outputs: list[list[Array]]
    sample_losses: Array | None


class EvalProgram:
    def __init__(self, graph: StepGraph, threads: int | None, memory: Memory | None = None) -> None:
        memory = memory or HostMemory(graph.model)
        self._names, self.spec = [value.name for value in graph.targets], graph.spec
        scores = [graph.scores(head.name) for term in graph.spec.terms for head in term.heads]
        each = graph.sample_losses() if graph.spec.by_sample else None
        outputs = numbered([graph.loss, *graph.parts, *scores, *filter(None, [each])])
        self._bound = graph.bind(outputs, {}, threads, memory.weights(graph.weights), memory.device)

    def run(self, batch: Batch) -> Evaluated:
        results = iter(self._bound.run(batch.named(self._names)).values())
        loss, parts = float(next(results)), [float(next(results)) for _ in batch.terms]
        outputs = [[next(results) for _ in term.heads] for term in batch.terms]
        return Evaluated(loss, parts, outputs, next(results, None))
