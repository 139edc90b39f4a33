"""Finds the layer that turns a model's features into an output's scores."""

import functools
from typing import NamedTuple

from onnx import NodeProto, helper

from ortlab.analysis import labels
from ortlab.analysis.probabilities import Probabilities, Reader
from ortlab.analysis.quantization import input_at
from ortlab.autodiff.quantized_ops import QUANTIZED, ROUNDING
from ortlab.base.errors import ModelError, UsageError, suggestion
from ortlab.finetuning.adapters import BESIDE
from ortlab.graph import coefficients, walking
from ortlab.graph.signature import FLOATS
from ortlab.model.contents import Contents
from ortlab.model.traced import Traced

_SQUASHING = ("Softmax", "LogSoftmax", "Sigmoid")
REPEATED = (*_SQUASHING, "Flatten", "Transpose", "GlobalAveragePool", "Squeeze", "Unsqueeze")
LIMITING = ("Clip", "Mul", "Div")
RESIZING = ("Resize", "Upsample")
_AFTER_A_HEAD = (*REPEATED, "Reshape", "Identity", "Cast", "Dropout", "ZipMap", *RESIZING)
_BIASING = ("Add", "QLinearAdd")
_CODING = ("QuantizeLinear", "DequantizeLinear")
# Each layer's float operator, and the input that holds its matrix.
_LAYERS = {
    **{op: (op, 1) for op in ("MatMul", "Gemm", "Conv", "ConvTranspose")},
    **dict.fromkeys(["MatMulNBits", "LinearClassifier", "LinearRegressor"], ("MatMul", 1)),
    **{
        op: (form.float_op, form.operands[1].codes)
        for op, form in QUANTIZED.items()
        if form.float_op in ("MatMul", "Gemm", "Conv")
    },
}


class Layer(NamedTuple):
    """A last layer, and the nodes between it and the output.

    `features` is what it reads: one float tensor, or else integer codes with their scale and zero point.
    `op` is its float operator. `affine` are the nodes that add its bias or divide by a temperature, and
    `tail` the others.
    """

    node: NodeProto
    features: list[str]
    matrix: str
    op: str
    tail: list[NodeProto]
    affine: list[NodeProto]


def main_output(contents: Contents, given: str | None = None) -> str:
    """For a model that gives only the place of its best score, the inner value that holds the scores."""
    outputs = contents.without_weights.graph.output
    names = [
        e.name for e in outputs if e.type.tensor_type.elem_type in FLOATS or e.type.HasField("sequence_type")
    ]
    if not names and given in (None, outputs[0].name):
        traced = Traced(contents.without_weights, contents)
        choice = labels.choice(traced.g, traced.outputs[outputs[0].name])
        for name, value in traced.values.items():
            if choice and value is choice.scores:
                return name
    if given is not None and given not in names:
        raise UsageError(f"The model has no float output {given!r}. {suggestion(str(given), names)}")
    if not names:
        raise ModelError("The model has no float output to put a head on.")
    if named := given or next((name for name in ("logits", "last_hidden_state") if name in names), ""):
        return named
    # A policy also gives constants, such as its version, and actions with noise.
    noisy = set[str]()
    for node in contents.uses.nodes:
        if node.op.startswith("Random") or not noisy.isdisjoint(node.inputs):
            noisy.update(filter(None, node.outputs))
    return str(min(names, key=lambda name: (name not in contents.uses.from_inputs, name in noisy)))


def last_layer(contents: Contents, output: str) -> Layer | None:
    return Search(contents).layer_before(output)


