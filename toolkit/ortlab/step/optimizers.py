"""Optimizers as small immutable values. Their state lives in the session."""

import dataclasses
import inspect
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np
from onnx import ModelProto

from ortlab.errors import UsageError, real_number, suggestion
from ortlab.exporter.running import import_torch
from ortlab.runtime import blocks
from ortlab.runtime import optimizer as graphs
from ortlab.step.schedules import Rate


@dataclass(frozen=True)
class Optimizer:
    """`lr` is a number or a schedule. `clip_norm` first scales all gradients down to that joint norm."""

    lr: Rate = 1e-3
    _: KW_ONLY
    clip_norm: float | None = None

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if (
                field.name in _BOUNDS
                and not (field.name == "lr" and callable(value))
                and (value, field.name) != (None, "clip_norm")
            ):
                object.__setattr__(self, field.name, real_number(field.name, value, **_BOUNDS[field.name]))

    def replace(self, **changes: Any) -> Self:
        """A copy with some settings changed: `session.optimizer = session.optimizer.replace(lr=0.1)`."""
        names = [field.name for field in dataclasses.fields(self)]
        for name in changes.keys() - names:
            raise UsageError(f"{type(self).__name__} has no setting '{name}'. {suggestion(name, names)}")
        return dataclasses.replace(self, **changes)

    def _recipe(self) -> graphs.Recipe:
        raise NotImplementedError

    def _graph(self, clip_norm: float | None = None) -> ModelProto:
        return graphs.write_graph(self._recipe(), clip_norm)

    @property
    def _kind(self) -> str:
        """Optimizers of one kind hand their moments on to each other."""
        return type(self).__name__

    @property
    def _moment_scale(self) -> float:
        """The runtime's first moment divided by torch's."""
        return 1.0


_BOUNDS: dict[str, dict[str, Any]] = {
    "lr": {},
    "weight_decay": {},
    "clip_norm": {"positive": True},
    "eps": {"least": 1e-37},  # Must survive float32, or a zero gradient gives 0 / 0.
    "momentum": {"below": 1 - 1e-7},
    "alpha": {"below": 1 - 1e-7},
}


@dataclass(frozen=True)
class SGD(Optimizer):
    """g += weight_decay * w;  b = momentum * b + g;  w -= lr * b"""

    momentum: float = 0.0
    _: KW_ONLY
    weight_decay: float = 0.0

    def _recipe(self) -> graphs.Recipe:
        if not self.momentum:
            return graphs.Recipe(graphs.SGD, {}, self.weight_decay)
        # Devices know two optimizer nodes only. With beta = 1 Adam's second moment stays 0, so that
        # the update is the first moment over epsilon.
        return graphs.Recipe(
            graphs.ADAMW, _adam(self.momentum, 1, self._moment_scale, correct=False), self.weight_decay
        )

    @property
    def _kind(self) -> str:
        return "SGD with momentum" if self.momentum else "SGD"

    @property
    def _moment_scale(self) -> float:
        return float(1 - np.float32(self.momentum))


@dataclass(frozen=True)
class _Adaptive(Optimizer):
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.betas, tuple | list) or len(self.betas) != 2:
            raise UsageError(f"betas must be two numbers, not {self.betas!r}.")
        object.__setattr__(
            self, "betas", tuple(real_number("betas", beta, **_BOUNDS["alpha"]) for beta in self.betas)
        )


@dataclass(frozen=True)
class Adam(_Adaptive):
    """g += weight_decay * w;  w -= lr * m / (sqrt(v) + eps), with bias-corrected means of g and g²"""

    def _recipe(self) -> graphs.Recipe:
        return graphs.Recipe(graphs.ADAMW, _adam(*self.betas, self.eps), self.weight_decay)


@dataclass(frozen=True)
class AdamW(_Adaptive):
    """w -= lr * weight_decay * w, and then Adam's update. This is torch's formula, not ORT's default."""

    weight_decay: float = 1e-2

    def _recipe(self) -> graphs.Recipe:
        return graphs.Recipe(graphs.ADAMW, _adam(*self.betas, self.eps) | {"weight_decay": self.weight_decay})


@dataclass(frozen=True)
class StockAdamW(AdamW):
    """What `generate_artifacts` writes: eps is added before the bias correction, and decay comes last."""

    eps: float = 1e-6
    weight_decay: float = 0.0
    correct_bias: bool = True

    def _recipe(self) -> graphs.Recipe:
        changes = {"weight_decay": self.weight_decay, "adam_mode": 1}
        return graphs.Recipe(graphs.ADAMW, _adam(*self.betas, self.eps, self.correct_bias) | changes)


@dataclass(frozen=True)
class RMSprop(Optimizer):
    """g += weight_decay * w;  v = alpha * v + (1 - alpha) * g²;  w -= lr * g / (sqrt(v) + eps)"""

    lr: Rate = 1e-2
    alpha: float = 0.99
    eps: float = 1e-8
    weight_decay: float = 0.0

    def _recipe(self) -> graphs.Recipe:
        return graphs.Recipe(graphs.ADAMW, _adam(0, self.alpha, self.eps, correct=False), self.weight_decay)


