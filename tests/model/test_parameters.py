import copy

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import ortlab
from support import assert_same, export, graph, mlp, mlp_graph, normal, points, run_plain, weights


def test_patterns():
    model = mlp()
    assert model.trainable == ["w1", "b1", "w2", "b2"]
    assert model.freeze("w*").trainable == ["b1", "b2"]
    assert model.freeze().unfreeze("?2", "b1").trainable == ["b1", "w2", "b2"]
    model.parameters["b1"].trainable = False
    assert model.trainable == ["w2", "b2"]
    assert len(model.unfreeze().trainable) == 4


def test_a_pattern_that_matches_nothing_raises_and_changes_nothing():
    model = mlp()
    with pytest.raises(ortlab.Error, match="'w11' matches no weight. Did you mean 'w1'"):
        model.freeze("b1", "w11")
    assert len(model.trainable) == 4
    with pytest.raises(KeyError, match="no parameter 'w3'"):
        model.parameters["w3"]


def test_value_is_a_copy_and_assignable():
    model = mlp()
    session, (x, _) = ortlab.Session(model), points()
    before = session.predict(x)
    model.parameters["b2"].value[:] = 9
    np.testing.assert_array_equal(session.predict(x), before)
    model.parameters["b2"].value += 1
    np.testing.assert_allclose(session.predict(x), before + 1, atol=1e-6)
    for bad, words in [(np.zeros(4), "shape"), ([1, np.nan, 2], "NaN")]:
        with pytest.raises(ortlab.DataError, match=words):
            model.parameters["b2"].value = bad


@pytest.mark.parametrize("duplicate", [ortlab.Model.copy, copy.deepcopy])
def test_a_copy_is_independent(duplicate):
    model = mlp().freeze("w1")
    twin, before = duplicate(model), weights(model)
    ortlab.Session(twin).step(*points())
    assert twin.trainable == model.trainable
    assert_same(weights(model), before)


def test_the_source_is_never_changed():
    source = mlp_graph()
    before = source.SerializeToString()
    ortlab.Session(ortlab.load(source)).step(*points())
    assert source.SerializeToString() == before


def test_constants_are_told_from_weights():
    angles = np.arange(4)[:, None] * 0.1 ** np.arange(4)
    constants = {
        "c_mean": normal(4),
        "c_deviation": np.abs(normal(4)) + 1,
        "c_scalar": np.float32(0.35),
        "c_additive": np.triu(np.full((4, 4), -1e9, np.float32), 1),
        "c_causal": np.tril(np.ones((4, 4), np.float32)),
        "c_rotary": np.cos(angles).astype(np.float32),
    }
    text = """g (float[n, 4, 4] x) => (float[n, 4, 4] y) {
        a = Sub(x, c_mean)  b = Div(a, c_deviation)  c = MatMul(b, w)  d = Add(c, shift)  e = Mul(d, c_scalar)
        f = Add(e, c_additive)  h = Softmax(f)  i = Mul(h, c_causal)  j = Mul(i, c_rotary)  k = Add(j, table)
        y = BatchNormalization(k, gain, offset, m, v)
    }"""
    learned = {
        "w": normal(4, 4),
        "shift": np.zeros(4, np.float32),
        "table": normal(1, 4, 4),
        "gain": np.ones(4, np.float32),
        "offset": np.zeros(4, np.float32),
    }
    model = ortlab.load(graph(text, **constants, **learned, m=normal(4), v=np.ones(4, np.float32)))
    kinds = {name: each.kind for name, each in model.parameters.items()}
    assert kinds == dict.fromkeys(constants, "constant") | dict.fromkeys(learned, "weight") | {
        "m": "buffer",
        "v": "buffer",
    }
    assert model.unfreeze("*").trainable == list(learned)
    with pytest.raises(ortlab.ModelError, match="running statistic"):
        model.unfreeze("m")

    session, x = ortlab.Session(model, "mse"), normal(2, 4, 4)
    before = session.predict(x)
    model.parameters["c_scalar"].value = 2.0
    assert not np.allclose(session.predict(x), before)
    model.unfreeze("c_scalar")
    assert session.check_gradients(x, x).tensors["c_scalar"].ok
    session.step(x, x)
    assert model.parameters["c_scalar"].value != 2


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(20, 6)
        self.blocks = nn.Sequential(nn.Sequential(nn.Linear(6, 6, bias=False), nn.Tanh()), nn.Linear(6, 6))
        self.head = nn.Linear(6, 20, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        return self.head(self.blocks(self.embed(ids)))


@pytest.mark.parametrize("dynamo", [False, True])
def test_lost_names_come_back_and_ties_hold_through_training_and_saving(dynamo, tmp_path):
    module, ids = Tied().eval(), torch.randint(20, (4, 5))
    source = export(module, (ids,), dynamo)
    model = ortlab.load(source)
    table, *rest = model.trainable
    assert table in ("embed.weight", "head.weight") and rest == [
        "blocks.0.0.weight",
        "blocks.1.weight",
        "blocks.1.bias",
    ]
    lost = model.parameters["blocks.1.weight"].initializer
    assert lost != "blocks.1.weight" and model.parameters[lost].name == "blocks.1.weight"

    session, sgd = (
        ortlab.Session(model, optimizer=ortlab.optim.SGD(0.5)),
        torch.optim.SGD(module.parameters(), 0.5),
    )
    for _ in range(3):
        session.step(ids, ids)
        sgd.zero_grad(), nn.functional.cross_entropy(module(ids).transpose(1, 2), ids).backward(), sgd.step()
    model.save(tmp_path / "tied.onnx")
    np.testing.assert_allclose(
        run_plain(tmp_path / "tied.onnx", in0=ids.numpy())[0], module(ids).detach(), atol=1e-5
    )
    assert onnx.load(tmp_path / "tied.onnx").graph.node == source.graph.node


def test_cloned_layers_are_not_taken_for_tied():
    text = "g (float[n, 4] x) => (float[n, 4] y) { h = MatMul(x, a)  y = MatMul(h, b) }"
    assert ortlab.load(graph(text, a=normal(4, 4), b=normal(4, 4))).trainable == ["a", "b"]
