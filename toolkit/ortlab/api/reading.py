"""`ortlab.read_data`."""

from __future__ import annotations

import unicodedata
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ortlab.api import matching
from ortlab.base import files
from ortlab.base.arrays import as_array
from ortlab.base.errors import (
    DataError,
    FileError,
    UsageError,
    listing,
    real_number,
    suggestion,
    whole_number,
)
from ortlab.base.files import PathLike
from ortlab.base.resource_errors import guarded
from ortlab.base.typing import ArrayLike
from ortlab.data import image_files, table_files
from ortlab.data.table_files import Table, folded
from ortlab.graph.signature import Array

if TYPE_CHECKING:
    from pandas import DataFrame

    from ortlab.api.model import Model

TABLES, PARQUET = (".csv", ".tsv", ".txt", ".data"), (".parquet", ".pq")
SUFFIXES = (*TABLES, *PARQUET, ".npz")
MOST_NPZ_BYTES = 16 * 2**30
_HELD_OUT = ("val", "valid", "validation", "dev", "test")


class Split(tuple[Any, Array]):
    """A pair `(inputs, target)` from `ortlab.read_data`, ready for `fit`.

    Attributes:
        columns: For a table, the names of the columns in `inputs`.
        target: The name of the column or array that is the target, or a list of several.
    """

    columns: list[str] | None = None
    target: str | list[str] | None = None


@guarded
def read_data(
    path: PathLike | DataFrame | tuple[ArrayLike, ArrayLike] | Mapping[str, ArrayLike],
    model: Model,
    target: str | Sequence[str] | None = None,
    holdout: float = 0.2,
    seed: int = 0,
    *,
    columns: Sequence[str] | None = None,
    decimal: str | None = None,
    resize: str = "crop",
    normalize: str = "0..1",
    size: int | None = None,
) -> tuple[Split, Split | None]:
    """Read a table, arrays or images in the form that a model takes, and hold out a part for validation.

    Args:
        path: A CSV, Parquet or `.npz` file, or a folder with a folder of images for each class. A DataFrame,
            a pair `(inputs, target)` or a dict of arrays serves too.
        model: Its inputs decide the shapes, and its output whether whole numbers are classes.
        target: The column or array to predict, or a list of columns. By default the one named `target`,
            `label`, `class` or `y`; or else a table's only text column or its last, or the smallest array.
        holdout: The share of each class that is held out. Data with a split of its own, such as `train/` and
            `val/`, or `x_train` and `x_test`, keeps that one.
        seed: Decides which samples are held out.
        columns: The columns that are inputs, in order. By default all others; if those are too many for the
            model, an index column and text columns are left out.
        decimal: "." or ",", for a CSV file whose numbers could be read in two ways.
        resize: "crop" scales an image and keeps its middle. "stretch" keeps all of it.
        normalize: The pixels' range, "0..1", "-1..1" or "0..255"; or "imagenet" for that mean and deviation.
        size: The side of the images, if the model leaves it free. By default the first image's shorter side,
            up to 224.

    Returns:
        `(train, validation)`, each a `Split` that `fit` takes. With `holdout=0`, `validation` is None.

    Example:
        >>> with open("leaves.csv", "w") as file:
        ...     for row in ["length,width,species", "5,1,elm", "6,2,elm", "1,4,oak", "2,5,oak"]:
        ...         print(row, file=file)
        >>> model = ortlab.toys.mlp([2, 2])
        >>> train, validation = ortlab.read_data("leaves.csv", model, target="species", holdout=0.5)
        >>> history = ortlab.Session(model).fit(train, validation)
        >>> train.columns, model.classes
        (['length', 'width'], ['elm', 'oak'])
    """
    if not hasattr(model, "core") or not hasattr(model, "parameters"):
        raise UsageError(f"read_data takes the result of ortlab.load, not {type(model).__name__}.")
    holdout, seed = real_number("holdout", holdout, below=1), whole_number("seed", seed, least=0)
    source = open_source(path, decimal)
    if isinstance(source, Path):
        paths, classes, layout, *parts = images_in(source, model, holdout, seed, size)
        train, rest = (
            Split(
                (
                    image_files.read_images([paths[at] for at in rows], layout, resize, normalize),
                    classes[rows],
                )
            )
            for rows in parts
        )
        return train, rest if len(rest[1]) else None
    used, own_rows = None, None
    if isinstance(source, Table):
        inputs, labels, used, target = _from_table(source, model, target, columns)
    else:
        inputs, labels, own_rows, target = _from_arrays(source, model, target)
    labels = matching.as_labels(labels, model)

    def split(rows: Array) -> Split:
        taken = {name: array[rows] for name, array in inputs.items()}
        made = Split((taken if len(taken) > 1 else next(iter(taken.values())), labels[rows]))
        made.columns, made.target = used, target
        return made

    kept, held = _rows(labels, holdout, seed, own_rows)
    return split(kept), split(held) if len(held) else None


