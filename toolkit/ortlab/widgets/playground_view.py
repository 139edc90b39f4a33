"""The Playground's settings, its network and its picture. Each click is a call of the controller."""

import dataclasses
import time
from typing import Any

import numpy as np
import traitlets

from ortlab import toys
from ortlab.apps import sandbox_settings
from ortlab.apps.playground import PlaygroundController
from ortlab.apps.sandbox import Sandbox
from ortlab.apps.sandbox_settings import SETUPS
from ortlab.drawing.sandbox_figure import CLASS_COLOURS
from ortlab.widgets.playground_fields import FIELDS, with_label
from ortlab.widgets.throttle import Throttle
from ortlab.widgets.tickets import Answering
from ortlab.widgets.view import script, style

_SURFACE, _NEURON = 72, 24  # Pixels a side.


class PlaygroundView(Answering):
    _esm = script(
        "chart",
        "tickets",
        *(f"playground_{part}" for part in ("maps", "form", "network", "plane")),
        "playground",
    )
    _css = style("playground")
    form: Any = traitlets.Dict().tag(sync=True)
    points: Any = traitlets.Dict().tag(sync=True)
    frame: Any = traitlets.Dict().tag(sync=True)

    def __init__(self, controller: PlaygroundController, hidden: list[str]) -> None:
        self._controller, self._sandbox, self._hidden = controller, controller.sandbox, hidden
        self._throttle = Throttle(self._refresh, interval=0.1, later=0.1)
        self._scores: dict[str, float] = {}
        self._scores_due, self._lesson, self._lesson_data = 0.0, "", ""
        super().__init__()
        self.follow(self._sandbox)

    def follow(self, box: Sandbox) -> None:
        is_new = box is not self._sandbox or not self.points
        with self._switching():
            self._sandbox, self._sources = box, [box.session.core.events, box.session.model.core.events]
        with self.hold_sync():
            if is_new:
                self.points, self._scores_due = _points(box), 0.0
            self._changed("optimizer")

    def _follows_a_run(self) -> bool:
        return self._sandbox.session.status == "running"

    def _attach(self) -> None:
        super()._attach()
        self._undo.append(self._throttle.cancel)

    def _changed(self, kind: str) -> None:
        if kind == "optimizer":
            self.form = self._form()
        (self._throttle.now if kind in ("optimizer", "status", "reset") else self._throttle.request)()

    def _form(self) -> dict[str, Any]:
        if name := self._controller.setup:  # It stays while the reader tries what it suggests.
            self._lesson = SETUPS[name].lesson
        elif self._sandbox.settings.data != self._lesson_data:
            self._lesson = ""
        self._lesson_data = self._sandbox.settings.data
        settings, optimizer = self._sandbox.settings, self._sandbox.session.optimizer
        values = dataclasses.asdict(settings) | {
            "setup": self._controller.setup,
            "optimizer": type(optimizer).__name__,
            "lr": optimizer.lr if isinstance(optimizer.lr, float) else "",
            "width": ", ".join(map(str, np.atleast_1d(settings.width))),
        }
        return {
            "groups": [[[name, *words] for name, words in group.items()] for group in FIELDS],
            "values": values,
            "choices": sandbox_settings.CHOICES
            | {"data": self._controller.book.names, "setup": list(SETUPS)},
            "features": list(toys.FEATURES),
            "limits": {"layers": sandbox_settings.MOST_LAYERS, "width": sandbox_settings.MOST_WIDTH},
            "lesson": self._lesson,
            "has_noise": settings.data in toys.DATA_SETS,
            "can_undo": bool(self._controller.book.edits),
            "hidden": self._hidden,
            "colours": CLASS_COLOURS,
        }

    def _refresh(self) -> None:
        box, every, began = self._sandbox, _SURFACE // _NEURON, time.monotonic()
        if began >= self._scores_due or box.session.status != "running":
            self._scores = box.scores()
            self._scores_due = began + 20 * (time.monotonic() - began)  # Many points must not slow the run.
        answers, *hidden = box.maps(_SURFACE)
        grids = [
            layer.reshape(_SURFACE, _SURFACE, -1)[1::every, 1::every].reshape(_NEURON**2, -1).T
            for layer in hidden
        ]
        maps = np.nan_to_num(np.concatenate([box.feature_maps(_NEURON), *grids]), posinf=0, neginf=0)
        reaches = np.maximum(np.abs(maps).max(1, keepdims=True), 1)  # A neuron that stays small stays pale.
        diverged = box.has_diverged(self._scores)
        self.frame = {
            "sides": [_SURFACE, _NEURON],
            "widths": box.widths,
            "layers": box.layers,
            "features": box.settings.features,
            "chances": np.round(answers * 255).astype(np.uint8).tobytes(),
            "neurons": np.round(127 * maps / reaches).astype(np.int8).tobytes(),
            "reaches": reaches[:, 0].tolist(),
            "weights": box.weights().tobytes(),
            "scores": {} if diverged else self._scores,
            "diverged": diverged,
        }

    def _explained(self, error: BaseException) -> str:
        return with_label(super()._explained(error))

    def _on_set(self, name: str, text: str) -> None:
        self._controller.set({name: sandbox_settings.from_text(name, text)})

    def _on_feature(self, name: str) -> None:
        self._controller.set({"features": sorted({*self._sandbox.settings.features} ^ {name})})

    def _on_widen(self, layer: int, by: int) -> None:
        widths = self._sandbox.settings.widths
        self._controller.set({"width": [width + by * (at == layer) for at, width in enumerate(widths)]})

    def _on_draw(self, places: list[list[float]], label: float) -> None:
        self._controller.draw(self._controller.in_units(places), label)

    def _on_erase(self, places: list[list[float]], radius: float) -> None:
        self._controller.erase(self._controller.in_units(places), radius)

    def _on_undo(self) -> None:
        self._controller.undo()

    def _on_clear(self) -> None:
        self._controller.clear()

    def _on_export(self) -> None:
        self.send({"export": "playground.onnx"}, [self._controller.onnx_file()])


def _points(box: Sandbox) -> dict[str, Any]:
    points, rows = box.points, box.points.shown_rows()
    shades = box.on_colour_scale(points.y) if box.is_regression else points.y
    return {
        "rows": np.column_stack([points.in_picture(points.x), shades, box.held_out])[rows]
        .astype(np.float32)
        .tobytes(),
        "count": len(points.x),
        "corners": points.corners.tolist(),
        "range": points.value_range() if box.is_regression else None,
    }
