"""The network and the session behind the Playground."""

import time
from fractions import Fraction
from typing import Any

import numpy as np
from onnx import ValueInfoProto

from ortlab import toys
from ortlab.api.callbacks import Callback
from ortlab.api.session import Session
from ortlab.apps.point_sets import COUNT, PointSet
from ortlab.apps.sandbox_settings import REGRESSION, Settings
from ortlab.apps.script import call_code, loss_code
from ortlab.base.arrays import Array
from ortlab.base.errors import DivergedError, UsageError
from ortlab.graph import modes
from ortlab.losses.base import Loss
from ortlab.losses.classification import CrossEntropy
from ortlab.losses.penalty import Penalty
from ortlab.losses.regression import MSE
from ortlab.model.runnable import inference_graph

_EPOCHS = 100_000
_FEATURE_OPS: dict[str, Any] = {"Identity": np.positive, "Mul": np.multiply, "Sin": np.sin}


class Sandbox(Callback):
    """One network on one set of points. As a callback, it holds the run to the set speed."""

    def __init__(self, settings: Settings, points: PointSet) -> None:
        self.settings, self.points, self.targets = settings, points, points.targets()
        self.is_regression = settings.task == REGRESSION
        self.held_out = np.zeros(len(points.x), bool)
        share = Fraction(min(settings.holdout, 0.9999))  # Below 1, so that the first point always trains.
        held, among = self._share = share.limit_denominator(10**5).as_integer_ratio()
        # The named sets are shuffled. Other points may come in any order, so each class is split by itself.
        for rows in [np.arange(COUNT)] if settings.data in toys.DATA_SETS else points.groups():
            self.held_out[rows] = np.arange(len(rows)) * held % among >= among - held
        outputs = 1 if self.is_regression else int(self.targets.max(initial=1)) + 1
        self.widths = [len(settings.features), *settings.widths, outputs]
        options = {
            "features": None if settings.features == Settings.features else list(settings.features),
            "input_scale": points.input_scale,
            "output_scale": points.output_scale(),
        }
        self._options: dict[str, Any] = {name: each for name, each in options.items() if each is not None}
        model = toys.mlp(self.widths, settings.activation, settings.seed, **self._options)
        self._first_loss = self._loss()
        self.session = Session(
            model, self._first_loss, settings.make_optimizer(), seed=settings.seed, threads=1
        )
        contents = model.core.contents
        self.layers = [*(f"hidden{at + 1}" for at in range(settings.layers)), "head"]
        tensors = {each.name: each for each in contents.tensors}
        self._tensors = [tensors[f"{layer}.{role}"] for layer in self.layers for role in ("weight", "bias")]
        skeleton = modes.copy_of(contents.without_floats)
        skeleton.graph.output.extend(ValueInfoProto(name=f"{layer}.output") for layer in self.layers[:-1])
        self._graph, self._due = inference_graph(skeleton, contents, threads=1), 0.0
        data, validation = ((points.x[rows], self.targets[rows]) for rows in (~self.held_out, self.held_out))
        self.data: dict[str, Any] = {"data": data, "validation": validation if self.held_out.any() else None}

    @property
    def arguments(self) -> dict[str, Any]:
        """For `session.start`."""
        return self.data | {"epochs": _EPOCHS, "batch_size": self.settings.batch_size, "callbacks": [self]}

    def require_points(self) -> None:
        if not len(self.targets):
            raise UsageError("There are no points to train on. Draw some, or choose a data set.")

    def adjust(self, changes: dict[str, Any]) -> None:
        """Takes settings that need no new network."""
        self.settings = self.settings.replace(changes)
        if changes.keys() & {"optimizer", "lr"}:
            self.session.optimizer = self.settings.make_optimizer()
        if changes.keys() & {"l1", "l2"}:
            self.session.loss = self._loss()

    def _loss(self) -> Loss | list[Loss]:
        scale, own = self._options.get("output_scale"), self.settings
        # Over the targets' variance, so that one learning rate suits any unit.
        loss = MSE(scale=float(f"{scale[1] ** -2:.3g}")) if scale else CrossEntropy()
        return [loss, Penalty(l1=own.l1, l2=own.l2)] if own.l1 or own.l2 else loss

    def on_epoch(self, session: Session) -> None:
        self._due = max(self._due + 1 / self.settings.speed, time.monotonic() - 0.1)
        while (
            (wait := self._due - time.monotonic()) > 0
            and session.core.control
            and not session.core.control.stopping()
        ):
            time.sleep(min(wait, 0.02))

    # What follows does not wait for a step, so during a run it may mix two updates.

    def weights(self) -> Array:
        """Each layer's matrix and then its bias, in one row."""
        return np.concatenate([each.array.ravel() for each in self._tensors])

    def scores(self) -> dict[str, float]:
        """The accuracy, or the root of the mean squared error, of the present weights."""
        if not len(self.targets):
            return {}
        output = next(iter(self._graph.run({"x": self.points.x}).values())).astype(float)
        each = (output[:, 0] - self.targets) ** 2 if self.is_regression else output.argmax(1) == self.targets
        each = np.where(np.isfinite(output).all(1), each, np.nan)
        parts = {"training": each[~self.held_out], "held-out": each[self.held_out]}
        power = 0.5 if self.is_regression else 1
        return {name: float(part.mean() ** power) for name, part in parts.items() if part.size}

    def has_diverged(self, scores: dict[str, float]) -> bool:
        """A step that fails is not applied, so the scores alone may look well."""
        control = self.session.core.control
        failed = isinstance(control and control.error, DivergedError)
        return failed or not np.isfinite(list(scores.values())).all()

    def maps(self, side: int) -> list[Array]:
        """The answers, and each hidden layer's output, on a grid with its top row first.

        An answer is each class's probability; or the value, from 0 to 1 along the colour scale.
        """
        output, *hidden = self._graph.run({"x": self._grid(side).astype(np.float32)}).values()
        output = np.nan_to_num(output).astype(float)
        if self.is_regression:
            return [self.on_colour_scale(output), *hidden]
        chances = np.exp(output - output.max(1, keepdims=True))
        return [chances / chances.sum(1, keepdims=True), *hidden]

    def feature_maps(self, side: int) -> Array:
        """A row for every feature, also for those that are off."""
        mean, spread = self.points.input_scale or (0, 1)
        columns = ((self._grid(side) - mean) / spread).T
        return np.array([_FEATURE_OPS[op](*columns[axes]) for op, axes in toys.FEATURES.values()])

    def on_colour_scale(self, values: Array) -> Array:
        low, high = self.points.value_range()
        return np.asarray(np.clip((values.astype(float) - low) / (high - low), 0, 1))

    def _grid(self, side: int) -> Array:
        (left, bottom), (right, top) = self.points.corners
        middles = (np.arange(side) + 0.5) / side
        columns = np.meshgrid(left + (right - left) * middles, top - (top - bottom) * middles)
        return np.stack(columns, -1).reshape(-1, 2)

    def setup_code(self, most_points: int | None = None) -> list[str]:
        """With `most_points`, a longer list of points is cut short, in a way that does not run."""
        own, (held, among) = self.settings, self._share
        if own.data in toys.DATA_SETS:
            rule = f"% {among} == {among - 1}" if held == 1 else f"* {held} % {among} >= {among - held}"
            lines = [
                f"x, y = ortlab.toys.points({own.data!r}, {COUNT}, noise={own.noise}, seed={own.seed})",
                f"held_out = np.arange(len(x)) {rule}",
            ]
        else:
            kind = "float32" if self.is_regression else "int64"
            lines = [
                "# Each point is x1, x2, its target, and 1 if it is held out.",
                'listed = """',
                *self._listing(most_points),
                '"""',
                "points = np.array(listed.split(), np.float32).reshape(-1, 4)",
                f"x, y, held_out = points[:, :2], points[:, 2].astype(np.{kind}), points[:, 3] == 1",
            ]
        validation = "(x[held_out], y[held_out])" if self.held_out.any() else "None"
        model = call_code(
            "ortlab.toys.mlp", str(self.widths), repr(own.activation), seed=own.seed, **self._options
        )
        loss = "" if self._first_loss == CrossEntropy() else f"{loss_code(self._first_loss)}, "
        return [
            "import numpy as np",
            "import ortlab",
            "",
            *lines,
            f"data, validation = (x[~held_out], y[~held_out]), {validation}",
            f"model = {model}",
            f"session = ortlab.Session(model, {loss}seed={own.seed}, threads=1)",
        ]

    def _listing(self, most: int | None) -> list[str]:
        count = len(self.targets)
        rows = slice(None) if most is None or count <= most else slice(12)
        columns = (*self.points.x[rows].T, self.targets[rows], self.held_out[rows].astype(int))
        points = list(map(" ".join, zip(*(each.astype(str).tolist() for each in columns), strict=True)))
        lines = ["    ".join(points[at : at + 4]) for at in range(0, len(points), 4)]
        return lines + [f"and {count - len(points):,} more: Copy and Download give them all"] * (
            len(points) < count
        )
