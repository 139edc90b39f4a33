"""Optimizers that come from elsewhere: an onnxblock's graph, or a torch class."""

import inspect
from collections.abc import Mapping
from typing import Any, Self

from onnx import ModelProto

from ortlab.autodiff.builder import Builder
from ortlab.autodiff.values import Value
from ortlab.errors import UsageError, real_number
from ortlab.exporter.running import import_torch
from ortlab.runtime import api, blocks
from ortlab.runtime import optimizer as graphs
from ortlab.step.optimizers.base import Optimizer
from ortlab.step.optimizers.patterns import ByPattern
from ortlab.step.optimizers.rules import SGD, AdamW, Rates, StockAdamW


def rule_of(model: ModelProto, lr: Any) -> Optimizer | None:
    """The rule that an optimizer graph computes, if it is one node after at most a clipping."""
    node = graphs.optimizer_node(model)
    others = [other for other in model.graph.node if other is not node]
    if len(others) > 1 or any(other.op_type != graphs.CLIP for other in others):
        return None
    clip_norm = graphs.settings(others[0]).get("max_norm", 1.0) if others else None
    if node.op_type == graphs.SGD:
        return SGD(lr, clip_norm=clip_norm)
    usual = {
        "alpha": 0.9,
        "beta": 0.999,
        "epsilon": 1e-8,
        "weight_decay": 0.01,
        "correct_bias": 1,
        "adam_mode": 0,
    }
    found = usual | graphs.settings(node)
    form = (lr, (found["alpha"], found["beta"]), found["epsilon"], found["weight_decay"])
    try:
        if found["adam_mode"] or not found["correct_bias"]:
            return StockAdamW(*form, bool(found["correct_bias"]), clip_norm=clip_norm)
        return AdamW(*form, clip_norm=clip_norm)
    except UsageError:  # Settings outside AdamW's own range make it another optimizer.
        return None


class Block(Optimizer):
    """An `onnxblock` optimizer, or the graph that one built. A block holds no rate; this gives it one."""

    block: bytes = b""

    def __init__(self, block: Any, lr: Rates = 1e-3, *, clip_norm: float | None = None) -> None:
        if blocks.is_block(block):
            block = blocks.optimizer_graph(block)
        if not isinstance(block, bytes | ModelProto):
            raise UsageError(f"Expected an onnxblock optimizer or its graph, not {block!r:.60}.")
        object.__setattr__(self, "block", block if isinstance(block, bytes) else block.SerializeToString())
        super().__init__(lr, clip_norm=clip_norm)
        graphs.optimizer_node(self.graph())
        if isinstance(lr, Mapping):
            raise UsageError(
                "A block takes one rate for all weights. For rates by pattern, use a rule from ortlab.optim."
            )

    def init(self, g: Builder, weight: Value) -> dict[str, float]:
        return {"mean": 0.0, "square": 0.0} if self.state_kind() == graphs.ADAMW else {}

    def as_rule(self) -> Optimizer:
        """The same update as a formula, for where the training wheel's kernels are missing."""
        if (rule := rule_of(self.graph(), self.lr)) is None:
            api.require_training_wheel("This optimizer block, which is more than an update after a clipping,")
            raise UsageError(
                "This optimizer block has no form in standard operators. Use a rule from ortlab.optim."
            )
        limits = [limit for limit in (self.clip_norm, rule.clip_norm) if limit is not None]
        return rule.replace(clip_norm=min(limits, default=None))

    def graph(self, clip_norm: float | None = None) -> ModelProto:
        model = graphs.for_runtime(ModelProto.FromString(self.block))
        return model if clip_norm is None else graphs.with_clipping(model, clip_norm)

    def state_kind(self) -> str:
        return graphs.optimizer_node(self.graph()).op_type

    def __repr__(self) -> str:
        return f"Block(<{self.state_kind()}>, lr={self.lr!r}, clip_norm={self.clip_norm})"


class Torch(Optimizer):
    """A `torch.optim` class with its arguments. It steps the runtime's own buffers, without a copy."""

    cls: Any = None
    arguments: tuple[tuple[str, Any], ...] = ()

    def __init__(
        self, cls: Any, lr: Rates | None = None, *, clip_norm: float | None = None, **kwargs: Any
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
        one_decay = {}
        if isinstance(decay := kwargs.get("weight_decay"), Mapping):
            checked = {pattern: real_number("weight_decay", each) for pattern, each in decay.items()}
            kwargs["weight_decay"], one_decay = ByPattern("weight_decay", checked), {"weight_decay": 0.0}
        try:
            trial = cls(
                [torch.zeros(2, 2, requires_grad=True)],
                **kwargs | one_decay,
                **({} if lr is None else {"lr": 1e-3}),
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

    def recipe(self) -> str:
        return f"torch's {self.cls.__name__} runs in Python"

    def _decay(self) -> Any:
        return dict(self.arguments).get("weight_decay", 0)

    def state_kind(self) -> str:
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
