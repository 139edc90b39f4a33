"""Lets go of a widget when the cell that showed it runs again.

ipywidgets keeps every widget for good, and with it the session and the model. Here one that no cell shows
any longer is put to sleep, so that it can be freed. If the user still has it, showing it wakes it.
"""

import functools
import weakref
from typing import Any

import ipywidgets

from ortlab.base.display import in_notebook
from ortlab.widgets import front_end

_CELLS: weakref.WeakKeyDictionary[Any, set[str | None]] = weakref.WeakKeyDictionary()
_ASLEEP = weakref.WeakSet[Any]()


def shown(widget: Any) -> None:
    """Call when `widget`, or a box of the user's that holds some, is about to be displayed."""
    if hasattr(widget, "_wake"):
        widget._wake()
    if in_notebook():
        _follow_cells()
        _CELLS.setdefault(widget, set()).add(front_end.cell_id())


@functools.cache
def _follow_cells() -> None:
    front_end.before_each_cell(_before_cell)


def _before_cell(info: Any) -> None:
    rerun = [widget for widget, cells in _CELLS.items() if info.cell_id and info.cell_id in cells]
    for widget in rerun:
        _CELLS[widget].remove(info.cell_id)
        if hasattr(widget, "_sleep") and not is_needed(widget):
            widget._sleep()
    # A box of the user's stays open, and so must its parts. But their runs end.
    for part in (part for widget in rerun for part in parts_of(widget)):
        if hasattr(part, "_unseen") and not is_asleep(part) and not _may_be_seen(part):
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
    return [other for other in front_end.open_widgets() if widget in getattr(other, "children", ())]


def is_asleep(widget: Any) -> bool:
    return widget in _ASLEEP


def disconnect(widget: Any) -> None:
    _ASLEEP.add(widget)
    if widget.comm is not None:
        for each in (widget, widget.layout):
            ipywidgets.Widget.close(each)
        vars(widget).pop("_repr_mimebundle_", None)  # `close` hides the method behind None.
        # ipywidgets has no public way to open a widget under a new id.
        widget._model_id = widget.layout._model_id = None  # noqa: SLF001


def reconnect(widget: Any) -> bool:
    """Whether it was asleep. It connects when it is next shown."""
    if widget not in _ASLEEP:
        return False
    _ASLEEP.remove(widget)
    return True
