"""Data as people bring it: the same result as clean arrays, or an error before anything changes."""

import signal

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ortlab
from ortlab.runtime.api import TRAINING_WHEEL
from ortlab.step import updates
from support import assert_same, graph, mlp, normal, points, weights

X, Y = np.round(points(8)[0]), points(8)[1]
INPUTS = {
    "float64": X.astype(np.float64),
    "float16": X.astype(np.float16),
    "int32": X.astype(np.int32),
    "big-endian": X.astype(">f4"),
    "fortran": np.asfortranarray(X),
    "strided": np.repeat(X, 2, 1)[:, ::2],
    "reversed": X[::-1].copy()[::-1],
    "list": X.tolist(),
    "torch": torch.tensor(X.T.copy(), requires_grad=True).T,
    "bfloat16": torch.tensor(X).bfloat16(),
    "frame": pd.DataFrame(X).astype({0: "Int64", 1: "float64"}),
    "tuple": (X,),
    "dict": {"x": X},
}
TARGETS = {
    "int32": Y.astype(np.int32),
    "uint8": Y.astype(np.uint8),
    "big-endian": Y.astype(">i8"),
    "column": Y[:, None],
    "whole floats": Y.astype(np.float64),
    "list": Y.tolist(),
    "torch": torch.tensor(Y),
    "series": pd.Series(Y, index=range(8, 0, -1)),
    "categorical": pd.Series(Y).astype("category"),
    "dict": {"logits": Y},
}


def trained(x, y):
    session = ortlab.Session(mlp())
    session.step(x, y)
    session.fit((x, y), batch_size=3)
    return weights(session.model) | {"output": session.predict(x), "loss": session.evaluate((x, y))["loss"]}


@pytest.mark.parametrize("kind", INPUTS)
def test_inputs(kind):
    assert_same(trained(INPUTS[kind], Y), trained(X, Y))


@pytest.mark.parametrize("kind", TARGETS)
def test_targets(kind):
    assert_same(trained(X, TARGETS[kind]), trained(X, Y))


def test_booleans():
    assert_same(trained(X > 0, Y > 0), trained((X > 0).astype(np.float32), (Y > 0).astype(np.int64)))


def regressor(loss="mse"):
    return ortlab.Session(
        ortlab.load(graph("g (float[n, 4] x) => (float[n, 1] y) { y = MatMul(x, w) }", w=normal(4, 1))), loss
    )


def test_a_flat_regression_target_is_not_broadcast():
    assert regressor().step(X, normal(8)) == pytest.approx(
        np.mean(((X @ normal(4, 1))[:, 0] - normal(8)) ** 2)
    )


def with_value(array, value):
    changed = array.astype(np.result_type(array, np.asarray(value)))
    changed[5] = value
    return changed


