"""The forms that are chosen for speed, at the sizes that choose them. The oracle is torch."""

import itertools
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

import ortlab
from ortlab.base import arrays, packing
from support import assert_close, detached, graph, normal, run_plain, weights


def agree(body, function, shape, free=True, opset=20, constants=None, **tensors):
    """`in.bias` is added to the input, so that its gradient is the input's."""
    dims = ", ".join(f"d{at}" if free and at != 1 else str(size) for at, size in enumerate(shape))
    x, tensors = normal(*shape), {"bias": np.zeros(shape, np.float32), **tensors}
    added = "z = Reshape(bias, s)  x = Add(in, z)"
    source = graph(
        f"g (float[{dims}] in) => (float y) {{ s = Shape(in)  {added}  {body} }}",
        opset,
        **tensors,
        **constants or {},
    )
    source.graph.output[0].type.tensor_type.ClearField("shape")
    p = {name: torch.tensor(value, requires_grad=True) for name, value in tensors.items()}
    y = function(torch.from_numpy(x) + p["bias"], *list(p.values())[1:])
    target = normal(*y.shape, seed=5)
    functional.mse_loss(y, torch.from_numpy(target)).backward()
    ours = ortlab.Session(ortlab.load(source).freeze().unfreeze(*tensors), "mse").gradients(x, target)
    for name, each in p.items():
        np.testing.assert_allclose(
            ours[name], each.grad, atol=2e-5 * float(each.grad.abs().max()), err_msg=name
        )


pairs = lambda low, high: st.tuples(st.integers(low, high), st.integers(low, high))  # noqa: E731


@settings(max_examples=40)
@given(
    pairs(1, 3),
    pairs(1, 3),
    pairs(1, 2),
    pairs(0, 2),
    pairs(0, 2),
    pairs(5, 12),
    st.booleans(),
    st.integers(1, 3),
)
def test_a_wide_convolution(kernel, strides, dilations, before, after, size, free, batch):
    def conv(x, w, b):
        return functional.conv2d(
            functional.pad(x, (before[1], after[1], before[0], after[0])), w, b, strides, 0, dilations
        )

    form = f"strides={list(strides)}, dilations={list(dilations)}, pads={[*before, *after]}"
    agree(
        f"y = Conv<{form}>(x, w, b)", conv, (batch, 3, *size), free, w=normal(128, 3, *kernel), b=normal(128)
    )


@settings(max_examples=30)
@given(pairs(2, 3), st.sampled_from([None, (1, 2)]), pairs(0, 1), pairs(4, 9), st.booleans(), st.booleans())
def test_max_pooling_after_a_relu(kernel, strides, pads, size, ceil, free):
    strides = strides or kernel
    form = (
        f"kernel_shape={list(kernel)}, strides={list(strides)}, pads={[*pads, *pads]}, ceil_mode={int(ceil)}"
    )

    def pool(x):
        return functional.max_pool2d(x.relu(), kernel, strides, pads, ceil_mode=ceil)

    agree(f"r = Relu(x)  y = MaxPool<{form}>(r)", pool, (2, 3, *size), free)


@pytest.mark.parametrize("stride", [1, 2])
def test_a_fully_masked_window_keeps_its_gradient_to_itself(stride):
    mask = np.zeros((2, 3, 6), np.float32)
    mask[:, 1:, :2], mask[1, :, 2:4] = -np.inf, -np.inf

    def pool(x):
        return functional.max_pool1d(x + torch.from_numpy(mask), 2, stride).sigmoid()

    body = f"m = Add(x, mask)  p = MaxPool<kernel_shape=[2], strides=[{stride}]>(m)  y = Sigmoid(p)"
    agree(body, pool, mask.shape, constants={"mask": mask})


@pytest.mark.parametrize("free", [True, False])
def test_large_and_transposed_linear_layers(free):
    tensors = {"w": normal(400, 384) / 20, "b": normal(400)}
    agree("y = Gemm<transB=1>(x, w, b)", functional.linear, (5, 384), free, **tensors)
    agree(
        "t = Transpose(w)  m = MatMul(x, t)  y = Add(m, b)", functional.linear, (2, 3, 384), free, **tensors
    )


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.integers(0, 2), st.integers(-3, 2)), max_size=5), st.integers(-1, 2), st.booleans()
)
def test_layers_of_a_tensor_that_are_read_one_by_one(extra, whole_axis, free):
    reads = extra + ([(whole_axis, at) for at in (2, 0, 1)] if whole_axis >= 0 else [(0, 0), (1, 1), (2, 2)])
    body = " ".join(
        f"i{n} = Constant<value_int={at}>() c{n} = Constant<value_float={n + 1}.0>() "
        f"g{n} = Gather<axis={axis}>(x, i{n}) t{n} = Mul(g{n}, c{n})"
        for n, (axis, at) in enumerate(reads)
    )
    agree(
        f"{body} y = Sum({', '.join(f't{n}' for n in range(len(reads)))})",
        lambda x: sum(x.select(axis, at) * (n + 1) for n, (axis, at) in enumerate(reads)),
        (3, 3, 3),
        free,
    )


def test_gelu_written_out():
    body = "d = Div(x, root)  e = Erf(d)  a = Add(e, one)  m = Mul(x, a)  y = Mul(m, half)"
    for root in (2**0.5, 1.5):
        constants = {name: np.float32(value) for name, value in {"root": root, "one": 1, "half": 0.5}.items()}
        agree(body, lambda x, root=root: x * ((x / root).erf() + 1) / 2, (4, 5), constants=constants)


