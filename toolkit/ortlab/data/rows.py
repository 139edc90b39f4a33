"""Reads a few rows at a time, from raw samples or from an array that may be larger than memory."""

import math
import zlib
from collections.abc import Iterator, Mapping, Set
from typing import TYPE_CHECKING, Any

import numpy as np

from ortlab.base.arrays import Array, as_array

if TYPE_CHECKING:
    from ortlab.data.preprocessor import Preparation

PIECE = 2**20  # Elements that are converted and checked at a time.
Index = slice | Array
EpochSeed = tuple[int, int]  # A session's seed, and the number of an epoch.


class Rows:
    """A NumPy array or memory map, a SciPy or torch sparse matrix, or an HDF5, Zarr or Dask array.

    Each sample has `width` adjacent entries along `axis`.
    """

    def __init__(self, given: Any, what: str) -> None:
        self.axis, self.width, self._what = 0, 1, what
        self._sparse, self._tensor = hasattr(given, "tocsr"), getattr(given, "is_sparse", False) is True
        if self._sparse:
            given = given.tocsr()
        elif not self._tensor and not (hasattr(given, "chunks") and hasattr(given, "shape")):
            given = as_array(given, what)
        self._array = given
        # `take` is quicker than an index, but would first copy an array of any other layout.
        self._in_order = type(given) is np.ndarray and given.flags.c_contiguous and given.flags.aligned
        self.shape: tuple[int, ...] = tuple(given.shape)
        self.stored_size: int = given.nnz if self._sparse else math.prod(self.shape)

    @property
    def count(self) -> int:
        return self.shape[self.axis] // self.width

    @property
    def holds_objects(self) -> bool:
        return bool(self._array.dtype == object)

    def take(self, rows: Index) -> Array:
        """Dense, but in the array's own type."""
        array = self._array
        if self.width > 1:
            rows = entries(rows, self.width)
        if self._in_order and type(rows) is np.ndarray:
            taken: Array = array.take(rows, self.axis)
            return taken
        before = (slice(None),) * self.axis
        if type(array) is np.ndarray:
            index: Any = (*before, rows)
            return np.asarray(array[index])
        if self._tensor:
            import torch

            index = (
                torch.arange(self.shape[self.axis])[rows] if isinstance(rows, slice) else torch.tensor(rows)
            )
            return as_array(array.index_select(self.axis, index), self._what)
        if self._sparse or isinstance(rows, slice):
            return as_array(array[*before, rows], self._what)
        ascending, order = np.unique(rows, return_inverse=True)  # HDF5 reads in no other order.
        return as_array(array[*before, ascending], self._what).take(order, self.axis)

    def pieces(self) -> Iterator[slice]:
        step = max(PIECE * self.count // max(math.prod(self.shape), 1), 1)
        return (slice(at, min(at + step, self.count)) for at in range(0, self.count, step))

    def stored_values(self) -> Array | None:
        """Those of a sparse matrix, which can be checked without making any row dense."""
        return self._array.data if self._sparse else None

    def checksum(self) -> int:
        array, total = self._array, zlib.crc32(repr(self.shape).encode())
        parts = (array.data, array.indices, array.indptr) if self._sparse else map(self.take, self.pieces())
        for part in parts:
            total = checksum(part, total)
        return total


class SampleList:
    """Raw samples, such as texts or the paths of pictures."""

    preparation: "Preparation | None" = None  # One of their own, which goes before the model's.
    read_ahead = False  # Whether preparing them is slow, and may run in another thread.
    cacheable = False  # Whether a sample's arrays are the same in every batch and epoch.

    def __init__(self, items: list[Any]) -> None:
        self.items = items

    def __len__(self) -> int:
        return len(self.items)

    def pick(self, rows: Index, seed: EpochSeed | None = None) -> list[Any]:
        """A `seed` is given in training, where samples may be augmented."""
        return self.items[rows] if isinstance(rows, slice) else [self.items[row] for row in rows.tolist()]

    def checksum(self) -> int:
        return checksum(self.items)


def listed_rows(given: Any) -> list[Any] | None:
    """The rows of a list or a column of objects, if each is a collection itself."""
    if not isinstance(given, list | tuple):
        nested = str(getattr(given, "dtype", "")).lower().startswith(("object", "list", "large_list"))
        if not (nested and len(given.shape) == 1) and not hasattr(given, "column_name"):
            return None
    first = next(iter(given), 0)
    return list(given) if isinstance(first, list | tuple | Set | Mapping) or np.ndim(first) else None


def is_ragged(rows: list[Any]) -> bool:
    """Whether the rows make no array of one shape."""
    if isinstance(rows[0], Set | Mapping):
        return True
    try:
        return len({tuple(row.shape) if hasattr(row, "shape") else np.shape(row) for row in rows}) > 1
    except ValueError:  # A row is ragged itself.
        return True


def as_objects(rows: list[Any]) -> Array:
    """One entry for each row, also where the rows happen to be equally long."""
    return np.fromiter(rows, object, len(rows))


def entries(rows: Index, width: int) -> Index:
    """The places of samples that have `width` adjacent entries each."""
    if isinstance(rows, slice):
        return slice((rows.start or 0) * width, rows.stop * width)
    return np.ravel(rows[:, None] * width + np.arange(width))


def checksum(array: Any, total: int = 0) -> int:
    if isinstance(array, np.ndarray) and array.dtype.hasobject and not isinstance(next(array.flat, ""), str):
        return _nested_checksum(array.tolist(), total)
    if not isinstance(array, np.ndarray) or array.dtype.hasobject:
        return zlib.crc32(ascii(array.tolist() if isinstance(array, np.ndarray) else array).encode(), total)
    return zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data, total)


def _nested_checksum(part: Any, total: int) -> int:
    """Of a ragged target. The text of a long array leaves most of it out."""
    if hasattr(part, "shape"):
        return checksum(as_array(part, "The target"), total)
    if not isinstance(part, Mapping | list | tuple):
        return checksum(part, total)
    for each in part.values() if isinstance(part, Mapping) else part:
        total = _nested_checksum(each, total)
    return checksum(len(part), total)
