"""What `Session` calls to make a trainer and to run it, in one process or as one rank of several."""

import functools
from typing import Any

from ortlab.base.errors import UsageError
from ortlab.base.locking import Uninterrupted
from ortlab.training import evaluation
from ortlab.training.control import Control
from ortlab.training.distributed import loop as on_ranks
from ortlab.training.distributed.replica import Replica
from ortlab.training.loop import Display, Hooks, Loop
from ortlab.training.sources import as_source
from ortlab.training.state import Run
from ortlab.training.trainer import Trainer


def new_trainer(*arguments: Any, distributed: bool = False, **options: Any) -> Trainer:
    return (Replica if distributed else Trainer)(*arguments, **options)


def evaluate(trainer: Trainer, data: Any, batch_size: int) -> dict[str, float]:
    source = as_source(trainer, data, batch_size, share=trainer.share)
    if isinstance(trainer, Replica):
        return on_ranks.evaluate(trainer, source)
    return evaluation.evaluate(trainer, source, trainer.metrics)


def fit(trainer: Trainer, run: Run, hooks: Hooks | None, display: Display | None) -> None:
    with (control := _new_control(trainer, paused=False)).claim:
        control.run(functools.partial(_begin(trainer, run, hooks, control).train, control, display))


def start(trainer: Trainer, run: Run, hooks: Hooks | None, paused: bool) -> None:
    with (control := _new_control(trainer, paused)).claim, trainer.starting:
        trainer.model.step_lock.delays_fork = True
        control.start(functools.partial(_begin(trainer, run, hooks, control).train, control))


def _new_control(trainer: Trainer, paused: bool) -> Control:
    return Control(functools.partial(trainer.events.emit, "status"), paused)


def _begin(trainer: Trainer, run: Run, hooks: Hooks | None, control: Control) -> Loop:
    """Makes this the latest run, if no other is active and its data is sound."""
    with trainer.starting:
        if trainer.control is not None and trainer.control.active:
            raise UsageError(
                f"The session has a run already, which is {trainer.control.status}. Stop it, or wait for it."
            )
        loop = (
            on_ranks.RankLoop(trainer, run, hooks)
            if isinstance(trainer, Replica)
            else Loop(trainer, run, hooks)
        )
        # The earlier run is freed here, and Python drops an interrupt that comes in a finalizer.
        with Uninterrupted():
            trainer.model.runs.add(control)
            trainer.run, trainer.control = run, control
    return loop
