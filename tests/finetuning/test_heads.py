import numpy as np
import onnx
import pytest
import torch
from torch import nn

import ortlab
from support import assert_same, export, graph, mlp, normal, points, run_plain, weights


def saved(model, folder):
    model.save(folder / "m.onnx")
    onnx.checker.check_model(folder / "m.onnx", full_check=True)
    return folder / "m.onnx"


def head_of(model, features, name="head"):
    return features @ model.parameters[f"{name}.weight"].value.T + model.parameters[f"{name}.bias"].value


CLASSIFIERS = {
    "linear": (lambda last: nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, last)), (3, 4)),
    "no bias": (
        lambda last: nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, last, bias=last == 5)),
        (3, 4),
    ),
    "softmax": (lambda last: nn.Sequential(nn.Linear(4, 6), nn.Linear(6, last), nn.Softmax(1)), (3, 4)),
    "tokens": (lambda last: nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, last)), (3, 2, 4)),
    "conv": (
        lambda last: nn.Sequential(
            nn.Conv2d(2, 6, 3), nn.AdaptiveAvgPool2d(1), nn.Conv2d(6, last, 1), nn.Flatten()
        ),
        (3, 2, 5, 5),
    ),
}


@pytest.mark.parametrize("how", ["opset 9", "opset 20", "dynamo", "from_torch"])
@pytest.mark.parametrize("kind", CLASSIFIERS)
@pytest.mark.slow
def test_a_swapped_head_is_torchs_new_last_layer(kind, how, tmp_path):
    make, shape = CLASSIFIERS[kind]
    old, x = make(7).eval(), torch.randn(shape)
    if how == "from_torch":
        model = ortlab.from_torch(old, x)
    else:
        model = ortlab.load(export(old, (x,), how == "dynamo", opset_version=9 if how == "opset 9" else 20))
    model.freeze().replace_head(5)
    new = make(5)
    last = [layer for layer in new if hasattr(layer, "weight")][-1]
    new[0].load_state_dict(old[0].state_dict())
    last.weight.data, last.bias.data = (
        torch.from_numpy(model.parameters[name].value) for name in model.trainable
    )
    assert len(weights(model)) == 4 and next(iter(model.outputs.values())).count(5) == 1
    (output,) = run_plain(saved(model, tmp_path), **{next(iter(model.inputs)): x.numpy()})
    np.testing.assert_allclose(output, new(x).detach(), atol=1e-6)


@pytest.mark.parametrize("opset", [9, 13, 18, 21])
def test_a_text_encoder_is_pooled_by_its_mask(opset, tmp_path):
    text = """g (int64[n, t] input_ids, int64[n, t] attention_mask) => (float[n, t, 6] last_hidden_state) {
        e = Gather(table, input_ids)  last_hidden_state = Tanh(e) }"""
    model = ortlab.load(graph(text, opset, table=normal(9, 6))).replace_head(3)
    ids, mask = np.array([[1, 2, 3], [4, 5, 0], [6, 6, 6]]), np.array([[1, 1, 1], [1, 1, 0], [0, 0, 0]])
    states = np.tanh(normal(9, 6)[ids])
    pooled = np.stack([states[0].mean(0), states[1, :2].mean(0), np.zeros(6)])
    (logits,) = run_plain(saved(model, tmp_path), input_ids=ids, attention_mask=mask)
    np.testing.assert_allclose(logits, head_of(model, pooled), atol=1e-6)
    assert model.outputs == {"logits": ("n", 3)}
    assert ortlab.Session(model).check_gradients((ids, mask), [0, 1, 2]).ok


