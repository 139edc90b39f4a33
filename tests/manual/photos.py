from pathlib import Path

import numpy as np
import onnx
from PIL import Image

from support import graph, normal


def given(monkeypatch):
    text = """g (float[n, 3, h, w] x) => (float[n, 5] logits) {
        a = Conv(x, w1)  r = Relu(a)  p = GlobalAveragePool(r)  f = Flatten(p)  logits = MatMul(f, w2) }"""
    onnx.save(graph(text, w1=normal(4, 3, 1, 1), w2=normal(4, 5)), "backbone.onnx")
    for folder in ("images", "masks"):
        Path("scans", folder).mkdir(parents=True)
        for number in range(5):
            Image.fromarray(np.uint8(normal(8, 8, seed=number) > 0) * 255).save(
                f"scans/{folder}/{number}.png"
            )
    return {}


def check(names):
    assert names["ortlab"].Predictor("tuned.onnx").classify(["photos/sky/0.jpg"])[0][0]["label"] == "sky"
