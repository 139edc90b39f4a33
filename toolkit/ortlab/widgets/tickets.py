"""Tells the page when a message has been dealt with. Its side is static/tickets.js."""

from typing import Any

import traitlets

from ortlab.widgets.view import View


class Answering(View):
    """Until its ticket comes back, the page shows a selection, a stroke or a typed value as its own."""

    answered = traitlets.Unicode().tag(sync=True)

    def _received(self, widget: Any, message: dict[str, Any], buffers: Any) -> None:
        ticket = message.pop("ticket", "")
        try:
            super()._received(widget, message, buffers)
        finally:
            self.answered = ticket
