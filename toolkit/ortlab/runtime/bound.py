"""Runs a graph on arrays that stay where they are."""

import copy
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto

from ortlab.base.errors import DataError, ModelError
from ortlab.base.locking import FairLock, Uninterrupted
from ortlab.graph import walking
from ortlab.graph.signature import Array
from ortlab.graph.writing import SEED
from ortlab.runtime import api, python_ops
from ortlab.runtime.devices import CPU, Device
from ortlab.runtime.profiling import Profiler, Timed
from ortlab.runtime.running import Runner

Seed = tuple[int, int]  # A session's own, and the number of the step.
# The runtime has one Dropout seed for the whole process.
_SEEDED = FairLock()
_CHEAPER_TO_COPY = 2**14  # Bytes. Binding an input takes longer than copying this into one that is bound.


def on_host(array: Array) -> tuple[str, int, Any, list[int], int]:
    """Where an array lies, as IOBinding's `bind_input` and `bind_output` take it."""
    return "cpu", 0, array.dtype, list(array.shape), array.ctypes.data


class BoundGraph:
    """A graph that reads `weights` and writes `buffers` in place, through IOBinding.

    A run copies neither, and releases the GIL. All arrays must be C-ordered and in native byte
    order, since only their addresses are passed on. On a `device`, any may be a buffer there.
    One thread at a time may call `run`.
    """

    def __init__(
        self,
        model: ModelProto,
        weights: Mapping[str, Array],
        buffers: Mapping[str, Array] | None = None,
        threads: int | None = None,
        profiled: bool = False,
        device: Device = CPU,
    ) -> None:
        self._device = device
        self._weights, self._buffers = dict(weights), dict(buffers or {})
        self._returned = [output.name for output in model.graph.output if output.name not in self._buffers]
        ops = {node.op_type for graph in walking.graphs(model.graph) for node in graph.node}
        self._takes_seed = any(entry.name == SEED for entry in model.graph.input)
        self._runtime_draws = "Dropout" in ops
        self.draws = self._takes_seed or self._runtime_draws
        self._calls_python = any(op.startswith(python_ops.DISPATCHER) for op in ops)
        self._runner = Runner(model)
        self._profiler = Profiler(model) if profiled else None
        self._session = api.open_session(
            model, threads, self._profiler.prefix if self._profiler else None, device.open
        )
        self._binding = None
        self._staged: dict[str, Array] = {}
        # Strings, sequences and maps cannot be bound.
        ports = [entry.type.tensor_type.elem_type for entry in (*model.graph.input, *model.graph.output)]
        bindable = all(kind not in (0, TensorProto.STRING) for kind in ports)
        if device != CPU and not bindable:
            raise ModelError(
                f"This graph takes text or a sequence, which '{device}' cannot. Use device='cpu'."
            )
        if bindable and (self._buffers or device != CPU):
            self._bind()

    def _bind(self) -> None:
        self._binding = self._session.io_binding()
        for name, array in self._weights.items():
            self._bind_input(name, array)
        for name, array in self._buffers.items():
            if isinstance(array, np.ndarray):
                self._binding.bind_output(name, *on_host(array))
            else:
                self._binding.bind_ortvalue_output(name, array)

    def writing_to(self, buffers: Mapping[str, Array]) -> "BoundGraph":
        """The same graph with other buffers, which another thread can run at the same time."""
        other = copy.copy(self)
        other._buffers, other._staged = dict(buffers), {}  # noqa: SLF001
        if self._binding is not None:
            other._bind()  # noqa: SLF001
        return other

    def run(self, feeds: Mapping[str, Any], seed: Seed = (0, 0)) -> dict[str, Any]:
        """Fills the buffers, and returns the other outputs. `seed` decides all noise."""
        results = self.run_unowned(feeds, seed)
        return dict(zip(self._returned, map(_owned, results), strict=True)) if results else {}

    def timings(self) -> list[Timed]:
        """For a `profiled` graph, once, after its runs."""
        assert self._profiler is not None
        return self._profiler.finish(self._session)

    def inferred_outputs(self) -> list[tuple[int, int] | None]:
        """Each output's element type and rank, where the runtime knows them without running."""
        return [
            (TensorProto.DataType.Value(output.type[7:-1].upper()), len(output.shape))
            if output.shape and output.type.startswith("tensor(")
            else None
            for output in self._session.get_outputs()
        ]

    def run_unowned(self, feeds: Mapping[str, Any], seed: Seed = (0, 0)) -> list[Any]:
        """Like `run`, without copying: the outputs are views of the runtime's arena, and keep it alive."""
        if self._takes_seed:
            feeds = {**feeds, SEED: np.array([seed[0] % 2**32, seed[1]], np.int64)}
        try:
            if not self._runtime_draws:
                return self._runner(self._run_calling_python if self._calls_python else self._run, feeds)
            with _SEEDED:
                return self._runner(functools.partial(self._run_seeded, seed), feeds)
        except api.FAILURES as error:
            python_ops.raise_failure()
            raise DataError(f"The graph does not run on this batch: {api.explain(error)}") from error

    def run_resident(self, feeds: Mapping[str, Any]) -> list[Any]:
        """On a device: the outputs as new buffers there."""
        return self._run_on_device(feeds, self._device)

    def _bind_input(self, name: str, given: Any) -> None:
        assert self._binding is not None
        if isinstance(given, np.ndarray):
            self._binding.bind_input(name, *on_host(given))
        else:
            self._binding.bind_ortvalue_input(name, given)

    def _run_on_device(self, feeds: Mapping[str, Any], results_on: Device = CPU) -> list[Any]:
        """Binding an input copies it to where its nodes run. So each is bound anew, and each weight too:
        a node that fell back to the CPU would otherwise go on reading its first value."""
        binding = self._binding
        assert binding is not None
        for name, given in (*self._weights.items(), *feeds.items()):
            self._bind_input(name, given)
        for name in self._returned:
            binding.bind_output(name, *results_on)
        binding.synchronize_inputs()
        self._session.run_with_iobinding(binding, api.QUIET)
        binding.synchronize_outputs()
        results = binding.get_outputs()[len(self._buffers) :] if self._returned else []
        return [each.numpy() if results_on == CPU else each for each in results]

    def _run_seeded(self, seed: Seed, feeds: Mapping[str, Any], options: Any) -> list[Any]:
        # Hashed, because the runtime's seed counts up: the next step would repeat this one's noise.
        api.ort.set_seed(int(np.random.SeedSequence(seed).generate_state(1)[0]) >> 2)
        return (self._run_calling_python if self._calls_python else self._run)(feeds, options)

    def _run_calling_python(self, feeds: Mapping[str, Any], options: Any) -> list[Any]:
        with Uninterrupted():  # An interrupt inside the runtime's callback aborts.
            return self._run(feeds, options)

    def _run(self, feeds: Mapping[str, Any], options: Any) -> list[Any]:
        if self._device != CPU:  # An update there works in place, so no run may be ended and repeated.
            return self._run_on_device(feeds)
        if self._binding is None or self._returned:
            results = self._session.run(
                [*self._returned, *self._buffers], {**self._weights, **feeds}, options
            )
            for buffer, result in zip(self._buffers.values(), results[len(self._returned) :], strict=True):
                buffer[...] = result
            return list(results[: len(self._returned)])
        for name, array in feeds.items():
            staged = self._staged.get(name)
            if staged is not None and staged.shape == array.shape and staged.dtype == array.dtype:
                staged[...] = array
            else:
                self._staged.pop(name, None)
                if array.nbytes <= _CHEAPER_TO_COPY:
                    array = self._staged[name] = array.copy()
                self._binding.bind_input(name, *on_host(array))
        self._session.run_with_iobinding(self._binding, options)
        return []


def _owned(result: Any) -> Any:
    """A result may be a view of a weight, or of the runtime's arena, all of which it keeps alive."""
    return result.copy() if hasattr(result, "base") and result.base is not None else result
