"""Weights, reductions, several targets, a loss's own parameters, and inner tensors."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import ortlab
from ortlab import losses, optim
from support import assert_close, detached, mlp, normal, points, torch_twin, weights

X, Y = points(12)
SCORES, WEIGHT = normal(12, 3), [1.0, 0.5, 3.0]


def assert_like_torch(loss, target, theirs):
    session = ortlab.Session(mlp(), loss)
    p, forward = torch_twin(session.model)
    (expected := theirs(forward(X), p)).backward()
    slopes = {name: torch.zeros_like(each) if each.grad is None else each.grad for name, each in p.items()}
    assert_close(session.gradients(X, target), detached(slopes), 1e-5)
    assert session.step(X, target) == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize(
    ("ours", "theirs"), [(losses.MSE, F.mse_loss), (losses.L1, F.l1_loss), (losses.Huber, F.huber_loss)]
)
def test_weight_and_reduction_are_torchs(ours, theirs, reduction):
    whole = {"weight": torch.tensor(WEIGHT).expand(12, 3), "reduction": reduction}
    assert_like_torch(
        ours(weight=WEIGHT, reduction=reduction),
        SCORES,
        lambda y, p: theirs(y, torch.tensor(SCORES), **whole),
    )


def test_a_summed_loss_is_reported_as_a_mean_whatever_the_batch_size():
    summed = ortlab.Session(mlp(), losses.MSE(reduction="sum")).evaluate((X, SCORES), batch_size=5)
    assert summed == pytest.approx(ortlab.Session(mlp(), "mse").evaluate((X, SCORES)))


@pytest.mark.parametrize(
    ("make", "words"),
    [(lambda: losses.MSE(reduction="none"), "one number"), (lambda: losses.InGraph("y", weight=2), "scale=")],
)
def test_what_has_no_meaning_is_explained(make, words):
    with pytest.raises(ortlab.UsageError, match=words):
        make()


def test_a_torch_loss_takes_labels_with_a_teachers_scores():
    def distill(y, target):
        return F.cross_entropy(y, target[0]) + F.mse_loss(y, target[1])

    loss = losses.Torch(distill)
    assert_like_torch(loss, (Y, SCORES), lambda y, p: distill(y, (torch.tensor(Y), torch.tensor(SCORES))))
    batches = [[X[:8], [Y[:8], SCORES[:8]]], [X[8:], [Y[8:], SCORES[8:]]]]  # As a DataLoader gives them.
    whole = ortlab.Session(mlp(), loss).fit((X, (Y, SCORES)), batch_size=8, shuffle=False)
    assert whole.loss == ortlab.Session(mlp(), loss).fit(batches).loss


class Tempered(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.tensor(1.0))

    def forward(self, output, target):
        return F.cross_entropy(output * self.scale, target)


def test_a_loss_modules_parameters_learn_resume_and_reset(tmp_path):
    ours, theirs = Tempered(), Tempered()
    session = ortlab.Session(mlp(), ours, optim.Adam({"loss.*": 0.05, "*": 0.01}))
    p, forward = torch_twin(session.model)
    optimizer = torch.optim.Adam([{"params": theirs.parameters(), "lr": 0.05}, {"params": p.values()}], 0.01)
    for _ in range(10):
        (
            session.step(X, Y),
            theirs(forward(X), torch.tensor(Y)).backward(),
            optimizer.step(),
            optimizer.zero_grad(),
        )
    ortlab.find_lr(session, (X, Y), steps=10), session.check_gradients(X, Y)  # These work on copies.
    assert ours.scale.item() == pytest.approx(theirs.scale.item(), abs=1e-5) and ours.scale.item() != 1
    assert_close(weights(session.model), detached(p), 1e-5)
    session.save(tmp_path / "run")
    assert ortlab.Session.load(tmp_path / "run", loss=Tempered()).fit((X, Y), epochs=2) == session.fit(
        (X, Y), epochs=2
    )
    session.reset()
    assert ours.scale.item() == 1


def test_a_parameter_that_a_function_only_captures_gets_a_warning():
    scale = torch.nn.Parameter(torch.tensor(1.0))
    with pytest.warns(UserWarning, match="will not learn"):
        ortlab.Session(mlp(), lambda y, target: F.cross_entropy(y * scale, target)).step(X, Y)


def test_a_loss_on_an_inner_tensor():
    wanted = normal(12, 8)

    def theirs(y, p):
        hidden = torch.relu(torch.tensor(X) @ p["w1"].T + p["b1"])
        return F.cross_entropy(y, torch.tensor(Y)) + 0.5 * F.mse_loss(hidden, torch.tensor(wanted))

    both = {"logits": "cross_entropy", "h": losses.MSE(scale=0.5)}
    assert_like_torch(both, {"logits": Y, "h": wanted}, theirs)
    assert np.isfinite(
        ortlab.Session(mlp(), losses.L1(output="h")).fit((X, wanted), (X, wanted)).epochs[0]["val_loss"]
    )
    with pytest.raises(ortlab.UsageError, match="no such tensor inside"):
        ortlab.Session(mlp(), losses.MSE(output="hidden"))
