"""The Playground's settings, its neurons and its decision surface."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import traitlets

from ortlab.drawing.figures import CLASS_COLOURS
from ortlab.experiments import sandbox
from ortlab.finetuning import adapters
from ortlab.graph import modes, writing
from ortlab.graph.signature import Array
from ortlab.widgets.throttle import Throttle
from ortlab.widgets.view import View, script, style

_SURFACE, _NEURON, _MOST_DRAWN = 72, 24, 2000  # Pixels a side, and points.


class PlaygroundView(View):
    _esm = script("playground_maps", "playground")
    _css = style("playground")
    form: Any = traitlets.Dict().tag(sync=True)
    points: Any = traitlets.Dict().tag(sync=True)
    frame: Any = traitlets.Dict().tag(sync=True)

    def __init__(self, change: Callable[..., object], draw: Callable[..., object], hidden: list[str]) -> None:
        self._change, self._draw, self._hidden = change, draw, hidden
        self._throttle = Throttle(self._refresh, interval=0.1, later=0.1)
        super().__init__()

    def follow(self, box: sandbox.Sandbox, has_own_points: bool) -> None:
        self._detach()
        self._has_own_points = has_own_points
        self._sandbox, self._sources = box, [box.session.core.events, box.session.model.core.events]
        (low, high), rows = box.corners, slice(None, None, -(-len(box.x) // _MOST_DRAWN))
        places = np.column_stack([(box.x - low) / (high - low), box.labels, box.held_out])[rows]
        self._attach()
        with self.hold_sync():
            self.points = {"rows": places.astype(np.float32).tobytes(), "corners": box.corners.tolist()}
            self._changed("optimizer")

    def _follows_a_run(self) -> bool:
        return hasattr(self, "_sandbox") and self._sandbox.session.status == "running"

    def _attach(self) -> None:
        super()._attach()
        self._undo.append(self._throttle.cancel)

    def _changed(self, kind: str) -> None:
        if kind == "optimizer":
            box, optimizer = self._sandbox, self._sandbox.session.optimizer
            own = [sandbox.OWN] * self._has_own_points
            rate = "" if callable(optimizer.lr) else optimizer.lr
            self.form = {
                "values": dataclasses.asdict(box.settings)
                | {"optimizer": type(optimizer).__name__, "lr": rate},
                "choices": sandbox.CHOICES | {"data": sandbox.CHOICES["data"] + own},
                "limits": {"layers": sandbox.MOST_LAYERS, "width": sandbox.MOST_WIDTH},
                "hidden": self._hidden,
                "colours": CLASS_COLOURS,
            }
        (self._throttle.now if kind in ("optimizer", "status", "reset") else self._throttle.request)()

    def _refresh(self) -> None:
        box = self._sandbox
        (chances, *hidden), every = box.maps(_SURFACE), _SURFACE // _NEURON
        grids = (
            layer.reshape(_SURFACE, _SURFACE, -1)[1::every, 1::every].reshape(_NEURON**2, -1).T
            for layer in hidden
        )
        last = box.session.history.epochs[-1:] or [{}]
        self.frame = {
            "sides": [_SURFACE, _NEURON],
            "widths": box.widths,
            "chances": np.round(chances * 255).astype(np.uint8).tobytes(),
            "neurons": b"".join(map(_as_bytes, grids)),
            "weights": b"".join(
                each.array.tobytes()
                for each in box.session.model.core.contents.tensors
                if each.name.endswith("weight")
            ),
            "accuracy": last[0].get("val_accuracy"),
        }

    def _on_set(self, name: str, value: Any) -> None:
        self._change(**{name: value})

    def _on_draw(self, places: list[list[float]], label: int) -> None:
        low, high = self._sandbox.corners
        self._draw(np.round(low + np.array(places) * (high - low), 6).tolist(), label)

    def _on_export(self) -> None:
        model = self._sandbox.session.model
        with model.core.lock:
            skeleton, tensors = adapters.merged(model.core.contents)
            content = writing.filled(modes.for_inference(skeleton), tensors).SerializeToString()
        self.send({"export": "playground.onnx"}, [content])


def _as_bytes(neurons: Array) -> bytes:
    """Each row from -127 to 127. One that stays small stays pale."""
    neurons = np.nan_to_num(neurons)
    return (
        np.round(127 * (neurons / np.maximum(np.abs(neurons).max(1, keepdims=True), 1)))
        .astype(np.int8)
        .tobytes()
    )
