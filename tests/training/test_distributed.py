"""Real processes that make one run. The oracle is one process on the joint batches."""

import contextlib
import multiprocessing
import os
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

import ortlab
from ortlab import losses, optim
from support import assert_close, assert_same, graph, mlp, normal, points, weights
from text_models import encoder_folder, reviews

X, Y = points(49)  # In batches of 16, the last has fewer rows than there are ranks.
LABELS = np.where(np.arange(49) % 16 < 9, -100, Y)  # Unshuffled, rank 0 has no label that counts.


def two_heads():
    text = """g (float[n, 4] x) => (float[n, 3] kind, float[n, 2] size) {
        t = MatMul(x, trunk)  h = Tanh(t)  kind = MatMul(h, a)  size = MatMul(h, b) }"""
    return ortlab.load(graph(text, trunk=normal(4, 6), a=normal(6, 3), b=normal(6, 2)))


def median_score(output, target):
    return np.median(output[np.arange(len(output)), target])


def on_arrays(rank, ranks, folder):
    model = mlp()
    if rank:
        model.parameters["w1"].value = normal(8, 4, seed=rank)
    session = ortlab.Session(
        model, None, optim.SGD(0.3, 0.9, clip_norm=1), [median_score], seed=rank, distributed=ranks > 1
    )
    callbacks = [ortlab.EarlyStopping(2), ortlab.Checkpoint(folder / f"of {ranks}" / f"rank {rank}")]
    session.fit((X, Y), (X[:7], (Y[:7] + 1) % 3), epochs=9, batch_size=16, callbacks=callbacks)
    return session


def with_uneven_labels(rank, ranks, folder):
    loss = ["cross_entropy", losses.Penalty(l2=0.1)]
    session = ortlab.Session(mlp(), loss, optim.SGD(0.3), distributed=ranks > 1)
    with pytest.warns(UserWarning, match="all ignored"):
        session.fit((X, LABELS), epochs=2, batch_size=16, shuffle=False)
    return session


def accumulating_two_losses(rank, ranks, folder):
    loss = {"kind": "cross_entropy", "size": "mse"}
    session = ortlab.Session(two_heads(), loss, optim.SGD(0.3), accumulate=3, distributed=ranks > 1)
    session.fit((X, {"kind": LABELS, "size": normal(49, 2)}), epochs=2, batch_size=16, shuffle=False)
    return session


def on_own_batches(rank, ranks, folder):
    """The ranks' loaders give batches of unequal sizes, and only rank 0's has a third."""
    joint = [np.arange(0, 20), np.arange(20, 40), np.arange(40, 49)]
    shares = [np.split(rows, [3, 9][: ranks - 1])[rank] for rows in joint[:2]] + ([] if rank else joint[2:])
    batches = [(X[rows], Y[rows]) for rows in shares]
    session = ortlab.Session(mlp(), optimizer=optim.SGD(0.3), distributed=ranks > 1)
    session.fit(batches, batches, epochs=2)
    session.model.freeze("w1")
    session.step(*batches[0])
    return session


def stopped_by_one_rank(rank, ranks, folder):
    class Stop(ortlab.Callback):
        def on_step(self, session):
            if rank == ranks - 1 and len(session.history.loss) == 2:
                session.stop()

    session = ortlab.Session(mlp(), optimizer=optim.SGD(0.3), distributed=ranks > 1)
    session.fit((X, Y), epochs=5, batch_size=16, callbacks=Stop())
    assert session.status == "stopped"
    session.save(path := folder / f"stopped of {ranks}")
    session = ortlab.Session.load(path, distributed=ranks > 1)
    session.fit((X, Y), batch_size=16)
    return session


def on_texts(rank, ranks, folder):
    model = ortlab.load(encoder_folder(folder / f"encoder {rank} of {ranks}")).replace_head(["bad", "good"])
    session = ortlab.Session(model, optimizer=optim.SGD(0.3), distributed=ranks > 1)
    session.fit(reviews(33), reviews(7), epochs=2, batch_size=16)
    return session


RUNS = [on_arrays, on_texts, with_uneven_labels, accumulating_two_losses, on_own_batches, stopped_by_one_rank]


