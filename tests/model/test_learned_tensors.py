"""Which tensors were learned, wherever a file keeps them."""

import numpy as np
import onnx
import pytest

import ortlab
from support import graph, normal, run_plain

STEPS = np.arange(64)
WAVES = np.exp(-2j * np.pi * np.outer(np.arange(33), STEPS) / 64) * np.hanning(65)[:64]
FILTERS = {
    "STFT": np.concatenate([WAVES.real, WAVES.imag]),
    "low-pass": (np.sinc((STEPS - 31.5) / 2) * np.kaiser(64, 8))[None],
    "constant-Q": np.array(
        [np.cos(STEPS * f + 1) * np.exp(-((STEPS - 30) ** 2) * f / 40) for f in (0.5, 0.8, 1.2)]
    ),
    "mel": np.array([np.maximum(1 - abs(STEPS - centre) / 4.5, 0) for centre in range(4, 60, 5)]),
}


def reasons(text, **tensors):
    model = ortlab.load(graph(text, **{name: np.float32(array) for name, array in tensors.items()}))
    return {name: each.reason for name, each in model.parameters.items() if not each.trainable}


@pytest.mark.parametrize("name", FILTERS)
@pytest.mark.parametrize("op", ["Conv", "MatMul"])
def test_a_filter_bank_is_frozen_and_a_learned_first_layer_is_not(name, op):
    text = f"g (float[n, 1, 64] x) => (float[] y) {{ f = {op}(x, bank)  s = Flatten(f)  y = MatMul(s, w) }}"
    rows = np.tile(FILTERS[name], (2, 1))
    bank, w = rows[:, None] if op == "Conv" else rows.T, normal(len(rows), 2)
    assert "filter" in reasons(text, bank=bank, w=w)["bank"]
    assert reasons(text, bank=bank + normal(*bank.shape) / 20, w=w) == {}


def test_a_scaler_is_frozen_and_a_first_layer_norm_or_position_table_is_not():
    text = "g (float[n, 5, 3] x) => (float[] y) {{ {}  a = Mul(h, p)  b = Add(a, q)  y = MatMul(b, w) }}"
    tensors = {"p": normal(3), "q": normal(3) + 1, "w": normal(3, 2)}
    assert reasons(text.format("h = Identity(x)"), **tensors) == dict.fromkeys("pq", "scales the input")
    assert reasons(text.format("m = ReduceMean(x)  h = Sub(x, m)"), **tensors) == {}
    assert reasons(text.format("h = Identity(x)"), **tensors | {"p": np.ones(3), "q": normal(5, 3)}) == {}


def test_a_detectors_decoding_tables_are_frozen_and_its_last_layer_is_not():
    text = """g (float[n, 36, 3] x) => (float[] y, float[] z) {
        m = MatMul(x, w)  h = Add(m, b)  s = Sigmoid(h)  c = Add(s, cells)  y = Mul(c, priors)
        d = MatMul(x, v)  p = Softmax(d)  z = MatMul(p, bins)
    }"""
    cells = np.indices((6, 6)).reshape(2, -1).T
    frozen = reasons(
        text,
        w=normal(3, 2),
        b=normal(2),
        v=normal(3, 8),
        cells=cells,
        priors=(cells + 0.5) / 7,
        bins=np.arange(8)[:, None],
    )
    assert frozen == dict.fromkeys(["cells", "priors", "bins"], "a fixed table for decoding")


W = "float[3, 3] {0.1, 0.7, -0.3, 0.2, 0.9, -0.5, 0.4, -0.8, 0.6}"
V = W.replace("0.", "1.")
FUNCTION = '<domain: "local", opset_import: ["": 20, "local": 1]>'
NESTED = {
    "branches": f"""{{ s = ReduceSum<keepdims=0>(x)  z = Sub(s, s)  c = Less(s, z)  y = If(c) <
        then_branch = a () => (float[] p) {{ w = Constant<value={W}>()  p = MatMul(x, w) }},
        else_branch = b () => (float[] q) <{V.replace("] {", "] w = {")}>
            {{ q = MatMul(x, w) }}> }}""",
    "loop": f"""{{ n = Constant<value=int64 {{2}}>()  y = Loop(n, "", x) <
        body = b (int64 i, bool c, float[] h) => (bool d, float[] o) {{ d = Identity(c)
            w = Constant<value={W}>()  b = Constant<value=float[3] {{0.3, 0.1, -0.2}}>()
            m = MatMul(h, w)  a = Add(m, b)  o = Tanh(a) }}> }}""",
    "functions": f"""{{ h = local.Outer(x)  y = local.Inner(h) }}
        {FUNCTION} Outer (x) => (y) {{ w = Constant<value={V}>()  h = MatMul(x, w)  y = local.Inner(h) }}
        {FUNCTION} Inner (x) => (y) {{ w = Constant<value={W}>()  h = MatMul(x, w)  y = Tanh(h) }}""",
    "attributes": f"""{{ h = local.Layer<w={W}>(x)  y = local.Layer<w={V}>(h) }}
        {FUNCTION} Layer <w> (x) => (y) {{ m = Constant<value: tensor = @w>()
            h = MatMul(x, m)  y = Tanh(h) }}""",
}


