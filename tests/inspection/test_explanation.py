"""The oracle is `predict` on a sample that was changed by hand."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from tokenizers import Tokenizer, models, pre_tokenizers

import ortlab
from ortlab.data.text import TextPreparation
from support import graph, normal

pytestmark = pytest.mark.filterwarnings("ignore:The values of")


def chance(session, sample, column):
    return softmax(session.predict(sample).astype(float), 1)[0, column]


@pytest.fixture(scope="module")
def flats():
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"area": random.normal(70, 20, 99), "town": random.choice(["<b>", "Lima"], 99)})
    return frame.assign(noise=random.normal(size=99))


def test_a_column_is_left_out_for_its_median_or_for_no_category(flats):
    labels = np.where(flats.area > 70, "large", "small")
    session = ortlab.Session(ortlab.from_table((flats, labels)), threads=1)
    session.fit((flats, labels), epochs=8)
    row = {"area": 110, "town": "<b>", "noise": 0.5}
    found, whole = session.explain(row), chance(session, row, 0)
    changes = {"area": flats.area.median(), "town": "nowhere", "noise": flats.noise.median()}
    expected = {name: whole - chance(session, row | {name: value}, 0) for name, value in changes.items()}
    assert found.scores.to_dict() == pytest.approx(expected, abs=1e-6)
    assert (found.label, found.scores.idxmax(), found.prediction) == ("large", "area", pytest.approx(whole))
    np.testing.assert_allclose(session.explain(pd.Series(row), "small").scores, -found.scores, atol=1e-6)
    assert "town = &lt;b&gt;" in found._repr_html_() and "<b>" not in found._repr_html_()
    with pytest.raises(ortlab.DataError, match="one sample, not 99"):
        session.explain(flats)
    with pytest.raises(ortlab.UsageError, match="predicts no 'huge'"):
        session.explain(row, "huge")


def test_a_number_is_explained_in_its_own_units_against_the_training_mean(flats):
    model = ortlab.toys.mlp([2, 1])
    train, _ = ortlab.read_data(
        flats.assign(rent=flats.area * 12), model, "rent", 0, columns=["area", "noise"]
    )
    session = ortlab.Session(model, threads=1)
    found = session.explain({"noise": 1.0, "area": 90})
    whole, usual = session.predict(np.array([[90, 1], [train[0][:, 0].mean(), 1]]))[:, 0]
    assert found.label == "rent" and found.scores["area"] == pytest.approx(whole - usual, rel=1e-4)


def test_words():
    vocabulary = {word: at for at, word in enumerate(["?", "a", "good", "film", "bad", ","])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    text = """g (int64[n, t] input_ids) => (float[n, 2] logits) {
        e = Gather(table, input_ids)  logits = ReduceSum<keepdims=0>(e, axes) }"""
    table = np.float32([[0, 0], [0, 0], [0, 2], [0, 0.1], [1, 0], [0, 0]])
    model = ortlab.load(graph(text, table=table, axes=np.array([1])))
    model.core.preprocessor.preparation = TextPreparation(tokenizer.to_str(), ["input_ids"], 0, 8, True)
    session = ortlab.Session(model, threads=1)
    found, whole = session.explain("good, good film bad"), chance(session, ["good, good film bad"], 1)
    assert found.names == ["good", ",", "good", "film", "bad"]
    shorter = [", good film bad", "good good film bad", "good, film bad", "good, good bad", "good, good film"]
    np.testing.assert_allclose(found.scores, [whole - chance(session, [t], 1) for t in shorter], atol=1e-6)
    assert found.scores["bad"] < 0 < found.scores["film"]


@pytest.mark.parametrize("layout", ["3, 16, 24", "16, 24, 3"])
def test_only_the_patch_that_the_model_reads_matters(layout):
    weight, image = np.zeros((16, 24, 3, 2), np.float32), normal(16, 24, 3)
    weight[4:6, 18:21, :, 1] = 0.1 * np.sign(image[4:6, 18:21])
    if layout.startswith("3"):
        weight, image = np.moveaxis(weight, 2, 0), np.moveaxis(image, 2, 0)
    text = f"g (float[n, {layout}] x) => (float[n, 2] y) {{ f = Flatten(x)  y = MatMul(f, w) }}"
    found = ortlab.Session(ortlab.load(graph(text, w=weight.reshape(-1, 2))), threads=1).explain(image)
    assert found.scores.shape == (8, 8) and np.argwhere(np.abs(found.scores) > 1e-6).tolist() == [[2, 6]]
    assert found.scores[2, 6] > 0.2 and found.names[2 * 8 + 6] == "rows 4:6, columns 18:21"
    assert found._repr_html_().count("data:image/png") == 2
