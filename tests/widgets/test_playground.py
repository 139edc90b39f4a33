import numpy as np
import pytest
import torch

import ortlab
from ortlab.drawing.sandbox_figure import sandbox_figure
from ortlab.widgets import Playground
from support import assert_same, normal, run_plain, weights


def click(playground, action, **details):
    playground._view._received(None, {"action": action, **details}, [])
    return playground._view.error


def script_results(code):
    exec(code, names := {})
    return names


@pytest.mark.parametrize(
    "data", ["moons", (normal(30, 2) * 5, np.arange(30) % 3), ([[1, 1]], [0])], ids=["named", "own", "one"]
)
def test_a_playgrounds_code_and_file_give_its_network(data, tmp_path):
    playground = (
        Playground(data, layers=1, activation="relu", hide=["seed", "curves"]).train(2).set(lr=0.1).train(1)
    )
    names = {}
    exec(playground.code, names)
    assert_same(weights(names["model"]), weights(playground.session.model))
    playground.save(tmp_path / "p.onnx")
    x = normal(5, 2)
    np.testing.assert_allclose(
        run_plain(tmp_path / "p.onnx", x=x)[0], playground.session.predict(x), atol=1e-6
    )
    assert playground._still()["image/png"]


def test_the_surface_is_the_sessions_prediction():
    playground = Playground("xor", layers=0).train(1)
    (low, high), surface = (
        playground._sandbox.points.corners,
        np.frombuffer(playground._view.frame["chances"], np.uint8),
    )
    top_left = np.array([[low[0], high[1]]]) + (high - low) / 144 * [1, -1]
    odds = np.exp(playground.session.predict(top_left)[0])
    np.testing.assert_allclose(surface[:2], 255 * odds / odds.sum(), atol=0.51)


def test_a_refused_setting_leaves_the_playground_as_it_was():
    playground = Playground().start()
    for changes in (
        {"layers": 99},
        {"width": np.array([3, 4])},
        {"depth": 2},
        {"data": "spirals"},
        {"data": ([[0, 0]], [7])},
        {"lr": -1},
        {"data": "own"},
    ):
        with pytest.raises(ortlab.Error):
            playground.set(**changes)
    old = playground.session
    assert old.status == "running" and playground.settings == Playground().settings
    assert (
        playground.set(width=3).session.status == "running"
        and old.status == "stopped"
        and not old.core.events._listeners
    )
    playground.close()
    assert playground.session.status == "stopped"
    with pytest.raises(ortlab.UsageError, match="Did you mean 'noise'"):
        Playground(hide="nois")


@pytest.mark.parametrize(
    "settings",
    [
        {"data": "bumps", "features": ["x1*x2", "sin(x1)", "x2"], "width": [5, 3], "holdout": 0.35},
        {"data": "xor", "l1": 0.01, "l2": 0.02, "holdout": 0},
        {"data": (normal(40, 2) * [1e4, 1e-3], normal(40) * 1e5 + 3e5)},
        {"data": (normal(6000, 2), np.arange(6000) % 2), "batch_size": 2000},
    ],
    ids=["features", "penalty", "real units", "many points"],
)
def test_the_script_trains_the_same_weights(settings):
    playground = Playground(**settings).train(2).set(l2=0.1).train(1).set(l1=0, l2=0).train(1)
    names = script_results(playground.code)
    assert_same(weights(names["model"]), weights(playground.session.model))
    np.testing.assert_array_equal(names["x"], playground.points[0])
    assert playground._still()["image/png"]


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_points_in_real_units_are_learned_and_the_file_takes_those_units(task, tmp_path):
    x, y = ortlab.toys.points("circle" if task == "classification" else "plane")
    x, y = (
        (x * [9000, 0.002] + [50_000, 0.01]).astype(np.float32),
        y * 1e5 + 3e5 if y.dtype.kind == "f" else y,
    )
    playground = Playground((x, y)).train(25)
    playground.save(tmp_path / "p.onnx")
    (answers,) = run_plain(tmp_path / "p.onnx", x=x)
    each = answers.argmax(1) == y if task == "classification" else (answers[:, 0] - y) ** 2
    score = each[playground._sandbox.held_out].mean() ** (1 if task == "classification" else 0.5)
    assert playground.settings["task"] == task and playground.scores["held-out"] == pytest.approx(score, 1e-3)
    assert score > 0.95 if task == "classification" else score < 0.1 * y.std()


