"""A tensor as a small image: feature maps, attention, or a heat map."""

import base64
import io
import math
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.image import imsave

from ortlab.graph.signature import Array

_MOST_TILES, _LONGEST_SIDE = 16, 256


def picture_of(array: Array, is_weight: bool, is_input: bool) -> dict[str, Any]:
    """A PNG as an address, and its caption. Nothing for what has fewer than two axes, or is no number."""
    if array.ndim < 2 or not array.size or array.dtype.kind in "OSUc" or array.size in array.shape:
        return {}
    if is_weight and array.ndim == 4 and min(array.shape[2:]) > 1:
        return _tiles(array[:, 0], "filters", "The first input channel of {}")
    if is_weight or array.ndim == 2:
        return _tiles(array.reshape(1, len(array), -1), "", "Rows from top to bottom")
    sample = array[0]
    while sample.ndim > 3:
        sample = sample[:, sample.shape[1] // 2]
    if _is_attention(sample):
        return _tiles(
            sample.reshape(-1, *sample.shape[-2:]), "heads", "Attention in {}, with a row for each query"
        )
    if sample.ndim == 2:
        return _tiles(sample[None], "", "The first sample")
    first, middle, last = sample.shape
    if last != middle and (first == middle or last <= 4 < first):
        sample = sample.transpose(2, 0, 1)  # The channels come last.
    if is_input and len(sample) == 3:
        colours = _thinned(sample).transpose(1, 2, 0)
        return _encoded((colours - colours.min()) / (np.ptp(colours) or 1), "The first sample")
    return _tiles(sample, "channels", "Feature maps of the first sample: {}")


def _is_attention(sample: Array) -> bool:
    """Whether each row is a distribution."""
    if sample.dtype.kind != "f" or min(sample.shape[-2:]) < 2:
        return False
    return bool(sample.min() >= 0 and np.allclose(sample.sum(-1, dtype=np.float32), 1, atol=1e-2))


def _thinned(tiles: Array) -> Array:
    rows, columns = (math.ceil(size / _LONGEST_SIDE) for size in tiles.shape[1:])
    values = tiles[:_MOST_TILES, ::rows, ::columns].astype(np.float64)
    return np.nan_to_num(values, posinf=0, neginf=0)


def _tiles(tiles: Array, noun: str, caption: str) -> dict[str, Any]:
    """All on one scale. With both signs, red is positive and blue negative."""
    values = _thinned(tiles)
    count, height, width = values.shape
    low, high = float(values.min()), float(values.max())
    if low < 0 < high:
        colours, scale = (
            colormaps["RdBu_r"](values / max(high, -low) / 2 + 0.5),
            "Red is positive, blue negative",
        )
    else:
        colours, scale = colormaps["viridis"]((values - low) / (high - low or 1)), "Yellow is highest"
    across, zoom = math.ceil(math.sqrt(count)), max(24 // max(height, width), 1)
    colours, gap = colours.repeat(zoom, 1).repeat(zoom, 2), 1 + max(height, width) // 32
    tall, wide = height * zoom + gap, width * zoom + gap
    sheet = np.zeros((math.ceil(count / across) * tall, across * wide, 4))
    for at, tile in enumerate(colours):
        top, left = at // across * tall, at % across * wide
        sheet[top : top + tall - gap, left : left + wide - gap] = tile
    part = (
        f"{count} of {len(tiles):,} {noun}"
        if count < len(tiles)
        else f"{count} {noun[: -1 if count == 1 else None]}"
    )
    thinned = " Some rows or columns are left out." * (values.shape[1:] != tiles.shape[1:])
    return _encoded(sheet[:-gap, :-gap], f"{caption.format(part)}. {scale}.{thinned}")


def _encoded(pixels: Array, caption: str) -> dict[str, Any]:
    file = io.BytesIO()
    imsave(file, np.ascontiguousarray(pixels), format="png", origin="upper")
    return {
        "picture": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}",
        "caption": caption,
        "aspect": min(max(pixels.shape[1] / pixels.shape[0], 0.8), 6),
    }
