"""Builds a graph node by node, lowering each as it is added."""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx

from ortlab.autodiff import codes, empty, folding, rules
from ortlab.autodiff.dims import Symbol, Symbols
from ortlab.autodiff.shapes import Inference, Type
from ortlab.autodiff.shortcuts import SHORTCUTS
from ortlab.autodiff.targets import STANDARD, Target
from ortlab.autodiff.values import FLOAT, INT, Body, Function, Node, Origin, Phase, Unsupported, Value
from ortlab.base.errors import ModelError
from ortlab.graph.signature import FLOATS, Array, to_float32

MAX_NODES = 5_000_000
_COUNTING = frozenset({"Shape", "Size", "ArgMax", "ArgMin", "NonZero"})


class Builder:
    """`g.Relu(x)` adds a node and returns its output.

    A Python float stands for a float32 constant, an int for an int64 one, and a list for an int64
    vector, whose entries may be values.
    """

    def __init__(self, target: Target = STANDARD) -> None:
        self.target = target
        self.nodes: list[Node] = []
        self.origin = Origin("", "")
        self.phase: Phase = "forward"
        # Off while gradient nodes are added: they are not differentiated in turn.
        self.tracking = True
        self.opsets: dict[str, int] = {}
        # The next value of each BatchNorm statistic.
        self.updates: dict[Value, Value] = {}
        # Class indices that a loss node reads, each with its scores and the index that it ignores.
        self.labels: list[tuple[Value, Value, int | None]] = []
        # Two integers that decide all noise, where the graph takes them as an input.
        self.seed: Value | None = None
        self.draws = 0
        # Whether frozen layers get the faster forms too. Otherwise they stay the user's own nodes.
        self.tuned = False
        # Values that the graph tests or selects from, and which may therefore hold NaN.
        self.guarded: set[Value] = set()
        # Free dimensions whose size a scalar holds.
        self.at_hand: dict[Symbol, Value] = {}
        # For a decoded weight, what decodes it anew once a given value exists.
        self.decoders: dict[Value, Callable[[Value], Value]] = {}
        self.depth = 0
        self.prefix = "ortlab~"  # Of the names that it makes up. No input's name may look like those.
        self.symbols = Symbols()
        self._inference = Inference(self.symbols)
        self._made: dict[Hashable, list[Value]] = {}
        self._constants: dict[Hashable, Value] = {}
        self._count = 0

    def __getattr__(self, op: str) -> Callable[..., Value]:
        if not op[0].isupper():
            raise AttributeError(op)
        return lambda *inputs, **attributes: self.op(op, inputs, attributes)[0]

    def value(self, kind: Type, name: str = "", active: bool = False) -> Value:
        """A value that no node makes yet, such as an input."""
        self._count += 1
        if self._count > MAX_NODES:
            raise ModelError(f"The graph grows past {MAX_NODES:,} nodes when its loops are unrolled.")
        shape: Any = kind.shape
        if shape is not None and None in shape:
            shape = [self.symbols.fresh() if size is None else size for size in shape]
        name, shape = name or f"{self.prefix}{self._count}", None if shape is None else tuple(shape)
        return Value(self, name, kind.dtype, shape, None, active, None, kind.container)

    def constant(self, array: Array) -> Value:
        dtype = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        if dtype in FLOATS:
            array, dtype = to_float32(array), FLOAT
        key = (dtype, array.shape, array.tobytes()) if array.size <= folding.LIMIT else object()
        if key not in self._constants:
            self._constants[key] = self.value(Type(dtype, array.shape))
            self._constants[key].known = array
        return self._constants[key]

    def op(self, op: str, inputs: Sequence[Any], attributes: dict[str, Any], count: int = 1) -> list[Value]:
        """Add a node, or what its rule rewrites it to."""
        values = self._values(inputs)
        if codes.needs_float_form(self, op, values):
            return codes.with_float_form(self, op, values, attributes, count)
        if op in SHORTCUTS and (cheaper := SHORTCUTS[op](self, op, *values, **attributes)):
            return [cheaper]
        if op in ("OneHot", "TopK") and (safe := empty.with_spare_row(self, op, values, attributes, count)):
            return safe
        rule = (self.target.gpu and rules.ON_GPU.get(op)) or rules.LOWERINGS.get(op)
        if rule is None or not (rule.always or self.follows(*values, *captures_of(attributes))):
            return self.emit(op, values, attributes, count)
        try:
            rule.check(attributes)
            result = rule.function(self, *values, **attributes)
        except Unsupported as refusal:
            return self.emit(op, values, attributes, count, refusal=str(refusal))
        if result is NotImplemented:
            return self.emit(op, values, attributes, count)
        return [result] if isinstance(result, Value) else list(result)

    def emit(
        self,
        op: str,
        inputs: Sequence[Any],
        attributes: dict[str, Any],
        count: int = 1,
        types: Sequence[Type] | None = None,
        refusal: str = "",
    ) -> list[Value]:
        """Add a node as it is. An equal node that exists already is used again."""
        values = self._values(inputs)
        if op in empty.SAFE_FORMS:
            values, attributes = empty.SAFE_FORMS[op](self, values, attributes)
        elif op in empty.SIZED_BY and empty.depend_on_data(values[empty.SIZED_BY[op]]):
            self.symbols.after_selection = True
        known = folding.fold(op, values, attributes, self.symbols)
        if known is not None and known.dtype != object:
            return [self.constant(known)]
        settings = settings_of(attributes) if attributes else ()
        key = (op, count, settings, self.tracking, *values)
        if key in self._made:
            return self._made[key]
        captures = captures_of(attributes) if attributes else []
        node = Node(op, values, attributes, self.origin, self.phase, [], captures, refusal)
        sources = [value for value in node.reads if value.active] if self.tracking else []
        for kind in types or self._inference.outputs(node, count, settings):
            output = self.value(kind, active=bool(sources) and _passes_gradient(op, sources, kind.dtype))
            output.node, output.known = node, known
            node.outputs.append(output)
        self.nodes.append(node)
        if op in ("IsNaN", "Where"):
            self.guarded.update(node.reads)
        if op not in rules.RANDOM and "::" not in op:
            self._made[key] = node.outputs
        return node.outputs

    def once(self, key: Hashable, make: Callable[[], Value]) -> Value:
        """`make()`, unless this graph or body has already made a value under `key`."""
        if key not in self._made:
            self._made[key] = [make()]
        return self._made[key][0]

    def follows(self, *values: Value | None) -> bool:
        """Whether a gradient must flow back to any of `values`."""
        return self.tracking and any(value is not None and value.active for value in values)

    def with_gradient(self, y: Value, inputs: Sequence[Value], rule: rules.Rule) -> Value:
        """`y`, made from `inputs` by untracked nodes, with `rule` for the gradient of them all."""
        result = self.value(Type(y.dtype, y.shape), active=self.follows(*inputs))
        result.node = Node("Identity", [y], {}, self.origin, self.phase, [result], list(inputs), rule=rule)
        self.nodes.append(result.node)
        return result

    def as_one(
        self, forward: Callable[[], Value], inputs: Sequence[Value], backward: Callable[[Value], Any]
    ) -> Value:
        """`forward()`, with one gradient rule for all its nodes. `backward(dy)` serves each input."""
        with self.tracked(False):
            y = forward()
        if not self.follows(*inputs):
            return y
        rule = rules.Rule(lambda g, node, dys: [None, *backward(dys[0])], None, "", whole_node=True)
        return self.with_gradient(y, inputs, rule)

    def detach(self, value: Value) -> Value:
        return dataclasses.replace(value, active=False) if value.active else value

    def body(self, function: Function, inputs: Sequence[Value] = ()) -> Body:
        """The subgraph that `function` makes from `inputs`, which come from `value`."""
        outer = self.nodes, self._made
        self.nodes, self._made, self.depth = [], {}, self.depth + 1
        try:
            outputs, nodes = list(function(*inputs)), self.nodes
        finally:
            (self.nodes, self._made), self.depth = outer, self.depth - 1
        inside = {value.name for value in inputs} | {out.name for node in nodes for out in node.outputs}
        read = [value for node in nodes for value in node.reads] + outputs
        captures = list(dict.fromkeys(value for value in read if value.name not in inside))
        return Body(function, list(inputs), nodes, outputs, captures)

    @contextlib.contextmanager
    def tracked(self, on: bool) -> Iterator[None]:
        before, self.tracking = self.tracking, on
        try:
            yield
        finally:
            self.tracking = before

    def dim(self, x: Value, axis: int) -> Value:
        """One dimension of `x`, as a scalar."""
        size = x.shape[axis] if x.shape else None
        return self.tensor(size) if isinstance(size, int) else self.Gather(self.Shape(x), axis)

    def dims(self, x: Value) -> list[Value]:
        return [self.dim(x, axis) for axis in range(x.rank)]

    def as_float(self, x: Value) -> Value:
        return self.Cast(x, to=FLOAT)

    def as_int(self, x: Value) -> Value:
        return self.Cast(x, to=INT)

    def tensor(self, given: Any) -> Value:
        if isinstance(given, Value):
            return given
        if not isinstance(given, list | tuple | range):
            return self.constant(np.asarray(given))
        if not any(isinstance(entry, Value) for entry in given):
            return self.constant(np.asarray(given, np.int64))
        return self.Concat(*(self.Reshape(entry, [1]) for entry in given), axis=0)

    def _values(self, inputs: Sequence[Any]) -> list[Value | None]:
        values = [each if each is None or type(each) is Value else self.tensor(each) for each in inputs]
        while values and values[-1] is None:
            values.pop()
        return values


def _passes_gradient(op: str, sources: list[Value], dtype: int) -> bool:
    if (op in rules.FLAT and op not in rules.GRADIENTS) or op in _COUNTING or dtype == onnx.TensorProto.BOOL:
        return False
    return dtype in (FLOAT, 0) or op in rules.QUANTIZING or any(v.dtype not in (FLOAT, 0) for v in sources)


def captures_of(attributes: dict[str, Any]) -> list[Value]:
    bodies = [body for body in attributes.values() if isinstance(body, Body)]
    return list(dict.fromkeys(value for body in bodies for value in body.captures)) if bodies else []


def settings_of(attributes: dict[str, Any]) -> Hashable:
    return tuple([(name, _hashable(value)) for name, value in attributes.items()])


def _hashable(value: Any) -> Hashable:
    if isinstance(value, list):
        return tuple(map(_hashable, value))
    return bytes(value.SerializeToString()) if hasattr(value, "SerializeToString") else value
