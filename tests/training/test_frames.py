"""Columns and classes are known by name. The oracle is the same run on plain arrays."""

import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper

import ortlab
from support import graph, mlp, normal, points, run_plain

X, Y = points()
FRAME = pd.DataFrame(X, columns=["a", "b", "c", "d"])
NAMES = np.array(["ant", "bee", "cat"])


def session(model=None, loss=None):
    return ortlab.Session(model or mlp(), loss, threads=1)


@pytest.fixture(scope="module")
def trained():
    trainer = session()
    trainer.fit((FRAME, NAMES[Y]))
    return trainer


@settings(max_examples=15)
@given(st.permutations(["a", "b", "c", "d", "spare"]))
def test_a_later_frame_is_read_by_name(trained, order):
    other = FRAME.assign(spare="text")[order]
    np.testing.assert_array_equal(trained.predict(other), trained.predict(X))
    assert trained.evaluate((other, Y)) == trained.evaluate((X, Y))


@pytest.mark.parametrize("as_batches", [False, True])
def test_validation_follows_the_training_frame(as_batches):
    def fit(x, y, other, labels):
        return session().fit([(x, y)] if as_batches else (x, y), (other, labels), epochs=2)

    late = Y > 0
    assert fit(FRAME, NAMES[Y], FRAME[late].iloc[:, ::-1], NAMES[Y][late]) == fit(X, Y, X[late], Y[late])


def test_names_go_wherever_the_model_goes(trained, tmp_path):
    trained.save(tmp_path / "s"), trained.model.save(tmp_path / "m.onnx")
    models = [
        ortlab.load(tmp_path / "m.onnx"),
        trained.model.copy(),
        pickle.loads(pickle.dumps(trained.model)),
    ]
    late = Y > 0
    for other in (ortlab.Session.load(tmp_path / "s"), *map(session, models)):
        assert other.model.classes == list(NAMES)
        assert other.evaluate((FRAME[late].iloc[:, ::-1], NAMES[Y][late])) == trained.evaluate(
            (X[late], Y[late])
        )
    for source in (trained.model, tmp_path / "m.onnx"):
        np.testing.assert_allclose(
            ortlab.Predictor(source)(FRAME.iloc[:, ::-1]), trained.predict(X), atol=1e-6
        )
    assert models[0].replace_head(5).classes is None


