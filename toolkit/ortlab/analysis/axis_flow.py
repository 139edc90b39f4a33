"""Follows axes of the inputs through a traced graph: where each ends up, and whether its entries mix."""

import functools
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ortlab.analysis import subscripts as keys
from ortlab.analysis.subscripts import entries
from ortlab.autodiff.dims import Size, Symbol, Symbols
from ortlab.autodiff.emitting import needed
from ortlab.autodiff.values import Body, Node, Unsupported, Value
from ortlab.graph.signature import Array

Label = Hashable  # Names one followed axis.
# The inputs through which an operator may learn the number of samples without harm.
_SHAPE_SLOTS = {"Reshape": 1, "Expand": 1, "Tile": 1, "ConstantOfShape": 0, "Resize": 3, "Slice": 2}


class Place(NamedTuple):
    """A followed axis lies in `axis`. A Reshape may have merged it with others: `outer` is the size of
    those before it."""

    axis: int
    outer: Size = 1


Places = dict[Label, Place]


class AxisFlow:
    """Followed axes that an operator lines up become one, and `root` gives their common label.

    Attributes:
        mixed: Labels whose entries some node certainly combines, moves or drops.
        lost: Labels that pass a node of which too little is known. Neither set holds an axis that is
            proved to stay apart.
        roles: Labels by what layers take them for: BATCH, RECURRENT_BATCH or TIME.
    """

    def __init__(self, symbols: Symbols) -> None:
        self.mixed, self.lost = set[Label](), set[Label]()
        self.roles: dict[Hashable, set[Label]] = defaultdict(set)
        self._symbols, self._places = symbols, dict[str, Places]()
        self._sizes, self._parents = dict[Label, Size](), dict[Label, Label]()
        self._equal, self._seen = dict[Symbol, Size](), set[Size]()
        # With one label only: its symbol, and which entries of each value depend on that number.
        self._count: tuple[Label, Symbol] | None = None
        self._counted: dict[str, Array] = {}
        self._steady = set[Size]()  # Sizes that do not depend on it.
        self._loop_depth = 0

    def follow(self, label: Label, value: Value, axis: int) -> None:
        """Mark an axis of an input. Axes with one label are taken to have one size."""
        own = value.shape[axis] if value.shape else self._symbols.fresh()
        size = self._sizes.setdefault(label, own)
        if isinstance(own, Symbol) and own is not size:
            self._equal[own] = size
        self._places.setdefault(value.name, {})[label] = Place(axis)

    def run(self, inputs: Sequence[Value], nodes: Sequence[Node], outputs: Sequence[Value]) -> None:
        self.start(inputs)
        self._walk(nodes, outputs)
        self._leak(*outputs)

    def start(self, inputs: Sequence[Value]) -> None:
        """After `follow`, for a caller that takes the nodes through `keeps_apart` itself."""
        self._seen.update(size for value in inputs for size in value.shape or ())
        if len(self._sizes) == 1:
            ((label, size),) = self._sizes.items()
            self._count = (label, size) if isinstance(size, Symbol) else None

    def keeps_apart(self, node: Node) -> bool:
        """Follows the axes through one more node. True if that node is proved to mix none of them."""
        before, self.mixed, self.lost = (self.mixed, self.lost), set(), set()
        self._visit(node)
        apart = not self.mixed and not self.lost
        self.mixed, self.lost = self.mixed | before[0], self.lost | before[1]
        return apart

    def root(self, label: Label) -> Label:
        while label in self._parents:
            label = self._parents[label]
        return label

    def places(self, value: Value | None) -> Places:
        found = self._places.get(value.name, {}) if value else {}
        return {self.root(label): place for label, place in found.items()}

    def resolve(self, size: Size) -> Size:
        """Shape inference gives some kept sizes a new symbol. This is the size's first one."""
        if isinstance(size, int) or size in self._equal:
            return size if isinstance(size, int) else self._equal[size]
        if size.factors:
            return self._symbols.product([size.coefficient, *map(self.resolve, size.factors)]) or size
        members = [self.resolve(member) for member in size.broadcast_of]
        return functools.reduce(self._symbols.join, members) if members else size

    def _walk(self, nodes: Sequence[Node], outputs: Sequence[Value]) -> None:
        for node in needed(nodes, outputs):
            self._visit(node)

    def _visit(self, node: Node) -> None:
        try:
            self._node(node)
        except (Unsupported, LookupError, ValueError, ZeroDivisionError):  # Or a faulty node.
            self._lose(*node.reads)
            self._leak(*node.reads)
        self._seen.update(size for value in node.outputs for size in value.shape or ())

    def _node(self, node: Node) -> None:
        placed = any(self._places.get(value.name) for value in node.operands)
        if node.op == "If":
            self._branch(node)
        elif node.op in ("Loop", "Scan"):
            self._loop(node)
        elif node.op in ("Shape", "Size"):
            self._measure(node)
        elif node.op in ("Concat", "Gather", "GatherND") and self._by_own_rows(node):
            pass
        elif node.op in ("Expand", "ConstantOfShape", "Tile") and not placed:
            self._spread(node)
        elif not placed:
            self._compute(node)
        else:
            self._leak(
                *(value for slot, value in enumerate(node.inputs) if slot != _SHAPE_SLOTS.get(node.op))
            )
            if node.op in ("Reshape", "Flatten"):
                self._reshape(node)
            else:
                self._line_up(node)
            self._check_sizes(node)
        if node.op in ("RNN", "GRU", "LSTM") and self._count is None:
            for value, axis in zip(node.outputs, (2, 1, 1), strict=False):
                self._sizes.setdefault(keys.RECURRENT_BATCH, 1)
                if not any(place.axis == axis for place in self.places(value).values()):
                    self._places.setdefault(value.name, {})[keys.RECURRENT_BATCH] = Place(axis)

    def _line_up(self, node: Node) -> None:
        form = keys.subscripts(node, self.resolve)
        lanes: dict[Hashable, list[tuple[Value, int]]] = defaultdict(list)
        arriving: dict[tuple[Hashable, Size], list[Label]] = defaultdict(list)
        for slot, value in enumerate(node.inputs):
            own = form.inputs[slot] if value and slot < len(form.inputs) else ()
            for axis, key in enumerate(own[: len(value.shape)] if value and value.shape is not None else own):
                lanes[key] += [(value, axis)] if value else []
            for label, place in self.places(value).items():
                key = own[place.axis] if place.axis < len(own) else None
                arriving[key, place.outer].append(label)
        for (key, outer), labels in arriving.items():
            self._note(node, key, labels)
            if key is None or key in form.mixing or key not in form.outputs[0]:
                self.mixed.update(labels)
            else:
                self._unite(labels, lanes[key])
                if not all(self._fits(labels[0], *member, form.broadcasts) for member in lanes[key]):
                    self.lost.update(labels)  # Each position has a partner of its own, which is no sample.
            for value, own in zip(node.outputs, form.outputs, strict=False):
                for label in map(self.root, labels if key is not None and key in own else ()):
                    place = Place(own.index(key), outer)
                    if self._places.setdefault(value.name, {}).setdefault(label, place) != place:
                        self.mixed.add(label)  # Along two axes at once, as in x @ x.T.
        for value, own in zip(node.outputs, form.outputs, strict=False):
            for size, key in zip(value.shape or (), own, strict=False):
                if key is not None and key not in form.mixing and node.op != "Expand":
                    sizes = [self.resolve(each.shape[axis]) for each, axis in lanes[key] if each.shape]
                    if sizes and len(sizes) == len(lanes[key]):
                        self._learn(size, functools.reduce(self._symbols.join, sizes))
        if node.op == "MaxPool" and node.outputs[1:] and self._count:  # Its indices run through the batch.
            self._counted[node.outputs[1].name] = np.array(True)

    def _note(self, node: Node, key: Hashable, labels: list[Label]) -> None:
        if key in (keys.BATCH, keys.RECURRENT_BATCH, keys.TIME):
            self.roles[key].update(labels)
        elif node.op == "Gather" and self._loop_depth and key == node.attributes.get("axis", 0):
            step = node.reads[1]
            if step.constant is None and step.shape in ((), (1,)):
                self.roles[keys.TIME].update(labels)

    def _unite(self, labels: list[Label], members: list[tuple[Value, int]]) -> None:
        """Only axes that are lined up whole are the same axis. One of size 1 may just be broadcast."""
        whole = [
            label
            for value, axis in members
            for label, place in self.places(value).items()
            if place.axis == axis
            and label in labels
            and (value.shape is None or self.resolve(value.shape[axis]) == self._sizes[label])
        ]
        wide = [label for label in whole if self._sizes[label] != 1]
        first, *others = wide or whole or [None]
        for label in others:
            if (one := self.root(first)) != (other := self.root(label)):
                self._parents[other] = one
                if isinstance(size := self._sizes[other], Symbol):
                    self._equal.setdefault(size, self._sizes[one])

    def _fits(self, label: Label, value: Value, axis: int, broadcasts: bool) -> bool:
        place = self.places(value).get(self.root(label))
        if place is not None and place.axis == axis:
            return True
        return broadcasts and value.shape is not None and self.resolve(value.shape[axis]) == 1

    def _reshape(self, node: Node) -> None:
        x, y, product = node.reads[0], node.outputs[0], self._symbols.product
        old = [self.resolve(size) for size in x.sizes]
        if node.op == "Flatten":
            cut = node.attributes.get("axis", 1)
            solved = [product(old[:cut]), product(old[cut:])]
        else:
            wanted = entries(node.reads[1])
            rest = [self.resolve(size) for size, asked in zip(y.sizes, wanted, strict=True) if asked != -1]
            solved = [product(old, rest) if asked == -1 else None for asked in wanted]
        for size, equal in zip(y.sizes, solved, strict=True):
            self._learn(size, equal)
        new = [self.resolve(size) for size in y.sizes]
        for label, place in self.places(x).items():
            before, options = product([*old[: place.axis], place.outer]), []
            for axis, size in enumerate(new):
                outer = before and product([before], new[:axis])
                if outer and product([size], [outer, self._sizes[label]]):
                    options.append(Place(axis, outer))
            if not options:
                self.lost.add(label)
                continue
            # There is a choice only for an axis of size 1. It is then a guess, and no proof.
            self._places.setdefault(y.name, {})[label] = min(
                options,
                key=lambda option: (
                    (new[option.axis], option.outer) != (self._sizes[label], 1)
                    or option.axis == len(new) - 1,
                    (new[option.axis], option.outer) != (old[place.axis], place.outer),
                    option.axis == len(new) - 1,
                    option.outer != 1,
                    abs(option.axis - place.axis),
                ),
            )

    def _learn(self, size: Size, equal: Size | None) -> None:
        new = isinstance(size, Symbol) and size not in self._seen and not (size.factors or size.broadcast_of)
        if new and isinstance(size, Symbol) and equal is not None and equal is not size:
            self._equal.setdefault(size, equal)

    def _branch(self, node: Node) -> None:
        self._lose(node.inputs[0])
        self._leak(node.inputs[0])
        bodies: list[Body] = list(node.attributes.values())
        for body in bodies:
            self._walk(body.nodes, body.outputs)
        for y, a, b in zip(node.outputs, *(body.outputs for body in bodies), strict=True):
            one, other = self.places(a), self.places(b)
            self.lost.update(label for label in one | other if one.get(label) != other.get(label))
            self._places[y.name] = {
                label: at for label, at in (one | other).items() if one.get(label, at) == at
            }
            if a.name in self._counted or b.name in self._counted:
                self._counted[y.name] = np.array(True)
            for size, first, second in zip(y.shape or (), a.shape or (), b.shape or (), strict=False):
                self._learn(
                    size, self.resolve(first) if self.resolve(first) == self.resolve(second) else None
                )

    def _loop(self, node: Node) -> None:
        form, body, scans = node.attributes, node.attributes["body"], node.op == "Scan"
        skipped, scanned = (0, form["num_scan_inputs"]) if scans else (2, 0)
        given = [value for value in node.inputs[skipped:] if value]
        carried, results = len(given) - scanned, body.outputs[0 if scans else 1 :]
        self._leak(*node.inputs)
        self._lose(*node.inputs[:skipped])
        axes = [None] * carried + list(form.get("scan_input_axes") or [0] * scanned)
        for value, inner, axis in zip(given, body.inputs[skipped:], axes, strict=True):
            own = self._places[inner.name] = {}
            for label, place in self.places(value).items():
                along = None if axis is None else axis % value.rank
                if place.axis != along:
                    own[label] = place._replace(axis=place.axis - (along is not None and along < place.axis))
                    if inner.shape and value.shape:
                        self._learn(inner.shape[own[label].axis], self.resolve(value.shape[place.axis]))
                elif carried:
                    self.mixed.add(label)
                    self.roles[keys.TIME].add(label)
                else:
                    self.lost.add(label)
            self._seen.update(inner.shape or ())
        self._loop_depth += 1
        self._walk(body.nodes, body.outputs)
        self._loop_depth -= 1
        self._leak(*body.outputs)
        self._lose(*body.outputs[: 0 if scans else 1])
        stacked = list(form.get("scan_output_axes") or [0] * len(results))
        for at, (y, last) in enumerate(zip(node.outputs, results, strict=False)):
            found = self.places(last)
            if at < carried:
                first = self.places(body.inputs[skipped + at])
                self.lost.update(label for label in first | found if first.get(label) != found.get(label))
            new_axis = None if at < carried else stacked[at - carried] % (len(last.shape or ()) + 1)
            self._places[y.name] = {}
            for label, place in found.items():
                axis = place.axis + (new_axis is not None and new_axis <= place.axis)
                self._places[y.name][label] = place._replace(axis=axis)
                if y.shape and last.shape:
                    self._learn(y.shape[axis], self.resolve(last.shape[place.axis]))

    # The rest keeps the number of samples out of the results: it may serve as a size, and as nothing else.

    def _measure(self, node: Node) -> None:
        x, form = node.reads[0], node.attributes
        place = self.places(x).get(self._count[0]) if self._count else None
        for axis, size in enumerate(map(self.resolve, x.shape or ())):
            if (
                isinstance(size, Symbol)
                and x.name not in self._counted
                and not (place and place.axis == axis)
            ):
                self._steady.update(size.factors or size.broadcast_of or [size])
        if place is not None and node.op == "Shape" and x.shape is not None:
            self._mark(
                node.outputs[0], (np.arange(x.rank) == place.axis)[form.get("start") : form.get("end")]
            )
        elif place is not None or x.name in self._counted:
            self._mark(node.outputs[0], np.array(True))

    def _by_own_rows(self, node: Node) -> bool:
        """Takes the one use of a sample's number that does no harm, which is to find that sample."""
        if self._count is None:
            return False
        (label, count), y = self._count, node.outputs[0]
        if node.op == "Concat":
            others = node.reads[1:]
            if not keys.joins_own_rows(node, count, self.resolve):
                return False
            self._counted[y.name] = np.array(True)
            self._leak(*others)
            self._lose(*(value for value in others if self.places(value).get(label, Place(0)) != Place(0)))
            return True
        if self.places(node.reads[0]).get(label) != Place(0) or not keys.picks_own_rows(
            node, count, self.resolve
        ):
            return False
        self._places[y.name] = {label: Place(0)}
        return True

    def _compute(self, node: Node) -> None:
        if not any(value.name in self._counted for value in node.reads):
            return
        mask = np.array(True)
        if all(value.shape in ((), *((size,) for size in range(65))) for value in node.reads):
            masks = [self._mask(value) for value in node.reads]
            if node.op == "Concat":
                mask = np.concatenate(masks)
            elif node.op in keys.ELEMENTWISE:
                mask = functools.reduce(np.logical_or, masks)
        for value in node.outputs:
            self._mark(value, mask)

    def _mask(self, value: Value) -> Array:
        shape = [size for size in value.sizes if isinstance(size, int)]
        return np.broadcast_to(self._counted.get(value.name, False), shape)

    def _mark(self, value: Value, mask: Array) -> None:
        if value.known is not None:  # Known entries settle what `mask` only suspects.
            suspect = [entry is None or self._may_hold_count(entry) for entry in entries(value)]
            mask = mask & np.array(suspect, bool).reshape(value.known.shape)
        if mask.any():
            self._counted[value.name] = mask

    def _may_hold_count(self, size: Size) -> bool:
        if not isinstance(size, Symbol):
            return False
        size = self.resolve(size)
        parts = (size.factors or size.broadcast_of or [size]) if isinstance(size, Symbol) else ()
        return not self._steady.issuperset(parts)

    def _spread(self, node: Node) -> None:
        """A value that is repeated for each sample, such as a first state, lies along the samples."""
        shape, y = node.reads[_SHAPE_SLOTS[node.op]], node.outputs[0]
        if self._count is None or shape.name not in self._counted or y.shape is None:
            return self._compute(node)
        wanted, mask = entries(shape), self._mask(shape)
        at, source = int(mask.argmax()), node.reads[0] if node.op != "ConstantOfShape" else None
        own = [1] * y.rank + list(source.sizes if source else ())
        size = wanted[at] and self.resolve(wanted[at])
        if (
            mask.sum() != 1
            or (source and source.name in self._counted)
            or own[at - len(wanted)] != 1
            or not (size and self._symbols.product([size], [self._count[1]]))
        ):
            return self._compute(node)
        axis = y.rank - len(wanted) + at
        self._places[y.name] = {self._count[0]: Place(axis)}
        if node.op == "Tile":
            for new, old, count in zip(y.shape, own[y.rank :], wanted, strict=True):
                self._learn(new, count and self._symbols.product([self.resolve(old), self.resolve(count)]))

    def _check_sizes(self, node: Node) -> None:
        """Where a node is told its output's shape, only the samples' own axis may depend on their number."""
        slot = _SHAPE_SLOTS.get(node.op, len(node.inputs))
        shape = node.inputs[slot] if slot < len(node.inputs) else None
        if self._count is None or shape is None or shape.name not in self._counted:
            return
        y, mask = node.outputs[0], self._mask(shape)
        axes: Sequence[int] = node.attributes.get("axes") or range(-len(mask), 0)
        if node.op == "Slice":
            axes = node.inputs[3].ints("axes") if node.inputs[3:] and node.inputs[3] else range(len(mask))
        place = self.places(y).get(self._count[0])
        if place is None or any(axes[at] % y.rank != place.axis for at in np.flatnonzero(mask).tolist()):
            self.lost.add(self._count[0])

    def _lose(self, *values: Value | None) -> None:
        self.lost.update(label for value in values for label in self.places(value))

    def _leak(self, *values: Value | None) -> None:
        if self._count and any(value and value.name in self._counted for value in values):
            self.lost.add(self._count[0])


def follow_samples(
    symbols: Symbols, inputs: Mapping[Value, int | None], nodes: Sequence[Node], outputs: Sequence[Value]
) -> AxisFlow:
    """The flow of one label, BATCH, that lies along the given axis of each input."""
    flow = AxisFlow(symbols)
    for value, axis in inputs.items():
        if axis is not None:
            flow.follow(keys.BATCH, value, axis)
    flow.run(list(inputs), nodes, outputs)
    return flow
