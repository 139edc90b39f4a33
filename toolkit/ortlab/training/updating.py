"""The last part of a step: from gradients to new weights."""

import copy
import math
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ortlab.graph.signature import Array
from ortlab.model.state import ModelState, UpdateNorms
from ortlab.model.tensor import Tensor
from ortlab.optim.base import Optimizer
from ortlab.step.memory import Buffer, Memory, Update
from ortlab.step.state import OptimizerState
from ortlab.step.updates import Updater
from ortlab.training.state import TrainState
from ortlab.training.step_settings import StepSettings

_MOST = 4  # Updaters, as there are programs.
_MEASURING_SHARE = 0.02  # Of the time, at most.


class _Ready(NamedTuple):
    """An updater, and what it was made for. `absent` names the weights that have state but no gradient."""

    updater: Update
    gradients: Mapping[str, Buffer]
    absent: list[str]
    counts: list[int]


def _counts(state: OptimizerState, names: Iterable[str]) -> list[int]:
    """Which of these weights have taken equally many updates."""
    kinds: dict[int, int] = {}
    return [kinds.setdefault(state.missed[name], len(kinds)) for name in names]


class NormMeter:
    """Measures norms now and then, for open views. `before` and `after` go around an update."""

    def __init__(self, model: ModelState, memory: Memory) -> None:
        self._model, self._memory, self._next = model, memory, 0.0
        self._taken: list[tuple[Tensor, float, Buffer]] = []
        self._cost, self._fresh = 0.0, False

    def before(self, tensors: Sequence[Tensor], gradients: Mapping[str, Buffer]) -> bool:
        """Whether this update is measured."""
        self._taken = []
        if self._model.norm_readers and (now := time.monotonic()) >= self._next:
            memory = self._memory
            slopes = memory.norms([gradients[tensor.name] for tensor in tensors])
            self._taken = list(zip(tensors, slopes, memory.zeros(tensors), strict=True))
            for tensor, _, negated in self._taken:
                memory.add([memory.weight(tensor)], -1, negated)
            self._cost = time.monotonic() - now
        return bool(self._taken)

    def after(self) -> None:
        started, memory, norms, (taken, self._taken) = time.monotonic(), self._memory, {}, (self._taken, [])
        for tensor, slope, negated in taken:
            (size,) = memory.norms([negated])
            memory.add([negated, memory.weight(tensor)], 1, negated)
            norms[tensor.name] = UpdateNorms(slope, memory.norms([negated])[0], size)
        self._model.update_norms, self._fresh = norms, True
        # On a whole second, when the views are updated anyway.
        self._next = math.ceil(started + (self._cost + time.monotonic() - started) / _MEASURING_SHARE)

    def hurry(self) -> None:
        """Measure the next update, which will stay on show."""
        self._next = 0.0

    def announce(self) -> None:
        """Call without the model's lock."""
        if self._fresh:
            self._fresh = False
            self._model.events.emit("update_norms")

    def clear(self) -> None:
        self._model.update_norms, self._fresh, self._next = {}, True, 0.0


class Updating:
    def __init__(self, memory: Memory, meter: NormMeter, threads: int | None) -> None:
        self._memory, self._meter, self._threads = memory, meter, threads
        self.ready: list[_Ready] = []
        self._made_for: tuple[object, ...] = ()

    def release(self) -> None:
        """Let go of the gradients of programs that are about to be replaced."""
        self.ready, self._made_for = [], ()

    def update(
        self,
        train_state: TrainState,
        step: StepSettings,
        tensors: Sequence[Tensor],
        gradients: Mapping[str, Buffer],
        rates: Mapping[str, float],
        norm: float | None,
    ) -> None:
        """Either the weights and the state change, or nothing does."""
        optimizer, trainable, state, ready = step.optimizer, step.trainable, train_state.optimizer, None
        made_for = self._made_for
        if made_for and made_for[0] is state and made_for[1] is optimizer and made_for[2] is trainable:
            for each in self.ready:
                if each.gradients is gradients:
                    ready = each
        else:
            self.ready = []
        # The weights of one of its groups may have missed different updates since.
        if ready is not None and len(self.ready) > 1:
            ready = ready if ready.counts == _counts(state, gradients) else None
        if fresh := ready is None:
            settings = optimizer.settings_for(tensors)
            state = state.fitted(optimizer, settings, tensors, self._current, trainable)
            updater = self._memory.updater(optimizer, settings, tensors, gradients, state, self._threads)
            ready = _Ready(
                updater,
                gradients,
                [name for name in state.slots if name not in settings],
                _counts(state, gradients),
            )
        assert ready is not None
        measuring = self._meter.before(tensors, gradients)
        ready.updater.apply(rates, norm)
        if measuring:
            self._meter.after()
        state.updates += 1
        for name in ready.absent:
            state.missed[name] += 1
        if fresh:
            others = [
                each
                for each in self.ready
                if each.gradients is not gradients and state is train_state.optimizer
            ]
            self.ready = [*others[1 - _MOST :], ready]
            train_state.optimizer, self._made_for = state, (state, optimizer, trainable)

    def trial(
        self,
        state: OptimizerState,
        optimizer: Optimizer,
        tensors: Sequence[Tensor],
        gradients: Mapping[str, Array],
    ) -> dict[str, Array]:
        """The weights that the next update would give. It works on copies, on the host."""
        read, weights = self._memory.read, {tensor.name: self._current(tensor).copy() for tensor in tensors}
        slots = {
            name: {key: copy.deepcopy(read(v) if hasattr(v, "is_tensor") else v) for key, v in slot.items()}
            for name, slot in state.slots.items()
        }
        settings, twin = (
            optimizer.settings_for(tensors),
            OptimizerState(state.kind, state.updates, slots, dict(state.missed)),
        )
        twin = twin.fitted(optimizer, settings, tensors, self._current, weights)
        own = {name: gradients[name].copy() for name in weights}
        Updater(optimizer, settings, weights, own, twin, self._threads).apply(
            optimizer.rates_at(state.updates), None
        )
        return weights

    def _current(self, tensor: Tensor) -> Array:
        return self._memory.read(self._memory.weight(tensor))
