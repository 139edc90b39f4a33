"""Reads pictures for a model. It checks the files' headers, and leaves the decoding to training."""

import inspect
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ortlab.base.arrays import Array
from ortlab.base.errors import DataError, UsageError, listing, whole_number
from ortlab.data.image import augmenting, decoding, folders
from ortlab.data.image.photos import VOID, Mask, Masks, Photos, value_name
from ortlab.data.image.preparation import MOST_SIDE, USUAL_SIDE, ImagePreparation
from ortlab.data.matching import as_labels
from ortlab.data.preprocessor import TargetInfo
from ortlab.data.splitting import Split, split_rows
from ortlab.data.table import Table, targets
from ortlab.graph.signature import Port, inputs_of, shape_text
from ortlab.inference.forward import Forward
from ortlab.model.state import ModelState
from ortlab.reading import tables

Parts = tuple[Split, Split | None]
_LEVELS_FROM = 200  # How many deep pictures are decoded to find their range.
_MOST_MASK_VALUES = 4096


class PhotoOptions(NamedTuple):
    """`read_data`'s arguments. Where one is None, the model's record decides."""

    resize: str | None = None
    normalize: Any = None
    size: int | None = None
    augment: Any = None


class _Header(NamedTuple):
    width: int
    height: int
    deep: bool


def read_folder(
    model: ModelState, folder: Path, target: Any, holdout: float, seed: int, options: PhotoOptions
) -> Parts:
    """A folder for each class, or one of pictures and one of masks. A `target` is the folder of masks."""
    found = folders.find_pictures(*_with_masks_folder(folder, target))
    if found.masks:
        kept, held = split_rows(np.zeros(len(found.paths)), holdout, seed, found.own_rows)
        return _read_masks(found.paths, found.labels, kept, held, model, options)
    numbered = all(name.isdecimal() and len(name) < 10 for name in found.labels)
    names = np.array([int(name) for name in found.labels] if numbered else found.labels)
    labels = as_labels(names, tables.interface_of(model))
    kept, held = split_rows(labels, holdout, seed, found.own_rows)
    take = _photos(found.paths, kept, model, options)
    return Split((take(kept), labels[kept])), Split((take(held), labels[held])) if len(held) else None


def picture_columns(model: ModelState, table: Table) -> list[str]:
    """The columns of file names, if the model takes pictures."""
    shapes, preparation = list(model.inputs.values()), model.preprocessor.preparation
    if not isinstance(preparation, ImagePreparation) and (len(shapes) != 1 or len(shapes[0] or ()) < 3):
        return []
    first = {name: column[0] for name, column in table.columns.items() if len(column)}
    return [
        name
        for name, cell in first.items()
        if isinstance(cell, str) and folders.is_picture_name(cell.strip())
    ]


def read_table(
    model: ModelState,
    table: Table,
    folder: Path,
    target: Any,
    holdout: float,
    seed: int,
    options: PhotoOptions,
    scale: bool | None,
) -> Parts:
    """A column of file names, relative to the table's `folder`. Another such column holds the masks."""
    names, interface = picture_columns(model, table), tables.interface_of(model)
    if target is None and len(names) > 1:
        raise DataError(f"The columns {listing(names)} all name pictures. Give the masks' as target=.")
    if target is None:
        others = {name: column for name, column in table.columns.items() if name not in names}
        target = targets.target_columns(replace(table, columns=others or table.columns), None, interface)
    wanted = targets.target_columns(table, target, interface)
    if len(own := [name for name in names if name not in wanted]) != 1:
        raise DataError(f"One column besides the target must name the pictures, but there are {len(own)}.")

    def paths_in(table: Table, name: str) -> list[str]:
        return folders.locate(table.texts(name).tolist(), folder)

    if len(names) == 2:
        kept, held = split_rows(np.zeros(table.rows), holdout, seed)
        masks = paths_in(table, next(name for name in names if name in wanted))
        return _read_masks(paths_in(table, own[0]), masks, kept, held, model, options)

    def reader(table: Table, allowed: list[str], kept: Array) -> tuple[list[str], Callable[[Array], Any]]:
        return own, _photos(paths_in(table, own[0]), kept, model, options)

    return tables.read_for(model, table, target, None, holdout, seed, scale, reader)


def _with_masks_folder(folder: Path, target: Any) -> tuple[Path, Path | None]:
    if target is None:
        return folder, None
    if isinstance(target, str | os.PathLike):
        for masks in (Path(target).expanduser(), folder.parent / target):
            if masks.is_dir():
                return folder, masks
    raise UsageError(
        f"For a folder of pictures, target= is the folder of their masks. {target!r:.80} is none."
    )


def _photos(
    paths: list[str], kept: Array, model: ModelState, options: PhotoOptions
) -> Callable[[Array], Photos]:
    """A function from rows to their pictures, of which only those `kept` for training are augmented."""
    augment = augmenting.as_augment(options.augment)
    paths = decoding.held_if_small(paths)
    preparation = _preparation(paths, kept, model, options)
    if model.preprocessor.preparation is None:  # One that differs from the record replaces it in training.
        model.preprocessor.preparation = preparation

    def take(rows: Array) -> Photos:
        return Photos(
            [paths[row] for row in rows], preparation, augment if np.array_equal(rows, kept) else ()
        )

    return take


