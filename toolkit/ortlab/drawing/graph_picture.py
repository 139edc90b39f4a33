"""Draws a graph as SVG, for the live view, for files, and for pages without a kernel."""

import base64
import math
from collections import Counter
from collections.abc import Mapping
from xml.etree.ElementTree import Element, tostring

from ortlab.analysis.items import Item, Link
from ortlab.base.tables import count_text, counted, shown
from ortlab.drawing import legend, looks, svg
from ortlab.drawing.edge_labels import Point
from ortlab.drawing.explorer import Explorer
from ortlab.drawing.layout import ECHO_LENGTH, TAG_ROOM, Box, Edge, Layout, is_kept, lay_out
from ortlab.drawing.looks import LABEL_SIZE
from ortlab.drawing.marks import Mark, marks_of
from ortlab.drawing.overlays import Kinds, Numbers, Overlay, kind_of
from ortlab.drawing.svg import add, group_at, text_width

STYLE = looks.css(looks.THEMED, ":is(.ortlab-graph, .ortlab-key)")
_MARGIN, _TICK_ROOM, _LEGEND_WIDTH = 10, 22, 280
_SHORT = {
    "sequence": "seq",
    "· float": "· f",
    "· int": "· i",
    " \N{MULTIPLICATION SIGN} ": "\N{MULTIPLICATION SIGN}",
}
_CHECKED = {"trainable": "true", "mixed": "mixed"}
_READABLE = 0.85  # A stored picture shrinks no further; its frame scrolls instead.


