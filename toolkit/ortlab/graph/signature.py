"""A graph's inputs and outputs, as plain values."""

from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto

Array = NDArray[Any]
Dim = int | str | None
FLOATS = frozenset({TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE, TensorProto.BFLOAT16})


class Port(NamedTuple):
    """An input or output. `dtype` is ONNX's element type, or 0 for a sequence, a map or the unknown."""

    name: str
    dtype: int
    shape: tuple[Dim, ...] | None

    @classmethod
    def of(cls, info: onnx.ValueInfoProto) -> "Port":
        return cls(info.name, info.type.tensor_type.elem_type, shape_of(info.type))

    @property
    def numpy_type(self) -> np.dtype[Any]:
        return onnx.helper.tensor_dtype_to_np_dtype(self.dtype)


def shape_of(kind: onnx.TypeProto) -> tuple[Dim, ...] | None:
    if not kind.tensor_type.HasField("shape"):
        return None
    # Some exporters write -1 or 0 for a free dimension.
    return tuple(
        dim.dim_value if dim.dim_value > 0 else dim.dim_param or None for dim in kind.tensor_type.shape.dim
    )


def shape_text(shape: tuple[Dim, ...] | None) -> str:
    if shape is None:
        return "[...]"
    return "[" + ", ".join("?" if dim is None else str(dim) for dim in shape) + "]"


def inputs_of(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """The inputs that a caller must give. Older files list their initializers as inputs too."""
    stored = {tensor.name for tensor in graph.initializer}
    return [entry for entry in graph.input if entry.name not in stored]


def working_type(dtype: int) -> int:
    """Every float type is computed as float32, the only one that all kernels take."""
    return TensorProto.FLOAT if dtype in FLOATS else dtype


def to_float32(array: Array) -> Array:
    """A C-ordered float32 version. float64's extremes, which masks use, stay finite."""
    if array.dtype == np.float64:
        limit = float(np.finfo(np.float32).max)
        array = np.where(np.isfinite(array), np.clip(array, -limit, limit), array)
    return np.asarray(array, np.float32, order="C")
