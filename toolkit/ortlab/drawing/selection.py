"""What is selected in a graph, as Python sees it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, NodeProto

from ortlab.analysis.items import Item


@dataclass(frozen=True)
class Selection:
    """What is selected in a `GraphView`: a node, a module, an input, an output or a tensor.

    Attributes:
        name: Its name.
        op: A node's operator, or nothing.
        attributes: A node's attributes, by name.
        inputs: The names of the tensors that it reads.
        outputs: Those of the tensors that it makes, which `model.intermediates` takes.
        parameters: Those of its weights, which `model.freeze` takes.
    """

    name: str
    op: str
    attributes: dict[str, Any]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    parameters: tuple[str, ...]


def selection_of(item: Item, node: NodeProto | None) -> Selection:
    if node is not None:
        inputs, outputs = list(node.input), list(node.output)
    else:
        inputs = [link.value for link in item.crossing(inwards=True)]
        outputs = item.outputs or [link.value for link in item.crossing(inwards=False)]
    names = (tuple(dict.fromkeys(filter(None, each))) for each in (inputs, outputs, item.weights))
    return Selection(item.name, item.op, attributes_of(node) if node else {}, *names)


def attributes_of(node: NodeProto) -> dict[str, Any]:
    return {
        entry.name: f"@{entry.ref_attr_name}" if entry.ref_attr_name else plain_value(entry)
        for entry in node.attribute
        if entry.type not in (AttributeProto.GRAPH, AttributeProto.UNDEFINED)
    }


def plain_value(attribute: AttributeProto) -> Any:
    return _plain(onnx.helper.get_attribute_value(attribute))


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(each) for each in value]
    if isinstance(value, float):
        return float(str(np.float32(value)))
    if isinstance(value, onnx.TensorProto):
        return f"a tensor of shape {list(value.dims)}"
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value if isinstance(value, int) else "…"
