"""Finds the inputs and the target among arrays by name, such as those of an `.npz` file."""

import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ortlab.base import files
from ortlab.base.arrays import Array, as_array
from ortlab.base.errors import DataError, FileError, listing, suggestion
from ortlab.data.matching import Interface, arranged, as_labels, named_target
from ortlab.data.splitting import HELD_OUT_NAMES, Split, split_rows
from ortlab.data.table.cells import folded
from ortlab.graph.signature import Port

MOST_NPZ_BYTES = 16 * 2**30


def read_npz(path: Path) -> dict[str, Any]:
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


def read_arrays(
    given: dict[str, Any], model: Interface, target: Any, holdout: float, seed: int
) -> tuple[Split, Split | None]:
    inputs, labels, target, own_rows = _matched(given, model.inputs, target)
    labels = as_labels(labels, model)

    def split(rows: Array) -> Split:
        taken = {name: array[rows] for name, array in inputs.items()}
        made = Split((taken if len(taken) > 1 else next(iter(taken.values())), labels[rows]))
        made.target = target
        return made

    kept, held = split_rows(labels, holdout, seed, own_rows)
    return split(kept), split(held) if len(held) else None


def _matched(
    given: dict[str, Any], ports: list[Port], target: Any
) -> tuple[dict[str, Array], Array, str, int | None]:
    """The inputs, the target, its name, and how many rows are for training if the arrays come split."""
    if isinstance(nested := given.get("x"), Mapping | tuple):  # Several inputs.
        names = nested if isinstance(nested, Mapping) else [port.name for port in ports]
        parts = nested.values() if isinstance(nested, Mapping) else nested
        given = dict(zip(names, parts, strict=False)) | {name: given[name] for name in given if name != "x"}
    arrays, own_rows = _rejoined({name: as_array(each, f"'{name}'") for name, each in given.items()})
    taken = [port.name for port in ports]
    rest = [name for name, array in arrays.items() if array.ndim and name not in taken]
    if not rest or len(arrays) < 2:
        raise DataError(f"The data must hold inputs and a target, but has only {listing(arrays)}.")
    if target is None:
        target = named_target(rest) or min(rest[::-1], key=lambda name: arrays[name].size)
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
    return {port.name: arranged(others[port.name], port) for port in ports}, labels, target, own_rows


def _rejoined(arrays: dict[str, Array]) -> tuple[dict[str, Array], int | None]:
    """`x_train` and `x_test` as one `x`."""
    by_lower = {name.lower(): array for name, array in arrays.items()}
    trained = [name for name in by_lower if name.endswith("_train") or name.startswith("train_")]
    for part in HELD_OUT_NAMES if len(trained) > 1 else ():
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
