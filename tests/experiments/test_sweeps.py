import concurrent.futures
import csv
import multiprocessing
import os
import signal
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest

import ortlab
from ortlab.optim import SGD, Adam
from support import assert_same, graph, mlp, normal, points, weights

GRID = {
    "optimizers": [SGD(0.1), Adam(0.02)],
    "trainable": ["all", ["w2", "b2"]],
    "seeds": 2,
    "epochs": 3,
    "threads": 1,
}


def run(model=None, **changes):
    return ortlab.sweep(model or mlp(dropout=True), points(), points(20), **GRID | changes)


def curves(result):
    return [(*trial[:3], trial.history.loss, trial.history.epochs, trial.error) for trial in result.trials]


@pytest.fixture(scope="module")
def client():
    from distributed import Client, LocalCluster

    where = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
    }
    with LocalCluster(n_workers=2, threads_per_worker=1, **where) as cluster, Client(cluster) as opened:
        yield opened


def test_each_trial_is_the_plain_session_and_the_model_is_untouched():
    model = mlp(dropout=True)
    result = run(model)
    session = ortlab.Session(mlp(dropout=True).freeze("?1"), optimizer=Adam(0.02), seed=1, threads=1)
    expected = session.fit(points(), points(20), epochs=3)
    assert curves(result)[-1] == ("Adam(lr=0.02)", "w2, b2", 1, expected.loss, expected.epochs, None)
    assert len(result.trials) == 8 and len(model.trainable) == 4
    assert_same(weights(model), weights(mlp()))
    frame = result.to_frame()
    mean, spread = (
        frame.groupby(["optimizer", "trainable"]).val_loss.agg(["mean", "std"]).loc["SGD(lr=0.1)", "all"]
    )
    row = next(line for line in repr(result).splitlines() if line.startswith("SGD(lr=0.1) · all"))
    assert f"{mean:.3g} ± {spread:.1g}" in row
    band = result.plot().axes[0].collections[0].get_paths()[0].vertices[:, 1]
    losses = [epoch["loss"] for trial in result.trials[:2] for epoch in trial.history.epochs]
    assert (band.min(), band.max()) == (min(losses), max(losses))


def test_executors_give_the_same():
    spawn = multiprocessing.get_context("spawn")
    for executor in (ThreadPoolExecutor(2), ProcessPoolExecutor(1, spawn)):
        with executor:
            assert curves(run(executor=executor)) == curves(run())


def test_a_failed_trial_is_reported_and_loses_no_other(tmp_path):
    with pytest.warns(UserWarning, match="4 of 8 trials failed.*DivergedError"):
        result = run(
            optimizers={"=wild()": SGD(1e38), "$tame$": SGD(0.1)}, loss=ortlab.losses.CrossEntropy(scale=1e3)
        )
    assert [trial.error is None for trial in result.trials] == [False] * 4 + [True] * 4
    assert "0 of 2" in repr(result) and result.plot()._repr_png_()
    result.to_csv(tmp_path / "s.csv")
    assert next(csv.DictReader((tmp_path / "s.csv").open()))["optimizer"] == "'=wild()"


def test_an_interrupt_keeps_the_finished_trials():
    def interrupt(session):
        if session.core.seed:
            raise KeyboardInterrupt

    with pytest.warns(UserWarning, match="7 of 8.*interrupted"):
        assert curves(run(callbacks=interrupt))[0] == curves(run())[0]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"seeds": [1, 1]}, "the same"),
        ({"optimizers": []}, "not 0"),
        ({"trainable": ["w9"]}, "matches no weight"),
        ({"loss": "mse"}, "shape"),
        ({"executor": 2}, "Executor"),
        ({"seeds": range(10**12)}, "trials"),
    ],
)
def test_a_fault_of_the_whole_grid_is_raised_at_once(change, cause):
    with pytest.raises(ortlab.Error, match=cause):
        run(**change)


@pytest.mark.slow
def test_dask_gives_the_same_and_gets_the_data_once(client, monkeypatch):
    sent, scatter = [], client.scatter
    monkeypatch.setattr(client, "scatter", lambda *given, **how: sent.append(1) or scatter(*given, **how))
    for executor in (client, client.get_executor()):
        assert curves(run(executor=executor)) == curves(run())
    assert len(sent) == 2


@pytest.mark.parametrize("victims", ["one", "all"])
@pytest.mark.slow
def test_dask_gives_the_same_when_workers_are_killed(client, victims, tmp_path):
    client.wait_for_workers(2)
    workers, flag = list(client.run(os.getpid).values()), str(tmp_path / "killed")

    def kill(session):
        if session.core.seed and not os.path.exists(flag):
            open(flag, "w").close()
            for pid in [*(set(workers) - {os.getpid()} if victims == "all" else ()), os.getpid()]:
                os.kill(pid, signal.SIGKILL)

    assert curves(run(executor=client, callbacks=kill)) == curves(run())
    assert os.path.exists(flag)


@pytest.mark.slow
def test_a_trial_that_dask_never_ends_runs_again_once_the_job_is_lost(client, monkeypatch):
    executor, stuck = client.get_executor(pure=False), []
    submit = executor.submit

    def losing_the_first_job(function, job, setting):
        if not stuck:
            client.cancel([job])
            stuck.append(job)
        return concurrent.futures.Future() if job is stuck[0] else submit(function, job, setting)

    monkeypatch.setattr(executor, "submit", losing_the_first_job)
    assert curves(run(executor=executor)) == curves(run())


def test_dask_workers_get_libraries_and_python_ops(client, build_library, tmp_path):
    library = tmp_path / "only_here.so"
    library.write_bytes(build_library("cube").read_bytes())
    text = """g (float[n, 4] x) => (float[n, 3] y) {
        c = ortlab.test.Cube(x)  h = MatMul(c, w)  y = ai.onnx.contrib.Halve(h) }"""
    try:
        ortlab.extensions.register(library)
        ortlab.extensions.define("Halve", lambda x: x / 2, lambda grad, x: grad / 2)
        model = ortlab.load(graph(text, w=normal(4, 3)))
        here, there = (run(model, trainable=None, executor=executor) for executor in (None, client))
    finally:
        for each in ortlab.extensions.registered():
            ortlab.extensions.remove(each)
    assert curves(here) == curves(there) and not here.failed and np.isfinite(here.to_frame().loss).all()
