"""`ortlab.find_lr` as a button."""

from collections.abc import Callable
from typing import Any

from ortlab.api.session import Session
from ortlab.experiments.rates import find_lr
from ortlab.widgets.view import script, style
from ortlab.widgets.worker import MeasuringView


class RateFinder(MeasuringView):
    _esm = script("rate_finder")
    _css = style("workbench")

    def __init__(self, session: Session, arguments: dict[str, Any], use: Callable[[float], None]) -> None:
        self._use, self._kind = use, type(session.optimizer)
        super().__init__(session, arguments)

    def _listens_when_closed(self) -> bool:
        return True

    def _changed(self, kind: str) -> None:
        other_kind = kind == "optimizer" and type(self._session.optimizer) is not self._kind
        if other_kind or kind in ("reset", "graph", "loss", "trainable", "extensions"):
            self.state, self.error = {}, ""

    def _measure(self) -> None:
        self._kind = type(self._session.optimizer)
        search = find_lr(self._session, self._arguments["data"], batch_size=self._arguments["batch_size"])
        suggestion = search.suggestion and float(f"{search.suggestion:.1g}")
        self.state = {"rates": search.rates, "losses": search.smoothed, "suggestion": suggestion}

    def _on_find(self) -> None:
        if not self.measuring:
            self._request()

    def _on_use(self) -> None:
        if rate := self.state.get("suggestion"):
            self._use(rate)
            self.state = {}
