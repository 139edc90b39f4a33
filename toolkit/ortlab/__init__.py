"""Open any ONNX file in a notebook, choose what learns, and watch it train on ONNX Runtime."""

import importlib
from typing import TYPE_CHECKING, Any

from ortlab.base import display
from ortlab.base.errors import (
    DataError,
    DivergedError,
    Error,
    ExtensionError,
    FileError,
    InstallationError,
    ModelError,
    OutOfMemoryError,
    UsageError,
)
from ortlab.base.installation import doctor

if TYPE_CHECKING:
    from ortlab import extensions, losses, optim, schedules, toys, widgets
    from ortlab.api.callbacks import Callback, EarlyStopping
    from ortlab.api.checkpoint import Checkpoint
    from ortlab.api.comparison import compare
    from ortlab.api.generator import Generator
    from ortlab.api.loading import load
    from ortlab.api.model import Model
    from ortlab.api.predictor import Predictor
    from ortlab.api.reading import read_data
    from ortlab.api.session import Session
    from ortlab.api.table_models import from_table
    from ortlab.api.tensorboard import TensorBoard
    from ortlab.api.timing import time_binding
    from ortlab.experiments.rates import find_lr
    from ortlab.experiments.sweeps import sweep
    from ortlab.model.parameter import Parameter
    from ortlab.pytorch.importing import from_torch, to_torch
    from ortlab.pytorch.language_models import export_generator
    from ortlab.pytorch.module import ORTModule
    from ortlab.training.history import History

__all__ = [
    "Callback",
    "Checkpoint",
    "DataError",
    "DivergedError",
    "EarlyStopping",
    "Error",
    "ExtensionError",
    "FileError",
    "Generator",
    "History",
    "InstallationError",
    "Model",
    "ModelError",
    "ORTModule",
    "OutOfMemoryError",
    "Parameter",
    "Predictor",
    "Session",
    "TensorBoard",
    "UsageError",
    "compare",
    "doctor",
    "export_generator",
    "extensions",
    "find_lr",
    "from_table",
    "from_torch",
    "load",
    "losses",
    "optim",
    "read_data",
    "schedules",
    "sweep",
    "time_binding",
    "to_torch",
    "toys",
    "widgets",
]

# Imported on first use, so that `import ortlab` is quick, and `doctor` works when the runtime does not.
_HOMES = {
    "compare": "api.comparison",
    "from_table": "api.table_models",
    "read_data": "api.reading",
    "find_lr": "experiments.rates",
    "sweep": "experiments.sweeps",
    "export_generator": "pytorch.language_models",
    "time_binding": "api.timing",
    "Predictor": "api.predictor",
    "Generator": "api.generator",
    "Callback": "api.callbacks",
    "EarlyStopping": "api.callbacks",
    "Checkpoint": "api.checkpoint",
    "TensorBoard": "api.tensorboard",
    "History": "training.history",
    "Model": "api.model",
    "ORTModule": "pytorch.module",
    "Parameter": "model.parameter",
    "Session": "api.session",
    "from_torch": "pytorch.importing",
    "load": "api.loading",
    "to_torch": "pytorch.importing",
}

display.register(lambda: importlib.import_module("ortlab.widgets.presenter"))


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'ortlab' has no attribute '{name}'")
    module = importlib.import_module(f"ortlab.{_HOMES.get(name, name)}")
    globals()[name] = getattr(module, name) if name in _HOMES else module
    return globals()[name]


def __dir__() -> list[str]:
    return list(__all__)
