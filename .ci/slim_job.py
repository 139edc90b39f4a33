"""The README's job, with only plain onnxruntime and the slim package. It writes to the working folder."""

import importlib.util
from pathlib import Path

import onnx.parser
import onnxruntime
import tokenizers

import ortlab

assert "site-packages" in ortlab.__file__ and not any(
    map(importlib.util.find_spec, ["torch", "transformers"])
)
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

Path("homes.csv").write_text(
    "town;area;price\n" + "Oslo;50;900\nBergen;;500\nOslo;70;1100\nBergen;70;700\n" * 20
)
train, held_out = ortlab.read_data("homes.csv", target="price")
session = ortlab.Session(ortlab.from_table(train, kinds={"price": "number"}))
session.fit(train, epochs=100)
session.model.save("prices.onnx")
(price,) = onnxruntime.InferenceSession("prices.onnx").run(None, {"town": [["Oslo"]], "area": [[70]]})[0]
assert abs(price - 1100) < 50

Path("base").mkdir()
words = "[PAD] [UNK] [CLS] [SEP] good bad".split()
tokenizers.BertWordPieceTokenizer({word: at for at, word in enumerate(words)}).save("base/tokenizer.json")
encoder = """<ir_version: 10, opset_import: ["": 21]>
g (int64[n, t] input_ids, int64[n, t] attention_mask) => (float[n, t, 2] last_hidden_state)
<float[6, 2] table = {0.1, -0.1, 0.2, 0.1, -0.1, 0.3, 0.2, -0.2, 1.1, -0.9, -1.2, 0.8}>
{ last_hidden_state = Gather(table, input_ids) }"""
onnx.save(onnx.parser.parse_model(encoder), "base/model.onnx")
model = ortlab.load("base").replace_head(["no", "yes"])
ortlab.Session(model, optimizer=ortlab.optim.AdamW(0.1)).fit((["good", "bad bad"], ["yes", "no"]), epochs=30)
model.quantize().save_pretrained("reviews")
assert [best["label"] for (best,) in ortlab.Predictor("reviews").classify(["Good!", "bad"])] == ["yes", "no"]

for call in (lambda: ortlab.from_torch, lambda: ortlab.optim.Torch(None)):
    try:
        call()
    except ortlab.InstallationError as error:
        assert "pip install torch" in str(error)
    else:
        raise AssertionError("A torch call worked without torch.")
print("The slim package does the README's job.")
