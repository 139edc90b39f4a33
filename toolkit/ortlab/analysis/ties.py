"""Finds weights that the exporter wrote twice."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ortlab.graph.external import External, glance
from ortlab.graph.index import GraphIndex
from ortlab.graph.signature import Array

_BAND = 1024


class Tie(NamedTuple):
    """A stored tensor is a copy of `owner`, as it is or transposed."""

    owner: str
    transposed: bool


def find_ties(weights: Mapping[str, Array | External], uses: GraphIndex) -> dict[str, Tie]:
    """Maps each copy to the weight that it follows.

    Equal values alone prove no tie: freshly cloned layers are equal too. So the copy must be
    transposed, or the owner must be an embedding table; and the values must look learned.
    """

    def is_table(name: str) -> bool:
        return any(use.node.op == "Gather" and use.slot == 0 for use in uses.of(name))

    alike = defaultdict(list)
    for name, stored in weights.items():
        if len(stored.shape) == 2 and min(stored.shape) > 1:
            diagonal = np.ascontiguousarray(glance(stored).diagonal()[:16]).tobytes()
            alike[stored.dtype, tuple(sorted(stored.shape)), diagonal].append(name)
    ties = {}
    for names in alike.values():
        owner, *others = sorted(names, key=lambda name: (not is_table(name), "." not in name))
        for name in others if others and _looks_learned(glance(weights[owner])) else ():
            if _equal(weights[name], weights[owner], transposed=False):
                if is_table(owner):
                    ties[name] = Tie(owner, False)
            elif _equal(weights[name], weights[owner], transposed=True):
                ties[name] = Tie(owner, True)
    return ties


def _equal(a: Array | External, b: Array | External, transposed: bool) -> bool:
    """Tile by tile, so that little of an unread tensor is in memory at a time."""
    if a.shape != (b.shape[::-1] if transposed else b.shape):
        return False
    for start in range(0, a.shape[0], _BAND):
        for left in range(0, a.shape[1], _BAND):
            tile = slice(start, start + _BAND), slice(left, left + _BAND)
            if not np.array_equal(glance(a)[tile], (glance(b).T if transposed else glance(b))[tile]):
                return False
    return True


def _looks_learned(array: Array) -> bool:
    rows, columns = (max(1, size // 16) for size in array.shape)
    return len(np.unique(array[::rows, ::columns].astype(np.float64))) > 3
