"""All the views of a session in one place."""

from __future__ import annotations

from html import escape
from typing import Any, ClassVar, cast

import traitlets

from ortlab.api.callbacks import Callbacks
from ortlab.api.session import Session
from ortlab.apps import fitting
from ortlab.apps.run_store import Shelf
from ortlab.apps.script import Opening
from ortlab.base import files
from ortlab.base.errors import DataError, UsageError, real_number, whole_number
from ortlab.base.files import PathLike
from ortlab.base.typing import Data
from ortlab.training.history import History
from ortlab.training.sources import Arrays
from ortlab.widgets import static_previews
from ortlab.widgets.code_view import ScriptView
from ortlab.widgets.extension_manager import ExtensionManager
from ortlab.widgets.fine_tuner import FineTuner
from ortlab.widgets.graph_view import GraphView
from ortlab.widgets.health_view import HealthView
from ortlab.widgets.host import Host
from ortlab.widgets.loss_picker import LossPicker
from ortlab.widgets.loss_plot import SessionPlot
from ortlab.widgets.optimizer_picker import RunPicker
from ortlab.widgets.parameter_table import ParameterTable
from ortlab.widgets.rate_finder import RateFinder
from ortlab.widgets.results import Results
from ortlab.widgets.run_controls import RunControls
from ortlab.widgets.runs_view import RunsView
from ortlab.widgets.save_view import SaveView
from ortlab.widgets.setup_view import SetupView
from ortlab.widgets.view import View, expect, script

_INHERITED = "The last run diverged and left these weights. Reset goes back to those from before it."


