"""Cheaper nodes for the same result. Each shortcut returns None where it does not apply."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ortlab.autodiff import codes, costs
from ortlab.autodiff.values import FLOAT, Value

if TYPE_CHECKING:
    from ortlab.autodiff.builder import Builder

_LARGE = 2**17  # Weights.


def source(value: Value | None, op: str) -> list[Value] | None:
    """The inputs of the node that made `value`, if that is a plain `op` which gradients cross."""
    node = value.node if value else None
    if value is None or node is None or node.op != op or node.rule or node.refusal:
        return None
    return node.reads if node.outputs[0] is value else None  # A detached copy shares its node.


def _broadcast_late(g: "Builder", op: str, *operands: Value) -> Value | None:
    """The gradient of a sum or a mean is an Expand, which the next operator can do in passing."""
    if (
        g.tracking
        or len(operands) != 2
        or any(each.shape is None or each.dtype != FLOAT for each in operands)
    ):
        return None
    for at, operand in enumerate(operands):
        if expanded := source(operand, "Expand"):
            small, other = expanded[0], operands[1 - at]
            pair = [other, small] if at else [small, other]
            if other.shape == operand.shape:
                return g.op(op, pair, {})[0]
            if other.shape == ():
                return g.Expand(g.op(op, pair, {})[0], expanded[1])
    return None


def _transposed(matrix: Value) -> Value | None:
    inner = source(matrix, "Transpose")
    return inner[0] if inner and inner[0].shape is not None and inner[0].rank == 2 else None


def _low_rank(g: "Builder", weight: Value) -> tuple[Value, Value, Value] | None:
    """`w`, `a` and `b`, if `weight` is `w + a @ b` for a frozen `w` and thin matrices that learn."""
    if (inner := _transposed(weight)) is not None:
        parts = _low_rank(g, inner)
        return parts and (g.Transpose(parts[0]), g.Transpose(parts[2]), g.Transpose(parts[1]))
    terms = source(weight, "Add")
    factors = terms and source(terms[1], "MatMul")
    if not terms or not factors or terms[0].active or not g.follows(weight):
        return None
    matrices = all(each.shape is not None and each.rank == 2 for each in (terms[0], *factors))
    return (terms[0], factors[0], factors[1]) if matrices and terms[0].shape == terms[1].shape else None


def _matmul(g: "Builder", op: str, x: Value, weight: Value) -> Value | None:
    if parts := _low_rank(g, weight):  # Applied to the input, an adapter spares the whole matrix's gradient.
        return x @ parts[0] + (x @ parts[1]) @ parts[2]
    stored = _transposed(weight)
    if g.follows(x) and (product := codes.decoding_product(g, x, stored or weight, stored is not None)):
        return product
    if stored is None or x.shape is None or x.rank < 2 or not g.follows(x, weight) or x.dtype != FLOAT:
        return None
    # torch's Linear. Neither the weight nor its gradient needs transposing.
    y = g.Gemm(g.Flatten(x, axis=-1) if x.rank > 2 else x, stored, transB=1)
    return g.Reshape(y, [*g.dims(x)[:-1], g.dim(stored, 0)], allowzero=1) if x.rank > 2 else y


def _gemm(
    g: "Builder", op: str, x: Value, weight: Value, bias: Value | None = None, **form: Any
) -> Value | None:
    flipped = form.get("transB", 0)
    if parts := _low_rank(g, weight):
        first, second = parts[:0:-1] if flipped else parts[1:]
        thin = g.Gemm(x, first, transA=form.get("transA", 0), transB=flipped)
        whole = g.Gemm(x, parts[0], bias, **form)
        return g.Gemm(thin, second, whole, alpha=form.get("alpha", 1.0), transB=flipped)
    plain = flipped and not form.get("transA") and form.get("alpha", 1) == form.get("beta", 1) == 1
    if plain and g.follows(x, weight) and _is_one_batch(x) and (costs.elements(weight, {}) or 0) >= _LARGE:
        # The kernel repacks its second operand, which should be the smaller one.
        y = g.Transpose(g.emit("Gemm", [weight, x], {"transB": 1})[0], perm=[1, 0])
        return y if bias is None else y + bias
    return None


def _is_one_batch(x: Value) -> bool:
    """Whether `x` has a row for each sample, not one for each token."""
    if x.shape is None or x.rank != 2:
        return False
    rows = x.shape[0]
    return (
        rows <= 128
        if isinstance(rows, int)
        else not rows.factors and not (x.node and x.node.attributes.get("axis") == -1)
    )


def _transpose(g: "Builder", op: str, x: Value, perm: Sequence[int] = ()) -> Value | None:
    if perm and list(perm) == sorted(perm) == list(range(len(perm))):
        return x
    inner = source(x, "Transpose")
    if not perm or not inner or not x.node or len(first := x.node.attributes.get("perm", ())) != len(perm):
        return None
    return g.Transpose(inner[0], perm=[first[axis] for axis in perm])


def _whole_slice(g: "Builder", op: str, x: Value, *bounds: Value | None) -> Value | None:
    """`x[:]`. Its result would be a copy, with a size of which nothing is known."""
    starts, ends, _, steps = (
        each.constant if each else None for each in (*bounds, None, None, None, None)[:4]
    )
    if starts is None or ends is None or (len(bounds) > 3 and (steps is None or np.any(steps != 1))):
        return None
    return x if np.all(starts == 0) and np.all(ends >= 2**62) else None


def _square(g: "Builder", op: str, x: Value, power: Value) -> Value | None:
    if not g.follows(x) or x.dtype != FLOAT or not _is(power, 2):
        return None
    return g.as_one(lambda: x * x, [x], lambda dy: [dy * 2 * x])


def _multiply(g: "Builder", op: str, a: Value, b: Value) -> Value | None:
    """Before opset 20, torch writes GELU as `x * (erf(x / sqrt(2)) + 1) * 0.5`."""
    product = g.follows(a) and _is(b, 0.5) and source(a, "Mul")
    shifted = product and source(product[1], "Add")
    erf = shifted and _is(shifted[1], 1) and source(shifted[0], "Erf")
    scaled = erf and source(erf[0], "Div")
    if product and scaled and scaled[0] is product[0] and _is(scaled[1], math.sqrt(2)):
        return g.Gelu(product[0])
    if g.follows(a) and (gate := source(b, "Sigmoid")) and gate[0] is a:
        return _silu(g, a, b)
    return _broadcast_late(g, op, a, b)


def _silu(g: "Builder", x: Value, gate: Value) -> Value:
    """`x * sigmoid(x)`, whose gradient takes four passes instead of six, and does not keep `x`."""
    with g.tracked(False):
        y = x * gate
    return g.as_one(lambda: y, [x], lambda dy: [dy * (gate + y * (1 - gate))])


def _guarded_softmax(g: "Builder", op: str, test: Value, filler: Value, y: Value) -> Value | None:
    """torch's attention zeroes the rows that are fully masked. Most batches have none, and Where is slow."""
    tested, scores = source(test, "IsNaN"), source(y, "Softmax")
    zero = filler.constant is not None and filler.constant.size == 1 and filler.constant.item() == 0
    if not (tested and tested[0] is y and scores and y.node and zero and g.follows(y) and g.target.checked):
        return None
    if y.shape is None or y.rank != 4 or filler.rank > 4 or g.target.gpu:
        return None
    axis = y.node.attributes.get("axis", -1)
    with g.tracked(False):
        branches = {
            "then_branch": g.body(lambda: g.emit("Where", [g.IsNaN(y), filler, y], {})),
            "else_branch": g.body(lambda: [y]),
        }
        total = g.ReduceSum(g.ReduceSum(y, [-1]), keepdims=0)
        (safe,) = g.emit("If", [g.IsNaN(total)], branches)
    return g.as_one(lambda: safe, scores, lambda dy: [safe * (dy - g.ReduceSum(dy * safe, [axis]))])


def _is(value: Value, number: float) -> bool:
    return value.shape == () and value.constant is not None and bool(value.constant == np.float32(number))


def _shape(g: "Builder", op: str, x: Value, start: int = 0, end: int | None = None) -> Value | None:
    """From sizes that are at hand, so that a tensor need not be computed for its shape alone."""
    if not g.at_hand or x.shape is None or x.node is None:
        return None
    sizes: list[Any] = []
    for size in x.shape[start:end]:
        if isinstance(size, int):
            sizes.append(size)
        elif size in g.at_hand:
            sizes.append(g.at_hand[size])
        elif len(size.factors) == 1 and size.factors[0] in g.at_hand:
            sizes.append(g.at_hand[size.factors[0]] * size.coefficient)
        else:
            return None
    return g.tensor(sizes)


SHORTCUTS: dict[str, Callable[..., Value | None]] = {
    **dict.fromkeys(["Add", "Div"], _broadcast_late),
    "Mul": _multiply,
    "MatMul": _matmul,
    "Gemm": _gemm,
    "Pow": _square,
    "Shape": _shape,
    "Slice": _whole_slice,
    "Transpose": _transpose,
    "Where": _guarded_softmax,
}
