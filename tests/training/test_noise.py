"""Dropout's masks, which are a hash of the seed."""

import numpy as np
import pytest

import ortlab
from support import graph


def masks(rate, shape, count):
    """The gradient of a weight behind a Dropout shows the mask."""
    text = "g (float[n] x) => (float y) { d, m = Dropout(w, rate, on)  y = ReduceSum<keepdims=0>(d) }"
    model = ortlab.load(graph(text, w=np.ones(shape, np.float32), rate=np.float32(rate), on=np.array(True)))
    session, found = ortlab.Session(model.unfreeze("w"), optimizer=ortlab.optim.SGD(0.0)), []
    for _ in range(count):
        found.append(session.gradients(np.ones(1))["w"])
        session.step(np.ones(1))
    assert np.unique(found) == pytest.approx([0, 1 / (1 - rate)])
    return np.array(found) > 0


@pytest.mark.parametrize("rate", [0.0004, 0.1, 0.5, 0.9])
def test_each_element_is_dropped_with_the_stated_chance(rate):
    kept = masks(rate, (500, 400), 20)
    assert abs(1 - kept.mean() - rate) < 4 * np.sqrt(rate * (1 - rate) / kept.size)


def test_elements_and_steps_are_independent():
    signs = 2.0 * masks(0.5, (300, 300), 4).reshape(4, -1) - 1
    spectrum = np.abs(np.fft.rfft(signs[0])) ** 2
    by_lag = np.fft.irfft(spectrum)[1:] / signs.shape[1]
    square = signs[0, : 299 * 301].reshape(299, 301)  # As the mask is made: 301 is the side of its square.
    corners = square[1:, 1:] * square[:-1, 1:] * square[1:, :-1] * square[:-1, :-1]
    limit = 5.5 / 300
    assert (
        max(np.abs(by_lag).max(), abs(corners.mean()), np.abs(np.triu(np.corrcoef(signs), 1)).max()) < limit
    )
