"""Runs a sweep's trials here, on a `concurrent.futures.Executor`, or on Dask."""

import concurrent.futures
import sys
from collections.abc import Generator, Sequence
from typing import Any

from ortlab.errors import UsageError
from ortlab.experiments.job import Job, Outcome, Setting, described, run_trial
from ortlab.training.history import History

_SENDINGS = 3
Outcomes = Generator[tuple[int, Outcome], None, None]


def outcomes(job: Job, settings: Sequence[Setting], executor: Any) -> Outcomes:
    """Each trial's number and outcome, as they finish. Closing the generator cancels the rest."""
    if executor is None:
        return ((at, run_trial(job, setting)) for at, setting in enumerate(settings))
    if (dask := sys.modules.get("distributed")) and isinstance(
        client := getattr(executor, "_client", executor), dask.Client
    ):
        return _on_dask(job, settings, client, dask)
    if not isinstance(executor, concurrent.futures.Executor):
        raise UsageError(
            f"executor is a concurrent.futures.Executor or a Dask client, not {type(executor).__name__}."
        )
    return _on_executor(job, settings, executor)


def _failed(error: BaseException) -> Outcome:
    return Outcome(History(), described(error), 0.0)


def _on_executor(job: Job, settings: Sequence[Setting], executor: concurrent.futures.Executor) -> Outcomes:
    futures = {}
    try:
        for at, setting in enumerate(settings):
            try:
                futures[executor.submit(run_trial, job, setting)] = at
            except RuntimeError as error:  # It is broken, or was shut down.
                yield at, _failed(error)
        for future in concurrent.futures.as_completed(futures):
            try:
                outcome = future.result()
            except Exception as error:
                outcome = _failed(error)
            yield futures[future], outcome
    finally:
        for future in futures:
            future.cancel()


def _on_dask(job: Job, settings: Sequence[Setting], client: Any, dask: Any) -> Outcomes:
    """Dask runs a lost trial again. But if the job is lost with its worker, Dask cancels the trials."""
    waiting = dict(enumerate(settings))
    for sending in range(1, _SENDINGS + 1):
        (shared,) = client.scatter([job], broadcast=True, hash=False)
        futures = {
            client.submit(run_trial, shared, setting, pure=False): at for at, setting in waiting.items()
        }
        try:
            for future in dask.as_completed(futures, loop=client.loop):
                try:
                    outcome = future.result()
                except concurrent.futures.CancelledError as error:
                    if sending < _SENDINGS:
                        continue
                    outcome = _failed(error)
                except Exception as error:
                    outcome = _failed(error)
                del waiting[futures[future]]
                yield futures[future], outcome
        finally:
            if client.status == "running":
                client.cancel([*futures, shared])
        if not waiting:
            return
