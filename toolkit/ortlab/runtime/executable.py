"""A graph that is open in the runtime, and the ways to run it."""

import copy
import functools
import sys
from collections.abc import Callable, Collection, Mapping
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
from ortlab.runtime.running import Feeds, Runner

Seed = tuple[int, int]  # A session's own, and the number of the step.
Run = Callable[[Feeds, Any], list[Any]]  # It takes the feeds and the runtime's RunOptions.
# The runtime has one Dropout seed for the whole process.
_SEEDED = FairLock()
_CHEAPER_TO_COPY = 2**14  # Bytes. Binding an input takes longer than copying this into one that is bound.
_POOLS = ("AveragePool", "MaxPool", "LpPool")


class Executable:
    """A graph that reads `weights` and writes `buffers` in place.

    A run copies neither, and releases the GIL. All arrays must be C-ordered and in native byte order, since
    only their addresses are passed on. On a `device`, any may be a buffer there. With `buffers`, one thread
    at a time may run it. Without, any number may.

    Attributes:
        outputs: The names of the outputs that a run returns, which are those without a buffer.
        binds: Whether runs go through IOBinding.
        draws: Whether the results depend on the seed.
    """

    def __init__(
        self,
        model: ModelProto,
        weights: Feeds | None = None,
        buffers: Feeds | None = None,
        threads: int | None = None,
        profiled: bool = False,
        device: Device = CPU,
        session: Any = None,
    ) -> None:
        """`session` is the model's, if it is open already."""
        self._profiler, operators = Profiler(model) if profiled else None, _operators(model)
        prefix = self._profiler.prefix if self._profiler else None
        self._session = session or api.open_session(model, threads, prefix, device.open)
        self._device, self._on_gpu = device, device != CPU
        self._weights, self._buffers = dict(weights or {}), dict(buffers or {})
        self.outputs = [output.name for output in model.graph.output if output.name not in self._buffers]
        self._runner = Runner(steady="Loop" not in operators)
        self._calls_python = python_ops.any_among(operators)
        self._takes_seed = any(entry.name == SEED for entry in model.graph.input)
        self._runtime_draws = "Dropout" in operators and not session  # Serving leaves the seed alone.
        self.draws = self._takes_seed or self._runtime_draws
        # That kernel of the training wheel reads memory that it has freed, which another run may have taken.
        self._turn = FairLock() if api.TRAINING_WHEEL and "GroupQueryAttention" in operators else None
        bindable = _bindable(self._session)
        if self._on_gpu and not (bindable or session):
            raise ModelError(
                f"This graph takes text or a sequence, which '{device}' cannot. Use device='cpu'."
            )
        self.binds = bindable and (self._on_gpu or not self.outputs)
        self._binding: Any = None  # It lasts from run to run, if there are buffers.
        self._staged: dict[str, Array] = {}  # Copies of small feeds, each of which is bound.
        self._bind_buffers()

    @classmethod
    def for_serving(
        cls, source: bytes | str, graph: ModelProto, io_binding: bool, device: object, threads: int | None
    ) -> "Executable":
        """Opens a model as a plain InferenceSession does, with the runtime's optimizer.

        `source` is the model's bytes or path. `graph` is the same model, with or without its weights.
        """
        place = Device.named(device)
        try:
            session = place.open(
                source, api.options(graph, threads, for_serving=True), _unsafe_rewrites(graph)
            )
        except api.FAILURES as error:
            raise api.load_error(graph, error) from error
        served = cls(graph, device=place, session=session)
        served.binds = io_binding and _bindable(session)
        return served

    def _bind_buffers(self) -> None:
        if self.binds and self._buffers:
            self._binding = self._bound({} if self._on_gpu else self._weights, self._buffers)

    def writing_to(self, buffers: Mapping[str, Array]) -> "Executable":
        """The same graph with other buffers, which another thread can run at the same time."""
        other = copy.copy(self)
        other._buffers, other._staged = dict(buffers), {}  # noqa: SLF001
        other._bind_buffers()  # noqa: SLF001
        return other

    def run(self, feeds: Feeds, seed: Seed = (0, 0)) -> dict[str, Any]:
        """Fills the buffers, and returns the other outputs by name. `seed` decides all noise."""
        results = self.call(feeds, None, (), seed)
        return dict(zip(self.outputs, map(_owned, results), strict=True)) if results else {}

    def call(
        self, feeds: Feeds, out: Feeds | None = None, resident: Collection[str] = (), seed: Seed = (0, 0)
    ) -> list[Any]:
        """The outputs in order, not copied: each may be a view of a feed, or of the runtime's arena.

        Those in `out` are written there. Those in `resident` stay where the runtime made them, in a form that
        is good only as a later feed.
        """
        run: Run = functools.partial(self._run, out=out, resident=resident) if out or resident else self._run
        if self._takes_seed:
            feeds = {**feeds, SEED: np.array([seed[0] % 2**32, seed[1]], np.int64)}
        if self._calls_python:
            run = functools.partial(_calling_python, run)
        try:
            if self._runtime_draws:
                with _SEEDED:
                    return self._runner(functools.partial(_seeded, run, seed), feeds)
            if self._turn is None:
                return self._runner(run, feeds)
            with self._turn:
                return self._runner(run, feeds)
        except api.FAILURES as error:
            if self._calls_python:
                python_ops.raise_failure()
            raise DataError(f"The graph does not run on these inputs: {api.explain(error)}") from error

    def job(self, inputs: Feeds, outputs: Mapping[str, Array] | None = None) -> Callable[[], object]:
        """A call that runs the graph on these arrays, which the caller keeps alive, with no check at all.

        An output may be an input too. With no `outputs`, the graph changes its inputs itself.
        """
        if outputs is None:
            return functools.partial(self._session.run, self.outputs, inputs, api.QUIET)
        return functools.partial(self._session.run_with_iobinding, self._bound(inputs, outputs), api.QUIET)

    def placed(self, arrays: Mapping[str, Array]) -> dict[str, Any]:
        """Feeds that lie where the graph runs, so that a run need not send them. On a GPU they are copies."""
        if not self._on_gpu:
            return dict(arrays)
        return {name: self._device.place(array) for name, array in arrays.items()}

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

    def _run(
        self, feeds: Feeds, options: Any, out: Feeds | None = None, resident: Collection[str] = ()
    ) -> list[Any]:
        if not self.binds:
            return self._run_copying(feeds, options, out)
        if self._binding is None or self._on_gpu:
            return self._run_binding_all(feeds, options, out or {}, resident)
        for name, array in feeds.items():
            staged = self._staged.get(name)
            if staged is not None and staged.shape == array.shape and staged.dtype == array.dtype:
                staged[...] = array
            else:
                self._stage(name, array)
        self._session.run_with_iobinding(self._binding, options)
        return []

    def _stage(self, name: str, array: Array) -> None:
        """An interrupt may come between any two of these moves. A feed that is not staged is bound anew."""
        self._staged.pop(name, None)
        own = array.copy() if array.nbytes <= _CHEAPER_TO_COPY else array
        self._binding.bind_input(name, *self._address(own))
        if own is not array:
            self._staged[name] = own

    def _run_copying(self, feeds: Feeds, options: Any, out: Feeds | None) -> list[Any]:
        feeds = {**self._weights, **feeds} if self._weights else feeds
        if not (out or self._buffers):
            return self._session.run(self.outputs, feeds, options)  # type: ignore[no-any-return]
        names = [*self.outputs, *self._buffers]
        results = dict(zip(names, self._session.run(names, feeds, options), strict=True))
        for name, buffer in {**self._buffers, **(out or {})}.items():
            if buffer.shape != results[name].shape:
                raise DataError(
                    f"The buffer for '{name}' has shape {list(buffer.shape)}, not "
                    f"{list(results[name].shape)}."
                )
            buffer[...], results[name] = results[name], buffer
        return [results[name] for name in self.outputs]

    def _run_binding_all(
        self, feeds: Feeds, options: Any, out: Feeds, resident: Collection[str]
    ) -> list[Any]:
        """Binding an input copies it to where its nodes run. So each weight is bound anew too: a node that
        fell back to the CPU would otherwise go on reading its first value."""
        binding, on_gpu = self._binding or self._session.io_binding(), self._on_gpu
        for name, given in ({**self._weights, **feeds} if self._weights else feeds).items():
            if type(given) is np.ndarray:
                binding.bind_cpu_input(name, given)
            else:
                self._bind_input(binding, name, given)
        for_torch = on_gpu and any(getattr(given, "is_cuda", False) for given in feeds.values())
        for name in self.outputs:
            if name in out:
                binding.bind_output(name, *self._address(out[name]))
            else:
                binding.bind_output(name, *(self._device if for_torch or name in resident else CPU))
        if on_gpu:
            if for_torch:  # torch works on a stream of its own.
                sys.modules["torch"].cuda.synchronize(self._device.number)
            binding.synchronize_inputs()
        self._session.run_with_iobinding(binding, options)
        if on_gpu:
            binding.synchronize_outputs()
        # The training wheel's `get_outputs` ends its loop by a C++ exception, which outlasts a small run.
        values, results = binding.get_outputs_as_ortvaluevector(), []
        wrapped = binding.get_outputs() if on_gpu and self.outputs else None
        for at, name in enumerate(self.outputs, len(self._buffers)):
            if name in out:
                results.append(out[name])
            elif for_torch and name not in resident:
                results.append(sys.modules["torch"].from_dlpack(values[at].to_dlpack()))
            else:
                value = wrapped[at] if wrapped else api.ort.OrtValue(values[at])
                results.append(value if name in resident else value.numpy())
        return results

    def _bound(self, inputs: Feeds, outputs: Feeds) -> Any:
        binding = self._session.io_binding()
        for name, given in inputs.items():
            self._bind_input(binding, name, given)
        for name, given in outputs.items():
            if isinstance(given, api.ort.OrtValue):
                binding.bind_ortvalue_output(name, given)
            else:
                binding.bind_output(name, *self._address(given))
        return binding

    def _bind_input(self, binding: Any, name: str, given: Any) -> None:
        if isinstance(given, api.ort.OrtValue):
            binding.bind_ortvalue_input(name, given)
        else:
            binding.bind_input(name, *self._address(given))

    def _address(self, tensor: Any) -> tuple[str, int, Any, list[int], int]:
        """Where an array or a torch tensor lies, as `bind_input` and `bind_output` take it."""
        if isinstance(tensor, np.ndarray):
            return "cpu", 0, tensor.dtype, list(tensor.shape), tensor.ctypes.data
        if self._device != Device("cuda", tensor.device.index):
            raise DataError(f"A tensor is on {tensor.device}, which is not this predictor's device.")
        dtype = np.dtype(str(tensor.dtype).removeprefix("torch."))
        return *self._device, dtype, list(tensor.shape), tensor.data_ptr()


