"""Replays an ONNX graph into a builder."""

from collections import ChainMap
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto

from ortlab.autodiff import rules, versions
from ortlab.autodiff.builder import Builder
from ortlab.autodiff.shapes import Type, common_type, plain, type_proto
from ortlab.autodiff.values import FLOAT, Body, Origin, Unsupported, Value
from ortlab.base.errors import Error, ModelError
from ortlab.graph import walking
from ortlab.graph.reading import check_divisors
from ortlab.graph.signature import FLOATS, shape_of, to_float32, working_type
from ortlab.graph.writing import RUNTIME_ML_OPSET, RUNTIME_OPSET

Names = MutableMapping[str, Value]
_TYPE_ATTRIBUTES = ("to", "dtype", "output_datatype")
_LISTED_CONSTANTS = {
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
}
_CONTROL_FLOW = ("If", "Loop", "Scan")
# The rules assume valid nodes. What they trip over is a fault of the file.
_FAULTS = (Unsupported, TypeError, ValueError, LookupError, AttributeError, ArithmeticError)


def declared_type(kind: onnx.TypeProto, sizes: bool = True) -> Type:
    """A declared type, with a new symbol to come for each free dimension."""
    if not kind.HasField("tensor_type"):
        return Type(container=kind if kind.WhichOneof("value") else None)
    shape = shape_of(kind) if sizes else None
    known = None if shape is None else tuple(size if isinstance(size, int) else None for size in shape)
    return Type(working_type(kind.tensor_type.elem_type), known)


def trace(
    g: Builder,
    model: ModelProto,
    given: Mapping[str, Value],
    observed: Mapping[str, tuple[int, int]] | None = None,
) -> dict[str, Value]:
    """Every value of the top graph by name. `given` holds the inputs, and stands in for stored tensors."""
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}
    declared = {info.name: info.type for info in (*model.graph.value_info, *model.graph.output)}
    scope = _Scope(g, functions, walking.opsets(model), _Work(walking.growth_limit(model)), declared=declared)
    names = dict(given)
    try:
        scope.store(model.graph, names)
    except Error:
        raise
    except _FAULTS as error:
        raise ModelError(f"A stored tensor is not valid: {error}") from error
    for node in model.graph.node:
        if (op := node.op_type) == "Constant" and node.output[:1] and node.output[0] in given:
            continue
        origin = g.origin = Origin(walking.label(node), op)
        try:
            scope.node(node, names)
        except Error:
            raise
        except _FAULTS as error:
            raise ModelError(f"The node '{origin.name}' is not a valid {op}: {error}") from error
        for name in node.output if observed else ():
            if observed and name in observed and (value := names[name]).shape is None:
                value.dtype, rank = observed[name]
                value.shape = tuple(g.symbols.fresh() for _ in range(rank))
                value.active = value.active and value.dtype == FLOAT
    if absent := [output.name for output in model.graph.output if output.name not in names]:
        raise ModelError(f"No node gives the graph's output '{absent[0]}' a value.")
    return names


@dataclass
class _Work:
    """Counts the nodes that were replayed. A body counts again for each trip, and for its gradient."""

    limit: int
    done: int = 0

    def count(self, origin: Origin) -> None:
        self.done += 1
        if self.done > self.limit:
            raise ModelError(
                f"The graph grows past {self.limit:,} nodes when the loops and calls in '{origin.name}' are "
                "opened."
            )


