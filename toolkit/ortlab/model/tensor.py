"""One float tensor of a model."""

import copy
import math
import threading

import numpy as np

from ortlab.analysis.kinds import Kind
from ortlab.base.errors import ModelError
from ortlab.graph.external import External
from ortlab.graph.signature import Array, to_float32

_READING = threading.Lock()


class Tensor:
    """`stored` is the value in the file's type, or where to read it on first use."""

    def __init__(
        self,
        name: str,
        initializer: str,
        kind: Kind,
        reason: str,
        stored: Array | External,
        copies: dict[str, bool] | None = None,
        embedded: bool | None = None,
    ) -> None:
        self.name, self.initializer, self.kind, self.reason = name, initializer, kind, reason
        self.shape: tuple[int, ...] = stored.shape
        self.size = math.prod(self.shape)
        # The file's other copies of this tensor, and whether each is transposed.
        self.copies = copies or {}
        # A constant is part of the graph, where shape inference can read it, until it is unfrozen.
        self.embedded = kind == "constant" if embedded is None else embedded
        self.unread = stored if isinstance(stored, External) else None
        if not isinstance(stored, External):
            self._take(stored)

    @property
    def array(self) -> Array:
        """float32. It is changed in place, since the runtime holds its address."""
        self.read()
        return self._array

    @array.setter
    def array(self, array: Array) -> None:
        self._array = array

    @property
    def original(self) -> Array | None:
        """What the file holds, if that is not float32."""
        self.read()
        return self._original

    def in_file_type(self) -> Array:
        return self.rounded(self.array)

    def rounded(self, array: Array) -> Array:
        """A value for this tensor, in the file's type."""
        if self.original is None:
            return array
        with np.errstate(over="ignore"):
            rounded = array.astype(self.original.dtype)
        if np.any(np.isinf(rounded) & np.isfinite(array)):
            raise ModelError(
                f"'{self.name}' has grown past what the file's type, {self.original.dtype}, can hold."
            )
        # What training left alone keeps all its float64 digits.
        return np.where(array == to_float32(self.original), self.original, rounded)

    def copy(self) -> "Tensor":
        with _READING:
            twin = copy.copy(self)
        if twin.unread is None:
            twin.array = self.array.copy()
        return twin

    def read(self) -> None:
        if self.unread is not None:
            with _READING:
                if self.unread is not None:
                    self._take(self.unread.read())
                    self.unread = None

    def _take(self, stored: Array) -> None:
        self._array, self._original = to_float32(stored), None if stored.dtype == np.float32 else stored
