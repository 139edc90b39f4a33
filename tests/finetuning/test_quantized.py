"""Files from ONNX Runtime's own quantizers. Its kernels and torch are the oracles."""

import copy
import functools
import logging
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnxruntime import quantization

import ortlab
from support import assert_close, graph, normal, run_plain

NETWORK = """g (float[n, 2, 6, 6] x) => (float[n, 3] y) {
    ["/conv/Conv"] c = Conv<pads=[1, 1, 1, 1]>(x, "conv.weight", "conv.bias")
    r = Relu(c)
    p = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(r)
    s = Sigmoid(p)
    m = Mul(s, p)
    j = Concat<axis=1>(m, p)
    a = AveragePool<kernel_shape=[3, 1]>(j)
    f = Reshape(a, flat)
    ["/fc1/MatMul"] h = MatMul(f, "onnx::MatMul_7")
    ["/fc1/Add"] b = Add(h, "fc1.bias")
    l = LeakyRelu<alpha=0.5>(b)
    ["/fc2/Gemm"] y = Gemm<transB=1>(l, "fc2.weight", "fc2.bias")
}"""
WEIGHTS = {
    "conv.weight": normal(4, 2, 3, 3) / 4,
    "conv.bias": normal(4) / 4,
    "onnx::MatMul_7": normal(24, 16) / 5,
    "fc1.bias": normal(16) / 4,
    "fc2.weight": normal(3, 16) / 4,
    "fc2.bias": normal(3) / 4,
}
X, TARGET = normal(24, 2, 6, 6), normal(24, 3) / 2
INT8, UINT8 = quantization.QuantType.QInt8, quantization.QuantType.QUInt8
OPERATORS = {"quant_format": quantization.QuantFormat.QOperator, "activation_type": UINT8}
STYLES = {
    "dynamic": {"weight_type": UINT8},
    "dynamic, fused": {"op_types_to_quantize": ["MatMul"], "per_channel": True, "reduce_range": True},
    "QDQ": {"per_channel": True, "reduce_range": True},
    "QLinear": {**OPERATORS, "weight_type": UINT8},
    "QLinear, by channel": {**OPERATORS, "per_channel": True, "reduce_range": True},
}


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, feeds):
        self.rows = iter([feeds])

    def get_next(self):
        return next(self.rows, None)


def optimized(source, target):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(target)
    onnxruntime.InferenceSession(str(source), options)
    return onnx.load(target)


def quantized(model, feeds=None, fuse=False, **settings):
    del model.opset_import[2:]
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "float.onnx"), Path(folder, "quantized.onnx")
        onnx.save(model, source)
        logging.disable(logging.WARNING)
        if feeds is None:
            quantization.quantize_dynamic(source, target, **settings)
        else:
            quantization.quantize_static(source, target, Calibration(feeds), **settings)
        logging.disable(logging.NOTSET)
        return optimized(target, source) if fuse else onnx.load(target)


def network():
    return graph(NETWORK, 17, flat=np.array([0, -1]), **WEIGHTS)


@functools.cache
def in_style(style):
    feeds = None if "dynamic" in style else {"x": X}
    return quantized(network(), feeds, "fused" in style, **STYLES[style])


def ops(model):
    return [node.op_type for node in model.graph.node]


def input_gradient(source, x, direction):
    """Of `sum(y * direction)`, and that sum in the training graph, through a zero that is added to x."""
    model = copy.deepcopy(source)
    for node in model.graph.node:
        node.input[:] = ["moved" if name == "x" else name for name in node.input]
    model.graph.node.insert(0, onnx.helper.make_node("Add", ["x", "probe.bias"], ["moved"]))
    model.graph.node.append(onnx.helper.make_node("Mul", ["y", "direction"], ["along"]))
    model.graph.node.append(onnx.helper.make_node("ReduceSum", ["along"], ["total"], keepdims=0))
    model.graph.output.append(onnx.helper.make_tensor_value_info("total", 1, []))
    for name, array in {"probe.bias": 0 * x, "direction": direction}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    loaded = ortlab.load(model).train_only("probe.bias")
    session = ortlab.Session(loaded, ortlab.losses.InGraph("total"), threads=1)
    return session.gradients(x)["probe.bias"], session.step(x)


