"""Decides which of a table's columns fill the inputs of a graph that was not made for it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from ortlab.base.arrays import Array
from ortlab.base.errors import DataError, listing, warn
from ortlab.data import frames
from ortlab.data.matching import Interface, arranged, width_of
from ortlab.data.table import cells, roles
from ortlab.data.table.cells import folded
from ortlab.data.table.table import Table, factorized
from ortlab.graph.signature import FLOATS, Port, shape_text

_FLOAT32_MAX = float(np.finfo(np.float32).max)


class Matched(NamedTuple):
    """For each input, the names of its columns and their checked values. `categories` are the new ones."""

    ports: list[Port]
    names: dict[str, list[str]]
    values: dict[str, list[Array]]
    categories: dict[str, list[str]]

    def take(self, rows: Array) -> dict[str, Array]:
        return {port.name: arranged(_joined(self.values[port.name], rows, port), port) for port in self.ports}


def match_columns(table: Table, names: list[str], model: Interface, chosen: bool, kept: Array) -> Matched:
    """`chosen` columns must all be used. A category that no `kept` row has is numbered last."""
    ports, by_name = model.inputs, {folded(name): name for name in names}
    if len(ports) > 1 or (
        not chosen and width_of(ports[0]) in (1, None) and folded(ports[0].name) in by_name
    ):
        if lacking := [port.name for port in ports if folded(port.name) not in by_name]:
            raise DataError(
                f"{table.source} has no column for the input {listing(lacking)}. It has {listing(names)}."
            )
        used = {
            port.name: [port.name if port.name in names else by_name[folded(port.name)]] for port in ports
        }
    else:
        used = {ports[0].name: _for_one_input(table, names, model, chosen)}
    matched = Matched(ports, used, {}, {})
    for port in ports:
        matched.values[port.name] = [
            table.texts(name, missing_ok=True)
            if port.dtype == TensorProto.STRING
            else _numbers(table, name, model, kept, matched.categories)
            for name in used[port.name]
        ]
    return matched


def _for_one_input(table: Table, names: list[str], model: Interface, chosen: bool) -> list[str]:
    (port,) = model.inputs
    if known := model.record.columns.get(port.name):
        if all(found := [table.lookup(name) for name in known]) and set(found) <= set(names):
            return [name for name in found if name]
        if not frames.are_positions(known) and table.named and any(found):
            lacking = [name for name, own in zip(known, found, strict=True) if own not in names]
            raise DataError(
                f"{table.source} lacks the column {listing(lacking)}, which '{port.name}' was trained on. "
                f"It has {listing(names)}."
            )
    used = names if chosen else _fitting(table, names, port)
    if not used:
        raise DataError(f"{table.source} has no column for the input '{port.name}', besides the target.")
    if width_of(port) not in (None, count := _count(table, used)):
        left = f", without {listing(name for name in names if name not in used)}" if used != names else ""
        raise DataError(
            f"{table.source} has {count} values in each row besides the target, in {listing(used)}{left}. "
            f"But the input '{port.name}' takes {width_of(port)}: {shape_text(port.shape)}. Choose the "
            "columns, or make a model for this table with ortlab.from_table."
        )
    if left_out := [name for name in names if name not in used]:
        warn(f"{table.source}: the column {listing(left_out)} is left out. To choose, give columns=.")
    elif not chosen and (ids := [name for name in used if roles.is_id(table, name)]):
        warn(f"{table.source}: {listing(ids)} looks like an id, but '{port.name}' is only filled with it.")
    if known and not frames.are_positions(known):
        warn(f"{table.source} has none of the columns {listing(known)}, so it is read by position.")
    return used


def _fitting(table: Table, names: list[str], port: Port) -> list[str]:
    """Ids go first, then names and sentences, and then all text, until the rest fills the input."""
    width, wants_text = width_of(port), port.dtype == TensorProto.STRING
    plain = [name for name in names if not roles.is_id(table, name)]
    if wants_text:
        options = [plain, [name for name in plain if not table.is_numeric(name)], names]
        return next((each for each in options if len(each) == (width or 1)), options[1])
    numeric = [name for name in plain if table.is_numeric(name)]
    others = set(plain) - set(numeric)
    usable = [name for name in plain if name not in others or _holds_categories(table, name)]
    if width is None:
        return numeric
    # An id must not stand in for a column that cannot be used. Only a table of numbers may need its id.
    options = [usable, numeric] if others else [usable, names]
    return next((each for each in options if _count(table, each) == width), usable)


def _count(table: Table, names: Sequence[str]) -> int:
    return sum(np.size(table.columns[name][0]) for name in names)


def _holds_categories(table: Table, name: str) -> bool:
    column = table.columns[name]
    return column.dtype == object and len(set(column)) <= max(2, len(column) / 2)


def _numbers(table: Table, name: str, model: Interface, kept: Array, new: dict[str, list[str]]) -> Array:
    """A column of categories gets the number of each."""
    known = next((each for key, each in model.record.categories.items() if table.lookup(key) == name), None)
    if known is None and (table.is_numeric(name) or table.columns[name].dtype.kind == "M"):
        return table.numbers(name, model.imputes)
    codes, texts = factorized(table.texts(name, model.imputes))
    if known is None:
        values = {text: cells.value_in(text, ".") for text in texts}
        if None not in values.values():
            if len(values) == 2 and set(values.values()) == {
                0,
                1,
            }:  # So that a later frame may say "yes" too.
                new[name] = sorted(texts, key=lambda text: values[text] == 1)
            return table.numbers(name, model.imputes)
        if name not in table.categories:
            if not _holds_categories(table, name) or any(map(cells.is_number, texts)):
                return table.numbers(name)  # Which names the first cell that is no number.
            warn(f"{table.source}: the categories of '{name}' are numbered from 0, in sorted order.")
        trained = {texts[code] for code in set(codes[kept])}
        ordered = sorted(filter(None, texts), key=lambda text: (text not in trained, text))
        known = new[name] = table.categories.get(name) or ordered
    places = {"": np.nan} | {category: at for at, category in enumerate(known)}
    if unknown := [at for at, text in enumerate(texts) if text not in places]:
        how = f"holds {texts[unknown[0]]!r}, but its categories in training were {listing(known, 12)}"
        raise table.fault(name, int((codes == unknown[0]).argmax()), how)
    numbers: Array = np.array([places[text] for text in texts])[codes]
    return numbers


def _joined(columns: list[Array], rows: Array, port: Port) -> Array:
    """It is filled column by column, in its final type, so that a large table is not held twice."""
    dtype = np.result_type(*{column.dtype for column in columns})
    if port.dtype in FLOATS and dtype.kind != "O":
        large = any(
            np.fmax.reduce(np.abs(each), None) > _FLOAT32_MAX for each in columns if each.dtype == np.float64
        )
        dtype = np.dtype(np.float64 if large else np.float32)  # `fit` then names the value.
    joined, at = (
        np.empty((len(rows), sum(column[0].size if column.ndim > 1 else 1 for column in columns)), dtype),
        0,
    )
    for column in columns:
        part = column[rows].reshape(len(rows), -1)
        joined[:, at : at + part.shape[1]], at = part, at + part.shape[1]
    return joined
