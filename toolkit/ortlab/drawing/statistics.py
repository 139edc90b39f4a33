"""A tensor in a few numbers and a histogram."""

from typing import Any

import numpy as np

from ortlab.graph.signature import Array

_BINS, _PARTS, _PART = 40, 64, 2**14


def statistics(array: Array) -> dict[str, Any]:
    """A large tensor is sampled. Text has none."""
    if array.dtype.kind in "OSUc":
        return {}
    flat = array.reshape(-1)
    sampled = flat.size > _PARTS * _PART
    starts = np.linspace(0, flat.size - _PART, _PARTS).astype(np.int64) if sampled else ()
    values = (np.concatenate([flat[at : at + _PART] for at in starts]) if sampled else flat).astype(
        np.float64
    )
    finite = values[np.isfinite(values)]
    notes = [f"From {values.size:,} of the values."] * sampled
    notes += [f"{values.size - finite.size:,} are not finite."] * (finite.size < values.size)
    if not finite.size:
        return {"note": " ".join(notes)}
    # Divided by the largest, so that neither the range nor a square overflows.
    peak = float(np.abs(finite).max()) or 1.0
    scaled = finite / peak
    low, high = scaled.min(), scaled.max()
    bins = (scaled - low) / (high - low) * _BINS if high > low else np.full(finite.size, _BINS // 2)
    return {
        "numbers": {
            "min": float(finite.min()),
            "max": float(finite.max()),
            "mean": float(scaled.mean()) * peak,
            "std": float(scaled.std()) * peak,
        },
        "zeros": float(np.mean(values == 0)),
        "histogram": np.bincount(np.minimum(bins.astype(np.int64), _BINS - 1), minlength=_BINS).tolist(),
        "note": " ".join(notes),
    }
