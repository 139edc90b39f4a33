"""Cuts one sample into its columns, words or patches, and gives its inputs with each of them left out."""

import itertools
import math
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ortlab.base.arrays import Array, as_array
from ortlab.base.errors import DataError, ModelError, warn
from ortlab.data import frames
from ortlab.data.encoder import Encoder, Feeds
from ortlab.data.table import TablePreparation, cells
from ortlab.data.table.preparation import as_frame
from ortlab.data.text import TextPreparation
from ortlab.data.text.samples import Pair, Text
from ortlab.finetuning import scaling
from ortlab.model.state import ModelState

MOST_WORDS, MOST_COLUMNS, PATCHES_ACROSS = 512, 4096, 8
_FLAT_PICTURES = (64, 784, 1024)
# Chinese and Japanese put no spaces between words, so there each character is one.
_WORD = re.compile(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+(?:['\u2019][^\W\u3040-\u9fff]+)*|\S")


class Parts(NamedTuple):
    """`without` gives the inputs of a batch that lacks one part in each row, or none for -1.

    Attributes:
        details: For columns, each one's value. For words, the text that follows each.
        pixels: For patches, the picture by row, column and colour, in any range.
        grid: For patches, how many there are down and across.
    """

    kind: str
    names: list[str]
    without: Callable[[list[int]], Mapping[str, Any]]
    details: list[str]
    pixels: Array | None = None
    grid: tuple[int, ...] = ()


def parts_of(sample: Any, model: ModelState, encoder: Encoder) -> Parts:
    preparation = encoder.preparation_for(sample)
    if isinstance(preparation, TextPreparation):
        return _words(sample, preparation)
    feeds = encoder.clean(sample if preparation else _as_batch(sample, encoder), any_length=True)
    if (rows := encoder.rows(feeds)) != 1:
        raise DataError(f"explain takes one sample, not {rows}.")
    if any(encoder.axes.get(name, 0) for name in feeds):
        raise ModelError("explain needs a model whose inputs have their samples along the first axis.")
    if isinstance(table := model.preprocessor.preparation, TablePreparation):
        return _prepared_columns(feeds, table)
    if "input_ids" in feeds:
        raise DataError("explain takes the text itself, and a model that was loaded with its tokenizer.")
    (name, array), *others = ((name, array) for name, array in feeds.items() if name in encoder.axes)
    if not others and (planes := _planes(array[0], model, name)) is not None:
        return _patches(feeds, name, *planes)
    return _columns(feeds, model, encoder)


def _as_batch(sample: Any, encoder: Encoder) -> Any:
    """A sample may come with or without its batch axis."""
    ports = list(encoder.ports.values())
    is_row = hasattr(sample, "iloc") and sample.ndim == 1 and sample.index.dtype.kind == "O"
    if is_row or (isinstance(sample, Mapping) and len(ports) == 1 and ports[0].name not in sample):
        return as_frame(sample)
    if frames.is_frame(sample):
        return sample

    def batched(given: Any, name: str) -> Any:
        array, shape = as_array(given, "The sample"), encoder.ports[name].shape
        return array[None] if shape is not None and array.ndim < len(shape) else array

    if isinstance(sample, Mapping):
        return {name: batched(each, name) if name in encoder.axes else each for name, each in sample.items()}
    if len(ports) == 1:
        return batched(sample, ports[0].name)
    return tuple(batched(each, port.name) for each, port in zip(sample, ports, strict=False))


def _repeated(feeds: Feeds, names: Any, count: int) -> Feeds:
    return feeds | {name: np.repeat(feeds[name], count, 0) for name in names}


def _prepared_columns(feeds: Feeds, table: TablePreparation) -> Parts:
    def without(parts: list[int]) -> Feeds:
        batch = _repeated(feeds, feeds, len(parts))
        for row, part in enumerate(parts):
            if part >= 0:
                batch[table.columns[part].input][row] = table.columns[part].neutral
        return batch

    values = [_shown(feeds[each.input].item()).removesuffix("T00:00") for each in table.columns]
    return Parts("columns", [each.name for each in table.columns], without, values)


def _columns(feeds: Feeds, model: ModelState, encoder: Encoder) -> Parts:
    """A number becomes its mean if the graph knows that, or missing if the graph fills gaps, or else 0."""
    places, names, neutral = [], [], []
    for name in encoder.axes:
        array, known = feeds[name], model.preprocessor.columns.get(name, [])
        places += [(name, at) for at in range(array.size)]
        numbered = [name] if array.size == 1 else [f"{name}[{at}]" for at in range(array.size)]
        names += known if len(known) == array.size else numbered
        usual = "" if array.dtype == object else np.nan if name in encoder.roles.imputed else 0
        mean = scaling.subtracted_from(model.contents, name)
        neutral += np.broadcast_to(usual if mean is None else mean, array.shape).ravel().tolist()
        if len(places) > MOST_COLUMNS:
            raise DataError(
                f"explain takes a picture, a text or up to {MOST_COLUMNS:,} columns, and this is none."
            )

    def without(parts: list[int]) -> Feeds:
        batch = _repeated(feeds, encoder.axes, len(parts))
        for row, part in enumerate(parts):
            if part >= 0:
                batch[places[part][0]].reshape(len(parts), -1)[row, places[part][1]] = neutral[part]
        return batch

    values = [_shown(feeds[name].ravel()[at : at + 1].item()) for name, at in places]
    for at, name in enumerate(names):
        if (known := model.preprocessor.categories.get(name, [])) and values[at].isdecimal():
            values[at] = known[min(int(values[at]), len(known) - 1)]
    return Parts("columns", names, without, values)


def _shown(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) and value == value else cells.text_of(value)


def _words(sample: Any, preparation: TextPreparation) -> Parts:
    if preparation.causal or preparation.tags:
        raise ModelError(
            "explain needs one prediction for the whole text. This model has one for each token."
        )
    is_pair = isinstance(sample, tuple) and len(sample) == 2 and all(isinstance(each, str) for each in sample)
    only, *more = preparation.checked([sample] if is_pair else sample)
    if more:
        raise DataError(f"explain takes one text or one pair, not {len(more) + 1} texts.")
    texts = list(only) if isinstance(only, Pair) else [only if isinstance(only, str) else " ".join(only)]
    found = ((side, match) for side, text in enumerate(texts) for match in _WORD.finditer(text))
    words = list(itertools.islice(found, MOST_WORDS + 1))
    if not words:
        raise DataError("The text has no words.")
    if len(words) > MOST_WORDS:
        warn(f"Only the first {MOST_WORDS} words are explained.")
        words.pop()

    def shortened(part: int) -> Any:
        kept = list(texts)
        if part >= 0:
            side, word = words[part]
            before, after = kept[side][: word.start()], kept[side][word.end() :]
            # One space goes with the word, since many tokenizers count a second.
            kept[side] = before.removesuffix(" ") + after if after[:1] in ("", " ") else before + after
            kept[side] = kept[side] if before else kept[side].removeprefix(" ")
        return Pair(kept) if len(kept) > 1 else Text(kept[0])

    gaps = [
        texts[side][word.end() : following.start()] if side == next_side else "\n\n"
        for (side, word), (next_side, following) in itertools.pairwise(words)
    ]
    names = [word[0] for _, word in words]
    return Parts("words", names, lambda parts: preparation([shortened(each) for each in parts]), [*gaps, ""])


def _planes(sample: Array, model: ModelState, name: str) -> tuple[tuple[int, ...], int] | None:
    """For a picture: a shape of three axes for its values, and which of those holds the colours."""
    preparation: Any = model.preprocessor.preparation
    shape = sample.shape
    if preparation is not None and preparation.kind == "image" and sample.ndim == 1:
        return (preparation.channels, preparation.height, preparation.width), 0
    if sample.ndim == 1 and sample.size in _FLAT_PICTURES and sample.dtype != object:
        names = model.preprocessor.columns.get(name, [""])
        alike = len({re.sub(r"\d+", "", each) for each in names}) == 1  # Such as pixel_0_0 and pixel_0_1.
        return ((1, *[math.isqrt(sample.size)] * 2), 0) if alike and sample.min() >= 0 else None
    if sample.ndim == 2 and min(shape) >= 4:
        return (1, *shape), 0
    if sample.ndim == 3 and (axis := next((at for at in (0, 2) if shape[at] in (1, 3, 4)), None)) is not None:
        return shape, axis
    return None


def _patches(feeds: Feeds, name: str, shape: tuple[int, ...], colours: int) -> Parts:
    """A patch is painted in the picture's median colour, which is the background of a drawing."""
    pixels = np.moveaxis(feeds[name].reshape(shape), colours, -1)
    down, across = (
        np.linspace(0, side, min(side, PATCHES_ACROSS) + 1).round().astype(int) for side in pixels.shape[:2]
    )
    boxes = list(itertools.product(itertools.pairwise(down), itertools.pairwise(across)))
    paint = np.median(pixels, (0, 1))

    def without(parts: list[int]) -> Feeds:
        batch = _repeated(feeds, [name], len(parts))
        for picture, part in zip(batch[name].reshape(len(parts), *shape), parts, strict=True):
            if part >= 0:
                np.moveaxis(picture, colours, -1)[slice(*boxes[part][0]), slice(*boxes[part][1])] = paint
        return batch

    names = [f"rows {top}:{bottom}, columns {left}:{right}" for (top, bottom), (left, right) in boxes]
    return Parts("patches", names, without, [], pixels, (len(down) - 1, len(across) - 1))
