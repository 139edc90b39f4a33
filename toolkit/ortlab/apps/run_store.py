"""A model as it first was, and its finished runs, to compare and to go back to."""

import copy
import itertools
import math
import weakref
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ortlab.api.model import Model
from ortlab.api.session import Session
from ortlab.apps.data_split import DataSplit
from ortlab.graph.signature import Array
from ortlab.losses.term import detached
from ortlab.model.tensor import Tensor
from ortlab.training.history import History

_MOST_SPLITS = 12  # That a model's weights are known to have trained on. Each keeps its data alive.


class Structure:
    """All of a model but its weights' values."""

    def __init__(self, model: Model) -> None:
        core = model.core
        self.contents, self.trainable, self._head = core.contents, core.trainable, core.head
        self._preprocessor = core.preprocessor.copy()
        self._copies = [(tensor, dict(tensor.copies)) for tensor in core.contents.tensors]

    def restore(self, session: Session) -> None:
        core = session.model.core
        core.preprocessor.restore(self._preprocessor)
        if core.contents is not self.contents:
            session.core.follow_graph()
            with core.toggling, core.lock:
                for tensor, copies in self._copies:
                    tensor.copies = dict(copies)
                core.head = self._head
                core.adopt(self.contents, self.trainable, "")
            session.core.follow_graph()
            core.events.emit("graph")
            core.events.emit("trainable")
        session.model.train_only(*self.trainable)


@dataclass(eq=False)
class KeptRun:
    """A run at its end. `weights` are those that had changed by then, or None if they are not kept.

    `scores` are those of exactly these weights on `split`. `trained_on` is all that they have learned from.
    """

    history: History
    steps: int
    settings: str
    split: DataSplit = field(repr=False)
    trained_on: list[DataSplit] = field(repr=False)
    structure: Structure = field(repr=False)
    record: Any = field(repr=False)  # The opening and the journal's record, from which its script is written.
    failed: bool = False  # On a number that is not finite.
    scores: dict[str, float] | None = None
    weights: dict[Tensor, Array] | None = field(default=None, repr=False)
    number: int = 0  # Orders the runs of all models.

    @property
    def bytes(self) -> int:
        return sum(array.nbytes for array in (self.weights or {}).values())

    @property
    def diverged(self) -> bool:
        return self.failed or has_diverged(self.history.loss[: self.steps], (self.scores or {}).get("loss"))


def has_diverged(losses: Sequence[float], final: float | None = None) -> bool:
    """Whether the loss ends far above its start, or has exploded and ends no better than it began."""
    if not losses:
        return False
    first, last = abs(losses[0]), min(losses[-3:]) if final is None else final
    exploded = max(losses) > 100 * max(first, 0.1)
    return not math.isfinite(last) or last > 10 * max(first, 1) or (exploded and last > 0.9 * first)


