"""Which axis holds the samples, and whether they stay apart."""

import numpy as np
import pytest

import ortlab
from support import graph, normal, run_plain


def random_graph(seed):
    """A chain of operators on an input whose sample axis is anywhere. Some of them mix the samples."""
    random = np.random.default_rng(seed)
    shape = [int(size) for size in random.permutation([2, 3, 4, 5])[: random.integers(2, 4)]]
    axis = first_axis = int(random.integers(len(shape)))
    shape[axis], fixed = 1, seed % 2
    declared = [("1" if fixed else "batch") if at == axis else str(size) for at, size in enumerate(shape)]
    sample, lines, tensors, mixes = list(shape), [], {}, False
    for step in range(random.integers(2, 7)):
        x, y, stored = f"v{step}", f"v{step + 1}", f"c{step}"
        other = int(random.choice([at for at in range(len(shape)) if at != axis]))
        along = axis if fixed and random.random() < 0.25 else other
        kind = random.choice(["turn", "layer", "softmax", "centre", "sum", "merge", "join", "count"])
        if kind == "turn":
            order = [int(at) for at in random.permutation(len(shape))]
            lines.append(f"{y} = Transpose<perm={order}>({x})")
            shape, axis = [shape[at] for at in order], order.index(axis)
        elif kind == "layer" and axis != len(shape) - 1:
            tensors[stored], shape = normal(shape[-1], 3, seed=seed + step), [*shape[:-1], 3]
            lines.append(f"m{step} = MatMul({x}, {stored})  {y} = Tanh(m{step})")
        elif kind == "softmax":
            lines.append(f"{y} = Softmax<axis={along}>({x})")
        elif kind == "centre":
            tensors[stored] = np.array([along, other][: 1 + (along != other)])
            lines.append(f"m{step} = ReduceMax({x}, {stored})  {y} = Sub({x}, m{step})")
        elif kind == "sum":
            tensors[stored] = np.array(along)
            lines.append(f"{y} = CumSum({x}, {stored})")
        elif kind == "merge" and fixed and axis == 0 and len(shape) == 3:
            tensors[stored], tensors[f"d{step}"] = np.array(shape[1:]), np.array(shape)
            lines.append(
                f"m{step} = Reshape({x}, {stored})  s{step} = Sin(m{step})  {y} = Reshape(s{step}, d{step})"
            )
        elif kind == "join":
            lines.append(f"m{step} = Cos({x})  {y} = Concat<axis={other}>({x}, m{step})")
            shape[other] *= 2
        elif kind == "count":
            tensors[stored] = np.array(along)
            lines.append(
                f"s{step} = Shape({x})  n{step} = Gather(s{step}, {stored})  f{step} = Cast<to=1>(n{step})"
                f"  {y} = Div({x}, f{step})"
            )
        else:
            lines.append(f"{y} = Sin({x})")
        mixes |= along != other and kind in ("softmax", "centre", "sum", "count")
    text = f"g (float[{', '.join(declared)}] v0) => (float[] {y}) {{ {'  '.join(lines)} }}"
    rows = [normal(*sample, seed=row) * (row + 1) for row in range(6)]
    return graph(text, **tensors), rows, first_axis, axis, fixed, mixes


@pytest.mark.parametrize("seeds", [range(40), pytest.param(range(40, 250), marks=pytest.mark.slow)])
def test_many_rows_give_what_the_file_gives_for_each(seeds):
    for seed in seeds:
        source, rows, first_axis, last_axis, fixed, mixes = random_graph(seed)
        # A size of 1 has no name to show that it is the batch.
        model = ortlab.load(source, batch_axis=first_axis if fixed and first_axis else None)
        expected = np.concatenate([run_plain(source, v0=row)[0] for row in rows], last_axis)
        x, session = np.concatenate(rows, first_axis), ortlab.Session(model, "mse", threads=1)
        for found in (session.predict(x), ortlab.Predictor(model, threads=1)(x)):
            np.testing.assert_allclose(found, expected, atol=1e-5, err_msg=str(seed))
        assert model.core.runnable().apart != mixes, seed
        assert session.evaluate((x, expected), batch_size=4)["loss"] < 1e-9, seed


def recurrent(x="T, N, 3", state="1, N, 4"):
    return graph(
        f"""g (float[{x}] x, float[{state}] h) => (float[] y, float[] last) {{
            steps, last = GRU<hidden_size=4>(x, w, r, "", "", h)
            flat = Squeeze(steps, one)  y = MatMul(flat, v)
        }}""",
        w=normal(1, 12, 3),
        r=normal(1, 12, 4),
        v=normal(4, 2),
        one=np.array([1]),
    )


