"""The loop behind `fit` and `start`."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from numbers import Number
from typing import Any

from ortlab.base.errors import (
    DataError,
    LoneSampleError,
    NothingToTrainError,
    warn,
)
from ortlab.base.locking import Uninterrupted
from ortlab.base.resource_errors import guarded
from ortlab.data.datasets import is_dataset
from ortlab.data.text import TextPreparation
from ortlab.runtime.running import Abandoned, own_stopper
from ortlab.step.objective import Batch
from ortlab.step.reducing import has_labels
from ortlab.training import evaluation
from ortlab.training.control import Control
from ortlab.training.sources import Source, StreamSource, WholeSource, as_source
from ortlab.training.state import Cursor, Run
from ortlab.training.trainer import Trainer

Hooks = Callable[[str], None]  # Calls the callbacks' method of this name.
Display = Callable[[int | None], AbstractContextManager[object]]  # Shows a run of this many steps.
Turn = tuple[Batch, tuple[float, ...]]  # A batch, and the denominators of all ranks' batches together.


class Loop:
    """Making it checks the data, so that a fault is raised to the caller and not in the background."""

    def __init__(self, trainer: Trainer, run: Run, hooks: Hooks | None = None) -> None:
        self._trainer, self._run, self._hooks = trainer, run, hooks
        self.arguments = run.arguments
        data, epochs, batch_size, shuffle = (
            run.arguments[key] for key in ("data", "epochs", "batch_size", "shuffle")
        )
        preparation = trainer.model.preprocessor.preparation
        if not (isinstance(preparation, TextPreparation) and preparation.causal):  # Its texts need no target.
            _refuse_bare_target(run.arguments["validation"])
        self._epochs = epochs
        if isinstance(data, Iterator) and epochs > 1:
            raise DataError(
                "An iterator gives its batches once, so it cannot serve several epochs. Pass a list or a "
                "DataLoader."
            )
        with trainer.model.preprocessor.kept_if_valid():
            self._source = as_source(trainer, data, batch_size, shuffle, learn=True, share=trainer.share)
            self._source.announce_limits(batch_size)
            self._validation = self._check_validation()
        self._first_trainable = trainer.model.trainable
        state, cursor, count = trainer.state, trainer.state.cursor, self._source.count
        # An epoch that was broken off is finished first, and counts as one of `epochs`.
        self._resumes = self._can_resume()
        run.first_step = state.steps
        run.steps = None if count is None else max(count * epochs - cursor.batches * self._resumes, 0)
        self._last_step = state.steps + (run.steps or 0) - 1

    def _can_resume(self) -> bool:
        state, cursor = self._trainer.state, self._trainer.state.cursor
        return bool(cursor.batches) and self._source.resumes(cursor.data, state.epochs, cursor.batches)

    def _check_validation(self) -> Source | None:
        """None also if it must wait for the names of columns and classes, which a loader gives as it goes."""
        if (given := self.arguments["validation"]) is None:
            return None
        if isinstance(self._source, WholeSource):
            return self._open_validation()
        preprocessor = self._trainer.model.preprocessor
        before = preprocessor.copy()
        as_source(self._trainer, given, self.arguments["batch_size"], learn=True)
        preprocessor.restore(before)
        return None

    def _open_validation(self) -> Source:
        return as_source(
            self._trainer,
            self.arguments["validation"],
            self.arguments["batch_size"],
            share=self._trainer.share,
        )

    def _share_cache(self, source: Source | None) -> None:
        if isinstance(source, WholeSource):
            rows = sum(
                each.rows for each in (self._source, self._validation) if isinstance(each, WholeSource)
            )
            source.allow_reuse(int(self.arguments["cache_mb"] * 2**20) * source.rows // rows)

    @guarded
    def train(self, control: Control, display: Display | None = None) -> None:
        with display(self._run.steps) if display else contextlib.nullcontext():
            try:
                self._call("on_start")
                self._train(control)
            except BaseException:
                self._call("on_break")
                raise
            self._call("on_end")
            self._trainer.state.best = {}

    def _train(self, control: Control) -> None:
        state = self._trainer.state
        if not self._resumes:
            state.cursor = Cursor()
        try:
            self._run.identity = self._source.identity
            for number in range(1, self._epochs + 1):
                if self._stops_between_epochs(control) or not self._epoch(
                    control, last=number == self._epochs
                ):
                    break
        finally:
            with contextlib.suppress(DataError):  # The run's own error is the one to see.
                if self._hooks and state.cursor.batches:
                    self._source.refresh()
                self._trainer.identify_data()
            self._run.identity = None

    def _stops_between_epochs(self, control: Control) -> bool:
        return control.stopping()

    def _turns(self, control: Control) -> Iterator[Turn | None]:
        """None if the run is stopped. A batch is encoded after a pause, which may change the loss."""
        state = self._trainer.state
        for raw in filter(None, self._source.raw_epoch(state.epochs, state.cursor.batches)):
            if control.proceed():
                batch = self._source.encode(raw)
                yield batch, batch.denominators
            else:
                yield None

    def _epoch(self, control: Control, last: bool) -> bool:
        state, lone = self._trainer.state, None
        if self._hooks:
            self._source.refresh()
        self._share_cache(self._source)
        for turn in self._turns(control):
            if turn is None:
                return False
            if state.steps == self._last_step or control.paused:
                self._trainer.meter.hurry()
            if not has_labels(*turn):
                self._skip("A batch whose labels are all ignored has no loss, and was skipped.")
                continue
            try:
                loss = self._step(turn, control)
            except LoneSampleError as error:
                lone = str(error)
                self._skip("A batch of one row was skipped, since BatchNorm cannot train on it.")
                continue
            if loss is None:
                return False
            self._trainer.announce_step(loss)
            self._call("on_step")
        if lone and not state.cursor.sums:
            raise DataError(f"No batch had more than one row. {lone}")
        if last:
            self._trainer.apply_leftover()
        results = {
            "epoch": state.epochs + 1,
            "step": state.steps,
            "loss": evaluation.mean_loss(state.cursor.sums),
            **{f"val_{name}": value for name, value in self._validate().items()},
        }
        with self._trainer.model.lock, Uninterrupted():
            state.history.epochs.append(results)
            state.epochs, state.cursor = state.epochs + 1, Cursor()
        self._trainer.events.emit("epoch")
        self._call("on_epoch")
        return True

    def _step(self, turn: Turn, control: Control) -> float | None:
        """None if the run was stopped. In the background it waits while all is frozen."""
        model, stopper = self._trainer.model, own_stopper()
        while True:
            before = model.trainable
            try:
                stopper.gives_up = control.stopping
                return self._trainer.step(
                    turn[0], control.stopping, functools.partial(self._count, turn), turn[1]
                )
            except Abandoned:
                return None
            except NothingToTrainError:
                from_the_start = self._trainer.state.steps == self._run.first_step and (
                    not self._first_trainable or before is model.trainable is self._first_trainable
                )
                if from_the_start or not control.background:
                    raise
            finally:
                stopper.gives_up = bool
            if model.trainable is before:
                control.hold(
                    "Nothing is trainable, so the run waits. It goes on when a weight that the loss depends "
                    "on is unfrozen.",
                    until=lambda before=before: model.trainable is not before,  # type: ignore[misc]
                )
            if control.stopping():
                return None

    def _validate(self) -> dict[str, float]:
        if (given := self.arguments["validation"]) is None:
            return {}
        if self._validation is None:
            self._validation = self._open_validation()
        elif self._hooks:
            self._validation.refresh()
        if isinstance(given, Iterator) and isinstance(self._validation, StreamSource) and self._epochs > 1:
            self._validation.keep()
        self._share_cache(self._validation)
        return self._evaluate(self._validation)

    def _evaluate(self, source: Source) -> dict[str, float]:
        return evaluation.evaluate(self._trainer, source, self._trainer.metrics)

    def _skip(self, why: str) -> None:
        warn(why)
        self._trainer.state.cursor.batches += 1

    def _count(self, turn: Turn, parts: list[float]) -> None:
        cursor, (batch, whole) = self._trainer.state.cursor, turn
        cursor.batches += 1
        if self._trainer.share.ranks > 1:  # The parts are those of all ranks' batches.
            targets = (each._replace(denominator=n) for each, n in zip(batch.targets, whole, strict=True))
            batch = batch._replace(targets=tuple(targets))
        evaluation.add_parts(cursor.sums, batch, parts)

    def _call(self, hook: str) -> None:
        if self._hooks:
            self._hooks(hook)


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
