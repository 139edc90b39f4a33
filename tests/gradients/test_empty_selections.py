"""A layer may get no rows at all, as an expert does that no token chose."""

import ctypes
import platform

import numpy as np
import pytest
import torch
from torch import nn

import ortlab
from ortlab.runtime import api
from support import assert_close, export, graph, normal

M_PERTURB = -6


@pytest.fixture(autouse=True)
def unused_memory_holds_nan(monkeypatch):
    """Otherwise a kernel that reads its output before writing it is wrong only now and then."""
    options = api.options

    def without_arena(*given, **named):
        settings = options(*given, **named)
        settings.enable_cpu_mem_arena = False
        return settings

    if platform.libc_ver()[0] != "glibc":
        pytest.skip("needs glibc's mallopt")
    monkeypatch.setattr(api, "options", without_arena)
    ctypes.CDLL(None).mallopt(M_PERTURB, 0x100)  # New memory gets the complement of the low byte.
    yield
    ctypes.CDLL(None).mallopt(M_PERTURB, 0)


class Formula(nn.Module):
    def __init__(self, function, *shape):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(torch.randn(shape) / 4)

    def forward(self, x):
        return self.function(x, self.weight)


class Routed(nn.Module):
    """Only the rows whose first number is positive go through the expert."""

    def __init__(self, expert, shape):
        super().__init__()
        self.expert, self.gain = expert, nn.Parameter(torch.rand(shape))

    def forward(self, x):
        h, chosen = x * self.gain, (x.flatten(1)[:, 0] > 0).nonzero()[:, 0]
        return h.flatten(1)[:, :1].tanh() + self.expert(h[chosen]).sin().sum() / 100


EXPERTS = {
    "linear": ((8,), lambda: nn.Linear(8, 8)),
    "block": ((4, 8), lambda: nn.Sequential(nn.Linear(8, 9), nn.GELU(), nn.LayerNorm(9), nn.Softmax(-1))),
    "sum over rows": ((32,), lambda: Formula(lambda x, w: x.T @ (x * w), 32)),
    "sum from the end": ((3, 8), lambda: Formula(lambda x, w: (x * w).sum(-3) + w, 8)),
    "best of each": ((8,), lambda: Formula(lambda x, w: w[x.argmax(-1)] * x.amax(-1), 8)),
    "top two": ((8,), lambda: Formula(lambda x, w: (x * w).topk(2)[0], 8)),
    "one-hot": ((8,), lambda: Formula(lambda x, w: nn.functional.one_hot(x.argmax(-1), 8) * w, 8)),
    "attention": ((8,), lambda: Formula(lambda x, w: ((x * w) @ x.T).softmax(-1) @ x, 8)),
    "matrix first": ((8, 3), lambda: Formula(lambda x, w: w @ x, 5, 8)),
    "heads": ((4, 2, 8), lambda: Formula(lambda x, w: x @ w, 4, 8, 3)),
    "einsum": ((4, 8), lambda: Formula(lambda x, w: torch.einsum("nhi,hij->nhj", x, w), 4, 8, 8)),
    "convolutions": (
        (16, 8, 8),
        lambda: nn.Sequential(nn.Conv2d(16, 16, 3), nn.MaxPool2d(2), nn.Conv2d(16, 32, 1)),
    ),
    "upsampling": ((3, 4, 4), lambda: nn.Upsample(scale_factor=2, mode="bilinear")),
}


@pytest.mark.parametrize("name", EXPERTS)
def test_an_expert_gives_torchs_results_with_some_rows_and_with_none(name):
    torch.manual_seed(0)
    shape, expert = EXPERTS[name]
    module, x = Routed(expert(), shape).eval(), torch.randn(5, *shape)
    x[:2] = x[:2].abs()
    model = ortlab.load(export(module, (x,), do_constant_folding=False)).unfreeze(
        *dict(module.named_parameters())
    )
    session, target = ortlab.Session(model, "mse", threads=1), torch.ones(5, 1)
    for batch in (x, -x.abs()):
        module.zero_grad()
        nn.functional.mse_loss(output := module(batch), target).backward()
        expected = {name: weight.grad.numpy() for name, weight in module.named_parameters()}
        assert_close(session.gradients(batch, target), expected, 1e-5)
        np.testing.assert_allclose(session.predict(batch), output.detach(), atol=1e-5)


def test_a_slice_that_the_data_leaves_empty():
    text = """g (float[n, 32] x, int64[1] count) => (float[32, 32] y) {
        some = Slice(x, zero, count)  h = Mul(some, w)  t = Transpose(some)  y = MatMul(t, h) }"""
    session = ortlab.Session(ortlab.load(graph(text, w=normal(32), zero=np.array([0]))).unfreeze("w"), "mse")
    assert session.step((normal(32, 32), [0]), np.full((32, 32), 2.0)) == 4


def test_a_product_of_no_features_is_zero():
    text = "g (float[n, 32] x) => (float[32, 32] y) { none = MatMul(a, b)  h = Mul(x, w)  y = Add(none, h) }"
    empty = {"a": np.zeros((32, 0), np.float32), "b": np.zeros((0, 32), np.float32)}
    session, x = (
        ortlab.Session(ortlab.load(graph(text, w=normal(32), **empty)).unfreeze("w"), "mse"),
        normal(32, 32),
    )
    np.testing.assert_allclose(session.predict(x), x * normal(32))
    assert session.step(x, x * normal(32) + 2) == pytest.approx(4)


def test_two_selections_whose_sizes_are_not_provably_equal():
    text = """g (float[n, 8] x, bool[n] some, bool[n] same) => (float[n, 8] y) {
        h = MatMul(x, w)  a = Compress<axis=0>(h, some)  b = Compress<axis=0>(h, same)
        both = Mul(a, b)  total = ReduceSum(both)  y = Add(h, total) }"""
    x, none = normal(5, 8), np.zeros(5, bool)
    found = ortlab.Session(ortlab.load(graph(text, w=normal(8, 8))), "mse").gradients((x, none, none), 0 * x)
    np.testing.assert_allclose(found["w"], x.T @ x @ normal(8, 8) / 20, atol=1e-5)


@pytest.mark.slow
def test_an_ortmodule_takes_an_empty_batch_after_a_full_one():
    module = nn.Sequential(nn.Linear(8, 40), nn.LayerNorm(40))
    wrapper = ortlab.ORTModule(module)
    wrapper(torch.randn(3, 8))
    output = wrapper(torch.randn(0, 8))
    output.sum().backward()
    assert output.shape == (0, 40) and not any(weight.grad.any() for weight in module.parameters())