def distance(ours, theirs):
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


@pytest.mark.parametrize("style", STYLES)
def test_the_kernels_run_forward_and_the_gradient_is_the_float_models(style):
    source = in_style(style)
    gradient, total = input_gradient(source, X, TARGET)
    assert total == pytest.approx((run_plain(source, x=X)[0] * TARGET).sum(), abs=1e-4)
    # Rounding moves a few values across a kink, and makes ties in MaxPool.
    assert distance(gradient, input_gradient(network(), X, TARGET)[0]) < 0.25
    diagnosis = ortlab.load(source).diagnose()
    assert not diagnosis.blockers and "straight through" in repr(diagnosis)


def test_rounding_has_torchs_straight_through_gradient():
    text = """g (float[n, 4] x) => (float[n, 4] y) {
        q = QuantizeLinear(x, step, zero)  t = Transpose(q)  u = Transpose(t)
        y = DequantizeLinear(u, step, zero)
    }"""
    step, zero, x = np.float32([0.01, 0.02, 0.005, 0.1]), np.int8([3, -128, 0, 120]), normal(50, 4)
    leaf = torch.tensor(x, requires_grad=True)
    rounded = torch.fake_quantize_per_channel_affine(
        leaf, torch.tensor(step), torch.tensor(zero).int(), 1, -128, 127
    )
    (rounded * torch.tensor(x[::-1].copy())).sum().backward()
    gradient, _ = input_gradient(graph(text, step=step, zero=zero), x, x[::-1].copy())
    np.testing.assert_allclose(gradient, leaf.grad, atol=1e-6)
    assert 0.1 < (gradient == 0).mean() < 0.9


@pytest.mark.parametrize("style", STYLES)
def test_quantized_weights_are_listed_and_dequantizing_lets_all_learn(style):
    source = in_style(style)
    model, floats = ortlab.load(source), ortlab.load(source, dequantize=True)
    weight = model.parameters["fc1.weight"]
    assert not weight.trainable and "add_lora" in weight.reason
    np.testing.assert_allclose(weight.value, WEIGHTS["onnx::MatMul_7"], atol=0.01)
    for change in (lambda: model.unfreeze("fc1.weight"), lambda: setattr(weight, "value", weight.value)):
        with pytest.raises(ortlab.ModelError, match="dequantize=True"):
            change()
    names = {name.replace("onnx::MatMul_7", "fc1.weight") for name in WEIGHTS}
    assert {name for name, each in model.parameters.items() if each.kind == "weight"} == names
    assert set(floats.trainable) == names
    np.testing.assert_array_equal(floats.parameters["fc1.weight"].value, weight.value)
    session = ortlab.Session(floats, "mse", threads=1)
    assert distance(session.predict(X), run_plain(network(), x=X)[0]) < 0.03
    assert session.check_gradients(X[:4], TARGET[:4]).ok


@pytest.mark.parametrize("style", STYLES)
def test_adapters_stay_beside_the_integer_kernels(style, tmp_path):
    source = in_style(style)
    model = ortlab.load(source).add_lora(rank=4, alpha=8)
    assert set(model.trainable) == {f"fc{layer}.lora_{side}" for layer in "12" for side in "AB"}
    session = ortlab.Session(model, "mse", ortlab.optim.AdamW(0.02), threads=1)
    (before,) = run_plain(source, x=X)
    np.testing.assert_allclose(session.predict(X), before, atol=1e-6)
    losses = [session.step(X, TARGET) for _ in range(40)]
    assert losses[-1] < 0.5 * losses[0]

    model.save(tmp_path / "m.onnx"), session.save(tmp_path / "s"), model.save_adapter(tmp_path / "a")
    onnx.checker.check_model(tmp_path / "m.onnx")
    tuned = session.predict(X)
    np.testing.assert_allclose(run_plain(tmp_path / "m.onnx", x=X)[0], tuned, atol=1e-5)
    kernels = ops(optimized(tmp_path / "m.onnx", tmp_path / "o.onnx"))
    assert sum(op in kernels for op in ("MatMulIntegerToFloat", "DynamicQuantizeMatMul", "QGemm"))
    twins = [
        ortlab.Session.load(tmp_path / "s").model,
        ortlab.load(source).load_adapter(tmp_path / "a"),
        ortlab.load(tmp_path / "m.onnx").load_adapter(tmp_path / "a"),
    ]
    for twin in twins:
        np.testing.assert_allclose(ortlab.Session(twin, "mse").predict(X), tuned, atol=1e-5)
    floats = ortlab.load(tmp_path / "m.onnx", dequantize=True)
    with pytest.raises(ortlab.UsageError, match="already"):
        floats.add_lora("fc1.weight")
    floats.save(tmp_path / "f.onnx")
    assert distance(run_plain(tmp_path / "f.onnx", x=X)[0], tuned) < 0.5 * distance(tuned, before)


