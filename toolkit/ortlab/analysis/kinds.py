"""Tells weights from buffers and constants. ONNX does not record the difference.

The use decides where it can: what a convolution multiplies by is a weight. Operands of plain
arithmetic are judged by their values, their names and their place in the graph.
"""

import re
from collections.abc import Mapping
from typing import Literal, NamedTuple

import numpy as np
from onnx import ModelProto

from ortlab.analysis.uses import Use, Uses
from ortlab.graph.external import External, glance
from ortlab.graph.signature import Array

Kind = Literal["weight", "buffer", "constant"]

_LINEAR = {1: "weight", 2: "bias"}
_RECURRENT = {1: "weight_ih", 2: "weight_hh", 3: "bias", 7: "peepholes"}
# For each layer, the inputs that hold what it learns, and what torch calls them.
LAYER_SLOTS: dict[str, dict[int, str]] = {
    **dict.fromkeys(["Conv", "ConvTranspose", "FusedConv", "CausalConvWithState"], _LINEAR),
    **dict.fromkeys(["Gemm", "FusedGemm"], {0: "weight", **_LINEAR}),
    **dict.fromkeys(["MatMul", "FusedMatMul", "Einsum"], {0: "weight", 1: "weight", 2: "weight"}),
    **dict.fromkeys(["BatchNormalization", "InstanceNormalization", "GroupNormalization"], _LINEAR),
    **dict.fromkeys(["LayerNormalization", "SimplifiedLayerNormalization", "RMSNormalization"], _LINEAR),
    **dict.fromkeys(["RNN", "GRU", "LSTM"], _RECURRENT),
    **dict.fromkeys(["Gather", "GatherND", "GatherElements"], {0: "weight"}),
    **dict.fromkeys(["BiasGelu", "FastGelu"], {1: "bias"}),
    "SkipLayerNormalization": {2: "weight", 3: "bias", 4: "input_bias"},
    "SkipSimplifiedLayerNormalization": {2: "weight", 3: "input_bias"},
    "DeformConv": {1: "weight", 3: "bias"},
    "GroupedMatMul": {1: "weight", 3: "bias"},
    "PRelu": {1: "weight"},
}
STATISTICS = {3: "running_mean", 4: "running_var"}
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
_MASKING = -1e4


class Verdict(NamedTuple):
    kind: Kind
    reason: str = ""


_WEIGHT = Verdict("weight")


def classify(model: ModelProto, tensors: Mapping[str, Array | External], uses: Uses) -> dict[str, Verdict]:
    judge = _Judge(model, uses)
    return {name: judge.verdict(name, glance(stored)) for name, stored in tensors.items()}


def slot_name(use: Use) -> str | None:
    return LAYER_SLOTS.get(use.node.op, {}).get(use.slot)


