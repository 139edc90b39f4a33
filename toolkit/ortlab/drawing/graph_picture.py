"""Draws a model's graph as SVG, for the live view and for pages without a kernel."""

import math
from collections.abc import Collection
from importlib.resources import files
from typing import Any
from xml.etree import ElementTree

from ortlab.drawing.layout import Box, Edge, Point, lay_out, text_width
from ortlab.drawing.outline import Item, Outline
from ortlab.model.model import Model

STYLE = files("ortlab.drawing").joinpath("graph.css").read_text()
_MARGIN = 8
_TICKS = {"trainable": "M3 7l3 3 5-6", "mixed": "M3.5 7h7", "blocked": "M4 4l6 6m0-6l-6 6", "frozen": ""}
_CHECKED = {"trainable": "true", "mixed": "mixed"}


def shown(text: str, most: int = 200) -> str:
    """XML cannot hold control characters, and a box cannot hold any length."""
    text = "".join(each if each.isprintable() else "\N{REPLACEMENT CHARACTER}" for each in text[:1000])
    return text if len(text) <= most else f"{text[: most // 2]}…{text[-most // 2 + 1 :]}"


def count_text(count: int) -> str:
    return next(
        (
            f"{count / size:.3g}{unit}"
            for size, unit in ((1e9, "B"), (1e6, "M"), (1e3, "k"))
            if count >= size * 0.9995
        ),
        str(count),
    )


class GraphPicture:
    def __init__(self, model: Model) -> None:
        self.model, self.outline = model, Outline(model)
        self.opened = self.outline.first_opened()
        self._placed: tuple[Collection[int], Any] | None = None

    def svg(self, standalone: bool = False) -> str:
        if self._placed is None or self._placed[0] != self.opened:
            self._placed = set(self.opened), lay_out(self.outline, self.opened, self._size)
        layout = self._placed[1]
        width, height = round(layout.width) + 2 * _MARGIN, round(layout.height) + 2 * _MARGIN
        root = _add(
            None,
            "svg",
            "ortlab-graph",
            xmlns="http://www.w3.org/2000/svg",
            width=width,
            height=height,
            viewBox=f"{-_MARGIN} {-_MARGIN} {width} {height}",
        )
        if standalone:
            _add(root, "style", text=STYLE)
            _add(root, "rect", "paper", x=-_MARGIN, y=-_MARGIN, width=width, height=height, rx=6)
        for frame in layout.frames:
            self._box(root, frame, is_open=True)
        for edge in layout.edges:
            _edge(root, edge)
        for box in layout.boxes:
            self._box(root, box, is_open=False)
        return ElementTree.tostring(root, encoding="unicode")

    def state(self, item: Item) -> str:
        able = [name for name in item.weights if name not in self.model.diagnose().stuck]
        learning = sum(name in self.model._trainable for name in able)
        return (
            "blocked"
            if not able
            else "frozen"
            if not learning
            else "trainable"
            if learning == len(able)
            else "mixed"
        )

    def _lines(self, item: Item) -> tuple[str, str]:
        count = sum(self.model.parameters[name].size for name in item.weights)
        detail = " · ".join(
            filter(None, [shown(item.detail, 44), f"{count_text(count)} weights" if count else ""])
        )
        return shown(item.title, 36) + " ▸" * bool(item.children), detail

    def _size(self, item: Item) -> Point:
        title, detail = self._lines(item)
        return max(text_width(title, 13), text_width(detail, 10.5), 40) + 20 + 22 * bool(
            item.weights
        ), 38 if detail else 24

    def _box(self, root: ElementTree.Element, box: Box, is_open: bool) -> None:
        item, state = box.item, self.state(box.item) if box.item.weights else ""
        group = _add(
            root,
            "g",
            f"{'frame' if is_open else item.role} {state}",
            transform=f"translate({box.x:.1f} {box.y:.1f})",
        )
        _add(
            group,
            "title",
            text="\n".join(map(shown, [item.title, *item.weights[:12], *["…"] * (len(item.weights) > 12)])),
        )
        shape = _add(
            group,
            "rect",
            "body",
            width=box.width,
            height=box.height,
            rx=box.height / 2 if item.role == "port" else 5,
        )
        if item.children:
            shape.attrib |= {
                "data-open": str(item.key),
                "tabindex": "0",
                "role": "button",
                "aria-expanded": str(is_open).lower(),
                "aria-label": f"Open {shown(item.title)}",
            }
        title, detail = (f"{shown(item.title, 36)} ▾", "") if is_open else self._lines(item)
        left, middle = 22 * bool(state), 13 if is_open else box.height / 2
        x = left + 8 if is_open else (box.width + left) / 2
        _add(group, "text", "name", title, x=x, y=16 if detail else middle + 4)
        if detail:
            _add(group, "text", "detail", detail, x=x, y=30)
        if state:
            tick = _add(
                group, "g", "tick", transform=f"translate(9 {middle - 7:.1f})", tabindex=0, role="checkbox"
            )
            tick.attrib |= {
                "data-toggle": str(item.key),
                "aria-checked": _CHECKED.get(state, "false"),
                "aria-label": f"Train {shown(item.title)}",
            }
            _add(tick, "rect", width=14, height=14, rx=3)
            _add(tick, "path", d=_TICKS[state])


def _edge(root: ElementTree.Element, edge: Edge) -> None:
    first, *rest = (f"{x:.1f} {y:.1f}" for x, y in edge.curve)
    _add(root, "path", "edge", d=f"M{first}C{' '.join(rest)}")
    (x, y), (tip_x, tip_y) = edge.curve[-1], edge.tip
    angle = math.degrees(math.atan2(tip_y - y, tip_x - x))
    _add(
        root,
        "path",
        "arrow",
        d="M0 0l-7 -3v6z",
        transform=f"translate({tip_x:.1f} {tip_y:.1f}) rotate({angle:.0f})",
    )
    if edge.label_at:
        _add(root, "text", "shape", shown(edge.label, 60), x=edge.label_at[0], y=edge.label_at[1] + 3)


def _add(
    parent: ElementTree.Element | None, tag: str, classes: str = "", text: str = "", **attributes: object
) -> ElementTree.Element:
    values = {
        name: f"{value:.1f}" if isinstance(value, float) else str(value) for name, value in attributes.items()
    }
    element = ElementTree.Element(tag, values | ({"class": classes.strip()} if classes else {}))
    element.text = text
    if parent is not None:
        parent.append(element)
    return element
