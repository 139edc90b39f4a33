"""A small network on points in the plane, with every setting a click away."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import ipywidgets
import numpy as np

from ortlab import files
from ortlab.drawing import figures
from ortlab.errors import UsageError, suggestion
from ortlab.experiments import sandbox
from ortlab.experiments.sandbox import OWN, Sandbox, Settings
from ortlab.graph.signature import Array
from ortlab.training.session import Session
from ortlab.widgets.code_view import CodeView
from ortlab.widgets.loss_plot import LossPlot
from ortlab.widgets.panel import Panel
from ortlab.widgets.playground_view import PlaygroundView
from ortlab.widgets.run_controls import RunControls

_HIDEABLE = (*sandbox.NAMES, "draw", "neurons", "curves", "export")


class Playground(Panel):
    """`data` is "circle", "xor", "blobs", "moons", "spiral", or your own `(x, labels)`.

    The other settings are `noise`, `layers`, `width`, `activation`, `optimizer`, `lr`, `batch_size`, `seed`
    and `speed`. `hide` names any of them, or "draw", "neurons", "curves" or "export".
    """

    def __init__(self, data: Any = "circle", *, hide: Iterable[str] | str = (), **settings: Any) -> None:
        self._hidden = [hide] if isinstance(hide, str) else list(hide)
        for name in set(self._hidden).difference(_HIDEABLE):
            raise UsageError(f"There is no control {name!r} to hide. {suggestion(str(name), _HIDEABLE)}")
        self._own: tuple[Array, Array] | None = None
        self._sandbox = self._build(Settings(), {"data": data, **settings})
        self._view = PlaygroundView(self.set, self._add_points, self._hidden)
        super().__init__()
        self.add_class("ortlab-workbench")
        self._arrange()

    @property
    def session(self) -> Session:
        """A new one for each network and data set."""
        return self._sandbox.session

    @property
    def settings(self) -> dict[str, Any]:
        return dataclasses.asdict(self._sandbox.settings)

    @property
    def code(self) -> str:
        """A script that makes this data and this network, and trains it as it was trained here."""
        return self._code.code

    def set(self, **changes: Any) -> "Playground":
        """All but `optimizer`, `lr` and `speed` make a new network, which runs if the old one did."""
        old = self._sandbox
        if sandbox.LIVE.issuperset(changes):
            old.settings = old.settings.replace(changes)
            if changes.keys() - {"speed"}:
                old.session.optimizer = old.settings.make_optimizer()
            self._view.follow(old, self._own is not None)
            return self
        new, running = self._build(old.settings, changes), old.session.status == "running"
        old.session.stop()
        self._sandbox = new
        self._arrange()
        return self.start() if running else self

    def start(self) -> "Playground":
        """As the Start button. `session` has the other controls."""
        self._controls.start()
        return self

    def train(self, epochs: int) -> "Playground":
        """Train at full speed, and return when done."""
        data, validation, size = (self._arguments[name] for name in ("data", "validation", "batch_size"))
        self.session.fit(data, validation, epochs, size, progress=False)
        return self

    def save(self, path: files.PathLike) -> None:
        """Write the network as an ONNX file."""
        self.session.model.save(path)

    def _build(self, settings: Settings, changes: dict[str, Any]) -> Sandbox:
        own = self._own
        if not isinstance(changes.get("data", ""), str):
            own, changes = sandbox.own_points(changes["data"]), changes | {"data": OWN}
        made = Sandbox(settings.replace(changes), own)
        self._own = own
        return made

    def _add_points(self, places: list[list[float]], label: int) -> None:
        """They join those shown, and the frame stays as it is."""
        old = self._sandbox
        x, labels = np.concatenate([old.x, places]), np.append(old.labels, [label] * len(places))
        self.set(data=(x, labels))
        self._sandbox.corners = old.corners
        self._view.follow(self._sandbox, True)

    def _arrange(self) -> None:
        box = self._sandbox
        self._arguments = box.arguments
        named = {name: self._arguments[name] for name in ("data", "validation")}
        self._code = CodeView(box.session, named, box.setup_code())
        self._controls = RunControls(box.session, self._arguments, endless=True)
        self._view.follow(box, self._own is not None)
        curves = [] if "curves" in self._hidden else [LossPlot(box.session)]
        code = ipywidgets.Accordion([self._code], titles=["Code"]).add_class("ortlab-tabs")
        code.layout.display = "none" if "export" in self._hidden else None
        self._replace_children([self._controls, self._view, *curves, code])

    def _still(self) -> dict[str, Any]:
        return {"image/png": figures.png_of(figures.sandbox_figure(self._sandbox))}

    def close(self) -> None:
        """Also stops the run, which has no end of its own."""
        if hasattr(self, "_sandbox"):
            self.session.stop()
        super().close()
