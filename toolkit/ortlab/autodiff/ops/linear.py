"""Matrix products."""

import functools
from typing import Any

from ortlab.autodiff.builder import Builder
from ortlab.autodiff.rules import differentiates, lowers
from ortlab.autodiff.shapes import Type
from ortlab.autodiff.targets import TRANSPOSING_MATMUL
from ortlab.autodiff.tensors import (
    Gradients,
    move_axis,
    reshape_like,
    sum_to,
)
from ortlab.autodiff.values import FLOAT, Value


def _product(g: Builder, a: Value, b: Value, full: Value, like: Value, **transposes: int) -> Value:
    """A batched product with the batch axes of `full` and the matrix axes of `like`."""
    if TRANSPOSING_MATMUL not in g.target.kernels:
        return (move_axis(g, a, -1, -2) @ b) if "transA" in transposes else (a @ move_axis(g, b, -1, -2))
    shape = None if full.shape is None or like.shape is None else (*full.shape[:-2], *like.shape[-2:])
    return g.emit(TRANSPOSING_MATMUL, [a, b], transposes, types=[Type(FLOAT, shape)])[0]


@lowers("MatMul")
def matmul(g: Builder, a: Value, b: Value) -> Any:
    if b.rank == 1:
        return g.Squeeze(a @ g.Unsqueeze(b, [1]), [-1])
    if (b.rank > 2 or a.shape is not None) and a.rank == 1:
        return g.Squeeze(g.Unsqueeze(a, [0]) @ b, [-2])
    return NotImplemented


@differentiates("MatMul")
def matmul_gradient(g: Builder, dy: Value, y: Value, a: Value, b: Value) -> Gradients:
    if b.rank == 2:  # One product over all rows, rather than one for each sample and then a sum.
        rows, dy_rows = (
            (a, dy) if len(a.shape or ()) == 2 else (g.Flatten(a, axis=-1), g.Flatten(dy, axis=-1))
        )
        return lambda: reshape_like(g, g.Gemm(dy_rows, b, transB=1), a), lambda: g.Gemm(
            rows, dy_rows, transA=1
        )
    return (
        lambda: sum_to(g, _product(g, dy, b, y, a, transB=1), a),
        lambda: sum_to(g, _product(g, a, dy, y, b, transA=1), b),
    )


@lowers("Gemm", always=True)
def gemm(
    g: Builder,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Any:
    if all(x.shape is None or x.rank == 2 for x in (a, b)):
        return NotImplemented
    a, b = (move_axis(g, x, -1, -2) if transposed else x for x, transposed in ((a, transA), (b, transB)))
    return alpha * (a @ b) if c is None else alpha * (a @ b) + beta * c


@differentiates("Gemm")
def gemm_gradient(
    g: Builder,
    dy: Value,
    y: Value,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Gradients:
    times = functools.partial(g.Gemm, alpha=alpha)
    return (
        lambda: times(b, dy, transA=transB, transB=1) if transA else times(dy, b, transB=int(not transB)),
        lambda: times(dy, a, transA=1, transB=transA) if transB else times(a, dy, transA=int(not transA)),
        c and (lambda: sum_to(g, dy, c) if beta == 1 else beta * sum_to(g, dy, c)),
    )


@differentiates("Det", note="The matrix must be invertible.")
def determinant(g: Builder, dy: Value, y: Value, x: Value) -> Value:
    (inverse,) = g.emit("com.microsoft::Inverse", [x], {}, types=[Type(FLOAT, x.sizes)])
    return g.Unsqueeze(dy * y, [-2, -1]) * move_axis(g, inverse, -1, -2)
