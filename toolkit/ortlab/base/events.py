"""How models and sessions announce changes."""

import inspect
import threading
import weakref
from collections.abc import Callable

Listener = Callable[[str], None]


class Events:
    """Calls listeners with the kind of each change, in the thread that made it.

    Bound methods are held weakly, so that listening keeps no widget alive.
    """

    def __init__(self) -> None:
        self._listeners: tuple[Callable[[], Listener | None], ...] = ()
        self._editing = threading.RLock()

    def subscribe(self, listener: Listener) -> Callable[[], None]:
        """Start calling `listener`. Returns the function that ends the subscription."""
        entry: Callable[[], Listener | None]
        entry = weakref.WeakMethod(listener) if inspect.ismethod(listener) else lambda: listener
        with self._editing:
            self._listeners = (*(other for other in self._listeners if other()), entry)

        def unsubscribe() -> None:
            with self._editing:
                self._listeners = tuple(other for other in self._listeners if other is not entry)

        return unsubscribe

    def emit(self, kind: str) -> None:
        for entry in self._listeners:
            if (listener := entry()) is not None:
                listener(kind)
