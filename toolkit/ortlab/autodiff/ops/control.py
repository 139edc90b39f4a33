"""If and Loop."""

import functools
from collections.abc import Sequence

from ortlab.autodiff.bodies import pull_back
from ortlab.autodiff.builder import Builder
from ortlab.autodiff.ops.scan import scan
from ortlab.autodiff.rules import differentiates, lowers
from ortlab.autodiff.tensors import (
    Gradients,
    arange,
    stack,
)
from ortlab.autodiff.values import Body, Node, Unsupported, Value

MAX_UNROLLED = 256
MAX_TRIPS = 10_000


@differentiates(
    "If", whole_node=True, note="Only the branch that is taken runs. No random operator in a branch."
)
def branch(g: Builder, node: Node, dys: list[Value | None]) -> Gradients:
    if any(dy is not None and y.container is not None for dy, y in zip(dys, node.outputs, strict=True)):
        raise Unsupported("it returns a sequence")
    wanted = [value for value in node.captures if value.active]
    seeds = {at: dy for at, dy in enumerate(dys) if dy is not None}
    branches = {
        name: g.body(functools.partial(pull_back, g, body.function, [], seeds, wanted))
        for name, body in node.attributes.items()
    }
    found = dict(zip(wanted, g.emit("If", node.inputs, branches, len(wanted)), strict=True))
    return [None, *(found.get(value) for value in node.captures)]


@lowers(
    "Loop",
    note=(
        f"It must not end early on the data. Up to {MAX_UNROLLED} trips are unrolled. A count up to "
        f"{MAX_TRIPS:,}, or one that comes from an input's shape, needs carried tensors of a fixed shape."
    ),
)
def loop(
    g: Builder, trips: Value | None = None, condition: Value | None = None, *carried: Value, body: Body
) -> list[Value]:
    count = None if trips is None or trips.constant is None else int(trips.constant.item())
    if count is not None and count > MAX_TRIPS and condition is None:
        raise Unsupported(f"it takes {count:,} trips, and the limit is {MAX_TRIPS:,}")
    if trips is not None and (count is None or MAX_UNROLLED < count <= MAX_TRIPS):
        return _as_scan(g, trips, condition, carried, body)
    states, steps = list(carried), list[Sequence[Value]]()
    while len(steps) != count and (condition is None or _holds(condition)):
        if len(steps) == MAX_UNROLLED:
            raise Unsupported(
                f"it takes more trips than the limit of {MAX_TRIPS if count else MAX_UNROLLED:,}"
            )
        going_on, *results = body.function(g.tensor(len(steps)), g.tensor(True), *states)
        states, condition = results[: len(states)], going_on
        steps.append(results[len(states) :])
    if not steps and len(body.outputs) > 1 + len(states):
        raise Unsupported("it takes no trip")
    return states + [stack(g, parts) for parts in zip(*steps, strict=True)]


def _holds(condition: Value) -> bool:
    if condition.constant is None:
        raise Unsupported("its trip count depends on the data")
    return bool(condition.constant.item())


def _as_scan(
    g: Builder, trips: Value, condition: Value | None, carried: Sequence[Value], body: Body
) -> list[Value]:
    def step(*inputs: Value) -> list[Value]:
        going_on, *results = body.function(inputs[-1], g.tensor(True), *inputs[:-1])
        if not _holds(going_on):
            raise Unsupported("it ends before its trip count")
        return results

    if any(value.container is not None for value in carried):
        raise Unsupported(f"it carries a sequence, and its trip count is not a constant up to {MAX_UNROLLED}")
    if condition is not None and not _holds(condition):
        raise Unsupported("it takes no trip")
    states, stacked = scan(g, step, carried, [arange(g, g.Reshape(trips, []))])
    return states + stacked
