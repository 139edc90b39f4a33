"""What the text of one cell means: nothing, yes or no, or a number as people write it."""

import functools
import math
import re
import unicodedata
from collections.abc import Iterable
from typing import Any

# These mean "no value" in any column.
GAPS = ("", "NA", "N/A", "#N/A", "n/a", "NaN", "nan", "NULL", "null", "<NA>", "?", "#DIV/0!", "#VALUE!")
# These do too in an input, but could name a class.
WEAK_GAPS = ("None", "-", "--", ".", "\N{EN DASH}", "\N{EM DASH}", "n.a.")
YES, NO = ("yes", "true", "y", "t"), ("no", "false", "n", "f")

_GAPS = frozenset(each.lower() for each in GAPS)
_ALL_GAPS = _GAPS | {each.lower() for each in WEAK_GAPS}
_TRUTH = {"yes": 1.0, "true": 1.0, "no": 0.0, "false": 0.0}
_PLAIN = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
# A sign or an accountant's brackets, a currency, the digits with their marks, and a currency or percent.
_WRITTEN = re.compile(
    r"(?P<before>\(?[-+]?[$€£¥]? ?[-+]?)(?P<digits>[\d.,][\d.,' ]{0,60}?)(?P<exponent>[eE][-+]?\d+)?"
    r"(?P<after>-? ?[%$€£¥]?\)?)",
    re.ASCII,
)
_SPELLING = str.maketrans({"\u2212": "-", "\u2019": "'"})
# By decimal mark. Thousands are in groups of three, but for India's leading groups of two.
_DIGITS = {
    mark: re.compile(rf"(\d*|[1-9]\d{{0,2}}(,\d\d)*([{other}' ]\d{{3}})+)([{mark}]\d*)?")
    for mark, other in (".,", ",.")
}


@functools.lru_cache(maxsize=2**14)
def folded(name: str) -> str:
    """A column's name without its letter case and punctuation."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name)).casefold()


def text_of(cell: Any) -> str:
    """Any cell as text, with "" for a missing one. Gaps in a column turn 3 into 3.0, which is still "3"."""
    if isinstance(cell, str):
        return cell
    if cell is None or type(cell).__name__ in ("NAType", "NaTType"):
        return ""
    if isinstance(cell, float):
        return "" if math.isnan(cell) else str(int(cell) if cell.is_integer() and abs(cell) < 1e16 else cell)
    return cell.decode(errors="replace") if isinstance(cell, bytes) else str(cell)


def is_gap(text: str, weak: bool = True) -> bool:
    return text.strip().lower() in (_ALL_GAPS if weak else _GAPS)


def number_in(text: str, decimal: str) -> float | None:
    """None if `text` is no number with this decimal mark."""
    if decimal == "." and _PLAIN.fullmatch(text):
        return float(text)
    if not text.isascii():  # Such as full-width digits and narrow spaces. 5² must not become 52.
        text = "".join(
            unicodedata.normalize("NFKC", each) if each.isdecimal() or not each.isnumeric() else each
            for each in text[:100]
        )
    if not (match := _WRITTEN.fullmatch(text.translate(_SPELLING).strip())):
        return None
    before, digits, exponent, after = match.groups("")
    if not digits.strip(".,") or not _DIGITS[decimal].fullmatch(digits) or ("(" in before) != (")" in after):
        return None
    value = float(re.sub(rf"[^\d{decimal}]", "", digits).replace(",", ".") + exponent)
    return (-value if "-" in before + after or "(" in before else value) / (100 if "%" in after else 1)


def is_number(text: str) -> bool:
    return number_in(text, ".") is not None or number_in(text, ",") is not None


def value_in(text: str, decimal: str) -> float | None:
    """As `number_in`, with NaN for a gap, and 1 and 0 for yes and no."""
    if (number := number_in(text, decimal)) is not None:
        return number
    word = text.strip().lower()
    if word.lstrip("+-") in ("inf", "infinity") and not word.startswith(("++", "--", "+-", "-+")):
        return float(word)
    return math.nan if word in _ALL_GAPS else _TRUTH.get(word)


def proved_mark(texts: Iterable[str]) -> str | None:
    """The decimal mark of the first number that can be read in one way only."""
    for text in texts:
        if "," in text or "." in text:
            marks = [mark for mark in ".," if number_in(text, mark) is not None]
            if len(marks) == 1:
                return marks[0]
    return None


def first_ambiguous(texts: Iterable[str]) -> str | None:
    """A number such as 1,234, whose value depends on the decimal mark."""
    for text in texts:
        if "," in text or "." in text:
            values = {number_in(text, mark) for mark in ".,"}
            if len(values) == 2 and None not in values:
                return text
    return None


def spelling_key(text: str) -> str:
    """The same for two spellings of one category. In a short code such as "Mb", letter case counts."""
    text = " ".join("".join(filter(str.isprintable, unicodedata.normalize("NFKC", text))).split())
    if is_gap(text):
        return ""
    if _PLAIN.fullmatch(text) and len(text) < 16:
        return text_of(float(text))
    return text.casefold() if len(text) > 2 else text
