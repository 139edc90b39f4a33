"""The trainer: one step at a time, and all the state that steps build up."""

from __future__ import annotations

import dataclasses
import math
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ortlab.base.errors import DataError, NothingToTrainError, UsageError, whole_number
from ortlab.base.events import Events
from ortlab.base.locking import FairLock, Uninterrupted
from ortlab.base.typing import Metric, Metrics
from ortlab.data.loader import EVERYTHING
from ortlab.graph.signature import Array
from ortlab.inference.forward import Forward
from ortlab.losses.targets import Form
from ortlab.losses.term import Term, tensors_of
from ortlab.model.snapshot import Snapshot
from ortlab.model.state import ModelState
from ortlab.model.tensor import Tensor
from ortlab.optim.base import Optimizer, OptimizerLike
from ortlab.optim.choosing import as_optimizer
from ortlab.optim.patterns import ByPattern
from ortlab.optim.rules import AdamW
from ortlab.runtime.api import thread_count
from ortlab.runtime.devices import CPU, Device
from ortlab.runtime.executable import Seed
from ortlab.step.batching import BatchEncoder
from ortlab.step.cross_check import cross_check
from ortlab.step.device_memory import DeviceMemory
from ortlab.step.memory import Buffer, HostMemory
from ortlab.step.objective import Batch, Objective
from ortlab.step.program_cache import ProgramCache
from ortlab.step.programs import EvalProgram, TrainingProgram
from ortlab.step.reducing import has_labels
from ortlab.training import divergence
from ortlab.training.accumulation import Accumulator, GradientSum, key_of, term_groups
from ortlab.training.control import Control
from ortlab.training.explosion import ExplosionAlarm
from ortlab.training.state import BestEpoch, Run, TrainState
from ortlab.training.step_settings import StepSettings
from ortlab.training.updating import NormMeter, Updating

Computed = tuple[float, list[float], float]  # A batch's loss, each of its terms, and its gradients' norm.


