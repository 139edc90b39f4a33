"""A graph as nested scopes."""

from collections import ChainMap, Counter
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from functools import cached_property
from typing import NamedTuple

from onnx import GraphProto, ModelProto, NodeProto

from ortlab.analysis import grouping, naming
from ortlab.analysis.items import Item, Tree
from ortlab.errors import UnknownNameError, suggestion
from ortlab.graph import walking
from ortlab.graph.signature import inputs_of

Path = tuple[str, ...]


class Outline:
    """Each item has a name of its own. `root` is tidied and grouped in place."""

    def __init__(self, root: Item, ports: Iterable[Item]) -> None:
        self.root = root
        root.children = [*grouping.grouped([_tidied(child) for child in root.children], at_top=True), *ports]
        self.by_name: dict[str, Item] = {}
        self.items, repeats = list(root.walk()), Counter[str]()
        for item in self.items:
            for child in item.children:
                child.parent = item
            if not item.name and item is not root:
                scope = next((each.name for each in item.ancestors() if each.role != "range"), "")
                item.name = f"{scope}.{item.title}" if scope else item.title
        # Nodes first, so that they keep the names which profiles and errors use.
        for item in sorted(self.items[1:], key=lambda each: each.node is None):
            wanted = item.name
            while item.name in self.by_name:
                repeats[wanted] += 1
                first_output = repeats[wanted] == 1 and item.role == "output"
                item.name = f"{wanted} ({'output' if first_output else repeats[wanted] + 1})"
            self.by_name[item.name] = item
        for item in reversed(self.items):
            if item.children:
                item.weights = list(dict.fromkeys(name for child in item.children for name in child.weights))
                item.gradients = [name for child in item.children for name in child.gradients]
                item.nodes = sum(child.nodes for child in item.children)

    @classmethod
    def of(cls, model: ModelProto, weights: Mapping[str, str], shape_nodes: bool = False) -> "Outline":
        """`weights` gives the readable name of each stored tensor that can learn.

        Shape arithmetic and work on weights alone get no item, unless `shape_nodes`. Their weights go to the
        node that uses the result.
        """
        graph, root = model.graph, Item("", role="scope")
        ports = [Item(e.name, e.name, "input", outputs=[e.name], nodes=0) for e in inputs_of(graph)]
        reader = _Reader(model, shape_nodes or not ports)
        sources = {name: _Source(None, (weight,)) for name, weight in weights.items()}
        sources |= {port.name: _Source(port, ()) for port in ports}
        reader.read(graph.node, root, sources, "")
        for entry in graph.output:
            ports.append(Item(entry.name, entry.name, "output", nodes=0))
            _connect(ports[-1], [entry.name], sources, "")
        return cls(root, ports)

    @cached_property
    def aliases(self) -> dict[str, Item]:
        """Every name that finds an item: its own, its module's, a tensor that it makes, or a weight."""
        found: dict[str, Item] = {}
        for leaf in reversed(list(self.root.leaves())):
            found.update(dict.fromkeys([*leaf.weights, *leaf.outputs], leaf))
        for item in reversed(self.items[1:]):
            found.update(dict.fromkeys(item.paths, item))
        return found | self.by_name

    def find(self, name: str) -> Item:
        if not isinstance(name, str) or name not in self.aliases:
            hint = suggestion(str(name), list(self.aliases)[-5000:])
            raise UnknownNameError(f"The graph shows no node, scope, tensor or weight {name!r}. {hint}")
        return self.aliases[name]

    def levels(self, most: int, count_open: bool = False, within: Item | None = None) -> list[Item]:
        """The scopes to open, level after level, for as long as at most `most` items show.

        One that holds only plain nodes stays closed.
        """
        opened, shown = list[Item](), (within or self.root).children
        while scopes := [
            item for item in shown if any(each.children or each.named for each in item.children)
        ]:
            largest = max(scopes, key=lambda item: item.nodes)
            # Where not all fit, one that holds most of the graph opens alone.
            for chosen in (scopes, [largest] * (2 * largest.nodes > (within or self.root).nodes)):
                after = [inner for item in shown for inner in (item.children if item in chosen else [item])]
                if chosen and len(after) + count_open * (len(opened) + len(chosen)) <= most:
                    break
            else:
                break
            opened, shown = opened + chosen, after
        return opened

    def totals(self, own: Callable[[Item], float | None]) -> dict[Item, float]:
        """Each item's `own` number, or else the sum of its children's, where any has one."""
        found: dict[Item, float] = {}
        for item in reversed(self.items):
            parts = [found[child] for child in item.children if child in found]
            if (number := own(item)) is not None or parts:
                found[item] = sum(parts) if number is None else number
        return found


class _Source(NamedTuple):
    """Where a value comes from: an item, or else weights."""

    item: Item | None
    weights: tuple[str, ...]


Sources = MutableMapping[str, _Source]