@pytest.mark.parametrize(
    ("body", "x", "axes"),
    [
        ("c = Conv(x, w)  y = Relu(c)", normal(2, 3, 5, 5), (2, 3)),
        ("c = Conv(x, w)  r = Relu(c)  y = Transpose<perm=[0, 2, 3, 1]>(r)", normal(2, 3, 5, 5), (1, 2)),
        ("c = Conv(x, w)  y = Relu(c)", normal(2, 3, 8), (2,)),
    ],
)
def test_feature_maps_are_pooled_over_their_positions(body, x, axes):
    free = ", ".join("hw"[: x.ndim - 2])
    text = f"g (float[n, 3, {free}] x) => (float[n, ?, {', '.join('?' * (x.ndim - 2))}] y) {{ {body} }}"
    source = graph(text, w=normal(6, 3, *[2] * (x.ndim - 2)))
    model = ortlab.load(source).replace_head(4)
    pooled = run_plain(source, x=x)[0].mean(axes)
    np.testing.assert_allclose(ortlab.Session(model).predict(x), head_of(model, pooled), atol=1e-5)


@pytest.mark.parametrize("classes", [2, 3])
def test_a_scikit_learn_classifier_takes_new_classes(classes, tmp_path):
    from skl2onnx import to_onnx
    from sklearn.neural_network import MLPClassifier

    x, y = points(60)
    fitted = MLPClassifier((8,), solver="lbfgs", tol=1, random_state=0).fit(x, y % classes)
    model = ortlab.load(to_onnx(fitted, x[:1], target_opset=18)).replace_head(4)
    (chances,) = run_plain(saved(model, tmp_path), X=x)
    assert chances.shape == (60, 4) and np.allclose(chances.sum(1), 1)
    assert ortlab.Session(model).check_gradients(x[:4], [0, 1, 2, 3]).ok


def test_a_head_that_is_tied_to_the_embedding_leaves_the_embedding(tmp_path):
    text = "g (int64[n] i) => (float[n, 9] y) { e = Gather(table, i)  y = MatMul(e, out) }"
    model = ortlab.load(graph(text, table=normal(9, 6), out=normal(9, 6).T)).replace_head(2)
    (y,) = run_plain(saved(model, tmp_path), i=np.arange(3))
    np.testing.assert_allclose(y, head_of(model, normal(9, 6)[:3]), atol=1e-6)
    assert "out" not in model.parameters


def test_a_half_precision_model_gets_a_half_precision_head(tmp_path):
    text = "g (float16[n, 4] x) => (float16[n, 3] y) { h = MatMul(x, w)  y = Tanh(h) }"
    model = ortlab.load(graph(text, w=normal(4, 3).astype(np.float16))).replace_head(2)
    assert {t.data_type for t in onnx.load(saved(model, tmp_path)).graph.initializer} == {
        onnx.TensorProto.FLOAT16
    }


def test_an_open_session_follows_a_new_head_and_can_be_saved(tmp_path):
    model, (x, y) = mlp(), points()
    session = ortlab.Session(model)
    session.step(x, y)
    predictor, body = ortlab.Predictor(model), model.parameters["w1"].value
    for classes in (5, 6):
        model.replace_head(classes)
        session.save(tmp_path / "s")
        session.step(x, y + classes - 3)
    twin = ortlab.Session.load(tmp_path / "s")
    twin.step(x, y + 3)
    assert_same(weights(twin.model), weights(model))
    assert predictor(x).shape == (48, 6) and (model.parameters["w1"].value != body).any()
    session.reset()
    np.testing.assert_array_equal(model.parameters["w1"].value, mlp().parameters["w1"].value)


def test_refusals_change_nothing():
    model = mlp()
    for arguments, cause in [({"classes": 0}, "whole number"), ({"classes": 2, "output": "logit"}, "logits")]:
        with pytest.raises(ortlab.UsageError, match=cause):
            model.replace_head(**arguments)
    session = ortlab.Session(model)
    session.start(points(), paused=True)
    with pytest.raises(ortlab.UsageError, match="during a run"):
        model.replace_head(2)
    session.stop()
    assert_same(weights(model), weights(mlp()))
    with pytest.raises(ortlab.ModelError, match="no axis of features"):
        ortlab.load(graph("g (float[n] x) => (float[n] y) { y = Relu(x) }")).replace_head(2)


