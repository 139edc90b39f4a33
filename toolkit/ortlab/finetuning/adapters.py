"""LoRA: a weight `w` is read as `w + a @ b`, for two thin matrices.

The graph says just that, so it holds wherever the weight is used, and merging is exact. In training,
`autodiff.shortcuts` applies the thin matrices to a layer's input instead.
"""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
from onnx import ModelProto, NodeProto, helper

from ortlab.errors import ModelError, UsageError, listing
from ortlab.graph import editing, modes, reading, walking
from ortlab.graph.signature import Array
from ortlab.model.contents import Contents
from ortlab.model.tensor import Tensor

if TYPE_CHECKING:
    from ortlab.model.model import Model

_MARK = "ortlab.adapter"  # On each added node. Its value is the name that the node's output stands in for.
_PRODUCTS = ("MatMul", "Gemm", "FusedMatMul", "FusedGemm")


def _marked(skeleton: ModelProto) -> Iterator[tuple[NodeProto, str]]:
    for node in skeleton.graph.node:
        yield from ((node, entry.value) for entry in node.metadata_props if entry.key == _MARK)


def thin(contents: Contents) -> set[str]:
    """The names of the adapters' own matrices."""
    return {
        name
        for node, _ in _marked(contents.without_weights)
        if node.op_type == "MatMul"
        for name in node.input
    }


def matching(model: "Model", pattern: str) -> list[Tensor]:
    """The weights that match and can take an adapter. A new head takes one only by its exact name."""
    contents, matched = model.core.contents, model.core.matching(pattern)
    done = {name for node, _ in _marked(contents.without_weights) for name in node.input}
    free = [each for each in matched if each.initializer not in done]
    if not free:
        raise UsageError(f"'{matched[0].name}' has an adapter already.")
    chosen = [
        each
        for each in free
        if each.kind == "weight"
        and _is_multiplied(contents, each)
        and (each.name not in model.core.head or each.name == pattern)
    ]
    if not chosen:
        raise UsageError(
            f"The pattern '{pattern}' matches no MatMul or Gemm weight that lacks an adapter, only "
            f"{listing(each.name for each in free)}."
        )
    return chosen


def _is_multiplied(contents: Contents, tensor: Tensor) -> bool:
    uses = (use for name in (tensor.initializer, *tensor.copies) for use in contents.uses.of(name))
    return len(tensor.shape) == 2 and any(use.node.op in _PRODUCTS and use.slot < 2 for use in uses)


def with_adapters(contents: Contents, chosen: Sequence[Tensor], rank: int, seed: int) -> Contents:
    editor, random = editing.Editor(contents.without_weights), np.random.default_rng(seed)
    editor.taken.update(tensor.name for tensor in contents.tensors)
    types = {name: tensor.data_type for name, tensor in reading.float_tensors(contents.without_weights)}
    stand_ins, added = {}, {}

    def marked(name: str, op: str, *inputs: str) -> str:
        output = editor.add(op, *inputs)
        editor.nodes[-1].metadata_props.add(key=_MARK, value=name)
        return output

    for tensor in chosen:
        editor.scope, dtype = tensor.name.removesuffix(".weight"), types[tensor.initializer]
        flipped = _outputs_first(contents, tensor)
        inputs, outputs = tensor.shape[::-1] if flipped else tensor.shape
        # As in PEFT: A is drawn like a new Linear's weight, and B starts at zero.
        first = random.uniform(-1, 1, (inputs, rank)) / np.sqrt(inputs)
        values = {"lora_A": first, "lora_B": np.zeros((rank, outputs))}
        added[tensor] = [
            new_weight(editor, f"{editor.scope}.{role}", dtype, value.T if flipped else value)
            for role, value in values.items()
        ]
        factors = [each.initializer for each in added[tensor]][:: -1 if flipped else 1]
        total = marked(tensor.initializer, "Add", tensor.initializer, marked("", "MatMul", *factors))
        stand_ins[tensor.initializer] = total
        for name, transposed in tensor.copies.items():
            stand_ins[name] = marked(name, "Transpose" if transposed else "Identity", total)
    editing.redirect(editor.graph, stand_ins)
    tensors = [each for tensor in contents.tensors for each in (tensor, *added.get(tensor, ()))]
    return Contents(editor.finish(ahead=True), tensors, contents.unread)


def new_weight(editor: editing.Editor, name: str, dtype: int, value: Array) -> Tensor:
    name = editor.declare(name, dtype, value.shape)
    return Tensor(name, name, "weight", "", value.astype(helper.tensor_dtype_to_np_dtype(dtype)))


def merged(contents: Contents) -> tuple[ModelProto, dict[str, Array]]:
    """The graph without its adapters, and its tensors with each adapter's product added."""
    marked = list(_marked(contents.without_floats))
    if not marked:
        return contents.without_floats, contents.as_stored()
    tensors = {tensor.initializer: tensor for tensor in contents.tensors}
    factors = {node.output[0]: node.input for node, _ in marked if node.op_type == "MatMul"}
    changed = {}
    for node, name in marked:
        if node.op_type == "Add":
            left, right = (tensors[each].array for each in factors[node.input[1]])
            with np.errstate(over="ignore", invalid="ignore"):
                changed[tensors[name]] = total = tensors[name].array + left @ right
            if not np.isfinite(total).all():
                raise ModelError(f"Merging the adapter of '{tensors[name].name}' gives NaN or infinity.")
    skeleton = modes.copy_of(contents.without_floats)
    gone = {node.output[0] for node, _ in marked} | {name for pair in factors.values() for name in pair}
    editing.remove(skeleton.graph, gone)
    editing.redirect(skeleton.graph, {node.output[0]: name for node, name in marked if name})
    return skeleton, {name: array for name, array in contents.as_stored(changed).items() if name not in gone}


def _outputs_first(contents: Contents, tensor: Tensor) -> bool:
    """Whether the matrix is stored as torch does. This decides only which thin matrix starts at zero."""
    for node, slot in contents.uses.direct.get(tensor.initializer, ()):
        if node.op in _PRODUCTS:
            return bool(walking.attribute(node.outer, "transB" if slot else "transA", 0)) == bool(slot)
    return True
