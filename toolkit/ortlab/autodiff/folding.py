"""Works out shape arithmetic while the graph is built, so that ranks and sizes stay known."""

import contextvars
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx

from ortlab.autodiff.dims import Symbol, Symbols
from ortlab.autodiff.values import INT, Value
from ortlab.graph.signature import Array

LIMIT = 64  # Elements. Anything larger is data, not a shape.


def fold(
    op: str, inputs: Sequence[Value | None], attributes: dict[str, Any], symbols: Symbols
) -> Array | None:
    """The node's result, as far as it is certain. See `Value.known`."""
    if op in ("Shape", "Size"):
        shape = inputs[0].shape if inputs[0] else None
        if shape is None:
            return None
        sizes = shape[attributes.get("start", 0) : attributes.get("end")]
        return _settled(np.array(sizes if op == "Shape" else symbols.product(shape), object), INT)
    if op not in _MOVES and op not in _ARITHMETIC and op != "Cast":
        return None
    arrays = [_contents(value) if value else None for value in inputs]
    if any(value and array is None for value, array in zip(inputs, arrays, strict=True)):
        return None
    try:
        if op == "Cast":
            return _cast(arrays[0], attributes["to"])
        if op in _MOVES:
            result = _MOVES[op](*arrays, **attributes)
        else:
            result = _compute(op, arrays, attributes, symbols)
        if result is None or np.size(result) > LIMIT:
            return None
        if isinstance(result, np.ndarray | np.generic) and result.dtype != object:
            return np.asarray(result)
        source = inputs[-1 if op == "Where" else 0]
        dtype = onnx.TensorProto.BOOL if op in _TESTS else source.dtype if source else 0
        return _settled(np.asarray(result, object), dtype)
    except (ValueError, TypeError, IndexError, KeyError, ArithmeticError):
        return None  # Indices that are not certain, or a faulty node, which the runtime will report.


def _contents(value: Value) -> Array | None:
    if value.known is not None:
        return value.known if value.known.size <= LIMIT else None
    sizes = [size for size in value.shape or () if isinstance(size, int)]
    if value.dtype == INT and value.shape == tuple(sizes) and len(sizes) <= 1 and math.prod(sizes) <= 8:
        return np.full(sizes, None, object)
    return None


def _settled(array: Array, dtype: int) -> Array | None:
    if not any(entry is None or isinstance(entry, Symbol) for entry in array.flat):
        return array.astype(onnx.helper.tensor_dtype_to_np_dtype(dtype))
    return array if any(entry is not None for entry in array.flat) else None


def _cast(array: Any, to: int) -> Array | None:
    if array.dtype == object:
        return array if to in (INT, onnx.TensorProto.INT32) else None
    if to not in (INT, onnx.TensorProto.INT32, onnx.TensorProto.FLOAT, onnx.TensorProto.BOOL):
        return None
    return np.asarray(_strictly(array.astype, onnx.helper.tensor_dtype_to_np_dtype(to)))


def _strictly(function: Callable[..., Any], *arguments: Any) -> Any:
    """Raises on overflow and the like. In a context of its own, so an interrupt cannot leave NumPy strict."""
    return contextvars.copy_context().run(np.errstate(all="raise")(function), *arguments)


def _compute(op: str, arrays: list[Any], attributes: dict[str, Any], symbols: Symbols) -> Any:
    if attributes.get("fmod"):
        return None
    if all(array.dtype != object for array in arrays):
        return _strictly(_ARITHMETIC[op], *arrays)

    def entry(*parts: Any) -> Any:
        if op == "Where":
            return None if parts[0] is None else parts[1] if parts[0] else parts[2]
        if any(part is None for part in parts):
            return None
        if not any(isinstance(part, Symbol) for part in parts):
            return _ARITHMETIC[op](*map(np.asarray, parts)).item()
        if op == "Equal":  # A size is never negative, which settles the test for -1 in an Expand.
            negative = any(isinstance(part, int) and part < 0 for part in parts)
            return True if parts[0] is parts[1] else False if negative else None
        if op in ("Mul", "Div"):
            return symbols.product(parts) if op == "Mul" else symbols.product(parts[:1], parts[1:])
        return parts[0] if op in ("Add", "Sub") and parts[1] == 0 else None

    return np.frompyfunc(entry, len(arrays), 1)(*(array.astype(object) for array in arrays))


def _divide(a: Array, b: Array) -> Any:
    return a / b if a.dtype.kind == "f" else np.sign(a) * np.sign(b) * (np.abs(a) // np.abs(b))


def _slice(
    x: Array, starts: Array, ends: Array, axes: Array | None = None, steps: Array | None = None
) -> Array:
    index = [slice(None)] * x.ndim
    for at, (start, end) in enumerate(zip(starts, ends, strict=True)):
        axis = at if axes is None else axes[at]
        first = max(int(start), -x.shape[axis])
        index[axis] = slice(first, int(end), 1 if steps is None else int(steps[at]))
    return x[tuple(index)]


def _reshape(x: Array, shape: Array, allowzero: int = 0) -> Array:
    return x.reshape(
        [x.shape[at] if size == 0 and not allowzero else int(size) for at, size in enumerate(shape)]
    )


def _fill(value: Array, shape: Array) -> Array | None:
    full = np.broadcast_shapes(value.shape, tuple(int(size) for size in shape))
    return np.broadcast_to(value, full).copy() if math.prod(full) <= LIMIT else None


def _constant_of_shape(shape: Array, value: onnx.TensorProto | None = None) -> Array | None:
    filler = np.zeros(1, np.float32) if value is None else onnx.numpy_helper.to_array(value)
    return _fill(filler.reshape(()), shape) if filler.dtype.kind in "ibf" else None


def _range(start: Array, limit: Array, delta: Array) -> Array | None:
    steps = range(operator.index(start.item()), limit.item(), delta.item())
    return np.array(steps, start.dtype) if len(steps) <= LIMIT else None


_MOVES: dict[str, Callable[..., Any]] = {
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "ConstantOfShape": _constant_of_shape,
    "Expand": _fill,
    "Gather": lambda x, indices, axis=0: np.take(x, indices.astype(np.int64), axis),
    "Range": _range,
    "Reshape": _reshape,
    "Slice": _slice,
    "Squeeze": lambda x, axes=None: x.squeeze(None if axes is None else tuple(axes.reshape(-1))),
    "Transpose": lambda x, perm=None: x.transpose(perm),
    "Unsqueeze": lambda x, axes: np.expand_dims(x, tuple(axes.reshape(-1))),
}
_TESTS: dict[str, Callable[..., Any]] = {
    "And": np.logical_and,
    "Equal": np.equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Not": np.logical_not,
    "Or": np.logical_or,
}
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **_TESTS,
    "Abs": np.abs,
    "Add": np.add,
    "Div": _divide,
    "Max": lambda a, b: np.maximum(a, b),
    "Min": lambda a, b: np.minimum(a, b),
    "Mod": np.mod,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Sub": np.subtract,
    "Where": np.where,
}
