"""`fit` and `evaluate` on one rank of several."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

from ortlab.training import evaluation
from ortlab.training.control import Control
from ortlab.training.distributed.replica import Replica
from ortlab.training.evaluation import Seen, Totals
from ortlab.training.loop import Display, Hooks, Loop, Turn
from ortlab.training.sources import Source, WholeSource
from ortlab.training.state import Run

_SAME_DATA = (
    "Give every rank the same arrays or data set, and each takes its share of a batch. Data that is already "
    "a rank's own must come as an iterable of batches."
)
_ENDED: Any = object()


def evaluate(replica: Replica, source: Source) -> dict[str, float]:
    """The results of all ranks' samples together."""
    ranks, totals = replica.ranks, Totals()
    with replica.model.lock, ranks.sharing_errors():
        _require_same_data(replica, source, "evaluating")
        own = evaluation.collect(replica, source, bool(replica.metrics))
        for sums, counts, seen in ranks.exchange("adding up results", [own.sums, own.counts, own.seen]):
            totals.merge(Totals(sums, counts, {key: [Seen(*b) for b in each] for key, each in seen.items()}))
    return evaluation.results(totals, replica.metrics)


def _require_same_data(replica: Replica, source: Source, doing: str) -> None:
    """Ranks that each took a share of different data would leave most of it out."""
    identity = source.identity(0) if isinstance(source, WholeSource) else [source.loader.rows, source.count]
    replies = replica.synchronize(doing, identity if source.divides else None)
    replica.ranks.require_same([{"their data or batch_size": each} for each in replies], _SAME_DATA)


class RankLoop(Loop):
    """The ranks agree before each step whether to take it. One whose data has ended goes on with none."""

    _trainer: Replica

    def __init__(self, trainer: Replica, run: Run, hooks: Hooks | None = None) -> None:
        with trainer.ranks.sharing_errors():
            super().__init__(trainer, run, hooks)

    def train(self, control: Control, display: Display | None = None) -> None:
        ranks = self._trainer.ranks
        with ranks.sharing_errors():
            super().train(control, display)
        ranks.exchange("ending a run")  # So no rank goes on before the last checkpoint is written.

    def _can_resume(self) -> bool:
        """The session's file knows only rank 0's batches."""
        trainer = self._trainer
        _require_same_data(trainer, self._source, "starting a run")
        replies = trainer.ranks.exchange(
            "starting a run", [self._epochs, trainer.ranks.rank or super()._can_resume()]
        )
        trainer.ranks.require_same([{"epochs": epochs} for epochs, _ in replies], "Pass every rank the same.")
        return bool(replies[0][1])

    def _turns(self, control: Control) -> Iterator[Turn | None]:
        state = self._trainer.state
        own = self._source.raw_epoch(state.epochs, state.cursor.batches)
        for raw in itertools.chain(own, itertools.repeat(_ENDED)):
            going, ended = control.proceed(), raw is _ENDED
            batch = self._source.encode(raw) if going and raw and not ended else None
            joint = self._trainer.agree(batch, stopping=not going, ended=ended)
            if joint.stopping:
                control.stop(wait=False)
            if joint.ended:
                return
            yield None if joint.stopping else (joint.batch, joint.denominators)

    def _stops_between_epochs(self, control: Control) -> bool:
        """The other ranks hear of a stop at the next step."""
        return False

    def _step(self, turn: Turn, control: Control) -> float | None:
        return self._trainer.step(turn[0], done=functools.partial(self._count, turn), whole=turn[1])

    def _evaluate(self, source: Source) -> dict[str, float]:
        return evaluate(self._trainer, source)
