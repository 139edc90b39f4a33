"""Imports the runtime, opens its sessions quietly, and restates its errors."""

import functools
import os
import platform
import re
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from onnx import ModelProto, ValueInfoProto, helper, parser

from ortlab.autodiff import targets
from ortlab.base import files, installation
from ortlab.base.errors import Error, InstallationError, ModelError, OutOfMemoryError, whole_number
from ortlab.base.resource_errors import ADVICE
from ortlab.graph.writing import RUNTIME_IR, RUNTIME_OPSET
from ortlab.runtime import op_support

_TRAINING_PACKAGE = "onnxruntime.training"

# With plain onnxruntime's telemetry on, a forked child hangs or crashes when it exits.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

try:
    # Importing the runtime tries its training package, which imports torch, for seconds, and patches
    # torch.manual_seed. It does without when that import fails.
    sys.modules.setdefault(_TRAINING_PACKAGE, None)  # type: ignore[arg-type]
    import onnxruntime as ort
    from onnxruntime.capi import _pybind_state as native

    ort.InferenceSession, native.Fail  # noqa: B018 (what is left of a removed wheel has neither)
except (ImportError, AttributeError, OSError) as _error:
    raise InstallationError(installation.advice(_error)) from _error
finally:
    if sys.modules[_TRAINING_PACKAGE] is None:
        del sys.modules[_TRAINING_PACKAGE]

__all__ = ["native", "ort"]

TRAINING_WHEEL = hasattr(native, "save_checkpoint")
_MOST_THREADS = 1024
_LARGE = 2**25  # Bytes of a graph.
_FATAL_ONLY = 4  # Every error also comes back as an exception.
FAILURES = (
    native.EPFail,
    native.Fail,
    native.InvalidArgument,
    native.InvalidGraph,
    native.InvalidProtobuf,
    native.NotImplemented,
    native.RuntimeException,
    RuntimeError,
)
_NO_MEMORY = re.compile(
    "bad.alloc|failed to allocate memory|out of memory|cannot allocate memory|can't start new thread",
    re.IGNORECASE,
)


def quiet_run_options() -> Any:
    settings = ort.RunOptions()
    settings.log_severity_level = _FATAL_ONLY
    # No graph capture. Unless told so, recent runtimes raise and catch an exception in every run.
    settings.add_run_config_entry("gpu_graph_id", "-1")
    return settings


QUIET = quiet_run_options()


def ran_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or bool(_NO_MEMORY.search(str(error)))


def out_of_memory(error: Exception) -> OutOfMemoryError:
    return OutOfMemoryError(f"Out of memory in the runtime: {explain(error).rstrip('.')}. {ADVICE}")


@functools.cache
def cpu_target() -> targets.Target:
    return (targets.TRAINING_CPU if TRAINING_WHEEL else targets.PLAIN_CPU)._replace(block=_channel_block())


def _channel_block() -> int:
    """How many channels the blocked kernels take at once: 16 with AVX-512, else 8. Only x86's are tested."""
    domain = "com.microsoft.nchwc"
    if platform.machine().lower() not in ("x86_64", "amd64") or not has_operator(domain, "ReorderInput"):
        return 0
    trial = parser.parse_model(
        f'<ir_version: {RUNTIME_IR}, opset_import: ["": {RUNTIME_OPSET}, "{domain}": 1]>'
        f"trial () => (int64[4] y) <float[1, 4, 1, 1] x = {{0, 0, 0, 0}}> "
        f"{{ blocked = {domain}.ReorderInput(x)  y = Shape(blocked) }}"
    )
    return int(open_session(trial, threads=1).run(None, {})[0][1])


def require_training_wheel(what: str) -> None:
    if not TRAINING_WHEEL:
        raise InstallationError(
            f"{what} needs onnxruntime-training, and this is plain onnxruntime {ort.__version__}. "
            f"{installation.TO_TRAINING_WHEEL}"
        )


