"""The kinds of column. Each learns from the training rows, reads a later table, and writes its own nodes."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from ortlab.base.arrays import Array
from ortlab.base.errors import listing, warn
from ortlab.data.table import cells, dates, roles
from ortlab.data.table.nodes import Nodes
from ortlab.data.table.table import Table, factorized

MOST_CATEGORIES = 256
_SOFT_LIMIT = 3.0  # Standard deviations, beyond which a number grows only as its logarithm does.
_YEAR = 365.2425


@dataclass(frozen=True)
class Column(ABC):
    """`name` is the table's column, and `input` the graph's."""

    kind: ClassVar[str]
    dtype: ClassVar[int] = Nodes.STRING
    name: str
    input: str

    @classmethod
    @abstractmethod
    def learn(cls, table: Table, name: str, input: str) -> Self: ...

    @abstractmethod
    def read(self, table: Table, name: str) -> Array:
        """What the graph's input takes, from the column `name` of any table."""

    @classmethod
    @abstractmethod
    def features(cls, g: Nodes, columns: Sequence[Self]) -> list[tuple[str, int]]:
        """The nodes for all columns of this kind. Returns each matrix that they make, with its width."""

    @property
    @abstractmethod
    def treatment(self) -> str:
        """What is done to the column, for people."""

    @property
    @abstractmethod
    def neutral(self) -> float | str:
        """A value that says nothing of its row. A gap would not do, since gaps can be telling."""


@dataclass(frozen=True)
class Number(Column):
    """With `flagged`, the training rows had gaps. With `has_words`, they had text that counted as one."""

    kind, dtype = "number", Nodes.FLOAT
    median: float
    mean: float
    spread: float
    flagged: bool
    has_words: bool

    @classmethod
    def learn(cls, table: Table, name: str, input: str) -> Self:
        values = table.numbers(name, missing_ok=True, words_ok=True).astype(np.float64)
        gaps, column = np.isnan(values), table.columns[name]
        has_words = column.dtype == object and not all(map(cells.is_gap, set(column[gaps])))
        values[gaps] = median = 0.0 if gaps.all() else float(np.median(values[~gaps]))
        return cls(name, input, median, float(values.mean()), spread_of(values), bool(gaps.any()), has_words)

    def read(self, table: Table, name: str) -> Array:
        return table.numbers(name, missing_ok=True, words_ok=self.has_words)

    @classmethod
    def features(cls, g: Nodes, columns: Sequence[Self]) -> list[tuple[str, int]]:
        g.scope = "columns/numbers"
        raw = g.add("Concat", *(each.input for each in columns), axis=1)
        missing = g.add("IsNaN", raw)
        filled = g.add("Where", missing, g.constant([each.median for each in columns], "median"), raw)
        centred = g.add("Sub", filled, g.constant([each.mean for each in columns], "mean"))
        scaled = g.add("Div", centred, g.constant([each.spread for each in columns], "std"))
        limit = g.constant(_SOFT_LIMIT)
        found = [(g.add("Mul", g.add("Asinh", g.add("Div", scaled, limit)), limit), len(columns))]
        if flagged := [at for at, each in enumerate(columns) if each.flagged]:
            flags = g.add("Gather", g.add("Cast", missing, to=g.FLOAT), g.constant(flagged), axis=1)
            found.append((flags, len(flagged)))
        return found

    @property
    def treatment(self) -> str:
        flag = ", flagged" if self.flagged else ""
        return f"standardized: {self.mean:.4g} ± {self.spread:.4g}; a gap is {self.median:.4g}{flag}"

    @property
    def neutral(self) -> float:
        return self.median


