"""LinearClassifier and LinearRegressor keep what they learned in attributes.

While a model is open, those are initializers that the node reads as its second and third inputs. Saving
puts them back. Of a binary classifier's two rows, where one is the other's negative, only the second is kept.
"""

from collections.abc import Mapping

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper

from ortlab.graph import editing, walking
from ortlab.graph.reading import Opened
from ortlab.graph.signature import Array, shape_of

_NAMES = ("coefficients", "intercepts")
TRANSFORMS = ("NONE", "LOGISTIC", "SOFTMAX")


def is_linear(node: NodeProto) -> bool:
    return node.domain == "ai.onnx.ml" and node.op_type in ("LinearClassifier", "LinearRegressor")


def is_lifted(node: NodeProto) -> bool:
    return is_linear(node) and len(node.input) > 1


def lifted(opened: Opened) -> Opened:
    if not any(map(_parameters, opened.skeleton.graph.node)):
        return opened
    editor, tensors = editing.Editor(opened.skeleton), dict(opened.tensors)
    widths = {entry.name: (shape_of(entry.type) or [None])[-1] for entry in editor.graph.input}
    for node in editor.graph.node:
        found = _parameters(node)
        if found and isinstance(width := widths.get(node.input[0]), int) and width != found[0].shape[1]:
            continue  # The runtime takes such a node all the same, and reads only some of its numbers.
        for role, array in zip(_NAMES, found, strict=False):
            node.input.append(name := editor.declare(role, TensorProto.FLOAT, array.shape))
            tensors[name] = array
            editing.replace(node.attribute, [entry for entry in node.attribute if entry.name != role])
    return Opened(editor.model, tensors, opened.unread)


def _parameters(node: NodeProto) -> list[Array]:
    """The matrix and the intercepts, if any. Nothing for another node, or for a form without a rule."""
    if not is_linear(node) or len(node.input) != 1:
        return []
    matrix, intercepts = (np.array(walking.attribute(node, name, []), np.float32) for name in _NAMES)
    classifies, transform = (
        node.op_type == "LinearClassifier",
        walking.attribute(node, "post_transform", b"NONE"),
    )
    rows = _classes(node) if classifies else walking.attribute(node, "targets", 1)
    if (
        transform not in [name.encode() for name in TRANSFORMS[: 3 if classifies else 1]]
        or not isinstance(rows, int)
        or not classifies < rows <= matrix.size
        or matrix.size % rows
        or intercepts.shape not in ([(rows,)] if classifies else [(rows,), (0,)])
    ):
        return []
    found = [matrix.reshape(rows, -1), *([intercepts] if intercepts.size else [])]
    mirrored = classifies and rows == 2 and all(np.array_equal(-array[0], array[1]) for array in found)
    return [array[1:].copy() for array in found] if mirrored else found


def _classes(node: NodeProto) -> int:
    return max(len(walking.attribute(node, f"classlabels_{kind}", [])) for kind in ("ints", "strings"))


def put_back(model: ModelProto, tensors: Mapping[str, Array]) -> None:
    """Undoes `lifted` in place, with the values in `tensors`."""
    gone = set[str]()
    for node in filter(is_lifted, model.graph.node):
        if not all(name in tensors for name in node.input[1:]):
            continue
        for role, name in zip(_NAMES, node.input[1:], strict=False):
            array = tensors[name]
            if node.op_type == "LinearClassifier" and len(array) == 1:
                array = np.concatenate([-array, array])
            node.attribute.append(helper.make_attribute(role, array.reshape(-1).tolist()))
        gone.update(node.input[1:])
        del node.input[1:]
    if gone:
        editing.remove(model.graph, gone)
