"""What lesson 5 claims. notebooks/conftest.py calls these with its variables."""


def the_wild_run_diverges(message):
    assert "diverged" in message and "checkpoint" in message


def the_hasty_run_has_dead_neurons(hasty, x, y):
    assert hasty.evaluate((x, y))["accuracy"] < 0.25
    assert "dead" in {problem.kind for problem in hasty.health(x[:64], y[:64]).problems}


def large_inputs_saturate_the_first_layer(loud, x, y):
    assert loud.evaluate((x * 1000, y))["accuracy"] < 0.5
    assert loud.health(x[:64] * 1000, y[:64])["/hidden1/Tanh"].saturated > 0.9


def early_stopping_keeps_the_best_weights(crammer, history, val_losses, x_val, y_val):
    assert len(val_losses) < 200 and history.epochs[-1]["loss"] < 0.01
    assert abs(crammer.evaluate((x_val, y_val))["loss"] - min(val_losses)) < 1e-5
    assert min(val_losses) < val_losses[-1] - 0.3


def most_of_the_wrong_labels_are_found(suspects, y):
    assert (suspects < 10).sum() >= 7 and len(y) == 1347


def the_checkpoint_goes_on(tomorrow):
    assert len(tomorrow.history.epochs) == 10


def try_1(cures):
    assert cures[0.1][0] < 0.85 and {problem.kind for problem in cures[0.1][1]} & {"dying", "dead"}
    assert cures[0.01][0] > 0.9 and not cures[0.01][1]


def try_2(quiet, x_val, y_val):
    assert quiet.evaluate((x_val, y_val))["accuracy"] > 0.75
