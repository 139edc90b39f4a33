"""Tells weights from buffers and constants, and finds those that were written twice. ONNX records neither.

The use decides where it can: what a convolution multiplies by is a weight. Operands of plain
arithmetic are judged by their values, their names and their place in the graph.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from onnx import ModelProto

from ortlab.analysis import fixed_tensors, quantization
from ortlab.analysis.kinds import LAYER_SLOTS, STATISTICS, Kind, fused_slot_name, is_rotary_table, slot_name
from ortlab.autodiff.quantized_ops import BLOCKWISE, QUANTIZED
from ortlab.graph.external import External, glance
from ortlab.graph.index import GraphIndex, Use
from ortlab.graph.signature import Array
from ortlab.graph.walking import FlatNode

_ARITHMETIC = frozenset({"Add", "Sub", "Mul", "Div", "Sum"})
# Inputs that say how an operator works, not what it works on.
_SETTINGS = frozenset(
    "Resize Upsample Pad Clip Pow Dropout CastLike OneHot NonMaxSuppression RotaryEmbedding STFT "
    "QuantizeLinear DequantizeLinear QLinearConv QLinearMatMul MatMulNBits RoiAlign "
    "SoftmaxCrossEntropyLoss NegativeLogLikelihoodLoss".split()
)
_NEVER_LEARNING = frozenset("Range Less LessOrEqual Greater GreaterOrEqual Equal DequantizeLinear".split())
_LEARNED_NAME = re.compile(
    r"(^|[._/])(weights?|bias(es)?|kernel|gamma|beta|intercepts?|coefficients?|logit_scale|"
    r"layer_scale|cls_token)\d*$",
    re.IGNORECASE,
)
_FIXED_NAME = re.compile(r"(^|[._/])(mask|mean|std|stddev|var|inv_freq|(cos|sin)_cached?|window)$")
_RESHAPING = ("Transpose", "Reshape", "Unsqueeze", "Squeeze", "Flatten", "Cast", "Identity")
_MASKING = -1e4
_BAND = 1024  # The side of a tile in which two matrices are compared.
_FOLDED_NORM = re.compile(r"batch_?norm|(^|[._/])bn\d*[._/]", re.IGNORECASE)
_FITTED_BY_TARGET = re.compile(r"(coef|coefficients?|intercepts?)_?\d*")  # skl2onnx's names.
_INTEGER_LAYERS = frozenset(
    {op for op, form in QUANTIZED.items() if form.float_op in LAYER_SLOTS}
    | {*BLOCKWISE, "Attention", "QAttention", "EmbedLayerNormalization", "QEmbedLayerNormalization"}
)


class Verdict(NamedTuple):
    kind: Kind
    reason: str = ""


_WEIGHT = Verdict("weight")


def classify(
    model: ModelProto, tensors: Mapping[str, Array | External], uses: GraphIndex
) -> dict[str, Verdict]:
    judge = _Judge(model, tensors, uses)
    return {name: judge.verdict(name, glance(stored)) for name, stored in tensors.items()}


class _Judge:
    def __init__(self, model: ModelProto, tensors: Mapping[str, Array | External], uses: GraphIndex) -> None:
        self.uses = uses
        self.initializers = {tensor.name for tensor in model.graph.initializer}
        self.layers_use_initializers = any(
            slot_name(use) and not use.node.op.startswith("Gather")
            for name in self.initializers
            for use in uses.of(name)
        )
        self.by_scikit_learn = model.producer_name == "skl2onnx" and any(
            map(_FITTED_BY_TARGET.fullmatch, tensors)
        )
        self.filters = {name for name, stored in tensors.items() if self._is_filter(name, stored)}
        self.filtering = {id(use.node) for name in self.filters for use in uses.of(name)}
        self.after_a_layer, self.before_a_layer, self.standardized = set[str](), set[str](), set[str]()
        for node in uses.nodes:
            if self._is_layer(node) or not self.after_a_layer.isdisjoint(node.inputs):
                self.after_a_layer.update(filter(None, node.outputs))
            if node.op == "ReduceMean" or not self.standardized.isdisjoint(node.inputs):
                self.standardized.update(filter(None, node.outputs))
        for node in reversed(uses.nodes):
            if self._is_layer(node) or not self.before_a_layer.isdisjoint(node.outputs):
                self.before_a_layer.update(filter(None, node.inputs))

    def _is_layer(self, node: FlatNode) -> bool:
        """A Gather that picks columns of the input is none, and neither is a fixed filter."""
        if node.op.startswith("Gather") and node.inputs[:1] and node.inputs[0] in self.uses.from_inputs:
            return False
        return (node.op in LAYER_SLOTS or node.op in _INTEGER_LAYERS) and id(node) not in self.filtering

    def _is_filter(self, name: str, stored: Array | External) -> bool:
        uses = self.uses.of(name)
        ops = {use.node.op for use in uses if slot_name(use) == "weight"}
        if not uses or len(stored.shape) < 2 or not stored.size or not ops:
            return False
        if ops <= {"Conv", "ConvTranspose"} and np.prod(stored.shape[2:]) > 1:
            return fixed_tensors.is_filter_bank(glance(stored).reshape(-1, int(np.prod(stored.shape[2:]))))
        if not ops <= {"Conv", "MatMul", "Gemm", "Einsum"} or (matrix := glance(stored).squeeze()).ndim != 2:
            return False
        return fixed_tensors.is_filter_bank(matrix) or fixed_tensors.is_filter_bank(matrix.T)

    def verdict(self, name: str, array: Array) -> Verdict:
        uses = self.uses.of(name)
        if any(use.node.op == "BatchNormalization" and use.slot in STATISTICS for use in uses):
            return Verdict("buffer", "a running statistic of BatchNorm")
        reason = self._why_constant(name, array, uses)
        return Verdict("constant", reason) if reason else _WEIGHT

    def _why_constant(self, name: str, array: Array, uses: list[Use]) -> str:
        if uses and all(quantization.is_scale(use, self.uses) for use in uses):
            return "a quantization scale"
        if uses and all(_is_setting(use) or quantization.is_scale(use, self.uses) for use in uses):
            return "a setting of an operator"
        if not array.size:
            return "empty"
        first, layers = float(array.flat[0]), [use for use in uses if slot_name(use)]
        # A layer's weight may be large and unread. Its first values nearly always settle this.
        uniform = bool((array.flat[:64] == first).all() and (array == first).all())
        if not layers and float(array.min()) <= _MASKING:
            return "a mask"
        if fixed_tensors.is_triangular_mask(array) and not any(
            use.node.op in ("Gemm", "Conv") for use in layers
        ):
            return "a mask"
        if name in self.filters:
            return "a fixed filter, such as a Fourier basis"
        if fixed_tensors.is_sinusoid_table(array) or fixed_tensors.is_frequency_ladder(array):
            return "a table of position angles"
        if layers and not array.ndim and not first and all(slot_name(use) == "bias" for use in layers):
            return "a filler that the exporter added"
        if uniform and not first and layers and all(id(use.node) in self.filtering for use in uses):
            return "the zero bias of a fixed filter"
        if layers and all(map(self._weighs_softmax, uses)) and fixed_tensors.is_ramp(array):
            return "a fixed table for decoding"
        feeds_layer = any(not self.before_a_layer.isdisjoint(use.node.outputs) for use in uses)
        if self.by_scikit_learn and not _FITTED_BY_TARGET.fullmatch(name) and (feeds_layer or not layers):
            return "a statistic that scikit-learn computed, and did not train"
        if _LEARNED_NAME.search(name):
            return ""
        if _FIXED_NAME.search(name):
            return "named like a fixed table"
        in_node = name not in self.initializers and self.layers_use_initializers
        if layers:
            # Exporters fill the required inputs of a layer that has no scale or bias with 1 and 0.
            filler = (
                uniform and first in (0, 1) and (in_node or re.fullmatch(r"val_\d+|ones.*|zeros.*", name))
            )
            optional = all("Norm" in use.node.op or slot_name(use) == "bias" for use in layers)
            return "a filler that the exporter added" if filler and (optional or in_node) else ""
        is_bias = bool(array.ndim) and any(self._is_bias(use) for use in uses)
        is_bias = is_bias and (array.size in array.shape or not fixed_tensors.is_round(array))  # Or a grid.
        if in_node and not (is_bias and not uniform and any(map(self._follows_constant_node, uses))):
            return "a Constant node, in a file that keeps its weights in initializers"
        if array.size == 1:
            return "" if is_bias else "a scalar"
        if uses and all(self._normalizes_input(use) for use in uses):
            return "normalizes the input"
        is_new_or_norm = (uniform and first in (0, 1)) or _FOLDED_NORM.search(name)
        if uses and not is_new_or_norm and array.size in array.shape and all(map(self._scales_input, uses)):
            return "scales the input"
        decodes = uses and self.after_a_layer and not is_bias and not feeds_layer
        computed = decodes and (fixed_tensors.is_round(array) or fixed_tensors.is_grid(array))
        if computed and all(use.node.op in _ARITHMETIC for use in uses):
            return "a fixed table for decoding"
        if uniform and uses and all(self._is_inert(use, array, name) for use in uses):
            return "a tensor filled with one number"
        return ""

    def _is_bias(self, use: Use) -> bool:
        maker = self._maker(self.uses.other_operand(use))
        if use.node.op != "Add" or maker is None:
            return False
        if maker.op not in ("MatMul", "Gemm", "Conv", "ConvTranspose"):
            return quantization.is_layer_output(maker.outputs[0], self.uses)
        return not self.uses.from_inputs.issuperset(maker.inputs)

    def _follows_constant_node(self, use: Use) -> bool:
        """Whether this is the bias of a layer whose matrix is in a Constant node as well."""
        maker = self._maker(self.uses.other_operand(use))
        return maker is not None and "Constant" in map(self.uses.maker, maker.inputs)

    def _weighs_softmax(self, use: Use) -> bool:
        maker = self._maker(self.uses.other_operand(use))
        return maker is not None and maker.op == "Softmax"

    def _maker(self, name: str) -> FlatNode | None:
        """The node that computes a value, before it is rearranged."""
        while self.uses.maker(name) in _RESHAPING and self.uses.producer[name].inputs:
            name = self.uses.producer[name].inputs[0]
        return self.uses.producer.get(name)

    def _scales_input(self, use: Use) -> bool:
        """Whether this is `x * scale + offset` ahead of the first layer. After a mean of the input, the
        same is a LayerNorm that was spelled out."""
        other = self.uses.other_operand(use)
        raw = (
            other in self.uses.from_inputs
            and other not in self.after_a_layer
            and other not in self.standardized
        )
        return raw and use.node.op in _ARITHMETIC and not self.before_a_layer.isdisjoint(use.node.outputs)

    def _normalizes_input(self, use: Use) -> bool:
        """Whether this is `(x - mean) / std`, or the like, ahead of the first layer."""
        other = self.uses.other_operand(use)
        raw = other in self.uses.from_inputs and other not in self.after_a_layer
        if not raw or use.node.op not in _ARITHMETIC or not self.after_a_layer:
            return False
        return use.node.op in ("Sub", "Div") or (
            self.uses.maker(other) == "Sub" and other not in self.standardized
        )

    def _is_inert(self, use: Use, array: Array, name: str) -> bool:
        """Whether a uniform tensor is an initial state, a fill or an empty mask: not a new weight."""
        if use.node.op in ("RNN", "GRU", "LSTM", "DynamicQuantizeLSTM", "Scan", "Loop", "Where", "Attention"):
            return not re.search(r"\.\w", name)
        if use.node.op.startswith("Scatter"):
            return True
        readers = [reader.node.op for out in use.node.outputs for reader in self.uses.of(out)]
        made_by_exporter = re.fullmatch(r"val_\d+|(new_)?(zeros|ones|full|where|expand)(_like)?(_\d+)?", name)
        return bool(made_by_exporter) and ("Softmax" in readers or array.size not in array.shape)


def _is_setting(use: Use) -> bool:
    if fused_slot_name(use):
        return False
    return (
        is_rotary_table(use) or use.node.op in _NEVER_LEARNING or (use.node.op in _SETTINGS and use.slot > 0)
    )


class Tie(NamedTuple):
    """A stored tensor is a copy of `owner`, as it is or transposed."""

    owner: str
    transposed: bool


def find_ties(weights: Mapping[str, Array | External], uses: GraphIndex) -> dict[str, Tie]:
    """Maps each copy to the weight that it follows.

    Equal values alone prove no tie: freshly cloned layers are equal too. So the copy must be
    transposed, or the owner must be an embedding table; and the values must look learned.
    """

    def is_table(name: str) -> bool:
        return any(use.node.op == "Gather" and use.slot == 0 for use in uses.of(name))

    alike = defaultdict(list)
    for name, stored in weights.items():
        if len(stored.shape) == 2 and min(stored.shape) > 1:
            diagonal = np.ascontiguousarray(glance(stored).diagonal()[:16]).tobytes()
            alike[stored.dtype, tuple(sorted(stored.shape)), diagonal].append(name)
    ties = {}
    for names in alike.values():
        owner, *others = sorted(names, key=lambda name: (not is_table(name), "." not in name))
        for name in others if others and _looks_learned(glance(weights[owner])) else ():
            if _equal(weights[name], weights[owner], transposed=False):
                if is_table(owner):
                    ties[name] = Tie(owner, False)
            elif _equal(weights[name], weights[owner], transposed=True):
                ties[name] = Tie(owner, True)
    return ties


def _equal(a: Array | External, b: Array | External, transposed: bool) -> bool:
    """Tile by tile, so that little of an unread tensor is in memory at a time."""
    if a.shape != (b.shape[::-1] if transposed else b.shape):
        return False
    for start in range(0, a.shape[0], _BAND):
        for left in range(0, a.shape[1], _BAND):
            tile = slice(start, start + _BAND), slice(left, left + _BAND)
            if not np.array_equal(glance(a)[tile], (glance(b).T if transposed else glance(b))[tile]):
                return False
    return True


def _looks_learned(array: Array) -> bool:
    rows, columns = (max(1, size // 16) for size in array.shape)
    return len(np.unique(array[::rows, ::columns].astype(np.float64))) > 3
