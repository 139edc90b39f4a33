"""Cuts a data set into checked batches."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ortlab.arrays import as_array
from ortlab.errors import DataError, whole_number

if TYPE_CHECKING:
    from ortlab.step.objective import Batch
    from ortlab.training.engine import Engine
from ortlab.data.feeds import Feeds

DEFAULT_BATCH = 32


class Reuse(NamedTuple):
    """`shapes` are those of a data set's inputs, with None for the samples. `trial` is a few of its rows."""

    shapes: tuple[tuple[str, tuple[int | None, ...]], ...]
    budget: int
    trial: Feeds

    @property
    def key(self) -> Any:
        return self.shapes, self.budget


class Arrays:
    """A tuple `(inputs, target)` of whole arrays, all checked before the first step."""

    def __init__(self, engine: "Engine", data: tuple[Any, ...], batch_size: int, shuffle: bool) -> None:
        if len(data) not in (1, 2):
            raise DataError(
                f"Data is a tuple (inputs, target), but this one has {len(data)} items. Nest several "
                "inputs: ((a, b), y)."
            )
        self._engine, self._signature, self._shuffle = engine, engine.forward.signature, shuffle
        self._feeds = self._signature.clean(data[0], any_length=True)
        self._target = _each(lambda part: as_array(part, "The target"), data[1] if len(data) == 2 else None)
        self.rows = self._signature.rows(self._feeds)
        self.size = self._signature.only_batch or whole_number("batch_size", batch_size)
        _each(self._check_length, self._target)
        self.example = self._signature.take(
            self._feeds, np.arange(min(self.size, self._signature.only_batch or self.rows)) % self.rows
        )
        engine.objective.batch(self.example, self._target, self.rows)
        self.count: int | None = (
            self.rows // self.size if self._signature.only_batch else -(-self.rows // self.size)
        )
        self.identity: list[Any] = [self.rows, self.size, bool(shuffle)]
        self._reuse: Reuse | None = None

    def allow_reuse(self, budget: int) -> None:
        """Let the frozen first part of the graph keep up to `budget` bytes of results."""
        signature, feeds = self._signature, self._feeds
        numeric = all(
            name in signature.batched and feeds[name].ndim and feeds[name].dtype != object for name in feeds
        )
        if budget and numeric and self.rows > 3 and not signature.only_batch:
            shapes = tuple((name, (None, *array.shape[1:])) for name, array in feeds.items())
            self._reuse = Reuse(
                shapes, budget, signature.take(feeds, np.linspace(0, self.rows - 1, 4).astype(int))
            )

    def epoch(self, number: int, skip: int = 0) -> Iterator["Batch"]:
        """The order depends only on the seed and the epoch, so that a saved session can go on with it."""
        order = (
            np.random.default_rng([self._engine.seed, number]).permutation(self.rows)
            if self._shuffle
            else None
        )
        for start in range(skip * self.size, (self.count or 0) * self.size, self.size):
            rows = slice(start, start + self.size)
            yield self._take(rows if order is None else order[rows])

    def whole(self) -> Iterator[tuple["Batch", int]]:
        """Every sample once, and how many times each batch repeats its samples."""
        yield from ((batch, 1) for batch in self.epoch(0))
        for row in range(
            (self.count or 0) * self.size, self.rows
        ):  # Too few for the graph's only batch size.
            yield self._take(np.full(self.size, row)), self.size

    def announce_limits(self, asked: int) -> None:
        if not self._signature.only_batch:
            return
        rule = f"This graph works only at the batch size that it was exported with, {self.size}."
        if self.rows < self.size:
            raise DataError(f"{rule} The data has just {self.rows} rows.")
        if left := self.rows % self.size:
            warnings.warn(f"{rule} Each epoch leaves out its last short batch of {left}.", stacklevel=5)
        elif asked != self.size:
            warnings.warn(f"{rule} It is used in place of batch_size={asked}.", stacklevel=5)

    def _take(self, rows: Any) -> "Batch":
        batch = self._engine.objective.batch(
            self._signature.take(self._feeds, rows), _each(lambda part: part[rows], self._target)
        )
        return batch._replace(reuse=self._reuse) if self._reuse else batch

    def _check_length(self, target: Any) -> None:
        if target.shape[:1] != (self.rows,):
            found = f"{len(target)} rows" if target.ndim else "no rows"
            raise DataError(
                f"The inputs and the target have unequal lengths: the inputs have {self.rows} rows, and the "
                f"target has {found}."
            )


class Ready:
    """Any other iterable, of `(inputs, target)` batches."""

    def __init__(self, engine: "Engine", data: Iterable[Any]) -> None:
        self._engine, self._data = engine, data
        try:
            self.count = len(data) if isinstance(data, Sized) else None
        except TypeError:  # A DataLoader over an IterableDataset.
            self.count = None
        # An iterator goes on from where it is, so there is nothing to skip.
        self.identity: list[Any] = [] if isinstance(data, Iterator) else [self.count]

    def epoch(self, number: int, skip: int = 0) -> Iterator["Batch"]:
        items, seen = iter(self._data), 0
        for item in items:
            if (seen := seen + 1) <= skip:
                continue
            if isinstance(item, Mapping):
                item = (item, None)
            if not isinstance(item, tuple | list) or len(item) not in (1, 2):
                raise DataError(
                    f"A batch is a pair (inputs, target), but batch {seen} is {type(item).__name__} "
                    f"{item!r:.40}. For whole arrays, pass a tuple: (x, y)."
                )
            yield self._engine.batch(item[0], item[1] if len(item) == 2 else None)
        if not seen:
            raise DataError("The data is empty: it gave no batch.")

    def whole(self) -> Iterator[tuple["Batch", int]]:
        return ((batch, 1) for batch in self.epoch(0))


def as_source(
    engine: "Engine", data: Any, batch_size: int = DEFAULT_BATCH, shuffle: bool = False
) -> Arrays | Ready:
    if isinstance(data, tuple):
        return Arrays(engine, data, batch_size, shuffle)
    if not isinstance(data, Iterable) or isinstance(data, Mapping | str | bytes) or hasattr(data, "shape"):
        raise DataError(
            f"Data is a tuple (inputs, target), or an iterable of such batches, not {type(data).__name__}."
        )
    return Ready(engine, data)


def _each(function: Callable[[Any], Any], target: Any) -> Any:
    if isinstance(target, Mapping):
        return {name: function(part) for name, part in target.items()}
    if isinstance(target, tuple) and all(hasattr(part, "shape") and part.shape for part in target):
        return tuple(map(function, target))
    return None if target is None else function(target)
