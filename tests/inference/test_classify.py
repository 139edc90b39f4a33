"""`Predictor.classify`, for each way in which a graph can end."""

import numpy as np
import onnx
import pandas as pd
import pytest
from scipy.special import expit, softmax

import ortlab
from support import graph, normal
from text_models import encoder_folder, language_folder, reviews, write

X, W = normal(70, 4), normal(4, 3)


def classifier(ending="Identity", columns=3, batch="batch"):
    text = f"g (float[{batch}, 4] x) => (float[{batch}, {columns}] y) {{ z = MatMul(x, w)  y = {ending}(z) }}"
    return graph(text, w=W[:, :columns].copy())


def table(results):
    """The scores, with the labels in alphabetical order."""
    return np.array([[each["score"] for each in sorted(row, key=lambda e: e["label"])] for row in results])


@pytest.mark.parametrize("source", [ortlab.load, lambda proto: proto], ids=["model", "file"])
@pytest.mark.parametrize(
    ("ending", "expected"),
    [(name, softmax(X @ W, 1)) for name in ("Identity", "Softmax", "LogSoftmax")]
    + [("Sigmoid", expit(X @ W))],
)
def test_scores_are_squashed_exactly_once(source, ending, expected):
    results = ortlab.Predictor(source(classifier(ending))).classify(X, top=None)
    np.testing.assert_allclose(table(results), expected, atol=1e-6)
    assert [row[0]["label"] for row in results] == list(map(str, expected.argmax(1)))


def test_top_limits_each_list_and_a_fixed_batch_takes_any_number():
    results = ortlab.Predictor(classifier(batch=4)).classify(X, top=2)
    np.testing.assert_allclose(
        [[e["score"] for e in row] for row in results], -np.sort(-softmax(X @ W, 1))[:, :2], 1e-5
    )
    with pytest.raises(ortlab.UsageError, match="top"):
        ortlab.Predictor(classifier()).classify(X, top=0)


def test_one_score_stands_for_two_classes():
    model = ortlab.load(classifier(columns=1))
    model.classes = ["no", "yes"]
    yes = expit(X @ W[:, 0])
    found = table(ortlab.Predictor(model).classify(X, top=2))
    np.testing.assert_allclose(found, np.column_stack([1 - yes, yes]), atol=1e-6)


def test_several_labels_have_independent_scores(tmp_path):
    config = {"id2label": dict(enumerate("abc")), "problem_type": "multi_label_classification"}
    onnx.save(classifier(), write(tmp_path / "base", config=config) / "model.onnx")
    ortlab.load(tmp_path / "base").save_pretrained(tmp_path / "again")
    np.testing.assert_allclose(
        table(ortlab.Predictor(tmp_path / "again").classify(X, None)), expit(X @ W), atol=1e-6
    )
    assert "multi_label_classification" in (tmp_path / "again/config.json").read_text()


def test_several_labels_from_a_table_of_texts(tmp_path):
    texts, _ = reviews(60)
    frame = pd.DataFrame(
        {"text": texts} | {word: [int(word in t.split()) for t in texts] for word in ("cat", "good")}
    )
    model = ortlab.load(encoder_folder(tmp_path)).replace_head(2)
    train, _ = ortlab.read_data(frame, model, ["cat", "good"], holdout=0)
    ortlab.Session(model, optimizer=ortlab.optim.AdamW(0.05)).fit(train, epochs=30)
    found = table(ortlab.Predictor(model).classify(["cat good film", "dog bad film"], top=None))
    assert (found > 0.5).tolist() == [[True, True], [False, False]]


def test_rows_of_a_table_get_the_tables_own_names(tmp_path):
    frame = pd.DataFrame({"size": X[:, 0] * 100, "city": np.where(X[:, 1] > 0, "Oslo", "Rome")})
    train, _ = ortlab.read_data(
        frame.assign(kind=np.where(X[:, 1] > 0, "north", "south")), target="kind", holdout=0
    )
    model = ortlab.from_table(train)
    ortlab.Session(model).fit(train, epochs=20)
    model.save_pretrained(tmp_path)
    found = ortlab.Predictor(tmp_path).classify(pd.DataFrame({"city": ["Rome", "Oslo"], "size": [1, None]}))
    assert [best["label"] for (best,) in found] == ["south", "north"]


def test_a_model_from_scikit_learn_gives_its_own_labels_and_probabilities():
    from skl2onnx import to_onnx
    from sklearn.linear_model import LogisticRegression

    fitted = LogisticRegression().fit(X, np.array(["elm", "oak", "yew"])[(X @ W).argmax(1)])
    results = ortlab.Predictor(to_onnx(fitted, X[:1], target_opset=18)).classify(X, top=None)
    np.testing.assert_allclose(table(results), fitted.predict_proba(X), atol=1e-5)
    assert [row[0]["label"] for row in results] == fitted.predict(X).tolist()


@pytest.mark.parametrize("int8", [False, True])
def test_a_texts_scores_do_not_depend_on_the_others(tmp_path, int8):
    model, (texts, _) = ortlab.load(encoder_folder(tmp_path)).replace_head(["a", "b"]), reviews(40)
    predictor = ortlab.Predictor(model.quantize() if int8 else model)
    alone = [predictor.classify(text, 2)[0] for text in texts]
    np.testing.assert_allclose(table(predictor.classify(texts, 2)), table(alone), atol=1e-6)


def test_a_model_without_classes_says_what_to_do(tmp_path):
    with pytest.raises(ortlab.ModelError, match="holds features.*replace_head"):
        ortlab.Predictor(encoder_folder(tmp_path / "encoder")).classify(["a cat"])
    with pytest.raises(ortlab.ModelError, match="ortlab.Generator"):
        ortlab.Predictor(language_folder(tmp_path / "talker")).classify(["a cat"])
    train, _ = ortlab.read_data(pd.DataFrame({"a": X[:, 0], "price": X[:, 1]}), target="price")
    with pytest.raises(ortlab.ModelError, match="predicts numbers"):
        ortlab.Predictor(ortlab.from_table(train)).classify(train[0])


def test_a_live_predictor_follows_a_new_head():
    model = ortlab.load(classifier("Softmax"))
    predictor = ortlab.Predictor(model)
    predictor.classify(X)
    model.replace_head(["left", "right"])
    np.testing.assert_allclose(table(predictor.classify(X, 2)), ortlab.Session(model).predict(X), atol=1e-6)
