"""How a model's outputs end. A classifier that ends in probabilities is trained from its logits."""

from typing import Any, NamedTuple

from ortlab.autodiff.builder import Builder
from ortlab.autodiff.dims import Shape
from ortlab.autodiff.values import Value
from ortlab.graph.signature import Array
from ortlab.model.traced import Traced

_RESHAPING = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose")


class Head(NamedTuple):
    """`squash` is "Softmax" or "Sigmoid" for probabilities. `classes` are the labels of the columns."""

    name: str
    shape: Shape | None
    squash: str
    softmax_axis: int | None
    classes: list[Any] | None


def head_of(traced: Traced, name: str) -> Head:
    value = traced.scores(name)
    source = _through_reshapes(value).node
    op = source.op if source else ""
    squash = "Softmax" if op == "Softmax" or _two_columns(value) else op if op == "Sigmoid" else ""
    axis = source.attributes.get("axis", -1) if source and op == "Softmax" and source is value.node else None
    return Head(name, value.shape, squash, axis, _classes(traced) if squash else None)


def logits(g: Builder, value: Value) -> Value:
    """What `value` is the softmax or the sigmoid of; or `value` itself, if it is neither."""
    node = value.node
    if node is None:
        return value
    if node.op == "Sigmoid":
        return node.reads[0]
    if node.op == "Softmax":
        return g.LogSoftmax(node.reads[0], **node.attributes)
    if positive := _two_columns(value):
        score = logits(g, positive)
        return g.Concat(-g.Softplus(score), -g.Softplus(-score), **node.attributes)
    if node.op in _RESHAPING and (inner := logits(g, node.reads[0])) is not node.reads[0]:
        return g.op(node.op, [inner, *node.inputs[1:]], node.attributes)[0]
    return value


def _through_reshapes(value: Value) -> Value:
    while value.node and value.node.op in _RESHAPING:
        value = value.node.reads[0]
    return value


def _two_columns(value: Value) -> Value | None:
    """`p`, if `value` is `[1 - p, p]` for a sigmoid `p`, as skl2onnx writes binary classifiers."""
    if not value.node or value.node.op != "Concat" or len(value.node.reads) != 2:
        return None
    (negative, positive), source = value.node.reads, _through_reshapes(value.node.reads[1]).node
    if not negative.node or negative.node.op != "Sub" or not source or source.op != "Sigmoid":
        return None
    one, other = negative.node.reads
    return positive if other is positive and one.constant is not None and (one.constant == 1).all() else None


def _classes(traced: Traced) -> list[Any] | None:
    found: Array | list[Any] | None = None
    for node in traced.g.nodes:
        if node.op == "ai.onnx.ml::ZipMap":
            found = node.attributes.get("classlabels_int64s") or node.attributes.get("classlabels_strings")
        elif (
            node.op == "ai.onnx.ml::ArrayFeatureExtractor"
            and (index := node.reads[1].node)
            and index.op == "ArgMax"
        ):
            table = node.reads[0]
            texts = table.node.attributes.get("value") if table.node and table.node.op == "Constant" else None
            found = [text.decode() for text in texts.string_data] if texts else table.constant
    labels = None if found is None else [getattr(label, "item", lambda own=label: own)() for label in found]
    return None if labels is None or labels == list(range(len(labels))) else labels
