"""Puts the standardizing of a table's columns into a user's own graph, and tells whether that is safe."""

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
from onnx import NodeProto, helper

from ortlab.graph import editing, walking
from ortlab.graph.index import GraphIndex
from ortlab.graph.signature import Array, Port
from ortlab.model.contents import Contents
from ortlab.model.tensor import Tensor

_SCOPE = "scaling"
_LAYERS = frozenset("Gemm MatMul Conv Einsum RNN GRU LSTM".split())
_CHANCE = 1e-4  # That freshly drawn weights fail the test for them.
_TELLING = 256  # Weights.


class Units(NamedTuple):
    mean: Array
    std: Array


def is_scaled(contents: Contents) -> bool:
    """Whether `rescaled` has put anything into this graph."""
    return bool(_own_nodes(contents))


def _own_nodes(contents: Contents) -> list[NodeProto]:
    return [node for node in contents.without_weights.graph.node if node.name.startswith(f"/{_SCOPE}/")]


def units_of(contents: Contents) -> tuple[dict[str, Units], dict[str, Units]]:
    """What `rescaled` was given for this graph: the units of its inputs, and those of its outputs."""
    own = _own_nodes(contents)
    stored = {tensor.initializer: tensor for tensor in contents.tensors}
    makers, inputs, outputs = {node.output[0]: node for node in own}, {}, {}
    for second in own:
        if (first := makers.get(second.input[0])) and all(n.input[1] in stored for n in (first, second)):
            arrays = [stored[node.input[1]].array for node in (first, second)]
            if second.op_type == "Div":
                inputs[first.input[0]] = Units(*arrays)
            else:
                outputs[second.output[0]] = Units(*reversed(arrays))
    return inputs, outputs


def subtracted_from(contents: Contents, name: str) -> Array | None:
    """The constant that a graph takes away from an input first, which is that input's mean."""
    stored = {tensor.initializer: tensor for tensor in contents.tensors if tensor.kind == "constant"}
    for node, slot in contents.uses.direct.get(name, ()):
        if node.op == "Sub" and slot == 0 and node.inputs[1] in stored:
            return stored[node.inputs[1]].array
        if node.op == "Scaler":
            return np.array(walking.attribute(node.outer, "offset", [0.0]))
    return None


def reaches_layers_as_it_is(uses: GraphIndex, name: str) -> bool:
    """False for an input that the graph scales, normalizes or looks up for itself."""
    found = uses.of(name)
    return bool(found) and all(
        reaches_layers_as_it_is(uses, use.node.outputs[0])
        if use.node.op in ("Concat", "Dropout")
        else use.node.op in _LAYERS
        for use in found
    )


def ends_in_a_layer(contents: Contents, output: str) -> bool:
    """False for an output that the graph squashes or scales for itself."""
    uses = contents.uses
    while (node := uses.producer.get(output)) and node.op in (
        "Add",
        "Squeeze",
        "Reshape",
        "Flatten",
        "Identity",
    ):
        output = next((name for name in node.inputs if name in uses.from_inputs), "")
    return uses.maker(output) in _LAYERS and not uses.direct.get(
        contents.without_weights.graph.output[0].name
    )


def looks_untrained(contents: Contents, new_head: Collection[str]) -> bool:
    """Training moves every bias, and pushes some weights past the bound that they were drawn within."""
    weights = [each.array for each in contents.tensors if each.kind == "weight" and each.name not in new_head]
    matrices = [each for each in weights if each.ndim > 1]
    vectors = [each for each in weights if each.ndim < 2]
    if vectors and all(np.ptp(each) == 0 and (each.size > 1 or not each.any()) for each in vectors):
        return True
    if new_head and 0 < sum(each.size for each in matrices) < _TELLING:
        return False  # A new head has no skill that would show the training of so few weights.
    return bool(np.all([_fits_uniform_draws(each) for each in matrices] or [[True]], axis=0).any())


def is_as_drawn(contents: Contents, head: Collection[str]) -> bool:
    """Whether there is a new head, and training has pushed none of its weights past their bound."""
    matrices = [each.array for each in contents.tensors if each.name in head and len(each.shape) > 1]
    return bool(matrices) and all(_fits_uniform_draws(each)[2] for each in matrices)


def _fits_uniform_draws(matrix: Array) -> list[bool]:
    """Whether the largest weight lies just under Glorot's bound, and under torch's for either layout."""
    fans = [size * math.prod(matrix.shape[2:]) for size in matrix.shape[:2]]
    bounds, largest = [math.sqrt(6 / sum(fans)), *(fan**-0.5 for fan in fans)], float(np.abs(matrix).max())
    return [bound * _CHANCE ** (1 / matrix.size) <= largest <= bound * (1 + 1e-6) for bound in bounds]


def rescaled(contents: Contents, inputs: Mapping[str, Units], outputs: Mapping[str, Units]) -> Contents:
    """A graph that standardizes just these inputs, and gives just these outputs in real units."""
    editor = editing.Editor((contents := unscaled(contents)).without_weights)
    graph, added = editor.graph, list[Tensor]()
    ports = {entry.name: Port.of(entry) for entry in (*graph.input, *graph.output)}

    def constant(name: str, role: str, value: Array) -> str:
        dtype = ports[name].dtype
        stored = editor.declare(f"{_SCOPE}.{name}.{role}", dtype, value.shape)
        array = value.astype(helper.tensor_dtype_to_np_dtype(dtype))
        added.append(Tensor(stored, stored, "constant", "a statistic of the training rows", array))
        return stored

    editor.scope = _SCOPE
    for name, (mean, std) in inputs.items():
        centred = editor.add("Sub", name, constant(name, "mean", mean))
        editing.redirect(graph, {name: editor.add("Div", centred, constant(name, "std", std))})
    for name, (mean, std) in outputs.items():
        inner = _rename(editor, name, editor.unused(f"{name}.standardized"))
        editor.add("Add", editor.add("Mul", inner, constant(name, "std", std)), constant(name, "mean", mean))
        editor.nodes[-1].output[0] = name
    return Contents(editor.finish(ahead=True), [*contents.tensors, *added], contents.unread)


def unscaled(contents: Contents) -> Contents:
    if not is_scaled(contents):
        return contents
    editor = editing.Editor(contents.without_weights)
    own = _own_nodes(contents)
    first_inputs = {node.output[0]: node.input[0] for node in own}
    gone = {name for node in own for name in (node.input[1], *node.output)}
    outputs = list(contents.without_weights.graph.output)
    editing.remove(editor.graph, gone)
    editing.replace(editor.graph.output, outputs)
    for node in own:
        if node.op_type == "Div":
            editing.redirect(editor.graph, {node.output[0]: first_inputs[node.input[0]]})
        elif node.op_type == "Add":
            _rename(editor, first_inputs[node.input[0]], node.output[0])
    kept = [tensor for tensor in contents.tensors if tensor.initializer not in gone]
    return Contents(editor.model, kept, contents.unread)


def _rename(editor: editing.Editor, old: str, new: str) -> str:
    for node in editor.graph.node:
        node.output[:] = [new if name == old else name for name in node.output]
    return new
