"""What a session meets in a long day: interrupts, exhaustion, forks, and being dropped."""

import contextlib
import copy
import gc
import os
import pickle
import resource
import signal
import socket
import subprocess
import sys
import threading
import time
import weakref
from pathlib import Path

import numpy as np
import pytest

import ortlab
from interrupting import ends, small_run, storm
from support import assert_same, graph, mlp, normal, points, weights

X, Y = DATA = points()


def until(condition):
    assert ends(lambda: any(time.sleep(0.005) or condition() for _ in range(10_000))) and condition()


def in_new_process(code):
    start = "import ortlab, numpy as np; from support import *\nif True:"
    done = subprocess.run(
        [sys.executable, "-c", start + code],
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_interrupts_at_random_moments_leave_a_working_session():
    session, data = small_run()
    assert storm(session, data, 1000).keys() <= {"interrupts", "swallowed by Python in a finalizer"}
    steps = len(session.history.loss)
    assert ends(lambda: (session.start(data, epochs=2), session.wait())) and len(session.history.loss) > steps


def endless():
    """Its Loop takes as many trips as the input `trips` says."""
    text = """g (float[n, 4] x, int64 trips) => (float[n, 3] y) {
        h = Loop(trips, "", x) <body = b (int64 i, bool go, float[n, 4] v) => (bool on, float[n, 4] u) {
            on = Identity(go)  u = Tanh(v) }>
        y = MatMul(h, w) }"""
    return ortlab.load(graph(text, w=normal(4, 3)))


@pytest.mark.parametrize("call", ["predict", "step", "predictor"])
def test_a_long_run_yields_to_an_interrupt_and_an_event_loop_still_hears_of_it(call):
    session = ortlab.Session(endless(), threads=1)
    run = {
        "predict": session.predict,
        "step": lambda x: session.step(x, Y),
        "predictor": ortlab.Predictor(session.model),
    }
    run[call]((X, np.array(2)))
    ours, theirs = socket.socketpair()
    with ours, theirs, contextlib.ExitStack() as undo:
        theirs.setblocking(False), ours.settimeout(60)
        undo.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(theirs.fileno()))
        undo.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler))
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
            run[call]((X, np.array(10**12)))
        assert ours.recv(1) == bytes([signal.SIGINT]) and signal.set_wakeup_fd(-1) == theirs.fileno()
    assert np.isfinite(run[call]((X, np.array(2)))).all()


def test_stop_ends_a_long_step():
    session = ortlab.Session(endless(), threads=1)
    session.start([((X, np.array(trips)), Y) for trips in (2, 10**12)])
    until(lambda: session.history.loss)
    time.sleep(0.05)
    assert ends(session.stop) and (session.status, len(session.history.loss)) == ("stopped", 1)


def test_a_background_run_waits_while_everything_is_frozen():
    session = ortlab.Session(mlp(), threads=1)
    with pytest.warns(UserWarning, match="Nothing is trainable, so the run waits"):
        session.start(DATA, epochs=20, batch_size=8, paused=True)
        session.advance(3), session.model.freeze(), session.resume()
        until(lambda: "nothing is trainable" in repr(session))
        assert (session.status, len(session.history.loss)) == ("paused", 3)
        session.model.unfreeze()
        assert session.wait().loss == ortlab.Session(mlp(), threads=1).fit(DATA, epochs=20, batch_size=8).loss
        session.start(DATA, epochs=9, callbacks=lambda own: own.model.freeze())
        until(lambda: session.status == "paused")
        assert ends(session.stop) and session.status == "stopped"
    with pytest.raises(ortlab.ModelError, match="Nothing is trainable"):
        session.start(DATA), session.wait()


def failing(session):
    with contextlib.suppress(ortlab.DataError):
        session.fit([DATA, (X, Y + 7)])


@pytest.mark.parametrize(
    "use",
    [
        lambda session: session.fit(DATA, DATA, callbacks=ortlab.EarlyStopping()),
        lambda session: (session.start(DATA), session.wait(), session.predict(X)),
        lambda session: session.model.replace_head(3).add_lora(rank=2) and session.step(X, Y),
        failing,
    ],
    ids=["fit", "background", "surgery", "failed"],
)
def test_a_dropped_session_is_freed_without_the_cycle_collector(use):
    gc.disable()
    try:
        session = ortlab.Session(ortlab.toys.mlp([4, 100, 100, 3]), threads=1)
        use(session)
        large = max(session.model.core.contents.tensors, key=lambda tensor: tensor.size)
        held = [weakref.ref(each) for each in (session, session.core, session.model, large.array)]
        del session, large
        assert [each() is None for each in held] == [True] * 4
    finally:
        gc.enable()