class _Judge:
    def __init__(self, model: ModelProto, uses: Uses) -> None:
        self.uses = uses
        self.initializers = {tensor.name for tensor in model.graph.initializer}
        self.layers_use_initializers = any(
            slot_name(use) and not use.node.op.startswith("Gather")
            for name in self.initializers
            for use in uses.of(name)
        )
        self.after_a_layer: set[str] = set()
        for node in uses.nodes:
            if node.op in LAYER_SLOTS or not self.after_a_layer.isdisjoint(node.inputs):
                self.after_a_layer.update(filter(None, node.outputs))

    def verdict(self, name: str, array: Array) -> Verdict:
        uses = self.uses.of(name)
        if any(use.node.op == "BatchNormalization" and use.slot in STATISTICS for use in uses):
            return Verdict("buffer", "a running statistic of BatchNorm")
        reason = self._why_constant(name, array, uses)
        return Verdict("constant", reason) if reason else _WEIGHT

    def _why_constant(self, name: str, array: Array, uses: list[Use]) -> str:
        if uses and all(_is_setting(use) for use in uses):
            return "a setting of an operator"
        if not array.size:
            return "empty"
        if name.endswith(("_scale", ".scale")) and any(self._rescales_integers(use) for use in uses):
            return "a quantization scale"
        first, layers = float(array.flat[0]), [use for use in uses if slot_name(use)]
        # A layer's weight may be large and unread. Its first values nearly always settle this.
        uniform = bool((array.flat[:64] == first).all() and (array == first).all())
        if not layers and float(array.min()) <= _MASKING:
            return "a mask"
        if _is_triangular_mask(array) and not any(use.node.op in ("Gemm", "Conv") for use in layers):
            return "a mask"
        if _is_sinusoid_table(array) or _is_frequency_ladder(array):
            return "a table of position angles"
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
        if in_node:
            return "a Constant node, in a file that keeps its weights in initializers"
        if array.size == 1:
            return "" if array.ndim and any(self._is_bias(use) for use in uses) else "a scalar"
        if uses and all(self._normalizes_input(use) for use in uses):
            return "normalizes the input"
        if uniform and uses and all(self._is_inert(use, array, name) for use in uses):
            return "a tensor filled with one number"
        return ""

    def _is_bias(self, use: Use) -> bool:
        maker = self.uses.producer.get(self.uses.other_operand(use))
        if use.node.op != "Add" or maker is None or maker.op not in ("MatMul", "Conv"):
            return False
        return not self.uses.from_inputs.issuperset(maker.inputs)

    def _rescales_integers(self, use: Use) -> bool:
        other = self.uses.maker(self.uses.other_operand(use))
        return use.node.op == "Mul" and other in ("DynamicQuantizeLinear", "Cast")

    def _normalizes_input(self, use: Use) -> bool:
        """Whether this is `(x - mean) / std`, or the like, ahead of the first layer."""
        other = self.uses.other_operand(use)
        raw = other in self.uses.from_inputs and other not in self.after_a_layer
        if not raw or use.node.op not in _ARITHMETIC or not self.after_a_layer:
            return False
        return use.node.op in ("Sub", "Div") or self.uses.maker(other) == "Sub"

    def _is_inert(self, use: Use, array: Array, name: str) -> bool:
        """Whether a uniform tensor is an initial state, a fill or an empty mask: not a new weight."""
        if use.node.op in ("RNN", "GRU", "LSTM", "Scan", "Loop", "Where", "Attention"):
            return not re.search(r"\.\w", name)
        if use.node.op.startswith("Scatter"):
            return True
        readers = [reader.node.op for out in use.node.outputs for reader in self.uses.of(out)]
        made_by_exporter = re.fullmatch(r"val_\d+|(new_)?(zeros|ones|full|where|expand)(_like)?(_\d+)?", name)
        return bool(made_by_exporter) and ("Softmax" in readers or array.size not in array.shape)


def _is_setting(use: Use) -> bool:
    return use.node.op in _NEVER_LEARNING or (use.node.op in _SETTINGS and use.slot > 0)


def _is_triangular_mask(array: Array) -> bool:
    if array.ndim < 2 or array.shape[-1] != array.shape[-2] or array.shape[-1] < 3:
        return False
    square = array.reshape(-1, *array.shape[-2:])[0]
    inside, outside = square[-1, 0], square[0, -1]
    if inside == outside or square[1, 0] != inside or square[2, 0] != inside or square[0, -2] != outside:
        return False
    return any(np.array_equal(square, np.where(np.tri(len(square), k=k), inside, outside)) for k in (0, -1))


def _is_sinusoid_table(array: Array) -> bool:
    """Whether each column is a sine or cosine of the row number, as in rotary and fixed positions."""
    table = array.squeeze()
    while table.ndim > 2:
        table = table[0]
    if table.ndim < 2 or len(table) < 3:
        return False
    first, second, third = table[:3].astype(np.float64)
    if not np.isin(first, (0, 1)).all() or np.isin(second, (0, 1)).all() or np.abs(second).max() > 1:
        return False
    cosines = np.isclose(third, 2 * second**2 - 1, atol=2e-2)
    sines = np.isclose(third**2, 4 * second**2 * (1 - second**2), atol=2e-2)
    return bool(np.where(first == 1, cosines, sines).all())


def _is_frequency_ladder(array: Array) -> bool:
    """Whether the values fall from 1 by a fixed ratio, as rotary frequencies do."""
    ladder = array.squeeze()
    if ladder.ndim != 1 or len(ladder) < 4 or ladder[0] != 1 or not (ladder > 0).all():
        return False
    ratios = ladder[1:].astype(np.float64) / ladder[:-1].astype(np.float64)
    return bool(ratios[0] < 1 and np.allclose(ratios, ratios[0], rtol=1e-2))
