"""Opens a quantized layer where its product is a float, so that an adapter's can be added to it."""

from typing import Any, NamedTuple

from onnx import NodeProto, TensorProto, helper

from ortlab.analysis.quantization import Product, Quantization, attributes_of, input_at
from ortlab.autodiff.quantized_ops import QUANTIZED
from ortlab.base.errors import ModelError
from ortlab.graph import editing, walking
from ortlab.graph.index import GraphIndex
from ortlab.model.contents import Contents

_CONTRIB = "com.microsoft"


class Opened(NamedTuple):
    """`y` is `alpha * x @ weight`, perhaps with a bias. Nothing makes `result` yet, which the rest reads."""

    x: str
    y: str
    result: str
    alpha: float


class Opener:
    def __init__(self, editor: editing.Editor, contents: Contents) -> None:
        self._editor, self._contents = editor, contents
        self._producer = GraphIndex.of_model(editor.model).producer  # The editor's nodes, to be changed.

    def open(self, product: Product) -> Opened:
        node, last = (self._producer[each.output[0]].outer for each in (product.node, product.last))
        x, alpha, op = self._float_input(product.node), walking.attribute(node, "alpha", 1.0), node.op_type
        output = last.output[0]
        y = last.output[0] = self._editor.unused(f"{output}_frozen")
        if op == "QAttention":
            return Opened(x, y, self._attention(node, output), alpha)
        slots = QUANTIZED[op].result if op in QUANTIZED else None
        if slots is None or not input_at(node, slots[0]):
            return Opened(x, y, output, alpha)
        # Rounded before the sum, most of an adapter's small product would be lost.
        result = self._editor.unused(f"{output}_adapted")
        self._make("QuantizeLinear", [result, *node.input[slots[0] :]], [output])
        if op == "QGemm":  # Without a scale for it, the output is a float.
            del node.input[slots[0] :]
            return Opened(x, y, result, alpha)
        a, a_scale, a_zero, b, b_scale, b_zero = node.input[:6]
        node.op_type, node.input[:] = "MatMulInteger", [a, b, a_zero, b_zero]
        add = self._editor.add
        return Opened(
            x, add("Mul", add("Cast", y, to=TensorProto.FLOAT), add("Mul", a_scale, b_scale)), result, 1
        )

    def _float_input(self, node: NodeProto) -> str:
        op, x = node.op_type, node.input[0]
        if op not in QUANTIZED or op == "DynamicQuantizeMatMul":
            return str(x)
        if (maker := self._producer.get(x)) and maker.op == "DynamicQuantizeLinear":
            return str(maker.outer.input[0])
        slots = QUANTIZED[op].operands[0]
        scale = input_at(node, slots.scale)
        if op == "MatMulInteger":
            rescaled = Quantization(self._contents.without_weights, self._contents.uses).rescaled(node)
            scale = rescaled.scales[0] if rescaled else ""
        return self._editor.add("DequantizeLinear", *filter(None, (x, scale, input_at(node, slots.zero))))

    def _attention(self, node: NodeProto, output: str) -> str:
        """QAttention becomes an integer product and a MultiHeadAttention. Returns what lies between."""
        editor, form = self._editor, attributes_of(node)
        x, weight, bias, x_scale, w_scale, mask, x_zero, w_zero = (input_at(node, slot) for slot in range(8))
        node.op_type = "MatMulIntegerToFloat"
        node.input[:] = [x, weight, x_scale, w_scale, x_zero, w_zero, bias]
        del node.attribute[:], node.output[1:]
        packed, *parts = (editor.unused(f"{output}_{part}") for part in ("qkv", "q", "k", "v"))
        opset = walking.opsets(editor.model).get("", 0)
        self._make("Split", [packed], parts, axis=2, **({"num_outputs": 3} if opset >= 18 else {}))
        kind = self._contents.types.get(mask)
        if kind is not None and kind.shape is not None and len(kind.shape) == 1:
            # Lengths, which older runtimes' MultiHeadAttention misreads.
            if opset < 11:
                raise ModelError(f"An adapter for the node '{walking.label(node)}' needs opset 11 or later.")
            ones = editor.add(
                "ConstantOfShape",
                editor.add("Gather", editor.add("Shape", x), editor.integers([1])),
                value=helper.make_tensor("", TensorProto.INT32, [1], [1]),
            )
            last = editor.add("Squeeze", editor.integers([0]))
            seen = editor.add(
                "Greater", editor.add("CumSum", ones, last), editor.add("Unsqueeze", mask, axes=[1])
            )
            mask = editor.add("Cast", editor.add("Not", seen), to=TensorProto.INT32)
        self._make(
            "MultiHeadAttention", [*parts, "", mask] if mask else parts, [output], domain=_CONTRIB, **form
        )
        return packed

    def _make(self, op: str, inputs: list[str], outputs: list[str], **attributes: Any) -> None:
        name = self._editor.unused("/".join(["", *self._editor.scope.split("."), op]))
        self._editor.nodes.append(helper.make_node(op, inputs, outputs, name, **attributes))
