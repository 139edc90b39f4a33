"""Quantized operators. Rounding passes the gradient straight through, unless it saturates."""

import functools
from collections.abc import Callable
from typing import Any

from onnx import TensorProto

from ortlab.autodiff import quantized_ops, versions
from ortlab.autodiff.builder import Builder
from ortlab.autodiff.codes import RANGES, after, as_floats, paired
from ortlab.autodiff.quantized_ops import QUANTIZED, STANDARD, Slots
from ortlab.autodiff.rules import LOWERINGS, Rule, lowers
from ortlab.autodiff.shapes import Type
from ortlab.autodiff.tensors import along, arange, move_axis, narrow, stack
from ortlab.autodiff.values import FLOAT, Unsupported, Value

_STRAIGHT = "The gradient passes straight through the rounding, and is 0 where the codes saturate."


def _spread(g: Builder, units: Value, x: Value, axis: int, block: int = 0) -> Value:
    """Scales or zero points, shaped to broadcast over `x`."""
    units = as_floats(g, units)
    if all(size == 1 for size in units.sizes):
        return g.Reshape(units, []) if units.rank else units
    if block:
        return g.Gather(units, arange(g, g.dim(x, axis)) / block, axis=axis)
    return along(g, units, axis, x.rank) if units.rank == 1 else units


def _real(
    g: Builder, codes: Value, scale: Value | None, zero: Value | None, axis: int, block: int = 0
) -> Value:
    real = as_floats(g, codes)
    if zero is not None:
        real = real - _spread(g, zero, codes, axis, block)
    return real if scale is None else real * _spread(g, scale, codes, axis, block)


def _unrounded(
    g: Builder, x: Value, scale: Value, zero: Value | None, dtype: int, axis: int = 1, block: int = 0
) -> Value:
    if dtype not in RANGES:
        raise Unsupported("it rounds to a type for which no rule gives the range")
    codes = x / _spread(g, scale, x, axis, block)
    if zero is not None:
        codes = codes + _spread(g, zero, x, axis, block)
    low, high = RANGES[dtype]
    return g.Clip(codes, low - 0.5, high + 0.5)


def _decoded_late(g: Builder, weight: Value, decode: Callable[[Value], Value]) -> Value:
    if not weight.active:
        g.decoders[weight] = decode
    return weight


@lowers("QuantizeLinear", note=_STRAIGHT)
def quantize(
    g: Builder,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
) -> Value:
    form = {"axis": axis, "block_size": block_size, "output_dtype": output_dtype, "saturate": saturate}
    with g.tracked(False):
        codes = g.QuantizeLinear(x, scale, zero, **form)
    return paired(g, codes, _unrounded(g, x, scale, zero, codes.dtype, axis, block_size))


@lowers("DequantizeLinear", always=True)
def dequantize(
    g: Builder, codes: Value, scale: Value, zero: Value | None = None, *, axis: int = 1, block_size: int = 0
) -> Value:
    def kernel(scale: Value) -> Value:
        form, types = {"axis": axis, "block_size": block_size}, [Type(FLOAT, codes.shape)]
        with g.tracked(False):
            return g.emit("DequantizeLinear", [codes, scale, zero], form, types=types)[0]

    if g.follows(codes, scale):
        return paired(g, kernel(scale), _real(g, codes, scale, zero, axis, block_size))
    stored = codes.node is None or codes.node.op == "Constant"
    real = kernel(scale)
    return _decoded_late(g, real, lambda earlier: kernel(after(g, scale, earlier))) if stored else real


@lowers("com.microsoft::QuantizeLinear", always=True, note=_STRAIGHT)
def contrib_quantize(g: Builder, *inputs: Value, axis: int = 1) -> Value:
    return g.QuantizeLinear(*inputs, axis=axis)


@lowers("com.microsoft::DequantizeLinear", always=True)
def contrib_dequantize(g: Builder, *inputs: Value, axis: int = 1) -> Value:
    return g.DequantizeLinear(*inputs, axis=axis)


