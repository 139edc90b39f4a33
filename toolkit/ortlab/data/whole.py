"""A data set that is given whole, as arrays or raw samples, and is converted a few rows at a time."""

import contextlib
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import TensorProto

from ortlab.base.arrays import Array, renumber
from ortlab.base.errors import DataError
from ortlab.data.encoder import Encoder, Feeds
from ortlab.data.items import Example
from ortlab.data.loader import Indexed
from ortlab.data.preprocessor import Preparation
from ortlab.data.rows import EpochSeed, Index, Rows, SampleList, checksum


class Inputs(ABC):
    """`stored_size` counts the values that a checksum reads."""

    rows: int
    stored_size: int
    read_ahead = False
    cacheable = False  # Whether a sample's arrays are the same in every batch and epoch.

    @abstractmethod
    def read(self, rows: Index, target: Any = None, seed: EpochSeed | None = None) -> tuple[Feeds, Any]:
        """The checked inputs of `rows`, and their `target`, which raw samples may have to align."""

    @abstractmethod
    def checksums(self) -> list[int]: ...

    def take(self, rows: Index) -> Feeds:
        return self.read(rows)[0]

    def lengths(self, rows: Array) -> Array | None:
        """In characters, if the samples are texts."""
        return None

    def check(self) -> None:  # noqa: B027
        """Raises for the first bad value, so that no run meets it after hours."""


def open_inputs(encoder: Encoder, inputs: Any, learn: bool = False, pairs: bool = False) -> Inputs:
    """With `pairs`, `inputs` is a tuple of sets of inputs, and a batch has their rows one below the other."""
    columns = inputs if pairs else (inputs,)
    opened: list[Any]
    if all(map(encoder.is_raw, columns)) and (preparation := encoder.preparation_for(columns[0], learn)):
        samples = map(preparation.samples, columns)
        opened = [each if isinstance(each, SampleList) else SampleList(each) for each in samples]
        _check_lengths(list(map(len, opened)))
        return RawInputs(encoder, preparation, opened)
    opened = [ArrayInputs(encoder, column, learn) for column in columns]
    _check_lengths([each.rows for each in opened])
    return StackedInputs(encoder, opened) if pairs else opened[0]


class ArrayInputs(Inputs):
    """Making it checks the shapes. Values are checked as they are read, until `check` has seen them all."""

    cacheable = True

    def __init__(self, encoder: Encoder, inputs: Any, learn: bool = False) -> None:
        self._encoder = encoder
        self._convert: Callable[[str, Array], Array] = encoder.converted
        self._cut: dict[str, Rows] = {}
        self._shared: Feeds = {}  # The inputs without samples.
        for name, given in encoder.by_name(inputs).items():
            if name in encoder.axes and (rows := self._open(name, given, learn)).shape:
                encoder.check_shape(name, rows.shape, any_length=True)
                self._cut[name], rows.axis = rows, encoder.axes[name]
            else:
                self._shared[name] = encoder.clean_one(name, given, False, learn)
        shapes = dict.fromkeys(encoder.axes, ()) | {name: rows.shape for name, rows in self._cut.items()}
        encoder.check_lengths(shapes, any_length=True)
        self.rows = next((rows.count for rows in self._cut.values()), 1)
        self.stored_size = sum(rows.stored_size for rows in self._cut.values())

    def read(self, rows: Index, target: Any = None, seed: EpochSeed | None = None) -> tuple[Feeds, Any]:
        cut, ports = self._cut, self._encoder.ports
        return {
            name: self._piece(name, rows) if name in cut else self._shared[name] for name in ports
        }, target

    def check(self) -> None:
        for name, rows in self._cut.items():
            if (stored := rows.stored_values()) is not None:
                with contextlib.suppress(DataError):  # The pieces then show its row.
                    self._encoder.converted(name, stored)
                    continue
            for piece in rows.pieces():
                self._piece(name, piece)
        self._convert = self._encoder.cast

    def checksums(self) -> list[int]:
        return [*(rows.checksum() for rows in self._cut.values()), *map(checksum, self._shared.values())]

    def _open(self, name: str, given: Any, learn: bool) -> Rows:
        encoder, what = self._encoder, f"The input '{name}'"
        given = encoder.without_frame(name, given, learn)
        if encoder.ports[name].dtype != TensorProto.STRING and not (rows := Rows(given, what)).holds_objects:
            return rows
        return Rows(encoder.converted(name, given), what)  # Objects hide their shape, and are slow to read.

    def _piece(self, name: str, rows: Index) -> Any:
        source = self._cut[name]
        try:
            return self._convert(name, source.take(rows))
        except DataError as error:
            renumber(error, rows, source.axis)
            raise


