"""Learning rates that change. Each is a function of the number of updates made so far."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from ortlab.errors import real_number, whole_number

Rate = float | Callable[[int], float]


class Schedule:
    """ortlab's own schedules take `start`: the update at which they leave their first rate."""

    def __call__(self, step: int) -> float:
        raise NotImplementedError

    @property
    def span(self) -> int:
        """How many updates a preview needs to show."""
        return int(getattr(self, "start", 0) + getattr(self, "steps"))  # noqa: B009

    def _check(self, rates: str, counts: str = "steps") -> None:
        for name in rates.split():
            object.__setattr__(self, name, real_number(name, getattr(self, name)))
        for name in counts.split():
            object.__setattr__(self, name, whole_number(name, getattr(self, name)))
        object.__setattr__(self, "start", whole_number("start", getattr(self, "start", 0), least=0))


def rate_at(rate: Rate, step: int) -> float:
    return real_number(f"The schedule's rate at step {step}", rate(step)) if callable(rate) else rate


def _ease(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * min(progress, 1))) / 2


@dataclass(frozen=True)
class Linear(Schedule):
    """From `lr` straight to `end` over `steps`, and then `end`."""

    lr: float
    steps: int
    end: float = 0.0
    start: int = field(default=0, kw_only=True)

    def __post_init__(self) -> None:
        self._check("lr end")

    def __call__(self, step: int) -> float:
        return self.end + (self.lr - self.end) * max(1 - max(step - self.start, 0) / self.steps, 0)


@dataclass(frozen=True)
class Cosine(Linear):
    """From `lr` to `end` along half a cosine. Unlike torch's CosineAnnealingLR it then stays there."""

    def __call__(self, step: int) -> float:
        return _ease(self.lr, self.end, max(step - self.start, 0) / self.steps)


@dataclass(frozen=True)
class Step(Schedule):
    """`lr`, times `gamma` after every `step_size` updates, as torch's StepLR."""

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


@dataclass(frozen=True)
class OneCycle(Schedule):
    """Up to `lr` and far down again, as torch's OneCycleLR with `cycle_momentum=False`."""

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


@dataclass(frozen=True)
class Warmup(Schedule):
    """Rises in `steps` equal parts to `lr`, which is a number, or a schedule that starts there."""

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
