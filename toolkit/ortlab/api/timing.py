"""Measures what binding saves on a user's own model."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

from ortlab.api.model import Model
from ortlab.api.predictor import Predictor
from ortlab.base import display
from ortlab.base.errors import real_number
from ortlab.base.typing import Inputs, ModelSource

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False)
class Timing:
    """What `ortlab.time_binding` measured. In a notebook it shows as a chart.

    Attributes:
        milliseconds: The median time of a call, for each way of making it.
    """

    milliseconds: dict[str, float]

    def plot(self) -> Figure:
        """Draw the times as bars.

        Returns:
            A matplotlib figure.

        Example:
            >>> timing = ortlab.time_binding(ortlab.toys.mlp([2, 4, 2]), [[0.5, 1.0]], seconds=0.01)
            >>> timing.plot().savefig("timing.png")
        """
        return cast("Figure", display.presenter().timing_figure(self.milliseconds))

    def _repr_png_(self) -> Any:
        return display.presenter().png_of(self.plot())

    def __repr__(self) -> str:
        return f"Timing({', '.join(f'{name}: {value:.3g} ms' for name, value in self.milliseconds.items())})"


def time_binding(
    model: Model | ModelSource, inputs: Inputs, *, seconds: float = 2.0, device: str = "cpu"
) -> Timing:
    """Measure what I/O binding saves on your model: time a `Predictor` without it, with it, and with `out=`.

    The three take turns, so that a change in the machine's load affects all alike.

    Args:
        model: What a `Predictor` takes: a `Model`, a path, bytes or a `ModelProto`.
        inputs: The batch to run.
        seconds: How long to measure in all.
        device: Where it runs: "cpu", "webgpu", "cuda" or "cuda:N".

    Returns:
        A `Timing`.

    Example:
        >>> list(ortlab.time_binding(ortlab.toys.mlp([2, 4, 2]), [[0.5, 1.0]], seconds=0.01).milliseconds)
        ['unbound', 'bound', 'bound, reusing buffers']
    """
    seconds = real_number("seconds", seconds, positive=True)
    unbound, bound = (Predictor(model, binds, device) for binds in (False, True))
    ways: dict[str, Callable[[], Any]] = {"unbound": lambda: unbound(inputs), "bound": lambda: bound(inputs)}
    first = bound(inputs)
    if bound._takes_buffers():
        ways["bound, reusing buffers"] = lambda: bound(inputs, out=first)
    times: dict[str, list[float]] = {name: [] for name in ways}
    end = time.perf_counter() + seconds
    while time.perf_counter() < end or len(times["bound"]) < 3:
        for name, call in ways.items():
            started = time.perf_counter()
            call()
            times[name].append(time.perf_counter() - started)
    return Timing({name: 1000 * statistics.median(own) for name, own in times.items()})
