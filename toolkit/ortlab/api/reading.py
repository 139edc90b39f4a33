"""`ortlab.read_data`, which hands each kind of data to its reader."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ortlab.api.model import Model
from ortlab.base import files
from ortlab.base.errors import DataError, FileError, UsageError, listing, real_number, whole_number
from ortlab.base.files import PathLike
from ortlab.base.resource_errors import guarded
from ortlab.base.typing import ArrayLike
from ortlab.data import array_files, frames
from ortlab.data.splitting import Split
from ortlab.data.table import Table, open_table, sources
from ortlab.data.text import TextPreparation, passages
from ortlab.reading import photos, tables, texts
from ortlab.reading.tables import interface_of

if TYPE_CHECKING:
    from pandas import DataFrame

__all__ = ["SUFFIXES", "Split", "open_source", "read_data"]

SUFFIXES = (*sources.SUFFIXES, ".npz")


@guarded
def read_data(
    path: PathLike | DataFrame | tuple[ArrayLike, ArrayLike] | Mapping[str, ArrayLike],
    model: Model | None = None,
    target: PathLike | int | Sequence[str | int] | None = None,
    holdout: float = 0.2,
    seed: int = 0,
    *,
    columns: Sequence[str] | None = None,
    decimal: str | None = None,
    sheet: str | None = None,
    scale: bool | None = None,
    text: str | int | Sequence[str] | None = None,
    resize: str | None = None,
    normalize: str | tuple[ArrayLike, ArrayLike] | None = None,
    size: int | None = None,
    augment: Sequence[str] | Callable[..., object] | None = None,
) -> tuple[Split, Split | None]:
    """Read a table, arrays or images in the form that a model takes, and hold out a part for validation.

    Args:
        path: A CSV file, a workbook, a Parquet or `.npz` file, or a folder with a folder of images for each
            class, or with the folders `images` and `masks`. A table may name image files. A data frame, a
            pair `(inputs, target)` or a dict of arrays serves too.
        model: Its inputs decide the shapes, and its output whether whole numbers are classes. With none, a
            table's columns stay as they are, in a pandas frame, for `from_table`.
        target: The column or array to predict, by name or position, or a list of columns. By default the one
            that the model learned, or one named `target`, `label`, `class` or `y`; or else a table's only
            text column or its last, or the smallest array. A doubtful choice comes with a warning.
            For a folder of images, the folder of their masks.
        holdout: The share of each class that is held out. Data with a split of its own, such as `train/` and
            `val/`, or `x_train` and `x_test`, keeps that one.
        seed: Decides which samples are held out.
        columns: The columns that are inputs, in order. By default those that the model learned from, or else
            all others; if those are too many for the model, ids and text are left out.
        decimal: "." or ",", for a file whose numbers could be read in two ways.
        sheet: The name of a workbook's sheet. By default the largest.
        scale: Whether the model gets nodes that standardize a table's columns. By default it does if it is
            untrained and their sizes are far from 1. So does a new head, for a numeric target.
        text: For a model of texts, the column that holds them, or two columns for pairs. By default the only
            one with sentences.
        resize: "crop" scales an image and keeps its middle. "stretch" keeps all of it. This and the next two
            follow `model.preprocessor`. With no record, images are cropped, or stretched if they have masks.
        normalize: The pixels' range, "0..1", "-1..1" or "0..255"; "imagenet"; or `(mean, std)` for pixels
            from 0 to 1. With no record, "0..1".
        size: The side of the images, if the model leaves it free. With no record, the first image's shorter
            side, up to 224.
        augment: Random changes to the training images: a list of "crop", "flip", "rotate" and "color", or a
            function of a Pillow image. With masks, a function takes and returns the image and its mask.

    Returns:
        `(train, validation)`, each a `Split` that `fit` takes. With `holdout=0`, `validation` is None.

    Example:
        >>> with open("leaves.csv", "w") as file:
        ...     for row in ["length,width,species", "5,1,elm", "6,2,elm", "1,4,oak", "2,5,oak"]:
        ...         print(row, file=file)
        >>> train, validation = ortlab.read_data("leaves.csv", target="species", holdout=0.25)
        >>> model = ortlab.from_table(train)
        >>> history = ortlab.Session(model).fit(train, validation)
        >>> train.columns, model.classes
        (['length', 'width'], ['elm', 'oak'])
    """
    if not isinstance(model, Model | None):
        raise UsageError(
            f"read_data's second argument is a model or None, not {model!r:.40}. Name the target: target=..."
        )
    if not isinstance(scale, bool | None):
        raise UsageError(f"scale is True, False or None, not {scale!r:.40}.")
    holdout, seed = real_number("holdout", holdout, below=1), whole_number("seed", seed, least=0)
    if isinstance(path, tuple) and len(path) == 2 and frames.is_frame(path[0]):
        path, target = _joined(*path)
    preparation = model.core.preprocessor.preparation if model else None
    if isinstance(preparation, TextPreparation):
        if preparation.causal and passages.names_a_file(path):
            return texts.read_passages(preparation, files.as_path(path), holdout)  # type: ignore[arg-type]
    elif text is not None:
        raise UsageError("text= needs a model with its tokenizer. Load it from a folder or from 'hf://...'.")
    source = open_source(path, decimal, sheet)
    options = photos.PhotoOptions(resize, normalize, size, augment)
    if model and isinstance(source, Table) and photos.picture_columns(model.core, source):
        folder = files.as_path(path).parent if isinstance(path, str | os.PathLike) else Path()
        return photos.read_table(model.core, source, folder, target, holdout, seed, options, scale)
    if augment and not isinstance(source, Path):
        raise UsageError("augment= is for a folder of images, or for a table of their file names.")
    if isinstance(source, Table):
        if model is None:
            return tables.read_as_it_is(source, target, columns, holdout, seed)
        if isinstance(preparation, TextPreparation):
            return texts.read_table(model.core, preparation, source, target, text, holdout, seed, scale)
        return tables.read_for(model.core, source, target, columns, holdout, seed, scale)
    if model is None:
        raise UsageError("Arrays and images take their shapes from a model. Give it: read_data(data, model).")
    if scale:
        raise UsageError("scale=True is for a table. Make a data frame of the arrays.")
    if isinstance(source, Path):
        return photos.read_folder(model.core, source, target, holdout, seed, options)
    return array_files.read_arrays(source, interface_of(model.core), target, holdout, seed)


def open_source(
    given: Any, decimal: str | None = None, sheet: str | None = None
) -> Table | dict[str, Any] | Path:
    """A table, arrays by name, or a folder."""
    if isinstance(given, Mapping):
        return {str(name): each for name, each in given.items()}
    if isinstance(given, tuple) and len(given) == 2:
        return {"x": given[0], "y": given[1]}
    if not isinstance(given, Table) and not frames.is_frame(given):
        path = files.as_path(given)
        if path.is_dir():
            return path
        if path.suffix.lower() == ".npz":
            return array_files.read_npz(path)
        if path.suffix.lower() not in SUFFIXES and path.exists():
            raise FileError(
                f"'{path}' is none of {listing(SUFFIXES, 12)}, nor a folder of images. Save it as one."
            )
    return open_table(given, decimal, sheet)


def _joined(frame: Any, target: Any) -> tuple[Any, list[str]]:
    """A pair `(frame, target)` as one table, and the names of the target's columns in it."""
    table, given = sources.table_of(frame), sources.target_table(target)
    if given.rows != table.rows:
        raise DataError(f"The frame has {table.rows} rows, and the target has {given.rows}.")
    names = {name: f"{name} (target)" if name in table.columns else name for name in given.columns}
    columns = table.columns | {names[name]: column for name, column in given.columns.items()}
    categories = table.categories | {names[name]: each for name, each in given.categories.items()}
    return replace(table, columns=columns, categories=categories), list(names.values())