def _connect(item: Item, names: Iterable[str], sources: Sources, prefix: str) -> None:
    found = {name: sources[name] for name in names if name in sources}
    item.weights = list(dict.fromkeys(weight for source in found.values() for weight in source.weights))
    for name, source in found.items():
        if source.item is not None:
            item.read(source.item, prefix + name)


class _Reader:
    def __init__(self, model: ModelProto, everything: bool) -> None:
        self._functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        self._everything = everything

    def read(self, nodes: Sequence[NodeProto], scope: Item, sources: Sources, prefix: str) -> None:
        """`prefix` keeps a function's names for values apart from the graph's."""
        items = []
        for node in nodes:
            sizes_only = node.op_type in ("Shape", "Size") and not self._everything
            read = [] if sizes_only else [sources[name] for name in walking.reads(node) if name in sources]
            shown = self._everything or node.op_type.startswith("Random") or any(each.item for each in read)
            # A table of positions is read at places that no data decides, and is a layer all the same.
            shown = shown or (node.op_type == "Gather" and node.input[0] in sources)
            if shown and node.op_type != "Constant":
                items.append(self._item(node, sources, prefix))
            elif weights := tuple(dict.fromkeys(weight for each in read for weight in each.weights)):
                sources.update(dict.fromkeys(node.output, _Source(None, weights)))
        tree = Tree(scope)
        for item, path in zip(items, _paths(items), strict=True):
            tree.place(item, path)

    def _item(self, node: NodeProto, sources: Sources, prefix: str) -> Item:
        op, label = node.op_type, walking.label(node)
        item = Item(op, label, op=op, node=node, outputs=[prefix + name for name in node.output if name])
        function = self._functions.get((node.domain, op, node.overload))
        bodies = [(entry.name, entry.g) for entry in node.attribute if entry.HasField("g")]
        if function is not None:
            inner = {
                own: sources[name]
                for own, name in zip(function.input, node.input, strict=False)
                if name in sources
            }
            self.read(function.node, item, inner, f"{label}>")
            if item.children:
                item.role = "scope"
                sources.update(
                    {
                        name: inner[own]
                        for own, name in zip(function.output, node.output, strict=False)
                        if own in inner
                    }
                )
                return item
        last = Item(op, f"{label}.{op}", op=op, outputs=item.outputs) if bodies else item
        _connect(last, node.input if op == "If" or not bodies else (), sources, prefix)
        for title, body in bodies:
            item.role = "scope"
            item.children.append(
                self._body(
                    Item(title, f"{label}.{title}", "scope", named=True), body, node, last, sources, prefix
                )
            )
        item.children = [child for child in item.children if child.children] + [last] * bool(bodies)
        sources.update(dict.fromkeys(filter(None, node.output), _Source(last, ())))
        return item

    def _body(
        self, scope: Item, body: GraphProto, node: NodeProto, last: Item, outer: Sources, prefix: str
    ) -> Item:
        own: dict[str, _Source] = {}
        for entry, given in zip(body.input, [*node.input, *[""] * len(body.input)], strict=False):
            port = Item(
                entry.name, f"{scope.name}.{entry.name}", "input", outputs=[prefix + entry.name], nodes=0
            )
            _connect(port, [given], outer, prefix)
            scope.children.append(port)
            own[entry.name] = _Source(port, ())
        sources = ChainMap(own, outer)
        self.read(walking.in_order(body), scope, sources, prefix)
        before = last.weights
        _connect(last, [entry.name for entry in body.output], sources, prefix)
        last.weights = list(dict.fromkeys(before + last.weights))
        return scope


def _paths(items: list[Item]) -> list[Path]:
    """Module paths from the nodes; or, where they have none, from the names of their weights."""
    paths = [_split(naming.module_path(item.node)) if item.node else () for item in items]
    if any(paths):
        return paths
    own = [_split(item.weights[0])[:-1] if item.weights else () for item in items]
    # A name that was made up from the operator, such as `conv_3`, says nothing.
    own = [
        () if path and path[0].rstrip("0123456789") == f"{item.op.lower()}_" else path
        for path, item in zip(own, items, strict=True)
    ]
    following, after = [], tuple[str, ...]()
    for path in reversed(own):
        following.append(after := path or after)
    before: Path = ()
    for at, after in enumerate(reversed(following)):
        before = own[at] or before
        paths[at] = own[at] or _common(before[:-1], after[:-1])
    return paths


def _common(a: Path, b: Path) -> Path:
    return a[: next((at for at, part in enumerate(a) if b[at : at + 1] != (part,)), len(a))]


def _split(dotted: str) -> Path:
    return tuple(filter(None, dotted.split(".")))[: walking.MAX_NESTING]


def _tidied(item: Item) -> Item:
    """A module with one child is that child, under a longer title."""
    if not item.children:
        return item
    children = [_tidied(child) for child in item.children]
    if len(children) > 1 or item.node is not None or not item.paths:
        item.children = grouping.grouped(children)
        return item
    (only,) = children
    only.title, only.named = f"{item.title}.{only.title}" if only.named else item.title, True
    only.paths += item.paths
    return only
