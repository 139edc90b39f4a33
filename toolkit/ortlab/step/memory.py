"""Where a session's weights, gradients and moments lie. A step treats them as opaque buffers."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from ortlab.base import packing
from ortlab.base.arrays import sum_of_squares
from ortlab.graph.signature import Array
from ortlab.model.state import ModelState
from ortlab.model.tensor import Tensor
from ortlab.optim.base import Optimizer, Setting
from ortlab.runtime.devices import CPU, Device
from ortlab.step.state import OptimizerState
from ortlab.step.updates import Updater

Buffer = Any  # An array, or the runtime's handle on a device's memory.


class Update(Protocol):
    def apply(self, rates: Mapping[str, float], norm: float | None) -> None:
        """Update the weights; or raise and change nothing."""


class HostMemory:
    """The model's own arrays, read and changed in place. Call everything under the model's lock."""

    device: Device = CPU

    def __init__(self, model: ModelState) -> None:
        self._core = model

    def prepare(self) -> None:
        """Before a run: make the buffers hold the model's current weights."""
        if self._core.newer_elsewhere is not None:
            self._core.catch_up()

    def changed(self, tensors: Sequence[Tensor]) -> None:
        """After a step that wrote these tensors' buffers."""
        self._core.last_writer = None

    def weights(self, tensors: Iterable[Tensor]) -> dict[str, Buffer]:
        """By their names in the file."""
        return {tensor.initializer: self.weight(tensor) for tensor in tensors}

    def weight(self, tensor: Tensor) -> Buffer:
        return tensor.array

    def zeros(self, tensors: Sequence[Tensor]) -> list[Buffer]:
        return packing.packed([np.zeros(tensor.shape, np.float32) for tensor in tensors])

    def read(self, buffer: Buffer) -> Array:
        """It may be the buffer itself."""
        return np.asarray(buffer)

    def copy(self, source: Buffer, into: Buffer) -> None:
        into[...] = source

    def add(self, terms: Sequence[Buffer], factor: float, into: Buffer) -> None:
        """`into`, which may be one of the one or two `terms`, becomes their sum times `factor`."""
        np.add(terms[0], terms[1] if len(terms) > 1 else np.float32(0), out=into)
        if factor != 1:
            into *= factor

    def norms(self, buffers: Sequence[Buffer]) -> list[float]:
        return [math.sqrt(min(sum_of_squares(each), 1e300)) for each in buffers]

    def measure(self, gradients: list[Buffer], statistics: list[Buffer]) -> Callable[[], float] | None:
        """What gives the gradients' joint norm, or NaN for a bad statistic. None if the graph must."""
        flat, others = (
            [piece for (piece,) in packing.pieces(([each] for each in arrays), cut=False)]
            for arrays in (gradients, statistics)
        )
        if len(flat) == 1 and not others:
            return lambda: math.sqrt(sum_of_squares(flat[0]))
        return lambda: math.sqrt(sum(map(sum_of_squares, flat)) + 0 * sum(map(sum_of_squares, others)))

    def updater(
        self,
        optimizer: Optimizer,
        settings: Mapping[str, Setting],
        tensors: Sequence[Tensor],
        gradients: Mapping[str, Buffer],
        state: OptimizerState,
        threads: int | None,
    ) -> Update:
        weights = {tensor.name: tensor.array for tensor in tensors}
        return Updater(optimizer, settings, weights, gradients, state, threads)


Memory = HostMemory  # A device's memory is a subclass.
