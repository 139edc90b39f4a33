"""Joins small arrays, so that one call serves many; and cuts large ones, so that threads can share them."""

from collections.abc import Iterable, Sequence

import numpy as np

from ortlab.base.arrays import Array

SMALL = 8192  # Elements.
_PIECE = 65536
_BLOCK = 16  # Zeros fill each small array up to a multiple of this, so that all are aligned alike.


def _room(array: Array) -> int:
    return -(-array.size // _BLOCK) * _BLOCK


def packed(arrays: Sequence[Array]) -> list[Array]:
    """The same values. The small arrays become views of one new buffer, and the others stay as they are."""
    buffer = np.zeros(sum(_room(array) for array in arrays if array.size <= SMALL), np.float32)
    views, at = [], 0
    for array in arrays:
        if array.size <= SMALL:
            view = buffer[at : at + array.size].reshape(array.shape)
            view[...] = array
            array, at = view, at + _room(array)
        views.append(array)
    return views


def pieces(rows: Iterable[Sequence[Array]], cut: bool = True) -> list[list[Array]]:
    """Flat views that cover `rows`, each of which has arrays of one shape. Small ones come from `packed`."""
    found: list[list[Array]] = []
    runs: list[list[list[int]]] = []  # For each column: the start and the end in its buffer.
    buffers: list[list[Array]] = []
    for row in rows:
        bases = [array.base for array in row if isinstance(array.base, np.ndarray) and array.base.ndim == 1]
        if row[0].size > SMALL or len(bases) < len(row):
            flat, length = [array.reshape(-1) for array in row], _PIECE if cut else row[0].size + 1
            found += [[each[at : at + length] for each in flat] for at in range(0, row[0].size, length)]
            continue
        starts = [(array.ctypes.data - base.ctypes.data) // 4 for array, base in zip(row, bases, strict=True)]
        follows = bool(runs) and all(
            base is last and start == span[1] and span[1] - span[0] < _PIECE
            for base, last, start, span in zip(bases, buffers[-1], starts, runs[-1], strict=True)
        )
        if not follows:
            runs.append([[start, start] for start in starts])
            buffers.append(bases)
        for span in runs[-1]:
            span[1] += _room(row[0])
    joined = zip(buffers, runs, strict=True)
    return found + [[base[a:b] for base, (a, b) in zip(bases, run, strict=True)] for bases, run in joined]


def shares(pieces: list[list[Array]], count: int) -> list[list[list[Array]]]:
    """At most `count` lists of about the same size. Neighbours stay together, for the cores' caches."""
    total, before = sum(piece[0].size for piece in pieces) + 1, 0
    found: dict[int, list[list[Array]]] = {}
    for piece in pieces:
        found.setdefault((before + piece[0].size // 2) * count // total, []).append(piece)
        before += piece[0].size
    return list(found.values()) or [[]]
