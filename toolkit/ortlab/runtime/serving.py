"""An inference session that any number of threads can call, with or without IOBinding."""

import functools
import sys
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from onnx import ModelProto

from ortlab.base.errors import DataError
from ortlab.base.locking import Uninterrupted
from ortlab.graph import walking
from ortlab.runtime import api, op_support, python_ops
from ortlab.runtime.bound import on_host
from ortlab.runtime.devices import CPU, Device
from ortlab.runtime.running import Runner

_POOLS = ("AveragePool", "MaxPool", "LpPool")


class Server:
    """`source` is the model's bytes or path; `graph` is the same model, with or without its weights."""

    def __init__(
        self, source: bytes | str, graph: ModelProto, io_binding: bool, device: object, threads: int | None
    ) -> None:
        self._device, self._calls_python = Device.named(device), op_support.calls_python(graph)
        operators = {node.op_type for owner in walking.owners(graph) for node in owner.node}
        # Fused into a pool, a Pad's zeros would no longer count in the mean or the maximum.
        skipped = ["Pad_Fusion"] * ("Pad" in operators and not operators.isdisjoint(_POOLS))
        try:
            self._session = self._device.open(source, api.options(graph, threads, for_serving=True), skipped)
        except api.FAILURES as error:
            raise api.load_error(graph, error) from error
        self._runner = Runner(graph)
        self.outputs = [output.name for output in self._session.get_outputs()]
        # Strings, sequences and maps cannot be bound.
        ports = (*self._session.get_inputs(), *self._session.get_outputs())
        self.binds = io_binding and all(
            port.type.startswith("tensor(") and "string" not in port.type for port in ports
        )

    def run(
        self, feeds: Mapping[str, Any], out: Mapping[str, Any] | None = None, resident: Collection[str] = ()
    ) -> list[Any]:
        """The outputs in order. Those in `out` are written there. Those in `resident` stay where the runtime
        made them, in a form that is good only as a later feed."""
        run = self._run_calling_python if self._calls_python else self._run
        try:
            return self._runner(functools.partial(run, out, resident), feeds)
        except api.FAILURES as error:
            python_ops.raise_failure()
            raise DataError(f"The graph does not run on these inputs: {api.explain(error)}") from error

    def _run_calling_python(self, *arguments: Any) -> list[Any]:
        with Uninterrupted():  # An interrupt inside the runtime's callback aborts.
            return self._run(*arguments)

    def _run(
        self, out: Mapping[str, Any] | None, resident: Collection[str], feeds: Mapping[str, Any], options: Any
    ) -> list[Any]:
        if self.binds:
            return self._run_bound(feeds, out, resident, options)
        results: list[Any] = self._session.run(self.outputs, feeds, options)
        for at, name in enumerate(self.outputs if out else ()):
            if out and name in out:
                if out[name].shape != results[at].shape:
                    raise DataError(
                        f"The buffer for '{name}' has shape {list(out[name].shape)}, not "
                        f"{list(results[at].shape)}."
                    )
                out[name][...], results[at] = results[at], out[name]
        return results

    def _run_bound(
        self, feeds: Mapping[str, Any], out: Mapping[str, Any] | None, resident: Collection[str], options: Any
    ) -> list[Any]:
        binding, on_gpu = self._session.io_binding(), self._device != CPU  # Threads share no binding.
        for name, given in feeds.items():
            if type(given) is np.ndarray:
                binding.bind_cpu_input(name, given)
            elif type(given) is api.ort.OrtValue:
                binding.bind_ortvalue_input(name, given)
            else:
                binding.bind_input(name, *self._place(given))
        to_device = on_gpu and any(getattr(given, "is_cuda", False) for given in feeds.values())
        for name in self.outputs:
            if out and name in out:
                binding.bind_output(name, *self._place(out[name]))
            else:
                binding.bind_output(name, *(self._device if to_device or name in resident else CPU))
        if on_gpu:
            if to_device:  # torch works on a stream of its own.
                sys.modules["torch"].cuda.synchronize(self._device.number)
            binding.synchronize_inputs()
        self._session.run_with_iobinding(binding, options)
        if on_gpu:
            binding.synchronize_outputs()
        values, results = binding.get_outputs() if on_gpu else _host_outputs(binding), []
        for at, name in enumerate(self.outputs):
            if out and name in out:
                results.append(out[name])
            elif name in resident:
                results.append(values[at])
            else:
                results.append(
                    sys.modules["torch"].from_dlpack(binding.get_outputs_as_ortvaluevector()[at].to_dlpack())
                    if to_device
                    else values[at].numpy()
                )
        return results

    def _place(self, tensor: Any) -> tuple[str, int, Any, list[int], int]:
        if isinstance(tensor, np.ndarray):
            return on_host(tensor)
        if self._device != Device("cuda", tensor.device.index):
            raise DataError(f"A tensor is on {tensor.device}, which is not this predictor's device.")
        return (
            *self._device,
            np.dtype(str(tensor.dtype).removeprefix("torch.")),
            list(tensor.shape),
            tensor.data_ptr(),
        )


def _host_outputs(binding: Any) -> list[Any]:
    """The training wheel's `get_outputs` ends its loop by a C++ exception, which outlasts a small run."""
    values = binding.get_outputs_as_ortvaluevector()
    return [api.ort.OrtValue(values[at]) for at in range(len(values))]
