"""`model.quantize`, and what `ortlab.compare` says of it."""

import logging

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
from onnx import TensorProto

import ortlab
from support import assert_same, graph, mlp_graph, normal, points, run_plain, weights
from text_models import encoder_folder, language_folder, reviews

PICTURES = normal(24, 3, 8, 8)
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def convolutions(opset=20, batch="batch"):
    """Its channels differ in scale, and one is dead, as in a real network after BatchNorm."""
    text = f"""g (float[{batch}, 3, 8, 8] x) => (float[{batch}, 5] y) {{
        a = Conv<pads=[1, 1, 1, 1]>(x, w1)  n = BatchNormalization(a, scale, shift, mean, variance)
        r = Relu(n)  b = Conv(r, w2)  s = Add(b, r)  p = GlobalAveragePool(s)  f = Flatten(p)
        y = Gemm<transB=1>(f, w3, b3) }}"""
    norm = {"scale": np.float32([1, 1e-12, 0.1, 2]), "shift": np.float32([0, 1, 0, 0])}
    norm |= {"mean": normal(4), "variance": np.full(4, 27, np.float32)}
    return graph(
        text, opset, w1=normal(4, 3, 3, 3), w2=normal(4, 4, 1, 1), w3=normal(5, 4), b3=normal(5), **norm
    )


def error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def saved(model, tmp_path):
    model.save(tmp_path / "saved.onnx")
    return onnx.load(tmp_path / "saved.onnx")


@pytest.mark.parametrize(
    "data", [None, PICTURES, (PICTURES, np.zeros(24)), [(PICTURES, np.zeros(24))]], ids=type
)
@pytest.mark.parametrize("form", [{}, {"opset": 9}, {"opset": 23}, {"batch": 1}], ids=str)
def test_every_layer_is_int8_and_a_plain_session_gives_about_the_same(tmp_path, form, data):
    twin = saved(ortlab.load(convolutions(**form)).quantize(data), tmp_path)
    matrices = [tensor for tensor in twin.graph.initializer if len(tensor.dims) > 1]
    assert len(matrices) == 3 and {tensor.data_type for tensor in matrices} == {TensorProto.INT8}
    operators = {node.op_type for node in twin.graph.node}
    assert ("QuantizeLinear" in operators, "DynamicQuantizeLinear" in operators) == (
        data is not None,
        data is None,
    )
    assert error(*run_plain(twin, x=PICTURES), *run_plain(convolutions(), x=PICTURES)) < 0.03


def test_adapters_are_merged_and_the_model_is_left_as_it_is():
    (x, y), model = points(), ortlab.load(mlp_graph(dropout=True)).add_lora(rank=2)
    untrained, session = ortlab.Predictor(model)(x), ortlab.Session(model, optimizer=ortlab.optim.AdamW(0.1))
    session.fit((x, y), epochs=5)
    before, handlers = weights(model), list(logging.root.handlers)
    found = ortlab.Predictor(model.quantize())(x)
    assert error(found, session.predict(x)) < 0.03 < 0.3 < error(found, untrained)
    assert_same(weights(model), before)
    assert logging.root.handlers == handlers and not logging.root.manager.disable


def test_texts_calibrate_and_the_record_goes_along(tmp_path):
    model, data = ortlab.load(encoder_folder(tmp_path)).replace_head(["bad", "good"]), reviews()
    twin = model.quantize(data)
    assert repr(twin.preprocessor) == repr(model.preprocessor)
    assert error(ortlab.Predictor(twin)(data[0]), ortlab.Predictor(model)(data[0])) < 0.05


def test_calibration_draws_from_all_of_sorted_data():
    x = np.concatenate([normal(900, 4) / 10, normal(900, 4) * 3])
    model = ortlab.load(mlp_graph())
    assert error(ortlab.Predictor(model.quantize(x))(x), ortlab.Predictor(model)(x)) < 0.06


@pytest.mark.parametrize("calibrated", [False, True])
def test_a_table_model_still_takes_raw_rows(calibrated):
    x = normal(60, 2)
    frame = pd.DataFrame({"size": x[:, 0] * 1000 + 5000, "city": np.where(x[:, 1] > 0, "Oslo", "Rome")})
    frame.loc[3, "size"] = None
    train, _ = ortlab.read_data(frame.assign(price=x.sum(1) * 50), target="price", holdout=0)
    model = ortlab.from_table(train)
    twin = model.quantize(train if calibrated else None)
    assert error(ortlab.Predictor(twin)(frame), ortlab.Predictor(model)(frame)) < 0.05


