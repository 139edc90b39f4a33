"""`session.health`, over time."""

import math
from collections.abc import Iterator
from typing import Any

from ortlab.api.session import Session
from ortlab.apps.run_store import untrained
from ortlab.base.errors import DataError
from ortlab.base.tables import shown
from ortlab.inspection.health import Examiner, Health
from ortlab.step.objective import Batch
from ortlab.training.sources import as_source
from ortlab.widgets.graph_view import GraphView
from ortlab.widgets.view import script, style
from ortlab.widgets.worker import MeasuringView

_MOST_READINGS, _MOST_LAYERS = 60, 40
_MEASURES = ("activation", "gradient", "update")


class HealthView(MeasuringView):
    """Every reading is of the same batch, so that a change is the model's."""

    _esm = script("health")
    _css = style("workbench")

    def __init__(self, session: Session, arguments: dict[str, Any], graph: GraphView) -> None:
        self._graph, self._marked = graph, dict[str, str]()
        self._examiner: Examiner | None = None
        self._readings: list[Health] = []
        self._readings_are_for: object = None
        super().__init__(session, arguments)

    def show(self, is_open: bool) -> None:
        self._examiner = self._examiner if is_open else None  # It holds a graph and its memory.
        super().show(is_open)

    def _listens_when_closed(self) -> bool:
        return bool(self._marked)

    def _changed(self, kind: str) -> None:
        if kind in ("reset", "graph") and not self._is_open:
            self._mark({})
        super()._changed(kind)

    def _measure(self) -> None:
        session, trainer = self._session, self._session.core
        if (
            key := (session.model.core.contents, id(session.history), session.loss)
        ) != self._readings_are_for:
            self._batch, self._readings = self._first_batch(session), []
            if session.history.loss:  # The tab was closed then, but the first weights are still there.
                twin = untrained(session)
                self._readings = [Examiner(twin.core).examine(self._first_batch(twin))]
            self._readings_are_for = key
        examiner = self._examiner = self._examiner or Examiner(trainer)
        health = examiner.examine(self._batch)
        readings = [*(each for each in self._readings if each.step < health.step), health]
        self._readings = readings = (
            readings if len(readings) <= _MOST_READINGS else [*readings[:-1:2], health]
        )
        kinds = {problem.node: problem.kind for problem in health.problems}
        every = -(-len(health.layers) // _MOST_LAYERS)
        listed = [layer for at, layer in enumerate(health.layers) if at % every == 0 or layer.node in kinds]
        by_node = [{layer.node: layer for layer in reading.layers} for reading in readings]
        self.state = {
            "steps": [each.step for each in readings],
            "problems": [[each.node, each.kind, shown(each.text, 400)] for each in health.problems[:12]],
            "left_out": len(health.layers) - len(listed[: 2 * _MOST_LAYERS]),
            "layers": [
                {
                    "node": layer.node,
                    "name": shown(layer.node, 48),
                    "kind": kinds.get(layer.node, ""),
                    "dead": layer.dead,
                    "saturated": layer.saturated,
                    "series": [
                        [_finite(getattr(each.get(layer.node), name, None)) for each in by_node]
                        for name in _MEASURES
                    ],
                }
                for layer in listed[: 2 * _MOST_LAYERS]
            ],
        }
        self._mark({each.node: f"{each.kind}: {each.text}" for each in health.problems})

    def _first_batch(self, session: Session) -> Batch:
        data, size = self._arguments["data"], self._arguments["batch_size"]
        if isinstance(data, Iterator):
            raise DataError("An iterator gives its batches once, and training needs them. Pass a list.")
        return next(iter(as_source(session.core, data, size, shuffle=True, learn=True).epoch(0)))

    def _mark(self, notes: dict[str, str]) -> None:
        if notes != self._marked:
            self._marked = notes
            self._graph.mark(notes)

    def _on_select(self, node: str) -> None:
        self._graph.select(node)


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None
