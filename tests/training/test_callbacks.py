"""Checkpoints and TensorBoard logs."""

import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import ortlab
from support import assert_same, mlp, points, weights

DATA = points()


def session():
    return ortlab.Session(mlp(dropout=True), threads=1)


def logged(folder):
    reader = EventAccumulator(str(folder)).Reload()
    return {
        tag: [(each.step, each.value) for each in reader.Scalars(tag)] for tag in reader.Tags()["scalars"]
    }


def as_logged(history):
    frame = history.to_frame().set_index("step")
    return {name: list(column.dropna().astype(np.float32).items()) for name, column in frame.items()}


def test_only_the_latest_are_kept_and_other_files_stay(tmp_path):
    (tmp_path / "checkpoint-notes.txt").write_text("mine")
    trainer, saver = session(), ortlab.Checkpoint(tmp_path, keep=2)
    trainer.fit(DATA, epochs=5, callbacks=saver)
    names = ["checkpoint-00004-step-8.ortlab", "checkpoint-00005-step-10.ortlab", "checkpoint-notes.txt"]
    assert sorted(path.name for path in tmp_path.iterdir()) == names and saver.latest.name == names[1]
    trainer.reset()
    with pytest.warns(UserWarning, match="reached step 10"):
        trainer.fit(DATA, callbacks=saver)
    assert ortlab.Session.load(tmp_path).history == trainer.history


def test_a_folder_without_checkpoints(tmp_path):
    with pytest.raises(ortlab.FileError, match="no checkpoint"):
        ortlab.Session.load(tmp_path)


@pytest.mark.slow
def test_a_killed_run_goes_on_from_its_last_checkpoint_and_the_log_has_each_step_once(tmp_path):
    code = """if True:
        import os, sys, ortlab
        from support import mlp, points

        class Kill(ortlab.Callback):
            def on_step(self, session):
                if len(session.history.loss) == 19:
                    os.kill(os.getpid(), 9)

        class SkipEpochs(ortlab.Checkpoint):
            on_epoch = ortlab.Callback.on_epoch

        callbacks = [SkipEpochs(sys.argv[1], every=8), ortlab.TensorBoard(sys.argv[1]), Kill()]
        ortlab.Session(mlp(dropout=True), threads=1).fit(points(), points(9), 5, 8, callbacks=callbacks)
    """
    killed = subprocess.run(
        [sys.executable, "-c", code, tmp_path], cwd=Path(__file__).parents[1], timeout=120
    )
    assert killed.returncode == -signal.SIGKILL
    resumed, unbroken = ortlab.Session.load(tmp_path), session()
    assert (len(resumed.history.loss), len(resumed.history.epochs)) == (16, 2)
    resumed.fit(DATA, points(9), 3, 8, callbacks=ortlab.TensorBoard(tmp_path))
    assert resumed.history == unbroken.fit(DATA, points(9), 5, 8)
    assert_same(weights(resumed.model), weights(unbroken.model))
    assert logged(tmp_path) == as_logged(unbroken.history)


def test_a_failed_run_leaves_its_steps_in_the_log(tmp_path):
    trainer = session()
    with pytest.raises(ortlab.DataError):
        trainer.fit([DATA, DATA, (DATA[0], DATA[1] + 7)], callbacks=ortlab.TensorBoard(tmp_path))
    assert logged(tmp_path) == as_logged(trainer.history) and len(trainer.history.loss) == 2


def test_without_tensorboard(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "tensorboard.compat.proto", None)
    with pytest.raises(ortlab.InstallationError, match="pip install tensorboard"):
        ortlab.TensorBoard(tmp_path)
