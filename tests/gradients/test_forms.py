"""Attribute forms that ONNX's own cases leave out, with every input dimension free.

The oracle is the same node in a plain InferenceSession: its output, and its finite differences.
"""

import itertools

import numpy as np
import pytest
from onnx import TensorProto, helper

from differences import disagreement, gradients, in_float64, in_runtime
from support import normal

f32, i64 = (lambda *v: np.array(v, np.float32)), (lambda *v: np.array(v, np.int64))
FORMS = []


class Fixed:
    """A float input that is a setting, and gets no gradient."""

    def __init__(self, *values):
        self.array = np.array(values[0] if len(values) == 1 else values, np.float32)


def form(op, *inputs, opset=20, outputs=1, oracle=in_runtime, used=None, **attributes):
    """A tuple stands for a random tensor of that shape."""
    label = "-".join([op, str(opset), *(f"{key}={value}" for key, value in attributes.items())])
    FORMS.append(pytest.param(op, inputs, opset, outputs, oracle, used, attributes, id=label))


def grid(**choices):
    return [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]


IMAGE = (2, 4, 7, 6)
for each in grid(auto_pad=["SAME_UPPER", "SAME_LOWER", "VALID"], strides=[[1, 1], [2, 3]]):
    form("Conv", IMAGE, (6, 2, 3, 2), (6,), group=2, **each)
    form("ConvTranspose", IMAGE, (4, 3, 3, 4), (3,), **each)
    form("MaxPool", IMAGE, kernel_shape=[3, 4], **each)
    form("AveragePool", IMAGE, kernel_shape=[3, 4], **each)
    form("LpPool", IMAGE, kernel_shape=[3, 4], **each)
form("Conv", IMAGE, (3, 4, 2, 2), auto_pad="SAME_UPPER", dilations=[2, 3], oracle=in_float64)
form("Conv", IMAGE, (4, 1, 3, 3), group=4, pads=[2, 0, 1, 3], dilations=[2, 1], strides=[1, 2])
form("Conv", IMAGE, (5, 4, 1, 1), strides=[2, 2])
form("Conv", IMAGE, (5, 4, 1, 1), pads=[1, 0, 0, 2])
form("Conv", (2, 3, 9), (4, 3, 3), (4,), pads=[2, 0], strides=[2])
form("Conv", (2, 2, 4, 5, 4), (4, 1, 2, 3, 2), (4,), group=2, pads=[1, 0, 1, 0, 1, 1])
form(
    "ConvTranspose",
    IMAGE,
    (4, 3, 3, 2),
    (6,),
    group=2,
    strides=[2, 3],
    pads=[1, 0, 2, 1],
    output_padding=[1, 2],
    dilations=[2, 1],
)
form("ConvTranspose", IMAGE, (4, 1, 3, 3), strides=[2, 2], output_shape=[14, 12])
form("ConvTranspose", (2, 3, 5), (3, 2, 4), strides=[2], pads=[1, 1])
# With both set, ONNX's reference differs from torch. test_exporter_patterns.py has that form.
for each in ({}, {"count_include_pad": 1}, {"ceil_mode": 1}):
    form("AveragePool", IMAGE, kernel_shape=[3, 3], strides=[2, 2], pads=[1, 0, 0, 1], **each)
form("AveragePool", IMAGE, kernel_shape=[2, 2], dilations=[2, 3])
form("AveragePool", IMAGE, kernel_shape=[2, 2], strides=[3, 2])
form("AveragePool", (1, 2, 4, 5, 6), kernel_shape=[2, 3, 2], strides=[2, 1, 2])
form("MaxPool", IMAGE, kernel_shape=[3, 2], storage_order=1, outputs=2)
form("MaxPool", IMAGE, kernel_shape=[2, 2], dilations=[2, 1], pads=[1, 0, 1, 1], strides=[2, 2])
form("MaxPool", IMAGE, kernel_shape=[2, 3], strides=[2, 2], ceil_mode=1)
form("LpPool", IMAGE, kernel_shape=[2, 3], p=3, pads=[1, 1, 0, 0], dilations=[2, 1])
form("GlobalMaxPool", IMAGE)
form("GlobalLpPool", IMAGE, p=3)
form("MaxRoiPool", IMAGE, Fixed([0, 0, 1, 4, 5], [1, 2, 2, 11, 3]), pooled_shape=[2, 3], spatial_scale=0.75)
for each in grid(
    mode=["avg", "max"],
    sampling_ratio=[0, 2],
    coordinate_transformation_mode=["half_pixel", "output_half_pixel"],
):
    form(
        "RoiAlign",
        IMAGE,
        Fixed([0.3, 1, 4.2, 5.5], [-2, 2.1, 9, 3]),
        i64(1, 0),
        output_height=2,
        output_width=3,
        **each,
    )