def refusals(rank):
    def session(model=None):
        return ortlab.Session(model or mlp(), distributed=True)

    with pytest.raises(ortlab.UsageError, match="Rank 1 and rank 0 differ in their models"):
        session(mlp(dropout=rank == 1))
    with pytest.raises(ortlab.UsageError, match="differ in which weights are trainable"):
        session(mlp().freeze("w1" if rank else "w2"))
    with pytest.raises(ortlab.UsageError, match="differ in their data"):
        session().fit((X + rank, Y))
    own = session()
    with pytest.raises(ortlab.UsageError, match="out of step"):
        own.step(X, Y) if rank else own.evaluate((X, Y))
    with pytest.raises(ortlab.DataError, match="class 7"):
        own.fit([(X, Y), (X, np.full(49, 7) if rank == 1 else Y)])
    before = weights(own.model)
    with pytest.raises(ortlab.DivergedError):
        own.step(X * (np.float32(1e38) / np.abs(X).max() * 3 if rank == 1 else 1), Y)
    assert_same(weights(own.model), before)
    own.step(X, Y)
    if rank == 1:
        os._exit(0)
    with pytest.raises(ortlab.Error, match="Another rank has ended"):
        own.step(X, Y)


def work(rank, ranks, port, folder):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(ranks), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    for run in RUNS:
        session = run(rank, ranks, folder)
        results = {name: [each[name] for each in session.history.epochs] for name in session.history.results}
        np.savez(
            folder / f"{run.__name__} {rank}", **weights(session.model), **results, steps=session.history.loss
        )
    refusals(rank)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_end_as_one_process_on_the_joint_batches(ranks, tmp_path):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch.distributed", "pytest"])
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    processes = [context.Process(target=work, args=(rank, ranks, port, tmp_path)) for rank in range(ranks)]
    with contextlib.ExitStack() as stack:
        for process in processes:
            process.start()
            stack.callback(process.kill)
        assert [process.join(200) or process.exitcode for process in processes] == [0] * ranks
    for run in RUNS:
        alone = run(0, 1, tmp_path)
        results = {name: [each[name] for each in alone.history.epochs] for name in alone.history.results}
        first, *others = (dict(np.load(tmp_path / f"{run.__name__} {rank}.npz")) for rank in range(ranks))
        assert_close(first, {**weights(alone.model), **results, "steps": alone.history.loss}, 1e-5)
        for other in others:
            assert_same(other, first)
    assert os.listdir(tmp_path / f"of {ranks}") == ["rank 0"]


@pytest.mark.slow
def test_torchrun_restarts_a_killed_rank_and_the_run_ends_with_the_same_weights(tmp_path):
    script = """
        import os, ortlab
        from support import mlp, points

        class Kill(ortlab.Callback):
            def on_step(self, session):
                first_try = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
                if first_try and os.environ["RANK"] == "1" and len(session.history.loss) == 8:
                    os.kill(os.getpid(), 9)

        def train(folder, *more):
            checkpoint = ortlab.Checkpoint(folder, every=2)
            if checkpoint.latest:
                session = ortlab.Session.load(folder, distributed=True)
                print("resumed at", len(session.history.loss))
            else:
                session = ortlab.Session(mlp(dropout=True), accumulate=4, distributed=True)
            epochs = 4 - len(session.history.epochs)
            session.fit(points(), epochs=epochs, batch_size=10, callbacks=[checkpoint, *more])

        train("killed", Kill())
        train("unbroken")
    """
    (tmp_path / "train.py").write_text(textwrap.dedent(script))
    launch = "torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2 --max-restarts 1"
    paths = os.pathsep.join([str(Path(__file__).parents[1]), str(Path(ortlab.__file__).parents[1])])
    done = subprocess.run(
        [sys.executable, "-m", *launch.split(), "train.py"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": paths},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert not done.returncode and "resumed at" in done.stdout, done.stderr
    killed, unbroken = (ortlab.Session.load(tmp_path / name) for name in ("killed", "unbroken"))
    assert_same(weights(killed.model), weights(unbroken.model))
    assert killed.history == unbroken.history and len(killed.history.loss) == 20


def test_outside_torchrun_the_error_gives_the_command(monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    with pytest.raises(ortlab.UsageError, match="torchrun --standalone"):
        ortlab.Session(mlp(), distributed=True)
