"""Groups the items of a crowded scope by the graph's structure, so that no picture has thousands of boxes."""

import itertools
import math
import re
from collections import Counter, defaultdict

import numpy as np

from ortlab.analysis.items import Item, connected

MOST_CHILDREN = 18
_MOST_WITH_MODULES = 48  # The model's own parts say more than any range of them.
_LONGEST_PERIOD = 16
_LAYERS = frozenset(
    "Conv ConvTranspose MatMul Gemm Einsum RNN GRU LSTM Attention FusedMatMul FusedConv MatMulNBits".split()
)


def grouped(items: list[Item], at_top: bool = False) -> list[Item]:
    """Names come first: structure groups only the nodes between modules, and long rows of single layers."""
    if not any(item.named for item in items):
        return _by_structure(items)
    if at_top or len(items) > MOST_CHILDREN:  # Loose nodes would crowd out the named ones.
        gathered = _gathered(items)
        if len(gathered) <= _MOST_WITH_MODULES:
            return gathered
        holds_modules = any(inner.named for item in items for inner in item.children)
        return _ranges(gathered if holds_modules else _layers(items))
    return items


def _by_structure(items: list[Item]) -> list[Item]:
    if len(items) <= MOST_CHILDREN:
        return items
    groups = _ranges(_repeats(_layers(items)))
    lopsided = max(sum(1 for _ in group.leaves()) for group in groups) > 0.75 * len(items)
    return items if lopsided and len(items) <= _MOST_WITH_MODULES else groups


def _ranges(items: list[Item]) -> list[Item]:
    while len(items) > MOST_CHILDREN:
        levels = math.ceil(math.log(len(items), MOST_CHILDREN))
        size = min(math.ceil(len(items) / 10) if levels == 2 else 10, MOST_CHILDREN)
        items = [_range(items[start : start + size]) for start in range(0, len(items), size)]
    return items


def _gathered(items: list[Item]) -> list[Item]:
    """Makes one box of the connected loose nodes that follow the same module."""
    place = {leaf: at for at, item in enumerate(items) for leaf in item.leaves()}
    follows: dict[int, int] = {}
    stages = defaultdict[int, list[Item]](list)
    for at, item in enumerate(items):
        if not item.named:
            sources = {place.get(link.source, -1) for leaf in item.leaves() for link in leaf.incoming} - {at}
            follows[at] = max((follows.get(source, source) for source in sources), default=-1)
            stages[follows[at]].append(item)
    boxes: dict[Item, list[Item]] = {}
    for stage, loose in stages.items():
        # Crumbs that read the same values, such as the entries of one input, go together too.
        runs = defaultdict[object, list[Item]](list)
        for run in connected(loose):
            crumb = len(run) < 3 and not any(leaf.weights for item in run for leaf in item.leaves())
            read = {link.source for leaf in run[0].leaves() for link in leaf.incoming}
            runs[frozenset(read) if crumb else run[0]] += run
        for run in runs.values():
            if len(run) >= 3:
                boxes |= dict.fromkeys(run, []) | {run[-1]: _loose(run, items[stage] if stage >= 0 else None)}
    return [each for item in items for each in boxes.get(item, [item])]


def _loose(run: list[Item], module: Item | None) -> list[Item]:
    whole = _range(run)
    whole.children = _by_structure(run)
    if sum(bool(leaf.weights) for leaf in whole.leaves()) > 3:  # Layers without names, and no mere glue.
        return whole.children
    sources = {link.source for link in whole.crossing(inwards=True)}
    if module is not None:
        whole.title = f"after {module.title}"
    elif len(sources) == 1 and (source := sources.pop()).role == "input":
        whole.title = f"from {source.title}"
    return [whole]


def _range(items: list[Item]) -> Item:
    if len(items) == 1:
        return items[0]
    ends = [item for item in items if any(each.named for each in item.walk())] or items
    first, last = ends[0].title.split(" …")[0], ends[-1].title.removesuffix(" …").split(" … ")[-1]
    title = f"{first} … {last}" if len(ends) > 1 else f"{first} …"
    return Item(title, role="range", phase=items[0].phase, children=items)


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
        if len(unit) == 1 or any(item.named for item in unit):
            made.append(_range(_ranges(unit)))
            continue
        numbers[kind := _kind(unit)] += 1
        inner = _by_structure(unit)
        for item in (each for top in inner for each in top.walk() if each.role in ("group", "range")):
            # So that no "part 1" lies in "part 1".
            item.title = re.sub(r"(?<= )\d", rf"{numbers[kind]}.\g<0>", item.title)
        made.append(Item(f"{kind} {numbers[kind]}", role="group", phase=unit[0].phase, children=inner))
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
