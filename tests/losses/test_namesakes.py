"""Each loss has the value and the gradient of its namesake in torchvision, MONAI or scikit-learn."""

import numpy as np
import pytest
import torch
from loss_checks import assert_matches, classes, in_torch, linear
from sklearn import metrics
from sklearn.utils.class_weight import compute_class_weight
from torch.nn import functional as F

import ortlab
from ortlab import losses
from support import assert_close, normal

X, PICTURES, TEXTS = normal(13, 3), normal(13, 3, 4, 5), normal(13, 6, 3)
YES = np.float32(normal(13, 3, seed=5) > 0)
WEIGHTS = np.float32([0, 1, 5, 0.5, 2, 1, 1, 0, 3, 1, 0.1, 4, 2])


@pytest.mark.parametrize("options", [{}, {"alpha": -1, "gamma": 0.5}, {"alpha": 0.9, "gamma": 0}], ids=str)
def test_focal(options):
    from torchvision.ops import sigmoid_focal_loss

    def theirs(output, target):
        return sigmoid_focal_loss(output, target, reduction="mean", **options)

    assert_matches(losses.Focal(**options), X, YES, theirs)
    assert_matches(losses.Focal(**options), X, YES * 0.8 + 0.1, theirs, tail="y = Sigmoid(z)")
    assert_matches(
        losses.Focal(**options),
        TEXTS,
        classes(3, 13, 6, ignored=True),
        lambda output, tags: theirs(output[tags >= 0], F.one_hot(tags[tags >= 0], 3).float()),
    )


def test_focal_stays_finite_where_an_answer_is_certain():
    session = ortlab.Session(linear(3), losses.Focal(gamma=0.5))
    assert all(np.isfinite(each).all() for each in session.gradients(300 * X, YES).values())


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"include_background": False, "weight": [1.0, 3.0]},
        {"squared_pred": True, "jaccard": True, "smooth_nr": 1, "smooth_dr": 2},
        {"batch": True},
    ],
    ids=list,
)
def test_dice(options):
    from monai.losses import DiceLoss

    masks, apart = classes(3, 13, 1, 4, 5), "batch" not in options
    hot = np.float32(masks == np.arange(3)[:, None, None])
    for ours, target, theirs in [
        ({}, masks, {"softmax": True, "to_onehot_y": True}),
        ({}, hot, {"softmax": True}),
        ({"sigmoid": True}, np.float32(PICTURES[::-1] > 0), {"sigmoid": True}),
    ]:
        oracle = DiceLoss(**theirs, **options)
        assert_matches(losses.Dice(**ours, **options), PICTURES, target, oracle, sharded=apart, joint=apart)


def dice(probabilities, target):
    sums = [each.sum((2, 3)) for each in (probabilities * target, probabilities + target)]
    return (1 - (2 * sums[0] + 1e-5) / (sums[1] + 1e-5)).mean()


def test_dice_of_one_mask_and_of_masks_with_unlabelled_pixels():
    assert_matches(
        "dice", PICTURES[:, :1], classes(2, 13, 4, 5), lambda y, mask: dice(y.sigmoid(), mask[:, None])
    )

    def with_cross_entropy(output, masks):
        known, hot = (masks >= 0)[:, None], F.one_hot(masks.clamp(0), 3).movedim(-1, 1)
        return dice(output.softmax(1) * known, hot * known) + F.cross_entropy(output, masks)

    masks = classes(3, 13, 4, 5, ignored=True)
    masks[:3, :2] = -100  # So the two losses weigh the shards differently.
    assert_matches(["dice", "cross_entropy"], PICTURES, masks, with_cross_entropy)


def test_dice_says_what_to_do_with_overlapping_masks_and_with_rows():
    with pytest.raises(ortlab.DataError, match=r"Dice\(sigmoid=True\)"):
        ortlab.Session(linear(3, 4, 5), "dice").step(PICTURES, np.float32(PICTURES > 0))
    with pytest.raises(ortlab.DataError, match=r"Dice\(batch=True\)"):
        ortlab.Session(linear(3), "dice").step(X, classes(3, 13))


@pytest.mark.parametrize("x", [X, TEXTS, PICTURES], ids=["rows", "texts", "pictures"])
def test_balanced_classes(x):
    axis = 2 if x is TEXTS else 1
    labels = np.minimum(classes(8, *np.delete(x.shape, axis), ignored=True), 2)
    labels.reshape(-1)[[0, 2]] = 0, 1
    weight = compute_class_weight("balanced", classes=np.arange(3), y=labels[labels >= 0])

    def theirs(output, target):
        return F.cross_entropy(
            output.movedim(axis, 1), target, torch.tensor(weight).float(), label_smoothing=0.1
        )

    assert_matches(losses.CrossEntropy(weight="balanced", label_smoothing=0.1), x, labels, theirs)


def test_the_first_fit_settles_balanced_weights_for_validation_and_for_the_file(tmp_path):
    labels, other = np.array([0] * 10 + [1] * 3), np.arange(13) % 3
    session = ortlab.Session(linear(3), losses.CrossEntropy(weight="balanced"))
    validation = session.fit((X, labels), (X, other)).epochs[0]["val_loss"]
    weight = [13 / 20, 13 / 6, 1]  # The third class does not occur.
    assert session.loss.weight == pytest.approx(weight)
    expected, _ = in_torch(
        session.model, X, lambda y: F.cross_entropy(y, torch.tensor(other), torch.tensor(weight))
    )
    session.save(tmp_path / "run")
    loaded = ortlab.Session.load(tmp_path / "run").evaluate((X, other))["loss"]
    assert validation == pytest.approx(expected) and loaded == pytest.approx(expected)


