"""One training step, and all the state that steps build up."""

import hashlib
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ortlab.arrays import sum_of_squares
from ortlab.data.batches import Reuse
from ortlab.errors import DataError, DivergedError, ModelError
from ortlab.graph.signature import Array
from ortlab.inference.forward import Forward
from ortlab.locking import Uninterrupted
from ortlab.model.model import Model
from ortlab.model.snapshot import Snapshot
from ortlab.step.losses.base import Form
from ortlab.step.objective import Batch, Objective, Term
from ortlab.step.optimizers import Optimizer
from ortlab.step.programs import EvalProgram, LossGraph, NothingToReuse, TrainingProgram
from ortlab.step.schedules import rate_at
from ortlab.step.updates import State, Updater
from ortlab.training.fast_check import FastCheck
from ortlab.training.history import History
from ortlab.training.update_norms import NormMeter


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
        self._loss, self._contents = loss, model.core.contents
        self._forward = Forward(model, threads)
        self._objective: Objective | None = Objective(model, self._forward, loss)
        self.first_values = Snapshot(model)
        self.progress = Progress()
        self.last_batch: Batch | None = None  # Without its data: `export_artifacts` needs its forms.
        self._programs: dict[tuple[bool, bool], tuple[Any, Any]] = {}
        self._updater: Updater | None = None
        self._fast_check: FastCheck | None = None
        self._prepacks = True
        self.meter = NormMeter(model)
        self.used = optimizer, model.core.trainable  # In the last step.

    @property
    def forward(self) -> Forward:
        if self._contents is not self.model.core.contents:
            self.follow_graph()
        return self._forward

    @property
    def objective(self) -> Objective:
        forward = self.forward
        if self._objective is None:
            self._objective = Objective(self.model, forward, self._loss)
        return self._objective

    def follow_graph(self) -> None:
        """After `replace_head` or `add_lora`, drop what was built or gathered for the old graph."""
        with self.model.core.lock:
            if (contents := self.model.core.contents) is self._contents:
                return
            self._forward, self._objective = Forward(self.model, self.threads), None
            self._programs, self._updater, self.last_batch = {}, None, None
            progress = self.progress
            for tensor in set(self._contents.tensors).difference(contents.tensors):
                progress.state.slots.pop(tensor.name, None)
                progress.pending.pop(tensor.name, None)
                self.first_values.values.pop(tensor, None)
            if progress.steps:
                progress.history.marks.append((progress.steps, "new layers"))
            self._contents = contents

    def usual_loss(self) -> tuple[tuple[Term, ...], tuple[Form, ...]]:
        """The terms and forms of the last batch; or, before any, those that are usual for the loss."""
        objective = self.objective
        if self.last_batch is not None:
            return self.last_batch.terms, self.last_batch.forms
        return objective.terms(), tuple(term.loss.usual_form(term.heads) for term in objective.terms())

    def batch(self, inputs: Any, target: Any, learn: bool = False) -> Batch:
        revision = self.model.core.revision
        if self._fast_check and (batch := self._fast_check.batch(inputs, target, revision)):
            return batch
        objective = self.objective
        batch = objective.checked(inputs, target, learn)
        self._fast_check = (
            FastCheck.of(batch, revision)
            if objective.follows_shapes and not isinstance(target, Mapping)
            else None
        )
        return batch

    def step(
        self,
        batch: Batch,
        cancelled: Callable[[], bool] = bool,
        done: Callable[[list[float]], None] | None = None,
    ) -> float | None:
        """Either all of a step happens, `done` included, or none of it. Returns None if `cancelled`."""
        with self.model.core.lock:
            program = self.training_program(batch)
            if not program.gradients:
                why = (
                    "The loss depends on no trainable weight"
                    if self.model.core.trainable
                    else "Nothing is trainable"
                )
                raise ModelError(f"{why}. Use model.unfreeze(), or see model.diagnose().")
            loss, parts, norm = self._run(program, batch)
            progress, optimizer = self.progress, self.optimizer
            rate = rate_at(optimizer.lr, progress.state.updates)
            if cancelled():
                return None
            self.model.core.preserve(program.changes)
            with Uninterrupted():
                if (progress.steps + 1) % self.accumulate:
                    progress.pending = {
                        name: new + progress.pending.get(name, 0) for name, new in program.gradients.items()
                    }
                else:
                    self._update(program, optimizer, rate, norm)
                for tensor, statistic in program.statistics.items():
                    tensor.array[...] = statistic
                progress.steps += 1
                self.used = optimizer, program.trainable
                progress.history.lr.append(rate)
                progress.history.loss.append(loss)
                if done is not None:
                    done(parts)
        self.meter.announce()
        return loss

    def gradients(self, batch: Batch) -> dict[str, Array]:
        with self.model.core.lock:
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
        with self.model.core.lock, Uninterrupted():
            self.progress, self._updater = Progress(), None
            self.model.core.write(self.first_values.values)
            self.meter.clear()
        self.model.core.events.emit("values")  # Not under the lock, which a listener may want.
        self.meter.announce()

    def training_program(self, batch: Batch) -> TrainingProgram:
        program: TrainingProgram = self._program(True, batch, batch.reuse)
        return program

    def eval_program(self, batch: Batch) -> EvalProgram:
        program: EvalProgram = self._program(False, batch, batch.reuse)
        return program

    def _program(self, training: bool, batch: Batch, reuse: Reuse | None) -> Any:
        """One that reuses has a place of its own, so that a call from another cell does not displace it."""
        model, role = self.model, (training, reuse is not None)
        trainable = model.core.trainable
        key = (
            model.core.revision,
            id(batch.terms),
            batch.forms,
            any(role) and trainable,
            reuse and reuse.key,
        )
        kept = self._programs.get(role)
        if training and kept and kept[1] and kept[1].prepacked.stale:
            # A frozen weight was assigned. That may happen in every step, so none is built in again.
            self._prepacks, kept = self._prepacks and kept[0] != key, None
        if kept is None or kept[0] != key:
            # Free the memory of all that is stale first.
            del kept
            self._programs = {
                other: entry
                for other, entry in self._programs.items()
                if other != role and entry[0][0] == key[0] and entry[0][3] in (False, trainable)
            }
            if training and self._updater is not None:
                self._updater.release()
            kept = self._programs[role] = key, self._build(training, batch, trainable, reuse)
            if training or self.last_batch is None:
                self.last_batch = Batch(
                    {}, batch.terms, tuple(each._replace(arrays=()) for each in batch.targets)
                )
        return kept[1] or self._program(training, batch, None)

    def _build(self, training: bool, batch: Batch, trainable: frozenset[str], reuse: Reuse | None) -> Any:
        weights = (each.name for each in self.model.core.contents.tensors if each.kind == "weight")
        if reuse and trainable.issuperset(weights):
            return None
        graph = LossGraph(
            self.model,
            batch.terms,
            batch.forms,
            training,
            trainable if training else (),
            reuse=reuse,
            prepack=training and self._prepacks,
        )
        try:
            return (
                TrainingProgram(graph, self.threads)
                if training
                else EvalProgram(graph, batch.terms, self.threads)
            )
        except NothingToReuse:
            return None

    def _run(self, program: TrainingProgram, batch: Batch) -> tuple[float, list[float], float]:
        for target in batch.targets:
            if not target.weight:
                raise DataError("Every label in the target is ignored, so the batch has no loss.")
        loss, parts = program.run(batch, self._step_seed() if program.draws else 0)
        if not math.isfinite(loss + (norm := program.norm())):
            raise self._diverged(program, loss)
        return loss, parts, norm

    def _step_seed(self) -> int:
        """Hashed, because the runtime's seed counts up: the next step would repeat this one's noise."""
        digest = hashlib.blake2b(b"%d %d" % (self.seed, self.progress.steps), digest_size=4).digest()
        return int.from_bytes(digest) >> 2

    def _diverged(self, program: TrainingProgram, loss: float) -> DivergedError:
        what = f"the loss is {loss}"
        if math.isfinite(loss):
            arrays = [*program.gradients.values(), *program.statistics.values()]
            tensor = program.changes[int(np.argmax([sum_of_squares(array) for array in arrays]))]
            what = (
                f"the {'new value' if tensor in program.statistics else 'gradient'} of '{tensor.name}' is "
                "NaN or overflows"
            )
        return DivergedError(
            f"Training diverged at step {self.progress.steps + 1}: {what}. Nothing was changed in this step. "
            "Lower the learning rate, set clip_norm, or scale the inputs; session.reset() starts afresh."
        )

    def _update(self, program: TrainingProgram, optimizer: Optimizer, rate: float, norm: float) -> None:
        progress, updater = self.progress, self._updater
        if (
            updater is None
            or updater.optimizer is not optimizer
            or updater.gradients is not program.gradients
        ):
            self._mark(updater, optimizer, program)
            updater = self._updater = Updater(
                optimizer, program.weights, program.gradients, progress.state, self.threads
            )
        if self.accumulate > 1:
            for name, gradient in program.gradients.items():
                gradient += progress.pending.get(name, 0)
                gradient /= self.accumulate
            norm = program.norm()
        self.meter.before(program.weights, program.gradients)
        updater.apply(rate, norm)
        self.meter.after(program.weights)
        progress.pending = {}

    def _mark(self, before: Updater | None, optimizer: Optimizer, program: TrainingProgram) -> None:
        marks, step = self.progress.history.marks, self.progress.steps
        if before is not None and before.optimizer != optimizer:
            marks.append(
                (step, type(optimizer).__name__ + ("" if callable(optimizer.lr) else f" {optimizer.lr:g}"))
            )
        if before is not None and before.names != program.gradients.keys():
            marks.append((step, f"{len(program.gradients)} trainable"))
