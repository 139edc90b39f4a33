"""The first steps of an empty Workbench: data and a model."""

import time
from typing import Any

import traitlets

from ortlab.apps.data_preview import SHOWN_ANYWAY
from ortlab.apps.setup import Setup
from ortlab.apps.workbench import Controller
from ortlab.pretrained import repository
from ortlab.widgets.view import View, script, style


class SetupView(View):
    """Each message from the page gets one answer, and a download reports its progress before that."""

    _esm = script("setup_preview", "setup")
    _css = style("workbench")
    state: Any = traitlets.Dict().tag(sync=True)

    def __init__(self, controller: Controller, setup: Setup) -> None:
        self._controller, self._setup, self._reported_at = controller, setup, 0.0
        super().__init__(controller.events)
        self._attach()
        self.state = setup.state()

    def _changed(self, kind: str) -> None:
        controller = self._controller
        if kind == "project":
            self._setup.follow()
            with self._switching():
                self._sources = [controller.events, controller.working.session.model.core.events]
        if kind == "project" or (kind == "graph" and self._setup.stage == "ready"):
            self.state = self._setup.state()

    def _received(self, widget: Any, message: dict[str, Any], buffers: Any) -> None:
        try:
            with self._showing_warnings(*SHOWN_ANYWAY), repository.reporting_to(self._report):
                super()._received(widget, message, buffers)
            if message.get("last", True):
                self.state = self._setup.state()
        finally:
            self.send({"failed": bool(self.error)})

    def _report(self, activity: str, done: int, total: int | None) -> None:
        if not done or time.monotonic() > self._reported_at + 0.2:
            self._reported_at = time.monotonic()
            self.send({"activity": activity, "done": done, "total": total})

    def _on_browse(self, path: str) -> None:
        self._setup.browse(path)

    def _on_choose(self, path: str) -> None:
        self._setup.choose(path)

    def _on_variable(self, name: str) -> None:
        self._setup.choose_variable(name)

    def _on_example(self) -> None:
        self._setup.choose_example()

    def _on_upload(self, piece: Any = b"", *, name: str, first: bool, last: bool) -> None:
        self._setup.upload(piece, name, first, last)

    def _on_option(self, name: str, value: Any) -> None:
        self._setup.set_option(name, value)

    def _on_kind(self, column: str, kind: str) -> None:
        self._setup.set_kind(column, kind)

    def _on_use(self, holdout: Any = False, pretrained: str | None = None) -> None:
        """The click brings the share as it is typed, so that it is not left behind."""
        if self._setup.stage != "check":
            return
        if holdout is not False:
            self._setup.set_option("holdout", holdout)
        if pretrained is None:
            self._setup.use()
        else:
            self._setup.use_pretrained(pretrained)

    def _on_back(self, stage: str) -> None:
        self._setup.go_back(stage)