def weighted(each):
    return lambda output, target: (
        each(output, target).reshape(13, -1).mean(1) @ torch.tensor(WEIGHTS / WEIGHTS.sum())
    )


def tags_weighted(output, tags):
    factors = torch.tensor([1.0, 2.0, 0.5])
    each = F.cross_entropy(output.mT, tags, factors, reduction="none")
    counted = factors[tags.clamp(0)] * (tags >= 0)
    return each.sum(1) @ torch.tensor(WEIGHTS) / (counted.sum(1) @ torch.tensor(WEIGHTS))


@pytest.mark.parametrize(
    ("loss", "x", "y", "theirs"),
    [
        ("mse", X, YES, weighted(lambda y, t: (y - t) ** 2)),
        ("bce", X, YES, weighted(lambda y, t: F.binary_cross_entropy_with_logits(y, t, reduction="none"))),
        ("cross_entropy", X, classes(3, 13), weighted(lambda y, t: F.cross_entropy(y, t, reduction="none"))),
        (losses.CrossEntropy(weight=[1, 2, 0.5]), TEXTS, classes(3, 13, 6, ignored=True), tags_weighted),
    ],
    ids=["mse", "bce", "classes", "tags"],
)
def test_sample_weights_stay_with_their_rows(loss, x, y, theirs):
    assert_matches(loss, x, y, theirs, sample_weight=WEIGHTS)


def test_sample_weights_are_scikit_learns():
    session, labels = ortlab.Session(linear(3)), classes(3, 13)
    expected = metrics.log_loss(
        labels, torch.tensor(session.predict(X)).double().softmax(1), sample_weight=WEIGHTS
    )
    data = {"x": X, "labels": labels, "sample_weight": WEIGHTS}
    assert session.evaluate(data, batch_size=5)["loss"] == pytest.approx(expected)
    with pytest.raises(ortlab.DataError, match="must not be negative"):
        session.step(data | {"sample_weight": -WEIGHTS})


def test_a_weight_for_each_place_in_the_batch_is_refused_where_rows_move():
    session = ortlab.Session(linear(3), losses.MSE(weight=WEIGHTS[:, None]), ortlab.optim.SGD(0))
    expected, _ = in_torch(
        session.model, X, lambda y: weighted(lambda a, b: (a - b) ** 2)(y, torch.tensor(YES))
    )
    assert session.fit((X, YES), shuffle=False).loss == pytest.approx([expected])
    with pytest.raises(ortlab.DataError, match="sample_weight"):
        session.fit((X, YES))


@pytest.mark.slow
@pytest.mark.parametrize("columns", [2, 3])
def test_in_batch_negatives(columns):
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    data, oracle = (
        tuple(normal(13, 6, seed=at) for at in range(columns)),
        MultipleNegativesRankingLoss(None, 10),
    )
    session = ortlab.Session(linear(6), losses.InBatchNegatives(temperature=0.1), threads=2)

    def theirs(rows):
        x = np.concatenate([column[rows] for column in data])
        return in_torch(
            session.model, x, lambda y: oracle.compute_loss_from_embeddings(y.chunk(columns), None)
        )

    value, gradients = theirs(slice(None))
    if columns == 2:
        assert_close(session.gradients(*data), gradients, 2e-5)
    mean = (8 * theirs(slice(8))[0] + 5 * theirs(slice(8, 13))[0]) / 13
    assert session.evaluate(data, batch_size=8)["loss"] == pytest.approx(mean, rel=1e-5)
    session.optimizer, before = ortlab.optim.SGD(1.0), session.model.parameters["w"].value
    assert session.fit(data).loss == pytest.approx([value], rel=1e-5)
    np.testing.assert_allclose(before - session.model.parameters["w"].value, gradients["w"], atol=2e-5)

    # Each accumulated batch has its own negatives, and counts by its queries.
    joint = (8 * theirs(slice(8))[1]["w"] + 5 * theirs(slice(8, 13))[1]["w"]) / 13
    session.accumulate, before = 2, session.model.parameters["w"].value
    session.fit(data, batch_size=8, shuffle=False)
    np.testing.assert_allclose(before - session.model.parameters["w"].value, joint, atol=2e-5)


def test_pairs_report_how_often_the_right_passage_is_first():
    queries = normal(13, 6)
    data = queries, queries + normal(13, 6, seed=1), queries + normal(13, 6, seed=2)
    session = ortlab.Session(linear(6), "in_batch_negatives")
    own, *others = (F.normalize(torch.tensor(session.predict(column))) for column in data)
    scores = own @ torch.cat(others).T / 0.05
    ranks = (scores > scores.diagonal()[:, None]).sum(1).numpy() + 1
    report = session.report(data)
    assert 0 < np.mean(ranks == 1) == report.accuracy == session.evaluate(data)["accuracy"] < 1
    np.testing.assert_array_equal(report.predictions, ranks)
    np.testing.assert_allclose(
        report.losses, F.cross_entropy(scores, torch.arange(13), reduction="none"), atol=1e-4
    )
    assert report._repr_png_().startswith(b"\x89PNG")
    with pytest.raises(ortlab.DataError, match="add_pooling"):
        ortlab.Session(linear(6, 3), "in_batch_negatives").step(TEXTS, TEXTS)
