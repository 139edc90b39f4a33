"""A loss that a user writes as a formula."""

import numpy as np
import pytest
import torch
from loss_checks import assert_matches, classes, in_torch, linear
from torch.nn import functional as F

import ortlab
from ortlab import losses
from ortlab.base import config
from support import graph, normal

X, Y = normal(13, 3), normal(13, 3, seed=1)


class _Quantile(losses.Loss):
    q: float = 0.5

    def formula(self, g, output, target):
        error = target - output
        return g.Max(self.q * error, (self.q - 1) * error)


def quantile(output, target):
    return torch.maximum(0.9 * (target - output), -0.1 * (target - output))


def test_a_formula_trains_shards_accumulates_and_reports_each_sample():
    assert_matches(_Quantile(0.9), X, Y, lambda y, t: quantile(y, t).mean())
    session = ortlab.Session(linear(3), _Quantile(0.9, scale=2))
    expected = 2 * quantile(torch.tensor(session.predict(X)), torch.tensor(Y)).mean(1)
    np.testing.assert_allclose(session.report((X, Y), 5).losses, expected, rtol=1e-5)


def test_a_formula_takes_sample_weights():
    weights = np.abs(normal(13))
    shares = torch.tensor(weights / weights.sum())
    assert_matches(_Quantile(0.9), X, Y, lambda y, t: quantile(y, t).mean(1) @ shares, sample_weight=weights)


class _Hinge(losses.Loss):
    def formula(self, g, output, target):
        own = g.GatherElements(output, g.Unsqueeze(target, [1]), axis=1)
        return g.ReduceSum(g.Relu(1 + output - own), [1], keepdims=0)


def test_a_formula_on_class_indices_is_a_classifier():
    labels = classes(3, 13)
    assert_matches(_Hinge(), X, labels, lambda y, t: 3 * F.multi_margin_loss(y, t) + 1)
    session = ortlab.Session(linear(3), _Hinge())
    names = np.array(["a", "b", "c"])[labels]
    assert session.evaluate((X, names))["accuracy"] == np.mean(session.predict(X).argmax(1) == labels)


class _Masked(losses.Loss):
    def formula(self, g, output, target):
        return g.Where(target > 0, abs(output - target), 0.0)

    def denominator(self, g, target):
        return target > 0


def test_pieces_of_a_batch_count_by_the_users_denominator():
    assert_matches(_Masked(), X, Y, lambda y, t: (y - t).abs()[t > 0].mean())


def test_a_formula_compares_with_a_number():
    class _Known(_Masked):
        def formula(self, g, output, target):
            return g.Where(target == 0, 0.0, abs(output - target))

        def denominator(self, g, target):
            return target != 0

    assert_matches(_Known(), X, Y.clip(0), lambda y, t: (y - t).abs()[t > 0].mean())


MEETING = {
    "centred": (lambda g, y, t: (y - g.ReduceMean(y, [0]) - t) ** 2, lambda y, t: (y - y.mean(0) - t) ** 2),
    "pairwise": (lambda g, y, t: g.Relu(y @ g.Transpose(t)), lambda y, t: (y @ t.T).relu()),
    "softmax": (lambda g, y, t: g.Softmax(y, axis=0) * t, lambda y, t: y.softmax(0) * t),
    "by size": (lambda g, y, t: y * t / g.as_float(g.dim(y, 0)), lambda y, t: y * t / len(y)),
    "target's mean": (lambda g, y, t: y * g.ReduceMean(t * t), lambda y, t: y * (t * t).mean()),
    "one number": (lambda g, y, t: g.Sqrt(g.ReduceMean((y - t) ** 2)), lambda y, t: F.mse_loss(y, t).sqrt()),
}


@pytest.mark.parametrize("name", MEETING)
@pytest.mark.parametrize("base", [losses.Loss, losses.MSE])
def test_a_loss_in_which_samples_meet_is_never_sharded(name, base):
    ours, theirs = MEETING[name]

    class _Meeting(base):
        def formula(self, g, output, target):
            return ours(g, output, target)

    assert_matches(_Meeting(), X, Y, lambda y, t: theirs(y, t).mean(), sharded=False, joint=False)