@pytest.mark.parametrize(
    ("frame", "words"),
    [
        (FRAME.rename(columns={"b": "B"}), "lacks the column 'b'.*'B'"),
        (FRAME.assign(c="text"), "column 'c' must hold numbers"),
        (FRAME.assign(c=pd.Timestamp(0)), "column 'c' must hold numbers"),
        (FRAME.assign(d=pd.array([1, None] * 24, "Int64")), "column 'd' holds NaN in row 1"),
        (FRAME.assign(a=np.where(np.arange(48) == 7, np.inf, 0)), "column 'a' holds infinity in row 7"),
        (pd.concat([FRAME, FRAME.b], axis=1), "'b' is there twice"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_error_names_the_column(trained, frame, words):
    for call in (trained.predict, lambda x: trained.fit((x, Y)), lambda x: trained.step(x, Y)):
        with pytest.raises(ortlab.DataError, match=words):
            call(frame)


def test_refused_data_leaves_no_names():
    trainer = session()
    with pytest.raises(ortlab.DataError):
        trainer.fit((FRAME, Y + 9))
    np.testing.assert_array_equal(trainer.predict(FRAME.iloc[:, ::-1]), trainer.predict(X[:, ::-1]))


def test_bool_nullable_and_categorical_columns():
    colors = np.array(["blue", "green", "red"])
    plain = np.stack([X[:, 0] > 0, Y, 10 * Y, Y], 1)
    frame = pd.DataFrame(
        {
            "a": X[:, 0] > 0,
            "b": pd.array(Y, "Int8"),
            "c": pd.Categorical(10 * Y),
            "d": pd.Categorical(colors[Y]),
        }
    )
    trainer, late = session(), Y > 0
    assert trainer.fit((frame, Y)) == session().fit((plain, Y))
    # These have other codes in pandas.
    fewer = frame[late].assign(d=pd.Categorical(colors[Y][late]))
    np.testing.assert_array_equal(trainer.predict(fewer), trainer.predict(plain[late]))
    with pytest.raises(ortlab.DataError, match="column 'd' holds 'pink'"):
        trainer.predict(frame.assign(d=pd.Categorical(["pink"] * 48)))


def test_target_columns_are_aligned_too():
    trainer, target = session(loss="mse"), pd.DataFrame(normal(48, 3), columns=["u", "v", "w"])
    trainer.fit((X, target))
    assert trainer.evaluate((X, target[["w", "u", "v"]])) == trainer.evaluate((X, target.to_numpy()))


def test_a_scikit_learn_pipeline_takes_its_own_frame():
    from skl2onnx import to_onnx
    from sklearn.compose import make_column_transformer
    from sklearn.impute import SimpleImputer
    from sklearn.neural_network import MLPRegressor
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder

    frame = pd.DataFrame({"net income": X[:, 0], "2nd (m)": X[:, 1], "kind": NAMES[Y].astype(object)})
    frame.iloc[3, 0] = np.nan
    columns = make_column_transformer((SimpleImputer(), [0, 1]), (OneHotEncoder(sparse_output=False), [2]))
    pipeline = make_pipeline(columns, MLPRegressor(hidden_layer_sizes=4, tol=9, random_state=0)).fit(
        frame, X[:, 2]
    )
    trainer = session(ortlab.load(to_onnx(pipeline, frame[:1])), "mse")
    other = frame.assign(row=1).astype({"kind": "category"}).iloc[:, ::-1]
    np.testing.assert_allclose(trainer.predict(other)[:, 0], pipeline.predict(frame), atol=1e-5)
    expected = np.mean((pipeline.predict(frame) - X[:, 2]) ** 2)
    assert trainer.fit((other, X[:, 2]), batch_size=48).loss[0] == pytest.approx(expected, rel=1e-4)
    with pytest.raises(ortlab.DataError, match="no column for the input 'kind'"):
        trainer.predict(other.drop(columns="kind"))


def test_only_an_imputer_of_nan_takes_nan():
    def model(replaced):
        proto = graph("g (float[n, 4] x) => (float[n, 3] y) { y = MatMul(filled, w) }", w=normal(4, 3))
        settings = {"imputed_value_floats": [0.5], "replaced_value_float": replaced, "domain": "ai.onnx.ml"}
        proto.graph.node.insert(0, helper.make_node("Imputer", ["x"], ["filled"], **settings))
        proto.opset_import.append(helper.make_opsetid("ai.onnx.ml", 1))
        return proto

    holes = np.where(X > 1, np.nan, X)
    trainer = session(ortlab.load(model(np.nan)))
    np.testing.assert_allclose(trainer.predict(holes), run_plain(model(np.nan), x=holes)[0], atol=1e-6)
    with pytest.raises(ortlab.DataError, match="infinity"):
        trainer.predict(np.where(X > 1, np.inf, holes))
    with pytest.raises(ortlab.DataError, match="NaN"):
        session(ortlab.load(model(0.0))).predict(holes)


@pytest.mark.parametrize(
    "labels",
    [
        NAMES[Y],
        NAMES[Y].tolist(),
        pd.Series(NAMES[Y]),
        pd.DataFrame(NAMES[Y]),
        NAMES[Y].astype("S"),
        Y.astype(str),
    ],
    ids=["array", "list", "series", "frame", "bytes", "digits"],
)
def test_text_labels_are_numbered_in_sorted_order(labels):
    assert session().fit((X, labels), (X, labels)) == session().fit((X, Y), (X, Y))


def test_a_categorical_keeps_its_order_and_its_absent_classes():
    trainer, order = session(), ["low", "mid", "high"]
    labels = pd.Series(pd.Categorical.from_codes(Y % 2 * 2, order))
    assert trainer.fit((X, labels)) == session().fit((X, Y % 2 * 2))
    assert trainer.model.classes == order


def test_text_labels_for_one_score():
    def binary():
        return session(
            ortlab.load(graph("g (float[n, 4] x) => (float[n, 1] y) { y = MatMul(x, w) }", w=normal(4, 1))),
            "bce",
        )

    assert binary().fit((X, np.where(Y > 0, "yes", "no"))) == binary().fit((X, Y > 0))


def test_labels_that_cannot_be_numbered(trained):
    with pytest.raises(ortlab.DataError, match="label 'dog'.*'ant', 'bee', 'cat'"):
        trained.evaluate((X[:1], ["dog"]))
    with pytest.raises(ortlab.DataError, match="no class names yet"):
        session().evaluate((X[:2], ["bee", "cat"]))
    with pytest.raises(ortlab.DataError, match="missing value in row 1"):
        session().fit((X[:2], ["bee", None]))
