"""Frees the batch dimension of a graph that was exported with a fixed one."""

import numpy as np
import onnx
from onnx import ModelProto, TensorProto, numpy_helper

from ortlab.analysis.uses import Uses
from ortlab.graph import walking
from ortlab.graph.modes import copy_of
from ortlab.graph.signature import inputs_of, shape_of


def fixed_batch(model: ModelProto) -> int | None:
    """The first dimension of the first input that has one, if it is a number."""
    shapes = [shape for entry in inputs_of(model.graph) if (shape := shape_of(entry.type))]
    return shapes[0][0] if shapes and isinstance(shapes[0][0], int) else None


def with_free_batch(model: ModelProto, batch: int, uses: Uses, reshapes: bool) -> ModelProto:
    """A guess at the same graph for any batch size. The caller must test it against the original.

    With `reshapes`, a Reshape to a constant shape that starts with the batch is freed too.
    """
    model = copy_of(model)
    graph = model.graph
    for entry in inputs_of(graph):
        if (shape_of(entry.type) or [None])[0] == batch:
            entry.type.tensor_type.shape.dim[0].dim_param = "batch"
    if not reshapes:
        return model
    stored = {tensor.name: tensor for tensor in graph.initializer}
    stored |= {n.output[0]: walking.attribute(n, "value") for n in graph.node if n.op_type == "Constant"}
    for node in graph.node:
        if node.op_type != "Reshape" or node.input[0] not in uses.from_inputs:
            continue
        tensor = stored.get(node.input[1])
        if tensor is None or tensor.data_type != TensorProto.INT64:
            continue
        shape = numpy_helper.to_array(tensor).copy()
        if shape.size and shape[0] > 0 and shape[0] % batch == 0:
            shape[0] = 0 if -1 in shape else -1
            node.input[1] = f"{node.output[0]}/shape for any batch"
            del node.attribute[:]  # allowzero
            graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(shape), node.input[1]))
    return model
