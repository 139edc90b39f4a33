"""A session's losses, matched to the model's outputs."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ortlab.base.arrays import Array, as_array
from ortlab.base.errors import DataError, ModelError, UsageError, listing
from ortlab.data.encoder import Feeds
from ortlab.data.language import PAST
from ortlab.data.preprocessor import TargetInfo
from ortlab.inference.forward import Forward
from ortlab.losses.base import Loss
from ortlab.losses.choosing import losses_for
from ortlab.losses.heads import Head
from ortlab.losses.targets import Form, Sizes, Target
from ortlab.losses.term import Term, is_unsettled, needs_of, outputs_for
from ortlab.model.state import ModelState
from ortlab.step.feature_cache import Reuse
from ortlab.step.outputs import Outputs, traced_for_inference


class Batch(NamedTuple):
    """Checked inputs, and a checked target for each term.

    `rows` are its samples' places in whole arrays. With several terms, `shares` multiply each one's loss.
    """

    feeds: Feeds
    terms: tuple[Term, ...]
    targets: tuple[Target, ...]
    reuse: Reuse | None = None
    rows: Array | None = None
    shares: tuple[float, ...] | None = None

    @property
    def forms(self) -> tuple[Form, ...]:
        return tuple([target.form for target in self.targets])

    @property
    def denominators(self) -> tuple[float, ...]:
        """What each term's mean divides by."""
        return tuple([target.denominator for target in self.targets])

    @property
    def samples(self) -> int:
        return self.terms[0].samples(self.feeds, self.targets[0])

    def targets_of(self, rows: slice | Array) -> tuple[Target, ...]:
        """The targets of some samples, each with its own denominator."""
        samples = self.samples
        return tuple(
            term.take(own, rows, samples) for term, own in zip(self.terms, self.targets, strict=True)
        )

    def copy(self) -> "Batch":
        """One that shares no memory with the caller's data."""
        targets = [each._replace(arrays=tuple(map(np.copy, each.arrays))) for each in self.targets]
        return self._replace(feeds=copy.deepcopy(self.feeds), targets=tuple(targets))

    def named(self, target_names: list[str]) -> Feeds:
        """The feeds of a graph whose `targets` have these names."""
        if len(target_names) == len(self.targets) == 1:
            return {**self.feeds, target_names[0]: self.targets[0].arrays[0]}
        arrays = [array for target in self.targets for array in target.arrays]
        if len(target_names) > len(arrays):
            arrays.append(np.array(self.shares or [1] * len(self.terms), np.float32))
        return {**self.feeds, **dict(zip(target_names, arrays, strict=True))}


