"""One anywidget that shows several views. Not every front end can draw the containers of ipywidgets."""

# ruff: noqa: SLF001  # A view's methods are private only to keep them from users.

import json
import threading
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import anywidget
import traitlets

from ortlab.widgets import lifetime
from ortlab.widgets.view import View, script, style


class Host(View):
    """Its parts need no connection of their own: a part's trait `x` is the host's trait `<part>/x`.

    A subclass lists the class of each part in `_kinds`, and hands over the parts with `_set_parts`. In its
    JavaScript, `part(name)` is the element that shows one. A part can also be displayed on its own.
    """

    _kinds: ClassVar[Mapping[str, type[View]]] = {}
    _serials: Any = traitlets.Dict().tag(sync=True)  # By part. The page draws it anew when this changes.

    def __init_subclass__(cls, **options: Any) -> None:
        if "_kinds" in vars(cls):
            cls._esm = _joined_script(str(cls._esm), cls._kinds)
            sheets = (str(each._css).removeprefix(style()) for each in (*cls._kinds.values(), cls))
            cls._css = style() + "".join(dict.fromkeys(sheets))
        super().__init_subclass__(**options)

    def __init__(self) -> None:
        self._parts: dict[str, View] = {}
        self._relaying, self._serial = threading.RLock(), 0
        self._mirrored = {name: _synced(kind) for name, kind in self._kinds.items()}
        mirrors = [f"{name}/{trait}" for name, traits in self._mirrored.items() for trait in traits]
        self.add_traits(**{name: traitlets.Any().tag(sync=True) for name in mirrors})
        super().__init__()

    def _set_parts(self, parts: Mapping[str, View]) -> None:
        """Those that are no longer among them are closed."""
        gone = [part for name, part in self._parts.items() if parts.get(name) is not part]
        for part in gone:
            part.close()
        with self._relaying, self.hold_sync():
            serials = {name: self._serials[name] for name in parts if self._parts.get(name) is parts[name]}
            self._parts = dict(parts)
            self.children = tuple(parts.values())
            for name in parts.keys() - serials.keys():
                self._serial += 1
                serials[name] = self._serial
                parts[name]._join(self, name)
                self._relay(name, parts[name], self._mirrored[name])
            self._serials = serials

    def _relay(self, name: str, part: View, traits: Iterable[str]) -> None:
        with self._relaying, self.hold_sync():
            if self._parts.get(name) is part:
                for trait in self._mirrored[name].intersection(traits):
                    setattr(self, f"{name}/{trait}", getattr(part, trait))

    def set_state(self, sync_data: dict[str, Any]) -> None:
        """Passes down only what the page has set. A part's own change may already have a newer one."""
        super().set_state(sync_data)
        for key, value in sync_data.items():
            name, _, trait = key.partition("/")
            if name in self._parts and trait in self._mirrored[name]:
                setattr(self._parts[name], trait, value)

    def _received(self, widget: Any, message: dict[str, Any], buffers: Any) -> None:
        if "part" not in message:
            super()._received(widget, message, buffers)
        elif part := self._parts.get(message.pop("part")):
            part._received(part, message, buffers)

    def _changed(self, kind: str) -> None:
        """Its parts follow for themselves."""

    def _sleep(self) -> None:
        super()._sleep()
        for part in self.children:
            if not lifetime.is_needed(part):
                part._sleep()

    def _wake(self) -> None:
        for part in self.children:
            part._wake()
        super()._wake()

    def close(self) -> None:
        """Stop following the session, and remove the widget from the page. A run goes on.

        Example:
            >>> ortlab.widgets.Workbench().close()
        """
        for part in self.children:
            part.close()
        super().close()

    def __del__(self) -> None:
        """A part that the user has kept, or shows elsewhere, outlives the whole."""


def _synced(kind: type[View]) -> frozenset[str]:
    return frozenset(kind.class_trait_names(sync=True)).difference(anywidget.AnyWidget.class_trait_names())


def _joined_script(own: str, kinds: Mapping[str, type[View]]) -> str:
    """Each part's module becomes a function's body, so that their names cannot clash."""
    shared, parts = script(), []
    for name, kind in kinds.items():
        body = str(kind._esm).removeprefix(shared).replace("export default ", "return ")
        parts.append(f"PARTS[{json.dumps(name)}] = (() => {{{body}\n}})();")
    return "\n".join([shared, *parts, own.removeprefix(shared)])
