"""The names that public signatures use for their types."""

from ortlab.api.callbacks import CallbackLike, Callbacks
from ortlab.base.files import PathLike
from ortlab.base.typing import (
    Array,
    ArrayLike,
    Backward,
    Data,
    Dataset,
    Decay,
    Inputs,
    Metric,
    Metrics,
    ModelSource,
    OnnxBlock,
    Outputs,
    Rate,
    Rates,
    Setting,
    Shaped,
    Streamer,
    Targets,
    TensorTree,
)
from ortlab.losses.base import LossLike
from ortlab.optim.base import OptimizerLike

__all__ = [
    "Array",
    "ArrayLike",
    "Backward",
    "CallbackLike",
    "Callbacks",
    "Data",
    "Dataset",
    "Decay",
    "Inputs",
    "LossLike",
    "Metric",
    "Metrics",
    "ModelSource",
    "OnnxBlock",
    "OptimizerLike",
    "Outputs",
    "PathLike",
    "Rate",
    "Rates",
    "Setting",
    "Shaped",
    "Streamer",
    "Targets",
    "TensorTree",
]