def test_a_model_pickles_and_the_rest_explain():
    model = mlp().replace_head(5).freeze("w1")
    for protocol in (2, 5):
        twin = pickle.loads(pickle.dumps(model, protocol))
        assert twin.trainable == model.trainable
        assert twin.copy().add_lora(rank=2).trainable == model.copy().add_lora(rank=2).trainable
        assert ortlab.Session(twin).fit(DATA) == ortlab.Session(copy.deepcopy(model)).fit(DATA)
    for holder in (ortlab.Session(model), ortlab.Predictor(model)):
        for call in (pickle.dumps, copy.deepcopy):
            with pytest.raises(ortlab.UsageError, match="save"):
                call(holder)


def test_a_loaded_session_knows_its_new_head(tmp_path):
    session = ortlab.Session(mlp().replace_head(5))
    session.save(tmp_path / "s")
    loaded = ortlab.Session.load(tmp_path / "s")
    assert loaded.model.add_lora(rank=2).trainable == session.model.add_lora(rank=2).trainable


@pytest.mark.parametrize("cache_mb", [1024, 0.05])
def test_resuming_is_exact_with_the_feature_cache(cache_mb, tmp_path):
    data = normal(97, 64), np.arange(97) % 3
    session = ortlab.Session(ortlab.toys.mlp([64, 601, 601, 3]).preset("head"), threads=1)
    session.fit(data, cache_mb=cache_mb)
    session.save(tmp_path / "s")
    loaded = ortlab.Session.load(tmp_path / "s")
    assert loaded.fit(data, epochs=3, cache_mb=cache_mb) == session.fit(data, epochs=3, cache_mb=cache_mb)
    assert_same(weights(loaded.model), weights(session.model))


@pytest.mark.slow
def test_a_child_forked_during_a_run_trains_old_and_new_sessions():
    in_new_process("""
    import gc, os, signal, time
    session, data = ortlab.Session(ortlab.toys.mlp([4, 300, 300, 3]), threads=2), points(256)
    session.step(*data)
    session.start(data, epochs=10**6, batch_size=256)
    for _ in range(2):
        time.sleep(0.02)
        if not (child := os.fork()):
            signal.alarm(30)
            assert session.status == "stopped"
            other = ortlab.Session(mlp(dropout=True), threads=2)
            other.step(*data)
            session.fit(data), session.model.freeze("head.*"), session.step(*data)
            del session
            gc.collect()
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
    assert session.status == "running"
    """)


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces this limit.")
@pytest.mark.slow
def test_running_out_of_memory_is_an_error_and_the_session_goes_on():
    in_new_process("""
    import gc, pytest, resource
    gc.disable()  # The memory must come back at once.
    resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
    model, (x, y) = ortlab.toys.mlp([4, 4096, 3]), points(64_000)  # A shard's first tensor fits.
    session, predictor, spared = ortlab.Session(model), ortlab.Predictor(model), ortlab.Session(model.copy())
    huge = np.broadcast_to(np.float64(0), (10**9, 4))
    for call in (lambda: session.step(x, y), lambda: session.evaluate((x, y), 10**6), lambda: predictor(x),
                 lambda: session.step(huge, y),
                 lambda: (session.start((x, y), batch_size=10**6), session.wait())):
        with pytest.raises(ortlab.OutOfMemoryError, match="smaller batch"):
            call()
    for rows in (32, 256, 2000):
        assert session.step(x[:rows], y[:rows]) == spared.step(x[:rows], y[:rows])
        assert len(predictor(x[:rows])) == rows and session.evaluate((x[:rows], y[:rows]), rows)
    """)


def test_a_full_disk_is_an_error_and_the_earlier_file_stays(tmp_path):
    session = ortlab.Session(ortlab.toys.mlp([4, 400, 3]), threads=1)
    session.step(X, Y), session.save(tmp_path / "s")
    calls = [
        lambda: session.save(tmp_path / "s"),
        lambda: session.model.save(tmp_path / "m.onnx"),
        lambda: session.profile(X, Y),
        session.model.profile,
        lambda: session.fit(DATA, callbacks=ortlab.Checkpoint(tmp_path)),
        lambda: session.fit(DATA, batch_size=1, callbacks=ortlab.TensorBoard(tmp_path / "log")),
    ]
    errors, limits = [], resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        for call in calls:
            with pytest.raises(ortlab.FileError) as caught:
                call()
            errors.append(str(caught.value))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert all("too large" in error or "full" in error for error in errors)
    assert len(ortlab.Session.load(tmp_path / "s").history.loss) == 1
    assert sorted(path.name for path in tmp_path.iterdir()) == ["log", "s"] and session.step(X, Y)
