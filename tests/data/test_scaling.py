"""`read_data` standardizes for a user's untrained file, and leaves a trained one its units."""

import warnings

import numpy as np
import pandas as pd
import pytest

import ortlab
from support import graph, normal, run_plain

RANDOM = np.random.default_rng(0)
KINDS = np.arange(150) % 3
X = (
    RANDOM.normal(0, [2, 1, 250], (150, 3))
    + np.array([[39, 18, 3700], [49, 18, 3700], [47, 15, 5000]])[KINDS]
)
BIRDS = pd.DataFrame(X, columns=["bill", "depth", "grams"]).assign(label=np.array(["a", "b", "c"])[KINDS])
ROWS = X.astype(np.float32)


def read(model, frame=BIRDS, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return *ortlab.read_data(frame, model, **options), " ".join(str(each.message) for each in caught)


def outputs(model, rows=ROWS):
    return ortlab.Session(model, "mse", threads=1).predict(rows)


def test_an_untrained_file_scales_by_the_training_rows_and_learns(tmp_path):
    model, plain = ortlab.toys.mlp([3, 16, 3]), ortlab.toys.mlp([3, 16, 3])
    session = ortlab.Session(model, optimizer=ortlab.optim.AdamW(0.02), threads=1)
    train, validation, said = read(model)
    assert "'bill', 'grams'" in said and "scale=False" in said
    np.testing.assert_allclose(
        outputs(model), outputs(plain, (X - train[0].mean(0)) / train[0].std(0)), atol=1e-4
    )
    session.fit(train, epochs=10)
    assert session.evaluate(validation)["accuracy"] > 0.9
    model.save(tmp_path / "m.onnx")
    np.testing.assert_allclose(run_plain(tmp_path / "m.onnx", x=ROWS)[0], outputs(model), atol=1e-5)
    again = ortlab.load(tmp_path / "m.onnx")
    assert not read(again, BIRDS[:50], scale=True)[2] and again.trainable == plain.trainable
    np.testing.assert_array_equal(outputs(again), outputs(model))
    with pytest.raises(ortlab.UsageError, match="too late"):
        read(model, scale=False)


def test_a_numeric_target_is_scaled_too():
    model, frame = ortlab.toys.mlp([2, 16, 1]), BIRDS.drop(columns="label")
    train, (x, y), said = read(model, frame, target="grams")
    session = ortlab.Session(model, optimizer=ortlab.optim.AdamW(0.02), threads=1)
    session.fit(train, epochs=10)
    assert "'grams'" in said and np.mean((session.predict(x)[:, 0] - y) ** 2) < 0.5 * y.var()


def test_a_test_set_changes_nothing_but_another_job_does():
    model, plain = ortlab.toys.mlp([2, 1]), ortlab.toys.mlp([2, 1])
    frame, rows = BIRDS.drop(columns="label"), ROWS[:, :2]
    read(model, frame, target="grams")
    first = outputs(model, rows)
    test, _, said = read(model, frame[:9].iloc[:, ::-1].rename(columns={"grams": "g"}), target="g", holdout=0)
    assert not said and (test[0] == rows[:9]).all() and (outputs(model, rows) == first).all()
    read(model, frame, target="bill", scale=False)
    assert model.preprocessor.columns == {"x": ["depth", "grams"]}
    np.testing.assert_array_equal(outputs(model, rows), outputs(plain, rows))


def trained_elsewhere():
    session = ortlab.Session(ortlab.toys.mlp([3, 16, 3]), optimizer=ortlab.optim.AdamW(0.02), threads=1)
    session.fit((ROWS, KINDS), epochs=3)
    return session.model


def small_and_skilled():
    """Its weights could have been drawn, so only its skill shows that it was trained."""
    text = "g (float[n, 2] x) => (float[n, 1] y) { y = Gemm(x, w, b) }"
    return ortlab.load(graph(text, w=np.float32([[0.5], [0.001]]), b=np.float32([0.3])))


@pytest.mark.parametrize(
    ("make", "frame", "warns"),
    [
        (trained_elsewhere, BIRDS, True),
        (lambda: trained_elsewhere().replace_head(3), BIRDS, True),
        (small_and_skilled, BIRDS[["bill", "grams"]].assign(y=X[:, 0] / 2 + X[:, 2] / 1000), True),
        (lambda: ortlab.toys.mlp([3, 3], input_scale=(X.mean(0), X.std(0))), BIRDS, False),
        (lambda: ortlab.toys.mlp([3, 3]), pd.DataFrame(normal(150, 3)).assign(label=KINDS), False),
    ],
    ids=["trained", "new head", "skilled", "scales itself", "no need"],
)
def test_other_files_keep_their_units(make, frame, warns):
    model, rows = make(), frame.iloc[:, :-1].to_numpy(np.float32)
    before = outputs(model, rows)
    assert ("scale=True" in read(model, frame)[2]) == warns
    np.testing.assert_array_equal(outputs(model, rows), before)
    read(model, frame, scale=True)
    assert np.abs(outputs(model, rows) - before).max() > 1e-3


def test_pixels_share_one_scale():
    pixels = RANDOM.integers(0, 256, (40, 64)) * (np.arange(64) > 0)
    model, plain = ortlab.toys.mlp([64, 2]), ortlab.toys.mlp([64, 2])
    read(model, pd.DataFrame(pixels).assign(label=np.arange(40) % 2), holdout=0)
    np.testing.assert_allclose(
        outputs(model, pixels), outputs(plain, (pixels - pixels.mean()) / pixels.std()), atol=1e-5
    )


def test_an_id_never_stands_in_for_a_column_and_text_is_numbered():
    frame = pd.DataFrame(
        {"customer_id": range(8), "age": 0.5, "sex": ["m", "f"] * 4, "smoker": ["no", "yes"] * 4}
    )
    train, _, said = read(model := ortlab.toys.mlp([3, 2]), frame.assign(label=["a", "b"] * 4), holdout=0)
    assert train[0][:2].tolist() == [[0.5, 1, 0], [0.5, 0, 1]] and "'customer_id' is left out" in said
    assert (outputs(model, frame) == outputs(model, train[0])).all()
    with pytest.raises(ortlab.DataError, match="has 3 values .* takes 2"):
        read(ortlab.toys.mlp([2, 2]), frame.assign(day=list("abcdefgh"), label=0))
