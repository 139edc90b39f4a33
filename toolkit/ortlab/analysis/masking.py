"""Proves that a graph's outputs do not depend on how far its texts are padded, nor on a batch's other texts.

A text's mask is ones and then zeros. An entry of a tensor is *real* if it lies within the ones along each
axis of tokens. A tensor is *stable* if its real entries are the same in every batch that holds their text.
A node keeps that, unless it combines entries along the samples or the tokens. Along the tokens it may do so
if the padding holds what the operator ignores: zeros in a sum, or scores that a softmax turns into zeros.

Two things are taken for granted, as by whoever wrote the mask: that a score lowered by 10,000 gets no
attention, and that each real token may attend to some token.
"""

import functools
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from onnx import numpy_helper

from ortlab.analysis.fills import ZERO, Fill, computed, fill_of, is_hidden
from ortlab.analysis.subscripts import ELEMENTWISE, entries, subscripts
from ortlab.autodiff.dims import Size, Symbol, Symbols
from ortlab.autodiff.emitting import needed
from ortlab.autodiff.values import INT, Node, Unsupported, Value

Axis = tuple[Size, ...]  # The factors that a Reshape has merged into it, outermost first.
Index = Mapping[int, Size]  # A value that is the sum of its place along each of these axes, times a factor.
_MOVING = frozenset({"Identity", "Transpose", "Squeeze", "Unsqueeze", "Expand", "Split"})


@dataclass(frozen=True)
class Facts:
    """What is known of one tensor.

    Attributes:
        padding: By axis of tokens, what the entries hold that are padding along it and real along the others.
        fill: What every entry holds.
        index: For a tensor of positions, its form; or several, which are stacked along its last axis.
    """

    axes: tuple[Axis, ...]
    stable: bool
    padding: Mapping[int, Fill] = field(default_factory=dict)
    fill: Fill | None = None
    index: tuple[Index, ...] = ()

    def padded_with(self, axis: int | None) -> Fill | None:
        return self.fill if axis is None else self.padding.get(axis, self.fill)


def ignores_padding(
    symbols: Symbols,
    nodes: Sequence[Node],
    inputs: Mapping[Value, int],
    mask: Value,
    outputs: Sequence[Value],
) -> list[bool] | None:
    """For each output, whether it has tokens along axis 1. None unless all are proved stable.

    `inputs` gives each input's number of leading free axes: 2 for samples and tokens, or 1 for samples.
    """
    proof = _Proof(symbols, inputs, mask)
    for node in needed(nodes, outputs):
        proof.visit(node)
    has_tokens = []
    for facts in map(proof.facts.get, outputs):
        if facts is None or not facts.stable or facts.axes[:1] != ((proof.samples,),):
            return None
        has_tokens.append(facts.axes[1:2] == ((proof.tokens,),))
        if any(map(_is_free, facts.axes[1 + has_tokens[-1] :])):
            return None
    return has_tokens


