"""Looks at the scores that a batch really gives, where the graph's structure leaves a question open."""

from collections import Counter

import numpy as np

from ortlab.base.errors import warn
from ortlab.data.encoder import Feeds
from ortlab.graph import modes
from ortlab.graph.signature import Array
from ortlab.losses.heads import Head
from ortlab.losses.term import Term
from ortlab.model.state import ModelState
from ortlab.model.traced import Traced
from ortlab.runtime.executable import Executable

_ENOUGH = 8  # Fewer logits than this could lie between 0 and 1 by chance.


class ProbabilityCheck:
    def __init__(self, model: ModelState) -> None:
        self._model, self._settled, self._seen = model, set[str](), Counter[str]()

    def look(self, term: Term, feeds: Feeds) -> None:
        """Warns, once, if a loss takes for logits what looks like probabilities."""
        head = term.heads[0]
        if not head.doubtful or head.name in self._settled or not term.assumes_logits:
            return
        scores = self._scores(head, feeds)
        in_range = scores.size > 0 and scores.min() >= 0 and scores.max() <= 1 + 1e-3
        sums = (scores.sum(axis) for axis, size in enumerate(scores.shape) if size > 1)
        whole = any(np.allclose(total, 1, atol=2e-2) for total in sums)
        self._seen[head.name] += max(scores.size, 1)
        if in_range and not whole and self._seen[head.name] < _ENOUGH:
            return
        self._settled.add(head.name)
        if in_range and scores.any():
            warn(
                f"The output '{head.name}' looks like probabilities, but the graph does not prove it, so the "
                f"loss takes it for logits. Say which it is: ortlab.losses.{type(term.loss).__name__}"
                "(from_logits=False) for probabilities, or True for logits."
            )

    def _scores(self, head: Head, feeds: Feeds) -> Array:
        with self._model.lock:
            traced = Traced(modes.for_inference(self._model.runnable().skeleton), self._model.contents)
            model = traced.to_model({"ortlab~scores": traced.scores(head.name)})
            return np.asarray(Executable(model, self._model.contents.fed()).run(feeds)["ortlab~scores"])
