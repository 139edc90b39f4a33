"""Applies an optimizer to the weights, and keeps its state."""

import copy
import os
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ortlab import packing
from ortlab.errors import DivergedError, UsageError
from ortlab.exporter.running import import_torch
from ortlab.graph.signature import Array
from ortlab.runtime.optimizer import OptimizerGraph
from ortlab.step.optimizers import Block, Optimizer, Torch

_WORTH_A_THREAD = 100_000  # Weights.
_MOST_THREADS = 8  # Beyond a few, memory sets the pace.


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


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
        self,
        optimizer: Optimizer,
        weights: Mapping[str, Array],
        gradients: Mapping[str, Array],
        state: State,
        threads: int | None,
    ) -> None:
        self.optimizer, self.gradients = optimizer, gradients
        self._weights, self._state, self.names = weights, state, set(weights)
        self._threads = threads or _cores()
        decay = getattr(optimizer, "weight_decay", 0)
        self._safe_rate = -1 if isinstance(optimizer, Torch | Block) or decay > 10 else 1 / max(decay, 0.1)
        self._graph = None if isinstance(optimizer, Torch) else OptimizerGraph(optimizer._graph())
        kept = state.slots if state.kind == optimizer._kind else {}
        state.kind, state.slots = optimizer._kind, {name: kept[name] for name in weights if name in kept}
        if optimizer._moment_scale != state.moment_scale:
            for slot in state.slots.values():
                slot["first_order_moments"] *= optimizer._moment_scale / state.moment_scale
        state.moment_scale = optimizer._moment_scale
        self._groups: dict[int, list[dict[str, Any]]] = {}
        self._torch: Any = None
        self._connect()

    def release(self) -> None:
        """Let go of the gradients, whose program is about to be replaced."""
        self.gradients, self._groups, self._torch = {}, {}, None

    def apply(self, rate: float, norm: float) -> None:
        """Update the weights from `gradients`, whose joint norm is `norm`; or raise and change nothing."""
        optimizer = self.optimizer
        if optimizer.clip_norm is not None and (factor := optimizer.clip_norm / (norm + 1e-6)) < 1:
            for gradient in self.gradients.values():
                gradient *= factor
        # A finite gradient and a sane rate cannot overflow our own formulas, so those need no backup.
        if rate <= self._safe_rate:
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
        for joined, shares in self._groups.items():
            self._graph.run(shares, rate, self._state.updates - joined + 1)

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
        for key in self._graph.moments:
            own = [slots[name] for name in self._weights]
            for slot, view in zip(own, packing.packed([slot[key] for slot in own]), strict=True):
                slot[key] = view
        if isinstance(self.optimizer, Block):
            groups = defaultdict(list, {min(groups): list(self._weights)})
        self._groups = {joined: self._shares(self._graph, names) for joined, names in groups.items()}

    def _shares(self, graph: OptimizerGraph, names: list[str]) -> list[dict[str, Any]]:
        """The feeds for each thread. Our own formulas work number by number, so any cut will do."""
        slots = self._state.slots
        rows = [
            [self._weights[name], self.gradients[name], *(slots[name][key] for key in graph.moments)]
            for name in names
        ]
        if isinstance(self.optimizer, Block):
            return [graph.feeds(rows)]
        pieces = packing.pieces(rows)
        count = max(
            min(sum(piece[0].size for piece in pieces) // _WORTH_A_THREAD, self._threads, _MOST_THREADS), 1
        )
        return [graph.feeds(share) for share in packing.shares(pieces, count)]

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
