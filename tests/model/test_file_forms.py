"""The many ways in which a file can hold the same model."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import ortlab
from ortlab.graph import writing
from support import assert_close, graph, mlp, mlp_graph, normal, points, run_plain

X, Y = points(6)


def assert_trains_like_the_plain_one(source, tmp_path, tolerance=1e-6):
    model, plain = ortlab.load(source), ortlab.Session(mlp())
    session = ortlab.Session(model)
    assert_close(session.gradients(X, Y), plain.gradients(X, Y), tolerance)
    session.step(X, Y), plain.step(X, Y)
    model.save(tmp_path / "saved.onnx")
    np.testing.assert_allclose(
        ortlab.Session(ortlab.load(tmp_path / "saved.onnx")).predict(X), plain.predict(X), atol=tolerance * 10
    )
    return onnx.load(tmp_path / "saved.onnx")


@pytest.mark.parametrize("opset", range(7, onnx.defs.onnx_opset_version() + 1))
def test_every_opset(opset, tmp_path):
    source = mlp_graph(opset)
    source.ir_version = onnx.IR_VERSION if opset > 9 else 4
    saved = assert_trains_like_the_plain_one(source, tmp_path)
    assert (saved.opset_import, saved.ir_version, saved.graph.node) == (
        source.opset_import,
        source.ir_version,
        source.graph.node,
    )


def test_initializers_listed_as_inputs(tmp_path):
    source = mlp_graph(8)
    source.ir_version = 3
    source.graph.input.extend(
        helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in source.graph.initializer
    )
    assert len(assert_trains_like_the_plain_one(source, tmp_path).graph.input) == 5


def test_weights_in_constant_nodes_and_nodes_out_of_order(tmp_path):
    source = mlp_graph()
    source.graph.node.extend(
        helper.make_node("Constant", [], [t.name], value=t) for t in source.graph.initializer
    )
    del source.graph.initializer[:]
    assert not assert_trains_like_the_plain_one(source, tmp_path).graph.initializer


def test_stale_declared_shapes(tmp_path):
    source = mlp_graph()
    source.graph.value_info.append(helper.make_tensor_value_info("h", TensorProto.FLOAT, [1, 99, 2]))
    source.graph.output[0].CopyFrom(helper.make_tensor_value_info("logits", TensorProto.FLOAT, [1, 1000]))
    assert_trains_like_the_plain_one(source, tmp_path)


def test_local_functions_with_default_and_passed_attributes(tmp_path):
    text = """g (float[batch, 4] x) => (float[batch, 3] logits) {
        h = local.Layer<slope=0.0>(x, w1, b1)
        logits = local.Layer(h, w2, b2)
    }
    <domain: "local", opset_import: ["": 20]>
    Layer <slope: float = 1.0> (x, w, b) => (y) {
        a = Gemm<transB=1>(x, w, b)  y = LeakyRelu<alpha: float = @slope>(a)
    }"""
    source = graph(text)
    source.graph.initializer.extend(mlp_graph().graph.initializer)
    assert len(assert_trains_like_the_plain_one(source, tmp_path).functions) == 1


def test_external_data_in_and_out(tmp_path, monkeypatch):
    onnx.save(
        mlp_graph(), tmp_path / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0
    )
    monkeypatch.setattr(writing, "EXTERNAL_ABOVE", 0)
    monkeypatch.setattr(writing, "_SMALL", 8)
    assert_trains_like_the_plain_one(tmp_path / "m.onnx", tmp_path)
    assert len(list(tmp_path.glob("saved.onnx.*.data"))) == 1


@pytest.mark.parametrize(
    ("kind", "tolerance"),
    [(TensorProto.DOUBLE, 1e-6), (TensorProto.FLOAT16, 2e-3), (TensorProto.BFLOAT16, 2e-2)],
)
def test_other_float_types_train_in_float32_and_save_in_their_own(kind, tolerance, tmp_path):
    source, dtype = mlp_graph(), helper.tensor_dtype_to_np_dtype(kind)
    for tensor in source.graph.initializer:
        tensor.CopyFrom(
            numpy_helper.from_array(
                (numpy_helper.to_array(tensor).astype(np.float64) + 1e-12).astype(dtype), tensor.name
            )
        )
    for port in (*source.graph.input, *source.graph.output):
        port.type.tensor_type.elem_type = kind
    model = ortlab.load(source).freeze("w1")
    session = ortlab.Session(model, optimizer=ortlab.optim.SGD(0.1))
    assert_close(session.gradients(X, Y), ortlab.Session(mlp().freeze("w1")).gradients(X, Y), tolerance)
    session.step(X, Y)
    assert session.predict(X).dtype == dtype
    model.save(tmp_path / "saved.onnx")
    saved = onnx.load(tmp_path / "saved.onnx").graph.initializer
    assert {tensor.data_type for tensor in saved} == {kind}
    assert saved[0] == source.graph.initializer[0] and saved[2] != source.graph.initializer[2]


def test_a_weight_that_outgrew_float16_is_not_saved_as_infinity(tmp_path):
    model = ortlab.load(
        graph("g (float16[n, 2] x) => (float16[n, 2] y) { y = MatMul(x, w) }", w=np.eye(2, dtype=np.float16))
    )
    model.parameters["w"].value = np.full((2, 2), 1e6)
    with pytest.raises(ortlab.ModelError, match="float16"):
        model.save(tmp_path / "saved.onnx")


def fixed(body, batch=4, **constants):
    return graph(
        f"g (float[{batch}, 4] x) => (float[{batch}, 3] y) {{ {body}  y = MatMul(h, w) }}",
        w=normal(4, 3),
        **constants,
    )


@pytest.mark.parametrize("shape", [[1, 4], [1, -1], [-1, 4]])
def test_a_fixed_batch_is_freed_where_the_graph_allows(shape, tmp_path):
    source = fixed("h = Reshape(x, shape)", 1, shape=np.array(shape))
    session = ortlab.Session(ortlab.load(source))
    assert len(session.fit(points(50), batch_size=16).loss) == 4
    session.model.save(tmp_path / "saved.onnx")
    np.testing.assert_allclose(
        session.predict(X)[2:3], run_plain(tmp_path / "saved.onnx", x=X[2:3])[0], atol=1e-6
    )
    assert onnx.load(tmp_path / "saved.onnx").graph.input == source.graph.input


def test_otherwise_it_trains_at_its_own_size_and_says_so():
    source = fixed("h = Mul(x, mask)", mask=np.ones((4, 4), np.float32))
    session, free = ortlab.Session(ortlab.load(source)), ortlab.Session(ortlab.load(fixed("h = Identity(x)")))
    data = points(10)
    np.testing.assert_allclose(session.predict(data[0]), free.predict(data[0]), atol=1e-6)
    assert session.evaluate(data) == pytest.approx(free.evaluate(data))
    with pytest.warns(UserWarning, match="exported with, 4. Each epoch leaves out its last short batch of 2"):
        assert len(session.fit(data).loss) == 2
    with pytest.raises(ortlab.DataError, match="only at the batch size"):
        session.step(X, Y)


def test_a_graph_that_would_mix_samples_at_another_batch_size_is_not_freed():
    session = ortlab.Session(ortlab.load(fixed("h = Softmax<axis=0>(x)", 1)))
    np.testing.assert_allclose(session.predict(X), np.ones((6, 4)) @ normal(4, 3), atol=1e-6)
