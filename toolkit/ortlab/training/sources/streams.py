"""Checked batches from a data set or an iterable."""

import itertools
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ortlab.base.errors import DataError
from ortlab.data.datasets import Collator, is_dataset, open_dataset
from ortlab.data.items import Example, split_item
from ortlab.data.loader import EVERYTHING, Loader, RawBatch, Share
from ortlab.data.rows import checksum
from ortlab.step.objective import Batch
from ortlab.training.sources.base import Consumer, Source

_SMALL = 2**14  # Bytes. The checksum of a larger batch would slow the step.


class StreamSource(Source):
    """A data set that gives one sample at a time, or any iterable of batches. Each batch is checked."""

    def __init__(
        self, trainer: Consumer, data: Any, batch_size: int, shuffle: bool, learn: bool, share: Share
    ) -> None:
        super().__init__(trainer, learn)
        self._data, self._collator = data, self._new_collator()
        self._seen: list[int] = []  # A checksum for each batch of this epoch so far.
        self._rest: Iterator[RawBatch | None] | None = None
        self._kept: list[tuple[Batch, int]] | None = None
        self._number = 0  # Of the latest batch, for messages.
        self.loader = self._new_loader(batch_size, shuffle, share)
        if self.loader.rows == 0:
            raise DataError("The data is empty: it has no samples.")
        if learn and trainer.objective.needs_class_counts and not isinstance(data, Iterator):
            self._count_classes(self._new_loader(batch_size, False, EVERYTHING))
        # Each rank would number the classes in the order in which it happens to meet them.
        self._learn = learn and share.ranks == 1

    def raw_epoch(self, number: int, skip: int = 0) -> Iterator[RawBatch | None]:
        """`skip` is the number of batches that `resumes` has read."""
        rest, self._rest = self._rest, None
        if skip and rest is not None:
            return rest
        self._seen = [0] * skip
        return self._noted(self.loader.epoch(self._trainer.seed, number, skip), skip)

    def encode(self, raw: RawBatch) -> Batch:
        batch = self._encode(raw, self._number)
        self._seen.append(_checksum(batch))
        return batch

    def whole(self) -> Iterator[tuple[Batch, int]]:
        if self._kept is not None:
            yield from self._kept
            return
        number = 0
        for number, raw in enumerate(self.loader.whole(), 1):
            yield self._encode(raw, number), raw.repeats
        if not number and not self.divides:
            raise DataError("The data is empty: it gave no batch.")

    def keep(self) -> None:
        """Copies the batches, so that an iterator can serve more than once."""
        if self._kept is None:
            self._kept = [(batch.copy(), repeats) for batch, repeats in self.whole()]

    def identity(self, batches: int) -> list[Any]:
        """An iterator has none: it goes on from where it is, so there is nothing to skip."""
        if isinstance(self._data, Iterator):
            return []
        ahead = [_checksum(batch) for batch, _ in self.whole()] if isinstance(self._data, Sequence) else []
        return [self.count, self._seen[0], zlib.crc32(np.array([*self._seen[:batches], *ahead], "<u4").data)]

    def resumes(self, identity: list[Any], epoch: int, batches: int) -> bool:
        """Reads the batches that were trained on, to see whether they come again. A loader may shuffle."""
        if isinstance(self._data, Iterator) or identity[:1] != [self.count] or len(identity) not in (1, 3):
            return False
        rest = self.raw_epoch(epoch)
        for raw in filter(None, itertools.islice(rest, batches)):
            self.encode(raw)
            if identity[1:2] not in ([], self._seen[:1]):
                return False
        # Older session files have no checksums.
        if same := len(self._seen) == batches and (len(identity) == 1 or identity == self.identity(batches)):
            self._rest = rest
        return same

    def refresh(self) -> None:
        if self._trainer.objective is not self._encoder.objective:
            super().refresh()
            self._collator = self._new_collator()

    def _new_collator(self) -> Collator:
        return Collator(self._encoder.encoder, self._encoder.wanted, self._trainer.forward.run)

    def _new_loader(self, batch_size: int, shuffle: bool, share: Share) -> Loader:
        if not is_dataset(self._data):
            return Loader(self._data, None, shuffle=shuffle, share=share)
        return Loader(
            open_dataset(self._data),
            self._batch_size(batch_size),
            shuffle=shuffle,
            full_only=bool(self._encoder.encoder.only_batch),
            is_batch=self._collator.is_batch,
            share=share,
        )

    def _noted(self, batches: Iterator[RawBatch | None], skip: int) -> Iterator[RawBatch | None]:
        number = skip
        for number, raw in enumerate(batches, skip + 1):
            self._number = number
            if raw is None:
                self._seen.append(0)
            yield raw
        if not number:
            raise DataError("The data is empty: it gave no batch.")

    def _example(self, raw: RawBatch, number: int) -> Example:
        self.refresh()
        if raw.ready:
            return split_item(raw.content[0], self._encoder.encoder, self._encoder.wanted, f"batch {number}")
        return self._collator.collate(raw.content)

    def _encode(self, raw: RawBatch, number: int) -> Batch:
        example = self._example(raw, number)
        return self._encoder.encode_example(example, self._learn)

    def _count_classes(self, loader: Loader) -> None:
        examples = map(self._example, loader.whole(), itertools.count(1))
        found = (self._encoder.read(example, self._learn) for example in examples)
        if first := next(found, None):
            given = (targets.by_term(taken.target) for targets, taken in itertools.chain([first], found))
            self._encoder.objective.adapt(first[0].terms, given)


def _checksum(batch: Batch) -> int:
    total = 0
    for array in (*batch.feeds.values(), *(part for target in batch.targets for part in target.arrays)):
        if getattr(array, "nbytes", 0) > _SMALL and array.dtype.kind in "iuf":
            # Sums of the bits, wide enough that changed signs do not cancel.
            array = array.reshape(len(array), -1).view(f"u{min(array.itemsize, 4)}").sum(1, np.uint64)
        total = checksum(array, total)
    return total
