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
    UsageError,
    warn,
)
from ortlab.base.locking import Uninterrupted
from ortlab.base.resource_errors import guarded
from ortlab.data.datasets import is_dataset
from ortlab.runtime.running import Abandoned, own_stopper
from ortlab.step.objective import Batch
from ortlab.training import evaluation
from ortlab.training.control import Control
from ortlab.training.sources import Arrays, Source, as_source
from ortlab.training.state import Cursor, Run
from ortlab.training.streams import Ready
from ortlab.training.trainer import Trainer

Hooks = Callable[[str], None]  # Calls the callbacks' method of this name.
Display = Callable[[int | None], AbstractContextManager[object]]  # Shows a run of this many steps.


def fit(trainer: Trainer, run: Run, hooks: Hooks | None, display: Display | None) -> None:
    with (control := _new_control(trainer, paused=False)).claim:
        control.run(functools.partial(_begin(trainer, run, hooks, control).train, control, display))


def start(trainer: Trainer, run: Run, hooks: Hooks | None, paused: bool) -> None:
    with (control := _new_control(trainer, paused)).claim, trainer.starting:
        trainer.model.step_lock.delays_fork = True
        control.start(functools.partial(_begin(trainer, run, hooks, control).train, control))


def _new_control(trainer: Trainer, paused: bool) -> Control:
    return Control(functools.partial(trainer.events.emit, "status"), paused)


def _begin(trainer: Trainer, run: Run, hooks: Hooks | None, control: Control) -> "Loop":
    """Makes this the latest run, if no other is active and its data is sound."""
    with trainer.starting:
        if trainer.control is not None and trainer.control.active:
            raise UsageError(
                f"The session has a run already, which is {trainer.control.status}. Stop it, or wait for it."
            )
        loop = Loop(trainer, run, hooks)
        # The earlier run is freed here, and Python drops an interrupt that comes in a finalizer.
        with Uninterrupted():
            trainer.model.runs.add(control)
            trainer.run, trainer.control = run, control
    return loop


class Loop:
    """Making it checks the data, so that a fault is raised to the caller and not in the background."""

    def __init__(self, trainer: Trainer, run: Run, hooks: Hooks | None = None) -> None:
        self._trainer, self._run, self._hooks = trainer, run, hooks
        self.arguments = run.arguments
        data, epochs, batch_size, shuffle = (
            run.arguments[key] for key in ("data", "epochs", "batch_size", "shuffle")
        )
        _refuse_bare_target(run.arguments["validation"])
        self._epochs = epochs
        if isinstance(data, Iterator) and epochs > 1:
            raise DataError(
                "An iterator gives its batches once, so it cannot serve several epochs. Pass a list or a "
                "DataLoader."
            )
        with trainer.model.preprocessor.kept_if_valid():
            self._source = as_source(trainer, data, batch_size, shuffle, learn=True)
            self._source.announce_limits(batch_size)
            self._validation = self._check_validation()
        self._first_trainable = trainer.model.trainable
        state, cursor, count = trainer.state, trainer.state.cursor, self._source.count
        # An epoch that was broken off is finished first, and counts as one of `epochs`.
        self._resumes = bool(cursor.batches) and self._source.resumes(
            cursor.data, state.epochs, cursor.batches
        )
        run.first_step = state.steps
        run.steps = None if count is None else max(count * epochs - cursor.batches * self._resumes, 0)

    def _check_validation(self) -> Source | None:
        """None also if it must wait for the names of columns and classes, which a loader gives as it goes."""
        if (given := self.arguments["validation"]) is None:
            return None
        if isinstance(self._source, Arrays):
            return self._open_validation()
        preprocessor = self._trainer.model.preprocessor
        before = preprocessor.copy()
        as_source(self._trainer, given, self.arguments["batch_size"], learn=True)
        preprocessor.restore(before)
        return None

    def _open_validation(self) -> Source:
        return as_source(self._trainer, self.arguments["validation"], self.arguments["batch_size"])

    def _share_cache(self, source: Source | None) -> None:
        if isinstance(source, Arrays):
            rows = sum(each.rows for each in (self._source, self._validation) if isinstance(each, Arrays))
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
            for _ in range(self._epochs):
                if control.stopping() or not self._epoch(control):
                    break
        finally:
            if self._hooks and state.cursor.batches:
                with contextlib.suppress(DataError):  # The run's own error is the one to see.
                    self._source.refresh()
            self._trainer.identify_data()
            self._run.identity = None

    def _epoch(self, control: Control) -> bool:
        state, lone = self._trainer.state, None
        if self._hooks:
            self._source.refresh()
        self._share_cache(self._source)
        for batch in self._source.epoch(state.epochs, state.cursor.batches):
            if not control.proceed():
                return False
            if control.status == "paused" or state.steps + 1 == self._run.first_step + (self._run.steps or 0):
                self._trainer.meter.hurry()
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
            self._trainer.announce_step(loss)
            self._call("on_step")
        if lone and not state.cursor.sums:
            raise DataError(f"No batch had more than one row. {lone}")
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

    def _step(self, batch: Batch, control: Control) -> float | None:
        """None if the run was stopped. In the background it waits while all is frozen."""
        core, stopper = self._trainer.model, own_stopper()
        while True:
            before = core.trainable
            try:
                stopper.gives_up = control.stopping
                return self._trainer.step(batch, control.stopping, functools.partial(self._count, batch))
            except Abandoned:
                return None
            except NothingToTrainError:
                from_the_start = self._trainer.state.steps == self._run.first_step and (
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

    def _validate(self) -> dict[str, float]:
        if (given := self.arguments["validation"]) is None:
            return {}
        if self._validation is None:
            self._validation = self._open_validation()
        elif self._hooks:
            self._validation.refresh()
        if isinstance(given, Iterator) and isinstance(self._validation, Ready) and self._epochs > 1:
            self._validation.keep()
        self._share_cache(self._validation)
        return evaluation.evaluate(self._trainer, self._validation, self._trainer.metrics)

    def _skip(self, why: str) -> None:
        warn(why)
        self._trainer.state.cursor.batches += 1

    def _count(self, batch: Batch, parts: list[float]) -> None:
        cursor = self._trainer.state.cursor
        cursor.batches += 1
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