def open_source(given: Any, decimal: str | None = None) -> Table | dict[str, Any] | Path:
    """A table, arrays by name, or a folder."""
    if decimal not in (None, ".", ","):
        raise UsageError(f"decimal is '.' or ',', not {decimal!r:.40}.")
    if isinstance(given, Table):
        return given
    if isinstance(given, Mapping):
        return {str(name): each for name, each in given.items()}
    if isinstance(given, tuple) and len(given) == 2:
        return {"x": given[0], "y": given[1]}
    if hasattr(given, "columns"):
        return table_files.from_frame(given)
    path = files.as_path(given)
    if path.is_dir():
        return path
    if (suffix := path.suffix.lower()) == ".npz":
        return _read_npz(path)
    if suffix in PARQUET:
        return table_files.read_parquet(path)
    if suffix in TABLES or not path.exists():
        return table_files.read_csv(path, decimal)
    raise FileError(f"'{path}' is none of {listing(SUFFIXES, 9)}, nor a folder of images. Save it as one.")


def _read_npz(path: Path) -> dict[str, Any]:
    with files.reading(path) as file:
        try:
            with zipfile.ZipFile(file) as archive:
                unpacked = sum(each.file_size for each in archive.infolist())
            if unpacked > MOST_NPZ_BYTES:
                raise FileError(f"'{path}' holds over {MOST_NPZ_BYTES // 2**30} GB. Give fit a memory map.")
            file.seek(0)
            return dict(np.load(file, allow_pickle=False))
        except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
            raise FileError(f"Cannot read '{path}' as arrays of numbers or text: {error}") from error


def _from_table(
    table: Table, model: Model, target: Any, columns: Sequence[str] | None
) -> tuple[dict[str, Array], Array, list[str], Any]:
    several = isinstance(target, list | tuple) and len(target) > 0
    given = target if several else [matching.usual_target(table, model) if target is None else target]
    targets = [table.find(name) for name in given]
    if columns is None:
        names = [name for name in table.columns if name not in targets]
    else:
        names = [table.find(name) for name in ([columns] if isinstance(columns, str) else columns)]
    if both := set(names) & set(targets):
        raise DataError(f"The column {listing(both)} is both an input and the target.")
    inputs, used = matching.table_inputs(table, names, model, columns is not None)
    if several:
        return inputs, np.column_stack([table.numbers(name) for name in targets]), used, targets
    (name,) = targets
    if table.is_numeric(name):
        return inputs, table.numbers(name), used, name
    labels, spellings = table.texts(name), dict[str, str]()
    for label in dict.fromkeys(labels):
        plain = "".join(filter(str.isprintable, unicodedata.normalize("NFKC", label))).casefold().rstrip(".")
        if (first := spellings.setdefault(plain, label)) != label and len(label) > 1:
            how = f"holds {label!r}, and earlier {first!r}. Spell a class in one way"
            raise table.fault(name, labels.tolist().index(label), how)
    return inputs, labels, used, name


def _from_arrays(
    given: dict[str, Any], model: Model, target: Any
) -> tuple[dict[str, Array], Array, int | None, str]:
    """Also returns how many of the rows are for training, if the arrays come split."""
    ports = matching.input_ports(model)
    if isinstance(nested := given.get("x"), Mapping | tuple):  # Several inputs.
        names = nested if isinstance(nested, Mapping) else [port.name for port in ports]
        parts = nested.values() if isinstance(nested, Mapping) else nested
        given = dict(zip(names, parts, strict=False)) | {name: given[name] for name in given if name != "x"}
    arrays, own_rows = _rejoined({name: as_array(each, f"'{name}'") for name, each in given.items()})
    rest = [name for name, array in arrays.items() if array.ndim and name not in model.inputs]
    if not rest or len(arrays) < 2:
        raise DataError(f"The data must hold inputs and a target, but has only {listing(arrays)}.")
    if target is None:
        target = matching.named_target(rest) or min(rest[::-1], key=lambda name: arrays[name].size)
    if not isinstance(target, str) or target not in arrays or not arrays[target].ndim:
        raise DataError(f"The data has no array {target!r}. {suggestion(str(target), rest)}")
    labels = arrays.pop(target)
    others = {name: array for name, array in arrays.items() if array.shape[:1] == labels.shape[:1]}
    usual = [name for name in others if folded(name) in ("x", "data", "inputs", "images", "features")]
    if len(ports) == 1 and ports[0].name not in others and len(found := usual or list(others)) == 1:
        others = {ports[0].name: others[found[0]]}
    if lacking := [port.name for port in ports if port.name not in others]:
        shapes = ", ".join(f"'{name}' {list(array.shape)}" for name, array in list(arrays.items())[:8])
        raise DataError(
            f"The input {listing(lacking)} needs one array with a row for each of the target's "
            f"{len(labels)}. The data has {shapes}."
        )
    if labels.shape[1:] == (1,):
        labels = labels[:, 0]
    return {port.name: matching.arranged(others[port.name], port) for port in ports}, labels, own_rows, target


