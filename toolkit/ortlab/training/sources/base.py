"""What every source of checked batches offers."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, Protocol

from ortlab.base.errors import DataError, warn, whole_number
from ortlab.data.encoder import Feeds
from ortlab.data.loader import Loader, RawBatch
from ortlab.inference.forward import Forward
from ortlab.model.state import ModelState
from ortlab.step.batching import BatchEncoder
from ortlab.step.objective import Batch, Objective


class Consumer(Protocol):
    """What a source needs of a trainer. The graph and the loss can change between two batches."""

    model: ModelState
    seed: int

    @property
    def forward(self) -> Forward: ...

    @property
    def objective(self) -> Objective: ...


class Source(ABC):
    """With `learn`, this is training data, whose names of columns and classes the model keeps."""

    loader: Loader
    rows: int | None = None  # These two are known for data that is given whole.
    example: Feeds | None = None

    def __init__(self, trainer: Consumer, learn: bool) -> None:
        self._trainer, self._learn = trainer, learn
        self._encoder = BatchEncoder(trainer.model, trainer.forward, trainer.objective)

    @property
    def count(self) -> int | None:
        """The number of batches in an epoch, if it is known."""
        return self.loader.count

    @property
    def divides(self) -> bool:
        """Whether it takes a rank's share. An iterable of batches is the rank's own already."""
        return self.loader.share.ranks > 1

    @abstractmethod
    def raw_epoch(self, number: int, skip: int = 0) -> Iterator[RawBatch | None]:
        """None stands where the other ranks have a batch, and this one has not."""

    @abstractmethod
    def encode(self, raw: RawBatch) -> Batch:
        """For the trainer's present loss. Call it once for each batch of `raw_epoch`, in order."""

    @abstractmethod
    def whole(self) -> Iterator[tuple[Batch, int]]:
        """Every sample once, and how many times each batch repeats its samples."""

    @abstractmethod
    def identity(self, batches: int) -> list[Any]:
        """Tells whether a later `fit` has the same data, after that many batches of an epoch."""

    @abstractmethod
    def resumes(self, identity: list[Any], epoch: int, batches: int) -> bool:
        """Whether an epoch that was broken off had these batches."""

    def epoch(self, number: int, skip: int = 0) -> Iterator[Batch]:
        return map(self.encode, filter(None, self.raw_epoch(number, skip)))

    def announce_limits(self, asked: int) -> None:
        """Says so if the graph's only batch size overrules the one that was `asked` for."""
        size, rows = self.loader.size, self.loader.rows
        if not self.loader.full_only:
            return
        rule = f"This graph works only at the batch size that it was exported with, {size}."
        if rows is not None and rows < size:
            raise DataError(f"{rule} The data has just {rows} rows.")
        if left := (rows or 0) % size:
            warn(f"{rule} Each epoch leaves out its last short batch of {left}.")
        elif asked != size:
            warn(f"{rule} It is used in place of batch_size={asked}.")

    def refresh(self) -> None:
        """Starts afresh, since the loss or the data may have changed."""
        trainer = self._trainer
        self._encoder = BatchEncoder(trainer.model, trainer.forward, trainer.objective)

    def _batch_size(self, asked: int) -> int:
        self._trainer.model.runnable().require_axes()
        return self._encoder.encoder.only_batch or whole_number("batch_size", asked)
