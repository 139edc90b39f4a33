import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics

import ortlab
from support import graph, mlp, normal, points


def by_torch(loss, output, target, **options):
    import torch

    each = getattr(torch.nn.functional, loss)(
        torch.tensor(output), torch.tensor(target), reduction="none", **options
    )
    return each.reshape(len(each), -1).mean(1).numpy()


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.integers(2, 6), st.integers(1, 70), st.integers(1, 40))
def test_a_classifiers_report_agrees_with_scikit_learn(classes, rows, batch_size):
    session, x = ortlab.Session(ortlab.toys.mlp([3, classes])), normal(rows, 3)
    y, every = np.random.default_rng(rows).integers(classes, size=rows), range(classes)
    report, scores = session.report((x, y), batch_size), session.predict(x)
    found = scores.argmax(1)
    precision, recall, _, support = metrics.precision_recall_fscore_support(
        y, found, labels=every, zero_division=0
    )
    np.testing.assert_array_equal(report.predictions, found)
    np.testing.assert_array_equal(report.confusion, metrics.confusion_matrix(y, found, labels=every))
    np.testing.assert_allclose(
        [report.precision, report.recall, report.support], [precision, recall, support]
    )
    losses = np.log(np.exp(scores).sum(1)) - scores[range(rows), y]
    np.testing.assert_allclose(report.losses, losses, atol=1e-5)
    assert report.accuracy == metrics.accuracy_score(y, found)
    assert report.worst(3).tolist() == np.argsort(-losses)[:3].tolist() and set(report.worst(3)) <= set(
        report._samples
    )
    assert report.in_cell(0, 1).tolist() == np.flatnonzero((y == 0) & (found == 1)).tolist()


@pytest.mark.parametrize(
    ("loss", "oracle"), [("mse", "mse_loss"), ("l1", "l1_loss"), ("huber", "huber_loss")]
)
def test_a_regressions_report(loss, oracle):
    session, x, y = ortlab.Session(mlp(), loss), normal(40, 4), normal(40, 3)
    report, found = session.report((x, y)), session.predict(x)
    np.testing.assert_allclose(report.predictions, found, atol=1e-6)
    np.testing.assert_allclose(report.losses, by_torch(oracle, found, y), atol=1e-5)
    assert report.r2 == pytest.approx(metrics.r2_score(y, found), abs=1e-5) and report.confusion is None
    assert report.mean_absolute_error == pytest.approx(metrics.mean_absolute_error(y, found), abs=1e-5)
    assert loss != "mse" or report._repr_png_().startswith(b"\x89PNG")


@pytest.mark.parametrize("width", [1, 3])
def test_binary_and_several_labels(width):
    session, x = ortlab.Session(ortlab.toys.mlp([4, width]), "bce"), normal(30, 4)
    y, scores = (normal(30, width) > 0).astype(np.float32), session.predict(x)
    report, pair = session.report((x, y)), (y.squeeze(), scores.squeeze() > 0)
    np.testing.assert_allclose(
        report.losses, by_torch("binary_cross_entropy_with_logits", scores, y), atol=1e-5
    )
    np.testing.assert_allclose(report.recall, metrics.recall_score(*pair, average=None))
    assert (
        report.confusion is None if width > 1 else (report.confusion == metrics.confusion_matrix(*pair)).all()
    )


def test_named_classes_one_batch_size_and_probabilities():
    text = "g (float[4, 4] x) => (float[4, 3] p) { r = Reshape(x, s)  z = MatMul(r, w)  p = Softmax(z) }"
    session = ortlab.Session(ortlab.load(graph(text, w=100 * normal(4, 3), s=np.array([4, 4]))))
    (x, y), names = points(10), np.array(["$a", "b", "c"])
    y = np.arange(10) % 3
    report, logits = session.report((x, names[y])), x @ (100 * normal(4, 3))
    assert report.predictions.tolist() == names[logits.argmax(1)].tolist() and report.classes == list(names)
    np.testing.assert_allclose(report.losses, by_torch("cross_entropy", logits, y), rtol=1e-4, atol=1e-4)
    assert report.losses.max() > 104  # Where the probability itself is 0.
    assert report._repr_png_().startswith(b"\x89PNG")


def test_tokens_in_batches_of_several_lengths_with_ignored_labels():
    source = graph("g (int64[n, t] i) => (float[n, t, 5] y) { y = Gather(table, i) }", table=normal(9, 5))
    session, random = ortlab.Session(ortlab.load(source)), np.random.default_rng(0)
    batches = [(random.integers(9, size=(2, t)), random.integers(5, size=(2, t))) for t in (3, 4)]
    batches[1][1][0, 2:] = -100
    report = session.report(batches)
    true = np.concatenate([labels.ravel() for _, labels in batches])
    found = np.concatenate([session.predict(ids).argmax(2).ravel() for ids, _ in batches])
    expected = metrics.confusion_matrix(true[true >= 0], found[true >= 0], labels=range(5))
    np.testing.assert_array_equal(report.confusion, expected)
    alone = [
        session.evaluate([(ids[[at]], labels[[at]])])["loss"] for ids, labels in batches for at in (0, 1)
    ]
    np.testing.assert_allclose(report.losses, alone, rtol=1e-5)


def test_a_report_shows_what_a_shuffling_loader_gave():
    session, (x, y) = ortlab.Session(mlp()), points(20)
    report = session.report(iter([(x[::-1], y[::-1])]))
    (worst,) = report.worst(1)
    assert report._samples[worst].text.startswith(f"{x[::-1][worst, 0]:.4g}, ")


def test_a_language_model_and_a_graphs_own_loss():
    text = "g (int64[n, t] input_ids) => (float[n, t, 9] logits) { logits = Gather(table, input_ids) }"
    session = ortlab.Session(ortlab.load(graph(text, table=normal(9, 9))), "causal_lm")
    ids = np.random.default_rng(0).integers(9, size=(5, 6))
    report, found = session.report((ids, ids)), session.predict(ids).argmax(2)
    assert report.accuracy == pytest.approx(np.mean(found[:, :-1] == ids[:, 1:]))
    alone = [session.evaluate((ids[[at]], ids[[at]]))["loss"] for at in range(5)]
    np.testing.assert_allclose(report.losses, alone, rtol=1e-5)
    text = "g (float[n, 4] x) => (float loss) { m = Mul(x, w)  loss = ReduceMean<keepdims=0>(m) }"
    report = ortlab.Session(ortlab.load(graph(text, w=normal(4)))).report((normal(7, 4),))
    np.testing.assert_allclose(report.losses, (normal(7, 4) * normal(4)).mean(1), atol=1e-6)
    assert report.predictions is None


def test_samples_on_the_second_axis():
    text = "g (float[t, n, 4] x) => (float[t, n, 3] y) { y = MatMul(x, w) }"
    session = ortlab.Session(ortlab.load(graph(text, w=normal(4, 3)), batch_axis=1), "huber")
    x, y = normal(5, 7, 4), normal(5, 7, 3)
    report, found = session.report((x, y), 4), (x @ normal(4, 3)).swapaxes(0, 1)
    np.testing.assert_allclose(report.predictions, found, atol=1e-5)
    np.testing.assert_allclose(report.losses, by_torch("huber_loss", found, y.swapaxes(0, 1)), atol=1e-5)
