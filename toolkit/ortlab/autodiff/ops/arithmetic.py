"""Operators that combine tensors element by element, with broadcasting."""

from typing import Any

from ortlab.autodiff.builder import Builder
from ortlab.autodiff.rules import differentiates, lowers
from ortlab.autodiff.tensors import (
    Gradients,
    nonzero,
    sum_to,
)
from ortlab.autodiff.values import FLOAT, Value


@differentiates("Add", "Sum", broadcasts=True)
def add(g: Builder, dy: Value, y: Value, *terms: Value) -> Gradients:
    return [dy] * len(terms)


@lowers("Mean")
def mean(g: Builder, *terms: Value) -> Value:
    return g.Sum(*terms) / len(terms)


@differentiates("Sub")
def subtract(g: Builder, dy: Value, y: Value, a: Value, b: Value) -> Gradients:
    return lambda: sum_to(g, dy, a), lambda: -sum_to(g, dy, b)


@differentiates("Mul", broadcasts=True)
def multiply(g: Builder, dy: Value, y: Value, a: Value, b: Value) -> Gradients:
    return lambda: dy * b, lambda: dy * a


@differentiates("Div")
def divide(g: Builder, dy: Value, y: Value, a: Value, b: Value) -> Gradients:
    return lambda: sum_to(g, dy / b, a), lambda: -sum_to(g, dy / b * y, b)


@lowers("Pow", always=True)  # The runtime has no kernel for some types of exponent.
def power_of_floats(g: Builder, base: Value, exponent: Value) -> Any:
    return g.emit("Pow", [base, g.as_float(exponent)], {}) if base.dtype == FLOAT else NotImplemented


@differentiates("Pow", broadcasts=True, note="At a base of 0, a gradient that would be infinite is 0.")
def power(g: Builder, dy: Value, y: Value, base: Value, exponent: Value) -> Gradients:
    exponent = g.as_float(exponent)

    def for_base() -> Value:
        fixed = exponent.constant
        if fixed is not None and fixed.size == 1 and fixed.item() >= 1:
            return dy * exponent * (base if fixed.item() == 2 else g.Pow(base, exponent - 1))
        singular = base.equals(0) & (exponent < 1)
        return dy * exponent * g.Where(singular, 0.0, g.Pow(base, exponent - 1))

    return for_base, lambda: dy * y * g.Log(nonzero(g, g.as_float(base)))


@lowers("Mod", always=True)
def modulo(g: Builder, a: Value, b: Value, *, fmod: int = 0) -> Any:
    if fmod or a.dtype != FLOAT:
        return NotImplemented
    rest = g.Mod(a, b, fmod=1)  # The runtime has only this kind for floats.
    return g.Where(g.Sign(rest) * g.Sign(b) < 0, rest + b, rest)


@differentiates("Mod", broadcasts=True)
def modulo_gradient(g: Builder, dy: Value, y: Value, a: Value, b: Value, *, fmod: int = 0) -> Gradients:
    return dy, lambda: dy * g.Round((y - a) / b)


@differentiates("Max", "Min", broadcasts=True, note="Ties share the gradient equally.")
def extreme(g: Builder, dy: Value, y: Value, *operands: Value) -> Gradients:
    wins = [g.as_float(y.equals(operand)) for operand in operands]
    share = dy / g.Sum(*wins)
    return [share * win for win in wins]


@differentiates("Where", broadcasts=True)
def where(g: Builder, dy: Value, y: Value, condition: Value, a: Value, b: Value) -> Gradients:
    return None, lambda: g.Where(condition, dy, 0.0), lambda: g.Where(condition, 0.0, dy)
