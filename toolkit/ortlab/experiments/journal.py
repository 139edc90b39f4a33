"""Writes down what happens to a session, as the Python that does it again."""

import threading
from collections.abc import Mapping
from typing import Any

from ortlab.model.model import Model
from ortlab.step.optimizers.base import Optimizer
from ortlab.training.loop import Loop
from ortlab.training.session import Session
from ortlab.training.source_code import code_of, is_writable


class Journal:
    """A change counts from the step that first used it, whenever it was clicked.

    `names` gives the name in the code of each object that a run may get, such as its data.
    """

    def __init__(self, session: Session, names: Mapping[str, Any]) -> None:
        self._session, self._names, self._lock = session, names, threading.RLock()
        self._lines: list[str] = []
        self._used: tuple[Optimizer | None, frozenset[str] | None] = (None, None)
        self._choices: dict[frozenset[str], str] = {}
        self._run: Loop | None = None
        self._run_line, self._steps = 0, 0  # Where the run begins, and its steps since the last line.
        self._choice(session.model.core.trainable)

    def note(self, kind: str) -> None:
        """Takes the session's and the model's events."""
        used, session = self._session.core.engine.used, self._session
        if (
            kind == "step"
            and self._run
            and used[0] is self._used[0]
            and used[1] is self._used[1]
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
        self._used = used
        if not in_run:
            if self._lines[-1:] != [comment := "# Steps that were taken in Python go here."]:
                self._lines.append(comment)
            return
        if self._run is None:
            self._run, self._run_line, self._steps = session.core.loop, len(self._lines), 0
            self._lines.append(f"session.start({self._arguments()}, paused=True)")
        self._steps += 1

    def _ended(self) -> list[str]:
        lines, finished = self._lines, self._session.status == "finished"
        if finished and self._run_line == len(lines) - 1:
            return [*lines[:-1], f"session.fit({self._arguments()})"]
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
            known = name in self._names and self._names[name] is value
            if isinstance(value, int | float) and (name, value) not in (
                ("shuffle", True),
                ("cache_mb", 1024),
            ):
                parts.append(f"{name}={value!r}")
            elif name == "data" or (name == "validation" and value is not None):
                parts.append(name if known else "...")
            elif name == "callbacks" and value and name in self._names:
                parts.append(f"callbacks={name if known else '...'}")
        return ", ".join(parts)

    def _choice(self, trainable: frozenset[str]) -> str:
        if trainable not in self._choices:
            self._choices = dict(list(self._choices.items())[-3:]) | {
                trainable: trainable_code(self._session.model, trainable)
            }
        return self._choices[trainable]

    def _changes(self, optimizer: Optimizer | None, trainable: frozenset[str]) -> list[str]:
        lines = []
        if trainable != self._used[1]:
            lines.append(self._choice(trainable))
        if optimizer is not None and optimizer != self._used[0]:
            written = is_writable(optimizer)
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