class RunStore:
    """Stores a model's original weights and finished runs. Holds the model and its sessions weakly.

    A weight is copied only when it is about to change, and the copy is shared with the session's.
    """

    def __init__(self, session: Session) -> None:
        self.original = Structure(session.model)
        self.original_record: Any = None
        self.runs: dict[str, KeptRun] = {}
        self.latest: KeptRun | None = None  # The session's run as of its last pause or end, until it is kept.
        self.trained_on: list[DataSplit] = []  # What the model's present weights have learned from.
        self.first_trained_on: list[DataSplit] = []  # The same for the session's first weights.
        self._first = dict(session.core.first_values.values)
        self._snapshot = weakref.ref(session.core.first_values)
        self._at_latest: dict[Tensor, Array] | None = None  # Its weights that have changed since.
        self._sound: dict[Tensor, Array] | None = None  # The first weights of a session that diverged.
        self._kept_at: tuple[History | None, int] = None, 0
        session.model.core.watch(self)

    @classmethod
    def of(cls, session: Session) -> "RunStore":
        if session.model.core not in _STORES:
            _STORES[session.model.core] = cls(session)
        return _STORES[session.model.core]

    def before_change(self, tensors: Collection[Tensor]) -> None:
        if snapshot := self._snapshot():
            snapshot.before_change(tensors)
        for tensor in tensors:
            if tensor not in self._first:
                self._first[tensor] = snapshot.values[tensor] if snapshot else tensor.array.copy()
            if (saved := self._at_latest) is not None and tensor not in saved:
                saved[tensor] = tensor.array.copy()

    def serves(self, session: Session) -> bool:
        return self._snapshot() is session.core.first_values

    def serve(self, session: Session) -> bool:
        """Call for a new session. If the last one diverged, it gets that one's first weights for its own.

        Returns whether it did.
        """
        snapshot = session.core.first_values
        self._snapshot, sound, self._sound = weakref.ref(snapshot), self._sound, None
        if sound is None or session.history.loss or snapshot.values:
            self.first_trained_on = self.trained_on
            return False
        present = set(session.model.core.contents.tensors)
        snapshot.values.update({tensor: array for tensor, array in sound.items() if tensor in present})
        return True

    def has_new_steps(self, history: History) -> bool:
        """Whether it has any that no kept run has."""
        kept, steps = self._kept_at
        return len(history.loss) > (steps if kept is history else 0)

    def learn_from(self, split: DataSplit) -> None:
        if split not in self.trained_on:
            self.trained_on = [*self.trained_on, split][-_MOST_SPLITS:]

    def note(self, session: Session, run: KeptRun) -> None:
        """Makes `run` the latest. Its weights are the model's present ones, whatever changes them later."""
        with session.model.core.lock:
            if (last := self.latest) and last.history is run.history and last.steps == run.steps:
                run.scores = last.scores if self.is_at_latest and last.split is run.split else None
            self.latest, self._at_latest = run, {}
            session.model.core.watch(self)
        self.judge(session)

    def judge(self, session: Session) -> None:
        diverged = self.latest is not None and self.latest.diverged
        self._sound = dict(session.core.first_values.values) if diverged else None

    @property
    def is_at_latest(self) -> bool:
        """Whether the model still has the weights of the latest run."""
        return self._at_latest == {}

    def go_on(self) -> None:
        """The run takes more steps, so the weights at its last pause need no copy."""
        self._at_latest = None

    def bytes_to_keep(self, tensors: Iterable[Tensor]) -> int:
        return sum(4 * tensor.size for tensor in tensors if tensor in self._first)

    def keep(self, model: Model, name: str, with_weights: bool) -> KeptRun:
        """Moves the latest run to `runs`."""
        assert self.latest is not None
        with model.core.lock:
            run, saved, self.latest, self._at_latest = self.latest, self._at_latest, None, None
            if with_weights and saved is not None:
                changed = (tensor for tensor in run.structure.contents.tensors if tensor in self._first)
                run.weights = {each: saved[each] if each in saved else each.array.copy() for each in changed}
        self._kept_at = run.history, run.steps
        run.history, run.number = _first_steps(run.history, run.steps), next(_NUMBERS)
        self.runs = self.runs | {name: run}
        return run

    def bring_back(self, session: Session, run: KeptRun | None, weights: dict[Tensor, Array] | None) -> None:
        """Resets the session, with the graph and the weights of `run`, or else the original ones."""
        first_values, before = session.core.first_values.values, set(session.model.core.contents.tensors)
        structure = run.structure if run else self.original
        structure.restore(session)
        own = {tensor: self._first[tensor] for tensor in structure.contents.tensors if tensor in self._first}
        first_values.update({t: array for t, array in own.items() if run is None or t not in before})
        if run is None:
            self.first_trained_on = []
        session.reset()
        if run is not None:
            session.model.core.assign(own | (weights or {}))
        self.trained_on, self._sound = run.trained_on if run else [], None


_STORES = weakref.WeakKeyDictionary[object, RunStore]()
_NUMBERS = itertools.count(1)


def _first_steps(history: History, steps: int) -> History:
    """A copy, since the session's history goes on after a new head."""
    cut = copy.copy(history)
    cut.loss, cut.lr = history.loss[:steps], history.lr[:steps]
    cut.epochs = [epoch for epoch in history.epochs if epoch["step"] <= steps]
    cut.marks = [mark for mark in history.marks if mark[0] < steps]
    cut.rates = {pattern: rates[:steps] for pattern, rates in history.rates.items()}
    return cut


def untrained(session: Session) -> Session:
    """A session with the same loss, on a copy of the model with the first weights."""
    trainer = session.core
    with session.model.core.lock:
        twin, first = session.model.copy(), trainer.first_values.values
        pairs = zip(session.model.core.contents.tensors, twin.core.contents.tensors, strict=True)
        twin.core.write({copy: first[tensor] for tensor, copy in pairs if tensor in first})
    losses = [detached(loss) for loss in trainer.objective.losses]
    return Session(twin, losses, session.optimizer, threads=trainer.threads)