def test_a_large_embedding_table_becomes_8_bit(tmp_path):
    text = "g (int64[n, t] ids) => (float[n, t, 64] y) { y = Gather(table, ids) }"
    table, ids = normal(512, 64), np.array([[0, 7, 511]])
    twin = saved(ortlab.load(graph(text, table=table)).quantize(), tmp_path)
    assert twin.ByteSize() < table.nbytes / 3 and error(*run_plain(twin, ids=ids), table[ids]) < 0.03


def test_what_cannot_be_quantized_is_refused():
    with pytest.raises(ortlab.ModelError, match="quantized already"):
        ortlab.load(mlp_graph()).quantize().quantize()
    with pytest.raises(ortlab.ModelError, match="nothing to quantize"):
        ortlab.load(graph("g (float[n, 2] x) => (float[n, 2] y) { y = Mul(x, w) }", w=normal(2))).quantize()
    with pytest.raises(ortlab.DataError, match="shape"):
        ortlab.load(mlp_graph()).quantize(normal(8, 5))


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr("ortlab.api.comparison._TIMED_SECONDS", 0)


@pytest.mark.parametrize("as_loader", [False, True])
def test_the_figures_of_a_comparison(tmp_path, quick, as_loader):
    (x, y), first, other = points(), ortlab.load(mlp_graph()), ortlab.toys.mlp([4, 3])
    other.save(tmp_path / "other.onnx")
    data = [(x[:20], y[:20]), (x[20:], y[20:])] if as_loader else (x, y)
    found = ortlab.compare({"<b>first": first, "other": tmp_path / "other.onnx"}, data)
    answers = [ortlab.Predictor(model)(x).argmax(1) for model in (first, other)]
    assert found["other"] == {
        "loss": pytest.approx(ortlab.Session(other).evaluate((x, y))["loss"]),
        "accuracy": pytest.approx((answers[1] == y).mean()),
        "agreement": pytest.approx((answers[1] == answers[0]).mean()),
        "bytes": (tmp_path / "other.onnx").stat().st_size,
        "milliseconds": found["other"]["milliseconds"],
    }
    assert found["<b>first"]["agreement"] == 1 and found["other"]["milliseconds"] > 0
    assert "<b>" not in found._repr_html_() and list(found.to_frame().index) == ["<b>first", "other"]


def test_an_int8_twin_is_scored_as_classify_answers(quick):
    """It rounds a whole batch by one range, which one large row would ruin for the others."""
    x, model = normal(48, 4), ortlab.load(mlp_graph())
    x[::16] *= 1000
    twin = model.quantize()
    full, small = (
        np.array([int(best["label"]) for (best,) in ortlab.Predictor(each).classify(x)])
        for each in (model, twin)
    )
    found = ortlab.compare({"float": model, "int8": twin}, (x, full))["int8"]
    assert found["accuracy"] == found["agreement"] == pytest.approx((full == small).mean())


def test_an_int8_embedder_ranks_among_as_many_passages_as_its_twin(quick, tmp_path):
    model = ortlab.load(encoder_folder(tmp_path / "model")).add_pooling("mean")
    twin, texts = model.quantize(), list(reviews(32)[0])
    pairs = texts[:16], texts[16:]
    found = ortlab.compare({"float": model, "int8": twin}, pairs)
    assert found["int8"]["loss"] == pytest.approx(found["float"]["loss"], rel=0.1)
    full, small = (ortlab.Predictor(each)(pairs[0]) for each in (model, twin))
    explained = 1 - np.square(small - full).sum() / np.square(full - full.mean(0)).sum()
    assert found["int8"]["agreement"] == pytest.approx(explained, abs=1e-3) and explained < 1


def test_classes_agree_by_name_and_not_by_column(quick):
    (x, y), model = points(), ortlab.load(mlp_graph())
    model.classes = ["a", "b", "c"]
    found = ortlab.compare(
        {"abc": model, "cab": model.copy().replace_head(["c", "a", "b"])}, (x, np.array([*"abc"])[y])
    )
    assert found["cab"]["agreement"] == 1 and found["cab"]["accuracy"] == found["abc"]["accuracy"]


def test_numbers_agree_by_r_squared(quick):
    x, w, text = normal(40, 4), normal(4, 2), "g (float[n, 4] x) => (float[n, 2] y) { y = MatMul(x, w) }"
    found = ortlab.compare({"first": graph(text, w=w), "other": graph(text, w=w + 0.25)}, x)
    assert list(found["other"]) == ["agreement", "bytes", "milliseconds"]
    unexplained = np.square(x @ (w + 0.25) - x @ w).mean() / (x @ w).var(0).mean()
    assert found["other"]["agreement"] == pytest.approx(1 - unexplained, 1e-5)


