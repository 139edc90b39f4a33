"""Checked batches from a loader or a data set."""

import itertools
import zlib
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import TYPE_CHECKING, Any

import numpy as np

from ortlab.base.arrays import Array
from ortlab.base.errors import DataError, warn, whole_number
from ortlab.data.datasets import Samples
from ortlab.data.items import split_item
from ortlab.data.rows import checksum

if TYPE_CHECKING:
    from ortlab.step.objective import Batch
    from ortlab.training.engine import Engine

_SMALL = 2**14  # Bytes. The checksum of a larger batch would slow the step.


def order_of(seed: int, epoch: int, rows: int) -> Array:
    """It depends only on the seed and the epoch, so that a saved session can go on with it."""
    return np.random.default_rng([seed, epoch]).permutation(rows)


class Ready:
    """Any iterable of batches. Each is used before the next is asked for, so one buffer can serve all."""

    def __init__(self, engine: "Engine", data: Iterable[Any], learn: bool = False) -> None:
        self._engine, self._data, self._learn = engine, data, learn
        try:
            self.count = len(data) if isinstance(data, Sized) else None
        except TypeError:  # A DataLoader over an IterableDataset.
            self.count = None
        self._seen: list[int] = []  # A checksum for each batch of this epoch so far.
        self._rest: Iterator[Batch] = iter(())
        self._kept: list[tuple[Batch, int]] | None = None

    def identity(self, batches: int) -> list[Any]:
        """An iterator has none: it goes on from where it is, so there is nothing to skip."""
        if isinstance(self._data, Iterator):
            return []
        ahead = map(_checksum, self._batches(0)) if isinstance(self._data, Sequence) else ()
        return [self.count, self._seen[0], zlib.crc32(np.array([*self._seen[:batches], *ahead], "<u4").data)]

    def resumes(self, identity: list[Any], epoch: int, batches: int) -> bool:
        """Reads the batches that were trained on, to see whether they come again. A loader may shuffle."""
        if isinstance(self._data, Iterator) or identity[:1] != [self.count] or len(identity) not in (1, 3):
            return False
        rest = self.epoch(epoch)
        for _ in itertools.islice(rest, batches):
            if identity[1:2] not in ([], self._seen[:1]):
                return False
        # Older session files have no checksums.
        if same := len(self._seen) == batches and (len(identity) == 1 or identity == self.identity(batches)):
            self._rest = rest
        return same

    def refresh(self) -> None:
        """Nothing is held between epochs."""

    def announce_limits(self, asked: int) -> None:
        """The batches have the size that they come in."""

    def epoch(self, number: int, skip: int = 0) -> Iterator["Batch"]:
        """`skip` is the number of batches that `resumes` has read."""
        rest, self._rest = self._rest, iter(())
        return rest if skip else self._noted(self._batches(number))

    def whole(self) -> Iterator[tuple["Batch", int]]:
        if self._kept is not None:
            return iter(self._kept)
        return ((batch, 1) for batch in self._batches(0))

    def keep(self) -> None:
        """Copies the batches, so that an iterator can serve more than once."""
        if self._kept is None:
            self._kept = [(batch.copy(), repeats) for batch, repeats in self.whole()]

    def _noted(self, batches: Iterator["Batch"]) -> Iterator["Batch"]:
        self._seen = []
        for batch in batches:
            self._seen.append(_checksum(batch))
            yield batch

    def _batches(self, epoch: int) -> Iterator["Batch"]:
        return self._checked(self._data)

    def _checked(self, items: Iterable[Any]) -> Iterator["Batch"]:
        engine, seen = self._engine, 0
        encoder, outputs = engine.forward.encoder, engine.objective.targeted
        for seen, item in enumerate(items, 1):
            inputs, target = split_item(item, encoder, outputs, f"batch {seen}")
            yield engine.batch(inputs, target, self._learn)
        if not seen:
            raise DataError("The data is empty: it gave no batch.")


class Cut(Ready):
    """A data set that gives one sample at a time."""

    def __init__(self, engine: "Engine", data: Any, batch_size: int, shuffle: bool, learn: bool) -> None:
        super().__init__(engine, data, learn)
        engine.model.runnable().require_axes()
        self._samples = Samples(engine.forward, data, engine.objective.targeted)
        self._fixed, self._shuffle = engine.forward.encoder.only_batch, shuffle
        self._size = self._fixed or whole_number("batch_size", batch_size)
        self.count = None
        if (rows := self._samples.count) == 0:
            raise DataError("The data is empty: it has no samples.")
        if rows is not None:
            if self._samples.is_batch(data[0]):
                self._size, self._fixed = 1, None
            self.count = rows // self._size if self._fixed else -(-rows // self._size)

    def announce_limits(self, asked: int) -> None:
        if self._fixed and (asked != self._fixed or (self._samples.count or 0) % self._fixed):
            warn(
                f"This graph works only at the batch size that it was exported with, {self._fixed}. Each "
                "epoch leaves out a last batch that is shorter."
            )

    def whole(self) -> Iterator[tuple["Batch", int]]:
        items, again = itertools.tee(self._items(None, leftovers=True))
        batches = self._checked(item for item, _ in items)
        return zip(batches, (repeats for _, repeats in again), strict=True)

    def _batches(self, epoch: int) -> Iterator["Batch"]:
        rows = self._samples.count
        order = order_of(self._engine.seed, epoch, rows) if self._shuffle and rows else None
        return self._checked(item for item, _ in self._items(order, leftovers=False))

    def _items(self, order: Array | None, leftovers: bool) -> Iterator[tuple[Any, int]]:
        """Each batch, and how many times it repeats its samples."""
        samples, ready = self._samples, None
        for group in samples.groups(self._size, order):
            ready = samples.is_batch(group[0]) if ready is None else ready
            if ready:
                yield from ((item, 1) for item in group)
            elif not self._fixed or len(group) == self._fixed:
                yield samples.collate(group), 1
            elif leftovers:
                yield from ((samples.collate([item] * self._fixed), self._fixed) for item in group)


def _checksum(batch: "Batch") -> int:
    total = 0
    for array in (*batch.feeds.values(), *(part for target in batch.targets for part in target.arrays)):
        if getattr(array, "nbytes", 0) > _SMALL and array.dtype.kind in "iuf":
            # Sums of the bits, wide enough that changed signs do not cancel.
            array = array.reshape(len(array), -1).view(f"u{min(array.itemsize, 4)}").sum(1, np.uint64)
        total = checksum(array, total)
    return total
