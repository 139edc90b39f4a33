"""LoRA: a weight `w` is read as `w + a @ b`, for two thin matrices.

For a float weight the graph says just that, so it holds wherever the weight is used, and merging is exact.
A convolution's kernel counts as a matrix with a row for each output channel.
In training, `autodiff.shortcuts` applies the thin matrices to a layer's input instead. A quantized weight
keeps its integer kernel, and `x @ a @ b` is added to the layer's result.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper

from ortlab.analysis.kinds import fused_slot_name
from ortlab.analysis.quantization import float_name
from ortlab.base.errors import ModelError, UsageError, listing
from ortlab.finetuning import integer_layers
from ortlab.graph import editing, modes, reading, walking
from ortlab.graph.index import Use
from ortlab.graph.signature import Array
from ortlab.model.contents import Contents
from ortlab.model.quantized import QuantizedTensor, quantized_tensors
from ortlab.model.state import ModelState
from ortlab.model.tensor import Tensor

# Metadata keys on each added node. On the Add, the value is the name of the adapted initializer.
_MARK = "ortlab.adapter"
BESIDE = "ortlab.adapter.beside"
_PRODUCTS = ("MatMul", "Gemm", "FusedMatMul", "FusedGemm")


class Adapter(NamedTuple):
    """`down` is PEFT's A and `up` its B. With `outputs_first` they lie as in torch, and else transposed.

    One that is `beside` its layer is added to the result, and not to the weight.
    """

    base: Tensor
    down: Tensor
    up: Tensor
    scale: float
    outputs_first: bool
    beside: bool

    def matrices(self) -> tuple[Array, Array]:
        """A and B as torch lays them out: [rank, inputs, ...] and [outputs, rank, ...]."""
        down, up = self.down.array, self.up.array
        return (down, up) if self.outputs_first else (down.T, up.T)

    def change(self) -> Array:
        """What is added to the weight, in the weight's own layout."""
        down, up = (each.reshape(len(each), -1) for each in self.matrices())
        product = (up * np.float32(self.scale)) @ down
        return product.reshape(self.base.shape) if self.outputs_first else product.T


class Request(NamedTuple):
    base: Tensor
    rank: int
    scale: float


def _marked(skeleton: ModelProto, key: str = _MARK) -> Iterator[tuple[NodeProto, str]]:
    for node in skeleton.graph.node:
        yield from ((node, entry.value) for entry in node.metadata_props if entry.key == key)


def found_in(contents: Contents) -> list[Adapter]:
    marked = [*_marked(contents.without_weights), *_marked(contents.without_weights, BESIDE)]
    makers = {node.output[0]: node for node, _ in marked}
    tensors = {each.initializer: each for each in (*contents.tensors, *quantized_tensors(contents))}
    beside = {node.output[0] for node, _ in _marked(contents.without_weights, BESIDE)}

    def factor(name: str) -> tuple[Tensor, float]:
        if name in makers and makers[name].op_type == "MatMul":  # The layer's input times A.
            name = makers[name].input[1]
        if name in makers and makers[name].op_type == "Flatten":
            name = makers[name].input[0]
        if name in tensors:
            return tensors[name], 1.0
        first, second = makers[name].input
        return tensors[first], float(tensors[second].array)

    adapters = {}
    for node, name in marked:
        name = name if name in tensors else float_name(name)  # A saved file may have been dequantized.
        if node.op_type == "Add" and name in tensors:
            try:
                product = makers[node.input[1]]
                if product.op_type == "Reshape":
                    product = makers[product.input[0]]
                left, right = map(factor, product.input)
            except (KeyError, ValueError, TypeError):
                continue  # Another tool has rearranged a saved file. These are ordinary weights now.
            outputs_first = ".lora_B" in left[0].name
            (down, _), (up, scale) = (right, left) if outputs_first else (left, right)
            adapters[name] = Adapter(tensors[name], down, up, scale, outputs_first, node.output[0] in beside)
    return list(adapters.values())


def thin(contents: Contents) -> set[str]:
    """The names of the adapters' own matrices."""
    return {tensor.name for each in found_in(contents) for tensor in (each.down, each.up)}


def matching(model: ModelState, pattern: str | None) -> list[Tensor]:
    """The weights that match and can take an adapter. A new head takes one only by its exact name."""
    contents, matched = model.contents, model.matching(pattern or "*")
    done = {tensor for each in found_in(contents) for tensor in each[:3]}
    free = [each for each in matched if each not in done]
    if not free:
        raise UsageError(f"'{matched[0].name}' has an adapter already.")
    able = [each for each in free if is_adaptable(contents, each)]
    chosen = [each for each in able if each.name not in model.head or each.name == pattern]
    # As PEFT's "all-linear", a wide pattern leaves tables out: each step would need a whole table's gradient.
    layers = [
        each for each in chosen if not is_table(contents, each) or (pattern and is_tied(contents, each))
    ]
    chosen = layers or [each for each in chosen if pattern or is_tied(contents, each)]
    if not chosen:
        raise UsageError(_why_none(model, pattern or "*", free, able))
    floats = [each for each in chosen if not isinstance(each, QuantizedTensor)]
    if len(floats) == len(chosen):
        return model.able(chosen)
    return [each for each in chosen if each not in floats or each.name not in model.diagnose().stuck]


