"""Optimizers as formulas, and whose the state is."""

import dataclasses
from fnmatch import fnmatchcase

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import ortlab
from ortlab import optim, schedules
from ortlab.base import config
from support import assert_close, assert_same, detached, graph, mlp, normal, points, torch_twin, weights

X, Y = points(64)
RATES, DECAYS = {"w1": 0.002, "b*": 0.02, "*": 0.01}, {"b*": 0.0, "*": 0.2}


@pytest.fixture(autouse=True)
def forget_defined_rules():
    before = dict(config.DEFINED)
    yield
    config.DEFINED.clear()
    config.DEFINED.update(before)


def groups(p, names=None):
    def first(table, name):
        return next(value for pattern, value in table.items() if fnmatchcase(name, pattern))

    return [{"params": [p[n]], "lr": first(RATES, n), "weight_decay": first(DECAYS, n)} for n in names or p]


def fifty_steps(ours, make_theirs, tolerance=1e-5, compare_weights=True):
    session = ortlab.Session(mlp(), optimizer=ours)
    p, forward = torch_twin(session.model)
    theirs = make_theirs(p)
    for step in range(50):
        x, y = X[step % 4 :: 4], Y[step % 4 :: 4]
        loss = F.cross_entropy(forward(x), torch.tensor(y))
        loss.backward()
        for optimizer in theirs:
            optimizer.step(), optimizer.zero_grad()
        assert session.step(x, y) == pytest.approx(loss.item(), abs=tolerance)
    if compare_weights:
        assert_close(weights(session.model), detached(p), tolerance)
    return session


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.9}),
        ("SGD", {"momentum": 0.9, "nesterov": True}),
        ("Adam", {}),
        ("AdamW", {}),
        ("RMSprop", {"eps": 1e-3}),
        ("Adagrad", {}),
        ("Adagrad", {"lr_decay": 0.05, "initial_accumulator_value": 0.1}),
    ],
    ids=str,
)
@pytest.mark.parametrize("wrapped", [False, True], ids=["rule", "Torch"])
def test_rates_and_decays_by_pattern_are_torchs_groups(kind, settings, wrapped):
    cls, given = getattr(torch.optim, kind), {"lr": RATES, "weight_decay": DECAYS, **settings}
    ours = optim.Torch(cls, **given) if wrapped else getattr(optim, kind)(**given)
    history = fifty_steps(ours, lambda p: [cls(groups(p), **settings)]).history
    assert (
        history.rates == {pattern: [rate] * 50 for pattern, rate in RATES.items()}
        and history.lr == [0.01] * 50
    )


@pytest.mark.parametrize("settings", [{}, {"nesterov": False, "adjust_lr_fn": "match_rms_adamw"}], ids=str)
def test_muon_is_torchs_for_matrices_and_adamw_for_the_rest(settings, monkeypatch):
    def theirs(p):
        return [
            torch.optim.Muon(groups(p, ["w1", "w2"]), **settings),
            torch.optim.AdamW(groups(p, ["b1", "b2"])),
        ]

    # The head's gradient lacks a rank, and the iteration magnifies what rounding puts there 500 times. In
    # torch's bfloat16 that moves the weights, in a direction that no loss depends on.
    fifty_steps(optim.Muon(RATES, DECAYS, **settings), theirs, 2e-2, compare_weights=False)
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
    fifty_steps(optim.Muon(RATES, DECAYS, **settings), theirs, 1e-4)


def test_lion_is_the_papers_formula():
    class Paper(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for group in self.param_groups:
                (w,) = group["params"]
                m = self.state[w].get("m", 0)
                w -= group["lr"] * (torch.sign(0.9 * m + 0.1 * w.grad) + group["weight_decay"] * w)
                self.state[w]["m"] = 0.99 * m + 0.01 * w.grad

    fifty_steps(optim.Lion(RATES, weight_decay=DECAYS), lambda p: [Paper(groups(p), {})])


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"lr": {"w*": 0.1}}, "matches the weight 'b1'"),
        ({"lr": {"encoder.*": 0.1, "*": 0.1}}, r"'encoder\.\*' of lr matches no weight"),
        ({"weight_decay": {"*.bias": 0, "*": 0.1}}, "of weight_decay matches no weight"),
        ({"lr": {"*": -1}}, "at least 0"),
        ({"lr": {}}, "by pattern is a dict"),
    ],
)
def test_patterns_that_do_not_fit_are_refused(settings, words):
    with pytest.raises(ortlab.UsageError, match=words):
        ortlab.Session(mlp(), optimizer=optim.AdamW(**settings))