class Search:
    def __init__(self, contents: Contents) -> None:
        self._contents, self._data = contents, contents.uses.from_inputs

    @functools.cached_property
    def traced(self) -> Traced:
        return Traced(self._contents.without_weights, self._contents)

    def probabilities(self, name: str) -> tuple[Probabilities | None, bool]:
        """What is proved of a value, and whether it holds the logarithms."""
        reader, value = Reader(self.traced.g), self.traced.scores(name)
        plain = reader.probabilities(value)
        return plain or reader.logarithms(value), plain is None

    def layer_before(self, name: str) -> Layer | None:
        return self._walk(name, []) or self._walk(*self._behind_probabilities(name))

    def _walk(self, name: str, tail: list[NodeProto]) -> Layer | None:
        """`tail` runs from the output backwards."""
        affine: list[NodeProto] = []
        while (node := self._contents.uses.producer_node(name)) is not None:
            op, fed = node.op_type, [each for each in node.input if each in self._data]
            if self._is_layer(node):
                if walking.attribute(node, "post_transform", b"NONE") != b"NONE" and not _squashes(tail):
                    tail.append(helper.make_node("Softmax", [], [], axis=1))
                return self._layer(node, tail[::-1], affine[::-1])
            if scaled := self._before_units(node):
                name = scaled
            elif op in _BIASING and len(fed) == 1 and not any(each.op_type in _BIASING for each in affine):
                affine, name = [*affine, node], fed[0]
            elif op == "Add" and any(entry.key == BESIDE for entry in node.metadata_props):
                name = node.input[0]
            elif op in _AFTER_A_HEAD or op in _CODING or self._limits_actions(node):
                tail, name = [*tail, node], node.input[0]
            elif op in QUANTIZED and QUANTIZED[op].float_op in REPEATED:
                axis = {"axis": walking.attribute(node, "axis", -1)} if op == "QLinearSoftmax" else {}
                tail, name = [*tail, helper.make_node(QUANTIZED[op].float_op, [], [], **axis)], node.input[0]
            elif op == "Mul" and (product := next(filter(self._is_integer_product, fed), "")):
                name = product
            elif op in ("Mul", "Div") and fed == node.input[:1] and _squashes(tail):  # A temperature.
                if self.traced.values[node.input[1]].shape not in ((), (1,)):
                    return None
                affine, name = [*affine, node], fed[0]
            else:
                name, spelled = self._behind_probabilities(name)
                tail += spelled
        return None

    def _limits_actions(self, node: NodeProto) -> bool:
        """Whether it is a Clip around zero, or a fixed factor after one. ReLU6 clips features instead."""
        if node.op_type in ("Mul", "Div"):
            before = self._contents.uses.producer_node(node.input[0])
            is_fixed = node.input[1] not in self._data and self.traced.values[node.input[1]].shape == ()
            return is_fixed and before is not None and self._limits_actions(before)
        if node.op_type != "Clip":
            return False
        least = self.traced.values[node.input[1]].constant if any(node.input[1:2]) else None
        return bool(walking.attribute(node, "min", 0 if least is None else least) < 0)

    def _before_units(self, node: NodeProto) -> str:
        """`y`, if `node` makes `y * spread + mean` with fixed numbers: a regressor's way to real units."""
        product = self._contents.uses.producer_node(node.input[0]) if node.op_type == "Add" else None
        if product is None or product.op_type != "Mul":
            return ""
        fixed = {tensor.initializer for tensor in self._contents.tensors if tensor.kind != "weight"}
        return product.input[0] if fixed.issuperset((node.input[1], product.input[1])) else ""

    def _is_layer(self, node: NodeProto) -> bool:
        if node.op_type not in _LAYERS or node.input[0] not in self._data:
            return False
        return input_at(node, _LAYERS[node.op_type][1]) not in self._data

    def _layer(self, node: NodeProto, tail: list[NodeProto], affine: list[NodeProto]) -> Layer | None:
        if walking.attribute(node, "transA", 0) or walking.attribute(node, "group", 1) != 1:
            return None
        (op, slot), features = _LAYERS[node.op_type], [node.input[0]]
        if node.op_type in QUANTIZED and node.op_type != "DynamicQuantizeMatMul":
            slots, maker = (
                QUANTIZED[node.op_type].operands[0],
                self._contents.uses.producer_node(node.input[0]),
            )
            if maker is not None and maker.op_type in ROUNDING:
                features = [maker.input[0]]
            elif slots.scale is None:
                return None
            else:
                features = [input_at(node, at) for at in slots]
        # Only a convolution's matrix tells more than the features' own shape does.
        matrix = "" if coefficients.is_linear(node) or (node.op_type != op != "Conv") else node.input[slot]
        return Layer(node, features, matrix, op, tail, affine)

    def _is_integer_product(self, name: str) -> bool:
        """Whether a value is a product of integer codes, on its way through the scales back to floats."""
        uses = self._contents.uses
        while uses.maker(name) in ("Mul", "Add", "Cast"):
            name = uses.producer[name].inputs[0]
        return uses.maker(name) in ("MatMulInteger", "ConvInteger")

    def _behind_probabilities(self, name: str) -> tuple[str, list[NodeProto]]:
        """For probabilities in any spelling: the scores behind them, and plain nodes for the same."""
        found, logarithmic = self.probabilities(name)
        if found is None:
            return "", []
        values, axis = self.traced.values, -1 if found.axis is None else found.axis
        scores = next((key for key, value in values.items() if value is found.logits), "")
        scores = scores or self._only_layer_before(name)
        shapes = [values[key].shape for key in (name, scores) if key]
        if not scores or shapes[0] is None or shapes[1] is None or len(shapes[0]) != len(shapes[1]):
            return "", []
        sizes = enumerate(zip(shapes[0], shapes[1], strict=True))
        if any(a != b and int in (type(a), type(b)) for at, (a, b) in sizes if at != axis % len(shapes[0])):
            return "", []
        if found.kind == "Sigmoid":
            return scores, [helper.make_node(op, [], []) for op in ("Log", "Sigmoid")[not logarithmic :]]
        if found.kind == "Range":
            return "", []
        order = list(range(len(shapes[0])))
        order[axis], order[-1] = order[-1], order[axis]
        # Before opset 13, only a softmax over the last axis means what it says.
        swap = [helper.make_node("Transpose", [], [], perm=order)] if order != sorted(order) else []
        return scores, [
            *swap,
            helper.make_node("LogSoftmax" if logarithmic else "Softmax", [], [], axis=-1),
            *swap,
        ]

    def _only_layer_before(self, name: str) -> str:
        found, pending, seen = set[str](), [name], {name}
        while pending:
            if (node := self._contents.uses.producer_node(name := pending.pop())) is None:
                return ""  # An input reaches the probabilities with no layer between.
            if self._is_layer(node):
                found.add(name)
            elif node.op_type not in ("Shape", "Size"):
                pending += [each for each in walking.reads(node) if each in self._data and each not in seen]
                seen.update(pending)
        return found.pop() if len(found) == 1 else ""


def _squashes(tail: list[NodeProto]) -> bool:
    return any(node.op_type in _SQUASHING for node in tail)
