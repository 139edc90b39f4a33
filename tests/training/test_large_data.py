"""Data that is larger than memory is read a piece at a time."""

import tracemalloc

import numpy as np
import pytest
import scipy.sparse
import torch

import ortlab
from ortlab.data import rows
from ortlab.inference import forward
from support import graph, mlp, normal, points, run_plain

X, Y = points()


def peak_mb(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1] / 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("kind", ["uint8", "float64", "sparse"])
def test_no_whole_copy_is_made(kind, tmp_path):
    shape = (6000, 5000)  # 114 MB as float32.
    if kind == "sparse":
        x = scipy.sparse.random(*shape, 1e-4, "coo", rng=0)
    else:
        x = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", kind, shape)
    model = ortlab.load(
        graph("g (float[n, 5000] x) => (float[n, 2] y) { y = MatMul(x, w) }", w=normal(5000, 2))
    )
    session = ortlab.Session(model, threads=1)
    assert peak_mb(lambda: (session.fit((x, np.zeros(6000, int))), session.predict(x))) < 60


@pytest.mark.parametrize(
    "sparse", [scipy.sparse.csc_array, scipy.sparse.coo_matrix, lambda x: torch.tensor(x).to_sparse()]
)
def test_sparse_matrices_give_what_dense_ones_do(sparse):
    x = np.where(X > 0, X, 0)
    assert ortlab.Session(mlp()).fit((sparse(x), Y), batch_size=20) == ortlab.Session(mlp()).fit(
        (x, Y), batch_size=20
    )


def test_an_error_names_the_row_of_the_whole_array(monkeypatch):
    monkeypatch.setattr(rows, "PIECE", 8)
    session, hole = ortlab.Session(mlp()), np.arange(48) == 37
    x = np.where(hole[:, None], np.nan, X)
    for data in ((x, Y), (scipy.sparse.csr_array(x), Y), (X, np.where(hole, 0.5, Y))):
        with pytest.raises(ortlab.DataError, match="in row 37"):
            session.fit(data)
    assert not session.history.loss
    x = X.copy()
    with pytest.raises(ortlab.DataError, match="NaN in row 37"):
        session.fit((x, Y), epochs=2, callbacks=lambda _: x.__setitem__(37, np.nan))


@pytest.mark.parametrize(("middle", "runs"), [("Tanh(h)", 5), ("Softmax<axis=0>(h)", 1)])
def test_predict_runs_in_pieces_only_where_samples_are_apart(middle, runs, monkeypatch):
    proto = graph(
        f"g (float[n, 4] x) => (float[n, 6] y) {{ h = MatMul(x, w)  y = {middle} }}", w=normal(4, 6)
    )
    sizes, run = [], forward.Forward.run
    monkeypatch.setattr(forward, "_LARGEST", 60)
    monkeypatch.setattr(
        forward.Forward, "run", lambda own, feeds: sizes.append(len(feeds["x"])) or run(own, feeds)
    )
    np.testing.assert_allclose(
        ortlab.Session(ortlab.load(proto)).predict(X), run_plain(proto, x=X)[0], atol=1e-6
    )
    assert len(sizes) == runs
