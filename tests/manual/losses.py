import numpy as np

import ortlab
from support import graph, normal


def given(monkeypatch):
    heads = """g (float[n, 2] x) => (float[n, 2] kind, float[n, 1] size) {
        kind = MatMul(x, a)  size = MatMul(x, b) }"""
    reader = "g (float[n, t, 5] x) => (float[n, t, 4] y) { y = MatMul(x, w) }"
    return {
        "two_heads": ortlab.load(graph(heads, a=normal(2, 2), b=normal(2, 1))),
        "reader": ortlab.load(graph(reader, w=normal(5, 4))),
        "lines": normal(3, 8, 5),
    }


def check(names):
    assert np.isfinite(names["session"].history.loss).all()
