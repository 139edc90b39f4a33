"""Finds room for labels beside edges. Graphviz would too, but in nested clusters it bends edges to do so."""

import math
from typing import cast

import numpy as np

from ortlab.graph.signature import Array

Point = tuple[float, float]
Area = tuple[float, float, float, float]  # Left, top, right and bottom.


def place(curves: list[list[Point]], widths: list[float], obstacles: list[Area]) -> list[Area | None]:
    """A label covers no obstacle, label or curve, or else is left out. A width of 0 is no label."""
    found: list[Area | None] = [None] * len(curves)
    if not any(widths):
        return found
    paths = [_points_along(curve) for curve in curves]
    taken = np.vstack([obstacles, np.tile(np.concatenate(paths), 2)])
    for at in np.flatnonzero(widths):
        # The first few spots nearly always do.
        for spots in (_spots(paths[at][1:5], widths[at]), _spots(paths[at][5:40], widths[at])):
            if not len(spots):
                continue
            reach = np.concatenate([spots[:, :2].min(0), spots[:, 2:].max(0)])
            free = spots[~_overlaps(spots, taken[_overlaps(reach[None], taken)[0]]).any(1)]
            if len(free):
                taken, found[at] = np.vstack([taken, free[0]]), tuple(free[0])
                break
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
        (left, y - 7, left + width, y + 7)
        for x, y in path.tolist()
        for gap in (7, 20)  # The wider one clears a slanted curve.
        for left in (x + gap, x - gap - width)
        if left >= 0
    ]
    return np.array(spots).reshape(-1, 4)


def _overlaps(these: Array, those: Array) -> Array:
    """Each row is an area."""
    (left, top, right, bottom), others = these.T[:, :, None], those.T
    return cast(Array, (left < others[2]) & (others[0] < right) & (top < others[3]) & (others[1] < bottom))
