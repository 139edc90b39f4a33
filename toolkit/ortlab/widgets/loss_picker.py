"""The loss in use, and whether data, model and loss fit each other."""

import dataclasses
from typing import Any

import traitlets

from ortlab.api.session import Session
from ortlab.apps import fitting
from ortlab.base.errors import Error
from ortlab.base.tables import shown
from ortlab.losses.graphs import InGraph
from ortlab.model import custom_ops
from ortlab.step.objective import NAMED
from ortlab.training.sources import Arrays
from ortlab.widgets.view import View, in_clicks, script, style

_OWN, _IN_GRAPH = "own", "in_graph"
_TITLES = {
    "cross_entropy": "cross-entropy, for one class a sample",
    "bce": "binary cross-entropy, for yes or no",
    "mse": "mean squared error, for numbers",
    "l1": "mean absolute error, for numbers",
    "huber": "Huber, for numbers with outliers",
    "causal_lm": "next token, for a language model",
    _IN_GRAPH: "the graph's own",
}


class LossPicker(View):
    _esm = script("loss_picker")
    _css = style("workbench")
    state: Any = traitlets.Dict().tag(sync=True)

    def __init__(self, session: Session, arguments: dict[str, Any]) -> None:
        self._session, self._arguments = session, arguments
        self._own: Any = None  # A loss from Python, which stays on offer.
        self.source: Any = None  # The training data, while it fits.
        super().__init__(session.core.events, session.model.core.events, custom_ops.EVENTS)
        self._attach()
        self.check()

    def check(self) -> None:
        session, misfit, offer, counts = self._session, "", None, []
        self.source = None
        if not session.model.diagnose().missing:
            try:
                self.source, *_ = sources = fitting.sources_of(session, self._arguments)
                counts = [each.rows if isinstance(each, Arrays) else None for each in sources]
            except Error as error:
                offer = fitting.head_for(self._arguments["data"], self._arguments["validation"], session)
                misfit = fitting.in_words(error, offer, session)
        name = self._name()
        choices = [*NAMED, *[_IN_GRAPH] * self._has_a_scalar_output(), *[_OWN] * (self._own is not None)]
        titles = _TITLES | {_OWN: f"from Python: {shown(fitting.loss_name(self._own), 40)}"}
        self.error, self.state = (
            "",
            {
                "loss": name,
                "choices": [[each, titles.get(each, each)] for each in choices],
                "counts": counts,
                "misfit": in_clicks(misfit),
                "offer": offer and offer.text,
                "running": session.status in ("running", "paused"),
            },
        )

    def _name(self) -> str | None:
        try:
            loss = self._session.loss
        except Error:  # It is on an output that went with the old head.
            return None
        for name, kind in {**NAMED, _IN_GRAPH: InGraph}.items():
            if not isinstance(loss, list) and type(loss) is kind and loss == kind(output=loss.output):
                return name
        self._own = loss
        return _OWN

    def _has_a_scalar_output(self) -> bool:
        return () in self._session.model.outputs.values() or self._name() == _IN_GRAPH

    def _changed(self, kind: str) -> None:
        if kind in ("loss", "graph", "extensions"):
            self.check()
        elif kind == "status":
            self.state = self.state | {"running": self._session.status in ("running", "paused")}

    def _on_loss(self, name: str) -> None:
        loss = self._own if name == _OWN else InGraph() if name == _IN_GRAPH else NAMED[name]()
        output = getattr(self._session.loss, "output", None) if self.state["loss"] else None
        keeps_output = output and name in NAMED and self.state["loss"] != _IN_GRAPH
        self._session.loss = dataclasses.replace(loss, output=output) if keeps_output else loss

    def _on_head(self) -> None:
        if offer := fitting.head_for(self._arguments["data"], self._arguments["validation"], self._session):
            with self._showing_warnings():
                self._session.model.replace_head(offer.width)
            if self.source is None:
                self._session.loss = offer.loss
