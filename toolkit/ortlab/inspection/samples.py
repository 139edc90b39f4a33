"""One sample's inputs as something to look at: a small image, a text, or a row of numbers."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ortlab.base.tables import shown
from ortlab.data.preprocessor import Preparation
from ortlab.data.text.preparation import TextPreparation
from ortlab.graph.signature import Array

_MOST_SIDE, _MOST_VALUES = 96, 16
_FLAT_IMAGES = (64, 784, 1024)  # The digits, MNIST and grey CIFAR.

# For the classes from 1 on. Class 0 is the background, and stays clear.
_MASK_COLOURS = np.array(
    [
        [230, 60, 50],
        [40, 130, 240],
        [250, 200, 30],
        [50, 190, 90],
        [190, 80, 220],
        [30, 210, 210],
        [250, 130, 30],
    ]
)
_GAP = 2  # Pixels between two pictures.


class Sample(NamedTuple):
    """`pixels` are bytes by row, column and colour. Without them, `text` shows the sample."""

    pixels: Array | None
    text: str


def depict(
    inputs: Mapping[str, Array], columns: Sequence[str] | None = None, preparation: Preparation | None = None
) -> Sample:
    """`inputs` have no sample axis. `columns` names the values of a table's row."""
    if isinstance(preparation, TextPreparation) and "input_ids" in inputs:
        ids = inputs["input_ids"]
        ids = (
            ids[inputs["attention_mask"] != 0]
            if np.shape(inputs.get("attention_mask", ())) == ids.shape
            else ids
        )
        return Sample(None, shown(preparation.uncut.decode(ids.tolist()), 400))
    for array in inputs.values():
        if len(inputs) == 1 or array.ndim > 1:
            named = columns is not None and len(columns) == array.size and array.size not in _FLAT_IMAGES
            if not named and (image := _as_image(array)) is not None:
                return Sample(_thumbnail(image), "")
    if len(inputs) > 1:
        parts = [f"{name} {_row(array, None)}" for name, array in inputs.items()]
        return Sample(None, shown(" · ".join(parts[:_MOST_VALUES]), 400))
    return Sample(None, shown(_row(next(iter(inputs.values())), columns), 400))


def with_masks(sample: Sample, true: Array, predicted: Array) -> Sample:
    """The picture twice, side by side: under its true mask, and under the predicted one."""
    assert sample.pixels is not None
    left, right = (_under(mask, sample.pixels) for mask in (true, predicted))
    return Sample(np.concatenate([left, np.full((len(left), _GAP, 3), 255, np.uint8), right], 1), "")


def _under(mask: Array, pixels: Array) -> Array:
    """The mask may have another size than the picture. What is ignored shows darker."""
    places = (
        (2 * np.arange(new) + 1) * old // (2 * new)
        for new, old in zip(pixels.shape, mask.shape, strict=False)
    )
    mask = mask[np.ix_(*places)].astype(np.int64)
    colours = np.where(mask[..., None] > 0, _MASK_COLOURS[(mask - 1) % len(_MASK_COLOURS)], 0)
    return np.where(mask[..., None] == 0, pixels, 0.45 * pixels + 0.55 * colours).astype(np.uint8)


def _as_image(array: Array) -> Array | None:
    if array.dtype.kind != "f" and array.dtype != np.uint8:
        return None
    if array.ndim == 1 and array.size in _FLAT_IMAGES and array.min() >= 0:
        array = array.reshape(math.isqrt(array.size), -1)
    if array.ndim == 2:
        array = array[..., None]
    elif array.ndim == 3 and array.shape[0] in (1, 3, 4):
        array = np.moveaxis(array, 0, -1)
    fits = array.ndim == 3 and array.shape[2] in (1, 3, 4) and min(array.shape[:2]) >= 4
    return array[..., :3] if fits else None


def _thumbnail(image: Array) -> Array:
    """Stretched to the full range, since the normalizing is not known here."""
    every = -(-max(image.shape[:2]) // _MOST_SIDE)
    image = np.nan_to_num(image[::every, ::every].astype(np.float64), posinf=0, neginf=0)
    scaled = (image - image.min()) / (np.ptp(image) or 1)
    return np.broadcast_to(np.round(255 * scaled).astype(np.uint8), (*image.shape[:2], 3))


def _row(array: Array, columns: Sequence[str] | None) -> str:
    values = array.reshape(-1)[:_MOST_VALUES].tolist()
    cells = [f"{each:.4g}" if isinstance(each, float) else " ".join(str(each).split()) for each in values]
    if columns is not None and len(columns) == array.size > 1:
        cells = [f"{name} {cell}" for name, cell in zip(columns, cells, strict=False)]
    return ", ".join(cells) + ", …" * (array.size > _MOST_VALUES)
