"""The Workbench's controller loses no work, and shows no number that misleads."""

import contextlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ortlab
from ortlab.apps import shipping
from ortlab.apps.loss_choice import LossChoice
from ortlab.apps.project import NeedsConsent
from support import assert_same, weights
from widgets.clicking import empty_controller, train, write_points

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def files(in_empty_folder):
    write_points(in_empty_folder)


def opened(**options):
    controller, setup = empty_controller(**options)
    setup.choose("narrow.onnx"), setup.choose("points.csv"), setup.use()
    controller.working.session.lr = 0.03
    return controller, setup


def hold_out(setup, share):
    setup.go_back("check"), setup.set_option("holdout", share), setup.use()


def take_model(setup, name):
    setup.go_back("model"), setup.choose(name), setup.use()


def take_steps(controller, count):
    project = controller.working
    project.runner.begin(paused=True)
    project.session.advance(count)
    project.session.stop()


def scores_now(controller):
    project = controller.working
    return project.session.evaluate(project.arguments["validation"], 16)


def row(controller, name):
    return next(each for each in controller.rows() if each["name"] == name)


def test_a_new_head_keeps_the_trained_run():
    controller, _ = opened(epochs=8)
    train(controller)
    trained = scores_now(controller)
    controller.working.session.model.replace_head(3)
    controller.working.reset()
    assert [each["name"] for each in controller.rows()] == ["run 1"]
    assert f"accuracy {trained['accuracy']:.1%}" in row(controller, "run 1")["scores"]
    controller.restore("run 1")
    assert scores_now(controller) == trained


def test_another_model_keeps_the_runs_also_in_mid_run():
    controller, setup = opened(epochs=10**6)
    first = controller.working.session
    controller.working.runner.begin(paused=True)
    first.advance(3), first.resume()
    setup.go_back("model"), setup.choose("wide.onnx")
    assert first.status == "running"
    setup.use()
    trained = weights(first.model)
    assert row(controller, "run 1")["model"] == "narrow.onnx" and controller.working.session is not first
    take_steps(controller, 2)
    controller.restore("run 1")
    assert_same(weights(controller.working.session.model), trained)
    assert row(controller, "run 2")["model"] == "wide.onnx"


def test_forgetting_can_be_undone():
    controller, _ = opened()
    for _ in range(2):
        train(controller), controller.working.reset()
    controller.runs.forget("run 1")
    assert list(controller.runs.runs) == ["run 2"]
    controller.runs.recall()
    controller.restore("run 1")
    assert list(controller.runs.runs) == ["run 1", "run 2"]


def test_a_click_asks_before_weights_are_dropped():
    controller, _ = opened(keep_bytes=300)
    project = controller.working
    train(controller), project.ask_before_keeping(), project.reset(), train(controller)
    with pytest.raises(NeedsConsent, match="run 1.* would be lost") as asked:
        project.ask_before_keeping()
    asked.value.grant(), project.ask_before_keeping(), project.reset()
    assert [each["kept"] for each in controller.rows()] == [False, True]


def test_a_row_scores_the_best_epoch_after_early_stopping():
    controller, _ = opened(epochs=200)
    project = controller.working
    project.session.lr = 0.3
    project.runner.stop_early(True)
    train(controller)
    last, kept = project.session.history.epochs[-1], scores_now(controller)
    assert last["epoch"] < 200 and kept["loss"] < last["val_loss"]
    assert project.store.latest.scores == kept
    assert (
        "session.fit(data, validation, epochs=200, batch_size=16, callbacks=ortlab.Early" in project.script()
    )
    exec(project.script(), made := {})
    assert_same(weights(made["model"]), weights(project.session.model))


def test_a_row_scores_a_run_that_stopped_in_mid_epoch_and_a_reset_from_python():
    controller, _ = opened()
    take_steps(controller, 6)
    session, kept = controller.working.session, scores_now(controller)
    assert kept["loss"] != session.history.epochs[-1]["val_loss"]
    session.reset()
    controller.restore("run 1")
    assert controller.runs.runs["run 1"].scores == kept == scores_now(controller)


@pytest.mark.parametrize("optimizer", [ortlab.optim.SGD(1e6), ortlab.optim.AdamW(1000)])
def test_a_diverged_run_is_marked_and_the_last_good_one_is_known(optimizer):
    controller, _ = opened()
    project = controller.working
    train(controller)
    assert not shipping.is_ruined(project)
    project.reset()
    project.session.optimizer = optimizer
    with contextlib.suppress(ortlab.DivergedError):
        train(controller)
    assert row(controller, "this run")["marks"] == ["diverged"] and shipping.is_ruined(project)
    project.reset()
    assert not shipping.is_ruined(project) and controller.last_good_run() == "run 1"
    controller.restore("run 2")
    assert shipping.is_ruined(project)


def test_more_held_out_starts_afresh_and_marks_the_other_split():
    controller, setup = opened()
    first = weights(controller.working.session.model)
    train(controller)
    hold_out(setup, 50)
    assert_same(weights(controller.working.session.model), first)
    assert row(controller, "run 1")["marks"] == ["other split"] and "afresh" in controller.working.note
    controller.restore("run 1")
    assert len(controller.working.arguments["validation"][1]) == 16 and not row(controller, "run 1")["marks"]


