"""Turns a journal into a script that runs in a new process."""

import os
import secrets
import shutil
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ortlab.api.session import Session
from ortlab.base import files
from ortlab.base.config import code_of, is_writable
from ortlab.base.errors import Error
from ortlab.graph.signature import Array
from ortlab.losses.base import Loss
from ortlab.model import custom_ops
from ortlab.model.origin import Origin, origin_of
from ortlab.runtime import python_ops

MOST_BYTES = 256 * 2**20  # Of weights, and of data, that are copied for a script.
_MOST_ARRAYS = 64


def loss_code(*losses: Loss | list[Loss]) -> str | None:
    """None if they hold code of the user's, or if there are none."""
    given = losses[0] if len(losses) == 1 else list(losses)
    return code_of(given) if losses and is_writable(given) else None


def settings_code(losses: Sequence[Loss], accumulate: int) -> list[str]:
    loss = loss_code(*losses)
    setting = f"session.loss = {loss}" if loss else "# Here the loss was set in Python."
    return [setting, f"session.accumulate = {accumulate}"]


def present_settings_code(session: Session) -> list[str]:
    try:
        losses = session.core.objective.losses
    except Error:  # They are on an output that has gone, so others must be set before the next step.
        losses = []
    return settings_code(losses, session.accumulate)


def call_code(function: str, *written: str, **options: Any) -> str:
    return f"{function}({', '.join([*written, *(f'{name}={each!r}' for name, each in options.items())])})"


class Opening:
    """How a script comes by a session as this one is now: from the file that it came from, or from a copy.

    `made_by` is the code of a model that needs no file. `session_file` is where the session was just read.
    `reading` is the line that reads the data, if the model is made from that.
    """

    def __init__(
        self,
        session: Session,
        home: Path,
        made_by: str | None = None,
        session_file: Origin | None = None,
        reading: str | None = None,
    ) -> None:
        trainer, loss = session.core, loss_code(*session.core.objective.losses)
        self.settings = present_settings_code(session)
        self._copy: Path | None = None
        self._origin = session_file or (
            None if made_by or session.history.loss else origin_of(session.model.core)
        )
        self.needs = ["loss"] if loss is None else []
        self._folder = home / f"ortlab-script-{secrets.token_hex(3)}"
        self.reading = reading
        self._functions = ["loss=loss"] if loss is None else []
        if session.core.metrics:
            self._functions.append("metrics=None")
        self._lines: list[str] = []
        if session_file:
            self._lines = self._loading(session_file.path)
        elif made_by or (self._origin and self._origin.is_intact()):
            if self._origin:
                made_by = call_code("ortlab.load", repr(self._origin.source), **self._origin.options)
            settings = {
                "accumulate": (trainer.accumulate, 1),
                "seed": (trainer.seed, 0),
                "threads": (trainer.threads, None),
                "device": (session.device, "cpu"),
            }
            given = {name: value for name, (value, usual) in settings.items() if value != usual}
            making = call_code("ortlab.Session", "model", f"loss={loss or 'loss'}", **given)
            self._lines = [f"model = {made_by}", f"session = {making}"]
            if reading:
                self._lines.insert(0, reading)
        else:
            self._origin = None
            self._save_a_copy(session)

    def lines(self) -> list[str]:
        if self._origin and not self._origin.is_intact():
            return ["# This file has changed since it was opened, so the weights will differ.", *self._lines]
        return self._loading(self._copy) if self._copy else self._lines

    def keep(self) -> Path:
        """Gives the copy a place that outlasts the kernel, and returns that folder."""
        if self._copy and self._copy.parent != self._folder:
            files.make_folder(self._folder)
            with (
                files.reading(self._copy) as source,
                files.replacing(self._folder / "start.ortlab") as target,
            ):
                shutil.copyfileobj(source, target)
            self._copy = self._folder / "start.ortlab"
        return self._folder

    def _save_a_copy(self, session: Session) -> None:
        why = f"its weights are over {MOST_BYTES // 2**20} MB"
        if sum(4 * tensor.size for tensor in session.model.core.contents.tensors) <= MOST_BYTES:
            folder = Path(tempfile.mkdtemp(prefix="ortlab-"))
            weakref.finalize(self, _remove, folder, os.getpid())
            try:
                session.save(folder / "start.ortlab")
                self._copy = folder / "start.ortlab"
                if not is_writable(session.optimizer):
                    self.needs.append("optimizer")
                    self._functions.append("optimizer=optimizer")
                return
            except Error as error:
                why = " ".join(str(error).split())
        self.needs, self._lines = (
            ["session"],
            [f"# No copy of the session was made: {why}.", "model = session.model"],
        )

    def _loading(self, path: Path) -> list[str]:
        return [
            f"session = {call_code('ortlab.Session.load', repr(str(path)), *self._functions)}",
            "model = session.model",
        ]


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # Not when a forked child ends.
        shutil.rmtree(folder, ignore_errors=True)


def script_of(opening: Opening, lines: Sequence[str], given: Mapping[str, Any], keep: bool) -> str:
    """`given` is what the lines use by name. With `keep`, copies of the session and of arrays are written."""
    arrays, reading, needs = dict[str, Array](), list[str](), list(opening.needs)
    folder = opening.keep() if keep else None
    for name, value in given.items():
        own = dict(arrays)
        code = _as_code(value, name, own) if folder else None
        if code and len(own) <= _MOST_ARRAYS and sum(each.nbytes for each in own.values()) <= MOST_BYTES:
            arrays, reading = own, [*reading, f"if {name!r} not in globals():", f"    {name} = {code}"]
        else:
            needs.append(name)
    if folder and arrays:
        files.make_folder(folder)
        with files.replacing(folder / "data.npz") as file:
            np.savez(file, **arrays)  # type: ignore[arg-type]
        reading.insert(0, f"arrays = np.load({str(folder / 'data.npz')!r})")
    needs += [f"the Python op {op}" for _, op in python_ops.FORWARDS]
    libraries = [each.name if each.name.isidentifier() else each.path for each in custom_ops.registered()]
    parts = [
        [f"# Define first: {', '.join(needs)}."] if needs else [],
        ["import numpy as np", "import ortlab"] if arrays else ["import ortlab"],
        [f"ortlab.extensions.register({each!r})" for each in libraries],
        reading,
        [*opening.lines(), *lines],
    ]
    return "\n\n".join("\n".join(part) for part in parts if part) + "\n"


def _as_code(value: Any, key: str, arrays: dict[str, Array]) -> str | None:
    """Puts the arrays of `value` into `arrays`. None if it holds anything else."""
    if type(value).__module__ == "torch" and hasattr(value, "numpy"):
        value = value.numpy(force=True)
    if isinstance(value, np.ndarray):
        if value.dtype == object and not all(isinstance(each, str) for each in value.flat):
            return None
        arrays[key] = value.astype(str) if value.dtype == object else value
        return f"arrays[{key!r}]"
    if not isinstance(value, tuple | list | dict) or not 0 < len(value) <= _MOST_ARRAYS:
        return None
    items = list(value.values() if isinstance(value, dict) else value)
    parts = [_as_code(each, f"{key}_{at}", arrays) for at, each in enumerate(items)]
    if None in parts:
        return None
    if isinstance(value, dict):
        return "{" + ", ".join(f"{name!r}: {part}" for name, part in zip(value, parts, strict=True)) + "}"
    inner = ", ".join(map(str, parts))
    return f"[{inner}]" if isinstance(value, list) else f"({inner}{',' * (len(parts) == 1)})"
