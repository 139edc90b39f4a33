"""Saves a session as it trains."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

from ortlab.api.callbacks import FolderCallback
from ortlab.base import files
from ortlab.base.errors import FileError, warn, whole_number
from ortlab.base.files import PathLike
from ortlab.model.tensor import Tensor

if TYPE_CHECKING:
    from ortlab.api.session import Session

# Files are ordered by the first number, since the step count starts again after a reset.
_NAME = re.compile(r"checkpoint-([0-9]+)-step-([0-9]+)\.ortlab")


class Checkpoint(FolderCallback):
    """A callback that saves the session after each epoch, and when the run ends or is stopped.

    `Session.load(folder)` opens the latest file, which has the weights that the run ended with. A file
    appears whole or not at all, and an old one is deleted only after that, so a run can be killed at any
    moment.

    Args:
        folder: Where to write. It is made if need be, and other files in it are left alone.
        keep: How many of the latest checkpoints to keep. None keeps all.
        every: Also save after every this many steps.

    Example:
        >>> session, data = ortlab.Session(ortlab.toys.mlp([2, 2])), ortlab.toys.points("blobs")
        >>> history = session.fit(data, epochs=2, callbacks=[ortlab.Checkpoint("checkpoints")])
        >>> len(ortlab.Session.load("checkpoints").history.epochs)
        2
    """

    def __init__(self, folder: PathLike, keep: int | None = 3, every: int | None = None) -> None:
        super().__init__(folder)
        self.keep = None if keep is None else whole_number("keep", keep)
        self.every = None if every is None else whole_number("every", every)
        self._changes = _Changes()

    @property
    def latest(self) -> Path | None:
        """The newest checkpoint in the folder, if there is any."""
        return next((path for _, _, path in reversed(checkpoints_in(self.folder))), None)

    def on_start(self, session: Session) -> None:
        files.make_folder(self.folder)
        self._changes.watch(session)
        for _, step, _ in checkpoints_in(self.folder)[-1:]:
            if self.keep and step > len(session.history.loss):
                warn(
                    f"'{self.folder}' holds checkpoints of a run that reached step {step}, and this run's "
                    "will replace them. To go on with that run, use ortlab.Session.load(folder)."
                )

    def on_step(self, session: Session) -> None:
        if self.every and not len(session.history.loss) % self.every:
            self._save(session)

    def on_epoch(self, session: Session) -> None:
        self._save(session)

    def on_end(self, session: Session) -> None:
        if self._changes.any_in(session):
            self._save(session)

    def _save(self, session: Session) -> None:
        files.make_folder(self.folder)
        earlier = checkpoints_in(self.folder)
        number, step = earlier[-1][0] + 1 if earlier else 1, len(session.history.loss)
        session.save(self.folder / f"checkpoint-{number:05}-step-{step}.ortlab")
        self._changes.watch(session)
        for _, _, path in earlier[: max(len(earlier) + 1 - self.keep, 0)] if self.keep else ():
            with contextlib.suppress(OSError):  # A file that is in use is deleted at a later save.
                path.unlink()


class _Changes:
    """Tells whether a session has changed since its last save. A callback may have written weights."""

    def __init__(self) -> None:
        self._written, self._counts = False, (0, 0, 0)

    def watch(self, session: Session) -> None:
        self._written, self._counts = False, _counts(session)
        session.core.model.watch(self)

    def before_change(self, tensors: Collection[Tensor]) -> None:
        self._written = self._written or bool(tensors)

    def any_in(self, session: Session) -> bool:
        return self._written or self._counts != _counts(session)


def _counts(session: Session) -> tuple[int, int, int]:
    state = session.core.state
    return state.steps, state.epochs, len(state.best)


def checkpoints_in(folder: Path) -> list[tuple[int, int, Path]]:
    """The number, the step and the path of each, oldest first."""
    matches = ((_NAME.fullmatch(path.name), path) for path in folder.glob("checkpoint-*"))
    return sorted((int(match[1]), int(match[2]), path) for match, path in matches if match)


def session_file_at(path: PathLike) -> PathLike:
    """`path` itself, or the latest checkpoint if it is a folder."""
    if not (folder := files.as_path(path)).is_dir():
        return path
    if (latest := Checkpoint(folder).latest) is None:
        raise FileError(f"Cannot read '{path}': it is a folder, and holds no checkpoint.")
    return latest