def test_language_models_agree_token_by_token(tmp_path, quick):
    models = {
        "mat": language_folder(tmp_path / "a"),
        "dog": language_folder(tmp_path / "b", "the cat sat on a dog ."),
    }
    found = ortlab.compare(models, ["the cat sat on a", "the"])
    assert found["dog"]["agreement"] == pytest.approx(5 / 6) and found["dog"]["loss"] > 0


def test_a_table_with_gaps_calibrates():
    x = pd.DataFrame({"age": np.where(np.arange(64) % 3, normal(64), np.nan), "fare": normal(64, seed=1)})
    model = ortlab.from_table((x, normal(64)))
    full, small = (ortlab.Predictor(each)(x) for each in (model, model.quantize(x)))
    assert np.linalg.norm(small - full) < 0.05 * np.linalg.norm(full)


def test_a_calibrated_file_with_a_table_and_a_gemm_opens_in_a_plain_session(tmp_path):
    text = """g (int64[n] ids) => (float[n, 3] y) { e = Gather(table, ids)  y = Gemm<transB=1>(e, w, b) }"""
    source, ids = graph(text, 21, table=normal(1024, 16), w=normal(3, 16), b=normal(3)), np.arange(64)
    ortlab.load(source).quantize(ids).save(tmp_path / "int8.onnx")
    saved, (right,) = onnx.load(tmp_path / "int8.onnx"), run_plain(source, ids=ids)
    (found,) = onnxruntime.InferenceSession(saved.SerializeToString()).run(None, {"ids": ids})
    assert np.linalg.norm(found - right) < 0.05 * np.linalg.norm(right)
    assert [each.data_type for each in saved.graph.initializer if len(each.dims) == 2].count(
        TensorProto.FLOAT
    ) == 0


def test_a_predictor_opens_a_decoded_weight_that_is_transposed_without_perm():
    text = """g (float[n, 16] x) => (float[n, 3] y) {
        w = DequantizeLinear<axis=0>(codes, scales, zeros)  t = Transpose(w)  y = MatMul(x, t) }"""
    codes, scales, x = np.int8(normal(3, 16) * 20), np.float32([1, 2, 3]), normal(4, 16)
    source = graph(text, codes=codes, scales=scales, zeros=np.zeros(3, np.int8))
    np.testing.assert_allclose(ortlab.Predictor(source)(x), x @ codes.T * scales, rtol=1e-4)


@pytest.mark.parametrize("number", range(1, 8))
def test_a_restated_file_may_hold_names_like_those_that_restating_makes_up(number):
    text = f"""g (float[n, 4] x) => (float[n, 4] y) {{
        a = Tanh(x)  b = MatMul(a, w)  c = Sin(b)  d = MatMul(c, "ortlab~{number}")  y = Add(d, a) }}"""
    source, x = graph(text, w=normal(4, 4), **{f"ortlab~{number}": normal(4, 4, seed=1)}), normal(5, 4)
    (right,) = run_plain(source, x=x)
    assert ortlab.Session(ortlab.load(source), "mse").step(x, right + 2) == pytest.approx(4)


@pytest.mark.parametrize("data", [None, normal(32, 16)], ids=["dynamic", "static"])
def test_a_vocabulary_sized_matrix_is_rounded_by_column_and_stays_a_known_layer(data, tmp_path):
    text = "g (float[n, 16] x) => (float[n, 9000] y) { h = MatMul(x, w)  y = MatMul(h, words) }"
    words = normal(16, 9000) * np.geomspace(1, 1000, 9000, dtype=np.float32)
    source, x = graph(text, w=normal(16, 16), words=words), normal(32, 16)
    twin = ortlab.load(source).quantize(data)
    twin.save(tmp_path / "int8.onnx")
    (right,), (found,) = run_plain(source, x=x), run_plain(onnx.load(tmp_path / "int8.onnx"), x=x)
    assert (np.linalg.norm(found - right, axis=0) < 0.06 * np.linalg.norm(right, axis=0)).all()
    assert (tmp_path / "int8.onnx").stat().st_size < 0.4 * words.nbytes
    assert (np.abs(twin.parameters["words"].value - words) <= np.abs(words).max(0) / 125).all()
    assert ortlab.Session(twin.add_lora("words"), "mse").step(x, found + 2) == pytest.approx(4, rel=0.01)