def _rejoined(arrays: dict[str, Array]) -> tuple[dict[str, Array], int | None]:
    """`x_train` and `x_test` as one `x`."""
    by_lower = {name.lower(): array for name, array in arrays.items()}
    trained = [name for name in by_lower if name.endswith("_train") or name.startswith("train_")]
    for part in _HELD_OUT if len(trained) > 1 else ():
        pairs = {name: (by_lower[name], by_lower.get(name.replace("train", part))) for name in trained}
        if all(b is not None and a.ndim and b.ndim and a.shape[1:] == b.shape[1:] for a, b in pairs.values()):
            if len(lengths := {len(first) for first, _ in pairs.values()}) > 1:
                raise DataError(f"The arrays {listing(trained)} have unequal lengths.")
            joined: dict[str, Array] = {
                name.replace("train", "").strip("_"): np.concatenate(
                    [first, by_lower[name.replace("train", part)]]
                )
                for name, (first, _) in pairs.items()
            }
            return joined, lengths.pop()
    return arrays, None


class Images(NamedTuple):
    """A folder's images, unread. `kept` and `held` index those to train on and those held out."""

    paths: list[Path]
    labels: Array
    layout: image_files.Layout
    kept: Array
    held: Array


def images_in(folder: Path, model: Model, holdout: float, seed: int, size: int | None) -> Images:
    ports, parts = matching.input_ports(model), {e.name.lower(): e for e in image_files.subfolders(folder)}
    if len(ports) != 1:
        raise DataError(f"Images fill one input, but the model takes {listing(model.inputs)}.")
    has_split = "train" in parts and bool(image_files.subfolders(parts["train"]))
    paths, names = image_files.by_class(parts["train"] if has_split else folder)
    own_rows, held = None, [parts[name] for name in _HELD_OUT if has_split and name in parts]
    if held and image_files.subfolders(held[0]):  # A competition's test images have no classes.
        more, own_rows = image_files.by_class(held[0], least=1), len(paths)
        paths, names = paths + more[0], names + more[1]
    numbered = all(name.isdecimal() and len(name) < 10 for name in names)
    labels = matching.as_labels(np.array([int(name) for name in names] if numbered else names), model)
    layout = image_files.layout_of(ports[0], paths[0], size)
    return Images(paths, labels, layout, *_rows(labels, holdout, seed, own_rows))


def _rows(labels: Array, holdout: float, seed: int, own_rows: int | None) -> tuple[Array, Array]:
    """The rows to train on, and those to hold out. Each class keeps at least one for training."""
    count, rows = len(labels), np.arange(len(labels))
    if not count:
        raise DataError("The data has no rows.")
    if own_rows is not None:
        return rows[:own_rows], rows[own_rows:] if holdout else rows[:0]
    if holdout and count < 2:
        raise DataError("The data has one row, so none can be held out. Set the share held out to 0.")
    random = np.random.default_rng(seed)
    order = random.permutation(count)
    if labels.ndim == 1 and labels.dtype.kind != "f":
        # Spread each class evenly over the order, so that any first part of it has its share of each.
        _, classes, sizes = np.unique(labels[order].astype(str), return_inverse=True, return_counts=True)
        places = np.empty(count)
        places[np.argsort(classes, kind="stable")] = rows - np.repeat(np.cumsum(sizes) - sizes, sizes)
        last = places == sizes[classes] - 1
        order = order[np.argsort((places + 0.5) / sizes[classes] + last, kind="stable")]
    held = min(max(round(count * holdout), 1), count - 1) if holdout else 0
    return np.sort(order[held:]), np.sort(order[:held])
