"""Nodes in a tree of scopes, with the links between them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from onnx import NodeProto

_MOST_TRACKED = 2048  # Scopes side by side.


@dataclass(eq=False, repr=False)
class Item:
    """An input, an output, a node, or a scope with `children`. `name` is the node's own, or a dotted path."""

    title: str
    name: str = ""
    role: str = "node"
    op: str = ""
    named: bool = False  # Whether the title comes from the file.
    phase: str = ""
    node: NodeProto | None = None
    paths: list[str] = field(default_factory=list)  # Of the modules that this is the whole of.
    weights: list[str] = field(default_factory=list)
    gradients: list[str] = field(default_factory=list)  # The weights whose gradient this makes.
    outputs: list[str] = field(default_factory=list)
    children: list["Item"] = field(default_factory=list)
    parent: "Item | None" = None
    incoming: list["Link"] = field(default_factory=list)
    outgoing: list["Link"] = field(default_factory=list)
    nodes: int = 1

    def walk(self) -> Iterator["Item"]:
        pending = [self]
        while pending:
            yield (item := pending.pop())
            pending += item.children[::-1]

    def leaves(self) -> Iterator["Item"]:
        return (item for item in self.walk() if not item.children)

    def ancestors(self) -> Iterator["Item"]:
        """From the inside out, without the root."""
        item = self.parent
        while item is not None and item.parent is not None:
            yield item
            item = item.parent

    def read(self, source: "Item", value: str) -> None:
        self.incoming.append(link := Link(source, self, value))
        source.outgoing.append(link)

    def crossing(self, inwards: bool) -> list["Link"]:
        """The links that enter or leave this item."""
        inside = list(self.leaves())
        own = set(inside)
        if inwards:
            return [link for leaf in inside for link in leaf.incoming if link.source not in own]
        return [link for leaf in inside for link in leaf.outgoing if link.target not in own]


class Link(NamedTuple):
    source: Item
    target: Item
    value: str


class Tree:
    """Puts items into scopes by their paths. A module that is called again, after something else has used
    its result, gets a second scope, so that the picture has no cycle."""

    def __init__(self, root: Item) -> None:
        self.root = root
        self._latest: dict[tuple[Item, str], Item] = {}
        self._chains: dict[Item, list[Item]] = {}
        self._bit: dict[Item, int] = {}
        self._behind: dict[Item, int] = {}  # A bit for each scope beside an item that it depends on.

    def place(self, item: Item, path: Sequence[str]) -> None:
        scope, chain = self.root, []
        leaves = list(item.leaves())
        sources = [
            self._chains[link.source]
            for leaf in leaves
            for link in leaf.incoming
            if link.source in self._chains
        ]
        for depth, part in enumerate([*path, None]):
            child = item if part is None else self._latest.get((scope, part))
            behind = 0
            for source in sources:
                if source[depth] is not child:
                    behind |= self._behind[source[depth]] | self._bit.get(source[depth], 0)
            if part is not None and (child is None or behind & self._bit[child]):
                name = f"{scope.name}.{part}" if scope.name else part
                child = self._latest[scope, part] = Item(
                    part, name, "scope", named=True, phase=item.phase, paths=[name]
                )
                self._bit[child] = 1 << len(scope.children) if len(scope.children) < _MOST_TRACKED else 0
            assert child is not None
            if child not in self._behind:
                scope.children.append(child)
            self._behind[child] = self._behind.get(child, 0) | behind
            sources = [source for source in sources if source[depth] is child]
            chain.append(scope := child)
        self._chains.update(dict.fromkeys(leaves, chain))


def reached(
    starts: Iterable[Item], forwards: bool = True, open_to: Callable[[Link], bool] = bool
) -> set[Item]:
    """The leaves `starts`, and all that come after them, or before."""
    found = set(starts)
    pending = list(found)
    while pending:
        item = pending.pop()
        for link in item.outgoing if forwards else item.incoming:
            if (other := link.target if forwards else link.source) not in found and open_to(link):
                found.add(other)
                pending.append(other)
    return found