MODES = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric", "half_pixel_symmetric"]
for each in grid(mode=["nearest", "linear", "cubic"], coordinate_transformation_mode=MODES):
    form("Resize", IMAGE, None, Fixed(1, 1, 1.1, 0.6), **each)
    form("Resize", IMAGE, None, None, i64(2, 4, 3, 13), **each)
for each in grid(nearest_mode=["floor", "ceil", "round_prefer_ceil"]):
    form("Resize", IMAGE, None, Fixed(1, 2, 2, 0.5), **each)
for each in grid(mode=["linear", "cubic"], exclude_outside=[0, 1]):
    form("Resize", (1, 1, 20, 9), None, None, i64(1, 1, 3, 14), antialias=1, **each)
form("Resize", (2, 3, 9), None, Fixed(1, 1, 2.5), mode="linear")
form("Resize", (1, 2, 3, 4, 3), None, Fixed(1, 1, 2, 1.5, 2), mode="linear")
form(
    "Resize",
    IMAGE,
    Fixed(0, 0, 0.2, -0.3, 1, 1, 1.4, 0.8),
    None,
    i64(2, 4, 7, 5),
    mode="linear",
    coordinate_transformation_mode="tf_crop_and_resize",
    extrapolation_value=3.0,
)
for each in grid(
    mode=["linear", "cubic"], padding_mode=["zeros", "border", "reflection"], align_corners=[0, 1]
):
    form("GridSample", IMAGE, (2, 3, 2, 2), **each)
form("GridSample", (1, 2, 3, 4, 5), (1, 2, 2, 3, 3))

for each in grid(mode=["constant", "reflect", "edge", "wrap"]):
    form("Pad", (3, 4, 5), i64(2, 1, 1, 3), None, i64(-1, 1), **each)
form("Pad", (3, 4), i64(-1, 2, 1, -2), ())
form("Slice", (5, 6), i64(4, -1), i64(-9, 0), i64(1, 0), i64(-2, -1))
form("Slice", (5, 6), i64(-9, 2), i64(3, 2**62))
form("Slice", (5, 6), i64(-2), i64(99), i64(-1))
form("Split", (4, 6), i64(1, 2, 3), axis=-1, outputs=3, used=[1])
form("Tile", (2, 3), i64(3, 2))
form("Transpose", (2, 3, 4))
form("Expand", (3, 1), i64(2, 1, 4))
form("Gather", (4, 3, 2), i64(0, -1, 2, 2).reshape(2, 2), axis=-2)
form("GatherND", (2, 3, 4), i64(1, 1, 0, -1).reshape(2, 2, 1), batch_dims=1)
form("Compress", (4, 3), np.array([True, False, True]), axis=0)
for each in grid(reduction=["none", "add", "mul", "max", "min"]):
    form("ScatterElements", (3, 4), i64(1, 1, 0, -1, 2, 2).reshape(3, 2), (3, 2), axis=1, **each)
    form("ScatterND", (4, 2), i64(1, 3, 1).reshape(3, 1), (3, 2), oracle=in_float64, **each)
for op in ("Add", "Sub", "Mul", "Max", "Min", "Sum", "Mean"):
    form(op, (3, 1, 4), (2, 1))
form("Where", np.array([[True], [False], [True]]), (4,), (2, 1, 1))
form("Pow", f32(0.5, 2, 1.5), (2, 1))
form("Pow", (2, 3), i64(3))
form("Clip", (4, 5), np.float32(-0.5), np.float32(0.7))
form("Clip", (4, 5), np.float32(0.7), np.float32(-0.5))
form("PRelu", IMAGE, (4, 1, 1))
form("LeakyRelu", (4, 5), alpha=-0.5)
form("Gelu", (4, 5), approximate="tanh")
form("Dropout", (4, 5), Fixed(0.5), np.array(False))
for a, b in [
    ((4,), (4,)),
    ((2, 3, 4), (4,)),
    ((4,), (2, 4, 3)),
    ((2, 1, 3, 4), (5, 4, 2)),
    ((3, 4), (2, 4, 2)),
]:
    form("MatMul", a, b)
