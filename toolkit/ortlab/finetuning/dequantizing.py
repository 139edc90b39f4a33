"""Rewrites a quantized graph as the float graph that it stands for."""

from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper

from ortlab.analysis.quantization import Encoding, Quantization, attributes_of, float_name, input_at
from ortlab.autodiff import quantized_ops
from ortlab.autodiff.quantized_ops import QUANTIZED
from ortlab.base.errors import ModelError, listing, warn
from ortlab.finetuning.adapters import BESIDE
from ortlab.graph import editing, walking
from ortlab.graph.external import External
from ortlab.graph.index import GraphIndex
from ortlab.graph.reading import Opened
from ortlab.graph.signature import FLOATS, Array
from ortlab.model.quantized import decoded, reader

_RANGES = {"int4": (-8, 7), "uint4": (0, 15), "int2": (-2, 1), "uint2": (0, 3)}
_BOUNDED = ("Relu", "Clip", "Sigmoid", "Softmax", "Tanh", "HardSigmoid")
_FAR = float("inf")
_INDEXING = ("Shape", "Size", "ArgMax", "ArgMin")


def dequantized(opened: Opened) -> Opened:
    """Weights are decoded, and activations are no longer rounded."""
    skeleton = opened.skeleton
    for owner in walking.owners(skeleton):
        for node in owner.node if owner is not skeleton.graph else ():
            if node.op_type in quantized_ops.ALL:
                raise _refusal(node, "it lies in a branch, a loop or a function")
    if not any(node.op_type in quantized_ops.ALL for node in skeleton.graph.node):
        return opened
    return _Rewriter(opened).rewritten()


def _refusal(node: NodeProto, reason: str) -> ModelError:
    return ModelError(
        f"The node '{walking.label(node)}' ({node.op_type}) cannot be dequantized, because {reason}. "
        "Open the file without dequantize=True."
    )


def _folded_range(low: float, high: float, step: float, named: bool) -> tuple[float | None, float | None]:
    """The limits of the Relu or Clip that a range of codes may stand for. `named` says that there was a Clip.

    People choose round limits, and calibration finds arbitrary ones. The zero point shifts both ends by up to
    half a step, but leaves their distance. A limit that is kept by mistake is still the quantized file's own.
    """
    if named or _is_rounded(high - low, 3, 1e-6 * (high - low)):
        return _rounded(low, step / 2), _rounded(high, step / 2)
    if low == 0:
        return 0.0, None
    reached = [_is_rounded(end, 1, step / 2) for end in (low, high)]
    if not any(reached):
        return None, None
    return _rounded(low, step / 2) if reached[0] else -_FAR, _rounded(high, step / 2) if reached[1] else _FAR


def _is_rounded(x: float, digits: int, tolerance: float) -> bool:
    return abs(float(f"{x:.{digits}g}") - x) <= 1.02 * tolerance


def _rounded(x: float, tolerance: float) -> float:
    return next((float(f"{x:.{digits}g}") for digits in (1, 2) if _is_rounded(x, digits, tolerance)), x)


