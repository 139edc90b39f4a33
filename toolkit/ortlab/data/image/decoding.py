"""Opens pictures and masks, from files or from Pillow. Pillow is imported at the first one."""

import contextlib
import io
import itertools
import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from ortlab.base import files
from ortlab.base.arrays import Array
from ortlab.base.errors import DataError, FileError
from ortlab.runtime.threads import cores

SUFFIXES = frozenset(".png .jpg .jpeg .jfif .bmp .gif .webp .tif .tiff .ppm .pgm .avif .heic".split())
COLOUR = 1 << 24  # Added to a mask's value if that is red, green and blue, and not a number.
Levels = tuple[float, float]  # The values of black and white in a picture of more than 8 bits.
_MOST_THREADS, _MOST_HELD = 8, 2**23
_T = TypeVar("_T")


class HeldFile(str):
    """A path, with the content that its file had."""

    content: bytes


def held_if_small(paths: list[str]) -> list[str]:
    """A few small files are read at once, so that they may come from a temporary folder."""
    sizes = itertools.accumulate(
        os.path.getsize(path) if os.path.isfile(path) else math.inf for path in paths
    )
    if any(total > _MOST_HELD for total in sizes):
        return paths
    held = list(map(HeldFile, paths))
    for each in held:
        with files.reading(Path(each)) as file:
            each.content = file.read()
    return [*held]


def is_picture(item: Any) -> bool:
    """A path, the bytes of a file, or a Pillow image."""
    pillow = sys.modules.get("PIL.Image")
    return isinstance(item, str | bytes | os.PathLike) or (
        pillow is not None and isinstance(item, pillow.Image)
    )


def in_threads(function: Callable[[Any], _T], items: Sequence[Any]) -> list[_T]:
    """Pillow decodes and resizes without the interpreter's lock."""
    if (threads := min(len(items), cores(), _MOST_THREADS)) < 2:
        return list(map(function, items))
    pool, results = ThreadPoolExecutor(threads, "ortlab-photos"), list[_T]()
    try:
        for start in range(0, len(items), 256):  # A future for each of many files would take much memory.
            results += pool.map(function, items[start : start + 256])
    finally:
        pool.shutdown(cancel_futures=True)
    return results


@contextlib.contextmanager
def opened(source: Any) -> Iterator[Any]:
    """A Pillow image, of which only the header is read so far."""
    from PIL import Image, UnidentifiedImageError

    try:
        if isinstance(source, Image.Image):
            yield source
        else:
            content = source.content if isinstance(source, HeldFile) else source
            with Image.open(io.BytesIO(content) if isinstance(content, bytes) else content) as image:
                yield image
    except (DataError, FileError):
        raise
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        unknown = isinstance(error, UnidentifiedImageError)
        why = "it is in no format that Pillow knows" if unknown else getattr(error, "strerror", None) or error
        way = "" if isinstance(error, FileNotFoundError | IsADirectoryError) else " Mend or remove it."
        raise FileError(f"Cannot read the image {name_of(source)}: {why}.{way}") from error


def decoded(source: Any, least: int | None = None) -> Any:
    """Upright. With `least`, a large JPEG is decoded at a fraction of its size, but no side gets shorter."""
    from PIL import ImageOps

    with opened(source) as image:
        if image is source:
            return ImageOps.exif_transpose(image)  # A copy, which a user's function may draw on.
        if least:
            image.draft(None, (least, least))
        ImageOps.exif_transpose(image, in_place=True)  # A phone stores a photo lying on its side.
        return image


def is_deep(image: Any) -> bool:
    return bool(image.mode[0] in "IF")


def deep_pixels(image: Any, levels: Levels | None, source: Any) -> Array:
    """From 0 to 255, as floats. Converting the image itself would clip its levels to 8 bits."""
    values = np.asarray(image, np.float32)
    if not np.isfinite(values).all():
        raise DataError(f"The image {name_of(source)} holds NaN or infinity. Mend or remove it.")
    if levels is None and image.mode.startswith("I;16"):
        levels = 0, 65535
    elif levels is None and image.mode == "F" and 0 <= values.min() <= values.max() <= 1:
        levels = 0, 1
    elif levels is None:
        raise DataError(
            f"The image {name_of(source)} has values from {values.min():g} to {values.max():g}, and the "
            "model has no record of which is white. Use ortlab.read_data, or convert it to 8 bits."
        )
    return (values - np.float32(levels[0])) * np.float32(255 / (levels[1] - levels[0]))


def levels_of(sources: Sequence[Any]) -> Levels:
    """The usual range that holds these deep pictures: that of 8, 10, 12 or 16 bits, or 0 to 1."""

    def extremes(source: Any) -> tuple[float, float, bool]:
        values = np.asarray(decoded(source))
        finite = values[np.isfinite(values)]
        return float(finite.min(initial=0)), float(finite.max(initial=0)), values.dtype.kind == "f"

    lows, highs, floats = zip(*in_threads(extremes, sources), strict=True)
    low, high = min(lows), max(highs)
    usual = [1, 255, 65535] if any(floats) else [255, 1023, 4095, 65535]
    white = next((each for each in usual if high <= each), high)
    if low < 0 or (any(floats) and white > 1 and high < white / 4):  # A unit of its own, as a scan has.
        white = high
    return low, float(white)


def mask_values(image: Any) -> Array:
    """Each pixel's number: a palette's index, a level of grey, or a colour."""
    if image.mode in ("1", "LA"):
        image = image.convert("L")
    if image.mode in ("L", "P") or is_deep(image):
        return np.asarray(image)
    red, green, blue = np.moveaxis(np.asarray(image.convert("RGB"), np.int32), -1, 0)
    values: Array = np.where(
        (red == green) & (green == blue), red, COLOUR + (red << 16) + (green << 8) + blue
    )
    return values


def name_of(source: Any) -> str:
    name = source if isinstance(source, str | os.PathLike) else getattr(source, "filename", "")
    return f"'{name}'" if name else "that was given in memory"
