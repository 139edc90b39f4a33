"""Draws a graph as SVG, for the live view and for pages without a kernel."""

import base64
import math
from importlib.resources import files
from xml.etree.ElementTree import Element, tostring

from ortlab.analysis.items import Item, Link
from ortlab.drawing.edge_labels import Point
from ortlab.drawing.explorer import Explorer
from ortlab.drawing.layout import ECHO_LENGTH, Box, Edge, Layout, is_kept, lay_out, text_width
from ortlab.drawing.overlays import Overlay
from ortlab.tables import count_text, shown

STYLE = files("ortlab.drawing").joinpath("graph.css").read_text()
_MARGIN, _TAG = 8, 56  # An overlay's tag sticks out to the right of its box.
_TICK_ROOM = 22
_TICKS = {"trainable": "M3 7l3 3 5-6", "mixed": "M3.5 7h7", "blocked": "M4 4l6 6m0-6l-6 6", "frozen": ""}
_SHORT = {
    "sequence": "seq",
    "· float": "· f",
    "· int": "· i",
    " \N{MULTIPLICATION SIGN} ": "\N{MULTIPLICATION SIGN}",
}
_CHECKED = {"trainable": "true", "mixed": "mixed"}


class GraphPicture:
    def __init__(self, explorer: Explorer) -> None:
        self.explorer = explorer
        self._placed: tuple[object, Layout] | None = None

    def svg(self, standalone: bool = False, overlay: Overlay | None = None) -> str:
        """A `standalone` picture carries its own style, and has nothing to click."""
        layout, flowing = self._layout(), self.explorer.gradient_path()
        width, height = (
            round(layout.width) + 2 * _MARGIN + _TAG * bool(overlay),
            round(layout.height) + 2 * _MARGIN,
        )
        frame = {"width": width, "height": height, "viewBox": f"{-_MARGIN} {-_MARGIN} {width} {height}"}
        root = _add(None, "svg", "ortlab-graph", "", xmlns="http://www.w3.org/2000/svg", **frame)
        if standalone:
            _add(root, "style", text=STYLE)
            _add(root, "rect", "paper", x=-_MARGIN, y=-_MARGIN, width=width, height=height, rx=6)
        for box in layout.frames:
            self._box(root, box)
        for edge in layout.edges:
            self._edge(root, edge, not flowing.isdisjoint(edge.links))
        for box in layout.frames:  # After the edges, which would strike the titles through.
            x = box.x + 8 + _TICK_ROOM * bool(self.explorer.state(box.item))
            _add(root, "text", "heading", self._lines(box.item)[0], x=x, y=box.y + 17)
        for box in layout.boxes:
            self._box(root, box)
        for box in layout.echoes:
            echo = _add(root, "g", "echo", transform=f"translate({box.x:.1f} {box.y:.1f})")
            _add(echo, "rect", width=box.width, height=box.height, rx=7)
            _add(echo, "text", "shape", shown(box.item.title, ECHO_LENGTH), x=box.width / 2, y=10.5)
        if overlay:
            root.append(self._tags(overlay))
        return tostring(root, encoding="unicode")

    def overlay_svg(self, overlay: Overlay) -> str:
        """The overlay alone, which changes more often than the graph."""
        root = _add(None, "svg", xmlns="http://www.w3.org/2000/svg")
        root.append(self._tags(overlay))
        return tostring(root, encoding="unicode")

    def html(self, overlay: Overlay | None = None) -> str:
        """An image, which needs no trust."""
        image = base64.b64encode(self.svg(True, overlay).encode()).decode()
        return f'<img alt="The model\'s graph" src="data:image/svg+xml;base64,{image}">'

    def _layout(self) -> Layout:
        explorer = self.explorer
        key = (explorer.outline, explorer.visible())
        if self._placed is None or self._placed[0] != key:
            self._placed = key, lay_out(explorer.outline.root, explorer.is_open, self._size, self._label)
        return self._placed[1]

    def _lines(self, item: Item) -> tuple[str, str]:
        explorer, title = self.explorer, item.title
        if title.isdecimal() and item.parent and item.parent.paths:  # `layer.3` says more than `3`.
            title = f"{item.parent.title.rpartition('.')[2]}.{title}"
        title = shown(title, 36)
        if not item.nodes and not item.children:
            value = item.outputs[0] if item.outputs else item.title
            return title, shown(str(explorer.values.get(value, "")), 50)
        parts = [_counted(item.nodes, "node") if item.children else item.op * (item.op != item.title)]
        if count := sum(explorer.model.parameters[name].size for name in item.weights):
            parts.append(f"{count_text(count)} weights")
        if item.gradients:
            parts.append(_counted(len(item.gradients), "gradient"))
        detail = shown(" · ".join(filter(None, parts)), 50)
        if explorer.is_open(item):
            return f"{title}: {_counted(item.nodes, 'node')}" if item.role == "phase" else title, ""
        return title, detail

    def _size(self, item: Item) -> Point:
        title, detail = self._lines(item)
        controls = _TICK_ROOM * bool(item.weights) + 20 * bool(item.children)
        width = max(text_width(title, 13), text_width(detail, 10.5), 40) + 20 + controls
        return width, 14 if self.explorer.is_open(item) else 36 if detail else 24

    def _label(self, links: list[Link]) -> str:
        """An input or an output shows its shape itself."""
        if not links[0].source.nodes or not links[0].target.nodes:
            return ""
        names = list(dict.fromkeys(link.value for link in links))
        text = str(self.explorer.values.get(names[0], ""))
        for word, short in _SHORT.items():
            text = text.replace(word, short)
        return shown(text, 60) + f" +{len(names) - 1}" * (len(names) > 1)

    def _box(self, root: Element, box: Box) -> None:
        explorer, item = self.explorer, box.item
        is_open, state, key = explorer.is_open(item), explorer.state(item), explorer.key(item)
        kind = "frame" if is_open else "scope" if item.children else "node" if item.nodes else "port"
        group = _add(
            root, "g", f"{kind} {state} {item.phase}", transform=f"translate({box.x:.1f} {box.y:.1f})"
        )
        group.set("data-key", str(key))
        _add(
            group,
            "title",
            text="\n".join(map(shown, [item.name, *item.weights[:8], *["…"] * (len(item.weights) > 8)])),
        )
        _add(
            group,
            "rect",
            "body",
            width=box.width,
            height=box.height,
            rx=box.height / 2 if kind == "port" else 5,
        )
        title, detail = self._lines(item)
        left, right, middle = (
            _TICK_ROOM * bool(state),
            20 * bool(item.children),
            13 if is_open else box.height / 2,
        )
        x = (box.width + left - right) / 2
        if not is_open:
            _add(group, "text", "name", title, x=x, y=15 if detail else middle + 4)
        if detail:
            _add(group, "text", "detail", detail, x=x, y=29)
        if state:
            tick = _add(group, "g", "tick", transform=f"translate(9 {middle - 7:.1f})", role="checkbox")
            tick.attrib |= {
                "data-toggle": str(key),
                "aria-checked": _CHECKED.get(state, "false"),
                "aria-label": f"Train {shown(item.title)}",
            }
            _add(tick, "rect", width=14, height=14, rx=3)
            _add(tick, "path", d=_TICKS[state])
        if item.children:
            door = _add(
                group,
                "g",
                "door",
                transform=f"translate({box.width - 25:.1f} {middle - 11:.1f})",
                role="button",
            )
            door.attrib |= {
                "data-open": str(key),
                "aria-expanded": str(is_open).lower(),
                "aria-label": f"{'Close' if is_open else 'Open'} {shown(item.title)}",
            }
            _add(door, "rect", width=22, height=22, rx=4)
            _add(door, "path", d="M7 13l4-4 4 4" if is_open else "M7 9l4 4 4-4")

    def _edge(self, root: Element, edge: Edge, flows: bool) -> None:
        link = edge.links[0]
        kind = (
            "kept"
            if is_kept(link)
            else "backward"
            if link.target.phase == "backward"
            else "flow"
            if flows
            else ""
        )
        group = _add(root, "g", f"edge {kind}")
        names = list(dict.fromkeys(each.value for each in edge.links))[:8]
        _add(
            group,
            "title",
            text="\n".join(shown(f"{name}: {self.explorer.values.get(name, '?')}") for name in names),
        )
        first, *rest = (f"{x:.1f} {y:.1f}" for x, y in edge.curve)
        _add(group, "path", "line", d=f"M{first}C{' '.join(rest)}")
        (x, y), (tip_x, tip_y) = edge.curve[-1], edge.tip
        angle = math.degrees(math.atan2(tip_y - y, tip_x - x))
        _add(
            group,
            "path",
            "arrow",
            d="M0 0l-7 -3.5v7z",
            transform=f"translate({tip_x:.1f} {tip_y:.1f}) rotate({angle:.0f})",
        )
        if edge.label_at:
            _add(group, "text", "shape", edge.label, x=edge.label_at[0], y=edge.label_at[1] + 3)

    def _tags(self, overlay: Overlay) -> Element:
        """A bar under each box, relative to the largest in view, and the number beside it."""
        numbers = [
            (box, number) for box in self._layout().boxes if (number := overlay.number(box.item)) is not None
        ]
        largest, layer = (
            max((abs(number) for _, number in numbers), default=0) or 1,
            _add(None, "g", "overlay"),
        )
        for box, number in numbers:
            share, text = abs(number) / largest, overlay.text(number)
            group = _add(layer, "g", transform=f"translate({box.x:.1f} {box.y:.1f})")
            _add(
                group,
                "rect",
                "bar",
                x=2,
                y=box.height - 3,
                width=max((box.width - 4) * share, 1.0),
                height=4,
                rx=2,
            )
            wide = text_width(text, 10.5) + 8
            _add(group, "rect", "tag", x=box.width - 12, y=-8, width=wide, height=15, rx=7)
            _add(group, "text", "number", text, x=box.width - 12 + wide / 2, y=3.5)
        return layer


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _add(
    parent: Element | None, tag: str, classes: str = "", text: str = "", **attributes: object
) -> Element:
    values = {
        name: f"{value:.1f}" if isinstance(value, float) else str(value) for name, value in attributes.items()
    }
    element = Element(tag, values | ({"class": " ".join(classes.split())} if classes else {}))
    element.text = text
    if parent is not None:
        parent.append(element)
    return element
