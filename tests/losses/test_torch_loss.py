"""`losses.Torch` runs in torch, between the halves of the graph."""

from collections import Counter

import numpy as np
import pytest
import torch
from loss_checks import assert_matches, classes, in_torch, linear
from torch.nn import functional as F

import ortlab
from ortlab import losses
from support import assert_close, assert_same, export, graph, mlp, normal, points, weights

X, Y = normal(13, 3), normal(13, 3, seed=1)
PYTHON = {
    "len": lambda y, t: ((y - t) ** 2).sum() / len(y),
    "loop": lambda y, t: sum((y[at] - t[at]).abs().mean() for at in range(len(y))) / len(y),
    "in place": lambda y, t: y.sub_(t).square().mean(),
}


@pytest.mark.parametrize("name", PYTHON)
def test_any_python_holds_at_every_batch_size(name):
    assert_matches(losses.Torch(PYTHON[name]), X, Y, PYTHON[name], sharded=False)


def test_sample_weights_need_a_value_for_each_sample():
    factors = np.abs(normal(13))
    each, shares = torch.nn.L1Loss(reduction="none"), torch.tensor(factors / factors.sum())
    assert_matches(each, X, Y, lambda y, t: each(y, t).mean(1) @ shares, sharded=False, sample_weight=factors)
    with pytest.raises(ortlab.UsageError, match="reduction='none'"):
        ortlab.Session(linear(3), F.l1_loss).step({"x": X, "labels": Y, "sample_weight": factors})


def ctc(output, texts):
    steps = [output.shape[1]] * len(output)
    return F.ctc_loss(
        output.log_softmax(2).transpose(0, 1), torch.cat(texts).long(), steps, [len(t) for t in texts]
    )


def test_ragged_targets_arrive_as_lists_even_where_a_batch_is_even():
    x, texts, seen = normal(5, 7, 4), [[1, 2], [3, 3], [], [2, 1, 3], [1]], []
    session = ortlab.Session(linear(7, 4), ctc, metrics={"seen": lambda y, t: seen.append(t) or len(y)})
    value, gradients = in_torch(session.model, x, lambda y: ctc(y, list(map(torch.tensor, texts))))
    assert session.evaluate((x, texts), batch_size=2) == pytest.approx({"loss": value, "seen": 5})
    assert [row.tolist() for row in seen[0]] == texts
    assert_close(session.gradients(x, texts), gradients, 1e-5)
    alone = [session.evaluate([(x[[at]], [texts[at]])])["loss"] for at in range(5)]
    np.testing.assert_allclose(session.report((x, texts)).losses, alone, rtol=1e-5)


def test_several_outputs_and_a_list_of_dicts():
    def detection(outputs, targets):
        terms = [
            F.l1_loss(boxes[own["at"]], own["boxes"], reduction="sum") + scores.square().mean()
            for boxes, scores, own in zip(*outputs, targets, strict=True)
        ]
        return sum(terms) / len(terms)

    text = """g (float[n, 5, 4] x) => (float[n, 5, 4] boxes, float[n, 5, 4] scores) {
        h = MatMul(x, w)  boxes = Add(h, b)  scores = Tanh(boxes) }"""
    model, x = ortlab.load(graph(text, w=normal(4, 4), b=normal(4))), normal(3, 5, 4)
    targets = [{"at": np.arange(count), "boxes": normal(count, 4)} for count in (2, 0, 3)]
    tensors = [{key: torch.tensor(each) for key, each in own.items()} for own in targets]
    value, gradients = in_torch(model, x, lambda y: detection((y, y.tanh()), tensors))
    session = ortlab.Session(model, [losses.Torch(detection, output=["boxes", "scores"]), losses.Penalty()])
    assert_close(session.gradients(x, targets), gradients, 1e-5)
    assert session.evaluate((x, targets), batch_size=2)["loss"] == pytest.approx(value)


def convolutional():
    torch.manual_seed(0)
    nn = torch.nn
    layers = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(16, 16, 3)
    module = nn.Sequential(*layers, nn.Flatten(), nn.Dropout(0.5), nn.Linear(16, 3))
    options = {"training": torch.onnx.TrainingMode.TRAINING, "do_constant_folding": False}
    return ortlab.load(export(module, (torch.zeros(2, 3, 8, 8),), **options))


def test_the_halves_take_the_built_in_losss_steps_and_run_no_node_twice(monkeypatch):
    from ortlab.runtime import api

    opened, open_session, model = [], api.open_session, convolutional()
    x, labels = normal(6, 3, 8, 8), classes(3, 6)
    sessions = [
        ortlab.Session(model.copy(), loss, ortlab.optim.SGD(0.1))
        for loss in ("cross_entropy", F.cross_entropy)
    ]
    monkeypatch.setattr(
        api, "open_session", lambda graph, *rest: opened.append(graph) or open_session(graph, *rest)
    )
    counts = []
    for session in sessions:
        opened.clear(), session.gradients(x, labels)
        nodes = (node for each in opened for node in each.graph.node)
        counts.append(Counter(n.op_type for n in nodes if n.doc_string == "forward" and n.op_type != "Shape"))
        session.fit((x, labels), epochs=3)
    assert counts[0] == counts[1] and counts[0]["Conv"] >= 2
    assert sessions[0].history.loss == pytest.approx(sessions[1].history.loss, rel=1e-5)
    assert_close(*(weights(session.model) for session in sessions), 1e-5)


