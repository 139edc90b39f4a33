import numpy as np
import onnx
import pytest
import torch

import ortlab
from support import assert_close, assert_same, graph, mlp, mlp_graph, normal, points, run_plain, weights

# Each body, and the same in torch with the adapted weight.
FORMS = {
    "y = MatMul(x, w)": lambda x, w: x @ w,
    "t = Transpose(w)  y = MatMul(x, t)": lambda x, w: x @ w.T,
    "y = MatMul(w, x)": lambda x, w: w @ x,
    "y = Gemm<alpha=0.5, beta=2.0>(x, w, x)": lambda x, w: 0.5 * x @ w + 2 * x,
    "y = Gemm<transA=1, transB=1>(x, w)": lambda x, w: x.T @ w.T,
    "t = Transpose(w)  y = Gemm<transB=1>(x, t)": lambda x, w: x @ w,
    "h = MatMul(x, w)  t = Tanh(h)  y = Gemm<transB=1>(t, w, w)": lambda x, w: (x @ w).tanh() @ w.T + w,
    """s = ReduceSum<keepdims=0>(x)  c = Equal(s, s)
       y = If(c) <then_branch = a () => (float[4, 4] p) { p = MatMul(x, w) },
                  else_branch = b () => (float[4, 4] q) { q = Neg(x) }>""": lambda x, w: x @ w,
}


@pytest.mark.parametrize("base_learns", [False, True])
@pytest.mark.parametrize("body", FORMS, ids=range(len(FORMS)))
def test_gradients_are_torchs_and_saving_merges(body, base_learns, tmp_path):
    source = graph(f"g (float[4, 4] x) => (float[4, 4] y) {{ {body} }}", w=normal(4, 4, seed=1))
    model, x, target = ortlab.load(source).add_lora("w", rank=2), normal(4, 4, seed=2), normal(4, 4, seed=3)
    session = ortlab.Session(model, "mse")
    np.testing.assert_array_equal(session.predict(x), run_plain(source, x=x)[0])
    assert model.trainable == ["w.lora_A", "w.lora_B"]
    model.parameters["w.lora_B"].value = normal(*model.parameters["w.lora_B"].shape)
    if base_learns:
        model.unfreeze("w")
    p = {name: torch.tensor(value, requires_grad=True) for name, value in weights(model).items()}
    a, b = p["w.lora_A"], p["w.lora_B"]
    y = FORMS[body](torch.from_numpy(x), p["w"] + (a @ b if a.shape == (4, 2) else b @ a))
    torch.nn.functional.mse_loss(y, torch.from_numpy(target)).backward()
    assert_close(session.gradients(x, target), {name: p[name].grad for name in model.trainable}, 1e-5)

    model.save(tmp_path / "m.onnx")
    merged = onnx.load(tmp_path / "m.onnx").graph
    assert list(merged.node) == list(source.graph.node) and [t.name for t in merged.initializer] == ["w"]
    np.testing.assert_allclose(run_plain(tmp_path / "m.onnx", x=x)[0], y.detach(), atol=1e-5)


def test_tied_copies_stay_tied(tmp_path):
    text = "g (int64[n] i) => (float[n, 9] y) { e = Gather(table, i)  y = MatMul(e, out) }"
    model = ortlab.load(graph(text, table=normal(9, 6), out=normal(9, 6).T)).add_lora("out")
    session, ids = ortlab.Session(model), np.arange(9)
    session.fit((ids, ids[::-1]), epochs=3)
    assert session.check_gradients(ids, ids).ok
    model.save(tmp_path / "m.onnx")
    np.testing.assert_allclose(run_plain(tmp_path / "m.onnx", i=ids)[0], session.predict(ids), atol=1e-5)
    assert list(ortlab.load(tmp_path / "m.onnx").parameters) == ["table"]


def test_a_new_head_and_earlier_adapters_go_on_learning():
    model = mlp().replace_head(4).add_lora()
    assert model.trainable == ["w1.lora_A", "w1.lora_B", "head.weight", "head.bias"]
    assert len(mlp().add_lora("w1").add_lora("w2").trainable) == 4
    with pytest.warns(UserWarning, match="'w2' went with the old head"):
        model = mlp().add_lora().replace_head(4)
    assert list(model.parameters) == [
        "w1",
        "w1.lora_A",
        "w1.lora_B",
        "b1",
        "head.weight",
        "head.bias",
    ]


def test_adapters_survive_a_session_file_and_artifacts(tmp_path):
    session = ortlab.Session(mlp().add_lora(rank=2), optimizer=ortlab.optim.AdamW(0.05))
    session.fit(points(), epochs=3)
    (
        session.save(tmp_path / "s"),
        session.export_artifacts(tmp_path / "a"),
        session.model.save(tmp_path / "m.onnx"),
    )
    for twin in (ortlab.Session.load(tmp_path / "s"), ortlab.Session.from_artifacts(tmp_path / "a")):
        assert_same(weights(twin.model), weights(session.model))
        twin.model.save(tmp_path / "twin.onnx")
        assert (tmp_path / "twin.onnx").read_bytes() == (tmp_path / "m.onnx").read_bytes()
    assert onnx.load(tmp_path / "m.onnx").graph.node == mlp_graph().graph.node


def test_frozen_weights_hold_no_gradient_and_no_moments():
    session = ortlab.Session(mlp())
    session.step(*points())
    session.model.add_lora("w2")
    session.step(*points())
    trainer = session.core
    assert (
        list(trainer.state.optimizer.slots)
        == list(trainer._updating.ready[0].gradients)
        == ["w2.lora_A", "w2.lora_B"]
    )


@pytest.mark.parametrize(
    ("patterns", "rank", "cause"),
    [
        (["w1", "b1"], 8, "no MatMul or Gemm"),
        (["v*"], 8, "matches no weight"),
        (["w2"], 8, "already"),
        (["w1"], 0, "rank"),
    ],
)
def test_refusals_change_nothing(patterns, rank, cause):
    model = mlp().add_lora("w2")
    with pytest.raises(ortlab.UsageError, match=cause):
        model.add_lora(*patterns, rank=rank)
    assert model.trainable == ["w2.lora_A", "w2.lora_B"] and len(model.parameters) == 6
