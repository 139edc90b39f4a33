"""The tensors that losses are on: a model's outputs, or tensors inside it. Some facts need a run."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from ortlab.autodiff import dims
from ortlab.autodiff.values import FLOAT
from ortlab.base.errors import UsageError, suggestion, warn
from ortlab.data.encoder import Feeds
from ortlab.graph import modes, walking
from ortlab.inference.forward import Forward
from ortlab.losses.heads import Head, head_of
from ortlab.losses.targets import Sizes
from ortlab.losses.term import Term
from ortlab.model.state import ModelState
from ortlab.model.traced import Traced
from ortlab.runtime.executable import Executable

_ENOUGH_SCORES = 8  # Fewer logits than this could lie between 0 and 1 by chance.
_MOST_SHAPES = 4096


def traced_for_inference(model: ModelState) -> Traced:
    return Traced(modes.for_inference(model.runnable().skeleton), model.contents)


class Outputs:
    """`heads` are the float outputs, and `inner` the other tensors that a loss has asked for."""

    def __init__(self, model: ModelState, forward: Forward, traced: Traced) -> None:
        self._model, self._forward = model, forward
        self.heads = {
            name: head_of(traced, name, forward.output_axes.get(name))
            for name in traced.outputs
            if traced.scores(name).dtype in (FLOAT, 0)
        }
        self.inner: dict[str, Head] = {}
        self.needed_a_run = False  # Whether some shape did not follow from the inputs'.
        self._input_shapes = {name: value.shape for name, value in traced.inputs.items() if value.shape}
        self._shapes: dict[Any, dict[str, Sizes]] = {}
        self._measuring: tuple[Any, Executable] | None = None
        self._scores_seen, self._judged = Counter[str](), set[str]()

    def head(self, name: str) -> Head:
        if name not in self.heads and name not in self.inner:
            self.inner[name] = self._inner_head(name)
        return self.heads.get(name) or self.inner[name]

    def shapes(self, feeds: Feeds, terms: Sequence[Term]) -> dict[str, Sizes]:
        """Of the tensors that `terms` are on: from the inputs' shapes if certain, or else from a run."""
        if (key := self._key(feeds, terms)) not in self._shapes:
            found = self._proved(feeds, terms)
            if any(shape is None or None in shape for shape in found.values()):
                self.needed_a_run = True
                found = self._measured(feeds, list(found))
            if len(self._shapes) > _MOST_SHAPES:
                self._shapes = {}
            self._shapes[key] = found
        return self._shapes[key]

    def latest_shape(self, name: str) -> Sizes | None:
        return next((shapes[name] for shapes in reversed(self._shapes.values()) if name in shapes), None)

    def forget_shapes(self, feeds: Feeds, terms: Sequence[Term]) -> bool:
        """A shape can depend on the data. Returns whether any was known."""
        return self._shapes.pop(self._key(feeds, terms), None) is not None

    def warn_if_probabilities(self, term: Term, feeds: Feeds) -> None:
        """Warns, once, if a loss takes for logits what looks like probabilities."""
        name = term.heads[0].name
        if not term.heads[0].doubtful or name in self._judged or not term.assumes_logits:
            return
        with self._model.lock:
            traced = traced_for_inference(self._model)
            graph = traced.to_model({"ortlab~scores": traced.scores(name)})
            (scores,) = Executable(graph, self._model.contents.fed()).run(feeds).values()
        in_range = scores.size > 0 and scores.min() >= 0 and scores.max() <= 1 + 1e-3
        sums = (scores.sum(axis) for axis, size in enumerate(scores.shape) if size > 1)
        whole = any(np.allclose(total, 1, atol=2e-2) for total in sums)
        self._scores_seen[name] += max(scores.size, 1)
        if in_range and not whole and self._scores_seen[name] < _ENOUGH_SCORES:
            return
        self._judged.add(name)
        if in_range and scores.any():
            warn(
                f"The output '{name}' looks like probabilities, but the graph does not prove it, so the "
                f"loss takes it for logits. Say which it is: ortlab.losses.{type(term.loss).__name__}"
                "(from_logits=False) for probabilities, or True for logits."
            )

    def _key(self, feeds: Feeds, terms: Sequence[Term]) -> Any:
        """With the revision, since a redefined op may give other shapes."""
        return self._model.revision, *terms, *[getattr(array, "shape", None) for array in feeds.values()]

    def _proved(self, feeds: Feeds, terms: Sequence[Term]) -> dict[str, Any]:
        given = {
            symbol: size
            for name, shape in self._input_shapes.items()
            for symbol, size in zip(shape, feeds[name].shape, strict=True)
            if isinstance(symbol, dims.Symbol)
        }
        return {
            head.name: term.output_shape(head, feeds)
            or (None if head.shape is None else tuple(dims.evaluate(size, given) for size in head.shape))
            for term in terms
            for head in term.heads
        }

    def _measured(self, feeds: Feeds, names: list[str]) -> dict[str, Sizes]:
        # An output that is only an index does not show the shape of its scores.
        if all(name in self.heads and not self.heads[name].hidden for name in names):
            outputs = self._forward.run(feeds)
            return {name: _shape_of(outputs[name]) for name in names}
        model = self._model
        with model.lock:
            if self._measuring is None or self._measuring[0] != (model.revision, names):
                traced = traced_for_inference(model)
                sizes = {f"ortlab~shape{at}": traced.g.Shape(traced.scores(n)) for at, n in enumerate(names)}
                graph = Executable(traced.to_model(sizes), model.contents.fed(), threads=1)
                self._measuring = (model.revision, names), graph
            found = self._measuring[1].run(feeds).values()
        return {name: tuple(shape.tolist()) for name, shape in zip(names, found, strict=True)}

    def _inner_head(self, name: str) -> Head:
        traced = traced_for_inference(self._model)
        made = [key for key, value in traced.values.items() if value.node and value.dtype in (FLOAT, 0)]
        if name in made:
            return head_of(traced, name)
        nodes = {
            walking.label(node): node.output[0] for node in self._model.contents.without_weights.graph.node
        }
        if nodes.get(name) in made:
            hint = f"That node makes '{nodes[name]}'."
        else:
            hint = suggestion(str(name), [*self.heads, *made[:5000]])
        raise UsageError(f"The model has no float output {name!r}, and no such tensor inside. {hint}")


def _shape_of(output: Any) -> Sizes:
    return (len(output), len(output[0])) if isinstance(output, list) else tuple(output.shape)
