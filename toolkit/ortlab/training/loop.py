"""The loop behind `fit` and `start`."""

import functools
import warnings
from collections.abc import Iterator
from numbers import Integral
from typing import TYPE_CHECKING, Any

from ortlab.data.batches import Arrays, as_source
from ortlab.errors import DataError, real_number, whole_number
from ortlab.locking import Uninterrupted
from ortlab.step.objective import Batch
from ortlab.training import evaluation
from ortlab.training.callbacks import as_callbacks
from ortlab.training.control import Control
from ortlab.training.engine import Cursor

if TYPE_CHECKING:
    from ortlab.training.session import Session


class Loop:
    """Making it checks the data, so that a fault is raised to the caller and not in the background."""

    def __init__(
        self,
        session: "Session",
        data: Any,
        validation: Any,
        epochs: int,
        batch_size: int,
        shuffle: bool,
        callbacks: Any,
        cache_mb: float,
    ) -> None:
        self._session, self._engine = session, session.core.engine
        self.arguments = {
            "data": data,
            "validation": validation,
            "epochs": whole_number("epochs", epochs, least=0),
            "batch_size": int(batch_size) if isinstance(batch_size, Integral) else batch_size,
            "shuffle": bool(shuffle),
            "callbacks": callbacks,
            "cache_mb": real_number("cache_mb", cache_mb),
        }
        self._epochs = self.arguments["epochs"]
        self._callbacks = as_callbacks(callbacks)
        if isinstance(data, Iterator) and epochs > 1:
            raise DataError(
                "An iterator gives its batches once, so it cannot serve several epochs. Pass a list or a "
                "DataLoader."
            )
        self._source = as_source(self._engine, data, batch_size, shuffle)
        if isinstance(self._source, Arrays):
            self._source.announce_limits(batch_size)
        validation = list(validation) if isinstance(validation, Iterator) else validation
        self._validation = None if validation is None else as_source(self._engine, validation, batch_size)
        self._share_cache(int(cache_mb * 2**20))
        cursor, count = self._engine.progress.cursor, self._source.count
        # An epoch that was broken off is finished first, and counts as one of `epochs`.
        self._resumes = bool(cursor.data) and cursor.data == self._source.identity
        self.first_step = self._engine.progress.steps
        self.steps = None if count is None else max(count * epochs - cursor.batches * self._resumes, 0)

    def _share_cache(self, budget: int) -> None:
        sources = [each for each in (self._source, self._validation) if isinstance(each, Arrays)]
        for source in sources:
            source.allow_reuse(budget * source.rows // sum(each.rows for each in sources))

    def run(self, control: Control) -> None:
        self._call("on_start")
        if not self._resumes:
            self._engine.progress.cursor = Cursor(self._source.identity)
        for _ in range(self._epochs):
            if control.stopping() or not self._epoch(control):
                break
        self._call("on_end")

    def _epoch(self, control: Control) -> bool:
        progress = self._engine.progress
        for batch in self._source.epoch(progress.epochs, progress.cursor.batches):
            if not control.proceed():
                return False
            if control.status == "paused" or progress.steps + 1 == self.first_step + (self.steps or 0):
                self._engine.meter.hurry()
            if not all(target.weight for target in batch.targets):
                warnings.warn(
                    "A batch whose labels are all ignored has no loss, and was skipped.", stacklevel=1
                )
                progress.cursor.batches += 1
            elif self._engine.step(batch, control.stopping, functools.partial(self._count, batch)) is None:
                return False
            else:
                self._session.core.events.emit("step")
                self._call("on_step")
        results = {
            "epoch": progress.epochs + 1,
            "step": progress.steps,
            "loss": evaluation.mean_loss(progress.cursor.sums),
        }
        if self._validation is not None:
            measured = evaluation.evaluate(self._engine, self._validation, self._session.core.metrics)
            results |= {f"val_{name}": value for name, value in measured.items()}
        with self._engine.model.core.lock, Uninterrupted():
            progress.history.epochs.append(results)
            progress.epochs, progress.cursor = progress.epochs + 1, Cursor(self._source.identity)
        self._session.core.events.emit("epoch")
        self._call("on_epoch")
        return True

    def _count(self, batch: Batch, parts: list[float]) -> None:
        cursor = self._engine.progress.cursor
        cursor.batches += 1
        evaluation.add_parts(cursor.sums, batch, parts)

    def _call(self, hook: str) -> None:
        for callback in self._callbacks:
            getattr(callback, hook)(self._session)
