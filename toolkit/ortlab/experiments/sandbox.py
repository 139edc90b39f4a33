"""The problem, the network and the session behind the Playground."""

import dataclasses
import time
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import ValueInfoProto

from ortlab.arrays import as_array, numbers
from ortlab.errors import DataError, UsageError, real_number, suggestion, whole_number
from ortlab.experiments import toys
from ortlab.graph import modes
from ortlab.graph.signature import Array
from ortlab.model.runnable import inference_graph
from ortlab.step.optimizers.base import Optimizer
from ortlab.step.optimizers.rules import BUILT_IN
from ortlab.training.callbacks import Callback
from ortlab.training.session import Session

OWN = "own"
MOST_LAYERS, MOST_WIDTH, MOST_CLASSES, MOST_POINTS = 6, 16, 6, 100_000
_COUNT = 500
_EPOCHS = 100_000


@dataclass(frozen=True)
class Settings:
    """`speed` is the most epochs a second, so that there is something to watch."""

    data: str = "circle"
    noise: float = 0.05
    layers: int = 2
    width: int = 6
    activation: str = "tanh"
    optimizer: str = "Adam"
    lr: float = 0.01
    batch_size: int = 32
    seed: int = 0
    speed: int = 30

    def __post_init__(self) -> None:
        for name, known in CHOICES.items():
            if (value := getattr(self, name)) not in known and (name, value) != ("data", OWN):
                raise UsageError(f"There is no {name} {value!r}. {suggestion(str(value), known)}")
        for name, (least, most) in _COUNTS.items():
            object.__setattr__(self, name, whole_number(name, getattr(self, name), least, most))
        object.__setattr__(self, "noise", real_number("noise", self.noise, below=10))
        object.__setattr__(self, "lr", real_number("lr", self.lr))

    def replace(self, changes: dict[str, Any]) -> "Settings":
        for name in changes.keys() - set(NAMES):
            raise UsageError(f"The playground has no setting {name!r}. {suggestion(name, NAMES)}")
        return dataclasses.replace(self, **changes)

    def make_optimizer(self) -> Optimizer:
        return BUILT_IN[self.optimizer](self.lr)


CHOICES = {"data": list(toys.DATA_SETS), "activation": list(toys.ACTIVATIONS), "optimizer": list(BUILT_IN)}
_COUNTS = {
    "layers": (0, MOST_LAYERS),
    "width": (1, MOST_WIDTH),
    "batch_size": (1, 10**6),
    "seed": (0, 2**53),
    "speed": (1, 10**6),
}
NAMES = [field.name for field in dataclasses.fields(Settings)]
LIVE = frozenset({"optimizer", "lr", "speed"})  # These change without a new network.


def own_points(given: Any) -> tuple[Array, Array]:
    if not isinstance(given, tuple | list) or len(given) != 2:
        raise DataError("Your own points are a tuple (x, labels), or else name a data set.")
    x, labels = numbers(given[0], np.dtype(np.float32), "x"), as_array(given[1], "The labels")
    if x.ndim != 2 or x.shape[1] != 2 or labels.shape != x.shape[:1] or not 0 < len(x) <= MOST_POINTS:
        raise DataError(
            f"Your own points are 1 to {MOST_POINTS:,} rows of two numbers, with a label each. These have "
            "shapes "
            f"{list(x.shape)} and {list(labels.shape)}."
        )
    labels = numbers(labels, np.dtype(np.int64), "The labels")
    if labels.min() < 0 or labels.max() >= MOST_CLASSES:
        raise DataError(
            f"The labels must be 0 to {MOST_CLASSES - 1}. For others, use np.unique(y, "
            "return_inverse=True)[1]."
        )
    return x.copy(), labels.copy()


class Sandbox(Callback):
    """One network on one data set. As a callback, it holds the run to the set speed."""

    def __init__(self, settings: Settings, own: tuple[Array, Array] | None) -> None:
        self.settings = settings
        if settings.data != OWN:
            self.x, self.labels = toys.points(settings.data, _COUNT, settings.noise, settings.seed)
            self.corners = np.array([[-1, -1], [1, 1]]) * max(3.2, 1.03 * float(np.abs(self.x).max()))
        elif own is None:
            raise UsageError("There are no points of your own yet. Pass data=(x, labels).")
        else:
            self.x, self.labels = own
            low, high = self.x.min(0).astype(float), self.x.max(0).astype(float)
            room = np.where(high > low, (high - low) * 0.08, np.maximum(np.abs(high), 1))
            self.corners = np.array([low - room, high + room])
        # Every fifth point is held out, so that the split does not depend on the points' order.
        self.held_out = np.arange(len(self.x)) % 5 == 4
        self.widths = [2, *[settings.width] * settings.layers, max(int(self.labels.max()) + 1, 2)]
        model = toys.mlp(self.widths, settings.activation, settings.seed)
        self.session = Session(model, optimizer=settings.make_optimizer(), seed=settings.seed, threads=1)
        skeleton = modes.copy_of(model.core.contents.without_floats)
        skeleton.graph.output.extend(
            ValueInfoProto(name=f"hidden{at + 1}.output") for at in range(settings.layers)
        )
        self._graph, self._due = inference_graph(skeleton, model.core.contents, threads=1), 0.0

    @property
    def arguments(self) -> dict[str, Any]:
        """For `session.start`."""
        data, validation = ((self.x[rows], self.labels[rows]) for rows in (~self.held_out, self.held_out))
        shared = {"epochs": _EPOCHS, "batch_size": self.settings.batch_size, "callbacks": [self]}
        return {"data": data, "validation": validation if self.held_out.any() else None, **shared}

    def on_epoch(self, session: Session) -> None:
        self._due = max(self._due + 1 / self.settings.speed, time.monotonic() - 0.1)
        while (
            (wait := self._due - time.monotonic()) > 0
            and session.core.control
            and not session.core.control.stopping()
        ):
            time.sleep(min(wait, 0.02))

    def maps(self, side: int) -> list[Array]:
        """The class probabilities, and each hidden layer's output, on a grid with its top row first.

        It does not wait for a step: a picture may mix two updates.
        """
        (left, bottom), (right, top) = self.corners
        middles = (np.arange(side) + 0.5) / side
        grid = np.stack(np.meshgrid(left + (right - left) * middles, top - (top - bottom) * middles), -1)
        logits, *hidden = self._graph.run({"x": grid.reshape(-1, 2).astype(np.float32)}).values()
        logits = np.nan_to_num(logits.astype(float))
        chances = np.exp(logits - logits.max(1, keepdims=True))
        return [chances / chances.sum(1, keepdims=True), *hidden]

    def setup_code(self) -> list[str]:
        own = self.settings
        if own.data == OWN:
            listed = len(self.x) <= 1000
            x, y = (f"np.array({each.tolist()})" if listed else "..." for each in (self.x, self.labels))
            lines = [f"x = {x}" + "  # Your own points." * (not listed), f"y = {y}"]
        else:
            lines = [f"x, y = ortlab.toys.points({own.data!r}, {_COUNT}, noise={own.noise}, seed={own.seed})"]
        validation = "(x[held_out], y[held_out])" if self.held_out.any() else "None"
        return [
            "import numpy as np",
            "import ortlab",
            "",
            *lines,
            "held_out = np.arange(len(x)) % 5 == 4",
            f"data, validation = (x[~held_out], y[~held_out]), {validation}",
            f"model = ortlab.toys.mlp({self.widths}, {own.activation!r}, seed={own.seed})",
            f"session = ortlab.Session(model, seed={own.seed}, threads=1)",
        ]
