"""Heads with class names, heads for each token or pixel, and pooling."""

import ast

import numpy as np
import onnx
import pytest
import torch
from onnxruntime.quantization import quantize_dynamic
from torch import nn
from torch.nn import functional

import ortlab
from support import export, graph, mlp, mlp_graph, normal, points, run_plain

ENCODER = """g (int64[n, t] input_ids, int64[n, t] attention_mask) => (float[n, t, 6] last_hidden_state) {
    e = Gather(table, input_ids)  last_hidden_state = Tanh(e) }"""
TEXTS = {"input_ids": np.array([[1, 2, 3], [4, 5, 0]]), "attention_mask": np.array([[1, 1, 1], [1, 1, 0]])}
STATES = np.tanh(normal(9, 6)[TEXTS["input_ids"]])
MEANS = np.stack([STATES[0].mean(0), STATES[1, :2].mean(0)])


def encoder(opset=20):
    return ortlab.load(graph(ENCODER, opset, table=normal(9, 6)))


def run_saved(model, folder, *arrays, **feeds):
    model.save(folder / "m.onnx")
    onnx.checker.check_model(folder / "m.onnx", full_check=True)
    return run_plain(folder / "m.onnx", **dict(zip(model.inputs, arrays, strict=False)), **feeds)[0]


def new_layer(model):
    return [torch.from_numpy(model.parameters[name].value) for name in model.trainable[-2:]]


LAYERS = {
    "Gemm": ("y = Gemm<transB=1, alpha=2.0, beta=0.5>(x, w, b)", (3, 4), (2, 4)),
    "MatMul": ("s = MatMul(x, w)  y = Add(b, s)", (4, 3), (2, 4)),
    "Conv": ("s = Conv(x, w, b)  y = Flatten(s)", (3, 4, 2), (2, 4, 2)),
    "temperature": ("s = Gemm(x, w, b)  c = Div(s, t)  y = Sigmoid(c)", (4, 3), (2, 4)),
}


@pytest.mark.parametrize("layer", LAYERS)
def test_a_class_that_keeps_its_name_keeps_its_scores(layer, tmp_path):
    body, matrix, shape = LAYERS[layer]
    text = f"g (float[n, {', '.join(map(str, shape[1:]))}] x) => (float[n, 3] y) {{ {body} }}"
    source, x = graph(text, w=normal(*matrix), b=normal(3), t=np.float32(3)), normal(*shape)
    model = ortlab.load(source)
    model.classes = ["cat", "dog", "owl"]
    model.replace_head(["owl", "fox", "cat", "elk"])
    before, after = run_plain(source, x=x)[0], run_saved(model, tmp_path, x)
    np.testing.assert_allclose(after[:, [2, 0]], before[:, [0, 2]], atol=1e-5)
    assert not np.allclose(after[:, 1], before[:, 1], atol=0.01)
    assert ortlab.load(tmp_path / "m.onnx").classes == ["owl", "fox", "cat", "elk"]


def test_a_quantized_layer_hands_its_rows_on(tmp_path):
    quantize_dynamic(mlp_graph(), tmp_path / "q.onnx")
    model, x = ortlab.load(tmp_path / "q.onnx"), points()[0]
    model.classes = ["a", "b", "c"]
    after = run_saved(model.replace_head(["c", "a"]), tmp_path, x)
    np.testing.assert_allclose(after, run_plain(tmp_path / "q.onnx", x=x)[0][:, [2, 0]], atol=0.03)


def test_names_decide_the_columns_of_text_labels():
    (x, y), model = points(), mlp()
    assert model.preprocessor is None
    model.classes = np.array(["z", "y", "x"])
    session = ortlab.Session(model)
    assert session.evaluate((x, np.array(["z", "y", "x"])[y])) == session.evaluate((x, y))
    assert model.preprocessor.classes == {"logits": ["z", "y", "x"]}
    assert model.replace_head(2).classes is None


@pytest.mark.parametrize(
    ("names", "cause"),
    [("abc", "list of names"), (["a", "a", "b"], "repeats"), ([], "empty"), (["a", None, "b"], "None")],
)
def test_bad_names_are_refused(names, cause):
    model = mlp()
    with pytest.raises(ortlab.UsageError, match=cause):
        model.classes = names
    with pytest.raises(ortlab.UsageError, match=cause):
        model.replace_head(names)
    with pytest.raises(ortlab.UsageError, match="2 names, but the output 'logits' has 3"):
        model.classes = ["a", "b"]
    assert model.classes is None and "w2" in model.parameters


