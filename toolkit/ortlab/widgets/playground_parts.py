"""The run buttons, the curves and the code of a Playground. Each can go over to another network."""

import threading
from typing import Any

import traitlets

from ortlab.apps.sandbox import Sandbox
from ortlab.base.errors import DivergedError
from ortlab.widgets import lifetime
from ortlab.widgets.code_view import CodeView
from ortlab.widgets.loss_plot import LossPlot
from ortlab.widgets.run_controls import RunControls

_MOST_LISTED = 5000  # Points in the code on the page, which is sent again every second of a run.
_GRACE = 2.0  # Seconds. A cell that is moved leaves the page for a moment.


class PlaygroundControls(RunControls):
    def __init__(self, box: Sandbox) -> None:
        self._sandbox = box
        self._ending: threading.Timer | None = None
        super().__init__(box.session, box.arguments, endless=True)

    def follow(self, box: Sandbox) -> None:
        self._sandbox = box
        self._go_over_to(box.session, box.arguments)

    def _has_data(self) -> bool:
        return bool(len(self._sandbox.targets))

    def _start(self, paused: bool) -> None:
        self._sandbox.require_points()
        super()._start(paused)

    def _explained(self, error: BaseException) -> str:
        if isinstance(error, DivergedError):
            return "Training diverged: the numbers grew past any limit. Lower the learning rate, and Reset."
        return super()._explained(error)

    def _received(self, widget: Any, message: dict[str, Any], buffers: Any) -> None:
        if message["action"] == "presence":  # This is no click, so an error stays.
            self._note_presence(message["is_shown"])
        else:
            super()._received(widget, message, buffers)

    def _note_presence(self, is_shown: bool) -> None:
        """Only the page knows that an output was cleared. This run has no end of its own."""
        if self._ending is not None:
            self._ending.cancel()
        self._ending = None
        if not is_shown and self._begun is not None:
            self._ending = threading.Timer(_GRACE, self._begun.stop, [False])
            self._ending.daemon = True
            self._ending.start()


class PlaygroundCurves(LossPlot):
    @traitlets.validate("data")
    def _without_an_end(self, proposal: Any) -> Any:
        return proposal.value | {"until": None}

    def follow(self, box: Sandbox) -> None:
        with self._switching():
            self._runs, self._window = {}, None
            self._add(box.session, "this run")
        self._throttle.now()


class PlaygroundCode(CodeView):
    def __init__(self, box: Sandbox) -> None:
        self._sandbox = box
        super().__init__(box.session, box.data, [])
        self.follow(box)
        self.show(False)

    @property
    def code(self) -> str:
        return "\n".join([*self._sandbox.setup_code(), *self.journal.code()]) + "\n"

    def follow(self, box: Sandbox) -> None:
        self._sandbox, self._first_lines = box, box.setup_code(_MOST_LISTED)
        self.has_copies = len(box.targets) > _MOST_LISTED
        self._go_over_to(box.session, box.data)

    def _listens(self) -> bool:
        return True

    def _sleep(self) -> None:
        """The journal goes on. Its session is the playground's own, and is freed with it."""
        lifetime.disconnect(self)

    def _wake(self) -> None:
        if lifetime.reconnect(self):
            self._refresh()

    def _refresh(self) -> None:
        self.text = super().code

    def _on_export(self, how: str) -> None:
        self.send({"how": how, "text": self.code})
