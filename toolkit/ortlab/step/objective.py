"""A session's losses, matched to the model's outputs."""

import copy
import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ortlab.autodiff import dims
from ortlab.autodiff.values import FLOAT
from ortlab.base.arrays import Array, as_array
from ortlab.base.errors import DataError, ModelError, UsageError, listing, suggestion
from ortlab.data import frames, labels
from ortlab.data.feeds import Feeds
from ortlab.data.items import split_labels
from ortlab.graph import modes
from ortlab.inference.forward import Forward
from ortlab.losses import classification, graphs, language, regression
from ortlab.losses.base import FLOAT32, Form, Loss, Sizes, Target
from ortlab.losses.heads import Head, head_of
from ortlab.losses.penalty import Penalty
from ortlab.losses.probability_check import ProbabilityCheck
from ortlab.losses.torch_loss import Torch
from ortlab.model.state import ModelState
from ortlab.model.traced import Traced
from ortlab.runtime import blocks
from ortlab.step.inner_tensors import InnerTensors
from ortlab.training.sources import Reuse

NAMED: dict[str, type[Loss]] = {
    "cross_entropy": classification.CrossEntropy,
    "causal_lm": language.CausalLM,
    "bce": classification.BCE,
    "mse": regression.MSE,
    "l1": regression.L1,
    "huber": regression.Huber,
}


class Term(NamedTuple):
    """It is made once, and known by its identity: a loss may hold a graph, which has no hash."""

    loss: Loss
    heads: list[Head]

    def __hash__(self) -> int:
        return id(self)

    def __eq__(self, other: object) -> bool:
        return self is other


class Batch(NamedTuple):
    """Checked inputs, and a checked target for each term. `rows` are its samples' places in whole arrays."""

    feeds: Feeds
    terms: tuple[Term, ...]
    targets: tuple[Target, ...]
    reuse: Reuse | None = None
    rows: Array | None = None

    @property
    def forms(self) -> tuple[Form, ...]:
        return tuple([target.form for target in self.targets])

    def copy(self) -> "Batch":
        """One that shares no memory with the caller's data."""
        targets = [each._replace(arrays=tuple(map(np.copy, each.arrays))) for each in self.targets]
        return self._replace(feeds=copy.deepcopy(self.feeds), targets=tuple(targets))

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
        return [Torch(given)]
    raise UsageError(f"Expected a loss such as 'mse' or ortlab.losses.MSE(), not {given!r:.60}.")