@dataclass(frozen=True)
class Category(Column):
    """`spellings` has each category's spellings in the training rows, the most frequent first."""

    kind = "category"
    spellings: tuple[tuple[str, ...], ...]

    @classmethod
    def learn(cls, table: Table, name: str, input: str) -> Self:
        counts, groups = Counter(table.texts(name, missing_ok=True).tolist()), dict[str, list[str]]()
        for text, _ in counts.most_common():
            groups.setdefault(cells.spelling_key(text), []).append(text)
        sizes = Counter({key: sum(counts[text] for text in texts) for key, texts in groups.items()})
        # Among many, a category of one row teaches only that row, and leaves nothing to stand for new ones.
        least = 2 if len(groups) > 32 else 1
        kept = sorted(key for key, size in sizes.most_common(MOST_CATEGORIES) if size >= least) or [""]
        if "" in kept:
            groups[""] = list(dict.fromkeys([*cells.GAPS, *cells.WEAK_GAPS, *groups.get("", ())]))
        return cls(name, input, tuple(tuple(groups[key]) for key in kept))

    @property
    def categories(self) -> list[str]:
        return [spellings[0] for spellings in self.spellings if spellings[0]]

    def read(self, table: Table, name: str) -> Array:
        usual = {self._key(text): spellings[0] for spellings in self.spellings for text in spellings}
        codes, texts = factorized(table.texts(name, missing_ok=True))
        found: Array = np.array([usual.get(self._key(text), text) for text in texts], object)[codes]
        return found

    @classmethod
    def features(cls, g: Nodes, columns: Sequence[Self]) -> list[tuple[str, int]]:
        found = []
        for each in columns:
            g.scope = f"columns/{each.input}"
            places = {text: at for at, spellings in enumerate(each.spellings) for text in spellings}
            table: dict[str, Any] = {
                "keys_strings": list(places),
                "values_int64s": list(places.values()),
                "default_int64": -1,
            }
            index = g.add("LabelEncoder", each.input, domain="ai.onnx.ml", **table)
            found.append((g.one_hot(index, len(each.spellings)), len(each.spellings)))
        return found

    @property
    def treatment(self) -> str:
        gap = ", and a gap" if len(self.categories) < len(self.spellings) else ""
        return f"one-hot over {len(self.categories)}: {listing(self.categories, 4)}{gap}"

    @property
    def neutral(self) -> str:
        return "(none of the categories)"

    @staticmethod
    def _key(text: str) -> str:
        return cells.spelling_key(text)


@dataclass(frozen=True)
class YesNo(Category):
    """A category with two values, which the graph knows in all their usual spellings."""

    kind = "yes/no"

    @classmethod
    def learn(cls, table: Table, name: str, input: str) -> Self:
        seen = sorted(set(table.texts(name, missing_ok=True)))
        spellings = []
        for words in ((*cells.NO, "0"), (*cells.YES, "1")):
            usual = [case(word) for word in words for case in (str.lower, str.title, str.upper)]
            spellings.append(tuple(dict.fromkeys([*usual, *(t for t in seen if cls._key(t) in words)])))
        return cls(name, input, tuple(spellings))

    @property
    def treatment(self) -> str:
        return "one-hot over no and yes"

    @staticmethod
    def _key(text: str) -> str:
        return cells.spelling_key(text).lower()


