"""The kinds of tensor that a model holds, and the inputs in which layers take theirs."""

from typing import Literal

from ortlab.graph.index import Use

Kind = Literal["weight", "buffer", "constant"]

_LINEAR = {1: "weight", 2: "bias"}
_RECURRENT = {1: "weight_ih", 2: "weight_hh", 3: "bias", 7: "peepholes"}
# For each layer, the inputs that hold what it learns, and what torch calls them.
LAYER_SLOTS: dict[str, dict[int, str]] = {
    **dict.fromkeys(["Conv", "ConvTranspose", "FusedConv", "CausalConvWithState"], _LINEAR),
    **dict.fromkeys(["LinearClassifier", "LinearRegressor"], _LINEAR),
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
# The same for ONNX Runtime's fused and quantized operators.
_FUSED_SLOTS = {
    "Attention": {1: "weight", 2: "bias"},
    "MultiHeadAttention": {3: "bias"},
    "GroupQueryAttention": {11: "sinks", 14: "q_norm", 15: "k_norm"},
    "EmbedLayerNormalization": {
        2: "word_embeddings",
        3: "position_embeddings",
        4: "token_type_embeddings",
        5: "weight",
        6: "bias",
    },
    "GemmFastGelu": {1: "weight", 2: "bias"},
    "BiasAdd": {1: "bias"},
    "BiasSplitGelu": {1: "bias"},
    "QAttention": {2: "bias"},
    "MatMulNBits": {5: "bias"},
    "DynamicQuantizeMatMul": {4: "bias"},
    "MatMulIntegerToFloat": {6: "bias"},
    "DynamicQuantizeLSTM": {3: "bias", 7: "peepholes"},
}


def fused_slot_name(use: Use) -> str | None:
    """What torch calls the learned tensor in this input, if it holds one."""
    if use.node.op == "Attention" and use.node.outer.domain != "com.microsoft":
        return None  # ONNX's own operator of that name has no weights.
    return _FUSED_SLOTS.get(use.node.op, {}).get(use.slot)


def is_rotary_table(use: Use) -> bool:
    return use.node.op == "GroupQueryAttention" and use.slot in (7, 8)


def slot_name(use: Use) -> str | None:
    return LAYER_SLOTS.get(use.node.op, {}).get(use.slot) or fused_slot_name(use)