def _adam(first: float, second: float, eps: float, correct: bool = True) -> dict[str, float]:
    # The runtime skips the bias correction only in mode 1.
    form = {"correct_bias": int(correct), "adam_mode": int(not correct), "weight_decay": 0.0}
    return {"alpha": float(first), "beta": float(second), "epsilon": eps, **form}


@dataclass(frozen=True, init=False, repr=False)
class Block(Optimizer):
    """An `onnxblock` optimizer, or the graph that one built. A block holds no rate; this gives it one."""

    block: bytes = b""

    def __init__(self, block: Any, lr: Rate = 1e-3, *, clip_norm: float | None = None) -> None:
        if blocks.is_block(block):
            block = blocks.optimizer_graph(block)
        if not isinstance(block, bytes | ModelProto):
            raise UsageError(f"Expected an onnxblock optimizer or its graph, not {block!r:.60}.")
        object.__setattr__(self, "block", block if isinstance(block, bytes) else block.SerializeToString())
        super().__init__(lr, clip_norm=clip_norm)
        graphs.optimizer_node(self._graph())

    def _graph(self, clip_norm: float | None = None) -> ModelProto:
        model = graphs.for_runtime(ModelProto.FromString(self.block))
        return model if clip_norm is None else graphs.with_clipping(model, clip_norm)

    @property
    def _kind(self) -> str:
        return graphs.optimizer_node(self._graph()).op_type

    def __repr__(self) -> str:
        return f"Block(<{self._kind}>, lr={self.lr!r}, clip_norm={self.clip_norm})"


@dataclass(frozen=True, init=False, repr=False)
class Torch(Optimizer):
    """A `torch.optim` class with its arguments. It steps the runtime's own buffers, without a copy."""

    cls: Any = None
    arguments: tuple[tuple[str, Any], ...] = ()

    def __init__(
        self, cls: Any, lr: Rate | None = None, *, clip_norm: float | None = None, **kwargs: Any
    ) -> None:
        torch = import_torch()
        if not isinstance(cls, type) or not issubclass(cls, torch.optim.Optimizer):
            raise UsageError(
                f"Expected a class from torch.optim, such as torch.optim.Adagrad, not {cls!r:.60}."
            )
        closure = inspect.signature(cls.step).parameters.get("closure")  # type: ignore[attr-defined]
        if (closure and closure.default is closure.empty) or issubclass(cls, torch.optim.SparseAdam):
            raise UsageError(
                f"{cls.__name__} needs a closure or sparse gradients, which a session does not give."
            )
        super().__init__(1e-3 if lr is None else lr, clip_norm=clip_norm)
        try:
            trial = cls(
                [torch.zeros(2, 2, requires_grad=True)], **kwargs, **({} if lr is None else {"lr": 1e-3})
            )
        except (TypeError, ValueError, RuntimeError) as error:
            raise UsageError(f"{cls.__name__} does not take these arguments: {error}") from error
        settled = {
            "cls": cls,
            "arguments": tuple(sorted(kwargs.items())),
            "lr": trial.defaults["lr"] if lr is None else self.lr,
        }
        for name, value in settled.items():
            object.__setattr__(self, name, value)

    def replace(self, **changes: Any) -> Self:
        return type(self)(
            self.cls, **{"lr": self.lr, "clip_norm": self.clip_norm, **dict(self.arguments), **changes}
        )

    def _graph(self, clip_norm: float | None = None) -> ModelProto:
        raise UsageError(
            f"torch's {self.cls.__name__} runs in Python, and a device runs only an optimizer graph. "
            "Set session.optimizer to SGD, Adam, AdamW or RMSprop from ortlab.optim before exporting."
        )

    @property
    def _kind(self) -> str:
        # A switch such as amsgrad changes what the state holds.
        switches = [
            name for name, value in self.arguments if value and name in ("amsgrad", "centered", "momentum")
        ]
        return " ".join(["torch", self.cls.__qualname__, *switches])

    def __repr__(self) -> str:
        settings = {"lr": self.lr, **dict(self.arguments), "clip_norm": self.clip_norm}
        return (
            f"Torch({self.cls.__name__}, "
            f"{', '.join(f'{name}={value!r}' for name, value in settings.items())})"
        )


BUILT_IN: dict[str, type[Optimizer]] = {kind.__name__: kind for kind in (SGD, Adam, AdamW, RMSprop)}


def as_optimizer(given: Any) -> Optimizer:
    if isinstance(given, Optimizer):
        return given
    if blocks.is_block(given):
        return Block(given)
    for name, kind in BUILT_IN.items():
        if given is kind or (isinstance(given, str) and given.lower() == name.lower()):
            return kind()
    raise UsageError(
        f"Expected an optimizer such as ortlab.optim.AdamW(), or an onnxblock optimizer, not {given!r:.60}. "
        "For torch's, pass the class to ortlab.optim.Torch."
    )
