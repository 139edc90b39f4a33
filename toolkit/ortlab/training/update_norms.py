"""Gradient norms and update sizes for open views, measured now and then."""

import math
import time
from collections.abc import Mapping, Sequence

from ortlab.model.state import ModelState, UpdateNorms
from ortlab.model.tensor import Tensor
from ortlab.step.memory import Buffer, Memory

_SHARE = 0.02  # Of the time, at most.


class NormMeter:
    """`before` and `after` go around an update. Without a view they do nothing."""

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
        self._next = math.ceil(started + (self._cost + time.monotonic() - started) / _SHARE)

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
