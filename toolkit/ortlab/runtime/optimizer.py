"""ORT's optimizer graph: writing one, reading one, and feeding it our arrays."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import ModelProto, TensorProto, helper

from ortlab.base.errors import ModelError, listing
from ortlab.graph.signature import Array
from ortlab.graph.writing import RUNTIME_IR, RUNTIME_OPSET

ADAMW, SGD, CLIP = "AdamWOptimizer", "SGDOptimizerV2", "InplaceClipGradNorm"
MOMENTS = ("first_order_moments", "second_order_moments")
_INPUTS = {
    SGD: ["learning_rate", "params", "gradients"],
    ADAMW: ["learning_rate", "step", "params", "gradients", *MOMENTS],
}


class Recipe(NamedTuple):
    """One optimizer node. `l2` times each weight is added to its gradient first."""

    op: str
    attributes: Mapping[str, float]
    l2: float = 0.0


def write_graph(recipe: Recipe, clip_norm: float | None = None) -> ModelProto:
    nodes, gradients = [], "gradients"
    if recipe.l2:
        # Only the gradients pass through other nodes: those copy, and an update to a copy is lost.
        nodes.append(
            helper.make_node("SequenceMap", [gradients, "params"], ["decayed"], body=_decay(recipe.l2))
        )
        gradients = "decayed"
    names = _INPUTS[recipe.op]
    reads = [gradients if name == "gradients" else name for name in names]
    nodes.append(helper.make_node(recipe.op, reads, ["updated"], domain="com.microsoft", **recipe.attributes))  # type: ignore[arg-type]
    scalars = {"learning_rate": TensorProto.FLOAT, "step": TensorProto.INT64}
    inputs = [
        helper.make_tensor_value_info(name, scalars[name], [1])
        if name in scalars
        else helper.make_tensor_sequence_value_info(name, TensorProto.FLOAT, None)
        for name in names
    ]
    graph = helper.make_graph(
        nodes, "optimizer", inputs, [helper.make_tensor_value_info("updated", TensorProto.BOOL, [1])]
    )
    opsets = [helper.make_opsetid("", RUNTIME_OPSET), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=RUNTIME_IR, producer_name="ortlab")
    return model if clip_norm is None else with_clipping(model, clip_norm)


def with_clipping(model: ModelProto, norm: float) -> ModelProto:
    for node in model.graph.node:
        node.input[:] = ["ortlab~clipped" if name == "gradients" else name for name in node.input]
    clip = helper.make_node(
        CLIP, ["gradients"], ["ortlab~clipped"], domain="com.microsoft", max_norm=float(norm)
    )
    model.graph.node.insert(0, clip)
    return model


def for_device(model: ModelProto) -> ModelProto:
    """The on-device API insists on a step and first moments, also where SGD reads neither."""
    if len(model.graph.input) == len(_INPUTS[SGD]):
        model.graph.input.insert(1, helper.make_tensor_value_info("step", TensorProto.INT64, [1]))
        model.graph.input.append(helper.make_tensor_sequence_value_info(MOMENTS[0], TensorProto.FLOAT, None))
    return model


def _decay(rate: float) -> onnx.GraphProto:
    nodes = [
        helper.make_node("Constant", [], ["rate"], value_float=float(rate)),
        helper.make_node("Mul", ["weight", "rate"], ["pull"]),
        helper.make_node("Add", ["gradient", "pull"], ["total"]),
    ]
    gradient, weight, total = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, None)
        for name in ("gradient", "weight", "total")
    )
    return helper.make_graph(nodes, "decay", [gradient, weight], [total])


def optimizer_node(model: ModelProto) -> onnx.NodeProto:
    """The one node that updates the weights. Refuses a graph whose update would be lost."""
    found = [node for node in model.graph.node if node.op_type in _INPUTS]
    if len(found) != 1:
        raise ModelError(
            f"An optimizer graph must hold exactly one {ADAMW} or {SGD} node; this one has {len(found)}."
        )
    node: onnx.NodeProto = found[0]
    given = {entry.name for entry in model.graph.input}
    if unknown := given - set(_INPUTS[ADAMW]):
        raise ModelError(
            f"The optimizer graph has inputs that the runtime never feeds: {listing(sorted(unknown))}."
        )
    for slot, name in enumerate(_INPUTS[node.op_type]):
        if name in ("params", *MOMENTS) and (node.input[slot : slot + 1] != [name] or name not in given):
            raise ModelError(
                f"The {node.op_type} node must read the graph's input '{name}' directly. "
                "Anything in between is a copy, and the update would be lost."
            )
    return node


def for_runtime(model: ModelProto) -> ModelProto:
    """onnxblock stamps its graphs with onnx's own versions, which the runtime does not read."""
    model.ir_version = min(model.ir_version, RUNTIME_IR)
    for entry in model.opset_import:
        if entry.domain in ("", "ai.onnx"):
            entry.version = min(entry.version, RUNTIME_OPSET)
    return model


def settings(node: onnx.NodeProto) -> dict[str, Any]:
    """A node's attributes, with each float32 as the shortest decimal that gives it."""
    values = {entry.name: helper.get_attribute_value(entry) for entry in node.attribute}
    return {name: float(str(np.float32(v))) if isinstance(v, float) else v for name, v in values.items()}


def feeds(model: ModelProto, rate: Array, step: Array, rows: Sequence[Sequence[Array]]) -> dict[str, Any]:
    """With these, the training wheel's optimizer graph updates `rows` in place.

    Each row has a weight, its gradient and its moments, C-ordered. `rate` and `step` are read at every run.
    """
    columns = [list(column) for column in zip(*rows, strict=True)]
    everything = dict(zip(_INPUTS[ADAMW], [rate, step, *columns], strict=False))
    # An SGD block declares first moments, which it never reads.
    return {entry.name: everything.get(entry.name, everything["gradients"]) for entry in model.graph.input}
