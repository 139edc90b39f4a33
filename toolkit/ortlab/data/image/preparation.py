"""How a picture becomes a model's input, and a mask its target."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from ortlab.base.arrays import Array
from ortlab.base.errors import DataError, UsageError, suggestion, whole_number
from ortlab.data.image import augmenting, decoding
from ortlab.data.image.augmenting import Box, Variation
from ortlab.data.image.photos import Mask, Photos, Sample, Scaled
from ortlab.data.preprocessor import Preparation
from ortlab.graph.signature import Port, shape_text

RESIZINGS = ("crop", "stretch")
# The mean and the deviation by channel, for pixels from 0 to 1.
NORMALIZINGS = {
    "0..1": ((0.0,), (1.0,)),
    "-1..1": ((0.5,), (0.5,)),
    "0..255": ((0.0,), (1 / 255,)),
    "imagenet": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
}
FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")  # In Pillow's order.
USUAL_SIDE, MOST_SIDE = 224, 4096
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_LAYOUTS = ("CHW", "HWC", "HW", "flat")


@dataclass(frozen=True)
class ImagePreparation(Preparation):
    """A picture is scaled, its middle is cut out, and its pixels are normalized.

    `resize` is "crop", which keeps the picture's shape and makes it cover `scaled`, or "stretch". `scaled` is
    a height and a width, by default the final ones. `mean` and `std` are for pixels from 0 to 1, in the order
    in which the model takes the channels. With `on_white`, transparent parts become white. `levels` are black
    and white in pictures of more than 8 bits.
    """

    kind = "image"

    height: int
    width: int
    channels: int = 3
    layout: str = "CHW"
    resize: str = "crop"
    scaled: tuple[int, int] | None = None
    resample: str = "bilinear"
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    bgr: bool = False
    on_white: bool = True
    levels: decoding.Levels | None = None

    def __post_init__(self) -> None:
        for side in (self.height, self.width, *(self.scaled or ())):
            whole_number("size", side, most=2 * MOST_SIDE)
        choices = {"channels": _MODES, "layout": _LAYOUTS, "resize": RESIZINGS, "resample": FILTERS}
        for name, known in choices.items():
            if (given := getattr(self, name)) not in tuple(known):
                raise UsageError(
                    f"There is no {name}={given!r:.40}. {suggestion(str(given), map(str, known))}"
                )
        if self.scaled and not (self.scaled[0] >= self.height and self.scaled[1:] >= (self.width,)):
            raise UsageError("A picture cannot be scaled to less than the part that is cut from it.")
        if {len(self.mean), len(self.std)} - {1, self.channels}:
            count = max(len(self.mean), len(self.std))
            raise DataError(f"normalize is for {count} channels, and the model takes {self.channels}.")
        if not all(map(math.isfinite, (*self.mean, *self.std, *(self.levels or ())))) or min(self.std) <= 0:
            raise UsageError("normalize needs finite numbers, and deviations above 0.")
        if self.levels is not None and not self.levels[0] < self.levels[1]:
            raise UsageError("The level of black must be below that of white.")

    @classmethod
    def for_port(cls, port: Port, free_side: int = USUAL_SIDE) -> Self:
        """The plain one that fills an input. A side that the input leaves free gets `free_side`."""
        dims = [dim if isinstance(dim, int) else None for dim in (port.shape or (None, 3, None, None))[1:]]
        if len(dims) == 1 and dims[0]:
            for channels in (1, 3):
                if (side := round((dims[0] / channels) ** 0.5)) ** 2 * channels == dims[0] and side > 3:
                    return cls(side, side, channels, "flat")
        if len(dims) == 2:
            return cls(dims[0] or free_side, dims[1] or free_side, 1, "HW")
        if len(dims) != 3 or not {dims[0], dims[2]} & {*_MODES, None}:
            raise DataError(
                f"The data is images, but the input '{port.name}' takes {shape_text(port.shape)}."
            )
        first = dims[0] in _MODES or (dims[0] is None and dims[2] not in _MODES)
        count, height, width = dims if first else (dims[2], *dims[:2])
        return cls(height or free_side, width or free_side, count or 3, "CHW" if first else "HWC")

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        return cls(**{key: tuple(part) if isinstance(part, list) else part for key, part in config.items()})  # type: ignore[arg-type]

    def get_config(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def describe(self) -> list[tuple[str, str]]:
        scaled = self.scaled or (self.height, self.width)
        how = "scaled to cover" if self.resize == "crop" else "stretched to"
        colours = {1: "grey", 3: "BGR" if self.bgr else "RGB", 4: "BGRA" if self.bgr else "RGBA"}
        rows = [
            ("size", f"{self.width} by {self.height} pixels, {colours[self.channels]}"),
            ("resize", f"{how} {scaled[1]} by {scaled[0]}, {self.resample}"),
            ("mean", ", ".join(f"{each:.4g}" for each in self.mean)),
            ("std", ", ".join(f"{each:.4g}" for each in self.std)),
        ]
        return [*rows, ("levels", "{:g} to {:g}".format(*self.levels))] if self.levels else rows

    @property
    def shape(self) -> tuple[int, ...]:
        """That of one sample."""
        channels, sides = self.channels, (self.height, self.width)
        shapes = {"CHW": (channels, *sides), "HWC": (*sides, channels), "HW": sides}
        return shapes.get(self.layout, (channels * self.height * self.width,))

    def with_size(self, height: int, width: int) -> Self:
        """The margin that is cut off keeps its share."""
        scaled = self.scaled and (
            self.scaled[0] * height // self.height,
            self.scaled[1] * width // self.width,
        )
        return dataclasses.replace(self, height=height, width=width, scaled=scaled)

    def with_normalizing(self, given: Any) -> Self:
        """`given` is a name in `NORMALIZINGS`, or a pair `(mean, std)`."""
        if isinstance(given, str) and given not in NORMALIZINGS:
            raise UsageError(f"There is no normalize={given!r}. {suggestion(given, NORMALIZINGS)}")
        try:
            pair = NORMALIZINGS[given] if isinstance(given, str) else given
            mean, std = (tuple(np.ravel(np.asarray(each, float)).tolist()) for each in pair)
        except (TypeError, ValueError) as error:
            raise UsageError(f"normalize is a name or a pair (mean, std), not {given!r:.60}.") from error
        if max(map(abs, mean), default=0) > 2:
            raise UsageError(
                "normalize takes a mean and a deviation for pixels from 0 to 1. Divide both by 255."
            )
        return dataclasses.replace(self, mean=mean, std=std)

    def accepts(self, raw: Any) -> bool:
        if isinstance(raw, Photos) or decoding.is_picture(raw):
            return True
        column = len(getattr(raw, "shape", ())) == 1 or hasattr(raw, "column_name")
        return (isinstance(raw, list | tuple) or column) and decoding.is_picture(next(iter(raw), None))

    def samples(self, raw: Any) -> Photos:
        if isinstance(raw, Photos):
            return raw
        items = [raw] if decoding.is_picture(raw) else list(raw)
        for row, item in enumerate(items):
            if not decoding.is_picture(item):
                raise DataError(f"Row {row} holds {item!r:.40}, which is neither a path nor a Pillow image.")
        return Photos(items, self)

    def __call__(self, raw: Any) -> Array:
        return self.with_target(raw, None)[0]

    def with_target(self, raw: Any, target: Any) -> tuple[Array, Any]:
        """A list of masks is cut, mirrored and turned as the pictures are."""
        masks = target if isinstance(target, list) and target and isinstance(target[0], Mask) else None
        planes = np.empty((len(raw), self.channels, self.height, self.width), np.float32)
        labels = decoding.in_threads(
            lambda row: self._fill(planes[row], raw[row], masks and masks[row]), range(len(raw))
        )
        pixels = np.ascontiguousarray(np.moveaxis(planes, 1, -1)) if self.layout == "HWC" else planes
        return pixels.reshape(len(raw), *self.shape), np.stack(labels) if masks else target

    def labels_of(self, mask: Mask) -> Array:
        """A mask alone, as it is for a picture that is not augmented."""
        image = decoding.decoded(mask.source)
        return self._labels(mask, image, self._box(image.size), Variation())

    def _fill(self, planes: Array, sample: Any, mask: Mask | None) -> Any:
        """Writes a picture into `planes`, and returns its mask's classes."""
        source, augment, seed, cached = sample if isinstance(sample, Sample) else Sample(sample)
        variation = Variation.drawn(augment, seed) if augment and not callable(augment) else Variation()
        drawn = mask and decoding.decoded(mask.source)
        if callable(augment):
            source, drawn = _called(augment, decoding.decoded(source), drawn, seed)
        scale = functools.partial(self._scaled, source, variation)
        pixels, box = cached(scale) if cached else scale()
        deep = pixels.dtype != np.uint8
        planes[...] = np.moveaxis(pixels, -1, 0) if pixels.ndim == 3 else pixels
        if deep:
            planes[3:] = 255
        variation.recolour(planes, clip=not deep)
        if self.bgr and self.channels > 1:
            planes[[0, 2]] = planes[[2, 0]]
        mean, std = (np.array(each)[:, None, None] for each in (self.mean, self.std))
        planes /= (255 * std).astype(np.float32)
        if mean.any():
            planes -= (mean / std).astype(np.float32)
        return mask and self._labels(mask, drawn, box, variation)

    def _scaled(self, source: Any, variation: Variation) -> Scaled:
        # A random crop has no publisher to agree with, so it may come from a JPEG's smaller version.
        least = math.ceil(max(self.height, self.width) * 2 / augmenting.LEAST_AREA**0.5)
        image = decoding.decoded(source, least if variation.crop else None)
        box = variation.box(self._box(image.size, margin=variation.crop is None))
        size, resample = (self.width, self.height), FILTERS.index(self.resample)
        image = self._in_mode(image, source).resize(size, resample, _in_pixels(box, image.size))
        return Scaled(np.asarray(variation.moved(image, smooth=True)), box)

    def _in_mode(self, image: Any, source: Any) -> Any:
        from PIL import Image

        if decoding.is_deep(image):
            return Image.fromarray(decoding.deep_pixels(image, self.levels, source))
        if self.on_white and self.channels != 4 and image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image if image.mode == _MODES[self.channels] else image.convert(_MODES[self.channels])

    def _box(self, size: tuple[int, int], margin: bool = True) -> Box:
        """The part that is kept. It is rounded as in `transformers`, which scales first and then cuts."""
        height, width = self.scaled if self.scaled and margin else (self.height, self.width)
        if self.resize == "crop" and size[0] * height > size[1] * width:
            width = height * size[0] // size[1]
        elif self.resize == "crop":
            height = width * size[1] // size[0]
        left, top = (width - self.width) // 2, (height - self.height) // 2
        return left / width, top / height, (left + self.width) / width, (top + self.height) / height

    def _labels(self, mask: Mask, image: Any, box: Box, variation: Variation) -> Array:
        size = mask.size or (self.width, self.height)
        image = image.resize(size, FILTERS.index("nearest"), _in_pixels(box, image.size))
        return mask.classes(decoding.mask_values(variation.moved(image, smooth=False)))


def _in_pixels(box: Box, size: tuple[int, int]) -> Box:
    (left, top, right, bottom), (width, height) = box, size
    return left * width, top * height, min(right, 1) * width, min(bottom, 1) * height


def _called(function: Any, image: Any, mask: Any, seed: augmenting.SampleSeed) -> tuple[Any, Any]:
    from PIL import Image

    with augmenting.seeded(seed):
        result = function(image) if mask is None else function(image, mask)
    parts = [result] if mask is None or not isinstance(result, tuple | list) else result
    if len(parts) != (1 if mask is None else 2) or not all(isinstance(each, Image.Image) for each in parts):
        wanted = "a Pillow image" if mask is None else "the image and the mask, as Pillow images"
        raise UsageError(
            f"augment must return {wanted}, not {type(result).__name__}. Leave scaling and normalizing to "
            "read_data."
        )
    return parts[0], None if mask is None else parts[1]
