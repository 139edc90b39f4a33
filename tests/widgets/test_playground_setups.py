"""Each named set-up shows what it says, and what it suggests helps. No widget is needed."""

import numpy as np
import pytest

import ortlab
from ortlab.apps.playground import PlaygroundController
from ortlab.apps.sandbox_settings import SETUPS
from ortlab.widgets.playground_fields import FIELDS, hidden_controls


def trained(epochs, **settings):
    controller = PlaygroundController(settings)
    controller.train(epochs)
    results = controller.sandbox.session.history.epochs
    curves = {name: np.array([each[name] for each in results]) for name in ("loss", "val_loss")}
    return controller.sandbox.scores() | curves


def test_overfitting():
    run, cured = trained(400, setup="overfitting"), trained(400, setup="overfitting", l2=0.01)
    assert run["training"] == 1 and run["loss"][-1] < 0.02 and run["val_loss"][-1] > 3 * run["val_loss"].min()
    assert cured["val_loss"][-1] < run["val_loss"][-1] / 2


def test_a_rate_that_is_too_high_jumps_and_one_too_low_creeps():
    high, low = trained(40, setup="rate too high"), trained(40, setup="rate too low")
    assert high["loss"][10:].min() > 1 and np.ptp(high["loss"][10:]) > 1
    assert (np.diff(low["val_loss"]) < 0).all() and low["loss"][-1] > 0.95 * low["loss"][0]
    assert trained(60, setup="rate too high", lr=0.1)["held-out"] > 0.95


@pytest.mark.parametrize(
    ("failing", "cure"),
    [
        ({"setup": "too small"}, {"width": [16, 16, 16]}),
        ({"setup": "no activation"}, {"activation": "tanh"}),
        ({"setup": "good features", "features": ["x1", "x2"]}, {"features": ["x1^2", "x2^2"]}),
    ],
)
def test_a_network_that_cannot_fit_and_its_cure(failing, cure):
    assert trained(100, **failing)["training"] < 0.75 and trained(100, **failing | cure)["training"] > 0.95


def test_a_setup_replaces_earlier_settings_and_is_recognized():
    controller = PlaygroundController({"data": "bumps", "l1": 0.1, "width": [3, 4], "speed": 5})
    for name in SETUPS:
        controller.set({"setup": name.upper()})
        assert controller.setup == name and controller.sandbox.settings.speed == 5
    controller.set({"lr": 0.5})
    assert not controller.setup
    with pytest.raises(ortlab.UsageError, match="Did you mean 'overfitting'"):
        controller.set({"setup": "overfit"})


@pytest.mark.parametrize("name", ["l1", "l2"])
def test_the_penalty_that_the_help_suggests_still_learns_the_spiral(name):
    suggested = float(FIELDS[-1][name][1].split("Try ")[1].rstrip("."))
    assert trained(200, data="spiral", layers=3, width=8, **{name: suggested})["training"] > 0.95


def test_controls_are_hidden_by_name_or_label_in_any_case():
    assert hidden_controls(["L2", "Learning Rate", "neurons"]) == ["l2", "lr", "neurons"]
