"""Runs a graph on arrays that stay where they are."""

import contextlib
import threading
from collections.abc import Mapping
from typing import Any

from onnx import ModelProto, TensorProto

from ortlab.errors import DataError
from ortlab.graph import walking
from ortlab.graph.signature import Array
from ortlab.locking import Uninterrupted
from ortlab.runtime import api, python_ops
from ortlab.runtime.profiling import Profiler, Timed

HOST = api.native.OrtDevice(api.native.OrtDevice.cpu(), api.native.OrtDevice.default_memory(), 0)
# The runtime has one Dropout seed for the whole process.
_SEEDED = threading.Lock()
_CHEAPER_TO_COPY = 2**14  # Bytes. Binding an input takes longer than copying this into one that is bound.


def on_host(array: Array) -> tuple[Any, Any, list[int], int]:
    """Where an array lies, as IOBinding's `bind_input` and `bind_output` take it."""
    return HOST, array.dtype, list(array.shape), array.ctypes.data


class BoundGraph:
    """A graph that reads `weights` and writes `buffers` in place, through IOBinding.

    A run copies neither, and releases the GIL. All arrays must be C-ordered and in native byte
    order, since only their addresses are passed on. One thread at a time may call `run`.
    """

    def __init__(
        self,
        model: ModelProto,
        weights: Mapping[str, Array],
        buffers: Mapping[str, Array] | None = None,
        threads: int | None = None,
        profiled: bool = False,
    ) -> None:
        self._weights, self._buffers = dict(weights), dict(buffers or {})
        self._returned = [output.name for output in model.graph.output if output.name not in self._buffers]
        ops = {node.op_type for graph in walking.graphs(model.graph) for node in graph.node}
        self.draws = "Dropout" in ops
        self._guards: list[Any] = [_SEEDED] * self.draws
        if any(op.startswith(python_ops.DISPATCHER) for op in ops):
            self._guards.append(Uninterrupted())  # An interrupt inside the runtime's callback aborts.
        self._profiler = Profiler(model) if profiled else None
        self._session = api.open_session(model, threads, self._profiler.prefix if self._profiler else None)
        self._binding = None
        self._staged: dict[str, Array] = {}
        # Strings, sequences and maps cannot be bound.
        ports = [entry.type.tensor_type.elem_type for entry in (*model.graph.input, *model.graph.output)]
        if self._buffers and all(kind not in (0, TensorProto.STRING) for kind in ports):
            self._holder = self._session.io_binding()
            self._binding = self._holder._iobinding
            for name, array in self._weights.items():
                self._binding.bind_input(name, *on_host(array))
            for name, array in self._buffers.items():
                self._binding.bind_output(name, *on_host(array))

    def run(self, feeds: Mapping[str, Any], seed: int = 0) -> dict[str, Any]:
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

    def run_unowned(self, feeds: Mapping[str, Any], seed: int = 0) -> list[Any]:
        """Like `run`, without copying: the outputs are views of the runtime's arena, and keep it alive."""
        try:
            if not self._guards:
                return self._run(feeds)
            with contextlib.ExitStack() as stack:
                for guard in self._guards:
                    stack.enter_context(guard)
                if self.draws:
                    api.native.set_seed(seed)
                return self._run(feeds)
        except api.FAILURES as error:
            python_ops.raise_failure()
            raise DataError(f"The graph does not run on this batch: {api.explain(error)}") from error

    def _run(self, feeds: Mapping[str, Any]) -> list[Any]:
        if self._binding is None or self._returned:
            results = self._session._sess.run(
                [*self._returned, *self._buffers], {**self._weights, **feeds}, api.QUIET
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
        self._session._sess.run_with_iobinding(self._binding, api.QUIET)
        return []


def _owned(result: Any) -> Any:
    """A result may be a view of a weight, or of the runtime's arena, all of which it keeps alive."""
    return result.copy() if hasattr(result, "base") and result.base is not None else result
