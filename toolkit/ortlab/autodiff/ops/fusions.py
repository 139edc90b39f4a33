"""The operators that ONNX Runtime's optimizer fuses for inference, taken apart again."""

from collections.abc import Sequence

from ortlab.autodiff.builder import Builder
from ortlab.autodiff.rules import lowers
from ortlab.autodiff.tensors import (
    chunks,
    move_axis,
    zeros_like,
)
from ortlab.autodiff.values import Value

Ints = Sequence[int]


@lowers("com.microsoft::Gelu", "com.microsoft::BiasGelu", always=True)
def gelu(g: Builder, x: Value, bias: Value | None = None) -> Value:
    return g.Gelu(x + bias if bias else x)


@lowers("com.microsoft::FastGelu", always=True)
def fast_gelu(g: Builder, x: Value, bias: Value | None = None) -> Value:
    return g.Gelu(x + bias if bias else x, approximate="tanh")


@lowers("com.microsoft::GemmFastGelu", always=True)
def gemm_fast_gelu(g: Builder, x: Value, weight: Value, bias: Value | None = None) -> Value:
    return fast_gelu(g, x @ weight, bias)


@lowers("com.microsoft::BiasSplitGelu", always=True)
def bias_split_gelu(g: Builder, x: Value, bias: Value) -> Value:
    value, gate = chunks(g, x + bias, 2)
    return value * g.Gelu(gate)


@lowers("com.microsoft::BiasAdd", always=True)
def bias_add(g: Builder, x: Value, bias: Value, skip: Value) -> Value:
    return x + bias + skip


@lowers("com.microsoft::QuickGelu", always=True)
def quick_gelu(g: Builder, x: Value, *, alpha: float = 1.702) -> Value:
    return x * g.Sigmoid(alpha * x)


@lowers("com.microsoft::SkipLayerNormalization", always=True)
def skip_layer_norm(
    g: Builder,
    x: Value,
    skip: Value,
    scale: Value,
    shift: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Value]:
    total = x + skip + bias if bias else x + skip
    return [*g.op("LayerNormalization", [total, scale, shift], {"epsilon": epsilon}, 3), total]


@lowers("com.microsoft::SkipSimplifiedLayerNormalization", always=True)
def skip_rms_norm(
    g: Builder, x: Value, skip: Value, scale: Value, bias: Value | None = None, *, epsilon: float = 1e-12
) -> list[Value]:
    total = x + skip + bias if bias else x + skip
    y, inverse = g.op("RMSNormalization", [total, scale], {"epsilon": epsilon}, 2)
    return [y, zeros_like(g, inverse), inverse, total]


@lowers("com.microsoft::FusedMatMul", "com.microsoft::TransposeMatMul", always=True)
def fused_matmul(
    g: Builder,
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    def arranged(x: Value, batch: int, matrix: int) -> Value:
        x = move_axis(g, x, 0, -2) if batch else x
        return move_axis(g, x, -1, -2) if matrix and x.rank > 1 else x

    product = arranged(a, transBatchA, transA) @ arranged(b, transBatchB, transB)
    return product if alpha == 1 else alpha * product


@lowers("com.microsoft::FusedGemm", always=True)
def fused_gemm(
    g: Builder,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    activation: str,
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    given = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    y = g.Gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    return g.op(activation, [y], {name: value for name, value in given.items() if value is not None})[0]


@lowers("com.microsoft::FusedConv", always=True)
def fused_conv(
    g: Builder,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    skip: Value | None = None,
    *,
    activation: str = "Identity",
    activation_params: Sequence[float] = (),
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    y = g.Conv(
        x,
        weight,
        bias,
        auto_pad=auto_pad,
        dilations=list(dilations),
        group=group,
        pads=list(pads),
        strides=list(strides),
    )
    y = y + skip if skip else y
    if activation == "Clip":
        return g.Clip(y, *activation_params)
    return g.op(activation, [y], dict(zip(("alpha", "beta"), activation_params, strict=False)))[0]
