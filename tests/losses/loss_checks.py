"""Compares a loss with its namesake in torch: for one batch, in shards, accumulated, and over an epoch."""

import contextlib
from unittest import mock

import numpy as np
import pytest
import torch

import ortlab
from ortlab.step import shards
from support import assert_close, graph, normal, weights


def linear(*shape, tail="y = Identity(z)"):
    """y = x @ w + b along the last axis, for any number of samples of this shape."""
    dims = ", ".join(["n", *map(str, shape)])
    text = f"g (float[{dims}] x) => (float[{dims}] y) {{ h = MatMul(x, w)  z = Add(h, b)  {tail} }}"
    return ortlab.load(graph(text, w=normal(shape[-1], shape[-1]), b=normal(*shape)))


def in_torch(model, x, function):
    """`function(output)` for `linear`, and its gradients."""
    p = {name: torch.tensor(value, requires_grad=True) for name, value in weights(model).items()}
    (loss := function(torch.tensor(x) @ p["w"] + p["b"])).backward()
    return loss.item(), {name: each.grad.numpy() for name, each in p.items()}


@contextlib.contextmanager
def sharding():
    """Shares out the smallest batch. Gives a mock that is called for each run in shards."""
    with (
        mock.patch.multiple(shards, LEAST_WORK=1, LEAST_WORK_PER_WEIGHT=0),
        mock.patch.object(shards.Sharded, "run", autospec=True, side_effect=shards.Sharded.run) as run,
    ):
        yield run


def assert_matches(loss, x, y, theirs, sharded=True, joint=True, sample_weight=None, tail="y = Identity(z)"):
    """`theirs(output, target)` is the loss of all of `x`. If `joint`, so is any way of cutting it up."""

    def rows(part):
        own = {} if sample_weight is None else {"sample_weight": sample_weight[part]}
        return {"x": x[part], "labels": y[part]} | own

    def new(**options):
        return ortlab.Session(linear(*x.shape[1:], tail=tail), loss, ortlab.optim.SGD(1.0), **options)

    whole, first = rows(slice(None)), weights(new().model)
    value, gradients = in_torch(new().model, x, lambda output: theirs(output, torch.tensor(y)))
    for threads in (1, 2):
        with sharding() as run:
            session = new(threads=threads)
            assert_close(session.gradients(whole), gradients, 2e-5)
            assert session.step(whole) == pytest.approx(value, rel=2e-5)
        assert run.called == (sharded and threads > 1)
    if joint:
        size = len(x) // 2 - 1  # The third batch is short.
        session = new(threads=1, accumulate=3)
        assert session.evaluate(whole, batch_size=size)["loss"] == pytest.approx(value, rel=2e-5)
        assert session.fit(whole, batch_size=size).epochs[0]["loss"] == pytest.approx(value, rel=2e-5)
        moved = {name: first[name] - each for name, each in weights(session.model).items()}
        assert_close(moved, gradients, 2e-5)


def classes(count, *shape, ignored=False):
    labels = np.random.default_rng(shape).integers(count, size=shape)
    if ignored:
        labels.reshape(-1)[1::4] = -100
    return labels
