"""Each call is compared with an unwrapped twin, in outputs and in gradients."""

import collections
import copy

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map

import ortlab

Pair = collections.namedtuple("Pair", "left right")


class Net(nn.Module):
    def __init__(self, function=lambda self, x: self.b(self.act(self.a(x))) * self.gain):
        super().__init__()
        self.a, self.act, self.b = nn.Linear(4, 4), nn.LeakyReLU(0.1), nn.Linear(4, 4)
        self.function, self.gain, self.notes = function, 1.0, []
        self.register_buffer("shift", torch.randn(4))

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)

    def energy(self, x):
        self.notes.append(len(super().extra_repr()))
        return self(x).square().sum() + self.forward(x + 1).sum()


def exported(wrapper):
    return wrapper._ortlab.count.total()


def agree(wrapper, *args, exports=None, use=tree_leaves, **kwargs):
    """`exports` says whether the call needs a new export. A second call never does."""
    for attempt in range(2):
        twin, before, results = copy.deepcopy(wrapper.module), exported(wrapper), []
        for module in (wrapper, twin):
            module.zero_grad()
            given = tree_map(
                lambda x: x.detach().requires_grad_(x.requires_grad) if torch.is_tensor(x) else x,
                (args, kwargs),
            )
            output = module(*given[0], **given[1])
            if terms := [y.sin().sum() for y in use(output) if torch.is_tensor(y) and y.requires_grad]:
                sum(terms).backward()
            tensors = [x for x in (*module.parameters(), *tree_leaves(given)) if torch.is_tensor(x)]
            results.append((output, [x.grad for x in tensors], module.state_dict()))
        assert wrapper._ortlab.used and not wrapper._ortlab.in_torch
        assert type(results[0][0]) is type(results[1][0])
        assert_close(*results, atol=1e-5, rtol=1e-4)
        if attempt or exports is not None:
            assert (exported(wrapper) > before) == (not attempt and exports)


def x(rows=3, **options):
    return torch.randn(rows, 4, **options)


@pytest.mark.slow
def test_nested_inputs_and_outputs():
    def function(self, first, *rest, mode, **batch):
        image, pair = batch["batch"]["image"], batch["batch"]["pair"]
        y = (
            self.a(first)
            + self.b(image["pixels"]) * pair.right
            + rest[0][1]
            + (pair.left is None)
            + self.shift
        )
        return {"y": y if mode == "plain" else -y, "more": [Pair(y.argmax(1), None), (first, 7)]}

    wrapper = ortlab.ORTModule(Net(function))
    batch = {
        "image": {"pixels": torch.randn(4, 3, requires_grad=True).T, "unused": x()},
        "pair": Pair(None, 2),
    }
    agree(wrapper, x(requires_grad=True), [None, x()], mode="plain", batch=batch, exports=True)
    assert "batch.image.pixels" in wrapper.input_names and "batch.image.pixels" in repr(wrapper)
    turned = {"pair": batch["pair"], "image": dict(reversed(batch["image"].items()))}
    agree(wrapper, x(requires_grad=True), [None, x()], batch=turned, mode="plain", exports=False)
    agree(wrapper, x(requires_grad=True), [None, x()], mode="other", batch=batch, exports=True)
    agree(
        wrapper,
        x(requires_grad=True),
        [None, x()],
        mode="plain",
        batch=batch | {"pair": Pair(None, 3)},
        exports=True,
    )
    with pytest.raises(ortlab.Error, match=r"batch\.image\.pixels"):
        wrapper(
            x(),
            [None, x()],
            mode="plain",
            batch={"image": {"pixels": torch.zeros(3, 9)}, "pair": Pair(None, 2)},
        )


def test_a_module_that_depends_on_key_order_gets_it():
    wrapper = ortlab.ORTModule(Net(lambda self, **parts: self.a(torch.cat(list(parts.values())))))
    agree(wrapper, p=x(), q=x())
    agree(wrapper, q=x(), p=x())


@pytest.mark.slow
def test_changes_bring_an_export_and_going_back_does_not():
    wrapper = ortlab.ORTModule(module := Net())
    agree(wrapper, x(), exports=True)
    agree(wrapper, x(9), exports=False)
    module.notes.append("never read by forward")
    module.a = nn.Linear(4, 4)
    module.b.weight.data = torch.randn(4, 4)
    agree(wrapper, x(), exports=False)
    for owner, name, value in [
        (wrapper, "gain", 2.0),
        (module.act, "negative_slope", 0.5),
        (module, "act", nn.Tanh()),
    ]:
        before = getattr(owner, name)
        setattr(owner, name, value)
        agree(wrapper, x(), exports=True)
        setattr(owner, name, before)
        agree(wrapper, x(), exports=False)
    wrapper.skip_checks, module.gain, module.a.weight.requires_grad = True, 5.0, False
    agree(wrapper, x(), exports=False)


@pytest.mark.slow
def test_a_branch_on_a_size_is_followed():
    wrapper = ortlab.ORTModule(Net(lambda self, x: (self.a(x) if x.shape[0] > 4 else -self.b(x)).squeeze()))
    for rows, exports in [(3, True), (5, True), (6, False), (2, False), (1, True)]:
        agree(wrapper, x(rows), exports=exports)


@pytest.mark.slow
def test_unused_outputs_stopped_gradients_and_no_grad():
    def function(self, x):
        with torch.no_grad():
            gate = self.b(x).sigmoid()
        return self.a(x) * gate + self.a(x).detach(), *self.b(x).chunk(2, 1)

    wrapper = ortlab.ORTModule(Net(function))
    agree(wrapper, x())
    agree(wrapper, x(), use=lambda outputs: outputs[:1], exports=False)
    assert wrapper.b.weight.grad is None
    agree(wrapper, x(), use=lambda outputs: outputs[2:], exports=False)
    with torch.no_grad():
        agree(wrapper, x())
        assert not wrapper(x())[0].requires_grad


