"""The Playground's settings, checked."""

import dataclasses
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from ortlab import toys
from ortlab.base import config
from ortlab.base.errors import UsageError, real_number, suggestion, whole_number
from ortlab.optim.base import Optimizer

CLASSIFICATION, REGRESSION = "classification", "regression"
MOST_LAYERS, MOST_WIDTH = 6, 16
OPTIMIZERS = config.built_in(Optimizer)
CHOICES = {
    "task": [CLASSIFICATION, REGRESSION],
    "activation": list(toys.ACTIVATIONS),
    "optimizer": list(OPTIMIZERS),
}
LIVE = frozenset({"optimizer", "lr", "l1", "l2", "speed"})  # These change without a new network.
_COUNTS = {"layers": (0, MOST_LAYERS), "batch_size": (1, 10**6), "seed": (0, 2**53), "speed": (1, 10**6)}
_BELOW = {"noise": 10, "lr": 3e38, "l1": 1e6, "l2": 1e6, "holdout": 1}


@dataclass(frozen=True)
class Settings:
    """`width` is a tuple only if the layers differ. An error about a number begins with its name."""

    data: str = "circle"
    noise: float = 0.05
    layers: int = 2
    width: int | tuple[int, ...] = 6
    activation: str = "tanh"
    optimizer: str = "Adam"
    lr: float = 0.01
    batch_size: int = 32
    seed: int = 0
    speed: int = 30
    task: str = CLASSIFICATION
    features: tuple[str, ...] = ("x1", "x2")
    holdout: float = 0.2
    l1: float = 0.0
    l2: float = 0.0

    def __post_init__(self) -> None:
        for name, known in CHOICES.items():
            if not isinstance(value := getattr(self, name), str) or value not in known:
                raise UsageError(f"There is no {name} {value!r:.60}. {suggestion(str(value), known)}")
        checked: dict[str, Any] = {
            name: whole_number(name, getattr(self, name), *bounds) for name, bounds in _COUNTS.items()
        }
        for name, below in _BELOW.items():
            checked[name] = real_number(name, real_number(name, getattr(self, name)), below=below)
        features = toys.feature_names(self.features)
        checked["features"] = tuple(name for name in toys.FEATURES if name in features)
        given = self.width if isinstance(self.width, tuple) else (self.width,)
        widths = tuple(whole_number("width", each, most=MOST_WIDTH) for each in given)
        checked["width"] = widths if len(set(widths)) > 1 else widths[0]
        for name, value in checked.items():
            object.__setattr__(self, name, value)

    @property
    def widths(self) -> list[int]:
        """Those of the hidden layers."""
        return list(self.width) if isinstance(self.width, tuple) else [self.width] * self.layers

    def replace(self, changes: dict[str, Any]) -> "Settings":
        for name in changes.keys() - set(NAMES):
            raise UsageError(f"The playground has no setting {name!r}. {suggestion(name, NAMES)}")
        if isinstance(widths := changes.get("width"), list | tuple):
            if len(widths) > MOST_LAYERS:
                raise UsageError(f"width lists {len(widths)} layers, and there can be {MOST_LAYERS} at most.")
            if changes.get("layers", len(widths)) != len(widths):
                raise UsageError(
                    f"width lists {len(widths)} layers, but layers is {changes['layers']!r:.20}."
                )
            changes = changes | {"layers": len(widths), "width": tuple(widths) or self.width_of_new_layers}
        elif "layers" in changes and "width" not in changes and isinstance(self.width, tuple):
            count = whole_number("layers", changes["layers"], *_COUNTS["layers"])
            widths = [*self.width, *[self.width_of_new_layers] * count][:count]
            return self.replace(changes | {"width": widths})
        return dataclasses.replace(self, **changes)

    @property
    def width_of_new_layers(self) -> int:
        return self.width[-1] if isinstance(self.width, tuple) else self.width

    def make_optimizer(self) -> Optimizer:
        return OPTIMIZERS[self.optimizer](self.lr)


NAMES = [field.name for field in dataclasses.fields(Settings)]


class Setup(NamedTuple):
    """Settings that show one thing, and what to look for."""

    settings: dict[str, Any]
    lesson: str


SETUPS = {
    "overfitting": Setup(
        {"data": "moons", "noise": 0.5, "holdout": 0.9, "layers": 3, "width": 16, "activation": "relu"},
        "A large network learns 50 noisy points by heart. The training loss falls to 0, while the validation "
        "loss turns and rises. Then try an L2 of 0.01.",
    ),
    "too small": Setup(
        {"data": "spiral", "layers": 1, "width": 2},
        "Two neurons cannot draw a spiral, so both losses stay high however long it trains. Add neurons and "
        "layers.",
    ),
    "rate too high": Setup(
        {"optimizer": "SGD", "lr": 10},
        "Each step overshoots, so the loss jumps about and never settles. Lower the learning rate to 0.1, "
        "and Reset.",
    ),
    "rate too low": Setup(
        {"optimizer": "SGD", "lr": 0.0003},
        "The steps are so small that the loss hardly moves. Raise the learning rate to 0.1 while it runs.",
    ),
    "no activation": Setup(
        {"layers": 4, "activation": "linear"},
        "Four layers without a bend still add up to one straight line. Set the activation to tanh.",
    ),
    "good features": Setup(
        {"layers": 0, "features": ("x1^2", "x2^2")},
        "With the two squares as features, the circle needs no hidden layer. With x1 and x2, it fails.",
    ),
}


def from_text(name: str, text: str) -> Any:
    """What a field means. Text that is no number stays as it is, for the setting's own error to quote."""
    if name in ("data", "setup") or name in CHOICES:
        return text
    if name == "width" and len(parts := re.findall(r"[^\s,;\[\]]+", text)) > 1:
        return [from_text("layers", part) for part in parts]
    text = text.strip()
    if re.fullmatch(r"-?[0-9]{1,20}", text):
        return int(text)
    number = text.removesuffix("%") if name == "holdout" else text
    if name in _BELOW and re.fullmatch(r"-?([0-9]+\.?[0-9]*|\.[0-9]+|0,[0-9]+)([eE][-+]?[0-9]+)? ?", number):
        return float(number.replace(",", ".")) / (1 if number == text else 100)
    return text[:40]
