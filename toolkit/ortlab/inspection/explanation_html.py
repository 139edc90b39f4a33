"""An explanation's picture. Its text takes the page's colour, and its two tints show on light and on dark."""

import base64
import io
from collections.abc import Sequence
from html import escape

import numpy as np

from ortlab.base.arrays import Array
from ortlab.base.tables import shown

_FOR, _AGAINST = "33, 133, 240", "240, 120, 20"  # Blue and orange, which the colour-blind tell apart too.
_SIDE = 224


def framed(title: str, body: str, legend: tuple[str, str], largest: str) -> str:
    keys = " ".join(
        '<span style="white-space: nowrap; margin-right: 0.8em"><span style="display: inline-block; '
        f'width: 0.8em; height: 0.8em; background: {_tint(share, 1)}"></span> {text}</span>'
        for share, text in zip((1, -1), legend, strict=True)
    )
    # The class keeps MathJax from reading a text between dollar signs as a formula.
    return (
        '<div class="tex2jax_ignore mathjax_ignore" style="max-width: 44em; font-size: 13px">'
        f'<div style="font-weight: bold; margin-bottom: 0.4em">{escape(title)}</div>{body}'
        f'<div style="margin-top: 0.5em; font-size: 12px">{keys} by up to {escape(largest)}</div></div>'
    )


def bars(rows: Sequence[tuple[str, str, float, str]], more: int) -> str:
    """Each row is a column's name, its value, its share of the largest score, and that score as text."""
    cut = "overflow: hidden; text-overflow: ellipsis; white-space: nowrap"
    both = any(row[2] < 0 for row in rows) and any(row[2] > 0 for row in rows)
    cells = []
    for name, value, share, change in rows:
        width = abs(share) * (50 if both else 100)
        start = 0 if not both else 50 if share > 0 else 50 - width
        text = escape(f"{shown(name, 40)} = {shown(value, 40) or 'missing'}")
        bar = f"margin-left: {start:.1f}%; width: {width:.1f}%; background: {_tint(np.sign(share), 1)}"
        cells.append(
            f'<span style="{cut}" title="{text}">{text}</span>'
            f'<span><span style="display: block; height: 1.2em; {bar}"></span></span>'
            f'<span style="text-align: right; white-space: nowrap">{change}</span>'
        )
    grid = "display: grid; grid-template-columns: fit-content(45%) 1fr auto; gap: 0.3em 0.8em"
    rest = f"<div>and {more:,} that matter less</div>" if more else ""
    return f'<div style="{grid}">{"".join(cells)}</div>{rest}'


def words(names: Sequence[str], gaps: Sequence[str], shares: Array, changes: Sequence[str]) -> str:
    marked = (
        f'<span title="{change}" style="padding: 0.15em; border-radius: 3px; '
        f'background: {_tint(share, 0.6)}">{escape(shown(name))}</span>{escape(gap[:8])}'
        for name, gap, share, change in zip(names, gaps, shares, changes, strict=True)
    )
    style = "white-space: pre-wrap; overflow-wrap: anywhere; line-height: 1.9; font-size: 15px"
    return f'<div dir="auto" style="{style}">{"".join(marked)}</div>'


def patches(pixels: Array, shares: Array, changes: Sequence[str]) -> str:
    """The picture, and beside it a grey copy under the tints, which its own colours would falsify."""
    every = -(-max(pixels.shape[:2]) // (2 * _SIDE))
    values = np.nan_to_num(pixels[::every, ::every, :3].astype(np.float64), posinf=0, neginf=0)
    values = (values - values.min()) / (np.ptp(values) or 1)  # Its normalizing is not known here.
    tints = "".join(
        f'<span title="{change}" style="background: {_tint(share, 0.8)}"></span>'
        for share, change in zip(shares.flat, changes, strict=True)
    )
    ratio = max(min(pixels.shape[1] / pixels.shape[0], 4), 0.25)
    box = (
        f"display: grid; grid-template-columns: repeat({shares.shape[1]}, 1fr); aspect-ratio: {ratio:.3f}; "
        f"width: {_SIDE * min(ratio, 1):.0f}px; max-width: 48%; background-size: 100% 100%; "
        "image-rendering: pixelated; outline: 1px solid rgba(128, 128, 128, 0.5)"
    )
    plain, marked = (
        f'<div role="img" aria-label="{label}" style="{box}; background-image: url({_png(image)})">'
        f"{content}</div>"
        for label, image, content in (
            ("The sample", values, ""),
            ("The patches that mattered", 0.3 + 0.6 * values.mean(2, keepdims=True), tints),
        )
    )
    return f'<div style="display: flex; gap: 3%; align-items: start">{plain}{marked}</div>'


def _tint(share: float, strongest: float) -> str:
    return f"rgba({_FOR if share >= 0 else _AGAINST}, {abs(share) * strongest:.2f})"


def _png(values: Array) -> str:
    from PIL import Image

    file = io.BytesIO()
    Image.fromarray(np.round(255 * np.broadcast_to(values, (*values.shape[:2], 3))).astype(np.uint8)).save(
        file, "PNG"
    )
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
