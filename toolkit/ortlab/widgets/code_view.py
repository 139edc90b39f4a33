"""The Python that does again what was clicked."""

from collections.abc import Mapping, Sequence
from typing import Any

import traitlets

from ortlab.experiments.journal import Journal
from ortlab.training.session import Session
from ortlab.widgets.throttle import Throttle
from ortlab.widgets.view import View, script


class CodeView(View):
    _esm = script("code_view")
    text = traitlets.Unicode().tag(sync=True)

    def __init__(self, session: Session, names: Mapping[str, Any], opening: Sequence[str]) -> None:
        self._journal, self._opening = Journal(session, names), opening
        self._throttle = Throttle(self._refresh)
        super().__init__(session.core.events, session.model.core.events)
        self._attach()
        self._refresh()

    @property
    def code(self) -> str:
        return "\n".join([*self._opening, *self._journal.code()]) + "\n"

    def _attach(self) -> None:
        super()._attach()
        self._undo.append(self._throttle.cancel)

    def _sleep(self) -> None:
        self._journal.break_off()
        super()._sleep()

    def _changed(self, kind: str) -> None:
        self._journal.note(kind)
        if kind not in ("epoch", "update_norms", "values"):
            self._throttle.request()

    def _refresh(self) -> None:
        self.text = self.code