@pytest.mark.parametrize(
    ("x", "y", "words"),
    [
        (X, with_value(Y, 3), "class 3, but the output 'logits' has 3 classes.*subtract 1"),
        (X, with_value(Y, -2), "class -2"),
        (X, with_value(Y, -1), "class -1.*ignored is -100"),
        (X, with_value(Y, 10**6), "class 1000000"),
        (X, with_value(Y, 0.5), "0.5 in row 5, which is not a whole number"),
        (X, with_value(Y, np.nan), "target holds NaN in row 5"),
        (X, list("abcdabcd"), "4 labels.*has 3 classes"),
        (X.astype(str), Y, "must hold numbers"),
        (X, None, "target is missing"),
        (X, np.ones((8, 3)), "sum to 1"),
        (X, Y[:7], "unequal lengths"),
        (X, Y[:1], "unequal lengths"),
        (X[:0], Y[:0], "'x' is empty"),
        (X[0], Y[:1], r"'x' has shape \[4\].*add a batch axis"),
        (X[:, :3], Y, r"'x' has shape \[8, 3\], but the model takes \[batch, 4\]"),
        (with_value(X, np.nan), Y, "'x' holds NaN in row 5"),
        (with_value(X, -np.inf), Y, "'x' holds infinity in row 5"),
        (with_value(X, 1e300), Y, "does not fit float32"),
        (with_value(X, None), Y, "'x' holds a missing value.*row 5"),
        (X * 1j, Y, "must hold numbers"),
        ([[1, 2, 3, 4], [1]], [0, 1], "one length"),
        ({"z": X}, Y, "no input 'z'"),
        ({}, Y, "'x' is missing"),
        ((X, X), Y, "takes 1 input"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_data_is_named_and_changes_nothing(x, y, words):
    session = ortlab.Session(mlp())
    for call in (
        session.step,
        lambda *data: session.fit(data, batch_size=2, shuffle=False),
        lambda *data: session.evaluate(data),
    ):
        with pytest.raises(ortlab.DataError, match=words):
            call(x, y)
    assert_same(weights(session.model), weights(mlp()))
    assert session.step(X, Y) == ortlab.Session(mlp()).step(X, Y)


@pytest.mark.parametrize("loss", ["mse", "l1"])
def test_a_target_of_one_row_is_not_broadcast(loss):
    with pytest.raises(ortlab.DataError, match="unequal lengths"):
        regressor(loss).step(X, [[1.0]])


def test_ignored_labels_are_not_counted():
    session = ortlab.Session(mlp())
    assert session.evaluate((X, with_value(Y, -100))) == pytest.approx(
        session.evaluate((np.delete(X, 5, 0), np.delete(Y, 5)))
    )
    with pytest.raises(ortlab.DataError, match="ignored"):
        session.step(X, np.full(8, -100))


def test_channels_last_is_recognised():
    model = ortlab.load(
        graph("g (float[n, 3, h, w] x) => (float[n, 2, h, w] y) { y = Conv(x, k) }", k=normal(2, 3, 1, 1))
    )
    with pytest.raises(ortlab.DataError, match="channels-last"):
        ortlab.Session(model).predict(normal(2, 5, 5, 3))


def test_a_token_outside_the_table_names_the_node():
    model = ortlab.load(
        graph("g (int64[n] ids) => (float[n, 3] y) { [embed] y = Gather(table, ids) }", table=normal(5, 3))
    )
    with pytest.raises(
        ortlab.DataError, match="at the node 'embed': indices element out of data bounds, idx=7"
    ):
        ortlab.Session(model).step([1, 7], [0, 1])


@given(st.lists(st.integers(-(2**63), 2**63 - 1) | st.integers(-2, 4), min_size=8, max_size=8))
def test_any_labels_give_torchs_loss_or_an_error(labels):
    session = ortlab.Session(mlp(), threads=1)
    if all(label in (0, 1, 2) for label in labels):
        expected = torch.nn.functional.cross_entropy(torch.tensor(session.predict(X)), torch.tensor(labels))
        assert session.step(X, labels) == pytest.approx(expected.item())
    elif -100 not in labels:
        with pytest.raises(ortlab.DataError):
            session.step(X, labels)


def normalizing(optimizer):
    text = """g (float[n, 4] x) => (float[n, 4] y) {
        h = MatMul(x, w)  y, m2, v2 = BatchNormalization<training_mode=1>(h, gain, shift, m, v)
    }"""
    ones = np.ones(4, np.float32)
    return ortlab.Session(
        ortlab.load(graph(text, w=normal(4, 4), gain=ones, shift=ones, m=ones, v=ones)), "mse", optimizer
    )


@pytest.mark.parametrize(
    "optimizer",
    [ortlab.optim.SGD(0.1, 0.9), ortlab.optim.Adam(), ortlab.optim.Torch(torch.optim.Adagrad)],
    ids=repr,
)
@pytest.mark.parametrize("fault", ["loss", "statistics", "one row", "rate"])
def test_a_diverging_step_leaves_weights_statistics_and_optimizer_state(optimizer, fault):
    if fault == "rate" and isinstance(optimizer, ortlab.optim.Adam) and not TRAINING_WHEEL:
        pytest.skip(
            "Adam moves a weight by less than the rate. Only the wheel's kernel overflows on the way."
        )
    hurt, spared = normalizing(optimizer), normalizing(optimizer)
    hurt.step(X, X), spared.step(X, X)
    hurt.optimizer = optimizer.replace(lr=3e38) if fault == "rate" else optimizer
    with pytest.raises(ortlab.DivergedError):
        hurt.step(
            *{
                "loss": (X, X * 1e30),
                "statistics": (X * 1e20, X),
                "one row": (X[:1], X[:1]),
                "rate": (X, X * 1e5),
            }[fault]
        )
    hurt.optimizer = optimizer
    assert [hurt.step(X, X) for _ in range(2)] == [spared.step(X, X) for _ in range(2)]
    assert_same(weights(hurt.model), weights(spared.model))


def test_an_interrupt_inside_an_update_lets_it_finish_and_the_session_goes_on(monkeypatch):
    hurt, spared, run = normalizing("adam"), normalizing("adam"), updates.run_shares

    def interrupted(*args):
        run(*args)
        signal.raise_signal(signal.SIGINT)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(updates, "run_shares", interrupted)
        hurt.fit((X, X), epochs=2, batch_size=4)
    assert (len(hurt.history.loss), hurt.status) == (1, "stopped")
    assert hurt.fit((X, X), epochs=2, batch_size=4) == spared.fit((X, X), epochs=2, batch_size=4)
    assert_same(weights(hurt.model), weights(spared.model))