def test_a_weight_without_a_pattern_stops_the_step_when_it_is_unfrozen():
    session = ortlab.Session(mlp().freeze("b*"), optimizer=optim.SGD({"w*": 0.1}))
    session.model.unfreeze()
    with pytest.raises(ortlab.UsageError, match="b1"):
        session.step(X, Y)
    assert_same(weights(session.model), weights(mlp()))


def heavy_ball():
    class HeavyBall(optim.Optimizer):
        keep: float = 0.9

        def init(self, g, weight):
            return {"previous": weight}

        def update(self, g, weight, gradient, state, lr, step):
            return weight - lr * gradient + self.keep * (weight - state["previous"]), {"previous": weight}

    return HeavyBall


def test_a_users_rule_may_keep_the_old_weight_as_state():
    fifty_steps(heavy_ball()(0.02), lambda p: [torch.optim.SGD(p.values(), 0.02, 0.9)])


def test_a_users_rule_saves_and_resumes(tmp_path):
    rule = heavy_ball()
    session = ortlab.Session(mlp(), optimizer=rule({"w1": schedules.Cosine(0.05, 9), "*": 0.01}, keep=0.5))
    session.fit((X, Y))
    session.save(tmp_path / "run")
    resumed = ortlab.Session.load(tmp_path / "run")
    config.DEFINED.clear()
    with pytest.raises(ortlab.UsageError, match="optimizer 'HeavyBall'"):
        ortlab.Session.load(tmp_path / "run")
    passed = ortlab.Session.load(tmp_path / "run", optimizer=rule)
    assert resumed.fit((X, Y)) == passed.fit((X, Y)) == session.fit((X, Y))


def test_a_rule_may_look_at_a_whole_weight_and_be_a_dataclass():
    @dataclasses.dataclass(frozen=True)
    class Normalized(optim.Optimizer):
        def update(self, g, weight, gradient, state, lr, step):
            norm = g.ReduceL2(gradient, keepdims=0) if weight.rank > 1 else step
            return weight - lr * gradient / norm, {}

    session = ortlab.Session(mlp(), optimizer=Normalized(0.1))
    session.step(X, Y)
    before, slopes = weights(session.model), session.gradients(X, Y)
    session.step(X, Y)
    expected = {
        n: w - 0.1 * slopes[n] / (np.linalg.norm(slopes[n]) if w.ndim > 1 else 2) for n, w in before.items()
    }
    assert_close(weights(session.model), expected, 1e-6)
    with pytest.raises(dataclasses.FrozenInstanceError):
        session.optimizer.lr = 1


@pytest.mark.parametrize(
    ("update", "words"),
    [
        (lambda g, w, d: w - d, "new weight and a dict"),
        (lambda g, w, d: (w, {"m": d}), "init gives none"),
        (lambda g, w, d: (g.ReduceSum(w, keepdims=0), {}), "changes the shape"),
        (lambda g, w, d: (w - np.sqrt(d), {}), "failed with TypeError"),
        (lambda g, w, d: (w / (d * 0), {}), "was undone"),
    ],
)
def test_a_faulty_rule_is_explained_and_changes_nothing(update, words):
    class Faulty(optim.Optimizer):
        def update(self, g, weight, gradient, state, lr, step):
            return update(g, weight, gradient)

    session = ortlab.Session(mlp(), optimizer=Faulty())
    with pytest.raises(ortlab.Error, match=words):
        session.step(X, Y)
    assert_same(weights(session.model), weights(mlp()))


