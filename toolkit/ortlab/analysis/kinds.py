"""The kinds of tensor that a model holds, and the inputs in which layers take theirs."""

from typing import Literal

from ortlab.analysis import fused
from ortlab.analysis.uses import Use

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


def slot_name(use: Use) -> str | None:
    return LAYER_SLOTS.get(use.node.op, {}).get(use.slot) or fused.role(use)
