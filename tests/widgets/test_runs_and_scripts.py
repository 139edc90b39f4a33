import gc
import random
import runpy
import threading
import weakref

import numpy as np
import pytest

import ortlab
from ortlab.widgets import OptimizerPicker, Workbench
from support import assert_same, mlp, mlp_graph, normal, points, weights
from widgets.clicking import click, part


def train(bench, **settings):
    assert not click(part(bench, "controls"), "start", settings=settings)
    bench.session.wait()


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("seed", range(6))
def test_the_script_repeats_any_course_of_runs_returns_and_surgery(seed):
    chance, data, other = random.Random(seed), points(), points(20)
    ortlab.load(mlp_graph()).save("start.onnx")
    session = ortlab.Session(ortlab.load("start.onnx") if seed % 2 else mlp(dropout=True), seed=seed)
    if seed > 3:
        session.fit(data)
    bench = Workbench(session, data, points(9), epochs=2)
    actions = [
        *[lambda: train(bench)] * 3,
        lambda: session.fit((data[0], data[1]), batch_size=20),
        lambda: session.fit(other),
        bench.reset,
        bench.restore,
        *[lambda: bench.runs and bench.restore(chance.choice(list(bench.runs)))] * 2,
        lambda: click(part(bench, "tuner"), "head", classes=4),
        lambda: click(part(bench, "tuner"), "lora", patterns="w1", rank=2),
        lambda: click(bench.picker, "schedule", schedule="Cosine"),
        lambda: click(bench.picker, "kind", kind="SGD"),
        lambda: setattr(session, "loss", ortlab.losses.CrossEntropy(label_smoothing=chance.random())),
        lambda: setattr(session, "accumulate", chance.choice([1, 2])),
    ]
    for action in chance.choices(actions, k=16):
        action()
    train(bench)
    bench.save_script("again.py")
    assert_same(weights(runpy.run_path("again.py")["model"]), weights(session.model))


def test_runs_and_the_original_come_back_across_a_head_and_adapters():
    session = ortlab.Session(model := mlp())
    bench, first, x = Workbench(session, points(), epochs=2), weights(model), points()[0]
    answers = []
    for change in (lambda: None, lambda: model.replace_head(5), lambda: model.add_lora("w1")):
        change()
        train(bench)
        answers.append(session.predict(x))
        bench.reset()
    for name in ("run 2", "run 1", "run 3"):
        bench.restore(name)
        np.testing.assert_array_equal(session.predict(x), answers[int(name[-1]) - 1])
    train(bench)
    bench.restore()
    assert_same(weights(model), first)
    assert model.trainable == list(first) and list(bench.runs) == [f"run {at}" for at in range(1, 5)]
    train(bench)
    np.testing.assert_array_equal(session.predict(x), answers[0])


def test_the_oldest_weights_give_way_and_the_curves_stay():
    session = ortlab.Session(mlp())
    bench = Workbench(session, points(), epochs=1, keep_mb=2.5 * 67 * 4 / 2**20)
    for _ in range(3):
        train(bench)
        bench.reset()
    assert [row["kept"] for row in part(bench, "runs").state["rows"]] == [False, True, True]
    assert [run["faint"] for run in bench.plot.data["runs"]] == [False, True, True, True]
    with pytest.raises(ortlab.UsageError, match="not kept"):
        bench.restore("run 1")


def test_the_run_store_keeps_no_model_alive():
    bench = Workbench(ortlab.Session(mlp()), points(), epochs=1)
    train(bench)
    bench.reset()
    core = weakref.ref(bench.session.model.core)
    bench.close()
    del bench
    # A timer that is cancelled holds its view until its thread has ended.
    [timer.join() for timer in threading.enumerate() if isinstance(timer, threading.Timer)]
    gc.collect()
    assert core() is None


def test_a_closed_tab_measures_nothing(monkeypatch):
    bench, started = Workbench(ortlab.Session(mlp()), points(), epochs=3), []
    start = threading.Thread.start
    monkeypatch.setattr(
        threading.Thread, "start", lambda thread: (started.append(thread.name), start(thread))
    )
    text = part(bench, "code").text
    train(bench)
    assert "ortlab measuring" not in started and part(bench, "code").text == text
    for kind in ("results", "health"):
        (view := part(bench, kind)).show(True)
        view.wait()
    assert [side["title"] for side in part(bench, "results").state["sides"]] == [
        "Before training",
        "After 6 steps",
    ]
    assert part(bench, "health").state["steps"] == [0, 6]


