"""Makes a checked `Batch` of raw inputs and targets: `Encoder` does the inputs, and the losses the rest."""

from collections.abc import Mapping, Set
from typing import Any, NamedTuple

import numpy as np

from ortlab.base.arrays import Array
from ortlab.data import frames, labels
from ortlab.data.encoder import Feeds
from ortlab.data.items import Example, Wanted, split_pair
from ortlab.data.rows import SampleList, as_objects, is_ragged, listed_rows
from ortlab.data.whole import each_part, open_inputs
from ortlab.inference.forward import Forward
from ortlab.losses.targets import Target
from ortlab.losses.term import Term
from ortlab.model.state import ModelState
from ortlab.step.objective import Batch, Objective

_MOST_TEMPLATES = 256


class Targets(NamedTuple):
    """`distinct` has each target once, with numbers in place of names. Each term has a place in it."""

    terms: tuple[Term, ...]
    distinct: list[Any]
    places: list[int]

    def by_term(self, taken: list[Any]) -> list[Any]:
        """`taken` has some rows of each of `distinct`. A loss on pairs has no rows to take."""
        return [(taken or self.distinct)[place] for place in self.places]


class _Template(NamedTuple):
    """What the checks found for a batch of some shapes. For a small model they take as long as the step."""

    target: Target
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    revision: int
    classes: object


