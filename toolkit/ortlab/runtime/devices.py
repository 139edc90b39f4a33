"""Execution providers by name, and buffers in their memory."""

import ctypes
import functools
import importlib
import os
import weakref
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from ortlab.autodiff import targets
from ortlab.base.errors import InstallationError, UsageError, listing
from ortlab.graph.signature import Array
from ortlab.runtime import api

_PROVIDERS = {
    "cpu": "CPUExecutionProvider",
    "cuda": "CUDAExecutionProvider",
    "webgpu": "WebGpuExecutionProvider",
}


class Device(NamedTuple):
    kind: str
    number: int = 0

    @classmethod
    def named(cls, name: object) -> "Device":
        """Raises unless the device is there."""
        kind, _, number = str(name).lower().partition(":")
        available = api.ort.get_available_providers()
        if kind in ("tensorrt", "trt"):
            raise UsageError(
                f"ortlab does not run on TensorRT; this runtime has {listing(available)}. "
                "Use device='cuda', or "
                "save the model and open it in an InferenceSession of your own."
            )
        if (
            kind not in _PROVIDERS
            or not (number or "0").isdecimal()
            or (kind == "webgpu" and int(number or 0))
        ):
            raise UsageError(f"device must be 'cpu', 'webgpu', 'cuda' or 'cuda:N', not {name!r}.")
        if kind == "webgpu":
            _webgpu()
        elif _PROVIDERS[kind] not in available:
            raise InstallationError(
                f"This runtime has no {_PROVIDERS[kind]}, only {listing(available)}. "
                "Put onnxruntime-gpu in the "
                "place of the installed runtime, or use device='webgpu'."
            )
        return cls(kind, int(number or 0) if kind == "cuda" else 0)

    def __str__(self) -> str:
        return f"{self.kind}:{self.number}" if self.number else self.kind

    @property
    def target(self) -> targets.Target:
        return api.cpu_target() if self.kind == "cpu" else targets.GPU

    def open(self, source: bytes | str, settings: Any, skipped: Collection[str] = ()) -> Any:
        """An InferenceSession, or the runtime's own error. `skipped` names graph optimizers to leave out."""
        providers: list[Any] | None = [_PROVIDERS[self.kind]]
        if self.kind == "webgpu":
            settings.add_provider_for_devices([_webgpu()], {"preferredLayout": "NCHW"})
            providers = None
        elif self.kind == "cuda":  # TF32 keeps 10 bits of each factor.
            providers = [(_PROVIDERS["cuda"], {"device_id": self.number, "use_tf32": 0})]
        try:
            session = api.ort.InferenceSession(
                source, settings, providers, enable_fallback=False, disabled_optimizers=set(skipped)
            )
        except api.native.EPFail as error:
            if "adapter" not in str(error):
                raise
            raise InstallationError(f"WebGPU did not start: {api.explain(error)}. {_DRIVERS}") from error
        if session.get_providers()[0] != _PROVIDERS[self.kind]:  # The runtime itself only logs this.
            raise InstallationError(
                f"The {_PROVIDERS[self.kind]} did not start. Check the driver, CUDA and cuDNN."
            )
        session.disable_fallback()
        _SESSIONS.add(session)
        return session

    def place(self, array: Array) -> Any:
        """A new buffer on the device with these values."""
        if self.kind == "webgpu":
            memory = _webgpu().memory_info(api.ort.OrtDeviceMemoryType.DEFAULT)
            buffer = api.ort.OrtValue.ortvalue_from_shape_and_type(
                list(array.shape), array.dtype, memory_info=memory
            )
        else:
            buffer = api.ort.OrtValue.ortvalue_from_shape_and_type(
                list(array.shape), array.dtype, "cuda", self.number
            )
        self.write(array, buffer)
        return buffer

    def write(self, source: Any, buffer: Any) -> None:
        """`source` is an array, or another buffer."""
        if self.kind == "cuda":
            buffer.update_inplace(source)
        elif 0 not in buffer.shape():
            given = api.ort.OrtValue.ortvalue_from_numpy(source) if isinstance(source, np.ndarray) else source
            api.ort.copy_tensors([given], [buffer])

    def read(self, buffer: Any) -> Array:
        """All that comes back from a device's buffers passes here."""
        if self.kind == "cuda":
            return np.asarray(buffer.numpy())
        array = np.zeros(buffer.shape(), np.float32)
        if array.size:
            api.ort.copy_tensors([buffer], [api.ort.OrtValue.ortvalue_from_numpy(array)])
        return array


CPU = Device("cpu")
_SESSIONS = weakref.WeakSet[Any]()
_DRIVERS = "It needs a GPU with its driver: Vulkan with libvulkan on Linux, Metal on macOS, or Direct3D 12."


@functools.cache
def _webgpu() -> Any:
    """The plug-in's first device."""
    if not hasattr(api.ort, "copy_tensors"):
        raise InstallationError(
            f"WebGPU needs a recent plain onnxruntime, and this is {api.ort.__version__}. In an environment "
            "without the training wheel, run: pip install onnxruntime onnxruntime-ep-webgpu"
        )
    # Mesa's Vulkan layer only sorts the GPUs, and crashes once pygraphviz has loaded its own libxcb.
    os.environ.setdefault("NODEVICE_SELECT", "1")
    try:
        plugin = importlib.import_module("onnxruntime_ep_webgpu")
    except ImportError as error:
        raise InstallationError("WebGPU needs its plug-in: pip install onnxruntime-ep-webgpu") from error
    try:
        _register(plugin.get_library_path())
    except api.FAILURES as error:
        raise InstallationError(
            f"The WebGPU plug-in does not load ({api.explain(error)}). "
            "Run: pip install --upgrade onnxruntime "
            "onnxruntime-ep-webgpu"
        ) from error
    for device in api.ort.get_ep_devices():
        if device.ep_name == _PROVIDERS["webgpu"]:
            return device
    raise InstallationError(f"WebGPU found no GPU. {_DRIVERS}")


@functools.cache
def _register(library: str) -> None:
    """The runtime takes a library once. The user may have registered it already."""
    if all(device.ep_name != _PROVIDERS["webgpu"] for device in api.ort.get_ep_devices()):
        api.ort.register_execution_provider_library("ortlab webgpu", library)


def _keep_sessions_for_ever() -> None:
    """They still run in a forked child, but freeing one, even at exit, would wait for missing threads."""
    for session in list(_SESSIONS):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_keep_sessions_for_ever)
