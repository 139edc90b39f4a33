"""The loss in use, and whether data, model and loss fit each other."""

from typing import Any

import traitlets

from ortlab.apps.loss_choice import LossChoice
from ortlab.apps.project import Project
from ortlab.model import custom_ops
from ortlab.widgets.view import View, in_clicks, script, style


class LossPicker(View):
    _esm = script("loss_picker")
    _css = style("workbench")
    state: Any = traitlets.Dict().tag(sync=True)

    def __init__(self, project: Project) -> None:
        self._runner, self._choice = project.runner, LossChoice(project)
        super().__init__(project.session.core.events, project.session.model.core.events, custom_ops.EVENTS)
        self._attach()
        self._changed("loss")

    def _wake(self) -> None:
        was_asleep = not self._listens()
        super()._wake()
        if was_asleep:
            self._changed("loss")

    def _changed(self, kind: str) -> None:
        if kind in ("loss", "graph", "extensions"):
            choice, fit = self._choice, self._choice.check()
            self.example, self.error = fit.example, ""
            self.state = {
                "loss": choice.name(),
                "choices": choice.choices(),
                "balanced": choice.is_balanced(),
                "counts": fit.counts,
                "misfit": in_clicks(fit.misfit),
                "offer": fit.offer and fit.offer.text,
                "running": self._runner.is_active,
            }
        elif kind == "status":
            self.state = self.state | {"running": self._runner.is_active}

    def _on_loss(self, name: str) -> None:
        self._choice.choose(name)

    def _on_balance(self, wanted: bool) -> None:
        self._choice.balance(bool(wanted))

    def _on_head(self) -> None:
        with self._showing_warnings():
            self._choice.take_offered_head()
