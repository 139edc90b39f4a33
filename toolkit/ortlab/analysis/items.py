"""Nodes in a tree of scopes, with the links between them."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from onnx import NodeProto

Path = tuple[str, ...]


@dataclass(eq=False, repr=False, slots=True)
class Item:
    """An input, an output, a node, or a scope with `children`. `name` is the node's own, or a dotted path."""

    title: str
    name: str = ""
    role: str = "node"
    op: str = ""
    named: bool = False  # Whether the title comes from the file.
    phase: str = ""
    node: NodeProto | None = None
    module: Path = ()  # The module that this lies in, or is.
    paths: list[str] = field(default_factory=list)  # Of the modules that this is the whole of.
    weights: list[str] = field(default_factory=list)
    gradients: list[str] = field(default_factory=list)  # The weights whose gradient this makes.
    outputs: list[str] = field(default_factory=list)
    children: list["Item"] = field(default_factory=list)
    parent: "Item | None" = None
    incoming: list["Link"] = field(default_factory=list)
    outgoing: list["Link"] = field(default_factory=list)
    nodes: int = 1

    @property
    def is_port(self) -> bool:
        return self.role in ("input", "output")

    def like(self, **changes: Any) -> "Item":
        """A copy, without the links."""
        return dataclasses.replace(self, incoming=[], outgoing=[], **changes)

    def walk(self) -> Iterator["Item"]:
        pending = [self]
        while pending:
            yield (item := pending.pop())
            pending += item.children[::-1]

    def leaves(self) -> Iterator["Item"]:
        return (item for item in self.walk() if not item.children) if self.children else iter((self,))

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


def links_among(items: Sequence[Item]) -> tuple[dict[Item, list[Item]], dict[Item, list[Item]]]:
    """For each of `items`, the others that it reads from; and the others that read it."""
    owner = {leaf: item for item in items for leaf in item.leaves()}
    sources, readers = defaultdict[Item, list[Item]](list), defaultdict[Item, list[Item]](list)
    for leaf, item in owner.items():
        for link in leaf.incoming:
            if (source := owner.get(link.source, item)) is not item:
                sources[item].append(source)
                readers[source].append(item)
    return sources, readers


def connected(items: Sequence[Item]) -> list[list[Item]]:
    """The groups of `items` that links among them join, each in the given order."""
    owner = {leaf: item for item in items for leaf in item.leaves()}
    groups: dict[Item, list[Item]] = {}
    first: dict[Item, Item] = {}
    for start in items:
        pending = [] if start in first else [start]
        first.setdefault(start, start)
        while pending:
            for leaf in pending.pop().leaves():
                for link in (*leaf.incoming, *leaf.outgoing):
                    other = owner.get(link.target if link.source is leaf else link.source)
                    if other is not None and other not in first:
                        first[other] = start
                        pending.append(other)
        groups.setdefault(first[start], []).append(start)
    return list(groups.values())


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
