"""Learning rates that change. Each is a function of the number of updates made so far."""

from __future__ import annotations

import math
from dataclasses import field

from ortlab.base.config import Configurable
from ortlab.base.errors import real_number, whole_number
from ortlab.base.typing import Rate

__all__ = ["Cosine", "Linear", "OneCycle", "Step", "Warmup"]


class Schedule(Configurable):
    """What ortlab's own schedules share. Each has `start`: the update at which it leaves its first rate."""

    _package = "ortlab.schedules"

    def __call__(self, step: int) -> float:
        """Look up the learning rate for an update. A session does this by itself.

        Args:
            step: How many updates have been made so far.

        Returns:
            The rate of the next update.

        Example:
            >>> ortlab.schedules.Linear(1.0, steps=4)(1)
            0.75
        """
        raise NotImplementedError

    @property
    def span(self) -> int:
        """How many updates a plot needs to show the schedule's whole shape."""
        return int(getattr(self, "start", 0) + getattr(self, "steps"))  # noqa: B009

    def _check(self, rates: str, counts: str = "steps") -> None:
        for name in rates.split():
            self._set(**{name: real_number(name, getattr(self, name))})
        for name in counts.split():
            self._set(**{name: whole_number(name, getattr(self, name))})
        self._set(start=whole_number("start", getattr(self, "start", 0), least=0))


def rate_at(rate: Rate, step: int) -> float:
    return real_number(f"The schedule's rate at step {step}", rate(step)) if callable(rate) else rate


def _ease(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * min(progress, 1))) / 2


class Linear(Schedule, name="Linear"):
    """A learning rate that goes from `lr` to `end` in a straight line, and stays there.

    Args:
        lr: The first rate.
        steps: How many updates the change takes.
        end: The last rate.
        start: The update at which the schedule begins. Until then it keeps its first rate.

    Example:
        >>> schedule = ortlab.schedules.Linear(1.0, steps=4)
        >>> [schedule(step) for step in range(6)]
        [1.0, 0.75, 0.5, 0.25, 0.0, 0.0]
        >>> optimizer = ortlab.optim.SGD(lr=schedule)
    """

    lr: float
    steps: int
    end: float = 0.0
    start: int = field(default=0, kw_only=True)

    def __post_init__(self) -> None:
        self._check("lr end")

    def __call__(self, step: int) -> float:
        return self.end + (self.lr - self.end) * max(1 - max(step - self.start, 0) / self.steps, 0)


class Cosine(Linear, name="Cosine"):
    """A learning rate that goes from `lr` to `end` along half a cosine.

    Unlike torch's `CosineAnnealingLR`, it then stays at `end`.

    Args:
        lr: The first rate.
        steps: How many updates the change takes.
        end: The last rate.
        start: The update at which the schedule begins. Until then it keeps its first rate.

    Example:
        >>> schedule = ortlab.schedules.Cosine(1.0, steps=4)
        >>> [round(schedule(step), 2) for step in range(6)]
        [1.0, 0.85, 0.5, 0.15, 0.0, 0.0]
    """

    def __call__(self, step: int) -> float:
        return _ease(self.lr, self.end, max(step - self.start, 0) / self.steps)


class Step(Schedule, name="Step"):
    """A learning rate that drops by a factor at regular intervals, as torch's `StepLR`.

    Args:
        lr: The first rate.
        step_size: How many updates, not epochs, lie between two drops.
        gamma: The factor of each drop.
        start: The update at which the schedule begins. Until then it keeps its first rate.

    Example:
        >>> schedule = ortlab.schedules.Step(1.0, step_size=2, gamma=0.5)
        >>> [schedule(step) for step in range(6)]
        [1.0, 1.0, 0.5, 0.5, 0.25, 0.25]
    """

    lr: float
    step_size: int
    gamma: float = 0.1
    start: int = field(default=0, kw_only=True)

    def __post_init__(self) -> None:
        self._check("lr gamma", "step_size")

    def __call__(self, step: int) -> float:
        try:
            return self.lr * self.gamma ** (max(step - self.start, 0) // self.step_size)
        except OverflowError:
            return math.inf

    @property
    def span(self) -> int:
        return self.start + 4 * self.step_size


class OneCycle(Schedule, name="OneCycle"):
    """A learning rate that rises to `lr` and then falls far below where it began.

    It is torch's `OneCycleLR` with `cycle_momentum=False`, and stays at its last rate afterwards.

    Args:
        lr: The highest rate.
        steps: How many updates the whole cycle takes.
        pct_start: The share of them in which the rate rises.
        div_factor: The first rate is `lr` divided by this.
        final_div_factor: The last rate is the first one divided by this.
        start: The update at which the schedule begins. Until then it keeps its first rate.

    Example:
        >>> schedule = ortlab.schedules.OneCycle(1.0, steps=10)
        >>> [round(schedule(step), 2) for step in (0, 1, 2, 5, 9)]
        [0.04, 0.52, 1.0, 0.61, 0.0]
    """

    lr: float
    steps: int
    pct_start: float = 0.3
    div_factor: float = 25.0
    final_div_factor: float = 1e4
    start: int = field(default=0, kw_only=True)

    def __post_init__(self) -> None:
        self._check("lr pct_start div_factor final_div_factor")
        real_number("pct_start", self.pct_start, below=1)
        real_number("div_factor", self.div_factor, positive=True)
        real_number("final_div_factor", self.final_div_factor, positive=True)

    def __call__(self, step: int) -> float:
        step = max(step - self.start, 0)
        first, peak = self.lr / self.div_factor, self.pct_start * self.steps - 1
        if step < peak:
            return _ease(first, self.lr, step / peak)
        return _ease(self.lr, first / self.final_div_factor, (step - peak) / (self.steps - 1 - peak))


class Warmup(Schedule, name="Warmup"):
    """A learning rate that rises to `lr` in equal parts, to make the first updates gentle.

    Args:
        lr: The rate to reach; or a schedule, which begins when the warm-up ends.
        steps: How many updates the rise takes.
        start: The update at which the schedule begins. Until then it keeps its first rate.

    Example:
        >>> schedule = ortlab.schedules.Warmup(ortlab.schedules.Linear(1.0, steps=2), steps=4)
        >>> [schedule(step) for step in range(7)]
        [0.25, 0.5, 0.75, 1.0, 1.0, 0.5, 0.0]
    """

    lr: Rate
    steps: int
    start: int = field(default=0, kw_only=True)

    def __post_init__(self) -> None:
        self._check("" if callable(self.lr) else "lr")

    def __call__(self, step: int) -> float:
        step = max(step - self.start, 0)
        return rate_at(self.lr, max(step - self.steps, 0)) * min((step + 1) / self.steps, 1)

    @property
    def span(self) -> int:
        return self.start + self.steps + (self.lr.span if isinstance(self.lr, Schedule) else self.steps)
