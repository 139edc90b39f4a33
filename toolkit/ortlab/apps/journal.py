"""Writes down what happens to a session, as the Python that does it again."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ortlab.api.model import Model
from ortlab.api.session import Session
from ortlab.apps.script import loss_code
from ortlab.base.errors import Error
from ortlab.optim.base import DEFINED, Optimizer
from ortlab.training.loop import Loop
from ortlab.training.source_code import code_of, is_writable

_MOST_OBJECTS = 12  # That cells gave their runs. The journal keeps them alive.


class Record(NamedTuple):
    """A journal at one moment. `objects` are those that the lines use by name and do not make."""

    lines: list[str]
    settings: list[str]
    objects: dict[str, Any]


class Journal:
    """A change counts from the step that first used it, whenever it was clicked.

    `names` gives the name in the code of each object that a run may get, such as its data.
    """

    def __init__(self, session: Session, names: Mapping[str, Any]) -> None:
        self._session, self._names, self._lock = session, dict(names), threading.RLock()
        self._objects: dict[str, Any] = {}
        self._reading: str | None = None  # The line that makes `data` and `validation`, if one does.
        self._said = self._settings = self._settings_now()
        self._lines: list[str] = []
        self._used: tuple[Optimizer | None, frozenset[str] | None] = (None, None)
        self._choices: dict[frozenset[str], str] = {}
        self._run: Loop | None = None
        self._call = ""  # Its arguments.
        self._run_line, self._steps = 0, 0  # Where the run begins, and its steps since the last line.
        self._choice(session.model.core.trainable)

    def name(self, names: Mapping[str, Any], line: str | None) -> None:
        """Other data from now on. `line` is the code that reads it, if there is any."""
        with self._lock:
            self._names, self._reading = dict(names), line
            self._lines += [line] * bool(line)  # type: ignore[list-item]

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
            if self._reading and readings[-1:] != [self._reading]:
                self._lines.append(self._reading)

    def note(self, kind: str) -> None:
        """Takes the session's and the model's events."""
        used, session = self._session.core.engine.used, self._session
        if (
            kind == "step"
            and self._run
            and used[0] is self._used[0]
            and used[1] is self._used[1]
            and self._said is self._settings
            and session.status == "running"
        ):
            self._steps += 1
            return
        with self._lock:
            if kind == "step":
                self._step(used)
            elif (
                kind == "status" and self._run and not (session.core.control and session.core.control.active)
            ):
                self._lines, self._run = self._ended(), None
            elif kind in ("loss", "optimizer"):
                self._settings = self._settings_now()
            elif kind == "reset":
                self._lines.append("session.reset()")
            elif kind == "graph":
                call, before = session.model.core.operations[-1]
                self._lines += [self._choice(before)] * (before != self._used[1]) + [f"model.{call}"]
                self._used, self._choices = (self._used[0], session.model.core.trainable), {}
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
                *self._changes(session.optimizer, session.model.core.trainable),
            ]

    def _step(self, used: tuple[Optimizer, frozenset[str]]) -> None:
        session = self._session
        control, changes = session.core.control, self._changes(*used)
        in_run = control is not None and control.active and control.thread is threading.current_thread()
        if self._run and (changes or not in_run):
            self._lines += [f"session.advance({self._steps})"] * bool(self._steps)
            self._steps = 0
        self._lines += changes
        self._used, self._said = used, self._settings
        if not in_run:
            if self._lines[-1:] != [comment := "# Steps that were taken in Python go here."]:
                self._lines.append(comment)
            return
        if self._run is None:
            self._run, self._run_line, self._steps = session.core.loop, len(self._lines), 0
            self._call = self._arguments()
            self._lines.append(f"session.start({self._call}, paused=True)")
        self._steps += 1

    def _ended(self) -> list[str]:
        lines, finished = self._lines, self._session.status == "finished"
        if finished and self._run_line == len(lines) - 1:
            return [*lines[:-1], f"session.fit({self._call})"]
        return [
            *lines,
            *(
                ["session.resume()", "session.wait()"]
                if finished
                else [f"session.advance({self._steps})"] * bool(self._steps) + ["session.stop()"]
            ),
        ]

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
            elif name == "callbacks" and value and name in self._names:
                parts.append(f"callbacks={self._name_of(name, value)}")
        return ", ".join(parts)

    def _name_of(self, role: str, value: Any) -> str:
        """A cell may pass the same arrays in a new tuple, or other data altogether."""
        given = next((name for name, each in self._names.items() if _same(each, value)), None)
        if given in ("data", "validation") and self._reading:
            return given
        for name, each in self._objects.items():
            if _same(each, value):
                return name
        read = any(line.startswith("data, validation = ") for line in self._lines)
        name, number = given or f"{role}_2", 2
        while name in self._objects or (read and name in ("data", "validation")):
            name, number = f"{role}_{number}", number + 1
        self._objects[name] = value if given or len(self._objects) < _MOST_OBJECTS else object()
        return name

    def _settings_now(self) -> list[str]:
        try:
            loss = loss_code(self._session.loss)
        except Error:  # It is on an output that has gone, so another must be set before the next step.
            loss = None
        setting = f"session.loss = {loss}" if loss else "# Here the loss was set in Python."
        return [setting, f"session.accumulate = {self._session.accumulate}"]

    def _choice(self, trainable: frozenset[str]) -> str:
        if trainable not in self._choices:
            self._choices = dict(list(self._choices.items())[-3:]) | {
                trainable: trainable_code(self._session.model, trainable)
            }
        return self._choices[trainable]

    def _changes(self, optimizer: Optimizer | None, trainable: frozenset[str]) -> list[str]:
        lines = [line for line in self._settings if line not in self._said]
        if trainable != self._used[1]:
            lines.append(self._choice(trainable))
        if optimizer is not None and optimizer != self._used[0]:
            written = is_writable(optimizer) or type(optimizer) in DEFINED.values()
            lines.append(
                f"session.optimizer = {code_of(optimizer)}"
                if written
                else "# Here the optimizer was set in Python."
            )
        return lines


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, tuple) and isinstance(b, tuple) and len(a) == len(b):
        return all(map(_same, a, b))
    if isinstance(a, dict) and isinstance(b, dict) and a.keys() == b.keys():
        return all(_same(a[key], b[key]) for key in a)
    return a is b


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
