"""Calls the runtime's own quantizer."""

import contextlib
import logging
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import onnx
from onnx import ModelProto

from ortlab.base.errors import Error, ModelError
from ortlab.graph.signature import Array
from ortlab.runtime import api

# Fused into a pool, a Pad's zeros would no longer count in the mean or the maximum. And the quantizer would
# only take a Gemm apart again.
_SKIPPED = ["Pad_Fusion", "MatMulAddFusion"]
_STATIC = {
    # A channel whose weights are all about zero would get so small a scale that its bias overflows.
    "MinimumRealRange": 1e-4,
    # Their kernels can give floats. Scores with only 256 values would often tie.
    "OpTypesToExcludeOutputQuantization": ["Gemm", "MatMul"],
}


def folded(model: ModelProto) -> ModelProto:
    """With constants computed, and BatchNorm folded into the layers before it, in standard operators."""
    options = api.options(model, for_serving=True)
    options.graph_optimization_level = api.ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    with _working_folder() as folder:
        options.optimized_model_filepath = str(folder / "folded.onnx")
        api.ort.InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"], disabled_optimizers=_SKIPPED
        )
        result = onnx.load(folder / "folded.onnx")
    del result.opset_import[:]  # The runtime lists every domain that it knows.
    result.opset_import.extend(model.opset_import)
    return result


def quantized(
    model: ModelProto, layers: list[str], batches: Iterable[Mapping[str, Array]] | None
) -> ModelProto:
    """The nodes named in `layers` get int8 weights. `batches` fix the ranges of their inputs."""
    with _working_folder() as folder:
        from onnxruntime import quantization

        source, target = folder / "float.onnx", folder / "int8.onnx"
        onnx.save(model, source)
        layers = [*layers, *(f"{name}_MatMul" for name in layers)]  # Its dynamic form takes each Gemm apart.
        # x86 processors without VNNI add two products in 16 bits, which overflows unless weights have 7.
        options: dict[str, Any] = {"per_channel": True, "reduce_range": True, "nodes_to_quantize": layers}
        if batches is None:
            extra = {"DefaultTensorType": onnx.TensorProto.FLOAT}
            quantization.quantize_dynamic(source, target, extra_options=extra, **options)
        else:
            options |= {"activation_type": quantization.QuantType.QUInt8, "extra_options": _STATIC}
            # It calibrates every node of these types. Among all types, some see a table's gaps as NaN.
            chosen = set(layers)
            options["op_types_to_quantize"] = [
                node.op_type for node in model.graph.node if node.name in chosen
            ]
            quantization.quantize_static(source, target, _Reader(batches), **options)
        return onnx.load(target)


class _Reader:
    def __init__(self, batches: Iterable[Mapping[str, Array]]) -> None:
        self._batches = iter(batches)

    def get_next(self) -> Mapping[str, Array] | None:
        return next(self._batches, None)


@contextlib.contextmanager
def _working_folder() -> Iterator[Path]:
    """Also keeps the quantizer's advice for its own users off the screen, and restates its errors."""
    silent, before = logging.NullHandler(), logging.root.manager.disable
    logging.root.addHandler(silent)  # With no handler, its first message would configure the root logger.
    logging.disable(logging.ERROR)
    try:
        with (
            tempfile.TemporaryDirectory(prefix="ortlab-") as folder,
            warnings.catch_warnings(action="ignore"),
        ):
            yield Path(folder)
    except (Error, MemoryError, OSError):
        raise
    except Exception as error:
        raise ModelError(f"The runtime's quantizer fails on this model: {error}") from error
    finally:
        logging.disable(before)
        logging.root.removeHandler(silent)
