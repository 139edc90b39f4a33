"""A checked target, and the shape checks that losses share."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np

from ortlab.base.arrays import numbers
from ortlab.base.errors import DataError, UsageError
from ortlab.graph.signature import Array

FLOAT32, INT64 = np.dtype(np.float32), np.dtype(np.int64)
IGNORED = -1  # In `Predictions.true`.
CLASS_WEIGHTS = "class_weight"  # The one array of a target that belongs to no sample.
Sizes = tuple[int, ...]
# "values" have the output's shape. For a classifier: class "indices", a "distribution" over the classes,
# "yes_no" for each element, or a yes for the "second" of two columns.
Kind = Literal["", "values", "indices", "distribution", "yes_no", "second"]
# "labels" are several for each sample, and "ranks" tell where the right one of some candidates came.
Task = Literal["classes", "labels", "values", "ranks"]


class Form(NamedTuple):
    """All that a loss's nodes depend on. Batches with equal forms share a graph."""

    ranks: tuple[int, ...]  # Of the outputs.
    inputs: tuple[tuple[str, np.dtype[Any], int], ...]  # Name, type and rank of each array of the target.
    kind: Kind = ""
    class_axis: int | None = None
    classes: int = 0  # Their number, for the losses that need it.
    weighted: bool = False  # Whether the last array has a weight for each sample.
    by_place: bool = False  # Whether the loss has a factor for each place in the batch.

    def with_input(self, name: str, array: Array) -> Form:
        return self._replace(inputs=(*self.inputs, (name, array.dtype, array.ndim)))


class Target(NamedTuple):
    """`denominator` is what the loss divides by, and so what this batch counts for in a mean of batches."""

    arrays: tuple[Array, ...]
    form: Form
    denominator: float = math.nan
    # A quick check of a later target of this type and shape: True if the rest of this one holds for it too.
    admits: Callable[[Array], bool] | None = None

    @classmethod
    def of(cls, name: str, array: Array, shape: Sizes, kind: Kind, **form: Any) -> Target:
        """One array, for an output of this `shape`."""
        return cls((array,), Form((len(shape),), ((name, array.dtype, array.ndim),), kind, **form))

    def with_array(self, name: str, array: Array) -> Target:
        return Target((*self.arrays, array), self.form.with_input(name, array))


class Predictions(NamedTuple):
    """What a model answered beside what is right, in one shape. `width` is the number of classes.

    They are `guessed` if only the shapes suggest the task.
    """

    task: Task
    found: Array
    true: Array
    width: int = 0
    guessed: bool = False


def factors(name: str, given: Any) -> Any:
    """Nested tuples, so that the loss stays a hashable value."""

    def frozen(item: Any) -> Any:
        return tuple(map(frozen, item)) if isinstance(item, list) else item

    if given is None:
        return None
    if isinstance(given, str):
        raise UsageError(
            f"{name} must hold numbers, not {given!r:.40}. Only CrossEntropy takes weight='balanced'; for a "
            "rare yes, give BCE the ratio of no to yes as pos_weight."
        )
    array = numbers(given, np.dtype(np.float64), name)
    if (array < 0).any() or not array.any():
        raise UsageError(f"{name} must not be negative, nor all zero.")
    return frozen(array.tolist())


def differs_by_place(name: str, given: Any, shape: Sizes, sample_axis: int) -> bool:
    """Whether factors that are broadcast against `shape` differ along the samples. Raises if they misfit."""
    own = np.shape(given)
    if len(own) > len(shape) or any(a not in (1, b) for a, b in zip(own[::-1], shape[::-1], strict=False)):
        raise DataError(
            f"{name} has shape {list(own)}, which does not fit the output's {list(shape)}. For a factor for "
            "each sample, put `sample_weight` into the data."
        )
    axis = sample_axis - len(shape)
    return -len(own) <= axis < 0 and own[axis] > 1


def without_ones(shape: Sizes) -> Sizes:
    return tuple(size for size in shape if size != 1)


def without_axis(shape: Sizes, axis: int) -> Sizes:
    return shape[:axis] + shape[axis + 1 :]


def alike(a: Sizes, b: Sizes) -> bool:
    """Whether two shapes differ only in axes of size 1, and agree on the batch."""
    return a == b or (without_ones(a) == without_ones(b) and (not a or not b or a[0] == b[0]))


def shaped_like(array: Array, shape: Sizes, output: str) -> Array:
    """The runtime would broadcast a target of another shape, and give a plausible loss."""
    if not alike(array.shape, shape):
        raise mismatch(array.shape, shape, output, "They must have one shape.")
    return array.reshape(shape)


def mismatch(target: Sizes, shape: Sizes, output: str, rule: str) -> DataError:
    if target and shape and target[0] != shape[0]:
        rule = f"The inputs and the target have unequal lengths. {rule}"
    return DataError(
        f"The target has shape {list(target)}, but the output '{output}' has {list(shape)}. {rule}"
    )