class RawInputs(Inputs):
    """Texts or pictures, which stay as they are until a batch is taken."""

    def __init__(self, encoder: Encoder, preparation: Preparation, columns: list[SampleList]) -> None:
        self._encoder, self._preparation, self._columns = encoder, preparation, columns
        self.rows = self.stored_size = len(columns[0])
        if not self.rows:
            raise DataError("The data is empty: it has no samples.")
        self.read_ahead = all(column.read_ahead for column in columns)
        self.cacheable = len(columns) == 1 and columns[0].cacheable

    def read(self, rows: Index, target: Any = None, seed: EpochSeed | None = None) -> tuple[Feeds, Any]:
        samples = [sample for column in self._columns for sample in column.pick(rows, seed)]
        given = list(target) if getattr(target, "dtype", None) == np.dtype(object) else target
        inputs, aligned = self._preparation.with_target(samples, given)
        target = target if aligned is given else aligned
        return self._encoder.clean(inputs, any_length=True), target

    def lengths(self, rows: Array) -> Array | None:
        if self._preparation.kind != "text":
            return None
        # A sample is a string, a pair of them or a list of words.
        found = [[len("".join(sample)) for sample in column.pick(rows)] for column in self._columns]
        return np.array(found).sum(0)

    def checksums(self) -> list[int]:
        return [column.checksum() for column in self._columns]


class StackedInputs(Inputs):
    """Queries, passages and negatives as arrays. Token ids are padded to the longest of them."""

    def __init__(self, encoder: Encoder, columns: list[ArrayInputs]) -> None:
        self._encoder, self._columns = encoder, columns
        self.rows, self.stored_size = columns[0].rows, sum(column.stored_size for column in columns)

    def read(self, rows: Index, target: Any = None, seed: EpochSeed | None = None) -> tuple[Feeds, Any]:
        parts = [column.take(rows) for column in self._columns]
        stacked = {name: self._stack(name, [part[name] for part in parts]) for name in self._encoder.axes}
        return parts[0] | stacked, target

    def check(self) -> None:
        for column in self._columns:
            column.check()

    def checksums(self) -> list[int]:
        return [each for column in self._columns for each in column.checksums()]

    def _stack(self, name: str, arrays: list[Array]) -> Array:
        axis = self._encoder.axes[name]
        if "attention_mask" in self._encoder.ports and axis == 0 and arrays[0].ndim == 2:
            longest = max(array.shape[1] for array in arrays)
            arrays = [np.pad(array, [(0, 0), (0, longest - array.shape[1])]) for array in arrays]
        if other := next((array.shape for array in arrays if array.shape != arrays[0].shape), None):
            raise DataError(
                f"The input '{name}' has shape {list(arrays[0].shape)} for the queries, and {list(other)} "
                "for the passages. They run as one batch, so pad or resize them to one shape."
            )
        return np.concatenate(arrays, axis)


class WholeData(Indexed):
    """Each of `targets` is a `Rows`, a `SampleList`, a tuple or dict of those, or None."""

    def __init__(self, inputs: Inputs, targets: list[Any], sample_weight: Rows | None = None) -> None:
        self.inputs, self.targets, self.sample_weight = inputs, targets, sample_weight
        self.read_ahead = inputs.read_ahead

    def __len__(self) -> int:
        return self.inputs.rows

    def take(self, rows: Index, seed: EpochSeed | None = None) -> Example:
        """Checked inputs, with a list of raw targets."""
        targets, weight = self.targets_of(rows), self.weights_of(rows)
        if len(targets) != 1:
            return Example(self.inputs.read(rows, None, seed)[0], targets, weight)
        feeds, target = self.inputs.read(rows, targets[0], seed)
        return Example(feeds, [target], weight)

    def lengths(self, rows: Array) -> Array | None:
        return self.inputs.lengths(rows)

    def weights_of(self, rows: Index) -> Array | None:
        return None if self.sample_weight is None else self.sample_weight.take(rows)

    def targets_of(self, rows: Index) -> list[Any]:
        return [
            each.take(rows) if type(each) is Rows else each_part(functools.partial(_taken, rows), each)
            for each in self.targets
        ]


def _taken(rows: Index, part: Rows | SampleList) -> Any:
    return part.pick(rows) if isinstance(part, SampleList) else part.take(rows)


def each_part(function: Callable[[Any], Any], target: Any, rows: int | None = None) -> Any:
    """Maps a target, or its parts if it is a dict or a tuple of columns. Lists of `rows` items are such."""

    def is_column(part: Any) -> bool:
        listed = isinstance(part, list) and len(part) == rows
        return listed or isinstance(part, SampleList) or bool(getattr(part, "shape", None))

    if isinstance(target, Mapping):
        return {name: function(part) for name, part in target.items()}
    if isinstance(target, tuple) and all(map(is_column, target)):
        return tuple(map(function, target))
    return None if target is None else function(target)


def _check_lengths(lengths: Sequence[int]) -> None:
    if len(set(lengths)) > 1:
        raise DataError(f"Each query needs its passage, but the data's parts have {list(lengths)} rows.")