def _why_none(model: ModelState, pattern: str, free: list[Tensor], able: list[Tensor]) -> str:
    convolves = (each for each in free if isinstance(each, QuantizedTensor) and len(each.shape) > 2)
    if kernel := next(convolves, None):
        return (
            f"'{kernel.name}' is a quantized convolution, which takes no adapter. Open the file with "
            "dequantize=True."
        )
    if head := [each.name for each in able if each.name in model.head]:
        return (
            f"The only layer that '{pattern}' matches is the new head, '{head[0]}', which learns in full and "
            "needs no adapter."
        )
    return (
        f"The pattern '{pattern}' matches no MatMul or Gemm weight, convolution without groups or named "
        f"embedding table that lacks an adapter, only {listing(each.name for each in free)}."
    )


def uses_of(contents: Contents, tensor: Tensor) -> list[Use]:
    """Those of the weight, also behind an adapter that it has."""
    found = [use for name in (tensor.initializer, *tensor.copies) for use in contents.uses.of(name)]
    sums = [use.node for use in found if any(entry.key == _MARK for entry in use.node.outer.metadata_props)]
    return found + [use for node in sums if node.op == "Add" for use in contents.uses.of(node.outputs[0])]


def multiplies(use: Use) -> bool:
    return (use.node.op in _PRODUCTS and use.slot < 2) or (use.slot == 1 and fused_slot_name(use) == "weight")


def looks_up(use: Use) -> bool:
    return use.node.op == "Gather" and not use.slot and not walking.attribute(use.node.outer, "axis", 0)


def _convolves(use: Use) -> bool:
    """PEFT's adapter of a convolution with groups cannot be merged into its kernel."""
    return use.node.op == "Conv" and use.slot == 1 and walking.attribute(use.node.outer, "group", 1) == 1


def is_adaptable(contents: Contents, tensor: Tensor) -> bool:
    if isinstance(tensor, QuantizedTensor):
        return bool(tensor.products)
    uses = uses_of(contents, tensor) if tensor.kind == "weight" else []
    if len(tensor.shape) > 2:
        return any(map(_convolves, uses))
    return len(tensor.shape) == 2 and any(multiplies(use) or looks_up(use) for use in uses)


def is_table(contents: Contents, tensor: Tensor) -> bool:
    """Whether a weight holds embeddings."""
    return not isinstance(tensor, QuantizedTensor) and any(map(looks_up, uses_of(contents, tensor)))


def is_tied(contents: Contents, tensor: Tensor) -> bool:
    """Whether a table of embeddings is the output layer's matrix too."""
    return is_table(contents, tensor) and any(map(multiplies, uses_of(contents, tensor)))


