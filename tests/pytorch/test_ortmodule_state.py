"""Whatever `forward` reads, stores or draws, a run with the wrapper equals one without it."""

import copy
import functools
import os
import random
import types
import warnings

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import ortlab
from interrupting import interrupted

OUTSIDE = types.SimpleNamespace()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.norm = nn.Linear(4, 4), nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.register_buffer("average", torch.zeros(4))

    def forward(self, x):
        return self.function(self, x)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.view_as(x))
    backward = staticmethod(lambda context, gradient: -gradient)


class Cube(torch.autograd.Function):
    forward = staticmethod(lambda context, x: (context.save_for_backward(x), x**3)[1])
    backward = staticmethod(lambda context, gradient: 3 * context.saved_tensors[0] ** 2 * gradient)


reverse = Reversed.apply


@functools.cache
def scripted():
    with warnings.catch_warnings(action="ignore"):
        return torch.jit.script(nn.Tanh())


def stores(self, x):
    hidden = self.a(x)
    self.kept = hidden.square().mean()
    return self.b(hidden)


def remembers(self, x):
    hidden = self.a(x) + self.kept
    self.kept = hidden.detach().mean()
    return hidden


def counts(self, x):
    self.kept = self.kept + 1
    return self.a(x) * int(self.kept)


def averages(self, x):
    hidden = self.a(x) + self.average
    self.average.mul_(0.5).add_(hidden.detach().mean(0))
    return hidden


def clips_a_weight(self, x):
    hidden = self.a(x)
    self.a.bias.data.mul_(0.5)
    return self.a(hidden)


def hooks(self, x):
    hidden = self.a(x)
    result = self.b(hidden)
    hidden.register_hook(lambda gradient: -3 * gradient)  # After its use.
    return result


def changes_through_a_view(self, x):
    hidden = self.a(x)
    left = hidden[:, :2]
    self.kept = self.kept + left.sum().item()
    left.mul_(2)
    return self.b(hidden)


def fills(self, x):
    result = torch.zeros(len(x), 4)
    result[:, :2] = self.a(x)[:, 2:]
    return self.b(result)


def reuses_an_array(self, x):
    array = np.ones(4, np.float32)
    hidden = self.a(x) + torch.from_numpy(array)
    array[:] = 7
    return hidden


def normalizes_twice(self, x):
    return self.norm(self.a(x)) + self.norm(self.a(x * 2)) + self.norm.running_mean


FORWARDS = {
    "a number from outside": lambda self, x: self.a(x) * OUTSIDE.deep[0]["a"][0]["b"][0],
    "the environment": lambda self, x: self.a(x) * float(os.environ["ORTLAB_TEST_GAIN"]),
    "a tensor written through data": lambda self, x: self.a(x) + OUTSIDE.tensor[-4:],
    "Python's random numbers": lambda self, x: self.a(x) * random.random(),
    "NumPy's random numbers": lambda self, x: self.a(x) * np.random.beta(1, 1),
    "a generator's": lambda self, x: self.a(x) * OUTSIDE.generator.random(),
    "torch's": lambda self, x: functional.dropout(h := self.a(x), 0.5) + torch.randn_like(h),
    "layer drop": lambda self, x: self.a(x) if torch.rand([]) < 0.5 else self.b(x),
    "a branch on a value": lambda self, x: self.b(h) if (h := self.a(x)).sum() > 0 else h,
    "a custom Function": lambda self, x: self.b(reverse(self.a(x))),
    "TorchScript": lambda self, x: self.b(scripted()(self.a(x))),
    "a maximum": lambda self, x: self.b(h * i[:, None] if (i := (h := self.a(x)).max(1)[1]).any() else h),
    "a checkpoint": lambda self, x: checkpoint(self.b, self.a(x), use_reentrant=False),
    "a Function in a checkpoint": lambda self, x: checkpoint(
        lambda h: self.b(Cube.apply(self.a(h))), x, use_reentrant=False
    ),
    **{
        each.__name__: each
        for each in (stores, remembers, counts, averages, clips_a_weight, hooks, changes_through_a_view)
    },
    **{each.__name__: each for each in (fills, reuses_an_array, normalizes_twice)},
}


@functools.cache
def wrapper():
    """One for all tests, so that they share exports."""
    return ortlab.ORTModule(Net())


def run(module, function, monkeypatch, steps=4):
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    module.load_state_dict(Net().state_dict())
    module.function, module.kept, seen = function, torch.zeros(()), []
    OUTSIDE.generator, OUTSIDE.tensor, OUTSIDE.deep = np.random.default_rng(0), torch.ones(99), [{"a": [{}]}]
    for step in range(steps):
        OUTSIDE.deep[0]["a"][0]["b"] = [step + 0.5]
        OUTSIDE.tensor.data[-1] = step
        monkeypatch.setenv("ORTLAB_TEST_GAIN", str(step))
        module.zero_grad()
        output = module(torch.randn(3, 4))
        (output.sin().sum() + module.kept).backward()
        gradients = [each.grad for each in module.parameters()]
        seen.append(copy.deepcopy((output.detach(), module.kept.detach(), gradients, module.state_dict())))
    return seen, torch.rand(()), random.random()


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=() if kind == "stores" else pytest.mark.slow) for kind in FORWARDS]
)
def test_a_run_is_torchs(kind, monkeypatch):
    wrapper()._ortlab.count.clear()
    ours, theirs = (run(module, FORWARDS[kind], monkeypatch) for module in (wrapper(), Net()))
    assert wrapper()._ortlab.used and "running in torch" not in repr(wrapper())
    assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


def gradients_of(module, loss):
    return torch.autograd.grad(loss, [module.a.weight, module.b.weight])


