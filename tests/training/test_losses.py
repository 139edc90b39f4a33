import gc

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import ortlab
from ortlab import losses
from support import assert_close, detached, graph, mlp, normal, points, torch_twin, weights

CLASS_WEIGHTS = torch.tensor([0.5, 2.0, 1.0])


def scaling(shape, tail="y = Identity(z)", dims=None):
    """y = x * weight + bias: any output shape, and gradients that depend on every element."""
    dims = dims or ", ".join(["n", *map(str, shape[1:])])
    text = f"g (float[{dims}] x) => (float[{dims}] y) {{ h = Mul(x, weight)  z = Add(h, bias)  {tail} }}"
    return ortlab.load(graph(text, weight=normal(*shape[1:]), bias=normal(*shape[1:], seed=1)))


def fifty_steps(model, ours, theirs, shape, make_target, spread=1):
    p = {name: torch.tensor(value, requires_grad=True) for name, value in weights(model).items()}
    session, sgd = ortlab.Session(model, ours, ortlab.optim.SGD(0.1)), torch.optim.SGD(p.values(), 0.1)
    torch.manual_seed(0)
    for _ in range(50):
        x, target = spread * torch.randn(shape), make_target()
        loss = theirs(x * p["weight"] + p["bias"], target)
        sgd.zero_grad(), loss.backward(), sgd.step()
        assert session.step(x, target) == pytest.approx(loss.item(), rel=1e-5, abs=1e-5)
    assert_close(weights(model), detached(p), 1e-5)


@pytest.mark.parametrize("soft", [False, True], ids=["indices", "soft"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"weight": CLASS_WEIGHTS},
        {"label_smoothing": 0.2},
        {"weight": CLASS_WEIGHTS, "label_smoothing": 0.2},
    ],
    ids=list,
)
@pytest.mark.parametrize(
    ("shape", "axis"), [((6, 3), 1), ((2, 5, 3), 2), ((2, 3, 4, 5), 1)], ids=["NC", "NTV", "NCHW"]
)
def test_cross_entropy(shape, axis, options, soft):
    def target():
        if soft:
            return torch.randn(shape).softmax(axis)
        labels = torch.randint(3, shape[:axis] + shape[axis + 1 :])
        labels.view(-1)[::3] = -100
        return labels

    def theirs(z, t):
        return F.cross_entropy(z.movedim(axis, 1), t.movedim(axis, 1) if soft else t, **options)

    fifty_steps(scaling(shape), losses.CrossEntropy(**options), theirs, shape, target)


def log_cosh(output, target):
    return (output - target).cosh().log().mean() + 0.1 * (output * output.detach()).mean()


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("mse", F.mse_loss),
        ("l1", F.l1_loss),
        ("huber", F.huber_loss),
        (losses.Huber(delta=0.3), lambda z, t: F.huber_loss(z, t, delta=0.3)),
        ("bce", F.binary_cross_entropy_with_logits),
        (
            losses.BCE(pos_weight=CLASS_WEIGHTS),
            lambda z, t: F.binary_cross_entropy_with_logits(z, t, pos_weight=CLASS_WEIGHTS),
        ),
        (["mse", losses.L1(scale=0.5)], lambda z, t: F.mse_loss(z, t) + 0.5 * F.l1_loss(z, t)),
        (log_cosh, log_cosh),
        (torch.nn.SmoothL1Loss(), F.smooth_l1_loss),
        pytest.param("MSELoss", F.mse_loss, marks=pytest.mark.training_wheel),
        pytest.param(
            "BCEWithLogitsLoss", F.binary_cross_entropy_with_logits, marks=pytest.mark.training_wheel
        ),
    ],
)
def test_elementwise_losses(ours, theirs, in_empty_folder):
    if isinstance(ours, str) and ours.endswith("Loss"):
        from onnxruntime.training import onnxblock

        ours = getattr(onnxblock.loss, ours)()
    fifty_steps(scaling((6, 3)), ours, theirs, (6, 3), lambda: torch.rand(6, 3))


@pytest.mark.parametrize(
    ("tail", "ours", "theirs", "target"),
    [
        ("y = Softmax(z)", "cross_entropy", F.cross_entropy, lambda: torch.randint(3, (6,))),
        ("p = Softmax(z)  y = Flatten(p)", "cross_entropy", F.cross_entropy, lambda: torch.randint(3, (6,))),
        ("y = LogSoftmax(z)", "cross_entropy", F.cross_entropy, lambda: torch.randint(3, (6,))),
        ("y = Sigmoid(z)", "bce", F.binary_cross_entropy_with_logits, lambda: torch.rand(6, 3).round()),
    ],
)
def test_probabilities_train_from_their_logits_even_when_saturated(tail, ours, theirs, target):
    fifty_steps(scaling((6, 3), tail), ours, theirs, (6, 3), target, spread=1)
    x, t = 200 * torch.randn(6, 3), target()
    expected = theirs(x * torch.tensor(normal(3)) + torch.tensor(normal(3, seed=1)), t).item()
    assert ortlab.Session(scaling((6, 3), tail), ours).step(x, t) == pytest.approx(expected, rel=1e-5)


