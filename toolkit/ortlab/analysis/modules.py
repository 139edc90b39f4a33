"""Finds the module that each node and each weight belongs to.

Names of nodes and names of weights each tell part of it. Exporters number a module's repeated calls, and
give the nodes of scripted functions, and those that they add themselves, no path at all.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence

from ortlab.analysis import naming
from ortlab.analysis.items import Item, Path, links_among
from ortlab.analysis.kinds import LAYER_SLOTS
from ortlab.analysis.module_paths import CALL, PathCorrections, common, dotted_home
from ortlab.graph import walking

_ROLE = re.compile(r"w|b|weights?|bias(es)?|kernel|scale|offset|gamma|beta|mean|var(iance)?", re.IGNORECASE)
_MOST_NEIGHBOURS = 4


class Modules:
    """Sets `module` on each of `items`, which are in the order in which they run.

    Args:
        items: The nodes of one graph or body.
        file_names: The name in the file of each weight, by its readable name.

    Attributes:
        homes: The module of each weight whose own name gives it.
        corrections: The true path for each one that the nodes' names spell otherwise.
    """

    def __init__(self, items: Sequence[Item], file_names: Mapping[str, str]) -> None:
        self.homes: dict[str, Path] = {}
        self.corrections: dict[Path, Path] = {}
        given = {
            item: path for item in items if item.node and (path := naming.path_of(item.node)) is not None
        }
        paths = self._from_nodes(items, given, file_names) if any(given.values()) else {}
        layers = [item for item in items if item.weights]
        # A few named nodes, such as those of a new head, leave the rest to the weights' names.
        if 2 * sum(bool(given.get(item)) for item in layers) <= len(layers):
            paths = _from_weights(layers) | {item: path for item, path in paths.items() if path}
        _fill_in(items, paths)

    def _from_nodes(
        self, items: Sequence[Item], given: dict[Item, Path], file_names: Mapping[str, str]
    ) -> dict[Item, Path]:
        corrections = PathCorrections(
            (given.get(item, ()), name)
            for item in items
            for name in item.weights
            if not naming.is_generated(file_names[name])
        )
        meanings, self.homes = corrections.meanings, corrections.homes
        self.corrections = {path: min(found) for path, found in meanings.items() if path not in found}
        calls = _repeated_calls(given, meanings)
        true = {path: corrections.true_path(calls.get(path, path)) for path in set(given.values())}
        paths, spelled = {}, {item: true[path] for item, path in given.items()}
        at_home = {
            name for item in given for name in item.weights if self.homes.get(name, "") == spelled[item]
        }
        for item in items:
            path = spelled.get(item)
            own = {None if name in at_home else self.homes.get(name) for name in item.weights}
            # A parent may compute with a child's weights, as torch's attention does with `out_proj`.
            if len(own) == 1 and (home := own.pop()) and (path is None or home[: len(path)] == path):
                path = home
            if path is not None:
                paths[item] = path
        self.homes |= _shared_operands(paths, self.homes)
        return paths


def _from_weights(items: Sequence[Item]) -> dict[Item, Path]:
    paths = {}
    for item in items:
        names = [name for name in item.weights if not naming.is_made_up(name, item.op)]
        if home := next(filter(None, map(_any_home, names)), ()):
            paths[item] = home
    return paths


def _any_home(name: str) -> Path:
    """Also for TensorFlow's `dense/kernel:0`, and for `conv2_expand_weights` from Caffe, MXNet or Paddle."""
    if "/" in name:
        return naming.slashed_path(re.sub(r"/[^/]*/ReadVariableOp.*", "/", name.partition(";")[0]))
    if "." in name:
        return dotted_home(name)
    *path, last = re.split(r"_(?!\d)", name)
    return tuple(filter(None, path))[: walking.MAX_NESTING] if _ROLE.fullmatch(last) else ()


def _shared_operands(paths: Mapping[Item, Path], homes: Container[str]) -> dict[str, Path]:
    """A tensor without a name that several modules add, or multiply by, lies in the module around them."""
    readers = defaultdict[str, list[Item]](list)
    for item in paths:
        for name in item.weights:
            readers[name].append(item)
    return {
        name: functools.reduce(common, modules)
        for name, items in readers.items()
        if name not in homes and len(modules := {paths[item] for item in items}) > 1
        if not all(item.op in LAYER_SLOTS for item in items) and not any(item.children for item in items)
    }


def _repeated_calls(given: Mapping[Item, Path], known: Container[Path]) -> dict[Path, Path]:
    """The module of each path such as `attention_3`, where that is a further call of `attention`."""
    weights = defaultdict[Path, set[str]](set)
    for item, path in given.items():
        # A fused activation adds the bias of the layer before it.
        weights[path].update(() if item.op in ("BiasGelu", "FastGelu") else item.weights)
    parents = {path[:depth] for path in weights for depth in range(len(path))}
    return {
        path: first
        for path, own in weights.items()
        if path and path not in known and path not in parents
        if (first := (*path[:-1], CALL.sub("", path[-1]))) != path
        if own <= weights.get(first, set()) and (own or first in parents)
    }


def _fill_in(items: Sequence[Item], paths: Mapping[Item, Path]) -> None:
    """A node without a path lies in the innermost module that both feeds it and reads it."""
    if not paths or len(paths) == len(items):
        for item in items:
            item.module = paths.get(item, ())
        return
    place = {item: at for at, item in enumerate(items)}
    sources, readers = links_among(items)

    def nearest(order: Iterable[Item], neighbours: Mapping[Item, list[Item]]) -> dict[Item, list[Item]]:
        found: dict[Item, list[Item]] = {}
        for item in order:
            near = {item} if item in paths else {each for other in neighbours[item] for each in found[other]}
            distances = sorted((abs(place[each] - place[item]), place[each]) for each in near)
            found[item] = [items[at] for _, at in distances[:_MOST_NEIGHBOURS]]
        return found

    before, after = nearest(items, sources), nearest(reversed(items), readers)
    for item in items:
        shared = (common(paths[a], paths[b]) for a in before[item] for b in after[item])
        item.module = max(shared, key=len, default=())
