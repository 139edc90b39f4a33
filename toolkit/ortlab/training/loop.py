"""The loop behind `fit` and `start`."""

import contextlib
import functools
from collections.abc import Iterator
from numbers import Integral, Number
from typing import TYPE_CHECKING, Any

from ortlab.api.callbacks import Callback, as_callbacks
from ortlab.base.errors import (
    DataError,
    LoneSampleError,
    NothingToTrainError,
    real_number,
    warn,
    whole_number,
)
from ortlab.base.locking import Uninterrupted
from ortlab.base.resource_errors import guarded
from ortlab.data.datasets import is_dataset
from ortlab.runtime.running import Abandoned, own_stopper
from ortlab.step.objective import Batch
from ortlab.training import evaluation, progress_bar
from ortlab.training.control import Control
from ortlab.training.progress import Cursor
from ortlab.training.sources import Arrays, Source, as_source
from ortlab.training.streams import Ready

if TYPE_CHECKING:
    from ortlab.api.session import Session


class Loop:
    """Making it checks the data, so that a fault is raised to the caller and not in the background.

    The session holds its latest loop. The loop does not hold the session, so that one that is dropped
    is freed at once, without the cycle collector.
    """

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
        _refuse_bare_target(validation)
        engine = self._engine = session.core.engine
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
        self._callbacks: list[Callback] = as_callbacks(callbacks)
        if isinstance(data, Iterator) and epochs > 1:
            raise DataError(
                "An iterator gives its batches once, so it cannot serve several epochs. Pass a list or a "
                "DataLoader."
            )
        with engine.model.schema.kept_if_valid():
            self._source = as_source(engine, data, batch_size, shuffle, learn=True)
            self._source.announce_limits(batch_size)
            self._validation = self._check_validation()
        self._first_trainable, self._running = engine.model.trainable, False
        progress, cursor, count = engine.progress, engine.progress.cursor, self._source.count
        # An epoch that was broken off is finished first, and counts as one of `epochs`.
        self._resumes = bool(cursor.batches) and self._source.resumes(
            cursor.data, progress.epochs, cursor.batches
        )
        self.first_step = progress.steps
        self.steps = None if count is None else max(count * epochs - cursor.batches * self._resumes, 0)

    def _check_validation(self) -> Source | None:
        """None also if it must wait for the names of columns and classes, which a loader gives as it goes."""
        if (given := self.arguments["validation"]) is None:
            return None
        if isinstance(self._source, Arrays):
            return self._open_validation()
        schema = self._engine.model.schema
        before = schema.copy()
        as_source(self._engine, given, self.arguments["batch_size"], learn=True)
        schema.restore(before)
        return None

    def _open_validation(self) -> Source:
        return as_source(self._engine, self.arguments["validation"], self.arguments["batch_size"])

    def _share_cache(self, source: Source | None) -> None:
        if isinstance(source, Arrays):
            rows = sum(each.rows for each in (self._source, self._validation) if isinstance(each, Arrays))
            source.allow_reuse(int(self.arguments["cache_mb"] * 2**20) * source.rows // rows)

    def identify_data(self) -> None:
        """Notes in a half-done epoch which data it is on. That takes a whole pass, so it is done late."""
        cursor = self._engine.progress.cursor
        if self._running and cursor.batches:
            cursor.data = self._source.identity(cursor.batches)

    @guarded
    def run(self, session: "Session", control: Control, shown: bool = False) -> None:
        with progress_bar.showing(session, self.steps) if shown else contextlib.nullcontext():
            try:
                self._call("on_start", session)
                self._train(session, control)
            except BaseException:
                self._call("on_break", session)
                raise
            self._call("on_end", session)

    def _train(self, session: "Session", control: Control) -> None:
        progress = self._engine.progress
        if not self._resumes:
            progress.cursor = Cursor()
        try:
            self._running = True
            for _ in range(self._epochs):
                if control.stopping() or not self._epoch(session, control):
                    break
        finally:
            if self._callbacks and progress.cursor.batches:
                with contextlib.suppress(DataError):  # The run's own error is the one to see.
                    self._source.refresh()
            self.identify_data()
            self._running = False

    def _epoch(self, session: "Session", control: Control) -> bool:
        progress, lone = self._engine.progress, None
        if self._callbacks:
            self._source.refresh()
        self._share_cache(self._source)
        for batch in self._source.epoch(progress.epochs, progress.cursor.batches):
            if not control.proceed():
                return False
            if control.status == "paused" or progress.steps + 1 == self.first_step + (self.steps or 0):
                self._engine.meter.hurry()
            if not all(target.weight for target in batch.targets):
                self._skip("A batch whose labels are all ignored has no loss, and was skipped.")
                continue
            try:
                loss = self._step(batch, control)
            except LoneSampleError as error:
                lone = str(error)
                self._skip("A batch of one row was skipped, since BatchNorm cannot train on it.")
                continue
            if loss is None:
                return False
            session.core.alarm.note(self._engine, loss)
            session.core.events.emit("step")
            self._call("on_step", session)
        if lone and not progress.cursor.sums:
            raise DataError(f"No batch had more than one row. {lone}")
        results = {
            "epoch": progress.epochs + 1,
            "step": progress.steps,
            "loss": evaluation.mean_loss(progress.cursor.sums),
            **{f"val_{name}": value for name, value in self._validate(session).items()},
        }
        with self._engine.model.lock, Uninterrupted():
            progress.history.epochs.append(results)
            progress.epochs, progress.cursor = progress.epochs + 1, Cursor()
        session.core.events.emit("epoch")
        self._call("on_epoch", session)
        return True

    def _step(self, batch: Batch, control: Control) -> float | None:
        """None if the run was stopped. In the background it waits while all is frozen."""
        core, stopper = self._engine.model, own_stopper()
        while True:
            before = core.trainable
            try:
                stopper.gives_up = control.stopping
                return self._engine.step(batch, control.stopping, functools.partial(self._count, batch))
            except Abandoned:
                return None
            except NothingToTrainError:
                from_the_start = self._engine.progress.steps == self.first_step and (
                    not self._first_trainable or before is core.trainable is self._first_trainable
                )
                if from_the_start or not control.background:
                    raise
            finally:
                stopper.gives_up = bool
            if core.trainable is before:
                control.hold(
                    "Nothing is trainable, so the run waits. It goes on when a weight that the loss depends "
                    "on is unfrozen.",
                    until=lambda before=before: core.trainable is not before,  # type: ignore[misc]
                )
            if control.stopping():
                return None

    def _validate(self, session: "Session") -> dict[str, float]:
        if (given := self.arguments["validation"]) is None:
            return {}
        if self._validation is None:
            self._validation = self._open_validation()
        elif self._callbacks:
            self._validation.refresh()
        if isinstance(given, Iterator) and isinstance(self._validation, Ready) and self._epochs > 1:
            self._validation.keep()
        self._share_cache(self._validation)
        return evaluation.evaluate(self._engine, self._validation, session.core.metrics)

    def _skip(self, why: str) -> None:
        warn(why)
        self._engine.progress.cursor.batches += 1

    def _count(self, batch: Batch, parts: list[float]) -> None:
        cursor = self._engine.progress.cursor
        cursor.batches += 1
        evaluation.add_parts(cursor.sums, batch, parts)

    def _call(self, hook: str, session: "Session") -> None:
        for callback in self._callbacks:
            getattr(callback, hook)(session)


def _refuse_bare_target(validation: Any) -> None:
    """scikit-learn and Keras take `fit(x, y)`. Here `y` would be the validation data."""
    first = validation
    while isinstance(first, list) and first:
        first = first[0]
    labels = isinstance(validation, list) and isinstance(first, Number | str)
    if labels or (hasattr(validation, "shape") and not is_dataset(validation)):
        raise DataError(
            "The second argument of fit is the validation data, not the target. Put inputs and target in "
            "one tuple: fit((x, y)), or fit((x, y), validation=(x_val, y_val))."
        )
