"""An interrupt at each moment of a call at which Python can raise one, with shapes that change."""

import itertools
import signal

import numpy as np
import pytest

import ortlab
from interrupting import changing_batches, interrupted, new_run, pooling_model, unbroken_run
from support import assert_same, weights

# A small feed is copied into a buffer that stays bound, and a large one is bound where it lies.
SMALL, LONGER, FEWER, LARGE = changing_batches([(8, 5), (8, 7), (3, 5), (8, 200)])


@pytest.fixture(autouse=True)
def default_handler():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def logits_of(model, x):
    own = weights(model)
    return np.tanh(x @ own["w"]).mean(1) @ own["v"]


def loss_of(model, x, y):
    logits = logits_of(model, x)
    return np.mean(np.log(np.exp(logits).sum(1)) - logits[np.arange(len(y)), y])


def check_after_every_interrupt(call, expected, before, broken):
    """The next call may have the shape from before the interrupt, or the one that was broken off."""
    call(broken)
    right = {id(batch): expected(batch) for batch in (before, broken)}
    for moment in itertools.count():
        for following in (broken, before):
            call(before)
            if not interrupted(lambda: call(broken), moment):
                assert moment > 10
                return
            assert np.allclose(call(following), right[id(following)], atol=1e-5), moment


@pytest.mark.parametrize(
    ("before", "broken"), [(SMALL, LONGER), (SMALL, FEWER), (SMALL, LARGE), (LARGE, SMALL)]
)
def test_the_step_after_an_interrupt_computes_on_its_own_batch(before, broken):
    model = pooling_model()
    session = ortlab.Session(model, optimizer=ortlab.optim.SGD(0.0), threads=1)
    check_after_every_interrupt(lambda b: session.step(*b), lambda b: loss_of(model, *b), before, broken)


@pytest.mark.parametrize("face", ["session", "predictor", "predictor of a file"])
def test_the_prediction_after_an_interrupt_is_that_of_its_own_inputs(face, tmp_path):
    model = pooling_model()
    model.save(tmp_path / "model.onnx")
    predict = (
        ortlab.Session(model, threads=1).predict
        if face == "session"
        else ortlab.Predictor(model if face == "predictor" else tmp_path / "model.onnx", threads=1)
    )
    check_after_every_interrupt(lambda b: predict(b[0]), lambda b: logits_of(model, b[0]), SMALL, FEWER)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_run_with_an_interrupt_at_every_moment_ends_as_an_unbroken_one(accumulate):
    batches, session = [SMALL, LONGER, LARGE], new_run(accumulate)

    def next_step():
        session.step(*batches[len(session.history.loss) % len(batches)])

    for _ in range(2 * accumulate):
        next_step()
    for moment in itertools.count():
        if not sum(interrupted(next_step, moment) for _ in range(2 * accumulate)):
            break
        next_step()
    unbroken = unbroken_run(batches, len(session.history.loss), accumulate)
    assert list(session.history.loss) == list(unbroken.history.loss)
    assert_same(weights(session.model), weights(unbroken.model))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_interrupt_while_the_first_step_is_built_leaves_nothing_half_made():
    unbroken = unbroken_run([SMALL], 2)
    for moment in itertools.count(0, 293):
        session = new_run()
        if not interrupted(lambda session=session: session.step(*SMALL), moment):
            break
        while len(session.history.loss) < 2:
            session.step(*SMALL)
        assert list(session.history.loss) == list(unbroken.history.loss), moment
