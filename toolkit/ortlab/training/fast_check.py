"""Spares a batch the checks that the one before passed. For a small model they take as long as the step."""

from typing import Any

import numpy as np

from ortlab.arrays import surely_finite
from ortlab.graph.signature import Array
from ortlab.step.losses.base import Target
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
        _, form, weight, admits = self._target
        if (
            type(inputs) is type(target) is np.ndarray
            and revision == self._revision
            and _layout(inputs, target) == self._layout
            and surely_finite(inputs)
            and admits is not None
            and admits(target)
        ):
            return Batch({self._name: inputs}, self._terms, (Target((target,), form, weight),))
        return None


def _layout(a: Array, b: Array) -> Any:
    return a.dtype, a.shape, a.strides, a.flags.aligned, b.dtype, b.shape, b.strides, b.flags.aligned
