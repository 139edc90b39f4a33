"""Whole runs beside torch: every loss and every weight, to 1e-5."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import lr_scheduler as S

import ortlab
from ortlab import optim, schedules
from support import assert_close, detached, export, mlp, points, run_plain, torch_twin, weights

X, Y = points(64)


def batch(step):
    rows = slice(step % 4 * 16, step % 4 * 16 + 16)
    return X[rows], Y[rows]


def run_both(ours, make_theirs, clip=None, scheduler=None, steps=50, accumulate=1, change=None):
    model = mlp()
    p, forward = torch_twin(model)
    session, theirs = ortlab.Session(model, optimizer=ours, accumulate=accumulate), make_theirs(p.values())
    schedule = scheduler and scheduler(theirs)
    for step in range(steps):
        if change:
            theirs = change(step, session, p, theirs) or theirs
        x, y = batch(step)
        loss = F.cross_entropy(forward(x), torch.tensor(y))
        (loss / accumulate).backward()
        assert session.step(x, y) == pytest.approx(loss.item(), abs=1e-5)
        if (step + 1) % accumulate == 0:
            if clip:
                nn.utils.clip_grad_norm_(p.values(), clip)
            theirs.step(), theirs.zero_grad()
            if schedule and step < steps - 1:
                schedule.step()
    assert_close(weights(model), detached(p), 1e-5)
    return session


@pytest.mark.parametrize("kind", ["SGD", "AdamW"])
@pytest.mark.parametrize("shape", [(16, 6), (16, 1, 8, 8)], ids=["MLP", "CNN"])
def test_twenty_steps_with_a_frozen_weight(shape, kind):
    torch.manual_seed(0)
    first = (
        [nn.Linear(6, 18), nn.ReLU()]
        if len(shape) == 2
        else [nn.Conv2d(1, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 2, 3), nn.MaxPool2d(2), nn.Flatten()]
    )
    module = nn.Sequential(*first, nn.Linear(18, 3)).eval()
    model = ortlab.load(export(module, (torch.zeros(shape),))).freeze("0.bias")
    module[0].bias.requires_grad = False
    session, theirs = (
        ortlab.Session(model, optimizer=getattr(optim, kind)(0.01)),
        getattr(torch.optim, kind)(module.parameters(), 0.01),
    )
    for step in range(20):
        x, y = torch.randn(shape), torch.randint(3, shape[:1])
        loss = F.cross_entropy(module(x), y)
        theirs.zero_grad(), loss.backward(), theirs.step()
        assert session.step(x, y) == pytest.approx(loss.item(), abs=1e-5), step
    assert_close(weights(model), detached(module.named_parameters()), 1e-5)
    np.testing.assert_array_equal(model.parameters["0.bias"].value, module[0].bias.detach())


OPTIMIZERS = [
    ("SGD", {"lr": 0.1}),
    ("SGD", {"lr": 0.05, "momentum": 0.9}),
    ("Adam", {"lr": 0.01}),
    ("Adam", {"lr": 0.01, "betas": (0.8, 0.95), "eps": 1e-3}),
    ("AdamW", {"lr": 0.01}),
    ("RMSprop", {"lr": 0.003}),
    ("RMSprop", {"lr": 0.003, "alpha": 0.9, "eps": 1e-3}),
]


@pytest.mark.parametrize(("kind", "settings"), OPTIMIZERS, ids=str)
def test_optimizers_with_decay_and_clipping_that_show(kind, settings):
    results = []
    for decay, clip in [({}, None), ({"weight_decay": 0.2}, None), ({"weight_decay": 0.2}, 0.3)]:
        ours = getattr(optim, kind)(**settings, **decay, clip_norm=clip)
        session = run_both(
            ours, lambda p, decay=decay: getattr(torch.optim, kind)(p, **settings, **decay), clip
        )
        results.append(session.model.parameters["w1"].value)
    assert min(np.abs(results[0] - results[1]).max(), np.abs(results[1] - results[2]).max()) > 1e-2


@pytest.mark.parametrize("kind", ["SGD", "Adam", "AdamW", "RMSprop", "Adagrad", "Muon"])
def test_defaults_are_torchs(kind):
    ours, theirs = vars(getattr(optim, kind)()), getattr(torch.optim, kind)([torch.zeros(1, 1)]).defaults
    assert ours == {name: theirs.get(name) for name in ours}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("Adagrad", {"lr": 0.1}), ("NAdam", {}), ("SGD", {"momentum": 0.9, "nesterov": True})],
)
def test_torch_classes(kind, settings):
    cls = getattr(torch.optim, kind)
    run_both(optim.Torch(cls, clip_norm=0.5, **settings), lambda p: cls(p, **settings), clip=0.5)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (schedules.Linear(0.1, 30, end=0.02), lambda o: S.LinearLR(o, 1, 0.2, 30)),
        (schedules.Cosine(0.1, 50, end=0.01), lambda o: S.CosineAnnealingLR(o, 50, 0.01)),
        (schedules.Step(0.1, 7, 0.5), lambda o: S.StepLR(o, 7, 0.5)),
        (schedules.OneCycle(0.1, 50), lambda o: S.OneCycleLR(o, 0.1, 50, cycle_momentum=False)),
        (schedules.Warmup(0.1, 10), lambda o: S.LinearLR(o, 0.1, 1, 9)),
        (
            schedules.Warmup(schedules.Cosine(0.1, 40), 10),
            lambda o: S.SequentialLR(o, [S.LinearLR(o, 0.1, 1, 9), S.CosineAnnealingLR(o, 40)], [10]),
        ),
        (lambda step: 0.1 / (1 + step), lambda o: S.LambdaLR(o, lambda step: 1 / (1 + step))),
    ],
    ids=["linear", "cosine", "step", "one-cycle", "warm-up", "warm-up-cosine", "function"],
)
def test_schedules(ours, theirs):
    session = run_both(optim.SGD(ours, 0.5), lambda p: torch.optim.SGD(p, 0.1, 0.5), scheduler=theirs)
    assert session.history.lr == [ours(step) for step in range(50)]


def test_accumulation():
    run_both(optim.Adam(0.01, clip_norm=0.3), lambda p: torch.optim.Adam(p, 0.01), 0.3, accumulate=3)


def test_changing_settings_keeps_the_moments():
    def change(step, session, p, theirs):
        if step == 20:
            session.optimizer = session.optimizer.replace(lr=0.02, momentum=0.5, weight_decay=0.1)
            theirs.param_groups[0].update(lr=0.02, momentum=0.5, weight_decay=0.1)

    session = run_both(optim.SGD(0.05, 0.9), lambda p: torch.optim.SGD(p, 0.05, 0.9), change=change)
    assert session.history.marks == [(20, "lr 0.05 → 0.02, momentum 0.9 → 0.5, weight_decay 0 → 0.1")]


def test_changing_kind_starts_afresh():
    def change(step, session, p, theirs):
        if kind := {15: "AdamW", 30: "RMSprop"}.get(step):
            session.optimizer = getattr(optim, kind)(0.003)
            return getattr(torch.optim, kind)(p.values(), 0.003)

    run_both(optim.SGD(0.05, 0.9), lambda p: torch.optim.SGD(p, 0.05, 0.9), change=change)


@pytest.mark.parametrize(
    "ours",
    [optim.AdamW(0.01, clip_norm=0.3), optim.Torch(torch.optim.AdamW, lr=0.01, clip_norm=0.3)],
    ids=["graph", "torch"],
)
def test_toggling_keeps_the_others_moments_and_gives_a_newcomer_its_own_step_count(ours):
    def change(step, session, p, theirs):
        if step in (10, 25):
            session.model.parameters["w1"].trainable = p["w1"].requires_grad = step == 25
            theirs.state.pop(p["w1"], None)

    run_both(ours, lambda p: torch.optim.AdamW(p, 0.01), 0.3, change=change)


@pytest.mark.parametrize("source", ["torchscript", "from_torch"])
def test_batch_norm_in_training_mode(source, tmp_path):
    torch.manual_seed(0)
    module = nn.Sequential(
        nn.Conv2d(1, 3, 3, bias=False),
        nn.BatchNorm2d(3, momentum=0.2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(12, 5, bias=False),
        nn.BatchNorm1d(5),
    )
    x = torch.randn(6, 1, 4, 4)
    form = {"training": torch.onnx.TrainingMode.TRAINING, "do_constant_folding": False}
    model = (
        ortlab.from_torch(module, x) if source == "from_torch" else ortlab.load(export(module, (x,), **form))
    )
    ortlab.to_torch(model, module)
    session, theirs = (
        ortlab.Session(model, "mse", optim.SGD(0.05)),
        torch.optim.SGD(module.parameters(), 0.05),
    )
    for _ in range(20):
        x, y = torch.randn(6, 1, 4, 4), torch.randn(6, 5)
        session.gradients(x, y), session.evaluate((x, y)), session.predict(x)
        loss = F.mse_loss(module(x), y)
        theirs.zero_grad(), loss.backward(), theirs.step()
        assert session.step(x, y) == pytest.approx(loss.item(), abs=1e-5)
    assert_close(weights(model), {n: v.numpy() for n, v in module.state_dict().items() if v.ndim}, 1e-5)
    expected = module.eval()(x).detach()
    model.save(tmp_path / "m.onnx")
    np.testing.assert_allclose(session.predict(x), expected, atol=1e-5)
    np.testing.assert_allclose(
        run_plain(tmp_path / "m.onnx", **dict.fromkeys(model.inputs, x.numpy()))[0], expected, atol=1e-5
    )
    assert session.evaluate((x, y))["loss"] == pytest.approx(F.mse_loss(expected, y).item(), abs=1e-5)


def test_batch_norm_in_inference_mode_keeps_its_statistics():
    model = ortlab.from_torch(nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)).eval(), torch.tensor(X))
    ortlab.Session(model).fit((X, Y))
    assert (
        not model.parameters["1.running_mean"].value.any()
        and (model.parameters["1.running_var"].value == 1).all()
    )
