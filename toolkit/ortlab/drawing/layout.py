"""Places boxes and edges with Graphviz. It sees only numbers and sizes, never a name from the model."""

import threading
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import pygraphviz

from ortlab.analysis.items import Item, Link
from ortlab.drawing import edge_labels
from ortlab.drawing.edge_labels import Point
from ortlab.drawing.looks import LABEL_SIZE
from ortlab.drawing.svg import text_width

_GRAPHVIZ = threading.Lock()  # The library keeps global state.
_POINTS = 72  # To an inch.
_MOST_LABELS, _MOST_ROUTED = 300, 1500  # Edges. Beyond these, layout would take seconds.
_MOST_FOR_LEVEL_EDGES = 30  # Boxes. Among more, Graphviz may fail to route around such an edge.
_MOST_READERS, ECHO_LENGTH = 4, 20
TAG_ROOM = 48  # An overlay's tag sticks out to the right of its box.


class Box(NamedTuple):
    item: Item
    x: float
    y: float
    width: float
    height: float


class Edge(NamedTuple):
    """All the `links` between two boxes. `curve` runs from the source to just short of `tip`."""

    links: list[Link]
    curve: list[Point]
    tip: Point
    label: str
    label_at: Point | None


class Layout(NamedTuple):
    """An echo repeats the title of a far source beside its reader, in place of a long edge."""

    width: float
    height: float
    frames: list[Box]
    boxes: list[Box]
    echoes: list[Box]
    edges: list[Edge]


def is_kept(link: Link) -> bool:
    """Whether this is a value that the forward pass keeps for the backward pass."""
    return link.target.phase == "backward" and link.source.phase in ("", "forward")


def lay_out(
    root: Item,
    is_open: Callable[[Item], bool],
    size_of: Callable[[Item], Point],
    label_of: Callable[[list[Link]], str],
    flat: bool,
) -> Layout:
    """The backward pass runs upwards, to the right of the forward pass. If `flat`, only phases get frames."""
    with _GRAPHVIZ:
        dot = _Dot(is_open, size_of)
        try:
            dot.add_scope(dot.graph, root, flat)
            dot.add_edges(label_of)
            return dot.run()
        finally:
            dot.graph.close()