def test_a_declaration_outranks_the_proof_and_is_not_inherited_by_another_formula():
    class _Mean(losses.Loss):
        samples_meet = False

        def formula(self, g, output, target):
            return g.ReduceMean((output - target) ** 2)

    class _Root(_Mean):
        def formula(self, g, output, target):
            return g.Sqrt(super().formula(g, output, target))

    assert_matches(_Mean(), X, Y, F.mse_loss)
    assert_matches(_Root(), X, Y, lambda y, t: F.mse_loss(y, t).sqrt(), sharded=False, joint=False)
    with pytest.raises(ortlab.UsageError, match="takes no sample_weight"):
        ortlab.Session(linear(3), _Root()).step({"x": X, "labels": Y, "sample_weight": np.ones(13)})


def test_a_formula_reads_several_outputs_and_targets():
    class _Gaussian(losses.Loss):
        def formula(self, g, output, target):
            (mean, log_variance), (values, factors) = output, target
            return factors * (log_variance + (values - mean) ** 2 / g.Exp(log_variance))

    text = (
        "g (float[n, 3] x) => (float[n, 3] y, float[n, 3] s) { h = MatMul(x, w)  y = Add(h, b)  s = Tanh(y) }"
    )
    model = ortlab.load(graph(text, w=normal(3, 3), b=normal(3)))
    values, factors = torch.tensor(Y), torch.tensor(X).abs()
    value, _ = in_torch(
        model, X, lambda y: (factors * (y.tanh() + (values - y) ** 2 / y.tanh().exp())).mean()
    )
    session = ortlab.Session(model, _Gaussian(output=["y", "s"]))
    assert session.evaluate((X, (Y, abs(X))), batch_size=5)["loss"] == pytest.approx(value)
    assert session.step(X, (Y, abs(X))) == pytest.approx(value)


def test_a_session_file_holds_the_settings_and_asks_for_the_class(tmp_path, undoing_registrations):
    class Pinball(_Quantile):
        pass

    session = ortlab.Session(linear(3), Pinball(0.9))
    session.step(X, Y), session.save(tmp_path / "run"), session.export_step(tmp_path / "step")
    assert ortlab.Session.load(tmp_path / "run").loss == Pinball(0.9)
    assert config.code_of(session.loss) == "Pinball(q=0.9)" and not config.is_writable(session.loss)
    del config.DEFINED["Pinball"]
    with pytest.raises(ortlab.UsageError, match="the loss 'Pinball'"):
        ortlab.Session.load(tmp_path / "run")
    assert ortlab.Session.load(tmp_path / "run", loss=Pinball(0.9)).step(X, Y) == session.step(X, Y)


@pytest.mark.parametrize(
    "setting",
    [
        losses.Dice(include_background=False, weight=[1, 2], output="y"),
        losses.CrossEntropy(weight="balanced"),
        [losses.Focal(alpha=None), losses.Penalty(l1=0.1), losses.InBatchNegatives(temperature=0.1)],
        ortlab.optim.AdamW({"a.*": ortlab.schedules.Warmup(ortlab.schedules.Cosine(0.1, 9), 3), "*": 1}),
    ],
    ids=["dice", "balanced", "list", "optimizer"],
)
def test_settings_come_back_from_their_code_and_from_a_file(setting):
    from ortlab.export import settings

    assert config.is_writable(setting) and eval(config.code_of(setting), {"ortlab": ortlab}) == setting
    for each in setting if isinstance(setting, list) else [setting]:
        assert settings.decode(settings.encode(each, "loss"), {}) == each == type(each)(**each.get_config())


def test_mistakes_in_a_class_are_explained():
    class _NoReturn(losses.Loss):
        def formula(self, g, output, target):
            pass

    for loss, words in [(losses.Loss(), "has no formula"), (_NoReturn(), "must return a value")]:
        with pytest.raises(ortlab.UsageError, match=words):
            ortlab.Session(linear(3), loss).step(X, Y)
    with pytest.raises(ortlab.UsageError, match="Derive it from ortlab.losses.Loss"):
        type("_Other", (losses.CrossEntropy,), {"formula": _NoReturn.formula})
    with pytest.raises(ortlab.UsageError, match="reads one output"):
        losses.MSE(output=["a", "b"])