@functools.lru_cache(maxsize=32)
def shared(graph: bytes) -> Executable:
    """For a small graph that is wanted often: a new rate makes a new optimizer, perhaps in every step."""
    return Executable(ModelProto.FromString(graph), threads=1)


def _operators(model: ModelProto) -> set[str]:
    return {node.op_type for owner in walking.owners(model) for node in owner.node}


def _unsafe_rewrites(model: ModelProto) -> list[str]:
    """Those of the runtime's optimizer that would spoil this graph."""
    operators, unsafe = _operators(model), []
    if "Pad" in operators and not operators.isdisjoint(_POOLS):
        # Fused into a pool, a Pad's zeros would no longer count in the mean or the maximum.
        unsafe.append("Pad_Fusion")
    if api.TRAINING_WHEEL and "DequantizeLinear" in operators:
        nodes = (node for owner in walking.owners(model) for node in owner.node)
        if any(node.op_type == "Transpose" and not node.attribute for node in nodes):
            # They abort on a Transpose without `perm`.
            unsafe += ["TransposeOptimizer", "TransposeOptimizer_CPUExecutionProvider"]
    return unsafe


def _bindable(session: Any) -> bool:
    """Strings, sequences and maps cannot be bound."""
    ports = (*session.get_inputs(), *session.get_outputs())
    return all(port.type.startswith("tensor(") and "string" not in port.type for port in ports)


def _seeded(run: Run, seed: Seed, feeds: Feeds, options: Any) -> list[Any]:
    # Hashed, because the runtime's seed counts up: the next step would repeat this one's noise.
    api.ort.set_seed(int(np.random.SeedSequence(seed).generate_state(1)[0]) >> 2)
    return run(feeds, options)


def _calling_python(run: Run, feeds: Feeds, options: Any) -> list[Any]:
    with Uninterrupted():  # An interrupt inside the runtime's callback aborts.
        python_ops.forget_failure()  # An interrupt may have kept the last run from raising its own.
        return run(feeds, options)


def _owned(result: Any) -> Any:
    """A result may be a view of a weight, or of the runtime's arena, all of which it keeps alive."""
    return result.copy() if hasattr(result, "base") and result.base is not None else result
