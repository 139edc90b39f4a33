"""`ortlab.find_lr` as a button."""

from collections.abc import Callable
from typing import Any

from ortlab.experiments.rates import find_lr
from ortlab.training.session import Session
from ortlab.widgets.view import script, style
from ortlab.widgets.worker import MeasuringView


class RateFinder(MeasuringView):
    _esm = script("rate_finder")
    _css = style("workbench")

    def __init__(self, session: Session, arguments: dict[str, Any], use: Callable[[float], None]) -> None:
        self._use = use
        super().__init__(session, arguments)

    def _changed(self, kind: str) -> None:
        if kind in ("reset", "graph", "loss", "trainable", "extensions"):  # The search was for another start.
            self.state, self.error = {}, ""

    def _measure(self) -> None:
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
