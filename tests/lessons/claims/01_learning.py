"""What lesson 1 claims. notebooks/conftest.py calls these with its variables."""

import numpy as np


def the_losses_are_those_in_the_text(loss, for_weight, for_bias):
    assert (round(loss(0, 0)), round(loss(1, 1))) == (165, 47) and max(for_weight, for_bias) < 0


def it_finds_the_best_line(km, fare, weight, bias):
    np.testing.assert_allclose([weight, bias], np.polyfit(km, fare, 1), atol=0.1)
    assert (round(weight), round(bias)) == (2, 3)


def ortlab_agrees(session, weight, bias):
    assert abs(session.predict([[10]]).item() - (weight * 10 + bias)) < 0.05


def try_1(loss, train):
    slow, good, wild = (loss(*train(lr, 20)) for lr in (0.0001, 0.01, 0.1))
    assert slow > 100 and good < 2 and wild > 1e6


def try_2(slopes):
    assert np.abs(slopes).max() < 0.05
