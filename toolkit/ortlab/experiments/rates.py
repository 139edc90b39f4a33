"""Finds a learning rate by raising it until training breaks."""

import contextlib
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ortlab import display
from ortlab.data.batches import as_source
from ortlab.errors import DataError, DivergedError, UsageError, real_number, whole_number
from ortlab.exhaustion import guarded
from ortlab.training.engine import Engine
from ortlab.training.session import Session

_KEEP = 0.8  # Of the smoothed loss, at each step.


@dataclass(frozen=True, repr=False)
class RateSearch:
    """`suggestion` is a fifth of the rate at which the loss had made 90% of its fall, or else None."""

    rates: list[float]
    losses: list[float]
    smoothed: list[float]
    suggestion: float | None

    def plot(self) -> Any:
        return display.presenter().rate_figure(self)

    def _repr_png_(self) -> Any:
        return self.plot()._repr_png_()

    def __repr__(self) -> str:
        found = "the loss never fell" if self.suggestion is None else f"try lr={self.suggestion:.1g}"
        return f"RateSearch({found})"


@guarded
def find_lr(
    session: Session,
    data: Any,
    start: float = 1e-6,
    end: float = 10.0,
    steps: int = 100,
    batch_size: int = 32,
) -> RateSearch:
    """Train a copy for up to `steps` updates, at a rate that grows from `start` to `end`.

    The copy has the session's loss and kind of optimizer. The session and its model stay as they are.
    """
    if not isinstance(session, Session):
        raise UsageError(f"find_lr takes an ortlab.Session, not {type(session).__name__}.")
    start, steps = (
        real_number("start", start, positive=True),
        whole_number("steps", steps, least=10, most=10**6),
    )
    rates = np.geomspace(start, real_number("end", end, least=start), steps).tolist()
    own = session.core.engine
    optimizer = own.optimizer.replace(lr=rates.__getitem__)
    apart = [loss.detached() for loss in own.objective.losses]
    engine = Engine(own.model.copy(), apart, optimizer, own.accumulate, own.seed, own.threads, own.device)
    source = as_source(engine, data, batch_size, shuffle=True, learn=True)
    source.announce_limits(batch_size)
    losses, smoothed, total, weight = list[float](), list[float](), 0.0, 0.0
    with contextlib.suppress(DivergedError):  # That is how a search usually ends.
        for batch in _endless(source):
            engine.step(batch)
            if engine.progress.steps % engine.accumulate:
                continue
            losses.append(float(np.mean(engine.progress.history.loss[-engine.accumulate :])))
            total, weight = _KEEP * total + losses[-1], _KEEP * weight + 1
            smoothed.append(total / weight)
            if len(losses) == steps or (
                len(losses) > 10 and smoothed[-1] > min(smoothed) + 3 * abs(smoothed[10])
            ):
                break
    if len(losses) < 5:
        raise DivergedError(
            f"Training diverged within {len(losses) + 1} updates. Lower start, or scale the inputs."
        )
    return RateSearch(rates[: len(losses)], losses, smoothed, _suggestion(rates, losses, smoothed))


def _endless(source: Any) -> Any:
    for epoch in range(10**9):
        usable = False
        for batch in source.epoch(epoch):
            if all(target.weight for target in batch.targets):
                usable = True
                yield batch
        if not usable:
            raise DataError("Every label in the data is ignored, so there is no loss.")


def _suggestion(rates: list[float], losses: list[float], smoothed: list[float]) -> float | None:
    """The first steps show the level and the noise of the loss, against which a fall must stand out."""
    calm = max(len(losses) // 5, 4)
    level, noise = np.mean(losses[:calm]), np.std(np.diff(losses[:calm])) / math.sqrt(2)
    later = np.array(smoothed[calm:])
    fall = level - later.min()
    return rates[calm + int(np.argmax(later <= level - 0.9 * fall))] / 5 if fall > 1.5 * noise else None
