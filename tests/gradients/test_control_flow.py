import numpy as np
import pytest
import torch

import ortlab
from support import assert_close, detached, export, graph, normal

X, W, B = normal(5, 3), normal(3, 3) / 2, normal(3)


def compare(text, function, x=X, opset=20, **constants):
    """The graph against the same sums in torch."""
    session = ortlab.Session(ortlab.load(graph(text, opset, weight=W, bias=B, **constants)), "mse")
    p = {"weight": torch.tensor(W, requires_grad=True), "bias": torch.tensor(B, requires_grad=True)}
    output = function(torch.tensor(x), *p.values())
    target = normal(*output.shape)
    torch.nn.functional.mse_loss(output, torch.tensor(target)).backward()
    np.testing.assert_allclose(session.predict(x), output.detach(), atol=1e-5)
    expected = {name: torch.zeros_like(each) if each.grad is None else each.grad for name, each in p.items()}
    assert_close(session.gradients(x, target), detached(expected), 1e-5)


@pytest.mark.parametrize("sign", [1, -1])
def test_if_runs_and_differentiates_only_the_branch_taken(sign):
    text = """g (float[n, 3] x) => (float[n, 3] y) {
        h = MatMul(x, weight)
        s = ReduceMin<keepdims=0>(x)
        c = Greater(s, zero)
        y = If(c) <
            then_branch = a () => (float[n, 3] t) { l = Log(x)  m = Mul(l, h)  t = Add(m, bias) },
            else_branch = b () => (float[n, 3] h2) { h2 = Tanh(h) }>
    }"""
    function = lambda x, w, b: x.log() * (x @ w) + b if x.min() > 0 else (x @ w).tanh()  # noqa: E731
    compare(text, function, sign * np.abs(X), zero=np.float32(0))


LOOP = """g (float[n, 3] x) => (float[t, n, 3] y) {{
    {count}
    last, y = Loop(trips, go, x) <body = b (int64 i, bool c, float[n, 3] h)
        => (bool c2, float[n, 3] h2, float[n, 3] o) {{
        {condition}
        m = MatMul(h, weight)  a = Add(m, bias)  h2 = Tanh(a)
        f = Cast<to=1>(i)  g = Cos(f)  o = Mul(h2, g)
    }}>
}}"""


def repeated(times):
    def function(h, w, b):
        return torch.stack([(h := (h @ w + b).tanh()) * np.cos(step) for step in range(times)])

    return function


@pytest.mark.parametrize("trips", [3, 300])
def test_loop_with_a_constant_count(trips):
    compare(
        LOOP.format(count="", condition="c2 = Identity(c)"),
        repeated(trips),
        trips=np.array(trips),
        go=np.array(True),
    )


def test_loop_with_a_count_from_a_shape():
    count = "s = Shape<end=1>(x)  trips = Squeeze(s)"
    compare(LOOP.format(count=count, condition="c2 = Identity(c)"), repeated(5), go=np.array(True))


def test_loop_that_ends_on_its_counter():
    constants = {"trips": np.array(2**63 - 1), "go": np.array(True), "three": np.array(3)}
    compare(LOOP.format(count="", condition="c2 = Less(i, three)"), repeated(4), **constants)


@pytest.mark.parametrize("limit", [1.0, 4.0, 100.0])
def test_loop_that_ends_on_the_data(limit):
    h, trips = X, 1
    while trips < 5 and np.abs(h).sum() < limit * 4:
        h, trips = np.tanh(h @ W + B), trips + 1
    text = LOOP.format(count="", condition="s = ReduceL1<keepdims=0>(h)  c2 = Less(s, limit)")
    compare(text, repeated(trips), trips=np.array(5), go=np.array(True), limit=np.float32(limit * 4))


def test_an_endless_loop_is_refused_by_name():
    tensors = {"weight": W, "bias": B, "trips": np.array(10**9), "go": np.array(True)}
    with pytest.warns(UserWarning, match=r"\(Loop\), because .*limit is 10,000"):
        assert (
            ortlab.load(graph(LOOP.format(count="", condition="c2 = Identity(c)"), **tensors)).trainable == []
        )


def test_scan_with_other_axes_and_directions():
    text = """g (float[n, 3] x) => (float[3, n] y) {
        xt = Transpose(x)
        last, y = Scan(bias, xt) <num_scan_inputs=1, scan_input_axes=[1],
            scan_input_directions=[1], scan_output_axes=[-1],
            body = b (float[3] h, float[3] row) => (float[3] h2, float[3] o) {
                m = MatMul(h, weight)  a = Add(m, row)  h2 = Tanh(a)  o = Mul(h2, h)
            }>
    }"""

    def function(x, w, h):
        return torch.stack([h * (h := (h @ w + row).tanh()) for row in x.flip(0)], -1)

    compare(text, function)


def test_if_inside_scan():
    text = """g (float[n, 3] x) => (float[3] y) {
        y = Scan(bias, x) <num_scan_inputs=1, body = b (float[3] h, float[3] row) => (float[3] h2) {
            s = ReduceSum<keepdims=0>(row)  c = Greater(s, zero)
            h2 = If(c) <
                then_branch = p () => (float[3] t) { t = MatMul(h, weight) },
                else_branch = q () => (float[3] e) { e = Mul(h, row) }>
        }>
    }"""

    def function(x, w, h):
        for row in x:
            h = h @ w if row.sum() > 0 else h * row
        return h

    compare(text, function, zero=np.float32(0))


def test_dropout_in_a_branch_is_refused():
    text = """g (float[n, 3] x, bool c) => (float[n, 3] y) {
        h = MatMul(x, weight)
        y = If(c) <then_branch = a () => (float[n, 3] t) { t = Dropout(h, ratio, on) },
                   else_branch = b () => (float[n, 3] e) { e = Neg(h) }>
    }"""
    with pytest.warns(UserWarning, match="random numbers"):
        ortlab.load(graph(text, weight=W, ratio=np.float32(0.5), on=np.array(True)))


def test_scripted_loop_that_collects_a_list():
    class Collects(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.tensor(W))

        def forward(self, x):
            seen = []
            for _ in range(3):
                x = (x @ self.weight).tanh()
                seen.append(x)
            return torch.stack(seen, 1)

    with pytest.warns(DeprecationWarning):
        scripted = torch.jit.script(Collects())
    session = ortlab.Session(ortlab.load(export(scripted, (torch.tensor(X),))), "mse")
    scripted(torch.tensor(X)).square().mean().backward()
    assert_close(session.gradients(X, np.zeros((5, 3, 3))), {"weight": scripted.weight.grad.numpy()}, 1e-5)
