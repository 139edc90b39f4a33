"""A model's parameters as a tree, with a tick for each."""

from __future__ import annotations

from typing import Any

import traitlets

from ortlab.api.model import Model
from ortlab.api.session import Session
from ortlab.apps.trainable_history import TrainableHistory
from ortlab.base import tables
from ortlab.graph.signature import shape_text
from ortlab.widgets.view import ModelView, script, style

_MOST_STILL = 16


class ParameterTable(ModelView):
    """Shows the weights by module, each with a tick that says whether it learns.

    During training it also shows the size of each gradient and of each update.

    Args:
        model: A model, or a session.

    Attributes:
        rows: A dict for each row, with its `name`, `shape` and `size`.
        trainable: The names of the weights that are ticked. To change them, use the model's `freeze`.
        totals: The line that says how many weights learn.
        error: The message that the widget shows after a click has failed, or nothing.

    Example:
        >>> ortlab.widgets.ParameterTable(ortlab.toys.mlp([2, 4, 2])).totals
        '22 of 22 weights learn'
    """

    _esm = script("parameter_table")
    _css = style("parameter_table")
    rows: Any = traitlets.List().tag(sync=True)
    trainable: Any = traitlets.List().tag(sync=True)
    totals = traitlets.Unicode().tag(sync=True)
    _norms: Any = traitlets.List().tag(sync=True)
    _can_undo = traitlets.Bool().tag(sync=True)

    def __init__(self, model: Model | Session) -> None:
        super().__init__(model, "ParameterTable")
        self._choices = TrainableHistory(self._model)
        self._want_norms(True)
        self._attach()
        self._changed("trainable")

    def _changed(self, kind: str) -> None:
        model = self._model
        with self.hold_sync():
            self._choices.note(kind)
            self._can_undo = bool(self._choices)
            if kind == "trainable":
                tensors = model.core.by_any_name
                listed = [each for name, each in model.parameters.items() if not tensors[name].embedded]
                homes = model.core.graph_info().outline.homes
                self.rows = [
                    {
                        "name": each.name,
                        "file_name": each.initializer,
                        "modules": [list(path) for path in homes.get(each.name, ())],
                        "shape": shape_text(each.shape),
                        "size": each.size,
                        "locked": "" if each.kind == "constant" else each.reason,
                        "buffer": each.kind == "buffer",
                    }
                    for each in listed
                ]
                weights = [each for each in listed if each.kind != "buffer"]
                learning, whole = (
                    sum(each.size for each in part)
                    for part in (filter(lambda each: each.trainable, weights), weights)
                )
                self.trainable, self.totals = model.trainable, f"{learning:,} of {whole:,} weights learn"
            if kind in ("trainable", "update_norms"):
                norms = model.core.update_norms
                self._norms = [norms.get(row["name"]) for row in self.rows] if norms else []

    def _on_preset(self, name: str, blocks: int) -> None:
        self._model.preset(name, blocks)

    def _on_undo(self) -> None:
        self._choices.undo()
        self._can_undo = bool(self._choices)

    def _still(self) -> dict[str, Any]:
        trainable, more = set(self.trainable), len(self.rows) - _MOST_STILL
        rows = [
            [
                row["name"],
                "learns" if row["name"] in trainable else row["locked"] or "frozen",
                row["shape"],
                f"{row['size']:,}",
            ]
            for row in self.rows[:_MOST_STILL]
        ]
        notes = [f"and {more:,} more", self.totals] if more > 0 else [self.totals]
        return {"text/html": tables.as_html([["Parameter", "State", "Shape", "Size"], *rows], 2, notes)}
