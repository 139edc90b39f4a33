"""Writes down what happens to a session, as the Python that does it again."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ortlab.api.model import Model
from ortlab.api.session import Session
from ortlab.apps.data_split import same_objects
from ortlab.apps.runner import StopEarly, stopped_early
from ortlab.apps.script import present_settings_code, settings_code
from ortlab.base.config import code_of, defined, is_writable
from ortlab.optim.base import Optimizer
from ortlab.training.state import Run
from ortlab.training.step_settings import StepSettings

_MOST_OBJECTS = 12  # That cells gave their runs. The journal keeps them alive.


class Record(NamedTuple):
    """A journal at one moment. `objects` are those that the lines use by name and do not make."""

    lines: list[str]
    settings: list[str]
    objects: dict[str, Any]


class Journal:
    """A change counts from the step that first used it, whenever it was clicked.

    `names` gives the name in the code of each object that a run may get, such as its data. `said` is
    the code of the loss and of `accumulate` as the script's first lines leave them, by default as they are.
    """

    def __init__(self, session: Session, names: Mapping[str, Any], said: list[str] | None = None) -> None:
        self._session, self._names, self._lock = session, dict(names), threading.RLock()
        self._objects: dict[str, Any] = {}
        self._reading: str | None = None  # The line that makes `data` and `validation`, if one does.
        self._opening_reads: str | None = None
        self._said = said or present_settings_code(session)
        self._last: StepSettings | None = None  # Those of the last step that was noted.
        self._lines: list[str] = []
        self._used: tuple[Optimizer | None, frozenset[str] | None] = (None, None)
        self._choices: dict[frozenset[str], str] = {}
        self._run: Run | None = None
        self._call = ""  # Its arguments.
        self._run_line, self._steps = 0, 0  # Where the run begins, and its steps since the last line.
        self._choice(session.model.core.trainable)

    def name(self, names: Mapping[str, Any], line: str | None, is_written: bool = False) -> None:
        """Other data from now on. `line` reads it, and may be written in the script's opening."""
        with self._lock:
            self._names, self._reading = dict(names), line
            self._opening_reads = line if is_written else self._opening_reads
            if line and not is_written:
                self._lines.append(line)

    def add(self, *lines: str) -> None:
        """Calls that change nothing in the session, such as a save. A run must be paused meanwhile."""
        with self._lock:
            if self._run:
                self._lines, self._steps = [*self._lines, *self._advance()], 0
            if self._lines[-len(lines) :] != list(lines):
                self._lines += lines

    def objects(self) -> dict[str, Any]:
        return dict(self._objects)

    def record(self, more: Sequence[str] = ()) -> Record:
        with self._lock:
            return Record([*(self._ended() if self._run else self._lines), *more], self._said, self.objects())

    def rewind(self, record: Record, more: Sequence[str]) -> None:
        """The session is again as the record and `more` would leave it."""
        with self._lock:
            self._lines, self._said, self._objects = (
                [*record.lines, *more],
                record.settings,
                dict(record.objects),
            )
            self._run, self._used, self._choices = None, (None, None), {}
            readings = [line for line in self._lines if line.startswith("data, validation = ")]
            if self._reading and (readings[-1] if readings else self._opening_reads) != self._reading:
                self._lines.append(self._reading)

    def note(self, kind: str) -> None:
        """Takes the session's and the model's events."""
        session = self._session
        used = session.core.used
        if kind == "step" and self._run and used is self._last and session.status == "running":
            self._steps += 1
            return
        with self._lock:
            if kind == "step":
                self._step(used)
            elif (
                kind == "status" and self._run and not (session.core.control and session.core.control.active)
            ):
                self._lines, self._run = self._ended(), None
            elif kind == "reset":
                self._lines.append("session.reset()")
            elif kind == "graph":
                call, before = session.model.core.operations[-1]
                if call:  # Without one, `read_data` did it, and has its own line.
                    choice = [] if before == self._used[1] else [self._choice(before)]
                    self._lines += [*choice, f"model.{call}"]
                    self._used = self._used[0], session.model.core.trainable
                self._choices = {}
            elif kind == "trainable":
                self._choice(session.model.core.trainable)  # While the model still has these names.

    def break_off(self) -> None:
        with self._lock:
            self._lines = [
                *self.code(),
                "# No cell showed the widget here, so what happened meanwhile is missing.",
            ]
            self._run, self._used = None, (None, None)

    def code(self) -> list[str]:
        with self._lock:
            session = self._session
            return [
                *(self._ended() if self._run else self._lines),
                *self._changes(
                    present_settings_code(session), session.optimizer, session.model.core.trainable
                ),
            ]

    def _step(self, used: StepSettings) -> None:
        """The session's own settings are not read here: another thread may have assigned new ones."""
        session = self._session
        control, settings = session.core.control, settings_code(used.losses, used.accumulate)
        changes = self._changes(settings, used.optimizer, used.trainable)
        in_run = control is not None and control.active and control.thread is threading.current_thread()
        if self._run and (changes or not in_run):
            self._lines += self._advance()
            self._steps = 0
        self._lines += changes
        self._last, self._used, self._said = used, (used.optimizer, used.trainable), settings
        if not in_run:
            if self._lines[-1:] != [comment := "# Steps that were taken in Python go here."]:
                self._lines.append(comment)
            return
        if self._run is None:
            self._run, self._run_line, self._steps = session.core.run, len(self._lines), 0
            self._call = self._arguments()
            self._lines.append(f"session.start({self._call}, paused=True)")
        self._steps += 1

    def _ended(self) -> list[str]:
        lines = self._lines
        finished = self._session.status == "finished" or stopped_early(self._session)
        if finished and self._run_line == len(lines) - 1:
            return [*lines[:-1], f"session.fit({self._call})"]
        if finished:
            return [*lines, "session.resume()", "session.wait()"]
        return [*lines, *self._advance(), "session.stop()"]

    def _advance(self) -> list[str]:
        return [f"session.advance({self._steps})"] if self._steps else []

    def _arguments(self) -> str:
        assert self._run is not None
        parts = []
        for name, value in self._run.arguments.items():
            if isinstance(value, int | float) and (name, value) not in (
                ("shuffle", True),
                ("cache_mb", 1024),
            ):
                parts.append(f"{name}={value!r}")
            elif name == "data" or (name == "validation" and value is not None):
                parts.append(self._name_of(name, value))
            elif name == "callbacks" and type(value) is StopEarly:
                parts.append(f"callbacks=ortlab.EarlyStopping(patience={value.patience})")
            elif name == "callbacks" and value and name in self._names:
                parts.append(f"callbacks={self._name_of(name, value)}")
        return ", ".join(parts)

    def _name_of(self, role: str, value: Any) -> str:
        """A cell may pass the same arrays in a new tuple, or other data altogether."""
        given = next((name for name, each in self._names.items() if same_objects(each, value)), None)
        if given in ("data", "validation") and self._reading:
            return given
        for name, each in self._objects.items():
            if same_objects(each, value):
                return name
        read = any(line.startswith("data, validation = ") for line in self._lines)
        name, number = given or f"{role}_2", 2
        while name in self._objects or (read and name in ("data", "validation")):
            name, number = f"{role}_{number}", number + 1
        self._objects[name] = value if given or len(self._objects) < _MOST_OBJECTS else object()
        return name

    def _choice(self, trainable: frozenset[str]) -> str:
        if trainable not in self._choices:
            self._choices = dict(list(self._choices.items())[-3:]) | {
                trainable: trainable_code(self._session.model, trainable)
            }
        return self._choices[trainable]

    def _changes(
        self, settings: list[str], optimizer: Optimizer | None, trainable: frozenset[str]
    ) -> list[str]:
        lines = [line for line in settings if line not in self._said]
        if trainable != self._used[1]:
            lines.append(self._choice(trainable))
        if optimizer is not None and optimizer != self._used[0]:
            written = is_writable(optimizer) or type(optimizer) in defined(Optimizer).values()
            lines.append(
                f"session.optimizer = {code_of(optimizer)}"
                if written
                else "# Here the optimizer was set in Python."
            )
        return lines


def trainable_code(model: Model, trainable: frozenset[str]) -> str:
    """With a glob for each whole scope, as long as it matches just what it should."""
    able = {name for name in model.diagnose().learnable if model.parameters[name].kind == "weight"}
    if not trainable or trainable == able:
        return f"model.preset({'all' if trainable else 'none'!r})"
    partial = {name[: at + 1] for name in able - trainable for at, letter in enumerate(name) if letter == "."}
    scopes: dict[str, list[str]] = {}
    for name in filter(trainable.__contains__, model.parameters):
        prefixes = (name[: at + 1] for at, letter in enumerate(name) if letter == ".")
        scopes.setdefault(next((each for each in prefixes if each not in partial), name), []).append(name)
    patterns = []
    for scope, names in scopes.items():
        plain = (
            len(names) > 1 and scope.endswith(".") and set(scope).isdisjoint("*?[") and able.issuperset(names)
        )
        exact = plain and {each.name for each in model.core.matching(f"{scope}*")} & able == set(names)
        patterns += [f"{scope}*"] if exact else names
    return f"model.train_only({', '.join(map(repr, patterns))})"
