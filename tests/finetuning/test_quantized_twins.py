"""A quantized file beside the float file that it was made from."""

import copy
import functools

import numpy as np
import onnx
import pytest
import torch
from test_quantized import OPERATORS, STYLES, quantized
from torch import nn

import ortlab
from support import export, graph, normal, run_plain

X = normal(16, 4, 8)


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv1d(4, 8, 3, padding=1), nn.Sigmoid())
        self.left, self.right = nn.Conv1d(8, 8, 1), nn.Conv1d(8, 8, 3, padding=1, bias=False)
        self.rnn, self.mix = nn.LSTM(8, 6), nn.Linear(6, 5)
        self.head = nn.Sequential(nn.Flatten(), nn.Linear(40, 3))

    def forward(self, x):
        x = self.first(x)
        return self.head(
            self.mix(self.rnn((self.left(x) + self.right(x)).permute(2, 0, 1))[0]).transpose(0, 1)
        )


@functools.cache
def float_file():
    torch.manual_seed(0)
    return export(Network(), (torch.tensor(X),), opset_version=17)


def with_integer_bias(model):
    """Older quantizers round a convolution's bias in each run, and add it before the Cast."""
    nodes = {node.output[0]: node for node in model.graph.node}
    for add in [node for node in model.graph.node if node.op_type == "Add"]:
        scaled, bias = (nodes.get(name) for name in add.input)
        if scaled and bias and (scaled.op_type, bias.op_type) == ("Mul", "Reshape"):
            cast, name = nodes[scaled.input[0]], bias.input[0]
            steps = [
                ("Div", [name, scaled.input[1]]),
                ("Floor", []),
                ("Cast", []),
                ("Reshape", bias.input[1:]),
            ]
            for at, (op, more) in enumerate([*steps, ("Add", cast.input)]):
                inputs, form = [f"{name}{at - 1}"] if at else [], {"to": 6} if op == "Cast" else {}
                model.graph.node.append(
                    onnx.helper.make_node(op, [*inputs, *more], [f"{name}{at}"], f"{name}_{op}", **form)
                )
            cast.input[0], scaled.output[0] = f"{name}4", add.output[0]
            model.graph.node.remove(add), model.graph.node.remove(bias)
    return model


@functools.cache
def twin(style):
    if style == "dynamic, integer bias":
        return with_integer_bias(copy.deepcopy(twin("dynamic")))
    feeds = None if "dynamic" in style else {"in0": X}
    return quantized(copy.deepcopy(float_file()), feeds, "fused" in style, **STYLES[style])


def modules(model, inputs):
    paths = model.core.graph_info().outline.modules
    rows = model.summary(inputs, depth=20).rows
    return {r.module: (r.output_shape, r.parameters, r.multiply_adds) for r in rows if r.module in paths}


@pytest.mark.parametrize("style", ["dynamic", "dynamic, integer bias", "dynamic, fused", "QDQ", "QLinear"])
def test_it_has_the_weights_work_and_modules_of_its_float_twin(style):
    floats, integers = ortlab.load(float_file()), ortlab.load(twin(style))
    ours, theirs = integers.summary(X), floats.summary(X)
    assert (ours.parameters, ours.multiply_adds) == (theirs.parameters, theirs.multiply_adds)
    if "fused" not in style:  # The optimizer drops some names.
        assert modules(integers, X) == modules(floats, X)
        for name, value in floats.intermediates(X, "first", "left", "right", "mix", "head").items():
            np.testing.assert_allclose(integers.intermediates(X, name)[name], value, atol=0.03, err_msg=name)


def test_a_bias_that_is_added_as_integers_is_dequantized_too():
    model = ortlab.load(twin("dynamic, integer bias"), dequantize=True)
    assert model.trainable == ortlab.load(float_file()).trainable
    np.testing.assert_allclose(ortlab.Predictor(model)(X), run_plain(float_file(), in0=X)[0], atol=0.01)