class GraphPicture:
    """`notes` are the user's marks, by name."""

    def __init__(self, explorer: Explorer) -> None:
        self.explorer = explorer
        self.notes: Mapping[str, str] = {}
        self._placed: tuple[object, Layout] | None = None

    def live(self) -> Element:
        """The graph with what can be clicked. Its looks come from `STYLE`."""
        root = self._graph(clickable=True)
        self._frame(root, self._layout().width, self._layout().height)
        return root

    def tags(self, overlay: Overlay | None) -> Element:
        """The overlay alone, which changes more often than the graph."""
        layer = add(None, "g", "overlay", xmlns=svg.NAMESPACE)
        if isinstance(overlay, Numbers):
            self._numbers(layer, overlay)
        elif isinstance(overlay, Kinds):
            self._kinds(layer)
        return layer

    def standalone(self, overlay: Overlay | None = None) -> Element:
        """The graph with its overlay and a legend, in light colours."""
        layout, root = self._layout(), self._graph(clickable=False)
        root.append(self.tags(overlay))
        drawn = layout.width + TAG_ROOM * isinstance(overlay, Numbers)
        listed = legend.entries([root], [overlay.note if overlay else "", *self.explorer.notes()])
        width = max(drawn, _LEGEND_WIDTH * bool(listed))
        height = layout.height + 14 + legend.draw(root, listed, layout.height + 14, width)
        self._frame(root, width, height)
        wide, tall = root.get("width"), root.get("height")
        root.insert(0, add(None, "rect", "paper", x=-_MARGIN, y=-_MARGIN, width=wide, height=tall))
        root.insert(0, add(None, "style", text=f"text {{ font-family: {looks.FONT} }}"))
        looks.write_into(root, looks.LIGHT)
        return root

    def html(self, overlay: Overlay | None = None) -> str:
        """An image, which needs no trust. A browser tells it whether the page around it is dark."""
        root = self.standalone(overlay)
        add(root, "style", text=f"@media (prefers-color-scheme: dark) {{ {looks.css(looks.DARK)} }}")
        image, least = base64.b64encode(tostring(root)).decode(), int(root.attrib["width"]) * _READABLE
        return (
            f'<div style="overflow-x: auto"><img alt="The model\'s graph" style="min-width: {least:.0f}px" '
            f'src="data:image/svg+xml;base64,{image}"></div>'
        )

    def _frame(self, root: Element, width: float, height: float) -> None:
        wide, tall = round(width) + 2 * _MARGIN, round(height) + 2 * _MARGIN
        root.attrib |= {
            "width": str(wide),
            "height": str(tall),
            "viewBox": f"{-_MARGIN} {-_MARGIN} {wide} {tall}",
        }

    def _graph(self, clickable: bool) -> Element:
        layout, flowing = self._layout(), self.explorer.gradient_path()
        root, marks = (
            add(None, "svg", "ortlab-graph", xmlns=svg.NAMESPACE),
            marks_of(self.explorer, self.notes),
        )
        for box in layout.frames:
            self._box(root, box, clickable)
        for edge in layout.edges:
            self._edge(root, edge, not flowing.isdisjoint(edge.links), clickable)
        # After the edges, which would strike the words through.
        for box in layout.frames:
            x = box.x + 8 + _TICK_ROOM * bool(self.explorer.state(box.item))
            title = self._lines(box.item)[0]
            add(
                root, "rect", "veil", x=x - 2, y=box.y + 5, width=text_width(title, 12.5) + 4, height=16, rx=3
            )
            add(root, "text", "heading", title, x=x, y=box.y + 17)
        for edge in layout.edges:
            if edge.label_at:
                self._edge_label(root, edge, edge.label_at, clickable)
        for box in layout.boxes:
            self._box(root, box, clickable)
        for box in layout.echoes:
            echo = group_at(root, "echo", box.x, box.y)
            add(echo, "rect", width=box.width, height=box.height, rx=7)
            add(echo, "text", "detail", shown(box.item.title, ECHO_LENGTH), x=box.width / 2, y=12)
        for box in layout.boxes:
            self._badges(root, box, marks.get(box.item, []))
        for box in layout.frames:
            self._badges(root, box, [mark for mark in marks.get(box.item, []) if mark.item is box.item])
        return root

    def _layout(self) -> Layout:
        explorer = self.explorer
        key = (explorer.outline, explorer.visible(), explorer.flat)
        if self._placed is None or self._placed[0] != key:
            placed = lay_out(explorer.outline.root, explorer.is_open, self._size, self._label, explorer.flat)
            self._placed = key, placed
        return self._placed[1]

    def _lines(self, item: Item) -> tuple[str, str]:
        explorer, title = self.explorer, shown(item.title, 36)
        if item.is_port:
            return title, shown(
                str(explorer.values.get(item.outputs[0] if item.outputs else item.title, "")), 50
            )
        if explorer.is_open(item):
            return f"{title}: {counted(item.nodes, 'node')}" if item.role == "phase" else title, ""
        many = item.children or item.role == "gradient"
        parts = [counted(item.nodes, "node") if many else item.op * (item.op != item.title)]
        if count := sum(explorer.model.parameters[name].size for name in item.weights):
            parts.append(f"{count_text(count)} weight{'s' * (count > 1)}")
        if item.gradients:
            parts.append(counted(len(item.gradients), "gradient"))
        return title, shown(" · ".join(filter(None, parts)), 50)

    def _size(self, item: Item) -> Point:
        title, detail = self._lines(item)
        controls = _TICK_ROOM * bool(item.weights) + 20 * bool(item.children)
        width = max(text_width(title, 13), text_width(detail, LABEL_SIZE), 40) + 16 + controls
        return width, 14 if self.explorer.is_open(item) else 40 if detail else 28

    def _label(self, links: list[Link]) -> str:
        """An input or an output shows its shape itself."""
        if links[0].source.is_port or links[0].target.is_port:
            return ""
        names = list(dict.fromkeys(link.value for link in links))
        text = str(self.explorer.values.get(names[0], ""))
        for word, short in _SHORT.items():
            text = text.replace(word, short)
        return shown(text, 60) + f" +{len(names) - 1}" * (len(names) > 1)

    def _box(self, root: Element, box: Box, clickable: bool) -> None:
        explorer, item = self.explorer, box.item
        is_open, state, key = explorer.is_open(item), explorer.state(item), str(explorer.key(item))
        kind = "frame" if is_open else "scope" if item.children else "port" if item.is_port else "node"
        group = group_at(root, f"{kind} {state} {item.phase}", box.x, box.y)
        group.attrib |= {"data-key": key} if clickable else {}
        add(
            group,
            "title",
            text="\n".join(map(shown, [item.name, *item.weights[:8], *["…"] * (len(item.weights) > 8)])),
        )
        radius = box.height / 2 if kind == "port" else 5
        add(group, "rect", "body shade" if is_open else "body", width=box.width, height=box.height, rx=radius)
        (title, detail), middle = self._lines(item), 13 if is_open else box.height / 2
        x = (box.width + _TICK_ROOM * bool(state) - 20 * bool(item.children)) / 2
        if not is_open:
            add(group, "text", "name", title, x=x, y=18 if detail else middle + 5)
        if detail:
            add(group, "text", "detail", detail, x=x, y=32)
        if state:
            tick = svg.tick(group, state, 9, middle - 7)
            label = (
                f"Why {shown(item.title)} cannot learn"
                if state == "blocked"
                else f"Train {shown(item.title)}"
            )
            role = {"role": "link"} if state == "blocked" else {"role": "checkbox"}
            role |= {} if state == "blocked" else {"aria-checked": _CHECKED.get(state, "false")}
            tick.attrib |= {"aria-label": label, **role} if clickable else {}
        if item.children and clickable:
            door = group_at(group, "door", box.width - 25, middle - 11)
            door.attrib |= {
                "role": "button",
                "aria-expanded": str(is_open).lower(),
                "aria-label": f"{'Close' if is_open else 'Open'} {shown(item.title)}",
            }
            add(door, "rect", "hot", width=22, height=22, rx=4)
            add(door, "path", "chevron", d="M7 13L11 9L15 13" if is_open else "M7 9L11 13L15 9")

    def _tensor_keys(self, edge: Edge) -> dict[str, str]:
        names = dict.fromkeys(link.value for link in edge.links)
        return {"data-tensors": " ".join(str(self.explorer.tensor_keys.of(name)) for name in names)}

    def _edge(self, root: Element, edge: Edge, flows: bool, clickable: bool) -> None:
        link, values = edge.links[0], self.explorer.values
        kind = "kept" if is_kept(link) else "returning" if link.target.phase == "backward" else "flow" * flows
        group, names = add(root, "g", f"edge {kind}"), list(dict.fromkeys(each.value for each in edge.links))
        add(group, "title", text="\n".join(shown(f"{name}: {values.get(name, '?')}") for name in names[:8]))
        first, *rest = (f"{x:.1f} {y:.1f}" for x, y in edge.curve)
        add(group, "path", "line", d=(curve := f"M{first}C{' '.join(rest)}"))
        (x, y), (tip_x, tip_y) = edge.curve[-1], edge.tip
        length = math.hypot(tip_x - x, tip_y - y) or 1
        dx, dy = 7 * (tip_x - x) / length, 7 * (tip_y - y) / length
        wings = "".join(f"L{tip_x - dx + side * dy:.1f} {tip_y - dy - side * dx:.1f}" for side in (0.5, -0.5))
        add(group, "path", "arrow", d=f"M{tip_x:.1f} {tip_y:.1f}{wings}Z")
        if clickable:
            group.attrib |= self._tensor_keys(edge)
            add(group, "path", "reach", d=curve)  # Wider than the line, for the pointer.

    def _edge_label(self, root: Element, edge: Edge, at: Point, clickable: bool) -> None:
        label, width = group_at(root, "label", *at), text_width(edge.label, LABEL_SIZE)
        label.attrib |= self._tensor_keys(edge) if clickable else {}
        add(label, "rect", "hot", x=-width / 2, y=-6, width=width, height=13, rx=3)
        add(label, "text", "shape", edge.label, y=4)

    def _badges(self, root: Element, box: Box, marks: list[Mark]) -> None:
        """One of each kind, which leads to the first marked item."""
        x = box.x - 6
        for kind in ("cause", "flagged"):
            if own := [mark for mark in marks if mark.kind == kind]:
                word = shown(own[0].word, 20) + f" +{len(own) - 1}" * (len(own) > 1)
                badge, width = group_at(root, kind, x, box.y - 11), text_width(word, LABEL_SIZE) + 8
                badge.set("data-leads-to", str(self.explorer.key(own[0].item)))
                add(
                    badge,
                    "title",
                    text="\n".join(shown(f"{each.item.name}: {each.text}") for each in own[:8]),
                )
                add(badge, "rect", width=width, height=15, rx=7)
                add(badge, "text", "word", word, x=width / 2, y=11.5)
                x += width + 3

    def _numbers(self, layer: Element, overlay: Numbers) -> None:
        """A bar under each box, relative to the largest in view, and the number beside it."""
        # An open scope has a tag only if nothing in it has one.
        frames = [
            box
            for box in self._layout().frames
            if all(overlay.number(each) is None for each in box.item.children)
        ]
        boxes = (*frames, *self._layout().boxes)
        numbers = [(box, number) for box in boxes if (number := overlay.number(box.item)) is not None]
        largest = max((abs(number) for _, number in numbers if math.isfinite(number)), default=0) or 1
        for box, number in numbers:
            share, text = abs(number) / largest if math.isfinite(number) else 1, overlay.text(number)
            group, wide = group_at(layer, "", box.x, box.y), text_width(text, LABEL_SIZE) + 8
            add(
                group,
                "rect",
                "bar",
                x=2,
                y=box.height - 3,
                width=max((box.width - 4) * share, 1.0),
                height=4,
                rx=2,
            )
            add(group, "rect", "tag", x=box.width - 12, y=-8, width=wide, height=15, rx=7)
            add(group, "text", "number", text, x=box.width - 12 + wide / 2, y=3.5)

    def _kinds(self, layer: Element) -> None:
        """A node takes its kind's colour. A scope has a bar with the share of each kind."""
        for box in self._layout().boxes:
            counts = Counter(kind_of(leaf.op) for leaf in box.item.leaves() if leaf.op)
            group, x = group_at(layer, "", box.x, box.y), 2.0
            for kind in filter(counts.get, looks.KIND_COLOURS):
                if not box.item.children:
                    add(group, "rect", f"of-{kind} wash", width=box.width, height=box.height, rx=5)
                width = (box.width - 4) * counts[kind] / counts.total()
                add(group, "rect", f"of-{kind}", x=x, y=box.height - 3, width=width, height=5)
                x += width
