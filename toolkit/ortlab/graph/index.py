"""Which node makes each value of a graph, and which nodes read it."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from onnx import ModelProto, NodeProto

from ortlab.graph.signature import inputs_of
from ortlab.graph.walking import FlatNode, flatten

# Operators that only rearrange their first input.
_REARRANGING = frozenset(
    "Identity Cast CastLike Transpose Reshape Unsqueeze Squeeze Flatten Expand Tile Slice Split "
    "Pad Resize QuantizeLinear DequantizeLinear".split()
)
_MAX_USES = 512


class Use(NamedTuple):
    node: FlatNode
    slot: int


class GraphIndex:
    """Covers the nodes in bodies and in local functions too.

    Attributes:
        producer: The node that makes each value.
        direct: The uses of each value by the nodes that name it.
        from_inputs: The values that depend on the contents of the graph's inputs.
    """

    def __init__(self, nodes: list[FlatNode], inputs: Iterable[str]) -> None:
        self.nodes = nodes
        self.producer = {name: node for node in nodes for name in node.outputs if name}
        self.direct: dict[str, list[Use]] = defaultdict(list)
        self.from_inputs = set(inputs)
        for node in nodes:
            for slot, name in enumerate(node.inputs):
                self.direct[name].append(Use(node, slot))
            if node.op not in ("Shape", "Size") and not self.from_inputs.isdisjoint(node.inputs):
                self.from_inputs.update(filter(None, node.outputs))

    @classmethod
    def of_model(cls, model: ModelProto) -> "GraphIndex":
        return cls(flatten(model), [entry.name for entry in inputs_of(model.graph)])

    def producer_node(self, name: str) -> NodeProto | None:
        """The top graph's node that makes a value, or that holds the one which does."""
        return self.producer[name].outer if name in self.producer else None

    def consumer_nodes(self, name: str) -> list[NodeProto]:
        """The same for each use of a value."""
        return [use.node.outer for use in self.direct.get(name, ())]

    def of(self, name: str) -> list[Use]:
        """The uses of a tensor, looking through operators that only rearrange it."""
        found, pending, seen = [], [name], {name, ""}
        while pending and len(seen) < _MAX_USES:
            for use in self.direct.get(pending.pop(), ()):
                joins_constants = use.node.op == "Concat" and self.from_inputs.isdisjoint(use.node.inputs)
                if joins_constants or (use.node.op in _REARRANGING and use.slot == 0):
                    pending += [output for output in use.node.outputs if output not in seen]
                    seen.update(use.node.outputs)
                elif use.node.op not in ("Shape", "Size"):
                    found.append(use)
        return found

    def other_operand(self, use: Use) -> str:
        return next((name for slot, name in enumerate(use.node.inputs) if slot != use.slot), "")

    def maker(self, name: str) -> str:
        """The operator that makes a value, or nothing for an input or a stored tensor."""
        return self.producer[name].op if name in self.producer else ""
