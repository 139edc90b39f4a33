"""Accumulated steps make the update of their joint batch. Plain SGD shows the gradient's scale."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

import ortlab
from ortlab import losses, optim
from support import (
    StopAt,
    assert_close,
    assert_same,
    detached,
    graph,
    mlp,
    normal,
    points,
    torch_twin,
    weights,
)

X, Y = points(12)
VALUES = normal(12, 2)


def two_heads():
    text = """g (float[n, 4] x) => (float[n, 3] kind, float[n, 2] size) {
        t = MatMul(x, trunk)  h = Tanh(t)  kind = MatMul(h, a)  size = MatMul(h, b) }"""
    return ortlab.load(graph(text, trunk=normal(4, 6), a=normal(6, 3), b=normal(6, 2)))


@settings(max_examples=15, deadline=None, derandomize=True)
@given(
    cuts=st.sets(st.integers(1, 11), min_size=1, max_size=3),
    ignored=st.sets(st.integers(0, 11), max_size=9),
    reduction=st.sampled_from(["mean", "sum"]),
)
def test_uneven_batches_of_two_losses_add_up_to_the_joint_batch(cuts, ignored, reduction):
    y, model, class_weights = Y.copy(), two_heads(), [0.2, 1.0, 3.0]
    y[list(ignored)] = -100
    p = {name: torch.tensor(value, requires_grad=True) for name, value in weights(model).items()}
    hidden = (torch.tensor(X) @ p["trunk"]).tanh()
    loss = functional.cross_entropy(hidden @ p["a"], torch.tensor(y), torch.tensor(class_weights))
    (loss + 0.5 * functional.mse_loss(hidden @ p["b"], torch.tensor(VALUES), reduction=reduction)).backward()
    both = {
        "kind": losses.CrossEntropy(weight=class_weights),
        "size": losses.MSE(scale=0.5, reduction=reduction),
    }
    session = ortlab.Session(model, both, optim.SGD(1.0), accumulate=len(cuts) + 1, threads=1)
    for rows in np.split(np.arange(12), sorted(cuts)):
        session.step(X[rows], {"kind": y[rows], "size": VALUES[rows]})
    assert_close(weights(model), {name: (each - each.grad).detach() for name, each in p.items()}, 1e-5)


@pytest.mark.parametrize("accumulate", [3, 8], ids=["whole", "left over"])
def test_a_run_applies_the_mean_of_its_steps_before_it_validates(accumulate):
    y, model = np.where(np.arange(12) < 3, -100, Y), mlp()
    p, forward = torch_twin(model)
    functional.cross_entropy(forward(X), torch.tensor(y)).backward()
    torch.optim.SGD(p.values(), 1.0).step()
    session = ortlab.Session(model, optimizer=optim.SGD(1.0), accumulate=accumulate)
    history = session.fit((X, y), (X, Y), batch_size=5, shuffle=False)
    assert_close(weights(model), detached(p), 1e-5)
    assert history.results["val_loss"] == pytest.approx(session.evaluate((X, Y))["loss"])


def test_a_penalty_counts_once():
    sessions = [
        ortlab.Session(mlp(), ["cross_entropy", losses.Penalty(l2=0.1)], optim.SGD(1.0), accumulate=steps)
        for steps in (1, 3)
    ]
    for session, size in zip(sessions, (12, 5), strict=True):
        session.fit((X, Y), batch_size=size, shuffle=False)
    assert_close(*(weights(session.model) for session in sessions), 1e-5)


def test_a_stopped_run_keeps_what_is_left_over_for_later(tmp_path):
    unbroken, broken = (ortlab.Session(mlp(), optimizer=optim.SGD(1.0), accumulate=3) for _ in range(2))
    unbroken.fit((X, Y), epochs=2, batch_size=7)
    broken.fit((X, Y), epochs=2, batch_size=7, callbacks=StopAt(1))
    assert_same(weights(broken.model), weights(mlp()))
    broken.save(tmp_path / "run")
    broken = ortlab.Session.load(tmp_path / "run")
    broken.fit((X, Y), epochs=2, batch_size=7)
    assert_same(weights(broken.model), weights(unbroken.model))


def test_two_losses_in_turn_count_by_their_steps():
    model, target = mlp(), normal(12, 3)
    p, forward = torch_twin(model)
    first, second = (
        functional.cross_entropy(forward(X[:2]), torch.tensor(Y[:2])),
        (forward(X) - torch.tensor(target)),
    )
    ((first + second.square().mean()) / 2).backward()
    torch.optim.SGD(p.values(), 1.0).step()
    session = ortlab.Session(model, optimizer=optim.SGD(1.0), accumulate=2)
    session.step(X[:2], Y[:2])
    session.loss = "mse"
    session.step(X, target)
    assert_close(weights(model), detached(p), 1e-5)


def test_a_loss_that_is_assigned_in_a_pause_is_that_of_the_next_step():
    session, smoothed = ortlab.Session(mlp()), losses.CrossEntropy(label_smoothing=0.5)
    session.start((X, Y), batch_size=12, epochs=5, paused=True)
    session.advance(1)
    before, session.loss = session.core.used, smoothed
    assert session.core.used is before
    expected = session.evaluate((X, Y))["loss"]
    session.advance(1)
    session.stop()
    assert session.history.loss[1] == pytest.approx(expected)
    assert session.core.used.losses == (smoothed,) and [step for step, _ in session.history.marks] == [1]
