"""Turns an optimizer's `init` and `update` into nodes, for a session and for an exported step alike."""

from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any, NamedTuple, TypeVar

import numpy as np
from onnx import GraphProto

from ortlab.autodiff import emitting
from ortlab.autodiff.builder import Builder
from ortlab.autodiff.shapes import Type
from ortlab.autodiff.targets import STANDARD, Target
from ortlab.autodiff.tensors import concatenated
from ortlab.autodiff.values import FLOAT, Origin, Unsupported, Value
from ortlab.base.errors import Error, UsageError, listing
from ortlab.graph.signature import Array
from ortlab.model.tensor import Tensor
from ortlab.optim.base import Moments, Optimizer, Updated
from ortlab.runtime.executable import Executable

Shape = tuple[int, ...]
Number = TypeVar("Number", float, Value)
_ARITHMETIC = frozenset({"Add", "Sub", "Mul", "Div"})
_BY_ELEMENT = _ARITHMETIC | frozenset(
    "Abs And Cast Ceil Clip Equal Erf Exp Floor Greater GreaterOrEqual Identity Less LessOrEqual Log Max Min "
    "Neg Not Or Pow Reciprocal Relu Round Sigmoid Sign Sqrt Tanh Where".split()
)


def clip_factor(norm: Number, limit: float, larger: Callable[[Number, float], Number]) -> Number:
    """What scales gradients of this joint norm down to `limit`, as in torch's clip_grad_norm_."""
    return limit / larger(norm + 1e-6, limit)


def clipped(g: Builder, gradients: Mapping[str, Value], limit: float | None) -> Mapping[str, Value]:
    if limit is None:
        return gradients
    norm = g.Sqrt(g.ReduceSum(squares(g, list(gradients.values())), keepdims=0))
    factor = clip_factor(norm, limit, g.Max)
    return {name: gradient * factor for name, gradient in gradients.items()}


def squares(g: Builder, values: list[Value]) -> Value:
    """A vector with each value's sum of squares, which is NaN or infinite if any of its numbers is."""
    return concatenated(g, [g.ReduceSumSquare(g.Reshape(value, [-1])) for value in values], 0)


def new_builder(target: Target = STANDARD) -> Builder:
    g = Builder(target)
    g.tracking, g.origin = False, Origin("optimizer", "optimizer")
    return g


def first_state(rule: Optimizer, weight: Tensor, read: Callable[[Tensor], Array]) -> dict[str, Array]:
    g = new_builder()
    given = g.value(Type(FLOAT, weight.shape), "weight")
    state = _calling(rule, "init", g, given)
    if not isinstance(state, Mapping) or not all(
        isinstance(key, str) and isinstance(each, Real | Value) for key, each in state.items()
    ):
        raise UsageError(
            f"{type(rule).__name__}.init must return a dict of numbers or values, not {state!r:.60}."
        )
    made = {f"state/{key}": g.as_float(each) for key, each in state.items() if isinstance(each, Value)}
    computed = (
        Executable(emitting.to_model(g, [given], made), {"weight": read(weight)}, threads=1).run({})
        if made
        else {}
    )
    return {
        key: computed[f"state/{key}"] if isinstance(each, Value) else _filled(weight.shape, each)
        for key, each in state.items()
    }


def _filled(shape: Shape, number: Any) -> Array:
    """The system hands out zeros without writing them."""
    return np.full(shape, number, np.float32) if number else np.zeros(shape, np.float32)


def updated(
    g: Builder, rule: Optimizer, weight: Value, gradient: Value, state: Moments, lr: Value, step: Value
) -> Updated:
    """The rule's result, checked."""
    name, result = (
        f"{type(rule).__name__}.update",
        _calling(rule, "update", g, weight, gradient, dict(state), lr, step),
    )
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
        raise UsageError(f"{name} must return the new weight and a dict with the new state.")
    if result[1].keys() != state.keys():
        raise UsageError(f"{name} returns the state {listing(result[1])}, but init gives {listing(state)}.")
    for what, old, new in [
        ("the weight", weight, result[0]),
        *((repr(k), state[k], result[1][k]) for k in state),
    ]:
        if not isinstance(new, Value) or new.dtype not in (FLOAT, 0):
            raise UsageError(f"{name} must return a float value for {what}, not {type(new).__name__}.")
        if (
            new.shape is not None
            and all(isinstance(size, int) for size in new.shape)
            and new.shape != old.shape
        ):
            raise UsageError(
                f"{name} changes the shape of {what} from {list(old.sizes)} to {list(new.shape)}."
            )
    return result[0], {key: result[1][key] for key in state}


def _calling(rule: Optimizer, method: str, *arguments: Any) -> Any:
    try:
        return getattr(rule, method)(*arguments)
    except Error:
        raise
    except (Unsupported, TypeError, ValueError, LookupError, AttributeError, NameError) as error:
        raise UsageError(
            f"{type(rule).__name__}.{method} failed with {type(error).__name__}: {error}"
        ) from error


class Formula(NamedTuple):
    """One weight's update as a graph, from `lr`, `step`, `gradient` and each `oldN` to each `newN`.

    Number 0 is the weight, and the others are its state. A `flat` graph works element by element, on vectors
    of any length. `in_place` says which results may be written over what they replace.
    """

    graph: bytes
    flat: bool
    in_place: tuple[bool, ...]


def formula(rule: Optimizer, shape: Shape, state: Mapping[str, Shape]) -> Formula:
    g = new_builder()
    lr, step = (g.value(Type(FLOAT, ()), name) for name in ("lr", "step"))
    gradient = g.value(Type(FLOAT, shape), "gradient")
    old = [g.value(Type(FLOAT, each), f"old{at}") for at, each in enumerate([shape, *state.values()])]
    weight, moments = updated(g, rule, old[0], gradient, dict(zip(state, old[1:], strict=True)), lr, step)
    new = [weight, *moments.values()]
    flat = bool(shape) and all(value.shape == shape for value in (*old, *new))
    for node in emitting.needed(g.nodes, new):
        sized = [value for value in node.reads if value.shape != ()]
        flat &= node.op in _BY_ELEMENT and all(v.shape == shape and v.constant is None for v in sized)
    for value in (gradient, *old, *new) if flat else ():
        value.shape = (g.symbols.fresh(),)
    model = emitting.to_model(
        g, [lr, step, gradient, *old], {f"new{at}": each for at, each in enumerate(new)}
    )
    in_place = tuple(flat and _read_first(model.graph, f"old{at}", f"new{at}") for at in range(len(old)))
    return Formula(model.SerializeToString(), flat, in_place)


def _read_first(graph: GraphProto, old: str, new: str) -> bool:
    """Whether, in any order of running, all that reads `old` is done before `new` is written."""
    wanted = {new}
    for node in reversed(graph.node):
        leads_to_new = not wanted.isdisjoint(node.output)
        if old in node.input and (
            not leads_to_new or (new in node.output and node.op_type not in _ARITHMETIC)
        ):
            return False
        if leads_to_new:
            wanted.update(node.input)
    return True
