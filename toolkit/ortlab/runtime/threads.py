"""Shares out jobs among threads."""

import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from ortlab.base.errors import ModelError
from ortlab.runtime import api

Job = Callable[[], object]


@functools.cache
def _helpers(process: int) -> ThreadPoolExecutor:
    """Threads start on demand. A forked child has none of its parent's."""
    return ThreadPoolExecutor(thread_name_prefix="ortlab step")


def _run_all(jobs: Sequence[Job]) -> None:
    for each in jobs:
        each()


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _fulfil(future: Future[Any], job: Job) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(job())
        except BaseException as error:
            future.set_exception(error)


def hand_out(jobs: Sequence[Job]) -> tuple[list[Future[Any]], list[Job]]:
    """Starts each on a thread. Also returns those that the caller must run, since no thread could start."""
    started, left = [], []
    for each in jobs:
        future = Future[Any]()
        try:
            _helpers(os.getpid()).submit(_fulfil, future, each)
        except RuntimeError:  # The job may be in the pool's queue all the same, and must not run twice.
            if future.cancel():
                left.append(each)
                continue
        started.append(future)
    return started, left


def _run_together(shares: Sequence[Sequence[Job]]) -> None:
    helped, left = hand_out([functools.partial(_run_all, share) for share in shares[1:]])
    try:
        _run_all([*shares[0], *left])
    finally:
        for future in helped:
            future.result()


def run_shares(shares: Sequence[Sequence[Job]]) -> None:
    """Each share after the first gets a thread of its own."""
    try:
        if len(shares) > 1:
            _run_together(shares)
        else:
            for each in shares[0]:
                each()
    except api.FAILURES as error:
        if api.ran_out_of_memory(error):
            raise api.out_of_memory(error) from error
        raise ModelError(f"The optimizer's update failed: {api.explain(error)}") from error
