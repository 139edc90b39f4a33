"""Changes a copy of the user's graph, in the graph's own opset."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from ortlab.graph import walking
from ortlab.graph.modes import copy_of

_DEFAULT_OPSET = 13
_AXES_AS_INPUT_SINCE = {"ReduceSum": 13, "Unsqueeze": 13, "ReduceMean": 18}


class Editor:
    """New nodes gather in `nodes`, until `finish` puts them into the graph."""

    def __init__(self, skeleton: ModelProto) -> None:
        self.model = copy_of(skeleton)
        self.graph = self.model.graph
        self.nodes: list[NodeProto] = []
        self.scope = ""
        if not walking.uses_standard_operators(skeleton):
            self._opset = 0  # Whatever the file imports, it does not depend on it.
        else:
            self._opset = walking.opsets(skeleton).get("", 0)
        self.taken = {
            name
            for graph in walking.graphs(self.graph)
            for name in (
                *(entry.name for entry in (*graph.input, *graph.initializer)),
                *(name for node in graph.node for name in (node.name, *node.output)),
            )
        }

    def unused(self, name: str) -> str:
        wanted, count = name, 0
        while name in self.taken:
            name = f"{wanted}_{(count := count + 1)}"
        self.taken.add(name)
        return name

    def add(self, op: str, *inputs: str, **attributes: Any) -> str:
        """Add a node, and return the name of its output."""
        if not self._opset:
            self._opset = _DEFAULT_OPSET
            others = [entry for entry in self.model.opset_import if walking.domain_of(entry)]
            replace(self.model.opset_import, [helper.make_opsetid("", self._opset), *others])
        if "axes" in attributes and self._opset >= _AXES_AS_INPUT_SINCE[op]:
            inputs = (*inputs, self.integers(attributes.pop("axes")))
        name = self.unused("/".join(["", *filter(None, self.scope.split(".")), op]))
        self.nodes.append(helper.make_node(op, inputs, [self.unused(f"{name}_output_0")], name, **attributes))
        return str(self.nodes[-1].output[0])

    def integers(self, values: Sequence[int]) -> str:
        return self._store(
            numpy_helper.from_array(np.array(values, np.int64), self.unused(f"{self.scope}.integers"))
        )

    def declare(self, name: str, dtype: int, shape: Sequence[int]) -> str:
        """A float initializer without its data, as in any skeleton."""
        return self._store(TensorProto(name=self.unused(name), data_type=dtype, dims=shape))

    def finish(self, ahead: bool = False) -> ModelProto:
        nodes = [*self.nodes, *self.graph.node] if ahead else [*self.graph.node, *self.nodes]
        replace(self.graph.node, walking.in_order(GraphProto(node=nodes)))
        return self.model

    def _store(self, tensor: TensorProto) -> str:
        self.graph.initializer.append(tensor)
        if self.model.ir_version < 4:  # Each initializer had to be an input too.
            self.graph.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
        return tensor.name


def replace(field: Any, entries: Sequence[Any]) -> None:
    """Set a repeated field to `entries`, which may be its own."""
    copies = [type(entry).FromString(entry.SerializeToString()) for entry in entries]
    del field[:]
    field.extend(copies)


def redirect(graph: GraphProto | FunctionProto, names: Mapping[str, str]) -> None:
    """Make every node, also in bodies, read other values."""
    for inner in walking.graphs(graph):
        for node in inner.node:
            node.input[:] = [names.get(name, name) for name in node.input]


def remove(graph: GraphProto, names: Collection[str]) -> None:
    """Take out these values, with the nodes that make them."""
    replace(graph.node, [node for node in graph.node if not any(name in names for name in node.output)])
    for field in (graph.initializer, graph.input, graph.output, graph.value_info):
        replace(field, [entry for entry in field if entry.name not in names])


def needed_for(graph: GraphProto, outputs: Collection[str]) -> set[str]:
    """Every value that `outputs` are made from, and all that their nodes make."""
    needed = set(outputs)
    for node in reversed(graph.node):
        if not needed.isdisjoint(node.output):
            needed.update(walking.reads(node), filter(None, node.output))
    return needed
