"""Reads dates that are written as text, and takes them apart inside a graph."""

import functools
import re
from typing import NamedTuple

import numpy as np

from ortlab.base.arrays import Array
from ortlab.data.table import cells
from ortlab.data.table.nodes import Nodes
from ortlab.data.table.table import factorized

ISO = "y-m-d"
_FORMS = (ISO, "y/m/d", "y.m.d", "d.m.y", "m/d/y", "d/m/y", "d-m-y", "m-d-y")
_PARTS = {"m": "0?[1-9]|1[0-2]", "d": r"0?[1-9]|[12]\d|3[01]"}
_TIME = r"(?:[T ](?:[01]?\d|2[0-3]):\d\d(?::\d\d(?:\.\d+)?)?(?:Z| ?UTC|[-+]\d\d:?\d\d)?)?"
_ZONE = re.compile(r"(?<=:\d\d)(\.\d+)?(Z| ?UTC|[-+]\d\d:?\d\d)$")
_NUMERIC = re.compile(r"\d{1,4}([-/.])\d\d?\1\d{1,4}([T ,]+\d\d?:\d\d.*)?|\d{4}-\d\d")
_MONTH = re.compile(
    r"(?=.*\d\d)(?=.*\b(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\b).{6,40}", re.I
)
_MONTH_ONLY = r"\d{4}-\d\d"
_DAYS_TO_1970 = 719_469
_FIRST_OF_1900S = 69  # Of years in two digits, as POSIX has it.


class Parts(NamedTuple):
    """Integer values in a graph. `days` counts from 1 January 1970."""

    days: str
    hour: str
    present: str


