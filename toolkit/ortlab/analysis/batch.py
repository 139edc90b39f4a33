"""Frees the batch dimension of a graph that was exported with a fixed one."""

from collections.abc import Mapping, Sequence

import numpy as np
from onnx import ModelProto, NodeProto, numpy_helper

from ortlab.analysis.axis_flow import AxisFlow
from ortlab.analysis.subscripts import BATCH
from ortlab.autodiff.values import Node, Value
from ortlab.graph.modes import copy_of
from ortlab.graph.signature import inputs_of, shape_of


def fixed_batch(model: ModelProto, axes: Mapping[str, int | None]) -> int | None:
    """The number of samples, if an input declares one."""
    for entry in inputs_of(model.graph):
        shape, axis = shape_of(entry.type), axes[entry.name]
        if shape and axis is not None and isinstance(size := shape[axis], int):
            return size
    return None


def with_batch(model: ModelProto, axes: Mapping[str, int | None], size: int | None) -> ModelProto:
    """The graph whose inputs declare this number of samples, or for None any."""
    model = copy_of(model)
    for entry in inputs_of(model.graph):
        if shape_of(entry.type) and (axis := axes.get(entry.name)) is not None:
            dim = entry.type.tensor_type.shape.dim[axis]
            dim.CopyFrom(type(dim)(dim_param="batch") if size is None else type(dim)(dim_value=size))
    return model


def sizes_in_reshapes(nodes: Sequence[Node], flow: AxisFlow) -> list[int]:
    """The batch sizes that the first Reshape which gives the samples' axis a constant size may stand for."""
    for node in nodes:
        if node.op == "Reshape" and (place := flow.places(node.reads[0]).get(BATCH)):
            shape, after = node.reads[1].constant, flow.places(node.outputs[0]).get(BATCH)
            if shape is not None and (after is None or after.outer != 1 or after.axis > place.axis):
                sizes = shape[place.axis :][:1].tolist()
                if all(size > 0 for size in sizes):  # 0 and -1 take any number of samples.
                    return sorted({1, *sizes})
    return []


def with_free_reshapes(model: ModelProto, values: Mapping[str, Value], flow: AxisFlow) -> ModelProto:
    """Each constant shape leaves open the axis in which `flow` found the samples at the file's batch size.

    At that size, nothing changes. For other sizes this is a guess, which the caller must prove.
    """
    model = copy_of(model)
    for node in model.graph.node:
        if node.op_type == "Reshape" and (shape := _opened_shape(node, values, flow)):
            node.input[1] = f"{node.output[0]}/shape for any batch"
            del node.attribute[:]  # allowzero
            model.graph.initializer.append(numpy_helper.from_array(np.array(shape, np.int64), node.input[1]))
    return model


def _opened_shape(node: NodeProto, values: Mapping[str, Value], flow: AxisFlow) -> list[int] | None:
    x, wanted, y = (values[name] for name in (*node.input[:2], node.output[0]))
    before, after = (flow.places(value).get(BATCH) for value in (x, y))
    if before is None or after is None or wanted.constant is None or x.shape is None or y.shape is None:
        return None
    shape, axis = wanted.ints("shape"), after.axis
    if shape[axis] < 1 or (node.attribute and 0 in shape):
        return None
    if before == after and flow.resolve(x.shape[axis]) == shape[axis]:
        return [*shape[:axis], 0, *shape[axis + 1 :]]
    if -1 in shape:
        if not isinstance(size := flow.resolve(y.shape[shape.index(-1)]), int):
            return None
        shape[shape.index(-1)] = size
    return [*shape[:axis], -1, *shape[axis + 1 :]]
