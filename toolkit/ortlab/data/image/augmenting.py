"""Random changes to a training picture. They depend on a seed alone, so a resumed run sees the same ones."""

import contextlib
import math
import random
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ortlab.base.arrays import Array
from ortlab.base.errors import UsageError, suggestion

AUGMENTATIONS = ("crop", "flip", "rotate", "color")
LEAST_AREA = 0.4  # The share of a picture that a crop keeps.
_MOST_STRETCH, _MOST_DEGREES, _MOST_COLOUR = 4 / 3, 15, 0.2
_GREY = np.array([0.299, 0.587, 0.114], np.float32)
_GLOBAL_GENERATORS = threading.Lock()

Augment = tuple[str, ...] | Callable[..., Any]
Box = tuple[float, float, float, float]  # Left, top, right and bottom, as shares of a picture's size.
SampleSeed = tuple[int, ...]


def as_augment(given: Any) -> Augment:
    if given is None or callable(given):
        return given or ()
    names = [given] if isinstance(given, str) else given
    if not isinstance(names, list | tuple | set):
        raise UsageError(f"augment is a list such as ['crop', 'flip'], or a function, not {given!r:.60}.")
    for name in names:
        if not isinstance(name, str) or name not in AUGMENTATIONS:
            raise UsageError(f"There is no augmentation {name!r:.40}. {suggestion(str(name), AUGMENTATIONS)}")
    return tuple(name for name in AUGMENTATIONS if name in names)


class Variation(NamedTuple):
    """What was drawn for one sample. A picture and its mask get the same."""

    crop: tuple[float, ...] | None = None  # Four numbers from 0 to 1: its area, its shape and its place.
    flip: bool = False
    angle: float = 0
    colour: tuple[float, ...] | None = None  # Factors for the brightness, the contrast and the saturation.

    @classmethod
    def drawn(cls, names: tuple[str, ...], seed: SampleSeed) -> "Variation":
        *crop, flip, angle, a, b, c = np.random.default_rng(seed).random(9).tolist()
        return cls(
            tuple(crop) if "crop" in names else None,
            "flip" in names and flip < 0.5,
            math.radians(_MOST_DEGREES) * (2 * angle - 1) if "rotate" in names else 0,
            tuple(1 + _MOST_COLOUR * (2 * each - 1) for each in (a, b, c)) if "color" in names else None,
        )

    def box(self, widest: Box) -> Box:
        """A part of any place in the picture, with about the shape of `widest`."""
        if self.crop is None:
            return widest
        area, shape, across, down = self.crop
        side, stretch = math.sqrt(LEAST_AREA + (1 - LEAST_AREA) * area), _MOST_STRETCH ** (shape - 0.5)
        width = min((widest[2] - widest[0]) * side * stretch, 1)
        height = min((widest[3] - widest[1]) * side / stretch, 1)
        left, top = across * (1 - width), down * (1 - height)
        return left, top, left + width, top + height

    def moved(self, image: Any, smooth: bool) -> Any:
        """Mirrored and turned. It is enlarged just enough that no corner stays blank."""
        from PIL import Image

        if self.flip:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        if not self.angle:
            return image
        (width, height), cos, sin = image.size, math.cos(self.angle), math.sin(self.angle)
        zoom = cos + abs(sin) * max(width / height, height / width)
        cos, sin, x, y = cos / zoom, sin / zoom, width / 2, height / 2
        matrix = cos, sin, x - cos * x - sin * y, -sin, cos, y + sin * x - cos * y
        resample = Image.Resampling.BILINEAR if smooth else Image.Resampling.NEAREST
        return image.transform(image.size, Image.Transform.AFFINE, matrix, resample)

    def recolour(self, planes: Array, clip: bool) -> None:
        """Changes float planes of red, green and blue, or one of grey, from 0 to 255."""
        if self.colour is None:
            return
        brightness, contrast, saturation = self.colour
        planes = planes[:3]
        grey = np.einsum("c,chw->hw", _GREY, planes) if len(planes) == 3 else planes[0].copy()
        grey = grey * ((1 - saturation) * contrast * brightness) + grey.mean() * ((1 - contrast) * brightness)
        planes *= saturation * contrast * brightness
        planes += grey
        if clip:
            np.clip(planes, 0, 255, out=planes)


@contextlib.contextmanager
def seeded(seed: SampleSeed) -> Iterator[None]:
    """Seeds the global generators that a user's function may draw from, and gives them back afterwards."""
    number = int(np.random.SeedSequence(seed).generate_state(1)[0])
    torch = sys.modules.get("torch")
    with _GLOBAL_GENERATORS, torch.random.fork_rng(devices=[]) if torch else contextlib.nullcontext():
        states = random.getstate(), np.random.get_state()
        try:
            random.seed(number)
            np.random.seed(number)
            if torch:
                torch.default_generator.manual_seed(number)
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])
