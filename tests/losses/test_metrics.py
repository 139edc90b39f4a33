"""Accuracy, F1, IoU and errors, in `evaluate` and in reports; and the loss that a model gets by default."""

import numpy as np
import pytest
from loss_checks import classes, linear
from sklearn import metrics

import ortlab
from ortlab import losses
from ortlab.data.preprocessor import TargetInfo
from support import graph, normal

X = normal(40, 3)


@pytest.mark.parametrize(
    ("tail", "options"),
    [
        ("y = Identity(z)", {}),
        ("y = Sigmoid(z)", {}),
        ("p = Sigmoid(z)  y = Log(p)", {}),
        ("p = Sigmoid(z)  s = Sin(p)  y = Asin(s)", {"from_logits": False}),
    ],
    ids=["logits", "probabilities", "logarithms", "unproved probabilities"],
)
def test_yes_begins_where_it_is_more_likely_than_no(tail, options):
    model, logits = linear(1, tail=tail), np.linspace(-1, 1, 20)[:, None]
    model.parameters["w"].value, model.parameters["b"].value = [[1]], [0]
    session, data = ortlab.Session(model, losses.BCE(**options)), (logits, logits > 0)
    assert session.evaluate(data)["accuracy"] == session.report(data).accuracy == 1


@pytest.mark.parametrize(
    ("pair", "soft"),
    [
        (["cross_entropy", "mse"], True),
        (["cross_entropy", "bce"], True),
        ([losses.CrossEntropy(), losses.CrossEntropy(ignore_index=1)], False),
        (["cross_entropy", losses.Penalty(l2=1)], False),
    ],
)
def test_a_second_loss_leaves_the_accuracy_alone_in_either_order(pair, soft):
    labels = classes(3, 40)
    data = X, np.eye(3, dtype=np.float32)[labels] if soft else labels
    expected = np.mean(ortlab.Session(linear(3)).predict(X).argmax(1) == labels)
    for each in (pair, pair[::-1]):
        session = ortlab.Session(linear(3), each)
        assert session.evaluate(data, batch_size=7)["accuracy"] == pytest.approx(expected)
        assert session.report(data).accuracy == pytest.approx(expected)


def test_masks_have_an_iou_and_show_over_their_pictures():
    pictures, masks = normal(9, 3, 8, 6), classes(3, 9, 8, 6, ignored=True)
    session = ortlab.Session(linear(3, 8, 6), ["cross_entropy", "dice"])
    found, known = session.predict(pictures).argmax(1), masks >= 0
    expected = metrics.jaccard_score(masks[known], found[known], average=None)
    report = session.report((pictures, masks), 4)
    np.testing.assert_allclose(report.iou, expected)
    np.testing.assert_array_equal(report.confusion, metrics.confusion_matrix(masks[known], found[known]))
    assert (
        report.scores()["IoU"]
        == session.evaluate((pictures, masks), 4)["iou"]
        == pytest.approx(expected.mean())
    )
    (worst,) = report.worst(1)
    pixels, plain = report._samples[worst].pixels, pictures[worst].transpose(1, 2, 0)
    plain = np.round(255 * (plain - plain.min()) / np.ptp(plain))
    for side, mask in ((pixels[:, :6], masks[worst]), (pixels[:, -6:], found[worst])):
        np.testing.assert_array_equal((np.abs(side - plain) > 1).any(-1), mask != 0)
    assert report._repr_png_().startswith(b"\x89PNG")


def test_tags_have_the_f1_of_whole_entities():
    names = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
    true = [["B-PER", "I-PER", "O", "B-LOC", "B-LOC"], ["O", "B-LOC", None, "I-LOC", None]]
    found = [["B-PER", "O", "O", "B-LOC", "B-LOC"], ["I-PER", "I-LOC", "O", "I-LOC", "B-PER"]]
    labels, chosen = (
        np.array([[names.index(t) if t else -100 for t in row] for row in e]) for e in (true, found)
    )
    text = "g (float[n, t, 5] x) => (float[n, t, 5] y) { y = MatMul(x, w) }"
    session = ortlab.Session(ortlab.load(graph(text, w=np.eye(5, dtype=np.float32))))
    data, known = (np.eye(5)[chosen], labels), labels >= 0
    by_token = metrics.f1_score(labels[known], chosen[known], average="macro")
    assert session.report(data).scores()["F1"] == pytest.approx(by_token)
    session.model.classes = names
    expected = 2 * 3 / (4 + 5)  # Of four entities, the three places are found, and so are two wrong persons.
    assert (
        session.report(data, 1).scores()["F1"] == session.evaluate(data, 1)["f1"] == pytest.approx(expected)
    )


def test_several_labels_have_an_f1_and_are_remembered():
    session, yes = ortlab.Session(linear(3), "bce"), normal(40, 3, seed=1) > 0
    report, found = session.report((X, yes)), session.predict(X) > 0
    np.testing.assert_allclose(report.f1, metrics.f1_score(yes, found, average=None))
    assert report.scores()["F1"] == pytest.approx(metrics.f1_score(yes, found, average="macro"))
    assert ortlab.Session(session.model).loss == losses.CrossEntropy()
    session.step(X, yes)
    assert ortlab.Session(session.model).loss == losses.BCE()
    ortlab.Session(session.model, "mse").step(X, yes)  # It says nothing of classes.
    assert ortlab.Session(session.model).loss == losses.BCE()
    ortlab.Session(session.model, "cross_entropy").step(X, classes(3, 40))
    assert ortlab.Session(session.model).loss == losses.CrossEntropy()


def test_a_tables_numbers_train_in_standard_deviations_and_are_reported_in_their_units():
    model, spread = linear(3), np.array([0.01, 1, 5000])
    model.core.preprocessor.target = TargetInfo("numbers", ("a", "b", "c"), tuple(spread))
    session, y = ortlab.Session(model), normal(40, 3, seed=1) * spread
    errors = session.predict(X) - y
    expected = {
        "loss": np.mean((errors / spread) ** 2),
        "mae": abs(errors).mean(),
        "rmse": np.mean(errors**2) ** 0.5,
    }
    assert session.evaluate((X, y), 7) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("shape", "target", "expected"),
    [
        ((1,), TargetInfo("classes"), losses.BCE),
        ((3,), TargetInfo("classes"), losses.CrossEntropy),
        ((1, 4, 4), TargetInfo("classes", values=(0, 255)), losses.BCE),
        ((2, 4, 4), TargetInfo("classes", values=(0, 255)), losses.CrossEntropy),
        ((3,), TargetInfo("labels"), losses.BCE),
    ],
)
def test_the_default_loss_fits_what_the_model_predicts(shape, target, expected):
    model = linear(*shape)
    model.core.preprocessor.target = target
    assert ortlab.Session(model).loss == expected()