@pytest.mark.parametrize("name", NESTED)
def test_weights_in_bodies_and_functions_learn_and_are_saved(name, tmp_path):
    source, x = graph(f"g (float[n, 3] x) => (float[n, 3] y) {NESTED[name]}"), normal(4, 3) / 3
    session = ortlab.Session(ortlab.load(source), "mse", ortlab.optim.SGD(0.1))
    np.testing.assert_allclose(session.predict(x), run_plain(source, x=x)[0], atol=1e-6)
    assert len(session.model.trainable) == 2 and session.check_gradients(x, -x).ok
    assert session.step(x, -x) > session.step(x, -x)
    session.model.save(tmp_path / "saved.onnx")
    onnx.checker.check_model(tmp_path / "saved.onnx")
    np.testing.assert_allclose(run_plain(tmp_path / "saved.onnx", x=x)[0], session.predict(x), atol=1e-6)
    assert len(ortlab.load(tmp_path / "saved.onnx").trainable) == 2


def test_a_gradient_that_ends_at_a_zero_slope_names_the_node():
    text = """g (float[n, 3] x) => (float[n, 3] y) {
        d = MatMul(x, durations)  [test] c = Less(d, x)  [rounds] r = Ceil(d)
        k = Where(c, r, x)  y = MatMul(k, w)
    }"""
    diagnosis = ortlab.load(graph(text, durations=normal(3, 3), w=normal(3, 3) + 1)).diagnose()
    assert diagnosis.ends == {"durations": ("rounds", "test")}
    assert "'durations' from any output, since the node 'rounds' (Ceil) has a slope of zero" in repr(
        diagnosis
    )


def test_saving_in_16_bits_warns_if_that_loses_what_was_learned(tmp_path):
    model = ortlab.load(
        graph("g (float16[n, 8] x) => (float16[] y) { y = MatMul(x, w) }", w=np.float16(normal(8, 8)))
    )
    first = model.parameters["w"].value
    model.parameters["w"].value = first + 0.01
    model.save(tmp_path / "saved.onnx")
    model.parameters["w"].value = first + 1e-5
    with pytest.warns(UserWarning, match="16-bit type, and rounding"):
        model.save(tmp_path / "saved.onnx")


def quantized_classifier(form, folder):
    from onnxruntime import quantization

    text = """g (float[n, 4] x) => (float[n, 3] y) {
        a = MatMul(x, w)  h = Relu(a)  m = MatMul(h, v)  z = Add(m, b)  y = Softmax(z) }"""
    source = graph(text, 17, w=normal(4, 16), v=normal(16, 3), b=normal(3))
    del source.opset_import[1:]
    onnx.save(source, folder / "float.onnx")
    paths = folder / "float.onnx", folder / "quantized.onnx"
    if form == "dynamic":
        quantization.quantize_dynamic(*paths)
    else:
        batches = iter([{"x": normal(32, 4)}])
        reader = type("Reader", (), {"get_next": lambda self: next(batches, None)})()
        types = dict.fromkeys(["activation_type", "weight_type"], quantization.QuantType.QUInt8)
        quantization.quantize_static(*paths, reader, quant_format=quantization.QuantFormat[form], **types)
    return paths[1]


@pytest.mark.parametrize("form", ["dynamic", "QDQ", "QOperator"])
def test_a_new_head_on_a_quantized_classifier_takes_the_features(form, tmp_path):
    model = ortlab.load(quantized_classifier(form, tmp_path)).replace_head(5)
    weight, bias = (model.parameters[name].value for name in model.trainable)
    x = normal(32, 4)
    expected = np.exp(np.maximum(x @ normal(4, 16), 0) @ weight.T + bias)
    np.testing.assert_allclose(
        ortlab.Predictor(model)(x), expected / expected.sum(1, keepdims=True), atol=0.03
    )
