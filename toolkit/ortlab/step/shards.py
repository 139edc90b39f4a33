"""Runs a batch in pieces: a shard for each thread, and for texts, parts of like length.

The runtime shares out each node by itself, and many not at all: transposes, pads, the steps of a recurrent
layer. A thread that takes its samples through the whole graph never waits, and keeps them in its own cache.
"""

import copy
import functools
import math
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import Any, NamedTuple

import numpy as np

from ortlab.autodiff import costs, rules
from ortlab.autodiff.dims import Symbol
from ortlab.autodiff.emitting import needed
from ortlab.base import packing
from ortlab.base.errors import OutOfMemoryError
from ortlab.base.locking import Uninterrupted
from ortlab.graph.signature import Array
from ortlab.runtime import op_support, running
from ortlab.runtime.executable import Executable
from ortlab.runtime.threads import cores, hand_out
from ortlab.step.compiling import StepGraph
from ortlab.step.objective import Batch
from ortlab.step.padding import Texts
from ortlab.step.reducing import Piece, added, has_labels

# Multiply-adds of one shard's forward pass: in all, and for each weight, of which it has its own gradient.
LEAST_WORK, LEAST_WORK_PER_WEIGHT = 10_000_000, 100
_LEAST_PARTS_COST = 2  # A thread's texts must outweigh what a further part costs, by this factor.
_MOST_SHARDS = 8
_MOST_GRADIENTS = 2**27  # Numbers, in all shards together.
Plan = list[list[Piece]]  # For each thread, the pieces that it runs in turn.


class Bindings(NamedTuple):
    """How to run a step's graph. `bind` opens it with a number of threads.

    `gradients` are its buffers by output name. `scalars` names its loss, and its terms if there are several.
    """

    bind: Callable[[int], Any]
    gradients: dict[str, Array]
    scalars: list[str]
    target_names: list[str]