class _Dot:
    def __init__(self, is_open: Callable[[Item], bool], size_of: Callable[[Item], Point]) -> None:
        self.graph = pygraphviz.AGraph(directed=True, ranksep=0.42, nodesep=0.45, newrank=True, nslimit=20)
        self._is_open, self._size_of = is_open, size_of
        self._clusters: list[tuple[Item, Any]] = []
        self._nodes: list[tuple[Item, Point]] = []
        self._boxes: dict[Item, tuple[int, Any]] = {}  # Each one's number and cluster.
        self._edges: list[tuple[list[Link], int, int, str | None]] = []  # A label of None: not routed.

    def add_scope(self, parent: Any, scope: Item, flat: bool) -> None:
        for item in scope.children:
            if self._is_open(item) and flat and item.role != "phase":
                self.add_scope(parent, item, flat)
            elif self._is_open(item):
                label = _space(*self._size_of(item))
                cluster = parent.add_subgraph(name=f"cluster{len(self._clusters)}", label=label, margin=10)
                self._clusters.append((item, cluster))
                self.add_scope(cluster, item, flat)
            else:
                self._boxes[item] = self._add_node(parent, item, self._size_of(item)), parent

    def _add_node(self, parent: Any, item: Item, size: Point) -> int:
        parent.add_node(
            len(self._nodes),
            shape="box",
            label="",
            fixedsize=True,
            width=size[0] / _POINTS,
            height=size[1] / _POINTS,
        )
        self._nodes.append((item, size))
        return len(self._nodes) - 1

    def add_edges(self, label_of: Callable[[list[Link]], str]) -> None:
        shown = {leaf: item for item in self._boxes for leaf in item.leaves()}
        bundles: dict[tuple[Item, Item], list[Link]] = {}
        for leaf, item in shown.items():
            for link in leaf.incoming:
                if shown[link.source] is not item:
                    bundles.setdefault((shown[link.source], item), []).append(link)
        readers = Counter(source for (source, _), links in bundles.items() if not is_kept(links[0]))
        drawn = set[tuple[Item, str]]()
        for (source, target), links in bundles.items():
            start, (end, parent) = self._boxes[source][0], self._boxes[target]
            if is_kept(links[0]) or len(self._edges) >= _MOST_ROUTED:
                self._edges.append((links, start, end, None))
                continue
            again, backwards = (source, links[0].value) in drawn, target.phase == "backward"
            drawn.add((source, links[0].value))
            form: dict[str, Any] = {"dir": "back"} if backwards else {}
            if again and readers[source] > _MOST_READERS:
                width = text_width(source.title[:ECHO_LENGTH], LABEL_SIZE) + 12
                start = self._add_node(parent, source, (width, 16))
                if len(self._boxes) <= _MOST_FOR_LEVEL_EDGES:
                    form["minlen"] = 0  # Beside its reader.
            label = label_of(links) if len(bundles) <= _MOST_LABELS and not again else ""
            self.graph.add_edge(
                *(start, end)[:: -1 if backwards else 1], arrowsize=0.6, weight=2 if label else 1, **form
            )
            self._edges.append((links, start, end, label))

    def run(self) -> Layout:
        graph = self.graph
        graph.layout("dot")
        _, _, width, height = _numbers(graph.graph_attr["bb"])
        corners = [(item, _numbers(cluster.graph_attr["bb"])) for item, cluster in self._clusters]
        lefts = {item.phase: left for item, (left, *_) in corners if item.role == "phase"}
        mirrored = lefts.get("backward", width) < lefts.get("forward", 0)

        def point(text: str) -> Point:
            x, y = _numbers(text.lstrip("es,"))
            return width - x if mirrored else x, height - y

        frames = [
            Box(item, width - right if mirrored else left, height - top, right - left, top - bottom)
            for item, (left, bottom, right, top) in corners
        ]
        boxes, edges = [], []
        for number, (item, (wide, tall)) in enumerate(self._nodes):
            x, y = point(graph.get_node(number).attr["pos"])
            boxes.append(Box(item, x - wide / 2, y - tall / 2, wide, tall))
        for links, start, end, label in self._edges:
            backwards = links[0].target.phase == "backward"
            placed = None if label is None else graph.get_edge(*(start, end)[:: -1 if backwards else 1]).attr
            if placed is None or not placed["pos"]:  # Graphviz leaves out an edge that it cannot route.
                edges.append(_sideways(links, boxes[start], boxes[end]))
                continue
            tip, *curve = map(point, placed["pos"].split())
            edges.append(Edge(links, curve[::-1] if backwards else curve, tip, label or "", None))
        edges, reach = _labelled(edges, boxes, frames)
        return Layout(
            max(width, reach), height, frames, boxes[: len(self._boxes)], boxes[len(self._boxes) :], edges
        )


def _labelled(edges: list[Edge], boxes: list[Box], frames: list[Box]) -> tuple[list[Edge], float]:
    """With how far right the labels reach."""
    obstacles = [(box.x, box.y, box.x + box.width, box.y + box.height) for box in boxes]
    obstacles += [(box.x, box.y - 8, box.x + box.width + TAG_ROOM, box.y + 7) for box in boxes]  # Tags.
    obstacles += [(box.x, box.y, box.x + box.width, box.y + 22) for box in frames]  # Their titles.
    obstacles += [(box.x, box.y + box.height, box.x + box.width, box.y + box.height) for box in frames]
    solid = {at: edge for at, edge in enumerate(edges) if not is_kept(edge.links[0])}
    curves, widths = (
        [e.curve for e in solid.values()],
        [text_width(e.label, LABEL_SIZE) for e in solid.values()],
    )
    placed, reach = list(edges), 0.0
    for at, area in zip(solid, edge_labels.place(curves, widths, obstacles), strict=True):
        if area is not None:
            left, top, right, bottom = area
            placed[at] = edges[at]._replace(label_at=((left + right) / 2, (top + bottom) / 2))
            reach = max(reach, right)
    return placed, reach


def _sideways(links: list[Link], source: Box, target: Box) -> Edge:
    rightwards = target.x + target.width / 2 >= source.x + source.width / 2
    start = source.x + source.width * rightwards, source.y + source.height / 2
    tip = target.x + target.width * (not rightwards), target.y + target.height / 2
    middle, end = (start[0] + tip[0]) / 2, (tip[0] + (-6 if rightwards else 6), tip[1])
    return Edge(links, [start, (middle, start[1]), (middle, tip[1]), end], tip, "", None)


def _space(width: float, height: float) -> str:
    """A label that only keeps room free."""
    return (
        f'<<table border="0" fixedsize="true" width="{width:.0f}" '
        f'height="{height + 4:.0f}"><tr><td></td></tr></table>>'
    )


def _numbers(text: str) -> list[float]:
    return [float(part) for part in text.split(",")]