def test_a_regression_is_offered_its_head_and_loss():
    session = ortlab.Session(mlp())
    bench = Workbench(session, (points()[0], normal(48)), epochs=1)
    losses = part(bench, "loss")
    assert losses.state["offer"] == "1 number"
    click(losses, "head")
    train(bench)
    assert (losses.state["loss"], losses.state["misfit"], session.model.outputs["logits"][1]) == (
        "mse",
        "",
        1,
    )


def test_the_picker_lists_a_new_kind_and_edits_by_pattern(monkeypatch):
    monkeypatch.setattr("ortlab.base.config.DEFINED", {})
    session = ortlab.Session(mlp())
    picker = OptimizerPicker(session)

    class Signs(ortlab.optim.Optimizer):
        size: float = 1.0

        def update(self, g, weight, gradient, state, lr, step):
            return weight - lr * self.size * g.Sign(gradient), {}

    assert {"Signs", "Muon", "Lion", "Adagrad"} < set(picker.form["kinds"])
    click(picker, "patterns", name="weight_decay", rows=[["b*", "off"], ["*", "0,1"]])
    click(picker, "schedule", schedule="Linear")
    click(picker, "patterns", name="lr", rows=[["?2", "0.5"], ["*", "0.001"]])
    click(picker, "kind", kind="Signs")
    click(picker, "field", name="size", text="2")
    assert session.optimizer.size == 2
    click(picker, "kind", kind="SGD")
    rates = {"?2": ortlab.schedules.Linear(0.5, 1000), "*": ortlab.schedules.Linear(0.001, 1000)}
    assert session.optimizer == ortlab.optim.SGD(rates, weight_decay={"b*": 0, "*": 0.1})
    click(picker, "patterns", name="lr", rows=[["nothing*", "0.5"], ["*", "0.001"]])
    assert "nothing*" in picker.faults["lr"] and session.optimizer.lr == rates
    history = session.fit(points())
    curves = ortlab.widgets.LossPlot(session).data["runs"][0]["curves"]
    shown = {kind: np.frombuffer(rows)[2::4].tolist() for name, kind, rows in curves if name == "lr"}
    assert shown == {f"pattern {key}": [rate(0), rate(1)] for key, rate in rates.items()}
    assert [text.get_text() for text in history.plot().axes[-1].get_legend().get_texts()] == list(rates)


@pytest.mark.parametrize("kind", ["Linear", "Cosine", "Step", "OneCycle", "Warmup"])
def test_a_schedule_with_a_start_is_the_same_one_later(kind):
    early, late = (getattr(ortlab.schedules, kind)(0.1, 20, start=start) for start in (0, 7))
    assert [late(step) for step in range(50)] == [early(max(step - 7, 0)) for step in range(50)]


def test_another_schedule_keeps_the_steps_that_the_user_gave():
    session = ortlab.Session(mlp(), optimizer=ortlab.optim.Adam(ortlab.schedules.Cosine(0.01, 430)))
    picker = OptimizerPicker(session)
    for kind in ("Linear", "Warmup", "OneCycle"):
        click(picker, "schedule", schedule=kind)
        assert session.lr == getattr(ortlab.schedules, kind)(0.01, 43 if kind == "Warmup" else 430)


def test_save_asks_about_ruined_weights_and_offers_the_last_good_run(in_empty_folder):
    bench = Workbench(ortlab.Session(mlp()), points(), points(9), epochs=2)
    train(bench)
    good, save = weights(bench.session.model), part(bench, "save")
    bench.reset()
    bench.session.lr = 1000
    with pytest.warns(UserWarning, match="exploding"):
        bench.session.fit(points(), epochs=3)
    assert "diverged" in part(bench, "controls").state["warning"]
    click(save, "save", name="tuned", kinds=["model"])
    assert save.state["good"] == "run 1" and not (in_empty_folder / "tuned.onnx").exists()
    click(save, "return", name="run 1"), click(save, "save", name="tuned", kinds=["model"])
    assert_same(weights(ortlab.load("tuned.onnx")), good)


def test_reset_waits_for_consent_if_the_weights_have_no_room():
    bench = Workbench(ortlab.Session(mlp()), points(), epochs=1, keep_mb=0)
    train(bench)
    controls = part(bench, "controls")
    for answer, steps in (("decline", 2), ("agree", 0)):
        click(controls, "reset")
        assert "would be lost" in controls._question
        click(controls, answer)
        assert len(bench.session.history.loss) == steps and not controls._question


def test_the_model_line_follows_a_new_head():
    bench = Workbench()
    setup = part(bench, "setup")
    click(setup, "example"), click(setup, "use")
    bench.session.model.replace_head(4)
    assert "4] · 2.2" in setup.state["model"][1]
