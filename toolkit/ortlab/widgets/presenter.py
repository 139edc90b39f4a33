"""The far side of `base/display.py`: how models, histories and runs show themselves."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from ortlab.api.model import Model
from ortlab.api.session import Session
from ortlab.drawing.explorer import Explorer
from ortlab.drawing.figures import history_figure, png_of, rate_figure, sweep_figure, timing_figure
from ortlab.drawing.graph_picture import GraphPicture
from ortlab.drawing.report_figure import report_figure
from ortlab.inspection.summary import at_a_glance
from ortlab.widgets import front_end
from ortlab.widgets.loss_plot import SessionPlot

__all__ = [
    "counter",
    "history_figure",
    "live_curve",
    "model_bundle",
    "png_of",
    "rate_figure",
    "report_figure",
    "sweep_figure",
    "timing_figure",
]


def model_bundle(model: Model) -> dict[str, Any]:
    picture, table = GraphPicture(Explorer(model)).html(), at_a_glance(model.core)._repr_html_()
    style = "display: inline-block; vertical-align: top; max-width: 100%; overflow-x: auto"
    parts = (f'<div style="{style}">{each}</div>' for each in (table, picture))
    return {"text/plain": repr(model), "text/html": "".join(parts)}


@contextlib.contextmanager
def live_curve(session: Session) -> Iterator[None]:
    """Shows a plot that follows this run, and then stays as it is, with a picture for the saved notebook."""
    plot = SessionPlot(session)
    front_end.show(plot)
    try:
        yield
    finally:
        plot.hold()


@contextlib.contextmanager
def counter(total: int, noun: str) -> Iterator[Callable[[], None]]:
    """A line of progress, and the function that advances it."""
    done = 0

    def bundle() -> dict[str, str]:
        text = f"{done} of {total} {noun}"
        return {"text/plain": text, "text/html": f'<progress value="{done}" max="{total}"></progress> {text}'}

    def advance() -> None:
        nonlocal done
        done += 1
        update(bundle())

    update = front_end.show_bundle(bundle())
    yield advance