class _Proof:
    def __init__(self, symbols: Symbols, inputs: Mapping[Value, int], mask: Value) -> None:
        self._symbols, self.samples, self.tokens = symbols, symbols.fresh(), symbols.fresh()
        self._equal: dict[Symbol, Size] = {self.samples: self.samples, self.tokens: self.tokens}
        self.facts: dict[Value, Facts] = {}
        for value, free in inputs.items():
            leading, sizes = (self.samples, self.tokens)[:free], value.shape or ()
            if all(isinstance(size, Symbol) == (at < free) for at, size in enumerate(sizes)):
                axes = tuple((size,) for size in (*leading, *sizes[free:]))
                self._note(value, Facts(axes, True, {1: ZERO} if value is mask else {}))

    def visit(self, node: Node) -> None:
        """A tensor of which nothing is known does no harm unless an output depends on it."""
        try:
            found = self._from_contents(node) or _RULES.get(node.op, _Proof._lined_up)(self, node)
        except (Unsupported, LookupError, ValueError, TypeError, ZeroDivisionError):
            return
        for value, facts in zip(node.outputs, found, strict=False):
            if sum(axis.count(self.samples) for axis in facts.axes) <= 1:
                self._note(value, facts)

    def _note(self, value: Value, facts: Facts) -> None:
        self.facts[value] = facts
        for size, axis in zip(value.shape or (), facts.axes, strict=False):
            if isinstance(size, Symbol):
                self._equal.setdefault(size, self._size(axis))

    def _of(self, value: Value) -> Facts:
        """Weights and constants are met only here."""
        if value not in self.facts:
            constant = value.constant
            if constant is None and (value.node is not None or not _is_static(value)):
                raise Unsupported("nothing is known of an input")
            shape = value.sizes if constant is None else constant.shape
            self.facts[value] = Facts(tuple((size,) for size in shape), True, fill=fill_of(constant))
        return self.facts[value]

    def _size(self, axis: Axis) -> Size:
        if (size := self._symbols.product(axis)) is None:
            raise Unsupported("an axis has too many factors")
        return size

    def _resolve(self, size: Size | None) -> Size:
        """In terms of the numbers of samples and of tokens."""
        if isinstance(size, int):
            return size
        if size in self._equal:
            return self._equal[size]
        if size is not None and size.factors:
            return self._size((size.coefficient, *map(self._resolve, size.factors)))
        members = {self._resolve(each) for each in size.broadcast_of} if size else set()
        if len(wide := members - {1} or members) != 1:
            raise Unsupported("a size is not known")
        return wide.pop()

    def _numbers(self, vector: Value) -> list[Size]:
        return [self._resolve(entry) for entry in entries(vector)]

    def _whole_axis(self, size: Size) -> Axis:
        if not isinstance(size, int) and size not in (self.samples, self.tokens):
            raise Unsupported("the order of an axis' factors is not known")
        return (size,)

    def _from_contents(self, node: Node) -> list[Facts] | None:
        """A shape, or what is computed from one. It is stable if it holds neither of the two numbers."""
        value = node.outputs[0]
        if len(node.outputs) > 1 or value.known is None or value.constant is not None:
            return None
        if None in entries(value):
            return None
        stable = all(isinstance(size, int) for size in self._numbers(value))
        return [Facts(tuple((size,) for size in value.known.shape), stable)]

    # Operators that line axes up.

    def _lined_up(self, node: Node, ignores: Callable[[Fill | None], bool] | None = None) -> list[Facts]:
        """`ignores` tells the padding with which the operator may combine entries along the tokens."""
        form = subscripts(node, self._resolve)
        operands = [
            (self._of(value), form.inputs[slot] if slot < len(form.inputs) else ())
            for slot, value in enumerate(node.inputs[: 1 if node.op == "Identity" else None])
            if value is not None and not _only_sizes(node, slot)
        ]
        lanes: dict[Hashable, Axis] = {}
        combined: list[tuple[Hashable, Axis, Fill | None]] = []
        for facts, keys in operands:
            for at, axis in enumerate(facts.axes):
                key = keys[at] if at < len(keys) else None
                if key is not None and key not in form.mixing and key in form.outputs[0]:
                    lanes[key] = _broadcast(lanes.get(key, (1,)), axis)
                elif _is_free(axis):
                    combined.append((key, axis, facts.padded_with(at)))
                    if key in form.mixing:
                        lanes[key] = axis
        if (
            combined
            and not (
                ignores is not None
                and len(combined) == len(operands)  # One axis of each.
                and {each[:2] for each in combined} == {(combined[0][0], (self.tokens,))}
                and any(ignores(fill) for *_, fill in combined)
            )
        ):
            raise Unsupported("it combines samples or tokens")
        stable = all(facts.stable for facts, _ in operands)
        return [
            self._carried(node, operands, keys, Facts(self._axes(value, keys, lanes), stable))
            for value, keys in zip(node.outputs, form.outputs, strict=False)
        ]

    def _axes(
        self, value: Value, keys: Sequence[Hashable], lanes: Mapping[Hashable, Axis]
    ) -> tuple[Axis, ...]:
        axes = []
        for at, size in enumerate(value.sizes):
            key = keys[at] if at < len(keys) else None
            if key in lanes and not (value.node and value.node.op == "Expand" and lanes[key] == (1,)):
                axes.append(lanes[key])
            elif isinstance(own := self._resolve(size), int) or (value.node and value.node.op == "Expand"):
                axes.append(self._whole_axis(own))
            else:
                raise Unsupported("it makes an axis of samples or tokens")
        return tuple(axes)

    def _carried(
        self,
        node: Node,
        operands: list[tuple[Facts, Sequence[Hashable]]],
        keys: Sequence[Hashable],
        new: Facts,
    ) -> Facts:
        """`new`, with what follows for its entries."""
        keys = keys[: len(new.axes)]
        if node.op in _MOVING:
            combine: Callable[[list[Fill | None]], Fill | None] = operator.itemgetter(0)
        elif node.op in ELEMENTWISE:
            combine = functools.partial(computed, node)
        else:
            return new
        padding = {}
        for at, key in enumerate(keys):
            fills = [f.padded_with(own.index(key) if key in own else None) for f, own in operands]
            if self.tokens in new.axes[at] and (fill := combine(fills)) is not None:
                padding[at] = fill
        indexes = [
            {keys.index(own[at]): factor for at, factor in facts.index[0].items()}
            for facts, own in operands
            if len(facts.index) == 1
        ]
        index = self._index(node, indexes) if indexes else None
        fill = combine([facts.fill for facts, _ in operands])
        return replace(new, padding=padding, fill=fill, index=() if index is None else (index,))

    def _index(self, node: Node, indexes: list[dict[int, Size]]) -> Index | None:
        if node.op in _MOVING or (node.op == "Cast" and node.attributes["to"] == INT):
            return indexes[0]
        if node.op == "Add" and len(indexes) == 2:
            return None if indexes[0].keys() & indexes[1].keys() else indexes[0] | indexes[1]
        numbers = [value for value in node.reads if value.known is not None and value.known.size == 1]
        if node.op not in ("Add", "Mul") or not numbers:
            return None
        (number,) = self._numbers(numbers[0])
        if node.op == "Add":
            return indexes[0] if number == 0 else None
        return {axis: self._size((factor, number)) for axis, factor in indexes[0].items()}

    def _sum(self, node: Node) -> list[Facts]:
        return self._lined_up(node, lambda fill: fill == ZERO)

    def _largest(self, node: Node) -> list[Facts]:
        return self._lined_up(node, is_hidden)

    def _softmax(self, node: Node) -> list[Facts]:
        (facts,) = self._lined_up(node, is_hidden)
        axis = node.attributes.get("axis", -1) % len(facts.axes)
        return [replace(facts, padding={axis: ZERO}) if _is_free(facts.axes[axis]) else facts]

    def _running_sum(self, node: Node) -> list[Facts]:
        return self._lined_up(node, lambda fill: not node.attributes.get("reverse") or fill == ZERO)

    def _triangle(self, node: Node) -> list[Facts]:
        x, *offset = map(self._of, node.reads)
        if any(_is_free(axis) and axis != (self.tokens,) for axis in x.axes[-2:]):
            raise Unsupported("it cuts along the samples")
        return [Facts(x.axes, x.stable and all(each.stable for each in offset))]

    def _on_last_axis(self, node: Node) -> list[Facts]:
        """Layers that are left whole where nothing before them learns."""
        x, *weights = map(self._of, node.reads)
        first = node.attributes.get("axis", -1) % len(x.axes)
        if any(_is_free(axis) for axis in (*x.axes[first:], *(a for each in weights for a in each.axes))):
            raise Unsupported("it combines samples or tokens")
        last = ((node.attributes["N"],),) if "N" in node.attributes else x.axes[first:]
        return [Facts((*x.axes[:first], *last), all(each.stable for each in (x, *weights)))]

    # Operators that make, regroup or pick from axes.

    def _range(self, node: Node) -> list[Facts]:
        start, end, step = (self._numbers(value)[0] for value in node.reads)
        if (start, step) != (0, 1):
            raise Unsupported("it does not count from 0")
        index = () if isinstance(end, int) else ({0: 1},)
        return [Facts((self._whole_axis(end),), end is not self.samples, index=index)]

    def _filled(self, node: Node) -> list[Facts]:
        given = node.attributes.get("value")
        fill = fill_of(numpy_helper.to_array(given)) if given else ZERO
        return [Facts(tuple(map(self._whole_axis, self._numbers(node.reads[0]))), True, fill=fill)]

    def _tile(self, node: Node) -> list[Facts]:
        x, axes = self._of(node.reads[0]), []
        for axis, count in zip(x.axes, self._numbers(node.reads[1]), strict=True):
            if count != 1 and (_is_free(axis) or (axis != (1,) and not isinstance(count, int))):
                raise Unsupported("it repeats samples or tokens")
            axes.append(axis if count == 1 else self._whole_axis(self._size((*axis, count))))
        return [replace(x, axes=tuple(axes), index=())]

    def _reshape(self, node: Node) -> list[Facts]:
        x = self._of(node.reads[0])
        old = [self._size(axis) for axis in x.axes]
        if node.op == "Flatten":
            cut = node.attributes.get("axis", 1)
            sizes = [self._size(tuple(old[:cut])), self._size(tuple(old[cut:]))]
        else:
            sizes = [old[at] if size == 0 else size for at, size in enumerate(self._numbers(node.reads[1]))]
        if -1 in sizes:
            rest = self._symbols.product(old, [size for size in sizes if size != -1])
            sizes[sizes.index(-1)] = self._resolve(rest)
        axes = _regrouped(self._symbols, [factor for axis in x.axes for factor in axis], sizes)
        moved = dict(zip(self._token_axes(x.axes), self._token_axes(axes), strict=True))
        padding = {moved[at]: fill for at, fill in x.padding.items()}
        facts = Facts(axes, x.stable, padding, x.fill)
        before, after = ({at: a for at, a in enumerate(each) if a != (1,)} for each in (x.axes, axes))
        if len(x.index) == 1 and list(before.values()) == list(after.values()):
            moved = dict(zip(before, after, strict=True))
            facts = replace(facts, index=({moved[at]: factor for at, factor in x.index[0].items()},))
        return [facts]

    def _token_axes(self, axes: Sequence[Axis]) -> list[int]:
        if any(axis.count(self.tokens) > 1 for axis in axes):
            raise Unsupported("two axes of tokens are merged")
        return [at for at, axis in enumerate(axes) if self.tokens in axis]

    def _slice(self, node: Node) -> list[Facts]:
        x = self._of(node.reads[0])
        starts, ends = self._numbers(node.reads[1]), self._numbers(node.reads[2])
        given = [self._numbers(value) if value else None for value in (*node.inputs, None, None)[3:5]]
        axes, padding = list(x.axes), dict(x.padding)
        for at, start, end, step in zip(
            given[0] or range(len(starts)), starts, ends, given[1] or [1] * len(starts), strict=True
        ):
            assert isinstance(at, int)
            size = self._size(axes[at])
            if all(isinstance(each, int) for each in (size, start, end, step)):
                axes[at] = (len(range(size)[start:end:step]),)  # type: ignore[arg-type, index]
            elif (start, step) != (0, 1):
                raise Unsupported("it counts from the end, or skips")
            elif (
                isinstance(size, int) and size > 1 and end is self.tokens
            ):  # A table with a row for each place.
                axes[at] = (end,)
            elif size is self.tokens and end == 1:  # The first token is real.
                axes[at] = (1,)
                padding.pop(at % len(axes), None)
            elif end is not size and not (isinstance(end, int) and end >= 2**31 - 1):
                raise Unsupported("it cuts samples or tokens")
        return [
            Facts(
                tuple(axes),
                x.stable,
                padding,
                x.fill,
                x.index if len(x.index) == 1 and tuple(axes) == x.axes else (),
            )
        ]

    def _concat(self, node: Node) -> list[Facts]:
        (facts,), parts = self._lined_up(node), [self._of(value) for value in node.reads]
        last = node.attributes["axis"] in (-1, len(facts.axes) - 1)
        if last and all(len(part.index) == 1 and part.axes[-1] == (1,) for part in parts):
            return [replace(facts, index=tuple(part.index[0] for part in parts))]
        return [facts]

    def _gather(self, node: Node) -> list[Facts]:
        x, picks = map(self._of, node.reads)
        at = node.attributes.get("axis", 0) % len(x.axes)
        if not _is_free(x.axes[at]):
            return self._lined_up(node)
        if x.axes[at] == (self.tokens,) and picks.fill == ZERO:  # The first token is real.
            return [Facts((*x.axes[:at], *picks.axes, *x.axes[at + 1 :]), x.stable and picks.stable)]
        (index,), factors = picks.index, x.axes[at]
        strides = [self._size(factors[place + 1 :]) for place in range(len(factors))]
        readers = [[axis for axis, factor in index.items() if factor == stride] for stride in strides]
        if at or len(index) != len(factors):
            raise Unsupported("it picks samples or tokens")
        return self._copied(x, 1, [(0, factor) for factor in factors], [a for (a,) in readers], picks.axes)

    def _gather_nd(self, node: Node) -> list[Facts]:
        x, picks = map(self._of, node.reads)
        if not picks.index:
            return self._lined_up(node)
        if node.attributes.get("batch_dims") or picks.axes[-1] != (len(picks.index),):
            raise Unsupported("it picks samples or tokens")
        readers = [axis for index in picks.index for (axis, factor) in index.items() if factor == 1]
        if len(readers) != sum(map(len, picks.index)):
            raise Unsupported("it picks samples or tokens")
        sources = [(at, self._size(axis)) for at, axis in enumerate(x.axes[: len(picks.index)])]
        return self._copied(x, len(sources), sources, readers, picks.axes[:-1])

    def _copied(
        self, x: Facts, used: int, sources: list[tuple[int, Size]], readers: list[int], axes: tuple[Axis, ...]
    ) -> list[Facts]:
        """A Gather in which each axis in `readers` runs through one factor of the first axes of `x`."""
        pairs = list(zip(sources, readers, strict=True))
        if len(set(readers)) < len(readers) or any(axes[reader] != (size,) for (_, size), reader in pairs):
            raise Unsupported("it picks samples or tokens")
        padding = {r: x.padding[at] for (at, size), r in pairs if size is self.tokens and at in x.padding}
        return [Facts((*axes, *x.axes[used:]), x.stable, padding, x.fill)]


