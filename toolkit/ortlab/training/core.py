"""A session's parts: the interface that the layers above use. It is not public."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field

from ortlab.base.errors import UsageError
from ortlab.base.events import Events
from ortlab.base.locking import FairLock, Uninterrupted
from ortlab.base.typing import Metric
from ortlab.training.control import Control
from ortlab.training.engine import Engine
from ortlab.training.explosion import ExplosionAlarm
from ortlab.training.loop import Loop


@dataclass(eq=False)
class SessionCore:
    """`loop` and `control` are those of the latest run."""

    engine: Engine
    metrics: dict[str, Metric]
    events: Events = field(default_factory=Events)
    alarm: ExplosionAlarm = field(default_factory=ExplosionAlarm)
    loop: Loop | None = None
    control: Control | None = None
    starting: FairLock = field(default_factory=FairLock)

    def new_control(self, paused: bool) -> Control:
        return Control(functools.partial(self.events.emit, "status"), paused)

    def begin(self, control: Control, make_loop: Callable[[], Loop]) -> Loop:
        """Makes this the latest run, if no other is active and its data is sound."""
        with self.starting:
            if self.control is not None and self.control.active:
                raise UsageError(
                    f"The session has a run already, which is {self.control.status}. Stop it, or wait for it."
                )
            loop = make_loop()
            # The earlier run is freed here, and Python drops an interrupt that comes in a finalizer.
            with Uninterrupted():
                self.engine.model.runs.add(control)
                self.loop, self.control = loop, control
        return loop
