"""Execution providers by name, and buffers in their memory."""

import contextlib
import ctypes
import functools
import importlib
import io
import os
import weakref
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
from onnx import parser

from ortlab.autodiff import targets
from ortlab.base.errors import InstallationError, UsageError, listing
from ortlab.graph.signature import Array
from ortlab.graph.writing import RUNTIME_IR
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
                "Use device='cuda', or save the model and open it in an InferenceSession of your own."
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
                f"This runtime has no {_PROVIDERS[kind]}, only {listing(available)}. Uninstall it and run "
                f"{_CUDA_INSTALL}, or use device='webgpu'."
            )
        elif kind == "cuda":
            _start_cuda(int(number or 0))
        return cls(kind, int(number or 0) if kind == "cuda" else 0)

    def __str__(self) -> str:
        return f"{self.kind}:{self.number}" if self.number else self.kind

    @property
    def target(self) -> targets.Target:
        return api.cpu_target() if self.kind == "cpu" else targets.Target(checked=True, gpu=self.kind)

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
                f"The {_PROVIDERS[self.kind]} did not start. "
                + (_CUDA_LIBRARIES if self.kind == "cuda" else _DRIVERS)
            )
        session.disable_fallback()
        _SESSIONS.add(session)
        return session

    def require_training(self) -> None:
        """A step copies from buffer to buffer, which older runtimes cannot do on CUDA."""
        if self.kind == "cuda" and tuple(map(int, api.ort.__version__.split(".")[:2])) < (1, 26):
            raise InstallationError(
                f"Training on CUDA needs onnxruntime-gpu 1.26 or later, and this is {api.ort.__version__}. "
                f"Run {_CUDA_INSTALL}."
            )

    def place(self, array: Array) -> Any:
        """A new buffer on the device with these values."""
        if self.kind == "webgpu":
            where = {"memory_info": _webgpu().memory_info(api.ort.OrtDeviceMemoryType.DEFAULT)}
        else:
            where = {"device_type": "cuda", "device_id": self.number}
        try:
            buffer = api.ort.OrtValue.ortvalue_from_shape_and_type(list(array.shape), array.dtype, **where)
        except api.FAILURES as error:
            if api.ran_out_of_memory(error):
                raise api.out_of_memory(error) from error
            raise InstallationError(f"'{self}' gives no memory: {api.explain(error)}") from error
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
_CUDA_INSTALL = "`pip install --upgrade 'onnxruntime-gpu[cuda,cudnn]'`"
_CUDA_LIBRARIES = f"It needs NVIDIA's driver, and the libraries of CUDA and cuDNN: run {_CUDA_INSTALL}."


@functools.cache
def _start_cuda(number: int) -> None:
    """Tries the GPU, so that what is missing is named before any buffer is made."""
    if not api.TRAINING_WHEEL:
        with contextlib.redirect_stdout(io.StringIO()):  # It also reports libraries that are not needed.
            api.ort.preload_dlls()  # Those from pip are on no search path.
    trial = parser.parse_model(
        f'<ir_version: {RUNTIME_IR}, opset_import: ["": 13]> trial (float x) => (float y) {{ y = Neg(x) }}'
    )
    try:
        Device("cuda", number).open(trial.SerializeToString(), api.options(trial, threads=1))
    except api.FAILURES as error:
        raise InstallationError(
            f"CUDA did not start on GPU {number}: {api.explain(error)[:300].rstrip('.')}. "
            f"`nvidia-smi -L` lists the GPUs, which count from 'cuda:0'. {_CUDA_LIBRARIES}"
        ) from error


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
