"""What an adapter folder carries, and adapters of convolutions and embeddings beside PEFT's."""

import copy
from pathlib import Path

import numpy as np
import onnx
import peft
import pytest
import torch
from torch import nn

import ortlab
from support import export, graph, mlp, normal, points, run_plain


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.line = nn.Embedding(9, 4), nn.Conv1d(4, 4, 3, padding=1)
        self.square, self.grouped = nn.Conv2d(2, 4, (2, 3), stride=2), nn.Conv2d(4, 4, 1, groups=2)
        self.classifier = nn.Linear(4, 4)

    def forward(self, ids):
        x = self.line(self.embed(ids).transpose(1, 2)).tanh()
        x = self.grouped(self.square(x.reshape(-1, 2, 2, 5)).tanh())
        return self.classifier(x.flatten(2).transpose(1, 2)).mean(1)


IDS = torch.arange(15).reshape(3, 5) % 9


@pytest.fixture(scope="module")
def exported():
    torch.manual_seed(0)
    net = Net().eval()
    return net, export(net, (IDS,))


def test_adapters_from_here_have_the_outputs_and_gradients_of_pefts(exported, tmp_path):
    net, source = exported
    model = ortlab.load(source).add_lora(rank=2, alpha=5).add_lora("embed.weight", rank=3)
    assert {name.partition(".")[0] for name in model.trainable} == {"embed", "line", "square", "classifier"}
    session = ortlab.Session(model, "mse")
    np.testing.assert_allclose(session.predict(IDS), net(IDS).detach(), atol=1e-6)
    for name in model.trainable:
        model.parameters[name].value = normal(*model.parameters[name].shape) / 4
    model.save_adapter(tmp_path)
    tuned = peft.PeftModel.from_pretrained(copy.deepcopy(net), tmp_path, is_trainable=True)
    tuned(IDS).square().mean().backward()
    ours, layers = session.gradients(IDS, np.zeros((3, 4))), tuned.base_model.model
    for name in ("line.lora_A", "line.lora_B", "square.lora_A", "square.lora_B"):
        np.testing.assert_allclose(ours[name], layers.get_submodule(name).default.weight.grad, atol=1e-6)
    np.testing.assert_allclose(
        ours["embed.lora_A"].T, layers.embed.lora_embedding_A["default"].grad, atol=1e-6
    )
    model.save(tmp_path / "m.onnx")
    merged = onnx.load(tmp_path / "m.onnx").graph
    assert merged.node == source.graph.node and len(merged.initializer) == len(source.graph.initializer)
    np.testing.assert_allclose(
        run_plain(tmp_path / "m.onnx", in0=IDS.numpy())[0], tuned(IDS).detach(), atol=1e-5
    )
    with pytest.raises(ortlab.UsageError, match="without groups"):
        model.add_lora("grouped.weight")


def test_a_saved_module_goes_back_to_peft_after_training(exported, tmp_path):
    net, source = exported
    config = peft.LoraConfig(r=2, target_modules=["square", "embed"], modules_to_save=["classifier"])
    peft.get_peft_model(copy.deepcopy(net), config).save_pretrained(tmp_path / "first")
    model = ortlab.load(source).load_adapter(tmp_path / "first").add_lora("line.weight", rank=1)
    session = ortlab.Session(model, optimizer=ortlab.optim.AdamW(0.05))
    session.fit((IDS, [0, 1, 2]), epochs=3)
    model.save_adapter(tmp_path / "second")
    tuned = peft.PeftModel.from_pretrained(copy.deepcopy(net), tmp_path / "second")
    np.testing.assert_allclose(session.predict(IDS), tuned(IDS).detach(), atol=1e-5)
    assert not torch.allclose(tuned.classifier.weight, net.classifier.weight, atol=0.01)


def test_a_kernel_with_a_folded_norm_takes_no_adapter_from_peft(tmp_path):
    net = nn.Sequential(nn.Conv2d(2, 3, 1), nn.BatchNorm2d(3)).eval()
    source = export(net, (torch.ones(1, 2, 2, 2),))
    peft.get_peft_model(net, peft.LoraConfig(r=1, target_modules=["0"])).save_pretrained(tmp_path)
    with pytest.raises(ortlab.ModelError, match="folded"):
        ortlab.load(source).load_adapter(tmp_path)
    with pytest.warns(UserWarning, match="folded"):
        ortlab.load(source).add_lora().save_adapter(tmp_path)
    assert len(ortlab.load(source).load_adapter(tmp_path).trainable) == 2


@pytest.mark.parametrize("base", [mlp, lambda: mlp().replace_head(3), lambda: mlp().replace_head(5)])
def test_the_head_and_the_record_travel_with_the_adapter(base, tmp_path):
    import pandas as pd

    (x, y), model = points(), mlp().replace_head(["low", "mid", "high"], seed=1).add_lora()
    data = pd.DataFrame(x, columns=list("abcd")), np.array(model.classes)[y]
    session = ortlab.Session(model, optimizer=ortlab.optim.AdamW(0.05))
    session.fit(data, epochs=3)
    model.save_adapter(tmp_path)
    twin = base().load_adapter(tmp_path)
    assert twin.preprocessor == model.preprocessor and twin.trainable == model.trainable
    assert ortlab.Session(twin).evaluate((data[0][list("dcba")], data[1])) == session.evaluate(data)
    with pytest.warns(UserWarning, match="'b1' can learn too"):
        model.unfreeze("b1").save_adapter(tmp_path)


def test_running_statistics_travel_with_the_adapter(tmp_path):
    text = """g (float[n, 4] x) => (float[n, 3] y) {
        h = MatMul(x, w)  y, m, v = BatchNormalization<training_mode=1>(h, scale, bias, mean, var) }"""
    ones, zeros = np.ones(3, np.float32), np.zeros(3, np.float32)
    source = graph(text, w=normal(4, 3), scale=ones, bias=zeros, mean=zeros, var=ones)
    session = ortlab.Session(ortlab.load(source).add_lora())
    session.fit(points(), epochs=2)
    session.model.save_adapter(tmp_path)
    twin, x = ortlab.load(source).load_adapter(tmp_path), points()[0]
    np.testing.assert_array_equal(ortlab.Session(twin).predict(x), session.predict(x))


def test_an_adapter_for_another_model_leaves_the_old_head_training(tmp_path):
    other = graph("g (float[n, 4] x) => (float[n, 3] y) { h = MatMul(x, w1)  y = Tanh(h) }", w1=normal(4, 3))
    ortlab.load(other).replace_head(2).add_lora().save_adapter(tmp_path)
    tried, untouched = ortlab.Session(mlp()), ortlab.Session(mlp())
    tried.step(*points()), untouched.step(*points())
    with pytest.raises(ortlab.ModelError, match="another model|has shape"):
        tried.model.load_adapter(tmp_path)
    tried.step(*points()), untouched.step(*points())
    np.testing.assert_array_equal(tried.model.parameters["w1"].value, untouched.model.parameters["w1"].value)


def test_an_adapter_of_the_last_release_opens_whole():
    model = mlp().replace_head(2).load_adapter(Path(__file__).with_name("released_adapter"))
    then = [[0.1617984, -0.4111943], [2.2989240, -1.8370786]]
    np.testing.assert_allclose(ortlab.Session(model).predict(normal(2, 4)), then, atol=1e-5)
    assert model.trainable == ["w1.lora_A", "w1.lora_B", "head.weight", "head.bias"]
