"""What all widgets share."""

import threading
import time
from collections.abc import Callable
from importlib.resources import files
from typing import Any, TypeVar

import anywidget
import traitlets

from ortlab.errors import Error, UsageError
from ortlab.events import Events

T = TypeVar("T")
_STATIC = files("ortlab.widgets").joinpath("static")
STYLE = _STATIC.joinpath("widgets.css").read_text("utf-8")


def script(name: str) -> str:
    """anywidget loads one module with no address of its own, so the shared helpers are put in front."""
    return "\n".join(_STATIC.joinpath(f"{each}.js").read_text("utf-8") for each in ("dom", name))


def expect(given: Any, kind: type[T], widget: str) -> T:
    if hasattr(type(given), "_as_model"):  # An ORTModule. Importing its class would import torch.
        given = given._as_model()
    if not isinstance(given, kind):
        raise UsageError(f"{widget} takes an ortlab.{kind.__name__}, not {type(given).__name__}.")
    return given


class View(anywidget.AnyWidget):
    """The page sends `{"action": name, ...}`, which calls the method `_on_<name>`."""

    _css = STYLE
    error = traitlets.Unicode().tag(sync=True)

    def __init__(self, *sources: Events) -> None:
        self._undo: list[Callable[[], None]] = []
        super().__init__()
        self.on_msg(self._received)
        self._undo += [source.subscribe(self._changed) for source in sources]

    def _changed(self, kind: str) -> None:
        raise NotImplementedError

    def _still(self) -> dict[str, Any]:
        """What pages without a kernel show, by MIME type."""
        return {}

    def _received(self, _: Any, message: dict[str, Any], buffers: Any) -> None:
        self.error = ""
        try:
            getattr(self, f"_on_{message.pop('action')}")(**message)
        except Error as error:
            self.error = str(error)

    def _repr_mimebundle_(self, **options: Any) -> Any:
        data, metadata = super()._repr_mimebundle_(**options) or ({}, {})
        return data | self._still() | {"text/plain": repr(self)}, metadata

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    def _detach(self) -> None:
        while getattr(self, "_undo", None):
            self._undo.pop()()

    def close(self) -> None:
        self._detach()
        if "comm" in self._trait_values:  # Also called when a widget whose arguments were refused dies.
            super().close()


class Throttle:
    """Calls a function at most every `interval` seconds, and once more after the last request."""

    def __init__(self, function: Callable[[], None], interval: float = 0.2) -> None:
        self._function, self._interval = function, interval
        self._last, self._lock = -interval, threading.RLock()
        self._timer: threading.Timer | None = None

    def request(self) -> None:
        with self._lock:
            if time.monotonic() - self._last >= self._interval:
                self.now()
            elif self._timer is None:
                self._timer = threading.Timer(self._interval, self.now)
                self._timer.daemon = True
                self._timer.start()

    def now(self) -> None:
        with self._lock:
            self.cancel()
            self._function()
            self._last = time.monotonic()

    def cancel(self) -> None:
        with self._lock:
            if self._timer is not None:
                self._timer.cancel()
            self._timer = None
