import hashlib
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ortlab
from ortlab import losses, optim, schedules
from support import StopAt, assert_same, mlp, mlp_graph, points, weights

DATA, TESTS = points(), Path(__file__).parents[1]


def make(optimizer=None, loss=None, **settings):
    optimizer = optimizer or optim.AdamW(schedules.Warmup(schedules.Cosine(0.05, 20), 3), clip_norm=1)
    return ortlab.Session(
        mlp(dropout=True).freeze("b1"),
        loss or losses.CrossEntropy(weight=[1, 2, 3]),
        optimizer,
        seed=3,
        **settings,
    )


def blocks():
    from onnxruntime.training import onnxblock

    return {"optimizer": onnxblock.optim.AdamW(betas=(0.5, 0.6)), "loss": onnxblock.loss.CrossEntropyLoss()}


def in_new_process(code):
    return subprocess.run(
        [sys.executable, "-c", f"from support import *\n{code}"], cwd=TESTS, timeout=120
    ).returncode


@pytest.mark.parametrize("step", [5, 7], ids=["epoch's last step", "mid-epoch"])
@pytest.mark.slow
def test_going_on_in_a_new_process_is_bit_identical(step, tmp_path):
    unbroken, broken, path = make(accumulate=2), make(accumulate=2), str(tmp_path / "run.ortlab")
    unbroken.fit(DATA, DATA, epochs=4, batch_size=10)
    done = len(broken.fit(DATA, DATA, epochs=4, batch_size=10, callbacks=StopAt(step)).epochs)
    broken.save(path)
    assert not in_new_process(
        f"s = ortlab.Session.load({path!r}); s.fit(points(), points(), {4 - done}, 10); s.save({path!r})"
    )
    resumed = ortlab.Session.load(path)
    assert_same(weights(resumed.model), weights(unbroken.model))
    assert (resumed.history, resumed.optimizer) == (unbroken.history, unbroken.optimizer)
    resumed.reset()
    assert_same(weights(resumed.model), weights(mlp()))


@pytest.mark.parametrize(
    "settings",
    [
        lambda: {"optimizer": optim.SGD(0.1, 0.9, weight_decay=0.1)},
        lambda: {"optimizer": optim.Torch(torch.optim.NAdam, betas=(0.8, 0.9))},
        pytest.param(blocks, marks=pytest.mark.training_wheel),
    ],
    ids=["momentum", "torch", "blocks"],
)
def test_other_kinds_of_state(settings, in_empty_folder):
    session = make(**settings())
    session.fit(DATA)
    session.model.unfreeze()
    session.fit(DATA)
    session.save("run")
    assert ortlab.Session.load("run").fit(DATA, epochs=2) == session.fit(DATA, epochs=2)


def test_python_code_is_asked_for_by_name(tmp_path):
    def halving(step):
        return 0.1 / 2**step

    def spread(output, target):
        return output.std()

    def own_loss(output, target):
        return torch.nn.functional.cross_entropy(output, target)

    session = make(optim.SGD(schedules.Warmup(halving, 2)), own_loss, metrics=[spread])
    session.fit(DATA)
    session.save(tmp_path / "run")
    with pytest.raises(
        ortlab.UsageError, match="loss 'own_loss' and the schedule 'halving' and the metrics 'spread'"
    ):
        ortlab.Session.load(tmp_path / "run")
    resumed = ortlab.Session.load(tmp_path / "run", loss=own_loss, schedule=halving, metrics=[spread])
    assert resumed.fit(DATA, DATA) == session.fit(DATA, DATA)


@pytest.mark.slow
def test_a_process_killed_during_save_leaves_the_earlier_file_whole(tmp_path):
    path = tmp_path / "run"
    make().save(path)
    before = path.read_bytes()
    # The size limit makes the system kill the process in the middle of a write.
    limit = (
        "import resource, signal; signal.signal(signal.SIGXFSZ, signal.SIG_DFL); "
        "resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); resource.setrlimit(resource.RLIMIT_FSIZE, (900, "
        "900))"
    )
    assert in_new_process(f"s = ortlab.Session(mlp()); s.fit(points()); {limit}; s.save({str(path)!r})") < 0
    assert path.read_bytes() == before


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    session, path = make(), tmp_path_factory.mktemp("saved") / "run"
    session.fit(DATA)
    session.save(path)
    return path.read_bytes(), path


@given(data=st.data())
def test_any_cut_or_altered_byte_is_refused(saved, data):
    whole, path = saved
    place = data.draw(st.integers(0, len(whole) - 1))
    altered = whole[:place] + bytes([whole[place] ^ data.draw(st.integers(1, 255))]) + whole[place + 1 :]
    for content in (whole[:place], altered):
        path.write_bytes(content)
        with pytest.raises(ortlab.FileError, match=r"damaged|not a saved|empty"):
            ortlab.Session.load(path)


def test_foreign_and_newer_files(saved):
    whole, path = saved
    newer = whole[:8] + (4).to_bytes(4, "little") + whole[12:-32]
    for content, words in [
        (mlp_graph().SerializeToString(), "not a saved ortlab session"),
        (newer + hashlib.sha256(newer).digest(), "newer ortlab"),
    ]:
        path.write_bytes(content)
        with pytest.raises(ortlab.FileError, match=words):
            ortlab.Session.load(path)
