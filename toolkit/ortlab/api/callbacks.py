"""Code that runs during `fit`."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from ortlab.base import display, files
from ortlab.base.errors import UsageError, real_number, suggestion, whole_number
from ortlab.base.files import PathLike
from ortlab.base.locking import Uninterrupted
from ortlab.model.snapshot import Snapshot
from ortlab.training.state import BestEpoch

if TYPE_CHECKING:
    from ortlab.api.session import Session
    from ortlab.training.loop import Hooks


class Callback:
    """The base class for code that runs during `fit`. Override any of its methods.

    They run between steps, and may change the session or call its `stop`.

    Example:
        >>> class GoodEnough(ortlab.Callback):
        ...     def on_step(self, session):
        ...         if session.history.loss[-1] < 0.1:
        ...             session.stop()
        >>> session = ortlab.Session(ortlab.toys.mlp([2, 2]), optimizer=ortlab.optim.SGD(0.5))
        >>> history = session.fit(ortlab.toys.points("blobs"), epochs=100, callbacks=[GoodEnough()])
        >>> session.status
        'stopped'
    """

    def on_start(self, session: Session) -> None:
        """Called when a run begins, before its first step.

        Args:
            session: The session that is training.

        Example:
            >>> class Announce(ortlab.Callback):
            ...     def on_start(self, session):
            ...         print(session.model.trainable)
            >>> session = ortlab.Session(ortlab.toys.mlp([2, 2]))
            >>> history = session.fit(ortlab.toys.points("blobs"), callbacks=[Announce()])
            ['head.weight', 'head.bias']
        """

    def on_step(self, session: Session) -> None:
        """Called after each step.

        Args:
            session: The session that is training. The step's loss is `session.history.loss[-1]`.

        Example:
            >>> class Count(ortlab.Callback):
            ...     def on_step(self, session):
            ...         print("step", len(session.history.loss))
            >>> session = ortlab.Session(ortlab.toys.mlp([2, 2]))
            >>> history = session.fit(ortlab.toys.points("blobs", 64), callbacks=[Count()])
            step 1
            step 2
        """

    def on_epoch(self, session: Session) -> None:
        """Called after each epoch and its validation.

        Args:
            session: The session that is training. The epoch's results are `session.history.epochs[-1]`.

        Example:
            >>> class Halve(ortlab.Callback):
            ...     def on_epoch(self, session):
            ...         session.lr /= 2
            >>> session = ortlab.Session(ortlab.toys.mlp([2, 2]), optimizer=ortlab.optim.SGD(0.4))
            >>> history = session.fit(ortlab.toys.points("blobs"), epochs=2, callbacks=[Halve()])
            >>> session.lr
            0.1
        """

    def on_end(self, session: Session) -> None:
        """Called after the last epoch or a `stop`, but not after an error.

        Args:
            session: The session that has trained.

        Example:
            >>> class Save(ortlab.Callback):
            ...     def on_end(self, session):
            ...         session.model.save("tuned.onnx")
            >>> session = ortlab.Session(ortlab.toys.mlp([2, 2]))
            >>> history = session.fit(ortlab.toys.points("blobs"), callbacks=[Save()])
        """

    def on_break(self, session: Session) -> None:
        """Called in place of `on_end` when an error or an interrupt ends the run.

        Args:
            session: The session, as its last complete step left it.

        Example:
            >>> class Tell(ortlab.Callback):
            ...     def on_break(self, session):
            ...         print("broke after step", len(session.history.loss))
            >>> batches = [([[0, 1]], [1]), ([[0, 1]], [7])]  # There is no class 7.
            >>> try:
            ...     ortlab.Session(ortlab.toys.mlp([2, 2])).fit(batches, callbacks=[Tell()])
            ... except ortlab.DataError:
            ...     pass
            broke after step 1
        """


class FolderCallback(Callback):
    """A callback that writes into a folder. A sweep gives each trial a subfolder."""

    def __init__(self, folder: PathLike) -> None:
        self.folder = files.as_path(folder).absolute()  # A later cell may change the working folder.


class EarlyStopping(Callback):
    """A callback that stops a run once it no longer improves, and puts the best epoch's weights back.

    `history.results` then has that epoch's results. A run that broke off, and goes on in the same session or
    from a checkpoint, remembers its best epoch.

    Args:
        patience: How many epochs in a row may pass without improvement.
        monitor: The result to watch: a key of `history.epochs[-1]`. Those with `val_` need validation data.
        mode: "min" or "max". By default "min" for a loss and "max" for an accuracy.
        min_delta: A change counts as an improvement only if it is larger than this.

    Attributes:
        best_epoch: The number of the best epoch, from 1, or None before the first.

    Example:
        >>> x, y = ortlab.toys.points("blobs")
        >>> stopping = ortlab.EarlyStopping(patience=2)
        >>> session = ortlab.Session(ortlab.toys.mlp([2, 2]))
        >>> history = session.fit((x, y), (x, 1 - y), epochs=50, callbacks=[stopping])  # Only gets worse.
        >>> len(history.epochs), stopping.best_epoch
        (3, 1)
    """

    def __init__(
        self, patience: int = 3, monitor: str = "val_loss", mode: str | None = None, min_delta: float = 0.0
    ) -> None:
        self.patience, self.monitor = whole_number("patience", patience), monitor
        self.min_delta = real_number("min_delta", min_delta)
        self._sign = sign_of(monitor, mode)
        self.best_epoch: int | None = None

    def on_start(self, session: Session) -> None:
        state = session.core.state
        best, self._first_epoch = state.best.get(self._key), state.epochs
        if best is not None and not (best.seen == state.epochs and self._still_scores(session, best)):
            del state.best[self._key]
            best = None
        self.best_epoch = best.epoch if best else None
        if best is not None and best.seen - best.epoch >= self.patience:
            session.stop()

    def on_epoch(self, session: Session) -> None:
        state = session.core.state
        results = state.history.epochs[-1]
        if self.monitor not in results:
            raise UsageError(
                f"There is no '{self.monitor}' to watch. Did fit get validation data? "
                f"{suggestion(self.monitor, results)}"
            )
        best = state.best.get(self._key)
        to_beat = self._sign * state.history.epochs[best.epoch - 1][self.monitor] if best else math.inf
        if self._sign * results[self.monitor] < to_beat - self.min_delta:
            state.best[self._key] = BestEpoch(state.epochs, Snapshot(session.core.model), state.epochs)
            self.best_epoch = state.epochs
            return
        if best is not None:
            best.seen = state.epochs
        if state.epochs - (best.epoch if best else self._first_epoch) >= self.patience:
            session.stop()

    def on_end(self, session: Session) -> None:
        if (best := session.core.state.best.get(self._key)) is not None:
            session.core.go_back_to(best)

    @property
    def _key(self) -> str:
        return f"{'min' if self._sign > 0 else 'max'} {self.monitor}"

    def _still_scores(self, session: Session, best: BestEpoch) -> bool:
        """Whether a broken run's best score still holds: the validation data or the loss may differ."""
        assert session.core.run is not None
        validation, size = (session.core.run.arguments[name] for name in ("validation", "batch_size"))
        if not self.monitor.startswith("val_"):
            return True
        if validation is None or isinstance(validation, Iterator):
            return False
        with best.weights.swapped_in():
            now = session.evaluate(validation, size).get(self.monitor.removeprefix("val_"), math.nan)
        return math.isclose(now, session.history.epochs[best.epoch - 1][self.monitor], rel_tol=1e-4)


