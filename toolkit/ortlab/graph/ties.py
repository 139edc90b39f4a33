"""Finds weights that the exporter wrote twice."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ortlab.graph.signature import Array
from ortlab.graph.uses import Uses


class Tie(NamedTuple):
    """A stored tensor is a copy of `owner`, as it is or transposed."""

    owner: str
    transposed: bool


def find_ties(weights: Mapping[str, Array], uses: Uses) -> dict[str, Tie]:
    """Maps each copy to the weight that it follows.

    Equal values alone prove no tie: freshly cloned layers are equal too. So the copy must be
    transposed, or the owner must be an embedding table; and the values must look learned.
    """

    def is_table(name: str) -> bool:
        return any(use.node.op == "Gather" and use.slot == 0 for use in uses.of(name))

    alike = defaultdict(list)
    for name, array in weights.items():
        if array.ndim == 2 and min(array.shape) > 1 and _looks_learned(array):
            diagonal = np.ascontiguousarray(array.diagonal()[:64]).tobytes()
            alike[array.dtype, tuple(sorted(array.shape)), diagonal].append(name)
    ties = {}
    for names in alike.values():
        owner, *others = sorted(names, key=lambda name: (not is_table(name), "." not in name))
        for name in others:
            if np.array_equal(weights[name], weights[owner]):
                if is_table(owner):
                    ties[name] = Tie(owner, False)
            elif np.array_equal(weights[name], weights[owner].T):
                ties[name] = Tie(owner, True)
    return ties


def _looks_learned(array: Array) -> bool:
    rows, columns = (max(1, size // 16) for size in array.shape)
    return len(np.unique(array[::rows, ::columns].astype(np.float64))) > 3