@pytest.mark.training_wheel
def test_a_wide_convolution_runs_in_stock_artifacts(tmp_path):
    from onnxruntime.training import api

    body = "c = Conv(x, k)  p = GlobalAveragePool(c)  y = Flatten(p)"
    text = f"g (float[n, 2, h, w] x) => (float[n, 128] y) {{ {body} }}"
    session = ortlab.Session(ortlab.load(graph(text, k=normal(128, 2, 3, 3))))
    session.export_artifacts(tmp_path)
    module = api.Module(
        tmp_path / "training_model.onnx", api.CheckpointState.load_checkpoint(tmp_path / "checkpoint")
    )
    for size in (4, 12):
        x, y = normal(3, 2, size, size), np.arange(3)
        module.lazy_reset_grad()
        module(x, y)
        np.testing.assert_allclose(
            module._state.parameters["k"].grad, session.gradients(x, y)["k"], atol=1e-6
        )


def test_an_update_in_pieces_and_threads_is_torchs():
    text = (
        "g (float[n, 1100] x) => (float[n, 1000] y) { m = MatMul(x, w)  s = Mul(m, gamma)  y = Add(s, beta) }"
    )
    model = ortlab.load(graph(text, w=normal(1100, 1000) / 30, gamma=normal(1000), beta=normal(1000, seed=1)))
    session = ortlab.Session(model, optimizer=ortlab.optim.Adam(weight_decay=0.1), threads=2)
    p = {name: torch.tensor(value, requires_grad=True) for name, value in weights(model).items()}
    optimizer, x, y = torch.optim.Adam(p.values(), weight_decay=0.1), normal(4, 1100), np.arange(4)
    for _ in range(3):
        for name, gradient in session.gradients(x, y).items():
            p[name].grad = torch.from_numpy(gradient)
        optimizer.step(), session.step(x, y)
    assert all(session.core._updating.ready[0].updater.shares[at] for at in (0, 1))
    assert_close(weights(model), detached(p), 2e-5)


@given(
    st.lists(st.tuples(st.sampled_from([0, 1, 5, 16, 8192, 8193, 70000]), st.booleans()), max_size=12),
    st.booleans(),
    st.integers(1, 5),
)
def test_pieces_cover_each_chosen_number_once(sizes, cut, threads):
    everything = packing.packed([np.zeros(size, np.float32) for size, _ in sizes])
    chosen = [array for array, (_, taken) in zip(everything, sizes, strict=True) if taken]
    added = packing.packed([normal(array.size) for array in chosen])
    shares = packing.shares(packing.pieces(zip(chosen, added, strict=True), cut), threads)
    assert 1 <= len(shares) <= threads
    for piece, other in itertools.chain(*shares):
        piece += other
    for array, (size, taken) in zip(everything, sizes, strict=True):
        np.testing.assert_array_equal(array, normal(size) * taken)


@given(
    st.sampled_from([1, 4096, 4097, 8192, 20_000]), st.floats(0, 1), st.sampled_from([np.nan, np.inf, 1e30])
)
def test_a_sum_of_squares_misses_no_number(size, place, bad):
    array = normal(size, seed=1)
    assert arrays.sum_of_squares(array) == pytest.approx(np.square(array, dtype=float).sum(), rel=1e-6)
    array[int(place * (size - 1))] = bad
    assert not arrays.surely_finite(array)


@pytest.mark.skipif(sys.platform != "linux", reason="Counts threads in /proc.")
def test_a_step_starts_no_threads_of_numpy():
    script = """import os, numpy as np, ortlab
ortlab.Session(ortlab.toys.mlp([2, 2]), threads=1).step([[0, 1]], [0])  # Starts the listener for interrupts.
session, x = ortlab.Session(ortlab.toys.mlp([800, 500, 4]), threads=1), np.ones((64, 800), np.float32)
for _ in range(3):
    print(len(os.listdir("/proc/self/task")))
    session.step(x, np.arange(64) % 4)"""
    counts = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=120).split()
    assert counts == counts[:1] * 3


@pytest.mark.parametrize("fault", ["label", "negative", "nan", "strided"])
def test_a_batch_like_the_last_is_checked_all_the_same(fault):
    from support import mlp, points

    session, (x, y) = ortlab.Session(mlp()), points()
    session.step(x, y)
    if fault == "strided":
        loss = session.evaluate((x, y), batch_size=48)["loss"]
        assert session.step(np.asfortranarray(x), y) == pytest.approx(loss)
        return
    x[3, 1], y[3] = np.nan if fault == "nan" else 0, {"label": 3, "negative": -1}.get(fault, 0)
    with pytest.raises(ortlab.DataError):
        session.step(x, y)


def test_dropout_in_a_branch_of_a_function_is_off_for_inference(tmp_path):
    source = graph(
        """g (float[n, 4] x, bool c) => (float[n, 4] y) { h = Mul(x, weight)  y = local.F(h, c) }
        <domain: "local", opset_import: ["": 20]>
        F (v, c) => (r) {
            r = If(c) <then_branch = a () => (float[n, 4] p) {
                ratio = Constant<value_float=0.5>()  on = Constant<value=bool {1}>()
                p = Dropout(v, ratio, on) },
              else_branch = b () => (float[n, 4] q) { q = Neg(v) }> }""",
        weight=normal(4),
    )
    with pytest.warns(UserWarning, match="draws random numbers") as caught:
        model, feeds = ortlab.load(source), {"x": normal(9, 4), "c": np.array(True)}
    assert caught[0].filename == __file__
    model.save(tmp_path / "m.onnx")
    for y in (ortlab.Session(model, "mse").predict(feeds), run_plain(tmp_path / "m.onnx", **feeds)[0]):
        np.testing.assert_allclose(y, normal(9, 4) * normal(4))
