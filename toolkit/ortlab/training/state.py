"""What a trainer builds up as it goes, and what it was asked to do."""

from collections.abc import Callable
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

from ortlab.base.errors import real_number, whole_number
from ortlab.model.snapshot import Snapshot
from ortlab.step.state import OptimizerState
from ortlab.training.accumulation import GradientSum
from ortlab.training.history import History


@dataclass
class Cursor:
    """How far into an epoch the session is, and that epoch's sums of each loss and of its weights."""

    data: list[Any] = field(default_factory=list)  # Tells whether a later `fit` has the same batches.
    batches: int = 0
    sums: list[list[float]] = field(default_factory=list)


@dataclass
class BestEpoch:
    """What early stopping has seen of one result. It outlasts a crash, so that the run can go on."""

    epoch: int  # Counted from 1.
    weights: Snapshot
    seen: int  # The last epoch that was judged.


@dataclass
class TrainState:
    """Everything that `reset` clears and `save` stores, besides the weights."""

    steps: int = 0
    epochs: int = 0
    cursor: Cursor = field(default_factory=Cursor)
    history: History = field(default_factory=History)
    optimizer: OptimizerState = field(default_factory=OptimizerState)
    pending: list[GradientSum] = field(default_factory=list)  # The gradients since the last update.
    accumulated: int = 0  # How many steps those are from.
    steps_elsewhere: int = 0  # Those of an exported step, whose noise must not come again.
    best: dict[str, BestEpoch] = field(
        default_factory=dict
    )  # By the result that is watched, until a run ends.


class Run:
    """One call of `fit` or `start`: its arguments, and the steps that it will take.

    The trainer keeps its latest run. A run that has ended does not hold the trainer in turn, so that a
    session that is dropped is freed at once, without the cycle collector.
    """

    def __init__(
        self,
        data: Any,
        validation: Any,
        epochs: int,
        batch_size: int,
        shuffle: bool,
        callbacks: Any,
        cache_mb: float,
    ) -> None:
        self.arguments: dict[str, Any] = {
            "data": data,
            "validation": validation,
            "epochs": whole_number("epochs", epochs, least=0),
            "batch_size": int(batch_size) if isinstance(batch_size, Integral) else batch_size,
            "shuffle": bool(shuffle),
            "callbacks": callbacks,
            "cache_mb": real_number("cache_mb", cache_mb),
        }
        self.first_step = 0
        self.steps: int | None = None  # Unknown for data that has no length.
        # While it trains: what identifies the data of an epoch, given the number of batches taken.
        self.identity: Callable[[int], list[Any]] | None = None
