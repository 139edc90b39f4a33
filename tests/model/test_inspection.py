import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import ortlab
from support import assert_same, export, graph, mlp, mlp_graph, normal, points, torch_twin, weights


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(2, 4, 3, groups=2), nn.ConvTranspose2d(4, 4, 2, 2), nn.Flatten())
        self.blocks = nn.Sequential(
            *(nn.Sequential(nn.Linear(256, 256), nn.LayerNorm(256), nn.ReLU()) for _ in range(3))
        )
        self.out = nn.Linear(256, 3)
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.1)

    def forward(self, x):
        return self.out(self.blocks(self.stem(x)))


X = torch.randn(5, 2, 6, 6)


@pytest.fixture(scope="module", params=["from_torch", 13, 20])
def pair(request):
    module = Net().eval()
    if request.param == "from_torch":
        return module, ortlab.from_torch(module, X)
    return module, ortlab.load(export(module, (X,), opset_version=request.param))


def test_the_summary_counts_what_torch_counts(pair):
    module, model = pair
    with FlopCounterMode(display=False) as counter:
        module(X)
    summary = model.copy().freeze("stem.*").summary(X, depth=2)
    frame = summary.to_frame().set_index("module")
    assert (
        summary.multiply_adds == counter.get_total_flops() // 2 == frame[frame.depth == 0].multiply_adds.sum()
    )
    assert summary.parameters == sum(each.numel() for each in module.parameters())
    assert (
        summary.frozen == frame.parameters["stem"] == sum(each.numel() for each in module.stem.parameters())
    )
    assert frame.output_shape["blocks.1"] == (5, 256) and frame.trainable["out"] == 771
    assert summary.memory["optimizer"] == 8 * summary.trainable and "blocks" in repr(model)


def test_freezing_spares_activations():
    model, x = mlp(), normal(10, 4)
    assert model.summary(x).memory["activations"] == 4 * 10 * (8 + 3)  # The hidden layer and the output.
    assert model.freeze().summary(x).memory["activations"] == 0


def test_a_tied_weight_counts_once():
    text = "g (int64[n] i) => (float[n, 9] y) { e = Gather(table, i)  y = MatMul(e, out) }"
    summary = ortlab.load(graph(text, table=normal(9, 6), out=normal(9, 6).T)).summary()
    assert summary.parameters == 54 and [row.parameters for row in summary.rows] == [54, 0]


def test_what_is_unknown_is_not_counted_as_zero():
    text = "g (float[n, 4] x) => (float[n, 3] y) { c = ortlab.test.Mystery(x)  y = MatMul(c, w) }"
    model = ortlab.load(graph(text, w=normal(4, 3)))
    assert model.summary().multiply_adds is None and "? multiply-adds" in repr(model)


def test_intermediates_are_torchs(pair):
    module, model = pair
    found = model.intermediates(X, "stem", "blocks.?")
    assert list(found) == ["stem", "blocks.0", "blocks.1", "blocks.2"]
    np.testing.assert_allclose(found["blocks.1"], module.blocks[:2](module.stem(X)).detach(), atol=1e-5)


def test_intermediates_by_tensor_and_before_a_missing_operator():
    source = mlp_graph(dropout=True)
    source.graph.node[-1].domain = "ortlab.test"
    with pytest.warns(UserWarning, match="start frozen"):
        model = ortlab.load(source)
    x = normal(3, 4)
    found = model.intermediates(x, "x", "a", "h")
    np.testing.assert_allclose(found["a"], x @ normal(8, 4).T / 2 + normal(8) / 2, atol=1e-6)
    assert_same({"h": found["h"], "x": found["x"]}, {"h": np.maximum(found["a"], 0), "x": x})
    assert list(mlp().intermediates(x)) == ["a", "h", "logits", "x"]
    with pytest.raises(ortlab.UsageError, match="Did you mean 'logits'"):
        model.intermediates(x, "logit")


def test_input_gradients_are_torchs_and_change_nothing():
    model, (x, y) = mlp(dropout=True).freeze("w1"), points()
    given = torch.tensor(x, requires_grad=True)
    nn.functional.cross_entropy(torch_twin(model)[1](given), torch.from_numpy(y)).backward()
    np.testing.assert_allclose(ortlab.Session(model).input_gradients(x, y)["x"], given.grad, atol=1e-7)
    assert_same(weights(model), weights(mlp()))
    tokens = ortlab.load(graph("g (int64[n] i) => (float[n, 3] y) { y = Gather(w, i) }", w=normal(5, 3)))
    with pytest.raises(ortlab.ModelError, match="no float input"):
        ortlab.Session(tokens).input_gradients([0], [0])


def test_profiles_name_the_users_nodes(in_empty_folder):
    source, name = mlp_graph(), 'a "quoted" \\ name#1\n'
    source.graph.node[0].name = name
    model = ortlab.load(source)
    assert set(model.profile()) == set(model.profile(points()[0], runs=1)) == {name, "h", "logits"}
    frame = ortlab.Session(model.freeze("?1")).profile(*points(4000)).to_frame().set_index("node")
    assert frame.backward_ms["logits"] > 0 == frame.backward_ms[name] and frame.forward_ms["loss"] > 0
    assert not list(in_empty_folder.iterdir())


@pytest.mark.parametrize(
    ("preset", "count", "wanted"),
    [
        ("head", 1, lambda name: name.startswith("out")),
        ("biases", 1, lambda name: name.endswith("bias")),
        ("norms", 1, lambda name: name.startswith("blocks") and ".1." in name[8:]),
        ("blocks", 2, lambda name: name.startswith(("blocks.1", "blocks.2", "out"))),
        ("none", 1, lambda name: False),
        ("all", 1, lambda name: True),
    ],
)
def test_presets(pair, preset, count, wanted):
    module, model = pair
    assert set(model.copy().preset(preset, count).trainable) == set(
        filter(wanted, dict(module.named_parameters()))
    )


def test_a_refused_choice_changes_nothing():
    model = mlp().train_only("w2")
    for call in (
        lambda: model.preset("norms"),
        lambda: model.preset("heads"),
        lambda: model.train_only("w1", "w3"),
    ):
        with pytest.raises(ortlab.UsageError):
            call()
    assert model.trainable == ["w2"]


def test_graphs_past_the_limits_are_refused(monkeypatch):
    calls = "".join(
        f'<domain: "local", opset_import: ["": 20, "local": 1]> F{at} (a) => (b) '
        f"{{ c = local.F{at + 1}(a)  b = local.F{at + 1}(c) }}"
        for at in range(30)
    )
    with pytest.raises(ortlab.ModelError, match="over 24 levels"):
        ortlab.load(graph("g (float[n] x) => (float[n] y) { y = local.F0(x) }" + calls))
    cyclic = graph("g (float[n] x) => (float[n] y) { a = Add(x, y)  y = Relu(a) }")
    with pytest.raises(ortlab.ModelError, match="cycle"):
        ortlab.load(cyclic)
    monkeypatch.setattr("ortlab.graph.walking.MAX_NODES", 2)
    with pytest.raises(ortlab.ModelError, match="over 2 nodes"):
        mlp()
