"""Gradients stay finite and right where a careless formula overflows or divides by zero."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import ortlab
from support import graph, normal

LARGE = np.array([[-1e4, -100, -20, 0.5, 20, 100, 1e4]], np.float32)
ZERO_ROW = np.array([[0, 0, 0], [3, 0, 4]], np.float32)


def gradient(body, weight, opset=20, **constants):
    text = f"g (float[1] x) => (float loss) {{ {body}  z = Mul(y, x)  loss = ReduceSum<keepdims=0>(z) }}"
    model = ortlab.load(graph(text, opset, weight=weight, **constants)).freeze().unfreeze("weight")
    return ortlab.Session(model).gradients([1.0])["weight"]


@pytest.mark.parametrize(
    ("body", "function", "weight"),
    [
        ("y = Softplus(weight)", F.softplus, LARGE),
        ("y = Mish(weight)", F.mish, LARGE),
        ("y = Elu(weight)", F.elu, LARGE),
        ("y = Selu(weight)", F.selu, LARGE),
        ("y = Celu(weight)", F.celu, LARGE),
        ("y = Sigmoid(weight)", torch.sigmoid, LARGE),
        ("y = Gelu(weight)", F.gelu, LARGE),
        ('y = Gelu<approximate="tanh">(weight)', lambda x: F.gelu(x, approximate="tanh"), LARGE),
        ("y = ReduceLogSumExp(weight)", lambda x: x.logsumexp((0, 1)), LARGE),
        ("y = LogSoftmax(weight)", lambda x: x.log_softmax(-1), LARGE),
        ("y = ReduceL2(weight, last)", lambda x: x.norm(dim=1), ZERO_ROW),
        ("y = ReduceProd(weight, last)", lambda x: x.prod(1), ZERO_ROW),
        ("y = ReduceMax(weight, last)", lambda x: x.amax(1), ZERO_ROW),
        ("y = Abs(weight)", torch.abs, ZERO_ROW),
        ("y = Relu(weight)", torch.relu, ZERO_ROW),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_matches_torch(body, function, weight):
    x = torch.tensor(weight, requires_grad=True, dtype=torch.float64)
    function(x).sum().backward()
    np.testing.assert_allclose(gradient(body, weight, last=np.array([1])), x.grad, atol=1e-5)


def test_normalizing_a_zero_row():
    found = gradient("y = LpNormalization(weight)", ZERO_ROW)
    np.testing.assert_allclose(found, [[0, 0, 0], [0.032, 0.2, -0.024]], atol=1e-6)


def test_layer_norm_far_from_zero():
    weight, scale = normal(2, 8) + 1000, normal(8)
    x = torch.tensor(weight, requires_grad=True, dtype=torch.float64)
    (F.layer_norm(x, (8,)) * torch.tensor(scale)).sum().backward()
    np.testing.assert_allclose(
        gradient("y = LayerNormalization(weight, scale)", weight, scale=scale), x.grad, atol=1e-3
    )


def test_attention_with_a_fully_masked_row():
    weight, mask = normal(1, 2, 3, 4), np.array([[0, 0, 0], [1, 0, 1], [1, 1, 1]], bool)
    x = torch.tensor(weight, requires_grad=True)
    F.scaled_dot_product_attention(x, x, x, torch.tensor(mask)).sum().backward()
    found = gradient("y = Attention(weight, weight, weight, mask)", weight, 23, mask=mask)
    np.testing.assert_allclose(found, x.grad, atol=1e-5)


@pytest.mark.parametrize(
    ("body", "function"),
    [
        (
            'y = Resize<mode="linear">(weight, , scales)',
            lambda x: F.interpolate(x, scale_factor=2, mode="linear"),
        ),
        (
            "y = AveragePool<kernel_shape=[4], strides=[2], pads=[1, 1], count_include_pad=1>(weight)",
            lambda x: F.avg_pool1d(x, 4, 2, 1),
        ),
    ],
    ids=["resize", "pool"],
)
def test_long_signals(body, function):
    weight = normal(1, 1, 400_000)
    x = torch.tensor(weight, requires_grad=True)
    function(x).square().sum().backward()
    found = gradient(
        body.replace("y =", "r =") + " y = Mul(r, r)", weight, scales=np.array([1, 1, 2], np.float32)
    )
    np.testing.assert_allclose(found, x.grad, atol=1e-4)
