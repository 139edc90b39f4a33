"""A form for `replace_head` and `add_lora`."""

from typing import Any

import traitlets

from ortlab.api.model import Model
from ortlab.api.session import Session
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

    def __init__(self, session: Session, classes: int) -> None:
        super().__init__(session, "Workbench")
        self._classes, self._contents = classes, None
        self._sources.append(session.core.events)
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
            head = [f"A new head: {shown(', '.join(sorted(model.core.head)), 80)}"] * bool(model.core.head)
            self.state = {
                "has_head": has_head(model),
                "classes": self._classes,
                "patterns": " ".join(attention) or "*",
                "done": head + [f"{count:,} adapter{'s' * (count > 1)}"] * bool(count),
            }

    def _on_head(self, classes: Any) -> None:
        with self._showing_warnings():
            self._model.replace_head(classes)

    def _on_lora(self, patterns: str, rank: Any) -> None:
        with self._showing_warnings():
            self._model.add_lora(*patterns.split(), rank=rank)
