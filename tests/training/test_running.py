"""fit, the background run, callbacks and noise."""

import random
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

import ortlab
from support import assert_same, graph, mlp, points, run_plain, weights

DATA = points()


def session(**settings):
    return ortlab.Session(mlp(dropout=True), optimizer=ortlab.optim.AdamW(0.02), **settings)


def test_fit_learns_quietly_and_leaves_no_file(in_empty_folder, capfd):
    history = session().fit(DATA, DATA, epochs=40, batch_size=20)
    assert (len(history.loss), len(history.epochs)) == (120, 40)
    assert history.epochs[-1]["val_accuracy"] > 0.9
    assert capfd.readouterr() == ("", "") and not list(in_empty_folder.iterdir())


def test_ready_batches():
    loader = torch.utils.data.DataLoader(
        torch.utils.data.TensorDataset(*map(torch.tensor, DATA)), batch_size=20
    )
    expected = session().fit(DATA, DATA, epochs=2, batch_size=20, shuffle=False)
    assert (
        session().fit(loader, iter(loader), epochs=2)
        == expected
        == session().fit(list(loader), loader, epochs=2)
    )
    with pytest.raises(ortlab.DataError, match="iterator"):
        session().fit(iter(loader), epochs=2)
    with pytest.raises(ortlab.DataError, match="pass a tuple"):
        session().fit(list(DATA))


def test_the_seed_decides_order_and_noise():
    assert (
        session(seed=1).fit(DATA, epochs=2)
        == session(seed=1).fit(DATA, epochs=2)
        != session(seed=2).fit(DATA, epochs=2)
    )


def test_sessions_stepped_in_turn_do_not_disturb_each_other():
    alone, first, second = session(), session(), session(seed=5)
    for _ in range(10):
        alone.step(*DATA)
    for _ in range(10):
        (
            first.step(*DATA),
            second.step(*DATA),
            first.gradients(*DATA),
            first.predict(DATA[0]),
            first.evaluate(DATA),
        )
    assert_same(weights(first.model), weights(alone.model))


def noisy(body, **constants):
    text = f"g (float[n, 4000] x) => (float[n, 4000] y) {{ h = Mul(x, weight)  {body} }}"
    model = ortlab.load(graph(text, weight=np.ones(4000, np.float32), **constants))
    return ortlab.Session(model, "mse", ortlab.optim.SGD(0)), np.ones((1, 4000))


def test_dropout_scales_as_torch_draws_anew_and_is_off_outside_training(tmp_path):
    trainer, x = noisy("y = Dropout<seed=3>(h, ratio, on)", ratio=np.float32(0.25), on=np.array(True))
    masks = []
    for _ in range(2):
        gradient = trainer.gradients(x, 0 * x)["weight"]
        masks.append(gradient > 0)
        np.testing.assert_allclose(gradient, masks[-1] * 2 / 0.75**2 / 4000, rtol=1e-5)
        assert trainer.step(x, 0 * x) == pytest.approx(masks[-1].mean() / 0.75**2, rel=1e-4)
    assert masks[0].mean() == pytest.approx(0.75, abs=0.03) and abs(np.corrcoef(*masks)[0, 1]) < 0.06
    trainer.model.save(tmp_path / "m.onnx")
    assert trainer.evaluate((x, x))["loss"] == 0 and (trainer.predict(x) == 1).all()
    assert (run_plain(tmp_path / "m.onnx", x=x.astype(np.float32))[0] == 1).all()


def test_random_operators_follow_the_seed_and_their_distribution():
    from scipy import stats

    trainer, x = noisy("e = RandomNormalLike<scale=2.0>(h)  y = Add(h, e)")

    def noise():
        return trainer.gradients(x, x)["weight"] * 2000

    first = noise()
    np.testing.assert_array_equal(noise(), first)
    assert abs(np.corrcoef(first[1:], first[:-1])[0, 1]) < 0.06
    pooled = []
    for trainer.core.seed in reversed(range(10)):
        pooled += noise().tolist()
    assert stats.kstest(np.array(pooled) / 2, "norm").pvalue > 0.01
    trainer.step(x, x)
    assert abs(np.corrcoef(first, noise())[0, 1]) < 0.06


def test_pause_advance_resume_give_the_same_run_as_fit():
    running, blocking = session(), session()
    running.start(DATA, DATA, epochs=30, batch_size=16, paused=True)
    running.advance(4)
    assert (running.status, len(running.history.loss), len(running.history.epochs)) == ("paused", 4, 1)
    with pytest.raises(ortlab.UsageError, match="has a run already"):
        running.start(DATA)
    running.resume()
    while running.status == "running":
        running.evaluate(DATA), running.predict(DATA[0]), running.gradients(*DATA), weights(running.model)
    assert running.wait() == blocking.fit(DATA, DATA, epochs=30, batch_size=16)
    assert_same(weights(running.model), weights(blocking.model))


