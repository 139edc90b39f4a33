"""Files from both of torch's exporters give torch's gradients, at another batch size and length."""

import copy
import itertools

import numpy as np
import pytest
import torch
from architectures import ARCHITECTURES, build
from torch import nn

import ortlab
from support import export


def fold_batch_norms(module):
    """Exporters fold an inference BatchNorm into its convolution. Done in torch first, the two compare."""
    layers = [
        (name, layer)
        for name, layer in module.named_modules()
        if isinstance(layer, nn.Conv2d | nn.BatchNorm2d)
    ]
    for (conv_name, conv), (norm_name, norm) in itertools.pairwise(layers):
        if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
            module.set_submodule(conv_name, nn.utils.fuse_conv_bn_eval(conv, norm).requires_grad_())
            module.set_submodule(norm_name, nn.Identity())


def by_value(model, gradients):
    """All the weights' numbers, and each one's slope."""
    values = np.concatenate([model.parameters[name].value.ravel() for name in gradients])
    return values, np.concatenate([gradient.ravel() for gradient in gradients.values()])


def allowances(module, inputs, target):
    """For each number, by its own tensor's gradient. One that should be zero is all rounding, which shows in
    how far torch strays from itself in float64."""
    wide = copy.deepcopy(module).double()
    wide.zero_grad()
    nn.functional.mse_loss(
        wide(*(x.double() if x.is_floating_point() else x for x in inputs)), target.double()
    ).backward()
    return np.concatenate(
        [
            np.full(a.numel(), 1e-5 * b.grad.abs().max().item() + 20 * (a.grad - b.grad).abs().max().item())
            for a, b in zip(module.parameters(), wide.parameters(), strict=True)
            if a.grad is not None
        ]
    )


def assert_matches_torch(model, module, inputs):
    output = module(*inputs)
    target = torch.randn_like(output)
    module.zero_grad()
    loss = nn.functional.mse_loss(output, target)
    loss.backward()
    session = ortlab.Session(model, "mse")
    np.testing.assert_allclose(session.predict(inputs), output.detach(), rtol=1e-4, atol=1e-4)
    ours = session.gradients(inputs, target)
    # Exporters rename, transpose and regroup parameters, but each number is one of a kind.
    theirs = [parameter for parameter in module.parameters() if parameter.grad is not None]
    our_values, our_slopes = by_value(model, ours)
    their_values = np.concatenate([parameter.detach().numpy().ravel() for parameter in theirs])
    their_slopes = np.concatenate([parameter.grad.numpy().ravel() for parameter in theirs])
    assert our_values.size == their_values.size, {name: gradient.shape for name, gradient in ours.items()}
    our_order, their_order = np.lexsort((our_slopes, our_values)), np.lexsort((their_slopes, their_values))
    np.testing.assert_array_equal(our_values[our_order], their_values[their_order])
    allowed = np.minimum(allowances(module, inputs, target), 1e-5 * np.abs(their_slopes).max())
    errors = np.abs(our_slopes[our_order] - their_slopes[their_order])
    np.testing.assert_array_less(errors, (allowed + 1e-4 * np.abs(their_slopes))[their_order] + 1e-30)
    assert session.step(inputs, target) == pytest.approx(loss.item(), rel=1e-5)


@pytest.mark.parametrize(
    "dynamo", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["torchscript", "dynamo"]
)
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_exported_file(name, dynamo):
    module, inputs, free = build(name)
    fold_batch_norms(module)
    model = ortlab.load(export(module, inputs(2, 2), dynamo, free))
    assert not [name for name in model.trainable if name.startswith(("onnx::", "val_"))]
    assert_matches_torch(model, module, inputs(3, 3 if len(free) > 1 else 2))


@pytest.mark.parametrize("name", ["CNN", "LSTM", "BERT", "Llama"])
@pytest.mark.slow
def test_from_torch(name):
    module, inputs, free = build(name)
    model = ortlab.from_torch(module, *inputs(2, 2))
    assert model.trainable == [name for name, _ in module.named_parameters()]
    assert_matches_torch(model, module, inputs(3, 3 if len(free) > 1 else 2))
