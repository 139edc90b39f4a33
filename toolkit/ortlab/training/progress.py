"""How far a session has come."""

from dataclasses import dataclass, field
from typing import Any

from ortlab.step.memory import Buffer
from ortlab.step.state import State
from ortlab.training.history import History


@dataclass
class Cursor:
    """How far into an epoch the session is, and that epoch's sums of each loss and of its weights."""

    data: list[Any] = field(default_factory=list)  # Tells whether a later `fit` has the same batches.
    batches: int = 0
    sums: list[list[float]] = field(default_factory=list)


@dataclass
class Progress:
    """Everything that `reset` clears and `save` stores, besides the weights."""

    steps: int = 0
    epochs: int = 0
    cursor: Cursor = field(default_factory=Cursor)
    history: History = field(default_factory=History)
    state: State = field(default_factory=State)
    pending: dict[str, Buffer] = field(default_factory=dict)  # Gradients summed since the last update.
    gathered: int = 0  # How many steps those are from.
    steps_elsewhere: int = 0  # Those of an exported step, whose noise must not come again.