class Sharding:
    """Decides from shapes and the texts' lengths alone, so that a run repeats."""

    def __init__(self, graph: StepGraph, threads: int, bindings: Bindings) -> None:
        self._bindings, self._sharded = bindings, dict[int, Sharded]()
        model, gradients = graph.model, sum(tensor.size for tensor in graph.gradients)
        self.threads, self._inputs = threads, graph.inputs
        self._axes, self._apart = model.runnable().input_axes, model.runnable().apart
        self._nodes = needed(graph.g.nodes, [graph.loss])
        self._texts = Texts.of(model, graph.spec.terms, gradients)
        weights = sum(tensor.size for tensor in graph.weights)
        self._least = max(LEAST_WORK, LEAST_WORK_PER_WEIGHT * weights)
        self._most = min(_MOST_SHARDS, _MOST_GRADIENTS // max(gradients, 1))
        self._last: tuple[object, int, int] = (None, 0, 1)

    @classmethod
    def of(cls, graph: StepGraph, threads: int | None, bindings: Bindings) -> "Sharding | None":
        """None if the pieces' results cannot be proved to add up to the batch's."""
        # A statistic is moved by a BatchNorm that normalizes with those of the whole batch.
        if graph.reuse or graph.statistics or not graph.gradients:
            return None
        sharding, g = cls(graph, threads or cores(), bindings), graph.g
        if not (sharding._texts or (sharding._apart and sharding.threads > 1)):
            return None
        if op_support.foreign_operators(graph.model.runnable().skeleton) or not graph.separable:
            return None
        # Noise would depend on the number of threads, and a Loop's length on the shard.
        if any(
            node.op in rules.RANDOM or node.op == "Loop" or g.seed in node.reads for node in sharding._nodes
        ):
            return None
        return sharding

    def run(self, batch: Batch) -> tuple[float, list[float]] | None:
        """The loss and its terms; or None, if the batch must run whole."""
        if self._texts is None and self._last[2] == 1 and _shapes(batch) == self._last[0]:
            return None  # For a small model, any more than this would show in the step's time.
        try:
            if not (lanes := self._by_length(batch) or self._by_rows(batch)):
                return None
            lanes = [[each for each in lane if has_labels(each, each.denominators)] for lane in lanes]
            whole = added(each.denominators for lane in lanes for each in lane)
            plan = [[Piece.of(each, whole) for each in lane] for lane in lanes if lane]
            return self._in_shards(len(plan)).run(plan)
        except OutOfMemoryError:
            self._sharded = {}  # Its arena would keep all that the other shards had taken.
            raise

    def _in_shards(self, count: int) -> "Sharded":
        if count not in self._sharded:
            graph = self._bindings.bind(self.threads - count + 1)  # Each shard brings a thread of its own.
            made = Sharded(graph, self._bindings, count)
            self._sharded = dict(list(self._sharded.items())[-1:]) | {count: made}
        return self._sharded[count]

    def _by_length(self, batch: Batch) -> list[list[Batch]]:
        texts = self._texts
        if texts is None or (lengths := texts.lengths(batch, only_padded=self.threads == 1)) is None:
            return []
        worth = max(_LEAST_PARTS_COST * texts.part_cost, LEAST_WORK / texts.token_work)
        lanes = texts.parts(lengths, max(self._counts(min(len(lengths), int(lengths.sum() / worth)))))
        if not texts.confirmed(batch, lengths, self._in_shards(len(lanes)).loss_of):
            return []
        return [[texts.cut(batch, part) for part in lane] for lane in lanes]

    def _by_rows(self, batch: Batch) -> list[list[Batch]]:
        if (shapes := _shapes(batch)) != self._last[0]:
            self._last = shapes, *self._samples_and_shards(batch)
        _, samples, count = self._last
        lanes = []
        for at in range(count if count > 1 else 0):
            rows = slice(samples * at // count, samples * (at + 1) // count)
            feeds = {name: _rows(array, self._axes[name], rows) for name, array in batch.feeds.items()}
            lanes.append([Batch(feeds, batch.terms, batch.targets_of(rows), shares=batch.shares)])
        return lanes

    def _samples_and_shards(self, batch: Batch) -> tuple[int, int]:
        lengths = {
            array.shape[axis] for name, array in batch.feeds.items() if (axis := self._axes[name]) is not None
        }
        if not self._apart or lengths != {batch.samples}:
            return 0, 1
        given = {
            symbol: size
            for name, array in batch.feeds.items()
            for symbol, size in zip(self._inputs[name].shape or (), array.shape, strict=False)
            if isinstance(symbol, Symbol)
        }
        samples, work = lengths.pop(), sum(costs.multiply_adds(node, given) or 0 for node in self._nodes)
        counts = self._counts(min(samples, work // self._least))
        return samples, max(n for n in counts if samples % n == 0 or samples > 4 * n)

    def _counts(self, most: int) -> list[int]:
        """The numbers of shards that keep all threads busy, up to `most`. One is always among them."""
        return [count for count in range(1, max(min(self._most, most), 1) + 1) if self.threads % count == 0]


def _shapes(batch: Batch) -> list[tuple[int, ...]]:
    return [array.shape for array in batch.feeds.values()]


def _rows(array: Array, axis: int | None, rows: slice) -> Array:
    return array if axis is None else np.ascontiguousarray(array[(slice(None),) * axis + (rows,)])


class _Lane:
    """One thread's view of the graph. Its pieces add up to `gradients` times `factor`."""

    def __init__(self, graph: Executable, bindings: Bindings) -> None:
        self._target_names = bindings.target_names
        self.gradients, self.factor, self.losses = bindings.gradients, 1.0, list[list[float]]()
        self._scalars = {name: np.zeros((), np.float32) for name in bindings.scalars}
        self._graph = graph.writing_to(self.gradients | self._scalars)

    @functools.cached_property
    def _further(self) -> tuple[Executable, list[list[Array]]]:
        """For the pieces after the first: the graph on spare buffers, and those beside the lane's own."""
        spare = _like(self.gradients)
        pairs = packing.pieces(zip(self.gradients.values(), spare.values(), strict=True))
        return self._graph.writing_to(spare | self._scalars), pairs

    def run(self, pieces: Sequence[Piece]) -> None:
        self.losses, self.factor = [], pieces[0].factor
        for at, piece in enumerate(pieces):
            (self._further[0] if at else self._graph).run(piece.batch.named(self._target_names))
            if at:
                _add_up(self._further[1], [1, piece.factor / self.factor])
            loss, *parts = (each.item() for each in self._scalars.values())
            self.losses.append(piece.weighted(loss, parts or [loss]))


class Sharded:
    """One graph, run on several threads at once. The results are added up in a fixed order."""

    def __init__(self, graph: Executable, bindings: Bindings, count: int) -> None:
        gradients = [bindings.gradients, *(_like(bindings.gradients) for _ in range(1, count))]
        self._lanes = [_Lane(graph, bindings._replace(gradients=own)) for own in gradients]
        rows = zip(*(lane.gradients.values() for lane in self._lanes), strict=True)
        self._pieces = packing.shares(packing.pieces(rows), count)
        self._helping: list[Future[BaseException | None]] = []

    def loss_of(self, batch: Batch) -> float:
        self._lanes[0].run([Piece.of(batch, batch.denominators)])
        return self._lanes[0].losses[0][0]

    def run(self, plan: Plan) -> tuple[float, list[float]]:
        """The whole batch's loss and its terms."""
        lanes = list(zip(self._lanes, plan, strict=True))
        self._together([functools.partial(lane.run, pieces) for lane, pieces in lanes])
        factors = [lane.factor for lane in self._lanes]
        self._together([functools.partial(_add_up, pieces, factors) for pieces in self._pieces])
        loss, *parts = added(each for lane in self._lanes for each in lane.losses)
        return loss, parts

    def _together(self, jobs: Sequence[Callable[[], object]]) -> None:
        """If this thread's job fails or is interrupted, the others are ended."""
        abandoned, stoppers = threading.Event(), list[running.Stopper]()

        def help_with(job: Callable[[], object]) -> BaseException | None:
            stopper = running.own_stopper()
            stoppers.append(stopper)
            stopper.gives_up = abandoned.is_set
            try:
                job()
            except (OutOfMemoryError, running.Abandoned) as error:
                # Raised into the future, it would close a cycle that keeps the shards' memory.
                return copy.copy(error)
            finally:
                stopper.gives_up = bool
            return None

        try:
            with Uninterrupted():
                wait(self._helping)  # Left over only if a second interrupt cut the ending short.
                self._helping, own = hand_out([functools.partial(help_with, job) for job in jobs[1:]])
            for job in (jobs[0], *own):
                job()
        except BaseException:
            abandoned.set()
            for stopper in stoppers:
                stopper.end_run()
            raise
        finally:
            with Uninterrupted():
                wait(self._helping)
                helped, self._helping = self._helping, []
                failures = [failure for each in helped if (failure := each.exception() or each.result())]
        for failure in failures:
            raise failure


def _add_up(pieces: list[list[Array]], factors: list[float]) -> None:
    with np.errstate(all="ignore"):  # The step itself tests for what is not finite.
        for total, *others in pieces:
            for other, share in zip(others, factors[1:], strict=True):
                if not math.isclose(share, factors[0]):
                    other *= share / factors[0]
                total += other
            if factors[0] != 1:
                total *= factors[0]


def _like(buffers: dict[str, Array]) -> dict[str, Array]:
    return dict(
        zip(
            buffers,
            packing.packed([np.zeros(each.shape, np.float32) for each in buffers.values()]),
            strict=True,
        )
    )