def shapes(contents: Contents, tensor: Tensor, rank: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Those of an adapter's A and B, as torch lays them out."""
    outputs, inputs, *kernel = tensor.shape if outputs_first(contents, tensor) else tensor.shape[::-1]
    return (rank, inputs, *kernel), (outputs, rank, *[1] * len(kernel))


def outputs_first(contents: Contents, tensor: Tensor) -> bool:
    """Whether the weight is stored as that of torch's Linear or Conv. A table's inputs are its rows."""
    if isinstance(tensor, QuantizedTensor):
        return tensor.products[0].outputs_first
    pending = [(tensor.initializer, False), *tensor.copies.items()]
    while pending:
        name, transposed = pending.pop(0)
        for use in contents.uses.direct.get(name, ()):
            if multiplies(use):
                flipped = walking.attribute(use.node.outer, "transB" if use.slot else "transA", 0)
                return (bool(flipped) == bool(use.slot)) != transposed
            if use.node.op in ("Transpose", "Identity", "Cast", "Add", "QuantizeLinear", "DequantizeLinear"):
                pending.append((use.node.outputs[0], transposed != (use.node.op == "Transpose")))
    return not is_table(contents, tensor)


def with_adapters(contents: Contents, requests: Sequence[Request], seed: int) -> Contents:
    surgeon = _Surgeon(contents, seed)
    for request in requests:
        surgeon.adapt(request)
    editing.redirect(surgeon.editor.graph, surgeon.stand_ins)
    added = surgeon.added
    tensors = [each for tensor in contents.tensors for each in (tensor, *added.pop(tensor.initializer, ()))]
    tensors += [each for rest in added.values() for each in rest]
    return Contents(surgeon.editor.finish(ahead=True), tensors, contents.unread)


class _Surgeon:
    def __init__(self, contents: Contents, seed: int) -> None:
        self.editor = editing.Editor(contents.without_weights)
        self.editor.taken.update(tensor.name for tensor in contents.tensors)
        self.stand_ins: dict[str, str] = {}
        self.added: dict[str, list[Tensor]] = {}  # By the float initializer that they follow.
        self._contents, self._random = contents, np.random.default_rng(seed)
        self._types = {name: each.data_type for name, each in reading.float_tensors(contents.without_weights)}
        self._layers = integer_layers.Opener(self.editor, contents)

    def adapt(self, request: Request) -> None:
        tensor, rank, scale = request
        quantized = isinstance(tensor, QuantizedTensor)
        anchor = tensor.encoding.scales[0] if isinstance(tensor, QuantizedTensor) else tensor.initializer
        self.editor.scope = tensor.name.removesuffix(".weight")
        self._key, self._dtype = BESIDE if quantized else _MARK, self._types.get(anchor, TensorProto.FLOAT)
        self._own = self.added.setdefault(anchor, [])
        flipped = not quantized and outputs_first(self._contents, tensor)
        down_shape, up_shape = shapes(self._contents, tensor, rank)
        # As in PEFT, B starts at zero, and A like a new layer's weight. For embeddings it is the other way.
        if is_table(self._contents, tensor) and not is_tied(self._contents, tensor):
            first, second = np.zeros(down_shape), self._random.standard_normal(up_shape)
        else:
            first = self._random.uniform(-1, 1, down_shape[::-1]).T / np.sqrt(math.prod(down_shape[1:]))
            second = np.zeros(up_shape)
        down, up = (
            self._tensor(role, value if flipped else value.T)
            for role, value in (("lora_A", first), ("lora_B", second))
        )
        up = self._scaled(up, "lora_scale", scale)
        if isinstance(tensor, QuantizedTensor):
            for product in tensor.products:
                layer = self._layers.open(product)
                hidden = self._add("MatMul", layer.x, self._scaled(down, "gemm_alpha", layer.alpha))
                self._add("Add", layer.y, self._add("MatMul", hidden, up), mark=tensor.initializer)
                self.editor.nodes[-1].output[0] = layer.result
            return
        if len(tensor.shape) > 2:
            rows = self._add("MatMul", self._add("Flatten", up), self._add("Flatten", down))
            change = self._add("Reshape", rows, self.editor.integers(tensor.shape))
        else:
            change = self._add("MatMul", *((up, down) if flipped else (down, up)))
        total = self._add("Add", tensor.initializer, change, mark=tensor.initializer)
        self.stand_ins[tensor.initializer] = total
        for name, transposed in tensor.copies.items():
            self.stand_ins[name] = self._add("Transpose" if transposed else "Identity", total, mark=name)

    def _add(self, op: str, *inputs: str, mark: str = "") -> str:
        output = self.editor.add(op, *inputs)
        self.editor.nodes[-1].metadata_props.add(key=self._key, value=mark)
        return output

    def _tensor(self, role: str, value: Array) -> str:
        self._own.append(new_weight(self.editor, f"{self.editor.scope}.{role}", self._dtype, value))
        return self._own[-1].initializer

    def _scaled(self, matrix: str, role: str, scale: float) -> str:
        if scale == 1:
            return matrix
        name = self._tensor(role, np.array(scale))
        self._own[-1].kind, self._own[-1].reason, self._own[-1].embedded = "constant", "a scalar", True
        return self._add("Mul", matrix, name)


def new_weight(editor: editing.Editor, name: str, dtype: int, value: Array) -> Tensor:
    name = editor.declare(name, dtype, value.shape)
    return Tensor(name, name, "weight", "", value.astype(helper.tensor_dtype_to_np_dtype(dtype), order="C"))


def merged(contents: Contents) -> tuple[ModelProto, dict[str, Array]]:
    """The graph without the adapters of float weights, and its tensors with their products added."""
    marked = list(_marked(contents.without_floats))
    if not marked:
        return contents.without_floats, contents.as_stored()
    changed = {}
    for adapter in found_in(contents):
        if not adapter.beside:
            base = adapter.base
            with np.errstate(over="ignore", invalid="ignore"):
                changed[base] = base.array + adapter.change()
            if not np.isfinite(changed[base]).all():
                raise ModelError(f"Merging the adapter of '{base.name}' gives NaN or infinity.")
    skeleton = modes.copy_of(contents.without_floats)
    gone = {node.output[0] for node, _ in marked}
    gone.update(name for node, base in marked if not base for name in node.input)
    editing.remove(skeleton.graph, gone)
    editing.redirect(skeleton.graph, {node.output[0]: name for node, name in marked if name})
    return skeleton, {name: array for name, array in contents.as_stored(changed).items() if name not in gone}