@lowers(
    "DynamicQuantizeLinear",
    note="The gradient passes straight through the rounding. The range that it finds counts as a constant.",
)
def dynamic_quantize(g: Builder, x: Value) -> list[Value]:
    with g.tracked(False):
        codes, scale, zero = g.op("DynamicQuantizeLinear", [x], {}, 3)
    codes.shape = x.shape
    return [paired(g, codes, x / scale), scale, zero]


def _on_codes(op: str, g: Builder, *given: Value | None, **attributes: Any) -> list[Value]:
    """Any operator of `QUANTIZED`."""
    kind, slots = QUANTIZED[op], quantized_ops.operands(op, len(given))

    def at(slot: int | None) -> Any:
        return given[slot] if slot is not None and slot < len(given) else None

    def operand(each: Slots) -> Value | None:
        codes, scale, zero = map(at, each)
        if codes is None or each == Slots(each.codes):
            return codes  # type: ignore[no-any-return]
        axis = quantized_ops.channel_axis(op, each, attributes)
        if kind.float_op == "LSTM":
            scale, zero = (g.Reshape(units, [g.dim(codes, 0), 1, -1]) for units in (scale, zero))
            return move_axis(g, _real(g, codes, scale, zero, axis), 1, 2)
        real = _real(g, codes, scale, zero, axis)
        return _decoded_late(g, real, lambda earlier: _real(g, after(g, codes, earlier), scale, zero, axis))

    scale, zero = map(at, kind.result or (None, None))
    if op == "QLinearMatMul":  # Older runtimes lack its kernel for this opset.
        sums = g.MatMulInteger(at(0), at(3), at(2), at(5))
        units = _spread(g, at(1), sums, -2) * _spread(g, at(4), sums, -1) / scale
        return [g.QuantizeLinear(g.as_float(sums) * units, 1.0, g.Reshape(zero, []))]
    inputs, form = [operand(each) for each in slots], dict(attributes)
    if op == "DynamicQuantizeMatMul" and g.target.portable:
        inputs[0] = g.DequantizeLinear(*g.op("DynamicQuantizeLinear", inputs[:1], {}, 3))
    if (bias := at(kind.integer_bias)) is not None:
        inputs.append(as_floats(g, bias) * (at(slots[0].scale) * at(slots[1].scale)))
        form |= {"beta": form["alpha"]} if "alpha" in form else {}
    reals = list(_float_form(g, kind.float_op, inputs, form))
    if (bias := at(kind.float_bias)) is not None:
        reals[0] = reals[0] + bias
    dtype = TensorProto.INT32 if op.endswith("Integer") else FLOAT
    if scale is not None:
        dtype = (zero or at(slots[0].codes)).dtype
    if g.target.portable and op not in STANDARD:
        return reals if scale is None else [g.QuantizeLinear(reals[0], scale, zero, output_dtype=dtype)]
    if scale is not None:
        reals[0] = _unrounded(g, reals[0], scale, zero, dtype)
    if op == "QAttention" and at(8) is None:
        del reals[1:]  # The kernel gives a cache only if it takes one.
    if op == "QEmbedLayerNormalization":
        del reals[2:]
    types = [Type(dtype, reals[0].shape), *(Type(real.dtype, real.shape) for real in reals[1:])]
    with g.tracked(False):
        outputs = g.emit(
            op if op in STANDARD else f"com.microsoft::{op}", given, attributes, len(types), types
        )
    return [paired(g, output, real) for output, real in zip(outputs, reals, strict=True)]


def _float_form(g: Builder, op: str, inputs: list[Any], form: dict[str, Any]) -> list[Value]:
    if op == "Softmax":
        return versions.restate(g, op, form.pop("opset"), inputs, form, 1)
    if form.pop("channels_last", 0):
        return [move_axis(g, g.op(op, [move_axis(g, inputs[0], -1, 1)], form)[0], 1, -1)]
    return g.op(op, inputs, form)


for _op, _kind in QUANTIZED.items():
    LOWERINGS[_op if _op in STANDARD else f"com.microsoft::{_op}"] = Rule(
        functools.partial(_on_codes, _op),
        frozenset(_kind.attributes.split()),
        f"The gradient is that of {_kind.float_op.rpartition(':')[2]} on the decoded operands.",
        always=True,
    )


