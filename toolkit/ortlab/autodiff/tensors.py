"""Small pieces of graph that many rules share."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ortlab.autodiff.builder import Builder
from ortlab.autodiff.dims import Shape, Symbol
from ortlab.autodiff.empty import may_be_empty
from ortlab.autodiff.shapes import Type
from ortlab.autodiff.targets import BROADCAST_AXES
from ortlab.autodiff.values import FLOAT, INT, Value

Gradient = Value | Callable[[], Value] | None
Gradients = Sequence[Gradient]
END = 2**63 - 1
_LONGEST_MATRIX = 1024  # Up to here, multiplying by all the zeros is faster than scattering the rest.


def zeros_like(g: Builder, x: Value) -> Value:
    return g.ConstantOfShape(g.Shape(x))


def reshape_like(g: Builder, value: Value, x: Value) -> Value:
    if x.shape is not None and value.shape == x.shape:
        return value
    sizes = [size if isinstance(size, int) else -1 for size in x.shape or ()]
    if x.shape is not None and sizes.count(-1) <= 1 and 0 not in sizes:
        return g.Reshape(value, sizes)
    return g.Reshape(value, g.Shape(x), allowzero=1)


def sum_to(g: Builder, gradient: Value, x: Value) -> Value:
    """Undo broadcasting: sum `gradient` over every axis along which `x` was repeated."""
    if gradient.shape is not None and x.shape is not None:
        extra = gradient.rank - x.rank
        pairs = list(zip(x.shape, gradient.shape[extra:], strict=True))
        # A free dimension that is not provably the result's own may turn out to be 1.
        if not any(isinstance(own, Symbol) and own is not full for own, full in pairs):
            ones = [extra + at for at, (own, full) in enumerate(pairs) if own == 1 and full != 1]
            axes = [*range(extra), *ones]
            return reshape_like(g, g.ReduceSum(gradient, axes, keepdims=0), x) if axes else gradient
    axes_at_run_time = _repeated_axes(g, g.Shape(x), g.Shape(gradient))
    if may_be_empty(gradient):  # The training wheel would then take no axes for all axes.
        gradient, axes_at_run_time = g.Unsqueeze(gradient, [0]), g.Concat([0], axes_at_run_time + 1, axis=0)
    return reshape_like(g, g.ReduceSum(gradient, axes_at_run_time, noop_with_empty_axes=1), x)


def _repeated_axes(g: Builder, own: Value, full: Value) -> Value:
    if BROADCAST_AXES in g.target.kernels:
        return g.emit(BROADCAST_AXES, [own, full], {}, types=[Type(INT, (None,))] * 2)[0]
    aligned = g.Concat(g.Expand(1, g.Shape(full) - g.Shape(own)), own, axis=0)
    return g.Reshape(g.NonZero(~aligned.equals(full)), [-1])


def either(
    g: Builder, test: Value, then: Callable[[], Value], otherwise: Callable[[], Value], shape: Shape | None
) -> Value:
    """Two forms of one result. Where the test depends on free sizes, the run decides."""
    if test.constant is not None:
        return then() if test.constant else otherwise()
    branches = {"then_branch": g.body(lambda: [then()]), "else_branch": g.body(lambda: [otherwise()])}
    return g.emit("If", [test], branches, types=[Type(FLOAT, shape)])[0]


def arange(g: Builder, count: Any) -> Value:
    return g.Range(0, count, 1)


def positions(g: Builder, x: Value) -> Value:
    """The flat index of each element of `x`, in its shape."""
    return reshape_like(g, arange(g, g.Size(x)), x)


def along(g: Builder, vector: Value, axis: int, rank: int) -> Value:
    """A vector, shaped to broadcast along one axis of a tensor."""
    return g.Reshape(vector, [-1 if at == axis % rank else 1 for at in range(rank)])


def per_channel(g: Builder, reduce: Callable[..., Value], x: Value, rank: int) -> Value:
    """Over all axes but 1, in two steps, for each of which the runtime has a fast path."""
    return reduce(reduce(x, range(2, rank), keepdims=0) if rank > 2 else x, [0], keepdims=0)


def narrow(g: Builder, x: Value, axis: int, start: Any, end: Any = END) -> Value:
    return g.Slice(x, [start], [end], [axis])


def flip(g: Builder, x: Value, axis: int = 0) -> Value:
    return g.Slice(x, [-1], [-END], [axis], [-1])


def move_axis(g: Builder, x: Value, source: int, target: int) -> Value:
    order = [axis for axis in range(x.rank) if axis != source % x.rank]
    order.insert(target % x.rank, source % x.rank)
    return x if order == sorted(order) else g.Transpose(x, perm=order)


def stack(g: Builder, parts: Sequence[Value], axis: int = 0) -> Value:
    layers = [g.Unsqueeze(part, [axis]) for part in parts]
    return layers[0] if len(layers) == 1 else g.Concat(*layers, axis=axis)


def concatenated(g: Builder, parts: Sequence[Value], axis: int) -> Value:
    """A few at a time, since a GPU kernel takes few inputs."""
    while len(parts) > 1:
        parts = [g.Concat(*parts[at : at + 6], axis=axis) for at in range(0, len(parts), 6)]
    return parts[0]


def chunks(g: Builder, x: Value, count: int, axis: int = -1) -> list[Value]:
    return g.op("Split", [x], {"axis": axis, "num_outputs": count}, count)


def clamp(g: Builder, x: Value, low: Any, high: Any) -> Value:
    return g.Min(g.Max(x, low), high)


def nonzero(g: Builder, x: Value) -> Value:
    """`x` with ones for its zeros, as a divisor."""
    return x + g.as_float(x.equals(0))


def front_padding(total: Value, auto_pad: str) -> Value:
    """How much of `total` goes in front."""
    return total / 2 if auto_pad == "SAME_UPPER" else total - total / 2


def floats(g: Builder, *numbers: float) -> Value:
    return g.constant(np.array(numbers, np.float32))


def scatter_add(g: Builder, shape: Sequence[Any], indices: Value, updates: Value, axis: int) -> Value:
    """The transpose of Gather: add the slices of `updates` into zeros of `shape`.

    ScatterElements adds in a fixed order. GatherGrad and ScatterND share the work between threads
    in ways that change the sum from run to run, or lose terms.
    """
    axis %= len(shape)
    updates = g.Reshape(updates, [*shape[:axis], g.Size(indices), *shape[axis + 1 :]], allowzero=1)
    where = along(g, indices, axis, len(shape))
    where = g.Expand(where, g.Shape(updates)) if len(shape) > 1 else where
    return g.ScatterElements(g.ConstantOfShape(list(shape)), where, updates, axis=axis, reduction="add")


def gradient_of_move(g: Builder, dy: Value, x: Value, move: Callable[[Value], Value]) -> Value:
    """The gradient of an operator that only copies elements: moving their indices shows whither."""
    return reshape_like(g, scatter_add(g, [g.Size(x)], move(positions(g, x)), dy, 0), x)


def transpose_filter(
    g: Builder, dy: Value, axis: int, length: Value, reach: Any, apply: Callable[[Value], Value]
) -> Value:
    """The transpose of a linear filter along `axis`, found by trying the runtime's own kernel.

    `apply` filters each row of a matrix, and no output may read more than `reach` neighbouring
    inputs. Each output then sees one tooth at most of a comb with that spacing: filtering the comb
    gives that tooth's weight, and filtering the comb with its teeth numbered tells which it was.
    So every border and rounding rule comes out exactly as in the forward pass.
    """
    place, offset = arange(g, length), g.Unsqueeze(arange(g, reach), [1])
    comb = g.as_float((place % reach).equals(offset))
    weight = apply(comb)
    tooth = g.as_int(g.Round(apply(comb * g.as_float(place / reach)) / nonzero(g, weight)))
    source = clamp(g, tooth * reach + offset, 0, length - 1)
    shape = g.dims(dy)
    outer, inner = (math.prod(part, start=g.tensor(1)) for part in (shape[:axis], shape[axis + 1 :]))
    outputs, shape[axis] = shape[axis], length

    def scattered() -> Value:
        weights = g.Reshape(weight, [0, 0] + [1] * (dy.rank - axis - 1))
        return scatter_add(g, shape, source, g.Unsqueeze(dy, [axis]) * weights, axis)

    def multiplied() -> Value:
        matrix = g.ScatterElements(g.ConstantOfShape([length, outputs]), source, weight, reduction="add")
        if axis == dy.rank - 1:
            product = g.Flatten(dy, axis=-1) @ g.Transpose(matrix)
        else:
            product = matrix @ g.Reshape(dy, [outer, outputs, inner], allowzero=1)
        return g.Reshape(product, shape, allowzero=1)

    sizes = (*dy.sizes[:axis], g.symbols.fresh(), *dy.sizes[axis + 1 :])
    return either(
        g, (length <= _LONGEST_MATRIX) & (outputs <= 4 * _LONGEST_MATRIX), multiplied, scattered, sizes
    )
