"""What a sweep keeps, and what it passes on to other processes."""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest

import ortlab
from ortlab.optim import SGD
from support import assert_same, mlp, points, weights

LOCAL = {
    "host": "127.0.0.1",
    "dashboard_address": None,
    "processes": False,
    "threads_per_worker": 1,
    "protocol": "tcp",
    "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
}


def run(**settings):
    return ortlab.sweep(mlp(), points(), points(20), **{"threads": 1} | settings)


@pytest.mark.parametrize(("judge", "choose"), [(True, min), ("val_accuracy", max)])
def test_the_best_trials_weights_are_kept(judge, choose):
    rates = {"low": 0.001, "good": 0.5, "none": 0}
    result = run(
        optimizers={k: SGD(lr) for k, lr in rates.items()}, trainable=["all", "b2"], epochs=4, keep_best=judge
    )
    assert result.best is choose(
        result.trials, key=lambda t: t.results["val_loss" if judge is True else judge]
    )
    session = ortlab.Session(mlp(), optimizer=SGD(rates[result.best.optimizer]), threads=1)
    session.fit(points(), epochs=4)
    assert_same(weights(result.best_model), weights(session.model))
    assert run().best_model is None
    with pytest.raises(ortlab.UsageError, match="no 'val_los_loss'"):
        run(keep_best="val_los_loss")


def test_each_trial_gets_a_folder_of_its_own(tmp_path):
    result = run(seeds=2, callbacks=[ortlab.Checkpoint(tmp_path)])
    assert [ortlab.Session.load(tmp_path / f"trial-{at}").history for at in (0, 1)] == [
        t.history for t in result.trials
    ]


def test_a_spawned_process_takes_a_notebooks_functions(monkeypatch):
    cell = {"__name__": "__main__"}
    exec("def top(output, target): return output.max()", cell)
    monkeypatch.setattr(sys.modules["__main__"], "top", cell["top"], raising=False)
    settings = {"metrics": [cell["top"]], "optimizers": {"falling": SGD(lambda step: 0.1 / (1 + step))}}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert run(**settings, executor=pool).trials[0].history == run(**settings).trials[0].history


def test_a_dask_executors_options_hold():
    from distributed import Client, LocalCluster, get_worker

    with LocalCluster(n_workers=2, **LOCAL) as cluster, Client(cluster) as client:
        metrics = {"worker": lambda *_: get_worker().name}
        result = run(seeds=6, metrics=metrics, executor=client.get_executor(workers=[1]))
    assert {trial.results["val_worker"] for trial in result.trials} == {1}


def test_an_adaptive_cluster_may_begin_with_no_worker():
    from distributed import Client, LocalCluster

    with LocalCluster(n_workers=0, **LOCAL) as cluster, Client(cluster) as client:
        cluster.adapt(minimum=0, maximum=1, interval="100ms")
        assert run(executor=client).trials[0].history == run().trials[0].history
