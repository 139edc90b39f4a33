"""Adds the backward pass to a traced model: for sessions, ORTModule, the views and export alike."""

from collections.abc import Iterable, Sequence

from ortlab.autodiff.backward import backward
from ortlab.autodiff.values import Node, Value
from ortlab.base.errors import ModelError, listing
from ortlab.model.diagnosis import describe
from ortlab.model.traced import Traced


def pull_back(
    traced: Traced, seeds: Iterable[tuple[Value, Value]], strict: bool = True
) -> dict[Value, Value]:
    """The gradient of each learning input and weight. A seed is a value and the gradient that arrives at it.

    A node that no gradient crosses is an error, unless the graph is only to be looked at.
    """
    g = traced.g
    forward: Sequence[Node] = [node for node in g.nodes if node.phase != "backward"]
    g.phase = "backward"
    gradients, blocked = backward(g, forward, seeds)
    for blocker in describe(traced, list(forward), blocked) if strict else ():
        way_out = f" Freeze {listing(blocker.weights)}. {blocker.way_out}" if blocker.weights else ""
        raise ModelError(f"{blocker}{way_out}")
    return gradients
