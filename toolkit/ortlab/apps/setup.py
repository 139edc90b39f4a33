"""The first steps of a Workbench: data and a model, in either order."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ortlab import toys
from ortlab.api import reading
from ortlab.api.loading import load
from ortlab.api.model import Model
from ortlab.api.session import Session
from ortlab.api.table_models import from_table
from ortlab.apps import fitting, variables
from ortlab.apps.data_choice import DataChoice
from ortlab.apps.data_preview import preview
from ortlab.apps.data_split import DataSplit
from ortlab.apps.file_access import Upload, unzip
from ortlab.apps.script import Opening, call_code
from ortlab.apps.workbench import Controller
from ortlab.base.errors import FileError, UsageError
from ortlab.base.tables import count_text, shown
from ortlab.data.image import decoding, folders
from ortlab.data.preprocessor import Preprocessor
from ortlab.graph.signature import shape_text
from ortlab.model.origin import Origin
from ortlab.optim.rules import AdamW
from ortlab.pretrained import repository

MODELS, DATA = (".onnx", ".ortlab"), (*reading.SUFFIXES, ".zip")
_SUFFIXES = {"start": (*DATA, *MODELS), "model": MODELS, "data": DATA}
_EXAMPLE = "ortlab.toys.mlp([64, 32, 10], 'relu')"
_HEAD_RATE, _TABLE_RATE = 0.01, 0.003


class Pretrained(NamedTuple):
    address: str
    title: str
    megabytes: int
    about: str


PRETRAINED = {
    "text": [
        Pretrained("hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx", "MiniLM", 90, "English, and quick"),
        Pretrained("hf://distilbert/distilbert-base-uncased", "DistilBERT", 270, "English; needs torch"),
        Pretrained(
            "hf://sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
            "Multilingual MiniLM",
            470,
            "50 languages",
        ),
    ],
    "images": [
        Pretrained("hf://facebook/dinov2-small", "DINOv2 small", 90, "learns from few pictures; needs torch"),
        Pretrained("hf://microsoft/resnet-50", "ResNet-50", 100, "quicker; needs torch"),
    ],
}


class Candidate(NamedTuple):
    """A model that has been chosen. `names` is its record from before any data was tried on it."""

    session: Session
    opening: Opening
    title: str
    has_own_loss: bool
    names: Preprocessor
    is_from_table: bool = False


class Setup:
    """Nothing of the present project is lost, or even stopped, until both a model and data are taken.

    `stage` is "start", "model" or "data" while one is being looked for, "check" for the preview, or "ready".
    """

    def __init__(
        self, controller: Controller, session: Session | None, get_variables: Callable[[], Mapping[str, Any]]
    ) -> None:
        self._controller, self._access = controller, controller.access
        self._variables = get_variables if self._access.root is None else dict
        self.stage, self._folder = "start", self._access.home
        self.candidate: Candidate | None = None
        self.choice: DataChoice | None = None
        self._taken: dict[DataSplit, tuple[Candidate, DataChoice]] = {}
        self._upload: Upload | None = None
        if session is not None:
            self._propose(session, "the session's model", has_own_loss=True)

    def state(self) -> dict[str, Any]:
        stage, project = self.stage, self._controller.project
        state: dict[str, Any] = {"stage": stage, "can_cancel": project is not None}
        if self.candidate:
            state["model"] = [shown(self.candidate.title, 60), _described(self.candidate.session.model)]
        if self.choice:
            state["data"] = shown(self.choice.title, 60)
        if stage == "check" and self.choice:
            state["preview"] = view = preview(self.choice, self.candidate and self.candidate.session.model)
            state["pretrained"] = (
                [] if self.candidate else [list(each) for each in PRETRAINED.get(view["kind"], ())]
            )
        elif stage in _SUFFIXES:
            state["folder"] = self._access.listing(self._folder, _SUFFIXES[stage])
            for row in state["folder"]["rows"]:
                row.append(_content_of(self._folder / row[1]) if row[2] is None else None)
            models = [] if stage == "data" else variables.models_in(self._variables())
            state["variables"] = models + ([] if stage == "model" else variables.data_in(self._variables()))
            state["accept"] = ",".join(_SUFFIXES[stage])
        return state

    def browse(self, path: str) -> None:
        folder = self._access.locate(path, self._folder).resolve()
        self._access.listing(folder, ())  # One that cannot be read must not become the current one.
        self._folder = folder

    def choose(self, typed: str) -> None:
        """A model or data. A path may be relative to the folder on show."""
        if repository.is_on_hub(typed.strip()):
            self._propose(Session(self._load(typed)), typed.strip().removeprefix(repository.SCHEME))
            return
        path = self._access.locate(typed, self._folder)
        try:
            is_folder, suffix = path.is_dir(), path.suffix.lower()
        except OSError as error:
            raise FileError(f"Cannot read that path: {error.strerror}.") from error
        if suffix == ".ortlab" and not is_folder:
            session = Session.load(path)
            self._propose(session, path.name, True, session_file=Origin(path, {}))
        elif _holds_a_model(path) if is_folder else suffix == ".onnx" or self.stage == "model":
            self._propose(Session(self._load(str(path))), path.name)
        elif self.stage == "model":
            self.browse(str(path))
        else:
            path = unzip(path, tuple(decoding.SUFFIXES)) if suffix == ".zip" and not is_folder else path
            self._pick(path.name, path, repr(str(path)))

    def choose_variable(self, name: str) -> None:
        given = variables.find(self._variables(), name)
        if isinstance(given, Model | Session):
            self._propose(
                given if isinstance(given, Session) else Session(given), name, isinstance(given, Session)
            )
        else:
            self._pick(name, given, None)

    def choose_example(self) -> None:
        digits = toys.digits()
        if self.stage != "data" or self.candidate is None:
            session = Session(toys.mlp([64, 32, 10], "relu"), optimizer=AdamW(lr=_HEAD_RATE))
            self._propose(session, "a small network", made_by=_EXAMPLE)
        self._pick("the digits", digits, "ortlab.toys.digits()")

    def upload(self, piece: Any, name: str, first: bool, last: bool) -> None:
        if first:
            if self._upload:
                self._upload.drop()
            self._upload = Upload(self._access, name, _SUFFIXES["start"])
        if (upload := self._upload) is None:
            raise UsageError("The upload was broken off. Try again.")
        self._upload = None
        upload.add(piece)
        if last:
            self.choose(str(upload.finish()))
        else:
            self._upload = upload

    def set_option(self, name: str, value: Any) -> None:
        self._chosen.set(name, value)

    def set_kind(self, column: str, kind: str) -> None:
        self._chosen.kinds = self._chosen.kinds | {column: kind}

    def use(self) -> None:
        """Takes the data for the chosen model. With none, a table gets a new network."""
        choice, candidate = self._chosen, self.candidate
        self._ask()
        if candidate is None:
            split = choice.read(None)
            kinds: dict[str, Any] = {"kinds": choice.kinds} if choice.kinds else {}
            session = Session(from_table(split.data, **kinds), optimizer=AdamW(lr=_TABLE_RATE))
            made_by = split.line and call_code("ortlab.from_table", "data", **kinds)
            candidate = self._candidate(session, "a new network", True, made_by=made_by, reading=split.line)
            self._take(candidate._replace(is_from_table=True), split)
            return
        model, project = candidate.session.model, self._controller.project
        if (
            project
            and project.session is candidate.session
            and project.is_untouched
            and choice.kind != "table"
        ):
            model.core.preprocessor.restore(candidate.names)  # Those of data that was never trained on go.
        self._take(candidate, choice.read(model))

    def use_pretrained(self, typed: str) -> None:
        """Gives a model a new head for the data, and lets only that learn."""
        choice, name = self._chosen, typed.strip().strip("\"'").removeprefix("https://huggingface.co/")
        self._ask()
        if not repository.is_on_hub(name) and name.count("/") == 1 and not self._access.locate(name).exists():
            name = repository.SCHEME + name
        model = self._load(name)
        title = Path(name.partition("/onnx/")[0]).name
        candidate = self._candidate(Session(model, optimizer=AdamW(lr=_HEAD_RATE)), title, False)
        split = choice.read(model)
        offer = fitting.for_new_head(split.data, split.validation)

        def adapt() -> None:
            if offer is None:  # A language model, or masks.
                candidate.session.optimizer = AdamW(lr=1e-4)
                return
            model.replace_head(offer.classes)
            model.preset("head")
            if offer.loss == "mse":  # Read for the new head, the data decides its units and so the loss.
                self._taken[again := choice.read(model)] = self._taken[split]
                self._controller.use(again)
            else:
                candidate.session.loss = offer.loss

        self._take(candidate, split, adapt)

    def go_back(self, stage: str) -> None:
        """To look for another "model" or other "data", to the preview, or to the present project."""
        if stage == "ready":
            if self._controller.project:
                self.follow()
        elif stage == "new model":
            self.candidate = None
            self.stage = "check" if self.choice and self.choice.kind in ("table", *PRETRAINED) else "model"
        elif stage == "check" and self.choice:
            # A network that was made for a table is made anew, since its graph holds the columns' statistics.
            self.candidate = None if self.candidate and self.candidate.is_from_table else self.candidate
            self.stage = stage
        elif stage in ("model", "data"):
            self.stage = stage

    def follow(self) -> None:
        """Shows the model and the data of the present project, which a return to a run may have changed."""
        if (split := self._controller.working.split) in self._taken:
            self.candidate, choice = self._taken[split]
            self.choice = choice.copy()
        self.stage = "ready"

    @property
    def _chosen(self) -> DataChoice:
        if self.stage != "check" or self.choice is None:
            raise UsageError("Choose the data first.")
        return self.choice

    def _ask(self) -> None:
        if self._controller.project:
            self._controller.project.ask_before_keeping()

    def _load(self, typed: str) -> Model:
        if not repository.is_on_hub(address := typed.strip()):
            path = self._access.locate(typed, self._folder)
            self._access.check_model(path)
            return load(path)
        if self._access.root and not any(
            address == each.address for kind in PRETRAINED.values() for each in kind
        ):
            raise UsageError("This Workbench downloads only the models that it lists.")
        return load(address)

    def _candidate(self, session: Session, title: str, has_own_loss: bool, **how: Any) -> Candidate:
        opening = Opening(session, self._access.home, **how)
        return Candidate(session, opening, title, has_own_loss, session.model.core.preprocessor.copy())

    def _propose(self, session: Session, title: str, has_own_loss: bool = False, **how: Any) -> None:
        self.candidate = self._candidate(session, title, has_own_loss, **how)
        self.stage = "check" if self.choice else "data"

    def _pick(self, title: str, given: Any, code: str | None) -> None:
        self.choice = DataChoice(title, given, code, self._access, self._variables)
        needs_a_model = self.candidate is None and self.choice.kind in ("arrays", "batches")
        self.stage = "model" if needs_a_model else "check"

    def _take(self, candidate: Candidate, split: DataSplit, adapt: Callable[[], None] = lambda: None) -> None:
        controller, session = self._controller, candidate.session
        if controller.project is None or controller.project.session is not session:
            controller.open(session, candidate.opening, candidate.title)
        splits = {run.split for run in controller.runs.every_run()} | {controller.working.split}
        self._taken = {each: pair for each, pair in self._taken.items() if each in splits}
        self._taken[split] = candidate, self._chosen.copy()
        controller.use(split)
        try:
            adapt()
            loss = None if candidate.has_own_loss else fitting.usual_loss(session, split.data)
            if loss not in (None, "cross_entropy") and fitting.loss_name(session.loss) == "CrossEntropy":
                session.loss = loss
        finally:
            self.follow()
            controller.events.emit("project")


def _holds_a_model(folder: Path) -> bool:
    try:
        return (folder / "config.json").is_file() or (folder / "onnx" / "model.onnx").is_file()
    except OSError:  # The user may not look into it.
        return False


def _content_of(folder: Path) -> str | None:
    """What the folder's button would use."""
    return "model" if _holds_a_model(folder) else "images" if folders.may_hold_pictures(folder) else None


def _described(model: Model) -> str:
    def ports(shapes: Mapping[str, Any], noun: str) -> str:
        if len(shapes) > 2:
            return f"{len(shapes)} {noun}"
        return ", ".join(f"{name} {shape_text(shape)}" for name, shape in shapes.items())

    weights = count_text(sum(each.size for each in model.parameters.values() if each.kind == "weight"))
    return shown(
        f"{ports(model.inputs, 'inputs')} → {ports(model.outputs, 'outputs')} · {weights} weights", 160
    )