def has_operator(domain: str, op: str) -> bool:
    """The training wheel cannot list its operators. But it tells an unknown one from one that is misused."""
    graph = helper.make_graph(
        [helper.make_node(op, [], ["y"], domain=domain)], "trial", [], [ValueInfoProto(name="y")]
    )
    opsets = [helper.make_opsetid(domain, 1 if domain else RUNTIME_OPSET)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=RUNTIME_IR)
    try:
        ort.InferenceSession(model.SerializeToString(), options(ModelProto()), ["CPUExecutionProvider"])
    except FAILURES as error:
        return not re.search("not a registered|No Op registered", str(error))
    return True


def thread_count(threads: int | None) -> int | None:
    return None if threads is None else whole_number("threads", threads, most=_MOST_THREADS)


def options(model: ModelProto, threads: int | None = None, for_serving: bool = False) -> Any:
    settings = ort.SessionOptions()
    for library in op_support.libraries_for(model):
        settings.register_custom_ops_library(library.path)
    settings.log_severity_level = _FATAL_ONLY
    settings.intra_op_num_threads = threads or 0
    operators = {node.op_type for node in model.graph.node}
    if for_serving:  # As in a plain InferenceSession.
        if {"Conv", "DequantizeLinear"} <= operators and "QuantizeLinear" not in operators:
            # Then filters that are stored as integers are decoded once, and not in every run.
            settings.add_session_config_entry("session.disable_quant_qdq", "1")
        return settings
    # The runtime's rewrites are outside what the gradient suite proves, and slow on large graphs.
    settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    # Planning which buffers to share takes quadratic time. The arena shares them at run time anyway.
    settings.enable_mem_reuse = False
    # Otherwise one session's idle workers spin on the cores that the next session needs.
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    if not TRAINING_WHEEL:
        _free_tensors_early(settings, operators)
    return settings


def _free_tensors_early(settings: Any, operators: set[str]) -> None:
    """Plain onnxruntime's defaults suit inference. They would double a training step's memory."""
    if "Shape" in operators:  # Otherwise a tensor lives on until the backward pass asks for its shape.
        settings.execution_order = ort.ExecutionOrder.PRIORITY_BASED
    # A pattern takes one block for the second run, beside those of the first. It pays only in a loop's body.
    settings.enable_mem_pattern = "Scan" in operators


def open_session(
    model: ModelProto,
    threads: int | None = None,
    profile_prefix: str | None = None,
    opener: Callable[[bytes | str, Any], Any] = lambda *given: ort.InferenceSession(
        *given, ["CPUExecutionProvider"]
    ),
) -> Any:
    try:
        settings, data = options(model, threads), model.SerializeToString()
        if profile_prefix:
            settings.enable_profiling, settings.profile_file_prefix = True, profile_prefix
        if len(data) < _LARGE:
            return opener(data, settings)
        with tempfile.TemporaryDirectory(prefix="ortlab") as folder:  # A session keeps the bytes it is given.
            with files.replacing(path := Path(folder, "graph.onnx")) as file:
                file.write(data)
            del data
            return opener(str(path), settings)
    except FAILURES as error:
        raise load_error(model, error) from error


def load_error(model: ModelProto, error: Exception) -> Error:
    if ran_out_of_memory(error):
        return out_of_memory(error)
    if missing := op_support.missing_operators(model):
        return ModelError(" ".join(map(str, missing[:3])))
    return ModelError(f"The runtime cannot load this graph: {explain(error)}")


def explain(error: Exception) -> str:
    """The runtime's message without its C++ locations, and with the user's names for nodes."""
    text = re.sub(r"\[ONNXRuntimeError\] : \d+ : \w+ : |Error in execution: ", "", str(error))
    text = re.sub(
        r"\S*\w\.(?:cc|h):\d+ (?:[^()]*\((?:[^()]|\([^()]*\))*\)(?: const)?(?: \[with [^\]]*\])?|\w+) ",
        "",
        text,
    )
    text = re.sub(
        r"Non-zero status code returned while running \w+ node. Name:('.*?') Status Message:",
        r"at the node \1:",
        text,
    )
    return " ".join(re.sub(r"#\d+(?=['\")])", "", text).split())
