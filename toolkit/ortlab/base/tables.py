"""Rows of text as a plain table, as HTML, as a data frame and as CSV."""

import csv
import io
from collections.abc import Mapping, Sequence
from html import escape
from typing import Any, NamedTuple

from ortlab.base import files
from ortlab.base.errors import InstallationError

Rows = Sequence[Sequence[str]]
# A handler of each heading, so that a saved page sorts with no kernel. Cells without a number stay last.
_SORT = (
    "const at = this.cellIndex, body = this.closest('table').tBodies[0];"
    "const sign = this.ariaSort === 'ascending' ? -1 : 1;"
    "for (const each of this.parentNode.cells) { each.ariaSort = null; each.lastChild.textContent = ''; }"
    "this.ariaSort = sign > 0 ? 'ascending' : 'descending';"
    "this.lastChild.textContent = sign > 0 ? '▴' : '▾';"
    "const key = (row) => sign * row.cells[at].dataset.key;"
    "body.append(...[...body.rows].sort((a, b) => isNaN(key(a)) - isNaN(key(b)) || key(a) - key(b)));"
)


class Sorting(NamedTuple):
    """`keys` has a number for each cell below the header. The rows come sorted by `column`, and the first
    `winners` of them are marked."""

    keys: Sequence[Sequence[float]]
    column: int
    descending: bool
    winners: int


def shown(text: str, most: int = 200) -> str:
    """XML and terminals cannot take control characters, and a box cannot hold any length."""
    if not (text := text[:1000]).isprintable():
        text = "".join(each if each.isprintable() else "\N{REPLACEMENT CHARACTER}" for each in text)
    return text if len(text) <= most else f"{text[: most // 2]}…{text[-most // 2 + 1 :]}"


def count_text(count: float) -> str:
    units = ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k"))
    return next(
        (f"{count / size:.3g}{unit}" for size, unit in units if count >= size * 0.9995), f"{count:.3g}"
    )


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def bytes_text(count: float) -> str:
    units = ((1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "kB"))
    return next(
        (f"{count / size:.3g} {unit}" for size, unit in units if count >= size * 0.9995), f"{count:.0f} B"
    )


def as_text(rows: Rows, left: int) -> str:
    """The first row is the header. The first `left` columns hold words, and the others numbers."""
    rows = [[shown(cell, 70) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = (
        "  ".join(
            cell.ljust(width) if at < left else cell.rjust(width)
            for at, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        for row in rows
    )
    return "\n".join(line.rstrip() for line in lines)


def as_html(rows: Rows, left: int, notes: Sequence[str] = (), sorting: Sorting | None = None) -> str:
    """Words wrap and the table scrolls, so that a narrow page cuts nothing off. Leading spaces indent."""

    def cell(text: str, row: int, at: int) -> str:
        indent = 0.3 + (len(text) - len(text.lstrip(" "))) / 2
        form = f"text-align: {'left' if at < left else 'right'}; padding: 0.3em 0.3em 0.3em {indent:g}em"
        form += "; word-break: break-word; min-width: 6em" * (at == 0)
        tag, content = "td" if row else "th", escape(shown(text.lstrip(" "), 90))
        if sorting is None:
            return f'<{tag} style="{form}">{content}</{tag}>'
        form += "; padding-left: 1.2em" * (at >= left)
        if row:
            form += "; font-weight: bold" * (row <= sorting.winners)
            return f'<td style="{form}" data-key="{sorting.keys[row - 1][at]}">{content}</td>'
        return _heading(content, form, sorting.descending if at == sorting.column else None)

    head, *lines = (
        f"<tr>{''.join(cell(text, row, at) for at, text in enumerate(texts))}</tr>"
        for row, texts in enumerate(rows)
    )
    body = "".join(lines)
    table = f'<table style="margin: 0; font-size: 12px"><thead>{head}</thead><tbody>{body}</tbody></table>'
    foot = "<br>".join(escape(shown(note, 400)) for note in notes)
    foot = foot and f'<div style="max-width: 42em; margin: 0.4em 0.3em; font-size: 12px">{foot}</div>'
    # The class keeps MathJax from reading a name between dollar signs as a formula.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><div style="overflow-x: auto">{table}</div>{foot}</div>'
    )


def _heading(content: str, form: str, descending: bool | None) -> str:
    """One that sorts its table at a click. `descending` is None unless the rows are in its order."""
    order, arrow = {None: ("none", ""), False: ("ascending", "▴"), True: ("descending", "▾")}[descending]
    return (
        f'<th style="{form}; cursor: pointer; user-select: none" title="Click to sort" aria-sort="{order}" '
        f'onclick="{escape(_SORT, quote=False)}">{content}'
        f"<span>{arrow}</span></th>"
    )


def as_frame(data: Any, columns: Sequence[str] | None = None) -> Any:
    try:
        import pandas
    except ImportError as error:
        raise InstallationError("A data frame needs pandas: pip install pandas") from error
    return pandas.DataFrame(data, columns=columns)


def write_csv(columns: Mapping[str, Sequence[Any]], path: files.PathLike) -> None:
    """None is left empty. Text that a spreadsheet would run as a formula gets a quote in front."""

    def cell(value: Any) -> Any:
        return (
            f"'{value}" if isinstance(value, str) and value.lstrip(" ")[:1] in tuple("=+-@\t\r\n") else value
        )

    with files.replacing(path) as file:
        text = io.TextIOWrapper(file, "utf-8", "replace", newline="")
        writer = csv.writer(text)
        writer.writerow(map(cell, columns))
        writer.writerows(map(cell, row) for row in zip(*columns.values(), strict=True))
        text.detach()
