"""Recognizes tensors that were computed from a formula, by patterns that training does not leave."""

import numpy as np

from ortlab.graph.signature import Array

_LARGEST_BANK = 2**24  # Elements.
_ROWS_TRIED = 24


def is_triangular_mask(array: Array) -> bool:
    if array.ndim < 2 or array.shape[-1] != array.shape[-2] or array.shape[-1] < 3:
        return False
    square = array.reshape(-1, *array.shape[-2:])[0]
    inside, outside = square[-1, 0], square[0, -1]
    if inside == outside or square[1, 0] != inside or square[2, 0] != inside or square[0, -2] != outside:
        return False
    return any(np.array_equal(square, np.where(np.tri(len(square), k=k), inside, outside)) for k in (0, -1))


def is_sinusoid_table(array: Array) -> bool:
    """Whether each column is a sine or cosine of the row number, as in rotary and fixed positions."""
    table = array.squeeze()
    while table.ndim > 2:
        table = table[0]
    if table.ndim < 2 or len(table) < 3:
        return False
    first, second, third = table[:3].astype(np.float64)
    if ((first != 0) & (first != 1)).any() or np.isin(second, (0, 1)).all() or np.abs(second).max() > 1:
        return False
    if not first.any() and np.abs(second).max() < 0.5:  # Small random numbers, after a row for padding.
        return False
    cosines = np.isclose(third, 2 * second**2 - 1, atol=2e-2)
    sines = np.isclose(third**2, 4 * second**2 * (1 - second**2), atol=2e-2)
    return bool(np.where(first == 1, cosines, sines).all())


def is_frequency_ladder(array: Array) -> bool:
    """Whether the values fall from 1 by a fixed ratio, as rotary frequencies do."""
    ladder = array.squeeze()
    if ladder.ndim != 1 or len(ladder) < 4 or ladder[0] != 1 or not (ladder > 0).all():
        return False
    ratios = ladder[1:].astype(np.float64) / ladder[:-1].astype(np.float64)
    return bool(ratios[0] < 1 and np.allclose(ratios, ratios[0], rtol=1e-2))


def is_filter_bank(rows: Array) -> bool:
    """Whether each row is a designed filter: a windowed sinusoid, a low-pass, a blur or a mel triangle.

    Such a filter is symmetric, or it has a stop band, or it is one bump among zeros. A learned one has noise
    in all three respects.
    """
    if rows.shape[1] < 9 or rows.size > _LARGEST_BANK:
        return False
    found = 0
    for at in sorted({step * (len(rows) - 1) // (_ROWS_TRIED - 1) for step in range(_ROWS_TRIED)}):
        row = rows[at].astype(np.float64)
        if not np.isfinite(row).all():
            return False
        if np.ptp(row) <= 1e-6 * np.abs(row).max() or ((row == 0) | (row == 1)).all():
            continue  # A Fourier basis has such rows, but so has a layer that is yet to learn.
        if np.abs(row).max() < 1e-9:
            continue  # The sine at the highest frequency, or a channel that died.
        if not (_is_symmetric(row) or _has_stop_band(row) or _is_bump(row)):
            return False
        found += 1
    return found > 0 and 3 * found >= min(len(rows), _ROWS_TRIED)


def _is_symmetric(row: Array) -> bool:
    """Up to sign. A periodic window is symmetric without its first entry."""
    tolerance = 1e-4 * np.abs(row).max()
    return any(
        np.count_nonzero(part) > 2 and np.abs(part - sign * part[::-1]).max() <= tolerance
        for part in (row, row[1:])
        for sign in (1, -1)
    )


def _has_stop_band(row: Array) -> bool:
    if len(row) < 32:
        return False
    spectrum = np.abs(np.fft.rfft(row))
    quiet = 1e-3 * spectrum[1:].max()
    return bool(spectrum.min() < quiet and np.quantile(spectrum, 0.3) < quiet)


def _is_bump(row: Array) -> bool:
    (places,) = np.nonzero(row)
    return len(row) >= 32 and row.min() >= 0 and np.ptp(places) + 1 == len(places) <= len(row) / 3


def is_round(array: Array) -> bool:
    """Whether the values differ and are all whole or half numbers, as grids, strides and anchors are."""
    if array.size < 6 or (array.flat[:64] * 2 % 1).any():
        return False
    return not (array * 2 % 1).any() and bool(array.min() < array.max())


def is_grid(array: Array) -> bool:
    """Whether a table of boxes or points repeats a few coordinates many times."""
    table = array.squeeze()
    if table.ndim < 2 or table.size < 64 or min(table.shape) > 4:
        return False
    return 1 < len(np.unique(table.astype(np.float32))) <= table.size / 4


def is_ramp(array: Array) -> bool:
    """Whether a vector rises in equal steps. A softmax times such a vector is an expected position."""
    steps = np.diff(array.reshape(-1).astype(np.float64)) if array.size in array.shape else np.zeros(0)
    return len(steps) > 2 and steps[0] > 0 and bool(np.allclose(steps, steps[0], rtol=1e-3))
