"""A graph as nested scopes."""

from collections import ChainMap, Counter
from collections.abc import Callable, Container, Iterable, Mapping, MutableMapping, Sequence
from functools import cached_property
from typing import NamedTuple

from onnx import GraphProto, ModelProto, NodeProto

from ortlab.analysis.items import Item, Path
from ortlab.analysis.kinds import LAYER_SLOTS
from ortlab.analysis.modules import Modules
from ortlab.analysis.nesting import Nesting
from ortlab.base.errors import UnknownNameError, suggestion
from ortlab.graph import walking
from ortlab.graph.signature import inputs_of

_CONVERTING = ("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear")


class Outline:
    """Each item has a name of its own.

    Attributes:
        lists: Lists of modules that have a name, but no box, because their entries take turns with others.
        corrections: The true path of each module that the file's nodes spell otherwise.
        homes: The modules that hold each weight. A tied one has several.
    """

    def __init__(self, root: Item, ports: Iterable[Item], lists: Sequence[Item] = ()) -> None:
        self.root, self.lists = root, lists
        self.corrections: dict[str, str] = {}
        self.homes: dict[str, list[Path]] = {}
        root.children += ports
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
        for item in [*reversed(self.items), *lists]:
            if item.children:
                item.weights = list(dict.fromkeys(name for child in item.children for name in child.weights))
                item.gradients = [name for child in item.children for name in child.gradients]
                item.nodes = sum(child.nodes for child in item.children)

    @classmethod
    def of(
        cls,
        model: ModelProto,
        weights: Mapping[str, str],
        shape_nodes: bool = False,
        rescaling: Container[str] = (),
    ) -> "Outline":
        """`weights` gives the readable name of each stored tensor that can learn.

        Shape arithmetic and work on weights alone get no item, unless `shape_nodes`. Their weights go to the
        node that uses the result. Neither do the nodes that turn floats into codes and back, so that a
        quantized file looks like its float twin. `rescaling` has the values that follow an integer product.
        """
        graph, root = model.graph, Item("", role="scope")
        ports = [Item(e.name, e.name, "input", outputs=[e.name], nodes=0) for e in inputs_of(graph)]
        file_names = {weight: name for name, weight in reversed(list(weights.items()))}
        reader = _Reader(model, shape_nodes or not ports, file_names, rescaling)
        sources = {name: _Source(None, (weight,)) for name, weight in weights.items()}
        sources |= {port.name: _Source(port, ()) for port in ports}
        reader.read(graph.node, root, sources, "")
        for entry in graph.output:
            ports.append(Item(entry.name, entry.name, "output", nodes=0))
            _connect(ports[-1], [entry.name], sources, "")
        outline = cls(root, ports, reader.nesting.lists)
        outline.corrections, outline.homes = reader.corrections, reader.homes
        return outline

    @cached_property
    def modules(self) -> dict[str, Item]:
        """The item that is the whole of each module, by its dotted path."""
        found = {path: item for item in (*self.lists, *reversed(self.items)) for path in item.paths}
        return {spelled: found[true] for spelled, true in self.corrections.items() if true in found} | found

    @cached_property
    def aliases(self) -> dict[str, Item]:
        """Every name that finds an item: its own, its module's, a tensor that it makes, or a weight."""
        found: dict[str, Item] = {}
        for leaf in reversed(list(self.root.leaves())):
            found.update(dict.fromkeys([*leaf.weights, *leaf.outputs], leaf))
        return found | self.modules | self.by_name

    def node_of(self, item: Item) -> NodeProto | None:
        return item.node

    def find(self, name: str) -> Item:
        if not isinstance(name, str) or name not in self.aliases:
            hint = suggestion(str(name), list(self.aliases)[-5000:])
            raise UnknownNameError(f"The graph shows no node, scope, tensor or weight {name!r}. {hint}")
        return self.aliases[name]

    def levels(self, most: int, count_open: bool = False, within: Item | None = None) -> list[Item]:
        """The scopes to open, level after level, for as long as at most `most` items show.

        One that holds only plain nodes stays closed. One that only wraps the model opens anyway.
        """
        top = within or self.root
        opened, shown = list[Item](), top.children
        while scopes := [
            item
            for item in shown
            if any(each.named for each in item.children)
            or (item.role != "range" and any(each.children for each in item.children))
        ]:
            largest = max(scopes, key=lambda item: item.nodes)
            wraps_all = 0 < len(top.weights) == len(largest.weights) and largest.role == "scope"
            # Where not all fit, one that holds most of the graph opens alone.
            for chosen in (set(scopes), {largest} if wraps_all or 2 * largest.nodes > top.nodes else set()):
                after = [inner for item in shown for inner in (item.children if item in chosen else [item])]
                # A picture with only a few parts says little, so it may grow further.
                room = most * (1.5 if sum(item.named and bool(item.weights) for item in shown) < 4 else 1)
                fits = (
                    sum(not item.is_port for item in after) + count_open * (len(opened) + len(chosen)) <= room
                )
                if chosen and (fits or (wraps_all and len(chosen) == 1)):
                    break
            else:
                break
            opened, shown = opened + [item for item in scopes if item in chosen], after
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
    """Where a value comes from: an item, or else weights. Codes name the `floats` that they stand for."""

    item: Item | None
    weights: tuple[str, ...]
    floats: str = ""


