"""Reverse-mode differentiation: walks the nodes backwards and applies each one's gradient rule."""

import functools
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from ortlab.autodiff import rules
from ortlab.autodiff.builder import Builder, settings_of
from ortlab.autodiff.tensors import reshape_like, sum_to, zeros_like
from ortlab.autodiff.values import FLOAT, Node, Unsupported, Value
from ortlab.base import gc_pause

QUANTIZED = "it works on integers in a way that has no float form"


class Pullback(NamedTuple):
    """`gradients` is for the values that no node made. Behind a `blocked` node they are incomplete."""

    gradients: dict[Value, Value]
    blocked: dict[Node, str]


@gc_pause.paused()
def backward(g: Builder, nodes: Sequence[Node], seeds: Iterable[tuple[Value, Value]]) -> Pullback:
    """Add the gradient nodes for `nodes`. Each seed is a value and the gradient that arrives at it."""
    arriving: dict[Value, list[Value]] = defaultdict(list)
    for value, gradient in seeds:
        if value.active:
            arriving[value].append(gradient)
    blocked = {}
    origin = g.origin
    with g.tracked(False):
        for node in reversed(list(nodes)):
            if not any(output in arriving for output in node.outputs):
                continue
            g.origin = node.origin
            dys = [_total(g, arriving.pop(out), out) if out in arriving else None for out in node.outputs]
            try:
                results = _apply(g, node, dys)
            except Unsupported as refusal:
                # Go on, so that one pass finds every blocker.
                blocked[node] = str(refusal)
                results = [(value, zeros_like(g, value)) for value in node.reads if value.active]
            for value, gradient in results:
                arriving[value].append(gradient)
        gradients = {value: _total(g, parts, value) for value, parts in arriving.items()}
    g.origin = origin
    return Pullback(gradients, blocked)


def refusals(g: Builder, nodes: Sequence[Node], outputs: Iterable[Value]) -> dict[Node, str]:
    """What `backward` would find blocked. Of nodes that are alike, only one is tried."""
    reached, blocked = {output for output in outputs if output.active}, {}
    tried: dict[Hashable, str] = {}
    with g.tracked(False):
        for node in reversed(list(nodes)):
            present = tuple([output in reached for output in node.outputs])
            if not any(present):
                continue
            reached.update(value for value in node.reads if value.active)
            key = (
                node
                if node.rule or node.captures
                else (node.op, node.refusal, present, settings_of(node.attributes), *map(_form, node.inputs))
            )
            if key not in tried:
                try:
                    _apply(g, node, [g.detach(out) if out in reached else None for out in node.outputs])
                    tried[key] = ""
                except Unsupported as refusal:
                    tried[key] = str(refusal)
            if tried[key]:
                blocked[node] = tried[key]
    return blocked


def _form(value: Value | None) -> Hashable:
    """All that a rule can refuse an input for."""
    if value is None:
        return None
    sizes = [size if isinstance(size, int) else None for size in value.shape or ()]
    return (
        value.active,
        value.dtype,
        None if value.shape is None else tuple(sizes),
        value.known is not None and value,
        value.items is not None and value,
    )


def upstream(
    nodes: Sequence[Node], outputs: Sequence[Value], blocked: Iterable[Node]
) -> tuple[dict[Value, int], dict[Value, dict[int, Node]]]:
    """For each active value, the outputs that it reaches, as a bit each; and for those outputs that
    it reaches through a blocked node, one such node."""
    reaches: dict[Value, int] = defaultdict(int)
    cut: dict[Value, dict[int, Node]] = {}
    for at, output in enumerate(outputs):
        reaches[output] |= output.active << at
    stops = set(blocked)
    for node in reversed(nodes):
        bits, cuts = 0, dict[int, Node]()
        for output in node.outputs:
            bits |= reaches.get(output, 0)
            cuts.update(cut.get(output, ()))
        if node in stops:
            cuts = {at: node for at in range(len(outputs)) if bits >> at & 1} | cuts
        for value in node.reads if bits else ():
            if value.active:
                reaches[value] |= bits
                if cuts:
                    cut[value] = cuts | cut.get(value, {})
    return reaches, cut


def _total(g: Builder, parts: list[Value], primal: Value) -> Value:
    # The runtime's Sum copies first, on one thread.
    total = (
        functools.reduce(g.Add, _stacked(g, parts, primal)) if len(parts) > 1 or parts[0].only else parts[0]
    )
    if total.known is None and primal.shape is not None:
        total.dtype, total.shape = FLOAT, primal.shape
    return total


def _stacked(g: Builder, parts: list[Value], primal: Value) -> list[Value]:
    """The same sum. Where `x[0]`, `x[1]` and all the others were read, their gradients are joined."""
    layers = {part.only[:2]: (at, part.only.rows) for at, part in enumerate(parts) if part.only}
    for axis, count in Counter(axis for axis, _ in layers).items():
        if primal.shape is not None and primal.shape[axis] == count:
            places, rows = zip(*(layers[axis, position] for position in range(count)), strict=True)
            joined, used = reshape_like(g, g.Concat(*rows, axis=1), primal), set(places)
            return [joined, *(part for at, part in enumerate(parts) if at not in used)]
    return parts


def _apply(g: Builder, node: Node, dys: list[Value | None]) -> list[tuple[Value, Value]]:
    on_integers = any(value.active and value.dtype not in (FLOAT, 0) for value in node.reads)
    if node.op in rules.QUANTIZING or (on_integers and node.rule is None):
        raise Unsupported(node.refusal or QUANTIZED)
    rule = node.rule or rules.GRADIENTS.get(node.op)
    if node.refusal or rule is None:
        raise Unsupported(node.refusal or f"{node.op} has no gradient rule")
    rule.check(node.attributes)
    results: Any
    if rule.whole_node:
        results = rule.function(g, node, dys)
    elif dys[0] is None or any(dys[1:]):
        raise Unsupported("a gradient reaches one of its extra outputs")
    else:
        try:
            results = rule.function(g, dys[0], node.outputs[0], *node.inputs, **node.attributes)
        except (TypeError, LookupError, ValueError, AttributeError, ArithmeticError) as error:
            raise Unsupported(f"its inputs or attributes are not valid ({error})") from error
    results = list(results) if isinstance(results, list | tuple) else [results]
    found = []
    for slot, value in enumerate([*node.inputs, *node.captures]):
        if value is None or not value.active:
            continue
        if slot >= len(results) or results[slot] is None:
            raise Unsupported(f"its input {slot} has no gradient")
        gradient = results[slot]() if callable(results[slot]) else results[slot]
        found.append((value, sum_to(g, gradient, value) if rule.broadcasts else gradient))
    return found
