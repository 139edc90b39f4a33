"""Writes what a builder holds as a model for the runtime."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import onnx
from onnx import helper, numpy_helper

from ortlab.autodiff.blocked.rewriting import Blocking
from ortlab.autodiff.builder import Builder
from ortlab.autodiff.shapes import plain, type_proto
from ortlab.autodiff.values import Body, Node, Value
from ortlab.base import gc_pause
from ortlab.graph.writing import RUNTIME_IR, RUNTIME_OPSET


def needed(nodes: Sequence[Node], outputs: Iterable[Value], given: Collection[str] = ()) -> list[Node]:
    """The nodes that `outputs` depend on, short of those that make the values `given`."""
    wanted, kept = {value.name for value in outputs}, []
    for node in reversed(nodes):
        for output in node.outputs:
            if output.name in wanted and output.name not in given:
                kept.append(node)
                wanted.update([value.name for value in node.operands])
                break
    return kept[::-1]


def _by_depth(nodes: list[Node]) -> list[Node]:
    """The runtime keeps the nodes that are ready in a linked list, and takes them in the file's order.
    Backward nodes that read only forward values would all wait there, which takes quadratic time."""
    depth: dict[str, int] = {}
    for node in nodes:
        own = 1 + max([0, *[depth.get(value.name, 0) for value in node.reads]])
        for output in node.outputs:
            depth[output.name] = own
    return sorted(nodes, key=lambda node: depth[node.outputs[0].name])


@gc_pause.paused()
def to_model(
    g: Builder,
    inputs: Sequence[Value],
    outputs: Mapping[str, Value],
    given: Collection[str] = (),
    rewritten: Sequence[Node] | None = None,
) -> onnx.ModelProto:
    """The nodes that `outputs` need. Each node's name starts with that of the user's node.

    `rewritten` is for graphs that hand blocked values to each other: the nodes, from one `Blocking`.
    """
    model = onnx.ModelProto(ir_version=RUNTIME_IR, producer_name="ortlab")
    writer = _Writer(model.graph)
    rewritten = rewritten or Blocking(g).rewritten(needed(g.nodes, outputs.values(), given))
    nodes = needed(rewritten, outputs.values(), given)
    if g.seed is not None and g.seed.node is None and any(g.seed in node.inputs for node in nodes):
        inputs = [*inputs, g.seed]
    writer.graph(model.graph, inputs, nodes, outputs)
    for output, value in zip(model.graph.output, outputs.values(), strict=True):
        if value.shape is not None:  # The runtime infers less, or otherwise, and warns of any difference.
            for dim in output.type.tensor_type.shape.dim:
                dim.Clear()
    versions = {"": RUNTIME_OPSET} | {
        domain: g.opsets.get(domain, 1) for domain in sorted(writer.domains) if domain
    }
    model.opset_import.extend(helper.make_opsetid(domain, version) for domain, version in versions.items())
    return model


class _Writer:
    def __init__(self, top: onnx.GraphProto) -> None:
        self.top = top
        self.domains: set[str] = set()
        self._stored: set[str] = set()
        self._renamed: dict[str, str] = {}
        self._read: set[str] = set()
        self._aliases: dict[str, Value] = {}
        self._count = 0

    def graph(
        self,
        graph: onnx.GraphProto,
        inputs: Sequence[Value],
        nodes: Sequence[Node],
        outputs: Mapping[str, Value],
    ) -> None:
        graph.name = "ortlab"
        graph.input.extend(_info(value.name, value) for value in inputs)
        nodes = _by_depth(needed(nodes, outputs.values()))
        for node in nodes:
            if node.op == "Identity":  # It only carries a gradient rule, and the runtime would copy.
                self._aliases[node.outputs[0].name] = node.reads[0]
        self._read.update(value.name for node in nodes for value in node.operands)
        self._read.update(value.name for value in outputs.values())
        nodes = [node for node in nodes if node.op != "Identity"]
        outputs = {name: self._actual(value) for name, value in outputs.items()}
        made = {output.name for node in nodes for output in node.outputs}
        # Saves a copy of each output.
        self._renamed |= {value.name: name for name, value in outputs.items() if value.name in made}
        for node in nodes:
            self._node(graph, node)
        for name, value in outputs.items():
            if self._name(value) != name:
                graph.node.add(op_type="Identity", input=[self._name(value)], output=[name])
            graph.output.append(_info(name, value))

    def _node(self, graph: onnx.GraphProto, node: Node) -> None:
        domain, _, op = node.op.rpartition("::")
        self.domains.add(domain)
        self._count += 1
        written = graph.node.add(
            op_type=op,
            domain=domain,
            name=f"{node.origin.name}#{self._count}",
            doc_string=node.phase,
            input=[self._name(value) if value else "" for value in node.inputs],
            output=[self._name(value) for value in node.outputs],
        )
        if op == "ConvGrad":  # It skips the work for an output that has no name.
            written.output[:] = [
                name if value.name in self._read else ""
                for name, value in zip(written.output, node.outputs, strict=True)
            ]
        for name, value in plain(node.attributes).items():
            written.attribute.append(helper.make_attribute(name, self._attribute(value)))

    def _attribute(self, value: Any) -> Any:
        if not isinstance(value, Body):
            return value
        self._count += 1
        graph = onnx.GraphProto()
        outputs = {f"ortlab~body{self._count}.{at}": output for at, output in enumerate(value.outputs)}
        self.graph(graph, value.inputs, value.nodes, outputs)
        return graph

    def _actual(self, value: Value) -> Value:
        while value.name in self._aliases:
            value = self._aliases[value.name]
        return value

    def _name(self, value: Value) -> str:
        value = self._actual(value)
        if value.node is None and value.constant is not None and value.name not in self._stored:
            self._stored.add(value.name)
            self.top.initializer.append(numpy_helper.from_array(value.constant, value.name))
        return self._renamed.get(value.name, value.name)


def _info(name: str, value: Value) -> onnx.ValueInfoProto:
    kind = type_proto(value)
    return onnx.ValueInfoProto(name=name, type=kind if kind.WhichOneof("value") else None)