def test_a_new_head_replaces_the_names_that_ultralytics_wrote(tmp_path):
    def stored(model):
        model.save(tmp_path / "m.onnx")
        return {each.key: each.value for each in onnx.load(tmp_path / "m.onnx").metadata_props}.get("names")

    source, (x, y) = mlp_graph(), points()
    onnx.helper.set_model_props(source, {"names": "{0: 'red', 1: 'green', 2: 'blue'}"})
    model = ortlab.load(source).replace_head(2)
    assert stored(model) is None
    ortlab.Session(model).step(x, np.array(["day", "it's night"])[y % 2])
    assert ast.literal_eval(stored(model)) == {0: "day", 1: "it's night"}
    assert stored(mlp().replace_head(["a", "b"])) is None


@pytest.mark.parametrize("opset", [9, 13, 21])
@pytest.mark.parametrize(("mode", "pooled"), [("mean", MEANS), ("first", STATES[:, 0])])
def test_pooling_is_that_of_sentence_transformers(mode, pooled, opset, tmp_path):
    model = encoder(opset).add_pooling("mean").add_pooling(mode)
    assert model.outputs == {"sentence_embedding": ("n", 6)}
    unit = functional.normalize(torch.tensor(pooled))
    np.testing.assert_allclose(run_saved(model, tmp_path, **TEXTS), unit, atol=1e-6)
    assert ortlab.Session(model, "mse").check_gradients(TEXTS, normal(2, 6)).ok
    # A head reads the vector before it is normalized, also in a saved file.
    model = ortlab.load(tmp_path / "m.onnx").replace_head(["ham", "spam"])
    logits = functional.linear(torch.tensor(pooled), *new_layer(model))
    np.testing.assert_allclose(run_saved(model, tmp_path, **TEXTS), logits, atol=1e-6)
    model.add_pooling(mode, normalize=False)
    np.testing.assert_allclose(run_saved(model, tmp_path, **TEXTS), pooled, atol=1e-6)


def test_a_model_without_positions_is_refused():
    with pytest.raises(ortlab.ModelError, match="no tokens or pixels"):
        mlp().add_pooling()
    with pytest.raises(ortlab.ModelError, match="pool=False needs"):
        mlp().replace_head(2, pool=False)
    with pytest.raises(ortlab.UsageError, match="'mean'"):
        encoder().add_pooling("means")


@pytest.mark.parametrize("start", [lambda m: m, lambda m: m.add_pooling(), lambda m: m.replace_head(2)])
def test_each_token_gets_a_prediction(start, tmp_path):
    model = start(encoder()).replace_head(["O", "B", "I", "X"], pool=False)
    assert model.outputs == {"logits": ("n", "t", 4)} and len(model.trainable) == 3
    logits = functional.linear(torch.tensor(STATES), *new_layer(model))
    np.testing.assert_allclose(run_saved(model, tmp_path, **TEXTS), logits, atol=1e-6)


class Pictures(nn.Module):
    """A convolution that halves a picture, and one of several ends."""

    def __init__(self, end):
        super().__init__()
        self.end, self.body = end, nn.Conv2d(3, 6, 2, stride=2)
        self.linear, self.conv, self.up = nn.Linear(6, 5), nn.Conv2d(6, 5, 1), nn.ConvTranspose2d(6, 5, 2, 2)

    def features(self, x):
        return self.body(x).relu()

    def forward(self, x):
        return ENDS[self.end](self, self.features(x), x)


def class_token(net, features, x):
    tokens = features.flatten(2).transpose(1, 2)
    return net.linear(torch.cat([tokens.mean(1, keepdim=True), tokens], 1)[:, 0])


ENDS = {
    "backbone": lambda net, features, x: features,
    "classifier": lambda net, features, x: net.linear(features.mean((2, 3))),
    "conv classifier": lambda net, features, x: net.conv(features.mean((2, 3), keepdim=True)).flatten(1),
    "transformer": class_token,
    "coarse": lambda net, features, x: net.conv(features),
    "resized": lambda net, features, x: functional.interpolate(
        net.conv(features), x.shape[-2:], mode="bilinear"
    ),
    "transposed": lambda net, features, x: net.up(features),
}


@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize("end", ENDS)
def test_each_pixel_gets_a_prediction(end, opset, tmp_path):
    net, x = Pictures(end).eval(), torch.randn(2, 3, 6, 10)
    model = ortlab.load(export(net, (torch.randn(1, 3, 8, 8),), free=(0, 2, 3), opset_version=opset))
    weight, bias = new_layer(model.freeze().replace_head(4, pool=False))
    if end == "transposed":
        right = functional.conv_transpose2d(net.features(x), weight, bias, 2)
    else:
        coarse = functional.conv2d(net.features(x), weight.reshape(4, 6, 1, 1), bias)
        right = functional.interpolate(coarse, (6, 10), mode="bilinear")
    np.testing.assert_allclose(run_saved(model, tmp_path, x.numpy()), right.detach(), atol=1e-5)
    assert ortlab.Session(model).check_gradients(x, np.arange(120).reshape(2, 6, 10) % 4).ok
    assert sum(each.size for each in model.parameters.values() if each.kind == "weight") == (
        78 + weight.numel() + 4
    )


