"""What the Playground does: its settings, its points and its network, with no widget."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from ortlab.apps.point_sets import PointSet, Sketchbook
from ortlab.apps.sandbox import Sandbox
from ortlab.apps.sandbox_settings import LIVE, SETUPS, Settings
from ortlab.base.errors import UsageError, suggestion
from ortlab.base.events import Events
from ortlab.base.typing import Array, ArrayLike
from ortlab.finetuning import surgery
from ortlab.graph import writing


class PlaygroundController:
    """Announces "settings" for a change that the network outlives, and "network" for a new `sandbox`."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.events, self.book = Events(), Sketchbook()
        self.was_running = False  # Whether the network before this one was.
        self.sandbox = Sandbox(*self.book.choose(Settings(), _with_setup(settings)))
        self.book.keep(self.sandbox.settings.data, self.sandbox.points)

    @property
    def setup(self) -> str:
        """The named set-up that the settings equal, or nothing."""
        own = dataclasses.replace(self.sandbox.settings, speed=Settings.speed)
        return next((name for name, each in SETUPS.items() if Settings(**each.settings) == own), "")

    def set(self, changes: Mapping[str, Any]) -> None:
        if LIVE.issuperset(changes := _with_setup(changes)):
            self.sandbox.adjust(changes)
            self.events.emit("settings")
        else:
            self._switch_to(Sandbox(*self.book.choose(self.sandbox.settings, changes)))

    def draw(self, points: ArrayLike, label: ArrayLike) -> None:
        self._edit(self.sandbox.points.with_points(points, label))

    def erase(self, points: ArrayLike, radius: float) -> None:
        self._remove(self.sandbox.points.near(points, radius))

    def clear(self) -> None:
        self._remove(np.ones(len(self.sandbox.targets), bool))

    def undo(self) -> None:
        if self.book.edits:
            self.set(self.book.undo())

    def train(self, epochs: int) -> None:
        box = self.sandbox
        box.require_points()
        box.session.fit(**box.data, epochs=epochs, batch_size=box.settings.batch_size, progress=False)

    def onnx_file(self) -> bytes:
        state = self.sandbox.session.model.core
        with state.lock:
            return bytes(writing.filled(*surgery.for_saving(state)).SerializeToString())

    def in_units(self, places: list[list[float]]) -> Array:
        """From shares of the picture's sides. Rounded to less than a pixel, to read well in the script."""
        low, high = self.sandbox.points.corners
        unit = 10 ** np.floor(np.log10(high - low) - 3)
        return np.asarray(np.clip(np.round((low + np.array(places) * (high - low)) / unit) * unit, low, high))

    def _remove(self, mask: Array) -> None:
        if mask.any():
            self._edit(self.sandbox.points.without(mask))

    def _edit(self, points: PointSet) -> None:
        before = self.sandbox.settings
        name = self.book.name_for_edit(before.data, points)
        box = Sandbox(before.replace({"data": name}), dataclasses.replace(points, is_edited=True))
        self.book.note_edit(name, before)
        self._switch_to(box)

    def _switch_to(self, box: Sandbox) -> None:
        self.was_running = self.sandbox.session.status == "running"
        self.sandbox.session.stop()
        self.sandbox = box
        self.book.keep(box.settings.data, box.points)
        self.events.emit("network")


def _with_setup(changes: Mapping[str, Any]) -> dict[str, Any]:
    """A set-up decides every setting but the speed. Those that are given with it win."""
    own = dict(changes)
    if (name := own.pop("setup", None)) is None:
        return own
    if (setup := SETUPS.get(str(name).casefold())) is None:
        raise UsageError(f"There is no setup {name!r:.60}. {suggestion(str(name), SETUPS)}")
    settings = dataclasses.asdict(Settings(**setup.settings))
    del settings["speed"]
    if "data" in own:
        del settings["task"]  # It follows the data.
    if isinstance(own.get("width"), list | tuple):
        del settings["layers"]
    return settings | own
