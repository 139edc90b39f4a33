"""A session's losses, matched to the model's outputs."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from ortlab.autodiff import dims
from ortlab.autodiff.values import FLOAT
from ortlab.data.batches import Reuse
from ortlab.data.feeds import Feeds
from ortlab.errors import DataError, ModelError, UsageError, listing, suggestion
from ortlab.graph import modes
from ortlab.inference.forward import Forward
from ortlab.model.model import Model
from ortlab.model.traced import Traced
from ortlab.runtime import blocks
from ortlab.step.losses import classification, graphs, regression
from ortlab.step.losses.base import Form, Loss, Sizes, Target
from ortlab.step.losses.heads import Head, head_of

NAMED: dict[str, type[Loss]] = {
    "cross_entropy": classification.CrossEntropy,
    "bce": classification.BCE,
    "mse": regression.MSE,
    "l1": regression.L1,
    "huber": regression.Huber,
}


class Term(NamedTuple):
    loss: Loss
    heads: list[Head]


class Batch(NamedTuple):
    """Checked inputs, and a checked target for each term."""

    feeds: Feeds
    terms: tuple[Term, ...]
    targets: tuple[Target, ...]
    reuse: Reuse | None = None

    @property
    def forms(self) -> tuple[Form, ...]:
        return tuple([target.form for target in self.targets])

    def named(self, target_names: list[str]) -> Feeds:
        if len(target_names) == len(self.targets) == 1:
            return {**self.feeds, target_names[0]: self.targets[0].arrays[0]}
        arrays = [array for target in self.targets for array in target.arrays]
        return {**self.feeds, **dict(zip(target_names, arrays, strict=True))}


def as_losses(given: Any) -> list[Loss]:
    """A name, a loss, a block or a torch function; or a list of those, or a dict by output name."""
    if isinstance(given, Mapping):
        return [
            dataclasses.replace(loss, output=name) for name, each in given.items() for loss in as_losses(each)
        ]
    if isinstance(given, list | tuple):
        return [loss for each in given for loss in as_losses(each)]
    if isinstance(given, str):
        if given not in NAMED:
            raise UsageError(
                f"There is no loss '{given}'. {suggestion(given, NAMED)} For a loss in the graph, use "
                "ortlab.losses.InGraph(name)."
            )
        return [NAMED[given]()]
    if isinstance(given, Loss):
        return [given]
    if blocks.is_block(given):
        return [graphs.Block(given)]
    if callable(given) and not isinstance(given, type):
        return [graphs.Torch(given)]
    raise UsageError(f"Expected a loss such as 'mse' or ortlab.losses.MSE(), not {given!r:.60}.")


class Objective:
    def __init__(self, model: Model, forward: Forward, given: Any) -> None:
        self._forward, self._model = forward, model
        traced = Traced(modes.for_inference(model.core.runnable().skeleton), model.core.contents)
        self.heads = {
            name: head_of(traced, name) for name in traced.outputs if traced.scores(name).dtype in (FLOAT, 0)
        }
        self._input_shapes = {name: value.shape for name, value in traced.inputs.items() if value.shape}
        # Labels that a loss node inside the graph reads, with the number of classes and the ignored label.
        self._labels = [
            (labels.name, scores.sizes[1], ignored)
            for labels, scores, ignored in traced.g.labels
            if labels.name in traced.inputs and scores.shape
        ]
        # Whether the inputs' shapes alone decide which targets are valid.
        self.follows_shapes = not self._labels
        scalar = [name for name, head in self.heads.items() if head.shape == ()]
        if isinstance(given, str) and given not in NAMED and given in self.heads:
            given = graphs.InGraph(given)
        self.losses = as_losses(
            given if given is not None else graphs.InGraph() if scalar else "cross_entropy"
        )
        if not self.losses:
            raise UsageError("There must be at least one loss.")
        for loss in self.losses:
            if loss.output is not None:
                self._head(loss.output)
        self._shapes: dict[Any, dict[str, Sizes]] = {}
        self._revision = model.core.revision
        self._terms: dict[Any, tuple[Term, ...]] = {}

    def terms(self, named: tuple[str, ...] = ()) -> tuple[Term, ...]:
        """A single loss with no output of its own serves each output that the target has `named`."""
        if named not in self._terms:
            first = self.losses[0]
            if (
                named
                and len(self.losses) == 1
                and first.output is None
                and not isinstance(first, graphs.Block)
            ):
                self._terms[named] = tuple(Term(first, [self._head(name)]) for name in named)
            else:
                self._terms[named] = tuple(Term(loss, self._heads_for(loss)) for loss in self.losses)
        return self._terms[named]

    def batch(self, feeds: Feeds, target: Any, rows: int | None = None) -> Batch:
        """With `rows`, `feeds` is the first batch of that many rows, and `target` is for all of them."""
        terms = self.terms(tuple(target) if isinstance(target, Mapping) else ())
        self._check_labels(feeds)
        try:
            return self._batch(feeds, terms, target, rows)
        except DataError:
            if not self._shapes.pop(_key(feeds), None):
                raise
        return self._batch(feeds, terms, target, rows)  # An output's shape can depend on the data.

    def _batch(self, feeds: Feeds, terms: tuple[Term, ...], target: Any, rows: int | None) -> Batch:
        shapes, count, targets = self.output_shapes(feeds), self._forward.signature.rows(feeds), []
        for term, given in zip(terms, self._split(terms, target), strict=True):
            own = [shapes[head.name] for head in term.heads]
            if rows is not None:
                own = [(rows, *shape[1:]) if shape else shape for shape in own]
            prepared = term.loss.prepare(given, term.heads, own)
            targets.append(prepared._replace(weight=count) if math.isnan(prepared.weight) else prepared)
        return Batch(feeds, terms, tuple(targets))

    def output_shapes(self, feeds: Feeds) -> dict[str, Sizes]:
        """Worked out from the inputs' shapes where that is certain, and else seen in one run."""
        key = _key(feeds)
        if self._revision != self._model.core.revision:  # A redefined op may give other shapes.
            self._shapes, self._revision = {}, self._model.core.revision
        if key not in self._shapes:
            given = {
                s: n
                for name, shape in self._input_shapes.items()
                for s, n in zip(shape, feeds[name].shape, strict=True)
                if isinstance(s, dims.Symbol)
            }
            found: dict[str, Any] = {
                name: None if h.shape is None else tuple(dims.evaluate(s, given) for s in h.shape)
                for name, h in self.heads.items()
            }
            if any(shape is None or None in shape for shape in found.values()):
                outputs, self.follows_shapes = self._forward.run(feeds), False
                found = {name: _shape_of(outputs[name]) for name in self.heads}
            if len(self._shapes) > 4096:
                self._shapes.clear()
            self._shapes[key] = found
        return self._shapes[key]

    def _split(self, terms: tuple[Term, ...], target: Any) -> list[Any]:
        if len(terms) == 1 and (isinstance(terms[0].loss, graphs.Block) or not isinstance(target, Mapping)):
            return [target]
        names = [None if isinstance(term.loss, graphs.InGraph) else term.heads[0].name for term in terms]
        wanted = list(dict.fromkeys(filter(None, names)))
        if not isinstance(target, Mapping):
            parts = target if isinstance(target, tuple | list) and len(wanted) > 1 else (target,)
            if len(wanted) > 1 and len(parts) != len(wanted):
                raise DataError(
                    f"The losses need a target for each of {listing(wanted)}. Pass a dict by output name."
                )
            target = dict(zip(wanted, parts, strict=False))
        if set(target) != set(wanted):
            raise DataError(f"The target has {listing(target)}, but the losses are on {listing(wanted)}.")
        return [name and target[name] for name in names]

    def _check_labels(self, feeds: Feeds) -> None:
        for name, classes, ignored in self._labels:
            labels = feeds[name][feeds[name] != ignored]
            if isinstance(classes, int) and (wrong := labels[(labels < 0) | (labels >= classes)]).size:
                raise DataError(
                    f"The input '{name}' holds class {wrong[0]}, but the graph's loss has {classes} classes "
                    f"(0 to {classes - 1})."
                )

    def _head(self, name: str) -> Head:
        if name not in self.heads:
            raise UsageError(f"The model has no float output {name!r}. {suggestion(str(name), self.heads)}")
        return self.heads[name]

    def _heads_for(self, loss: Loss) -> list[Head]:
        heads = list(self.heads.values())
        if not heads:
            raise ModelError("The model has no float output for a loss to work on. See model.diagnose().")
        if loss.output is not None:
            return [self._head(loss.output)]
        if isinstance(loss, graphs.Block) and loss.reads > 1:
            return heads[: loss.reads]
        wants_scalar = isinstance(loss, graphs.InGraph)
        heads = [head for head in heads if (head.shape == ()) == wants_scalar] or heads
        heads = [head for head in heads if head.name == ("loss" if wants_scalar else "logits")] or heads
        if len(heads) > 1:
            raise UsageError(
                f"The model has the outputs {listing(head.name for head in heads)}. Say which the loss is "
                "on: "
                f"loss={{{heads[0].name!r}: ...}}, or pass the target as a dict by output name."
            )
        return heads


def _key(feeds: Feeds) -> Any:
    return tuple([getattr(array, "shape", None) for array in feeds.values()])


def _shape_of(output: Any) -> Sizes:
    return (len(output), len(output[0])) if isinstance(output, list) else tuple(output.shape)
