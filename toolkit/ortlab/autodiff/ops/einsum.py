"""Einsum, as transposes and matrix products."""

import math
from typing import Any

from ortlab.autodiff.builder import Builder
from ortlab.autodiff.empty import may_be_empty
from ortlab.autodiff.rules import lowers
from ortlab.autodiff.tensors import (
    along,
    arange,
    move_axis,
)
from ortlab.autodiff.values import Value

Term = tuple[Value, list[str]]


@lowers("Einsum", always=True)  # The training wheel's own kills the process when an operand is empty.
def einsum(g: Builder, *operands: Value, equation: str) -> Any:
    if not g.follows(*operands) and not any(map(may_be_empty, operands)):
        return NotImplemented
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = [
        _without_repeats(g, x, _labels(text, x.rank))
        for x, text in zip(operands, left.split(","), strict=True)
    ]
    if not arrow:
        right = "..." + "".join(
            sorted(letter for letter in set(left) if letter.isalpha() and left.count(letter) == 1)
        )
    hidden = len({label for _, labels in terms for label in labels if label.startswith(".")})
    wanted = _labels(right, len(right.replace("...", "")) + hidden * ("..." in right))
    result, *rest = terms
    while rest:
        term = rest.pop(0)
        result = _contract(g, result, term, set(wanted).union(*(labels for _, labels in rest)))
    return _arranged(g, _keeping(g, result, set(wanted)), wanted)


def _labels(text: str, rank: int) -> list[str]:
    """One label for each axis. Those of an ellipsis count from its end, as broadcasting does."""
    before, _, after = text.partition("...")
    return [*before, *(f".{at}" for at in reversed(range(rank - len(before) - len(after)))), *after]


def _without_repeats(g: Builder, x: Value, labels: list[str]) -> Term:
    """Take the diagonal wherever one operand has a label twice."""
    while len(set(labels)) < len(labels):
        second = next(at for at, label in enumerate(labels) if label in labels[:at])
        steps = arange(g, g.dim(x, second))
        diagonal = along(g, steps, labels.index(labels[second]), x.rank).equals(
            along(g, steps, second, x.rank)
        )
        x = g.ReduceSum(g.Where(diagonal, x, 0.0), [second], keepdims=0)
        labels = labels[:second] + labels[second + 1 :]
    return x, labels


def _keeping(g: Builder, term: Term, kept: set[str]) -> Term:
    x, labels = term
    axes = [at for at, label in enumerate(labels) if label not in kept]
    return (g.ReduceSum(x, axes, keepdims=0) if axes else x), [label for label in labels if label in kept]


def _arranged(g: Builder, term: Term, order: list[str]) -> Value:
    x, labels = term
    return x if labels == order else g.Transpose(x, perm=[labels.index(label) for label in order])


def _contract(g: Builder, a: Term, b: Term, later: set[str]) -> Term:
    a, b = _keeping(g, a, later | set(b[1])), _keeping(g, b, later | set(a[1]))
    shared = [label for label in a[1] if label in b[1]]
    batch, summed = ([label for label in shared if (label in later) == keep] for keep in (True, False))
    rows, columns = ([label for label in labels if label not in shared] for _, labels in (a, b))
    in_a, in_b = (dict(zip(labels, g.dims(x), strict=True)) for x, labels in (a, b))
    # A summed axis may be 1 on one side only.
    depth = [
        in_a[label] if in_a[label] is in_b[label] else g.Max(in_a[label], in_b[label]) for label in summed
    ]

    def matrices(term: Term, sizes: dict[str, Value], free: list[str]) -> Value:
        x = _arranged(g, term, batch + free + summed)
        if any(sizes[label] is not size for label, size in zip(summed, depth, strict=True)):
            x = g.Expand(x, depth)
        height = math.prod((sizes[label] for label in free), start=g.tensor(1))
        return g.Reshape(
            x, [*(sizes[label] for label in batch), height, math.prod(depth, start=g.tensor(1))], allowzero=1
        )

    product = matrices(a, in_a, rows) @ move_axis(g, matrices(b, in_b, columns), -1, -2)
    shape = [*g.dims(product)[:-2], *(in_a[label] for label in rows), *(in_b[label] for label in columns)]
    return g.Reshape(product, shape, allowzero=1), batch + rows + columns
