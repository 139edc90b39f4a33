"""A model's parameters, with a tick for each."""

from typing import Any

import traitlets

from ortlab.drawing import summary
from ortlab.graph.signature import shape_text
from ortlab.model.model import Model
from ortlab.widgets.view import View, expect, script


class ParameterTable(View):
    """All and None act on the rows that the filter leaves."""

    _esm = script("parameter_table")
    rows: Any = traitlets.List().tag(sync=True)
    trainable: Any = traitlets.List().tag(sync=True)
    totals = traitlets.Unicode().tag(sync=True)

    def __init__(self, model: Model) -> None:
        self._model = expect(model, Model, "ParameterTable")
        super().__init__(self._model._events)
        self._changed("trainable")

    def _changed(self, kind: str) -> None:
        if kind != "trainable":
            return
        with self.hold_sync():
            self.rows = [
                {
                    "name": each.name,
                    "shape": shape_text(each.shape),
                    "size": each.size,
                    "locked": "" if each.kind == "constant" else each.reason,
                }
                for each in summary.listed(self._model)
            ]
            self.trainable, self.totals = self._model.trainable, summary.totals(self._model)

    def _on_set(self, names: list[str], learn: bool) -> None:
        if names:  # No names would mean all.
            (self._model.unfreeze if learn else self._model.freeze)(*names)

    def _still(self) -> dict[str, Any]:
        return {"text/html": summary.table_html(self._model)}
