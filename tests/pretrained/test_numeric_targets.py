"""A new head on a pretrained model predicts a number in real units, such as a price."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import ortlab
from support import graph, normal
from text_models import encoder_folder, reviews

TEXTS, LABELS = reviews(96)
PRICES = pd.DataFrame({"text": TEXTS, "price": [9000.5 if each == "good" else 5000.5 for each in LABELS]})


@pytest.fixture
def folder(tmp_path):
    return encoder_folder(tmp_path / "model")


def test_prices_are_learned_and_keep_their_units_in_a_file_and_in_an_adapter(folder, tmp_path):
    model = ortlab.load(folder).replace_head(1).add_lora()
    with pytest.warns(UserWarning, match="'price' are far from the size of 1, and the head is untrained"):
        train, held = ortlab.read_data(PRICES, model, "price", text="text")
    session = ortlab.Session(model, optimizer=ortlab.optim.AdamW(0.03))
    assert session.fit(train, held, epochs=30).epochs[-1]["val_mae"] < 500  # Their mean is 2,000 off.
    model.save(tmp_path / "tuned.onnx"), model.save_adapter(tmp_path / "adapter")
    adapted = ortlab.load(folder).load_adapter(tmp_path / "adapter")
    for each in (tmp_path / "tuned.onnx", adapted, adapted.copy().load_adapter(tmp_path / "adapter")):
        np.testing.assert_allclose(ortlab.Predictor(each)(TEXTS), session.predict(TEXTS), rtol=1e-4)
    assert np.abs(ortlab.Predictor(model.replace_head(["bad", "good"]))(TEXTS)).max() < 100


def test_a_head_that_has_learned_keeps_its_units(folder):
    model = ortlab.load(folder).replace_head(1)
    ortlab.Session(model, "mse", ortlab.optim.AdamW(0.1)).fit((TEXTS, PRICES["price"]), epochs=2)
    before = ortlab.Predictor(model)(TEXTS).copy()
    with pytest.warns(UserWarning, match="seems to have been trained"):
        ortlab.read_data(PRICES, model, "price", text="text")
    np.testing.assert_array_equal(ortlab.Predictor(model)(TEXTS), before)


@pytest.mark.filterwarnings("ignore:The values of")
@pytest.mark.parametrize(("scale", "expected"), [(None, 450.5), (False, 0)])
def test_a_table_of_pictures_is_scaled_unless_that_is_declined(scale, expected, tmp_path):
    text = """g (float[n, 3, 8, 8] x) => (float[n, 2] y) {
        c = Conv(x, w)  p = GlobalAveragePool(c)  f = Flatten(p)  y = Gemm<transB=1>(f, v) }"""
    model = ortlab.load(graph(text, w=normal(16, 3, 1, 1), v=normal(2, 16))).replace_head(1)
    Image.new("RGB", (8, 8)).save(path := tmp_path / "black.png")
    table = pd.DataFrame({"file": str(path), "grams": np.arange(10) * 100 + 0.5})
    train, _ = ortlab.read_data(table, model, "grams", holdout=0, scale=scale)
    assert ortlab.Predictor(model)(train[0]).mean() == pytest.approx(expected, abs=100)


def test_an_adapter_carries_the_scaling_of_a_tables_columns(tmp_path):
    table = pd.DataFrame({"a": normal(64) * 900, "b": normal(64, seed=1), "y": normal(64, seed=2) * 70})
    model = ortlab.toys.mlp([2, 16, 1]).add_lora()
    train, _ = ortlab.read_data(table, model, "y", holdout=0, scale=True)
    session = ortlab.Session(model)
    session.fit(train)
    model.save_adapter(tmp_path)
    adapted = ortlab.toys.mlp([2, 16, 1]).load_adapter(tmp_path)
    np.testing.assert_allclose(ortlab.Predictor(adapted)(train[0]), session.predict(train[0]), atol=1e-3)


def test_an_embedding_is_not_explained_by_its_first_entry(folder):
    with pytest.raises(ortlab.ModelError, match="holds features"):
        ortlab.Session(ortlab.load(folder).add_pooling()).explain(TEXTS[0])
