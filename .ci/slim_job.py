"""The README's job, with only plain onnxruntime and the slim package. It writes to the working folder."""

import importlib.util

import onnxruntime

import ortlab

assert "site-packages" in ortlab.__file__ and importlib.util.find_spec("torch") is None
assert f"In use: plain onnxruntime {onnxruntime.__version__}" in ortlab.doctor().facts

x, y = ortlab.toys.points("moons")
ortlab.toys.mlp([2, 16, 16, 2]).save("classifier.onnx")
model = ortlab.load("classifier.onnx")
model.freeze(model.trainable[0])
session = ortlab.Session(model, loss="cross_entropy", optimizer=ortlab.optim.AdamW(lr=0.03))
assert "<svg" in ortlab.widgets.Workbench(session, (x, y), validation=(x, y)).graph.svg
assert session.fit((x, y), validation=(x, y), epochs=40).epochs[-1]["val_accuracy"] > 0.9
model.save("tuned.onnx")
(scores,) = onnxruntime.InferenceSession("tuned.onnx").run(None, dict.fromkeys(model.inputs, x))
assert (scores.argmax(1) == y).mean() > 0.9
session.export_step("step")
session.export_artifacts("on_device")
assert ortlab.Session.from_artifacts("on_device").evaluate((x, y)) == session.evaluate((x, y))

for call in (lambda: ortlab.from_torch, lambda: ortlab.optim.Torch(None)):
    try:
        call()
    except ortlab.InstallationError as error:
        assert "pip install torch" in str(error)
    else:
        raise AssertionError("A torch call worked without torch.")
print("The slim package does the README's job.")
