"""A model's graph in a builder, ready for a loss and gradients."""

from collections.abc import Collection, Mapping, Sequence

from onnx import ModelProto

from ortlab.graph.signature import inputs_of
from ortlab.lowering import emitting, tracing
from ortlab.lowering.builder import Builder
from ortlab.lowering.shapes import Type
from ortlab.lowering.values import FLOAT, Origin, Value
from ortlab.model.contents import Contents, Tensor


class Traced:
    """`learning` names the tensors and inputs that gradients must reach. Only their paths are lowered."""

    def __init__(
        self,
        skeleton: ModelProto,
        contents: Contents,
        learning: Collection[str] = (),
        fixed_noise: bool = False,
    ) -> None:
        g = self.g = Builder()
        g.fixed_noise = fixed_noise
        self.inputs = {
            e.name: g.value(tracing.declared_type(e.type), e.name, e.name in learning)
            for e in inputs_of(skeleton.graph)
        }
        self.weights: dict[Tensor, Value] = {}
        given = dict(self.inputs)
        for tensor in contents.tensors:
            if tensor.embedded and tensor.name not in learning:
                value = g.constant(tensor.array.copy())
            else:
                value = g.value(Type(FLOAT, tensor.array.shape), tensor.initializer, tensor.name in learning)
                self.weights[tensor] = value
            given[tensor.initializer] = value
            for name, transposed in tensor.copies.items():
                g.origin = Origin(name, "Transpose")
                given[name] = g.Transpose(value) if transposed else value
        self.values = tracing.trace(g, skeleton, given, contents.observed)
        self.outputs = {output.name: self.values[output.name] for output in skeleton.graph.output}

    def scores(self, output: str) -> Value:
        """An output as a tensor: scikit-learn's classifiers wrap theirs in a list of dicts."""
        value = self.outputs[output]
        return value.node.reads[0] if value.node and value.node.op == "ai.onnx.ml::ZipMap" else value

    def to_model(self, outputs: Mapping[str, Value], targets: Sequence[Value] = ()) -> ModelProto:
        return emitting.to_model(self.g, [*self.inputs.values(), *targets, *self.weights.values()], outputs)