def test_the_tools_that_look_into_a_step_work_through_the_halves():
    (x, y), (ours, built_in) = points(12), (ortlab.Session(mlp(), loss) for loss in (F.cross_entropy, None))
    assert_close(ours.input_gradients(x, y), built_in.input_gradients(x, y), 1e-6)
    assert ours.check_gradients(x, y).ok and ours.profile(x, y, runs=1)
    sizes = [[layer.gradient or 0 for layer in each.health(x, y).layers] for each in (ours, built_in)]
    assert sizes[0] == pytest.approx(sizes[1], rel=1e-4) and any(sizes[0])
    with pytest.raises(ortlab.DivergedError, match="first NaN came from the loss"):
        ortlab.Session(linear(3), lambda y, t: y.sqrt().mean()).step(X, Y)
    with pytest.raises(ortlab.DivergedError, match=r"came from the node .* \(Log\)"):
        ortlab.Session(linear(3, tail="y = Log(z)"), F.mse_loss).step(X, Y)


def test_the_training_graph_shows_torch_between_its_halves():
    from ortlab.drawing.explorer import Explorer

    explorer = Explorer(model := mlp(), ortlab.Session(model, F.cross_entropy))
    explorer.show(training=True, shape_nodes=False)
    leaves = list(explorer.outline.root.leaves())
    assert [item.phase for item in leaves if item.op.endswith("Torch")] == ["loss"]
    assert {name for item in leaves for name in item.gradients} == set(model.trainable)


def test_a_frozen_part_is_cached_under_a_torch_loss_too():
    sessions = [
        ortlab.Session(ortlab.toys.mlp([4, 512, 512, 3]).train_only("head.*"), loss)
        for loss in (None, F.cross_entropy)
    ]
    first, second = (session.fit(points(20), epochs=2, batch_size=8).loss for session in sessions)
    assert first == pytest.approx(second, rel=1e-5)


@pytest.mark.parametrize(
    ("function", "error", "words"),
    [
        (lambda y, t: y[99], ortlab.DataError, r"raised IndexError.*output \[13, 3\].*float32 \[13, 3\]"),
        (lambda y, t: None, ortlab.UsageError, "must return a tensor"),
        (lambda y, t: (y - t).abs().mean().item(), ortlab.UsageError, "has no gradient"),
    ],
)
def test_a_faulty_function_is_explained_and_changes_nothing(function, error, words):
    session = ortlab.Session(linear(3), function)
    with pytest.raises(error, match=words):
        session.step(X, Y)
    assert_same(weights(session.model), weights(linear(3)))


@pytest.mark.parametrize(
    "function",
    [
        lambda y, t: F.cross_entropy(y[0::2] @ y[1::2].T, torch.arange(len(y) // 2)),
        lambda y, t: F.cross_entropy(y @ t.T, torch.arange(len(y))),
    ],
    ids=["fails alone", "is 0 alone"],
)
def test_a_report_says_that_a_loss_has_no_value_for_one_sample(function):
    session, data = ortlab.Session(linear(3), function), (X[:12], Y[:12])
    report = session.report(data)
    assert np.isnan(report.losses).all() and report.scores()["loss"] == session.evaluate(data)["loss"]
    assert report._repr_png_().startswith(b"\x89PNG")
    with pytest.raises(ortlab.UsageError, match="none for one sample"):
        report.worst()


@pytest.mark.slow
def test_an_export_traces_the_function(tmp_path):
    import onnxruntime
    from safetensors.numpy import load_file

    session = ortlab.Session(
        linear(3), lambda y, t: ((y - t) ** 4).sum() / y.shape[0], ortlab.optim.SGD(0.001)
    )
    with pytest.raises(ortlab.UsageError, match="Take a step first"):
        session.export_step(tmp_path)
    session.step(X[:1], Y[:1]), session.export_step(tmp_path)
    step = onnxruntime.InferenceSession(tmp_path / "step.onnx")
    state = load_file(tmp_path / "state.safetensors")
    (loss,) = step.run(["loss"], {"x": X, "target": Y, "lr": np.array(0.001, np.float32)} | state)
    assert loss == pytest.approx(session.step(X, Y), rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "function",
    [
        PYTHON["len"],
        lambda y, t: F.mse_loss(y, t) * (2 if y.shape[0] > 100 else 1),
        lambda y, t: F.mse_loss(y, t) if y.sum() > 0 else F.l1_loss(y, t),
    ],
    ids=["len", "a branch on a size", "a branch on a value"],
)
def test_an_export_refuses_a_trace_that_does_not_hold(function, tmp_path):
    session = ortlab.Session(linear(3), function)
    session.step(X, Y)
    with pytest.raises(ortlab.ModelError, match="Write it with tensor operations alone"):
        session.export_step(tmp_path / "step")
    assert not list(tmp_path.glob("step/*"))
