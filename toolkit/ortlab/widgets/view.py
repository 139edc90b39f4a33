"""What all widgets share."""

import contextlib
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from importlib.resources import files
from typing import Any, TypeVar

import anywidget
import traitlets

from ortlab.api.model import Model
from ortlab.api.session import Session
from ortlab.apps.project import NeedsConsent
from ortlab.base.errors import Error, UsageError
from ortlab.base.events import Events
from ortlab.widgets import lifetime, static_previews

T = TypeVar("T")
_STATIC = files("ortlab.widgets").joinpath("static")
_CONTROLS = {
    "session.reset()": "Reset",
    "Use model.unfreeze(), or see model.diagnose().": "Tick a weight in the table.",
}


def script(*names: str) -> str:
    """anywidget loads one module with no address of its own, so the parts are joined."""
    return "\n".join(_STATIC.joinpath(f"{each}.js").read_text("utf-8") for each in ("dom", "parts", *names))


def style(*names: str) -> str:
    return "\n".join(_STATIC.joinpath(f"{each}.css").read_text("utf-8") for each in ("widgets", *names))


def in_clicks(message: str) -> str:
    """An error's way out, as the name of a control and not as a call."""
    for call, control in _CONTROLS.items():
        message = message.replace(call, control)
    return message if len(message) < 1000 else f"{message[:400]} … {message[-400:]}"


def expect(given: Any, kind: type[T], widget: str) -> T:
    if hasattr(type(given), "_as_model"):  # An ORTModule. Importing its class would import torch.
        given = given._as_model()
    if not isinstance(given, kind):
        raise UsageError(f"{widget} takes an ortlab.{kind.__name__}, not {type(given).__name__}.")
    return given


