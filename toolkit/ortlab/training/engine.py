"""One training step, and all the state that steps build up."""

import math
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ortlab.base.errors import DataError, NothingToTrainError, UsageError
from ortlab.base.locking import Uninterrupted
from ortlab.graph.signature import Array
from ortlab.inference.forward import Forward
from ortlab.losses.base import Form
from ortlab.model.snapshot import Snapshot
from ortlab.model.state import ModelState
from ortlab.model.tensor import Tensor
from ortlab.optim.base import Optimizer
from ortlab.optim.patterns import ByPattern
from ortlab.runtime.devices import CPU, Device
from ortlab.step.cross_check import cross_check
from ortlab.step.device_memory import DeviceMemory
from ortlab.step.memory import HostMemory
from ortlab.step.objective import Batch, Objective, Term
from ortlab.step.program_cache import ProgramCache
from ortlab.step.programs import EvalProgram, TrainingProgram
from ortlab.training import divergence, marks
from ortlab.training.fast_check import FastCheck
from ortlab.training.progress import Progress
from ortlab.training.update_norms import NormMeter
from ortlab.training.updating import Updating


class Engine:
    def __init__(
        self,
        model: ModelState,
        loss: Any,
        optimizer: Optimizer,
        accumulate: int,
        seed: int,
        threads: int | None,
        device: Device = CPU,
    ) -> None:
        self.model, self.optimizer = model, optimizer
        self.accumulate, self.seed, self.threads, self.device = accumulate, seed, threads, device
        self._loss, self._contents = loss, model.contents
        self._forward = Forward(model, threads)
        self._objective: Objective | None = Objective(model, self._forward, loss)
        self._loss_tensors = _tensors_of(self._objective)
        self.first_values = Snapshot(model)
        model.first_values = weakref.ref(self.first_values)
        self.progress = Progress()
        self.last_batch: Batch | None = None  # Without its data: an export needs its forms.
        self._last_forms: tuple[Form, ...] = ()
        self._fast_check: FastCheck | None = None
        self._allocate()
        self.used = optimizer, model.trainable  # In the last step.
        self._used_loss = loss

    def _allocate(self) -> None:
        self.memory = HostMemory(self.model) if self.device == CPU else DeviceMemory(self.model, self.device)
        self.meter = NormMeter(self.model, self.memory)
        self._programs = ProgramCache(self.model, self.memory, self.threads)
        self._updating = Updating(self.memory, self.meter, self.threads)

    @property
    def forward(self) -> Forward:
        if self._contents is not self.model.contents:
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
        with self.model.lock:
            if (contents := self.model.contents) is self._contents:
                return
            self._forward, self._objective = Forward(self.model, self.threads), None
            self.last_batch = None
            self._allocate()
            progress = self.progress
            for tensor in set(self._contents.tensors).difference(contents.tensors):
                progress.state.slots.pop(tensor.name, None)
                progress.pending.pop(tensor.name, None)
                self.first_values.values.pop(tensor, None)
            if progress.steps:
                progress.history.marks.append((progress.steps, "new layers"))
            self._contents = contents

    def set_loss(self, loss: Any) -> None:
        objective = Objective(self.model, self.forward, loss)
        with self.model.step_lock, Uninterrupted():
            self._loss_tensors = _tensors_of(objective)
            self._loss, self._objective, self._fast_check, self.last_batch = loss, objective, None, None

    def tensors(self) -> dict[str, Tensor]:
        """The model's, and those of a loss that has parameters of its own."""
        return {tensor.name: tensor for tensor in self.model.contents.tensors} | self._loss_tensors

    def learning(self) -> frozenset[str]:
        trainable = self.model.trainable
        return trainable.union(self._loss_tensors) if self._loss_tensors else trainable

    def check_patterns(self, optimizer: Optimizer) -> None:
        tensors, learning = self.tensors(), self.learning()
        for patterns in optimizer.by_pattern():
            patterns.check_all_match(
                t for name, t in tensors.items() if t.kind == "weight" or name in learning
            )
        optimizer.settings_for(tensor for name, tensor in tensors.items() if name in learning)

    def usual_loss(self) -> tuple[tuple[Term, ...], tuple[Form, ...]]:
        """The terms and forms of the last batch; or, before any, those that are usual for the loss."""
        objective = self.objective
        if self.last_batch is not None:
            return self.last_batch.terms, self.last_batch.forms
        return objective.terms(), tuple(term.loss.usual_form(term.heads) for term in objective.terms())

    def batch(self, inputs: Any, target: Any, learn: bool = False) -> Batch:
        revision = self.model.revision
        if self._fast_check and (batch := self._fast_check.batch(inputs, target, revision)):
            return batch
        batch = self.objective.checked(inputs, target, learn)
        self._fast_check = None if isinstance(target, Mapping) else self.fast_check(batch)
        return batch

    def fast_check(self, batch: Batch) -> FastCheck | None:
        """For later batches like this one, if their shapes alone decide which targets are valid."""
        return FastCheck.of(batch, self.model.revision) if self.objective.follows_shapes else None

    def step(
        self,
        batch: Batch,
        cancelled: Callable[[], bool] = bool,
        done: Callable[[list[float]], None] | None = None,
    ) -> float | None:
        """Either all of a step happens, `done` included, or none of it. Returns None if `cancelled`."""
        core = self.model
        with core.step_lock:
            program, optimizer = self.training_program(batch), self.optimizer
            if not program.gradients:
                why = "The loss depends on no trainable weight" if core.trainable else "Nothing is trainable"
                raise NothingToTrainError(f"{why}. Use model.unfreeze(), or see model.diagnose().")
            loss, parts, norm = self._run(program, batch)
            progress, memory = self.progress, self.memory
            rates = optimizer.rates_at(progress.state.updates)
            if cancelled():
                return None
            core.preserve(program.changes)
            with Uninterrupted():
                changed = self._learn(program, optimizer, rates, norm)
                for tensor, statistic in program.statistics.items():
                    memory.copy(statistic, memory.weight(tensor))
                memory.changed(changed)
                self._record(optimizer, program.spec.learning, rates, loss)
                if done is not None:
                    done(parts)
        self.meter.announce()
        return loss

    def gradients(self, batch: Batch) -> dict[str, Array]:
        with self.model.step_lock:
            program = self.training_program(batch)
            self._run(program, batch)
            found = {name: self.memory.read(gradient).copy() for name, gradient in program.gradients.items()}
            return {
                name: found[name] if name in found else np.zeros(tensor.shape, np.float32)
                for name, tensor in self.tensors().items()
                if name in program.spec.learning
            }

    def trial_update(self, gradients: Mapping[str, Array]) -> dict[str, Array]:
        """The weights that the optimizer would make of these gradients. Changes nothing."""
        with self.model.step_lock:
            self.memory.prepare()
            tensors = [tensor for name, tensor in self.tensors().items() if name in gradients]
            return self._updating.trial(self.progress.state, self.optimizer, tensors, gradients)

    def reset(self) -> None:
        with self.model.lock, Uninterrupted():
            self.progress = Progress()
            self._updating.release()
            self.model.write(self.first_values.values)
            self.meter.clear()
        self.model.events.emit("values")  # Not under the lock, which a listener may want.
        self.meter.announce()

    def training_program(self, batch: Batch) -> TrainingProgram:
        """Call under the model's lock, and run the result before letting go of that."""
        self.memory.prepare()
        learning = self.learning()
        if learning is not self.used[1] and learning != self.used[1]:
            self._updating.release()
        program = self._programs.training(batch, learning)
        if (
            self.last_batch is None
            or self.last_batch.terms is not batch.terms
            or self._last_forms is not program.spec.forms
        ):
            self._remember(batch, program.spec.forms)
        return program

    def eval_program(self, batch: Batch) -> EvalProgram:
        self.memory.prepare()
        program = self._programs.evaluation(batch)
        if self.last_batch is None:
            self._remember(batch, program.spec.forms)
        return program

    def _remember(self, batch: Batch, forms: tuple[Form, ...]) -> None:
        self._last_forms = forms
        self.last_batch = Batch({}, batch.terms, tuple(each._replace(arrays=()) for each in batch.targets))

    def _run(self, program: TrainingProgram, batch: Batch) -> tuple[float, list[float], float]:
        for target in batch.targets:
            if not target.weight:
                raise DataError("Every label in the target is ignored, so the batch has no loss.")
        seed = self.seed, self.progress.steps + self.progress.steps_elsewhere
        loss, parts = program.run(batch, seed)
        if not math.isfinite(loss + (norm := program.norm())):
            raise divergence.diverged(self, program, batch, loss)
        if program.needs_cross_check:
            program.needs_cross_check = False
            cross_check(self.model, program, loss, batch, seed)
        return loss, parts, norm

    def _learn(
        self, program: TrainingProgram, optimizer: Optimizer, rates: Mapping[str, float], norm: float
    ) -> list[Tensor]:
        """Update, or gather the gradients for a later update. Returns the tensors that the step changes."""
        progress, updating, learning = self.progress, self._updating, program.spec.learning
        if progress.gathered + 1 < self.accumulate:
            updating.gather(progress, program.tensors, program.gradients)
            return list(program.statistics)
        if not progress.gathered:
            updating.update(progress, optimizer, learning, program.tensors, program.gradients, rates, norm)
            return program.changes
        # Earlier steps may have reached other weights than this one.
        reached = learning.intersection([*progress.pending, *program.gradients])
        tensors = [tensor for name, tensor in self.tensors().items() if name in reached]
        if not set(tensors).issubset(program.changes):
            self.model.preserve(tensors)
        means = updating.mean(progress, tensors, program.gradients)
        updating.update(progress, optimizer, learning, tensors, means, rates, None)
        return [*tensors, *program.statistics]

    def _record(
        self, optimizer: Optimizer, learning: frozenset[str], rates: Mapping[str, float], loss: float
    ) -> None:
        progress, (earlier, learned) = self.progress, self.used
        if earlier is not optimizer or learned is not learning or self._used_loss is not self._loss:
            changes = [marks.of_optimizer(earlier, optimizer)] * (earlier != optimizer)
            changes += marks.of_trainable(learned.intersection(self.tensors()), learning)
            if self._used_loss is not self._loss:
                changes.append(marks.of_losses(self.objective.losses))
                progress.cursor.sums = []  # The epoch's mean is of the new loss.
            progress.history.marks += [(progress.steps, text) for text in changes if progress.steps]
            self.used, self._used_loss = (optimizer, learning), self._loss
        progress.steps += 1
        progress.history.add(loss, rates, type(optimizer.lr) is ByPattern)


def _tensors_of(objective: Objective) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}
    for tensor in (tensor for loss in objective.losses for tensor in loss.tensors()):
        if found.setdefault(tensor.name, tensor) is not tensor:
            raise UsageError(f"Two losses have a parameter '{tensor.name}'. Give each its own `output`.")
    return found
