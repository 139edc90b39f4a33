"""Functions of one number."""

import math
from collections.abc import Callable
from typing import Any

import onnx

from ortlab.autodiff.builder import Builder
from ortlab.autodiff.rules import differentiates, lowers
from ortlab.autodiff.tensors import (
    nonzero,
)
from ortlab.autodiff.values import Unsupported, Value

# The gradient of each, from the arriving gradient `d`, the input `x` and the output `y`.
_SLOPES: dict[str, Callable[[Builder, Value, Value, Value], Value]] = {
    "Abs": lambda g, d, x, y: d * g.Sign(x),
    "Acos": lambda g, d, x, y: -d / g.Sqrt(1 - x * x),
    "Acosh": lambda g, d, x, y: d / (g.Sqrt(x - 1) * g.Sqrt(x + 1)),
    "Asin": lambda g, d, x, y: d / g.Sqrt(1 - x * x),
    "Asinh": lambda g, d, x, y: d / g.Sqrt(1 + x * x),
    "Atan": lambda g, d, x, y: d / (1 + x * x),
    "Atanh": lambda g, d, x, y: d / (1 - x * x),
    "Cos": lambda g, d, x, y: -d * g.Sin(x),
    "Cosh": lambda g, d, x, y: d * g.Sinh(x),
    "Erf": lambda g, d, x, y: d * g.Exp(math.log(2 / math.sqrt(math.pi)) - x * x),
    "Exp": lambda g, d, x, y: d * y,
    "Log": lambda g, d, x, y: d / x,
    "Neg": lambda g, d, x, y: -d,
    "Reciprocal": lambda g, d, x, y: -d * y * y,
    "Sin": lambda g, d, x, y: d * g.Cos(x),
    "Sinh": lambda g, d, x, y: d * g.Cosh(x),
    "Tan": lambda g, d, x, y: d * (1 + y * y),
    "Tanh": lambda g, d, x, y: d * (1 - y * y),
}
for _op, _slope in _SLOPES.items():
    differentiates(_op)(lambda g, dy, y, x, slope=_slope: slope(g, dy, x, y))


@differentiates("Sqrt", note="The gradient at 0 is 0, so that a norm of zero is harmless.")
def sqrt(g: Builder, dy: Value, y: Value, x: Value) -> Value:
    return dy * g.Sign(y) / (2 * nonzero(g, y))


@lowers("Identity", always=True)
def identity(g: Builder, x: Value) -> Value:
    return x


@lowers("Cast", always=True, note="A cast to an integer type has a zero gradient.")
def cast(g: Builder, x: Value, *, to: int, saturate: int = 1) -> Any:
    if x.dtype == to:
        return x
    if x.active and to > onnx.TensorProto.BFLOAT16:
        raise Unsupported("it rounds to a type of 8 bits or fewer")
    return NotImplemented


@differentiates("Cast")
def cast_gradient(g: Builder, dy: Value, y: Value, x: Value, *, to: int, saturate: int = 1) -> Value:
    return dy  # The input's type is unknown. It is active, so it is a float.


@lowers("CastLike", always=True)
def cast_like(g: Builder, x: Value, like: Value, *, saturate: int = 1) -> Any:
    return g.Cast(x, to=like.dtype) if like.dtype else NotImplemented


@lowers("Expm1", always=True)
def expm1(g: Builder, x: Value) -> Value:
    small = g.Clip(x, -0.1, 0.1)
    series = small * (1 + small / 2 * (1 + small / 3 * (1 + small / 4 * (1 + small / 5))))
    return g.Where(g.Abs(x) < 0.1, series, g.Exp(x) - 1)


@lowers("Log1p", always=True)
def log1p(g: Builder, x: Value) -> Value:
    small = g.Clip(x, -0.1, 0.1)
    return g.Where(g.Abs(x) < 0.1, 2 * g.Atanh(small / (small + 2)), g.Log(1 + x))
