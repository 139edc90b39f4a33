"""A session's parts: the interface that the layers above use. It is not public."""

from dataclasses import dataclass, field

from ortlab.events import Events
from ortlab.training.control import Control
from ortlab.training.engine import Engine
from ortlab.training.evaluation import Metric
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
