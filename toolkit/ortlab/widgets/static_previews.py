"""Keeps a picture of each widget's latest state in the notebook, for when there is no kernel.

A page prefers a widget to any picture in the same output, and shows an error once the widget is gone. So
the picture is an output of its own, just before the widget, with a style that shows one of the two.
"""

import base64
import itertools
import secrets
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

from ortlab.base.display import in_notebook
from ortlab.widgets import front_end, lifetime, throttle
from ortlab.widgets.lifetime import parts_of

# Seconds. A picture takes a few tenths to draw, so during a run the gaps grow from the second to the third.
_SOON, _FIRST_GAP, _LONGEST_GAP = 0.3, 2.0, 30.0
_ROW = ".jp-OutputArea-child:has(.ortlab-still)"
_STYLE = (
    f"<style>{_ROW}:has(+ .jp-OutputArea-child .jp-OutputArea-output .lm-Widget), "
    ".jp-OutputArea-child:has(.ortlab-still:empty), "
    f"{_ROW} + .jp-OutputArea-child:has(.jp-OutputArea-output.lm-Panel)"
    ":not(:has(.lm-Panel.jp-OutputArea-output *))"
    " { display: none !important; } .ortlab-still { display: flex; flex-wrap: wrap; gap: 8px; }"
    " .ortlab-still img { max-width: 100%; }</style>"
)


class _Picture:
    def __init__(self, widget: Any, cell: tuple[str | None, int]) -> None:
        self.widget, self.cell, self._label = (
            weakref.ref(widget),
            cell,
            f"<Picture of {repr(widget).partition('(')[0]}>",
        )
        self._seen, self._content, self._drawn_at = -1, "", time.monotonic()
        self._gap, self._key = _FIRST_GAP, secrets.token_hex(8)
        self._update = front_end.show_bundle(self._bundle())

    def refresh(self, cell_is_running: bool) -> bool:
        """Whether it is up to date afterwards."""
        if (widget := self.widget()) is None:
            return True
        changes = [_CHANGES[part] for part in parts_of(widget) if part in _CHANGES]
        latest = max((count for count, _ in changes), default=0)
        busy = any(follows_a_run() for _, method in changes if (follows_a_run := method()))
        if latest == self._seen:
            return True
        may_wait = cell_is_running or (busy and self._seen >= 0)
        if may_wait and time.monotonic() < self._drawn_at + (_LONGEST_GAP if cell_is_running else self._gap):
            return False
        self._gap = min(1.5 * self._gap, _LONGEST_GAP) if busy else _FIRST_GAP
        self._seen = latest
        content = "".join(
            f"<div>{html}</div>" for each in _pictured(widget) if (html := as_html(each._still()))
        )
        self._drawn_at = time.monotonic()
        if content != self._content:
            self._content = content
            self._update(bundle := self._bundle())
            # A page that was reloaded no longer knows which output that is for, so the widget stores it.
            for view in _pictured(widget)[:1]:
                view._stored_picture = [self._key, bundle]  # noqa: SLF001
        return True

    def _bundle(self) -> dict[str, str]:
        return {
            "text/html": f'{_STYLE}<div class="ortlab-still" data-key="{self._key}">{self._content}</div>',
            "text/plain": self._label,
        }


class _Album:
    """The pictures of one kernel."""

    def __init__(self) -> None:
        self._pictures, self._cell_is_running = list[_Picture](), True
        self._lock, self._timer = threading.RLock(), None
        front_end.before_each_cell(self._before_cell)
        front_end.after_each_cell(self._after_cell)
        front_end.show_boxes_with(_container_bundle)

    def add(self, widget: Any) -> None:
        """Once for each run of a cell, however often that shows the widget."""
        cell = front_end.cell_id(), front_end.execution_count()
        if not any(each.widget() is widget and each.cell == cell for each in self._pictures):
            self._pictures = [*self._pictures, _Picture(widget, cell)]
            self.refresh_soon()

    def refresh_soon(self) -> None:
        if self._timer is None and self._pictures:
            self._timer = timer = threading.Timer(_SOON, self._on_time)  # type: ignore[assignment]
            timer.daemon = True
            timer.start()

    def _on_time(self) -> None:
        self._timer = None
        self._refresh()

    def _refresh(self) -> None:
        with self._lock:
            if not all([each.refresh(self._cell_is_running) for each in self._pictures if _is_open(each)]):  # noqa: C419
                self.refresh_soon()

    def _before_cell(self, info: Any) -> None:
        self._cell_is_running = True
        self._pictures = [
            each
            for each in self._pictures
            if _is_open(each) and not (info.cell_id and each.cell[0] == info.cell_id)
        ]

    def _after_cell(self, result: Any) -> None:
        """Now and not later, since nbconvert stores only what arrives while a cell runs."""
        self._cell_is_running = False
        throttle.flush_all()
        self._refresh()


# Each view's last change, and its method that tells whether a run is about to make more.
_CHANGES = weakref.WeakKeyDictionary[Any, tuple[int, weakref.WeakMethod[Callable[[], bool]]]]()
_COUNTER = itertools.count(1)
_ALBUMS: list[_Album] = []


def watch_containers() -> None:
    """From now on, a box that holds ortlab's widgets gets a picture too."""
    if not _ALBUMS and in_notebook():
        _ALBUMS.append(_Album())


def touched(view: Any, follows_a_run: Callable[[], bool]) -> None:
    _CHANGES[view] = next(_COUNTER), weakref.WeakMethod(follows_a_run)
    for album in _ALBUMS:
        album.refresh_soon()


def beside(widget: Any) -> dict[str, Any]:
    """Call as `widget` is displayed. Returns what its own output must hold: outside a kernel, the picture."""
    for album in _ALBUMS:
        album.add(widget)
    return {} if _ALBUMS else dict(widget._still())


def as_html(still: dict[str, Any]) -> str:
    if "image/png" in still:
        return (
            f'<img alt="A plot" src="data:image/png;base64,{base64.b64encode(still["image/png"]).decode()}">'
        )
    return str(still.get("text/html", ""))


def _pictured(widget: Any) -> list[Any]:
    if hasattr(widget, "_still"):
        return [widget]
    return [each for child in getattr(widget, "children", ()) for each in _pictured(child)]


def _container_bundle(box: Any) -> Any:
    if not hasattr(box, "_still") and (inside := _pictured(box)):
        for each in inside:
            each._wake()
        lifetime.shown(box)
        beside(box)
    return box._repr_mimebundle_ and box._repr_mimebundle_()  # None once the box is closed.


def _is_open(picture: _Picture) -> bool:
    return getattr(picture.widget(), "comm", None) is not None
