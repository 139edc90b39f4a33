"""What the buttons Start, Step and Stop do, for the Workbench and the Playground."""

import re
from collections.abc import Callable
from typing import Any

from ortlab.api.callbacks import EarlyStopping
from ortlab.api.session import Session
from ortlab.apps import fitting
from ortlab.base.errors import UsageError, whole_number
from ortlab.training.control import Control

SETTINGS = ("epochs", "batch_size")


class StopEarly(EarlyStopping):
    """The callback of the tick "stop early", told apart from any that the user has given."""


class Runner:
    """No method waits for a step, so that a click is answered at once. `arguments` are those of `start`.

    `before_run` is called before a run starts, with whether it is a new one.
    """

    def __init__(self, session: Session, arguments: dict[str, Any]) -> None:
        self.session, self.arguments = session, arguments
        self.before_run: Callable[[bool], None] = lambda is_new: None
        self.begun: Control | None = None  # The latest run that was started here.
        self.is_starting = False
        self._first_epoch = 0  # Of that run, which Start goes on with after Stop.

    @property
    def is_active(self) -> bool:
        return self.session.status in ("running", "paused")

    def start(self) -> None:
        if self.session.status == "paused":
            self.session.resume()
        elif not self.is_active:
            self.begin(paused=False)

    def step(self) -> None:
        if self.session.status == "running":
            self.session.pause(wait=False)
        elif not self.is_active:
            self.begin(paused=True)
        self.session.advance(wait=False)

    def begin(self, paused: bool) -> None:
        left, self.is_starting = self._epochs_left(), True
        try:
            self.before_run(not left)
            first = self._first_epoch if left else len(self.session.history.epochs)
            arguments: dict[str, Any] = self.arguments | {"epochs": left or self.arguments["epochs"]}
            self.session.start(**arguments, paused=paused)
            self.begun, self._first_epoch = self.session.core.control, first
        finally:
            self.is_starting = False

    def set(self, name: str, typed: object) -> None:
        label, text = name.replace("_", " ").capitalize(), str(typed).strip()
        if name not in SETTINGS:
            raise UsageError(f"There is no setting {name!r:.40}.")
        if not re.fullmatch(r"\d{1,12}", text) or not int(text):
            raise UsageError(f"{label} must be a whole number of at least 1, not {text[:30] or 'nothing'}.")
        self.arguments[name] = whole_number(name, int(text))

    @property
    def stops_early(self) -> bool | None:
        """None if there is no choice: nothing is held out, or the callbacks are the user's."""
        callbacks = self.arguments.get("callbacks")
        if self.arguments.get("validation") is None or type(callbacks) not in (StopEarly, type(None)):
            return None
        return callbacks is not None

    def stop_early(self, wanted: bool) -> None:
        if self.stops_early not in (None, wanted) and not self.is_active:
            self.arguments["callbacks"] = StopEarly() if wanted else None

    def steps_ahead(self) -> int | None:
        """Those left in the run, or else those that Start would take. None for data of unknown length."""
        session, run = self.session, self.session.core.run
        if run and self.is_active:
            return run.steps and run.first_step + run.steps - len(session.history.loss)
        epochs, count = self._epochs_left(), fitting.batches_in(session, self.arguments)
        done = session.core.state.cursor.batches if epochs else 0
        return count and count * (epochs or self.arguments["epochs"]) - done

    def _epochs_left(self) -> int:
        """The epochs left in the stopped run, or 0."""
        session = self.session
        if self.begun is not session.core.control or session.status not in ("stopped", "failed"):
            return 0
        if stopped_early(session):
            return 0
        return max(self._first_epoch + int(self.arguments["epochs"]) - len(session.history.epochs), 0)


def stopped_early(session: Session) -> bool:
    """Whether an `EarlyStopping` ended the latest run."""
    run = session.core.run
    stopper = run.arguments["callbacks"] if run else None
    if not isinstance(stopper, EarlyStopping) or stopper.best_epoch is None or session.status != "stopped":
        return False
    waited = len(session.history.epochs) - stopper.best_epoch
    return waited >= stopper.patience and not session.core.state.cursor.batches
