"""Which float operator each quantized one stands for, and where its scales and zero points are."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Slots(NamedTuple):
    """The inputs that make one real operand: `(codes - zero) * scale`."""

    codes: int
    scale: int | None = None
    zero: int | None = None


class Quantized(NamedTuple):
    """`operands` are the float operator's inputs, in its order. `result` has the output's scale and zero
    point. An `integer_bias` is in units of the first two operands' scales."""

    float_op: str
    operands: tuple[Slots, ...]
    result: tuple[int, int] | None = None
    integer_bias: int | None = None
    float_bias: int | None = None
    attributes: str = ""


_ONE, _TWO = (Slots(0, 1, 2),), (Slots(0, 1, 2), Slots(3, 4, 5))
_UNSCALED = (Slots(0, zero=2), Slots(1, zero=3))
_WINDOW = "auto_pad kernel_shape pads strides"
_CONV = f"{_WINDOW} dilations group"

# By name, without the domain. Those that ONNX lacks are com.microsoft's.
QUANTIZED = {
    "MatMulInteger": Quantized("MatMul", _UNSCALED),
    "ConvInteger": Quantized("Conv", _UNSCALED, attributes=_CONV),
    "MatMulIntegerToFloat": Quantized("MatMul", (Slots(0, 2, 4), Slots(1, 3, 5)), float_bias=6),
    "DynamicQuantizeMatMul": Quantized("MatMul", (Slots(0), Slots(1, 2, 3)), float_bias=4),
    "QLinearMatMul": Quantized("MatMul", _TWO, (6, 7)),
    "QLinearConv": Quantized("Conv", _TWO, (6, 7), integer_bias=8, attributes=_CONV),
    "QGemm": Quantized("Gemm", _TWO, (7, 8), integer_bias=6, attributes="alpha transA transB"),
    "QLinearAdd": Quantized("Add", _TWO, (6, 7)),
    "QLinearMul": Quantized("Mul", _TWO, (6, 7)),
    "QLinearWhere": Quantized("Where", (Slots(0), Slots(1, 2, 3), Slots(4, 5, 6)), (7, 8)),
    "QLinearConcat": Quantized("Concat", (), (0, 1), attributes="axis"),
    "QLinearSigmoid": Quantized("Sigmoid", _ONE, (3, 4)),
    "QLinearLeakyRelu": Quantized("LeakyRelu", _ONE, (3, 4), attributes="alpha"),
    "QLinearSoftmax": Quantized("Softmax", _ONE, (3, 4), attributes="axis opset"),
    "QLinearGlobalAveragePool": Quantized("GlobalAveragePool", _ONE, (3, 4), attributes="channels_last"),
    "QLinearAveragePool": Quantized(
        "AveragePool", _ONE, (3, 4), attributes=f"{_WINDOW} ceil_mode channels_last count_include_pad"
    ),
    "QAttention": Quantized(
        "com.microsoft::Attention",
        (Slots(0, 3, 6), Slots(1, 4, 7), Slots(2), Slots(5), Slots(8)),
        attributes="mask_filter_value num_heads scale unidirectional",
    ),
    "QEmbedLayerNormalization": Quantized(
        "com.microsoft::EmbedLayerNormalization",
        (Slots(0), Slots(1), *(Slots(at, at + 6, at + 11) for at in range(2, 7)), Slots(7)),
        attributes="epsilon",
    ),
    "DynamicQuantizeLSTM": Quantized(
        "LSTM",
        (Slots(0), Slots(1, 8, 9), Slots(2, 10, 11), *map(Slots, range(3, 8))),
        attributes="activation_alpha activation_beta activations clip direction hidden_size input_forget",
    ),
}
STANDARD = frozenset({"MatMulInteger", "ConvInteger", "QLinearMatMul", "QLinearConv"})
# Weights packed several to a byte, with a scale for each block of them.
BLOCKWISE = {"MatMulNBits": Slots(1, 2, 3), "GatherBlockQuantized": Slots(0, 2, 3)}
ROUNDING = frozenset({"QuantizeLinear", "DynamicQuantizeLinear"})
# Those whose result is a step function of a float input.
STEPWISE = frozenset({*ROUNDING, "DynamicQuantizeMatMul", "DynamicQuantizeLSTM"})
ALL = frozenset({*QUANTIZED, *BLOCKWISE, *ROUNDING, "DequantizeLinear"})


def operands(op: str, count: int) -> tuple[Slots, ...]:
    """Those of a node with `count` inputs."""
    if op == "QLinearConcat":
        return tuple(Slots(at, at + 1, at + 2) for at in range(2, count, 3))
    return QUANTIZED[op].operands


def channel_axis(op: str, slots: Slots, attributes: Mapping[str, Any]) -> int:
    """The axis of an operand along which a vector of scales runs."""
    float_op = QUANTIZED[op].float_op
    if float_op in ("Conv", "LSTM"):
        return 0
    if float_op == "Gemm":
        return 0 if attributes.get("transB") else 1
    return -2 if float_op == "MatMul" and slots.codes == 0 else -1