@pytest.mark.parametrize("form", [{"activation_type": OPERATORS["activation_type"]}, OPERATORS])
@pytest.mark.parametrize("name", ["act", "/act/Clip_output_0"])
@pytest.mark.parametrize(("low", "high"), [(0, 2), (-2, 2), (-0.25, 1.25), (-1, 1000), (-1000, 3)])
def test_a_clip_that_was_folded_into_a_range_comes_back(low, high, name, form):
    text = f"""g (float[n, 8] x) => (float[n, 4] y) {{ ["/fc1/MatMul"] h = MatMul(x, w)
        "{name}" = Clip(h, low, high)  ["/fc2/MatMul"] y = MatMul("{name}", v) }}"""
    source = graph(text, 17, w=normal(8, 8), v=normal(8, 4), low=np.float32(low), high=np.float32(high))
    x = normal(64, 8) * 2
    decoded = ortlab.Predictor(ortlab.load(quantized(source, {"x": x}, **form), dequantize=True))(x)
    (right,) = run_plain(source, x=x)
    assert np.linalg.norm(decoded - right) < 0.03 * np.linalg.norm(right)


@pytest.mark.parametrize("form", [{"activation_type": OPERATORS["activation_type"]}, OPERATORS])
@pytest.mark.parametrize("low", [-0.7316, 0])
def test_a_range_that_may_have_been_a_clip_is_named_when_it_is_dropped(low, form):
    text = """g (float[n, 8] x) => (float[n, 4] y) { ["fc"] h = MatMul(x, w)
        act = Clip(h, low, high)  ["y"] y = MatMul(act, v) }"""
    source = graph(text, 17, w=normal(8, 8), v=normal(8, 4), low=np.float32(low), high=np.float32(1.2873))
    with pytest.warns(UserWarning, match="whether a Clip followed 'fc"):
        ortlab.load(quantized(source, {"x": normal(64, 8) * 2}, **form), dequantize=True)


@pytest.mark.parametrize("form", [{"activation_type": OPERATORS["activation_type"]}, OPERATORS])
@pytest.mark.parametrize("activation", [nn.ReLU6(), nn.Hardtanh(), nn.Hardtanh(-2, 4), nn.ReLU()], ids=str)
def test_the_activations_of_a_torch_export_come_back(activation, form):
    torch.manual_seed(0)
    module, x = (
        nn.Sequential(nn.Conv2d(3, 8, 1), activation, nn.Conv2d(8, 4, 1)),
        torch.randn(16, 3, 4, 4) * 20,
    )
    decoded = ortlab.load(quantized(export(module, (x,)), {"in0": x.numpy()}, **form), dequantize=True)
    with torch.no_grad():
        assert (ortlab.Predictor(decoded)(x) - module(x)).norm() < 0.03 * module(x).norm()


def test_codes_in_a_layout_of_their_own_are_not_read_as_plain_rows():
    text = """g (float[n, 32] x) => (float[n, 4] y) {
        y = com.microsoft.MatMulNBits<K=32, N=4, bits=4, block_size=32, weight_prepacked=1>(x, w, s) }"""
    source = graph(text, w=np.ones((4, 1, 16), np.uint8), s=np.ones((4, 1), np.float32))
    for read in (
        lambda: ortlab.load(source, dequantize=True),
        lambda: ortlab.load(source).parameters["w"].value,
    ):
        with pytest.raises(ortlab.ModelError, match=r"'w' cannot be decoded.*weight_prepacked"):
            read()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("repository", "inputs"),
    [
        ("Xenova/all-MiniLM-L6-v2", None),
        # So fast that each sound gets one frame in both files.
        ("onnx-community/Kokoro-82M-v1.0-ONNX", ([[1, 2, 3]], np.zeros((1, 256)), [100.0])),
    ],
)
def test_published_twins_agree(repository, inputs):
    from huggingface_hub import hf_hub_download

    floats, integers = (
        ortlab.load(hf_hub_download(repository, f"onnx/{name}.onnx")) for name in ("model", "model_quantized")
    )
    ours, theirs = (
        # The optimizer has cancelled a pair of transposes in Kokoro.
        {name: (sorted(shape), *counts) for name, (shape, *counts) in modules(model, inputs).items()}
        for model in (integers, floats)
    )
    assert ours == theirs
