"""Looks at the scores that a batch really gives, where the graph's structure leaves a question open."""

from collections import Counter

import numpy as np

from ortlab.base.errors import warn
from ortlab.data.feeds import Feeds
from ortlab.graph import modes
from ortlab.graph.signature import Array
from ortlab.losses.base import Loss
from ortlab.losses.classification import BCE, CrossEntropy
from ortlab.losses.heads import Head
from ortlab.model.state import ModelState
from ortlab.model.traced import Traced
from ortlab.runtime.bound import BoundGraph

_ENOUGH = 8  # Fewer logits than this could lie between 0 and 1 by chance.


class ProbabilityCheck:
    def __init__(self, core: ModelState) -> None:
        self._core, self._settled, self._seen = core, set[str](), Counter[str]()

    def look(self, loss: Loss, head: Head, feeds: Feeds) -> None:
        """Warns, once, if a loss takes for logits what looks like probabilities."""
        if not head.doubtful or head.name in self._settled:
            return
        if not isinstance(loss, CrossEntropy | BCE) or loss.from_logits is not None:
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
                f"loss takes it for logits. Say which it is: ortlab.losses.{type(loss).__name__}"
                "(from_logits=False) for probabilities, or True for logits."
            )

    def _scores(self, head: Head, feeds: Feeds) -> Array:
        core = self._core
        with core.lock:
            traced = Traced(modes.for_inference(core.runnable().skeleton), core.contents)
            model = traced.to_model({"ortlab~scores": traced.scores(head.name)})
            return np.asarray(BoundGraph(model, core.contents.fed()).run(feeds)["ortlab~scores"])