def two_heads():
    text = """g (float[n, 4] x) => (float[n, 3] ya, float[n, 3] yb) {
        t = MatMul(x, trunk)  h = Tanh(t)  ya = MatMul(h, a)  yb = MatMul(h, b) }"""
    return ortlab.load(graph(text, trunk=normal(4, 6), a=normal(6, 3), b=normal(6, 3, seed=1)))


@pytest.mark.parametrize("accumulate", [1, 2, 3])
@pytest.mark.parametrize("wrapped", [False, True], ids=["rule", "Torch"])
def test_steps_on_alternating_heads_keep_each_weights_moments_and_count(wrapped, accumulate):
    ours = optim.Torch(torch.optim.AdamW, 0.01) if wrapped else optim.AdamW(0.01)
    session = ortlab.Session(two_heads(), optimizer=ours, accumulate=accumulate)
    p = {name: torch.tensor(value, requires_grad=True) for name, value in weights(session.model).items()}
    theirs = torch.optim.AdamW(p.values(), 0.01)
    for step, heads in enumerate(["ab", "ab", "a", "ab", "b", "b", "a", "ab", "a"] * 2):
        session.step(X, {f"y{head}": Y for head in heads})
        hidden = (torch.tensor(X) @ p["trunk"]).tanh()
        (sum(F.cross_entropy(hidden @ p[head], torch.tensor(Y)) for head in heads) / accumulate).backward()
        if (step + 1) % accumulate == 0:
            theirs.step(), theirs.zero_grad()
    assert_close(weights(session.model), detached(p), 1e-5)


@pytest.mark.parametrize(
    "other", [optim.Torch(torch.optim.Muon), optim.SGD(1e45, 0.9)], ids=["refused", "diverging"]
)
def test_a_switch_that_fails_keeps_the_old_moments(other):
    hurt, spared = ortlab.Session(mlp()), ortlab.Session(mlp())
    hurt.step(X, Y), spared.step(X, Y)
    hurt.optimizer = other
    with pytest.raises(ortlab.Error):
        hurt.step(X, Y)
    hurt.optimizer = optim.AdamW()
    assert hurt.fit((X, Y)) == spared.fit((X, Y))
    assert_same(weights(hurt.model), weights(spared.model))


def test_a_torch_class_keeps_its_own_groups_under_a_schedule():
    class Grouped(torch.optim.SGD):
        def __init__(self, params, lr=0.1):
            first, *rest = params
            super().__init__([{"params": [first], "lr": lr / 10}, {"params": rest}], lr=lr)

    rate, slow = schedules.Warmup(0.2, 4), schedules.Warmup(0.02, 4)
    sessions = [
        ortlab.Session(mlp(), optimizer=each)
        for each in (optim.Torch(Grouped, rate), optim.SGD({"w1": slow, "*": rate}))
    ]
    for session in sessions:
        session.fit((X, Y), epochs=4)
    assert_close(*(weights(session.model) for session in sessions), 1e-6)


def test_the_rate_the_loss_and_accumulate_are_assignable():
    hot = np.eye(3, dtype=np.float32)[Y]
    changed, made = ortlab.Session(mlp()), ortlab.Session(mlp(), "mse", optim.AdamW(0.5), accumulate=2)
    changed.lr, changed.loss, changed.accumulate = 0.5, "mse", 2
    assert (changed.lr, changed.loss, changed.accumulate) == (0.5, ortlab.losses.MSE(), 2)
    assert changed.fit((X, hot), epochs=3) == made.fit((X, hot), epochs=3)
    with pytest.raises(ortlab.UsageError):
        changed.loss = "none such"
    changed.loss = "l1"
    assert changed.step(X, hot) == pytest.approx(np.abs(made.predict(X) - hot).mean())


@pytest.mark.parametrize(
    ("optimizer", "words"),
    [
        (optim.SGD(0.1, 0.9, nesterov=True), "Nesterov"),
        (optim.Lion(), "neither SGD's nor AdamW's"),
        (optim.AdamW(RATES), "one rate"),
    ],
)
def test_what_the_on_device_api_cannot_run_is_refused_with_the_reason(optimizer, words, tmp_path):
    with pytest.raises(ortlab.UsageError, match=words):
        ortlab.Session(mlp(), optimizer=optimizer).export_artifacts(tmp_path)
