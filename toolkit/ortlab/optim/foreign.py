"""Optimizers that come from elsewhere: an onnxblock's graph, or a torch class."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

from onnx import ModelProto

from ortlab.autodiff.builder import Builder
from ortlab.autodiff.values import Value
from ortlab.base.errors import UsageError, real_number
from ortlab.base.typing import OnnxBlock, Rates, Setting
from ortlab.optim.base import Optimizer
from ortlab.optim.patterns import ByPattern
from ortlab.optim.rules import SGD, AdamW, StockAdamW
from ortlab.runtime import api, blocks
from ortlab.runtime import optimizer as graphs
from ortlab.torch_export.running import import_torch

if TYPE_CHECKING:
    import torch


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


class Block(Optimizer, name="optimizer_block", offered=False):
    """An optimizer from ONNX Runtime's `onnxblock`, with a learning rate, which a block does not hold.

    The formula is the block's own. Note that `onnxblock.optim.AdamW()` is not torch's AdamW: it adds `eps`
    before the bias correction, and decays the weights last.

    Args:
        block: An `onnxblock` optimizer, or the graph that one built. That graph must hold exactly one
            `AdamWOptimizer` or `SGDOptimizerV2` node, which reads the weights and moments directly.
        lr: The learning rate: a number or a schedule. A block takes no rates by glob.
        clip_norm: First scale all gradients down to this joint norm, as `clip_grad_norm_` does.

    Example:
        >>> import onnx
        >>> ortlab.Session(ortlab.toys.mlp([2, 2])).export_artifacts("device")
        >>> optimizer = ortlab.optim.Block(onnx.load("device/optimizer_model.onnx"), lr=0.01)
        >>> data = ortlab.toys.points("blobs")
        >>> session = ortlab.Session(ortlab.toys.mlp([2, 2]), optimizer=optimizer)
        >>> session.fit(data, epochs=3).loss[-1] < session.history.loss[0]
        True
    """

    block: bytes = b""
    _package = ""  # No line of Python holds its graph.

    def __init__(
        self, block: OnnxBlock | ModelProto | bytes, lr: Rates = 1e-3, *, clip_norm: float | None = None
    ) -> None:
        if blocks.is_block(block):
            block = blocks.optimizer_graph(block)
        if not isinstance(block, bytes | ModelProto):
            raise UsageError(f"Expected an onnxblock optimizer or its graph, not {block!r:.60}.")
        self._set(block=block if isinstance(block, bytes) else block.SerializeToString())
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
    """Any class from `torch.optim` as the optimizer. The formula and the results are torch's own.

    It runs in Python, so it cannot be exported, or run on a GPU. Each step first backs up the weights and
    the optimizer's state.

    Args:
        cls: The class, not an instance. It must not need a closure or sparse gradients.
        lr: A number, a schedule, or a dict of those by glob. By default, the class's own rate. If the class
            makes parameter groups of its own, each keeps the ratio of its rate to this one.
        clip_norm: First scale all gradients down to this joint norm, as `clip_grad_norm_` does.
        kwargs: The class's other arguments. `weight_decay` may be a dict by glob.

    Example:
        >>> import torch
        >>> optimizer = ortlab.optim.Torch(torch.optim.NAdam, lr=0.01, betas=(0.8, 0.99))
        >>> data = ortlab.toys.points("blobs")
        >>> session = ortlab.Session(ortlab.toys.mlp([2, 2]), optimizer=optimizer)
        >>> session.fit(data, epochs=3).loss[-1] < session.history.loss[0]
        True
    """

    cls: Any = None
    arguments: tuple[tuple[str, Any], ...] = ()

    def __init__(
        self,
        cls: type[torch.optim.Optimizer],
        lr: Rates | None = None,
        *,
        clip_norm: float | None = None,
        **kwargs: Setting,
    ) -> None:
        torch = import_torch()
        if not isinstance(cls, type) or not issubclass(cls, torch.optim.Optimizer):
            raise UsageError(
                f"Expected a class from torch.optim, such as torch.optim.Adagrad, not {cls!r:.60}."
            )
        closure = inspect.signature(cls.step).parameters.get("closure")
        if (closure and closure.default is closure.empty) or issubclass(cls, torch.optim.SparseAdam):
            raise UsageError(
                f"{cls.__name__} needs a closure or sparse gradients, which a session does not give."
            )
        super().__init__(1e-3 if lr is None else lr, clip_norm=clip_norm)
        trial_settings: dict[str, Any] = {} if lr is None else {"lr": 1e-3}
        if isinstance(decay := kwargs.get("weight_decay"), Mapping):
            checked = {pattern: real_number("weight_decay", each) for pattern, each in decay.items()}
            kwargs["weight_decay"], trial_settings["weight_decay"] = ByPattern("weight_decay", checked), 0.0
        try:
            trial = cls([torch.zeros(2, 2, requires_grad=True)], **kwargs | trial_settings)
        except (TypeError, ValueError, RuntimeError) as error:
            raise UsageError(f"{cls.__name__} does not take these arguments: {error}") from error
        self._set(
            cls=cls,
            arguments=tuple(sorted(kwargs.items())),
            lr=trial.defaults["lr"] if lr is None else self.lr,
        )

    def get_config(self) -> dict[str, object]:
        return {"cls": self.cls, "lr": self.lr, "clip_norm": self.clip_norm, **dict(self.arguments)}

    def replace(self, **changes: Setting) -> Self:
        return type(self)(**dict[str, Any](self.get_config() | changes))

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
