"""True and predicted values side by side, and the parts of them that a report's pictures show."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ortlab.graph.signature import Array


@dataclass(eq=False)
class Tally:
    """`true` and `found` are flat, and leave out ignored labels. `width` is the number of classes."""

    task: str
    width: int
    true: Array
    found: Array

    @cached_property
    def counts(self) -> list[Array]:
        """For each class, how often it is found rightly, is true, and is predicted."""
        found, true = self.found, self.true
        if self.task == "labels":
            return [each.reshape(-1, self.width).sum(0) for each in (found & true, true, found)]
        return [np.bincount(each, minlength=self.width) for each in (true[found == true], true, found)]

    def points(self, most: int = 1000) -> Array:
        """For a regression, up to `most` rows of a true value and its prediction."""
        every = -(-len(self.true) // most) or 1
        return np.column_stack([self.true[::every], self.found[::every]])

    def busiest(self, most: int) -> list[int]:
        """Up to `most` classes, those with the most mistakes."""
        right, true, found = self.counts
        return np.sort(np.lexsort((-true, 2 * right - true - found))[:most]).tolist()  # type: ignore[no-any-return]

    def among(self, chosen: list[int]) -> Array:
        """The rows and columns of `confusion` for these classes, however many others there are."""
        place, side = np.full(self.width, len(chosen)), len(chosen) + 1
        place[chosen] = np.arange(len(chosen))
        cells = np.bincount(place[self.true] * side + place[self.found], minlength=side**2)
        return cells.reshape(side, side)[:-1, :-1]
