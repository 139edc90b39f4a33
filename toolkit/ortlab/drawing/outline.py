"""A model as a tree of scopes, with only the nodes that data flows through."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from ortlab.errors import ModelError
from ortlab.graph import naming, walking
from ortlab.graph.signature import inputs_of, shape_text
from ortlab.lowering.dims import Size
from ortlab.model.model import Model
from ortlab.model.traced import Traced

MOST_CHILDREN = 24  # More than this in one scope are grouped, so that no picture has thousands of boxes.


@dataclass(eq=False)
class Item:
    """An input, an output, a node, or a scope with `children`."""

    title: str
    detail: str = ""
    role: str = "node"
    weights: list[str] = field(default_factory=list)
    children: list["Item"] = field(default_factory=list)
    key: int = -1

    def walk(self) -> Iterator["Item"]:
        yield self
        for child in self.children:
            yield from child.walk()


class Outline:
    def __init__(self, model: Model) -> None:
        graph = model._contents.bare.graph
        self.root = Item("", role="scope")
        self.edges: list[tuple[Item, Item, str]] = []
        shapes, makers = _shapes(model), dict[str, Item]()
        for entry in inputs_of(graph):
            makers[entry.name] = Item(entry.name, shape_text(model.inputs[entry.name]), "port")
        ports = list(makers.values())
        # Shape arithmetic and work on weights alone get no box. Their weights go to the node that uses them.
        behind: dict[str, list[str]] = defaultdict(list)
        for tensor in model._contents.tensors:
            if not tensor.embedded and tensor.kind != "buffer":
                behind.update({name: [tensor.name] for name in (tensor.initializer, *tensor.copies)})
        scopes: dict[tuple[str, ...], Item] = {(): self.root}
        for node in graph.node:
            reads = [] if node.op_type in ("Shape", "Size") else walking.reads(node)
            weights = list(dict.fromkeys(weight for name in reads for weight in behind.get(name, ())))
            if not any(name in makers for name in reads):
                behind.update({name: weights for name in node.output if weights})
                continue
            item = Item(node.op_type, weights=weights)
            self._scope(
                scopes, tuple(filter(None, naming.module_path(node).split(".")))[: walking.MAX_NESTING]
            ).children.append(item)
            self.edges += [(makers[name], item, shapes.get(name, "")) for name in reads if name in makers]
            makers.update(dict.fromkeys(filter(None, node.output), item))
        for name, shape in model.outputs.items():
            ports.append(Item(name, shape_text(shape), "port"))
            if name in makers:
                self.edges.append((makers[name], ports[-1], ""))
        self.root.children = [_tidied(child) for child in self.root.children]
        _group(self.root)
        self.root.children += ports
        self.items = list(self.root.walk())
        for key, item in enumerate(self.items):
            item.key = key

    def first_opened(self, boxes: int = 14) -> set[int]:
        """Opens level after level for as long as the picture stays small."""
        opened, shown = set[int](), self.root.children
        while scopes := [item for item in shown if item.children]:
            shown = [inner for item in shown for inner in item.children or [item]]
            if len(shown) > boxes:
                break
            opened.update(item.key for item in scopes)
        return opened

    def _scope(self, scopes: dict[tuple[str, ...], Item], path: tuple[str, ...]) -> Item:
        if path not in scopes:
            scopes[path] = Item(path[-1], role="scope")
            self._scope(scopes, path[:-1]).children.append(scopes[path])
        return scopes[path]


def _tidied(item: Item) -> Item:
    """A scope with one child is that child, under a longer name."""
    if not item.children:
        return item
    item.children = [_tidied(child) for child in item.children]
    if len(item.children) > 1:
        _group(item)
        return item
    (only,) = item.children
    if only.children or only.detail:
        only.title = f"{item.title}.{only.title}"
    else:
        only.title, only.detail = item.title, only.title
    return only


def _group(scope: Item) -> None:
    if any(child.children for child in scope.children):  # Loose nodes would crowd out the scopes.
        kept: list[Item] = []
        for loose, members in itertools.groupby(scope.children, lambda child: not child.detail):
            run = list(members)
            kept += [_run(run)] if loose and 3 < len(run) <= MOST_CHILDREN else run
        scope.children = kept
    while len(scope.children) > MOST_CHILDREN:
        size = min(-(-len(scope.children) // 10), MOST_CHILDREN)
        runs = [scope.children[start : start + size] for start in range(0, len(scope.children), size)]
        scope.children = [_run(run) if len(run) > 1 else run[0] for run in runs]
    _summarize(scope)


def _run(items: list[Item]) -> Item:
    first, last = items[0].title.split(" … ")[0], items[-1].title.split(" … ")[-1]
    run = Item(f"{first} … {last}", role="scope", children=items)
    _summarize(run)
    return run


def _summarize(scope: Item) -> None:
    scope.weights = list(dict.fromkeys(weight for child in scope.children for weight in child.weights))
    scope.detail = f"{sum(not item.children for item in scope.walk())} nodes"


def _shapes(model: Model) -> dict[str, str]:
    try:
        traced = Traced(model._contents.bare, model._contents)
    except ModelError:
        return {}  # A faulty graph is still drawn, and `diagnose` names the fault.
    names = {
        size: declared.removesuffix("_size").removesuffix("_length")
        for name, value in traced.inputs.items()
        for size, declared in zip(value.shape or (), model.inputs[name] or (), strict=True)
        if isinstance(declared, str)
    }

    def text(size: Size) -> str:
        if isinstance(size, int):
            return str(size)
        known = {names[part] for part in size.broadcast_of or [size] if part in names}
        return known.pop() if len(known) == 1 else "?"

    return {name: " × ".join(map(text, value.shape)) for name, value in traced.values.items() if value.shape}  # noqa: RUF001
