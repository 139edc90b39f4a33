"""The Playground's points: made, passed in, or drawn."""

import itertools
from collections import deque
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ortlab import toys
from ortlab.apps.sandbox_settings import CLASSIFICATION, REGRESSION, Settings
from ortlab.base.arrays import Array, numbers
from ortlab.base.errors import DataError, UsageError, real_number, suggestion, warn

EMPTY, OWN = "empty", "own"
MOST_CLASSES, MOST_POINTS = 6, 100_000
COUNT = 500  # In a named data set.
_MOST_SHOWN, _MOST_UNDONE, _LONGEST_STROKE = 2000, 100, 10_000
_REACH = 3.2  # Of the picture around the named data sets, which need no scaling.
_FLOAT32 = np.dtype(np.float32)
Scale = tuple[Any, Any]  # Mean and spread, as plain numbers or lists.


@dataclass(frozen=True)
class PointSet:
    """`corners` are the picture's lower left and upper right. `span` is the least range of its colour scale.

    `by_pen` marks the points that were drawn. `is_edited` says that a pen or an eraser has been at work.
    """

    x: Array
    y: Array
    task: str
    corners: Array
    span: tuple[float, float]
    by_pen: Array
    input_scale: Scale | None = None
    is_edited: bool = False

    @classmethod
    def named(cls, settings: Settings) -> "PointSet":
        x, y = toys.points(
            "plane" if settings.data == EMPTY else settings.data, COUNT, settings.noise, settings.seed
        )
        x, y = (x[:0], y[:0]) if settings.data == EMPTY else (x, y.astype(np.float32))
        corners = np.array([[-1, -1], [1, 1]]) * max(_REACH, 1.03 * float(np.abs(x).max(initial=0)))
        has_classes = settings.data in toys.CLASS_SETS or settings.task == CLASSIFICATION
        return cls(x, y, settings.task, corners, (0 if has_classes else -1, 1), np.zeros(len(x), bool))

    @classmethod
    def given(cls, data: Any, task: str | None) -> "PointSet":
        """With no `task`, targets that are not all whole numbers mean regression."""
        if not isinstance(data, tuple | list) or len(data) != 2:
            raise DataError("Your own points are a tuple (x, labels), or else name a data set.")
        x, y = _places(data[0], "x", MOST_POINTS), numbers(data[1], _FLOAT32, "The labels").copy()
        if y.shape not in ((len(x),), (len(x), 1)):
            raise DataError(f"There are {len(x):,} points, but the labels have shape {list(y.shape)}.")
        exact = numbers(data[0], np.dtype(np.float64), "x")
        if (
            np.abs(exact - x).max(0) > 0.05 * np.where(np.ptp(exact, axis=0) > 0, exact.std(0), np.inf)
        ).any():
            warn("These points lie too close for their size, and float32 blurs them. Subtract their mean.")
        task = task or (REGRESSION if (y % 1).any() else CLASSIFICATION)
        corners, scale = _fitted(x)
        span = float(y.min()), float(y.max())
        return cls(x, y.reshape(-1), task, corners, span, np.zeros(len(x), bool), scale)

    def with_points(self, points: Any, label: Any) -> "PointSet":
        """The picture and the scaling stay as they are, unless a new point lies outside."""
        new = _places(points, "points", MOST_POINTS)
        if len(self.x) + len(new) > MOST_POINTS:
            raise DataError(f"A data set has at most {MOST_POINTS:,} points.")
        if (labels := numbers(label, _FLOAT32, "The label")).shape not in ((), (len(new),)):
            raise DataError(f"label is one number, or one for each of the {len(new):,} points.")
        x, (low, high) = np.concatenate([self.x, new]), self.corners.astype(np.float32)
        corners, scale = (
            (self.corners, self.input_scale) if ((low <= new) & (new <= high)).all() else _fitted(x)
        )
        y = np.concatenate([self.y, np.broadcast_to(labels, len(new))])
        by_pen = np.concatenate([self.by_pen, np.ones(len(new), bool)])
        return replace(self, x=x, y=y, corners=corners, input_scale=scale, by_pen=by_pen)

    def near(self, points: Any, radius: float) -> Array:
        """A mask. `radius` is a share of the picture's side."""
        radius, places = real_number("radius", radius, below=2), self.in_picture(self.x)
        found = np.zeros(len(places), bool)
        for across, up in self.in_picture(_places(points, "points", _LONGEST_STROKE)):
            found |= (places[:, 0] - across) ** 2 + (places[:, 1] - up) ** 2 <= radius**2
        return found

    def without(self, mask: Array) -> "PointSet":
        return replace(self, x=self.x[~mask], y=self.y[~mask], by_pen=self.by_pen[~mask])

    def in_picture(self, x: Array) -> Array:
        """From 0 to 1 along each axis."""
        return np.asarray((x - self.corners[0]) / (self.corners[1] - self.corners[0]))

    def targets(self) -> Array:
        """As the task's loss takes them."""
        if self.task == REGRESSION:
            return self.y
        if (wrong := self.y[~np.isin(self.y, range(MOST_CLASSES))]).size:
            raise DataError(
                f"task is classification, so the labels must be whole numbers from 0 to {MOST_CLASSES - 1}, "
                f"and one is {wrong[0]:g}. To predict values, choose the task 'regression'. To number other "
                "classes, use np.unique(y, return_inverse=True)[1]."
            )
        return self.y.astype(np.int64)

    def value_range(self) -> tuple[float, float]:
        low, high = float(self.y.min(initial=self.span[0])), float(self.y.max(initial=self.span[1]))
        return (low, high) if low < high else (low - max(abs(low), 1), high + max(abs(low), 1))

    def output_scale(self) -> Scale | None:
        if self.task != REGRESSION:
            return None
        if self.value_range() in ((-1, 1), (0, 1)) or not len(self.y):
            return 0.0, 1.0
        return _mean_and_spread(self.y)

    def groups(self) -> list[Array]:
        """The rows of each class; or, for regression, all rows."""
        if self.task == REGRESSION:
            return [np.arange(len(self.y))]
        return [np.flatnonzero(self.y == label) for label in np.unique(self.y)]

    def shown_rows(self) -> Array:
        """A random sample that has some of every class, and the latest strokes. No class lies on top."""
        random, rows = np.random.default_rng(0), [np.flatnonzero(self.by_pen)[-_MOST_SHOWN:]]
        for group in self.groups():
            count = max(_MOST_SHOWN * len(group) // max(len(self.y), 1), 50)
            rows.append(random.permutation(group)[:count])
        return random.permutation(np.unique(np.concatenate(rows)))


def _places(given: Any, what: str, most: int) -> Array:
    x = numbers(given, _FLOAT32, what)
    x = x[None] if x.shape == (2,) and what == "points" else x
    if x.ndim != 2 or x.shape[1] != 2 or not 0 < len(x) <= most:
        raise DataError(f"{what} must be 1 to {most:,} rows of two numbers, but has shape {list(x.shape)}.")
    return x.copy()


def _fitted(x: Array) -> tuple[Array, Scale]:
    """A picture's corners around the points, and the scaling that standardizes them."""
    low, high = x.min(0).astype(float), x.max(0).astype(float)
    room = np.where(high > low, (high - low) * 0.08, np.maximum(np.abs(high), 1))
    means, spreads = zip(*map(_mean_and_spread, x.T), strict=True)
    return np.array([low - room, high + room]), (list(means), list(spreads))


def _mean_and_spread(values: Array) -> tuple[float, float]:
    """Rounded to the spread's third digit, to read well in a script."""
    mean, spread = float(values.mean(dtype=float)), float(values.std(dtype=float))
    spread = spread if np.ptp(values) else max(abs(mean), 1) / 2
    digits = 2 - int(np.floor(np.log10(spread)))
    return round(mean, digits), round(spread, digits)


class _Edit(NamedTuple):
    """`name` is the set that changed, and `before` what it held. `shown` was in the picture then."""

    name: str
    before: PointSet | None
    shown: dict[str, str]


class Sketchbook:
    """The user's own point sets by name, and the edits that can be undone."""

    def __init__(self) -> None:
        self.sets: dict[str, PointSet] = {}
        self.edits = deque[_Edit](maxlen=_MOST_UNDONE)

    @property
    def names(self) -> list[str]:
        return [*toys.DATA_SETS, EMPTY, *self.sets]

    def choose(self, settings: Settings, changes: dict[str, Any]) -> tuple[Settings, PointSet]:
        """The settings after `changes`, and their points. The data set and the task follow each other."""
        data, task = changes.get("data", settings.data), changes.get("task")
        if not isinstance(data, str):
            points = PointSet.given(data, task)
            name = self._free_name(reuse=True)
            return settings.replace(changes | {"data": name, "task": points.task}), points
        if data not in self.names:
            if data == OWN:
                raise UsageError("There are no points of your own yet. Pass data=(x, labels), or draw some.")
            raise UsageError(f"There is no data {data!r:.60}. {suggestion(data, self.names)}")
        settings = settings.replace(changes)
        if data in self.sets:
            points = replace(self.sets[data], task=task or self.sets[data].task)
            return replace(settings, task=points.task), points
        if data != EMPTY:
            usual = REGRESSION if data in toys.VALUE_SETS else CLASSIFICATION
            if "data" in changes and task is None:
                settings = replace(settings, task=usual)
            elif "data" not in changes and task not in (None, usual):
                settings = replace(settings, data="plane" if task == REGRESSION else "circle")
        return settings, PointSet.named(settings)

    def keep(self, name: str, points: PointSet) -> None:
        if name not in (*toys.DATA_SETS, EMPTY):
            self.sets[name] = points

    def name_for_edit(self, shown: str, points: PointSet) -> str:
        """A named data set stays as it is: its edited copy gets a new name."""
        return shown if shown in self.sets else self._free_name(reuse=False) if len(points.x) else EMPTY

    def note_edit(self, name: str, settings: Settings) -> None:
        """Call before `keep`, with the settings before the edit."""
        self.edits.append(_Edit(name, self.sets.get(name), {"data": settings.data, "task": settings.task}))

    def undo(self) -> dict[str, str]:
        """Returns the settings that show the points as they were."""
        name, before, shown = self.edits.pop()
        if before is None:
            self.sets.pop(name, None)
        else:
            self.sets[name] = before
        return shown

    def _free_name(self, reuse: bool) -> str:
        """With `reuse`, points that were passed in and never edited give way."""
        names = (OWN if number == 1 else f"{OWN} {number}" for number in itertools.count(1))
        return next(
            each for each in names if each not in self.sets or (reuse and not self.sets[each].is_edited)
        )
