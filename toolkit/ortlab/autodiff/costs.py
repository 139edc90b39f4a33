"""What a node costs, where its shapes are known."""

import math
from collections.abc import Mapping

from ortlab.autodiff import dims
from ortlab.autodiff.shapes import Type
from ortlab.autodiff.values import Body, Node, Value

Given = Mapping[dims.Symbol, int]


def sizes(value: Value | Type, given: Given) -> list[int] | None:
    found = [None if size is None else dims.evaluate(size, given) for size in value.shape or ()]
    known = [size for size in found if size is not None]
    return known if value.shape is not None and len(known) == len(found) else None


def elements(value: Value, given: Given) -> int | None:
    shape = sizes(value, given)
    return None if shape is None else math.prod(shape)


def multiply_adds(node: Node, given: Given) -> int | None:
    """Of matrix products, convolutions and recurrent layers, as is usual. None where a size is unknown."""
    op = node.op.rpartition("::")[2]
    bodies = [body for body in node.attributes.values() if isinstance(body, Body)]
    if bodies:
        return _of_bodies(node, bodies, given)
    if op not in _COUNTED:
        return 0
    x, y = node.reads[0], node.outputs[0]
    weight = node.reads[min(3 if op.startswith("QLinear") else 1, len(node.reads) - 1)]
    if op == "MatMulNBits":
        rows = elements(x, given)
        return None if rows is None else rows * int(node.attributes["N"])
    a, b, count = sizes(x, given), sizes(weight, given), elements(y, given)
    if a is None or b is None:
        return None
    if op in ("RNN", "GRU", "LSTM"):
        return a[0] * a[1] * (math.prod(b) + (elements(node.reads[2], given) or 0))
    if op == "ConvTranspose":
        return math.prod(a) * math.prod(b[1:])
    if op == "Einsum":
        return _of_einsum(node, given)
    if count is None:
        return None
    return count * (math.prod(b[1:]) if "Conv" in op else a[-2 if node.attributes.get("transA") else -1])


_COUNTED = frozenset(
    "MatMul Gemm FusedMatMul MatMulInteger QLinearMatMul MatMulNBits Einsum Conv ConvInteger QLinearConv "
    "ConvTranspose RNN GRU LSTM".split()
)


def _of_bodies(node: Node, bodies: list[Body], given: Given) -> int | None:
    counts = [[multiply_adds(inner, given) for inner in body.nodes] for body in bodies]
    if any(None in each for each in counts):
        return None
    once = max(sum(filter(None, each)) for each in counts)
    if not once or node.op == "If":
        return once
    if node.op == "Scan":
        steps = sizes(node.reads[len(node.inputs) - 1], given)
        return once * int(steps[node.attributes.get("scan_input_axes", [0])[-1]]) if steps else None
    trips = node.inputs[0].constant if node.inputs[0] else None
    return None if trips is None else once * int(trips.item())


def _of_einsum(node: Node, given: Given) -> int | None:
    terms = node.attributes["equation"].replace(" ", "").split("->")[0].split(",")
    letters: dict[str, int] = {}
    for term, value in zip(terms, node.reads, strict=True):
        if (shape := sizes(value, given)) is None:
            return None
        before, _, after = term.partition("...")
        middle = shape[len(before) : len(shape) - len(after)]
        named = [
            *zip(before, shape, strict=False),
            *zip(after[::-1], shape[::-1], strict=False),
            ("...", math.prod(middle)),
        ]
        letters |= {letter: max(size, letters.get(letter, 1)) for letter, size in named}
    return math.prod(letters.values()) if len(terms) > 1 else 0