def test_several_forwards_before_a_backward_and_custom_methods():
    wrapper = ortlab.ORTModule(module := Net())
    twin, given = copy.deepcopy(module), x()
    wrapper(given)
    runs = exported(wrapper)
    ours, theirs = (each.energy(given) for each in (wrapper, twin))
    ours.backward(), theirs.backward()
    assert_close([ours, module.a.weight.grad], [theirs, twin.a.weight.grad])
    assert exported(wrapper) == runs and module.notes == [0] and "forward" not in vars(module)
    stale = wrapper(given).sum()
    torch.optim.SGD(wrapper.parameters(), 0.1).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@pytest.mark.slow
def test_attributes_state_and_copies():
    wrapper = ortlab.ORTModule(module := Net())
    assert wrapper.notes is module.notes and wrapper.a is module.a and wrapper.shift is module.shift
    wrapper.extra = nn.Parameter(torch.ones(1))
    assert "extra" in dict(module.named_parameters())
    del wrapper.extra
    assert not hasattr(module, "extra") and list(wrapper.state_dict()) == list(module.state_dict())
    assert wrapper.eval() is wrapper and not module.training and not wrapper.training
    agree(wrapper, x())
    wrapper.load_state_dict(Net().state_dict())
    agree(wrapper, x(), exports=False)
    twin = copy.deepcopy(wrapper)
    assert isinstance(twin, ortlab.ORTModule) and twin.a.weight.data_ptr() != module.a.weight.data_ptr()
    agree(twin, x())

    view = ortlab.widgets.GraphView(wrapper)
    view._on_toggle(view._explorer.key(view._explorer.outline.find("a")))
    assert not module.a.weight.requires_grad and module.b.weight.requires_grad

    module.input_names = ["mine"]
    with pytest.warns(UserWarning, match="'input_names'") as caught:
        assert ortlab.ORTModule(module).input_names == []
    assert len(caught) == 1


def test_dropout_follows_the_mode_and_torchs_seed():
    wrapper, given = ortlab.ORTModule(nn.Dropout(0.25)), torch.ones(50, 40, requires_grad=True)
    torch.manual_seed(1)
    first, second = wrapper(given), wrapper(given)
    first.sum().backward()
    torch.manual_seed(1)
    assert torch.equal(wrapper(given), first) and not torch.equal(first, second)
    assert_close(given.grad, first.detach())
    assert (first == 0).float().mean() == pytest.approx(0.25, abs=0.04) and torch.equal(
        wrapper.eval()(given), given
    )


@pytest.mark.slow
def test_what_cannot_be_exported_raises_or_on_request_visibly_runs_in_torch():
    module = Net(lambda self, x: self.a(x).lgamma().digamma())
    with pytest.raises(ortlab.ModelError, match="cannot export.*fallback=True"):
        ortlab.ORTModule(module)(x())
    wrapper, given = ortlab.ORTModule(module, fallback=True), x()
    with pytest.warns(UserWarning, match="runs in torch"):
        assert torch.equal(wrapper(given), module(given))
    assert "running in torch" in repr(wrapper)
    with pytest.raises(ortlab.ModelError, match="float64"):
        ortlab.ORTModule(Net().double())(x().double())


def bert():
    sizes = {
        "hidden_size": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "intermediate_size": 24,
        "vocab_size": 30,
    }
    return transformers.BertForSequenceClassification(
        transformers.BertConfig(**sizes, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    )


def tokens(step):
    ids = torch.randint(30, (3 + step % 2, 5 + step % 3))
    mask = torch.ones_like(ids)
    mask[0, -1] = step % 2
    return {"input_ids": ids, "attention_mask": mask, "labels": torch.randint(2, ids.shape[:1])}


def cnn():
    return nn.Sequential(
        nn.Conv2d(1, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(12, 2)
    )


@pytest.mark.parametrize(
    ("make", "batch", "loss"),
    [
        (Net, lambda step: x(), lambda module, x: module(x).square().mean()),
        (cnn, lambda step: torch.randn(4 + step % 2, 1, 6, 6), lambda module, x: module(x).square().mean()),
        (bert, tokens, lambda module, batch: module(**batch).loss),
    ],
    ids=["MLP", "CNN", "BERT"],
)
@pytest.mark.slow
def test_twenty_steps(make, batch, loss):
    torch.manual_seed(0)
    twin = make()
    wrapper = ortlab.ORTModule(copy.deepcopy(twin))
    optimizers = [torch.optim.SGD(each.parameters(), 0.05, 0.9) for each in (wrapper, twin)]
    for step in range(20):
        given = batch(step)
        ours, theirs = loss(wrapper, given), loss(twin, given)
        assert_close(ours, theirs, atol=1e-5, rtol=1e-5)
        for optimizer, value in zip(optimizers, (ours, theirs), strict=True):
            optimizer.zero_grad(), value.backward(), optimizer.step()
    assert_close(wrapper.state_dict(), twin.state_dict(), atol=1e-5, rtol=1e-5)
    assert exported(wrapper) <= 2
    assert_close(loss(wrapper.eval(), given), loss(twin.eval(), given), atol=1e-5, rtol=1e-5)


def test_a_first_call_in_inference_mode():
    wrapper = ortlab.ORTModule(Net())
    with torch.inference_mode():
        assert_close(wrapper(given := x()), wrapper.module(given))
    agree(wrapper, x(), exports=False)
