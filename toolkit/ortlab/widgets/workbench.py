"""All the views of a session in one place."""

from typing import Any

import ipywidgets
import numpy as np

from ortlab.arrays import as_array
from ortlab.data.batches import Arrays, as_source
from ortlab.errors import DataError, whole_number
from ortlab.training.session import Session
from ortlab.widgets.code_view import CodeView
from ortlab.widgets.extension_manager import ExtensionManager
from ortlab.widgets.fine_tuner import FineTuner, has_head
from ortlab.widgets.graph_view import GraphView
from ortlab.widgets.loss_plot import LossPlot
from ortlab.widgets.optimizer_picker import OptimizerPicker
from ortlab.widgets.panel import Panel
from ortlab.widgets.parameter_table import ParameterTable
from ortlab.widgets.run_controls import RunControls
from ortlab.widgets.view import expect

_TABS = ("Graph", "Fine-tune", "Extensions", "Code")


class Workbench(Panel):
    """Choose what learns and how, press Start, and watch. The arguments are those of `session.start`."""

    def __init__(
        self,
        session: Session,
        data: Any,
        validation: Any = None,
        epochs: int = 10,
        batch_size: int = 32,
        shuffle: bool = True,
        *,
        callbacks: Any = None,
    ) -> None:
        model = expect(session, Session, "Workbench").model
        named = {"data": data, "validation": validation, "callbacks": callbacks}
        settings = {"epochs": whole_number("epochs", epochs), "batch_size": batch_size, "shuffle": shuffle}
        tab, example, classes = "Extensions", None, _classes_in(data)
        if not model.diagnose().missing:  # Better now than at the click, if the model can run already.
            try:
                sources = [
                    as_source(session.core.engine, each, batch_size)
                    for each in (data, validation)
                    if each is data or each is not None
                ]
                tab, example = "Graph", sources[0].example if isinstance(sources[0], Arrays) else None
            except DataError:  # An encoder's output fits no labels until it has a head.
                if has_head(model) or not classes:
                    raise
                tab = "Fine-tune"
                session.core.engine.forward.signature.clean(data[0], any_length=True)
        self.graph, self.table = GraphView(session, inputs=example), ParameterTable(model)
        self.picker, self.plot = OptimizerPicker(session), LossPlot(session)
        self.extensions = ExtensionManager(model)
        self._code = CodeView(session, named, ["model = session.model"])
        tabs = ipywidgets.Tab(
            [self.graph, FineTuner(model, classes or 2), self.extensions, self._code],
            titles=_TABS,
            selected_index=_TABS.index(tab),
        )
        side = ipywidgets.VBox([self.table, self.picker]).add_class("ortlab-column")
        columns = ipywidgets.Box([tabs.add_class("ortlab-tabs"), side]).add_class("ortlab-columns")
        super().__init__([RunControls(session, named | settings), self.plot, columns])
        self.add_class("ortlab-workbench")

    @property
    def code(self) -> str:
        """The Python that repeats what happened here, given `session`, `data` and `validation`."""
        return self._code.code

    def _still(self) -> dict[str, Any]:
        return self.plot._still() or self.graph._still()


def _classes_in(data: Any) -> int:
    """How many classes the labels suggest, or 0."""
    try:
        labels = (
            as_array(data[1], "The target") if isinstance(data, tuple) and len(data) == 2 else np.zeros(0)
        )
    except DataError:
        return 0
    return max(int(labels.max()) + 1, 0) if labels.size and labels.dtype.kind in "iu" else 0
