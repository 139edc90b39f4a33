"""A model's graph, to explore and to choose what learns."""

import threading
from collections.abc import Mapping
from typing import Any

import traitlets

from ortlab import files
from ortlab.analysis.items import Item
from ortlab.drawing import graph_picture, overlays
from ortlab.drawing.details import Selection, details_of
from ortlab.drawing.explorer import Explorer
from ortlab.errors import Error
from ortlab.inspection.inside import Profile
from ortlab.model import presets
from ortlab.model.model import Model
from ortlab.tables import shown
from ortlab.training.session import Session
from ortlab.widgets.view import ModelView, script, style

_MOST_FOUND = 50


class GraphView(ModelView):
    """Takes a model, or a session, whose loss the training graph then has.

    `selection` is what is selected, or None; it can be observed. `inputs` are what the time overlay runs.
    """

    _esm = script("viewport", "graph_details", "graph_view")
    _css = style("graph_view") + graph_picture.STYLE
    svg = traitlets.Unicode().tag(sync=True)
    _tags = traitlets.Unicode().tag(sync=True)
    _details: Any = traitlets.Dict().tag(sync=True)
    _switches: Any = traitlets.Dict().tag(sync=True)
    selection: Any = traitlets.Instance(Selection, allow_none=True, read_only=True)

    def __init__(
        self,
        model: Model | Session,
        *,
        overlay: str | Mapping[str, float] | None = None,
        training: bool = False,
        inputs: Any = None,
    ) -> None:
        super().__init__(model, "GraphView")
        self._explorer = Explorer(self._model, model if isinstance(model, Session) else None)
        self._picture, self._inputs = graph_picture.GraphPicture(self._explorer), inputs
        self._lock = threading.RLock()  # Never held during a toggle, which has a lock of its own.
        self._overlay: str | Mapping[str, float] | None = None
        self._profile: Profile | None = None
        self._selected: Item | None = None
        self._show(training, False)
        self.overlay = overlay
        self._attach()

    @property
    def overlay(self) -> str | Mapping[str, float] | None:
        """None, "parameters", "gradients", "time", a profile, or numbers by node, scope, tensor or weight."""
        return self._overlay

    @overlay.setter
    def overlay(self, given: str | Mapping[str, float] | None) -> None:
        given = dict(given.items()) if hasattr(given, "items") and not isinstance(given, Profile) else given  # type: ignore[union-attr]
        overlays.check(self._explorer, given)
        self._profile = (
            self._model.profile(self._inputs, runs=3) if isinstance(given, str) and given == "time" else None
        )
        self._overlay = given
        self._want_norms(isinstance(given, str) and given == "gradients")
        self._paint()

    @property
    def training(self) -> bool:
        """Whether the graph of a training step is shown: forward pass, loss and backward pass."""
        return self._explorer.training

    @training.setter
    def training(self, shown: bool) -> None:
        self._show(bool(shown), self.shape_nodes)

    @property
    def shape_nodes(self) -> bool:
        """Whether shape arithmetic, and work on weights alone, are shown."""
        return self._explorer.shape_nodes

    @shape_nodes.setter
    def shape_nodes(self, shown: bool) -> None:
        self._show(self.training, bool(shown))

    def expand(self, *names: str) -> "GraphView":
        """Open these scopes, and those around them."""
        items = [self._explorer.outline.find(name) for name in names]
        return self._set_open([each for item in items for each in (*item.ancestors(), item)], True)

    def collapse(self, *names: str) -> "GraphView":
        """Close these scopes; with no name, all."""
        outline = self._explorer.outline
        return self._set_open([outline.find(name) for name in names] or outline.items[1:], False)

    def select(self, name: str | None) -> "GraphView":
        """Show and select a node or a scope. The name of a tensor or a weight finds its node."""
        self._selected = item = None if name is None else self._explorer.outline.find(name)
        return self._set_open(list(item.ancestors()) if item else [], True)

    def search(self, text: str) -> list[str]:
        """The names of all that has `text` in its name, its operator, an output or a weight."""
        return [item.name for item in self._explorer.search(str(text))]

    def save_svg(self, path: files.PathLike) -> None:
        """Write the picture as it is now, in light colours."""
        text = self._standalone()
        with files.replacing(path) as file:
            file.write(text.encode())

    def _standalone(self) -> str:
        with self._lock:
            return self._picture.svg(True, self._numbers())

    def _numbers(self) -> overlays.Overlay | None:
        given = self._overlay if self._profile is None else self._profile
        return None if given is None else overlays.overlay_of(self._explorer, given)

    def _set_open(self, items: list[Item], opened: bool) -> "GraphView":
        with self._lock:
            self._explorer.set_open(items, opened)
            self._draw()
        return self

    def _show(self, training: bool, shape_nodes: bool) -> None:
        with self._lock:
            self._explorer.show(training, shape_nodes)
            self._selected = self._selected and self._explorer.outline.by_name.get(self._selected.name)
            self._draw()

    def _draw(self) -> None:
        with self.hold_sync():
            self.svg = self._picture.svg()
            self._paint()
            self._describe()

    def _paint(self) -> None:
        with self._lock, self.hold_sync():
            numbers, given = self._numbers(), self._overlay
            self._tags = self._picture.overlay_svg(numbers) if numbers else ""
            kind = given if isinstance(given, str) else "" if given is None else "own"
            self._switches = {"overlay": kind, "training": self.training, "shape_nodes": self.shape_nodes}

    def _describe(self) -> None:
        item = self._selected
        self._details = details_of(self._explorer, item) if item else {}
        self.set_trait("selection", item and Selection.of(item))

    def _changed(self, kind: str) -> None:
        if kind in ("graph", "trainable"):
            try:
                self._show(self.training, self.shape_nodes)
            except Error as error:  # The toggle itself is sound, so its caller gets no error.
                self._show(False, self.shape_nodes)
                self.error = str(error)
        elif kind == "update_norms":
            self._paint()
        elif kind == "values":
            self._describe()

    def _on_open(self, key: int) -> None:
        item = self._explorer.item(key)
        self._set_open([item], not self._explorer.is_open(item))

    def _on_select(self, key: int | None) -> None:
        self.select(None if key is None else self._explorer.item(key).name)

    def _on_toggle(self, key: int) -> None:
        item = self._explorer.item(key)
        self._on_set(self._explorer.able(item) or item.weights, self._explorer.state(item) != "trainable")

    def _on_from_here(self, key: int) -> None:
        names = presets.from_here([self._explorer.item(key)]).difference(self._model.diagnose().stuck)
        if not names:
            raise Error("Nothing from here on can learn.")
        self._model.train_only(*names)

    def _on_search(self, text: str) -> None:
        found = self._explorer.search(text)
        rows = [
            [self._explorer.key(item), shown(item.name, 80), shown(item.op or item.role, 30)]
            for item in found[:_MOST_FOUND]
        ]
        self.send({"found": rows, "count": len(found), "text": text})

    def _on_switch(self, name: str, value: Any) -> None:
        if name in self._switches and value != "own":
            setattr(self, name, value or None)

    def _on_export(self) -> None:
        self.send({"export": self._standalone()})

    def _still(self) -> dict[str, Any]:
        with self._lock:
            return {"text/html": self._picture.html(self._numbers())}
