"""Keeps a model's values at one moment."""

import contextlib
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, Protocol

from ortlab.graph.signature import Array
from ortlab.model.tensor import Tensor

if TYPE_CHECKING:
    from ortlab.model.state import ModelState


class Watcher(Protocol):
    def before_change(self, tensors: Collection[Tensor]) -> None:
        """Called at least once before `tensors` first change after `ModelState.watch`."""


class Snapshot:
    """Each tensor is copied only when it is about to change."""

    def __init__(self, model: "ModelState") -> None:
        self.values: dict[Tensor, Array] = {}
        self._model = model
        model.watch(self)

    def before_change(self, tensors: Collection[Tensor]) -> None:
        self.values.update({each: each.array.copy() for each in tensors if each not in self.values})

    def restore(self) -> None:
        self._model.assign(self.values)

    @contextlib.contextmanager
    def swapped_in(self) -> Iterator[None]:
        """The model has these values inside the block, and no other thread sees that."""
        with self._model.lock:
            present = {tensor: tensor.array.copy() for tensor in self.values}
            try:
                self._model.write(self.values)
                yield
            finally:
                self._model.write(present)
