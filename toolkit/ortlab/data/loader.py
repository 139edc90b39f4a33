"""Cuts data into raw batches, in a seeded order. It knows no model, loss or trainer."""

import itertools
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sized
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from ortlab.base.arrays import Array
from ortlab.data.rows import EpochSeed, Index

DEFAULT_BATCH = 32
_AHEAD = 2  # Batches that are read while a step runs.


class Share(NamedTuple):
    """The part of the data that one of several processes reads."""

    rank: int = 0
    ranks: int = 1


EVERYTHING = Share()


class RawBatch(NamedTuple):
    """`content` is what the data gave for `rows`: a list of samples, for a data set or a stream.

    If it is `ready`, the data gives whole batches, and the list holds one. A batch of a fixed size may be
    filled with `repeats` copies of one sample.
    """

    content: Any
    rows: Index | None = None
    ready: bool = False
    repeats: int = 1


class Indexed(ABC):
    """Data whose samples can be read in any order."""

    read_ahead = False  # Whether `take` is slow, and may run in another thread.

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def take(self, rows: Index, seed: EpochSeed | None = None) -> Any:
        """A `seed` is given in training, where samples may be augmented."""

    def lengths(self, rows: Array) -> Array | None:
        """Of samples whose work goes by their length, as that of texts does."""
        return None


