"""Corrects the module paths in nodes' names by those in weights' names.

TorchScript leaves out the modules whose `forward` was not called, so `/encoder/F0.0/conv/Conv` may read
`encoder.predictor.F0.0.conv.bias`.
"""

import re
from collections import defaultdict
from collections.abc import Iterable

from ortlab.analysis.items import Path
from ortlab.graph.walking import MAX_NESTING

CALL = re.compile(r"_\d+$")  # What TorchScript appends for a module's further calls.


class PathCorrections:
    """Learns from pairs of a node's path and the name of a weight that it reads.

    Attributes:
        meanings: The true paths that were seen for each spelled one.
        homes: The module of each weight, if the weights' names are module paths at all.
    """

    def __init__(self, readings: Iterable[tuple[Path, str]]) -> None:
        self.meanings = defaultdict[Path, set[Path]](set)
        homes, readers = dict[str, Path](), defaultdict[str, dict[Path, list[int]]](dict)
        for path, name in readings:
            if home := dotted_home(name):
                homes[name] = home
                if path:
                    readers[name][path] = _aligned(path, home)
        for name, found in readers.items():
            # Exporters merge equal tensors, so a last `norm` may read `layers.0.norm.weight` too.
            best = max(map(len, found.values()))
            for path, ends in found.items():
                for depth, end in enumerate(ends if len(ends) == best else (), 1):
                    self.meanings[path[:depth]].add(homes[name][:end])
        agreeing = sum(any(found.values()) for found in readers.values())
        self.homes = homes if 2 * agreeing >= len(readers) else {}

    def true_path(self, path: Path) -> Path | None:
        """None where two modules share the spelling."""
        for depth in range(len(path), 0, -1):
            if found := self.meanings.get(path[:depth]):
                if path[:depth] in found:
                    return path
                return (*min(found), *path[depth:]) if len(found) == 1 else None
        return path


def common(a: Path, b: Path) -> Path:
    return a[: next((at for at, part in enumerate(a) if b[at : at + 1] != (part,)), len(a))]


def dotted_home(name: str) -> Path:
    """`a.b.weight` lies in `a.b`, and so do `a.b.scales.0` and `a.b.parametrizations.weight.original0`."""
    if "/" in name:
        return ()
    module, parametrized, _ = name.partition(".parametrizations.")
    path = module.split(".")
    if not parametrized:
        path = path[: -2 if path[-1].isdecimal() or path[-2:-1] == ["weight"] else -1]
    return tuple(filter(None, path))[:MAX_NESTING]


def _aligned(path: Path, home: Path) -> list[int]:
    """Where each part of `path` ends in `home`, if that is the same module with the gaps filled."""
    if not path or home[-1] not in (path[-1], CALL.sub("", path[-1])):
        return []
    ends = [len(home)]
    for part in reversed(path[:-1]):
        if part not in (before := home[: ends[-1] - 1]):
            return []
        ends.append(len(before) - before[::-1].index(part))
    return ends[::-1]
