"""Spares a batch the checks that the one before passed. For a small model they take as long as the step."""

from typing import Any

import numpy as np

from ortlab.base.arrays import surely_finite
from ortlab.data.encoder import Feeds
from ortlab.graph.signature import Array
from ortlab.losses.base import Target
from ortlab.step.objective import Batch


class FastCheck:
    """For one input and one target, as arrays that need no conversion."""

    def __init__(self, batch: Batch, revision: int) -> None:
        ((self._name, inputs),), (target,) = batch.feeds.items(), batch.targets
        self._layout = _layout(inputs, target.arrays[0])
        self._terms, self._target, self._revision = batch.terms, target._replace(arrays=()), revision

    @classmethod
    def of(cls, batch: Batch, revision: int) -> "FastCheck | None":
        simple = len(batch.feeds) == len(batch.targets) == 1 and batch.targets[0].admits
        numeric = all(type(array) is np.ndarray and array.dtype != object for array in batch.feeds.values())
        return cls(batch, revision) if simple and numeric else None

    def batch(self, inputs: Any, target: Any, revision: int) -> Batch | None:
        """None for anything that is not plainly like the first batch, and valid."""
        valid = type(inputs) is np.ndarray and self._fits(inputs, target, revision) and surely_finite(inputs)
        return self._batch(inputs, target) if valid else None

    def of_checked(self, feeds: Feeds, target: Any, revision: int) -> Batch | None:
        """The same, for inputs whose values are checked already."""
        inputs = feeds[self._name]
        return self._batch(inputs, target) if self._fits(inputs, target, revision) else None

    def _fits(self, inputs: Array, target: Any, revision: int) -> bool:
        admits = self._target.admits
        return (
            type(target) is np.ndarray
            and revision == self._revision
            and _layout(inputs, target) == self._layout
            and admits is not None
            and admits(target)
        )

    def _batch(self, inputs: Array, target: Array) -> Batch:
        _, form, weight, _ = self._target
        return Batch({self._name: inputs}, self._terms, (Target((target,), form, weight),))


def _layout(a: Array, b: Array) -> Any:
    return a.dtype, a.shape, a.strides, a.flags.aligned, b.dtype, b.shape, b.strides, b.flags.aligned
