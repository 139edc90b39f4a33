"""Sends a notebook's own functions and classes to other processes."""

import pickle
from typing import Any, Generic, TypeVar

import cloudpickle

T = TypeVar("T")


class Parcel(Generic[T]):
    """Pickles its content by value, once for all trials. Within this process, nothing is copied.

    Plain pickle sends only a function's name, and a spawned process has never run the notebook's cells.
    """

    def __init__(self, content: T | None, packed: bytes | None = None) -> None:
        self._content, self._packed = content, packed

    def open(self) -> T:
        """A fault in unpacking is thus a trial's error, and does not break the pool."""
        if self._content is None and self._packed is not None:
            self._content = pickle.loads(self._packed)
        assert self._content is not None
        return self._content

    def __reduce__(self) -> tuple[Any, ...]:
        if self._packed is None:
            self._packed = cloudpickle.dumps(self._content)
        return type(self), (None, self._packed)
