"""A form for `replace_head` and `add_lora`."""

from typing import Any

import traitlets

from ortlab.api.model import Model
from ortlab.apps import fitting
from ortlab.apps.project import Project
from ortlab.base.tables import shown
from ortlab.finetuning import adapters, new_head
from ortlab.widgets.view import ModelView, script


def has_head(model: Model) -> bool:
    outputs = model.core.contents.without_weights.graph.output
    return any(new_head.last_layer(model.core.contents, output.name) for output in outputs)


class FineTuner(ModelView):
    """Its ticks are read from the graph as it is, since one change can undo another."""

    _esm = script("fine_tuner")
    state: Any = traitlets.Dict().tag(sync=True)

    def __init__(self, project: Project) -> None:
        super().__init__(project.session, "Workbench")
        self._project, self._contents = project, None
        self._offer = fitting.wanted_by(project.arguments["data"], project.arguments["validation"])
        self._sources.append(project.session.core.events)
        self._attach()
        self._changed("trainable")

    def _changed(self, kind: str) -> None:
        model = self._model
        if kind in ("status", "graph"):
            self.error = ""
        if kind == "trainable" and self._contents is not model.core.contents:
            self._contents, self._notice = model.core.contents, ""  # type: ignore[assignment]
            attention = [
                each
                for each in ("*query*", "*value*", "*q_proj*", "*v_proj*")
                if any(each[1:-1] in name for name in model.parameters)
            ]
            count = len(adapters.thin(model.core.contents)) // 2
            done = [f"A new head: {shown(', '.join(sorted(model.core.head)), 80)}"] if model.core.head else []
            if count:
                done.append(f"{count:,} adapter{'s' if count > 1 else ''}")
            self.state = {
                "has_head": has_head(model),
                "classes": self._offer.width if self._offer else 2,
                "patterns": " ".join(attention) or "*",
                "done": done,
            }

    def _on_head(self, classes: Any) -> None:
        self._project.ask_before_keeping()
        with self._showing_warnings():
            self._model.replace_head(
                self._offer.classes if self._offer and self._offer.width == classes else classes
            )

    def _on_lora(self, patterns: str, rank: Any) -> None:
        self._project.ask_before_keeping()
        with self._showing_warnings():
            self._model.add_lora(*patterns.split(), rank=rank)
