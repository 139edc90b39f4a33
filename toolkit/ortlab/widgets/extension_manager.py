"""The registered op libraries, and what a model still needs."""

from __future__ import annotations

import importlib.util
from html import escape
from typing import Any

import traitlets

from ortlab.api.model import Model
from ortlab.base.errors import UsageError
from ortlab.model import custom_ops
from ortlab.runtime import op_support, python_ops
from ortlab.widgets import front_end
from ortlab.widgets.view import View, expect, script


class ExtensionManager(View):
    """Lists the op libraries that are registered, and lets you add and remove them.

    Args:
        model: With a model, it also lists the operators that no library provides yet.

    Attributes:
        state: What the page shows, such as the `libraries` and the `missing` operators.
        error: The message that the widget shows after a click has failed, or nothing.

    Example:
        >>> ortlab.widgets.ExtensionManager(ortlab.toys.mlp([2, 4, 2])).state["missing"]
        []
    """

    _esm = script("extension_manager")
    state: Any = traitlets.Dict().tag(sync=True)

    def __init__(self, model: Model | None = None) -> None:
        self._model = None if model is None else expect(model, Model, "ExtensionManager")
        self._is_locked = front_end.served_folder() is not None
        super().__init__(custom_ops.EVENTS)
        self._attach()
        self._changed("extensions")

    def _changed(self, kind: str) -> None:
        self.error, libraries = "", custom_ops.registered()
        missing = (
            op_support.missing_operators(self._model.core.contents.without_weights) if self._model else []
        )
        package = python_ops.PACKAGE
        self.state = {
            "libraries": [
                {
                    "name": each.name,
                    "path": each.path,
                    "domains": [[domain, len(ops)] for domain, ops in each.operators.items()],
                }
                for each in libraries
            ],
            "python": sorted(op for _, op in python_ops.FORWARDS),
            "missing": [each._asdict() for each in missing],
            "satisfied": self._model is not None and not missing,
            "is_locked": self._is_locked,
            "offered": [package]
            if importlib.util.find_spec(package) and all(each.name != package for each in libraries)
            else [],
        }

    def _received(self, *message: Any) -> None:
        try:
            super()._received(*message)
        finally:
            self.send("answered")  # A trial takes a moment, for which the page disables its buttons.

    def _lock(self) -> None:
        """A library is code, and a served page's visitor may run none."""
        self._is_locked = True
        self._changed("extensions")

    def _refuse_if_locked(self) -> None:
        if self._is_locked:
            raise UsageError("On this page, only the notebook's own code can add or remove an op library.")

    def _on_register(self, library: str) -> None:
        self._refuse_if_locked()
        custom_ops.register(library.strip().strip("\"'"))  # File managers copy a path in quotes.

    def _on_remove(self, path: str) -> None:
        self._refuse_if_locked()
        custom_ops.remove(path)

    def _still(self) -> dict[str, Any]:
        names = ", ".join(library["name"] for library in self.state["libraries"]) or "none"
        return {"text/html": f"<p>Registered op libraries: <samp>{escape(names)}</samp></p>"}
