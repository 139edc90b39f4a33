"""One session in a Workbench: its data, its runs, and the script that repeats them."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ortlab.api.session import Session
from ortlab.apps import fitting
from ortlab.apps.data_split import DataSplit, same_objects
from ortlab.apps.journal import Journal
from ortlab.apps.run_list import PRESENT, RunList
from ortlab.apps.run_store import KeptRun, RunStore, Structure, has_diverged
from ortlab.apps.runner import Runner
from ortlab.apps.script import Opening, script_of
from ortlab.base import tables
from ortlab.base.config import code_of
from ortlab.base.errors import DivergedError, Error, UsageError, listing
from ortlab.base.events import Events

_INHERITED = "The last run diverged and left these weights. Reset goes back to those from before it."
_TO_A_RUN = [
    "weights = {name: p.value for name, p in model.parameters.items()}",
    "session.reset()",
    "for name, value in weights.items():",
    "    if model.parameters[name].value.tobytes() != value.tobytes():  # Quantized ones cannot be assigned.",
    "        model.parameters[name].value = value",
]


class NeedsConsent(UsageError):
    """A click would lose work. After `grant`, the same click goes through."""

    def __init__(self, message: str, grant: Callable[[], None]) -> None:
        super().__init__(message)
        self.grant = grant


class Project:
    """Follows the session, so that a call from a cell counts as a click does.

    `events` announces "runs" when a row of the table of runs or the `note` changes, and "script"
    when only the script does.
    """

    def __init__(
        self, session: Session, opening: Opening, title: str, settings: dict[str, Any], runs: RunList
    ) -> None:
        self.session, self.opening, self.title, self.runs = session, opening, title, runs
        self.events, self.store = Events(), RunStore.of(session)
        self.arguments: dict[str, Any] = settings | {"data": None, "validation": None}
        self.runner, self.journal = Runner(session, self.arguments), Journal(session, {}, opening.settings)
        self.split: DataSplit | None = None
        self.origin: KeptRun | None = None  # The kept run whose weights the model has, or has gone on from.
        self.last_kept: KeptRun | None = None
        self.note = ""  # Says where the weights are from, if they are not the first although no step shows.
        self._may_drop, self._lock = False, threading.RLock()
        self._undo: list[Callable[[], None]] = []
        runs.add_store(self.store)
        if not self.store.serves(session):
            self._keep_latest()
            self.note = _INHERITED if self.store.serve(session) else ""
        if self.store.original_record is None:
            resetting = ["session.reset()"] if session.history.loss else []
            self.store.original_record = opening, self.journal.record(resetting)
        self.follow()

    def follow(self) -> None:
        if not self._undo:
            sources = self.session.core.events, self.session.model.core.events
            self._undo = [source.subscribe(self._changed) for source in sources]

    def let_go(self) -> None:
        while self._undo:
            self._undo.pop()()

    def use(self, split: DataSplit) -> None:
        """Other data from now on."""
        if split.validation is None:
            self.runner.stop_early(False)
        self.split = split
        self.arguments |= {"data": split.data, "validation": split.validation}
        names = {name: self.arguments[name] for name in ("data", "validation", "callbacks")}
        self.journal.name(names, split.line, is_written=split.line == self.opening.reading)

    @property
    def is_untouched(self) -> bool:
        """Whether the session is still as it was opened, but for what reading data has told the model."""
        core = self.session.core
        return not (core.first_values.values or core.model.operations or self.store.runs)

    @property
    def holds_out_trained_samples(self) -> bool:
        return self.split is not None and self.split.was_trained_on(self.store.trained_on)

    def warning_of_leak(self) -> str:
        if self.split is None or not self.holds_out_trained_samples:
            return ""
        resets = not self.split.was_trained_on(self.store.first_trained_on)
        return (
            "The model has trained on samples that are held out here, so their scores flatter it. "
            f"{'Reset' if resets else 'Bring back the original model'} goes back to weights that have not."
        )

    @property
    def has_diverged(self) -> bool:
        latest, losses = self.store.latest, self.session.history.loss
        if latest and self.store.is_at_latest:
            return latest.diverged
        if self._has_new_steps():
            return has_diverged(losses)
        return self.note == _INHERITED or bool(self.origin and self.origin.diverged)

    @property
    def steps(self) -> int:
        """Those that made the present weights, which early stopping may have put back."""
        history = self.session.history
        return int(history.kept["step"]) if history.kept else len(history.loss)

    def has_finite_weights(self) -> bool:
        changed = list(self.session.core.first_values.values)
        with self.session.model.core.lock:
            return all(np.isfinite(tensor.array).all() for tensor in changed)

    def script(self, keep: bool = False) -> str:
        """With `keep`, copies of a session and of arrays that no file holds are written for it."""
        return script_of(self.opening, self.journal.code(), self.journal.objects(), keep)

    def ask_before_keeping(self) -> None:
        """Call before a click that ends the present run. Raises if weights would be dropped to keep it."""
        if self._may_drop or not self._has_new_steps():
            return
        needed = self.store.bytes_to_keep(self.session.model.core.contents.tensors)
        if names := self.runs.crowded_out(needed):
            raise NeedsConsent(
                f"This run's weights take {tables.bytes_text(needed)}, and keep_mb sets aside "
                f"{self.runs.budget / 2**20:g} MB. The weights of {listing(names)} would be lost.",
                lambda: setattr(self, "_may_drop", True),
            )

    def keep_run(self) -> str | None:
        """Ends the present run, and keeps it. Returns its name, if it has steps that were not kept yet."""
        with self._lock:
            self.session.stop()
            self.note_run(score=True)
            return self._keep_latest()

    def reset(self) -> None:
        with self._lock:
            self.keep_run()
            self.session.reset()

    def restore(self, name: str | None) -> None:
        """Goes back to a kept run of this model, or to the original model."""
        with self._lock:
            run = None if name is None else self.store.runs[name]
            weights = run.weights if run else None  # Keeping the present run may take their room.
            self.keep_run()
            self.store.bring_back(self.session, run, weights)
            self.opening, record = run.record if run else self.store.original_record
            if run and run.split.title and self.split and self.split.title:
                self.use(run.split)
            self.journal.rewind(record, _TO_A_RUN if run else [])
            if run:
                if run.scores is None and run.split is self.split:
                    run.scores = self._scores()
                self.origin = run
                self.tell(f"The model has the weights of {name}. Start goes on from them.")

    def tell(self, note: str) -> None:
        self.note = note
        self.events.emit("runs")

    def note_run(self, score: bool) -> None:
        """Brings the row of the present run up to date."""
        session, store = self.session, self.store
        if self.split is None or not self._has_new_steps():
            return
        if (run := session.core.run) is not None:
            data = run.arguments["data"]
            known = (each for each in (self.split, *store.trained_on) if same_objects(each.data, data))
            store.learn_from(next(known, None) or DataSplit(data))
        control, history = session.core.control, session.history
        latest = KeptRun(
            history,
            len(history.loss),
            _settings(session),
            self.split,
            store.trained_on,
            Structure(session.model),
            (self.opening, self.journal.record()),
            failed=control is not None and isinstance(control.error, DivergedError),
        )
        store.note(session, latest)
        if score and latest.scores is None:
            self.events.emit("runs")
            scores = self._scores()
            if store.latest is latest and store.is_at_latest:  # Another thread may have gone on.
                latest.scores = scores
                store.judge(session)
        self.events.emit("runs")

    def _has_new_steps(self) -> bool:
        return self.store.has_new_steps(self.session.history)

    def _scores(self) -> dict[str, float] | None:
        """On the held-out data, or else on training data that is cheap to go through."""
        data, validation = self.arguments["data"], self.arguments["validation"]
        if isinstance(validation, Iterator) or (validation is None and not isinstance(data, tuple)):
            return None
        with contextlib.suppress(Error):  # The data may not fit a new head. The row then says "not scored".
            return self.session.evaluate(
                data if validation is None else validation, self.arguments["batch_size"]
            )
        return None

    def _keep_latest(self) -> str | None:
        self._may_drop = False
        if (latest := self.store.latest) is None:
            return None
        name = self.runs.new_name(self.store)
        fits = self.runs.make_room(self.store.bytes_to_keep(latest.structure.contents.tensors))
        self.origin = self.last_kept = self.store.keep(self.session.model, name, fits)
        self.events.emit("runs")
        return name

    def _changed(self, kind: str) -> None:
        self.journal.note(kind)
        if kind == "status":
            self._status_changed()
        elif kind == "graph" and (name := self._keep_latest()):
            self.tell(f"The model as it was trained is kept as {name}.")
        elif kind == "reset":
            self._keep_latest()
            self.store.trained_on, self.origin = self.store.first_trained_on, None
            self.tell("")

    def _status_changed(self) -> None:
        session, control, run = self.session, self.session.core.control, self.session.core.run
        if session.status == "running":
            self.store.go_on()
            self.tell("")
        elif control and run:
            # A cell's `fit` is not made to wait, unless it validates anyway. Nor is one that is interrupted.
            validates = run.arguments["validation"] is not None and (
                session.status == "finished" or control.stopping()
            )
            self.note_run(score=not control.active and (control.background or validates))

    def rows(self) -> dict[str, KeptRun]:
        """The kept runs of all models, and the present one unless it is running."""
        latest = self.store.latest if self.session.status != "running" else None
        return self.runs.runs | ({PRESENT: latest} if latest else {})


def _settings(session: Session) -> str:
    """Those of the run's last step."""
    used, run, model = session.core.used, session.core.run, session.model
    learning = sum(each.size for name, each in model.parameters.items() if name in used.trainable)
    parts = [
        code_of(used.optimizer).replace("ortlab.optim.", "").replace("ortlab.schedules.", ""),
        fitting.loss_name(list(used.losses)),
        f"batch {run.arguments['batch_size']}" if run and isinstance(run.arguments["data"], tuple) else "",
        f"{tables.count_text(learning)} weights learn",
        "changed on the way" if session.history.marks else "",
    ]
    return tables.shown(" · ".join(filter(None, parts)), 240)
