"""Finds room for labels beside edges. Graphviz would too, but in nested clusters it bends edges to do so."""

import math
from typing import cast

import numpy as np

from ortlab.graph.signature import Array

Point = tuple[float, float]
Area = tuple[float, float, float, float]  # Left, top, right and bottom.


def place(curves: list[list[Point]], widths: list[float], obstacles: list[Area]) -> list[Area | None]:
    """A label covers no obstacle and no other label, and if it can, no curve. A width of 0 is no label."""
    found: list[Area | None] = [None] * len(curves)
    if not any(widths):
        return found
    taken, paths = np.array(obstacles), [_points_along(curve) for curve in curves]
    lines = np.concatenate(paths)
    for at in np.flatnonzero(widths):
        spots = _spots(paths[at], widths[at])
        free = spots[~_overlaps(spots, taken).any(1)]
        if len(free):
            near = lines[(lines[:, 1] > free[:, 1].min()) & (lines[:, 1] < free[:, 3].max())]
            best = free[_overlaps(free, np.tile(near, 2)).any(1).argmin()]
            taken, found[at] = np.vstack([taken, best]), tuple(best)
    return found


def _points_along(curve: list[Point]) -> Array:
    """About five points apart, on a chain of cubic Bézier curves."""
    parts = []
    for start in range(0, len(curve) - 1, 3):
        controls = np.array(curve[start : start + 4])
        t = np.linspace(0, 1, 2 + int(math.dist(controls[0], controls[3]) / 5))[:, None]
        parts.append(np.hstack([(1 - t) ** 3, 3 * t * (1 - t) ** 2, 3 * t**2 * (1 - t), t**3]) @ controls)
    return np.concatenate(parts)


def _spots(path: Array, width: float) -> Array:
    """Where a label could go, best first: near the source, and on the right."""
    spots = [
        (left, y - 5, left + width, y + 5)
        for x, y in path[2:40]
        for left in (x + 7, x - 7 - width)
        if left >= 0
    ]
    return np.array(spots).reshape(-1, 4)


def _overlaps(these: Array, those: Array) -> Array:
    """Each row is an area."""
    return cast(Array, ((these[:, None, :2] < those[:, 2:]) & (those[:, :2] < these[:, None, 2:])).all(2))