class Objective:
    def __init__(self, model: ModelState, forward: Forward, given: Any) -> None:
        self._forward, self._model = forward, model
        traced = Traced(modes.for_inference(model.runnable().skeleton), model.contents)
        self.heads = {
            name: head_of(traced, name) for name in traced.outputs if traced.scores(name).dtype in (FLOAT, 0)
        }
        self._input_shapes = {name: value.shape for name, value in traced.inputs.items() if value.shape}
        # Labels that a loss node inside the graph reads, with the number of classes and the ignored label.
        self._labels = [
            (value.name, scores.sizes[1], ignored)
            for value, scores, ignored in traced.g.labels
            if value.name in traced.inputs and scores.shape
        ]
        # Whether the inputs' shapes alone decide which targets are valid.
        self.follows_shapes = not self._labels and not forward.signature.roles.tokens
        scalar = [name for name, head in self.heads.items() if head.shape == ()]
        if isinstance(given, str) and given not in NAMED and given in self.heads:
            given = graphs.InGraph(given)
        self.losses = as_losses(
            given if given is not None else graphs.InGraph() if scalar else "cross_entropy"
        )
        if not self.losses:
            raise UsageError("There must be at least one loss.")
        self._shapes: dict[Any, dict[str, Sizes]] = {}
        self._inner = InnerTensors(model)
        for loss in self.losses:
            if loss.output is not None:
                self._head(loss.output)
        forward.signature.causal = any(isinstance(each, language.CausalLM) for each in self.losses)
        # The outputs that may take a target.
        self.targeted = (
            []
            if all(isinstance(each, graphs.InGraph) for each in self.losses)
            else [*self.heads, *self._inner.heads]
        )
        self._revision = model.revision
        # An output that is only an index does not show the shape of its scores.
        self._inner.heads |= {name: head for name, head in self.heads.items() if head.hidden}
        self._probabilities = ProbabilityCheck(model)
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

    def checked(self, inputs: Any, target: Any, learn: bool = False) -> Batch:
        """One batch as a user gives it. With `learn`, the model keeps its names of columns and classes."""
        signature = self._forward.signature
        with signature.schema.kept_if_valid():
            inputs, target = self.separate(inputs, target)
            feeds = signature.clean(inputs, learn=learn)
            return self.prepare(feeds, *self.split(feeds, target, learn))

    def separate(self, inputs: Any, target: Any) -> tuple[Any, Any]:
        """Takes the target out of a dict that holds its own labels."""
        if target is not None or not isinstance(inputs, Mapping):
            return inputs, target
        return split_labels(inputs, self._forward.signature, self.targeted)

    def split(self, feeds: Feeds, target: Any, learn: bool) -> tuple[tuple[Term, ...], list[Any]]:
        """The terms, and each one's target with numbers in place of names. `feeds` is any batch of it."""
        terms = self.terms(tuple(target) if isinstance(target, Mapping) else ())
        parts = zip(terms, self._split(terms, target), strict=True)
        return terms, [self._without_names(feeds, terms, term, given, learn) for term, given in parts]

    def prepare(
        self, feeds: Feeds, terms: tuple[Term, ...], targets: list[Any], rows: int | None = None
    ) -> Batch:
        """With `rows`, `feeds` only stands for a batch of that many rows, which `targets` are for."""
        self._check_labels(feeds)
        try:
            return self._prepare(feeds, terms, targets, rows)
        except DataError:
            if not self._shapes.pop(_key(feeds, terms), None):
                raise
        return self._prepare(feeds, terms, targets, rows)  # An output's shape can depend on the data.

    def _prepare(self, feeds: Feeds, terms: tuple[Term, ...], targets: list[Any], rows: int | None) -> Batch:
        shapes, count, prepared = self.output_shapes(feeds, terms), self._forward.signature.rows(feeds), []
        for term, given in zip(terms, targets, strict=True):
            own = [shapes[head.name] for head in term.heads]
            if rows is not None:
                axes = [self._forward.output_axes.get(head.name) or 0 for head in term.heads]
                own = [_for_rows(shape, axis, count, rows) for shape, axis in zip(own, axes, strict=True)]
            if "input_ids" in feeds or isinstance(term.loss, language.CausalLM):
                given = language.checked_labels(term.loss, given, feeds, self._model.contents.uses, rows)
            if own[0] and own[0][0] != (rows or count):
                given = _flattened(given, rows or count, own[0][0])
            target = term.loss.prepare(given, term.heads, own)
            self._probabilities.look(term.loss, term.heads[0], feeds)
            prepared.append(target._replace(weight=count) if math.isnan(target.weight) else target)
        return Batch(feeds, terms, tuple(prepared))

    def _without_names(
        self, feeds: Feeds, terms: tuple[Term, ...], term: Term, given: Any, learn: bool
    ) -> Any:
        (head, *_), schema = term.heads, self._forward.signature.schema
        if type(given) is np.ndarray and given.dtype.kind in "fiub":
            return given
        if frames.is_frame(given):
            given = frames.aligned(given, head.name, schema, learn)
            if given.shape[1] > 1:
                return frames.frame_values(given, FLOAT32, schema, learn=False, finite=True, allow_nan=False)
        classifies = isinstance(term.loss, classification.CrossEntropy | classification.BCE)
        if not classifies or head.classes is not None or (text := labels.as_text(given)) is None:
            return given
        count = _class_count(term.loss, self.output_shapes(feeds, terms)[head.name], head, text.ndim)
        return labels.class_numbers(text, labels.categories_of(given), head.name, count, schema, learn)

    def output_shapes(self, feeds: Feeds, terms: tuple[Term, ...]) -> dict[str, Sizes]:
        """Of the outputs that `terms` are on: from the inputs' shapes if certain, or else from a run."""
        key = _key(feeds, terms)
        if self._revision != self._model.revision:  # A redefined op may give other shapes.
            self._shapes, self._revision = {}, self._model.revision
        if key not in self._shapes:
            given = {
                s: n
                for name, shape in self._input_shapes.items()
                for s, n in zip(shape, feeds[name].shape, strict=True)
                if isinstance(s, dims.Symbol)
            }
            found: dict[str, Any] = {}
            for loss, heads in terms:
                for head in heads:
                    stated = (
                        language.logits_shape(head, feeds) if isinstance(loss, language.CausalLM) else None
                    )
                    proved = (
                        None if head.shape is None else tuple(dims.evaluate(s, given) for s in head.shape)
                    )
                    found[head.name] = stated or proved
            if any(shape is None or None in shape for shape in found.values()):
                outputs, self.follows_shapes = self._forward.run(feeds), False
                seen = {name: _shape_of(outputs[name]) for name in found if name in self.heads}
                found = seen | self._inner.shapes(feeds)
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
            counted = feeds[name][feeds[name] != ignored]
            if isinstance(classes, int) and (wrong := counted[(counted < 0) | (counted >= classes)]).size:
                raise DataError(
                    f"The input '{name}' holds class {wrong[0]}, but the graph's loss has {classes} classes "
                    f"(0 to {classes - 1})."
                )

    def _head(self, name: str) -> Head:
        """An output, or else a tensor inside the graph."""
        if name in self.heads:
            return self.heads[name]
        if name not in self._inner.heads:
            self._inner.add(name, self.heads)
        return self._inner.heads[name]

    def _heads_for(self, loss: Loss) -> list[Head]:
        heads = list(self.heads.values())
        if loss.output is not None:
            return [self._head(loss.output)]
        if not heads:
            raise ModelError("The model has no float output for a loss to work on. See model.diagnose().")
        if isinstance(loss, graphs.Block) and loss.reads > 1:
            return heads[: loss.reads]
        if isinstance(loss, Penalty):  # It reads no output, so any will do.
            return heads[:1]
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


