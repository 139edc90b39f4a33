"""If and Loop."""

import functools
from collections.abc import Sequence

from ortlab.autodiff.bodies import draws_noise, pull_back
from ortlab.autodiff.builder import Builder
from ortlab.autodiff.emitting import needed
from ortlab.autodiff.ops.scan import scan
from ortlab.autodiff.rules import differentiates, lowers
from ortlab.autodiff.shapes import Type
from ortlab.autodiff.tensors import (
    Gradients,
    arange,
    narrow,
    stack,
)
from ortlab.autodiff.values import BOOL, Body, Node, Unsupported, Value

MAX_UNROLLED = 256
MAX_TRIPS = 10_000
_WORTH_UNROLLING = 10_000  # Nodes.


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
        f"Up to {MAX_UNROLLED} trips of a small body are unrolled. Any other loop needs carried tensors of "
        f"a fixed shape, and no random operator. A constant count may be {MAX_TRIPS:,} at most."
    ),
)
def loop(
    g: Builder, trips: Value | None = None, condition: Value | None = None, *carried: Value, body: Body
) -> list[Value]:
    count = _count(trips)
    if count is not None and count > MAX_TRIPS and _runs_out(condition, body):
        raise Unsupported(f"it takes {count:,} trips, and the limit is {MAX_TRIPS:,}")
    if trips is None and condition is None:
        raise Unsupported("it has neither a trip count nor a condition")
    if trips is not None and count is None:
        return _as_scan(g, trips, condition, carried, body)
    first, second = _unrolled, _as_scan
    if _unrolled_size(body) * min(count or MAX_UNROLLED, MAX_UNROLLED) > _WORTH_UNROLLING or (
        MAX_UNROLLED < (count or 0) <= MAX_TRIPS
    ):
        first, second = second, first
    try:
        return first(g, trips, condition, carried, body)
    except Unsupported as refusal:
        try:
            return second(g, trips, condition, carried, body)
        except Unsupported as other:
            raise Unsupported(f"{refusal}, and {other}") from other


def _count(trips: Value | None) -> int | None:
    return None if trips is None or trips.constant is None else max(int(trips.constant.item()), 0)


def _unrolled_size(body: Body) -> int:
    size = len(body.nodes)
    for node in body.nodes:
        times = min(_count(node.inputs[0]) or 1, MAX_UNROLLED) if node.op == "Loop" and node.inputs else 1
        size += times * sum(
            _unrolled_size(each) for each in node.attributes.values() if isinstance(each, Body)
        )
    return size


def _unrolled(
    g: Builder, trips: Value | None, condition: Value | None, carried: Sequence[Value], body: Body
) -> list[Value]:
    states, steps = list(carried), list[Sequence[Value]]()
    while len(steps) != _count(trips):
        if condition is not None and condition.constant is None:
            raise Unsupported("its trip count depends on the data")
        if condition is not None and not _is_true(condition):
            break
        if len(steps) == MAX_UNROLLED:
            raise Unsupported(f"it takes more trips than the {MAX_UNROLLED} that are unrolled")
        going_on, *results = body.function(g.tensor(len(steps)), g.tensor(True), *states)
        states, condition = results[: len(states)], going_on
        steps.append(results[len(states) :])
    if not steps and len(body.outputs) > 1 + len(states):
        raise Unsupported("it takes no trip")
    return states + [stack(g, parts) for parts in zip(*steps, strict=True)]


def _is_true(condition: Value | None) -> bool:
    return condition is None or (condition.constant is not None and bool(condition.constant.item()))


def _runs_out(condition: Value | None, body: Body) -> bool:
    """Whether nothing but its trip count ends the loop."""
    return _is_true(condition) and (body.outputs[0] is body.inputs[1] or _is_true(body.outputs[0]))


def _as_scan(
    g: Builder, trips: Value | None, condition: Value | None, carried: Sequence[Value], body: Body
) -> list[Value]:
    def step(*inputs: Value) -> Sequence[Value]:
        return body.function(inputs[-1], g.tensor(True), *inputs[:-1])[1:]

    if any(value.container is not None for value in carried):
        raise Unsupported("it carries a sequence")
    if trips is None or not _runs_out(condition, body):
        if draws_noise(body.nodes):
            raise Unsupported("its body draws random numbers, which the backward pass cannot repeat")
        trips = _trips_taken(g, trips, condition, carried, body)
    count = g.Max(g.Reshape(trips, []), 0)
    # The runtime's Scan cannot take no step at all. So there is one, whose results are then dropped.
    states, stacked, _ = scan(g, step, carried, [arange(g, g.Max(count, 1))])
    if count.constant is not None and count.constant > 0:
        return states + stacked
    return [
        *(_chosen(g, count > 0, last, first) for first, last in zip(carried, states, strict=True)),
        *(narrow(g, steps, 0, 0, count) for steps in stacked),
    ]


def _chosen(g: Builder, condition: Value, a: Value, b: Value) -> Value:
    if a.dtype == BOOL:  # The runtime's Where takes no booleans.
        return g.Or(condition & a, ~condition & b)
    return g.Where(condition, a, b)


def _trips_taken(
    g: Builder, trips: Value | None, condition: Value | None, carried: Sequence[Value], body: Body
) -> Value:
    """Runs as much of the loop as its condition depends on, which is often just a counter, and counts."""
    deciding: list[int] = []
    while True:
        results = [body.outputs[0], *(body.outputs[1 + at] for at in deciding)]
        read = {value.name for node in needed(body.nodes, results) for value in node.operands}
        read.update(value.name for value in results)
        found = [at for at, value in enumerate(body.inputs[2:]) if value.name in read or at in deciding]
        if found == deciding:
            break
        deciding = found

    def step(trip: Value, going: Value, count: Value, *states: Value) -> list[Value]:
        given = dict(zip(deciding, states, strict=True))
        going_on, *results = body.function(
            trip, going, *(given.get(at, each) for at, each in enumerate(carried))
        )
        return [going_on, count + 1, *(results[at] for at in deciding)]

    like = [*body.inputs[:2], body.inputs[0], *(body.inputs[2 + at] for at in deciding)]
    with g.tracked(False):
        counting = g.body(step, [g.value(Type(value.dtype, value.shape)) for value in like])
        inputs = [trips, condition or g.tensor(True), g.tensor(0), *(carried[at] for at in deciding)]
        return g.emit("Loop", inputs, {"body": counting}, 1 + len(deciding))[0]
