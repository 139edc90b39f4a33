"""Forms that other exporters and newer opsets write. Every way of running one file must give one answer."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from onnx.reference import ReferenceEvaluator

import ortlab
from interrupting import interrupted
from ortlab.autodiff.builder import Builder
from support import assert_close, graph, normal, run_plain

TF_RNN = """g (float[n, t, 3] x) => (float[n, 4] y) {
    steps = Transpose<perm=[1, 0, 2]>(x)  sizes = Shape(steps)  narrow = Cast<to=6>(sizes)
    length = Gather(narrow, zero)  trips = Cast<to=7>(length)  go = Less(start, length)
    rows = Slice(sizes, ones, twos)  form = Concat<axis=0>(rows, width)  first = ConstantOfShape(form)
    last, y, all = Loop(trips, go, start, first) <
        body = b (int64 i, bool c, int32 time, float[] h) => (bool more, int32 next, float[] new,
                                                             float[] out) {
            row = Gather(steps, time)  a = MatMul(row, w)  r = MatMul(h, u)  s = Add(a, r)  new = Tanh(s)
            out = Identity(new)  next = Add(time, one)  more = Less(next, length) }>
}"""


@pytest.mark.parametrize("length", [1, 6])
def test_tf2onnx_rnn_over_a_free_length(length):
    numbers = {"zero": np.array(0), "start": np.int32(0), "one": np.int32(1)}
    vectors = {"ones": np.array([1]), "twos": np.array([2]), "width": np.array([4])}
    model = ortlab.load(graph(TF_RNN, w=normal(3, 4), u=normal(4, 4) / 2, **numbers, **vectors))
    p = {name: torch.tensor(model.parameters[name].value, requires_grad=True) for name in "wu"}
    x, h = normal(5, length, 3), torch.zeros(5, 4)
    for row in torch.tensor(x).unbind(1):
        h = torch.tanh(row @ p["w"] + h @ p["u"])
    F.mse_loss(h, torch.ones(5, 4)).backward()
    found = ortlab.Session(model, "mse").gradients(x, np.ones((5, 4)))
    assert_close(found, {name: each.grad.numpy() for name, each in p.items()}, 1e-5)
    assert model.core.runnable().apart


def test_a_loop_that_takes_no_trip_passes_its_state_on():
    text = """g (float[n, 3] x, int64 trips) => (float[n, 3] y) { h = MatMul(x, w)
        y = Loop(trips, "", h) <body = b (int64 i, bool c, float[] a) => (bool d, float[] o) {
            d = Identity(c)  o = Sin(a) }> }"""
    session, x = ortlab.Session(ortlab.load(graph(text, w=normal(3, 3))), "mse"), normal(2, 3)
    np.testing.assert_allclose(session.gradients((x, 0), 0 * x)["w"], x.T @ x @ normal(3, 3) / 3, atol=1e-5)


def nested_loops(depth, trips):
    def loop(level):
        inner = f"o{level} = Tanh(h{level})" if level == 1 else loop(level - 1)
        return f"""o{level + 1} = Loop(trips, "", h{level + 1}) <body = b (int64 i{level}, bool c{level},
            float[] h{level}) => (bool d{level}, float[] o{level}) {{
            d{level} = Identity(c{level})  {inner} }}>"""

    text = f"g (float[n, 3] x) => (float[] o{depth + 1}) {{ h{depth + 1} = MatMul(x, w)  {loop(depth)} }}"
    return graph(text, w=normal(3, 3), trips=np.array(trips))


def test_nested_loops_are_not_unrolled_without_end(monkeypatch):
    monkeypatch.setattr("ortlab.graph.walking.MAX_GROWTH", 5000)
    assert ortlab.load(nested_loops(3, 256)).trainable == ["w"]
    with pytest.warns(UserWarning, match=r"grows past [\d,]+ nodes"):
        assert ortlab.load(nested_loops(16, 2)).trainable == []


def test_an_if_on_a_rank():
    text = """g (float[n, 3, t] x) => (float[1, n, 4] y) {
        c = Conv(x, w)  s = Shape(c)  length = Gather(s, last)  single = Equal(length, one)
        q = If(single) <then_branch = a () => (float[] p) { p = Squeeze(c, last) },
                        else_branch = b () => (float[] r) { r = Identity(c) }>
        t = Unsqueeze(q, zero)  steps, y = LSTM<hidden_size=4>(t, wi, wh)
    }"""
    numbers = {"last": np.array([-1]), "one": np.array([1]), "zero": np.array([0])}
    model = ortlab.load(graph(text, w=normal(4, 3, 2), wi=normal(1, 16, 4), wh=normal(1, 16, 4), **numbers))
    assert len(model.trainable) == 3 and model.core.runnable().output_axes == {"y": 1}
    assert ortlab.Session(model, "mse").check_gradients(normal(3, 3, 2), normal(1, 3, 4)).ok


def assert_one_answer(text, x, expected, tmp_path, opset=20, **tensors):
    """`text` makes y from h, which is x."""
    head = f"g (float[{', '.join('abcd'[: x.ndim])}] x) => (float[] y) {{ h = Mul(x, weight)"
    source = graph(f"{head}  {text}", opset, weight=np.ones(1, np.float32), **tensors)
    session = ortlab.Session(ortlab.load(source), "mse")
    session.model.save(tmp_path / "saved.onnx")
    runs = [ortlab.Predictor(each) for each in (source, session.model, tmp_path / "saved.onnx")]
    for run in (*runs, session.predict):
        np.testing.assert_allclose(run(x), expected, atol=1e-5)
    assert "WRONG" not in repr(session.check_gradients(x, expected + 1))
    assert session.step(x, expected) < 1e-9


@pytest.mark.parametrize("pad", [0, 1])
@pytest.mark.parametrize("counted", [0, 1])
def test_an_overhanging_average_is_torchs(pad, counted, tmp_path):
    x, form = (
        normal(2, 1, 6, 7),
        f"kernel_shape=[3, 3], strides=[2, 2], pads={[pad] * 4}, count_include_pad={counted}",
    )
    expected = F.avg_pool2d(torch.tensor(x), 3, 2, pad, ceil_mode=True, count_include_pad=bool(counted))
    assert_one_answer(f"y = AveragePool<ceil_mode=1, {form}>(h) }}", x, expected.numpy(), tmp_path)


@pytest.mark.parametrize(("op", "pool"), [("AveragePool", F.avg_pool2d), ("MaxPool", F.max_pool2d)])
def test_zeros_that_a_pad_adds_count_in_a_pool(op, pool, tmp_path):
    x, text = (
        normal(2, 1, 4, 4) - 3,
        f"p = Pad(h, pads)  y = {op}<kernel_shape=[3, 3], pads=[0, 0, 0, 0]>(p) }}",
    )
    expected = pool(F.pad(torch.tensor(x), [1] * 4), 3, 1).numpy()
    assert_one_answer(text, x, expected, tmp_path, 13, pads=np.array([0, 0, 1, 1] * 2))


@pytest.mark.parametrize(
    ("op", "function"),
    [("L1", np.abs), ("L2", np.abs), ("SumSquare", np.square), ("LogSum", np.log), ("LogSumExp", np.asarray)],
)
def test_a_reduction_over_no_axes_keeps_its_other_steps(op, function, tmp_path):
    x = np.abs(normal(2, 3)) if op == "LogSum" else normal(2, 3)
    assert_one_answer(f"y = Reduce{op}<noop_with_empty_axes=1>(h) }}", x, function(x), tmp_path)


def test_a_form_that_a_function_is_passed(tmp_path):
    text = """y = local.Pool<up=1>(h) }  <domain: "local", opset_import: ["": 20]> Pool <up> (x) => (y) {
        y = AveragePool<kernel_shape=[3], strides=[2], count_include_pad=1, ceil_mode: int = @up>(x) }"""
    x = normal(2, 1, 6)
    assert_one_answer(text, x, F.avg_pool1d(torch.tensor(x), 3, 2, ceil_mode=True).numpy(), tmp_path)


@pytest.mark.parametrize(
    ("text", "tensors"),
    [
        ("w = HammingWindow(n)  y = Mul(h, w)", {"n": np.array(8)}),
        ("w = HammingWindow<periodic=0, alpha=0.6, beta=0.3>(n)  y = Mul(h, w)", {"n": np.array(8)}),
        ("y = MeanVarianceNormalization<axes=[-1], epsilon=0.1>(h)", {}),
        ("y = Gemm<beta=0.0>(h, b, c)", {"b": normal(8, 2), "c": np.float32([np.nan, 1])}),
        *(
            (
                f's = BitShift<direction="{side}">(a, b)  f = Cast<to=1>(s)  y = Add(h, f)',
                {"a": np.int8([-128, -7, -7, 5, 5, 100, -1, 3]), "b": np.int8([1, 2, 9, 1, 8, 1, -1, 0])},
            )
            for side in ("LEFT", "RIGHT")
        ),
    ],
)
def test_what_changed_after_the_runtimes_opset(text, tensors, tmp_path):
    x = normal(2, 8)
    (expected,) = ReferenceEvaluator(graph(f"g (float[] h) => (float[] y) {{ {text} }}", 29, **tensors)).run(
        None, {"h": x}
    )
    assert_one_answer(f"{text} }}", x, expected, tmp_path, 29, **tensors)


def test_deformable_convolution_with_groups():
    text = """g (float[n, 4, 5, 6] x) => (float[] y) {
        o = Conv<strides=[2, 1], pads=[1, 0, 1, 0]>(x, shifts)
        m = Conv<strides=[2, 1], pads=[1, 0, 1, 0]>(x, masks)
        y = DeformConv<group=2, offset_group=2, strides=[2, 1], pads=[1, 0, 1, 0]>(x, w, o, b, m)
    }"""
    tensors = {
        "shifts": normal(24, 4, 3, 2) / 4,
        "masks": normal(12, 4, 3, 2) / 4,
        "w": normal(6, 2, 3, 2),
        "b": normal(6),
    }
    source, x = graph(text, **tensors), normal(2, 4, 5, 6)
    session = ortlab.Session(ortlab.load(source), "mse")
    (expected,) = ReferenceEvaluator(source).run(None, {"x": x})
    np.testing.assert_allclose(session.predict(x), expected, atol=1e-4)
    assert len(session.model.trainable) == 4 and session.check_gradients(x, expected + 1).ok


def test_a_batch_norms_saved_statistics_as_outputs():
    text = """g (float[n, 2] x) => (float[] y, float[] mean, float[] spread) {
        y, m2, v2, mean, spread = BatchNormalization(x, s, b, m, v) }"""
    source = graph(text, 12, s=normal(2), b=normal(2) + 1, m=normal(2) + 2, v=normal(2) ** 2)
    x = normal(5, 2)
    y, mean, spread = run_plain(source, x=x)
    session = ortlab.Session(ortlab.load(source), dict.fromkeys(["y", "mean", "spread"], "mse"))
    assert session.step(x, {"y": y, "mean": mean, "spread": spread}) < 1e-9


def test_an_unused_import_of_an_old_opset():
    source = graph(
        "g (float[n, 2] x) => (float[n, 1] y) { y = ai.onnx.ml.LinearRegressor<coefficients=[1.0, 2.0]>(x) }",
        1,
    )
    source.opset_import.add(domain="ai.onnx.ml", version=1)
    np.testing.assert_allclose(ortlab.Predictor(source)([[3, 4]]), [[11]])
    assert ortlab.Predictor(ortlab.load(source).replace_head(3))([[3, 4]]).shape == (1, 3)


@pytest.mark.slow
def test_a_swin_transformer_is_exported_with_fixed_image_sizes():
    from transformers import SwinConfig, SwinModel

    sizes = {
        "image_size": 8,
        "patch_size": 2,
        "embed_dim": 8,
        "depths": [1],
        "num_heads": [2],
        "window_size": 4,
    }
    module, x = SwinModel(SwinConfig(**sizes)).eval(), torch.tensor(normal(3, 3, 8, 8))
    with pytest.warns(UserWarning, match=r"fixed, to 'pixel_values' \[batch, 3, 8, 8\]"):
        model = ortlab.from_torch(module, x[:2])
    F.mse_loss(module(x).pooler_output, torch.ones(3, 8)).backward()
    found = ortlab.Session(model, {"pooler_output": "mse"}).gradients(x, np.ones((3, 8)))
    assert_close(found, {name: each.grad.numpy() for name, each in module.named_parameters()}, 1e-4)


def test_an_interrupt_in_shape_arithmetic_leaves_numpys_error_handling_alone():
    before = np.geterr()
    for moment in itertools.count():
        g = Builder()
        was_reached = interrupted(lambda g=g: g.as_float(g.Add(2, 3)), moment)
        assert np.geterr() == before
        if not was_reached:
            break