def sign_of(monitor: str, mode: str | None) -> int:
    """1 for a result that should fall, and -1 for one that should rise."""
    mode = mode or ("min" if monitor.endswith("loss") else "max" if monitor.endswith("accuracy") else None)
    if mode not in ("min", "max"):
        raise UsageError(f"Say whether '{monitor}' should fall or rise: mode='min' or mode='max'.")
    return 1 if mode == "min" else -1


class _AfterEpoch(Callback):
    def __init__(self, function: Callable[[Session], object]) -> None:
        self._function = function

    def on_epoch(self, session: Session) -> None:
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


def hooks_of(given: Any, session: Session) -> Hooks | None:
    """What calls each callback's method of a given name. None if there is no callback."""
    callbacks = as_callbacks(given)
    if session.core.share.rank:  # Only rank 0 writes.
        callbacks = [each for each in callbacks if not isinstance(each, FolderCallback)]
    return functools.partial(_call_each, callbacks, session) if callbacks else None


def _call_each(callbacks: list[Callback], session: Session, method: str) -> None:
    for callback in _in_order(callbacks, method):
        getattr(callback, method)(session)


def _in_order(callbacks: list[Callback], method: str) -> list[Callback]:
    """The given order, except that nothing is saved before early stopping has had its say."""
    if method == "on_end":
        return sorted(callbacks, key=lambda c: isinstance(c, FolderCallback) - isinstance(c, EarlyStopping))
    if method != "on_epoch":
        return callbacks
    cut = max((at + 1 for at, each in enumerate(callbacks) if isinstance(each, EarlyStopping)), default=0)
    return [*sorted(callbacks[:cut], key=lambda each: isinstance(each, FolderCallback)), *callbacks[cut:]]


@contextlib.contextmanager
def showing_progress(session: Session, steps: int | None) -> Iterator[None]:
    """A live curve in a notebook, a bar in a terminal, and nothing in a pipe or a log."""
    if display.in_notebook():
        with display.presenter().live_curve(session):
            yield
        return
    from tqdm import tqdm

    with Uninterrupted():
        bar = tqdm(total=steps, unit="step", disable=None)
    with bar:
        if bar.disable:
            yield
            return

        def show(kind: str) -> None:
            with Uninterrupted():  # An interrupt would leave the lock that all of tqdm's bars share held.
                if kind == "step":
                    bar.update()
                else:
                    results = session.history.results
                    bar.set_postfix({name: value for name, value in results.items() if name != "step"})

        unsubscribe = session.core.events.subscribe(show)
        try:
            yield
            show("end")  # Early stopping may have gone back.
        finally:
            unsubscribe()


CallbackLike: TypeAlias = "Callback | Callable[[Session], object]"
"""An `ortlab.Callback`, or a function that is called with the session after each epoch."""

Callbacks: TypeAlias = "CallbackLike | Sequence[CallbackLike]"
"""One `CallbackLike`, or a list of them."""
