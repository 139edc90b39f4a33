"""Finds the weights that a graph stores as integers, and the layers that multiply by them."""

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from onnx import ModelProto, NodeProto, TensorProto, helper

from ortlab.analysis import naming
from ortlab.autodiff import quantized_ops
from ortlab.autodiff.quantized_ops import BLOCKWISE, QUANTIZED
from ortlab.graph import walking
from ortlab.graph.index import GraphIndex, Use
from ortlab.graph.signature import FLOATS

# What ONNX Runtime's quantizers and onnxruntime-genai add to a weight's name.
_SUFFIX = re.compile(r"(_Transposed)?(_quantized|(_DQ)?_Q\d(G\d+)?)$")
_MOVES = ("Gather", "Transpose", "Reshape", "Identity")
_KEEP_CODES = ("MaxPool", "Flatten", "Squeeze", "Unsqueeze", "Resize", "Pad", "Slice", "Split", "Relu")
_UNSCALED = ("MatMulInteger", "ConvInteger")
_LAYOUT_ATTRIBUTES = frozenset("K N accuracy_level bits block_size gather_axis quantize_axis".split())


class Encoding(NamedTuple):
    """How stored `codes` become real numbers. The other strings name tensors too, or are empty.

    The scales run along `axis`, one for each `block` of entries if that is not 0. With `bits`, several
    codes share a byte. `matrix` is MatMulNBits' (K, N). `unknown` names an attribute that may change the
    layout, with which the codes cannot be decoded.
    """

    codes: str
    scales: tuple[str, ...]
    zero: str = ""
    axis: int = -1
    block: int = 0
    bits: int = 0
    matrix: tuple[int, int] | None = None
    groups: str = ""
    unknown: str = ""


class Rescaled(NamedTuple):
    """The nodes that turn an integer product into floats, and the scale of each of its operands.

    `bias` is what the first of them adds while all is still integers, if any.
    """

    nodes: list[NodeProto]
    scales: tuple[str, str]
    bias: str


class Product(NamedTuple):
    """A `node` that multiplies its first input by a quantized matrix. `last` gives the float result."""

    node: NodeProto
    last: NodeProto
    outputs_first: bool


class Weight(NamedTuple):
    name: str
    shape: tuple[int, ...]
    encoding: Encoding
    products: list[Product]


def attributes_of(node: NodeProto) -> dict[str, Any]:
    return {entry.name: helper.get_attribute_value(entry) for entry in node.attribute}


def input_at(node: NodeProto, slot: int | None) -> str:
    return node.input[slot] if slot is not None and slot < len(node.input) else ""


def float_name(codes: str) -> str:
    """What the weight was called before it was quantized."""
    return re.sub(r"\.qweight$", ".weight", _SUFFIX.sub("", codes))


def is_scale(use: Use, uses: GraphIndex) -> bool:
    """Whether a quantized operator reads this input as a scale or a zero point."""
    op, slot = use.node.op, use.slot
    if op in BLOCKWISE:
        return slot in BLOCKWISE[op][1:]
    if op in QUANTIZED:
        found = quantized_ops.operands(op, len(use.node.inputs))
        return slot in (*(QUANTIZED[op].result or ()), *(at for each in found for at in each[1:]))
    if op == "Mul":
        other = uses.other_operand(use)
        return uses.maker(other) == "DynamicQuantizeLinear" or _is_cast_product(other, uses)
    return op in ("QuantizeLinear", "DequantizeLinear") and slot > 0


def is_layer_output(name: str, uses: GraphIndex) -> bool:
    """Whether a value is the float result of a layer that multiplies integers."""
    if uses.maker(name) == "Mul":
        return any(_is_cast_product(each, uses) for each in uses.producer[name].inputs)
    return uses.maker(name) in ("MatMulNBits", "DynamicQuantizeMatMul", "MatMulIntegerToFloat")


def _is_cast_product(name: str, uses: GraphIndex) -> bool:
    if uses.maker(name) != "Cast":
        return False
    integers = uses.producer[name].inputs[0]
    terms = uses.producer[integers].inputs if uses.maker(integers) == "Add" else [integers]
    return any(uses.maker(each) in _UNSCALED for each in terms)


