"""Badges on boxes: where a gradient ends, and what the user has marked."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from ortlab.analysis.items import Item
from ortlab.base.errors import listing
from ortlab.base.tables import counted
from ortlab.drawing.explorer import Explorer


class Mark(NamedTuple):
    """`kind` is "cause" or "flagged". `item` is the marked one, which may lie deep in a closed scope."""

    kind: str
    word: str
    text: str
    item: Item


def marks_of(explorer: Explorer, notes: Mapping[str, str]) -> dict[Item, list[Mark]]:
    """For each item, its own marks and those inside it."""
    diagnosis, cut, marks = explorer.model.diagnose(), defaultdict[str, list[str]](list), []
    for weight, nodes in diagnosis.ends.items():
        cut[nodes[0]].append(weight)  # The most telling one. Comparisons along the way end a gradient too.
    texts = {
        node: f"The gradient ends here, for {counted(len(weights), 'tensor')}: {listing(weights, 3)}."
        for node, weights in cut.items()
    }
    for blocker in diagnosis.blockers:
        texts[blocker.node] = f"{blocker} It cuts off {listing(blocker.weights, 3)}. {blocker.way_out}"
    for name, text in texts.items():
        if item := explorer.lookup(name):
            marks.append(Mark("cause", "gradient ends", text, item))
    for name, text in notes.items():
        if item := explorer.lookup(name):
            marks.append(Mark("flagged", text.partition(":")[0], text, item))
    found = defaultdict[Item, list[Mark]](list)
    for mark in marks:
        for item in (mark.item, *mark.item.ancestors()):
            found[item].append(mark)
    return dict(found)


def causes_of(explorer: Explorer, item: Item) -> list[Item]:
    """The nodes at which the gradients of this item's weights end."""
    ends = explorer.model.diagnose().ends
    names = dict.fromkeys(ends[weight][0] for weight in item.weights if weight in ends)
    return [found for name in names if (found := explorer.lookup(name))]
