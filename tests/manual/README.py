from pathlib import Path

import onnxruntime

import ortlab


def given(monkeypatch):
    """The messages are model-written."""
    rows = [f"spam,You have won a {each} prize! Call now" for each in ("cash", "big", "free", "top")]
    rows += [f"ham,See you at the {each} after work" for each in ("pub", "gym", "shop", "station")]
    Path("messages.csv").write_text(
        "\n".join(["label,text", *(f"{row} {n}" for n in range(20) for row in rows)])
    )


def check(names):
    table = names["table"].drop(columns="species")
    plain = onnxruntime.InferenceSession("penguins.onnx")
    columns = {
        each.name: table[[each.name]].fillna("").to_numpy(object)
        if "string" in each.type
        else table[[each.name]].to_numpy("float32")
        for each in plain.get_inputs()
    }
    answers = [ortlab.load("penguins.onnx").classes[at] for at in plain.run(None, columns)[0].argmax(1)]
    assert (names["table"].species == answers).mean() > 0.95
    assert ortlab.Predictor("spam").classify(["You have won a prize"])[0][0]["label"] == "spam"