form("Gemm", (4, 3), (5, 4), (3, 1), transA=1, transB=1, alpha=0.5, beta=0.0)
for equation, *shapes in [
    ("bhqd,bhkd->bhqk", (2, 1, 3, 4), (2, 3, 5, 4)),
    ("ij,jk,kl", (2, 3), (3, 4), (4, 2)),
    ("iij,k->kj", (3, 3, 2), (4,)),
    ("...ij,j...->i...", (2, 3, 4), (4, 1)),
    ("ij,ij->", (2, 3), (2, 3)),
]:
    form("Einsum", *shapes, equation=equation, oracle=in_float64)
for kind in ("Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "LogSumExp", "SumSquare"):
    form(f"Reduce{kind}", (2, 3, 2), keepdims=0)
    form(f"Reduce{kind}", (2, 3, 2), axes=[-1, 0], keepdims=0, opset=11)
form("LayerNormalization", (2, 3, 4), (3, 4), axis=1)
form("InstanceNormalization", IMAGE, (4,), (4,))
form("GroupNormalization", IMAGE, (2,), (2,), num_groups=2, opset=18)
form("BatchNormalization", IMAGE, (4,), (4,), Fixed(1, 2, 3, 4), Fixed(1, 2, 3, 4))
form("LRN", IMAGE, size=3, alpha=0.7)
form("LpNormalization", (3, 4), p=1, axis=0)
form("DFT", (2, 6, 1), np.array(8), np.array(1), onesided=1)
form("DFT", (2, 3, 8, 2), np.array(4), np.array(2), inverse=1)
form("STFT", (2, 20, 1), np.array(3), (8,))

LENGTHS = np.array([2, 4, 1], np.int32)
for (op, gates), (direction, sides) in itertools.product(
    [("RNN", 1), ("GRU", 3), ("LSTM", 4)], [("forward", 1), ("reverse", 1), ("bidirectional", 2)]
):
    tensors = [(4, 3, 2), (sides, gates * 3, 2), (sides, gates * 3, 3)]
    states = [(sides, 3, 3), *([(sides, 3, 3), (sides, 9)] if op == "LSTM" else [])]
    common = {"hidden_size": 3, "direction": direction, "outputs": 3 if op == "LSTM" else 2}
    form(op, *tensors, **common)
    form(op, *tensors, (sides, gates * 6), LENGTHS, *states, **common)
form("GRU", (4, 3, 2), (1, 9, 2), (1, 9, 3), (1, 18), hidden_size=3, linear_before_reset=1)
form("GRU", (4, 3, 2), (1, 9, 2), (1, 9, 3), (1, 18), hidden_size=3, clip=0.8)
form("LSTM", (4, 3, 2), (1, 12, 2), (1, 12, 3), (1, 24), hidden_size=3, input_forget=1, clip=0.8)
form(
    "LSTM",
    (4, 3, 2),
    (1, 12, 2),
    (1, 12, 3),
    hidden_size=3,
    activations=["HardSigmoid", "Softsign", "LeakyRelu"],
    activation_alpha=[0.3, 0.1],
    activation_beta=[0.4],
)
form("RNN", (4, 3, 2), (1, 3, 2), (1, 3, 3), hidden_size=3, activations=["Relu"])

# Older opsets.
for op in ("Softmax", "LogSoftmax"):
    form(op, (2, 3, 4), opset=9)
    form(op, (2, 3, 4), axis=0, opset=11)
form("Clip", (4, 5), min=-0.5, opset=7)
form("Pad", (3, 4), pads=[1, 0, 0, 2], value=2.0, opset=7)
form("Slice", (3, 4), starts=[1], ends=[3], axes=[1], opset=9)
form("Split", (4, 6), split=[2, 4], axis=1, outputs=2, opset=7)
form("Split", (4, 6), outputs=2, opset=13)
form("Squeeze", (3, 1), axes=[1], opset=7)
form("Unsqueeze", (3,), axes=[0, 2], opset=11)
form("TopK", (3, 5), k=2, outputs=2, opset=9)
form("Dropout", (4, 5), ratio=0.3, opset=7)
form("Gemm", (3, 4), (4, 2), (2,), opset=7)
form("BatchNormalization", IMAGE, (4,), (4,), Fixed(1, 2, 3, 4), Fixed(1, 2, 3, 4), spatial=1, opset=7)
form(
    "BatchNormalization",
    (2, 2, 3),
    (2, 3),
    (2, 3),
    Fixed(np.ones((2, 3))),
    Fixed(np.ones((2, 3))),
    spatial=0,
    opset=7,
)
form("Upsample", IMAGE, scales=[1.0, 1.0, 2.0, 1.5], opset=7)
form("Upsample", IMAGE, Fixed(1, 1, 2, 3), mode="linear", opset=9)
form("Resize", IMAGE, Fixed(1, 1, 0.6, 1.5), opset=10)
form(
    "Resize",
    IMAGE,
    Fixed([]),
    Fixed([]),
    i64(2, 4, 5, 9),
    coordinate_transformation_mode="tf_half_pixel_for_nn",
    opset=11,
)
form("RoiAlign", IMAGE, Fixed([[0.3, 1, 4.2, 5.5]]), i64(1), opset=10)
form("GridSample", IMAGE, (2, 3, 2, 2), mode="bicubic", opset=16)
form("DFT", (2, 4, 3, 2), opset=17)

# The runtime's fusions.
HIDDEN = (2, 3, 4)
form("com.microsoft.Gelu", HIDDEN)
form("com.microsoft.BiasGelu", HIDDEN, (4,))
form("com.microsoft.FastGelu", HIDDEN, (4,))
form("com.microsoft.QuickGelu", HIDDEN, alpha=1.3)
form("com.microsoft.SkipLayerNormalization", HIDDEN, HIDDEN, (4,), (4,), (4,), outputs=4, used=[0, 3])
form("com.microsoft.SkipSimplifiedLayerNormalization", HIDDEN, (3, 4), (4,), epsilon=1e-3)
form("SimplifiedLayerNormalization", HIDDEN, (4,), opset=14)
form("LayerNormalization", HIDDEN, (4,), (4,), opset=14)
form("com.microsoft.FusedMatMul", (2, 4, 3), (2, 5, 4), transA=1, transB=1, alpha=0.3)
form("com.microsoft.FusedMatMul", (3, 2, 4), (4, 2, 5), transBatchA=1, transBatchB=1)
form("com.microsoft.FusedGemm", (3, 4), (4, 2), (2,), activation="LeakyRelu", activation_alpha=0.2)
form("com.microsoft.FusedConv", IMAGE, (3, 4, 2, 2), (3,), activation="Clip", activation_params=[0.0, 6.0])


@pytest.mark.parametrize("free", [False, True], ids=["static", "free"])
@pytest.mark.parametrize(("op", "inputs", "opset", "outputs", "oracle", "used", "attributes"), FORMS)
def test_form(op, inputs, opset, outputs, oracle, used, attributes, free):
    feeds, learning = {}, []
    for slot, given in enumerate(inputs):
        if given is not None:
            array = normal(*given, seed=slot) if isinstance(given, tuple) else getattr(given, "array", given)
            feeds[f"in{slot}"] = np.asarray(array)
            learning += [f"in{slot}"] * (not isinstance(given, Fixed) and array.dtype == np.float32)
    names = ["" if given is None else f"in{slot}" for slot, given in enumerate(inputs)]
    results = [f"out{at}" if at in (used or [at]) or op == "Split" else "" for at in range(outputs)]
    nodes = []
    if free:  # Adding a zero of free shape hides each dimension of the first input.
        feeds["zero"] = np.zeros_like(feeds["in0" if "in0" in learning else learning[0]])
        slot = names.index(learning[0])
        nodes = [
            helper.make_node("Shape", ["zero"], ["size"]),
            helper.make_node("Reshape", [learning[0], "size"], ["hidden"]),
        ]
        names[slot] = "hidden"
    domain, _, name = op.rpartition(".")
    nodes.append(helper.make_node(name, names, results, domain=domain, **attributes))
    ports = [
        helper.make_tensor_value_info(
            key, helper.np_dtype_to_tensor_dtype(a.dtype), [None] * a.ndim if key == "zero" else a.shape
        )
        for key, a in feeds.items()
    ]
    kept = [
        helper.make_tensor_value_info(
            f"out{at}", TensorProto.INT64 if at and name in ("MaxPool", "TopK") else TensorProto.FLOAT, None
        )
        for at in used or range(outputs)
    ]
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(helper.make_graph(nodes, op, ports, kept), opset_imports=opsets, ir_version=10)

    run = oracle(model)
    expected = run(feeds)
    cotangents = {key: normal(*a.shape, seed=9) for key, a in expected.items() if a.dtype.kind == "f"}
    loss, ours, found = gradients(model, feeds, learning, cotangents, free=["zero"] * free)
    for key, array in expected.items():
        np.testing.assert_allclose(ours[key], array, rtol=1e-4, atol=1e-4)
    assert loss == pytest.approx(
        sum(np.sum(expected[key] * c) for key, c in cotangents.items()), rel=1e-4, abs=1e-3
    )
    for key in learning:
        assert (
            disagreement(run, feeds, key, found[key], cotangents, [3e-3, 1e-3, 1e-2, 3e-4, 1e-4], 5e-3)
            is None
        )
