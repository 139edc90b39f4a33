"""The record of a table's columns, which turns any later table into a graph's inputs."""

from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np

from ortlab.base.arrays import Array
from ortlab.base.errors import DataError, UsageError, listing, suggestion, warn
from ortlab.data import frames
from ortlab.data.preprocessor import Preparation
from ortlab.data.table.columns import KINDS, Column, Date, kind_of
from ortlab.data.table.sources import table_of
from ortlab.data.table.table import Table

UNUSED = "unused"
_DATE_ORDERS = {"day-first date": "d", "month-first date": "m"}
CHOICES = (*KINDS, *_DATE_ORDERS, UNUSED)


@dataclass(frozen=True)
class TablePreparation(Preparation):
    """`left_out` has the name of each column that is not used, and why."""

    kind, per_batch = "table", False
    columns: tuple[Column, ...]
    left_out: tuple[tuple[str, str], ...] = ()

    @classmethod
    def learn(cls, table: Table, kinds: Mapping[str, str], taken: Collection[str]) -> Self:
        """`kinds` overrides the choice for some columns. No input gets a name that is `taken`."""
        for name, kind in kinds.items():
            if kind not in CHOICES:
                raise UsageError(f"The kind of '{name}' is one of {listing(CHOICES, 9)}, not {kind!r:.40}.")
        columns, left_out, inputs = list[Column](), dict[str, str](), set(taken)
        for name in table.columns:
            asked = kinds.get(name)
            found = (
                "as asked" if asked == UNUSED else KINDS.get(asked, Date) if asked else kind_of(table, name)
            )
            if isinstance(found, str):
                left_out[name] = found
                continue
            spelled = frames.spelled_as_input(name) or "_"
            while spelled in inputs or (spelled != name and spelled in table.columns):
                spelled += "_"
            inputs.add(spelled)
            if asked in _DATE_ORDERS:
                columns.append(Date.learn(table, name, spelled, _DATE_ORDERS[asked]))
            else:
                columns.append(found.learn(table, name, spelled))
        named = [f"'{name}' ({why})" for name, why in left_out.items() if name not in kinds]
        listed = ", ".join(named[:12]) + (f" and {len(named) - 12} more" if len(named) > 12 else "")
        if not columns:
            raise DataError(f"No column is left to learn from: {listed}. Say what they hold with kinds=.")
        if named:
            warn(f"These columns are left out: {listed}. To use one, say what it holds with kinds=.")
        return cls(tuple(columns), tuple(left_out.items()))

    def accepts(self, raw: Any) -> bool:
        """A frame, a row, a list of rows, or a dict of columns. A dict of [N, 1] arrays is ready as it is."""
        if isinstance(raw, Mapping):
            return bool(raw) and not all(len(getattr(each, "shape", ())) == 2 for each in raw.values())
        if isinstance(raw, list):
            return bool(raw) and isinstance(raw[0], Mapping) and all(map(_is_cell, raw[0].values()))
        return frames.is_frame(raw) or _is_row(raw)

    def __call__(self, raw: Any) -> dict[str, Array]:
        frame = as_frame(raw)
        names = self.names_in(Table("The table", dict.fromkeys(frames.names_of(frame), np.empty(0))))
        wanted = set(names)
        table = table_of(frame.iloc[:, [str(name) in wanted for name in frame.columns]], "The table")
        pairs = zip(self.columns, names, strict=True)
        return {column.input: column.read(table, name)[:, None] for column, name in pairs}

    def names_in(self, table: Table) -> list[str]:
        """What `table` calls each of the columns."""
        own = {each.name for each in self.columns}
        names: list[str | None] = []
        for each in self.columns:
            found = (table.lookup(name) for name in (each.name, each.input))
            # A look-alike must not be another column of the record.
            names.append(next((n for n in found if n is not None and (n == each.name or n not in own)), None))
        if lacking := [each.name for each, name in zip(self.columns, names, strict=True) if name is None]:
            raise DataError(
                f"{table.source} lacks the column {listing(lacking)}, which the model was made for. "
                f"{suggestion(lacking[0], table.columns)}"
            )
        return [name for name in names if name is not None]

    def samples(self, raw: Any) -> list[Any]:
        return list(as_frame(raw).to_dict("records"))

    def get_config(self) -> dict[str, Any]:
        columns = [{"kind": each.kind, **asdict(each)} for each in self.columns]
        return {"columns": columns, "left_out": dict(self.left_out)}

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        columns = tuple(
            KINDS[each["kind"]](**{key: _frozen(value) for key, value in each.items() if key != "kind"})
            for each in config["columns"]
        )
        made = cls(columns, tuple(config["left_out"].items()))
        if not all(isinstance(cell, str) for row in made.describe() for cell in row):
            raise TypeError("a column's name is no text")
        return made

    def describe(self) -> list[tuple[str, ...]]:
        used = [(each.name, each.kind, each.treatment) for each in self.columns]
        return [*used, *((name, UNUSED, why) for name, why in self.left_out)]


def as_frame(raw: Any) -> Any:
    """A pandas frame of whatever `accepts` takes."""
    import pandas

    if frames.is_frame(raw):
        return frames.as_pandas(raw)
    if _is_row(raw) or (isinstance(raw, Mapping) and all(map(_is_cell, raw.values()))):
        raw = [dict(raw)]
    elif isinstance(raw, Mapping):
        raw = {
            name: np.ravel(np.array(each, getattr(each, "dtype", object)))
            if not hasattr(each, "iloc")
            else each.array
            for name, each in raw.items()
        }
    try:
        return pandas.DataFrame(raw)
    except ValueError as error:
        raise DataError(f"The columns do not make a table: {error}.") from error


def _is_row(raw: Any) -> bool:
    """Whether this is a pandas Series with the names of columns as its index."""
    return hasattr(raw, "iloc") and raw.ndim == 1 and raw.index.dtype.kind == "O"


def _is_cell(value: Any) -> bool:
    return not isinstance(value, list | tuple) and not getattr(value, "shape", ())


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
