"""Takes the eval graph that `generate_artifacts` writes apart into a model and a loss."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from ortlab.base.errors import FileError
from ortlab.graph import walking
from ortlab.graph.signature import Array
from ortlab.losses import graphs

_FROM_A_BLOCK = re.compile(r"onnx::.*::\d+")  # How onnxblock names what it adds.


def take_apart(
    evaluation: ModelProto, training: ModelProto, values: Mapping[str, Array]
) -> tuple[ModelProto, Any]:
    graph = evaluation.graph
    for entry in graph.input:
        shape = [dim.dim_value for dim in entry.type.tensor_type.shape.dim]
        if entry.name in values and list(values[entry.name].shape) != shape:
            raise FileError(
                f"The checkpoint is for another model: its '{entry.name}' is not of shape {shape}."
            )
    declared = {entry.name for entry in graph.input}
    for entry in training.graph.input:
        if (
            name := entry.name.removesuffix("_grad.accumulation.buffer")
        ) != entry.name and name not in values:
            raise FileError(f"The checkpoint is for another model: it has no '{name}'.")
    inputs = [entry for entry in graph.input if entry.name not in values]
    stored = [
        *graph.initializer,
        *(numpy_helper.from_array(values[name], name) for name in values if name in declared),
    ]
    stored += _restore_training_mode(graph, training.graph)
    nodes = walking.in_order(graph)
    loss_name = graph.output[0].name
    in_loss = _loss_nodes(nodes, loss_name)
    forward = [node for node in nodes if id(node) not in in_loss]
    loss = [node for node in nodes if id(node) in in_loss]
    if not loss:
        return _model(evaluation, forward, inputs, list(graph.output), stored), graphs.InGraph(loss_name)
    read = {name for node in loss for name in node.input}
    crossing = [name for node in forward for name in node.output if name in read]
    used = {name for node in forward for name in walking.reads(node)}
    types = {info.name: info for info in (*graph.value_info, *graph.output)}
    outputs = [
        types.get(name) or helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in crossing
    ]
    extra = [
        output
        for output in graph.output[1:]
        if output.name not in crossing and any(output.name in node.output for node in forward)
    ]
    targets = [entry for entry in inputs if entry.name in read]
    model = _model(
        evaluation, forward, [entry for entry in inputs if entry.name in used], outputs + extra, stored
    )
    block = _model(evaluation, loss, outputs + targets, [graph.output[0]], stored)
    return model, graphs.Block(block, len(crossing), output=crossing[0] if len(crossing) == 1 else None)


def _loss_nodes(nodes: list[NodeProto], loss: str) -> set[int]:
    """The run of block-made nodes that ends in the loss."""
    wanted, found = {loss}, set()
    for node in reversed(nodes):
        if wanted.intersection(node.output) and _FROM_A_BLOCK.fullmatch(node.output[0]):
            found.add(id(node))
            wanted.update(node.input)
    return found


def _restore_training_mode(evaluation: onnx.GraphProto, training: onnx.GraphProto) -> list[TensorProto]:
    """Switch Dropout and BatchNorm back on where the training graph has them on."""
    twins = {node.output[0]: node for node in training.node if node.output}
    constants = {tensor.name: tensor for tensor in training.initializer}
    constants |= {
        n.output[0]: walking.attribute(n, "value") for n in training.node if n.op_type == "Constant"
    }
    switch = numpy_helper.from_array(np.array(True), "ortlab~training")
    for node in evaluation.node:
        twin = twins.get(node.output[0])
        if twin is None:
            continue
        if (
            node.op_type == "Dropout"
            and len(twin.input) > 2
            and twin.input[2] in constants
            and numpy_helper.to_array(constants[twin.input[2]]).any()
        ):
            node.input[2:] = [switch.name]
        elif node.op_type == "BatchNormalization" and twin.op_type == "BatchNormInternal":
            kept = [entry for entry in node.attribute if entry.name != "training_mode"]
            mode = [helper.make_attribute("training_mode", 1)]
            node.CopyFrom(
                NodeProto(
                    name=node.name,
                    op_type=node.op_type,
                    input=node.input,
                    output=[node.output[0], f"{node.output[0]}/mean", f"{node.output[0]}/var"],
                    attribute=kept + mode,
                )
            )
    return [switch]


def _model(
    like: ModelProto, nodes: list[NodeProto], inputs: list[Any], outputs: list[Any], stored: list[TensorProto]
) -> ModelProto:
    read = {name for node in nodes for name in walking.reads(node)}
    graph = helper.make_graph(
        nodes, like.graph.name, inputs, outputs, [tensor for tensor in stored if tensor.name in read]
    )
    domains = {"", "ai.onnx"} | {node.domain for body in walking.graphs(graph) for node in body.node}
    opsets = {entry.domain: entry for entry in like.opset_import if entry.domain in domains}
    return helper.make_model(
        graph, opset_imports=list(opsets.values()), ir_version=like.ir_version, functions=like.functions
    )
