import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import ortlab
from support import assert_close, assert_same, detached


class Tricky(nn.Module):
    """All that a plain export loses."""

    def __init__(self):
        super().__init__()
        self.embed, self.positions = nn.Embedding(9, 4, padding_idx=0), nn.Embedding(30, 4)
        self.first, self.second, self.unused = nn.LayerNorm(4), nn.LayerNorm(4), nn.Linear(2, 2)
        self.head = nn.Linear(4, 9, bias=False)
        self.head.weight = self.embed.weight
        self.second.bias.requires_grad = False
        self.register_buffer("shift", torch.randn(4))

    def forward(self, batch, *, scale):
        x = self.embed(batch["ids"]) + self.positions(torch.arange(batch["ids"].shape[1])) + self.shift
        with torch.no_grad():
            gate = self.first(x).sigmoid()
        x = self.second(x * x.detach() + gate * self.first(x)) + batch["extra"][0]
        return {"logits": self.head(x) * scale}


def batch(rows, length):
    return {
        "ids": torch.arange(rows * length).reshape(rows, length) % 9,
        "extra": [torch.randn(rows, length, 4)],
    }


def test_names_ties_stopped_gradients_and_free_sizes_survive(capfd, tmp_path):
    torch.manual_seed(0)
    module = Tricky()
    before = copy.deepcopy(module.state_dict())
    example = batch(1, 3)
    random_state = torch.get_rng_state()
    model = ortlab.from_torch(module, example, scale=0.5)
    assert capfd.readouterr() == ("", "") and torch.equal(torch.get_rng_state(), random_state)
    assert_same(detached(module.state_dict()), detached(before))
    assert model.inputs == {"batch.ids": ("batch", "length"), "batch.extra.0": ("batch", "length", 4)}
    assert model.parameters["head.weight"] is model.parameters["embed.weight"]
    assert model.parameters["shift"].kind == "buffer" and "unused.weight" in model.parameters

    data = batch(5, 12)
    F.cross_entropy(module(data, scale=0.5)["logits"].mT, data["ids"]).backward()
    expected = detached(
        {name: each.grad for name, each in module.named_parameters() if each.grad is not None}
    )
    session = ortlab.Session(model)
    assert_close(session.gradients({"batch": data}, data["ids"]), expected, 1e-5)

    assert "stops some on purpose" in repr(session.check_gradients({"batch": data}, data["ids"]))
    model.save(tmp_path / "m.onnx")
    reopened = ortlab.Session(ortlab.load(tmp_path / "m.onnx")).gradients({"batch": data}, data["ids"])
    np.testing.assert_allclose(reopened["positions.weight"], expected["positions.weight"], atol=1e-5)

    session.step({"batch": data}, data["ids"])
    np.testing.assert_allclose(
        ortlab.to_torch(model, module)(data, scale=0.5)["logits"].detach(),
        session.predict({"batch": data}),
        atol=1e-5,
    )
    with pytest.raises(ortlab.ModelError, match="Nothing was written"):
        ortlab.to_torch(model, nn.Linear(2, 2))


class Attends(nn.Module):
    def forward(self, x):
        return F.scaled_dot_product_attention(x, x, x, dropout_p=0.5 * self.training)


@pytest.mark.parametrize(
    "noise", [nn.Dropout(), nn.Dropout2d(), Attends()], ids=["plain", "channels", "attention"]
)
@pytest.mark.slow
def test_every_dropout_is_on_in_training_and_off_in_predict(noise):
    module, x = nn.Sequential(nn.Conv2d(2, 8, 1), noise).train(), torch.randn(4, 2, 3, 3)
    session = ortlab.Session(ortlab.from_torch(module, x), "mse")
    clean = module.eval()(x).detach()
    np.testing.assert_allclose(session.predict(x), clean, atol=1e-5)
    assert session.step(x, clean) > 0.01


class Reverses(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.clone())
    backward = staticmethod(lambda context, gradient: -gradient)


class Calls(nn.Linear):
    def __init__(self, function):
        super().__init__(2, 2)
        self.function = function
        self.register_buffer("average", torch.zeros(2))

    def forward(self, x):
        return self.function(self, super().forward(x))


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda _, y: Reverses.apply(y), "autograd.Function 'Reverses'"),
        (lambda _, y: y if y.sum() > 0 else -y, "cannot export Calls.*data-dependent"),
        (lambda own, y: y + own.average.add_(y.detach().mean(0)), "changes 'average' in place"),
        (lambda _, y: y @ torch.ones(7), "Calls fails on the inputs x"),
    ],
    ids=["custom backward", "branch", "buffer", "error"],
)
def test_what_cannot_be_kept_is_refused(function, words):
    with pytest.raises(ortlab.ModelError, match=words):
        ortlab.from_torch(Calls(function), torch.randn(3, 2))


@pytest.mark.slow
def test_independent_axes_get_names_of_their_own():
    class Pair(nn.Linear):
        def forward(self, src, tgt):
            return super().forward(src) @ tgt.transpose(1, 2)

    model = ortlab.from_torch(Pair(4, 4), torch.ones(2, 3, 4), torch.ones(2, 5, 4))
    assert model.inputs == {"src": ("batch", "length", 4), "tgt": ("batch", "tgt_length", 4)}
    assert model.outputs == {"output": ("batch", "length", "tgt_length")}


@pytest.mark.slow
def test_what_the_graph_cannot_keep_is_named():
    class Odd(nn.Conv2d):
        def forward(self, x):
            hidden = super().forward(x) * (1 + 0 * np.random.rand())
            if hidden.requires_grad:
                hidden.register_hook(torch.neg)
            return hidden

    with pytest.warns(UserWarning, match="random numbers"), pytest.warns(UserWarning, match="hook"):
        ortlab.from_torch(Odd(1, 2, 1), torch.randn(2, 1, 6, 5))