class View(anywidget.AnyWidget):
    """The page sends `{"action": name, ...}`, which calls the method `_on_<name>`.

    It connects to the page only when it is displayed or put into a box, so a `Host`'s parts never do.
    """

    _css = style()
    error = traitlets.Unicode().tag(sync=True)
    _notice = traitlets.Unicode().tag(sync=True)
    _question = traitlets.Unicode().tag(sync=True)  # Why the last click waits for the user's consent.
    _stored_picture: Any = traitlets.List().tag(sync=True)  # The key and the output of its stored picture.
    children: tuple["View", ...] = ()
    _ipython_display_ = None  # ipywidgets 7 has one, which would keep IPython from `_repr_mimebundle_`.
    _host: "tuple[weakref.ref[Any], str] | None" = None
    _is_closed = False
    _waiting: tuple[Callable[[], None], dict[str, Any], Any] | None = None  # That click.

    def __init__(self, *sources: Events) -> None:
        """Make the widget. It shows as a cell's last line, or through `display`."""
        # A subclass calls `_attach` once `_changed` can cope, since another thread may call that at once.
        self._sources = list(sources)
        self._undo: list[Callable[[], None]] = []
        self._held_back = threading.local()  # Its `names` are the traits that wait for `hold_sync` to end.
        super().__init__()
        self.on_msg(self._received)
        self.observe(self._touched)
        static_previews.watch_containers()

    def open(self) -> None:
        """Does nothing, since `model_id` connects."""

    @property
    def model_id(self) -> str:
        if self.comm is None and not self._is_closed:
            self.layout.open()
            super().open()
        return str(self._model_id if self.comm is None else self.comm.comm_id)

    def send(self, content: Any, buffers: Any = None) -> None:
        super().send(content, buffers)
        if self._host and (host := self._host[0]()):
            host.send({"part": self._host[1], "content": content}, buffers)

    @contextlib.contextmanager
    def hold_sync(self) -> Iterator[None]:
        if hasattr(self._held_back, "names"):
            yield
            return
        names = self._held_back.names = set[str]()
        try:
            with super().hold_sync():
                yield
        finally:
            del self._held_back.names
            self._tell_host(names)

    def _join(self, host: "View", name: str) -> None:
        self._host = weakref.ref(host), name

    def _tell_host(self, names: set[str]) -> None:
        if names and self._host and (host := self._host[0]()):
            host._relay(self._host[1], self, names)  # noqa: SLF001

    def _touched(self, change: Any) -> None:
        if change.name == "_stored_picture":
            return
        if hasattr(self._held_back, "names"):
            self._held_back.names.add(change.name)
        else:
            self._tell_host({change.name})
        static_previews.touched(self, self._follows_a_run)

    def _follows_a_run(self) -> bool:
        """Whether more changes are about to come, so that the stored picture can wait."""
        return False

    @contextlib.contextmanager
    def _showing_warnings(self, *left_out: str) -> Iterator[None]:
        """A warning that a click causes would go to a log that nobody reads.

        Those that hold any of `left_out` are not shown.
        """
        self._notice = ""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            yield
        said = dict.fromkeys(str(each.message) for each in caught if issubclass(each.category, UserWarning))
        self._notice = "\n".join(text for text in said if not any(mark in text for mark in left_out))

    def _attach(self) -> None:
        self._undo += [source.subscribe(self._changed) for source in self._sources]

    def _detach(self) -> None:
        while getattr(self, "_undo", None):
            self._undo.pop()()

    @contextlib.contextmanager
    def _switching(self) -> Iterator[None]:
        """Around a change of `_sources`."""
        self._detach()
        yield
        if self._listens():
            self._attach()

    def _listens(self) -> bool:
        """Not while it is asleep or closed."""
        return not self._is_closed and not lifetime.is_asleep(self)

    def _changed(self, kind: str) -> None:
        raise NotImplementedError

    def _still(self) -> dict[str, Any]:
        """What pages without a kernel show, by MIME type."""
        return {}

    def _received(self, _: Any, message: dict[str, Any], buffers: Any) -> None:
        self.error = self._question = ""
        waiting, self._waiting = self._waiting, None
        if message["action"] in ("agree", "decline"):
            if message["action"] == "decline" or waiting is None:
                return
            grant, message, buffers = waiting
            grant()
        details = {name: value for name, value in message.items() if name != "action"}
        try:
            getattr(self, f"_on_{message['action']}")(*buffers, **details)
        except NeedsConsent as question:
            self._question, self._waiting = str(question), (question.grant, message, buffers)
        except Error as error:
            self.error = self._explained(error)
        except Exception as error:
            self.error = f"{type(error).__name__}: {error}"
            raise

    def _explained(self, error: BaseException) -> str:
        return in_clicks(str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}")

    def _unseen(self) -> None:
        """No cell shows it any longer."""

    def _sleep(self) -> None:
        self._unseen()
        self._detach()
        lifetime.disconnect(self)

    def _wake(self) -> None:
        if not self._is_closed and lifetime.reconnect(self):
            self._attach()
            for kind in ("trainable", "optimizer"):  # Between them, these bring every view up to date.
                self._changed(kind)

    def _repr_mimebundle_(self, **options: Any) -> Any:
        if self._is_closed:
            return {"text/plain": repr(self)}
        lifetime.shown(self)
        data, metadata = super()._repr_mimebundle_(**options) or ({}, {})
        return data | static_previews.beside(self) | {"text/plain": repr(self)}, metadata

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    def close(self) -> None:
        """Stop following the model or session, and remove the widget from the page.

        Example:
            >>> ortlab.widgets.LossPlot().close()
        """
        self._detach()
        self._is_closed = True
        if self.trait_has_value("comm"):  # Also called when a widget whose arguments were refused dies.
            super().close()


class ModelView(View):
    """A view of a model, or of a session's."""

    def __init__(self, given: Model | Session, widget: str) -> None:
        self._model = given.model if isinstance(given, Session) else expect(given, Model, widget)
        self._reads = False
        super().__init__(self._model.core.events)

    def _follows_a_run(self) -> bool:
        return any(run.status == "running" for run in list(self._model.core.runs))

    def _want_norms(self, wanted: bool) -> None:
        self._reads = wanted
        (self._model.core.norm_readers.add if wanted else self._model.core.norm_readers.discard)(self)

    def _attach(self) -> None:
        super()._attach()
        self._want_norms(self._reads)
        self._undo.append(lambda: self._model.core.norm_readers.discard(self))

    def _on_set(self, names: list[str], learn: bool) -> None:
        if names:  # No names would mean all.
            (self._model.unfreeze if learn else self._model.freeze)(*names)
