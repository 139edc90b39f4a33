"""Steps a `torch.optim` class on views of the session's own arrays."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ortlab.base.errors import UsageError
from ortlab.graph.signature import Array
from ortlab.optim.base import Setting
from ortlab.optim.foreign import Torch
from ortlab.schedules import Schedule, rate_at
from ortlab.step.state import OptimizerState
from ortlab.torch_export.running import import_torch


class TorchUpdate:
    """A class may sort its parameters into groups with rates of their own. Each keeps its ratio to `lr`."""

    def __init__(
        self,
        optimizer: Torch,
        settings: Mapping[str, Setting],
        weights: Mapping[str, Array],
        gradients: Mapping[str, Array],
        state: OptimizerState,
    ) -> None:
        torch, name = import_torch(), optimizer.cls.__name__
        views = {key: torch.from_numpy(weight).requires_grad_() for key, weight in weights.items()}
        rates = optimizer.lr if isinstance(optimizer.lr, Mapping) else {"*": optimizer.lr}
        nominal = {pattern: _peak(rate) or 1.0 for pattern, rate in rates.items()}
        groups: dict[tuple[str, int], dict[str, Any]] = {}
        for key, (pattern, rule) in settings.items():
            assert isinstance(rule, Torch)
            decay = {word: value for word, value in rule.arguments if word == "weight_decay"}
            groups.setdefault((pattern, id(rule)), {"params": [], "lr": nominal[pattern], **decay})
            groups[pattern, id(rule)]["params"].append(views[key])
        pattern, last = list(settings.values())[-1]
        assert isinstance(last, Torch)
        given = list(groups.values()) if len(groups) > 1 else list(views.values())
        try:
            self._optimizer = optimizer.cls(given, lr=nominal[pattern], **dict(last.arguments))
        except (ValueError, TypeError, AttributeError) as error:
            raise UsageError(f"{name} cannot train these weights: {error}") from error
        patterns = {id(view): settings[key].pattern for key, view in views.items()}
        self._groups = [
            (group, (own := patterns[id(group["params"][0])]), float(group["lr"]) / nominal[own])
            for group in self._optimizer.param_groups
            if group["params"]
        ]
        for key, view in views.items():
            view.grad, slot = torch.from_numpy(gradients[key]), state.slots[key]
            slot.update(slot or self._optimizer.state[view])  # Adagrad makes its state at once.
            slot.update({word: torch.from_numpy(v) for word, v in slot.items() if isinstance(v, np.ndarray)})
            self._optimizer.state[view] = slot

    def step(self, rates: Mapping[str, float]) -> None:
        for group, pattern, ratio in self._groups:
            group["lr"] = rates[pattern] * ratio
        self._optimizer.step()


def _peak(rate: Any) -> float:
    while isinstance(rate, Schedule):
        rate = vars(rate)["lr"]
    return rate_at(rate, 0)
