"""Writes a session's files. It asks before it overwrites, and before it saves ruined weights."""

from typing import Any

import traitlets

from ortlab.apps import shipping
from ortlab.apps.snippets import snippets
from ortlab.apps.workbench import Controller, score_text
from ortlab.base.tables import bytes_text
from ortlab.widgets.view import View, in_clicks, script, style


class SaveView(View):
    _esm = script("save")
    _css = style("workbench")
    state: Any = traitlets.Dict().tag(sync=True)

    def __init__(self, controller: Controller) -> None:
        self._controller, self._project, self._access = controller, controller.working, controller.access
        super().__init__(self._project.events)
        self._attach()
        self._answer()

    def _changed(self, kind: str) -> None:
        if self.state.get("ruined"):
            self._answer()

    def _received(self, *message: Any) -> None:
        try:
            super()._received(*message)
        finally:
            self.send("answered")

    def _answer(self, **parts: Any) -> None:
        folder = self._access.name_of(self._access.home)
        self.state = {"endings": shipping.ENDINGS, "folder": folder, "existing": [], "saved": []} | parts

    def _on_save(
        self, name: str, kinds: list[str], overwrite: list[str] | None = None, ruined: bool = False
    ) -> None:
        """`overwrite` has the paths that the user has agreed to lose. With `ruined`, any weights will do."""
        self._answer()
        project, paths = self._project, shipping.paths_for(self._access, name, kinds)
        existing = shipping.in_the_way(self._access, paths.values())
        if not ruined and set(paths) != {"history"} and shipping.is_ruined(project):
            self._answer(ruined=True, good=self._controller.last_good_run())
            return
        if not set(existing) <= set(overwrite or ()):
            self._answer(existing=existing)
            return
        with self._showing_warnings():
            shipment = shipping.ship(project, paths)
        whose, origin = shipping.history_of(project)[1], project.origin
        when = f"at step {shipment.steps:,}" if shipment.steps else f"from {whose}" if origin else "untrained"
        names = {kind: path.name for kind, path in shipment.saved.items()}
        self._answer(
            saved=[
                [self._access.name_of(path), f"of {whose}" if kind == "history" and whose else when]
                for kind, path in shipment.saved.items()
            ],
            comparison=shipment.comparison and _cells(shipment.comparison),
            code=snippets(project.session.model, names.get("model") or names.get("int8"), names.get("hub")),
        )
        self.error = "\n".join(map(in_clicks, shipment.faults))

    def _on_return(self, name: str) -> None:
        self._project.ask_before_keeping()
        self._controller.restore(name)

    def _on_cancel(self) -> None:
        self._answer()


def _cells(comparison: Any) -> list[list[str]]:
    scores = [name for name in comparison["float"] if name not in ("agreement", "bytes", "milliseconds")]
    rows = [
        [
            model,
            bytes_text(row["bytes"]),
            f"{row['milliseconds']:.3g} ms",
            *(score_text(name, row[name]) for name in scores),
            f"{row['agreement']:.1%}",
        ]
        for model, row in comparison.items()
    ]
    return [["", "size", "one sample", *scores, "agreement"], *rows]
