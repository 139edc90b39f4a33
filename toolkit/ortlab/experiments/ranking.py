"""Orders a sweep's choices, and judges whether the winner's lead is more than luck."""

import math
import statistics
from typing import NamedTuple

from ortlab.base.tables import shown


class Score(NamedTuple):
    """One result of one choice: a value for each seed that finished, and the number of seeds tried."""

    choice: str
    values: list[float]
    tried: int

    @property
    def mean(self) -> float:
        return sum(self.values) / len(self.values) if self.values else math.nan

    @property
    def spread(self) -> float | None:
        """The standard deviation over the seeds, where there is one."""
        return statistics.stdev(self.values) if len(self.values) > 1 and math.isfinite(self.mean) else None

    def __str__(self) -> str:
        mean = f"{self.mean:.3g}" if self.values else ""
        return mean if self.spread is None else f"{mean} ± {self.spread:.1g}"


def best_first(scores: list[Score], sign: int) -> list[Score]:
    """`sign` is 1 if lower is better, else -1. Choices without a finite mean come last."""
    return sorted(scores, key=lambda each: sign * each.mean if math.isfinite(each.mean) else math.inf)


def winners(ranked: list[Score]) -> list[str]:
    """The choices that share the best mean. A single choice wins nothing."""
    is_race = len(ranked) > 1 and math.isfinite(ranked[0].mean)
    return [each.choice for each in ranked if is_race and each.mean == ranked[0].mean]


def verdict(ranked: list[Score], measure: str) -> str:
    """A lead is beyond the spread if it exceeds the two choices' standard deviations added together.

    The best must lead every other choice so, since a third with a wide spread may be as good as it.
    """
    if not (tied := winners(ranked)):
        return ""
    best, *others = (each for each in ranked if math.isfinite(each.mean))
    if len(tied) > 1:
        return f"{len(tied)} choices tie for the best {measure}."
    opening = f"{shown(best.choice, 60)} has the best {measure}"
    if len(best.values) < best.tried:
        return f"{opening}, but only {len(best.values)} of its {best.tried} seeds finished."
    if not others:
        return f"{opening}. No other choice has one."
    if best.spread is None:
        return f"{opening}. One seed cannot tell whether its lead is luck: try seeds=3."
    margins = [(abs(each.mean - best.mean), best.spread + (each.spread or 0), each) for each in others]
    lead, spread, rival = next((each for each in margins if each[0] <= each[1]), margins[0])
    opening += f". Its lead of {lead:.2g} over {shown(rival.choice, 60)} is"
    if lead <= spread:
        return f"{opening} within the seeds' spread of {spread:.2g}, so it may be luck."
    caution = " Two seeds are few to judge by." if best.tried == 2 else ""
    return f"{opening} beyond the seeds' spread of {spread:.2g}.{caution}"
