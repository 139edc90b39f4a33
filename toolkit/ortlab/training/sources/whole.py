"""Checked batches from data that is given whole."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ortlab.base.arrays import renumber
from ortlab.base.errors import DataError
from ortlab.data.encoder import Feeds
from ortlab.data.frames import trained_order
from ortlab.data.items import split_item, split_pair
from ortlab.data.loader import Loader, RawBatch, Share, row_numbers
from ortlab.data.rows import EpochSeed, Rows, SampleList
from ortlab.data.whole import RawInputs, WholeData, each_part, open_inputs
from ortlab.losses.term import Term
from ortlab.step.feature_cache import Reuse
from ortlab.step.objective import Batch
from ortlab.training.sources.base import Consumer, Source

_CACHED_TOGETHER = 16
_LARGE = 2**26  # Elements. The checksum of more than these would keep an interrupt waiting.


class WholeSource(Source):
    """A tuple `(inputs, target)` of whole arrays or raw samples, checked once before the first step.

    Each batch is converted when it is taken, so the arrays are never copied, and a change to them counts.
    """

    rows: int
    example: Feeds
    _reuse: Reuse | None

    def __init__(
        self,
        trainer: Consumer,
        data: tuple[Any, ...],
        batch_size: int,
        shuffle: bool,
        learn: bool,
        share: Share,
    ) -> None:
        super().__init__(trainer, learn)
        if len(data) not in (1, 2) and not self._encoder.wanted.pairs:
            raise DataError(
                f"Data is a tuple (inputs, target), but this one has {len(data)} items. Nest several "
                "inputs: ((a, b), y). For weights, pass a dict with 'labels' and 'sample_weight'."
            )
        self._given, self._size = data, self._batch_size(batch_size)
        self._checksums: list[int] | None = None
        self._epoch_seed: EpochSeed | None = None
        self._open()
        fixed = bool(self._encoder.encoder.only_batch)
        self.loader = Loader(self._data, self._size, shuffle=bool(shuffle), full_only=fixed, share=share)
        self._data.inputs.check()
        self._check_targets()
        self._checked, self._read_from = True, self._data
        if learn and self._data.inputs.stored_size > _LARGE:
            self.identity(0)

    def raw_epoch(self, number: int, skip: int = 0) -> Iterator[RawBatch | None]:
        self._read_from, self._epoch_seed = self._data, (self._trainer.seed, number)
        return self.loader.epoch(*self._epoch_seed, skip)

    def whole(self) -> Iterator[tuple[Batch, int]]:
        self._read_from, self._epoch_seed = self._data, None
        return ((self.encode(raw), raw.repeats) for raw in self.loader.whole())

    def encode(self, raw: RawBatch) -> Batch:
        rows: Any = raw.rows
        if self._trainer.objective is not self._encoder.objective:
            self.refresh()
        taken = raw.content if self._read_from is self._data else self._data.take(rows, self._epoch_seed)
        try:
            batch = self._encoder.finish(self._targets, taken, self._checked)
        except DataError as error:
            renumber(error, rows, self._target_axis)
            raise
        if self._encoder.wanted.pairs:  # Its rows are not those of the data.
            return batch
        return Batch(batch.feeds, batch.terms, batch.targets, self._reuse, row_numbers(rows))

    def refresh(self) -> None:
        """Copies frames and lists again. What a callback may change is checked by batch from now on."""
        if self._trainer.objective is not self._encoder.objective:
            super().refresh()
        self._checked = False
        self._open()
        self.loader.data = self._data

    def identity(self, batches: int) -> list[Any]:
        if self._checksums is None:
            self._checksums = [*self._data.inputs.checksums(), *(part.checksum() for part in self._parts)]
        return [self.rows, self._size, self.loader.shuffle, *self._checksums]

    def resumes(self, identity: list[Any], epoch: int, batches: int) -> bool:
        if identity[:3] != [self.rows, self._size, self.loader.shuffle]:
            return False
        # Older session files have no checksums, or that of the target again for each loss.
        stored, own = (list(dict.fromkeys(each[3:])) for each in (identity, self.identity(batches)))
        return not stored or stored == own

    def allow_reuse(self, budget: int) -> None:
        """Cache the frozen backbone's features for each sample, in up to `budget` bytes."""
        encoder, feeds, inputs = self._encoder.encoder, self.example, self._data.inputs
        numeric = all(
            encoder.axes.get(name) == 0 and feeds[name].ndim and feeds[name].dtype != object for name in feeds
        )
        fits = numeric and inputs.cacheable and self.rows > 3 and not encoder.only_batch
        if budget and fits and self._reuse is None:
            shapes = tuple((name, (None, *array.shape[1:])) for name, array in feeds.items())
            trial = inputs.take(np.linspace(0, self.rows - 1, 4).astype(int))
            self._reuse = Reuse(shapes, budget, trial, min(self._size, _CACHED_TOGETHER))

    def _open(self) -> None:
        batches, data = self._encoder, self._given
        encoder, wanted = batches.encoder, batches.wanted
        if wanted.pairs:
            given = split_item(data[0] if len(data) == 1 else data, encoder, wanted, "the data")
        else:
            given = split_pair(data[0], data[1] if len(data) == 2 else None, encoder, wanted)
        inputs = open_inputs(encoder, self._aligned(given.inputs), self._learn, wanted.pairs)
        few = min(self._size, inputs.rows, 2 if isinstance(inputs, RawInputs) else self._size)
        example = inputs.take(np.arange(encoder.only_batch or few) % inputs.rows)
        targets, parts = batches.number(example, given, inputs.rows, self._learn), list[Rows | SampleList]()

        def opened(part: Any, term: Term) -> Rows | SampleList:
            parts.append(self._open_target(part, term, targets.terms, example, inputs.rows))
            return parts[-1]

        terms = [targets.terms[targets.places.index(at)] for at in range(len(targets.distinct))]
        columns = [
            each_part(lambda part, term=term: opened(part, term), target, inputs.rows)  # type: ignore[misc]
            for term, target in zip(terms, targets.distinct, strict=True)
            if not wanted.pairs
        ]
        weights = None if given.sample_weight is None else _open_weights(given.sample_weight, inputs.rows)
        self._target_axis = next((part.axis for part in parts if isinstance(part, Rows)), 0)
        self._parts = parts if weights is None else [*parts, weights]
        self.rows, self.example, self._targets = inputs.rows, example, targets
        self._data = WholeData(inputs, columns, weights)
        self._reuse = None
        if inputs.stored_size <= _LARGE:
            self._checksums = None

    def _aligned(self, inputs: Any) -> Any:
        """`read_data` gives a table as an array, and the names of its columns beside it."""
        encoder = self._encoder.encoder
        names, ports = getattr(self._given, "columns", None), list(encoder.ports)
        if (
            not names
            or len(ports) != 1
            or type(inputs) is not np.ndarray
            or inputs.shape[1:] != (len(names),)
        ):
            return inputs
        places = trained_order(list(names), ports[0], encoder.preprocessor, self._learn)
        return inputs if places is None else inputs[:, places]

    def _open_target(
        self, given: Any, term: Term, terms: tuple[Term, ...], example: Feeds, rows: int
    ) -> Rows | SampleList:
        """A target's samples lie where its output's do, or one axis earlier if it lacks the class axis."""
        if isinstance(given, SampleList) and len(given) == rows:
            return given
        part, name = Rows(given, "The target"), term.heads[0].name
        axis = self._trainer.forward.output_axes.get(name)
        if not axis and part.shape[:1] == (rows,):
            return part
        output = self._encoder.objective.output_shapes(example, terms)[name]
        axis = axis if axis is not None and axis < len(output) else None
        width = 1 if axis is None else max(output[axis] // self._encoder.encoder.rows(example), 1)
        axis = axis or 0
        places = [axis] if len(part.shape) == len(output) or not axis else [axis, axis - 1]
        if self._encoder.wanted.ragged:  # A function may take its target in any form.
            places = [axis, 0] if len(part.shape) == len(output) else [0, axis]
        for at in places:
            if part.shape[at : at + 1] in ((rows,), (rows * width,)):
                part.axis, part.width = at, part.shape[at] // rows
                return part
        found = f"{part.shape[axis]} rows" if len(part.shape) > axis else f"shape {list(part.shape)}"
        hint = f" The samples of '{name}' lie along axis {axis}." if axis else ""
        raise DataError(
            f"The inputs and the target have unequal lengths: the inputs have {rows} rows, and the "
            f"target has {found}.{hint}"
        )

    def _check_targets(self) -> None:
        """Also lets a loss that balances classes count them."""
        data, targets, objective = self._data, self._targets, self._encoder.objective
        # A target that is aligned to raw samples, as tags or masks are, takes its shape from each batch.
        by_batch = self._encoder.wanted.pairs or (
            isinstance(data.inputs, RawInputs)
            and not all(
                isinstance(part, Rows) and part.shape[1:] == () and not part.holds_objects
                for part in self._parts
            )
        )
        arrays = [part for part in self._parts if isinstance(part, Rows)]
        largest = max(arrays, key=lambda part: part.stored_size, default=None)
        pieces = list(largest.pieces()) if largest and not by_batch else [slice(0, self.rows)]
        if self._learn and objective.needs_class_counts:
            if by_batch:
                found = (raw.content.target for raw in Loader(data, self._size).whole())
            else:
                found = (data.targets_of(rows) for rows in pieces)
            objective.adapt(targets.terms, map(targets.by_term, found))
        if by_batch:
            self._encoder.finish(
                targets, data.take(np.arange(self._encoder.encoder.only_batch or 2) % self.rows)
            )
            return
        for rows in pieces:
            given, weight = targets.by_term(data.targets_of(rows)), data.weights_of(rows)
            try:
                objective.prepare(self.example, targets.terms, given, rows.stop - rows.start, weight)
            except DataError as error:
                renumber(error, rows, self._target_axis)
                raise


def _open_weights(given: Any, rows: int) -> Rows:
    weights = Rows(given, "sample_weight")
    if weights.shape[:1] != (rows,):
        raise DataError(f"sample_weight has shape {list(weights.shape)}, but the data has {rows} rows.")
    return weights
