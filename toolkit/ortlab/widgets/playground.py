"""A small network on points in the plane, with every setting a click away."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any, ClassVar

import traitlets

from ortlab.api.session import Session
from ortlab.apps.playground import PlaygroundController
from ortlab.apps.sandbox import Sandbox
from ortlab.base.files import PathLike
from ortlab.base.typing import Array, ArrayLike, Setting
from ortlab.drawing import figures
from ortlab.drawing.sandbox_figure import sandbox_figure
from ortlab.widgets.host import Host
from ortlab.widgets.playground_fields import hidden_controls
from ortlab.widgets.playground_parts import PlaygroundCode, PlaygroundControls, PlaygroundCurves
from ortlab.widgets.playground_view import PlaygroundView
from ortlab.widgets.view import script


class Playground(Host):
    """A small network that learns points in the plane while you watch. You can draw the points yourself.

    Args:
        data: "circle", the default, "xor", "blobs", "moons" or "spiral"; "plane" or "bumps", for regression;
            "empty", to draw on; or your own `(x, y)`, with two columns in any units, and classes from 0 to
            5 or values.
        hide: Controls to leave out: any setting's name; "settings", for all of those; or "draw", "neurons",
            "curves" or "export".
        settings: Any that `set` takes, such as `setup`, `layers`, `width`, `features` and `lr`.

    Attributes:
        error: The message that the widget shows after a click has failed, or nothing.

    Example:
        >>> playground = ortlab.widgets.Playground("blobs", layers=1, width=4, hide=["seed"])
        >>> playground.train(epochs=5).scores["held-out"] > 0.9
        True
    """

    _esm = script("playground_host")
    _kinds: ClassVar = {
        "controls": PlaygroundControls,
        "view": PlaygroundView,
        "curves": PlaygroundCurves,
        "code": PlaygroundCode,
    }
    _shows_code = traitlets.Bool().tag(sync=True)

    def __init__(
        self,
        data: str | tuple[ArrayLike, ArrayLike] | None = None,
        *,
        hide: Iterable[str] | str = (),
        **settings: Setting,
    ) -> None:
        hidden = hidden_controls(hide)
        self._controller = PlaygroundController(settings if data is None else {"data": data, **settings})
        box = self._sandbox
        self._code, self._controls = PlaygroundCode(box), PlaygroundControls(box)
        self._view = PlaygroundView(self._controller, hidden)
        self._curves = {} if "curves" in hidden else {"curves": PlaygroundCurves(box.session)}
        super().__init__()
        self._shows_code = "export" not in hidden
        self._set_parts({"controls": self._controls, "view": self._view, "code": self._code, **self._curves})
        self._controller.events.subscribe(self._follow)

    @property
    def _sandbox(self) -> Sandbox:
        return self._controller.sandbox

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
                `setup` names ready-made settings that show one thing: "overfitting", "too small",
                "rate too high", "rate too low", "no activation" or "good features".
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
        self._controller.set(changes)
        return self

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
        self._controller.draw(points, label)
        return self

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
        self._controller.erase(points, radius)
        return self

    def clear(self) -> Playground:
        """Remove all points from the picture. `undo` brings them back.

        Returns:
            The playground.

        Example:
            >>> len(ortlab.widgets.Playground("moons").clear().points[0])
            0
        """
        self._controller.clear()
        return self

    def undo(self) -> Playground:
        """Take back the last `draw`, `erase` or `clear`, if there is one. The last 100 are remembered.

        Returns:
            The playground.

        Example:
            >>> len(ortlab.widgets.Playground("moons").clear().undo().points[0])
            500
        """
        self._controller.undo()
        return self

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
        self._controller.train(epochs)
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
        if hasattr(self, "_controller"):
            self.session.stop()
        super().close()

    def _follow(self, kind: str) -> None:
        """The parts stay on the page, and follow the new session."""
        box = self._sandbox
        self._view.follow(box)
        if kind == "network":
            for part in (self._code, self._controls, *self._curves.values()):
                part.follow(box)
            if self._controller.was_running and len(box.targets):
                self.start()

    def _on_code(self, is_open: bool) -> None:
        self._code.show(is_open)

    def _still(self) -> dict[str, Any]:
        return {"image/png": figures.png_of(sandbox_figure(self._sandbox))}