def test_hooks_on_layers_see_activations_and_their_gradients():
    def saliency(module):
        torch.manual_seed(0)
        module.load_state_dict(Net().state_dict())
        module.function, seen = lambda self, x: self.b(self.a(x)), []
        with (
            module.a.register_forward_hook(lambda layer, inputs, output: seen.append(output)),
            module.b.register_full_backward_hook(lambda layer, into, out: (into[0] * 2,)),
        ):
            return seen, torch.autograd.grad(module(torch.ones(3, 4)).square().sum(), seen)

    assert_close(saliency(wrapper()), saliency(Net()))


def test_the_wrapper_works_inside_a_checkpoint():
    module, x = wrapper(), torch.ones(3, 4, requires_grad=True)
    module.function = stores
    ours = checkpoint(module, x, use_reentrant=False).sum()
    assert_close(gradients_of(module, ours), gradients_of(module, module.module(x).sum()))


@pytest.mark.slow
def test_a_gradient_penalty_has_its_second_derivative():
    def penalized(module):
        torch.manual_seed(0)
        module.load_state_dict(Net().state_dict())
        module.function, x = lambda self, x: self.b(self.a(x).tanh()), torch.randn(3, 4, requires_grad=True)
        (slope,) = torch.autograd.grad(module(x).sum(), x, create_graph=True)
        return gradients_of(module, slope.square().sum())

    with pytest.warns(UserWarning, match="create_graph"):
        assert_close(penalized(wrapper()), penalized(Net()))


@pytest.mark.slow
def test_a_number_that_keeps_needing_exports_runs_in_torch_with_one_warning(monkeypatch):
    def function(self, x):
        return functional.leaky_relu(self.a(x), random.random())

    monkeypatch.setattr("ortlab.pytorch.exports.FREE_EXPORTS", 1)
    with pytest.warns(UserWarning, match="'leaky_relu' keeps changing") as caught:
        ours = run(ortlab.ORTModule(Net()), function, monkeypatch)
    assert len(caught) == 1
    assert_close(ours, run(Net(), function, monkeypatch))


@pytest.mark.slow
def test_an_export_that_differs_from_torch_is_refused(monkeypatch):
    from onnxscript import opset20

    from ortlab.torch_export import rewrites

    wrong = {torch.ops.aten.tanh.default: lambda x: opset20.Sigmoid(x)}
    monkeypatch.setattr(rewrites, "translations", lambda: wrong)
    module = Net()
    module.function = lambda self, x: stores(self, x.tanh()).tanh()
    with pytest.raises(ortlab.ModelError, match="differs from torch"):
        ortlab.ORTModule(module)(torch.ones(3, 4))
    assert module.kept.item() > 0  # It is a real tensor all the same.


@pytest.mark.slow
def test_code_that_python_cannot_follow_is_refused_or_runs_in_torch():
    module, x = Net(), torch.randn(3, 4)
    module.function = lambda self, x: torch.vmap(self.b)(self.a(x))
    with pytest.raises(ortlab.ModelError, match="torch.func"):
        ortlab.ORTModule(module)(x)
    with pytest.warns(UserWarning, match="torch.func"):
        assert_close(ortlab.ORTModule(module, fallback=True)(x), module(x))


@pytest.mark.slow
def test_an_interrupt_at_any_moment_leaves_the_next_call_right():
    module, moment = wrapper(), 0
    module.function = stores

    def step(module, rows):
        return gradients_of(module, module(torch.ones(rows, 4)).sum() + module.kept)

    right = step(module.module, 3)
    step(module, 3)
    with warnings.catch_warnings(action="ignore"):
        while interrupted(functools.partial(step, module, 2 + moment), moment := moment + 37):
            assert_close(step(module, 3), right)
    assert moment > 200 and torch.is_grad_enabled()


@pytest.mark.slow
def test_transformers_trainer_trains_saves_and_resumes_as_without_the_wrapper(tmp_path):
    import datasets

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 12}
    config = transformers.BertConfig(vocab_size=30, **sizes)
    ids = torch.randint(1, 30, (12, 5), generator=torch.Generator().manual_seed(0))
    columns = {"input_ids": ids, "attention_mask": (ids > 5).long(), "labels": ids[:, 0] % 2}
    columns["attention_mask"][:, -1] = 0
    data = datasets.Dataset.from_dict({**columns, "text": ["unused"] * 12})

    def train(wrap, folder, resume=None):
        transformers.set_seed(0)
        settings = transformers.TrainingArguments(
            tmp_path / folder,
            use_cpu=True,
            report_to=[],
            learning_rate=0.01,
            per_device_train_batch_size=4,
            max_steps=6,
            logging_steps=1,
            save_steps=3,
            disable_tqdm=True,
        )
        model = wrap(transformers.BertForSequenceClassification(config))
        trainer = transformers.Trainer(model, settings, train_dataset=data, eval_dataset=data)
        trainer.train(resume)
        losses = [each["loss"] for each in trainer.state.log_history if "loss" in each]
        return trainer, [*losses, trainer.evaluate()["eval_loss"]]

    _, theirs = train(lambda model: model, "torch")
    trainer, ours = train(ortlab.ORTModule, "ours")
    assert len(ours) == 7 and ours == pytest.approx(theirs, abs=1e-4) and trainer.model._ortlab.used
    wrapped = trainer.model.apply(lambda layer: [each.data.zero_() for each in layer.parameters()])
    _, resumed = train(lambda model: wrapped, "resumed", str(tmp_path / "ours" / "checkpoint-3"))
    assert resumed == pytest.approx(theirs, abs=1e-4)
    trainer.save_model(tmp_path / "saved")
    loaded = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "saved")
    assert_close(loaded.state_dict(), trainer.model.state_dict())