Sources = MutableMapping[str, _Source]


def _connect(item: Item, names: Iterable[str], sources: Sources, prefix: str) -> None:
    found = {name: sources[name] for name in names if name in sources}
    item.weights = list(dict.fromkeys(weight for source in found.values() for weight in source.weights))
    for name, source in found.items():
        if source.item is not None:
            item.read(source.item, prefix + (source.floats or name))


class _Reader:
    def __init__(
        self, model: ModelProto, everything: bool, file_names: Mapping[str, str], rescaling: Container[str]
    ) -> None:
        self.nesting, self.corrections, self.homes = Nesting(), dict[str, str](), dict[str, list[Path]]()
        self._file_names, self._rescaling = file_names, rescaling
        self._functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        self._everything = everything

    def read(self, nodes: Sequence[NodeProto], scope: Item, sources: Sources, prefix: str) -> None:
        """`prefix` keeps a function's names for values apart from the graph's."""
        items = []
        for node in nodes:
            if not self._everything and self._absorbed(node, sources, prefix):
                continue
            sizes_only = node.op_type in ("Shape", "Size") and not self._everything
            read = [] if sizes_only else [sources[name] for name in walking.reads(node) if name in sources]
            shown = self._everything or node.op_type.startswith("Random") or any(each.item for each in read)
            # Positions and learned queries pass through layers before any data joins them.
            shown = shown or (node.op_type in LAYER_SLOTS and any(name in sources for name in node.input))
            if shown and node.op_type != "Constant":
                items.append(self._item(node, sources, prefix))
            elif weights := tuple(dict.fromkeys(weight for each in read for weight in each.weights)):
                sources.update(dict.fromkeys(node.output, _Source(None, weights)))
        modules = Modules(items, self._file_names)
        self.corrections |= {
            ".".join(spelled): ".".join(true) for spelled, true in modules.corrections.items()
        }
        if not scope.name:
            items = _with_lenders(items, modules.homes, self._file_names)
        for item in items:
            inside = (name for leaf in item.leaves() for name in leaf.weights if name not in self.homes)
            for name in list(inside if item.children else item.weights) if item.module else ():
                if item.module not in (homes := self.homes.setdefault(name, [])):
                    homes.append(item.module)
        self.nesting.fill(scope, items, at_top=not scope.name)

    def _absorbed(self, node: NodeProto, sources: Sources, prefix: str) -> bool:
        """Whether a node only converts between floats and codes. It then counts as part of its source."""
        op = node.op_type
        if op in _CONVERTING and node.input and (source := sources.get(node.input[0])) and source.item:
            floats = source.floats or node.input[0] if op == "DynamicQuantizeLinear" else source.floats
            sources[node.output[0]] = source._replace(floats=floats)
            return True
        if prefix or op not in ("Add", "Cast", "Mul") or node.output[0] not in self._rescaling:
            return False
        read = [sources[name] for name in node.input if name in sources]
        layers = [source.item for source in read if source.item]
        if len(layers) != 1:
            return False
        (layer,) = layers
        layer.weights = list(
            dict.fromkeys([*layer.weights, *(name for each in read for name in each.weights)])
        )
        layer.outputs, sources[node.output[0]] = list(node.output), _Source(layer, ())
        return True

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
        if bodies:
            item.children = [*(child for child in item.children if child.children), last]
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


def _with_lenders(items: list[Item], homes: Mapping[str, Path], file_names: Mapping[str, str]) -> list[Item]:
    """A weight that only other modules compute with, such as DETR's queries, gets a box in its own."""
    used_at_home = {name for item in items for name in item.weights if homes.get(name) == item.module}
    lenders, found = dict[str, Item](), list[Item]()
    for item in items:
        for name in [name for name in item.weights if name in homes and name not in used_at_home]:
            if name not in lenders:
                title = name.removeprefix(".".join(homes[name]) + ".")
                lenders[name] = Item(title, name, "weight", module=homes[name], weights=[name], nodes=0)
                found.append(lenders[name])
            item.weights.remove(name)
            item.read(lenders[name], file_names[name])
        found.append(item)
    return found
