"""A folder of images, with a folder in it for each class."""

import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ortlab.base.errors import DataError, FileError, UsageError, suggestion, whole_number
from ortlab.graph.signature import Array, Port, shape_text

SUFFIXES = frozenset(".png .jpg .jpeg .jfif .bmp .gif .webp .tif .tiff .ppm .pgm .avif .heic".split())
RESIZINGS = ("crop", "stretch")
# The mean and the deviation by channel, for pixels from 0 to 1.
NORMALIZINGS = {
    "0..1": ([0.0], [1.0]),
    "-1..1": ([0.5], [0.5]),
    "0..255": ([0.0], [1 / 255]),
    "imagenet": ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
}
_USUAL_SIDE, _MOST_SIDE = 224, 4096
_MOST_IN_MEMORY = 2**30  # Bytes. More go to a temporary file.


class Layout(NamedTuple):
    """How a model takes an image. `shape` is that of one sample."""

    height: int
    width: int
    channels: int
    channels_first: bool
    shape: tuple[int, ...]


def by_class(folder: Path, least: int = 2) -> tuple[list[Path], list[str]]:
    """Each image and the name of its class, in an order that is the same on every system."""
    paths, labels = list[Path](), list[str]()
    for own in subfolders(folder):
        found = sorted(
            path
            for path in own.rglob("*")
            if path.suffix.lower() in SUFFIXES and not any(map(_is_hidden, path.relative_to(own).parts))
        )
        paths, labels = paths + found, labels + [own.name] * len(found)
    if len(set(labels)) < least:
        raise DataError(
            f"'{folder}' must hold a folder of images for each of two or more classes, and has "
            f"{len(set(labels))}."
        )
    return paths, labels


def subfolders(folder: Path) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if path.is_dir() and not _is_hidden(path.name))
    except OSError as error:
        raise FileError(f"Cannot read '{folder}': {error.strerror}.") from error


def layout_of(port: Port, first: Path, size: int | None) -> Layout:
    """A side that the model leaves free gets `size`, or else the first image's, up to 224."""
    dims = [dim if isinstance(dim, int) else None for dim in (port.shape or (None, 3, None, None))[1:]]
    if len(dims) == 1 and dims[0]:  # A flat vector.
        for channels in (1, 3):
            if (side := round((dims[0] / channels) ** 0.5)) ** 2 * channels == dims[0] and side > 3:
                return Layout(side, side, channels, True, (dims[0],))
    if len(dims) not in (2, 3) or (len(dims) == 3 and not {dims[0], dims[2]} & {1, 3, 4, None}):
        raise DataError(f"The data is images, but the input '{port.name}' takes {shape_text(port.shape)}.")
    channels_first = len(dims) == 2 or dims[0] in (1, 3, 4) or (dims[0] is None and dims[2] not in (1, 3, 4))
    count, sides = (
        (1, dims) if len(dims) == 2 else (dims[0], dims[1:]) if channels_first else (dims[2], dims[:2])
    )
    if size is not None and all(sides) and set(sides) != {size}:
        raise UsageError(f"size is {size}, but the input '{port.name}' takes only {shape_text(port.shape)}.")
    free = _own_side(first) if size is None else whole_number("size", size, most=_MOST_SIDE)
    (height, width), count = (side or free for side in sides), count or 3
    shape = (count, height, width) if channels_first else (height, width, count)
    return Layout(height, width, count, channels_first, shape[len(dims) == 2 :])


def read_images(paths: list[Path], layout: Layout, resize: str, normalize: str) -> Array:
    for name, given, known in (("resize", resize, RESIZINGS), ("normalize", normalize, NORMALIZINGS)):
        if not isinstance(given, str) or given not in known:
            raise UsageError(f"There is no {name}={given!r}. {suggestion(str(given), known)}")
    mean, deviation = (np.array(each, np.float32) for each in NORMALIZINGS[normalize])
    if len(mean) not in (1, layout.channels):
        raise DataError(f"normalize='{normalize}' is for 3 channels, and the model takes {layout.channels}.")
    images = _empty((len(paths), *layout.shape))
    for row, path in enumerate(paths):
        pixels = (_pixels(path, layout, resize) - mean) / deviation
        images[row] = (np.moveaxis(pixels, -1, 0) if layout.channels_first else pixels).reshape(layout.shape)
    return images


def _empty(shape: tuple[int, ...]) -> Array:
    if 4 * np.prod(shape, dtype=float) <= _MOST_IN_MEMORY:
        return np.empty(shape, np.float32)
    try:
        with tempfile.TemporaryFile() as file:
            for _ in range(shape[0]):  # A full disk is an error here, but a crash once the file is mapped.
                file.write(bytes(4 * int(np.prod(shape[1:]))))
            file.flush()
            return np.memmap(file, np.float32, "r+", shape=shape)
    except OSError as error:
        raise FileError(f"Cannot keep {shape[0]:,} images in a temporary file: {error.strerror}.") from error


def _own_side(path: Path) -> int:
    return min(*_open(path).size, _USUAL_SIDE)


def _open(path: Path) -> Any:
    from PIL import Image, ImageOps

    try:
        with Image.open(path) as image:
            return ImageOps.exif_transpose(image)  # A phone stores a photo lying on its side.
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise FileError(f"Cannot read the image '{path}': {error}. Mend or remove it.") from error


def _pixels(path: Path, layout: Layout, resize: str) -> Array:
    """Height, width and channels, from 0 to 1."""
    from PIL import Image, ImageOps

    image, size = _open(path), (layout.width, layout.height)
    if image.mode.startswith("I"):  # 16 bits, which `convert` would clip.
        image = Image.fromarray(np.clip(np.asarray(image) / 257, 0, 255).round().astype(np.uint8))
    if image.has_transparency_data and layout.channels != 4:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert({1: "L", 3: "RGB", 4: "RGBA"}[layout.channels])
    smooth = Image.Resampling.BILINEAR
    image = ImageOps.fit(image, size, smooth) if resize == "crop" else image.resize(size, smooth)
    return np.asarray(image, np.float32).reshape(layout.height, layout.width, -1) / 255


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"
