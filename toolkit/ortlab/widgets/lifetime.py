"""Lets go of a widget when the cell that showed it runs again.

ipywidgets keeps every widget for good, and with it the session and the model. Here one that no cell shows
any longer is put to sleep, so that it can be freed. If the user still has it, showing it wakes it.
"""

import weakref
from typing import Any

import ipywidgets
from IPython.core.getipython import get_ipython
from ipywidgets.widgets.widget import _instances

_CELLS: weakref.WeakKeyDictionary[Any, set[str | None]] = weakref.WeakKeyDictionary()
_ASLEEP = weakref.WeakSet[Any]()


def shown(widget: Any) -> None:
    """Call when `widget`, or a box of the user's that holds some, is about to be displayed."""
    if hasattr(widget, "_wake"):
        widget._wake()
    shell: Any = get_ipython()
    if not hasattr(shell, "kernel"):
        return
    if _before_cell not in shell.events.callbacks["pre_run_cell"]:
        shell.events.register("pre_run_cell", _before_cell)
    _CELLS.setdefault(widget, set()).add(cell_id())


def cell_id() -> str | None:
    """That of the running cell, if the front end tells it."""
    shell: Any = get_ipython()
    return shell.kernel.get_parent().get("metadata", {}).get("cellId")  # type: ignore[no-any-return]


def _before_cell(info: Any) -> None:
    rerun = [widget for widget, cells in _CELLS.items() if info.cell_id and info.cell_id in cells]
    for widget in rerun:
        _CELLS[widget].remove(info.cell_id)
        if hasattr(widget, "_sleep") and not is_needed(widget):
            widget._sleep()
    # A box of the user's stays open, and so must its parts. But their runs end.
    for part in (part for widget in rerun for part in parts_of(widget)):
        if hasattr(part, "_unseen") and part.comm is not None and not _may_be_seen(part):
            part._unseen()  # noqa: SLF001


def parts_of(widget: Any) -> list[Any]:
    """The widget and all that it holds, outer ones first."""
    found = [widget]
    for part in found:
        found += getattr(part, "children", ())
    return found


def is_needed(widget: Any) -> bool:
    """Whether a cell shows it, or an open container holds it."""
    return bool(_CELLS.get(widget) or _holders(widget))


def _may_be_seen(widget: Any) -> bool:
    """An outermost box that was never noted may have been displayed while it was still empty."""
    holders = _holders(widget)
    return bool(_CELLS.get(widget)) or (any(map(_may_be_seen, holders)) if holders else widget not in _CELLS)


def _holders(widget: Any) -> list[Any]:
    return [other for other in list(_instances.values()) if widget in getattr(other, "children", ())]


def disconnect(widget: Any) -> None:
    if widget.comm is not None:
        _ASLEEP.add(widget)
        for each in (widget, widget.layout):
            ipywidgets.Widget.close(each)
        del widget._repr_mimebundle_  # `close` hides the method behind None.


def reconnect(widget: Any) -> bool:
    """Whether it was asleep."""
    if widget not in _ASLEEP:
        return False
    _ASLEEP.remove(widget)
    for each in (widget.layout, widget):
        # ipywidgets has no public way to open a widget under a new id.
        each._model_id = None  # noqa: SLF001
        each.open()
    return True