class BatchEncoder:
    """Where a method takes `learn`, the data is for training, and the model keeps its names."""

    def __init__(self, model: ModelState, forward: Forward, objective: Objective) -> None:
        self.objective, self.encoder, self._model = objective, forward.encoder, model
        axis = min((forward.output_axes.get(name) or 0 for name in objective.targeted), default=0)
        self.wanted = Wanted(objective.targeted, axis, objective.takes_raw_target, objective.takes_pairs)
        self._templates: dict[Any, _Template] = {}
        # The terms of a target that is one array, if the last one was such, with no names in it.
        self._plain_terms: tuple[Term, ...] | None = None

    def encode(self, inputs: Any, target: Any, learn: bool = False) -> Batch:
        """One batch, as `step` is given it."""
        return self._as_it_is(inputs, target) or self._encode(
            split_pair(inputs, target, self.encoder, self.wanted), learn
        )

    def encode_example(self, example: Example, learn: bool = False) -> Batch:
        quick = self._as_it_is(example.inputs, example.target) if example.sample_weight is None else None
        return quick or self._encode(example, learn)

    def number(self, feeds: Feeds, example: Example, rows: int, learn: bool) -> Targets:
        """Finds the target's terms, and numbers its classes. `feeds` has some of the example's `rows`."""
        objective, target = self.objective, example.target
        if self.wanted.pairs:  # Such a loss is told how many sets of inputs a batch has.
            terms = objective.terms()
            return Targets(terms, [len(example.inputs)], [0] * len(terms))
        terms = objective.terms_for(target)
        given = objective.targets_by_term(terms, target)
        keys = [(id(each), term.heads[0].name) for term, each in zip(terms, given, strict=True)]
        distinct: dict[Any, Any] = {}
        for key, term, each in zip(keys, terms, given, strict=True):
            if distinct.get(key, each) is each:  # The first classifier among the terms that share it decides.
                distinct[key] = self._without_names(feeds, terms, term, each, learn)
        if self.wanted.ragged or self.encoder.is_raw(example.inputs):
            distinct = {key: _with_objects(each, rows) for key, each in distinct.items()}
        return Targets(terms, list(distinct.values()), list(map(list(distinct).index, keys)))

    def finish(self, targets: Targets, taken: Example, checked: bool = False) -> Batch:
        """`taken` has checked inputs, and the batch's rows of each of `targets.distinct`.

        A target that was `checked` as a whole may be cast without another look.
        """
        feeds, given, weight = taken
        simple = len(targets.terms) == len(given) == 1 and type(given[0]) is np.ndarray and weight is None
        if simple and (batch := self._like_earlier(targets.terms, feeds, given[0], checked)):
            return batch
        batch = self.objective.prepare(feeds, targets.terms, targets.by_term(given), sample_weight=weight)
        if simple and self.objective.follows_shapes:
            self._remember(batch, given[0])
        return batch

    def read(self, example: Example, learn: bool) -> tuple[Targets, Example]:
        """The arguments of `finish`, for one batch."""
        encoder, (inputs, _, weight) = self.encoder, example
        if not self.wanted.pairs and not encoder.is_raw(inputs):
            feeds = encoder.clean(inputs, learn=learn)
            targets = self.number(feeds, example, encoder.rows(feeds), learn)
            return targets, Example(feeds, targets.distinct, weight)
        opened = open_inputs(encoder, inputs, learn, self.wanted.pairs)
        first = opened.take(np.zeros(encoder.only_batch or 1, int))
        targets = self.number(first, example, opened.rows, learn)
        given = [each.items if isinstance(each, SampleList) else each for each in targets.distinct]
        if len(given) == 1 and not self.wanted.pairs:
            feeds, given[0] = opened.read(slice(0, opened.rows), given[0])
        else:
            feeds = opened.take(slice(0, opened.rows))
        return targets, Example(encoder.clean(feeds), given, weight)

    def _encode(self, example: Example, learn: bool) -> Batch:
        with self.encoder.preprocessor.kept_if_valid():
            self._plain_terms = None
            targets, taken = self.read(example, learn)
            batch = self.finish(targets, taken)
        if len(taken.target) == 1 and taken.target[0] is example.target:
            self._plain_terms = targets.terms
        return batch

    def _as_it_is(self, inputs: Any, target: Any) -> Batch | None:
        terms = self._plain_terms
        if (
            terms is None
            or type(target) is not np.ndarray
            or (feeds := self.encoder.as_they_are(inputs)) is None
        ):
            return None
        return self._like_earlier(terms, feeds, target, checked=False)

    def _like_earlier(
        self, terms: tuple[Term, ...], feeds: Feeds, target: Array, checked: bool
    ) -> Batch | None:
        """None for anything that is not plainly like an earlier batch, and valid."""
        known = self._templates.get(_layout(terms, feeds, target))
        if known is None:
            return None
        prepared, dtype, shape, revision, classes = known
        if revision != self._model.revision or classes is not self.encoder.preprocessor.classes:
            return None
        if target.dtype != dtype or not target.flags.carray:
            if not checked:
                return None
            target = target.astype(dtype, order="C")
        if target.shape != shape:
            target = target.reshape(shape)
        if not prepared.admits(target):  # type: ignore[misc]
            return None
        return Batch(feeds, terms, (Target((target,), prepared.form, prepared.denominator),))

    def _remember(self, batch: Batch, given: Array) -> None:
        (target,) = batch.targets
        if not target.admits or len(target.arrays) != 1 or given.dtype.kind not in "biuf":
            return
        (array,) = target.arrays
        if array.size != given.size or not np.array_equal(array.ravel(), given.astype(array.dtype).ravel()):
            return
        if len(self._templates) >= _MOST_TEMPLATES:
            self._templates = {}
        self._templates[_layout(batch.terms, batch.feeds, given)] = _Template(
            target._replace(arrays=()),
            array.dtype,
            array.shape,
            self._model.revision,
            self.encoder.preprocessor.classes,
        )

    def _without_names(
        self, feeds: Feeds, terms: tuple[Term, ...], term: Term, given: Any, learn: bool
    ) -> Any:
        head, record = term.heads[0], self.encoder.preprocessor
        if frames.is_frame(given):
            given = frames.aligned(given, head.name, record, learn)
            if given.shape[1] > 1:
                float32 = np.dtype(np.float32)
                return frames.frame_values(given, float32, record, learn=False, finite=True, allow_nan=False)
        numerals = labels.has_numeral_classes(record, head.name)
        if type(given) is np.ndarray and given.dtype.kind in "fiub" and not numerals:
            return given
        if given is None or isinstance(given, SampleList | Mapping) or head.classes is not None:
            return given
        if self.objective.class_count(term, feeds, 1) is None:
            return given
        if (rows := listed_rows(given)) is not None:
            return self._without_listed_names(feeds, terms, term, given, rows, learn)
        return self._class_numbers(feeds, term, given, learn)

    def _without_listed_names(
        self, feeds: Feeds, terms: tuple[Term, ...], term: Term, given: Any, rows: list[Any], learn: bool
    ) -> Any:
        """Names in each row are its several labels, or the tags of its words."""
        name, record = term.heads[0].name, self.encoder.preprocessor
        if not isinstance(next((each for row in rows for each in _entries(row)), ""), str):
            return given
        shape, ragged = self.objective.output_shapes(feeds, terms)[name], is_ragged(rows)
        several = record.target is not None and record.target.kind == "labels"
        if len(shape) == 2 and (ragged or several or len(rows[0]) not in (1, shape[1])):
            return labels.multi_hot(list(map(_entries, rows)), name, shape[1], record, learn)
        if not ragged:
            return self._class_numbers(feeds, term, list(map(list, rows)), learn)
        flat = self._class_numbers(feeds, term, [[each for row in rows for each in _entries(row)]], learn)[0]
        return [part.tolist() for part in np.split(flat, np.cumsum(list(map(len, rows)))[:-1])]

    def _class_numbers(self, feeds: Feeds, term: Term, given: Any, learn: bool) -> Any:
        name, record = term.heads[0].name, self.encoder.preprocessor
        if (names := labels.as_names(given, record, name)) is None:
            return given
        count = self.objective.class_count(term, feeds, names.ndim) or 0
        return labels.class_numbers(names, frames.stated_categories(given), name, count, record, learn)


def _entries(row: Any) -> list[Any]:
    return list(row) if isinstance(row, list | tuple | Set) or np.ndim(row) else [row]


def _with_objects(target: Any, rows: int) -> Any:
    """Rows of unequal shapes become an array of objects, which can be cut into batches as any other."""

    def column(part: Any) -> Any:
        listed = listed_rows(part)
        return as_objects(listed) if listed and is_ragged(listed) else part

    return each_part(column, target, rows)


def _layout(terms: tuple[Term, ...], feeds: Feeds, target: Array) -> Any:
    return terms, target.dtype, target.shape, *[getattr(array, "shape", None) for array in feeds.values()]
