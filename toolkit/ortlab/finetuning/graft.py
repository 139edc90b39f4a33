"""The work that a new head and a new pooling share: cutting a graph's end off, and adding another."""

from collections.abc import Iterable, Sequence

from onnx import TensorProto, helper

from ortlab.base.errors import ModelError
from ortlab.finetuning.last_layer import Search, main_output
from ortlab.graph import editing, walking
from ortlab.graph.signature import FLOATS, Dim, Port, inputs_of
from ortlab.model import trials
from ortlab.model.contents import Contents
from ortlab.model.tensor import Tensor

_NORMALIZES = "ortlab.pooling.normalize"  # A metadata key on the last node of `add_pooling`.
_CHANNELS_FIRST = "Conv ConvTranspose MaxPool AveragePool BatchNormalization GlobalAveragePool".split()
_CHANNELS_LAST = "MatMul Gemm LayerNormalization Transpose Reshape Gather".split()


class Graft:
    """Works on a copy of the graph. `name` is the output that it starts from.

    `output` is the new output, and `added` the new weights. The old model is untouched until `commit`.
    """

    def __init__(self, old: Contents, output: str | None) -> None:
        self.old, self.editor, self.search = old, editing.Editor(old.without_weights), Search(old)
        self.added: list[Tensor] = []
        self.name, graph = main_output(old, output), old.without_weights.graph
        self.inputs = list(map(Port.of, inputs_of(graph)))
        self.port = next((Port.of(entry) for entry in graph.output if entry.name == self.name), None)
        self.dtype = (self.port or self.search.traced.values[self.name]).dtype or TensorProto.FLOAT
        self.batch = next((each.shape[0] for each in self.inputs if each.shape), None)

    def after(self, names: Iterable[str]) -> set[str]:
        """These values, and all that are made from them."""
        found = set(names)
        for node in self.old.without_weights.graph.node:
            if not found.isdisjoint(walking.reads(node)):
                found.update(filter(None, node.output))
        return found

    def clear(self, read: Sequence[str], stale: set[str] | None = None) -> None:
        """Take out what only the old end needed. With `stale`, the outputs that are not among those stay."""
        old, editor = self.old, self.editor
        outputs = [entry.name for entry in editor.graph.output]
        staying = [name for name in outputs if name not in stale] if stale else []
        needed = editing.needed_for(editor.graph, [*read, *staying, self._token_mask()])
        for tensor in old.tensors:
            if not needed.isdisjoint(tensor.copies):
                needed.add(tensor.initializer)
        gone = (editing.needed_for(editor.graph, outputs) | (stale or set())) - needed
        editing.remove(editor.graph, gone)
        editing.replace(editor.graph.output, [each for each in editor.graph.output if each.name in staying])
        self.kept = [tensor for tensor in old.tensors if tensor.initializer not in gone]
        self.unread = {name: each for name, each in old.unread.items() if name not in gone}
        self.gone = gone
        editor.taken -= gone - ({self.name} if stale else set())
        editor.taken.update(tensor.name for tensor in self.kept)

    def finish(self, name: str, shape: Sequence[Dim]) -> None:
        """The last added node makes the first output."""
        self.output = self.editor.nodes[-1].output[0] = name
        self.editor.graph.output.insert(0, helper.make_tensor_value_info(name, self.dtype, shape))

    def commit(self) -> Contents:
        """The changed model. It takes the old one's tensors over, so this comes last."""
        for tensor in self.kept:
            tensor.copies = {name: how for name, how in tensor.copies.items() if name not in self.gone}
        return Contents(self.editor.finish(), [*self.kept, *self.added], self.unread)

    def shape(self, name: str) -> list[int | None]:
        """Proved sizes come first, then an output's declared ones, and only then a trial run."""
        ports = (Port.of(entry) for entry in self.old.without_weights.graph.output if entry.name == name)
        shapes = (self.search.traced.values[name].shape, *(port.shape for port in ports))
        known = [shape for shape in shapes if shape is not None]
        if not known:
            return list(trials.shape_of(self.old, name))
        alike = (shape for shape in known if len(shape) == len(known[0]))
        return [
            next((size for size in sizes if isinstance(size, int)), None)
            for sizes in zip(*alike, strict=True)
        ]

    def width(self, name: str, axis: int) -> int:
        return self.shape(name)[axis] or trials.shape_of(self.old, name)[axis]

    def channel_axis(self, name: str) -> int:
        """The axis of a value's features: the second or the last."""
        uses, rank = self.old.uses, len(self.shape(name))
        if rank < 2:
            raise ModelError(f"The output '{name}' has no axis of features to put a head on.")
        while (node := uses.producer.get(name)) and node.op not in (*_CHANNELS_FIRST, *_CHANNELS_LAST):
            name = next((each for each in node.inputs if each in uses.from_inputs), "")
        if node is None or node.op == "Reshape":
            first = rank > 3
        elif node.op == "Transpose":
            first = rank > 3 and walking.attribute(node.outer, "perm", [0, 0])[1] == rank - 1
        else:
            first = node.op in _CHANNELS_FIRST
        return 1 if first else rank - 1

    def has_positions(self, name: str) -> bool:
        """Whether a sample has several tokens or pixels in this value, besides the axis of features."""
        return sum(size != 1 for size in self.shape(name)[1:]) > 1

    def unpooled(self, name: str) -> str | None:
        """The last value on the way to `name` that has features for each token or pixel."""
        uses, values = self.old.uses, self.search.traced.values
        while node := self.old.uses.producer_node(name):
            fed = [
                each
                for each in node.input
                if each in uses.from_inputs and values[each].dtype in (TensorProto.FLOAT, 0)
            ]
            # A mean that leaves out the padding begins by multiplying with the mask.
            masks = node.op_type == "Mul" and any(self._is_mask(each) for each in fed)
            if values[name].dtype in (TensorProto.FLOAT, 0) and self.has_positions(name) and not masks:
                return name
            name = next(
                (each for each in fed if not self._is_mask(each)), node.input[0] if node.input else ""
            )
        return None

    def unnormalized(self) -> str:
        """The output, or the vector that `add_pooling` normalizes. A head learns slowly from unit vectors."""
        node = self.old.uses.producer_node(self.name)
        return node.input[0] if node and any(e.key == _NORMALIZES for e in node.metadata_props) else self.name

    def pool(self, features: str, mode: str = "mean") -> str:
        """One vector for each sample. The mean over a text leaves out its padding."""
        editor, add = self.editor, self.editor.add
        rank, axis = len(self.shape(features)), self.channel_axis(features)
        positions = [other for other in range(1, rank) if other != axis]
        if mode == "first":
            for position in positions:
                features = add("Gather", features, editor.integers([0]), axis=position)
            return add("Flatten", features)
        if rank == 3 and axis == 2 and (mask := self._token_mask()):
            kept = add("Unsqueeze", add("Cast", mask, to=self.dtype), axes=[2])
            count = add("ReduceSum", kept, axes=[1], keepdims=0)
            least = add("Max", count, add("Cast", editor.integers([1]), to=self.dtype))
            return add("Div", add("ReduceSum", add("Mul", features, kept), axes=[1], keepdims=0), least)
        return add("ReduceMean", features, axes=positions, keepdims=0) if positions else features

    def _is_mask(self, name: str) -> bool:
        """Whether a value is the mask of the tokens, in another type or shape."""
        while (node := self.old.uses.producer_node(name)) and node.op_type in ("Cast", "Unsqueeze", "Expand"):
            name = node.input[0]
        return name == self._token_mask()

    def _token_mask(self) -> str:
        """An audio model's mask is for samples, not for the encoder's steps. So there must be tokens too."""
        grids = [port for port in self.inputs if port.shape is None or len(port.shape) == 2]
        masks = [p.name for p in grids if "mask" in p.name.lower() and "padding" not in p.name.lower()]
        tokens = any(p.dtype not in FLOATS and p.name not in masks for p in grids)
        return masks[-1] if masks and tokens else ""


def with_pooling(old: Contents, mode: str, normalize: bool) -> Graft:
    """The model with `sentence_embedding` as its only output. An earlier pooling or head is dropped."""
    graft = Graft(old, None)
    layer = graft.search.layer_before(graft.name) if graft.name == "logits" else None
    features = graft.unpooled(layer.features[0] if layer else graft.name)
    if features is None:
        raise ModelError(
            f"The model has no tokens or pixels to pool: '{graft.name}' is one vector for each sample "
            "already, and a loss can use it as it is."
        )
    graft.clear([features])
    editor = graft.editor
    editor.scope = "pooling"
    pooled = graft.pool(features, mode)
    if normalize:
        editor.add("LpNormalization", pooled, axis=1, p=2)
        editor.nodes[-1].metadata_props.add(key=_NORMALIZES)
    width = graft.width(features, graft.channel_axis(features))
    graft.finish(editor.unused("sentence_embedding"), [graft.batch, width])
    return graft
