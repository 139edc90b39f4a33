"""Convolutional networks, which x86 runs with channels in blocks. The oracle is torch in float64."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

import ortlab
from ortlab.graph import walking
from ortlab.runtime import api
from support import export

CHANNELS = st.sampled_from([1, 3, 7, 8, 10, 16, 24, 32])  # Below, at and between the blocks of 8 and 16.


@pytest.fixture(params=["blocks", "no blocks"])
def layout(request, monkeypatch):
    """Other processors have no blocks."""
    if request.param == "no blocks":
        target = api.cpu_target()._replace(block=0)
        monkeypatch.setattr(api, "cpu_target", lambda: target)


class Shifted(nn.Module):
    """The gradient of `shift` is that of the input."""

    def __init__(self, shape, *layers):
        super().__init__()
        self.shift, self.layers = nn.Parameter(torch.zeros(shape[1:])), nn.Sequential(*layers)
        with torch.no_grad():  # The exporter merges equal tensors.
            for each in self.parameters():
                each += torch.randn_like(each) / 10

    def forward(self, x):
        return self.layers(x + self.shift)


class Applied(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def exact(module, x):
    """A target, and the gradients for it."""
    wide = copy.deepcopy(module).double()
    y = wide(x.double())
    target = torch.randn(y.shape)
    functional.mse_loss(y, target.double()).backward()
    return target, {name: each.grad.numpy() for name, each in wide.named_parameters()}


def assert_equal_gradients(ours, theirs):
    """A bias before a norm has no gradient but rounding, so the largest one sets a floor."""
    floor = 1e-6 * max(np.abs(each).max() for each in theirs.values())
    for name, each in theirs.items():
        np.testing.assert_allclose(ours[name], each, atol=2e-5 * np.abs(each).max() + floor, err_msg=name)


def agree(shape, free, *layers):
    module, x = Shifted(shape, *layers).eval(), torch.randn(shape)
    axes = {"none": (), "batch": (0,), "all": (0, *range(2, len(shape)))}[free]
    source = export(module, (x,), free=axes, do_constant_folding=False)
    if free == "all":  # The shift would tell the sizes.
        module.shift = nn.Parameter(torch.randn(shape[1], *[1] * (len(shape) - 2)))
        source = export(module, (x,), free=axes, do_constant_folding=False)
    target, theirs = exact(module, x)
    model = ortlab.load(source).freeze().unfreeze(*theirs)
    assert_equal_gradients(ortlab.Session(model, "mse").gradients(x, target), theirs)


FREE = st.sampled_from(["none", "batch", "all"])


@st.composite
def windows(draw):
    axes = draw(st.sampled_from([1, 2, 2]))
    each = lambda *choices: tuple(draw(st.sampled_from(choices)) for _ in range(axes))  # noqa: E731
    form = {"stride": each(1, 1, 2, 3, 4), "padding": each(0, 1, 2), "dilation": each(1, 1, 2)}
    return each(9, 10, 13, 20), {"kernel_size": each(1, 2, 3, 5), **form, "bias": draw(st.booleans())}


@settings(max_examples=60)
@given(CHANNELS, CHANNELS, st.booleans(), st.booleans(), windows(), st.integers(1, 3), FREE)
def test_one_convolution(layout, inputs, filters, depthwise, transposed, window, batch, free):
    torch.manual_seed(0)
    sizes, form = window
    kind = getattr(nn, f"Conv{'Transpose' * transposed}{len(sizes)}d")
    layer = kind(inputs, inputs, groups=inputs, **form) if depthwise else kind(inputs, filters, **form)
    agree((batch, inputs, *sizes), free, layer)


def between(name, count, axes):
    """A layer that keeps the number of channels."""
    conv, pool = (getattr(nn, f"{kind}{axes}d") for kind in ("Conv", "MaxPool"))
    over, each = tuple(range(2, 2 + axes)), (count, *[1] * axes)
    return {
        "relu6": nn.ReLU6,
        "silu": nn.SiLU,
        "gelu": nn.GELU,
        "hard swish": nn.Hardswish,
        "leaky": nn.LeakyReLU,
        "prelu": lambda: nn.PReLU(count),
        "logarithm": lambda: Applied(lambda x: (x * x + 1).log() / (x.abs() + 1).sqrt()),
        "mask": lambda: Applied(lambda x: torch.where(x > 0.1, x, x * x)),
        "tiles": lambda: pool(2),
        "overlaps": lambda: pool(3, 2, 1),
        "average": lambda: getattr(nn, f"AvgPool{axes}d")(2),
        "group norm": lambda: nn.GroupNorm(1, count),
        "scale": lambda: Applied(
            lambda x, own: x * own.weight.view(each) - own.bias.view(each), nn.LayerNorm(count)
        ),
        "gate": lambda: Applied(
            lambda x, own: x * functional.hardsigmoid(own(x.mean(over, keepdim=True))), conv(count, count, 1)
        ),
        "spatial gate": lambda: Applied(lambda x, own: x * own(x).sigmoid(), conv(count, 1, 1)),
        "centre": lambda: Applied(lambda x: x - x.sum(over, keepdim=True) / 50),
        "residual": lambda: Applied(lambda x, own: x + own(x), conv(count, count, 3, 1, 1, groups=count)),
        "groups": lambda: conv(count, count, 3, 1, 1, groups=2 - count % 2),
        "join": lambda: Applied(
            lambda x, a, b: b(torch.cat([x, a(x)], 1)), conv(count, 16, 1), conv(count + 16, count, 1)
        ),
        "halves": lambda: Applied(lambda x, own: functional.glu(own(x), 1), conv(count, 2 * count, 1)),
        "pad": lambda: Applied(lambda x: functional.pad(x, (2, 1, 0, 1)[: 2 * axes])),
        "upsample": lambda: nn.Upsample(scale_factor=2, mode=("linear", "bilinear")[axes - 1]),
        "by pixel": lambda: nn.LogSoftmax(1),
    }[name]()


BETWEEN = (
    "relu6,silu,gelu,hard swish,leaky,prelu,logarithm,mask,tiles,overlaps,average,group norm,scale,gate,"
    "spatial gate,centre,residual,groups,join,halves,pad,upsample,by pixel"
).split(",")


@pytest.mark.parametrize("first", BETWEEN)
@settings(max_examples=4)
@given(st.lists(st.sampled_from(BETWEEN), max_size=2), CHANNELS, st.sampled_from([2, 1]), FREE)
@pytest.mark.slow
def test_what_lies_between_convolutions(first, others, count, axes, free):
    assume(count > 1 or first == "tiles")
    torch.manual_seed(0)
    conv = getattr(nn, f"Conv{axes}d")
    layers = [between(name, count, axes) for name in (first, *others)]
    agree((2, 3, *(19, 17)[:axes]), free, conv(3, count, 3, 1, 1), *layers, conv(count, 9, 3, 1, 1))


@pytest.mark.parametrize("axes", [1, 3])
@pytest.mark.parametrize("stride", [1, 2])
def test_groups_avoid_the_kernel_that_writes_out_of_bounds(axes, stride, monkeypatch):
    """What it overwrites depends on the arena, so right numbers alone would prove little."""
    nodes, open_session = [], api.open_session

    def listing(model, *arguments, **options):
        nodes.extend(node for owner in walking.owners(model) for node in owner.node)
        return open_session(model, *arguments, **options)

    monkeypatch.setattr(api, "open_session", listing)
    torch.manual_seed(0)
    agree((2, 8, *[7] * axes), "batch", getattr(nn, f"Conv{axes}d")(8, 12, 3, stride, 1, groups=2))
    assert nodes and not [node for node in nodes if node.op_type == "ConvGrad" and node.output[0]]


def test_equal_values_in_a_window_give_their_gradient_to_the_first():
    torch.manual_seed(0)
    steps = Applied(lambda x: x + (x.round() - x).detach())
    module = Shifted((2, 16, 7, 9), nn.Conv2d(16, 16, 1), steps, nn.MaxPool2d((2, 3)), nn.Conv2d(16, 8, 1))
    x = torch.randn(2, 16, 7, 9)
    target, theirs = exact(module, x)
    assert_equal_gradients(ortlab.Session(ortlab.from_torch(module, x), "mse").gradients(x, target), theirs)


def normed(count):
    first = nn.Conv2d(3, count, 3, 2, 1, bias=False), nn.BatchNorm2d(count), nn.ReLU6()
    second = nn.Sequential(nn.Conv2d(count, count, 3, 1, 1, groups=count), nn.BatchNorm2d(count))
    rest = between("gate", count, 2), nn.MaxPool2d(2), nn.Conv2d(count, 5, 1)
    return Shifted((4, 3, 40, 12), *first, Applied(lambda x, own: x + own(x), second), *rest)


@pytest.mark.parametrize("count", [10, 32])
def test_batch_norm_learns_torchs_statistics(count):
    torch.manual_seed(0)
    module, x = normed(count), torch.randn(4, 3, 40, 12) + 3
    session = ortlab.Session(ortlab.from_torch(module, x), "mse")
    target, theirs = exact(module, x)
    assert_equal_gradients(session.gradients(x, target), theirs)
    session.step(x, target), module(x)
    for name, each in module.named_buffers():
        if each.is_floating_point():
            np.testing.assert_allclose(session.model.parameters[name].value, each, rtol=1e-5, atol=1e-6)


def test_ortmodule_keeps_its_blocks_from_forward_to_backward():
    torch.manual_seed(0)
    module = normed(24)
    wrapped = ortlab.ORTModule(module)
    for batch in (4, 3):
        x = torch.randn(batch, 3, 40, 12)
        module.zero_grad()
        target, theirs = exact(module, x)
        functional.mse_loss(wrapped(x), target).backward()
        assert_equal_gradients({name: each.grad for name, each in module.named_parameters()}, theirs)


def test_a_selection_of_no_samples_adds_nothing(layout):
    torch.manual_seed(0)
    inner = nn.Sequential(nn.Conv2d(16, 16, 3, 2, 1), nn.ReLU(), nn.Conv2d(16, 16, 3, 1, 1, groups=16))
    chosen = Applied(lambda x, own: x + own(x[x.mean((1, 2, 3)) > 5]).sum(), inner)
    module, x = Shifted((3, 16, 6, 6), chosen).eval(), torch.randn(3, 16, 6, 6)
    model = ortlab.load(export(module, (x + 9,)))
    target, theirs = exact(module, x)
    assert_equal_gradients(ortlab.Session(model, "mse").gradients(x, target), theirs)
