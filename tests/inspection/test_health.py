import numpy as np
import pytest

import ortlab
from support import assert_same, graph, mlp, normal, points, weights


def planted(activation, name, change):
    model = ortlab.toys.mlp([4, 16, 16, 16, 3], activation)
    model.parameters[name].value = change(model.parameters[name].value)
    return ortlab.Session(model).health(*points())


@pytest.mark.parametrize(
    ("activation", "name", "change", "node", "kind"),
    [
        ("relu", "hidden2.bias", lambda bias: bias - 50, "/hidden2/Relu", "dead"),
        ("gelu", "hidden1.bias", lambda bias: bias - 20, "/hidden1/Gelu", "dead"),
        ("tanh", "hidden3.bias", lambda bias: bias + 9, "/hidden3/Tanh", "saturated"),
        ("sigmoid", "hidden1.bias", lambda bias: bias - 20, "/hidden1/Sigmoid", "saturated"),
        ("relu", "hidden2.weight", lambda weight: weight * 300, "/hidden2/Gemm", "exploding"),
        ("relu", "hidden1.weight", lambda weight: weight * 3e38, "/hidden1/Gemm", "exploding"),
        ("relu", "head.weight", lambda weight: weight * 1e4, "/head/Gemm", "exploding"),
    ],
)
def test_a_planted_fault_is_found_and_named(activation, name, change, node, kind):
    first = planted(activation, name, change).problems[0]
    assert (first.node, first.kind) == (node, kind) and node in str(first) and name[:-7] in str(first)


def test_the_statistics_are_those_of_the_next_step_and_nothing_changes():
    session, (x, y) = ortlab.Session(mlp(), optimizer=ortlab.optim.AdamW(0.01)), points()
    session.step(x, y)
    before, gradients, health = weights(session.model), session.gradients(x, y), session.health(x, y)
    assert_same(weights(session.model), before)
    session.step(x, y)

    def joined(arrays):
        return np.concatenate([arrays["w1"].ravel(), arrays["b1"]])

    def size(array):
        return np.sqrt(np.mean(array**2))

    sums, moved = x @ before["w1"].T + before["b1"], joined(weights(session.model)) - joined(before)
    expected = size(sums), size(joined(gradients)), size(moved) / size(joined(before))
    assert (health["a"].activation, *health["a"][-2:]) == pytest.approx(expected, rel=1e-4)
    assert health["h"].dead == np.mean((sums <= 0).all(0)) and "No problem found" in health._repr_html_()


@pytest.mark.parametrize("activation", ["tanh", "relu", "sigmoid", "gelu"])
def test_silent_on_the_playgrounds_networks(activation):
    data = ortlab.toys.points("spiral")
    session = ortlab.Session(ortlab.toys.mlp([2, 8, 8, 8, 2], activation), optimizer=ortlab.optim.Adam(0.01))
    for epochs in (0, 100):
        session.fit(data, epochs=epochs)
        assert session.health(*data).problems == session.health(data[0][:2], data[1][:2]).problems == []


def test_channels_a_written_out_gelu_and_a_frozen_model():
    text = """g (float[n, 1, 6, 6] x) => (float[n, 64] y) {
        c = Conv(x, w, b)  e = Erf(c)  a = Add(e, one)  m = Mul(c, a)  y = Flatten(m) }"""
    biases = np.float32([-30, -30, -30, 0])
    model = ortlab.load(graph(text, w=normal(4, 1, 3, 3), b=biases, one=np.float32(1))).freeze()
    health = ortlab.Session(model, "mse").health(normal(8, 1, 6, 6), normal(8, 64))
    assert health["e"].dead == 0.75 and health["c"].gradient is None


def test_large_targets_are_no_explosion():
    model = ortlab.toys.mlp([4, 8, 1], "relu")
    model.parameters["head.weight"].value *= 1e5
    x = points()[0]
    assert ortlab.Session(model, "mse").health(x, 1e5 * normal(48, 1)).problems == []


@pytest.mark.parametrize(("lost", "kinds"), [(8, []), (13, ["dying"]), (16, ["dead"])])
def test_a_layer_that_has_lost_most_of_its_units_is_dying(lost, kinds):
    health = planted("relu", "hidden3.bias", lambda bias: np.where(np.arange(16) < lost, -5, 5))
    assert [problem.kind for problem in health.problems] == kinds
