"""What every loss has in common."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ortlab.autodiff.builder import Builder
from ortlab.autodiff.values import Value
from ortlab.base.arrays import numbers
from ortlab.base.errors import DataError, UsageError, real_number
from ortlab.base.typing import ArrayLike, OnnxBlock
from ortlab.graph.signature import Array
from ortlab.losses.heads import Head
from ortlab.model.tensor import Tensor
from ortlab.model.traced import Traced

FLOAT32, INT64 = np.dtype(np.float32), np.dtype(np.int64)
Sizes = tuple[int, ...]


class Form(NamedTuple):
    """All that a loss's nodes depend on. Batches with equal forms share a graph."""

    ranks: tuple[int, ...]  # Of the outputs.
    inputs: tuple[tuple[str, np.dtype[Any], int], ...]  # Name, type and rank of each target.
    axis: int | None = None  # Of the classes.


class Target(NamedTuple):
    """`weight` is what the loss divides by, and so what this batch counts for in a mean of batches."""

    arrays: tuple[Array, ...]
    form: Form
    weight: float
    # A quick check of a later target of this type and shape: True if it can reuse `form` and `weight` as is.
    admits: Callable[[Array], bool] | None = None


@dataclass(frozen=True, kw_only=True)
class Loss:
    """The base class of the losses in `ortlab.losses`. Each has `output`, `scale` and `reduction`."""

    output: str | None = None
    scale: float = 1.0
    reduction: str = "mean"
    weight: ArrayLike | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "scale", real_number("scale", self.scale))
        if self.reduction not in ("mean", "sum"):
            raise UsageError(
                f"reduction must be 'mean' or 'sum', not {self.reduction!r:.40}: a step needs one number. "
                "For each sample's loss, see session.report(data).losses."
            )

    def tensors(self) -> Sequence[Tensor]:
        """The loss's own parameters, which learn with the model's."""
        return ()

    def detached(self) -> Loss:
        """The same loss, with copies of any parameters, for a run that must leave this one alone."""
        return self

    def reduced(self, g: Builder, each: Value) -> Value:
        return (g.ReduceSum if self.reduction == "sum" else g.ReduceMean)(each, keepdims=0)

    def prepare(self, given: Any, heads: list[Head], shapes: list[Sizes]) -> Target:
        """Check and convert a target, given the shape that each output will have."""
        raise NotImplementedError

    def usual_form(self, heads: list[Head]) -> Form:
        """The form to export when the session has seen no target."""
        return Form((rank_of(heads[0]),), (("target", FLOAT32, rank_of(heads[0])),))

    def build(self, traced: Traced, heads: list[Head], targets: list[Value], form: Form) -> Value:
        raise NotImplementedError

    def hits(self, scores: Array, head: Head, target: Target) -> tuple[int, int] | None:
        """For a classifier, how many answers are right, and how many there are."""
        return None


def factors(name: str, given: Any) -> Any:
    """Nested tuples, so that the loss stays a hashable value."""

    def frozen(item: Any) -> Any:
        return tuple(map(frozen, item)) if isinstance(item, list) else item

    if given is None:
        return None
    array = numbers(given, np.dtype(np.float64), name)
    if (array < 0).any() or not array.any():
        raise UsageError(f"{name} must not be negative, nor all zero.")
    return frozen(array.tolist())


def check_broadcasts(name: str, given: Any, shape: Sizes) -> None:
    own = np.shape(given)
    if len(own) > len(shape) or any(a not in (1, b) for a, b in zip(own[::-1], shape[::-1], strict=False)):
        raise DataError(f"{name} has shape {list(own)}, which does not fit the output's {list(shape)}.")


def rank_of(head: Head) -> int:
    if head.shape is None:
        raise UsageError(f"The rank of the output '{head.name}' shows only in a run. Take a step first.")
    return len(head.shape)


def without_ones(shape: Sizes) -> Sizes:
    return tuple(size for size in shape if size != 1)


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


LossLike: TypeAlias = (
    "str | Loss | OnnxBlock | Callable[..., object] | Sequence[LossLike] | Mapping[str, LossLike]"
)
"""A name such as "mse", a loss from `ortlab.losses`, an `onnxblock` loss, or a torch function
`(output, target)`. A list of those, or a dict by output name, is summed."""
