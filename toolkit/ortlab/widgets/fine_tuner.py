"""A form for `replace_head` and `add_lora`."""

from typing import Any

import traitlets

from ortlab.finetuning import adapters, new_head
from ortlab.model.model import Model
from ortlab.widgets.view import ModelView, script


def has_head(model: Model) -> bool:
    outputs = model.core.contents.without_weights.graph.output
    return any(new_head.last_layer(model.core.contents, output.name) for output in outputs)


class FineTuner(ModelView):
    _esm = script("fine_tuner")
    state: Any = traitlets.Dict().tag(sync=True)

    def __init__(self, model: Model, classes: int) -> None:
        super().__init__(model, "Workbench")
        self._classes = classes
        self._attach()
        self._changed("trainable")

    def _changed(self, kind: str) -> None:
        if kind == "trainable":
            model = self._model
            attention = [
                each
                for each in ("*query*", "*value*", "*q_proj*", "*v_proj*")
                if any(each[1:-1] in name for name in model.parameters)
            ]
            self.state = {
                "has_head": has_head(model),
                "classes": self._classes,
                "patterns": " ".join(attention) or "*",
                "adapters": len(adapters.thin(model.core.contents)) // 2,
                "done": [call for call, _ in model.core.operations[-3:]],
            }

    def _on_head(self, classes: Any) -> None:
        self._model.replace_head(classes)

    def _on_lora(self, patterns: str, rank: Any) -> None:
        self._model.add_lora(*patterns.split(), rank=rank)
