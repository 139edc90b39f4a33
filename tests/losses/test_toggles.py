"""A session keeps the steps that it has built, across freezing and interrupts."""

import itertools
from unittest import mock

import pytest
from torch.nn import functional as F

import ortlab
from interrupting import interrupted
from ortlab.step import program_cache
from support import assert_close, assert_same, mlp, points, weights

X, Y = points(12)


@pytest.fixture
def built():
    with mock.patch.object(program_cache, "StepGraph", side_effect=program_cache.StepGraph) as counted:
        yield counted


def toggled(session, chosen):
    for pattern in chosen:
        session.model.train_only(pattern)
        session.fit((X, Y), epochs=2)
    return weights(session.model)


@pytest.mark.parametrize(
    ("make", "chosen"),
    [(mlp, ["?2", "*"] * 3), (lambda: ortlab.toys.mlp([4, 512, 512, 3]), ["head.*", "*"] * 3)],
    ids=["plain", "with cached features"],
)
def test_a_toggle_back_builds_nothing_and_learns_the_same(built, monkeypatch, make, chosen):
    kept = toggled(ortlab.Session(make()), chosen[:2]) and built.call_count
    built.reset_mock()
    reusing = toggled(ortlab.Session(make()), chosen)
    assert built.call_count == kept
    built.reset_mock()
    monkeypatch.setitem(program_cache.DORMANT_BUDGET, "cpu", 100)
    assert_same(reusing, toggled(ortlab.Session(make()), chosen))
    assert built.call_count >= len(chosen) > kept


def test_only_the_latest_few_programs_are_kept(built):
    session = ortlab.Session(mlp())
    for pattern in ["w1", "b1", "w2", "b2", "w1", "*", "w1", "b1"]:
        session.model.train_only(pattern)
        session.step(X, Y)
    assert built.call_count == 6  # The second and third "w1" are reused, and the second "b1" is not.


@pytest.mark.parametrize(
    "loss", [None, pytest.param(F.cross_entropy, marks=pytest.mark.slow)], ids=["built in", "torch"]
)
def test_an_interrupt_at_any_call_of_a_toggle_back_leaves_the_right_program(loss):
    session, patterns = ortlab.Session(mlp(), loss, threads=1), itertools.cycle(["?1", "?2"])
    expected = session.gradients(X, Y)
    for _ in range(2):
        session.model.train_only(next(patterns)), session.gradients(X[:5], Y[:5])
    for moment in itertools.count():
        session.model.train_only(next(patterns))
        if not interrupted(lambda: session.gradients(X[:5], Y[:5]), moment):
            break
        assert_close(
            session.gradients(X, Y), {name: expected[name] for name in session.model.trainable}, 1e-6
        )
    assert moment > 50
