"""A model's graph in a builder, ready for a loss and gradients."""

from collections.abc import Collection, Mapping, Sequence

from onnx import ModelProto

from ortlab.analysis import labels
from ortlab.autodiff import emitting, tracing
from ortlab.autodiff.recording import Recorder
from ortlab.autodiff.shapes import Type
from ortlab.autodiff.targets import STANDARD, Target
from ortlab.autodiff.values import FLOAT, INT, Origin, Value
from ortlab.base import gc_pause
from ortlab.graph.signature import inputs_of
from ortlab.graph.writing import SEED
from ortlab.model.contents import Contents
from ortlab.model.tensor import Tensor

Shapes = Mapping[str, Sequence[int | None]]


class Traced:
    """`learning` names the tensors and inputs that gradients must reach. Only their paths are lowered.

    `shapes` replaces the declared shapes of inputs. None in it stands for the one symbol `batch`.
    A graph without a `target` is for analysis or inference, and takes no seed.
    With `empty_inputs`, a free size of an input may be 0.
    """

    @gc_pause.paused()
    def __init__(
        self,
        skeleton: ModelProto,
        contents: Contents,
        learning: Collection[str] = (),
        target: Target | None = None,
        shapes: Shapes | None = None,
        tuned: bool = False,
        empty_inputs: bool = False,
    ) -> None:
        g = self.g = Recorder(target or STANDARD)
        g.symbols.after_selection = empty_inputs
        g.tuned, self.batch = tuned, g.symbols.fresh()
        taken = [entry.name for entry in (*skeleton.graph.input, *skeleton.graph.output)]
        taken += [*contents.unread, *(tensor.initializer for tensor in contents.tensors)]
        while any(name.startswith(g.prefix) for name in taken):  # A file that ortlab has restated.
            g.prefix += "~"
        if target and target.seeded:
            g.seed = g.value(Type(INT, (2,)), SEED)
        self.inputs: dict[str, Value] = {}
        for entry in inputs_of(skeleton.graph):
            kind = tracing.declared_type(entry.type)
            if shapes and entry.name in shapes:
                kind = kind._replace(
                    shape=tuple(self.batch if size is None else size for size in shapes[entry.name])
                )
            value = self.inputs[entry.name] = g.value(kind, entry.name, entry.name in learning)
            if shapes and value.shape and value.shape[0] is self.batch and self.batch not in g.at_hand:
                g.at_hand[self.batch] = g.dim(value, 0)
        self.weights: dict[Tensor, Value] = {}
        given = dict(self.inputs)
        # Inspection does without the large integer tensors that have not been read.
        self.unread = [
            g.value(Type(contents.unread[tensor.name].data_type, tuple(tensor.dims)), tensor.name)
            for tensor in skeleton.graph.initializer
            if tensor.name in contents.unread and not tensor.HasField("raw_data")
        ]
        given.update({value.name: value for value in self.unread})
        for tensor in contents.tensors:
            if tensor.embedded and tensor.name not in learning:
                value = g.constant(tensor.array.copy())
            else:
                value = g.value(Type(FLOAT, tensor.shape), tensor.initializer, tensor.name in learning)
                self.weights[tensor] = value
            given[tensor.initializer] = value
            for name, transposed in tensor.copies.items():
                g.origin = Origin(name, "Transpose")
                given[name] = g.Transpose(value) if transposed else value
        self.values = tracing.trace(g, skeleton, given, contents.observed)
        self.outputs = {output.name: self.values[output.name] for output in skeleton.graph.output}

    def types(self) -> dict[str, Type]:
        return {name: Type(value.dtype, value.shape) for name, value in self.values.items()}

    def scores(self, output: str) -> Value:
        """What a loss on an output or an inner value works on. scikit-learn's classifiers wrap that in a list
        of dicts, and a model with no other output may give only the place or the label of its best score."""
        value = self.values[output]
        if value.node and value.node.op == "ai.onnx.ml::ZipMap":
            return value.node.reads[0]
        if any(each.dtype in (FLOAT, 0) for each in self.outputs.values()):
            return value
        found = labels.choice(self.g, value) if output == next(iter(self.outputs)) else None
        return found.scores if found else value

    def to_model(self, outputs: Mapping[str, Value], targets: Sequence[Value] = ()) -> ModelProto:
        inputs = [*self.inputs.values(), *targets, *self.weights.values(), *self.unread]
        return emitting.to_model(self.g, inputs, outputs)