class Workbench(Host):
    """The whole job by clicks: choose what learns and how, press Start, look at the results, and save them.

    Args:
        session: The session to train. Without one, the Workbench asks for a model.
        data: A pair `(inputs, target)`, a data set or a loader, as for `fit`. Without it, the Workbench asks.
        validation: Data of the same kinds that is not trained on. The results are measured on it.
        epochs: How many passes over `data` a run makes.
        batch_size: The number of samples in a step, unless `data` gives its own batches.
        shuffle: Whether each epoch takes the samples in a new order.
        callbacks: `ortlab.Callback` objects, or functions to call with the session after each epoch.
        keep_mb: The megabytes for the weights of earlier runs. Past that, the oldest are dropped.

    Attributes:
        graph: Its `GraphView`. This and the next four exist once there is data.
        table: Its `ParameterTable`.
        picker: Its `OptimizerPicker`.
        plot: Its `LossPlot`.
        extensions: Its `ExtensionManager`.

    Example:
        >>> session = ortlab.Session(ortlab.toys.mlp([2, 8, 2]))
        >>> ortlab.widgets.Workbench(session, ortlab.toys.points("moons"), epochs=30)
        Workbench()
    """

    _kinds: ClassVar = {
        "setup": SetupView,
        "controls": RunControls,
        "loss": LossPicker,
        "plot": SessionPlot,
        "runs": RunsView,
        "results": Results,
        "health": HealthView,
        "save": SaveView,
        "graph": GraphView,
        "tuner": FineTuner,
        "extensions": ExtensionManager,
        "code": ScriptView,
        "table": ParameterTable,
        "picker": RunPicker,
        "finder": RateFinder,
    }
    _esm = script("workbench")
    _tabs: Any = traitlets.Dict().tag(sync=True)

    def __init__(
        self,
        session: Session | None = None,
        data: Data | None = None,
        validation: Data | None = None,
        epochs: int = 10,
        batch_size: int = 32,
        shuffle: bool = True,
        *,
        callbacks: Callbacks | None = None,
        keep_mb: float = 512,
    ) -> None:
        if session is not None or data is not None or validation is not None:
            expect(session, Session, "Workbench")
        if data is None and validation is not None:
            raise UsageError("validation comes with data. Pass both, or neither.")
        self._session, self._budget = session, int(real_number("keep_mb", keep_mb) * 2**20)
        self._arguments: dict[str, Any] = {"data": data, "validation": validation, "callbacks": callbacks}
        self._arguments |= {
            "epochs": whole_number("epochs", epochs),
            "batch_size": batch_size,
            "shuffle": shuffle,
        }
        if session is not None and data is not None:
            _refuse_what_no_click_can_mend(session, self._arguments)
        self._opening: Opening | None = None
        self._code: ScriptView | None = None
        self._runs: RunsView | None = None
        self._setup = SetupView(session, self._take_session, self._take_data) if data is None else None
        super().__init__()
        self._first: dict[str, View] = {"setup": self._setup} if self._setup else {}
        self._set_parts(self._first)
        if data is not None:
            self._arrange()

    @property
    def session(self) -> Session | None:
        """The session that it trains, or None until a model is chosen."""
        return self._session

    @property
    def data(self) -> Data | None:
        """The training data, or None until it is chosen."""
        return cast("Data | None", self._arguments["data"])

    @property
    def validation(self) -> Data | None:
        """The data that is held out, if any."""
        return cast("Data | None", self._arguments["validation"])

    @property
    def code(self) -> str:
        """The Python that repeats what happened here, given `session`, `data` and `validation`."""
        return self._code.code if self._code else ""

    @property
    def runs(self) -> dict[str, History]:
        """The history of each earlier run of this model, by the run's name."""
        return (
            {name: run.history for name, run in Shelf.of(self._session).runs.items()} if self._session else {}
        )

    def reset(self) -> None:
        """Do what the Reset button does: keep the run among `runs`, and call `session.reset()`.

        Example:
            >>> session, data = ortlab.Session(ortlab.toys.mlp([2, 2])), ortlab.toys.points("blobs")
            >>> bench = ortlab.widgets.Workbench(session, data)
            >>> history = session.fit(data)
            >>> bench.reset()
            >>> len(bench.runs), session.history.loss
            (1, [])
        """
        self._working()[0].reset()

    def restore(self, run: str | None = None) -> None:
        """Keep the present run among `runs`, and go back to an earlier graph and its weights.

        The optimizer's state and the history start afresh.

        Args:
            run: A name in `runs`. With none, the model becomes what it was when a Workbench first saw it.

        Example:
            >>> session, data = ortlab.Session(ortlab.toys.mlp([2, 2])), ortlab.toys.points("blobs")
            >>> bench = ortlab.widgets.Workbench(session, data)
            >>> history = session.fit(data)
            >>> trained = session.evaluate(data)
            >>> bench.reset()
            >>> bench.restore(list(bench.runs)[0])
            >>> session.evaluate(data) == trained
            True
        """
        self._working()[0].restore(run)

    def save_script(self, path: PathLike) -> None:
        """Write the script from the Code tab, which repeats the training in a new process.

        Args:
            path: The Python file. A model or arrays that no file holds are copied to a folder that it names.

        Example:
            >>> session, data = ortlab.Session(ortlab.toys.mlp([2, 2])), ortlab.toys.points("blobs")
            >>> bench = ortlab.widgets.Workbench(session, data)
            >>> history = session.fit(data)
            >>> bench.save_script("train.py")
        """
        text = self._working()[1].script(keep=True)
        with files.replacing(path) as file:
            file.write(text.encode())

    def _working(self) -> tuple[RunsView, ScriptView]:
        if self._runs is None or self._code is None:
            raise UsageError("This Workbench has no model and data yet. Choose them first.")
        return self._runs, self._code

    def _take_session(self, session: Session, opening: Opening) -> None:
        self._stop()
        self._session, self._opening, self._code, self._runs = session, opening, None, None
        self._arguments = self._arguments | {"data": None, "validation": None}
        self._set_parts(self._first)

    def _take_data(self, data: Any, validation: Any, line: str | None, loss: str | None) -> None:
        assert self._session is not None
        self._stop()
        self._arguments = self._arguments | {"data": data, "validation": validation}
        self._arrange(line, loss)

    def _stop(self) -> None:
        if self._session and self._runs:
            self._session.stop()

    def _arrange(self, line: str | None = None, loss: str | None = None) -> None:
        """`line` is the code that read the data, and `loss` the one that suits it."""
        session, arguments = self._session, self._arguments
        assert session is not None
        shelf = Shelf.of(session)
        shelf.budget = self._budget
        inherited = shelf.serve(session)
        named = {name: arguments[name] for name in ("data", "validation", "callbacks")}
        code = self._code = self._code or ScriptView(session, named, self._opening or Opening(session))
        code.journal.name(named, line)
        if loss and fitting.loss_name(session.loss) == "CrossEntropy" and loss != "cross_entropy":
            session.loss = loss
        losses, controls = LossPicker(session, arguments), RunControls(session, arguments)
        example = losses.source.example if isinstance(losses.source, Arrays) else None
        self.graph, self.table = GraphView(session, inputs=example), ParameterTable(session.model)
        self.picker, self.plot = RunPicker(session, controls.steps_ahead), SessionPlot(session)
        self.extensions = ExtensionManager(session.model)
        runs = self._runs = RunsView(session, shelf, self.plot, code)
        controls.before_run, controls.reset = self.picker.before_run, runs.reset

        def restored(name: str | None) -> None:
            losses.check()
            if name:
                controls.allow_reset(f"The model has the weights of {name}. Start goes on from them.")

        runs.restored = restored
        if inherited:
            controls.allow_reset(_INHERITED)
        offer = fitting.wanted_by(arguments["data"], arguments["validation"])
        self._set_parts(
            self._first
            | {
                "controls": controls,
                "loss": losses,
                "plot": self.plot,
                "runs": runs,
                "results": Results(session, arguments),
                "health": HealthView(session, arguments, self.graph),
                "save": SaveView(session),
                "graph": self.graph,
                "tuner": FineTuner(session, offer.width if offer else 2),
                "extensions": self.extensions,
                "code": code,
                "table": self.table,
                "picker": self.picker,
                "finder": RateFinder(session, arguments, self.picker.use_rate),
            }
        )
        missing = session.model.diagnose().missing
        self._tabs = {
            "results": "Curves",
            "tools": "Extensions" if missing else "Fine-tune" if losses.state["offer"] else "Graph",
        }
        self._tell_tabs()

    @traitlets.observe("_tabs")
    def _tell_tabs(self, change: Any = None) -> None:
        for name, title in {"results": "Results", "health": "Health", "code": "Code"}.items():
            self._parts[name].show(title in self._tabs.values())

    def _still(self) -> dict[str, Any]:
        if self._runs is None or self._session is None:
            return {"text/html": "<p>A Workbench, which asks for a model and data when this cell runs.</p>"}
        history = self._session.history
        picture = static_previews.as_html(self.plot._still() or self.graph._still())
        line = f"<p>{escape(repr(history).removeprefix('History(').removesuffix(')'))}</p>" * bool(
            history.loss
        )
        return {"text/html": line + picture + self._runs.table()}


def _refuse_what_no_click_can_mend(session: Session, arguments: dict[str, Any]) -> None:
    """A target that does not fit may only need another head or loss, so the Workbench opens with it."""
    if session.model.diagnose().missing:
        return
    try:
        fitting.sources_of(session, arguments)
    except DataError:
        sets = [arguments[name] for name in ("data", "validation") if arguments[name] is not None]
        if not fitting.wanted_by(*sets) or not all(fitting.inputs_fit(session, each) for each in sets):
            raise
