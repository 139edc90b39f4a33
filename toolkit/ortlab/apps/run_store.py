"""A model as it first was, and its finished runs, to compare and to go back to."""

import weakref
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from ortlab.api.model import Model
from ortlab.api.session import Session
from ortlab.base.errors import DivergedError, UnknownNameError, UsageError, suggestion
from ortlab.graph.signature import Array
from ortlab.model.tensor import Tensor
from ortlab.training.history import History

MOST_RUNS = 20
_RUINED = 10  # Times the first loss.


class Form:
    """All of a model but its weights' values."""

    def __init__(self, model: Model) -> None:
        core = model.core
        self.contents, self.trainable, self._head = core.contents, core.trainable, core.head
        self._schema = core.schema.copy()
        self._copies = [(tensor, dict(tensor.copies)) for tensor in core.contents.tensors]

    def restore(self, session: Session) -> None:
        core = session.model.core
        core.schema.restore(self._schema)
        if core.contents is not self.contents:
            session.core.engine.follow_graph()
            with core.toggling, core.lock:
                for tensor, copies in self._copies:
                    tensor.copies = dict(copies)
                core.head = self._head
                core.adopt(self.contents, self.trainable, "")
            session.core.engine.follow_graph()
            core.events.emit("graph")
            core.events.emit("trainable")
        session.model.train_only(*self.trainable)


@dataclass(eq=False)
class Run:
    """`weights` are those that had changed by its end, or None if they are not kept."""

    history: History
    settings: str
    form: Form = field(repr=False)
    record: Any = field(repr=False)  # The journal's, from which its script is written.
    weights: dict[Tensor, Array] | None = field(default=None, repr=False)

    @property
    def bytes(self) -> int:
        return sum(array.nbytes for array in (self.weights or {}).values())


class Shelf:
    """One for each model, so that it outlasts a Workbench and a session. It keeps neither alive.

    A weight is copied only when it is about to change, and the copy is shared with the session's.
    """

    def __init__(self, session: Session) -> None:
        self.original = Form(session.model)
        self.original_record: Any = None
        self.runs: dict[str, Run] = {}
        self.budget = 0
        self.latest: Run | None = None  # The run that the session is at, as of its last pause or end.
        self._first = dict(session.core.engine.first_values.values)
        self._snapshot, self._count = weakref.ref(session.core.engine.first_values), 0
        self._sound: dict[Tensor, Array] | None = None  # The first weights of a session that diverged.
        session.model.core.watch(self)

    @classmethod
    def of(cls, session: Session) -> "Shelf":
        if session.model.core not in _SHELVES:
            _SHELVES[session.model.core] = cls(session)
        return _SHELVES[session.model.core]

    def before_change(self, tensors: Collection[Tensor]) -> None:
        if snapshot := self._snapshot():
            snapshot.before_change(tensors)
        for tensor in tensors:
            if tensor not in self._first:
                self._first[tensor] = snapshot.values[tensor] if snapshot else tensor.array.copy()

    def serve(self, session: Session) -> bool:
        """Call for each new Workbench. Returns whether the session inherits sound first weights, which
        it does if it is new and an earlier one left the model ruined."""
        snapshot = session.core.engine.first_values
        if self._snapshot() is snapshot:
            return False
        self._snapshot, sound, self._sound = weakref.ref(snapshot), self._sound, None
        self.keep(session.model if not session.history.loss else None)
        if sound is None or session.history.loss or snapshot.values:
            return False
        present = set(session.model.core.contents.tensors)
        snapshot.values.update({tensor: array for tensor, array in sound.items() if tensor in present})
        return True

    def note(self, session: Session, settings: str, record: Any) -> None:
        """Call when a run pauses or ends."""
        losses, control = session.history.loss, session.core.control
        if losses:
            self.latest = Run(session.history, settings, Form(session.model), record)
        diverged = control is not None and isinstance(control.error, DivergedError)
        ruined = diverged or (bool(losses) and abs(losses[-1]) > _RUINED * max(abs(losses[0]), 1))
        self._sound = dict(session.core.engine.first_values.values) if ruined else None

    def keep(self, model: Model | None) -> None:
        """Shelve the latest run, with the weights of `model`. Older runs give up theirs to make room."""
        run, self.latest, self._sound = self.latest, None, None
        if run is None:
            return
        changed = [tensor for tensor in run.form.contents.tensors if tensor in self._first]
        if model is not None and (needed := sum(4 * tensor.size for tensor in changed)) <= self.budget:
            for older in self.runs.values():
                if self.used + needed > self.budget:
                    older.weights = None
            with model.core.lock:
                run.weights = {tensor: tensor.array.copy() for tensor in changed}
        while (name := f"run {self._count + 1}") in self.runs:
            self._count += 1
        self._count += 1
        self.runs = dict([*self.runs.items(), (name, run)][-MOST_RUNS:])

    @property
    def used(self) -> int:
        return sum(run.bytes for run in self.runs.values())

    def find(self, name: str) -> Run:
        if name not in self.runs:
            raise UnknownNameError(f"There is no run {name!r}. {suggestion(str(name), self.runs)}")
        return self.runs[name]

    def rename(self, name: str, new: str) -> None:
        if self.find(name) is not self.runs.get(new, self.runs[name]) or new in ("", "this run"):
            raise UsageError(f"A run needs a name of its own, not {new!r}.")
        self.runs = {new if key == name else key: run for key, run in self.runs.items()}

    def bring_back(self, session: Session, form: Form, weights: dict[Tensor, Array] | None) -> None:
        """Reset the session, with this graph and these weights. With None, they are the original ones."""
        first_values, before = (
            session.core.engine.first_values.values,
            set(session.model.core.contents.tensors),
        )
        form.restore(session)
        own = {tensor: self._first[tensor] for tensor in form.contents.tensors if tensor in self._first}
        first_values.update({t: array for t, array in own.items() if weights is None or t not in before})
        session.reset()
        if weights is not None:
            session.model.core.assign(own | weights)


_SHELVES = weakref.WeakKeyDictionary[object, Shelf]()


def untrained(session: Session) -> Session:
    """A session with the same loss, on a copy of the model with the first weights."""
    engine = session.core.engine
    with session.model.core.lock:
        twin, first = session.model.copy(), engine.first_values.values
        pairs = zip(session.model.core.contents.tensors, twin.core.contents.tensors, strict=True)
        twin.core.write({copy: first[tensor] for tensor, copy in pairs if tensor in first})
    losses = [loss.detached() for loss in engine.objective.losses]
    return Session(twin, losses, session.optimizer, threads=engine.threads)
