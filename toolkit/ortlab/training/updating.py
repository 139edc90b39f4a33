"""The second half of a step: from gradients to new weights, or to a sum that waits for more."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ortlab.graph.signature import Array
from ortlab.model.tensor import Tensor
from ortlab.optim.base import Optimizer
from ortlab.step.memory import Buffer, Memory, Update
from ortlab.step.state import OptimizerState
from ortlab.step.updates import Updater
from ortlab.training.state import TrainState
from ortlab.training.update_norms import NormMeter

_MOST = 4  # Updaters, as there are programs.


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


class Updating:
    def __init__(self, memory: Memory, meter: NormMeter, threads: int | None) -> None:
        self._memory, self._meter, self._threads = memory, meter, threads
        self.ready: list[_Ready] = []
        self._made_for: tuple[object, ...] = ()
        self._means: dict[tuple[str, ...], dict[str, Buffer]] = {}

    def release(self) -> None:
        """Let go of the gradients of programs that are about to be replaced."""
        self.ready, self._made_for, self._means = [], (), {}

    def accumulate(
        self, progress: TrainState, tensors: Sequence[Tensor], gradients: Mapping[str, Buffer]
    ) -> None:
        memory, pending = self._memory, progress.pending
        missing = [tensor for tensor in tensors if tensor.name not in pending]
        pending.update(zip([tensor.name for tensor in missing], memory.zeros(missing), strict=True))
        for name, gradient in gradients.items():
            memory.add([pending[name], gradient], 1, pending[name])
        progress.accumulated += 1

    def mean(
        self, progress: TrainState, tensors: Sequence[Tensor], gradients: Mapping[str, Buffer]
    ) -> dict[str, Buffer]:
        """Of `gradients` and the pending ones, in buffers of its own, so a failed update loses nothing."""
        names = tuple(tensor.name for tensor in tensors)
        if names not in self._means:
            self._means = dict(list(self._means.items())[1 - _MOST :])
            self._means[names] = dict(zip(names, self._memory.zeros(tensors), strict=True))
        for name, mean in self._means[names].items():
            terms = [source[name] for source in (progress.pending, gradients) if name in source]
            self._memory.add(terms, 1 / (progress.accumulated + 1), mean)
        return self._means[names]

    def update(
        self,
        progress: TrainState,
        optimizer: Optimizer,
        learning: frozenset[str],
        tensors: Sequence[Tensor],
        gradients: Mapping[str, Buffer],
        rates: Mapping[str, float],
        norm: float | None,
    ) -> None:
        """Either the weights and the state change, or nothing does."""
        state, ready = progress.optimizer, None
        made_for = self._made_for
        if made_for and made_for[0] is state and made_for[1] is optimizer and made_for[2] == learning:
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
            state = state.fitted(optimizer, settings, tensors, self._current, learning)
            updater = self._memory.updater(optimizer, settings, tensors, gradients, state, self._threads)
            ready = _Ready(
                updater,
                gradients,
                [name for name in state.slots if name not in settings],
                _counts(state, gradients),
            )
        assert ready is not None
        self._meter.before(tensors, gradients)
        ready.updater.apply(rates, norm)
        self._meter.after()
        state.updates += 1
        for name in ready.absent:
            state.missed[name] += 1
        if fresh:
            others = [
                each for each in self.ready if each.gradients is not gradients and state is progress.optimizer
            ]
            self.ready = [*others[1 - _MOST :], ready]
            progress.optimizer, self._made_for = state, (state, optimizer, learning)
        if progress.accumulated:
            progress.pending, progress.accumulated = {}, 0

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
