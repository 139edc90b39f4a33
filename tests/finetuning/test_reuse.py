"""The oracle is the same run with `cache_mb=0`."""

import numpy as np
import pytest
import torch
from torch import nn

import ortlab
from ortlab.step.feature_cache import FeatureCache
from support import assert_close, export, graph, normal, weights

X, Y = normal(40, 16), np.arange(40) % 3


@pytest.fixture
def computed(monkeypatch):
    """How many samples each run of a first part took, without those of its trial."""
    counts, compute = [], FeatureCache._compute

    def counting(self, inputs, rows):
        counts.extend([len(rows)] * hasattr(self, "_rest"))
        return compute(self, inputs, rows)

    monkeypatch.setattr(FeatureCache, "_compute", counting)
    return counts


def backbone(middle="m = Tanh(h)", **more):
    text = f"""g (float[n, 16] x) => (float[n, 3] y) {{
        a = MatMul(x, w0)  r = Relu(a)  h = MatMul(r, w1)  {middle}
        f = MatMul(m, w2)  y = MatMul(f, head) }}"""
    tensors = {
        "w0": normal(16, 400) / 4,
        "w1": normal(400, 400) / 20,
        "w2": normal(400, 8) / 20,
        "head": normal(8, 3),
    }
    return ortlab.load(graph(text, **tensors, **more)).freeze().unfreeze("head")


def compare(model, data=(X, Y), **settings):
    results = []
    for cache_mb in (0, settings.pop("cache_mb", 1024)):
        session = ortlab.Session(model.copy(), optimizer=ortlab.optim.SGD(0.05))
        own = (np.copy(data[0]) if isinstance(data[0], np.ndarray) else data[0], data[1])
        session.data = own
        history = session.fit(own, **{"epochs": 4, "batch_size": 16} | settings, cache_mb=cache_mb)
        validated = [epoch.get("val_loss", 0) for epoch in history.epochs]
        results.append(weights(session.model) | {"loss": history.loss, "validation": validated})
    assert_close(*results, 2e-5)


def test_each_sample_is_computed_once(computed):
    compare(backbone(), validation=(X[:9] + 1, Y[:9]))
    assert sum(computed) == 40 + 9


def test_the_budget_holds(computed):
    compare(backbone(), cache_mb=10 * (8 * 4 + 200) / 2**20)
    assert sum(computed) == 40 + 3 * 30


def each_epoch(*actions):
    return lambda session: actions[len(session.history.epochs) - 1](session)


def scale(name):
    def action(session):
        session.model.parameters[name].value *= 0.5

    return action


def train_elsewhere(session):
    session.model.unfreeze("w1")
    ortlab.Session(session.model).step(X, Y)
    session.model.freeze("w1")


@pytest.mark.parametrize(
    "actions",
    [
        [lambda s: s.model.unfreeze("w2"), lambda s: s.model.unfreeze(), lambda s: s.model.freeze("w?"), id],
        [scale("w0"), scale("w1"), id, scale("w2")],
        [train_elsewhere, id, train_elsewhere, id],
        [lambda s: np.negative(s.data[0][:7], out=s.data[0][:7])] * 4,
    ],
    ids=["toggles", "assigned values", "another session", "data changed in place"],
)
def test_results_stay_the_same_after_a_change_in_mid_run(actions, computed):
    compare(backbone(), validation=(X[:9], Y[:9]), callbacks=each_epoch(*actions))
    assert computed


AXIS, BACK, FAR = np.array([0]), np.array([-1]), np.array([-999])
COUPLINGS = {
    "mean": ("c = ReduceMean(h, axis)  m = Sub(h, c)", {"axis": AXIS}),
    "rare": ("p = ReduceMax(h)  q = Max(p, top)  m = Div(h, q)", {"top": np.float32(3.5)}),
    "softmax": ("m = Softmax<axis=0>(h)", {}),
    "running sum": ("m = CumSum(h, axis)", {"axis": np.array(0)}),
    "attention": ("s = Gemm<transB=1>(h, h)  p = Softmax(s)  m = MatMul(p, h)", {}),
    "reversal": (
        "v = Slice(h, back, far, axis, back)  m = Add(h, v)",
        {"axis": AXIS, "back": BACK, "far": FAR},
    ),
    "batch size": ("s = Size(h)  c = Cast<to=1>(s)  l = Log(c)  m = Div(h, l)", {}),
    "place": (
        "s = Shape(h)  n = Gather(s, zero)  i = Range(zero, n, one)  c = Cast<to=1>(i)  "
        "u = Unsqueeze(c, back)  v = Add(h, u)  m = Sin(v)",
        {"zero": np.array(0), "one": np.array(1), "back": BACK},
    ),
    "dropout": ("m, kept = Dropout(h, ratio, on)", {"ratio": np.float32(0.5), "on": np.array(True)}),
    "batch norm": (
        "m, p, q = BatchNormalization<training_mode=1>(h, s, b, mean, var)",
        {name: np.abs(normal(400, seed=at)) for at, name in enumerate(["s", "b", "mean", "var"])},
    ),
}


@pytest.mark.parametrize("kind", COUPLINGS)
def test_nothing_is_reused_behind_noise_or_where_samples_meet(kind):
    middle, tensors = COUPLINGS[kind]
    compare(backbone(middle, **tensors), validation=(X[:9], Y[:9]))


@pytest.mark.slow
def test_a_transformer_is_reused_up_to_its_last_layer(computed):
    torch.manual_seed(0)
    layers = [nn.TransformerEncoderLayer(64, 2, 128, 0.0, batch_first=True) for _ in range(2)]
    module, tokens = nn.Sequential(nn.Embedding(20, 64), *layers), torch.randint(20, (40, 6))
    for model in (ortlab.from_torch(module, tokens), ortlab.load(export(module, (tokens,), dynamo=True))):
        compare(model.freeze().replace_head(3).unfreeze("2.linear2.*"), (tokens.numpy(), Y))
    assert sum(computed) == 2 * 40


def test_a_frozen_weight_follows_an_assignment():
    model = backbone().unfreeze("w0")
    session = ortlab.Session(model)
    session.step(X, Y)
    for _ in range(2):
        model.parameters["w1"].value *= -0.5
        assert session.evaluate((X, Y))["loss"] == pytest.approx(session.step(X, Y), rel=1e-5)
