"""A model's graph, with a tick on everything that can learn."""

from typing import Any

import traitlets

from ortlab.drawing import graph_picture, summary
from ortlab.model.model import Model
from ortlab.widgets.view import STYLE, View, expect, script


class GraphView(View):
    """Click a tick to freeze or unfreeze, and a scope to open or close it."""

    _esm = script("graph_view")
    _css = STYLE + graph_picture.STYLE
    svg = traitlets.Unicode().tag(sync=True)

    def __init__(self, model: Model) -> None:
        self._picture = graph_picture.GraphPicture(expect(model, Model, "GraphView"))
        super().__init__(self._picture.model._events)
        self._changed("trainable")

    def _changed(self, kind: str) -> None:
        if kind == "trainable":
            self.svg = self._picture.svg()

    def _on_open(self, key: int) -> None:
        self._picture.opened ^= {key}
        self.svg = self._picture.svg()

    def _on_toggle(self, key: int) -> None:
        model, item = self._picture.model, self._picture.outline.items[key]
        able = [name for name in item.weights if name not in model.diagnose().stuck]
        (model.freeze if self._picture.state(item) == "trainable" else model.unfreeze)(
            *(able or item.weights)
        )

    def _still(self) -> dict[str, Any]:
        return {"text/html": summary.model_html(self._picture.model, self._picture)}
