"""Puts nodes into one scope for each module."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from ortlab.analysis import grouping
from ortlab.analysis.items import Item, connected, links_among


class Nesting:
    """A module is one scope, even where that gives the picture a cycle. Only what has no weights is cut up.

    Attributes:
        lists: Lists of modules that have no box, because their entries take turns with others.
    """

    def __init__(self) -> None:
        self.lists: list[Item] = []

    def fill(self, scope: Item, items: Sequence[Item], at_top: bool = False) -> None:
        """`items` are in the order in which they run, and each has its `module`."""
        self._place = {leaf: at for at, item in enumerate(items) for leaf in item.leaves()}
        scope.children += self._children(scope.name, items, 0, at_top)

    def _children(self, name: str, items: Sequence[Item], depth: int, at_top: bool = False) -> list[Item]:
        children = self._untangled(self._scopes(name, items, depth))
        children.sort(key=lambda child: max(self._place[leaf] for leaf in child.leaves()))
        # A module that only wraps the model is as much in the first picture as the top itself.
        holders = [child for child in children if at_top and any(leaf.weights for leaf in child.leaves())]
        children = [self._finished(child, holders == [child]) for child in children]
        title = items[0].module[depth - 1] if depth and len(children) > 1 else "0"
        for child in children if not title.isdecimal() else ():  # `layer.3` says more than `3`.
            if child.named and child.title.partition(".")[0].isdecimal():
                child.title = f"{title}.{child.title}"
        return grouping.grouped(children, at_top)

    def _scopes(self, name: str, items: Sequence[Item], depth: int) -> list[Item]:
        """The modules at `depth`, each with its nodes as children for now, and the nodes beside them."""
        members = defaultdict[str, list[Item]](list)
        for item in items:
            if len(item.module) > depth:
                members[item.module[depth]].append(item)
        found = [item for item in items if len(item.module) <= depth]
        for title, inside in members.items():
            path = f"{name}.{title}" if name else title
            module = inside[0].module[: depth + 1]
            paths = list(dict.fromkeys([path, ".".join(module)]))  # They differ inside a body.
            found.append(Item(title, path, "module", named=True, module=module, paths=paths, children=inside))
        return found

    def _untangled(self, siblings: list[Item]) -> list[Item]:
        """To end a cycle, a list gives way to its entries, and a module without weights to its calls."""
        cyclic = [each for each in _in_cycles(siblings) if each.role == "module"]
        if not cyclic:
            return siblings
        calls = {each: _calls(each) for each in cyclic if not any(leaf.weights for leaf in each.leaves())}
        entries = {each: self._entries(each) for each in cyclic if each not in calls and _is_list(each)}
        tangled = set(_in_cycles(_replaced(siblings, calls | entries)))
        entries = {each: parts for each, parts in entries.items() if tangled.isdisjoint(parts)}
        self.lists += [each.like(role="scope") for each in entries]
        siblings = _replaced(siblings, entries)
        return _replaced(siblings, {each: calls[each] for each in _in_cycles(siblings) if each in calls})

    def _entries(self, scope: Item) -> list[Item]:
        entries = self._scopes(scope.name, scope.children, len(scope.module))
        for entry in entries:
            entry.title = f"{scope.title}.{entry.title}"
        return entries

    def _finished(self, item: Item, at_top: bool) -> Item:
        """A module with one child is that child, under a longer title."""
        if item.role != "module":
            return item
        item.role, item.children = "scope", self._children(item.name, item.children, len(item.module), at_top)
        if len(item.children) > 1:
            return item
        (only,) = item.children
        if (
            only.role == "scope"
            and only.paths
            and all(c.title.startswith(f"{only.title}.") for c in only.children)
        ):
            # The entries of a list bear its name already.
            item.children, item.paths = only.children, item.paths + only.paths
            return item
        only.title, only.named = f"{item.title}.{only.title}" if only.named else item.title, True
        only.paths += item.paths
        return only


def _is_list(scope: Item) -> bool:
    depth = len(scope.module)
    return all(len(each.module) > depth and each.module[depth].isdecimal() for each in scope.children)


def _calls(scope: Item) -> list[Item]:
    return [scope.like(paths=list(scope.paths), children=call) for call in connected(scope.children)]


def _replaced(items: list[Item], parts: Mapping[Item, list[Item]]) -> list[Item]:
    return [part for item in items for part in parts.get(item, [item])]


def _in_cycles(siblings: list[Item]) -> list[Item]:
    """By Kosaraju's search for strongly connected components."""
    if len(siblings) < 2 or not any(each.role == "module" for each in siblings):
        return []
    sources, readers = links_among(siblings)
    finished, seen, pending = list[Item](), set[Item](), [(item, False) for item in siblings]
    while pending:
        item, leaving = pending.pop()
        if leaving:
            finished.append(item)
        elif item not in seen:
            seen.add(item)
            pending += [(item, True), *((reader, False) for reader in readers[item])]
    cyclic: list[Item] = []
    for start in reversed(finished):
        component = [start] if start in seen else []
        seen.discard(start)
        for item in component:
            for source in sources[item]:
                if source in seen:
                    seen.remove(source)
                    component.append(source)
        cyclic += component if len(component) > 1 else ()
    return cyclic
