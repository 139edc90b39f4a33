"""Logs a run for TensorBoard."""

from __future__ import annotations

import io
import secrets
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ortlab.api.callbacks import FolderCallback
from ortlab.base import files
from ortlab.base.errors import FileError, InstallationError
from ortlab.base.files import PathLike

if TYPE_CHECKING:
    from ortlab.api.session import Session

_FLUSH_SECONDS = 2.0


class TensorBoard(FolderCallback):
    """A callback that logs a run for TensorBoard. It needs the package `tensorboard`.

    It logs `loss` and `lr` at each step, and `epoch_loss`, `val_loss` and so on at each epoch's last step.
    A run that goes on from an earlier step, as from a checkpoint, replaces the values from there on.

    Args:
        folder: Where to write. Give each run a folder of its own, and `tensorboard --logdir` their parent.

    Example:
        >>> session = ortlab.Session(ortlab.toys.mlp([2, 2]))
        >>> history = session.fit(ortlab.toys.points("blobs"), callbacks=[ortlab.TensorBoard("logs/first")])
    """

    def __init__(self, folder: PathLike) -> None:
        super().__init__(folder)
        _tensorboard()
        self._pending: list[bytes] = []
        self._name, self._due = "", 0.0

    def on_start(self, session: Session) -> None:
        events, _ = _tensorboard()
        files.make_folder(self.folder)
        # TensorBoard reads a folder's files in the order of their names.
        self._name = f"events.out.tfevents.{time.time():.6f}.{secrets.token_hex(4)}"
        start = events.SessionLog(status=events.SessionLog.START)
        self._pending = []
        self._add(file_version="brain.Event:2")
        self._add(step=len(session.history.loss) + 1, session_log=start)
        self._flush()

    def on_step(self, session: Session) -> None:
        history = session.history
        self._log(len(history.loss), {"loss": history.loss[-1], "lr": history.lr[-1]})
        if time.monotonic() >= self._due or session.status == "paused":
            self._flush()

    def on_epoch(self, session: Session) -> None:
        results = dict(session.history.epochs[-1])
        step, results["epoch_loss"] = int(results.pop("step")), results.pop("loss")
        self._log(step, results)
        self._flush()

    def on_end(self, session: Session) -> None:
        self._flush()

    on_break = on_end

    def _log(self, step: int, values: Mapping[str, float]) -> None:
        scalars = [{"tag": name, "simple_value": value} for name, value in values.items()]
        self._add(step=step, summary={"value": scalars})

    def _add(self, **fields: Any) -> None:
        events, _ = _tensorboard()
        self._pending.append(events.Event(wall_time=time.time(), **fields).SerializeToString())

    def _flush(self) -> None:
        """It holds no open file and no thread, so it can be copied, and a full disk is this run's error."""
        pending, self._pending, self._due = self._pending, [], time.monotonic() + _FLUSH_SECONDS
        if not pending:
            return
        writer = _tensorboard()[1](records := io.BytesIO())
        for event in pending:
            writer.write(event)
        try:
            with (self.folder / self._name).open("ab") as file:
                file.write(records.getvalue())
        except OSError as error:
            raise FileError(f"Cannot write the log in '{self.folder}': {error.strerror}.") from error


def _tensorboard() -> tuple[Any, Any]:
    try:
        from tensorboard.compat.proto import event_pb2
        from tensorboard.summary.writer.record_writer import RecordWriter
    except ImportError as error:
        raise InstallationError("ortlab.TensorBoard needs a package: pip install tensorboard") from error
    return event_pb2, RecordWriter
