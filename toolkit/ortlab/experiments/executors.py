"""Runs a sweep's trials here, on a `concurrent.futures.Executor`, or on Dask."""

import concurrent.futures
import contextlib
import pickle
import sys
import warnings
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, Generic, TypeVar

import cloudpickle

from ortlab.base.errors import UsageError
from ortlab.experiments.job import Job, Outcome, Setting, described, run_trial
from ortlab.training.history import History

T = TypeVar("T")
_SENDINGS = 3
_PATIENCE = 1.0  # Seconds without an outcome, after which the job is looked for.
Outcomes = Generator[tuple[int, Outcome], None, None]


class ByValue(Generic[T]):
    """Pickles its content by value, once for all trials. Within this process, nothing is copied.

    Plain pickle sends only a function's name, and a spawned process has never run the notebook's cells.
    """

    def __init__(self, content: T | None, packed: bytes | None = None) -> None:
        self._content, self._packed = content, packed

    def open(self) -> T:
        """A fault in unpacking is thus a trial's error, and does not break the pool."""
        if self._content is None and self._packed is not None:
            self._content = pickle.loads(self._packed)
        assert self._content is not None
        return self._content

    def __reduce__(self) -> tuple[Any, ...]:
        if self._packed is None:
            self._packed = cloudpickle.dumps(self._content)
        return type(self), (None, self._packed)


def outcomes(job: Job, settings: Sequence[Setting], executor: Any) -> Outcomes:
    """Each trial's number and outcome, as they finish. Closing the generator cancels the rest."""
    if executor is None:
        return ((at, run_trial(job, setting)) for at, setting in enumerate(settings))
    # Dask's executor has no public way to its client, without which the data would go with every trial.
    client = getattr(executor, "_client", executor)
    if (dask := sys.modules.get("distributed")) and isinstance(client, dask.Client):
        return _on_dask(
            job, settings, client, client.get_executor(pure=False) if client is executor else executor
        )
    if not isinstance(executor, concurrent.futures.Executor):
        raise UsageError(
            f"executor is a concurrent.futures.Executor or a Dask client, not {type(executor).__name__}."
        )
    return _on_executor(ByValue(job), dict(enumerate(settings)), executor)


def _trial(job: ByValue[Job], setting: ByValue[Setting]) -> Outcome:
    return run_trial(job.open(), setting.open())


def _failed(error: BaseException) -> Outcome:
    return Outcome(History(), described(error), 0.0)


def _on_executor(
    job: Any,
    settings: Mapping[int, Setting],
    executor: concurrent.futures.Executor,
    retried: bool = False,
    is_lost: Callable[[Any], bool] = lambda job: False,
) -> Outcomes:
    """Trials count as cancelled once the job `is_lost`. With `retried`, a cancelled trial is left out."""
    futures = {}
    try:
        for at, setting in settings.items():
            try:
                futures[executor.submit(_trial, job, ByValue(setting))] = at
            except RuntimeError as error:  # It is broken, or was shut down.
                yield at, _failed(error)
        while futures:
            done = concurrent.futures.wait(futures, _PATIENCE, concurrent.futures.FIRST_COMPLETED).done
            if not done and is_lost(job):
                for at in () if retried else futures.values():
                    yield at, _failed(concurrent.futures.CancelledError("The job was lost with its workers."))
                return
            while done:
                at = futures.pop(future := done.pop())  # Its result may hold weights.
                try:
                    outcome = future.result()
                except Exception as error:
                    if retried and isinstance(error, concurrent.futures.CancelledError):
                        continue
                    outcome = _failed(error)
                yield at, outcome
    finally:
        for future in futures:
            future.cancel()


def _on_dask(job: Job, settings: Sequence[Setting], client: Any, executor: Any) -> Outcomes:
    """Dask runs a lost trial again. But if the job is lost with its worker, Dask cancels the trials, and
    may leave one waiting for ever.

    Trials go through `executor`, which knows the workers and resources that the user asked for.
    """
    waiting, parcel = dict(enumerate(settings)), ByValue(job)
    for sending in range(1, _SENDINGS + 1):
        shared = _share(parcel, client)
        try:
            with contextlib.closing(
                _on_executor(shared, dict(waiting), executor, sending < _SENDINGS, _is_lost)
            ) as running:
                for at, outcome in running:
                    del waiting[at]
                    yield at, outcome
        finally:
            if client.status == "running":
                client.cancel([shared])
        if not waiting:
            return


def _is_lost(shared: Any) -> bool:
    """For good. A job that went as a task is "lost" only until Dask has made it again."""
    return bool(shared.status == "cancelled")


def _share(parcel: ByValue[Job], client: Any) -> Any:
    """`scatter` needs a worker. An adaptive cluster has none before a task, so the job goes as one."""
    if client.nthreads():
        return client.scatter([parcel], broadcast=True, hash=False)[0]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sending large graph")
        return client.submit(_unchanged, parcel, pure=False)


def _unchanged(parcel: ByValue[Job]) -> ByValue[Job]:
    return parcel