class Objective:
    """Finds the terms for a target, and has each check its part.

    Attributes:
        targeted: The outputs that may take a target.
        takes_raw_target: Whether a target may be anything with an entry for each sample.
        takes_pairs: Whether all columns of the data are inputs. Their number is then the target.
    """

    def __init__(self, model: ModelState, forward: Forward, given: Any) -> None:
        self._forward, self._model = forward, model
        self._outputs = Outputs(model, forward, traced := traced_for_inference(model))
        self.heads = self._outputs.heads
        # Labels that a loss node inside the graph reads, with the number of classes and the ignored label.
        self._labels = [
            (value.name, scores.sizes[1], ignored)
            for value, scores, ignored in traced.g.labels
            if value.name in traced.inputs and scores.shape
        ]
        has_cache = any(name.startswith(PAST) for name in traced.inputs)
        self.losses = losses_for(given, self.heads, model.preprocessor, has_cache)
        for loss in self.losses:
            self._named_heads(loss)
        needs = [needs_of(loss) for loss in self.losses]
        kinds = {each.target for each in needs} - {"none"}
        forward.encoder.causal = any(each.next_token for each in needs)
        self.targeted = [*self.heads, *self._outputs.inner] if kinds else []
        self.takes_raw_target, self.takes_pairs = "raw" in kinds, "pairs" in kinds
        if self.takes_pairs and len(kinds) > 1:
            raise UsageError("A loss on pairs leaves no target for another loss. Only a Penalty can join it.")
        self._terms: dict[Any, tuple[Term, ...]] = {}

    @property
    def follows_shapes(self) -> bool:
        """Whether the inputs' shapes alone decide which targets are valid."""
        return not (self._labels or self._forward.encoder.roles.tokens or self._outputs.needed_a_run)

    @property
    def needs_class_counts(self) -> bool:
        return any(map(is_unsettled, self.losses))

    def terms(self, named: tuple[str, ...] = ()) -> tuple[Term, ...]:
        """A single loss with no output of its own serves each output that the target has `named`."""
        if named not in self._terms:
            first, count_rows = self.losses[0], self._forward.encoder.rows
            if named and len(self.losses) == 1 and first.output is None and needs_of(first).target != "named":
                self._terms[named] = tuple(
                    Term(first, [self._outputs.head(name)], count_rows) for name in named
                )
            elif named:
                self._terms[named] = self.terms()
            else:
                self._terms[named] = tuple(
                    Term(loss, self._heads_for(loss), count_rows) for loss in self.losses
                )
        return self._terms[named]

    def terms_for(self, target: Any) -> tuple[Term, ...]:
        """A dict's keys are outputs, unless it is a torch function's own target."""
        by_output = isinstance(target, Mapping) and (
            not self.takes_raw_target or target.keys() <= set(self.targeted)
        )
        return self.terms(tuple(target) if by_output else ())

    def targets_by_term(self, terms: tuple[Term, ...], target: Any) -> list[Any]:
        names = [None if term.needs.target == "none" else term.heads[0].name for term in terms]
        wanted = list(dict.fromkeys(filter(None, names)))
        if not isinstance(target, Mapping):
            if len(wanted) < 2:
                return [target if name or not wanted else None for name in names]
            if not isinstance(target, tuple | list) or len(target) != len(wanted):
                raise DataError(
                    f"The losses need a target for each of {listing(wanted)}. Pass a dict by output name."
                )
            return [name and target[wanted.index(name)] for name in names]
        reading = [term for term, name in zip(terms, names, strict=True) if name]
        if len(wanted) == 1 and all(_takes_whole(term, target) for term in reading):
            return [name and target for name in names]
        outputs = {head.name for term in reading for head in term.heads}
        if target.keys() == outputs != set(wanted):
            found = [tuple(target[head.name] for head in term.heads if head.name in target) for term in terms]
            return [
                name and (own if len(own) > 1 else own[0]) for name, own in zip(names, found, strict=True)
            ]
        if set(target) != set(wanted):
            raise DataError(f"The target has {listing(target)}, but the losses are on {listing(wanted)}.")
        return [name and target[name] for name in names]

    def class_count(self, term: Term, feeds: Feeds, rank: int) -> int | None:
        """How many classes text labels of this rank can name. None if the term takes no labels."""
        head = term.heads[0]
        if term.call and head.shape is not None:  # Finding its free sizes could take a forward pass.
            return term.class_count(tuple(size if isinstance(size, int) else 1 for size in head.shape), rank)
        return term.class_count(self.output_shapes(feeds, (term,))[head.name], rank)

    def adapt(self, terms: tuple[Term, ...], targets: Iterable[Sequence[Any]]) -> None:
        """Settle the weights that balance classes. `targets` cover the training data, each by term."""
        sizes: dict[int, Any] = {at: 0 for at, term in enumerate(terms) if is_unsettled(term.loss)}
        seen = {at: self._outputs.latest_shape(terms[at].heads[0].name) for at in sizes}
        for given in targets:
            for at in sizes:
                sizes[at] = sizes[at] + terms[at].count_classes(given[at], seen[at])
        for term, found in ((terms[at], found) for at, found in sizes.items()):
            term.loss = term.balanced(found)
        if len(terms) == len(
            self.losses
        ):  # Otherwise one loss serves several outputs, with weights for each.
            self.losses = [term.loss for term in terms]
            self._terms = {named: known for named, known in self._terms.items() if known is terms}

    def note_training(self, batch: Batch) -> None:
        """Record whether the model learns several labels for one sample, which `classify` must know."""
        record, shape, labels = (
            self._model.preprocessor,
            batch.terms[0].heads[0].shape or (),
            TargetInfo("labels"),
        )
        if len(self.heads) > 1 or len(shape) != 2 or shape[1] == 1 or record.target not in (None, labels):
            return
        kinds = {form.kind for form in batch.forms}
        if kinds & {"indices", "distribution"}:
            record.target = None
        elif "yes_no" in kinds:
            record.target = labels

    def prepare(
        self,
        feeds: Feeds,
        terms: tuple[Term, ...],
        targets: list[Any],
        rows: int | None = None,
        sample_weight: Any = None,
    ) -> Batch:
        """With `rows`, `feeds` only stands for a batch of that many rows, which `targets` are for."""
        self._check_labels(feeds)
        try:
            return self._prepare(feeds, terms, targets, rows, sample_weight)
        except DataError:
            if not self._outputs.forget_shapes(feeds, terms):
                raise
        return self._prepare(feeds, terms, targets, rows, sample_weight)

    def _prepare(
        self, feeds: Feeds, terms: tuple[Term, ...], targets: list[Any], rows: int | None, sample_weight: Any
    ) -> Batch:
        count, prepared = self._forward.encoder.rows(feeds), []
        for term, given in zip(terms, targets, strict=True):
            if term.call and all(head.shape is not None for head in term.heads):
                # torch will see the sizes. Finding them here could take a forward pass.
                prepared.append(
                    term.prepare(given, [(0,) * h.rank for h in term.heads], rows or count, sample_weight)
                )
                continue
            shapes = self.output_shapes(feeds, terms)
            own = [_for_rows(shapes[head.name], head.sample_axis or 0, count, rows) for head in term.heads]
            given = term.beside_tokens(given, feeds, self._model.contents.uses, rows)
            if own[0] and own[0][0] != (rows or count) and term.needs.target in ("arrays", "named"):
                given = _flattened(given, rows or count, own[0][0])
            prepared.append(term.prepare(given, own, rows or count, sample_weight))
            self._outputs.warn_if_probabilities(term, feeds)
        return Batch(feeds, terms, tuple(prepared))

    def output_shapes(self, feeds: Feeds, terms: tuple[Term, ...]) -> dict[str, Sizes]:
        return self._outputs.shapes(feeds, terms)

    def _check_labels(self, feeds: Feeds) -> None:
        for name, classes, ignored in self._labels:
            counted = feeds[name][feeds[name] != ignored]
            if isinstance(classes, int) and (wrong := counted[(counted < 0) | (counted >= classes)]).size:
                raise DataError(
                    f"The input '{name}' holds class {wrong[0]}, but the graph's loss has {classes} classes "
                    f"(0 to {classes - 1})."
                )

    def _named_heads(self, loss: Loss) -> list[Head]:
        return list(
            map(self._outputs.head, [loss.output] if isinstance(loss.output, str) else loss.output or ())
        )

    def _heads_for(self, loss: Loss) -> list[Head]:
        if loss.output is None and not self.heads:
            raise ModelError("The model has no float output for a loss to work on. See model.diagnose().")
        return self._named_heads(loss) or outputs_for(loss, list(self.heads.values()))


def _takes_whole(term: Term, target: Mapping[Any, Any]) -> bool:
    """Whether a dict is the term's own target, and not one for each output."""
    by_output = len(term.heads) == 1 and list(target) == [term.heads[0].name]
    return term.needs.target == "named" or (term.needs.target == "raw" and not by_output)


def _for_rows(shape: Sizes, axis: int, count: int, rows: int | None) -> Sizes:
    """The shape that an output has for `count` samples, for `rows` samples."""
    if rows is None or len(shape) <= axis:
        return shape
    return *shape[:axis], max(shape[axis] // count, 1) * rows, *shape[axis + 1 :]


def _flattened(given: Any, rows: int, entries: int) -> Any:
    """An output may list each sample's entries one below the other, and its target side by side."""
    if given is None or isinstance(given, Mapping | tuple):
        return given
    array = as_array(given, "The target")
    fits = array.ndim > 1 and array.shape[0] == rows and rows * array.shape[1] == entries
    return array.reshape(entries, *array.shape[2:]) if fits else array
