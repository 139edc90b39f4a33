import numpy as np
import pytest

import ortlab
from support import assert_same, graph, mlp, normal, points, weights


def test_the_search_changes_nothing():
    sessions = [ortlab.Session(mlp(dropout=True)) for _ in range(2)]
    for session in sessions:
        session.fit(points())
    ortlab.find_lr(sessions[0], points())
    ours, theirs = (session.fit(points()) for session in sessions)
    assert ours == theirs and sessions[0].optimizer == ortlab.optim.AdamW()
    assert_same(*(weights(session.model) for session in sessions))


@pytest.mark.parametrize("scale", [0.5, 5, 50])
def test_the_suggestion_follows_the_curvature(scale):
    """Gradient descent on a quadratic diverges above 2 over its largest curvature."""
    x = normal(256, 4) * scale
    model = ortlab.load(graph("g (float[n, 4] x) => (float[n, 1] y) { y = MatMul(x, w) }", w=normal(4, 1)))
    search = ortlab.find_lr(
        ortlab.Session(model, "mse", "SGD"), (x, x @ normal(4, 1, seed=1)), end=100, batch_size=256
    )
    limit = 2 / np.linalg.eigvalsh(2 * x.T @ x / len(x)).max()
    assert limit / 30 < search.suggestion < limit / 2 and len(search.rates) < 100
    assert search._repr_png_().startswith(b"\x89PNG")


def test_no_rate_is_suggested_where_none_helps():
    search = ortlab.find_lr(ortlab.Session(mlp()), points(), start=1e-12, end=1e-10)
    assert search.suggestion is None and "never fell" in repr(search)


def test_bad_arguments():
    with pytest.raises(ortlab.UsageError, match="end must be"):
        ortlab.find_lr(ortlab.Session(mlp()), points(), start=1, end=0.1)
    with pytest.raises(ortlab.DivergedError, match="Lower start"):
        ortlab.find_lr(ortlab.Session(mlp(), optimizer="SGD"), points(), start=1e30, end=1e31)
