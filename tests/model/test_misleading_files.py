"""Files that say what the runtime cannot do, or what is not so; and saves that leave data files."""

import dataclasses

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import ortlab
from ortlab.autodiff import rules
from ortlab.graph import writing
from support import graph, normal, run_plain


def scatter_mean(op, dtype):
    kind = onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))).lower()
    text = f'g ({kind}[4] x, {kind}[5] u) => ({kind}[4] y) {{ y = {op}<reduction="mean">(x, i, u) }}'
    return graph(text, 29, i=np.array([0, 0, -2, 0, 1]).reshape((5, 1) if op == "ScatterND" else 5))


@pytest.mark.parametrize("op", ["ScatterElements", "ScatterND"])
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "int64"])
def test_a_mean_of_integers_is_rounded_down_and_does_not_overflow(op, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    feeds = {"x": np.array([high, 4, low, 7], dtype), "u": np.array([high, high, low + 1, 1, low + 3], dtype)}
    (right,) = ReferenceEvaluator(scatter_mean(op, dtype)).run(None, feeds)
    np.testing.assert_array_equal(ortlab.Predictor(scatter_mean(op, dtype), threads=1)(feeds), right)


def test_a_value_that_the_runtimes_opset_lacks_is_refused_where_nothing_rewrites_it():
    with pytest.raises(ortlab.ModelError, match="no reduction='mean'"):
        ortlab.Predictor(scatter_mean("ScatterElements", bool))({"x": [True] * 4, "u": [False] * 5})


def reshaping(shape, rest="y = MatMul(f, w)"):
    text = f"g (float[n, 3, 5, 5] x) => (float[n, 5] y) {{ c = Conv(x, k)  f = Reshape(c, shape)  {rest} }}"
    return graph(text, k=normal(4, 3, 3, 3), w=normal(36, 5), shape=np.array(shape))


@pytest.mark.parametrize("shape", [[1, 36], [1, -1], [2, 36]])
def test_a_batch_that_is_declared_free_but_reshaped_to_one_size_is_freed(shape):
    x, y = normal(6, 3, 5, 5), np.arange(6) % 5
    sessions = [ortlab.Session(ortlab.load(reshaping(each)), threads=1) for each in (shape, [-1, 36])]
    ours, right = (list(each.fit((x, y), batch_size=4, progress=False).loss) for each in sessions)
    assert ours == pytest.approx(right)


def test_a_reshape_that_joins_the_samples_on_purpose_stays():
    source = reshaping([1, -1], "y = Softmax(f)")
    x = normal(3, 3, 5, 5)
    np.testing.assert_allclose(
        ortlab.Session(ortlab.load(source), "mse").predict(x), run_plain(source, x=x)[0]
    )


@pytest.mark.parametrize("call", ["step", "evaluate"])
def test_a_session_refuses_a_rewrite_that_differs_from_its_kernel(call, monkeypatch):
    text = 'g (float[n, 4] x) => (float[n, 4] y) { h = MatMul(x, w)  ["act"] y = com.microsoft.QuickGelu(h) }'
    wrong = dataclasses.replace(rules.LOWERINGS["com.microsoft::QuickGelu"], function=lambda g, x: g.Gelu(x))
    monkeypatch.setitem(rules.LOWERINGS, "com.microsoft::QuickGelu", wrong)
    session, x = ortlab.Session(ortlab.load(graph(text, w=normal(4, 4))), "mse", threads=1), normal(8, 4)
    for _ in range(2):
        with pytest.raises(ortlab.ModelError, match=r"'act' \(QuickGelu\)"):
            session.step(x, x) if call == "step" else session.evaluate((x, x))


def test_a_save_removes_the_data_file_of_the_last_one_and_no_other(tmp_path, monkeypatch):
    model, path = ortlab.toys.mlp([40, 40]), tmp_path / "model.onnx"
    (tmp_path / "model.onnx.data").write_bytes(b"another program's")

    def saved_data_files():
        model.parameters["head.weight"].value += 1
        model.save(path)
        assert np.array_equal(*(each.parameters["head.weight"].value for each in (model, ortlab.load(path))))
        return {each.name for each in tmp_path.glob("*.data")}

    with monkeypatch.context() as patch:
        patch.setattr(writing, "EXTERNAL_ABOVE", 100)
        first, second = saved_data_files(), saved_data_files()
        assert len(second) == 2 and first & second == {"model.onnx.data"}
        model.save(path)  # The same weights have the same file.
        path.rename(tmp_path / "best.onnx")
        assert saved_data_files() > second
    assert saved_data_files() == second
    ortlab.load(tmp_path / "best.onnx").parameters["head.weight"].value  # noqa: B018
