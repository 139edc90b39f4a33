"""Code that runs during `fit`."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ortlab import files
from ortlab.errors import UsageError, real_number, suggestion, whole_number
from ortlab.model.snapshot import Snapshot

if TYPE_CHECKING:
    from ortlab.training.session import Session


class Callback:
    """Override any of these. They run between steps, and may change the session or call its `stop`."""

    def on_start(self, session: "Session") -> None: ...

    def on_step(self, session: "Session") -> None: ...

    def on_epoch(self, session: "Session") -> None:
        """After validation, whose results are in `session.history.epochs[-1]`."""

    def on_end(self, session: "Session") -> None:
        """After the last epoch or a `stop`, but not after an error."""

    def on_break(self, session: "Session") -> None:
        """In place of `on_end`, when an error or an interrupt ends the run."""


class FolderCallback(Callback):
    """One that writes into a folder. A sweep gives each trial a subfolder."""

    def __init__(self, folder: files.PathLike) -> None:
        self.folder = files.as_path(folder).absolute()  # A later cell may change the working folder.


class EarlyStopping(Callback):
    """Stops when `monitor` has not improved for `patience` epochs, and puts the best weights back.

    `mode` is "min" or "max"; by default "min" for a loss and "max" for accuracy.
    """

    def __init__(
        self, patience: int = 3, monitor: str = "val_loss", mode: str | None = None, min_delta: float = 0.0
    ) -> None:
        self.patience, self.monitor = whole_number("patience", patience), monitor
        self.min_delta = real_number("min_delta", min_delta)
        self._sign = sign_of(monitor, mode)
        self.best_epoch: int | None = None

    def on_start(self, session: "Session") -> None:
        self._best, self._waited = math.inf, 0
        self._weights: Snapshot | None = None

    def on_epoch(self, session: "Session") -> None:
        results = session.history.epochs[-1]
        if self.monitor not in results:
            raise UsageError(
                f"There is no '{self.monitor}' to watch. Did fit get validation data? "
                f"{suggestion(self.monitor, results)}"
            )
        self._waited += 1
        if (value := self._sign * results[self.monitor]) < self._best - self.min_delta:
            self._best, self._waited, self._weights = value, 0, Snapshot(session.model)
            self.best_epoch = int(results["epoch"])
        elif self._waited >= self.patience:
            session.stop()

    def on_end(self, session: "Session") -> None:
        if self._weights is not None:
            self._weights.restore()
            self._weights = None


def sign_of(monitor: str, mode: str | None) -> int:
    """1 for a result that should fall, and -1 for one that should rise."""
    mode = mode or ("min" if monitor.endswith("loss") else "max" if monitor.endswith("accuracy") else None)
    if mode not in ("min", "max"):
        raise UsageError(f"Say whether '{monitor}' should fall or rise: mode='min' or mode='max'.")
    return 1 if mode == "min" else -1


class _AfterEpoch(Callback):
    def __init__(self, function: Callable[["Session"], object]) -> None:
        self._function = function

    def on_epoch(self, session: "Session") -> None:
        self._function(session)


def as_callbacks(given: Any) -> list[Callback]:
    """A plain function is called with the session after each epoch."""
    items = given if isinstance(given, list | tuple) else [] if given is None else [given]
    for item in items:
        if isinstance(item, type) or not (isinstance(item, Callback) or callable(item)):
            raise UsageError(
                f"A callback is an ortlab.Callback object or a function of the session, not {item!r:.60}."
            )
    return [item if isinstance(item, Callback) else _AfterEpoch(item) for item in items]
