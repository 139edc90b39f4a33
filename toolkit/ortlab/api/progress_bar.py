"""What `fit` shows while it runs."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ortlab.base import display
from ortlab.base.locking import Uninterrupted

if TYPE_CHECKING:
    from ortlab.api.session import Session


@contextlib.contextmanager
def showing(session: "Session", steps: int | None) -> Iterator[None]:
    """A live curve in a notebook, a bar in a terminal, and nothing in a pipe or a log."""
    if display.in_notebook():
        with display.presenter().live_curve(session):
            yield
        return
    from tqdm import tqdm

    with Uninterrupted():
        bar = tqdm(total=steps, unit="step", disable=None)
    with bar:
        if bar.disable:
            yield
            return

        def show(kind: str) -> None:
            with Uninterrupted():  # An interrupt would leave the lock that all of tqdm's bars share held.
                if kind == "step":
                    bar.update()
                elif kind == "epoch":
                    results = session.history.epochs[-1]
                    bar.set_postfix({name: value for name, value in results.items() if name != "step"})

        unsubscribe = session.core.events.subscribe(show)
        try:
            yield
        finally:
            unsubscribe()
