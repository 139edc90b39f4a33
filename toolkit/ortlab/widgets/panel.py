"""A widget made of views."""

from __future__ import annotations

from typing import Any

import ipywidgets

from ortlab.widgets import lifetime, static_previews
from ortlab.widgets.view import View


class Panel(ipywidgets.VBox):  # type: ignore[misc]
    def __init__(self, *arguments: Any, **traits: Any) -> None:
        """Make the widget. It shows as a cell's last line, or through `display`."""
        super().__init__(*arguments, **traits)

    def _still(self) -> dict[str, Any]:
        raise NotImplementedError

    def _parts(self) -> list[Any]:
        """Outer ones first."""
        return lifetime.parts_of(self)[1:] if self.trait_has_value("children") else []

    def _replace_children(self, children: list[Any]) -> None:
        """The parts that are no longer among them are closed."""
        old, self.children = self._parts(), children
        for part in set(old).difference(self._parts()):
            part.close()
            part.layout.close()

    def _sleep(self) -> None:
        lifetime.disconnect(self)
        for part in self._parts():
            if not lifetime.is_needed(part):
                part._sleep() if isinstance(part, View) else lifetime.disconnect(part)

    def _wake(self) -> None:
        for part in reversed(self._parts()):
            part._wake() if isinstance(part, View) else lifetime.reconnect(part)
        lifetime.reconnect(self)

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        lifetime.shown(self)
        return {**super()._repr_mimebundle_(**options), **static_previews.beside(self)}

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    def close(self) -> None:
        """Stop following the session, and remove the widget from the page. A run goes on.

        Example:
            >>> ortlab.widgets.Workbench().close()
        """
        for part in self._parts():
            part.close()
        if self.trait_has_value("comm"):
            super().close()

    def __del__(self) -> None:
        """A part that the user has kept, or shows elsewhere, outlives the whole."""
