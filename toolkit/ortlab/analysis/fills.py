"""What an elementwise operator makes of entries that all hold one number, such as a mask's zeros."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import helper

from ortlab.autodiff.values import Node
from ortlab.graph.signature import Array

_HIDDEN = -1e4  # The mildest that masks in use add to a score.


class Fill(NamedTuple):
    """What some entries all hold. One that is not `exact` is a hidden score: `number` plus a real score."""

    number: float
    exact: bool = True


ZERO, ONE = Fill(0), Fill(1)
_EXACT: dict[str, Callable[..., Any]] = {
    "Abs": abs,
    "Add": operator.add,
    "And": np.logical_and,
    "Equal": operator.eq,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "IsNaN": np.isnan,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Max": lambda *numbers: max(numbers),
    "Min": lambda *numbers: min(numbers),
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Sub": operator.sub,
}


def fill_of(constant: Array | None) -> Fill | None:
    if constant is None or not constant.size or constant.dtype.kind not in "fiub":
        return None
    return Fill(float(constant.flat[0])) if (constant == constant.flat[0]).all() else None


def is_hidden(fill: Fill | None) -> bool:
    """Whether a softmax gives these scores no share."""
    return fill is not None and fill.number <= _HIDDEN


def computed(node: Node, fills: Sequence[Fill | None]) -> Fill | None:
    """The result's fill, from those of the inputs. None stands for entries of which nothing is known."""
    op, numbers = node.op, [fill.number for fill in fills if fill and fill.exact]
    if len(numbers) == len(fills) and op in _EXACT:
        return Fill(float(_EXACT[op](*numbers)))
    if op == "Cast":
        return _cast(fills[0], helper.tensor_dtype_to_np_dtype(node.attributes["to"]))
    if op == "Where":
        return _chosen(*fills)
    if (op in ("Mul", "And") and ZERO in fills) or (op == "Div" and fills[0] == ZERO):
        return ZERO
    if op == "Or" and ONE in fills:
        return ONE
    return _hidden_score(op, fills)


def _cast(fill: Fill | None, kind: np.dtype[Any]) -> Fill | None:
    return fill if fill in (ZERO, ONE) or kind in (np.float32, np.float64) else None


def _chosen(condition: Fill | None, first: Fill | None, second: Fill | None) -> Fill | None:
    if condition is not None:
        return first if condition.number else second
    return first if first == second else _hidden_score("Max", [first, second])


def _hidden_score(op: str, fills: Sequence[Fill | None]) -> Fill | None:
    """A score stays hidden when a real one is added to it."""
    known = [fill.number for fill in fills if fill]
    if op in ("Add", "Sum"):
        result = Fill(sum(known), exact=False)
    elif op == "Sub" and fills[1] and fills[1].exact:
        result = Fill((fills[0] or ZERO).number - fills[1].number, exact=False)
    elif op == "Min" or (op == "Max" and len(known) == len(fills)):
        result = Fill(functools.reduce(min if op == "Min" else max, known or [0]), exact=False)
    else:
        return None
    return result if is_hidden(result) else None
