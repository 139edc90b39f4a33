"""The first steps of an empty Workbench: a model, and then data."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import traitlets

from ortlab import toys
from ortlab.api import reading
from ortlab.api.loading import load
from ortlab.api.session import Session
from ortlab.apps import fitting
from ortlab.apps.script import Opening
from ortlab.base import files
from ortlab.base.errors import FileError, UsageError
from ortlab.base.tables import count_text, shown
from ortlab.graph.signature import shape_text
from ortlab.model.origin import Origin
from ortlab.optim.rules import AdamW
from ortlab.widgets import choosing
from ortlab.widgets.data_choice import DataChoice
from ortlab.widgets.view import View, script, style

_MODELS = (".onnx", ".ortlab")
_EXAMPLE = "ortlab.toys.mlp([64, 32, 10], 'relu')"


class SetupView(View):
    """`opened` gets a session and its opening. `ready` gets the data, the line that reads it, and a loss."""

    _esm = script("setup")
    _css = style("workbench")
    state: Any = traitlets.Dict().tag(sync=True)

    def __init__(
        self, session: Session | None, opened: Callable[..., None], ready: Callable[..., None]
    ) -> None:
        self._session, self._opened, self._ready = session, opened, ready
        self._stage, self._title = "data" if session else "model", "the session's model"
        self._folder, self._own_loss = Path.cwd(), session is not None
        self._choice: DataChoice | None = None
        self._upload: choosing.Upload | None = None
        self._names = session and session.model.core.schema.copy()
        self._data_title = ""
        super().__init__()
        self._refresh()

    def _changed(self, kind: str) -> None:
        """It follows nothing."""

    def _received(self, *message: Any) -> None:
        try:
            with self._showing_warnings():
                super()._received(*message)
        finally:
            self.send({"failed": bool(self.error)})

    def _refresh(self) -> None:
        stage, state = self._stage, dict[str, Any]()
        if self._session:
            model = self._session.model
            inputs, outputs = (
                ", ".join(f"{name} {shape_text(shape)}" for name, shape in ports.items())
                for ports in (model.inputs, model.outputs)
            )
            weights = count_text(
                sum(each.size for each in model.parameters.values() if each.kind == "weight")
            )
            state["model"] = [shown(self._title, 60), shown(f"{inputs} → {outputs} · {weights} weights", 160)]
        if stage == "data" and self._choice:
            state["preview"] = self._choice.preview()
        elif stage != "ready":
            state["folder"] = choosing.listing_of(
                self._folder, _MODELS if stage == "model" else reading.SUFFIXES
            )
            state["variables"] = choosing.model_variables() if stage == "model" else choosing.data_variables()
            state["accept"] = ",".join(_MODELS if stage == "model" else reading.SUFFIXES)
        self.state = state | {"stage": stage, "data": shown(self._data_title, 60)}

    def _take(self, session: Session, title: str, opening: Opening, own_loss: bool) -> None:
        self._opened(session, opening)
        self._session, self._title, self._own_loss = session, title, own_loss
        self._stage, self._choice, self._data_title, self._names = (
            "data",
            None,
            "",
            session.model.core.schema.copy(),
        )
        self._refresh()

    def _pick(self, title: str, given: Any, code: str | None) -> None:
        assert self._session is not None
        self._choice = DataChoice(title, given, code, self._session.model)
        self._refresh()

    def _on_browse(self, path: str) -> None:
        folder = files.as_path(path).absolute()
        choosing.listing_of(folder, ())  # One that cannot be read must not become the current one.
        self._folder = folder
        self._refresh()

    def _on_choose(self, path: str) -> None:
        """A path that is typed may be relative to the folder on show."""
        chosen = self._folder / files.as_path(path.strip().strip("\"'"))
        try:
            is_folder = chosen.is_dir()
        except OSError as error:
            raise FileError(f"Cannot read that path: {error.strerror}.") from error
        if self._stage != "model":
            self._pick(chosen.name, chosen, repr(str(chosen)))
        elif is_folder:
            self._on_browse(str(chosen))
        elif chosen.suffix.lower() == ".ortlab":
            session = Session.load(chosen)
            self._take(session, chosen.name, Opening(session, session_file=Origin(chosen, {})), True)
        else:
            session = Session(load(chosen))
            self._take(session, chosen.name, Opening(session), False)

    def _on_variable(self, name: str) -> None:
        given = choosing.variable(name)
        if self._stage != "model":
            self._pick(name, given, None)
            return
        session = given if isinstance(given, Session) else Session(given)
        self._take(session, name, Opening(session), session is given)

    def _on_example(self) -> None:
        digits = toys.digits()
        if self._stage == "model":
            session = Session(toys.mlp([64, 32, 10], "relu"), optimizer=AdamW(lr=0.01))
            self._take(session, "a small network", Opening(session, made_by=_EXAMPLE), False)
        self._pick("the digits", digits, "ortlab.toys.digits()")

    def _on_upload(self, piece: Any = b"", *, name: str, first: bool, last: bool) -> None:
        if first:
            if self._upload:
                self._upload.drop()
            self._upload = choosing.Upload(name)
        if self._upload is None:
            raise UsageError("The upload was broken off. Try again.")
        self._upload.add(piece)
        if last:
            path, self._upload = self._upload.finish(), None
            self._on_choose(str(path))

    def _on_option(self, name: str, value: Any) -> None:
        if self._choice:
            self._choice.set(name, value)
            self._refresh()

    def _on_use(self, holdout: Any = False) -> None:
        if self._stage != "data" or not self._choice or not self._session:
            return
        if holdout is not False:
            self._choice.set("holdout", holdout)
        session, (data, validation, line) = self._session, self._choice.read()
        if self._names and not session.core.engine.first_values.values and not session.model.core.operations:
            session.model.core.schema.restore(
                self._names
            )  # Those of data that was tried, and never trained on.
        self._ready(data, validation, line, None if self._own_loss else fitting.usual_loss(session, data))
        self._stage, self._data_title = "ready", self._choice.title
        self._refresh()

    def _on_back(self, stage: str) -> None:
        """Nothing is lost until something else is chosen."""
        if stage == "data" and self._stage == "data":
            self._choice = None
        self._stage = "data" if stage == "ready" and not self._data_title else stage
        self._refresh()
