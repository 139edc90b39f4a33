"""The files that docs/models.md takes for the reader's own."""

import onnx

from support import graph, normal


def given(monkeypatch):
    text = """g (float[t, n, 3] x, float[t, 1, 3] positions) => (float[t, n, 2] y) {
        placed = Add(x, positions)  y = MatMul(placed, w) }"""
    onnx.save(graph(text, w=normal(3, 2)), "sequence.onnx")