class Trainer:
    """Takes steps on one model. `run` and `control` are those of the latest `fit` or `start`.

    `used` has the settings of the last step. It is another object only after a step that used other ones.
    """

    share = EVERYTHING  # Of the data. In a distributed run, only rank 0 writes files and shows progress.

    def __init__(
        self,
        model: ModelState,
        loss: Any = None,
        optimizer: OptimizerLike | None = None,
        metrics: Metrics | None = None,
        accumulate: int = 1,
        seed: int = 0,
        threads: int | None = None,
        device: str = "cpu",
    ) -> None:
        self.model, self.metrics = model, as_metrics(metrics)
        self.optimizer = AdamW() if optimizer is None else as_optimizer(optimizer)
        self.accumulate, self.seed = (
            whole_number("accumulate", accumulate),
            whole_number("seed", seed, least=0),
        )
        self.threads, self.device = thread_count(threads), Device.named(device)
        self.asked_threads = self.threads  # A distributed run chooses another default.
        self._loss, self._contents = loss, model.contents
        self._forward = Forward(model, self.threads)
        self._objective: Objective | None = Objective(model, self._forward, loss)
        self._loss_tensors = _own_tensors(self._objective)
        self.first_values = Snapshot(model)
        model.first_values = weakref.ref(self.first_values)
        self.state = TrainState()
        self.last_batch: Batch | None = None  # Without its data: an export needs its forms.
        self._last_forms: tuple[Form, ...] = ()
        self._encoder: BatchEncoder | None = None
        self._allocate()
        self.used = StepSettings(
            self.optimizer, self.trainable(), tuple(self._objective.losses), self.accumulate, loss
        )
        self.events, self._alarm = Events(), ExplosionAlarm()
        self.run: Run | None = None
        self.control: Control | None = None
        self.starting = FairLock()  # Held while a run begins, or the trainer is reset.

    def _allocate(self) -> None:
        self.memory = HostMemory(self.model) if self.device == CPU else DeviceMemory(self.model, self.device)
        self.meter = NormMeter(self.model, self.memory)
        self._programs = ProgramCache(self.model, self.memory, self.threads)
        self._updating = Updating(self.memory, self.meter, self.threads)
        self._accumulator = Accumulator(self.memory)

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
            state = self.state
            state.best, state.history.kept = {}, None
            for tensor in set(self._contents.tensors).difference(contents.tensors):
                state.optimizer.slots.pop(tensor.name, None)
                for each in state.pending:
                    each.gradients.pop(tensor.name, None)
                self.first_values.values.pop(tensor, None)
            if state.steps:
                state.history.marks.append((state.steps, "new layers"))
            self._contents = contents

    def ready(self) -> None:
        """Call once it is set up or restored. The ranks of a distributed run meet here."""

    def set_loss(self, loss: Any) -> None:
        objective = Objective(self.model, self.forward, loss)
        with self.model.step_lock, Uninterrupted():
            self._loss_tensors = _own_tensors(objective)
            self._loss, self._objective, self.last_batch = loss, objective, None

    def tensors(self) -> dict[str, Tensor]:
        """The model's, and those of a loss that has parameters of its own."""
        return {tensor.name: tensor for tensor in self.model.contents.tensors} | self._loss_tensors

    def trainable(self) -> frozenset[str]:
        trainable = self.model.trainable
        return trainable.union(self._loss_tensors) if self._loss_tensors else trainable

    def check_patterns(self, optimizer: Optimizer) -> None:
        tensors, learning = self.tensors(), self.trainable()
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
        return objective.terms(), tuple(term.usual_form() for term in objective.terms())

    def batch(self, inputs: Any, target: Any, learn: bool = False) -> Batch:
        objective, encoder = self.objective, self._encoder
        if encoder is None or encoder.objective is not objective:
            encoder = self._encoder = BatchEncoder(self.model, self.forward, objective)
        return encoder.encode(inputs, target, learn)

    def step(
        self,
        batch: Batch,
        cancelled: Callable[[], bool] = bool,
        done: Callable[[list[float]], None] | None = None,
        whole: tuple[float, ...] | None = None,
    ) -> float | None:
        """Compute, reduce, apply. All of it happens, `done` included, or none. Returns None if `cancelled`.

        `whole` has the denominators of all ranks' batches together.
        """
        model, whole = self.model, whole or batch.denominators
        with model.step_lock:
            program, state, memory = self.training_program(batch), self.state, self.memory
            # Each is read once, since another thread may assign it during the step.
            settings = self.used.following(
                self.optimizer, program.spec.learning, batch.terms, self.accumulate, self._loss
            )
            if not program.gradients:
                why = "The loss depends on no trainable weight" if model.trainable else "Nothing is trainable"
                raise NothingToTrainError(f"{why}. Use model.unfreeze(), or see model.diagnose().")
            if not all(whole):
                _require_labels(batch, whole)
            if settings.accumulate == 1 and not state.accumulated:
                (loss, parts, norm), fresh = self._compute(program, batch, whole), None
            else:
                (loss, parts, norm), fresh = self._compute_by_term(program, batch, whole)
            rates = settings.optimizer.rates_at(state.optimizer.updates)
            if cancelled():
                return None
            model.preserve(program.changes)
            with Uninterrupted():
                if fresh is None:
                    self._updating.update(state, settings, program.tensors, program.gradients, rates, norm)
                    memory.changed(program.changes)
                else:
                    self._accumulate(program, fresh, settings, rates)
                    memory.changed(list(program.statistics))
                for tensor, statistic in program.statistics.items():
                    memory.copy(statistic, memory.weight(tensor))
                if settings is not self.used:
                    self._note_settings(settings)
                state.steps += 1
                state.history.add(loss, rates, type(settings.optimizer.lr) is ByPattern)
                if done is not None:
                    done(parts)
        self.meter.announce()
        return loss

    def apply_leftover(self) -> None:
        """Updates the weights by the steps since the last update, though they are fewer than `accumulate`."""
        with self.model.step_lock:
            if not (state := self.state).accumulated:
                return
            self.memory.prepare()
            settings = self.used._replace(trainable=self.used.trainable & self.trainable())
            with Uninterrupted():
                self._apply_joint(
                    state.pending, [], settings, settings.optimizer.rates_at(state.optimizer.updates)
                )
        self.meter.announce()

    def announce_step(self, loss: float) -> None:
        """Call after a step, in its thread and without the model's lock."""
        self._alarm.note(self.used.losses, loss, self.state.steps)
        self.events.emit("step")

    def identify_data(self) -> None:
        """Notes in a half-done epoch which data it is on. That takes a whole pass, so it is done late."""
        cursor, identity = self.state.cursor, self.run and self.run.identity
        if identity and cursor.batches:
            cursor.data = identity(cursor.batches)

    def gradients(self, batch: Batch) -> dict[str, Array]:
        with self.model.step_lock:
            program = self.training_program(batch)
            _require_labels(batch, batch.denominators)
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
            return self._updating.trial(self.state.optimizer, self.optimizer, tensors, gradients)

    def reset(self) -> None:
        """Stops any run, and goes back to the first weights."""
        with self.starting:
            if self.control is not None:
                self.control.stop(wait=True)
            with self.model.lock, Uninterrupted():
                self.state = TrainState()
                self._updating.release()
                self.model.write(self.first_values.values)
                self.meter.clear()
            self.model.events.emit("values")  # Not under the lock, which a listener may want.
            self.meter.announce()
            if self.control is not None and not self.control.active:
                self.control = self.run = None
        self.events.emit("reset")

    def go_back_to(self, best: BestEpoch) -> None:
        """Puts an epoch's weights back. Gradients that wait for an update are those of other weights."""
        with self.model.lock, Uninterrupted():
            state = self.state
            self.model.write(best.weights.values)
            state.history.kept = state.history.epochs[best.epoch - 1]
            state.pending, state.accumulated = [], 0
            state.best = {key: each for key, each in state.best.items() if each is not best}
        self.model.events.emit("values")

    def training_program(self, batch: Batch) -> TrainingProgram:
        """Call under the model's lock, and run the result before letting go of that."""
        self.memory.prepare()
        learning = self.trainable()
        if learning is not self.used.trainable and learning != self.used.trainable:
            self._updating.release()
            self._accumulator = Accumulator(self.memory)
        program = self._programs.training(batch, learning)
        if (
            self.last_batch is None
            or self.last_batch.terms is not batch.terms
            or self._last_forms is not program.spec.forms
        ):
            self.objective.note_training(batch)
            self._remember(batch, program.spec.forms)
        return program

    def eval_program(self, batch: Batch, by_sample: bool = False) -> EvalProgram:
        self.memory.prepare()
        program = self._programs.evaluation(batch, by_sample)
        if self.last_batch is None:
            self._remember(batch, program.spec.forms)
        return program

    def _remember(self, batch: Batch, forms: tuple[Form, ...]) -> None:
        self._last_forms = forms
        self.last_batch = Batch({}, batch.terms, tuple(each._replace(arrays=()) for each in batch.targets))

    def _noise_seed(self) -> Seed:
        return self.seed, self.state.steps + self.state.steps_elsewhere

    def _run(self, program: TrainingProgram, batch: Batch) -> Computed:
        seed = self._noise_seed()
        loss, parts = program.run(batch, seed)
        if not math.isfinite(loss + (norm := program.norm())):
            raise divergence.diverged(self, program, batch, loss)
        if program.needs_cross_check:
            program.needs_cross_check = False
            cross_check(self.model, program, loss, batch, seed)
        return loss, parts, norm

    def _compute(self, program: TrainingProgram, batch: Batch, whole: tuple[float, ...]) -> Computed:
        """Leaves the gradients of the step's batch in the program's buffers. Ranks add theirs up here."""
        return self._run(program, batch)

    def _compute_by_term(
        self, program: TrainingProgram, batch: Batch, whole: tuple[float, ...]
    ) -> tuple[Computed, list[GradientSum]]:
        """For accumulation: a run for each group of terms, with the others switched off."""
        terms, fresh = batch.terms, list[GradientSum]()
        groups = term_groups(terms)
        last = [group for group in groups if whole[group[0]]][-1]
        for group in groups:
            first, gradients = group[0], dict[str, Buffer]()
            if whole[first]:
                shares = tuple(float(at in group) for at in range(len(terms))) if len(groups) > 1 else None
                computed, gradients = (
                    self._compute(program, batch._replace(shares=shares), whole),
                    program.gradients,
                )
                if group is not last:
                    gradients = self._accumulator.set_aside(first, program.tensors, gradients)
            is_sum = terms[first].is_sum and terms[first].reads_data
            fresh.append(GradientSum(key_of(terms, first), None if is_sum else whole[first], 1, gradients))
        loss, parts, norm = computed
        if len(groups) > 1:
            loss = sum(term.loss.scale * part for term, part in zip(terms, parts, strict=True))
        return (loss, parts, norm), fresh

    def _accumulate(
        self,
        program: TrainingProgram,
        fresh: list[GradientSum],
        settings: StepSettings,
        rates: Mapping[str, float],
    ) -> None:
        state, pending = self.state, self.state.pending
        if settings.losses is not self.used.losses:  # Two losses' denominators do not add up.
            pending = [dataclasses.replace(each, key=None) for each in pending]
        if state.accumulated + 1 >= settings.accumulate:
            self._apply_joint(pending, fresh, settings, rates)
        else:
            self._accumulator.add(pending, fresh, program.tensors)
            state.pending, state.accumulated = pending, state.accumulated + 1

    def _apply_joint(
        self,
        pending: list[GradientSum],
        fresh: list[GradientSum],
        settings: StepSettings,
        rates: Mapping[str, float],
    ) -> None:
        state = self.state
        # Earlier steps may have reached other weights than the last.
        reached = settings.trainable.intersection(
            name for each in (*pending, *fresh) for name in each.gradients
        )
        if tensors := [tensor for name, tensor in self.tensors().items() if name in reached]:
            self.model.preserve(tensors)
            joint = self._accumulator.joint(pending, fresh, state.accumulated + bool(fresh), tensors)
            self._updating.update(state, settings, tensors, joint, rates, None)
            self.memory.changed(tensors)
        state.pending, state.accumulated = [], 0

    def _note_settings(self, settings: StepSettings) -> None:
        state, earlier = self.state, self.used
        if earlier.given is not settings.given:
            state.cursor.sums = []  # The epoch's mean is of the new loss.
        if state.steps:
            changes = settings.changes_since(earlier, frozenset(self.tensors()))
            state.history.marks += [(state.steps, text) for text in changes]
        self.used = settings


