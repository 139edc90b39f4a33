"""Gives a model a new last layer."""

from collections.abc import Iterable

import numpy as np
from onnx import NodeProto, TensorProto, helper

from ortlab.analysis import naming
from ortlab.base.errors import ModelError, warn
from ortlab.finetuning.adapters import new_weight
from ortlab.finetuning.last_layer import REPEATED, Layer, Search, main_output
from ortlab.finetuning.last_layer import last_layer as last_layer
from ortlab.graph import editing, modes, reading, walking
from ortlab.graph.signature import FLOATS, Dim, Port, inputs_of
from ortlab.model import trials
from ortlab.model.contents import Contents
from ortlab.model.tensor import Tensor
from ortlab.model.traced import Traced

_CHANNELS_FIRST = (
    "Conv",
    "ConvTranspose",
    "MaxPool",
    "AveragePool",
    "BatchNormalization",
    "GlobalAveragePool",
)
_CHANNELS_LAST = ("MatMul", "Gemm", "LayerNormalization", "Transpose", "Reshape", "Gather")


class Graft:
    """`contents` is the changed model, and `added` its two new weights."""

    def __init__(self, old: Contents, classes: int, output: str | None, seed: int) -> None:
        self._old, self._classes, self._random = old, classes, np.random.default_rng(seed)
        self._editor = editor = editing.Editor(old.without_weights)
        search = Search(old)
        self._values = search.traced.values
        self.added: list[Tensor] = []
        name, graph = main_output(old, output), editor.graph
        inner = Port(name, self._values[name].dtype, None)
        port = next((Port.of(entry) for entry in graph.output if entry.name == name), inner)
        self._dtype = port.dtype or TensorProto.FLOAT
        first = next((each.shape[0] for each in map(Port.of, inputs_of(graph)) if each.shape), None)
        layer = search.layer_before(name)
        if layer is None:
            found, _ = search.probabilities(name)
            if port is inner or (found and found.kind != "Range"):
                warn(
                    f"No single layer was found behind '{name}', so the new head reads the old class scores, "
                    "and not the features. For a better one, export the model without its last layers."
                )
            self._clear([name], set())
            del graph.output[:]
            self._pool_and_classify(name)
            shape = [first, classes]
            name = editor.unused("logits")
        else:
            shapes = [
                n.input[1] for n in layer.tail if n.op_type == "Reshape" and len(self._shape(n.output[0])) > 2
            ]
            self._clear([*layer.features, *shapes], self._after(layer.node.output))
            self._swap(layer)
            shape = self._new_shape(port, first)
        editor.nodes[-1].output[0] = name
        graph.output.insert(0, helper.make_tensor_value_info(name, self._dtype, shape))
        self.contents = Contents(editor.finish(), [*self._kept, *self.added], self._unread)

    def _after(self, names: Iterable[str]) -> set[str]:
        found = set(names)
        for node in self._old.without_weights.graph.node:
            if not found.isdisjoint(walking.reads(node)):
                found.update(filter(None, node.output))
        return found

    def _clear(self, read: list[str], stale: set[str]) -> None:
        """Take out what only the old head needed. Other outputs stay, unless they are `stale`."""
        old, editor = self._old, self._editor
        outputs = [entry.name for entry in editor.graph.output]
        staying = [name for name in outputs if name not in stale] if stale else []
        needed = editing.needed_for(editor.graph, [*read, *staying])
        for tensor in old.tensors:
            if not needed.isdisjoint(tensor.copies):
                needed.add(tensor.initializer)
        gone = (editing.needed_for(editor.graph, outputs) | stale) - needed
        editing.remove(editor.graph, gone)
        self._kept = [tensor for tensor in old.tensors if tensor.initializer not in gone]
        self._lost_copies = gone
        self._unread = {name: each for name, each in old.unread.items() if name not in gone}
        editor.taken -= gone - set(outputs)
        editor.taken.update(tensor.name for tensor in self._kept)

    def commit(self) -> None:
        for tensor in self._kept:
            tensor.copies = {
                name: how for name, how in tensor.copies.items() if name not in self._lost_copies
            }

    def _shape(self, name: str) -> list[int | None]:
        """Proved sizes come first, then an output's declared ones, and only then a trial run."""
        ports = (Port.of(entry) for entry in self._old.without_weights.graph.output if entry.name == name)
        known = [
            shape
            for shape in (self._values[name].shape, *(port.shape for port in ports))
            if shape is not None
        ]
        if not known:
            return list(trials.shape_of(self._old, name))
        alike = (shape for shape in known if len(shape) == len(known[0]))
        return [
            next((size for size in sizes if isinstance(size, int)), None)
            for sizes in zip(*alike, strict=True)
        ]

    def _width(self, name: str, axis: int) -> int:
        return self._shape(name)[axis] or trials.shape_of(self._old, name)[axis]

    def _weights(self, *inputs: int) -> list[str]:
        """Drawn like those of a new torch layer, and stored like them."""
        bound, scope = 1 / np.sqrt(np.prod(inputs)), self._editor.scope
        for role, shape in (("weight", (self._classes, *inputs)), ("bias", (self._classes,))):
            value = self._random.uniform(-bound, bound, shape)
            self.added.append(new_weight(self._editor, f"{scope}.{role}".lstrip("."), self._dtype, value))
        return [tensor.initializer for tensor in self.added]

    def _linear(self, features: str, width: int, rank: int) -> str:
        add, (weight, bias) = self._editor.add, self._weights(width)
        if rank == 2:
            return add("Gemm", features, weight, bias, transB=1)
        return add("Add", add("MatMul", features, add("Transpose", weight, perm=[1, 0])), bias)

    def _swap(self, layer: Layer) -> str:
        editor, node = self._editor, layer.node
        features = layer.features[0]
        behind = editing.needed_for(self._old.without_weights.graph, [layer.matrix])
        own = [t for t in self._old.tensors if t.initializer in behind and t not in self._kept]
        named = next((t.name.removesuffix(".weight") for t in own if t.name.endswith(".weight")), "")
        editor.scope = named or naming.module_path(node) or "head"
        types = {name: tensor.data_type for name, tensor in reading.float_tensors(self._old.without_weights)}
        wanted, self._dtype = self._dtype, next((types[t.initializer] for t in own), self._dtype)
        real = editor.add("DequantizeLinear", *layer.features) if layer.features[1:] else features
        if layer.convolves:
            form = {entry.name: helper.get_attribute_value(entry) for entry in node.attribute}
            kernel = (size or 1 for size in self._shape(layer.matrix)[1:])
            result = editor.add("Conv", real, *self._weights(*kernel), **form)
        else:
            axis = -1 if walking.attribute(node, "transB", 0) else 0
            width = self._width(layer.matrix, axis) if layer.matrix else self._width(features, -1)
            result = self._linear(real, width, len(self._shape(features)))
        for after in layer.tail:
            result = self._repeat(after, result)
        if wanted != self._dtype:
            result, self._dtype = editor.add("Cast", result, to=wanted), wanted
        return result

    def _repeat(self, node: NodeProto, scores: str) -> str:
        """What followed the old layer, for any number of classes."""
        editor, rank = (
            self._editor,
            len(self._shape(node.output[0])) if node.op_type in ("Reshape", "Squeeze") else 0,
        )
        if rank > 2 and node.op_type == "Reshape":
            front = editor.add("Gather", node.input[1], editor.integers(range(rank - 1)))
            return editor.add(
                "Reshape", scores, editor.add("Concat", front, editor.integers([self._classes]), axis=0)
            )
        if node.op_type in ("Reshape", "Squeeze"):
            return editor.add("Flatten", scores) if rank == 2 else scores
        if node.op_type not in (*REPEATED, "Log"):
            return scores
        return editor.add(
            node.op_type, scores, **{e.name: helper.get_attribute_value(e) for e in node.attribute}
        )

    def _new_shape(self, port: Port, first: Dim) -> list[Dim]:
        """The classes lie where the old ones did. Sizes that the new nodes leave open stay open."""
        editor = self._editor
        trial = modes.copy_of(editor.model)
        trial.graph.node.extend(editor.nodes)
        view = Contents(trial, [], self._unread)
        view.tensors, view.observed = [*self._kept, *self.added], self._old.observed
        shape = Traced(trial, view).values[editor.nodes[-1].output[0]].shape or (None, self._classes)
        declared = [*(port.shape or [first]), *[None] * len(shape)]
        return [
            size if isinstance(size, int) else old if isinstance(old, str) else None
            for size, old in zip(shape, declared, strict=False)
        ]

    def _pool_and_classify(self, features: str) -> str:
        editor, rank = self._editor, len(self._shape(features))
        if rank < 2:
            raise ModelError(f"The output '{features}' has no axis of features to put a head on.")
        editor.scope, add = "head", editor.add
        axis = 1 if rank == 2 or self._channels_first(features, rank) else rank - 1
        pooled, axes = features, [other for other in range(1, rank) if other != axis]
        if rank == 3 and axis == 2 and (mask := self._token_mask()):
            kept = add("Unsqueeze", add("Cast", mask, to=self._dtype), axes=[2])
            count = add("ReduceSum", kept, axes=[1], keepdims=0)
            least = add("Max", count, add("Cast", editor.integers([1]), to=self._dtype))
            pooled = add("Div", add("ReduceSum", add("Mul", features, kept), axes=[1], keepdims=0), least)
        elif axes:
            pooled = add("ReduceMean", features, axes=axes, keepdims=0)
        return self._linear(pooled, self._width(features, axis), 2)

    def _channels_first(self, name: str, rank: int) -> bool:
        uses = self._old.uses
        while (node := uses.producer.get(name)) and node.op not in (*_CHANNELS_FIRST, *_CHANNELS_LAST):
            name = next((each for each in node.inputs if each in uses.from_inputs), "")
        if node and node.op == "Transpose":
            return bool(walking.attribute(node.outer, "perm", [0, 0])[1] == rank - 1) and rank > 3
        return node.op in _CHANNELS_FIRST or (rank > 3 and node.op == "Reshape") if node else rank > 3

    def _token_mask(self) -> str:
        """An audio model's mask is for samples, not for the encoder's steps. So there must be tokens too."""
        grids = [
            p
            for p in map(Port.of, inputs_of(self._old.without_weights.graph))
            if p.shape is None or len(p.shape) == 2
        ]
        masks = [p.name for p in grids if "mask" in p.name.lower() and "padding" not in p.name.lower()]
        tokens = any(p.dtype not in FLOATS and p.name not in masks for p in grids)
        return masks[-1] if masks and tokens else ""
