"""All the views of a session in one place."""

from typing import Any

import ipywidgets

from ortlab.errors import whole_number
from ortlab.training.batches import as_source
from ortlab.training.session import Session
from ortlab.widgets.extension_manager import ExtensionManager
from ortlab.widgets.graph_view import GraphView
from ortlab.widgets.loss_plot import LossPlot
from ortlab.widgets.optimizer_picker import OptimizerPicker
from ortlab.widgets.parameter_table import ParameterTable
from ortlab.widgets.run_controls import RunControls
from ortlab.widgets.view import expect


class Workbench(ipywidgets.VBox):  # type: ignore[misc]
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
        self._parts: list[Any] = []
        expect(session, Session, "Workbench")
        incomplete = bool(session.model.diagnose().missing)
        for given in (data, validation):  # Better now than at the click, if the model can run already.
            if not incomplete and (given is data or given is not None):
                as_source(session._engine, given, batch_size)
        settings = {
            "validation": validation,
            "epochs": whole_number("epochs", epochs),
            "batch_size": batch_size,
            "shuffle": shuffle,
            "callbacks": callbacks,
        }
        self.graph, self.table = GraphView(session), ParameterTable(session.model)
        self.picker, self.plot = OptimizerPicker(session), LossPlot(session)
        controls = RunControls(session, data, settings)
        side = ipywidgets.VBox([self.table, self.picker]).add_class("ortlab-column")
        self.extensions = ExtensionManager(session.model)
        tabs = ipywidgets.Tab(
            [self.graph, self.extensions], titles=("Graph", "Extensions"), selected_index=int(incomplete)
        )
        columns = ipywidgets.Box([tabs.add_class("ortlab-tabs"), side]).add_class("ortlab-columns")
        self._parts += [
            self.graph,
            self.table,
            self.picker,
            self.plot,
            self.extensions,
            controls,
            tabs,
            side,
            columns,
        ]
        super().__init__([controls, self.plot, columns])
        self.add_class("ortlab-workbench")

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        return {**super()._repr_mimebundle_(**options), **(self.plot._still() or self.graph._still())}

    def __repr__(self) -> str:
        return "Workbench()"

    def close(self) -> None:
        """Stop following the session. A run goes on."""
        while self._parts:
            self._parts.pop().close()
        if "comm" in self._trait_values:
            super().close()
