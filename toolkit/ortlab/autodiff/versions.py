"""Restates a node from any opset in the runtime's newest."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto

from ortlab.autodiff.builder import Builder
from ortlab.autodiff.values import FLOAT, Node, Unsupported, Value
from ortlab.graph.writing import RUNTIME_OPSET

Inputs = list[Any]
Attributes = dict[str, Any]

_REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod SumSquare".split()
_OF_ONE_IS_ITSELF = [f"Reduce{kind}" for kind in "LogSumExp Max Mean Min Prod Sum".split()]
# The opset at which these attributes, in this order, became inputs.
_BECAME_INPUTS = {
    "Clip": (11, ["min", "max"]),
    "Dropout": (12, ["ratio"]),
    "Pad": (11, ["pads", "value"]),
    "ReduceSum": (13, ["axes"]),
    "Slice": (10, ["starts", "ends", "axes"]),
    "Split": (13, ["split"]),
    "Squeeze": (13, ["axes"]),
    "Unsqueeze": (13, ["axes"]),
    **{f"Reduce{kind}": (18, ["axes"]) for kind in _REDUCTIONS},
}
# Newer attributes that matter only for number types which are never computed in.
_IRRELEVANT = {
    "Cast": ["round_mode"],
    "CastLike": ["round_mode"],
    "DequantizeLinear": ["output_dtype"],
    "QuantizeLinear": ["precision"],
    "Range": ["stash_type"],
}


def restate(
    g: Builder, op: str, version: int, inputs: Inputs, attributes: Attributes, count: int
) -> list[Value]:
    since, moved = _BECAME_INPUTS.get(op, (0, []))
    if version < since:
        inputs = [inputs[0], *(attributes.pop(name, None) for name in moved)]
    if attributes.get("noop_with_empty_axes") and op in _OF_ONE_IS_ITSELF and not any(inputs[1:]):
        return [inputs[0]]  # Some runtimes fail without the axes.
    for name in _IRRELEVANT.get(op, ()):
        attributes.pop(name, None)
    since, rewrite = _NEWER.get(op, (_NEVER, None))
    if rewrite and version >= since and (result := rewrite(g, op, version, inputs, attributes, count)):
        return result
    since, rewrite = _CHANGED.get(op, (0, None))
    if rewrite and version < since and (result := rewrite(g, op, version, inputs, attributes, count)):
        return result
    first = len(g.nodes)
    outputs = g.op(op, inputs, attributes, count)
    if version > RUNTIME_OPSET:
        for node in g.nodes[first:]:
            _refuse_newer_values(node, version)
    return outputs


def _refuse_newer_values(node: Node, version: int) -> None:
    """An older kernel may take a value that it does not know for its default. Schemas list them in prose."""
    for name, value in node.attributes.items():
        if isinstance(value, str) and onnx.defs.has(node.op, RUNTIME_OPSET):
            older, newer = (_is_listed(node.op, opset, name, value) for opset in (RUNTIME_OPSET, version))
            if newer and not older:
                raise Unsupported(f"the runtime has no {name}='{value}' for these inputs")


def _is_listed(op: str, opset: int, name: str, value: str) -> bool:
    attribute = onnx.defs.get_schema(op, opset).attributes.get(name)
    return attribute is not None and value in re.findall(r"\w+", attribute.description)


def with_demanded_ranks(
    g: Builder, op: str, version: int, inputs: Inputs, attributes: Mapping[str, Any]
) -> Inputs:
    """`inputs`, each with a rank if the node can run with only one. After an If whose branches differ in
    rank, that is all that is known."""
    if all(value is None or value.shape is not None for value in inputs):
        return inputs
    ranks = _demanded_ranks(op, version, inputs, attributes)
    return [
        g.Reshape(value, g.Reshape(g.Shape(value), [ranks[slot]]), allowzero=1)
        if value is not None and value.shape is None and value.dtype and ranks.get(slot)
        else value
        for slot, value in enumerate(inputs)
    ]


def _demanded_ranks(op: str, version: int, inputs: Inputs, attributes: Mapping[str, Any]) -> dict[int, int]:
    known = [len(value.shape) if value and value.shape is not None else 0 for value in inputs]
    if op in ("RNN", "GRU", "LSTM"):
        return {0: 3, 1: 3, 2: 3, 3: 2, 4: 1, 5: 3, 6: 3}
    if op in ("Conv", "ConvTranspose", "DeformConv"):
        return dict.fromkeys((0, 1), max(known[:2]))
    if op in ("MaxPool", "AveragePool", "LpPool"):
        return {0: 2 + len(attributes["kernel_shape"])}
    if op == "Transpose":
        return {0: len(attributes.get("perm", ()))}
    if op == "Concat":
        return dict.fromkeys(range(len(inputs)), max(known))
    if op == "Gemm":
        return {0: 2, 1: 2} if version < 29 else {1: 2}
    return {}


def _softmax(
    g: Builder, op: str, version: int, inputs: Inputs, attributes: Attributes, count: int
) -> list[Value]:
    """It used to work on all axes from `axis` on, as one."""
    (x,), axis = inputs, attributes.get("axis", 1)
    if axis == -1 or (x.shape is not None and axis == x.rank - 1):
        return g.op(op, [x], {"axis": -1})
    return [g.Reshape(g.op(op, [g.Flatten(x, axis=axis)], {"axis": -1})[0], g.Shape(x))]


def _resize(
    g: Builder, op: str, version: int, inputs: Inputs, attributes: Attributes, count: int
) -> list[Value]:
    if version >= 11:  # An empty tensor stood for a missing input.
        given = [None if value is None or value.shape == (0,) else value for value in inputs]
        return g.op("Resize", given, attributes)
    x = inputs[0]
    scales = inputs[1] if len(inputs) > 1 else g.constant(np.array(attributes["scales"], np.float32))
    mode = attributes.get("mode", "nearest").replace("bilinear", "linear")
    form = {"mode": mode, "coordinate_transformation_mode": "asymmetric"}
    if op == "Resize" and mode == "nearest":  # The runtime rounded up when it shrank an axis.
        x = g.Resize(x, None, g.Min(scales, 1.0), nearest_mode="ceil", **form)
        scales = g.Max(scales, 1.0)
    return [g.Resize(x, None, scales, nearest_mode="floor", **form)]


def _batch_norm(
    g: Builder, op: str, version: int, inputs: Inputs, attributes: Attributes, count: int
) -> list[Value]:
    if not attributes.pop("spatial", 1):  # One statistic for each activation, not for each channel.
        x, *rest = inputs
        flat = [g.Flatten(x), *(g.Reshape(value, [-1]) for value in rest)]
        return [g.Reshape(g.op(op, flat, attributes)[0], g.Shape(x))]
    outputs = g.op(op, inputs, {**attributes, "training_mode": int(count > 1)}, min(count, 3))
    if count <= 3:
        return outputs
    x = inputs[0]  # The batch's own statistics, the second as the runtime gives it.
    axes = [axis for axis in range(x.rank) if axis != 1]
    centred = x - g.ReduceMean(x, axes)
    variance = g.ReduceMean(centred * centred, axes, keepdims=0)
    inverse = g.Reciprocal(g.Sqrt(variance + attributes.get("epsilon", 1e-5)))
    return [*outputs, g.ReduceMean(x, axes, keepdims=0), inverse]


def _group_norm(
    g: Builder, op: str, version: int, inputs: Inputs, attributes: Attributes, count: int
) -> None:
    """Scale and bias used to have one entry for each group."""
    channels = g.dim(inputs[0], 1)
    for slot in (1, 2):
        column = g.Unsqueeze(inputs[slot], [1])
        inputs[slot] = g.Reshape(g.Expand(column, [1, channels / g.dim(column, 0)]), [-1])


def _split(g: Builder, op: str, version: int, inputs: Inputs, attributes: Attributes, count: int) -> None:
    if not any(value is not None for value in inputs[1:]):
        attributes["num_outputs"] = count


def _top_k(g: Builder, op: str, version: int, inputs: Inputs, attributes: Attributes, count: int) -> None:
    inputs.append([attributes.pop("k")])


def _dft(g: Builder, op: str, version: int, inputs: Inputs, attributes: Attributes, count: int) -> None:
    inputs[:] = [inputs[0], inputs[1] if len(inputs) > 1 else None, attributes.pop("axis", 1)]


def _grid_sample(
    g: Builder, op: str, version: int, inputs: Inputs, attributes: Attributes, count: int
) -> None:
    attributes["mode"] = attributes.get("mode", "linear").removeprefix("bi")


def _roi_align(g: Builder, op: str, version: int, inputs: Inputs, attributes: Attributes, count: int) -> None:
    attributes["coordinate_transformation_mode"] = "output_half_pixel"


def _scatter(
    g: Builder, op: str, version: int, inputs: Inputs, attributes: Attributes, count: int
) -> list[Value]:
    return g.op("ScatterElements", inputs, attributes)


def _hamming(
    g: Builder, op: str, version: int, inputs: Inputs, attributes: Attributes, count: int
) -> list[Value]:
    """The coefficients became attributes, with other defaults."""
    size = g.as_int(inputs[0])
    period = g.as_float(size if attributes.get("periodic", 1) else size - 1)
    wave = g.Cos(g.as_float(g.Range(0, size, 1)) * (2 * np.pi) / period)
    window = attributes.get("alpha", 0.54) - attributes.get("beta", 0.46) * wave
    return [g.Cast(window, to=attributes.get("output_datatype", FLOAT))]


def _gemm(g: Builder, op: str, version: int, inputs: Inputs, attributes: Attributes, count: int) -> None:
    """With a beta of 0, not even a NaN in C reaches the result."""
    if attributes.get("beta") == 0:
        del inputs[2:]


def _bit_shift(
    g: Builder, op: str, version: int, inputs: Inputs, attributes: Attributes, count: int
) -> list[Value]:
    """It takes signed types, and a shift past the width of the type has a meaning."""
    kind = onnx.helper.tensor_dtype_to_np_dtype(inputs[0].dtype)
    x, shift = map(g.as_int, inputs)
    valid = (shift >= 0) & (shift < 8 * kind.itemsize)
    # A negative number is shifted right as its complement, which fills it with ones.
    sign = -g.as_int(x < 0) if kind.kind == "i" and attributes["direction"] == "RIGHT" else g.tensor(0)
    bits, places = (
        g.Cast(each, to=TensorProto.UINT64) for each in (g.BitwiseXor(x, sign), g.Where(valid, shift, 0))
    )
    shifted = g.Where(valid, g.as_int(g.BitShift(bits, places, **attributes)), 0)
    return [g.Cast(g.BitwiseXor(shifted, sign), to=inputs[0].dtype)]


_NEVER = 1000
_Rewrite = Callable[..., list[Value] | None]
# The opset, past the runtime's, from which an operator differs in a way that its rule does not show.
_NEWER: dict[str, tuple[int, _Rewrite | None]] = {
    "BitShift": (28, _bit_shift),
    "Gemm": (29, _gemm),
    "HammingWindow": (29, _hamming),
}
# The opset from which each operator has had its present meaning.
_CHANGED: dict[str, tuple[int, _Rewrite | None]] = {
    "BatchNormalization": (14, _batch_norm),
    "DFT": (20, _dft),
    "GridSample": (20, _grid_sample),
    "GroupNormalization": (21, _group_norm),
    "Hardmax": (13, _softmax),
    "LogSoftmax": (13, _softmax),
    "Resize": (_NEVER, _resize),
    "RoiAlign": (16, _roi_align),
    "Scatter": (_NEVER, _scatter),
    "Softmax": (13, _softmax),
    "Split": (18, _split),
    "TopK": (10, _top_k),
    "Upsample": (_NEVER, _resize),
}
