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
