"""Groups the items of a crowded scope by the graph's structure, so that no picture has thousands of boxes."""

import itertools
import math
from collections import Counter

import numpy as np

from ortlab.analysis.items import Item

MOST_CHILDREN = 18
_LONGEST_PERIOD = 16
_LAYERS = frozenset(
    "Conv ConvTranspose MatMul Gemm Einsum RNN GRU LSTM Attention FusedMatMul FusedConv MatMulNBits".split()
)


def grouped(items: list[Item], at_top: bool = False) -> list[Item]:
    crowded = at_top or len(items) > MOST_CHILDREN
    if crowded and any(item.named for item in items):  # Loose nodes would crowd out the named ones.
        runs = [list(run) for _, run in itertools.groupby(items, lambda item: item.named)]
        items = [each for run in runs for each in (run if run[0].named or len(run) < 4 else _loose(run))]
    if len(items) > MOST_CHILDREN:
        items = _repeats(_layers(items))
    while len(items) > MOST_CHILDREN:
        levels = math.ceil(math.log(len(items), MOST_CHILDREN))
        size = min(math.ceil(len(items) / 10) if levels == 2 else 10, MOST_CHILDREN)
        items = [_range(items[start : start + size]) for start in range(0, len(items), size)]
    return items


def _loose(run: list[Item]) -> list[Item]:
    if len(run) > MOST_CHILDREN:
        return grouped(run)
    whole = _range(run)
    sources = {link.source for link in whole.crossing(inwards=True)}
    if (
        len(sources) == 1
        and (source := sources.pop()).role == "input"
        and not any(each.weights for each in run)
    ):
        whole.title = f"from {source.title}"
    return [whole]


def _range(items: list[Item]) -> Item:
    if len(items) == 1:
        return items[0]
    first, last = items[0].title.split(" … ")[0], items[-1].title.split(" … ")[-1]
    return Item(f"{first} … {last}", role="range", phase=items[0].phase, children=items)


def _segments(items: list[Item]) -> list[list[Item]]:
    """Cuts where the fewest values cross, so that a branch stays with what it rejoins."""
    place = {leaf: at for at, item in enumerate(items) for leaf in item.leaves()}
    change = np.zeros(len(items), np.int64)
    outside = {link.source: 0 for leaf in place for link in leaf.incoming if link.source not in place}
    for leaf, at in (place | outside).items():
        readers = {place[link.target] for link in leaf.outgoing if place.get(link.target, 0) > at}
        # What many far layers read, such as a mask, does not tie them together.
        if readers and not (len(readers) > 3 - 2 * (leaf in outside) and max(readers) - at > len(items) / 3):
            change[at] += 1
            change[max(readers)] -= 1
    crossing = np.cumsum(change)[:-1]
    cuts = [0, *(np.flatnonzero(crossing <= max(np.percentile(crossing, 2), 1)) + 1).tolist(), len(items)]
    return [items[start:end] for start, end in itertools.pairwise(cuts)]


def _layers(items: list[Item]) -> list[Item]:
    """Each segment that has a layer, with the activations and norms that follow it."""
    segments, units = _segments(items), list[list[Item]]()
    for segment in segments:
        if not units or any(leaf.op in _LAYERS for item in segment for leaf in item.leaves()):
            units.append([])
        units[-1] += segment
    units = units if len(units) > 1 else segments
    if len(units) == 1:
        return items
    numbers, made = Counter[str](), []
    for unit in units:
        if len(unit) == 1 or unit[0].named:
            made.append(_range(grouped(unit)))
            continue
        numbers[kind := _kind(unit)] += 1
        made.append(
            Item(f"{kind} {numbers[kind]}", role="group", phase=unit[0].phase, children=grouped(unit))
        )
    return made


def _kind(unit: list[Item]) -> str:
    leaves = [leaf for item in unit for leaf in item.leaves()]
    layers = [leaf.op for leaf in leaves if leaf.op in _LAYERS]
    if len(layers) > 1 and any(leaf.op == "Softmax" for leaf in leaves[:-2]):
        return "attention"
    kind = "dense" if layers[:1] in (["MatMul"], ["Gemm"]) else layers[0].lower() if layers else "part"
    joins = any(leaf.op == "Add" and len({link.source for link in leaf.incoming}) > 1 for leaf in leaves)
    return f"residual {kind}" if joins and layers else kind


def _repeats(items: list[Item]) -> list[Item]:
    """Makes a block of each period of the longest stretch that repeats itself."""
    if len(items) <= 10:
        return items
    kinds: dict[tuple[str, ...], int] = {}
    codes = np.array(
        [kinds.setdefault(tuple(leaf.op for leaf in item.leaves()), len(kinds)) for item in items]
    )
    covered, period, start = 0, 1, 0
    for length in range(1, min(_LONGEST_PERIOD, len(items) // 2) + 1):
        breaks = np.flatnonzero(np.concatenate([[True], codes[length:] != codes[:-length], [True]]))
        at = int(np.argmax(np.diff(breaks)))
        whole = (breaks[at + 1] - breaks[at] - 1 + length) // length * length
        if whole >= 2 * length and whole > covered:
            covered, period, start = int(whole), length, int(breaks[at])
    if period == 1 or covered < len(items) / 2:
        return items
    blocks = [
        Item(f"block {number}", role="group", phase=items[0].phase, children=items[at : at + period])
        for number, at in enumerate(range(start, start + covered, period), 1)
    ]
    return [*items[:start], *blocks, *items[start + covered :]]