def test_features_are_what_their_names_say():
    names = ["x1", "x2", "x1^2", "x2^2", "x1*x2", "sin(x1)", "sin(x2)"]
    model, x = ortlab.toys.mlp([7, 3], features=names, input_scale=([1, 2], 4)), normal(9, 2)
    (a, b), own = ((x - [1, 2]) / 4).T, weights(model)
    features = np.column_stack([a, b, a * a, b * b, a * b, np.sin(a), np.sin(b)])
    expected = features @ own["head.weight"].T + own["head.bias"]
    np.testing.assert_allclose(ortlab.Session(model).predict(x), expected, atol=1e-6)
    assert Playground("xor", layers=0, features=["x1*x2"], lr=0.1).train(10).scores["held-out"] > 0.95


def test_the_penalty_steps_as_in_torch_and_is_saved(tmp_path):
    model, (x, y) = ortlab.toys.mlp([2, 3]), ortlab.toys.points("xor", 20)
    matrix, bias = (torch.tensor(each, requires_grad=True) for each in weights(model).values())
    loss = torch.nn.functional.cross_entropy(torch.tensor(x) @ matrix.T + bias, torch.tensor(y))
    (loss := loss + 0.1 * matrix.abs().sum() + 0.3 * matrix.square().sum() / 2).backward()
    losses = ["cross_entropy", ortlab.losses.Penalty(l1=0.1, l2=0.3)]
    ortlab.Session(model, losses, ortlab.optim.SGD(1)).save(tmp_path / "s.ortlab")
    session = ortlab.Session.load(tmp_path / "s.ortlab")
    assert session.step(x, y) == pytest.approx(loss.item())
    for found, before in zip(weights(session.model).values(), (matrix, bias), strict=True):
        np.testing.assert_allclose(found, (before - before.grad).detach(), atol=1e-6)


def test_every_class_is_drawn_and_held_out():
    for labels in (np.arange(4000) % 2, np.arange(4000) % 5, (np.arange(50_000) > 49_980) * 1):
        playground = Playground((normal(len(labels), 2), labels))
        rows = np.frombuffer(playground._view.points["rows"], np.float32).reshape(-1, 4)
        assert set(rows[:, 2]) == set(rows[rows[:, 3] == 1, 2]) == set(labels)


def test_drawings_are_kept_and_every_edit_can_be_undone():
    playground = Playground("empty").draw([[0, 0], [1, 1]], 0).draw([[2, 2]], 1)
    playground.set(data="moons").draw([[0, 0]], 2)
    assert playground.settings["data"] == "own 2" and len(playground.points[0]) == 501
    assert playground.set(data="own").points[1].tolist() == [0, 0, 1]
    assert playground.erase([[1, 1.1]]).points[0].tolist() == [[0, 0], [2, 2]]
    with pytest.raises(ortlab.UsageError, match="no points"):
        playground.clear().train(1)
    assert [len(playground.undo().points[0]) for _ in range(6)] == [2, 3, 500, 2, 0, 0]


def test_a_fields_error_has_the_fields_name():
    playground = Playground()
    for name, label, _ in (field for group in playground._view.form["groups"] for field in group):
        for text in ("-1", "", "many", "1e400"):
            error = click(playground, "set", name=name, text=text)
            assert error.startswith((f"{label} ", f"There is no {label} ")), error
    assert playground.settings == Playground().settings
    assert not click(playground, "set", name="holdout", text="30%") and playground.settings["holdout"] == 0.3


def test_the_stored_picture_tells_of_a_divergence():
    playground = Playground("blobs", activation="linear", optimizer="SGD", lr=0.1).train(2)
    assert "accuracy 100%" in sandbox_figure(playground._sandbox).axes[-1].get_title()
    with pytest.raises(ortlab.DivergedError):
        playground.set(lr=1e30).train(1)
    assert sandbox_figure(playground._sandbox).axes[-1].get_title() == "diverged"
    playground.session.reset()
    assert "accuracy" in sandbox_figure(playground._sandbox).axes[-1].get_title()


def test_a_penalty_leaves_the_accuracy_the_metrics_and_the_report_as_they_are():
    model, data = ortlab.toys.mlp([2, 2]), ortlab.toys.points("moons")
    plain, penalized = (
        ortlab.Session(model, loss, metrics={"ones": lambda output, target: target.mean()})
        for loss in ("cross_entropy", ["cross_entropy", ortlab.losses.Penalty(l1=1)])
    )
    expected = plain.evaluate(data)
    expected["loss"] += np.abs(weights(model)["head.weight"]).sum()
    assert penalized.evaluate(data) == pytest.approx(expected) and "accuracy" in expected
    np.testing.assert_array_equal(penalized.report(data).confusion, plain.report(data).confusion)
    assert not penalized.health(*data).problems
