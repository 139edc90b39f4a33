"""The middle of a step: how the gradients of pieces of a batch add up to those of the whole.

The pieces are threads' shards, parts of unequal length, accumulated batches and other processes' shares. A
loss is a mean, so each piece counts by its part of what that mean divides by, for each term of the loss.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ortlab.step.memory import Buffer, Memory
from ortlab.step.objective import Batch


class Piece(NamedTuple):
    """Some samples of a larger batch.

    `shares` are what each term counts for in the whole. A graph with several terms applies them itself, and
    the gradients of one with a single term are multiplied by `factor` afterwards.
    """

    batch: Batch
    shares: tuple[float, ...]
    factor: float

    @classmethod
    def of(cls, batch: Batch, whole: Sequence[float]) -> "Piece":
        """`whole` has the denominators of the larger batch."""
        shares = tuple(
            1.0 if term.is_sum and term.reads_data else own / total if own else 0.0
            for term, own, total in zip(batch.terms, batch.denominators, whole, strict=True)
        )
        if len(shares) == 1:
            return cls(batch, shares, shares[0])
        outer = batch.shares or (1.0,) * len(shares)
        return cls(
            batch._replace(shares=tuple(a * b for a, b in zip(outer, shares, strict=True))), shares, 1.0
        )

    def weighted(self, loss: float, parts: Sequence[float]) -> list[float]:
        """What its loss and then each term add to those of the whole."""
        return [loss * self.factor, *(part * share for part, share in zip(parts, self.shares, strict=True))]


def has_labels(batch: Batch, denominators: Sequence[float]) -> bool:
    """Whether anything counts in some term that reads data, if there is such a term."""
    if all(denominators):
        return True
    return sum(count for term, count in zip(batch.terms, denominators, strict=True) if term.reads_data) > 0


def added(by_piece: Iterable[Sequence[float]]) -> tuple[float, ...]:
    """The whole batch's denominators, or its losses, from those of its pieces."""
    return tuple(map(sum, zip(*by_piece, strict=True)))


def weighted_sum(memory: Memory, addends: Sequence[tuple[float, Buffer]], into: Buffer) -> None:
    """In Horner's form, which needs no buffer besides. No weight is 0, and `into` may be the first addend."""
    weights = [weight for weight, _ in addends]
    factors = [weight / following for weight, following in zip(weights, [*weights[1:], 1.0], strict=True)]
    total = addends[0][1]
    if factors[0] != 1 or len(addends) == 1:
        memory.add([total], factors[0], total := into)
    for (_, buffer), factor in zip(addends[1:], factors[1:], strict=True):
        memory.add([total, buffer], factor, total := into)