_RULES: dict[str, Callable[[_Proof, Node], list[Facts]]] = {
    op: getattr(_Proof, rule)
    for rule, ops in {
        "_sum": "ReduceSum ReduceL1 ReduceL2 ReduceSumSquare MatMul Einsum",
        "_largest": "ReduceMax ReduceLogSumExp",
        "_softmax": "Softmax",
        "_running_sum": "CumSum",
        "_triangle": "Trilu",
        "_on_last_axis": "LayerNormalization com.microsoft::MatMulNBits",
        "_range": "Range",
        "_filled": "ConstantOfShape",
        "_tile": "Tile",
        "_reshape": "Reshape Flatten",
        "_slice": "Slice",
        "_concat": "Concat",
        "_gather": "Gather",
        "_gather_nd": "GatherND",
    }.items()
    for op in ops.split()
}


def _is_free(axis: Axis) -> bool:
    return any(isinstance(factor, Symbol) for factor in axis)


def _is_static(value: Value) -> bool:
    return not _is_free(value.sizes)


def _only_sizes(node: Node, slot: int) -> bool:
    """Whether an input gives axes or a shape, and no entries."""
    return slot == 1 and (node.op in _MOVING or node.op == "CumSum" or node.op.startswith("Reduce"))


def _broadcast(one: Axis, other: Axis) -> Axis:
    if one != other and (1,) not in (one, other):
        raise Unsupported("it lines up axes of different kinds")
    return other if one == (1,) else one


def _regrouped(symbols: Symbols, factors: Sequence[Size], sizes: Sequence[Size]) -> tuple[Axis, ...]:
    """The same factors in the same order, shared out among axes of these sizes."""
    left: list[Size] = []  # The innermost first.
    for factor in reversed(factors):
        if isinstance(factor, int) and left and isinstance(left[-1], int):
            left[-1] *= factor
        elif factor != 1:
            left.append(factor)
    axes = []
    for size in sizes:
        taken: list[Size] = []
        while size != 1:
            factor = left.pop()
            if (rest := symbols.product([size], [factor])) is None:
                if not (isinstance(factor, int) and isinstance(size, int)) or factor % size:
                    raise Unsupported("it splits samples or tokens")
                left.append(factor // size)
                factor, rest = size, 1
            taken.append(factor)
            size = rest
        axes.append(tuple(taken) or (1,))
    if left:
        raise Unsupported("its sizes do not fit")
    return tuple(axes)
