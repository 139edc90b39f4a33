"""What a graph is built for. Standard operators always suffice; a further kernel is only a faster form."""

from typing import NamedTuple

CONV_GRADIENT = "com.microsoft::ConvGrad"
BROADCAST_AXES = "com.microsoft::BroadcastGradientArgs"
CROSS_ENTROPY_GRADIENT = "com.microsoft::SoftmaxCrossEntropyLossGrad"
TRANSPOSING_MATMUL = "com.microsoft::FusedMatMul"
# No runtime has these. They stand in a graph until `blocked/rewriting.py` spells them out.
CONV_INPUT_GRADIENT = "ortlab::ConvInputGradient"
CONV_WEIGHT_GRADIENT = "ortlab::ConvWeightGradient"
MAX_POOL_GRADIENT = "ortlab::MaxPoolGradient"


class Target(NamedTuple):
    """`kernels` are the operators that the graph may use besides ONNX's own.

    `checked` says that ortlab checks every batch before it runs. `seeded` says that the graph may take a
    seed as an input. `gpu` is "webgpu" or "cuda", and prefers forms with kernels there. `portable` also takes
    apart the runtime's own operators that the file holds. `block` is the number of channels that the
    processor's blocked kernels take at once, or 0 to do without them.
    """

    kernels: frozenset[str] = frozenset()
    checked: bool = False
    seeded: bool = True
    gpu: str = ""
    portable: bool = False
    block: int = 0


STANDARD = Target()
EXPORTED = Target(portable=True)
PLAIN_CPU = Target(frozenset({TRANSPOSING_MATMUL}), checked=True)
TRAINING_CPU = Target(
    frozenset({TRANSPOSING_MATMUL, CONV_GRADIENT, BROADCAST_AXES, CROSS_ENTROPY_GRADIENT}), checked=True
)
# ONNX Runtime's on-device training API feeds a graph nothing but the batch.
ON_DEVICE_API = Target(TRAINING_CPU.kernels, seeded=False)