@pytest.mark.parametrize(
    ("x", "state"),
    [("T, N, 3", "1, N, 4"), ("?, ?, 3", "1, ?, 4"), ("5, 1, 3", "1, 1, 4"), ("T, 1, 3", "1, 1, 4")],
)
def test_time_first_with_a_state(x, state):
    inputs = normal(5, 12, 3), normal(1, 12, 4)
    y, last = run_plain(recurrent(), x=inputs[0], h=inputs[1])
    session = ortlab.Session(ortlab.load(recurrent(x, state)), {"y": "mse"}, ortlab.optim.SGD(1e-9))
    assert max(session.fit((inputs, y), batch_size=4, progress=False).loss) < 1e-9
    np.testing.assert_allclose(ortlab.Predictor(recurrent(x, state))(inputs)["last"], last, atol=1e-6)


def test_conflicting_signs_ask_for_batch_axis_which_then_lasts(tmp_path):
    source, inputs = recurrent("batch, length, 3", "1, length, 4"), (normal(5, 12, 3), normal(1, 12, 4))
    y = run_plain(source, x=inputs[0], h=inputs[1])[0]
    session = ortlab.Session(ortlab.load(source), {"y": "mse"})
    np.testing.assert_allclose(session.predict(inputs)["y"], y, atol=1e-6)
    with pytest.raises(ortlab.ModelError, match=r"axis 0 of 'x' \(batch\).*time.*batch_axis"):
        session.fit((inputs, y))
    model = ortlab.load(source, batch_axis={"x": -2}).copy().add_lora("v", rank=1)
    ortlab.Session(model, {"y": "mse"}).save(tmp_path / "run.ortlab")
    assert ortlab.Session.load(tmp_path / "run.ortlab").evaluate((inputs, y), batch_size=5)["loss"] < 1e-9


@pytest.mark.parametrize("given", [5, 1.0, "x", {"z": 0}, {"x": 3}, {"x": True}])
def test_a_wrong_batch_axis(given):
    with pytest.raises(ortlab.UsageError, match="axis"):
        ortlab.load(recurrent(), batch_axis=given)


@pytest.mark.parametrize(
    ("inputs", "body", "axes"),
    [
        ("float[3, ?] x", "y = MatMul(w, x)", [1]),
        ("float[seq, N, 3] x", "y = MatMul(x, w)", [1]),
        ("float[?, ?, 3] x", "y = MatMul(x, w)", [0]),
        ("float[1, N, 3] x", "y = MatMul(x, w)", [0]),
        ("float[3] gain, float[n, 3] x", "h = Mul(x, gain)  y = MatMul(h, w)", [None, 0]),
        ("float[n, t, 3] x, float[t, 3] places", "h = Add(x, places)  y = MatMul(h, w)", [0, None]),
        (
            "float[n, 3] x, float[m, 3] keys",
            "h = MatMul(x, w)  s = Gemm<transB=1>(h, keys)  y = MatMul(s, keys)",
            [0, None],
        ),
    ],
)
def test_the_signs_of_the_axis(inputs, body, axes):
    model = ortlab.load(graph(f"g ({inputs}) => (float[] y) {{ {body} }}", w=normal(3, 3)))
    assert list(model.core.runnable().input_axes.values()) == axes


def test_a_batch_is_freed_though_made_up_data_does_not_suit_the_graph():
    text = """g (int64[1, 2] ids) => (float[1, 2, 3] y) { rows = Sub(ids, first)  y = Gather(table, rows) }"""
    source = graph(text, table=normal(4, 3), first=np.array(100))
    ids = np.array([[100, 103], [101, 102], [102, 102]])
    assert ortlab.Session(ortlab.load(source), "mse").step(ids, normal(4, 3)[ids - 100]) == 0


def test_a_head_of_zeros_does_not_hide_that_samples_mix():
    text = "g (float[1, 4] x) => (float[1, 3] y) { m = ReduceMax(x)  h = Div(x, m)  y = MatMul(h, w) }"
    session = ortlab.Session(ortlab.load(graph(text, w=np.zeros((4, 3), np.float32))))
    session.model.parameters["w"].value, x = normal(4, 3), np.abs(normal(5, 4))
    np.testing.assert_allclose(session.predict(x), x / x.max(1, keepdims=True) @ normal(4, 3), atol=1e-6)
