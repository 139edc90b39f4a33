"""Views of a model or a session. Each click is a public call, and each public call shows in them."""

from ortlab.widgets.extension_manager import ExtensionManager
from ortlab.widgets.graph_view import GraphView
from ortlab.widgets.loss_plot import LossPlot
from ortlab.widgets.optimizer_picker import OptimizerPicker
from ortlab.widgets.parameter_table import ParameterTable
from ortlab.widgets.playground import Playground
from ortlab.widgets.workbench import Workbench

__all__ = [
    "ExtensionManager",
    "GraphView",
    "LossPlot",
    "OptimizerPicker",
    "ParameterTable",
    "Playground",
    "Workbench",
]