def _read_masks(
    paths: list[str], masks: list[str], kept: Array, held: Array, model: ModelState, options: PhotoOptions
) -> Parts:
    augment = augmenting.as_augment(options.augment)
    if callable(augment):
        _require_two_arguments(augment)
    paths, masks = decoding.held_if_small(paths), decoding.held_if_small(masks)
    preparation = _preparation(paths, kept, model, options, whole=True)
    classes, size = _output_of(model, preparation)
    present = decoding.in_threads(_values_in, list(zip(paths, masks, strict=True)))
    record = model.preprocessor
    values = record.target and record.target.values
    values = values or _class_values(set().union(*present), classes, masks[0])
    items = [Mask(path, values, size) for path in masks]
    for mask, found in zip(items, present, strict=True):
        mask.classes(np.array(sorted(found)))
    if not (record.target and record.target.values):
        record.preparation, record.target = preparation, TargetInfo("classes", values=values)

    def part(rows: Array, augment: augmenting.Augment) -> Split:
        photos = Photos([paths[row] for row in rows], preparation, augment)
        return Split((photos, Masks([items[row] for row in rows], preparation)))

    return part(kept, augment), part(held, ()) if len(held) else None


def _preparation(
    paths: list[str], kept: Array, model: ModelState, options: PhotoOptions, whole: bool = False
) -> ImagePreparation:
    """With `whole`, as for masks, a model that has not learned them yet sees all of a picture."""
    ports = list(map(Port.of, inputs_of(model.contents.without_weights.graph)))
    if len(ports) != 1:
        raise DataError(f"Images fill one input, but the model takes {listing(model.inputs)}.")
    headers, (port,), record = decoding.in_threads(_header, paths), ports, model.preprocessor
    first = headers[kept[0]]
    preparation = record.preparation
    if not isinstance(preparation, ImagePreparation):
        preparation = ImagePreparation.for_port(port, min(first.width, first.height, USUAL_SIDE))
    if options.size is not None:
        size = whole_number("size", options.size, most=MOST_SIDE)
        sized = ImagePreparation.for_port(port, size)
        if size not in (sized.height, sized.width):
            raise UsageError(
                f"size is {size}, but the input '{port.name}' takes only {shape_text(port.shape)}."
            )
        preparation = preparation.with_size(sized.height, sized.width)
    if whole and not (record.target and record.target.values):
        preparation = replace(preparation, resize="stretch", scaled=None)
    if options.resize is not None and (options.resize != preparation.resize or options.resize == "stretch"):
        preparation = replace(preparation, resize=options.resize, scaled=None)
    if options.normalize is not None:
        preparation = preparation.with_normalizing(options.normalize)
    if preparation.levels is None and (deep := [paths[row] for row in kept if headers[row].deep]):
        levels = decoding.levels_of(deep[:: -(-len(deep) // _LEVELS_FROM)])
        preparation = replace(preparation, levels=levels)
    return preparation


def _header(path: str) -> _Header:
    with decoding.opened(path) as image:
        return _Header(image.width, image.height, decoding.is_deep(image))


def _output_of(model: ModelState, preparation: ImagePreparation) -> tuple[int, tuple[int, int]]:
    """The number of classes, and the width and height of the scores, which may be smaller than a picture."""
    forward = Forward(model, None)
    blank = np.zeros((forward.encoder.only_batch or 1, *preparation.shape), np.float32)
    outputs = forward.run(forward.encoder.clean(blank))
    shape = np.shape(outputs.get("logits", next(iter(outputs.values()))))
    if len(shape) == 3:
        return 2, (shape[2], shape[1])
    if len(shape) != 4 or shape[2:] == (1, 1):
        raise DataError(
            f"The target is masks, but the model's output has shape {list(shape)}, and no score for each "
            "pixel. Use model.replace_head(classes, pool=False) first."
        )
    classes, height, width = (shape[3], *shape[1:3]) if preparation.layout == "HWC" else shape[1:]
    return max(classes, 2), (width, height)


def _values_in(pair: tuple[str, str]) -> frozenset[int]:
    path, mask = pair
    image = decoding.decoded(mask)
    with decoding.opened(path) as picture:
        turned = picture.getexif().get(0x0112, 1) in (5, 6, 7, 8)
        width, height = picture.size[::-1] if turned else picture.size
    if abs(width * image.height - height * image.width) > max(width, height, *image.size):  # Beyond rounding.
        raise DataError(
            f"The mask '{mask}' is {image.width} by {image.height} pixels, and its picture {width} by "
            f"{height}. They must have one shape."
        )
    pixels = decoding.mask_values(image)
    values = np.flatnonzero(np.bincount(pixels.ravel())) if pixels.dtype == np.uint8 else np.unique(pixels)
    if len(values) > _MOST_MASK_VALUES or (values % 1).any():
        raise DataError(f"The mask '{mask}' has {len(values):,} shades: it needs one a class.")
    return frozenset(map(int, values))


def _class_values(found: set[int], classes: int, example: str) -> tuple[int, ...]:
    """The pixel value of each class. 255 is white if the others are shades too, and else it is left out."""
    others = found - {VOID}
    if others <= {0} and VOID in found:
        return 0, VOID
    if min(others) >= 0 and max(others) < classes:
        return tuple(range(classes))
    values = sorted(others if max(others) <= len(others) else found)
    if len(values) > classes:
        lossy = Path(example).suffix.lower() in (".jpg", ".jpeg", ".jfif")
        way = (
            "JPEG blurs masks: save them as PNG"
            if lossy
            else f"Use model.replace_head({len(values)}, pool=False)"
        )
        raise DataError(
            f"The masks hold {len(values):,} values, {listing(map(value_name, values), 8)}, but the model "
            f"has {classes} classes. {way}."
        )
    return tuple(values)


def _require_two_arguments(function: Any) -> None:
    try:
        inspect.signature(function).bind("image", "mask")
    except TypeError as error:
        raise UsageError("With masks, augment is a function (image, mask) that returns both.") from error
