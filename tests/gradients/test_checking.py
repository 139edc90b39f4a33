import dataclasses

import numpy as np
import pytest
from architectures import build

import ortlab
from ortlab.autodiff import rules
from support import assert_same, graph, mlp, normal, points, weights


def replace_rule(monkeypatch, table, op, function):
    monkeypatch.setitem(table, op, dataclasses.replace(table[op], function=function))


def test_right_gradients_pass_and_nothing_changes():
    model = mlp(dropout=True)
    before = weights(model)
    report = ortlab.Session(model).check_gradients(*points(8))
    assert report.ok and list(report.tensors) == model.trainable
    assert all(each.measurable for each in report.tensors.values())
    assert_same(weights(model), before)


@pytest.mark.parametrize("name", ["CNN", "TransformerEncoder"])
@pytest.mark.slow
def test_no_false_alarm_with_batch_norm_and_dropout(name):
    module, inputs, _ = build(name)
    session = ortlab.Session(ortlab.from_torch(module.train(), *inputs(4, 2)), "mse")
    x = inputs(4, 2)
    report = session.check_gradients(x, normal(*session.predict(x).shape))
    assert report.ok, report


@pytest.mark.parametrize("factor", [0.0, 1.1, -1.0])
def test_a_wrong_gradient_rule_is_caught_on_the_tensors_behind_it(monkeypatch, factor):
    replace_rule(monkeypatch, rules.GRADIENTS, "Relu", lambda g, dy, y, x: dy * g.Sign(y) * factor)
    report = ortlab.Session(mlp()).check_gradients(*points(8))
    assert not report.ok and "WRONG" in repr(report)
    assert [name for name, each in report.tensors.items() if not each.ok] == ["w1", "b1"]


def test_a_wrong_rewrite_is_caught_though_its_own_gradient_is_right(monkeypatch):
    replace_rule(monkeypatch, rules.LOWERINGS, "LayerNormalization", lambda g, x, scale: x * scale)
    model = ortlab.load(
        graph("g (float[n, 4] x) => (float[n, 4] y) { y = LayerNormalization(x, weight) }", weight=normal(4))
    )
    report = ortlab.Session(model, "mse").check_gradients(normal(3, 4), np.zeros((3, 4)))
    assert not report.ok and "differ from the model's own" in repr(report)


def test_an_attribute_that_no_rule_names_is_refused():
    text = "g (float[n, 4] x) => (float[n, 4] y) { h = Mul(x, weight)  y = LeakyRelu<gamma=2.0>(h) }"
    with pytest.warns(UserWarning, match="LeakyRelu.*'gamma'"):
        assert ortlab.load(graph(text, weight=normal(4))).trainable == []


def many_kinks(seed):
    """Each weight moves hundreds of pixels, so every step crosses some kink."""
    text = "g (float[n, 1, 24, 24] x) => (float[] y) { a = Conv(x, w1, b1)  h = Relu(a)  y = Conv(h, w2) }"
    shapes = {"w1": (4, 1, 1, 1), "b1": (4,), "w2": (2, 4, 1, 1)}
    source = graph(
        text, **{name: normal(*shape, seed=[seed, len(shape), shape[0]]) for name, shape in shapes.items()}
    )
    x = np.random.default_rng(seed).uniform(0.1, 0.9, (1, 1, 24, 24)).astype(np.float32)
    session = ortlab.Session(ortlab.load(source), "mse", threads=1)
    y = session.predict(x) + normal(1, 2, 24, 24, seed=seed)
    return session.check_gradients(x, y)


@pytest.mark.parametrize("seeds", [range(12), pytest.param(range(12, 200), marks=pytest.mark.slow)])
def test_kinks_raise_no_alarm_and_hide_no_small_error(seeds, monkeypatch):
    for seed in seeds:
        assert "WRONG" not in repr(many_kinks(seed)), seed
    replace_rule(monkeypatch, rules.GRADIENTS, "Relu", lambda g, dy, y, x: dy * g.Sign(y) * 1.05)
    behind = [many_kinks(seed).tensors["w1"] for seed in seeds[:8]]
    assert all(not each.ok or not each.measurable for each in behind)
    assert sum(not each.ok for each in behind) >= 5


def test_a_dead_network_does_not_pass_for_right():
    text = "g (float[n, 4] x) => (float[] y) { a = Gemm(x, w, b)  h = Relu(a)  y = MatMul(h, v) }"
    model = ortlab.load(graph(text, w=normal(4, 8), b=normal(8) - 50, v=normal(8, 3)))
    report = ortlab.Session(model).check_gradients(*points(8))
    assert not report.ok and repr(report).startswith("Nothing was measured")
