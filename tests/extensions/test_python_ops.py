import signal

import numpy as np
import pytest
import torch

import ortlab
from ortlab import extensions
from support import assert_close, assert_same, graph, normal, points, weights

X, Y = points(6)


def session(call="ai.onnx.contrib.Mine(h)"):
    text = (
        "g (float[n, 4] x) => (float[n, 3] y) "
        f"{{ h = MatMul(x, before)  [mine] c = {call}  y = MatMul(c, after) }}"
    )
    return ortlab.Session(
        ortlab.load(graph(text, before=normal(4, 5), after=normal(5, 3), order=np.array([4, 3, 0, 0, 1])))
    )


def test_a_built_in_operator_gets_a_gradient_and_an_open_model_notices():
    text = "g (float[3, 4] x) => (float[3, 3] y) { h = MatMul(x, w)  y = com.microsoft.Inverse(h) }"
    with pytest.warns(UserWarning, match="start frozen"):
        model = ortlab.load(graph(text, w=normal(4, 3)))

    def backward(grad, h):
        return -np.linalg.inv(h).T @ grad @ np.linalg.inv(h).T

    extensions.define_gradient("Inverse", backward, domain="com.microsoft")
    w = torch.tensor(normal(4, 3), requires_grad=True)
    (torch.tensor(X[:3]) @ w).inverse().square().mean().backward()
    assert_close(ortlab.Session(model, "mse").gradients(X[:3], np.zeros((3, 3))), {"w": w.grad.numpy()}, 1e-4)
    with pytest.raises(ortlab.UsageError, match="has a rule for 'Relu'"):
        extensions.define_gradient("Relu", backward)
    for name, domain in [("Invers", "com.microsoft"), ("Rond", "")]:
        with pytest.raises(ortlab.UsageError, match="nor has the runtime"):
            extensions.define_gradient(name, backward, domain=domain)


def test_rounding_can_pass_its_gradient_straight_through():
    trainer = session("Round(h)")
    assert trainer.model.trainable == ["after"]
    extensions.define_gradient("Round", lambda grad, x: grad)
    p = {name: torch.tensor(value, requires_grad=True) for name, value in weights(trainer.model).items()}
    h = torch.tensor(X) @ p["before"]
    torch.nn.functional.cross_entropy((h + (h.round() - h).detach()) @ p["after"], torch.tensor(Y)).backward()
    assert_close(trainer.gradients(X, Y), {name: each.grad.numpy() for name, each in p.items()}, 1e-5)
    extensions.remove("Round")
    assert not trainer.gradients(X, Y)["before"].any()


def test_gradient_with_several_inputs_and_attributes():
    def forward(a, b, order, *, gain):
        return gain * np.sin(a) * b[:, order]

    def backward(grad, a, b, order, *, gain):
        return gain * grad * np.cos(a) * b[:, order], (gain * grad * np.sin(a)) @ np.eye(5)[order], None

    extensions.define("Mine", forward, backward)
    trainer = session("ai.onnx.contrib.Mine<gain=0.5>(h, h, order)")
    before, after = (torch.tensor(normal(*shape), requires_grad=True) for shape in ((4, 5), (5, 3)))
    h = torch.tensor(X) @ before
    torch.nn.functional.cross_entropy(
        (0.5 * h.sin() * h[:, [4, 3, 0, 0, 1]]) @ after, torch.tensor(Y)
    ).backward()
    assert_close(trainer.gradients(X, Y), {"before": before.grad, "after": after.grad}, 1e-5)
    assert trainer.check_gradients(X, Y).ok


def test_redefining_takes_effect_and_new_ops_leave_open_sessions_alive():
    extensions.define("Mine", np.tanh)
    with pytest.warns(UserWarning, match="without a backward"):
        trainer = session()
    first = trainer.predict(X)
    extensions.define("Another", np.cos)
    np.testing.assert_array_equal(trainer.predict(X), first)
    extensions.define("Mine", lambda x: 2 * x, lambda grad, x: 2 * grad)
    np.testing.assert_allclose(trainer.predict(X), 2 * X @ normal(4, 5) @ normal(5, 3), atol=1e-4)
    assert trainer.model.trainable == ["before", "after"] and trainer.check_gradients(X, Y).ok


@pytest.mark.parametrize(
    ("forward", "backward", "words"),
    [
        (lambda x: 1 / 0, None, "Python op 'Mine' failed with ZeroDivisionError"),
        (lambda x: None, None, "one array of real numbers"),
        (None, lambda grad, x: {}["key"], "backward of 'Mine' failed with KeyError"),
        (None, lambda grad, x: grad[:1], r"shape \[1, 5\], but input 0 has \[6, 5\]"),
        (None, lambda grad, x: None, "returned None"),
    ],
)
def test_a_fault_inside_comes_back_as_an_error_and_changes_nothing(forward, backward, words):
    extensions.define("Mine", np.negative, lambda grad, x: -grad)
    trainer = session()
    before = weights(trainer.model)
    extensions.define("Mine", forward or np.negative, backward or (lambda grad, x: -grad))
    with pytest.raises(ortlab.ExtensionError, match=words):
        trainer.step(X, Y)
    assert_same(weights(trainer.model), before)
    extensions.define("Mine", np.negative, lambda grad, x: -grad)
    assert trainer.step(X, Y) == session().step(X, Y)


def test_an_interrupt_inside_is_raised_after_the_run():
    extensions.define("Mine", np.negative, lambda grad, x: signal.raise_signal(signal.SIGINT) or -grad)
    with pytest.raises(KeyboardInterrupt):
        session().step(X, Y)


def test_export_for_a_device_is_refused(in_empty_folder):
    extensions.define("Mine", np.negative, lambda grad, x: -grad)
    with pytest.raises(ortlab.ModelError, match="'mine' or its gradient runs in Python"):
        session().export_artifacts("out")
    assert not list(in_empty_folder.iterdir())