def fitting_forms(texts: list[str]) -> list[str]:
    """The forms, such as "d/m/y", in which nearly all of these are dates. Several if they are ambiguous."""
    texts = [text.strip() for text in texts if not cells.is_gap(text)]
    sample = texts[:: len(texts) // 2000 + 1]
    if not sample or not all(_NUMERIC.fullmatch(text) or _MONTH.fullmatch(text) for text in sample[:5]):
        return []
    numeric = [text for text in sample if _NUMERIC.fullmatch(text)]
    forms = [form for form in _FORMS if all(_as_iso(text, form) for text in numeric)]
    forms = forms[:1] if forms[:1] == [ISO] else forms
    return forms if forms and not np.isnat(parsed(np.array(sample, object), forms[0])).any() else []


def graph_reads(text: str, form: str) -> bool:
    """Whether `taken_apart` knows this spelling of a date."""
    return any(
        re.fullmatch(each, text) for each in (_pattern(form) + _TIME, _pattern(ISO) + _TIME, _MONTH_ONLY)
    )


@functools.cache
def _pattern(form: str) -> str:
    """For Python and for the runtime's RE2. A year that comes last may have two digits."""
    parts = _PARTS | {"y": r"\d{4}" if form[0] == "y" else r"\d\d(?:\d\d)?"}
    return re.escape(form[1]).join(f"(?P<{part}>{parts[part]})" for part in form.split(form[1]))


def _as_iso(text: str, form: str) -> str | None:
    """A date in `form` with its year first. One that has four digits first is taken as it is."""
    if re.match(r"\d{4}-\d\d?(-\d\d?\b|-\d\dT|$)", text):
        return text
    if not (match := re.fullmatch(rf"{_pattern(form)}(?P<time>[T ,].*)?", text)):
        return None
    year = int(match["y"])
    year += 0 if len(match["y"]) == 4 else 2000 if year < _FIRST_OF_1900S else 1900
    return (
        f"{year:04}-{int(match['m']):02}-{int(match['d']):02} {(match['time'] or '').lstrip('T ,')}".strip()
    )


def parsed(column: Array, form: str) -> Array:
    """datetime64, with NaT for a gap and for what is no date. A time zone is ignored."""
    if column.dtype.kind == "M":
        return column.astype("datetime64[s]")
    import pandas

    codes, texts = factorized(column)
    texts = [_ZONE.sub("", text.strip()) for text in texts]
    spelled = pandas.Series(
        [text if _MONTH.fullmatch(text) else _as_iso(text, form) for text in texts], dtype=object
    )
    found = pandas.to_datetime(spelled, format="ISO8601", errors="coerce", utc=True).astype(
        "datetime64[s, UTC]"
    )
    if (
        left := found.isna() & spelled.notna()
    ).any():  # Such as "5 March 2024" and "3:15 PM", which are slow.
        slow = pandas.to_datetime(spelled[left], format="mixed", errors="coerce", utc=True)
        found[left] = slow.astype("datetime64[s, UTC]")
    moments: Array = found.dt.tz_localize(None).to_numpy("datetime64[s]")[codes]
    return moments


def taken_apart(g: Nodes, text: str, form: str, usual: str) -> Parts:
    """`text` is [N, 1], in ISO 8601 or in `form`. Anything else is missing, and becomes `usual`."""
    forms = list(dict.fromkeys([ISO, form]))
    found: list[tuple[str, str]] = []
    is_month = g.add("RegexFullMatch", text, pattern=_MONTH_ONLY)
    text = g.add("Where", is_month, g.add("StringConcat", text, g.constant("-01")), text)
    for each in forms:
        separator, order = each[1], each.split(each[1])
        valid = g.add("RegexFullMatch", text, pattern=_pattern(each) + _TIME)
        filler = separator.join(dict(zip("ymd", usual.split("-"), strict=True))[part] for part in order)
        date, time = _pieces(g, g.add("Where", valid, text, g.constant(filler)), "T", "0:0", 2)
        date, time = _pieces(
            g, g.add("StringConcat", g.add("StringConcat", date, g.constant(" ")), time), " ", "", 2
        )
        parts = dict(zip(order, _pieces(g, date, separator, "", 3), strict=True))
        (hour,) = _pieces(g, time, ":", "", 1)
        numbers = g.add("Concat", parts["y"], parts["m"], parts["d"], hour, axis=1)
        found.append((valid, g.add("Cast", numbers, to=g.INT64)))
    present, numbers = found[0]
    for valid, others in found[1:]:
        present, numbers = g.add("Or", present, valid), g.add("Where", valid, others, numbers)
    year, month, day, hour = (g.add("Gather", numbers, g.constant([at]), axis=1) for at in range(4))
    if form[0] != "y":
        century = g.add(
            "Where", g.add("Less", year, g.constant(_FIRST_OF_1900S)), g.constant(2000), g.constant(1900)
        )
        year = g.add("Where", g.add("Less", year, g.constant(100)), g.add("Add", year, century), year)
    return Parts(_days(g, year, month, day), hour, present)


def _pieces(g: Nodes, text: str, separator: str, appended: str, count: int) -> list[str]:
    """The first `count` pieces of each text. `appended` is one more, for a text with too few."""
    if appended:
        text = g.add("StringConcat", text, g.constant(separator + appended))
    pieces = g.add("StringSplit", text, delimiter=separator, outputs=2)
    return [g.add("Gather", pieces, g.constant(at), axis=2) for at in range(count)]


def _days(g: Nodes, year: str, month: str, day: str) -> str:
    """The year is taken to begin in March, which puts a leap day at its end."""

    def op(name: str, a: str, b: str | int) -> str:
        return g.add(name, a, g.constant(b) if isinstance(b, int) else b)

    since_march = op("Mod", op("Add", month, 9), 12)
    year = op("Sub", year, op("Div", since_march, 10))
    leap_days = op("Add", op("Sub", op("Div", year, 4), op("Div", year, 100)), op("Div", year, 400))
    in_year = op("Add", op("Div", op("Add", op("Mul", since_march, 153), 2), 5), day)
    return op("Sub", op("Add", op("Add", op("Mul", year, 365), leap_days), in_year), _DAYS_TO_1970)
