"""True and predicted values side by side, and the parts of them that a report's pictures show."""

from functools import cached_property

import numpy as np

from ortlab.graph.signature import Array
from ortlab.losses.targets import IGNORED, Predictions
from ortlab.training import metrics


class Outcomes:
    """The predictions of all batches. It counts batch by batch, since masks have a great many answers."""

    def __init__(self, parts: list[Predictions]) -> None:
        self.width = max((part.width for part in parts), default=0)
        self.parts = [part._replace(width=self.width) for part in parts]

    @cached_property
    def counts(self) -> Array:
        """For each class, how often it is found rightly, is true, and is predicted."""
        return np.sum([metrics.class_counts(part) for part in self.parts], 0)

    def values(self) -> tuple[Array, Array]:
        """For a regression, the true and the predicted values, flat."""
        true, found = ([getattr(part, side).reshape(-1) for part in self.parts] for side in ("true", "found"))
        return np.concatenate(true), np.concatenate(found)

    def points(self, most: int = 1000) -> Array:
        """For a regression, up to `most` rows of a true value and its prediction."""
        true, found = self.values()
        every = -(-len(true) // most) or 1
        return np.column_stack([true[::every], found[::every]])

    def busiest(self, most: int) -> list[int]:
        """Up to `most` classes, those with the most mistakes."""
        right, true, found = self.counts
        return np.sort(np.lexsort((-true, 2 * right - true - found))[:most]).tolist()  # type: ignore[no-any-return]

    def among(self, chosen: list[int]) -> Array:
        """The rows and columns of the confusion matrix for these classes, however many others there are."""
        side = len(chosen) + 1
        place, cells = np.full(self.width, side - 1), np.zeros(side**2, np.int64)
        place[chosen] = np.arange(len(chosen))
        for part in self.parts:
            counted = part.true != IGNORED
            found, counts = np.unique(
                place[part.true[counted]] * side + place[part.found[counted]], return_counts=True
            )
            cells[found] += counts
        return cells.reshape(side, side)[:-1, :-1]
