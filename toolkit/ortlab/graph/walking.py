"""Ways through a graph's nodes.

Protobuf ends a loop over a repeated field by an exception. So hot loops run over a slice, which is a list.
"""

import heapq
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import onnx
from onnx import GraphProto, ModelProto, NodeProto

from ortlab.base.errors import ModelError

MAX_NODES = 1_000_000
MAX_NESTING = 24
# Calls and loops let a small file stand for a huge graph. It may grow by this many nodes, and this factor.
MAX_GROWTH, MAX_GROWTH_FACTOR = 100_000, 50
# ONNX has no `detach`. An Identity with this metadata key is one for us, and plain to everyone else.
STOP_GRADIENT = "ortlab.stop_gradient"


def subgraphs(node: NodeProto) -> list[GraphProto]:
    return [attribute.g for attribute in node.attribute[:] if attribute.HasField("g")]


def graphs(graph: Any) -> Iterator[GraphProto]:
    """`graph` and every graph nested in it."""
    yield graph
    for node in graph.node:
        for body in subgraphs(node) if node.attribute else ():
            yield from graphs(body)


def owners(model: ModelProto) -> Iterator[GraphProto | onnx.FunctionProto]:
    """Everything that holds nodes: the graph, the local functions, and the bodies in both."""
    for top in (model.graph, *model.functions):
        yield from graphs(top)


def growth_limit(model: ModelProto) -> int:
    """The most nodes that `model` may have once its functions are inlined and its loops unrolled."""
    return MAX_GROWTH + MAX_GROWTH_FACTOR * sum(len(owner.node) for owner in owners(model))


def uses_standard_operators(model: ModelProto) -> bool:
    return any(not domain_of(node) for owner in owners(model) for node in owner.node)


def reads(node: NodeProto) -> list[str]:
    """The names that a node reads, with those that its bodies take from outside."""
    names = [name for name in node.input[:] if name]
    for body in subgraphs(node):
        local = {entry.name for entry in (*body.input, *body.initializer)}
        local.update(name for inner in body.node for name in inner.output)
        inside = [name for inner in body.node for name in reads(inner)]
        names += [name for name in inside + [out.name for out in body.output] if name not in local]
    return names


def attribute(node: NodeProto, name: str, default: Any = None) -> Any:
    for entry in node.attribute[:]:
        if entry.name == name and not entry.ref_attr_name:
            return onnx.helper.get_attribute_value(entry)
    return default


def stops_gradient(node: NodeProto) -> bool:
    return node.op_type == "Identity" and any(entry.key == STOP_GRADIENT for entry in node.metadata_props)


def domain_of(node: NodeProto | onnx.OperatorSetIdProto) -> str:
    return "" if node.domain == "ai.onnx" else node.domain


def opsets(owner: ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {domain_of(entry): entry.version for entry in owner.opset_import}


def label(node: NodeProto) -> str:
    """What errors and views call a node: its name, or else that of its first output."""
    return node.name or next(filter(None, node.output[:]), node.op_type)


def in_order(graph: GraphProto) -> list[NodeProto]:
    """The nodes with producers first, otherwise in the file's order."""
    nodes = list(graph.node)
    producer = {name: index for index, node in enumerate(nodes) for name in node.output[:] if name}
    waiting, readers = [], defaultdict(list)
    for index, node in enumerate(nodes):
        sources = {producer[name] for name in reads(node) if name in producer}
        waiting.append(len(sources))
        for source in sources:
            readers[source].append(index)
    ready = [index for index, count in enumerate(waiting) if not count]
    ordered = []
    while ready:
        index = heapq.heappop(ready)
        ordered.append(nodes[index])
        for reader in readers[index]:
            waiting[reader] -= 1
            if not waiting[reader]:
                heapq.heappush(ready, reader)
    if len(ordered) < len(nodes):
        stuck = next(node for node, count in zip(nodes, waiting, strict=True) if count)
        raise ModelError(f"The graph has a cycle at or before the node '{label(stuck)}'.")
    return ordered


class FlatNode(NamedTuple):
    """A node under the names of the top graph. `outer` is the top graph's node that holds it."""

    op: str
    inputs: list[str]
    outputs: list[str]
    outer: NodeProto


def flatten(model: ModelProto) -> list[FlatNode]:
    """Every node, with bodies and calls of local functions opened in place."""
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}
    flat: list[FlatNode] = []
    visited, limit = 0, min(MAX_NODES, growth_limit(model))

    def visit(node: NodeProto, outer: NodeProto, names: Mapping[str, str], at: str, depth: int) -> None:
        nonlocal visited
        visited += 1
        if depth > MAX_NESTING:
            raise ModelError(f"The node '{label(outer)}' nests over {MAX_NESTING} levels deep.")
        if visited > limit:
            raise ModelError(f"The graph has over {limit:,} nodes, counting each function call.")
        inputs = [name and names.get(name, at + name) for name in node.input[:]]
        outputs = [name and names.get(name, at + name) for name in node.output[:]]
        if function := functions.get((node.domain, node.op_type, node.overload)):
            bound = dict(zip(function.input, inputs, strict=False))
            bound.update(zip(function.output, outputs, strict=False))
            inside = f"{visited}>"
            for inner in function.node:
                visit(inner, outer, bound, inside, depth + 1)
            return
        for body in subgraphs(node):
            for inner in body.node:
                visit(inner, outer, names, at, depth + 1)
        flat.append(FlatNode(node.op_type, inputs, outputs, outer))

    for node in model.graph.node:
        visit(node, node, {}, "", 0)
    return flat
