"""Measures what binding saves on a user's own model."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ortlab import display
from ortlab.errors import real_number
from ortlab.inference.predictor import Predictor


@dataclass(frozen=True, repr=False)
class Timing:
    """The median milliseconds of a call, for each way of making it. In a notebook it shows as a chart."""

    milliseconds: dict[str, float]

    def plot(self) -> Any:
        return display.presenter().timing_figure(self.milliseconds)

    def _repr_png_(self) -> Any:
        return self.plot()._repr_png_()

    def __repr__(self) -> str:
        return f"Timing({', '.join(f'{name}: {value:.3g} ms' for name, value in self.milliseconds.items())})"


def time_binding(model: Any, inputs: Any, *, seconds: float = 2.0, device: str = "cpu") -> Timing:
    """Time a `Predictor` unbound, bound, and bound with reused buffers. The ways take turns."""
    seconds = real_number("seconds", seconds, positive=True)
    unbound, bound = (Predictor(model, binds, device) for binds in (False, True))
    ways: dict[str, Callable[[], Any]] = {"unbound": lambda: unbound(inputs), "bound": lambda: bound(inputs)}
    first = bound(inputs)
    if bound.takes_buffers():
        ways["bound, reusing buffers"] = lambda: bound(inputs, out=first)
    times: dict[str, list[float]] = {name: [] for name in ways}
    end = time.perf_counter() + seconds
    while time.perf_counter() < end or len(times["bound"]) < 3:
        for name, call in ways.items():
            started = time.perf_counter()
            call()
            times[name].append(time.perf_counter() - started)
    return Timing({name: 1000 * statistics.median(own) for name, own in times.items()})