def as_metrics(given: Any) -> dict[str, Metric]:
    """Functions `(output, target)`, alone, in a list or in a dict. Accuracy is always reported."""
    if not isinstance(given, Mapping | list | tuple):
        given = [] if given is None else [given]
    pairs = (
        given.items()
        if isinstance(given, Mapping)
        else [(getattr(each, "__name__", "metric"), each) for each in given]
    )
    metrics: dict[str, Metric] = {}
    for name, function in pairs:
        if isinstance(function, str) and function == "accuracy":
            continue
        if not callable(function):
            raise UsageError(f"A metric is 'accuracy' or a function (output, target), not {function!r:.60}.")
        if name in metrics or name == "loss":
            raise UsageError(f"The name '{name}' is taken. Pass the metrics as a dict by name.")
        metrics[str(name)] = function
    return metrics


def _require_labels(batch: Batch, denominators: tuple[float, ...]) -> None:
    if not has_labels(batch, denominators):
        raise DataError("Every label in the target is ignored, so the batch has no loss.")


def _own_tensors(objective: Objective) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}
    for tensor in (tensor for loss in objective.losses for tensor in tensors_of(loss)):
        if found.setdefault(tensor.name, tensor) is not tensor:
            raise UsageError(f"Two losses have a parameter '{tensor.name}'. Give each its own `output`.")
    return found