class Loader:
    """Gives `size` samples at a time. With `full_only`, an epoch leaves out a shorter last batch.

    The data gives whole batches if `size` is None, or if `is_batch` says so of its first item. Each is then
    used before the next is asked for, so one buffer can serve all.

    Ranks split each batch; those that are ready or of a fixed size are dealt out in turn. Every rank gets the
    same number, with None where nothing is left for it. With no `size`, the data is the rank's own already.
    """

    def __init__(
        self,
        data: Indexed | Iterable[Any],
        size: int | None = DEFAULT_BATCH,
        *,
        shuffle: bool = False,
        full_only: bool = False,
        is_batch: Callable[[Any], bool] | None = None,
        share: Share = EVERYTHING,
    ) -> None:
        self.data, self.shuffle, self._is_batch = data, shuffle, is_batch
        self.share = EVERYTHING if size is None else share
        self._ready = size is None
        if isinstance(data, Indexed) and len(data) and is_batch:
            self._ready = is_batch(data.take(slice(0, 1))[0])
        self.size, self.full_only = (1, False) if self._ready or size is None else (size, full_only)

    @property
    def rows(self) -> int | None:
        return len(self.data) if isinstance(self.data, Indexed) else None

    @property
    def count(self) -> int | None:
        """The number of batches in an epoch, if it is known."""
        if self.rows is not None:
            count = self.rows // self.size if self.full_only else -(-self.rows // self.size)
        elif not isinstance(self.data, Sized):
            return None
        else:
            try:
                count = len(self.data)
            except TypeError:  # A DataLoader over an IterableDataset.
                return None
        return -(-count // self.share.ranks) if self._ready or self.full_only else count

    def epoch(self, seed: int, number: int, skip: int = 0) -> Iterator[RawBatch | None]:
        """The order depends only on `seed` and `number`, so that a saved session can go on with it."""
        order = None
        if self.shuffle and self.rows is not None:
            order = np.random.default_rng([seed, number]).permutation(self.rows)
        if self.shuffle:
            _announce_epoch(self.data, number)
        return self._batches(order, (seed, number), skip, leftovers=False)

    def whole(self) -> Iterator[RawBatch]:
        """Every sample once, in order and without augmentation."""
        return filter(None, self._batches(None, None, 0, leftovers=True))

    def _batches(
        self, order: Array | None, seed: EpochSeed | None, skip: int, leftovers: bool
    ) -> Iterator[RawBatch | None]:
        data = self.data
        if not isinstance(data, Indexed):
            return itertools.islice(self._own(self._groups(data, leftovers)), skip, None)

        def read(cut: Any) -> RawBatch | None:
            return cut and RawBatch(data.take(cut.rows, seed), cut.rows, cut.ready, cut.repeats)

        cuts = itertools.islice(self._own(self._cuts(len(data), order, leftovers)), skip, None)
        return _ahead(read, cuts) if data.read_ahead else map(read, cuts)

    def _cuts(self, count: int, order: Array | None, leftovers: bool) -> Iterator[RawBatch]:
        size = self.size
        end = count - count % size if self.full_only else count
        for start in range(0, end, size):
            rows = slice(start, min(start + size, end))
            yield RawBatch(None, rows if order is None else order[rows], self._ready)
        if leftovers:
            yield from (RawBatch(None, np.full(size, row), repeats=size) for row in range(end, count))

    def _groups(self, data: Iterable[Any], leftovers: bool) -> Iterator[RawBatch]:
        stream, size, ready = iter(data), self.size, self._ready
        if not ready and self._is_batch:
            first = list(itertools.islice(stream, 1))
            ready, stream = any(map(self._is_batch, first)), itertools.chain(first, stream)
        if ready:
            yield from (RawBatch([item], ready=True) for item in stream)
            return
        while group := list(itertools.islice(stream, size)):
            if len(group) == size or not self.full_only:
                yield RawBatch(group)
            elif leftovers:
                yield from (RawBatch([item] * size, repeats=size) for item in group)

    def _own(self, batches: Iterator[RawBatch]) -> Iterator[RawBatch | None]:
        return batches if self.share.ranks == 1 else self._shared(batches)

    def _shared(self, batches: Iterator[RawBatch]) -> Iterator[RawBatch | None]:
        (rank, ranks), dealt = self.share, 0
        for batch in batches:
            if not batch.ready and not self.full_only:
                yield self._part(batch)
                continue
            if dealt % ranks == rank:
                yield batch
            dealt += 1
        if 0 < dealt % ranks <= rank:
            yield None

    def _part(self, batch: RawBatch) -> RawBatch | None:
        if batch.rows is None or not isinstance(self.data, Indexed):
            samples = batch.content[_adjacent(len(batch.content), self.share)]
            return RawBatch(samples) if samples else None
        rows = row_numbers(batch.rows)
        lengths = self.data.lengths(rows)
        rows = rows[_adjacent(len(rows), self.share) if lengths is None else _balanced(lengths, self.share)]
        return RawBatch(None, rows) if len(rows) else None


def row_numbers(rows: Index) -> Array:
    return np.arange(rows.start, rows.stop) if isinstance(rows, slice) else rows


def _adjacent(count: int, share: Share) -> slice:
    """The first ranks get one more where they do not come out even."""
    each, extra = divmod(count, share.ranks)
    return slice(*(rank * each + min(rank, extra) for rank in (share.rank, share.rank + 1)))


def _balanced(lengths: Array, share: Share) -> Array:
    """All ranks wait for the slowest. So the longest samples are dealt out first, to and fro."""
    turns = np.arange(len(lengths)) % (2 * share.ranks)
    takers = np.minimum(turns, 2 * share.ranks - 1 - turns)
    own: Array = np.argsort(-lengths, kind="stable")[takers == share.rank]
    return np.sort(own)


def _announce_epoch(data: Any, number: int) -> None:
    """A data set or a sampler that shuffles by itself needs to be told, or it repeats one order."""
    batches = getattr(data, "batch_sampler", None)
    samplers = getattr(data, "sampler", None), batches, getattr(batches, "sampler", None)
    for each in (data, getattr(data, "dataset", None), *samplers):
        if tell := getattr(each, "set_epoch", None):
            tell(number)


def _ahead(read: Callable[[Any], RawBatch | None], cuts: Iterator[Any]) -> Iterator[RawBatch | None]:
    """`map`, with the next few results made in another thread. An error is raised at its own batch."""
    reader, waiting = ThreadPoolExecutor(1, "ortlab-loader"), deque[Future[RawBatch | None]]()
    try:
        for cut in cuts:
            waiting.append(reader.submit(read, cut))
            if len(waiting) > _AHEAD:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        reader.shutdown(wait=False, cancel_futures=True)