@pytest.mark.slow
def test_the_public_minilm_file_is_pooled_as_sentence_transformers_does(tmp_path):
    from huggingface_hub import hf_hub_download

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    ids = np.array([[101, 2023, 2003, 102], [101, 2748, 102, 0]])
    feeds = {"input_ids": ids, "attention_mask": np.minimum(ids, 1), "token_type_ids": ids * 0}
    (states,) = run_plain(path, **feeds)
    model = ortlab.load(path).replace_head(3).add_lora("*.query.weight", "*.value.weight")
    session, pooled = ortlab.Session(model), np.stack([states[0].mean(0), states[1, :3].mean(0)])
    np.testing.assert_allclose(session.predict(feeds), head_of(model, pooled), atol=1e-5)
    assert len(model.trainable) == 2 + 2 * 12 and model.trainable[-1] == "head.bias"


BODY = "h = Gemm(x, w1)  a = Relu(h)  mean = Gemm(a, w2, b2)"
POLICIES = {
    "noise": ("s = Exp(scale)  n = RandomNormalLike(mean)  e = Mul(n, s)  y = Add(mean, e)", []),
    "learned noise": ("s = Gemm(a, w3)  n = RandomNormalLike(s)  e = Mul(s, n)  y = Add(mean, e)", []),
    "only a size": ("s = Gemm(a, w3)  size = Shape(s)  y = Expand(mean, size)", []),
    "two heads": ("value = Gemm(a, w3)  y = Concat<axis=1>(mean, value)", ["w3"]),
    "a scale": ("y = Mul(mean, scale)", ["scale"]),
    "a skip": ("skip = Gemm(x, w4)  both = Concat<axis=1>(mean, skip)  y = Tanh(both)", ["w4"]),
}


@pytest.mark.parametrize("form", POLICIES)
def test_the_preset_head_is_what_makes_the_output(form):
    tail, more = POLICIES[form]
    shapes = {"w1": (4, 8), "w2": (8, 2), "b2": (2,), "w3": (8, 2), "w4": (4, 2), "scale": (1, 2)}
    tensors = {name: normal(*shape, seed=at) for at, (name, shape) in enumerate(shapes.items())}
    model = ortlab.load(graph(f"g (float[n, 4] x) => (float[n, ?] y) {{ {BODY} {tail} }}", **tensors))
    assert model.preset("head").trainable == ["w2", "b2", *more]


def test_a_regressors_units_go_with_its_head():
    text = f"g (float[n, 4] x) => (float[n, 1] y) {{ {BODY} s = Mul(mean, spread)  y = Add(s, offset) }}"
    units = {"spread": np.float32(30), "offset": np.float32(500)}
    model = ortlab.load(graph(text, w1=normal(4, 8), w2=normal(8, 1), b2=normal(1), **units)).replace_head(3)
    features = np.maximum(normal(2, 4) @ normal(4, 8), 0)
    np.testing.assert_allclose(
        ortlab.Session(model).predict(normal(2, 4)), head_of(model, features), atol=1e-5
    )


def test_a_policy_gets_new_actions_within_the_old_limits():
    text = f"""g (float[n, 4] x) => (float version, float[n, 2] sampled, float[n, 2] action) {{ {BODY}
        version = Identity(three)  noise = RandomNormalLike(mean)  sampled = Add(mean, noise)
        limited = Clip(mean, least, three)  action = Div(limited, three) }}"""
    limits = {"three": np.float32(3), "least": np.float32(-3)}
    model = ortlab.load(graph(text, w1=normal(4, 8), w2=normal(8, 2), b2=normal(2), **limits)).replace_head(5)
    x = normal(6, 4) * 5
    actions = head_of(model, np.maximum(x @ normal(4, 8), 0)).clip(-3, 3) / 3
    np.testing.assert_allclose(ortlab.Predictor(model)(x)["action"], actions, atol=1e-5)
