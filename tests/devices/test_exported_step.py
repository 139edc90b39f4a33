"""The exported step in an InferenceSession that ortlab has not touched."""

import numpy as np
import onnx
import onnxruntime
import pytest
from networks import NETWORKS, network
from safetensors.numpy import load_file, save_file

import ortlab
from ortlab import optim
from support import assert_close, assert_same, graph, mlp, normal, points, weights

X, Y = points()
RULES = [
    optim.SGD(0.1),
    optim.SGD(0.05, 0.9, nesterov=True, weight_decay=0.1),
    optim.Adam(0.01, clip_norm=0.3),
    optim.AdamW({"w*": 0.003, "*": 0.01}, weight_decay={"b*": 0, "*": 0.3}),
    optim.RMSprop(0.003),
    optim.Adagrad(0.05, lr_decay=0.1),
    optim.Lion(0.003),
    optim.Muon(0.01),
]


class Loop:
    def __init__(self, session, folder):
        session.export_step(folder)
        self.folder, self.state = folder, load_file(folder / "state.safetensors")
        self._step = onnxruntime.InferenceSession(folder / "step.onnx")
        self._input, self.lr = (
            next(iter(session.model.inputs)),
            list(session.optimizer.rates_at(0).values())[-1],
        )

    def step(self, x, y):
        feeds = {self._input: x, "target": y, "lr": np.array(self.lr, np.float32), **self.state}
        names = ["loss", *(key.replace("state/", "next/", 1) for key in self.state)]
        loss, *state = self._step.run(names, feeds)
        self.state = dict(zip(self.state, state, strict=True))
        return float(loss)

    def save(self):
        save_file(self.state, self.folder / "state.safetensors")


def assert_goes_alike(make, x, y, folder, steps=10, tolerance=1e-5):
    """Two steps in a session, some in the loop, and two more in the session again."""
    unbroken, broken = make(), make()
    expected = [unbroken.step(x, y) for _ in range(steps + 4)]
    found = [broken.step(x, y) for _ in range(2)]
    loop = Loop(broken, folder)
    found += [loop.step(x, y) for _ in range(steps)]
    loop.save()
    broken.import_step(folder)
    predicting = onnxruntime.InferenceSession(folder / "predict.onnx")
    feeds = {each.name: loop.state.get(each.name, x) for each in predicting.get_inputs()}
    np.testing.assert_allclose(predicting.run(None, feeds)[0], broken.predict(x), atol=1e-5)
    broken.save(folder / "run")
    broken = ortlab.Session.load(folder / "run")
    np.testing.assert_allclose(found + [broken.step(x, y) for _ in range(2)], expected, atol=tolerance)
    assert_close(weights(broken.model), weights(unbroken.model), tolerance)
    onnx.checker.check_model(folder / "step.onnx", full_check=True)
    assert [entry.domain for entry in onnx.load(folder / "step.onnx").opset_import] == [""]
    return loop


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: type(rule).__name__)
def test_each_rule_with_dropout(rule, tmp_path):
    assert_goes_alike(lambda: ortlab.Session(mlp(dropout=True), optimizer=rule, seed=5), X, Y, tmp_path)


@pytest.mark.parametrize("name", NETWORKS)
def test_each_kind_of_network(name, tmp_path):
    model, x, y = network(name)
    assert_goes_alike(lambda: ortlab.Session(model.copy(), optimizer=optim.SGD(0.05, 0.9)), x, y, tmp_path, 4)


def test_with_lora_the_frozen_weights_are_in_the_graph_and_not_in_the_state(tmp_path):
    loop = assert_goes_alike(
        lambda: ortlab.Session(mlp().add_lora(rank=2), optimizer=optim.Adam(0.01)), X, Y, tmp_path
    )
    assert all("lora" in key or "ortlab." in key for key in loop.state)
    assert (tmp_path / "step.onnx").read_bytes().count(weights(mlp())["w1"].tobytes()) == 1


@pytest.mark.parametrize("fault", ["input", "rate"])
def test_a_step_that_is_not_finite_returns_the_old_state(fault, tmp_path):
    model, x, y = network("CNN")
    loop = Loop(ortlab.Session(model), tmp_path)
    loop.step(x, y)
    before, loop.lr = loop.state, np.inf if fault == "rate" else 0.01
    loop.step(x * np.float32("inf") if fault == "input" else x, y)
    assert_same(loop.state, before)


def test_an_operator_with_no_standard_form_is_refused_by_name(tmp_path):
    model = ortlab.load(
        graph("g (float[n, 2, 2] x) => (float[n] y) { m = MatMul(x, w)  y = Det(m) }", w=normal(2, 2))
    )
    with pytest.raises(ortlab.ModelError, match="'y' needs Inverse"):
        ortlab.Session(model, "mse").export_step(tmp_path / "out")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda state: state.update({"state/w1": normal(2, 2)}), "for another model"),
        (lambda state: state.update({"state/w9": normal(2, 2)}), "has no 'w9'"),
        (lambda state: state.update({"state/b1": np.full(8, np.nan, np.float32)}), "finite"),
        (lambda state: state.pop("state/ortlab.counts"), "not the state of an exported step"),
        (lambda state: state.update({"state/w1:Lion:mean": normal(8, 4)}), "moments of Lion"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(change, words, tmp_path):
    session = ortlab.Session(mlp())
    loop = Loop(session, tmp_path)
    loop.step(X, Y), change(loop.state), loop.save()
    with pytest.raises(ortlab.FileError, match=words):
        session.import_step(tmp_path)
    assert_same(weights(session.model), weights(mlp()))
    (tmp_path / "state.safetensors").write_bytes(b"cut")
    with pytest.raises(ortlab.FileError, match="damaged"):
        session.import_step(tmp_path)
