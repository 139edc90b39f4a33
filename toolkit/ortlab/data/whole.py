"""The inputs of a whole data set, which are converted a few rows at a time."""

import contextlib
from typing import Any

from onnx import TensorProto

from ortlab.base.arrays import renumber
from ortlab.base.errors import DataError
from ortlab.data.encoder import Encoder, Feeds
from ortlab.data.rows import Index, Rows, checksum


class WholeInputs:
    """Making it checks the shapes, and `take` the values. Arrays are read where they lie."""

    def __init__(self, encoder: Encoder, inputs: Any, learn: bool = False) -> None:
        self._encoder = encoder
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

    def _open(self, name: str, given: Any, learn: bool) -> Rows:
        encoder, what = self._encoder, f"The input '{name}'"
        given = encoder.without_frame(name, given, learn)
        if encoder.ports[name].dtype != TensorProto.STRING and not (rows := Rows(given, what)).holds_objects:
            return rows
        return Rows(encoder.converted(name, given), what)  # Objects hide their shape, and are slow to read.

    def take(self, rows: Index) -> Feeds:
        return {
            name: self._piece(name, rows) if name in self._cut else self._shared[name]
            for name in self._encoder.ports
        }

    def check(self) -> None:
        """Raises for the first bad value, so that no run meets it after hours."""
        for name, rows in self._cut.items():
            if (stored := rows.stored_values()) is not None:
                with contextlib.suppress(DataError):  # The pieces then show its row.
                    self._encoder.converted(name, stored)
                    continue
            for piece in rows.pieces():
                self._piece(name, piece)

    def checksums(self) -> list[int]:
        return [*(rows.checksum() for rows in self._cut.values()), *map(checksum, self._shared.values())]

    def _piece(self, name: str, rows: Index) -> Any:
        source = self._cut[name]
        try:
            return self._encoder.converted(name, source.take(rows))
        except DataError as error:
            renumber(error, rows, source.axis)
            raise