@dataclass
class _Scope:
    g: Builder
    functions: Mapping[tuple[str, str, str], FunctionProto]
    opsets: Mapping[str, int]
    work: _Work
    arguments: Mapping[str, AttributeProto] = field(default_factory=dict)
    declared: Mapping[str, onnx.TypeProto] = field(default_factory=dict)

    def store(self, graph: GraphProto, names: Names) -> None:
        own = names.maps[0] if isinstance(names, ChainMap) else names
        for tensor in graph.initializer:
            if tensor.name not in own:
                names[tensor.name] = self._tensor(tensor)

    def node(self, node: NodeProto, names: Names) -> None:
        self.work.count(self.g.origin)
        inputs = [names.get(name) if name else None for name in node.input[:]]
        wanted = node.output[:]
        while len(wanted) > 1 and not wanted[-1]:
            wanted.pop()
        attributes = {}
        for entry in node.attribute[:]:
            if (
                actual := self.arguments.get(entry.ref_attr_name) if entry.ref_attr_name else entry
            ) is not None:
                attributes[entry.name] = actual
        if self.functions and (function := self.functions.get((node.domain, node.op_type, node.overload))):
            outputs = self._call(function, inputs, attributes)
        elif walking.stops_gradient(node) and inputs[0] is not None:
            outputs = [self.g.detach(inputs[0])]
        else:
            outputs = self._operator(node, inputs, attributes, len(wanted), names)
        for name, value in zip(wanted, outputs, strict=False):
            if name and value is not None:
                names[name] = value
                if not value.dtype and value.container is None and name in self.declared:
                    # Declared shapes can be stale. Only the type is taken, and only for want of another.
                    value.dtype, _, value.container = declared_type(self.declared[name], sizes=False)
                    value.active = value.active and value.dtype in (FLOAT, 0)

    def _operator(
        self,
        node: NodeProto,
        inputs: list[Value | None],
        given: dict[str, AttributeProto],
        count: int,
        names: Names,
    ) -> Sequence[Value | None]:
        g, op, domain = self.g, node.op_type, walking.domain_of(node)
        version = self.opsets.get(domain, 1)
        if domain:
            g.opsets[domain] = min(version, RUNTIME_ML_OPSET) if domain == "ai.onnx.ml" else version
            op = f"{domain}::{op}"
            if op in rules.LOWERINGS or domain != "ai.onnx.preview":
                return g.op(op, inputs, {name: _decoded(entry) for name, entry in given.items()}, count)
        if self.arguments:
            check_divisors(g.origin.name, given)
        attributes = {name: _decoded(entry) for name, entry in given.items()}
        if op == "Constant":
            return [self._constant(attributes)]
        for name in _TYPE_ATTRIBUTES if attributes else ():
            if name in attributes:
                attributes[name] = working_type(attributes[name])
        if op == "ConstantOfShape" and "value" in attributes and attributes["value"].data_type in FLOATS:
            attributes["value"] = onnx.numpy_helper.from_array(
                to_float32(onnx.numpy_helper.to_array(attributes["value"]))
            )
        if op in _CONTROL_FLOW:
            return self._control_flow(op, version, inputs, attributes, count, names)
        inputs = versions.with_demanded_ranks(g, op, version, inputs, attributes)
        if function := self._definition(node, version, inputs, given):
            return self._call(function, inputs, given)
        return versions.restate(g, op, version, inputs, attributes, count)

    def _definition(
        self, node: NodeProto, version: int, inputs: list[Value | None], given: dict[str, AttributeProto]
    ) -> FunctionProto | None:
        """The function body that stands in for this node, if the runtime or the rules need one."""
        op, domain = node.op_type, walking.domain_of(node)
        if op in rules.LOWERINGS or (version <= RUNTIME_OPSET and not domain and op not in rules.EXPANDED):
            return None
        if not onnx.defs.has(op, version, domain):
            return None
        if not domain and op not in rules.EXPANDED and onnx.defs.has(op, RUNTIME_OPSET):
            older = onnx.defs.get_schema(op, RUNTIME_OPSET)
            if op in rules.GRADIENTS or given.keys() <= older.attributes.keys():
                return None
        schema: Any = onnx.defs.get_schema(op, version, domain)
        if schema.has_context_dependent_function:
            call = onnx.helper.make_node(op, [value.name if value else "" for value in inputs], node.output)
            for name, entry in given.items():
                call.attribute.append(entry)
                call.attribute[-1].name = name
            types = [
                (type_proto(value) if value else onnx.TypeProto()).SerializeToString() for value in inputs
            ]
            text = schema.get_context_dependent_function(call.SerializeToString(), types)
            function = FunctionProto.FromString(text)
        elif schema.has_function:
            function = schema.function_body
        else:
            return None
        for name, attribute in schema.attributes.items():
            if attribute.default_value.type:
                given.setdefault(name, attribute.default_value)
        return function if function.node else None

    def _call(
        self, function: FunctionProto, inputs: list[Value | None], given: dict[str, AttributeProto]
    ) -> Sequence[Value | None]:
        arguments = {entry.name: entry for entry in function.attribute_proto} | given
        scope = _Scope(
            self.g, self.functions, {**self.opsets, **walking.opsets(function)}, self.work, arguments
        )
        names = {name: value for name, value in zip(function.input, inputs, strict=False) if value}
        for node in function.node:
            scope.node(node, names)
        return [names.get(name) for name in function.output]

    def _control_flow(
        self, op: str, version: int, inputs: list[Any], attributes: dict[str, Any], count: int, names: Names
    ) -> Sequence[Value]:
        g = self.g
        if op == "If":
            if (condition := inputs[0].constant) is not None:
                return self._run(attributes["then_branch" if condition.item() else "else_branch"], names, [])
            return g.op(
                op, inputs, {name: self._body(graph, names, []) for name, graph in attributes.items()}, count
            )
        if op == "Loop":
            inputs += [None] * (2 - len(inputs))
            return g.op(op, inputs, {"body": self._loop_body(attributes["body"], names, inputs[2:])}, count)
        if version < 9:
            raise ModelError(
                f"The node '{g.origin.name}' is a Scan of opset 8. Export with opset 9 or later."
            )
        carried = len(inputs) - attributes["num_scan_inputs"]
        axes = attributes.get("scan_input_axes", [0] * len(inputs))
        kinds = [Type(value.dtype, value.shape) for value in inputs[:carried]]
        for value, axis in zip(inputs[carried:], axes, strict=False):
            rest = value.shape and tuple(s for at, s in enumerate(value.shape) if at != axis % value.rank)
            kinds.append(Type(value.dtype, rest))
        body = self._body(attributes["body"], names, [g.value(kind) for kind in kinds])
        return g.op(op, inputs, {**attributes, "body": body}, count)

    def _loop_body(self, graph: GraphProto, names: Names, first: list[Value]) -> Body:
        """A carried value may change its shape from trip to trip. Only what the body keeps is taken."""
        kinds = [Type(value.dtype, value.shape, value.container) for value in first]
        while True:
            fixed = [Type(TensorProto.INT64, ()), Type(TensorProto.BOOL, ())]
            body = self._body(graph, names, [self.g.value(kind) for kind in (*fixed, *kinds)])
            kept = [common_type(kind, last) for kind, last in zip(kinds, body.outputs[1:], strict=False)]
            if kept == kinds:
                return body
            kinds = kept

    def _body(self, graph: GraphProto, names: Names, inputs: list[Value]) -> Body:
        return self.g.body(lambda *values: self._run(graph, names, values), inputs)

    def _run(self, graph: GraphProto, outer: Names, inputs: Sequence[Value]) -> list[Value]:
        names = ChainMap(
            {entry.name: value for entry, value in zip(graph.input, inputs, strict=False)}, outer
        )
        self.store(graph, names)
        for node in walking.in_order(graph):
            self.node(node, names)
        return [names[output.name] for output in graph.output]

    def _constant(self, attributes: dict[str, Any]) -> Value:
        ((name, value),) = attributes.items()
        if name in _LISTED_CONSTANTS:
            return self.g.constant(np.array(value, _LISTED_CONSTANTS[name]))
        return self._tensor(value) if name == "value" else self.g.emit("Constant", [], plain(attributes))[0]

    def _tensor(self, tensor: TensorProto) -> Value:
        if tensor.data_type in FLOATS or (
            tensor.data_type <= TensorProto.UINT64 and tensor.data_type != TensorProto.STRING
        ):
            return self.g.constant(onnx.numpy_helper.to_array(tensor))
        kind = Type(tensor.data_type, tuple(tensor.dims))
        return self.g.emit("Constant", [], {"value": tensor}, types=[kind])[0]


def _decoded(entry: AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(entry)
    try:
        if entry.type == AttributeProto.STRING:
            return value.decode()
        return [text.decode() for text in value] if entry.type == AttributeProto.STRINGS else value
    except UnicodeDecodeError:
        return value  # A custom operator's binary data, such as a tokenizer's model.