def _key(feeds: Feeds, terms: tuple[Term, ...]) -> Any:
    return id(terms), *[getattr(array, "shape", None) for array in feeds.values()]


def _for_rows(shape: Sizes, axis: int, count: int, rows: int) -> Sizes:
    """The shape that an output has for `count` samples, for `rows` samples."""
    if len(shape) <= axis:
        return shape
    return *shape[:axis], max(shape[axis] // count, 1) * rows, *shape[axis + 1 :]


def _flattened(given: Any, rows: int, entries: int) -> Any:
    """An output may list each sample's entries one below the other, and its target side by side."""
    if given is None or isinstance(given, Mapping | tuple):
        return given
    array = as_array(given, "The target")
    fits = array.ndim > 1 and array.shape[0] == rows and rows * array.shape[1] == entries
    return array.reshape(entries, *array.shape[2:]) if fits else array


def _class_count(loss: Loss, shape: Sizes, head: Head, rank: int) -> int:
    """How many classes text labels of this rank can name."""
    if not isinstance(loss, classification.CrossEntropy):
        return 2
    axis = head.softmax_axis if loss.class_axis is None else loss.class_axis
    if axis is None or not -len(shape) <= axis < len(
        shape
    ):  # Images have their classes first, and texts last.
        axis = (
            1 if len(shape) > 3 and rank > 1 else max((at for at, n in enumerate(shape) if n > 1), default=0)
        )
    return shape[axis] if shape else 1


def _shape_of(output: Any) -> Sizes:
    return (len(output), len(output[0])) if isinstance(output, list) else tuple(output.shape)
