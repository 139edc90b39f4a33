"""Adds up the gradients of several steps to those of their joint batch.

What a step counts for is known only at the update, and may differ for each term of the loss. So each term
has a sum of its own.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ortlab.losses.term import Term
from ortlab.model.tensor import Tensor
from ortlab.step.memory import Buffer, Memory
from ortlab.step.reducing import weighted_sum

_MOST_KEPT = 4  # Sets of buffers, as there are programs.


@dataclass
class GradientSum:
    """The gradients of one term in some steps, each times that step's denominator.

    Attributes:
        key: Names the term. None once the loss was replaced, so that nothing more is added.
        denominator: The sum of the steps' denominators. None for a loss that is a sum, and no mean.
        steps: How many steps had this term.
    """

    key: str | None
    denominator: float | None
    steps: int = 1
    gradients: dict[str, Buffer] = field(default_factory=dict)


def term_groups(terms: Sequence[Term]) -> list[list[int]]:
    """The places of the terms that can share a sum. A group's first term gives its denominator.

    A term that reads no data is the same in every step, so it can go with a mean that every step has.
    """
    means = [[at] for at, term in enumerate(terms) if term.reads_data and not term.is_sum]
    sums = [at for at, term in enumerate(terms) if term.reads_data and term.is_sum]
    constant = [at for at, term in enumerate(terms) if not term.reads_data]
    if len(means) == 1 and not sums:
        return [means[0] + constant]
    return [group for group in (*means, sums, constant) if group]


def key_of(terms: Sequence[Term], at: int) -> str:
    """The same in every step, also where steps have targets for different outputs."""
    names = [term.heads[0].name for term in terms[: at + 1]]
    return f"{names[-1]} {names.count(names[-1])}"


class Accumulator:
    """`pending` are the sums so far. `fresh` are the latest step's, whose gradients are not yet weighted."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._buffers: dict[tuple[object, ...], dict[str, Buffer]] = {}

    def set_aside(
        self, place: int, tensors: Sequence[Tensor], gradients: Mapping[str, Buffer]
    ) -> dict[str, Buffer]:
        """A copy, since the program runs again for the next term."""
        copies = self._scratch(place, tensors)
        for name, gradient in gradients.items():
            self._memory.copy(gradient, copies[name])
        return copies

    def add(
        self, pending: list[GradientSum], fresh: Sequence[GradientSum], tensors: Sequence[Tensor]
    ) -> None:
        for new in fresh:
            old = {each.key: each for each in pending}.get(new.key)
            if old is None:
                pending.append(old := GradientSum(new.key, None if new.denominator is None else 0.0, 0))
            missing = [tensor for tensor in tensors if tensor.name not in old.gradients]
            zeros = zip([tensor.name for tensor in missing], self._memory.zeros(missing), strict=True)
            old.gradients.update(zeros)
            for name, gradient in new.gradients.items():
                total = old.gradients[name]
                weighted_sum(self._memory, [(1.0, total), (new.denominator or 1.0, gradient)], total)
            old.steps += 1
            if old.denominator is not None:
                old.denominator += new.denominator or 0.0

    def joint(
        self,
        pending: Sequence[GradientSum],
        fresh: Sequence[GradientSum],
        steps: int,
        tensors: Sequence[Tensor],
    ) -> dict[str, Buffer]:
        """The gradients of all `steps` as one batch. They are copies, so a failed update loses nothing.

        A term that only some of the steps had counts by its share of the steps.
        """
        weighted = []
        for own, is_fresh in [*((each, False) for each in pending), *((each, True) for each in fresh)]:
            weight = 1.0
            if own.denominator is not None:
                alike = [
                    each for each in (*pending, *fresh) if each is own or (own.key and each.key == own.key)
                ]
                if not (whole := sum(each.denominator or 0 for each in alike)):
                    continue
                weight = sum(each.steps for each in alike) / steps / whole
                weight *= own.denominator if is_fresh else 1
            weighted.append((weight, own.gradients))
        joint = self._scratch("joint", tensors)
        for name, into in joint.items():
            weighted_sum(
                self._memory, [(weight, each[name]) for weight, each in weighted if name in each], into
            )
        return joint

    def _scratch(self, use: object, tensors: Sequence[Tensor]) -> dict[str, Buffer]:
        names = [tensor.name for tensor in tensors]
        if (key := (use, *names)) not in self._buffers:
            made = dict(zip(names, self._memory.zeros(tensors), strict=True))
            self._buffers = dict(list(self._buffers.items())[-_MOST_KEPT:]) | {key: made}
        return self._buffers[key]