def test_stop_and_reset():
    trainer = session()
    trainer.model.parameters["b1"].value += 1
    trainer.start(DATA, epochs=10**6, paused=True)
    trainer.advance(), trainer.resume(), trainer.pause()
    steps = len(trainer.history.loss)
    trainer.stop()
    assert (trainer.status, len(trainer.history.loss)) == ("stopped", steps)
    assert "ortlab training" not in [thread.name for thread in threading.enumerate()]
    trainer.reset()
    assert_same(weights(trainer.model), weights(session().model))
    assert trainer.fit(DATA, epochs=2) == session().fit(DATA, epochs=2)


def test_an_error_in_the_background_is_raised_by_wait():
    trainer = session()
    trainer.start([DATA, (DATA[0], DATA[1] + 7)])
    with pytest.raises(ortlab.DataError, match="3 classes"):
        trainer.wait()
    assert (trainer.status, len(trainer.history.loss)) == ("failed", 1)


def test_random_controls_from_two_threads(tmp_path):
    trainer, faults = session(threads=1), []
    controls = [
        lambda: trainer.start(DATA, DATA, epochs=50, batch_size=8),
        lambda: trainer.model.freeze("w1"),
        lambda: setattr(trainer, "optimizer", ortlab.optim.SGD(0.01, 0.5)),
        lambda: setattr(trainer, "optimizer", ortlab.optim.AdamW()),
        lambda: trainer.evaluate(DATA),
        lambda: trainer.save(tmp_path / "s"),
        *(
            trainer.model.unfreeze,
            trainer.pause,
            trainer.resume,
            trainer.advance,
            trainer.stop,
            trainer.reset,
        ),
    ]

    def fire(seed):
        for control in random.Random(seed).choices(controls, [4] + [1] * 11, k=300):
            try:
                control()
            except ortlab.UsageError:
                continue
            except Exception as error:
                faults.append(error)

    threads = [threading.Thread(target=fire, args=(seed,), daemon=True) for seed in (0, 1)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(120)
    assert not faults and not any(thread.is_alive() for thread in threads)
    trainer.stop(), trainer.wait()
    assert all(np.isfinite(value).all() for value in weights(trainer.model).values())


def test_python_exits_cleanly_in_mid_run_and_never_imported_torch():
    code = (
        "import ortlab; ortlab.Session; from support import *; import sys, time; "
        "ortlab.Session(mlp()).start(points(9000), epochs=10**6, batch_size=9000); time.sleep(0.3); assert "
        "'torch' not in sys.modules"
    )
    result = subprocess.run(
        [sys.executable, "-c", code], cwd=Path(__file__).parents[1], capture_output=True, timeout=120
    )
    assert (result.returncode, result.stderr) == (0, b"")


def test_early_stopping_restores_the_best_weights():
    trainer, seen, stopper = session(), [], ortlab.EarlyStopping(patience=3)
    validation = (DATA[0], np.where(np.arange(48) % 3, DATA[1], 0))
    history = trainer.fit(
        DATA, validation, epochs=500, callbacks=[lambda s: seen.append(weights(s.model)), stopper]
    )
    best = int(np.argmin([epoch["val_loss"] for epoch in history.epochs]))
    assert len(history.epochs) == best + 4 and stopper.best_epoch == best + 1 > 1
    assert_same(weights(trainer.model), seen[best])


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: ortlab.optim.SGD(lr=-1), "lr must be"),
        (lambda: ortlab.optim.SGD(momentum=1), "below 1"),
        (lambda: ortlab.optim.Adam(betas=0.9), "two numbers"),
        (lambda: ortlab.optim.Adam(eps=float("nan")), "eps"),
        (lambda: ortlab.optim.Torch(torch.optim.LBFGS), "closure"),
        (lambda: ortlab.optim.Torch(torch.optim.Adagrad, speed=1), "speed"),
        (lambda: ortlab.schedules.Cosine(0.1, 0), "steps"),
        (lambda: ortlab.Session(mlp(), "mes"), "Did you mean 'mse'"),
        (lambda: ortlab.Session(mlp(), {"logit": "mse"}), "Did you mean 'logits'"),
        (lambda: ortlab.Session(mlp(), optimizer=torch.optim.SGD), "ortlab.optim.Torch"),
        (lambda: ortlab.Session("model.onnx"), "ortlab.load"),
        (
            lambda: ortlab.Session(mlp(), optimizer=ortlab.optim.SGD(lambda _: np.nan)).step(*DATA),
            "rate at step 0",
        ),
        (lambda: ortlab.Session(mlp().freeze()).step(*DATA), "Nothing is trainable"),
        (lambda: session().fit(DATA, batch_size=0), "batch_size"),
        (lambda: session().fit(DATA, callbacks=ortlab.EarlyStopping()), "validation"),
        (lambda: session().advance(), "paused"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_settings(call, words):
    with pytest.raises(ortlab.Error, match=words):
        call()
