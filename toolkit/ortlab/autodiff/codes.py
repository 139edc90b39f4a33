"""Gradients through the integer codes of a quantized graph.

The forward pass keeps the runtime's integer kernels. Each is paired with its float form, which gives
the gradient, and runs only as far as that gradient needs it. A code's gradient is a float tensor.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from onnx import TensorProto as T

from ortlab.autodiff import quantized_ops
from ortlab.autodiff.values import FLOAT, Value

if TYPE_CHECKING:
    from ortlab.autodiff.builder import Builder

RANGES: dict[int, tuple[float, float]] = {
    T.UINT4: (0, 15),
    T.INT4: (-8, 7),
    T.UINT8: (0, 255),
    T.INT8: (-128, 127),
    T.UINT16: (0, 65535),
    T.INT16: (-32768, 32767),
    T.INT32: (-(2**31), 2**31 - 1),
    T.FLOAT8E4M3FN: (-448, 448),
    T.FLOAT8E4M3FNUZ: (-240, 240),
    T.FLOAT8E5M2: (-57344, 57344),
    T.FLOAT8E5M2FNUZ: (-57344, 57344),
}


def paired(g: "Builder", kernel: Value, float_form: Value) -> Value:
    """The value of `kernel`, with the gradient of `float_form`."""
    return g.as_one(lambda: kernel, [float_form], lambda dy: [dy])


def as_floats(g: "Builder", codes: Value) -> Value:
    if codes.dtype == FLOAT:
        return codes
    with g.tracked(False):
        if codes.dtype in (T.INT4, T.UINT4):  # Cast does not take them.
            floats = g.emit("DequantizeLinear", [codes, 1.0], {})[0]
        else:
            floats = g.as_float(codes)
    return paired(g, floats, codes)


def needs_float_form(g: "Builder", op: str, inputs: Sequence[Value | None]) -> bool:
    """Whether an ordinary operator, such as Reshape or MaxPool, works on codes that a gradient reaches."""
    return (
        g.tracking
        and any(value is not None and value.active and value.dtype in RANGES for value in inputs)
        and "::" not in op
        and op not in quantized_ops.ALL
        and op not in ("If", "Loop", "Scan")
    )


def with_float_form(
    g: "Builder", op: str, inputs: Sequence[Value | None], attributes: dict[str, Any], count: int
) -> list[Value]:
    with g.tracked(False):
        outputs = g.op(op, inputs, attributes, count)
    codes = next(value for value in inputs if value is not None and value.active)
    if op in ("Cast", "CastLike"):
        carries = outputs[0].dtype == FLOAT or outputs[0].dtype in RANGES
        return [paired(g, outputs[0], as_floats(g, g.tensor(inputs[0])))] if carries else outputs
    if all(output.dtype != codes.dtype for output in outputs):
        return outputs
    indexed = op.startswith(("Gather", "Slice"))
    floats = [
        as_floats(g, value) if value and value.dtype == codes.dtype and not (indexed and slot) else value
        for slot, value in enumerate(inputs)
    ]
    return [
        paired(g, output, twin) if output.dtype == codes.dtype else output
        for output, twin in zip(outputs, g.op(op, floats, attributes, count), strict=False)
    ]


def after(g: "Builder", value: Value, earlier: Value) -> Value:
    """`value`, which the runtime cannot have before `earlier`.

    It runs what depends only on constants first, and would so hold every decoded weight at once.
    """
    nothing = g.Reshape(g.emit("Slice", [earlier, [0], [0], [0]], {})[0], [0], allowzero=1)
    shape = g.Concat(g.as_float(g.Shape(value)), nothing, axis=0)  # As integers it would be folded.
    late = g.Reshape(value, g.as_int(shape))
    late.shape = value.shape
    return late


def decoding_product(g: "Builder", x: Value, weight: Value, outputs_first: bool) -> Value | None:
    """`x @ weight` for a quantized matrix, which is decoded for each pass and dropped again."""
    decode = g.decoders.get(weight)
    if decode is None or weight.shape is None or weight.rank != 2 or len(x.shape or ()) < 2:
        return None

    def times(rows: Value, transposed: bool) -> Value:
        matrix = decode(rows)
        flat = g.emit("Gemm", [g.Flatten(rows, axis=-1), matrix], {"transB": int(transposed)})[0]
        return g.Reshape(flat, [*g.dims(x)[:-1], g.dim(matrix, int(not transposed))], allowzero=1)

    return g.as_one(lambda: times(x, outputs_first), [x], lambda dy: [times(dy, not outputs_first)])
