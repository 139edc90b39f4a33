from pathlib import Path

import onnxruntime


def check(names):
    (scores,) = onnxruntime.InferenceSession("tuned.onnx").run(None, {"x": names["x"][300:]})
    assert (scores.argmax(1) == names["y"][300:]).mean() > 0.9
    assert Path("web/step.onnx").exists()
