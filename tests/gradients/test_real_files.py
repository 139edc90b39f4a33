"""Files that other tools wrote."""

import numpy as np
import pytest
import torch
from skl2onnx import to_onnx
from sklearn.ensemble import RandomForestClassifier
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

import ortlab
from support import normal, points, run_plain

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@pytest.mark.parametrize(
    ("classes", "loss", "zipmap"),
    [
        ([0, 1, 2], "cross_entropy", True),
        ([9, 3, 7], "cross_entropy", False),
        (["cat", "dog", "eel"], "cross_entropy", True),
        (["cat", "dog", "eel"], "cross_entropy", False),
        ([0, 1, 1], "cross_entropy", True),
        (["no", "yes", "yes"], "bce", True),
    ],
)
def test_scikit_learn_classifier(classes, loss, zipmap, tmp_path):
    from sklearn.metrics import log_loss

    x, y = points(200)
    y = np.array(classes)[y]
    fitted = make_pipeline(StandardScaler(), MLPClassifier((8,), max_iter=3, random_state=0)).fit(x, y)
    source = to_onnx(fitted, x[:1], options={"zipmap": zipmap}, target_opset=20)
    model = ortlab.load(source)
    assert len(model.trainable) == 4
    session = ortlab.Session(model, loss, ortlab.optim.Adam(0.03))
    assert session.evaluate((x, y)) == pytest.approx(
        {"loss": log_loss(y, fitted.predict_proba(x)), "accuracy": fitted.score(x, y)}, abs=1e-5
    )
    assert session.check_gradients(x[:8], y[:8]).ok
    session.fit((x, y), epochs=15)
    model.save(tmp_path / "tuned.onnx")
    labels, _ = run_plain(tmp_path / "tuned.onnx", X=x)
    assert np.mean(labels == y) == session.evaluate((x, y))["accuracy"] > 0.9
    assert list(session.predict(x)) == [output.name for output in source.graph.output]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_scikit_learn_regressor(dtype):
    x = normal(200, 4).astype(dtype)
    y = x @ [1, -2, 0.5, 0]
    fitted = MLPRegressor(hidden_layer_sizes=(8,), max_iter=3, random_state=0).fit(x, y)
    session = ortlab.Session(ortlab.load(to_onnx(fitted, x[:1])), "mse", ortlab.optim.Adam(0.03))
    assert len(session.model.trainable) == 4
    assert session.evaluate((x, y))["loss"] == pytest.approx(np.mean((fitted.predict(x) - y) ** 2), rel=1e-5)
    assert session.fit((x, y), epochs=20).epochs[-1]["loss"] < 0.05


@pytest.mark.parametrize(
    ("estimator", "words"),
    [(RandomForestClassifier(3), "tree model"), (SVC(), "in attributes")],
)
def test_models_without_weights_are_explained(estimator, words):
    x, y = points()
    diagnosis = ortlab.load(to_onnx(estimator.fit(x, y), x[:1])).diagnose()
    assert not diagnosis.ok and words in repr(diagnosis)


@pytest.mark.slow
def test_minilm_matches_torch_on_all_its_tensors():
    from huggingface_hub import hf_hub_download
    from transformers import AutoModel

    model = ortlab.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    bert = AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2", add_pooling_layer=False).eval()
    assert sorted(model.trainable) == sorted(name for name, _ in bert.named_parameters())
    torch.manual_seed(0)
    batch = {
        "input_ids": torch.randint(1000, 20000, (3, 9)),
        "attention_mask": torch.ones(3, 9).long(),
        "token_type_ids": torch.randint(2, (3, 9)),
    }
    batch["attention_mask"][1, 5:] = 0
    target = torch.randn(3, 9, 384)
    torch.nn.functional.mse_loss(bert(**batch)[0], target).backward()
    ours = ortlab.Session(model, "mse").gradients(batch, target)
    for name, parameter in bert.named_parameters():
        transposed = model.parameters[name].initializer.startswith("onnx::MatMul")
        expected = parameter.grad.T if transposed else parameter.grad
        # A key's bias has no effect on a softmax, so its gradient is rounding noise around 0.
        np.testing.assert_allclose(
            ours[name], expected, atol=1e-4 * float(expected.abs().max()) + 1e-9, err_msg=name
        )
