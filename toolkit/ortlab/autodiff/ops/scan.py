"""Scan. Its gradient is a second Scan, which runs the body again from the last step to the first."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from ortlab.autodiff.bodies import pull_back
from ortlab.autodiff.builder import Builder
from ortlab.autodiff.rules import differentiates, lowers
from ortlab.autodiff.shapes import Type
from ortlab.autodiff.tensors import (
    Gradients,
    flip,
    move_axis,
    zeros_like,
)
from ortlab.autodiff.values import FLOAT, Body, Function, Node, Unsupported, Value


def _slot(g: Builder, like: Value, sliced: bool, active: bool) -> Value:
    """An input of a body: `like`, or one slice of it."""
    shape = like.sizes[1:] if sliced else like.sizes
    return g.value(Type(like.dtype, shape), active=active and like.dtype == FLOAT)


class Scanned(NamedTuple):
    """`incoming` has the states that each step began with, which the gradient starts from."""

    last: list[Value]
    stacked: list[Value]
    incoming: list[Value]


def scan(g: Builder, step: Function, states: Sequence[Value], sequences: Sequence[Value]) -> Scanned:
    """Run `step(*states, *slices)`, which returns the next states and then its outputs, along axis 0.

    The gradient reads what a step puts out, and computes the rest again.
    """
    carried = len(states)

    def remembering(*inputs: Value) -> list[Value]:
        return [*step(*inputs), *inputs[:carried]]

    inputs = [_slot(g, state, False, g.tracking) for state in states]
    inputs += [_slot(g, sequence, True, g.follows(sequence)) for sequence in sequences]
    body = g.body(remembering, inputs)
    for first, last in zip(inputs, body.outputs[:carried], strict=False):
        if (
            last.shape is None
            or last.rank != first.rank
            or any(
                isinstance(a, int) and isinstance(b, int) and a != b
                for a, b in zip(first.sizes, last.sizes, strict=True)
            )
        ):
            raise Unsupported("a value that it carries changes its shape")
    if any(output.shape is None for output in body.outputs):
        raise Unsupported("the rank of an output of its body is unknown")
    attributes = {"body": body, "num_scan_inputs": len(sequences)}
    outputs = g.emit("Scan", [*states, *sequences], attributes, len(body.outputs))
    end = len(outputs) - carried
    return Scanned(outputs[:carried], outputs[carried:end], outputs[end:])


@lowers("Scan", note="Any length. No random operator in the body.")
def any_scan(
    g: Builder,
    *inputs: Value,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Value]:
    carried = len(inputs) - num_scan_inputs
    sequences = []
    for x, axis, backwards in itertools.zip_longest(inputs[carried:], scan_input_axes, scan_input_directions):
        x = move_axis(g, x, axis or 0, 0)
        sequences.append(flip(g, x) if backwards else x)
    outputs, stacked, _ = scan(g, body.function, inputs[:carried], sequences)
    for y, axis, backwards in itertools.zip_longest(stacked, scan_output_axes, scan_output_directions):
        outputs.append(move_axis(g, flip(g, y) if backwards else y, 0, axis or 0))
    return outputs


@differentiates("Scan", whole_node=True)
def scan_gradient(g: Builder, node: Node, dys: list[Value | None]) -> Gradients:
    body, count = node.attributes["body"], node.attributes["num_scan_inputs"]
    carried = len(node.inputs) - count
    states, sequences = node.reads[:carried], node.reads[carried : carried + count]
    history = node.outputs[len(node.outputs) - carried :]
    learning = [at for at, state in enumerate(states) if state.dtype == FLOAT]
    arriving = {at: dy for at, dy in enumerate(dys) if at >= carried and dy is not None}
    captures = [value for value in node.captures if value.active]

    # Carried: the gradient of each state, and the sum so far for each captured value.
    starts = [dys[at] or zeros_like(g, states[at]) for at in learning] + [
        zeros_like(g, value) for value in captures
    ]
    d_states = [_slot(g, states[at], False, False) for at in learning]
    sums = [_slot(g, value, False, False) for value in captures]
    d_outputs = [_slot(g, node.outputs[at], True, False) for at in arriving]
    inputs = [_slot(g, state, False, True) for state in states] + [
        _slot(g, x, True, x.active) for x in sequences
    ]
    kept = {at: _slot(g, node.outputs[at], True, False) for at in range(carried, len(dys) - carried)}
    slices = [value for value in inputs[carried:] if value.active]

    def step(*_: Value) -> list[Value]:
        seeds = dict(zip([*learning, *arriving], [*d_states, *d_outputs], strict=True))
        wanted = [*(inputs[at] for at in learning), *captures, *slices]
        found = pull_back(g, body.function, inputs, seeds, wanted, kept)
        for at, so_far in enumerate(sums, len(learning)):
            found[at] = so_far + found[at]
        for gradient, like in zip(found, wanted, strict=True):
            gradient.shape = gradient.shape or like.shape
        return found

    reverse = g.body(step, [*d_states, *sums, *inputs, *d_outputs, *kept.values()])
    scanned = [*history, *sequences, *arriving.values(), *(node.outputs[at] for at in kept)]
    attributes = {
        "body": reverse,
        "num_scan_inputs": len(scanned),
        "scan_input_directions": [1] * len(scanned),
        "scan_output_directions": [1] * len(slices),
    }
    results = g.emit("Scan", [*starts, *scanned], attributes, len(reverse.outputs))
    by_state = dict(zip(learning, results, strict=False))
    by_capture = dict(zip(captures, results[len(learning) :], strict=False))
    stacked = iter(results[len(starts) :])
    return [
        *(by_state.get(at) for at in range(carried)),
        *(next(stacked) if value.active else None for value in inputs[carried:]),
        *(by_capture.get(value) for value in node.captures),
    ]