def _unpacked(g: Builder, packed: Value, bits: int) -> Value:
    """The codes in each byte of the last axis, lowest bits first, as floats."""
    if bits not in (2, 4, 8):
        raise Unsupported(f"its codes have {bits} bits")
    rest, parts = g.as_float(packed), []
    for _ in range(8 // bits - 1):
        higher = g.Floor(rest * 2.0**-bits)
        parts.append(rest - higher * 2.0**bits)
        rest = higher
    if not parts:
        return rest
    *front, last = g.dims(packed)
    return g.Reshape(stack(g, [*parts, rest], -1), [*front, last * (8 // bits)], allowzero=1)


@lowers("com.microsoft::MatMulNBits", always=True, note="The matrix is decoded for each backward pass.")
def matmul_n_bits(
    g: Builder,
    x: Value,
    codes: Value,
    scales: Value,
    zeros: Value | None = None,
    groups: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    bits: int = 4,
    block_size: int,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Value:
    if weight_prepacked:
        raise Unsupported("its codes are prepacked for a GPU's kernel")
    if groups is not None and zeros is not None and zeros.dtype != FLOAT:
        raise Unsupported("it has g_idx, with which the runtime's kernel ignores packed zero points")
    count = -(-K // block_size)

    def decode(codes: Value) -> Value:
        """With a row for each output."""
        matrix = _unpacked(g, g.Reshape(codes, [N, count, -1]), bits)
        scale, zero = g.Reshape(scales, [N, count, 1]), g.tensor(2.0 ** (bits - 1))
        if zeros is not None:
            zero = g.Reshape(zeros, [N, -1])
            zero = zero if zero.dtype == FLOAT else narrow(g, _unpacked(g, zero, bits), 1, 0, count)
            zero = g.Reshape(zero, [N, count, 1])
        if groups is not None:
            matrix = narrow(g, g.Reshape(matrix, [N, -1, 1]), 1, 0, K)
            own = narrow(g, groups, 0, 0, K)
            scale, zero = (g.Gather(each, own, axis=1) if each.rank else each for each in (scale, zero))
        matrix = g.Reshape((matrix - zero) * scale, [N, -1])
        return matrix if matrix.shape == (N, K) else narrow(g, matrix, 1, 0, K)

    weight = _decoded_late(g, decode(codes), lambda earlier: decode(after(g, codes, earlier)))
    real = x @ g.Transpose(weight, perm=[1, 0])
    real = real if bias is None else real + bias
    if bits != 4 or g.target.portable:  # Only newer runtimes have a kernel for other sizes.
        return real
    form = {"K": K, "N": N, "bits": bits, "block_size": block_size, "accuracy_level": accuracy_level}
    with g.tracked(False):
        inputs = [x, codes, scales, zeros, groups]
        y = g.emit("com.microsoft::MatMulNBits", inputs, form, types=[Type(FLOAT, real.shape)])[0]
        y = y if bias is None else y + bias
    return paired(g, y, real)


@lowers("com.microsoft::GatherBlockQuantized", always=True)
def gather_blocks(
    g: Builder,
    codes: Value,
    indices: Value,
    scales: Value,
    zeros: Value | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    if codes.dtype != TensorProto.UINT8:  # Gather takes no 4-bit type.
        table = g.DequantizeLinear(codes, scales, zeros, axis=quantize_axis, block_size=block_size)
        return g.Gather(table, indices, axis=gather_axis)
    if gather_axis or quantize_axis % codes.rank != codes.rank - 1:
        raise Unsupported("it packs its codes along another axis than the last")
    rows = _unpacked(g, g.Gather(codes, indices), bits)
    blocks = arange(g, g.dim(rows, -1)) / block_size
    zero: Value | float = 2.0 ** (bits - 1)
    if zeros is not None:
        zero = g.Gather(_unpacked(g, g.Gather(zeros, indices), bits), blocks, axis=-1)
    return (rows - zero) * g.Gather(g.Gather(scales, indices), blocks, axis=-1)
