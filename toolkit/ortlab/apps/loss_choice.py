"""The losses on offer for a project, and whether its data, model and loss fit each other."""

import dataclasses
from typing import Any, NamedTuple

from ortlab.apps import fitting
from ortlab.apps.project import Project
from ortlab.base import config
from ortlab.base.errors import Error, UsageError
from ortlab.base.tables import shown
from ortlab.losses.base import Loss
from ortlab.losses.classification import CrossEntropy
from ortlab.losses.graphs import InGraph
from ortlab.training.sources import WholeSource

_OWN, _IN_GRAPH, _BALANCED = "own", "in_graph", "balanced"
_TITLES = {
    "cross_entropy": "cross-entropy, for one class a sample",
    "bce": "binary cross-entropy, for yes or no",
    "mse": "mean squared error, for numbers",
    "l1": "mean absolute error, for numbers",
    "huber": "Huber, for numbers with outliers",
    "focal": "focal, for rare classes",
    "dice": "Dice, for masks",
    "causal_lm": "next token, for a language model",
    "in_batch_negatives": "in-batch negatives, for pairs",
    _IN_GRAPH: "the graph's own",
}


class Fit(NamedTuple):
    """`counts` are the samples to train on and to hold out. `offer` is a head that mends the `misfit`."""

    counts: list[int | None]
    example: Any = None
    misfit: str = ""
    offer: fitting.Offer | None = None


class LossChoice:
    def __init__(self, project: Project) -> None:
        self._project, self._session = project, project.session
        self._own: Any = None  # A loss with settings of its own, which stays on offer.

    def check(self) -> Fit:
        session, arguments = self._session, self._project.arguments
        if session.model.diagnose().missing:
            return Fit([])
        try:
            sources = fitting.sources_of(session, arguments)
        except Error as error:
            offer = fitting.head_for(arguments["data"], arguments["validation"], session)
            return Fit([], None, fitting.in_words(error, offer, session), offer)
        counts = [each.rows if isinstance(each, WholeSource) else None for each in sources]
        return Fit(counts, sources[0].example if isinstance(sources[0], WholeSource) else None)

    def name(self) -> str | None:
        if (loss := self._loss()) is None:
            return None
        name, plain = config.stored_name(loss), loss
        if self.is_balanced():
            plain = dataclasses.replace(loss, weight=None)
        if name in (*config.built_in(Loss), _IN_GRAPH) and plain == type(loss)(output=loss.output):
            return name
        self._own = loss
        return _OWN

    def choices(self) -> list[list[str]]:
        """Rows of a name and a title."""
        names = sorted(config.built_in(Loss), key=[*_TITLES, *config.built_in(Loss)].index)
        if self.name() == _IN_GRAPH or () in self._session.model.outputs.values():
            names.append(_IN_GRAPH)
        choices = [[name, _TITLES.get(name, name)] for name in names]
        if self._own is not None:
            title = _TITLES.get(config.stored_name(self._own) or "")
            own = (
                f"{title}, as set up" if title else f"from Python: {shown(fitting.loss_name(self._own), 40)}"
            )
            choices.append([_OWN, own])
        return choices

    def choose(self, name: str) -> None:
        kinds, now = config.built_in(Loss), self.name()
        if name in kinds:
            output = None if now in (None, _IN_GRAPH) else getattr(self._session.loss, "output", None)
            self._session.loss = kinds[name](output=output)
        elif name == _IN_GRAPH:
            self._session.loss = InGraph()
        elif name == _OWN and self._own is not None:
            self._session.loss = self._own
        else:
            raise UsageError(f"There is no loss {name!r:.40}.")

    def is_balanced(self) -> bool | None:
        """None for a loss that cannot balance its classes."""
        loss = self._loss()
        if type(loss) is not CrossEntropy or loss.weight not in (None, _BALANCED):
            return None
        return loss.weight is not None

    def balance(self, wanted: bool) -> None:
        if self.is_balanced() not in (None, wanted):
            self._session.loss = dataclasses.replace(self._loss(), weight=_BALANCED if wanted else None)

    def take_offered_head(self) -> None:
        if offer := self.check().offer:
            self._project.ask_before_keeping()
            self._session.model.replace_head(offer.classes)
            if self.check().misfit:
                self._session.loss = offer.loss

    def _loss(self) -> Any:
        try:
            return self._session.loss
        except Error:  # It is on an output that went with the old head.
            return None
