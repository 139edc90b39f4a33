"""The far side of `ortlab.display`: how models, histories and runs show themselves."""

import contextlib
from collections.abc import Iterator
from typing import Any

from IPython.display import display

from ortlab.drawing import summary
from ortlab.drawing.curves import history_figure, timing_figure
from ortlab.model.model import Model
from ortlab.training.session import Session
from ortlab.widgets.loss_plot import LossPlot

__all__ = ["history_figure", "live_curve", "model_bundle", "timing_figure"]


def model_bundle(model: Model) -> dict[str, Any]:
    return {"text/plain": repr(model), "text/html": summary.model_html(model)}


@contextlib.contextmanager
def live_curve(session: Session) -> Iterator[None]:
    """Shows a plot that follows this run, and then stays as it is, with a picture for the saved notebook."""
    plot = LossPlot(session)
    handle = display(plot, display_id=True)  # type: ignore[no-untyped-call]
    try:
        yield
    finally:
        plot._throttle.now()
        plot._detach()
        handle.update(plot)
