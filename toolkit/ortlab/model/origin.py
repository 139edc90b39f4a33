"""Which file a model came from, for as long as it still equals that file."""

import weakref
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ortlab.base import files
from ortlab.model.state import ModelState
from ortlab.model.tensor import Tensor


class Origin:
    """A file, and the arguments that opened it. `source` may be its folder, or its address on the Hub."""

    def __init__(self, path: files.PathLike, options: dict[str, Any], source: str | None = None) -> None:
        self.path, self.options, self.touched = files.as_path(path).absolute(), options, False
        self.source = source or str(self.path)
        self._stamp = _stamp(self.path)

    def before_change(self, tensors: Collection[Tensor]) -> None:
        self.touched = True

    def is_intact(self) -> bool:
        """Whether the file is still the one that was opened."""
        return self._stamp is not None and _stamp(self.path) == self._stamp


_ORIGINS = weakref.WeakKeyDictionary[object, Origin]()


def remember(model: ModelState, path: Path, source: str, **options: Any) -> None:
    given = {key: each for key, each in options.items() if each is not None and each is not False}
    origin = _ORIGINS[model] = Origin(path, given, source)
    model.watch(origin)


def origin_of(model: ModelState) -> Origin | None:
    """None for a model that came from memory, or that has changed since."""
    origin = _ORIGINS.get(model)
    return origin if origin and not origin.touched and not model.operations else None


def _stamp(path: Path) -> tuple[int, int] | None:
    return (path.stat().st_mtime_ns, path.stat().st_size) if path.is_file() else None


def first_origin_of(model: ModelState) -> Origin | None:
    """Where the model was opened from, whatever has changed since."""
    return _ORIGINS.get(model)
