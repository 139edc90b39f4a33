"""A builder that remembers what its rewrites stood for."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ortlab.autodiff.builder import Builder
from ortlab.autodiff.targets import Target
from ortlab.autodiff.values import Value

# Rewritten or not, these must read the same to an analysis.
_REMEMBERED = frozenset(
    "AveragePool Clip DequantizeLinear Flatten Gemm GlobalAveragePool GlobalMaxPool HardSigmoid LogSoftmax "
    "LpNormalization MatMul Max MaxPool Mean Min Pow QuantizeLinear ReduceL1 ReduceLogSum ReduceLogSumExp "
    "Relu Resize Softplus Sum Tile Conv ConvTranspose Einsum".split()
)


class Call(NamedTuple):
    """An operator as the graph states it. `op` is empty for an input, a constant or a stopped gradient."""

    op: str
    inputs: Sequence[Any]
    attributes: dict[str, Any]


class Recorder(Builder):
    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._calls: dict[Value, Call] = {}

    def op(self, op: str, inputs: Sequence[Any], attributes: dict[str, Any], count: int = 1) -> list[Value]:
        before = len(self.nodes)
        outputs = super().op(op, inputs, attributes, count)
        if op in _REMEMBERED and self.phase == "forward":
            node = outputs[0].node
            if node is not None and len(self.nodes) > before and node in self.nodes[before:]:
                values = [None if given is None else self.tensor(given) for given in inputs]
                self._calls[outputs[0]] = Call(op, values, attributes)
        return outputs

    def call_of(self, value: Value) -> Call:
        if value in self._calls:
            return self._calls[value]
        node = value.node
        if node is None or node.rule or value not in node.outputs:  # A detached copy shares its node.
            return Call("", (), {})
        return Call(node.op, node.inputs, node.attributes)
