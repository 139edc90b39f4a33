"""What every optimizer has in common."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias

from ortlab.autodiff.builder import Builder
from ortlab.autodiff.values import Value
from ortlab.base import config
from ortlab.base.errors import UsageError, real_number, suggestion
from ortlab.base.events import Events
from ortlab.base.typing import OnnxBlock, Rates
from ortlab.model.tensor import Tensor
from ortlab.optim.patterns import ByPattern
from ortlab.runtime.optimizer import Recipe
from ortlab.schedules import rate_at

Moments = dict[str, Value]
Updated = tuple[Value, Moments]
EVENTS = Events()  # "optimizers", when the user defines one.


class Setting(NamedTuple):
    """How one weight is updated: the pattern of its rate, and the rule with its own weight decay."""

    pattern: str
    rule: Optimizer


class Optimizer(config.Configurable):
    """The base class of optimizers. To write your own, list its settings, and put its formula in `update`.

    An optimizer never changes, and holds no state: the session does. A setting called `weight_decay` may be
    given as a dict by glob, and `update` then sees its own weight's number.

    Args:
        lr: The learning rate: a number, a schedule, or a dict of those by glob over weight names.
            The first glob that matches wins.
        clip_norm: First scale all gradients down to this joint norm, as `clip_grad_norm_` does.

    Example:
        >>> class Signum(ortlab.optim.Optimizer):
        ...     beta: float = 0.9
        ...
        ...     def init(self, g, weight):
        ...         return {"mean": 0.0}
        ...
        ...     def update(self, g, weight, gradient, state, lr, step):
        ...         mean = self.beta * state["mean"] + (1 - self.beta) * gradient
        ...         return weight - lr * g.Sign(mean), {"mean": mean}
        >>> optimizer = Signum(lr=0.01, beta=0.8)
        >>> data = ortlab.toys.points("blobs")
        >>> session = ortlab.Session(ortlab.toys.mlp([2, 2]), optimizer=optimizer)
        >>> session.fit(data, epochs=3).loss[-1] < session.history.loss[0]
        True
    """

    lr: Rates = 1e-3
    _: KW_ONLY
    clip_norm: float | None = None
    # The range of each setting that is one number, as `real_number` takes it.
    bounds: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    _package = "ortlab.optim"
    _how_to_change = "Use session.optimizer = session.optimizer.replace({name}=...)."

    def __init_subclass__(cls, **registration: Any) -> None:
        super().__init_subclass__(**registration)
        if config.DEFINED.get(cls.__name__) is cls:
            EVENTS.emit("optimizers")

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            name, value = field.name, getattr(self, field.name)
            if name in ("lr", "weight_decay") and isinstance(value, Mapping):
                value = ByPattern(name, {key: self._checked(name, each) for key, each in value.items()})
            else:
                value = self._checked(name, value)
            self._set(**{name: value})

    def init(self, g: Builder, weight: Value) -> Mapping[str, Value | float]:
        """Say what state the optimizer keeps for a weight. Override it if your formula needs any.

        Args:
            g: Makes graph nodes: `g.Abs(weight)` is ONNX's operator Abs.
            weight: The weight, as it is when it first learns.

        Returns:
            The first value of each part of the state, by name. A number fills the weight's shape.

        Example:
            >>> class Anchored(ortlab.optim.Optimizer):
            ...     def init(self, g, weight):
            ...         return {"first": weight}
            ...
            ...     def update(self, g, weight, gradient, state, lr, step):
            ...         return weight - lr * (gradient + weight - state["first"]), state
            >>> loss = ortlab.Session(ortlab.toys.mlp([2, 2]), optimizer=Anchored(0.1)).step([[0, 1]], [1])
        """
        return {}

    def update(
        self, g: Builder, weight: Value, gradient: Value, state: dict[str, Value], lr: Value, step: Value
    ) -> tuple[Value, dict[str, Value]]:
        """Give the formula for one weight. It runs once, to build a graph, and not in each step.

        Args:
            g: Makes graph nodes: `g.Sqrt(x)` is ONNX's operator Sqrt.
            weight: One weight. Its `shape` and `rank` are known. Like the other values here, it stands for a
                tensor in the graph, and takes `+ - * / ** @` and comparisons.
            gradient: Its gradient, after clipping.
            state: What `init`, or the last update, returned for this weight.
            lr: The learning rate, a scalar.
            step: Which update of this weight it is, from 1, as a float scalar.

        Returns:
            The next weight, and the next state.

        Example:
            >>> class Plain(ortlab.optim.Optimizer):
            ...     def update(self, g, weight, gradient, state, lr, step):
            ...         return weight - lr * gradient, {}
            >>> loss = ortlab.Session(ortlab.toys.mlp([2, 2]), optimizer=Plain(0.1)).step([[0, 1]], [1])
        """
        raise UsageError(
            f"{type(self).__name__} has no formula. Give it an `update`; see help(ortlab.optim.Optimizer)."
        )

    def replace(self, **changes: object) -> Self:
        """Make a copy with some settings changed. Assign it to `session.optimizer` to use it.

        Args:
            changes: New values for any of the optimizer's own arguments.

        Returns:
            The new optimizer.

        Example:
            >>> session = ortlab.Session(ortlab.toys.mlp([2, 2]))
            >>> session.optimizer = session.optimizer.replace(weight_decay=0.1)
            >>> session.optimizer.weight_decay
            0.1
        """
        names = self.get_config()
        for name in changes.keys() - names:
            raise UsageError(f"{type(self).__name__} has no setting '{name}'. {suggestion(name, names)}")
        return dataclasses.replace(self, **dict[str, Any](changes))

    # The rest is for ortlab's own layers.

    def state_kind(self) -> str:
        """Optimizers of one kind hand their state on to each other."""
        return f"own {type(self).__name__}"

    def cannot_overflow(self, rate: float) -> bool:
        """Whether finite gradients surely give finite weights, so that an update needs no backup."""
        return False

    def recipe(self) -> Recipe | str:
        """The same formula as a node of the training wheel's; or why there is none."""
        return "it is a formula of your own"

    def rates_at(self, update: int) -> dict[str, float]:
        """The rate of each pattern. A single rate has the pattern "*"."""
        if type(self.lr) is float:  # The usual case, and the quickest to tell.
            return {"*": self.lr}
        if isinstance(self.lr, Mapping):
            return {pattern: rate_at(rate, update) for pattern, rate in self.lr.items()}
        return {"*": rate_at(self.lr, update)}

    def settings_for(self, tensors: Iterable[Tensor]) -> dict[str, Setting]:
        decay, rules = self._decay(), dict[str, Optimizer]()
        if isinstance(decay, ByPattern):
            rules = {pattern: self.replace(weight_decay=value) for pattern, value in decay.items()}
        return {
            tensor.name: Setting(
                self.lr.pattern_of(tensor) if isinstance(self.lr, ByPattern) else "*",
                rules[decay.pattern_of(tensor)] if rules else self,
            )
            for tensor in tensors
        }

    def by_pattern(self) -> list[ByPattern]:
        return [each for each in (self.lr, self._decay()) if isinstance(each, ByPattern)]

    def _decay(self) -> Any:
        return getattr(self, "weight_decay", 0)

    def _checked(self, name: str, value: Any) -> Any:
        if name == "lr":
            return value if callable(value) else real_number(name, value)
        if name == "clip_norm":
            return None if value is None else real_number(name, value, positive=True)
        return real_number(name, value, **self.bounds[name]) if name in self.bounds else value


OptimizerLike: TypeAlias = "Optimizer | type[Optimizer] | str | OnnxBlock"
"""An optimizer from `ortlab.optim`; its class or its name, for the defaults; or an `onnxblock` optimizer."""
