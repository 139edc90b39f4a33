"""One training step, and all the state that steps build up."""

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ortlab.errors import DataError, DivergedError, ModelError
from ortlab.graph.signature import Array
from ortlab.inference.forward import Forward
from ortlab.locking import Uninterrupted
from ortlab.model.model import Model, Snapshot
from ortlab.training.history import History
from ortlab.training.objective import Batch, Objective
from ortlab.training.optimizers import Optimizer
from ortlab.training.programs import EvalProgram, LossGraph, TrainingProgram
from ortlab.training.schedules import rate_at
from ortlab.training.updates import State, Updater


@dataclass
class Cursor:
    """How far into an epoch the session is, and that epoch's sums of each loss and of its weights."""

    data: list[Any] = field(default_factory=list)  # Tells whether a later `fit` has the same batches.
    batches: int = 0
    sums: list[list[float]] = field(default_factory=list)


@dataclass
class Progress:
    """Everything that `reset` clears and `save` stores, besides the weights."""

    steps: int = 0
    epochs: int = 0
    cursor: Cursor = field(default_factory=Cursor)
    history: History = field(default_factory=History)
    state: State = field(default_factory=State)
    pending: dict[str, Array] = field(default_factory=dict)  # Gradients summed since the last update.


class Engine:
    def __init__(
        self, model: Model, loss: Any, optimizer: Optimizer, accumulate: int, seed: int, threads: int | None
    ) -> None:
        self.model, self.optimizer = model, optimizer
        self.accumulate, self.seed, self.threads = accumulate, seed, threads
        self.forward = Forward(model, threads)
        self.objective = Objective(model, self.forward, loss)
        self.first_values = Snapshot(model)
        self.progress = Progress()
        self.last_batch: Batch | None = None  # Without its data: `export_artifacts` needs its forms.
        self._programs: dict[str, tuple[Any, Any]] = {}
        self._updater: Updater | None = None

    def batch(self, inputs: Any, target: Any) -> Batch:
        return self.objective.batch(self.forward.signature.clean(inputs), target)

    def step(
        self,
        batch: Batch,
        cancelled: Callable[[], bool] = bool,
        done: Callable[[list[float]], None] | None = None,
    ) -> float | None:
        """Either all of a step happens, `done` included, or none of it. Returns None if `cancelled`."""
        with self.model._lock:
            program = self.training_program(batch)
            if not program.gradients:
                why = (
                    "The loss depends on no trainable weight"
                    if self.model._trainable
                    else "Nothing is trainable"
                )
                raise ModelError(f"{why}. Use model.unfreeze(), or see model.diagnose().")
            loss, parts, squares = self._run(program, batch)
            progress, optimizer = self.progress, self.optimizer
            rate = rate_at(optimizer.lr, progress.state.updates)
            if cancelled():
                return None
            self.model._preserve(program.changes)
            with Uninterrupted():
                if (progress.steps + 1) % self.accumulate:
                    progress.pending = {
                        name: new + progress.pending.get(name, 0) for name, new in program.gradients.items()
                    }
                else:
                    self._update(program, optimizer, rate, squares)
                for tensor, statistic in program.statistics.items():
                    tensor.array[...] = statistic
                progress.steps += 1
                progress.history.lr.append(rate)
                progress.history.loss.append(loss)
                if done is not None:
                    done(parts)
            return loss

    def gradients(self, batch: Batch) -> dict[str, Array]:
        with self.model._lock:
            trainable, program = self.model.trainable, self.training_program(batch)
            self._run(program, batch)
            parameters = self.model.parameters
            return {
                name: program.gradients[name].copy()
                if name in program.gradients
                else np.zeros(parameters[name].shape, np.float32)
                for name in trainable
            }

    def reset(self) -> None:
        with self.model._lock, Uninterrupted():
            self.progress, self._updater = Progress(), None
            self.first_values.restore()

    def training_program(self, batch: Batch) -> TrainingProgram:
        trainable = self.model._trainable

        def build() -> TrainingProgram:
            return TrainingProgram(
                LossGraph(self.model, batch.terms, batch.forms, True, trainable), self.threads
            )

        program: TrainingProgram = self._cached("training", batch, trainable, build)
        return program

    def eval_program(self, batch: Batch) -> EvalProgram:
        def build() -> EvalProgram:
            return EvalProgram(
                LossGraph(self.model, batch.terms, batch.forms, False), batch.terms, self.threads
            )

        program: EvalProgram = self._cached("eval", batch, None, build)
        return program

    def _cached(self, role: str, batch: Batch, detail: Any, build: Callable[[], Any]) -> Any:
        key = (self.model._revision, id(batch.terms), batch.forms, detail)
        if role not in self._programs or self._programs[role][0] != key:
            self._programs.pop(role, None)  # Free its memory first.
            self._programs[role] = key, build()
            if role == "training" or self.last_batch is None:
                self.last_batch = Batch(
                    {}, batch.terms, tuple(each._replace(arrays=()) for each in batch.targets)
                )
        return self._programs[role][1]

    def _run(self, program: TrainingProgram, batch: Batch) -> tuple[float, list[float], list[float]]:
        if not all(target.weight for target in batch.targets):
            raise DataError("Every label in the target is ignored, so the batch has no loss.")
        # Hashed, because the runtime's seed counts up: the next step would repeat this one's noise.
        digest = hashlib.blake2b(b"%d %d" % (self.seed, self.progress.steps), digest_size=4).digest()
        loss, parts, squares = program.run(batch, int.from_bytes(digest) >> 2)
        if not math.isfinite(loss + sum(squares)):
            raise self._diverged(program, loss, squares)
        return loss, parts, squares[: len(program.gradients)]

    def _diverged(self, program: TrainingProgram, loss: float, squares: list[float]) -> DivergedError:
        what = f"the loss is {loss}"
        if math.isfinite(loss):
            tensor = next(
                each
                for each, square in zip(program.changes, squares, strict=True)
                if not math.isfinite(square)
            )
            what = (
                f"the {'new value' if tensor in program.statistics else 'gradient'} of '{tensor.name}' is "
                "NaN or overflows"
            )
        return DivergedError(
            f"Training diverged at step {self.progress.steps + 1}: {what}. Nothing was changed in this step. "
            "Lower the learning rate, set clip_norm, or scale the inputs; session.reset() starts afresh."
        )

    def _update(
        self, program: TrainingProgram, optimizer: Optimizer, rate: float, squares: list[float]
    ) -> None:
        progress, updater = self.progress, self._updater
        if (
            updater is None
            or updater.optimizer is not optimizer
            or updater.gradients is not program.gradients
        ):
            self._mark(updater, optimizer, program)
            updater = self._updater = Updater(optimizer, program.weights, program.gradients, progress.state)
        if self.accumulate > 1:
            for name, gradient in program.gradients.items():
                gradient += progress.pending.get(name, 0)
                gradient /= self.accumulate
            squares = [float(np.square(gradient).sum()) for gradient in program.gradients.values()]
        updater.apply(rate, math.sqrt(sum(squares)))
        progress.pending = {}

    def _mark(self, before: Updater | None, optimizer: Optimizer, program: TrainingProgram) -> None:
        marks, step = self.progress.history.marks, self.progress.steps
        if before is not None and before.optimizer != optimizer:
            marks.append(
                (step, type(optimizer).__name__ + ("" if callable(optimizer.lr) else f" {optimizer.lr:g}"))
            )
        if before is not None and before.gradients.keys() != program.gradients.keys():
            marks.append((step, f"{len(program.gradients)} trainable"))