def test_a_second_workbench_knows_what_the_model_has_trained_on():
    session, (x, y) = ortlab.Session(ortlab.toys.mlp([2, 2])), ortlab.toys.points("blobs")
    first, second = empty_controller()[0], empty_controller()[0]
    first.open_given(session, (x[:80], y[:80]), (x[80:], y[80:]))
    train(first)
    assert not first.working.warning_of_leak()
    second.open_given(session, (x[:50], y[:50]), (x[50:], y[50:]))
    assert "Reset" in second.working.warning_of_leak()
    assert row(second, "this run")["marks"] == ["on training data"]


def test_the_saved_history_is_that_of_the_run(in_empty_folder):
    controller, _ = opened()
    project, paths = controller.working, {"history": in_empty_folder / "history.csv"}
    assert "no history" in shipping.ship(project, paths).faults[0] and not paths["history"].exists()
    train(controller), project.reset(), take_steps(controller, 3), project.reset()
    for name, steps in ((None, 3), ("run 1", 8)):
        if name:
            controller.restore(name)
        shipping.ship(project, paths)
        assert len(paths["history"].read_text().splitlines()) == 1 + steps


def test_a_save_in_mid_run_is_of_one_step(in_empty_folder):
    controller, _ = opened(epochs=10**6)
    project = controller.working
    project.runner.begin(paused=True)
    project.session.advance(1), project.session.resume()
    steps = shipping.ship(
        project, shipping.paths_for(controller.access, "a", ["model", "session", "history"])
    ).steps
    assert project.session.status == "running"
    project.session.stop()
    session, saved = ortlab.Session.load("a.ortlab"), weights(ortlab.load("a.onnx"))
    assert (
        len(session.history.loss) == steps == (in_empty_folder / "a-history.csv").read_text().count("\n") - 1
    )
    assert_same(weights(session.model), saved)
    (in_empty_folder / "a.onnx").unlink()
    exec(project.script(), {})
    assert_same(weights(ortlab.load("a.onnx")), saved)


ACTIONS = {
    "train": lambda controller, setup, n: train(controller),
    "some steps": lambda controller, setup, n: take_steps(controller, 1 + n),
    "reset": lambda controller, setup, n: controller.working.reset(),
    "reset in a cell": lambda controller, setup, n: controller.working.session.reset(),
    "head": lambda controller, setup, n: controller.working.session.model.replace_head(
        ["a", "b", "c"], seed=n
    ),
    "hold out": lambda controller, setup, n: hold_out(setup, [10, 20, 50][n]),
    "model": lambda controller, setup, n: take_model(setup, ["narrow.onnx", "wide.onnx"][n % 2]),
    "return": lambda controller, setup, n: (
        (names := list(controller.runs.runs)) and (controller.restore(names[n % len(names)]), setup.follow())
    ),
    "original": lambda controller, setup, n: controller.restore(None),
    "stop early": lambda controller, setup, n: controller.working.runner.stop_early(bool(n)),
    "balance": lambda controller, setup, n: LossChoice(controller.working).balance(bool(n)),
    "rate": lambda controller, setup, n: setattr(controller.working.session, "lr", [0.01, 0.1, 0.5][n]),
}


def rows_of(data):
    return {each.tobytes() for each in data[0]}


def fingerprint(model):
    return b"".join(each.tobytes() for each in weights(model).values())


@settings(max_examples=25)
@given(
    st.lists(
        st.tuples(st.sampled_from([*ACTIONS, "train", "some steps"]), st.integers(0, 2)),
        min_size=6,
        max_size=14,
    )
)
def test_any_sequence_of_actions(actions):
    """The oracle is the set of rows that each set of weights has been trained on."""
    controller, setup = opened()
    seen, unkept, must_be_kept = dict[bytes, set[bytes]](), None, set()
    for name, number in actions:
        before = fingerprint(controller.working.session.model)
        names = set(controller.runs.runs)
        ACTIONS[name](controller, setup, number)
        project = controller.working
        after = fingerprint(project.session.model)
        if name in ("train", "some steps"):
            seen[after], unkept = seen.get(before, set()) | rows_of(project.arguments["data"]), after
        elif name == "head":
            seen[after] = seen.get(before, set())
        if unkept not in (None, after):
            must_be_kept.add(unkept)
            unkept = None
        if project.store.latest is None:
            must_be_kept.update([unkept] if unkept else [])
        assert names <= set(controller.runs.runs)
        assert not seen.get(after, set()) & rows_of(project.arguments["validation"])
    exec(controller.working.script(), made := {})
    assert_same(weights(made["model"]), weights(controller.working.session.model))
    controller.working.reset()
    for name, run in controller.runs.runs.items():
        controller.restore(name)
        project = controller.working
        must_be_kept.discard(own := fingerprint(project.session.model))
        x, labels = project.arguments["validation"]
        predicted = np.array(["a", "b", "c"])[project.session.predict(x).argmax(1)]
        assert run.scores["accuracy"] == pytest.approx(np.mean(predicted == labels))
        assert not seen[own] & rows_of((x,))
    assert not must_be_kept
