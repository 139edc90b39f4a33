"""Finds a learning rate by raising it until training breaks."""

from __future__ import annotations

import contextlib
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from ortlab.api.session import Session
from ortlab.base import display
from ortlab.base.errors import DataError, DivergedError, UsageError, real_number, whole_number
from ortlab.base.resource_errors import guarded
from ortlab.base.typing import Data
from ortlab.losses.term import detached
from ortlab.step.reducing import has_labels
from ortlab.training.sources import as_source
from ortlab.training.trainer import Trainer

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_KEEP = 0.8  # The share of the smoothed loss that each step keeps.


@dataclass(frozen=True, repr=False)
class RateSearch:
    """What `ortlab.find_lr` found. In a notebook it shows as a plot.

    Attributes:
        rates: The learning rate of each update.
        losses: The loss at each.
        smoothed: A running mean of those losses.
        suggestion: A rate to try: a fifth of the one at which `smoothed` had made 90% of its fall. It is None
            if no fall stood out from the noise.
    """

    rates: list[float]
    losses: list[float]
    smoothed: list[float]
    suggestion: float | None

    def plot(self) -> Figure:
        """Draw the loss against the learning rate, with the suggestion marked.

        Returns:
            A matplotlib figure.

        Example:
            >>> session = ortlab.Session(ortlab.toys.mlp([2, 2]))
            >>> ortlab.find_lr(session, ortlab.toys.points("blobs")).plot().savefig("rates.png")
        """
        return cast("Figure", display.presenter().rate_figure(self))

    def _repr_png_(self) -> Any:
        return display.presenter().png_of(self.plot())

    def __repr__(self) -> str:
        found = "the loss never fell" if self.suggestion is None else f"try lr={self.suggestion:.1g}"
        return f"RateSearch({found})"


@guarded
def find_lr(
    session: Session,
    data: Data,
    start: float = 1e-6,
    end: float = 10.0,
    steps: int = 100,
    batch_size: int = 32,
) -> RateSearch:
    """Look for a good learning rate: train a copy of the model at a growing rate, until the loss breaks.

    Args:
        session: Gives the model, the loss and the kind of optimizer. It stays as it is.
        data: A pair `(inputs, target)`, a data set or a loader, as for `fit`.
        start: The first rate.
        end: The last rate.
        steps: How many updates lead from the one to the other.
        batch_size: The number of samples in a step, unless `data` gives its own batches.

    Returns:
        A `RateSearch`, with the curve and a `suggestion`.

    Example:
        >>> session = ortlab.Session(ortlab.toys.mlp([2, 2]))
        >>> session.lr = ortlab.find_lr(session, ortlab.toys.points("blobs")).suggestion
    """
    if not isinstance(session, Session):
        raise UsageError(f"find_lr takes an ortlab.Session, not {type(session).__name__}.")
    start, steps = (
        real_number("start", start, positive=True),
        whole_number("steps", steps, least=10, most=10**6),
    )
    rates = np.geomspace(start, real_number("end", end, least=start), steps).tolist()
    own = session.core
    optimizer = own.optimizer.replace(lr=rates.__getitem__)
    apart = [detached(loss) for loss in own.objective.losses]
    trainer = Trainer(
        own.model.copy(), apart, optimizer, None, own.accumulate, own.seed, own.threads, str(own.device)
    )
    source = as_source(trainer, data, batch_size, shuffle=True, learn=True)
    source.announce_limits(batch_size)
    losses, smoothed, total, weight = list[float](), list[float](), 0.0, 0.0
    with contextlib.suppress(DivergedError):  # That is how a search usually ends.
        for batch in _endless(source):
            trainer.step(batch)
            if trainer.state.steps % trainer.accumulate:
                continue
            losses.append(float(np.mean(trainer.state.history.loss[-trainer.accumulate :])))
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
            if has_labels(batch, batch.denominators):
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