def test_an_ambiguous_class_axis_is_asked_for():
    x, labels = normal(2, 3, 3), np.zeros((2, 3), int)
    with pytest.raises(ortlab.DataError, match="class_axis"):
        ortlab.Session(scaling(x.shape)).step(x, labels)
    z = torch.tensor(x * normal(3, 3) + normal(3, 3, seed=1))
    for axis in (1, -1):
        session = ortlab.Session(scaling(x.shape), losses.CrossEntropy(class_axis=axis))
        assert session.step(x, labels) == pytest.approx(
            F.cross_entropy(z.movedim(axis, 1), torch.tensor(labels)).item()
        )


def test_a_free_length_that_equals_the_number_of_classes_is_no_doubt():
    model = ortlab.load(
        graph("g (float[n, t, 3] x) => (float[n, t, 3] y) { y = MatMul(x, w) }", w=normal(3, 3))
    )
    x, labels = normal(2, 3, 3), np.ones((2, 3), int)
    expected = F.cross_entropy(torch.tensor(x @ normal(3, 3)).mT, torch.tensor(labels)).item()
    assert ortlab.Session(model).step(x, labels) == pytest.approx(expected)


def two_heads():
    text = (
        "g (float[n, 4] x) => (float[n, 3] kind, float[n, 1] size) { kind = MatMul(x, a)  size = MatMul(x, "
        "b) }"
    )
    return ortlab.load(graph(text, a=normal(4, 3), b=normal(4, 1)))


def test_several_outputs():
    (x, y), sizes = points(10), normal(10)
    kind = F.cross_entropy(torch.tensor(x @ normal(4, 3)), torch.tensor(y)).item()
    size = np.mean(((x @ normal(4, 1))[:, 0] - sizes) ** 2)
    session = ortlab.Session(two_heads(), {"kind": "cross_entropy", "size": losses.MSE(scale=0.25)})
    target = {"size": sizes, "kind": y}
    assert session.evaluate((x, target), batch_size=4) == pytest.approx(
        {"loss": kind + 0.25 * size, "kind_accuracy": 1}
    )
    assert session.step(x, target) == pytest.approx(kind + 0.25 * size)

    one = ortlab.Session(two_heads(), "mse")
    with pytest.raises(ortlab.UsageError, match="Say which"):
        one.step(x, sizes)
    assert one.step(x, {"size": sizes}) == pytest.approx(size)
    np.testing.assert_array_equal(
        one.model.parameters["a"].value, normal(4, 3)
    )  # As in torch: no decay either.


def test_a_loss_in_the_graph():
    text = """g (float[n, 4] x, int64[n] labels) => (float loss, float[n, 3] scores) {
        scores = MatMul(x, w)  loss = SoftmaxCrossEntropyLoss(scores, labels)
    }"""
    session, (x, y) = ortlab.Session(ortlab.load(graph(text, w=normal(4, 3)))), points(10)
    expected = F.cross_entropy(torch.tensor(x @ normal(4, 3)), torch.tensor(y)).item()
    assert session.evaluate(((x, y), None), batch_size=4)["loss"] == pytest.approx(expected)
    assert session.step((x, y)) == pytest.approx(expected)
    with pytest.raises(ortlab.DataError, match="class 1000000"):
        session.step((x, np.full(10, 10**6)))


@pytest.mark.training_wheel
def test_onnxblock_losses_leave_the_users_temp_file_alone(in_empty_folder):
    from onnxruntime.training import onnxblock

    class Both(onnxblock.Block):
        def build(self, kind, size):
            return onnxblock.blocks.Add()(
                onnxblock.loss.CrossEntropyLoss()(kind, "y"), onnxblock.loss.MSELoss()(size, "sizes")
            )

    (in_empty_folder / "temp.onnx").write_text("mine")
    (x, y), sizes = points(10), normal(10)
    session = ortlab.Session(two_heads(), Both(), onnxblock.optim.AdamW())
    ours = ortlab.Session(two_heads(), {"kind": "cross_entropy", "size": "mse"})
    assert_close(session.gradients(x, (y, sizes)), ours.gradients(x, (y, sizes)), 1e-6)
    with pytest.raises(ortlab.DataError, match="has 3 classes"):
        session.step(x, (y + 3, sizes))
    del session
    gc.collect()
    assert [path.read_text() for path in in_empty_folder.iterdir()] == ["mine"]


def test_means_and_metrics_do_not_depend_on_the_batches():
    from sklearn.metrics import f1_score

    def f1(output, target):
        return f1_score(target, output.argmax(1), average="macro")

    model, (x, y) = mlp(), points(37)
    z = torch_twin(model)[1](x).detach()
    loss = F.cross_entropy(z, torch.tensor(y), weight=CLASS_WEIGHTS).item()
    session = ortlab.Session(
        model, losses.CrossEntropy(weight=CLASS_WEIGHTS), ortlab.optim.SGD(0), metrics=["accuracy", f1]
    )
    expected = {"loss": loss, "accuracy": np.mean(z.numpy().argmax(1) == y), "f1": f1(z.numpy(), y)}
    assert session.evaluate((x, y), batch_size=16) == pytest.approx(expected)
    assert session.fit((x, y), batch_size=16).epochs[0]["loss"] == pytest.approx(loss)
