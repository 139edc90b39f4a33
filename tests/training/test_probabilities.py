"""Outputs that are probabilities, in the spellings of scikit-learn, TensorFlow and JAX."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import ortlab
from ortlab.losses import BCE, CrossEntropy
from support import graph, normal, run_plain

X, W, V = normal(12, 4), normal(4, 6), normal(6, 3)
LABELS = np.arange(12) % 3
SOFTMAX = {
    "jax2tf": """m = ReduceMax<keepdims=0>(z, last)  m2 = Max(lowest, m)  m3 = Reshape(m2, column)
        d = Sub(z, m3)  e = Exp(d)  s = ReduceSum<keepdims=0>(e, last)  s2 = Reshape(s, column)
        size = Shape(e)  s3 = Expand(s2, size)  p = Div(e, s3)""",
    "reciprocal": "e = Exp(z)  s = ReduceSum(e, last)  r = Reciprocal(s)  p = Mul(r, e)",
    "log-sum-exp": "t = ReduceLogSumExp(z, last)  d = Sub(z, t)  p = Exp(d)",
    "shifted log-sum-exp": """m = ReduceMax(z, last)  c = Sub(z, m)  e = Exp(c)  s = ReduceSum(e, last)
        l = Log(s)  t = Add(l, m)  d = Sub(z, t)  p = Exp(d)""",
    "of LogSoftmax": "l = LogSoftmax(z)  p = Exp(l)",
    "L1 norm": "e = Exp(z)  p = LpNormalization<p=1>(e)",
    "cast": "q = Softmax(z)  d = Cast<to=11>(q)  p = Cast<to=1>(d)",
    "rearranged": """t = Transpose(z)  q = Softmax<axis=0>(t)  u = Unsqueeze(q, last)
        v2 = Flatten(u)  p = Transpose(v2)""",
    "gathered": "q = Softmax(z)  p = Gather<axis=1>(q, every)",
}
LOGARITHMS = {
    "LogSoftmax": "p = LogSoftmax(z)",
    "jax": """m = ReduceMax(z, last)  c = Sub(z, m)  e = Exp(c)  s = ReduceSum(e, last)
        l = Log(s)  p = Sub(c, l)""",
    "Log": "q = Softmax(z)  p = Log(q)",
}
OTHERS = {
    "clipped": "q = Softmax(z)  p = Clip(q, low)",
    "one against the rest": "q = Sigmoid(z)  a = Abs(q)  s = ReduceSum(a, last)  p = Div(q, s)",
    "guarded": "q = Softplus(z)  s = ReduceSum(q, last)  t = Add(s, small)  p = Div(q, t)",
    "ensemble": "a = Softmax(z)  n = Neg(z)  b = Softmax(n)  p = Mean(a, b)",
    "in a branch": """m = ReduceMax<keepdims=0>(x)  c = Less(lowest, m)  p = If(c) <
        then_branch = a () => (float[] q) { q = Softmax(z) },
        else_branch = b () => (float[] r) { r = Softmax(z) }>""",
}
SIGMOID = {
    "plain": "p = Sigmoid(z)",
    "jax": "n = Neg(z)  e = Exp(n)  d = Add(one, e)  p = Div(one, d)",
    "of exp": "e = Exp(z)  d = Add(e, one)  p = Div(e, d)",
    "complement": "n = Neg(z)  q = Sigmoid(n)  p = Sub(one, q)",
    "split and joined": "q = Sigmoid(z)  a, b = Split<axis=1, num_outputs=2>(q)  p = Concat<axis=1>(a, b)",
}


def classifier(tail, gain=1.0, output="float[n, 3] p"):
    numbers = {"lowest": -np.inf, "low": 0.05, "small": 1e-6, "one": 1, "half": 0.5}
    return graph(
        f"g (float[n, 4] x) => ({output}) {{ a0 = MatMul(x, w)  h = Tanh(a0)  z = MatMul(h, v)  {tail} }}",
        w=W,
        v=V * np.float32(gain),
        last=np.array([1]),
        column=np.array([-1, 1]),
        square=np.array([3, 3]),
        every=np.arange(3),
        **{name: np.float32(number) for name, number in numbers.items()},
    )


def assert_like_torch(source, loss, target, function, gain=1.0):
    v = torch.tensor(V * np.float32(gain), requires_grad=True)
    expected = function(torch.tensor(np.tanh(X @ W)) @ v, torch.tensor(target))
    expected.backward()
    session = ortlab.Session(ortlab.load(source), loss, threads=1)
    np.testing.assert_allclose(session.gradients(X, target)["v"], v.grad, atol=1e-4)
    assert session.step(X, target) == pytest.approx(expected.item(), rel=1e-4)


@pytest.mark.parametrize("tail", [*SOFTMAX.values(), *LOGARITHMS.values()], ids=[*SOFTMAX, *LOGARITHMS])
def test_a_softmax_trains_from_its_logits_even_where_it_rounds_to_zero(tail):
    assert_like_torch(classifier(tail, 60), "cross_entropy", LABELS, F.cross_entropy, 60)


@pytest.mark.parametrize("tail", OTHERS.values(), ids=OTHERS)
def test_other_probabilities_give_minus_log_p(tail):
    source = classifier(tail)
    (p,), session = run_plain(source, x=X), ortlab.Session(ortlab.load(source), threads=1)
    assert session.evaluate((X, LABELS))["loss"] == pytest.approx(-np.log(p[range(12), LABELS]).mean(), 1e-5)
    assert session.check_gradients(X, LABELS).ok


@pytest.mark.parametrize("tail", SIGMOID.values(), ids=SIGMOID)
def test_a_sigmoid_trains_from_its_logits(tail):
    target = np.float32(normal(12, 3) > 0)
    assert_like_torch(classifier(tail, 60), "bce", target, F.binary_cross_entropy_with_logits, 60)


@pytest.mark.parametrize(
    ("tail", "to_probability"),
    [("t = Tanh(z)  u = Add(t, one)  p = Mul(u, half)", np.asarray), ("p = LogSoftmax(z)", np.exp)],
)
def test_accuracy_follows_the_same_reading(tail, to_probability):
    source, target = classifier(tail, 0.5), np.float32(normal(12, 3) > 0)
    p = to_probability(run_plain(source, x=X)[0])
    expected = {"loss": -np.log(np.where(target, p, 1 - p)).mean(), "accuracy": np.mean((p > 0.5) == target)}
    assert ortlab.Session(ortlab.load(source), "bce").evaluate((X, target)) == pytest.approx(expected, 1e-4)


def test_unproved_probabilities_warn_until_the_user_says():
    source = classifier("e = Exp(z)  ones = Expand(one, square)  s = MatMul(e, ones)  p = Div(e, s)")
    with pytest.warns(UserWarning, match="looks like probabilities.*from_logits=False"):
        ortlab.Session(ortlab.load(source)).step(X, LABELS)
    assert_like_torch(source, CrossEntropy(from_logits=False), LABELS, F.cross_entropy)


def test_a_sum_that_is_spread_along_the_wrong_axis_is_no_softmax():
    source = classifier("e = Exp(z)  s = ReduceSum<keepdims=0>(e, last)  p = Div(e, s)")
    expected = F.cross_entropy(torch.tensor(run_plain(source, x=X[:3])[0]), torch.tensor(LABELS[:3]))
    assert ortlab.Session(ortlab.load(source)).step(X[:3], LABELS[:3]) == pytest.approx(expected.item(), 1e-4)


def test_a_classifier_that_gives_only_an_index():
    source = classifier("q = Softmax(z)  p = ArgMax<axis=1, keepdims=0>(q)", output="int64[n] p")
    assert_like_torch(source, "cross_entropy", LABELS, F.cross_entropy)
    assert ortlab.Session(ortlab.load(source)).evaluate((X, run_plain(source, x=X)[0]))["accuracy"] == 1
    assert ortlab.load(source).replace_head(5).parameters["head.weight"].shape == (5, 6)


@pytest.mark.parametrize("tail", [*SOFTMAX.values(), *LOGARITHMS.values(), *list(OTHERS.values())[:3]])
def test_a_new_head_takes_the_features(tail):
    model = ortlab.load(classifier(tail)).replace_head(5)
    assert [model.parameters[name].shape for name in model.trainable] == [(4, 6), (5, 6), (5,)]
    p = ortlab.Predictor(model, threads=1)(X)
    np.testing.assert_allclose((np.exp(p) if tail in LOGARITHMS.values() else p).sum(1), 1, 1e-5)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_weights_and_reductions_are_torchs(reduction):
    source, factors, soft = (
        classifier("p = Identity(z)"),
        torch.tensor([1.0, 2, 4]),
        np.eye(3, dtype="f")[LABELS],
    )
    form = {"weight": factors, "reduction": reduction}
    for target in (np.where(np.arange(12) < 2, -100, LABELS), soft):
        loss = CrossEntropy(**form, label_smoothing=0.1)
        assert_like_torch(
            source, loss, target, lambda z, y: F.cross_entropy(z, y, **form, label_smoothing=0.1)
        )
    assert_like_torch(
        source, BCE(**form), soft, lambda z, y: F.binary_cross_entropy_with_logits(z, y, **form)
    )