@pytest.mark.parametrize("opset", [7, 9, 10])
def test_an_old_opset_resizes_by_a_factor(opset, tmp_path):
    text = "g (float[n, 3, 7, 7] x) => (float[n, 6, 3, 3] y) { c = Conv<strides=[2, 2]>(x, w)  y = Relu(c) }"
    model = ortlab.load(graph(text, opset, w=normal(6, 3, 2, 2))).replace_head(4, pool=False)
    x = normal(2, 3, 7, 7)
    assert run_saved(model, tmp_path, x).shape == (2, 4, 7, 7)
    np.testing.assert_allclose(ortlab.Session(model).predict(x), run_saved(model, tmp_path, x), atol=1e-5)


@pytest.mark.parametrize(
    ("tail", "opset", "old", "rearranged"),
    [
        ("s = Squeeze<axes=[2]>(c)  y = Transpose<perm=[0, 2, 1]>(s)", 11, 5, lambda c: c[:, :, 0].mT),
        ("y = Squeeze(c, two)", 13, 5, lambda c: c[:, :, 0]),
        ("y = Squeeze<axes=[1, 2]>(c)", 11, 1, lambda c: c[:, :, 0]),
        ("y = Reshape(c, shape)", 13, 5, lambda c: c[:, :, 0]),
        (
            "s = Squeeze(c, two)  y = Transpose<perm=[2, 0, 1]>(s)",
            13,
            5,
            lambda c: c[:, :, 0].permute(2, 0, 1),
        ),
    ],
)
def test_a_reader_keeps_its_layout(tail, opset, old, rearranged, tmp_path):
    port = "?, ?" if old == 1 else "?, ?, ?"
    text = f"g (float[n, 6, 1, 9] x) => (float[{port}] y) {{ c = Conv(x, w) {tail} }}"
    source = graph(text, opset, w=normal(old, 6, 1, 1), two=[2], shape=[0, 5, -1])
    model, x = ortlab.load(source).replace_head(7), normal(2, 6, 1, 9)
    right = rearranged(functional.conv2d(torch.tensor(x), *new_layer(model)))
    np.testing.assert_allclose(run_saved(model, tmp_path, x), right, atol=1e-5)


class Detector(nn.Module):
    """Two scales, each with a layer for the boxes and one for the classes, joined as YOLOv8 joins them."""

    def __init__(self, classes):
        super().__init__()
        self.body, self.classes = nn.Conv2d(3, 6, 1), classes
        self.boxes, self.scores = (nn.ModuleList(nn.Conv2d(6, n, 1) for _ in "ab") for n in (4, classes))

    def forward(self, x):
        fine = functional.silu(self.body(x))
        scales = zip(self.boxes, self.scores, (fine, functional.max_pool2d(fine, 2)), strict=True)
        maps = [torch.cat([boxes(each), scores(each)], 1) for boxes, scores, each in scales]
        joined = torch.cat([each.view(x.shape[0], 4 + self.classes, -1) for each in maps], 2)
        boxes, scores = joined.split([4, self.classes], 1)
        return torch.cat([boxes.exp(), scores.sigmoid()], 1)


@pytest.mark.parametrize(("opset", "free"), [(11, ()), (17, (0, 2, 3))])
def test_a_detector_gets_new_classes_and_keeps_its_boxes(opset, free, tmp_path):
    old, new, x = Detector(4), Detector(3), torch.randn(2, 3, 4, 4)
    source = export(old, (x,), free=free, opset_version=opset)
    onnx.helper.set_model_props(source, {"names": "{0: 'a', 1: 'b', 2: 'c', 3: 'd'}"})
    model = ortlab.load(source)
    assert {name.partition(".")[0] for name in model.preset("head").trainable} == {"boxes", "scores"}
    model.freeze().replace_head(["x", "d", "y"])
    assert model.trainable == [f"scores.{at}.{role}" for at in "01" for role in ("weight", "bias")]
    found = run_saved(model, tmp_path, x.numpy())
    np.testing.assert_allclose(found, ortlab.to_torch(model, new)(x).detach(), atol=1e-5)
    np.testing.assert_allclose(found[:, [0, 3, 5]], old(x).detach()[:, [0, 3, 7]], atol=1e-5)


def test_a_detector_with_joint_layers_is_refused():
    text = """g (float[n, 3, 2, 2] x) => (float[n, 16, 7] y) {
        c = Conv(x, w)  r = Reshape(c, shape)  s = Sigmoid(r)
        both = Concat<axis=2>(s, s)  y = Transpose<perm=[0, 2, 1]>(both) }"""
    source = graph(text, w=normal(14, 3, 1, 1), shape=[0, 7, -1])
    with pytest.raises(ortlab.ModelError, match="detector"):
        ortlab.load(source).replace_head(2)
