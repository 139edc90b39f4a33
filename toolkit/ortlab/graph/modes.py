"""Switches a graph that was exported for training to inference."""

import onnx
from onnx import ModelProto, NodeProto

from ortlab.graph import walking


def copy_of(model: ModelProto) -> ModelProto:
    copy = ModelProto()
    copy.CopyFrom(model)
    return copy


def normalizes_by_batch(node: NodeProto, opset: int) -> bool:
    if node.op_type != "BatchNormalization" or walking.domain_of(node):
        return False
    if opset >= 14:  # A function's caller may be the one to say.
        return any(
            entry.name == "training_mode" and (entry.i or entry.ref_attr_name) for entry in node.attribute
        )
    return any(node.output[1:])


def for_inference(model: ModelProto) -> ModelProto:
    """A copy in which Dropout drops nothing and BatchNorm uses its running statistics."""
    model = copy_of(model)
    opset = walking.opsets(model).get("", 0)
    switches: set[str] = set()
    for owner in list(walking.owners(model)):
        if not any(node.op_type in ("Dropout", "BatchNormalization") for node in owner.node):
            continue
        read = {name for node in owner.node for name in walking.reads(node)}
        read.update(out if isinstance(out, str) else out.name for out in owner.output)
        for index, node in reversed(list(enumerate(owner.node))):
            if node.op_type == "Dropout" and not walking.domain_of(node):
                switches.update(node.input[2:])
                del node.input[2:]
            elif normalizes_by_batch(node, opset):
                for old, new in zip([*node.input[3:]] * 2, node.output[1:], strict=False):
                    if new and new in read:
                        owner.node.insert(index + 1, onnx.helper.make_node("Identity", [old], [new]))
                del node.output[1:]
                for attribute in node.attribute:
                    if attribute.name == "training_mode":
                        attribute.CopyFrom(onnx.helper.make_attribute("training_mode", 0))
    if switches:
        _drop_unread(model.graph, switches)
    return model


def _drop_unread(graph: onnx.GraphProto, names: set[str]) -> None:
    """The runtime warns of every constant that nothing reads."""
    names = names - {name for node in graph.node for name in walking.reads(node)}
    names -= {entry.name for entry in (*graph.input, *graph.output)}
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name in names:
            del graph.initializer[index]
    for index in reversed(range(len(graph.node))):
        if graph.node[index].op_type == "Constant" and names.issuperset(graph.node[index].output):
            del graph.node[index]
