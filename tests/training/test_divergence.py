"""A step that meets NaN says where, and its advice fits the cause."""

import math
import warnings

import numpy as np
import pytest

import ortlab
from ortlab.optim import SGD
from support import graph, mlp, normal, points

X, Y = points()


def through(middle, **tensors):
    text = f"g (float[n, 4] x) => (float[n, 3] y) {{ h = Mul(x, gain)  {middle}  y = MatMul(m, w) }}"
    return ortlab.Session(
        ortlab.load(graph(text, gain=np.ones(4, np.float32), w=normal(4, 3), **tensors)), threads=1
    )


def message(call, *arguments, **settings):
    with pytest.raises(ortlab.DivergedError) as caught:
        call(*arguments, **settings)
    return str(caught.value)


def positive_but(rows, value):
    x = np.abs(X) + 0.1
    x[rows, 2] = value
    return x


def test_the_first_node_and_the_rows_of_the_data_are_named():
    session, x = through("[log] a = Log(h)  [later] m = Tanh(a)"), positive_but([5, 41], -2)
    for said in (message(session.step, x, Y), message(session.fit, (x, Y), batch_size=48)):
        assert "first NaN came from the node 'log' (Log) in rows 5, 41, from values between -2 and" in said
        assert "domain" in said and "rate" not in said and "later" not in said


def test_a_fault_of_the_backward_pass():
    said = message(through("[arc] m = Acos(h)").step, np.where(np.arange(48)[:, None] == 7, 1, X / 9), Y)
    assert "gradient of 'gain'" in said and "the gradient of the node 'arc' (Acos) in row 7" in said


def test_nan_that_does_no_harm_is_not_blamed():
    middle = "[spare] a = Neg(h)  b = Log(a)  c = IsNaN(b)  d = Where(c, h, b)  [root] m = Sqrt(d)"
    session = through(middle)
    session.model.freeze("gain")
    assert "'root' (Sqrt) in row 3," in message(session.step, positive_but([3], -0.5), Y)


def test_an_overflow_is_followed_back():
    said = message(through("[grow] e = Exp(h)  [cancel] m = Sub(e, e)").step, positive_but([2], 200), Y)
    assert (
        "first infinity came from the node 'grow' (Exp) in row 2" in said and "'cancel' (Sub) turned" in said
    )


def test_advice_after_ruined_weights_and_for_huge_data():
    session = ortlab.Session(mlp(), "mse", SGD(10.0), threads=1)
    with pytest.warns(UserWarning, match="exploding"):
        said = message(session.fit, (X, normal(48, 3)), epochs=50)
    assert "ruined already" in said and "session.reset()" in said
    assert "The target holds values as large as" in message(
        ortlab.Session(mlp(), "mse").step, X, X[:, :3] * 1e30
    )


def test_a_loss_that_explodes_and_stays_finite_gets_one_warning():
    with pytest.warns(UserWarning, match="exploding") as caught:
        history = ortlab.Session(mlp(), optimizer=ortlab.optim.Adam(100.0)).fit((X, Y), epochs=4)
    assert len(caught) == 1 and caught[0].filename == __file__ and np.isfinite(history.loss).all()
    with warnings.catch_warnings(action="error"):
        session = ortlab.Session(mlp(), optimizer=ortlab.optim.Adam(0.05))
        session.fit((X, Y), epochs=10, batch_size=1)
        session.loss = ortlab.losses.CrossEntropy(scale=1e6)
        session.fit((X, Y), epochs=3)
        ortlab.find_lr(session, (X, Y), end=1e4)


def test_nan_outputs_have_no_accuracy():
    assert math.isnan(through("m = Log(h)").evaluate((positive_but([40], -1), Y))["accuracy"])


def test_batch_norm_and_a_batch_of_one_row():
    tensors = {name: np.ones(4, np.float32) for name in ("s", "b", "mean", "var")}
    session = through("[norm] m, p, q = BatchNormalization<training_mode=1>(h, s, b, mean, var)", **tensors)
    with pytest.warns(UserWarning, match="one row was skipped"):
        assert len(session.fit((X[:33], Y[:33]), epochs=2, batch_size=16).loss) == 4
    said = message(session.step, X[:1], Y[:1])
    assert "'norm'" in said and "batch size" in said and "rate" not in said
    with pytest.raises(ortlab.DataError, match="batch size"), pytest.warns(UserWarning, match="skipped"):
        session.fit((X[:3], Y[:3]), batch_size=1)
