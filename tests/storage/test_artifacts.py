"""The untouched `onnxruntime.training.api` is the oracle."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import ortlab
from ortlab import optim
from ortlab.runtime.optimizer import write_graph
from support import assert_close, export, mlp, mlp_graph, normal, points, run_plain, weights

api, artifacts, onnxblock = (
    pytest.importorskip(f"onnxruntime.training.{n}") for n in ("api", "artifacts", "onnxblock")
)
X, Y = points()
pytestmark = pytest.mark.usefixtures("in_empty_folder")  # onnxblock deletes temp.onnx wherever it runs.


class Device:
    def __init__(self, folder, lr, suffix="onnx"):
        self.state = api.CheckpointState.load_checkpoint(f"{folder}/checkpoint")
        self.module = api.Module(
            f"{folder}/training_model.{suffix}", self.state, f"{folder}/eval_model.{suffix}"
        )
        self.optimizer = api.Optimizer(f"{folder}/optimizer_model.{suffix}", self.module)
        self.optimizer.set_learning_rate(lr)

    def step(self, *batch):
        loss = self.module(*batch)
        self.optimizer.step(), self.module.lazy_reset_grad()
        return float(loss)

    def weights(self):
        return {name: parameter.data.copy() for name, parameter in self.state.parameters}


def assert_train_alike(session, device, batch=(X, Y), steps=20):
    np.testing.assert_allclose(
        [device.step(*batch) for _ in range(steps)], [session.step(*batch) for _ in range(steps)], atol=1e-6
    )
    ours = {
        each.initializer: each.value for each in session.model.parameters.values() if each.kind != "constant"
    }
    assert_close(device.weights(), ours, 1e-6)


@pytest.mark.parametrize(
    "extras", [{}, {"weight_decay": 0.1, "clip_norm": 0.3}], ids=["plain", "decay and clipping"]
)
@pytest.mark.parametrize(
    "optimizer",
    [optim.SGD(0.1), optim.SGD(0.05, 0.9), optim.Adam(0.01), optim.AdamW(0.01), optim.RMSprop(0.003)],
    ids=repr,
)
def test_exported_artifacts_train_alike(optimizer, extras):
    session = ortlab.Session(mlp().freeze("b1"), optimizer=optimizer.replace(**extras))
    session.export_artifacts("out")
    assert ortlab.Session.from_artifacts("out").optimizer == session.optimizer
    device = Device("out", optimizer.lr)
    assert_train_alike(session, device)
    assert float(device.module.eval()(X, Y)) == pytest.approx(session.evaluate((X, Y))["loss"])
    device.module.export_model_for_inferencing("tuned.onnx", ["logits"])
    np.testing.assert_allclose(run_plain("tuned.onnx", x=X)[0], session.predict(X), atol=1e-5)


def test_batch_norm_statistics_move_on_the_device_and_come_back():
    module = nn.Sequential(
        nn.Conv2d(1, 3, 3, bias=False),
        nn.BatchNorm2d(3),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(12, 2),
    )
    batch = normal(5, 1, 6, 6), normal(5, 2)
    session = ortlab.Session(ortlab.from_torch(module, batch[0]), "mse", optim.SGD(0.1))
    session.export_artifacts("out")
    device = Device("out", 0.1)
    assert_train_alike(session, device, batch)
    assert device.weights()["1.running_mean"].any()
    api.CheckpointState.save_checkpoint(device.state, "out/checkpoint")
    back = ortlab.Session.from_artifacts("out")
    assert back.model.trainable == session.model.trainable
    assert back.step(*batch) == pytest.approx(session.step(*batch), abs=1e-6)


@pytest.mark.parametrize("name", ["LSTM", "TransformerEncoder", "UNet-bilinear"])
def test_larger_graphs_survive_the_runtimes_own_optimizer(name):
    from architectures import build

    module, inputs, free = build(name)
    session = ortlab.Session(ortlab.load(export(module, inputs(2, 2), free=free)), "mse", optim.SGD(0.05))
    x = inputs(3, 2)[0].numpy()
    session.export_artifacts("out")
    assert_train_alike(session, Device("out", 0.05), (x, normal(*session.predict(x).shape)), steps=3)


def test_a_custom_blocks_setting_shows_in_the_numbers():
    results = []
    for limit in (0.05, 100.0):
        block = onnxblock.optim.SGD(clip_grad=onnxblock.optim.ClipGradNorm(limit))
        session = ortlab.Session(mlp(), optimizer=optim.Block(block, lr=0.5))
        session.export_artifacts("out")
        assert_train_alike(session, Device("out", 0.5), steps=1)
        results.append(
            np.sqrt(
                sum(
                    np.sum((value - weights(mlp())[name]) ** 2)
                    for name, value in weights(session.model).items()
                )
            )
        )
    assert results[0] == pytest.approx(0.5 * 0.05, rel=1e-3) and results[1] > 0.3


def test_a_block_whose_update_would_be_lost_is_refused():
    model = write_graph(optim.SGD().recipe())
    model.graph.node[0].input[1] = "copy"
    model.graph.node.insert(0, onnx.helper.make_node("Identity", ["params"], ["copy"]))
    with pytest.raises(ortlab.ModelError, match="would be lost"):
        optim.Block(model)


def test_ort_format_and_nominal_checkpoint(in_empty_folder):
    session = ortlab.Session(mlp(), optimizer=optim.Adam(0.01, weight_decay=0.1))
    session.export_artifacts("out", ort_format=True, nominal_checkpoint=True)
    assert len(list((in_empty_folder / "out").iterdir())) == 8
    device = Device("out", 0.01, "ort")
    nominal = api.Module(
        "out/training_model.onnx", api.CheckpointState.load_checkpoint("out/nominal_checkpoint")
    )
    nominal.copy_buffer_to_parameters(device.module.get_contiguous_parameters(False), False)
    assert float(nominal(X, Y)) == pytest.approx(session.evaluate((X, Y))["loss"])
    assert_train_alike(session, device)


def test_a_torch_optimizer_is_refused_with_the_reason(in_empty_folder):
    with pytest.raises(ortlab.UsageError, match="Adagrad runs in Python"):
        ortlab.Session(mlp(), optimizer=optim.Torch(torch.optim.Adagrad)).export_artifacts("out")
    assert not list(in_empty_folder.iterdir())


def stock(model, loss, optimizer, trainable=("w1", "w2", "b2"), frozen=("b1",)):
    artifacts.generate_artifacts(
        model, list(trainable), list(frozen), loss, optimizer, artifact_directory="."
    )
    graph = onnx.load("optimizer_model.onnx")
    ours = ortlab.Session.from_artifacts(".")  # It opens them although the runtime does not.
    graph.ir_version = 10
    onnx.save(graph, "optimizer_model.onnx")
    return ours, Device(".", 1e-3)


@pytest.mark.parametrize(
    ("optimizer", "kind"), [(artifacts.OptimType.AdamW, optim.AdamW), (artifacts.OptimType.SGD, optim.SGD)]
)
@pytest.mark.parametrize("loss", list(artifacts.LossType))
def test_from_stock_artifacts(loss, optimizer, kind):
    session, device = stock(mlp_graph(), loss, optimizer)
    assert isinstance(session.optimizer, kind) and session.model.trainable == ["w1", "w2", "b2"]
    assert (list(session.model.inputs), list(session.model.outputs)) == (["x"], ["logits"])
    np.testing.assert_allclose(session.predict(X), run_plain(mlp_graph(), x=X)[0], atol=1e-6)
    batch = X, Y if loss is artifacts.LossType.CrossEntropyLoss else np.eye(3, dtype=np.float32)[Y]
    assert_train_alike(session, device, batch)

    api.CheckpointState.save_checkpoint(device.state, "checkpoint", include_optimizer_state=True)
    assert_train_alike(ortlab.Session.from_artifacts("."), device, batch)


def test_stock_dropout_is_on_again():
    session, _ = stock(mlp_graph(dropout=True), artifacts.LossType.CrossEntropyLoss, artifacts.OptimType.SGD)
    assert session.evaluate((X, Y)) == pytest.approx(ortlab.Session(mlp()).evaluate((X, Y)))
    assert session.step(X, Y) == pytest.approx(ortlab.Session(mlp(dropout=True)).step(X, Y))


@pytest.mark.parametrize("name", ["checkpoint", "eval_model.onnx", "optimizer_model.onnx"])
def test_damaged_artifacts(name, in_empty_folder):
    ortlab.Session(mlp()).export_artifacts(".")
    path = in_empty_folder / name
    path.write_bytes(path.read_bytes()[:150])
    with pytest.raises(ortlab.FileError, match=name):
        ortlab.Session.from_artifacts(".")
    path.unlink()
    with pytest.raises(ortlab.FileError, match=name):
        ortlab.Session.from_artifacts(".")