@dataclass(frozen=True)
class Date(Column):
    """`form` is how the training rows wrote it, such as "d.m.y". `mean` and `spread` are in days."""

    kind = "date"
    form: str
    median: str
    mean: float
    spread: float
    flagged: bool
    has_time: bool

    @classmethod
    def learn(cls, table: Table, name: str, input: str, first: str = "") -> Self:
        """`first` is "d" or "m", if the user has said which comes first."""
        column, form = table.columns[name], dates.ISO
        if column.dtype.kind != "M":
            forms = dates.fitting_forms(factorized(column := table.texts(name, missing_ok=True))[1])
            form, *others = [each for each in forms if each[0] == first] or forms or [form]
            if others:
                warn(
                    f"{table.source}: the dates in '{name}' fit both {form} and {others[0]}, and are read as "
                    f"{form}. To choose, give kinds={{{name!r}: 'day-first date'}} or 'month-first date'."
                )
            odd = (
                text for text in column[:100] if not cells.is_gap(text) and not dates.graph_reads(text, form)
            )
            if example := next(odd, None):
                warn(
                    f"{table.source}: ortlab reads dates such as {example[:40]!r} in '{name}'. Outside it, "
                    "the saved file needs them as 2024-03-14 or 2024-03-14 15:30."
                )
        moments = cls._moments(table, name, form)
        known = moments[~np.isnat(moments)] if not np.isnat(moments).all() else np.zeros(1, moments.dtype)
        days = known.astype("datetime64[D]")
        counted, hours = days.astype(np.int64), (known - days).astype("timedelta64[h]")
        median = str(np.sort(days)[len(days) // 2])
        flagged, has_time = len(known) < len(moments), bool((hours != hours[0]).any())
        return cls(name, input, form, median, float(counted.mean()), spread_of(counted), flagged, has_time)

    def read(self, table: Table, name: str) -> Array:
        moments = self._moments(table, name, self.form)
        return np.where(np.isnat(moments), "", np.datetime_as_string(moments, "m")).astype(object)

    @classmethod
    def features(cls, g: Nodes, columns: Sequence[Self]) -> list[tuple[str, int]]:
        found = []
        for each in columns:
            g.scope = f"columns/{each.input}"
            days, hour, present = dates.taken_apart(g, each.input, each.form, each.median)
            real = g.add("Cast", days, to=g.FLOAT)
            trend = g.add("Div", g.add("Sub", real, g.constant(each.mean)), g.constant(each.spread))
            angles = g.add("Mul", real, g.constant([2 * math.pi / _YEAR, 4 * math.pi / _YEAR]))
            found += [(trend, 1), (g.add("Sin", angles), 2), (g.add("Cos", angles), 2)]
            found.append((g.one_hot(g.add("Mod", days, g.constant(7)), 7), 7))
            if each.has_time:
                found.append((g.one_hot(hour, 24), 24))
            if each.flagged:
                found.append((g.add("Cast", g.add("Not", present), to=g.FLOAT), 1))
        return found

    @property
    def treatment(self) -> str:
        hour, flag = ", hour" if self.has_time else "", ", flagged" if self.flagged else ""
        return f"{self.form}: trend, season, weekday{hour}; a gap is {self.median}{flag}"

    @property
    def neutral(self) -> str:
        return self.median

    @staticmethod
    def _moments(table: Table, name: str, form: str) -> Array:
        if table.columns[name].dtype.kind == "M":
            return dates.parsed(table.columns[name], form)
        texts = table.texts(name, missing_ok=True)
        moments = dates.parsed(texts, form)
        for row in np.flatnonzero(np.isnat(moments)).tolist():
            if not cells.is_gap(texts[row]):
                raise table.fault(
                    name, row, f"holds {texts[row][:40]!r}, which is no date in the form {form}"
                )
        return moments


KINDS: dict[str, type[Column]] = {each.kind: each for each in (Number, Category, YesNo, Date)}


def spread_of(values: Array) -> float:
    """The standard deviation, or 1 where float32 would see nothing but rounding."""
    spread = float(values.std())
    return spread if spread > max(1e-7 * abs(float(values.mean())), 1e-30) else 1.0


def kind_of(table: Table, name: str) -> type[Column] | str:
    """The kind of a column, or else why it is left out."""
    column = table.columns[name]
    if table.holds_vectors(name):
        return "holds lists"
    if roles.is_id(table, name):
        return "an id"
    codes, distinct = factorized(column)
    if len(distinct) == 1:
        return "empty" if cells.is_gap(cells.text_of(distinct[0])) else "has only one value"
    if column.dtype.kind == "M":
        return Date
    coded = roles.is_named_like_id(name) and column.dtype.kind in "iuO"  # Such as a shop's number.
    if table.is_numeric(name) and not coded and (name not in table.categories or len(distinct) > 32):
        return Number
    filled = np.array([not cells.is_gap(cells.text_of(each)) for each in distinct])
    if column.dtype == object:
        if {text.strip().lower() for text in np.array(distinct, object)[filled]} <= {*cells.YES, *cells.NO}:
            return YesNo
        if dates.fitting_forms(distinct):
            return Date
    counts = np.bincount(codes)[filled]
    if len(counts) > 4 and 2 * (counts == 1).sum() > counts.sum():
        return (
            "free text" if roles.holds_sentences(table, name) else "an id or a name: most values occur once"
        )
    return Category
