"""What a graph view shows, kept in step with the model and sent to the page."""

import threading
from collections.abc import Mapping
from typing import Any, Self
from xml.etree.ElementTree import tostring

import traitlets

from ortlab.analysis.items import Item
from ortlab.api.model import Model
from ortlab.api.session import Session
from ortlab.apps.trainable_history import TrainableHistory
from ortlab.base.errors import Error
from ortlab.base.tables import shown
from ortlab.drawing import graph_picture, legend, overlays
from ortlab.drawing.details import details_of, model_details
from ortlab.drawing.explorer import Explorer
from ortlab.drawing.selection import Selection, selection_of
from ortlab.drawing.tensor_details import Tensors
from ortlab.inspection.inside import Profile
from ortlab.widgets.tickets import Answering
from ortlab.widgets.view import ModelView
from ortlab.widgets.weight_watch import WeightWatch

THE_MODEL = object()  # Stands in for a selection while the model's properties show.


class GraphState(ModelView, Answering):
    svg = traitlets.Unicode().tag(sync=True)
    _tags = traitlets.Unicode().tag(sync=True)
    _legend: Any = traitlets.List().tag(sync=True)
    _details: Any = traitlets.Dict().tag(sync=True)
    _switches: Any = traitlets.Dict().tag(sync=True)
    selection: Any = traitlets.Instance(Selection, allow_none=True, read_only=True)

    def __init__(self, model: Model | Session) -> None:
        super().__init__(model, "GraphView")
        self._explorer = Explorer(self._model, model if isinstance(model, Session) else None)
        self._picture, self._tensors = graph_picture.GraphPicture(self._explorer), Tensors(self._explorer)
        self._lock = threading.RLock()  # Never held during a toggle, which has a lock of its own.
        self._watch = WeightWatch(self._model.core, self._weights_changed, self._shows_weights)
        self._overlay: str | Mapping[str, float] | None = None
        self._own_numbers: Mapping[str, float] | None = None
        self._profile: Profile | None = None
        self._selected: Item | str | object | None = None  # A string names a tensor.
        self._beside: list[int] = []  # The other tensors on the selected edge.
        self._all_weights = False
        self._choices = TrainableHistory(self._model)

    def _standalone(self) -> str:
        with self._lock:
            return tostring(self._picture.standalone(self._painted()), encoding="unicode")

    def _png(self) -> bytes:
        from ortlab.drawing.raster import png_of  # matplotlib is slow to import.

        with self._lock:
            picture = self._picture.standalone(self._painted())
        return png_of(picture)

    def _painted(self) -> overlays.Overlay | None:
        given = self._overlay if self._profile is None else self._profile
        return None if given is None else overlays.overlay_of(self._explorer, given)

    def _around(self, item: Item) -> list[Item]:
        """The scopes to open so that `item` shows. A list without a box shows where its entries do."""
        if item not in self._explorer.outline.lists:
            return list(item.ancestors())
        return [each for each in item.children[0].ancestors() if not each.name.startswith(f"{item.name}.")]

    def _select(self, selected: Item | str | object | None, around: list[Item]) -> Self:
        with self._lock:
            self._selected, self._all_weights, self._beside = selected, False, []
            self._tensors.forget()  # The weights may have changed while nothing was selected.
            return self._set_open(around, True)

    def _set_open(self, items: list[Item], opened: bool) -> Self:
        with self._lock:
            self._explorer.set_open(items, opened)
            self._draw()
        return self

    def _show(self, training: bool, shape_nodes: bool) -> None:
        with self._lock:
            self._explorer.show(training, shape_nodes)
            if isinstance(self._selected, Item):
                self._selected = self._explorer.outline.aliases.get(
                    self._selected.name.removeprefix("forward.")
                )
            self._draw()

    def _draw(self) -> None:
        with self.hold_sync():
            self._drawn = self._picture.live()
            self.svg = tostring(self._drawn, encoding="unicode")
            self._paint()
            self._describe()

    def _paint(self) -> None:
        with self._lock, self.hold_sync():
            given = self._overlay
            if given == "moved":
                self._watch.arm()
            painted = self._painted()
            tags = self._picture.tags(painted)
            self._tags = tostring(tags, encoding="unicode") if painted else ""
            listed = legend.entries(
                [self._drawn, tags], [painted.note if painted else "", *self._explorer.notes()]
            )
            self._legend = [[legend.swatch_svg(kind), meaning] for kind, meaning in listed]
            self._switches = {
                "overlay": given if isinstance(given, str) else "" if given is None else "own",
                "has_own": self._own_numbers is not None,
                **{name: getattr(self._explorer, name) for name in ("training", "shape_nodes", "flat")},
            }

    def _describe(self) -> None:
        with self._lock:
            selected, selection, details = self._selected, None, {}
            if selected is not None:
                self._watch.arm()
            if isinstance(selected, Item):
                details = details_of(self._tensors, selected, self._picture.notes, self._all_weights)
                selection = selection_of(selected, self._explorer.outline.node_of(selected))
            elif isinstance(selected, str):
                names, parameters = self._explorer.tensor_keys.names, self._model.parameters
                beside = [{"tensor": key, "name": shown(names[key])} for key in self._beside]
                details = self._tensors.details(selected) | {"beside": beside}
                own = (parameters[selected].name,) if selected in parameters else ()
                selection = Selection(selected, "", {}, (), () if own else (selected,), own)
            elif selected is THE_MODEL:
                details = model_details(self._tensors, self._all_weights)
            self._details = details
            self.set_trait("selection", selection)

    def _shows_weights(self) -> bool:
        return self._selected is not None or self._overlay == "moved"

    def _weights_changed(self) -> None:
        self._tensors.forget()
        if self._overlay == "moved":
            self._paint()
        self._describe()

    def _changed(self, kind: str) -> None:
        if kind in ("graph", "trainable"):
            self._choices.note(kind)
            self._tensors.forget()
            try:
                self._show(self._explorer.training, self._explorer.shape_nodes)
            except Error as error:  # Only the picture failed, so the freeze or unfreeze must not raise.
                self._show(False, self._explorer.shape_nodes)
                self.error = str(error)
        elif kind == "update_norms":
            self._paint()
        elif kind == "values":
            self._weights_changed()

    def _attach(self) -> None:
        super()._attach()
        self._undo.append(self._watch.disarm)

    def _still(self) -> dict[str, Any]:
        with self._lock:
            return {"text/html": self._picture.html(self._painted())}
