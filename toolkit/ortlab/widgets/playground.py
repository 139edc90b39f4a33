"""A small network on points in the plane, with every setting a click away."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np

from ortlab.api.session import Session
from ortlab.apps.point_sets import PointSet, Sketchbook
from ortlab.apps.sandbox import Sandbox
from ortlab.apps.sandbox_settings import LIVE, NAMES, Settings
from ortlab.base.errors import UsageError, suggestion
from ortlab.base.files import PathLike
from ortlab.base.typing import Array, ArrayLike, Setting
from ortlab.drawing import figures
from ortlab.drawing.sandbox_figure import sandbox_figure
from ortlab.widgets.panel import Panel
from ortlab.widgets.playground_parts import PlaygroundCode, PlaygroundControls, PlaygroundCurves
from ortlab.widgets.playground_view import PlaygroundView

_HIDEABLE = (*NAMES, "settings", "draw", "neurons", "curves", "export")


class Playground(Panel):
    """A small network that learns points in the plane while you watch. You can draw the points yourself.

    Args:
        data: "circle", "xor", "blobs", "moons" or "spiral"; "plane" or "bumps", for regression; "empty", to
            draw on; or your own `(x, y)`, with two columns in any units, and classes from 0 to 5 or values.
        hide: Controls to leave out: any setting's name; "settings", for all of those; or "draw", "neurons",
            "curves" or "export".
        settings: Any that `set` takes, such as `layers`, `width`, `features` and `lr`.

    Example:
        >>> playground = ortlab.widgets.Playground("blobs", layers=1, width=4, hide=["seed"])
        >>> playground.train(epochs=5).scores["held-out"] > 0.9
        True
    """

    def __init__(
        self,
        data: str | tuple[ArrayLike, ArrayLike] = "circle",
        *,
        hide: Iterable[str] | str = (),
        **settings: Setting,
    ) -> None:
        hidden = list(hide) if isinstance(hide, Iterable) and not isinstance(hide, str) else [str(hide)]
        for name in set(hidden).difference(_HIDEABLE):
            raise UsageError(f"There is no control {name!r} to hide. {suggestion(str(name), _HIDEABLE)}")
        hidden += NAMES if "settings" in hidden else []
        self._book = Sketchbook()
        box = self._sandbox = Sandbox(*self._book.choose(Settings(), {"data": data, **settings}))
        self._book.keep(box.settings.data, box.points)
        self._code, self._controls = PlaygroundCode(box), PlaygroundControls(box)
        self._view = PlaygroundView(self, box, self._book, hidden)
        self._curves = [] if "curves" in hidden else [PlaygroundCurves(box.session)]
        super().__init__([self._controls, self._view, *self._curves, self._code.folded("export" in hidden)])
        self.add_class("ortlab-workbench")

    @property
    def session(self) -> Session:
        """The session that trains the network. There is a new one for each network and data set."""
        return self._sandbox.session

    @property
    def settings(self) -> dict[str, Setting]:
        """The present settings, by the names that `set` takes."""
        return dataclasses.asdict(self._sandbox.settings)

    @property
    def points(self) -> tuple[Array, Array]:
        """A copy of all points and their targets, as `(x, y)`. The held-out ones are among them."""
        return self._sandbox.points.x.copy(), self._sandbox.targets.copy()

    @property
    def scores(self) -> dict[str, float]:
        """The accuracy on the "training" and "held-out" points; for regression, the RMS error."""
        with self.session.model.core.lock:
            return self._sandbox.scores()

    @property
    def code(self) -> str:
        """A script that makes this data and this network, and trains it as it was trained here."""
        return self._code.code

    def set(self, **changes: Setting) -> Playground:
        """Change settings. A refused value changes nothing.

        `optimizer`, `lr`, `l1`, `l2` and `speed` apply to the network as it trains. Any other makes a new
        network, which runs if the old one did.

        Args:
            changes: Any of these, shown with their defaults.
                `data="circle"` is as for `Playground`, or the name of a drawing, such as "own".
                `task="classification"` may be "regression"; it follows `data` unless both are given.
                `noise=0.05` moves the points of a named data set.
                `holdout=0.2` is the share of points that the network does not train on.
                `seed=0` decides the points, the first weights and the order of the batches.
                `features=["x1", "x2"]` may also hold "x1^2", "x2^2", "x1*x2", "sin(x1)" and "sin(x2)".
                `layers=2` is the number of hidden layers, from 0 to 6.
                `width=6` is each layer's neurons, from 1 to 16, or a list with one number for each layer.
                `activation="tanh"` may be "relu", "sigmoid", "gelu" or "linear".
                `optimizer="Adam"` names a class in `ortlab.optim`, and `lr=0.01` is its learning rate.
                `batch_size=32` is the points of one step.
                `l1=0` and `l2=0` are those of `ortlab.losses.Penalty`.
                `speed=30` is the most epochs a second after Start.

        Returns:
            The playground.

        Example:
            >>> ortlab.widgets.Playground().set(width=[8, 4, 2], lr=0.03).settings["layers"]
            3
        """
        if LIVE.issuperset(changes):
            self._sandbox.adjust(changes)
            self._view.follow(self._sandbox)
            return self
        return self._show(Sandbox(*self._book.choose(self._sandbox.settings, changes)))

    def draw(self, points: ArrayLike, label: ArrayLike) -> Playground:
        """Add points, as one stroke of a pen does. The network starts anew.

        A named data set stays as it is. Its copy with your points is called "own", the next "own 2".

        Args:
            points: Rows of two numbers, in the units of the axes.
            label: Their class from 0 to 5, or their value for regression; or one for each point.

        Returns:
            The playground.

        Example:
            >>> ortlab.widgets.Playground("empty").draw([[0, 1], [0, 2]], 0).draw([[2, 0]], 1).points[1]
            array([0, 0, 1])
        """
        return self._edit(self._sandbox.points.with_points(points, label))

    def erase(self, points: ArrayLike, radius: float = 0.05) -> Playground:
        """Remove the points near these places, as one stroke of the eraser does.

        Args:
            points: Rows of two numbers, in the units of the axes.
            radius: How near, as a share of the picture's side.

        Returns:
            The playground.

        Example:
            >>> ortlab.widgets.Playground("empty").draw([[0, 0], [2, 2]], 0).erase([[0.1, 0]]).points[0]
            array([[2., 2.]], dtype=float32)
        """
        return self._remove(self._sandbox.points.near(points, radius))

    def clear(self) -> Playground:
        """Remove all points from the picture. `undo` brings them back.

        Returns:
            The playground.

        Example:
            >>> len(ortlab.widgets.Playground("moons").clear().points[0])
            0
        """
        return self._remove(np.ones(len(self._sandbox.targets), bool))

    def undo(self) -> Playground:
        """Take back the last `draw`, `erase` or `clear`, if there is one. The last 100 are remembered.

        Returns:
            The playground.

        Example:
            >>> len(ortlab.widgets.Playground("moons").clear().undo().points[0])
            500
        """
        return self.set(**self._book.undo()) if self._book.edits else self

    def start(self) -> Playground:
        """Train in the background, as the Start button does. `session` has `pause`, `stop` and `reset`.

        Returns:
            The playground.

        Example:
            >>> playground = ortlab.widgets.Playground().start()
            >>> playground.session.stop()
        """
        self._controls.start()
        return self

    def train(self, epochs: int) -> Playground:
        """Train at full speed, and return when done.

        Args:
            epochs: How many more passes to make over the points.

        Returns:
            The playground.

        Example:
            >>> len(ortlab.widgets.Playground().train(3).session.history.epochs)
            3
        """
        box = self._sandbox
        box.require_points()
        box.session.fit(**box.data, epochs=epochs, batch_size=box.settings.batch_size, progress=False)
        return self

    def save(self, path: PathLike) -> None:
        """Write the network as an ONNX file. It takes points in the units of the axes.

        Args:
            path: The file to write.

        Example:
            >>> ortlab.widgets.Playground().save("network.onnx")
        """
        self.session.model.save(path)

    def close(self) -> None:
        """Remove the playground from the page, and stop its run, which has no end of its own.

        Example:
            >>> ortlab.widgets.Playground().start().close()
        """
        if hasattr(self, "_sandbox"):
            self.session.stop()
        super().close()

    def _remove(self, mask: Array) -> Playground:
        return self._edit(self._sandbox.points.without(mask)) if mask.any() else self

    def _edit(self, points: PointSet) -> Playground:
        before = self._sandbox.settings
        name = self._book.name_for_edit(before.data, points)
        box = Sandbox(before.replace({"data": name}), dataclasses.replace(points, is_edited=True))
        self._book.note_edit(name, before)
        return self._show(box)

    def _show(self, box: Sandbox) -> Playground:
        """The parts stay on the page, and follow the new session."""
        was_running = self.session.status == "running"
        self.session.stop()
        self._sandbox = box
        self._book.keep(box.settings.data, box.points)
        for part in (self._code, self._controls, self._view, *self._curves):
            part.follow(box)
        return self.start() if was_running and len(box.targets) else self

    def _still(self) -> dict[str, Any]:
        return {"image/png": figures.png_of(sandbox_figure(self._sandbox))}
