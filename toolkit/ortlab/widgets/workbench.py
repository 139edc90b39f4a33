"""All the views of a session in one place."""

from __future__ import annotations

from html import escape
from typing import Any, ClassVar, cast

import traitlets

from ortlab.api.callbacks import Callbacks
from ortlab.api.session import Session
from ortlab.apps.file_access import FileAccess
from ortlab.apps.setup import Setup
from ortlab.apps.workbench import Controller
from ortlab.base import files
from ortlab.base.errors import UsageError, real_number, whole_number
from ortlab.base.files import PathLike
from ortlab.base.typing import Data
from ortlab.training.history import History
from ortlab.widgets import front_end, static_previews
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
from ortlab.widgets.run_controls import ProjectControls
from ortlab.widgets.runs_view import RunsView
from ortlab.widgets.save_view import SaveView
from ortlab.widgets.setup_view import SetupView
from ortlab.widgets.try_view import TryView
from ortlab.widgets.view import View, expect, script

# The parts that rest while their tab is closed.
_RESTING = {"results": "Results", "try": "Try", "health": "Health", "code": "Code"}


class Workbench(Host):
    """The whole job by clicks: from data and a model, through training, to a file that you have tried.

    Args:
        session: The session to train. Without one, the Workbench asks for data and a model.
        data: A pair `(inputs, target)`, a data set or a loader, as for `fit`. Without it, the Workbench asks.
        validation: Data of the same kinds that is not trained on. The results are measured on it.
        epochs: How many passes over `data` a run makes.
        batch_size: The number of samples in a step, unless `data` gives its own batches.
        shuffle: Whether each epoch takes the samples in a new order.
        callbacks: `ortlab.Callback` objects, or functions to call with the session after each epoch.
        keep_mb: The megabytes for the weights of earlier runs. Past that, the oldest are dropped.
        root: The only folder that the page may list, read and write, for a page that others visit. It then
            offers no variables, replaces no file and loads no op library. Under Voilà, by default the
            notebook's folder.

    Attributes:
        graph: Its `GraphView`. This and the next four exist once there is data.
        table: Its `ParameterTable`.
        picker: Its `OptimizerPicker`.
        plot: Its `LossPlot`.
        extensions: Its `ExtensionManager`.
        error: Why the last click failed, or an empty string.

    Example:
        >>> session = ortlab.Session(ortlab.toys.mlp([2, 8, 2]))
        >>> ortlab.widgets.Workbench(session, ortlab.toys.points("moons"), epochs=30)
        Workbench()
    """

    _kinds: ClassVar = {
        "setup": SetupView,
        "controls": ProjectControls,
        "loss": LossPicker,
        "plot": SessionPlot,
        "runs": RunsView,
        "results": Results,
        "try": TryView,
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
    _tabs: Any = traitlets.Dict().tag(sync=True)  # The title of the open tab in each group.
    _open_tabs = frozenset[str]()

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
        root: PathLike | None = None,
    ) -> None:
        if session is not None or data is not None or validation is not None:
            expect(session, Session, "Workbench")
        if data is None and validation is not None:
            raise UsageError("validation comes with data. Pass both, or neither.")
        settings = {
            "epochs": whole_number("epochs", epochs),
            "batch_size": batch_size,
            "shuffle": shuffle,
            "callbacks": callbacks,
        }
        access = FileAccess(front_end.served_folder() if root is None else root)
        controller = self._controller = Controller(
            access, settings, int(real_number("keep_mb", keep_mb) * 2**20)
        )
        self._setup = Setup(controller, session, front_end.variables) if data is None else None
        if session is not None and data is not None:
            controller.open_given(session, data, validation)
        super().__init__()
        self._sources = [controller.events]
        self._set_parts({"setup": SetupView(controller, self._setup)} if self._setup else {})
        self._attach()
        if controller.project:
            self._arrange()

    @property
    def session(self) -> Session | None:
        """The session that it trains, or None until a model is chosen."""
        chosen = self._controller.project or (self._setup and self._setup.candidate)
        return chosen.session if chosen else None

    @property
    def data(self) -> Data | None:
        """The training data, or None until it is chosen."""
        project = self._controller.project
        return cast("Data | None", project and project.arguments["data"])

    @property
    def validation(self) -> Data | None:
        """The data that is held out, if any."""
        project = self._controller.project
        return cast("Data | None", project and project.arguments["validation"])

    @property
    def code(self) -> str:
        """The Python that repeats what happened here, given `session`, `data` and `validation`."""
        project = self._controller.project
        return "\n".join(["model = session.model", *project.journal.code()]) + "\n" if project else ""

    @property
    def runs(self) -> dict[str, History]:
        """The history of each earlier run, by the run's name."""
        return {name: run.history for name, run in self._controller.runs.runs.items()}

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
        self._controller.working.reset()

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
        self._controller.restore(run)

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
        text = self._controller.working.script(keep=True)
        with files.replacing(path) as file:
            file.write(text.encode())

    def _changed(self, kind: str) -> None:
        if kind == "project":
            with front_end.outside_any_cell():
                self._arrange()

    def _attach(self) -> None:
        super()._attach()
        self._undo.append(self._let_go)

    def _let_go(self) -> None:
        if project := self._controller.project:
            project.let_go()

    def _sleep(self) -> None:
        if "controls" in self._parts:
            # The run ends while its project still follows it.
            self._parts["controls"]._unseen()  # noqa: SLF001
            self._controller.working.journal.break_off()
        super()._sleep()

    def _wake(self) -> None:
        if not self._is_closed and (project := self._controller.project):
            project.follow()  # Before the parts, which show what it has noted.
        super()._wake()

    def _arrange(self) -> None:
        """Makes the views of the present project."""
        controller, project = self._controller, self._controller.working
        session, arguments, losses = project.session, project.arguments, LossPicker(project)
        self.graph, self.table = GraphView(session, inputs=losses.example), ParameterTable(session.model)
        self.picker, self.plot = RunPicker(session, project.runner.steps_ahead), SessionPlot(session)
        self.extensions = ExtensionManager(session.model)
        if controller.access.root:
            self.extensions._lock()  # noqa: SLF001
        project.runner.before_run = self.picker.before_run
        self._runs_view = RunsView(controller, self.plot)
        parts: dict[str, View] = {
            "controls": ProjectControls(project),
            "loss": losses,
            "plot": self.plot,
            "runs": self._runs_view,
            "results": Results(project),
            "try": TryView(project),
            "health": HealthView(session, arguments, self.graph),
            "save": SaveView(controller),
            "graph": self.graph,
            "tuner": FineTuner(project),
            "extensions": self.extensions,
            "code": ScriptView(project),
            "table": self.table,
            "picker": self.picker,
            "finder": RateFinder(session, arguments, self.picker.use_rate),
        }
        self._set_parts(self._parts | parts)
        tool = (
            "Extensions"
            if session.model.diagnose().missing
            else "Fine-tune"
            if losses.state["offer"]
            else "Graph"
        )
        self._tabs = {"results": "Curves", "tools": tool}

    def _on_tab(self, group: str, title: str) -> None:
        self._tabs = self._tabs | {group: title}

    @traitlets.observe("_tabs")
    def _tell_tabs(self, change: Any) -> None:
        before, self._open_tabs = self._open_tabs, frozenset(change.new.values())
        for name, title in _RESTING.items():
            if name in self._parts and title in before ^ self._open_tabs:
                self._parts[name].show(title in self._open_tabs)

    def _still(self) -> dict[str, Any]:
        if (project := self._controller.project) is None or "runs" not in self._parts:
            return {"text/html": "<p>A Workbench, which asks for data and a model when this cell runs.</p>"}
        history = project.session.history
        summary = escape(repr(history).removeprefix("History(").removesuffix(")"))
        picture = static_previews.as_html(self.plot._still() or self.graph._still())
        return {
            "text/html": (f"<p>{summary}</p>" if history.loss else "") + picture + self._runs_view.table()
        }
