"""What the inputs of ONNX Runtime's fused and quantized operators hold."""

from ortlab.analysis.uses import Use

_ROLES = {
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


def role(use: Use) -> str | None:
    """What torch calls the learned tensor in this input, if it holds one."""
    if use.node.op == "Attention" and use.node.outer.domain != "com.microsoft":
        return None  # ONNX's own operator of that name has no weights.
    return _ROLES.get(use.node.op, {}).get(use.slot)


def is_rotary_table(use: Use) -> bool:
    return use.node.op == "GroupQueryAttention" and use.slot in (7, 8)
