"""Applies an optimizer to weights in the host's memory."""

import copy
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ortlab.base import packing
from ortlab.base.arrays import sum_of_squares
from ortlab.base.errors import DivergedError, UsageError
from ortlab.graph.signature import Array
from ortlab.optim.base import Optimizer, Setting
from ortlab.optim.foreign import Block, Torch
from ortlab.optim.rules import Adam, AdamW
from ortlab.runtime import api
from ortlab.runtime.executable import shared
from ortlab.runtime.optimizer import Recipe, feeds, write_graph
from ortlab.runtime.threads import Job, cores, run_shares
from ortlab.schedules import Schedule, rate_at
from ortlab.step import formulas
from ortlab.step.state import Group, OptimizerState, groups
from ortlab.torch_export.running import import_torch

_WORTH_A_THREAD = 100_000  # Weights.
_MOST_THREADS = 8  # Beyond a few, memory sets the pace.
Row = list[Array]  # A weight, its gradient, and its state.


def undone(name: str, rates: Mapping[str, float]) -> DivergedError:
    return DivergedError(
        f"The update made '{name}' NaN or infinite, and was undone. Lower the learning rate "
        f"({max(rates.values()):g})."
    )


class Updater:
    """One optimizer on one set of arrays. `state` must be fitted to both."""

    def __init__(
        self,
        optimizer: Optimizer,
        settings: Mapping[str, Setting],
        weights: Mapping[str, Array],
        gradients: Mapping[str, Array],
        state: OptimizerState,
        threads: int | None,
    ) -> None:
        self._weights, self._gradients, self._state = weights, gradients, state
        self._clip_norm, self._groups = optimizer.clip_norm, groups(state, settings)
        self._torch = (
            TorchUpdate(optimizer, settings, weights, gradients, state)
            if isinstance(optimizer, Torch)
            else None
        )
        self._safe_at: Mapping[str, float] = {}
        self._scalars: list[tuple[str, str, Array, Array]] = []
        self._scratch: list[Array] = []
        if isinstance(optimizer, Block):  # It may need all gradients at once, and takes one step count.
            oldest = sorted(settings, key=state.missed.__getitem__)
            self._groups = [Group(settings[oldest[0]], oldest)]
            if not api.TRAINING_WHEEL:
                self._clip_norm = optimizer.as_rule().clip_norm
        size = sum(weight.size for weight in weights.values())
        count = max(min(size // _WORTH_A_THREAD, threads or cores(), _MOST_THREADS), 1)
        self.shares: list[list[Job]] = [[] for _ in range(count)]
        for group in () if self._torch else self._groups:
            self._plan(group)

    def apply(self, rates: Mapping[str, float], norm: float | None) -> None:
        """Update the weights; or raise and change nothing. `norm` is the gradients' joint one, if known."""
        if self._clip_norm is not None:
            norm = math.sqrt(sum(map(sum_of_squares, self._gradients.values()))) if norm is None else norm
            if (factor := formulas.clip_factor(norm, self._clip_norm, max)) < 1:
                for gradient in self._gradients.values():
                    gradient *= factor
        if rates == self._safe_at or all(rule.cannot_overflow(rates[key]) for (key, rule), _ in self._groups):
            self._safe_at = rates
            self._run(rates)
        else:
            self._run_or_undo(rates)

    def _run(self, rates: Mapping[str, float]) -> None:
        if self._torch:
            self._torch.step(rates)
            return
        state = self._state
        for pattern, name, rate, step in self._scalars:
            rate[0], step[0] = rates[pattern], state.updates - state.missed[name] + 1
        run_shares(self.shares)

    def _run_or_undo(self, rates: Mapping[str, float]) -> None:
        slots = {name: self._state.slots[name] for name in self._weights}
        live = [*self._weights.values(), *(each for slot in slots.values() for each in slot.values())]
        saved, entries = copy.deepcopy(live), {name: dict(slot) for name, slot in slots.items()}
        try:
            with np.errstate(over="ignore"):
                self._run(rates)
            for name, array in self._weights.items():
                if not np.isfinite(array).all():
                    raise undone(name, rates)
        except BaseException:
            for each, before in zip(live, saved, strict=True):
                if hasattr(each, "shape") and not isinstance(each, np.generic):
                    each[...] = before
                elif isinstance(each, list):
                    each[:] = before
            for name, slot in slots.items():
                slot.clear()
                slot.update(entries[name])
            raise

    def _plan(self, group: Group) -> None:
        (pattern, rule), slots = group.setting, self._state.slots
        kernel = _kernel_graph(rule)
        rate, step = np.zeros(1, np.float32), np.zeros(1, np.int64 if kernel else np.float32)
        self._scalars.append((pattern, group.names[0], rate, step))
        rows = {n: [self._weights[n], self._gradients[n], *slots[n].values()] for n in group.names}
        if kernel:
            graph = shared(kernel.SerializeToString())
            whole = isinstance(rule, Block)
            shares = (
                [list(rows.values())]
                if whole
                else packing.shares(packing.pieces(rows.values()), len(self.shares))
            )
            for jobs, share in zip(self.shares, shares, strict=False):
                if share:
                    jobs.append(graph.job(feeds(kernel, rate, step, share)))
            return
        rule = rule.as_rule() if isinstance(rule, Block) else rule
        made = functools.cache(lambda shape, state: formulas.formula(rule, shape, dict(state)))
        alike: dict[formulas.Formula, list[Row]] = defaultdict(list)
        for name, row in rows.items():
            if row[0].size:
                alike[made(row[0].shape, tuple((k, each.shape) for k, each in slots[name].items()))].append(
                    row
                )
        scalars = {"lr": rate.reshape(()), "step": step.reshape(())}
        for formula, own in alike.items():
            pieces = packing.pieces(own) if formula.flat else own
            for jobs, share in zip(self.shares, packing.shares(pieces, len(self.shares)), strict=False):
                jobs += self._jobs(formula, share, scalars)

    def _jobs(self, formula: formulas.Formula, rows: Sequence[Row], scalars: dict[str, Array]) -> list[Job]:
        """What cannot be written in place goes to a scratch array first, which one thread's rows share."""
        olds = [[row[0], *row[2:]] for row in rows]
        scratch = [
            np.empty(0 if direct else max((old[at].size for old in olds), default=0), np.float32)
            for at, direct in enumerate(formula.in_place)
        ]
        self._scratch += scratch
        jobs: list[Callable[[], Any]] = []
        for row, old in zip(rows, olds, strict=True):
            new = [
                each if direct else room[: each.size].reshape(each.shape)
                for each, direct, room in zip(old, formula.in_place, scratch, strict=True)
            ]
            inputs = scalars | {"gradient": row[1]} | {f"old{at}": each for at, each in enumerate(old)}
            jobs.append(shared(formula.graph).job(inputs, {f"new{at}": each for at, each in enumerate(new)}))
            jobs += [functools.partial(np.copyto, a, b) for a, b in zip(old, new, strict=True) if a is not b]
        return jobs


def _kernel_graph(rule: Optimizer) -> Any:
    """The training wheel's own optimizer graph, where that computes the same formula faster."""
    if not api.TRAINING_WHEEL:
        return None
    if isinstance(rule, Block):
        return rule.graph()
    recipe = rule.recipe() if isinstance(rule, Adam | AdamW) else None
    return write_graph(recipe) if isinstance(recipe, Recipe) and not recipe.l2 else None


class TorchUpdate:
    """Steps a `torch.optim` class on views of the session's own arrays.

    A class may sort its parameters into groups with rates of their own. Each keeps its ratio to `lr`.
    """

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