class _Rewriter:
    """A value that held codes keeps its name, and holds the real numbers that they stood for."""

    def __init__(self, opened: Opened) -> None:
        self._opened, self._floats = opened, dict(opened.tensors)
        self._source = Quantization(opened.skeleton, GraphIndex.of_model(opened.skeleton))
        self._read = reader(self._source, self._float, opened.unread)
        self._editor = editing.Editor(opened.skeleton)
        self._outputs = {entry.name for entry in opened.skeleton.graph.output}
        self._real: dict[str, tuple[str, str]] = {}  # With the scale and zero point that the codes had.
        self._same: dict[str, str] = {}
        self._decoded: dict[Encoding, str] = {}
        self._made_by: dict[str, str] = {}
        self._dropped: set[str] = set()
        self._doubtful: list[str] = []  # Nodes whose range is dropped, though it may have been a Clip's.
        # Adapters have learned with the ranges in place, and may rely on them.
        self._tuned = any(e.key == BESIDE for node in opened.skeleton.graph.node for e in node.metadata_props)
        # Tables whose rows are picked first, and decoded afterwards.
        self._tables = {
            encoding.codes: encoding
            for node in opened.skeleton.graph.node
            if node.op_type == "DequantizeLinear"
            for _, encoding in self._source.encodings(node)
            if encoding.codes != node.input[0]
        }

    def rewritten(self) -> Opened:
        for node in self._opened.skeleton.graph.node:
            if self._dropped.isdisjoint(node.output):
                self._rewrite(node)
        if self._doubtful:
            warn(
                f"The file does not say whether a Clip followed {listing(self._doubtful, 3)}. The limits of "
                "the range there are not round, so they were taken for calibration and dropped. If the "
                "float model clips there, open the file without dequantize=True."
            )
        graph = self._editor.graph
        del graph.node[:], graph.value_info[:]
        model = self._editor.finish()
        editing.redirect(graph, self._same)
        for entry in graph.output:
            if entry.name in self._real:
                entry.type.tensor_type.elem_type = TensorProto.FLOAT
        needed = editing.needed_for(graph, self._outputs)
        known = {*self._source.stored, *(name for node in graph.node for name in node.output)}
        editing.remove(graph, known - needed - {""})
        # Only now are the float model's names free: the codes or a DequantizeLinear may have had them.
        wanted = {float_name(encoding.codes): name for encoding, name in self._decoded.items()}
        names = {old: new for new, old in wanted.items() if new not in needed}
        editing.redirect(graph, names)
        for entry in (*graph.initializer, *graph.input):
            entry.name = names.get(entry.name, entry.name)
        return self._opened._replace(
            # Protobuf frees the codes only with the whole message.
            skeleton=ModelProto.FromString(model.SerializeToString()),
            tensors={names.get(name, name): array for name, array in self._floats.items() if name in needed},
            unread={name: each for name, each in self._opened.unread.items() if name in needed},
        )

    def _rewrite(self, node: NodeProto) -> None:
        op, stored = node.op_type, dict(self._source.encodings(node))
        if op in quantized_ops.ROUNDING:
            fixed = op == "QuantizeLinear"
            scale, zero = (node.input[1], input_at(node, 2)) if fixed else ("", "")
            self._saturate(node, node.input[0], node.output[0], scale, zero)
        elif op == "DequantizeLinear" and node.input[0] in self._real:
            self._alias(node.output[0], node.input[0])
        elif op == "DequantizeLinear" and stored:
            self._alias(node.output[0], self._weight(stored[0]))
        elif op in quantized_ops.BLOCKWISE:
            if not stored:
                raise _refusal(node, "its weight is computed at run time")
            (weight,) = map(self._weight, stored.values())
            if op == "MatMulNBits":
                self._layer(node, "MatMul", [node.input[0], weight], {}, input_at(node, 5), node.output[0])
            else:
                form = {"axis": walking.attribute(node, "gather_axis", 0)}
                self._layer(node, "Gather", [weight, node.input[1]], form, "", node.output[0])
        elif op in QUANTIZED:
            self._float_form(node, stored)
        else:
            self._keep(node)

    def _keep(self, node: NodeProto) -> None:
        """Operators that only move or compare codes do the same to real numbers."""
        copy = NodeProto.FromString(node.SerializeToString())
        if node.input and (table := self._tables.get(node.input[0])) and node.op_type not in _INDEXING:
            copy.input[0] = self._weight(table)
            self._real[copy.input[0]] = table.scales[0], table.zero
        units = next((self._real[name] for name in copy.input if name in self._real), None)
        if units and node.op_type not in _INDEXING:
            if node.op_type == "Cast":
                raise _refusal(node, "it reads the integer codes themselves")
            for slot, name in enumerate(copy.input):  # Such as the value that Pad fills in.
                tensor = self._source.stored.get(name)
                if tensor is not None and tensor.data_type in (TensorProto.INT8, TensorProto.UINT8):
                    copy.input[slot] = self._weight(Encoding(name, units[:1], units[1]))
            self._real.update(dict.fromkeys(node.output[: None if node.op_type == "Split" else 1], units))
        self._append(copy)

    def _float_form(self, node: NodeProto, stored: dict[int, Encoding]) -> None:
        op, form, output = node.op_type, attributes_of(node), node.output[0]
        kind = QUANTIZED[op]
        if form.pop("channels_last", 0) or form.keys() - set(kind.attributes.split()):
            raise _refusal(node, "no float operator has its attributes")
        form.pop("opset", None)
        bias = input_at(node, kind.float_bias)
        if op.endswith("Integer"):
            if (rescaled := self._source.rescaled(node)) is None:
                raise _refusal(node, "no Cast and Mul by its two scales follow it")
            if rescaled.bias and not (bias := self._source.unrounded_bias(rescaled.bias)):
                raise _refusal(node, "the integers that are added to it come from no float bias")
            self._dropped.update(each.output[0] for each in rescaled.nodes)
            output = rescaled.nodes[-1].output[0]
        inputs = []
        for slots in quantized_ops.operands(op, len(node.input)):
            name = input_at(node, slots.codes)
            if slots.codes in stored:
                name = self._weight(stored[slots.codes], swapped=kind.float_op == "LSTM")
            elif name and name not in self._real and slots != quantized_ops.Slots(slots.codes):
                if slots.scale is None:
                    raise _refusal(node, f"its input '{name}' has no scale")
                units = filter(None, (node.input[slots.scale], input_at(node, slots.zero)))
                name = self._editor.add("DequantizeLinear", name, *units)
            inputs.append(name)
        if bias and kind.float_op == "Conv":
            inputs, bias = [*inputs, bias], ""
        if kind.integer_bias is not None and input_at(node, kind.integer_bias):
            if kind.integer_bias not in stored:
                raise _refusal(node, "its bias is computed at run time")
            inputs.append(self._weight(stored[kind.integer_bias]))
            form |= {"beta": form["alpha"]} if "alpha" in form else {}
        scale, zero = (input_at(node, slot) for slot in kind.result or (None, None))
        result = self._editor.unused(f"{output}_float") if scale else output
        self._layer(node, kind.float_op, inputs, form, bias, result)
        if scale:
            self._saturate(node, result, output, scale, zero)

    def _layer(
        self, node: NodeProto, op: str, inputs: list[str], form: dict[str, Any], bias: str, output: str
    ) -> None:
        domain, _, op = op.rpartition("::")
        while not inputs[-1]:
            inputs.pop()
        first = self._editor.unused(f"{output}_unbiased") if bias else output
        self._append(
            helper.make_node(op, inputs, [first, *node.output[1:]], node.name, domain=domain, **form)
        )
        if bias:
            self._append(
                helper.make_node("Add", [first, bias], [output], self._editor.unused(f"{node.name}_bias"))
            )

    def _saturate(self, node: NodeProto, value: str, output: str, scale: str, zero: str) -> None:
        """Quantizers drop a Relu or a Clip where the range of the codes does its work. It comes back."""
        self._real[output] = scale, zero
        low, high = self._bounds(node, value, output, scale, zero)
        if low is None:
            self._alias(output, value)
            return
        name = self._editor.unused(f"{node.name or output}_range")
        if high is None:
            self._append(helper.make_node("Relu", [value], [output], name))
        elif walking.opsets(self._opened.skeleton).get("", 0) < 11:
            self._append(helper.make_node("Clip", [value], [output], name, min=low, max=high))
        else:
            dtype = helper.tensor_dtype_to_np_dtype(self._source.stored[scale].data_type)
            ends = [
                self._store(f"{name}_{end}", np.asarray(x, dtype)) for end, x in (("min", low), ("max", high))
            ]
            self._append(helper.make_node("Clip", [value, *ends], [output], name))

    def _bounds(
        self, node: NodeProto, value: str, output: str, scale: str, zero: str
    ) -> tuple[float | None, float | None]:
        """A range that calibration merely observed is no part of the float model."""
        known = self._source.stored
        source = self._same.get(value, value)
        if scale not in known or (zero and zero not in known) or source in known:
            return None, None
        step, offset = self._read(scale), self._read(zero) if zero else np.zeros((), np.uint8)
        if step.size != 1 or "float" in offset.dtype.name or self._made_by.get(source) in _BOUNDED:
            return None, None
        ends = _RANGES.get(offset.dtype.name) or (np.iinfo(offset.dtype).min, np.iinfo(offset.dtype).max)
        low, high = ((int(end) - int(offset.item())) * float(step.item()) for end in ends)
        if self._tuned:
            return low, high
        maker = node if node.op_type in QUANTIZED else self._source.producer(value)
        if maker is None:  # No quantizer drops the node that reads an input.
            return None, None
        # Before a QuantizeLinear, the value took over the name of the dropped node's output. A quantized
        # operator keeps its own output's name, which therefore tells nothing.
        name = "" if maker is node else value
        if maker.name and name.startswith((f"{maker.name}_output_", f"{maker.name}:")):
            return (0.0, None) if low == 0 else (None, None)
        last = (name or output).rpartition("/")[2].lower()
        kept = _folded_range(low, high, float(step.item()), "clip" in last)
        if kept[1] is None and "relu" not in last:
            self._doubtful.append(walking.label(maker))
        return kept

    def _alias(self, name: str, value: str) -> None:
        value = self._same.get(value, value)
        if name in self._outputs:
            self._append(helper.make_node("Identity", [value], [name]))
        else:
            self._same[name] = value

    def _append(self, node: NodeProto) -> None:
        self._editor.nodes.append(node)
        self._made_by.update(dict.fromkeys(node.output, node.op_type))

    def _weight(self, encoding: Encoding, swapped: bool = False) -> str:
        """The quantized LSTM keeps its matrices with the last two axes `swapped`."""
        if encoding not in self._decoded:
            array = decoded(encoding, self._read)
            array = np.ascontiguousarray(array.swapaxes(-1, -2)) if swapped else array
            scale = self._source.stored.get(encoding.scales[0])
            dtype = scale.data_type if scale and scale.data_type in FLOATS else TensorProto.FLOAT
            array = array.astype(helper.tensor_dtype_to_np_dtype(dtype), copy=False)
            self._decoded[encoding] = self._store(f"{encoding.codes}_float", array)
        return self._decoded[encoding]

    def _store(self, name: str, array: Array) -> str:
        name = self._editor.declare(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        self._floats[name] = array
        return name

    def _float(self, name: str) -> Array | None:
        stored = self._floats.get(name)
        return stored.read() if isinstance(stored, External) else stored
