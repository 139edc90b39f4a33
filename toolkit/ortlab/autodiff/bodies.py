"""Gradients of subgraphs."""

from collections.abc import Mapping, Sequence

from ortlab.autodiff import rules
from ortlab.autodiff.backward import backward
from ortlab.autodiff.builder import Builder
from ortlab.autodiff.tensors import zeros_like
from ortlab.autodiff.values import Body, Function, Node, Unsupported, Value


def pull_back(
    g: Builder,
    function: Function,
    inputs: Sequence[Value],
    seeds: Mapping[int, Value],
    wanted: Sequence[Value],
    kept: Mapping[int, Value] | None = None,
) -> list[Value]:
    """Run a body again, and return the gradients of `wanted` given those of its outputs, by position.

    A subgraph's inner values are gone when it ends, so they are computed a second time. `kept` has the
    outputs that need not be, by position.
    """
    with g.tracked(True):
        outputs = function(*inputs)
    if draws_noise(g.nodes):
        raise Unsupported("its body draws random numbers, which the backward pass cannot repeat")
    gradients, blocked = backward(g, g.nodes, [(outputs[at], dy) for at, dy in seeds.items()])
    for reason in blocked.values():
        raise Unsupported(f"in its body, {reason}")
    at_hand = {outputs[at].node: value for at, value in (kept or {}).items()}
    for at, node in enumerate(g.nodes):
        if node in at_hand and len(node.outputs) == 1:
            g.nodes[at] = Node("Identity", [at_hand[node]], {}, node.origin, node.phase, node.outputs)
    return [gradients.get(value) or zeros_like(g, value) for value in wanted]


def draws_noise(nodes: Sequence[Node]) -> bool:
    return any(
        node.op in rules.RANDOM
        or any(isinstance(body, Body) and draws_noise(body.nodes) for body in node.attributes.values())
        for node in nodes
    )
