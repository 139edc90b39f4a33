"""Places boxes and edges with Graphviz. It sees only numbers and sizes, never a name from the model."""

import threading
import unicodedata
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import pygraphviz

from ortlab.drawing.outline import Item, Outline

_GRAPHVIZ = threading.Lock()  # The library keeps global state.
_POINTS = 72  # To an inch.
Point = tuple[float, float]


class Box(NamedTuple):
    item: Item
    x: float
    y: float
    width: float
    height: float


class Edge(NamedTuple):
    curve: list[Point]
    tip: Point
    label: str
    label_at: Point | None


class Layout(NamedTuple):
    width: float
    height: float
    frames: list[Box]
    boxes: list[Box]
    edges: list[Edge]


def text_width(text: str, size: float) -> float:
    return sum(1.0 if unicodedata.east_asian_width(each) in "WF" else 0.58 for each in text) * size


def lay_out(outline: Outline, opened: Collection[int], size_of: Callable[[Item], Point]) -> Layout:
    with _GRAPHVIZ:
        graph = pygraphviz.AGraph(directed=True, ranksep=0.2, nodesep=0.25, newrank=True)
        shown: dict[Item, Item] = {}
        clusters: list[tuple[Item, Any]] = []

        def add(parent: Any, scope: Item) -> None:
            for item in scope.children:
                if item.children and item.key in opened:
                    cluster = parent.add_subgraph(
                        name=f"cluster{item.key}",
                        label=_space(text_width(item.title, 12) + 50, 14),
                        margin=10,
                    )
                    clusters.append((item, cluster))
                    add(cluster, item)
                else:
                    width, height = size_of(item)
                    parent.add_node(
                        item.key,
                        shape="box",
                        label="",
                        fixedsize=True,
                        width=width / _POINTS,
                        height=height / _POINTS,
                    )
                    shown.update(dict.fromkeys(item.walk(), item))

        add(graph, outline.root)
        labels: dict[tuple[int, int], str] = {}
        for source, target, label in outline.edges:
            if shown[source] is not shown[target]:
                labels.setdefault(
                    (shown[source].key, shown[target].key), "" if source.role == "port" else label
                )
        for pair, label in labels.items():
            graph.add_edge(
                *pair, arrowsize=0.6, **({"label": _space(text_width(label, 10) + 10, 10)} if label else {})
            )
        graph.layout("dot")
        _, _, width, height = _numbers(graph.graph_attr["bb"])

        def point(text: str) -> Point:
            x, y = _numbers(text)
            return x, height - y

        frames, boxes, edges = [], [], []
        for item, cluster in clusters:
            left, bottom, right, top = _numbers(cluster.graph_attr["bb"])
            frames.append(Box(item, left, height - top, right - left, top - bottom))
        for item in dict.fromkeys(shown.values()):
            (x, y), (wide, tall) = point(graph.get_node(item.key).attr["pos"]), size_of(item)
            boxes.append(Box(item, x - wide / 2, y - tall / 2, wide, tall))
        for pair, label in labels.items():
            placed = graph.get_edge(*pair).attr
            if placed["pos"]:  # Graphviz leaves out an edge that it cannot route.
                tip, *curve = (point(each.removeprefix("e,")) for each in placed["pos"].split())
                edges.append(Edge(curve, tip, label, point(placed["lp"]) if label else None))
        graph.close()
    return Layout(width, height, frames, boxes, edges)


def _space(width: float, height: float) -> str:
    """A label that only keeps room free."""
    return (
        f'<<table border="0" fixedsize="true" width="{width:.0f}" '
        f'height="{height + 4:.0f}"><tr><td></td></tr></table>>'
    )


def _numbers(text: str) -> list[float]:
    return [float(part) for part in text.split(",")]
