"""The one module that knows which front end shows the widgets, and how to talk to its kernel."""

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import ipywidgets
from IPython import display as ipython_display
from IPython.core.getipython import get_ipython
from ipywidgets.widgets import widget as widget_module


def served_folder() -> Path | None:
    """The notebook's folder, if Voilà serves the page to visitors."""
    if not os.environ.get("SERVER_SOFTWARE", "").startswith("voila") and "VOILA_PREHEAT" not in os.environ:
        return None
    return Path(getattr(get_ipython(), "starting_dir", None) or Path.cwd())


def variables() -> dict[str, Any]:
    """Those that the notebook's cells have made."""
    if (shell := _shell()) is not None:
        found = {name: each for name, each in shell.user_ns.items() if name not in shell.user_ns_hidden}
    else:
        found = vars(sys.modules["__main__"]) if _marimo() else {}
    return {name: each for name, each in found.items() if not name.startswith("_")}


def cell_id() -> str | None:
    """That of the running cell, if the front end tells it."""
    return _shell().kernel.get_parent().get("metadata", {}).get("cellId")  # type: ignore[no-any-return]


def execution_count() -> int:
    return int(_shell().execution_count)


def before_each_cell(listener: Callable[[Any], None]) -> None:
    """The listener gets an object whose `cell_id` is that of the cell."""
    _shell().events.register("pre_run_cell", listener)


def after_each_cell(listener: Callable[[Any], None]) -> None:
    _shell().events.register("post_run_cell", listener)


def show_boxes_with(bundle_of: Callable[[Any], Any]) -> None:
    _shell().display_formatter.mimebundle_formatter.for_type(ipywidgets.Box, bundle_of)


def show(widget: Any) -> None:
    ipython_display.display(widget)  # type: ignore[no-untyped-call]


def show_bundle(bundle: dict[str, str]) -> Callable[[dict[str, str]], None]:
    """Adds an output to the running cell. Returns the function that replaces it."""
    handle = ipython_display.display(bundle, raw=True, display_id=True)  # type: ignore[no-untyped-call]
    return lambda newer: handle.update(newer, raw=True)


def open_widgets() -> list[Any]:
    opened = getattr(widget_module, "_instances", None)
    return list(
        (ipywidgets.Widget.widgets if opened is None else opened).values()
    )  # The former in version 7.


@contextlib.contextmanager
def outside_any_cell() -> Iterator[None]:
    """For a host's new parts. marimo hears of each new widget, and refuses one that a click makes."""
    listener, thread = ipywidgets.Widget._widget_construction_callback, threading.current_thread()  # noqa: SLF001

    def unless_ours(widget: Any) -> None:
        if listener and threading.current_thread() is not thread:  # Each visitor has a thread.
            listener(widget)

    ipywidgets.Widget.on_widget_constructed(unless_ours)
    try:
        yield
    finally:
        ipywidgets.Widget.on_widget_constructed(listener)


def _shell() -> Any:
    return get_ipython()


def _marimo() -> bool:
    return "marimo" in sys.modules and bool(sys.modules["marimo"].running_in_notebook())
