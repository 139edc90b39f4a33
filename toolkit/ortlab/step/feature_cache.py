"""Runs a graph's frozen first part once for each sample, and keeps the results."""

import hashlib
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ortlab.analysis import prefix
from ortlab.autodiff import costs
from ortlab.autodiff.values import Value
from ortlab.base.errors import DataError
from ortlab.data.encoder import Feeds
from ortlab.graph.signature import Array
from ortlab.model.tensor import Tensor
from ortlab.runtime.executable import Executable, Seed

if TYPE_CHECKING:
    from ortlab.step.compiling import StepGraph

# Looking a sample up takes about as long as this many multiply-adds: in all, and for each of its numbers.
_LOOKUP, _LOOKUP_EACH = 100_000, 100
_ENTRY_BYTES = 200


class Reuse(NamedTuple):
    """`shapes` are those of a data set's inputs, with None for the samples. `trial` is a few of its rows.

    `rows` is how many samples the frozen part takes at a time.
    """

    shapes: tuple[tuple[str, tuple[int | None, ...]], ...]
    budget: int
    trial: Feeds
    rows: int

    @property
    def key(self) -> Any:
        return self.shapes, self.budget, self.rows


class FeatureCache:
    """Stands in for the `Executable` of the whole graph.

    Samples are known by a hash of their values, so data that is changed in place is seen as new.

    A kernel rounds otherwise for another number of rows, and some for another place among them. So the first
    part always gets the same number, or one where places matter. A sample's features then do not depend on
    the batch that they were first wanted for, and a loaded session goes on bit for bit.
    """

    _rest: Executable

    def __init__(self, graph: "StepGraph", part: prefix.Prefix, reuse: Reuse, threads: int | None) -> None:
        self._model, self._budget, self._rows = graph.model, reuse.budget, reuse.rows
        self._axes = {value.name: axis for value, axis in part.results.items()}
        first = graph.to_model({f"ortlab~early{at}": value for at, value in enumerate(part.results)})
        read = {name for node in first.graph.node for name in node.input}
        self._frozen = {tensor for tensor in graph.weights if tensor.initializer in read}
        self._first = Executable(first, graph.arrays(), threads=threads)
        self._inputs = list(graph.inputs)
        self._kept: dict[bytes, list[Array]] = {}

    @classmethod
    def of(
        cls,
        graph: "StepGraph",
        outputs: list[Value],
        rest: Callable[[Collection[Value]], Executable],
        reuse: Reuse,
        threads: int | None,
    ) -> "FeatureCache | None":
        """None where no part can be reused, or where that would not pay. `rest` makes the graph that is
        given the first part's results."""
        changing = {*graph.weights.values(), *graph.targets, *filter(None, [graph.g.seed])} - {
            graph.weights[each] for each in graph.frozen
        }
        inputs, one = list(graph.inputs.values()), {graph.batch: 1}
        part = prefix.find(graph.g.nodes, outputs, inputs, changing, graph.batch)
        work = sum(costs.multiply_adds(node, one) or 0 for node in part.nodes)
        handled = sum(costs.elements(value, one) or 0 for value in inputs)
        if work < _LOOKUP + _LOOKUP_EACH * handled:
            return None
        cache = cls(graph, part, reuse, threads)
        if not cache._passes(reuse.trial):
            return None
        cache._rest = rest(part.results)
        return cache

    @property
    def draws(self) -> bool:
        return self._rest.draws

    def run(self, feeds: Feeds, seed: Seed = (0, 0)) -> dict[str, Any]:
        inputs = {name: feeds[name] for name in self._inputs}
        keys = [_digest(row) for row in zip(*(array[:, None] for array in inputs.values()), strict=True)]
        found = [self._kept.get(key) for key in keys]
        if missing := [at for at, entry in enumerate(found) if entry is None]:
            if not self._kept:
                self._model.watch(self)
            for at, entry in zip(missing, self._compute(inputs, missing), strict=True):
                found[at] = entry
                if (len(self._kept) + 1) * (
                    sum(each.nbytes + _ENTRY_BYTES for each in entry)
                ) <= self._budget:
                    self._kept[keys[at]] = [each.copy() for each in entry]
        columns = zip(self._axes.items(), *filter(None, found), strict=True)
        results = {
            name: np.ascontiguousarray(np.concatenate(parts, axis)) for (name, axis), *parts in columns
        }
        return self._rest.run(feeds | results, seed)

    def before_change(self, tensors: Collection[Tensor]) -> None:
        if not self._frozen.isdisjoint(tensors):
            self._kept.clear()

    def _compute(self, inputs: Feeds, rows: list[int]) -> list[list[Array]]:
        """For each row, its share of each result."""
        entries, size = [], self._rows
        for start in range(0, len(rows), size):
            wanted = rows[start : start + size]
            entries += self._run_first(inputs, wanted + wanted[-1:] * (size - len(wanted)))[: len(wanted)]
        return entries

    def _run_first(self, inputs: Feeds, rows: list[int]) -> list[list[Array]]:
        results = self._first.call({name: array[rows] for name, array in inputs.items()})
        shares = [
            np.split(each, len(rows), axis) for each, axis in zip(results, self._axes.values(), strict=True)
        ]
        return [list(entry) for entry in zip(*shares, strict=True)]

    def _passes(self, trial: Feeds) -> bool:
        """Whether samples give the same in another place, among other samples, in a batch of another size."""
        order = [3, 0, 2]
        try:
            whole, shuffled = self._run_first(trial, [0, 1, 2, 3]), self._run_first(trial, order)
            first, *repeats = self._run_first(trial, [1] * self._rows)
        except DataError:
            return False  # The whole graph then shows whether the data is at fault.
        if not all(np.array_equal(a, b) for entry in repeats for a, b in zip(first, entry, strict=True)):
            self._rows = 1
        return all(
            _close(a, b)
            for at, row in enumerate(order)
            for a, b in zip(whole[row], shuffled[at], strict=True)
        )


def _close(a: Array, b: Array) -> bool:
    if a.shape != b.shape or a.dtype.kind != "f":
        return np.array_equal(a, b)
    a, b = a.astype(np.float64), b.astype(np.float64)  # Masks hold the lowest float.
    sizes = np.abs(a[np.isfinite(a)])
    typical = float(np.median(sizes[sizes > 0])) if sizes.any() else 0.0
    return bool(np.allclose(a, b, rtol=1e-4, atol=1e-4 * min(typical, 1e3)))


def _digest(row: tuple[Array, ...]) -> bytes:
    digest = hashlib.sha256()
    for array in row:
        digest.update(array.data)
    return digest.digest()
