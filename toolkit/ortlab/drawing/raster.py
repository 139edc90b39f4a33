"""Turns a graph picture into a PNG with matplotlib, so that this needs no browser."""

import io
import math
import re
import warnings
from xml.etree.ElementTree import Element

from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from matplotlib.patches import FancyBboxPatch, PathPatch
from matplotlib.path import Path

_POINTS = 72  # To an inch, so that a unit of the picture is a point.
_MOST_PIXELS, _LONGEST_SIDE = 40e6, 32_000
_CODES = {"M": Path.MOVETO, "L": Path.LINETO, "C": Path.CURVE4}
_INHERITED = ("fill", "stroke", "stroke-width", "stroke-dasharray")


def png_of(picture: Element, scale: float = 2) -> bytes:
    """`picture` has its looks as attributes. A very large one gets a smaller `scale`."""
    left, top, width, height = map(float, picture.attrib["viewBox"].split())
    scale = min(scale, math.sqrt(_MOST_PIXELS / (width * height)), _LONGEST_SIDE / max(width, height))
    figure = Figure(figsize=(width / _POINTS, height / _POINTS), dpi=_POINTS * scale)
    axes = figure.add_axes((0, 0, 1, 1), xlim=(left, left + width), ylim=(top + height, top))
    axes.set_axis_off()
    pending = [(picture, 0.0, 0.0, dict[str, str]())]
    while pending:
        element, x, y, outer = pending.pop()
        own = outer | element.attrib
        dx, dy = _numbers(element.get("transform", "0 0"))
        x, y = x + dx + float(element.get("x", 0)), y + dy + float(element.get("y", 0))
        if element.tag == "text":
            axes.text(
                *(x, y, element.text or ""),
                color=own["fill"],
                size=float(own["font-size"]),
                weight=own.get("font-weight", "normal"),
                ha="left" if own["text-anchor"] == "start" else "center",
                parse_math=False,
                usetex=False,
                zorder=1,
            )
        elif element.tag == "rect":
            rounded = f"round,pad=0,rounding_size={own.get('rx', 0)}"
            axes.add_artist(
                FancyBboxPatch((x, y), float(own["width"]), float(own["height"]), rounded, **_paint(own))
            )
        elif element.tag == "path":
            axes.add_artist(PathPatch(_path(own["d"], x, y), **_paint(own)))
        handed = {name: own[name] for name in _INHERITED if name in own}
        pending += [(child, x, y, handed) for child in reversed(element)]
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The picture shows a box for each.
        FigureCanvasAgg(figure).print_png(file)  # type: ignore[no-untyped-call]
    return file.getvalue()


def _paint(own: dict[str, str]) -> dict:  # type: ignore[type-arg]
    width, dashes = float(own.get("stroke-width", 1)), _numbers(own.get("stroke-dasharray", ""))
    return {
        "facecolor": to_rgba(own["fill"], float(own.get("fill-opacity", 1))),
        "edgecolor": to_rgba(own["stroke"], float(own.get("stroke-opacity", 1))),
        "linewidth": width,
        "linestyle": (0, [each / width for each in dashes]) if dashes else "solid",
    }


def _path(text: str, x: float, y: float) -> Path:
    points, codes = [], []
    for command, rest in re.findall(r"([MLC])([^MLCZ]*)", text):
        numbers = _numbers(rest)
        points += [(x + a, y + b) for a, b in zip(numbers[::2], numbers[1::2], strict=True)]
        codes += [_CODES[command]] * (len(numbers) // 2)
    return Path(points, codes)


def _numbers(text: str) -> list[float]:
    return [float(each) for each in re.findall(r"-?\d+(?:\.\d+)?", text)]
