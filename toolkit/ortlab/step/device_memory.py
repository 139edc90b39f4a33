"""Weights, gradients and moments that stay on a GPU. The host's weights catch up when someone wants them."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ortlab.autodiff import emitting
from ortlab.autodiff.shapes import Type
from ortlab.autodiff.values import FLOAT, Value
from ortlab.base.errors import UsageError
from ortlab.graph.signature import Array
from ortlab.model.state import ModelState
from ortlab.model.tensor import Tensor
from ortlab.optim.base import Optimizer, Setting
from ortlab.optim.foreign import Block, Torch
from ortlab.runtime.devices import Device
from ortlab.runtime.executable import Executable
from ortlab.step import formulas
from ortlab.step.memory import Buffer, HostMemory, Update
from ortlab.step.programs import numbered
from ortlab.step.state import OptimizerState, groups, shape_of
from ortlab.step.updates import undone


class DeviceMemory(HostMemory):
    def __init__(self, model: ModelState, device: Device) -> None:
        super().__init__(model)
        device.require_training()
        self.device = device
        self._copies = _Copies(device)
        self._helpers: dict[tuple[str, int], Executable] = {}

    def prepare(self) -> None:
        core, copies = self._core, self._copies
        if core.last_writer is not copies:  # A value was assigned, or another session took a step.
            core.catch_up()
            for tensor, buffer in copies.buffers.items():
                self.device.write(tensor.array, buffer)
            core.last_writer = copies

    def changed(self, tensors: Sequence[Tensor]) -> None:
        self._copies.ahead.update(tensors)
        self._core.newer_elsewhere = self._copies.fetch

    def weight(self, tensor: Tensor) -> Buffer:
        if tensor not in self._copies.buffers:
            self._copies.buffers[tensor] = self.device.place(tensor.array)
        return self._copies.buffers[tensor]

    def zeros(self, tensors: Sequence[Tensor]) -> list[Buffer]:
        return [self.device.place(np.zeros(tensor.shape, np.float32)) for tensor in tensors]

    def placed(self, buffer: Buffer) -> Buffer:
        """State from a file, or from `init`, starts on the host."""
        return self.device.place(buffer) if isinstance(buffer, np.ndarray) else buffer

    def read(self, buffer: Buffer) -> Array:
        return buffer if isinstance(buffer, np.ndarray) else self.device.read(buffer)

    def copy(self, source: Buffer, into: Buffer) -> None:
        self.device.write(source, into)

    def add(self, terms: Sequence[Buffer], factor: float, into: Buffer) -> None:
        def scaled_sum(scale: Value, first: Value, second: Value | None = None) -> Value:
            return (first + second if second else first) * scale

        given = [np.array(factor, np.float32), *map(self.placed, terms)]
        self.copy(
            self._helper("sum", scaled_sum, len(given)).call(numbered(given), resident=["result"])[0], into
        )

    def norms(self, buffers: Sequence[Buffer]) -> list[float]:
        graph = self._helper("squares", lambda x: formulas.squares(x.g, [x]), 1)
        return [math.sqrt(min(graph.call(numbered([each]))[0].item(), 1e300)) for each in buffers]

    def measure(self, gradients: list[Buffer], statistics: list[Buffer]) -> None:
        return None

    def updater(
        self,
        optimizer: Optimizer,
        settings: Mapping[str, Setting],
        tensors: Sequence[Tensor],
        gradients: Mapping[str, Buffer],
        state: OptimizerState,
        threads: int | None,
    ) -> Update:
        if isinstance(optimizer, Torch):
            raise UsageError(
                f"torch's {optimizer.cls.__name__} runs on the CPU, and this session's weights are on "
                f"'{self.device}'. Use a rule from ortlab.optim."
            )
        if isinstance(optimizer, Block):
            optimizer = optimizer.as_rule()
            settings = optimizer.settings_for(tensors)
        for name in settings:
            state.slots[name].update({key: self.placed(each) for key, each in state.slots[name].items()})
        weights = {tensor.name: self.weight(tensor) for tensor in tensors}
        return _DeviceUpdater(self.device, optimizer.clip_norm, settings, weights, gradients, state)

    def _helper(self, name: str, function: Callable[..., Value], count: int) -> Executable:
        """A small graph for buffers of any shape."""
        if (name, count) not in self._helpers:
            g = formulas.new_builder()
            inputs = [g.value(Type(FLOAT), key) for key in numbered(range(count))]
            model = emitting.to_model(g, inputs, {"result": function(*inputs)})
            self._helpers[name, count] = Executable(model, {}, threads=1, device=self.device)
        return self._helpers[name, count]


class _Copies:
    """The model holds on to this, so that the weights come back even after the session has gone."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self.buffers: dict[Tensor, Buffer] = {}
        self.ahead: set[Tensor] = set()

    def fetch(self) -> None:
        for tensor in self.ahead:
            tensor.array[...] = self._device.read(self.buffers[tensor])
        self.ahead.clear()


class _DeviceUpdater:
    """One graph for all weights. It writes to spare buffers, which are taken over only if all are finite."""

    def __init__(
        self,
        device: Device,
        clip_norm: float | None,
        settings: Mapping[str, Setting],
        weights: Mapping[str, Buffer],
        gradients: Mapping[str, Buffer],
        state: OptimizerState,
    ) -> None:
        self._device, self._state, self._groups = device, state, groups(state, settings)
        g, fed = formulas.new_builder(device.target), dict[Value, Buffer]()

        def given(buffer: Buffer) -> Value:
            fed[value := g.value(Type(FLOAT, shape_of(buffer)))] = buffer
            return value

        slopes = formulas.clipped(g, {name: given(gradients[name]) for name in settings}, clip_norm)
        scalars = g.value(Type(FLOAT, (2 * len(self._groups),)), "scalars")
        moved: dict[str, Value] = {}
        results: list[tuple[Value, Buffer]] = []
        for at, ((_, rule), names) in enumerate(self._groups):
            lr, step = (g.Reshape(g.Slice(scalars, [n], [n + 1]), []) for n in (2 * at, 2 * at + 1))
            for name in names:
                slot = state.slots[name]
                old = {key: given(each) for key, each in slot.items()}
                moved[name], new = formulas.updated(
                    g, rule, given(weights[name]), slopes[name], old, lr, step
                )
                results += [(moved[name], weights[name]), *((new[key], slot[key]) for key in slot)]
        self._names, self._checks = list(moved), np.zeros(len(moved), np.float32)
        self._pairs = [(device.place(np.zeros(shape_of(old), np.float32)), old) for _, old in results]
        outputs = [
            *(value for value, _ in results),
            formulas.squares(g, [each * 1e-20 for each in moved.values()]),
        ]
        self._graph = Executable(
            emitting.to_model(g, [scalars, *fed], numbered(outputs)),
            {value.name: buffer for value, buffer in fed.items()},
            numbered([*(spare for spare, _ in self._pairs), self._checks]),
            threads=1,
            device=device,
        )

    def apply(self, rates: Mapping[str, float], norm: float | None) -> None:
        state = self._state
        scalars = [
            (rates[key], state.updates - state.missed[names[0]] + 1) for (key, _), names in self._groups
        ]
        with np.errstate(over="ignore"):
            self._graph.run({"scalars": np.array(scalars, np.float32).reshape(-1)})
        if not (finite := np.isfinite(self._checks)).all():
            raise undone(self._names[finite.argmin()], rates)
        for spare, buffer in self._pairs:
            self._device.write(spare, buffer)
