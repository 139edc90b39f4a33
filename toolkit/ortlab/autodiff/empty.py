"""Tensors that may be empty, such as the tokens for an expert that no token chose.

On those, onnxruntime-training refuses a Gemm and a MatMul that broadcasts, lets NaN from unused memory into
another MatMul, and skips the negative axes of a reduction. The forms here give the right results.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from ortlab.autodiff.dims import may_be_zero
from ortlab.autodiff.targets import TRANSPOSING_MATMUL
from ortlab.autodiff.values import Value

if TYPE_CHECKING:
    from ortlab.autodiff.builder import Builder

Form = tuple[list[Any], dict[str, Any]]  # A node's inputs and attributes.

# The inputs whose contents decide the size of the result.
SIZED_BY = {
    "Compress": slice(1, 2),
    "NonMaxSuppression": slice(0, 2),
    "NonZero": slice(0, 1),
    "Slice": slice(1, 3),
    "Split": slice(1, 2),
}


def depend_on_data(values: Sequence[Value | None]) -> bool:
    """Whether any of `values` follows from more than constants and sizes."""
    waiting, seen = [value for value in values if value], set()
    while waiting:
        value = waiting.pop()
        if value.known is not None or value in seen:
            continue
        if value.node is None:
            return True
        seen.add(value)
        if value.node.op not in ("Shape", "Size"):
            waiting += value.node.operands
    return False


def may_be_empty(x: Value, axis: int | None = None) -> bool:
    """Whether `x` may have no entry along `axis`, or along any."""
    if x.shape is None:
        return x.g.symbols.after_selection
    return any(map(may_be_zero, x.shape if axis is None else x.shape[axis:][:1]))


def _product(g: "Builder", inputs: list[Any], attributes: dict[str, Any]) -> Form:
    """With one more term in each sum, which is zero, and with its batch axes broadcast beforehand."""
    a, b, *rest = inputs
    if not b.shape:
        return inputs, attributes
    first = -2 if attributes.get("transA") else -1
    second = -1 if attributes.get("transB") or b.rank == 1 else -2
    if may_be_empty(a, first) and may_be_empty(b, second):
        a, b = g.Pad(a, [0, 1], None, [first]), g.Pad(b, [0, 1], None, [second])
    if a.shape and a.rank > 1 and b.rank > 2 and a.shape[:-2] != b.shape[:-2]:
        a, b = _repeated_for(g, a, b), _repeated_for(g, b, a)
    return [a, b, *rest], attributes


def _repeated_for(g: "Builder", x: Value, other: Value) -> Value:
    if not any(map(may_be_zero, other.sizes[:-2])):
        return x
    return g.Expand(x, [*g.dims(other)[:-2], 1, 1])


def _reduction(g: "Builder", inputs: list[Any], attributes: dict[str, Any]) -> Form:
    """With its axes counted from the front."""
    x, *axes = inputs
    if not x.shape or not may_be_empty(x):
        return inputs, attributes
    if "axis" in attributes:
        return inputs, {**attributes, "axis": attributes["axis"] % x.rank}
    return [x, *(each % x.rank for each in axes)], attributes


def with_spare_row(
    g: "Builder", op: str, inputs: list[Any], attributes: dict[str, Any], count: int
) -> list[Value] | None:
    """For the kernels that divide by their number of rows, which kills the process. None if it has some."""
    x = inputs[0]
    if op == "OneHot" and g.follows(*inputs):  # It is lowered.
        return None
    if not x.shape or not may_be_empty(x, 0) or attributes.get("axis", -1) % (x.rank + (op == "OneHot")) == 0:
        return None
    results = g.emit(op, [g.Pad(x, [0, 1], None, [0]), *inputs[1:]], attributes, count)
    return [g.Slice(each, [0], [-1], [0]) for each in results]


SAFE_FORMS: dict[str, Callable[["Builder", list[Any], dict[str, Any]], Form]] = {
    **dict.fromkeys(["Gemm", "MatMul", TRANSPOSING_MATMUL], _product),
    **dict.fromkeys(["ArgMax", "ArgMin"], _reduction),
    **{
        f"Reduce{name}": _reduction
        for name in "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare".split()
    },
}
