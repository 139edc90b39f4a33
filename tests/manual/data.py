import pandas as pd


def given(monkeypatch):
    frame = pd.DataFrame(
        {"age": [0.2, 0.6, 0.3, 0.7], "income": [0.1, 0.9, 0.2, 0.8], "label": ["no", "yes"] * 2}
    )
    return {"train": frame, "test": frame[["income", "label", "age"]]}


def check(names):
    assert names["session"].model.preprocessor.columns == {"x": ["age", "income"]}
