"""Pictures and masks that stay in their files. To a reader they look like arrays."""

import functools
import math
import os
import zlib
from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from ortlab.base.arrays import Array
from ortlab.base.errors import DataError, listing
from ortlab.data.image import decoding
from ortlab.data.image.augmenting import Augment, Box, SampleSeed
from ortlab.data.loader import row_numbers
from ortlab.data.rows import EpochSeed, Index, SampleList, checksum

if TYPE_CHECKING:
    from ortlab.data.image.preparation import ImagePreparation

IGNORED = -100  # The label that the losses leave out.
_MOST_CACHED = 2**29  # Bytes: about 3,500 pictures of 224 by 224.
VOID = 255  # The value that stands for it in most data sets' masks.


class Scaled(NamedTuple):
    """A picture at the model's size, before it is normalized, and the `box` that it was cut from."""

    pixels: Array
    box: Box


class ScaledCache:
    """Keeps pictures from the second time that they are read, so that a single epoch takes no memory."""

    def __init__(self) -> None:
        self._read: dict[int, Scaled | None] = {}
        self._room = _MOST_CACHED

    def __reduce__(self) -> tuple[Any, ...]:
        return ScaledCache, ()

    def get(self, row: int, make: Callable[[], Scaled]) -> Scaled:
        if scaled := self._read.get(row):
            return scaled
        scaled = make()
        if keep := row in self._read and self._room >= scaled.pixels.nbytes:
            self._room -= scaled.pixels.nbytes
        self._read[row] = scaled if keep else None
        return scaled


class Sample(NamedTuple):
    """A picture of a data set: either with its augmentation, or with the cache that it may be in."""

    source: Any
    augment: Augment = ()
    seed: SampleSeed = ()
    cached: Callable[[Callable[[], Scaled]], Scaled] | None = None


class Mask(NamedTuple):
    """`values` has the pixel value of each class, ascending. `size` is the width and height of the output."""

    source: Any
    values: tuple[int, ...]
    size: tuple[int, int] | None = None

    def classes(self, pixels: Array) -> Array:
        values = np.array(self.values)
        found = np.minimum(np.searchsorted(values, pixels), len(values) - 1).astype(np.int64)
        other = values[found] != pixels
        if (unknown := pixels[other & (pixels != VOID)]).size:
            raise DataError(
                f"The mask {decoding.name_of(self.source)} holds the value {value_name(unknown[0])}, but "
                f"the classes are {listing(map(value_name, self.values), 12)}."
            )
        found[other] = IGNORED
        return found


def value_name(value: Any) -> str:
    return f"#{int(value) - decoding.COLOUR:06x}" if value >= decoding.COLOUR else str(value)


class _Unread(SampleList, NDArrayOperatorsMixin):
    """An index decodes only the rows that it asks for. Whatever else an array does decodes them all."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    @abstractmethod
    def _decoded(self, items: list[Any]) -> Array: ...

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self[:], dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **named: Any) -> Any:
        if any(isinstance(each, _Unread) for each in named.get("out", ())):
            raise DataError("These pictures are still in their files. To change them, use np.array(x) first.")
        return getattr(ufunc, method)(*(x[:] if isinstance(x, _Unread) else x for x in inputs), **named)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"'{type(self).__name__}' has no attribute '{name}'.")
        if callable(getattr(np.ndarray, name)):  # Asking whether there is a method must decode nothing.
            return lambda *given, **named: getattr(self[:], name)(*given, **named)
        return getattr(self[:], name)

    def __getitem__(self, index: Any) -> Any:
        first, *rest = index if isinstance(index, tuple) and index else (index,)
        if first is None or first is Ellipsis or np.ndim(first) > 1:
            return self[:][index]
        rows = np.arange(len(self))[first]
        pixels = self._decoded([self.items[row] for row in np.ravel(rows)])
        own = 0 if not rows.ndim else slice(None) if isinstance(first, slice) else np.arange(len(rows))
        return pixels[own, *rest]

    def __iter__(self) -> Iterator[Array]:
        return (self[row] for row in range(len(self)))

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {list(self.shape)}, decoded when they are used>"

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Photos(_Unread):
    """`items` are paths or Pillow images. `augment` acts in training only, and never on an index."""

    preparation: "ImagePreparation"
    dtype = np.dtype(np.float32)

    def __init__(self, items: list[Any], preparation: "ImagePreparation", augment: Augment = ()) -> None:
        super().__init__(items)
        self.preparation, self.augment = preparation, augment
        self.shape = (len(items), *preparation.shape)
        self.cacheable, self._cache = not augment, ScaledCache()
        # A function draws from the global generators, which other code must not use meanwhile.
        self.read_ahead = not callable(augment)

    def pick(self, rows: Index, seed: EpochSeed | None = None) -> list[Any]:
        items, numbers = self.items, row_numbers(rows).tolist()
        if seed is not None and self.augment:
            return [Sample(items[row], self.augment, (*seed, row, 1)) for row in numbers]
        return [Sample(items[row], cached=functools.partial(self._cache.get, row)) for row in numbers]

    def checksum(self) -> int:
        augment = "function" if callable(self.augment) else self.augment
        return _checksum(self.items, checksum([self.preparation, augment]))

    def _decoded(self, items: list[Any]) -> Array:
        return self.preparation(items)


class Masks(_Unread):
    """The class of each pixel, cut as `cut_as` cuts the pictures."""

    dtype = np.dtype(np.int64)

    def __init__(self, items: list[Mask], cut_as: "ImagePreparation") -> None:
        super().__init__(items)
        self._cut_as = cut_as
        width, height = (items[0].size if items else None) or (cut_as.width, cut_as.height)
        self.shape = (len(items), height, width)

    def checksum(self) -> int:
        return _checksum([mask.source for mask in self.items], checksum(self.items[0].values))

    def _decoded(self, items: list[Any]) -> Array:
        return np.array(decoding.in_threads(self._cut_as.labels_of, items), np.int64).reshape(
            -1, *self.shape[1:]
        )


def _checksum(sources: list[Any], total: int) -> int:
    """A file counts by its name and size, so that a run goes on in a moved folder, and none is read."""
    for source in sources:
        if isinstance(source, decoding.HeldFile):
            total = checksum([os.path.basename(source), len(source.content)], total)
        elif isinstance(source, str | os.PathLike):
            size = os.path.getsize(source) if os.path.isfile(source) else -1
            total = checksum([os.path.basename(source), size], total)
        else:
            total = zlib.crc32(source if isinstance(source, bytes) else source.tobytes(), total)
    return total