def packed(codes, bits):
    per_byte = 8 // bits
    codes = np.pad(codes, [*[(0, 0)] * (codes.ndim - 1), (0, -codes.shape[-1] % per_byte)])
    return sum(codes[..., at::per_byte] << (bits * at) for at in range(per_byte)).astype(np.uint8)


@pytest.mark.parametrize(
    ("bits", "inputs", "zeros", "shuffled"),
    [
        *((4, 32, None, False), (4, 40, "packed", False), (4, 48, "float", False), (4, 48, "float", True)),
        *((8, 32, "packed", False), (2, 48, None, False)),
    ],
)
def test_n_bit_matrices(bits, inputs, zeros, shuffled):
    random, blocks = np.random.default_rng(0), -(-inputs // 16)
    codes, scales = random.integers(0, 2**bits, (5, blocks, 16)), normal(5, blocks) / 2**bits
    zero = random.integers(0, 2**bits, (5, blocks)) if zeros else np.full((5, blocks), 2 ** (bits - 1))
    groups = random.permutation(np.arange(inputs) // 16) if shuffled else np.arange(inputs) // 16
    matrix = np.float32((codes.reshape(5, -1)[:, :inputs] - zero[:, groups]) * scales[:, groups]).T
    tensors = {"w_Q4": packed(codes, bits), "scales": scales.reshape(-1), "fc.bias": normal(5)}
    if zeros:
        tensors["zeros"] = (packed(zero, bits) if zeros == "packed" else np.float32(zero)).reshape(-1)
    if shuffled:
        tensors["groups"] = np.int32(groups)
    text = f"""g (float[n, 3, {inputs}] x) => (float[n, 3, 5] y) {{
        y = com.microsoft.MatMulNBits<K={inputs}, N=5, bits={bits}, block_size=16>(
            x, w_Q4, scales, {"zeros" if zeros else ""}, {"groups" if shuffled else ""}, "fc.bias")
    }}"""
    source, x, direction = graph(text, **tensors), normal(2, 3, inputs), normal(2, 3, 5)
    gradient, total = input_gradient(source, x, direction)
    assert total == pytest.approx(((x @ matrix + normal(5)) * direction).sum(), abs=1e-4)
    np.testing.assert_allclose(gradient, direction @ matrix.T, atol=1e-5)
    for model in (ortlab.load(source), ortlab.load(source, dequantize=True)):
        np.testing.assert_allclose(model.parameters["w"].value, matrix, atol=1e-6)
        np.testing.assert_allclose(ortlab.Session(model, "mse").predict(x), x @ matrix + normal(5), atol=1e-4)
        assert "fc.bias" in model.trainable


def test_a_packed_embedding_table():
    codes, scales = np.random.default_rng(0).integers(0, 16, (7, 32)), normal(7, 2)
    text = """g (int64[n, t] i) => (float[n, t, 32] y) {
        e = com.microsoft.GatherBlockQuantized<block_size=16>("table.weight_Q4", i, scales)
        y = Mul(e, "gain.weight")
    }"""
    source = graph(text, **{"table.weight_Q4": packed(codes, 4), "scales": scales, "gain.weight": normal(32)})
    ids, table = np.array([[1, 6, 0]]), (codes - 8) * scales.repeat(16, 1)
    for model in (ortlab.load(source), ortlab.load(source, dequantize=True)):
        np.testing.assert_allclose(model.parameters["table.weight"].value, table, atol=1e-6)
        np.testing.assert_allclose(
            ortlab.Session(model, "mse").predict(ids), table[ids] * normal(32), atol=1e-5
        )


def test_a_fused_and_quantized_transformer(tmp_path):
    text = """g (int32[n, t] ids, int32[n, t] mask) => (float[n, t, 16] y) {
        [embed] e, lengths = com.microsoft.EmbedLayerNormalization(ids, , words, places, , gain, shift, mask)
        [mix] y = com.microsoft.Attention<num_heads=2>(e, "qkv.weight", "qkv.bias", lengths)
    }"""
    tensors = {
        "words": normal(9, 16),
        "places": normal(6, 16),
        "gain": 1 + normal(16) / 8,
        "shift": normal(16) / 4,
    }
    fused = graph(text, 17, **tensors, **{"qkv.weight": normal(16, 48) / 5, "qkv.bias": normal(48) / 4})
    feeds = {"ids": np.int32([[1, 2, 3, 0], [4, 5, 6, 8]]), "mask": np.int32([[1, 1, 0, 0], [1, 1, 1, 1]])}
    source = quantized(copy.deepcopy(fused), weight_type=UINT8, extra_options={"DefaultTensorType": 1})
    assert {"QAttention", "QEmbedLayerNormalization"} <= set(ops(source))
    target, found = normal(2, 4, 16), []
    for model in (ortlab.load(fused), ortlab.load(source), ortlab.load(source, dequantize=True)):
        session = ortlab.Session(model, "mse", threads=1)
        before = session.predict(feeds)
        assert distance(before, run_plain(fused, **feeds)[0]) < 0.03
        bias = session.gradients(feeds, target)["qkv.bias"]
        model.add_lora()
        np.testing.assert_allclose(session.predict(feeds), before, atol=1e-5)
        found.append({"bias": bias, **session.gradients(feeds, target)})
        session.step(feeds, target), model.save(tmp_path / "m.onnx")
        np.testing.assert_allclose(
            run_plain(tmp_path / "m.onnx", **feeds)[0], session.predict(feeds), atol=1e-4
        )
    for other in found[1:]:
        assert_close(other, found[0], 3e-3)


@pytest.mark.parametrize("per_channel", [False, True])
def test_a_quantized_lstm(per_channel):
    text = "g (float[5, 2, 4] x) => (float[5, 1, 2, 3] y) { [rnn] y, h, c = LSTM<hidden_size=3>(x, w, r, b) }"
    floats = graph(text, 17, w=normal(1, 12, 4) / 2, r=normal(1, 12, 3) / 2, b=normal(1, 24) / 2)
    source = quantized(copy.deepcopy(floats), per_channel=per_channel, weight_type=UINT8)
    x, direction = normal(5, 2, 4), normal(5, 1, 2, 3)
    assert "DynamicQuantizeLSTM" in ops(source)
    assert distance(input_gradient(source, x, direction)[0], input_gradient(floats, x, direction)[0]) < 0.03
    decoded = ortlab.Session(ortlab.load(source, dequantize=True), "mse").predict(x)
    assert distance(decoded, run_plain(floats, x=x)[0]) < 0.03


@pytest.mark.parametrize("style", ["QDQ", "QLinear"])
def test_dequantizing_brings_back_a_relu6_that_the_range_stood_for(style):
    text = (
        "g (float[n, 4] x) => (float[n, 4] y) { h = MatMul(x, w)  c = Clip(h, low, high)  y = MatMul(c, v) }"
    )
    floats = graph(
        text, 17, w=normal(4, 4) * 4, v=normal(4, 4, seed=1), low=np.float32(0), high=np.float32(6)
    )
    x = normal(64, 4)
    source = quantized(copy.deepcopy(floats), {"x": x}, **STYLES[style])
    assert "Clip" not in ops(source)
    decoded = ortlab.Session(ortlab.load(source, dequantize=True), "mse").predict(3 * x)
    assert distance(decoded, run_plain(floats, x=3 * x)[0]) < 0.04
