"""Gives each thread its own samples of a batch.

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
from ortlab.losses.base import INT64, Loss, Target
from ortlab.losses.classification import BCE, CrossEntropy
from ortlab.losses.language import CausalLM
from ortlab.losses.regression import L1, MSE, Huber
from ortlab.runtime import in_place, op_support, running
from ortlab.runtime.bound import BoundGraph
from ortlab.step.compiling import StepGraph
from ortlab.step.objective import Batch

# Multiply-adds of one shard's forward pass: in all, and for each weight, of which it has its own gradient.
LEAST_WORK, LEAST_WORK_PER_WEIGHT = 10_000_000, 100
_MOST_SHARDS = 8
_MOST_GRADIENTS = 2**27  # Numbers, in all shards together.
_SUMS_OVER_SAMPLES = (CrossEntropy, CausalLM, BCE, MSE, L1, Huber)


class Shard(NamedTuple):
    """`share` is what its loss and gradients count for."""

    batch: Batch
    share: float


class Sharding:
    """Decides from shapes alone, so that a run repeats."""

    def __init__(self, graph: StepGraph, threads: int) -> None:
        self.threads, self._inputs = threads, graph.inputs
        self._axes = graph.model.runnable().input_axes
        self._nodes = needed(graph.g.nodes, [graph.loss])
        weights = sum(tensor.size for tensor in graph.weights)
        self._least = max(LEAST_WORK, LEAST_WORK_PER_WEIGHT * weights)
        self._most = min(_MOST_SHARDS, _MOST_GRADIENTS // max(sum(t.size for t in graph.gradients), 1))
        self._last: tuple[object, int, int] = (None, 0, 1)

    @classmethod
    def of(cls, graph: StepGraph, threads: int | None) -> "Sharding | None":
        """None unless it is proved that the shards' results add up to the batch's."""
        core, threads = graph.model, threads or in_place.cores()
        runnable, terms = core.runnable(), graph.spec.terms
        if threads < 2 or graph.reuse or graph.statistics or not graph.gradients or not runnable.apart:
            return None
        if op_support.foreign_operators(runnable.skeleton) or not all(
            _adds_up(term.loss) and runnable.output_axes.get(term.heads[0].name) == 0 for term in terms
        ):
            return None
        sharding, g = cls(graph, threads), graph.g
        # Noise would depend on the number of threads, and a Loop's length on the shard.
        if any(
            node.op in rules.RANDOM or node.op == "Loop" or g.seed in node.reads for node in sharding._nodes
        ):
            return None
        return sharding

    def cut(self, batch: Batch) -> list[Shard] | None:
        shapes = [array.shape for array in batch.feeds.values()]
        if shapes != self._last[0]:
            self._last = shapes, *self._plan(batch)
        _, samples, count = self._last
        if count == 1:
            return None
        shards = []
        for at in range(count):
            rows = slice(samples * at // count, samples * (at + 1) // count)
            targets = tuple(each._replace(arrays=(each.arrays[0][rows],)) for each in batch.targets)
            shares = {
                1.0 if term.loss.reduction == "sum" else _weight(term.loss, own) / _weight(term.loss, whole)
                for term, own, whole in zip(batch.terms, targets, batch.targets, strict=True)
            }
            if len(shares) > 1 or 0 in shares:
                return None
            feeds = {name: _rows(array, self._axes[name], rows) for name, array in batch.feeds.items()}
            shards.append(Shard(Batch(feeds, batch.terms, targets), shares.pop()))
        return shards

    def _plan(self, batch: Batch) -> tuple[int, int]:
        """The numbers of samples and of shards."""
        lengths = {
            array.shape[axis] for name, array in batch.feeds.items() if (axis := self._axes[name]) is not None
        }
        lengths.update(len(target.arrays[0]) if target.arrays[0].ndim else 0 for target in batch.targets)
        if len(lengths) > 1:
            return 0, 1
        given = {
            symbol: size
            for name, array in batch.feeds.items()
            for symbol, size in zip(self._inputs[name].shape or (), array.shape, strict=False)
            if isinstance(symbol, Symbol)
        }
        samples, work = lengths.pop(), sum(costs.multiply_adds(node, given) or 0 for node in self._nodes)
        for count in range(min(self._most, samples, work // self._least), 1, -1):
            if self.threads % count == 0 and (samples % count == 0 or samples > 4 * count):
                return samples, count
        return samples, 1


def _adds_up(loss: Loss) -> bool:
    """A factor for each element may belong to a place in the batch."""
    factors: list[Any] = [getattr(loss, name, 1) for name in ("weight", "pos_weight")]
    return type(loss) in _SUMS_OVER_SAMPLES and (
        isinstance(loss, CrossEntropy) or all(np.size(each) == 1 for each in factors)
    )


def _weight(loss: Loss, target: Target) -> float:
    """In proportion to what the loss divides by."""
    (array,) = target.arrays
    if not isinstance(loss, CrossEntropy) or array.dtype != INT64:
        return array.size
    counted = array[array != loss.ignore_index]
    return counted.size if loss.weight is None else float(np.asarray(loss.weight)[counted].sum())


def _rows(array: Array, axis: int | None, rows: slice) -> Array:
    return array if axis is None else np.ascontiguousarray(array[(slice(None),) * axis + (rows,)])


class Sharded:
    """One graph, run on several shards at once. The results are added up in `buffers`, in a fixed order."""

    def __init__(self, first: BoundGraph, buffers: dict[str, Array], count: int) -> None:
        copies = [packing.packed([np.zeros_like(each) for each in buffers.values()]) for _ in range(1, count)]
        self._graphs = [first, *(first.writing_to(dict(zip(buffers, own, strict=True))) for own in copies)]
        self._pieces = packing.shares(packing.pieces(zip(buffers.values(), *copies, strict=True)), count)
        self._helping: list[Future[BaseException | None]] = []

    def run(self, shards: Sequence[Shard], target_names: list[str]) -> None:
        feeds = [shard.batch.named(target_names) for shard in shards]
        self._together([functools.partial(g.run, own) for g, own in zip(self._graphs, feeds, strict=True)])
        shares = [shard.share for shard in shards]
        self._together([functools.partial(_add_up, pieces, shares) for pieces in self._pieces])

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
                self._helping, own = in_place.hand_out(
                    [functools.partial(help_with, job) for job in jobs[1:]]
                )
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


def _add_up(pieces: list[list[Array]], shares: list[float]) -> None:
    with np.errstate(all="ignore"):  # The step itself tests for what is not finite.
        for total, *others in pieces:
            for other, share in zip(others, shares[1:], strict=True):
                if not math.isclose(share, shares[0]):
                    other *= share / shares[0]
                total += other
            total *= shares[0]
