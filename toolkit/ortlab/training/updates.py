"""Applies an optimizer to the weights, and keeps its state."""

import copy
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ortlab.errors import DivergedError, UsageError
from ortlab.exporter.running import import_torch
from ortlab.graph.signature import Array
from ortlab.runtime.optimizer import OptimizerGraph
from ortlab.training.optimizers import Block, Optimizer, Torch


@dataclass
class State:
    """What an optimizer has gathered. `slots` holds each weight's moments and the like."""

    kind: str = ""
    moment_scale: float = 1.0
    updates: int = 0
    slots: dict[str, dict[str, Any]] = field(default_factory=dict)


class Updater:
    """One optimizer on one set of arrays. Making it carries `state` over, as far as that still holds."""

    def __init__(
        self, optimizer: Optimizer, weights: Mapping[str, Array], gradients: Mapping[str, Array], state: State
    ) -> None:
        self.optimizer, self.gradients = optimizer, gradients
        self._weights, self._state = weights, state
        self._graph = None if isinstance(optimizer, Torch) else OptimizerGraph(optimizer._graph())
        kept = state.slots if state.kind == optimizer._kind else {}
        state.kind, state.slots = optimizer._kind, {name: kept[name] for name in weights if name in kept}
        if optimizer._moment_scale != state.moment_scale:
            for slot in state.slots.values():
                slot["first_order_moments"] *= optimizer._moment_scale / state.moment_scale
        state.moment_scale = optimizer._moment_scale
        self._connect()

    def apply(self, rate: float, norm: float) -> None:
        """Update the weights from `gradients`, whose joint norm is `norm`; or raise and change nothing."""
        optimizer = self.optimizer
        if optimizer.clip_norm is not None and (factor := optimizer.clip_norm / (norm + 1e-6)) < 1:
            for gradient in self.gradients.values():
                gradient *= factor
        # A finite gradient and a sane rate cannot overflow our own formulas, so those need no backup.
        decay = getattr(optimizer, "weight_decay", 0)
        if not isinstance(optimizer, Torch | Block) and rate <= 10 and decay <= 10 and rate * decay <= 1:
            self._run(rate)
        else:
            self._run_or_undo(rate)
        self._state.updates += 1

    def _run_or_undo(self, rate: float) -> None:
        weights, slots = copy.deepcopy((dict(self._weights), self._state.slots))
        try:
            with np.errstate(over="ignore"):
                self._run(rate)
            for name, array in self._weights.items():
                if not np.isfinite(array).all():
                    raise DivergedError(
                        f"The update made '{name}' NaN or infinite, and was undone. Lower the learning rate "
                        f"({rate:g})."
                    )
        except BaseException:
            for name, array in weights.items():
                self._weights[name][...] = array
            self._state.slots = slots
            self._connect()
            raise

    def _run(self, rate: float) -> None:
        if self._graph is None:
            self._torch.param_groups[0]["lr"] = rate
            self._torch.step()
            return
        for joined, feeds in self._groups.items():
            self._graph.run(feeds, rate, self._state.updates - joined + 1)

    def _connect(self) -> None:
        if self._graph is None:
            self._connect_torch()
            return
        # As in torch, a weight that was unfrozen later has its own step count for the bias correction.
        # The graph takes one count, so it runs once for each. A block may need all gradients at once.
        slots, groups = self._state.slots, defaultdict(list)
        for name, weight in self._weights.items():
            slot = slots.setdefault(name, {"joined": self._state.updates})
            slot.update({key: np.zeros_like(weight) for key in self._graph.moments if key not in slot})
            groups[slots[name]["joined"]].append(name)
        if isinstance(self.optimizer, Block):
            groups = defaultdict(list, {min(groups): list(self._weights)})
        self._groups = {
            joined: self._graph.feeds(
                [self._weights[name] for name in names],
                [self.gradients[name] for name in names],
                [[slots[name][key] for name in names] for key in self._graph.moments],
            )
            for joined, names in groups.items()
        }

    def _connect_torch(self) -> None:
        torch, optimizer = import_torch(), self.optimizer
        assert isinstance(optimizer, Torch)
        views = {name: torch.from_numpy(weight).requires_grad_() for name, weight in self._weights.items()}
        first = optimizer.lr(0) if callable(optimizer.lr) else optimizer.lr
        try:
            self._torch = optimizer.cls(list(views.values()), lr=first, **dict(optimizer.arguments))
        except ValueError as error:
            raise UsageError(f"{optimizer.cls.__name__} cannot train these weights: {error}") from error
        for name, view in views.items():
            view.grad = torch.from_numpy(self.gradients[name])
            slot = self._state.slots.setdefault(name, self._torch.state[view])
            slot.update(
                {key: torch.from_numpy(value) for key, value in slot.items() if isinstance(value, np.ndarray)}
            )
            self._torch.state[view] = slot
