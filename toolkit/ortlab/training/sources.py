"""Cuts whole arrays into checked batches."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ortlab.base.arrays import renumber
from ortlab.base.errors import DataError, warn, whole_number
from ortlab.data.datasets import is_dataset
from ortlab.data.encoder import Feeds
from ortlab.data.frames import trained_order
from ortlab.data.rows import Index, Rows
from ortlab.data.whole import WholeInputs
from ortlab.step.feature_cache import Reuse as Reuse
from ortlab.training.streams import Cut, Ready, order_of

if TYPE_CHECKING:
    from ortlab.step.objective import Batch, Term
    from ortlab.training.engine import Engine
    from ortlab.training.fast_check import FastCheck

DEFAULT_BATCH = 32
_CACHED_TOGETHER = 16
_LARGE = 2**26  # Elements. The checksum of more than these would keep an interrupt waiting.


class Arrays:
    """A tuple `(inputs, target)` of whole arrays, all checked before the first step.

    Each batch is converted when it is taken, so the arrays are never copied, and a change to them counts.
    """

    def __init__(
        self, engine: "Engine", data: tuple[Any, ...], batch_size: int, shuffle: bool, learn: bool = False
    ) -> None:
        if len(data) not in (1, 2):
            raise DataError(
                f"Data is a tuple (inputs, target), but this one has {len(data)} items. Nest several "
                "inputs: ((a, b), y)."
            )
        engine.model.runnable().require_axes()
        self._engine, self._encoder = engine, engine.forward.encoder
        self._data, self._shuffle, self._learn = data, bool(shuffle), learn
        self.size = self._encoder.only_batch or whole_number("batch_size", batch_size)
        self._checksums: list[int] | None = None
        self.refresh()
        self._inputs.check()
        self._check_targets()
        if learn and self._inputs.stored_size > _LARGE:
            self.identity(0)

    def refresh(self) -> None:
        """Read again what had to be copied, such as frames and lists. A callback may have changed it."""
        objective = self._objective = self._engine.objective
        inputs, target = objective.separate(self._data[0], self._data[1] if len(self._data) == 2 else None)
        self._inputs = WholeInputs(self._encoder, self._aligned(inputs), self._learn)
        self.rows, fixed = self._inputs.rows, self._encoder.only_batch
        self.count: int | None = self.rows // self.size if fixed else -(-self.rows // self.size)
        self.example = self._inputs.take(np.arange(fixed or min(self.size, self.rows)) % self.rows)
        self._terms, targets = objective.split(self.example, target, self._learn)
        self._parts: list[Rows] = []
        self._reuse: Reuse | None = None
        self._fast_check: FastCheck | None = None
        self._targets = [
            _each(lambda part, term=term: self._open_target(part, term), given)  # type: ignore[misc]
            for term, given in zip(self._terms, targets, strict=True)
        ]
        if self._inputs.stored_size <= _LARGE:
            self._checksums = None

    def identity(self, batches: int) -> list[Any]:
        """Tells whether a later `fit` has the same batches."""
        if self._checksums is None:
            self._checksums = [*self._inputs.checksums(), *(part.checksum() for part in self._parts)]
        return [self.rows, self.size, self._shuffle, *self._checksums]

    def resumes(self, identity: list[Any], epoch: int, batches: int) -> bool:
        """Whether an epoch that was broken off had these batches. Older session files have no checksums."""
        layout = [self.rows, self.size, self._shuffle]
        return identity == layout or (identity[:3] == layout and identity == self.identity(batches))

    def allow_reuse(self, budget: int) -> None:
        """Cache the frozen backbone's features for each sample, in up to `budget` bytes."""
        encoder, feeds = self._encoder, self.example
        numeric = all(
            encoder.axes.get(name) == 0 and feeds[name].ndim and feeds[name].dtype != object for name in feeds
        )
        if budget and numeric and self.rows > 3 and not encoder.only_batch and self._reuse is None:
            shapes = tuple((name, (None, *array.shape[1:])) for name, array in feeds.items())
            trial = self._inputs.take(np.linspace(0, self.rows - 1, 4).astype(int))
            self._reuse = Reuse(shapes, budget, trial, min(self.size, _CACHED_TOGETHER))

    def epoch(self, number: int, skip: int = 0) -> Iterator["Batch"]:
        order = order_of(self._engine.seed, number, self.rows) if self._shuffle else None
        for start in range(skip * self.size, (self.count or 0) * self.size, self.size):
            rows = slice(start, start + self.size)
            yield self._take(rows if order is None else order[rows])

    def whole(self) -> Iterator[tuple["Batch", int]]:
        """Every sample once, and how many times each batch repeats its samples."""
        yield from ((batch, 1) for batch in self.epoch(0))
        # These are too few for the graph's only batch size.
        for row in range((self.count or 0) * self.size, self.rows):
            yield self._take(np.full(self.size, row)), self.size

    def announce_limits(self, asked: int) -> None:
        if not self._encoder.only_batch:
            return
        rule = f"This graph works only at the batch size that it was exported with, {self.size}."
        if self.rows < self.size:
            raise DataError(f"{rule} The data has just {self.rows} rows.")
        if left := self.rows % self.size:
            warn(f"{rule} Each epoch leaves out its last short batch of {left}.")
        elif asked != self.size:
            warn(f"{rule} It is used in place of batch_size={asked}.")

    def _aligned(self, inputs: Any) -> Any:
        """`read_data` gives a table as an array, and the names of its columns beside it."""
        names, ports = getattr(self._data, "columns", None), list(self._encoder.ports)
        if not names or len(ports) != 1 or getattr(inputs, "shape", ())[1:] != (len(names),):
            return inputs
        places = trained_order(list(names), ports[0], self._encoder.preprocessor, self._learn)
        return inputs if places is None else inputs[:, places]

    def _take(self, rows: Index) -> "Batch":
        engine, batch = self._engine, None
        if engine.objective is not self._objective:  # The session was given another loss.
            self.refresh()
        feeds = self._inputs.take(rows)
        if self._fast_check is not None:
            batch = self._fast_check.of_checked(feeds, self._parts[0].take(rows), engine.model.revision)
        if batch is None:
            batch = self._prepare(feeds, rows)
            self._fast_check = engine.fast_check(batch) if len(self._parts) == 1 else None
        numbers = np.arange(rows.start, min(rows.stop, self.rows)) if isinstance(rows, slice) else rows
        return batch._replace(reuse=self._reuse, rows=numbers)

    def _prepare(self, feeds: Feeds, rows: Index, count: int | None = None) -> "Batch":
        targets = [_each(lambda part: part.take(rows), target) for target in self._targets]
        try:
            return self._engine.objective.prepare(feeds, self._terms, targets, count)
        except DataError as error:
            renumber(error, rows, self._parts[0].axis if self._parts else 0)
            raise

    def _check_targets(self) -> None:
        largest = max(self._parts, key=lambda part: part.stored_size, default=None)
        for rows in largest.pieces() if largest else [slice(0, self.rows)]:
            self._prepare(self.example, rows, rows.stop - rows.start)

    def _open_target(self, given: Any, term: "Term") -> Rows:
        """A target's samples lie where its output's do, or one axis earlier if it lacks the class axis."""
        part, name = Rows(given, "The target"), term.heads[0].name
        axis = self._engine.forward.output_axes.get(name)
        output = self._engine.objective.output_shapes(self.example, self._terms)[name]
        axis = axis if axis is not None and axis < len(output) else None
        width = 1 if axis is None else max(output[axis] // self._encoder.rows(self.example), 1)
        axis = axis or 0
        places = [axis] if len(part.shape) == len(output) or not axis else [axis, axis - 1]
        for at in places:
            if part.shape[at : at + 1] in ((self.rows,), (self.rows * width,)):
                part.axis, part.width = at, part.shape[at] // self.rows
                self._parts.append(part)
                return part
        found = f"{part.shape[axis]} rows" if len(part.shape) > axis else f"shape {list(part.shape)}"
        raise DataError(
            f"The inputs and the target have unequal lengths: the inputs have {self.rows} rows, and the "
            f"target has {found}." + f" The samples of '{name}' lie along axis {axis}." * bool(axis)
        )


Source = Arrays | Ready


def as_source(
    engine: "Engine", data: Any, batch_size: int = DEFAULT_BATCH, shuffle: bool = False, learn: bool = False
) -> Source:
    """With `learn`, this is training data, whose names of columns and classes the model keeps."""
    if isinstance(data, Mapping) and any(map(is_dataset, data.values())):
        raise DataError(f"The data has several splits. Pass one of them, such as data[{next(iter(data))!r}].")
    if isinstance(data, tuple | Mapping):
        return Arrays(engine, data if isinstance(data, tuple) else (data,), batch_size, shuffle, learn)
    if is_dataset(data):
        return Cut(engine, data, batch_size, shuffle, learn)
    if not isinstance(data, Iterable) or isinstance(data, str | bytes) or hasattr(data, "shape"):
        raise DataError(
            f"Data is a tuple (inputs, target), a data set or an iterable of batches, not "
            f"{type(data).__name__}. Put inputs and target in one tuple: fit((x, y)), evaluate((x, y))."
        )
    return Ready(engine, data, learn)


def _each(function: Callable[[Any], Any], target: Any) -> Any:
    if type(target) is Rows:
        return function(target)
    if isinstance(target, Mapping):
        return {name: function(part) for name, part in target.items()}
    if isinstance(target, tuple) and all(hasattr(part, "shape") and part.shape for part in target):
        return tuple(map(function, target))
    return None if target is None else function(target)
