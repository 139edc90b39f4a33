"""A batch that is shared out among threads gives the whole batch's step. The oracle is torch."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
from torch.nn import functional

import ortlab
from ortlab import losses
from ortlab.runtime import threads
from ortlab.step import shards
from support import assert_close, assert_same, graph, mlp, normal, points, torch_twin, weights


@pytest.fixture(autouse=True)
def counts(monkeypatch):
    """Shares out the smallest batch, and lists the number of shards in each run."""
    seen, run = [], shards.Sharded.run
    monkeypatch.setattr(shards, "LEAST_WORK", 1)
    monkeypatch.setattr(shards, "LEAST_WORK_PER_WEIGHT", 0)
    monkeypatch.setattr(shards.Sharded, "run", lambda self, plan: seen.append(len(plan)) or run(self, plan))
    return seen


def labels(rows, ignored=()):
    y = points(rows)[1]
    y[list(ignored)] = -100
    return y


WEIGHT = [0.1, 1.0, 5.0]
CASES = {
    "mean": (losses.CrossEntropy(), functional.cross_entropy, labels),
    "sum": (
        losses.CrossEntropy(reduction="sum"),
        lambda y, t: functional.cross_entropy(y, t, reduction="sum"),
        labels,
    ),
    "ignored": (losses.CrossEntropy(), functional.cross_entropy, lambda rows: labels(rows, [0, 1, 3])),
    "weights and smoothing": (
        losses.CrossEntropy(weight=WEIGHT, label_smoothing=0.2),
        lambda y, t: functional.cross_entropy(y, t, torch.tensor(WEIGHT), label_smoothing=0.2),
        lambda rows: labels(rows, [2]),
    ),
    "probabilities": (
        losses.CrossEntropy(weight=WEIGHT),
        lambda y, t: functional.cross_entropy(y, t, torch.tensor(WEIGHT)),
        lambda rows: torch.from_numpy(normal(rows, 3)).softmax(1).numpy(),
    ),
    "mse": (losses.MSE(), functional.mse_loss, lambda rows: normal(rows, 3)),
    "bce": (
        losses.BCE(),
        functional.binary_cross_entropy_with_logits,
        lambda rows: np.float32(normal(rows, 3) > 0),
    ),
}


def assert_torchs(session, function, x, y):
    p, forward = torch_twin(session.model)
    loss = function(forward(x), torch.from_numpy(y))
    loss.backward()
    assert_close(session.gradients(x, y), {name: each.grad for name, each in p.items()}, 1e-5)
    assert session.step(x, y) == pytest.approx(loss.item(), rel=1e-5)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("count", [2, 3])
def test_shards_add_up_to_the_batch(counts, case, count):
    loss, function, targets = CASES[case]
    session = ortlab.Session(mlp(), loss, threads=count)
    for rows in (24, 19):
        assert_torchs(session, function, points(rows)[0], targets(rows))
    assert set(counts) == {count}


def test_a_shard_with_no_counted_label_is_left_out(counts):
    session = ortlab.Session(mlp(), threads=2)
    assert_torchs(session, functional.cross_entropy, points(8)[0], labels(8, range(4)))
    assert set(counts) == {1}


def test_samples_that_see_each_other_stay_together(counts):
    text = "g (float[n, 4] x) => (float[n, 3] y) { m = MatMul(x, w)  y = Softmax<axis=0>(m) }"
    ortlab.Session(ortlab.load(graph(text, w=normal(4, 3))), "mse", threads=2).step(
        normal(8, 4), normal(8, 3)
    )
    ortlab.Session(mlp(dropout=True), threads=2).step(*points(8))
    assert not counts


def test_two_losses_count_by_their_own_denominators(counts):
    def both(y, t):
        return functional.cross_entropy(y, t) + 0.5 * functional.cross_entropy(y, t, torch.tensor(WEIGHT))

    session = ortlab.Session(
        mlp(), ["cross_entropy", losses.CrossEntropy(weight=WEIGHT, scale=0.5)], threads=2
    )
    assert_torchs(session, both, points(12)[0], labels(12, [0, 1, 3]))
    assert set(counts) == {2}


def test_a_batch_norm_sees_the_whole_batch(counts):
    text = """g (float[n, 4] x) => (float[n, 3] y) {
        m = MatMul(x, w)
        y, new_mean, new_var = BatchNormalization<training_mode=1>(m, scale, bias, mean, var) }"""
    ones, zeros = np.ones(3, np.float32), np.zeros(3, np.float32)
    model = ortlab.load(graph(text, w=normal(4, 3), scale=ones, bias=zeros, mean=zeros + 0.1, var=ones + 0.1))
    (x, y), w = points(8), torch.tensor(normal(4, 3), requires_grad=True)
    normalized = functional.batch_norm(torch.tensor(x) @ w, None, None, training=True)
    functional.cross_entropy(normalized, torch.tensor(y)).backward()
    np.testing.assert_allclose(ortlab.Session(model, threads=2).gradients(x, y)["w"], w.grad, atol=1e-5)
    assert not counts


def test_a_run_in_shards_repeats(counts):
    first, second = (ortlab.Session(mlp(), threads=4) for _ in range(2))
    for session in (first, second):
        session.fit(points(100), epochs=3, batch_size=24, progress=False)
    assert 4 in counts
    assert_same(weights(first.model), weights(second.model))


@pytest.mark.parametrize("row", [0, 7])
def test_a_failure_in_one_shard_changes_nothing(counts, row):
    text = "g (int64[n] ids) => (float[n, 3] y) { at = Neg(ids)  e = Gather(table, at)  y = MatMul(e, w) }"
    model = ortlab.load(graph(text, table=normal(5, 4), w=normal(4, 3)))
    session, twin = ortlab.Session(model, threads=2), ortlab.Session(model.copy(), threads=2)
    good, y = np.arange(8) % 5, np.arange(8) % 3
    with pytest.raises(ortlab.Error):
        session.step(np.where(np.arange(8) == row, 99, good), y)
    assert counts == [2]
    assert session.step(good, y) == twin.step(good, y)
    assert_same(weights(session.model), weights(twin.model))


def test_a_job_runs_once_where_no_thread_can_start():
    """A pool keeps the job whose thread failed in its queue, and runs it once a later thread starts."""
    pool, runs = ThreadPoolExecutor(1), []
    with pool, mock.patch.object(threads, "_helpers", lambda process: pool):
        with mock.patch("threading.Thread.start", side_effect=RuntimeError("can't start new thread")):
            threads.run_shares([[lambda: runs.append("own")], [lambda: runs.append("refused")]])
        threads.run_shares([[], [lambda: runs.append("later")]])
    assert runs == ["own", "refused", "later"]
