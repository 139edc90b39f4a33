"""Finds pictures with their classes or masks, in the layouts that data sets come in. It opens none."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ortlab.base.errors import DataError, FileError, listing
from ortlab.data.image.decoding import SUFFIXES

# The words that mark a split's folder. Of the last two kinds, the first that has labels is held out.
_SPLITS = (("train", "training"), ("val", "valid", "validation", "dev", "eval"), ("test", "testing"))
_PICTURES = frozenset("image images img imgs pictures photos jpegimages frames".split())
_MASKS = frozenset(
    "mask masks label labels annotation annotations segmentation segmentations segmentationclass trimaps gt "
    "groundtruth".split()
)
_PLAIN_WORDS = _PICTURES.union(*_SPLITS, ["set", "data", "dataset", "split"])
_QUICK_LOOK = 20  # Folders.
_MASK_ENDING = re.compile(r"[-_. ](mask|seg|segmentation|gt|label|labels|l|anno)$", re.IGNORECASE)
_PICTURE_ENDING = re.compile(r"[-_. ](image|img|sat|rgb)$", re.IGNORECASE)


class Found(NamedTuple):
    """Each path has one of `labels`: the name of its class, or with `masks` the path of its mask.

    `own_rows` is how many of the first are for training, if the data came split.
    """

    paths: list[str]
    labels: list[str]
    masks: bool = False
    own_rows: int | None = None


def find_pictures(folder: Path, masks: Path | None = None) -> Found:
    """In an order that is the same on every system."""
    folder = _unwrapped(folder.absolute())
    if masks is None and (pair := _pictures_and_masks(folder)):
        folder, masks = pair
    if masks is not None:
        return _masks_by_split(folder, masks.absolute())
    splits = _split_folders(folder, nested=True)
    parts = [_by_class_or_mask(part) for part in splits or [folder]]
    if not parts[0].masks and len(set(parts[0].labels)) < 2:
        raise DataError(
            f"'{(splits or [folder])[0]}' must hold a folder of images for each of two or more classes, "
            f"or the folders 'images' and 'masks'. It has {len(set(parts[0].labels))} with images."
        )
    return _joined(parts)


def pictures_in(folder: Path) -> list[str]:
    """Also those in folders below it, without hidden ones."""
    found = list[str]()
    for root, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not _is_hidden(name)]
        found += [
            os.path.join(root, name) for name in names if is_picture_name(name) and not _is_hidden(name)
        ]
    return sorted(found, key=lambda path: path.split(os.sep))


def may_hold_pictures(folder: Path) -> bool:
    """False only if a quick look has seen all the folders below it, and no picture."""
    return any(
        seen == _QUICK_LOOK or any(map(is_picture_name, names))
        for seen, (_, _, names) in enumerate(os.walk(folder), 1)
    )


def is_picture_name(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in SUFFIXES


def locate(names: Sequence[str], folder: Path) -> list[str]:
    """The files that a table in `folder` names: beside it, in the working folder, or in a subfolder."""
    names = [name.strip().replace("\\", "/") for name in names]

    def holds(base: Path, name: str) -> bool:
        return os.path.isfile(os.path.join(base, name))

    best = next((base for base in (folder, Path()) if holds(base, names[0])), None)
    if best is None:
        counts = {base: sum(holds(base, name) for name in names) for base in subfolders(folder)}
        fullest = [base for base, count in counts.items() if count == max(counts.values()) > 0]
        if len(fullest) > 1:
            raise DataError(
                f"The folders {listing(each.name for each in fullest)} each have the pictures that the table "
                "names. Put the folder in front of each name."
            )
        best = fullest[0] if fullest else folder
    paths = [os.path.abspath(os.path.join(best, name)) for name in names]
    if missing := [path for path in paths if not os.path.isfile(path)]:
        raise FileError(
            f"{len(missing):,} of the {len(paths):,} pictures do not exist, such as '{missing[0]}'."
        )
    return paths


def subfolders(folder: Path) -> list[Path]:
    try:
        with os.scandir(folder) as entries:
            return sorted(Path(each.path) for each in entries if each.is_dir() and not _is_hidden(each.name))
    except OSError as error:
        raise FileError(f"Cannot read '{folder}': {error.strerror}.") from error


def _unwrapped(folder: Path) -> Path:
    """An archive often unpacks to a folder whose only folder has the data."""
    for _ in range(3):
        inner = subfolders(folder)
        if len(inner) != 1 or len(subfolders(inner[0])) == 0 or any(map(is_picture_name, os.listdir(folder))):
            break
        folder = inner[0]
    return folder


def _split_folders(folder: Path, nested: bool) -> list[Path]:
    """That for training, and then those that could be held out; or none.

    With `nested`, a split has folders in it. One with only pictures is a class: a train is a vehicle too.
    """
    inner = subfolders(folder)
    train, *others = ([each for each in inner if _words(each) & set(words)] for words in _SPLITS)
    held = [each for kind in others for each in kind if each not in train]
    # The other words of a split's name are those of its fellow, or say nothing. "freight train" is a class.
    fellows = [set(), *(_words(each) - _PLAIN_WORDS for each in held)]
    train = [
        each for each in train if _words(each) - _PLAIN_WORDS in fellows and (not nested or subfolders(each))
    ]
    if len(train) > 1 or (not train and held and len(held) == len(inner) and any(map(subfolders, held))):
        raise DataError(
            f"The folders {listing(each.name for each in train or held)} in '{folder}' look like splits of "
            "the data, but not exactly one is for training. Pass the folder that you mean."
        )
    return [*train, *held] if train else []


def _words(folder: Path) -> set[str]:
    return set(re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", folder.name).lower()))


def _by_class_or_mask(folder: Path) -> Found:
    folder = _unwrapped(folder)
    if pair := _pictures_and_masks(folder):
        return _with_masks(*pair)
    found = [(path, each.name) for each in subfolders(folder) for path in pictures_in(each)]
    return Found([path for path, _ in found], [name for _, name in found])


def _pictures_and_masks(folder: Path) -> tuple[Path, Path] | None:
    inner = {re.sub("[^a-z]", "", each.name.lower()): each for each in subfolders(folder)}
    pictures, masks = ([inner[name] for name in inner if name in names] for names in (_PICTURES, _MASKS))
    if not pictures or not masks:
        return None
    filled = [each for each in masks if pictures_in(each)]
    if len(pictures) > 1 or len(filled) != 1:
        raise DataError(
            f"'{folder}' has the folders {listing(each.name for each in pictures + masks)}, but not one with "
            "pictures and one with masks as images. Pass the pictures' folder, and the masks' as target=."
        )
    return pictures[0], filled[0]


def _masks_by_split(pictures: Path, masks: Path) -> Found:
    """For `images/train` beside `masks/train`, or for two plain folders."""
    splits = _split_folders(pictures, nested=False)
    if not splits or not (masks / splits[0].name).is_dir():
        return _with_masks(pictures, masks)
    return _joined([_with_masks(each, masks / each.name) for each in splits if (masks / each.name).is_dir()])


def _with_masks(pictures: Path, masks: Path) -> Found:
    """A mask has its picture's name, with any suffix, and perhaps an ending such as `_mask`."""

    def stem(path: str, folder: Path) -> str:
        return os.path.splitext(os.path.relpath(path, folder))[0]

    mask_paths, by_stem = pictures_in(masks), dict[str, list[str]]()
    for path in mask_paths:
        name = stem(path, masks)
        for key in {name, _MASK_ENDING.sub("", name), _MASK_ENDING.sub("", os.path.basename(name))}:
            by_stem.setdefault(key, []).append(path)
    taken = set(mask_paths)  # The masks' folder may lie in the pictures'.
    paths, labels = [path for path in pictures_in(pictures) if path not in taken], list[str]()
    if not paths:
        raise DataError(f"'{pictures}' holds no pictures.")
    for path in paths:
        name = stem(path, pictures)
        found = by_stem.get(name) or by_stem.get(_PICTURE_ENDING.sub("", name), [])
        if len(found) != 1:
            what = f"several masks, {listing(found)}" if found else f"no mask of its name in '{masks}'"
            raise DataError(f"The picture '{path}' has {what}. Each picture needs exactly one.")
        labels += found
    return Found(paths, labels, masks=True)


def _joined(parts: list[Found]) -> Found:
    """A competition's test pictures have no labels, so they cannot be held out."""
    train, *others = parts
    for held in others:
        if held.paths and held.masks == train.masks and (held.masks or set(held.labels) & set(train.labels)):
            return Found(train.paths + held.paths, train.labels + held.labels, train.masks, len(train.paths))
    return train


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"