class Quantization:
    """The quantized parts of a model's top graph."""

    def __init__(self, skeleton: ModelProto, uses: GraphIndex) -> None:
        self._graph, self._uses = skeleton.graph, uses
        self.producer = uses.producer_node
        self.stored: dict[str, TensorProto] = {tensor.name: tensor for tensor in self._graph.initializer}
        for node in self._graph.node:
            if node.op_type == "Constant" and node.attribute and node.attribute[0].HasField("t"):
                self.stored[node.output[0]] = node.attribute[0].t

    def weights(self) -> list[Weight]:
        """In order of use, and named as they would be in the float model."""
        found: dict[str, Weight] = {}
        stand_ins = [node for node in self._uses.nodes if node.op == "Add"]
        for node in self._graph.node:
            for slot, encoding in self.encodings(node):
                if encoding.codes not in self.stored or math.prod(shape := self.shape(encoding)) < 2:
                    continue
                name, products = float_name(encoding.codes), list(self._products(node, slot, shape))
                weight = found.setdefault(encoding.codes, Weight(name, shape, encoding, []))
                weight.products.extend(products)
                stand_ins += self._as_float_layers(node, slot, encoding, products)
        taken = {name for name, tensor in self.stored.items() if tensor.data_type in FLOATS}
        wanted = [weight.name for weight in found.values()]
        readable = naming.readable_names(wanted, [*taken, *wanted], GraphIndex(stand_ins, ()))
        named = []
        for codes, weight in found.items():
            name = readable.get(weight.name, weight.name)
            named.append(weight._replace(name=codes if name in taken else name))
            taken.add(name)
        return named

    def encodings(self, node: NodeProto) -> Iterator[tuple[int, Encoding]]:
        """Each input of `node` that is a stored tensor of codes, by its slot."""
        op = node.op_type
        if op not in quantized_ops.ALL or op in quantized_ops.ROUNDING or len(node.input) < 2:
            return
        form = attributes_of(node)
        if op == "DequantizeLinear":
            axis, block = form.get("axis", 1), form.get("block_size", 0)
            codes = self._behind(node.input[0]) if self._is_single(node.input[1]) else node.input[0]
            candidates = [(0, Encoding(codes, (node.input[1],), input_at(node, 2), axis, block))]
        elif op in BLOCKWISE:
            candidates = [(BLOCKWISE[op].codes, self._blockwise(node, form))]
        else:
            candidates = list(self._operands(node, form))
        for slot, encoding in candidates:
            if all(map(self.is_stored, filter(None, (encoding.codes, *encoding.scales, encoding.zero)))):
                yield slot, encoding

    def is_stored(self, name: str) -> bool:
        """onnxruntime-genai reads the output layer's codes as the embedding table, through a Reshape."""
        maker = self.producer(name)
        reshaped = maker is not None and maker.op_type == "Reshape"
        return name in self.stored or (reshaped and all(each in self.stored for each in maker.input))  # type: ignore[union-attr]

    def shape(self, encoding: Encoding) -> tuple[int, ...]:
        """Of the real tensor."""
        dims = tuple(self.stored[encoding.codes].dims)
        return encoding.matrix or ((*dims[:-1], dims[-1] * 8 // encoding.bits) if encoding.bits else dims)

    def rescaled(self, node: NodeProto) -> Rescaled | None:
        """For MatMulInteger and ConvInteger: perhaps a bias follows, then a Cast, then the two scales."""
        nodes, factors, bias = list[NodeProto](), list[str](), ""
        readers = self._uses.consumer_nodes(node.output[0])
        if [each.op_type for each in readers] == ["Add"]:
            nodes, bias = readers, next(name for name in readers[0].input if name != node.output[0])
        head = len(nodes)
        while len(factors) < 2:
            value = (nodes or [node])[-1].output[0]
            readers = self._uses.consumer_nodes(value)
            if len(readers) != 1 or readers[0].op_type != ("Mul" if nodes[head:] else "Cast"):
                return None
            nodes.append(readers[0])
            for name in readers[0].input:
                maker = self.producer(name)
                if name != value:
                    factors += maker.input if maker is not None and maker.op_type == "Mul" else [name]
        if len(factors) != 2:
            return None
        x, weight = node.input[:2]

        def fit(scales: list[str]) -> tuple[bool, ...]:
            first, second = scales
            known = first == self._scale_of(x) or second == self._scale_of(weight)
            named = second.startswith(float_name(weight))
            return known, second in self.stored, self._is_single(first), named

        first, second = max(factors, factors[::-1], key=fit)
        return Rescaled(nodes, (first, second), bias)

    def rescaling(self) -> set[str]:
        """The values that are made between each integer product and its float result, with that result."""
        found = (self.rescaled(node) for node in self._graph.node if node.op_type in _UNSCALED)
        return {node.output[0] for each in found if each for node in each.nodes}

    def unrounded_bias(self, integers: str) -> str:
        """The stored floats that the graph divides by the scales and rounds to these integers, or nothing."""
        while (node := self.producer(integers)) is not None:
            if node.op_type == "Div":
                return str(node.input[0]) if node.input[0] in self.stored else ""
            if node.op_type not in ("Reshape", "Cast", "Floor", "Round", "Add"):
                break
            integers = node.input[0]
        return ""

    def units(self, codes: str) -> tuple[str, str] | None:
        """The scale and the zero point of a computed value, if it holds codes."""
        while (node := self.producer(codes)) is not None:
            if node.op_type == "QuantizeLinear":
                return node.input[1], input_at(node, 2)
            if node.op_type in QUANTIZED:
                scale, zero = (
                    input_at(node, slot) for slot in QUANTIZED[node.op_type].result or (None, None)
                )
                return (scale, zero) if scale else None
            if node.op_type not in (*_MOVES, *_KEEP_CODES):
                break
            codes = node.input[0]
        return None

    def _scale_of(self, codes: str) -> str:
        maker = self.producer(codes)
        if maker is None or maker.op_type not in quantized_ops.ROUNDING:
            return ""
        return str(maker.input[1] if maker.op_type == "QuantizeLinear" else maker.output[1])

    def _operands(self, node: NodeProto, form: dict[str, Any]) -> Iterator[tuple[int, Encoding]]:
        op = node.op_type
        found = quantized_ops.operands(op, len(node.input))
        scales = [input_at(node, slots.scale) for slots in found]
        if op.endswith("Integer") and (rescaled := self.rescaled(node)):
            scales = list(rescaled.scales)
        for slots, scale in zip(found, scales, strict=True):
            if scale and (codes := input_at(node, slots.codes)):
                axis = quantized_ops.channel_axis(op, slots, form)
                yield slots.codes, Encoding(codes, (scale,), input_at(node, slots.zero), axis)
        if (slot := QUANTIZED[op].integer_bias) is not None and input_at(node, slot):
            yield slot, Encoding(node.input[slot], tuple(scales))

    def _blockwise(self, node: NodeProto, form: dict[str, Any]) -> Encoding:
        codes, scale, zero = (input_at(node, slot) for slot in BLOCKWISE[node.op_type])
        block, bits = form.get("block_size", 128), form.get("bits", 4)
        unknown = min((name for name in form.keys() - _LAYOUT_ATTRIBUTES if form[name]), default="")
        if node.op_type == "MatMulNBits":
            matrix = form.get("K", 0), form.get("N", 0)
            return Encoding(codes, (scale,), zero, -1, block, bits, matrix, input_at(node, 4), unknown)
        source = self.stored.get(self._behind(codes))
        packed = source is not None and source.data_type == TensorProto.UINT8
        axis = form.get("quantize_axis", 1)
        return Encoding(codes, (scale,), zero, axis, block, bits if packed else 0, unknown=unknown)

    def _behind(self, name: str) -> str:
        while name not in self.stored and (node := self.producer(name)) and node.op_type in _MOVES:
            name = node.input[0]
        return name

    def _is_single(self, name: str) -> bool:
        return name in self.stored and math.prod(self.stored[name].dims) == 1

    def _products(self, node: NodeProto, slot: int, shape: tuple[int, ...]) -> Iterator[Product]:
        op = node.op_type
        if len(shape) != 2:
            return
        if op == "DequantizeLinear":
            if node.input[0] in self.stored:
                yield from self._float_products(node.output[0], False)
        elif op == "MatMulInteger":
            if slot == 1 and (rescaled := self.rescaled(node)):
                yield Product(node, rescaled.nodes[-1], False)
        elif op == "MatMulNBits" or (op == "QAttention" and not input_at(node, 8)):
            yield Product(node, node, False)
        elif op in QUANTIZED and QUANTIZED[op].float_op in ("MatMul", "Gemm"):
            second = slot == QUANTIZED[op].operands[1].codes
            if second and not walking.attribute(node, "transA", 0):
                yield Product(node, node, bool(walking.attribute(node, "transB", 0)))

    def _float_products(self, weight: str, flipped: bool) -> Iterator[Product]:
        for reader in self._uses.consumer_nodes(weight):
            if reader.op_type == "Transpose":
                swaps = walking.attribute(reader, "perm", [1, 0]) == [1, 0]
                yield from self._float_products(reader.output[0], flipped != swaps)
            elif (
                reader.op_type in ("MatMul", "Gemm")
                and reader.input[1] == weight
                and not walking.attribute(reader, "transA", 0)
            ):
                yield Product(reader, reader, flipped != bool(walking.attribute(reader, "transB", 0)))

    def _as_float_layers(
        self, node: NodeProto, slot: int, encoding: Encoding, products: list[Product]
    ) -> list[walking.FlatNode]:
        """Nodes that read the weight as the float model did, for `naming` to go by."""
        name = float_name(encoding.codes)
        if products:
            product = products[0]
            op = "Gemm" if "Gemm" in product.node.op_type else "MatMul"
            return [walking.FlatNode(op, ["", name], list(product.last.output), product.node)]
        if node.op_type == "DequantizeLinear":
            return [
                use.node._replace(inputs=[name if at == use.slot else "" for at in range(use.slot + 1)])
                for use in self._uses.of(node.output[0])
            ]
        if node.op_type not in QUANTIZED:
            return [walking.FlatNode("Gather", [name], list(node.output), node)]
        slots = [each.codes for each in quantized_ops.operands(node.op_type, len(node.input))]
        before = slots.index(slot) if slot in slots else len(slots)  # A bias follows the operands.
        op = QUANTIZED[node.op_type].float_op.rpartition(":")[2]
        return [walking.FlatNode(op, [""] * before + [name], list(node.output), node)]
