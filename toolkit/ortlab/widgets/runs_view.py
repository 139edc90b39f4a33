"""The finished runs of a model, side by side."""

import math
import threading
from collections.abc import Callable
from typing import Any

import traitlets

from ortlab.api.session import Session
from ortlab.apps.fitting import loss_name
from ortlab.apps.run_store import Shelf
from ortlab.base import tables
from ortlab.base.errors import Error, UsageError
from ortlab.training.history import History
from ortlab.training.source_code import code_of
from ortlab.widgets.code_view import ScriptView
from ortlab.widgets.loss_plot import SessionPlot
from ortlab.widgets.view import View, script, style

_TO_A_RUN = [
    "weights = {name: p.value for name, p in model.parameters.items()}",
    "session.reset()",
    "for name, value in weights.items():",
    "    if model.parameters[name].value.tobytes() != value.tobytes():  # Quantized ones cannot be assigned.",
    "        model.parameters[name].value = value",
]


class RunsView(View):
    """`restored` is called with a run's name, or with None for the original model, when that is back."""

    _esm = script("runs")
    _css = style("workbench")
    state: Any = traitlets.Dict().tag(sync=True)

    def __init__(self, session: Session, shelf: Shelf, plot: SessionPlot, code: ScriptView) -> None:
        self._session, self._shelf, self._plot, self._code = session, shelf, plot, code
        self.restored: Callable[[str | None], None] = lambda name: None
        self._lock = threading.RLock()
        if shelf.original_record is None:
            shelf.original_record = (
                code.opening,
                code.journal.record(["session.reset()"] * bool(session.history.loss)),
            )
        super().__init__(session.core.events)
        self._attach()
        self._note()
        self._refresh()

    def reset(self) -> None:
        with self._lock:
            self._shelve()
            self._session.reset()

    def restore(self, name: str | None) -> None:
        with self._lock:
            run = None if name is None else self._shelf.find(name)
            if run and run.weights is None:
                raise UsageError(f"The weights of {name!r} are not kept. Raise keep_mb for later runs.")
            form, weights = (run.form, run.weights) if run else (self._shelf.original, None)
            self._shelve()
            self._shelf.bring_back(self._session, form, weights)
            self._code.opening, record = run.record if run else self._shelf.original_record
            self._code.journal.rewind(record, _TO_A_RUN if run else [])
            self._code.show(True)
            self.restored(name)

    def _shelve(self) -> None:
        self._session.stop()
        self._note()
        self._shelf.keep(self._session.model)

    def _note(self) -> None:
        session = self._session
        self._shelf.note(session, _settings(session), (self._code.opening, self._code.journal.record()))

    def _changed(self, kind: str) -> None:
        if kind == "reset":
            self._shelf.keep(None)  # A reset from Python, which has replaced the weights already.
        elif kind != "status":
            return
        elif self._session.status != "running":
            self._note()
        self._refresh()

    def _refresh(self) -> None:
        shelf = self._shelf
        runs, latest = dict(shelf.runs), shelf.latest
        shown = [
            *runs.items(),
            *[("this run", latest)] * bool(runs and latest and self._session.status != "running"),
        ]
        self.error, self.state = (
            "",
            {
                "rows": [
                    {
                        "name": name,
                        "settings": run.settings,
                        "kept": run.weights is not None,
                        "current": run is latest,
                    }
                    | _result(run.history)
                    for name, run in shown
                    if run
                ],
                "memory": f"{tables.bytes_text(shelf.used)} of the {shelf.budget / 2**20:g} MB set aside",
            },
        )
        self._plot.lay_under({name: run.history for name, run in runs.items()})

    def table(self) -> str:
        rows = [
            [row[key] for key in ("name", "settings", "steps", "loss", "validation")]
            for row in self.state["rows"]
        ]
        return tables.as_html([["Run", "Settings", "Steps", "Loss", "Held out"], *rows], 2) if rows else ""

    def _on_restore(self, name: str | None) -> None:
        self.restore(name)

    def _on_rename(self, name: str, new: str) -> None:
        if name in self._shelf.runs:  # A rename comes twice: on Enter, and on losing focus.
            self._shelf.rename(name, tables.shown(new.strip(), 60))
            self._refresh()

    def _on_forget(self, name: str) -> None:
        self._shelf.runs.pop(name, None)
        self._refresh()


def _settings(session: Session) -> str:
    """The settings that the run ended with."""
    optimizer, loop, model = session.core.engine.used[0], session.core.loop, session.model
    learning = sum(each.size for each in model.parameters.values() if each.trainable)
    try:
        loss = loss_name(session.loss)
    except Error:
        loss = ""
    parts = [
        code_of(optimizer).replace("ortlab.optim.", "").replace("ortlab.schedules.", ""),
        loss,
        f"batch {loop.arguments['batch_size']}" if loop and isinstance(loop.arguments["data"], tuple) else "",
        f"{tables.count_text(learning)} weights learn",
        "changed on the way" * bool(session.history.marks),
    ]
    return tables.shown(" · ".join(filter(None, parts)), 240)


def _result(history: History) -> dict[str, str]:
    last = history.epochs[-1] if history.epochs else {}
    loss = last["loss"] if last.get("step") == len(history.loss) else history.loss[-1]
    held = [
        f"{name[4:]} {value:.3g}"
        for name, value in last.items()
        if name.startswith("val_") and not math.isnan(value)
    ]
    return {
        "steps": f"{len(history.loss):,}",
        "loss": f"{loss:.3g}",
        "validation": tables.shown(", ".join(held[:3])),
    }
