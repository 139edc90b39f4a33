"""scikit-learn's estimators through skl2onnx: the first loss is its own, and training does no harm."""

import numpy as np
import onnx
import pytest
from skl2onnx import to_onnx
from sklearn import linear_model as linear
from sklearn import preprocessing as steps
from sklearn.compose import ColumnTransformer
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import VotingClassifier
from sklearn.feature_selection import SelectKBest
from sklearn.impute import SimpleImputer
from sklearn.metrics import log_loss, mean_squared_error
from sklearn.multiclass import OneVsRestClassifier
from sklearn.naive_bayes import GaussianNB, MultinomialNB
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVR

import ortlab
from support import normal, run_plain

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning", "ignore:The y_prob")

PLAIN = normal(120, 4)
WIDE = np.float32((PLAIN + 4) * [1e4, 1, 50, 0.1])
SCORES = PLAIN @ normal(4, 3) + normal(120, 3)
TARGETS = {
    "three": np.array([9, 3, 7])[SCORES.argmax(1)],
    "two": np.array(["no", "yes"])[(SCORES[:, 0] > 0).astype(int)],
    "number": SCORES[:, 0],
    "numbers": SCORES[:, :2],
}


def logistic():
    return linear.LogisticRegression()


def mlp(kind=MLPClassifier):
    return kind(hidden_layer_sizes=(6,), max_iter=30, learning_rate_init=0.02, random_state=0)


CASES = {
    "logistic": ([logistic()], PLAIN, "three"),
    "binary logistic": ([logistic()], PLAIN, "two"),
    "standard scaler": ([steps.StandardScaler(), logistic()], WIDE, "three"),
    "min-max scaler": ([steps.MinMaxScaler(), mlp()], WIDE, "three"),
    "robust scaler": ([steps.RobustScaler(), mlp()], WIDE, "two"),
    "max-abs scaler": ([steps.MaxAbsScaler(), logistic()], WIDE, "two"),
    "normalizer": ([steps.Normalizer(), logistic()], PLAIN, "three"),
    "imputer": ([SimpleImputer(), steps.StandardScaler(), logistic()], WIDE, "three"),
    "PCA": ([PCA(3), steps.MinMaxScaler(), logistic()], WIDE, "three"),
    "selection": ([SelectKBest(k=3), steps.MinMaxScaler(), mlp()], WIDE, "three"),
    "polynomial": ([steps.PolynomialFeatures(), logistic()], PLAIN, "two"),
    "columns": (
        [
            ColumnTransformer([("a", steps.MinMaxScaler(), [0, 1]), ("b", steps.StandardScaler(), [2, 3])]),
            mlp(),
        ],
        WIDE,
        "three",
    ),
    "one against the rest": ([OneVsRestClassifier(logistic())], PLAIN, "three"),
    "SGD": ([linear.SGDClassifier(loss="log_loss", alpha=0.05, random_state=0)], PLAIN, "three"),
    "LDA": ([LinearDiscriminantAnalysis()], PLAIN, "three"),
    "voting": (
        [VotingClassifier([("a", logistic()), ("b", mlp())], voting="soft", flatten_transform=False)],
        PLAIN,
        "three",
    ),
    "multinomial Bayes": ([MultinomialNB()], np.abs(PLAIN), "three"),
    "Gaussian Bayes": ([GaussianNB()], PLAIN, "three"),
    "linear": ([linear.LinearRegression()], PLAIN, "number"),
    "ridge with two targets": ([steps.MinMaxScaler(), linear.Ridge()], WIDE, "numbers"),
    "lasso": ([steps.StandardScaler(), linear.Lasso(0.1)], WIDE, "number"),
    "SVR": ([LinearSVR(random_state=0)], PLAIN, "number"),
    "MLP with two targets": ([steps.MinMaxScaler(), mlp(MLPRegressor)], WIDE, "numbers"),
}


@pytest.mark.parametrize("name", CASES)
def test_the_loss_is_scikit_learns_and_default_steps_do_no_harm(name, tmp_path):
    parts, x, kind = CASES[name]
    y, classifies = TARGETS[kind], kind in ("two", "three")
    fitted = make_pipeline(*parts).fit(x, y)
    source = to_onnx(fitted, x[:1], target_opset=18)
    session = ortlab.Session(ortlab.load(source), "cross_entropy" if classifies else "mse", threads=1)
    expected = (
        log_loss(y, fitted.predict_proba(x)) if classifies else mean_squared_error(y, fitted.predict(x))
    )
    first = session.evaluate((x, y))
    assert first["loss"] == pytest.approx(expected, 1e-4)
    assert not classifies or first["accuracy"] == pytest.approx(fitted.score(x, y))
    assert session.check_gradients(x[:16], y[:16]).ok
    for _ in range(5):
        session.step(x, y)
    last = session.evaluate((x, y))
    assert last["loss"] != first["loss"] and last["loss"] < 1.01 * first["loss"]
    session.model.save(tmp_path / "tuned.onnx")
    saved = onnx.load(tmp_path / "tuned.onnx")
    assert [node.op_type for node in saved.graph.node] == [node.op_type for node in source.graph.node]
    result = run_plain(saved, X=x)[-1]
    if classifies:
        again = log_loss(y, [[row[label] for label in fitted.classes_.tolist()] for row in result])
    else:
        again = mean_squared_error(y, result.reshape(y.shape))
    assert again == pytest.approx(last["loss"], 1e-4)


def test_a_classifier_with_one_score_takes_its_own_labels():
    y = np.where(TARGETS["two"] == "yes", 7, 3)
    fitted = linear.RidgeClassifier().fit(PLAIN, y)
    session = ortlab.Session(ortlab.load(to_onnx(fitted, PLAIN[:1], target_opset=18)), "bce")
    assert session.evaluate((PLAIN, y))["accuracy"] == pytest.approx(fitted.score(PLAIN, y))


@pytest.mark.parametrize("norm", ["l1", "l2", "max"])
def test_gradients_cross_the_preprocessing(norm):
    x, y = np.abs(PLAIN) + 1, TARGETS["number"]
    parts = SimpleImputer(missing_values=-1.0), steps.StandardScaler(with_mean=False), steps.Normalizer(norm)
    fitted = make_pipeline(*parts, linear.Ridge()).fit(x.astype(float), y)
    found = ortlab.Session(ortlab.load(to_onnx(fitted, x[:1])), "mse").input_gradients(x[:1], y[:1])["X"]
    sides = [(fitted.predict(x[:1] + sign * 1e-5 * np.eye(4)) - y[0]) ** 2 for sign in (1, -1)]
    np.testing.assert_allclose(found[0], (sides[0] - sides[1]) / 2e-5, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("kind", ["two", "three"])
def test_a_new_head_replaces_a_linear_classifier(kind):
    fitted = make_pipeline(steps.StandardScaler(), logistic()).fit(WIDE, TARGETS[kind])
    model = ortlab.load(to_onnx(fitted, WIDE[:1])).replace_head(5)
    assert [model.parameters[name].shape for name in model.trainable] == [(5, 4), (5,)]
    assert ortlab.Session(model).step(WIDE[:5], np.arange(5)) < 4
