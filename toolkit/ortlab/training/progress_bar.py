"""What `fit` shows while it runs."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ortlab import display

if TYPE_CHECKING:
    from ortlab.training.session import Session


@contextlib.contextmanager
def showing(session: "Session", steps: int | None) -> Iterator[None]:
    """A live curve in a notebook, a bar in a terminal, and nothing in a pipe or a log."""
    if display.in_notebook():
        with display.presenter().live_curve(session):
            yield
        return
    from tqdm import tqdm

    with tqdm(total=steps, unit="step", disable=None) as bar:

        def show(kind: str) -> None:
            if kind == "step":
                bar.update()
            elif kind == "epoch":
                bar.set_postfix(
                    {name: value for name, value in session.history.epochs[-1].items() if name != "step"}
                )

        unsubscribe = session.core.events.subscribe(show)
        try:
            yield
        finally:
            unsubscribe()
