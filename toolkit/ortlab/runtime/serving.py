"""An inference session that any number of threads can call, with or without IOBinding."""

import sys
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from onnx import ModelProto

from ortlab.errors import DataError, InstallationError, ModelError, UsageError, listing
from ortlab.locking import Uninterrupted
from ortlab.runtime import api, op_support, python_ops
from ortlab.runtime.bound import HOST, on_host

_PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}


def parse_device(device: object) -> tuple[str, int]:
    kind, _, index = str(device).lower().partition(":")
    available = api.ort.get_available_providers()
    if kind in ("tensorrt", "trt"):
        raise UsageError(
            "ortlab does not run on TensorRT, with or without binding; this runtime has "
            f"{listing(available)}. Use device='cuda'. "
            "Or save the model, and run it with onnxruntime-gpu in another environment: that wheel would "
            "overwrite the training one."
        )
    if kind not in _PROVIDERS or not (index or "0").isdecimal():
        raise UsageError(f"device must be 'cpu', 'cuda' or 'cuda:N', not {device!r}.")
    if _PROVIDERS[kind] not in available:
        raise InstallationError(
            f"This runtime has no {_PROVIDERS[kind]}, only {listing(available)}. Put the CUDA wheel "
            "onnxruntime-training in place of onnxruntime-training-cpu."
        )
    return kind, int(index or 0)


class Server:
    """`source` is the model's bytes or path; `graph` is the same model, with or without its weights."""

    def __init__(
        self, source: bytes | str, graph: ModelProto, io_binding: bool, device: object, threads: int | None
    ) -> None:
        kind, self._index = parse_device(device)
        self._on_gpu, self._calls_python = kind == "cuda", op_support.calls_python(graph)
        places = api.native.OrtDevice
        self._device = places(places.cuda(), places.default_memory(), self._index) if self._on_gpu else HOST
        settings = api.options(graph, threads, for_serving=True)
        provider = (_PROVIDERS[kind], {"device_id": self._index} if self._on_gpu else {})
        try:
            self._session = api.ort.InferenceSession(source, settings, [provider])
        except api.FAILURES as error:
            missing = op_support.missing_operators(graph)
            raise ModelError(
                str(missing[0]) if missing else f"The runtime cannot load this graph: {api.explain(error)}"
            ) from error
        if self._session.get_providers()[0] != provider[0]:  # The runtime itself only logs this.
            raise InstallationError(f"The {provider[0]} did not start. Check the driver, CUDA and cuDNN.")
        self._native = self._session._sess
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
        if self._calls_python:
            with Uninterrupted():  # An interrupt inside the runtime's callback aborts.
                return self._run(feeds, out, resident)
        return self._run(feeds, out, resident)

    def _run(
        self, feeds: Mapping[str, Any], out: Mapping[str, Any] | None, resident: Collection[str]
    ) -> list[Any]:
        try:
            if self.binds:
                return self._run_bound(feeds, out, resident)
            results: list[Any] = self._native.run(self.outputs, feeds, api.QUIET)
        except api.FAILURES as error:
            python_ops.raise_failure()
            raise DataError(f"The graph does not run on these inputs: {api.explain(error)}") from error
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
        self, feeds: Mapping[str, Any], out: Mapping[str, Any] | None, resident: Collection[str]
    ) -> list[Any]:
        binding = api.native.SessionIOBinding(
            self._native
        )  # One for each call, so that threads share nothing.
        for name, given in feeds.items():
            if type(given) is np.ndarray:
                binding.bind_input(name, given)
            elif type(given) is api.native.OrtValue:
                binding.bind_ortvalue_input(name, given)
            else:
                binding.bind_input(name, *self._place(given))
        to_device = self._on_gpu and any(getattr(given, "is_cuda", False) for given in feeds.values())
        for name in self.outputs:
            if out and name in out:
                binding.bind_output(name, *self._place(out[name]))
            else:
                binding.bind_output(name, self._device if to_device or name in resident else HOST)
        if self._on_gpu:
            if to_device:  # torch works on a stream of its own.
                sys.modules["torch"].cuda.synchronize(self._index)
            binding.synchronize_inputs()
        self._native.run_with_iobinding(binding, api.QUIET)
        if self._on_gpu:
            binding.synchronize_outputs()
        values, results = binding.get_outputs(), []
        for at, name in enumerate(self.outputs):
            if out and name in out:
                results.append(out[name])
            elif name in resident:
                results.append(values[at])
            else:
                results.append(
                    sys.modules["torch"].from_dlpack(values[at].to_dlpack())
                    if to_device
                    else values[at].numpy()
                )
        return results

    def _place(self, tensor: Any) -> tuple[Any, Any, list[int], int]:
        if isinstance(tensor, np.ndarray):
            return on_host(tensor)
        if not self._on_gpu or tensor.device.index != self._index:
            raise DataError(f"A tensor is on {tensor.device}, which is not this predictor's device.")
        return (
            self._device,
            np.dtype(str(tensor.dtype).removeprefix("torch.")),
            list(tensor.shape),
            tensor.data_ptr(),
        )
