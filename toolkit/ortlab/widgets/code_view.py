"""The Python that does again what was clicked."""

from collections.abc import Mapping, Sequence
from typing import Any

import traitlets

from ortlab.api.session import Session
from ortlab.apps.journal import Journal
from ortlab.apps.project import Project
from ortlab.model import custom_ops
from ortlab.widgets.throttle import Throttle
from ortlab.widgets.view import View, script


class CodeView(View):
    _esm = script("code_view")
    text = traitlets.Unicode().tag(sync=True)
    has_copies = traitlets.Bool().tag(sync=True)  # Whether the kernel has files to write for the script.

    def __init__(self, session: Session, names: Mapping[str, Any], first_lines: Sequence[str]) -> None:
        self._first_lines, self._is_open = first_lines, True
        self._session, self._throttle = session, Throttle(self._refresh)
        super().__init__()
        self._go_over_to(session, names)

    def _go_over_to(self, session: Session, names: Mapping[str, Any]) -> None:
        with self._switching():
            self.journal, self._session = Journal(session, names), session
            self._sources = [session.core.events, session.model.core.events, custom_ops.EVENTS]
        self._refresh()

    @property
    def code(self) -> str:
        return "\n".join([*self._first_lines, *self.journal.code()]) + "\n"

    def show(self, is_open: bool) -> None:
        self._is_open = is_open
        self._refresh()

    def _attach(self) -> None:
        super()._attach()
        self._undo.append(self._throttle.cancel)

    def _sleep(self) -> None:
        self.journal.break_off()
        super()._sleep()

    def _follows_a_run(self) -> bool:
        return self._session.status == "running"

    def _changed(self, kind: str) -> None:
        self.journal.note(kind)
        if self._is_open and kind not in ("epoch", "update_norms", "values"):
            self._throttle.request()

    def _refresh(self) -> None:
        self.text = self.code


class ScriptView(View):
    """Shows a project's script, which needs nothing from the notebook but, at most, its data."""

    _esm = script("code_view")
    text = traitlets.Unicode().tag(sync=True)
    has_copies = traitlets.Bool(True).tag(sync=True)

    def __init__(self, project: Project) -> None:
        self._project, self._is_open, self._throttle = project, False, Throttle(self._refresh)
        session = project.session
        super().__init__(project.events, session.core.events, session.model.core.events, custom_ops.EVENTS)
        self._attach()

    def show(self, is_open: bool) -> None:
        self._is_open = is_open
        self._changed("shown")

    def _attach(self) -> None:
        super()._attach()
        self._undo.append(self._throttle.cancel)

    def _follows_a_run(self) -> bool:
        return self._project.session.status == "running"

    def _changed(self, kind: str) -> None:
        if self._is_open and kind not in ("epoch", "update_norms", "values"):
            self._throttle.request()

    def _refresh(self) -> None:
        self.text = self._project.script()

    def _on_export(self, how: str) -> None:
        text, folder = self._project.script(keep=True), self._project.opening.keep()
        self._notice = f"The script reads copies in {folder}." if folder.exists() else ""
        self.send({"how": how, "text": text})
