"""Puts nodes into one scope for each module."""

from collections import defaultdict
from collections.abc import Sequence

from ortlab.analysis import grouping
from ortlab.analysis.items import Item, connected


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
        children = self._scopes(name, items, depth)
        while cyclic := [each for each in _in_cycles(children) if _can_be_cut(each)]:
            # Lists first: without them, the rest may be in no cycle.
            chosen = {each for each in cyclic if _is_list(each)} or set(cyclic)
            children = [part for each in children for part in (self._cut(each) if each in chosen else [each])]
            if not any(map(_is_list, chosen)):
                break
        children.sort(key=lambda child: max(self._place[leaf] for leaf in child.leaves()))
        # A module that only wraps the model is as much in the first picture as the top itself.
        holders = [child for child in children if at_top and any(leaf.weights for leaf in child.leaves())]
        return grouping.grouped([self._finished(child, holders == [child]) for child in children], at_top)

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
            found.append(
                Item(title, path, "module", named=True, module=module, paths=[path], children=inside)
            )
        return found

    def _cut(self, scope: Item) -> list[Item]:
        if not _is_list(scope):
            return [scope.like(paths=list(scope.paths), children=call) for call in connected(scope.children)]
        entries = self._scopes(scope.name, scope.children, len(scope.module))
        for entry in entries:
            entry.title = f"{scope.title}.{entry.title}"
        self.lists.append(scope.like(role="scope", children=list(scope.children)))
        return entries

    def _finished(self, item: Item, at_top: bool) -> Item:
        """A module with one child is that child, under a longer title."""
        if item.role != "module":
            return item
        item.role, item.children = "scope", self._children(item.name, item.children, len(item.module), at_top)
        if len(item.children) > 1:
            for child in item.children:  # `layer.3` says more than `3`.
                if (
                    child.named
                    and child.title.partition(".")[0].isdecimal()
                    and not item.module[-1].isdecimal()
                ):
                    child.title = f"{item.module[-1]}.{child.title}"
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


def _can_be_cut(item: Item) -> bool:
    return item.role == "module" and (_is_list(item) or not any(leaf.weights for leaf in item.leaves()))


def _in_cycles(siblings: list[Item]) -> list[Item]:
    """By Kosaraju's search for strongly connected components."""
    if len(siblings) < 2 or not any(each.role == "module" for each in siblings):
        return []
    owner = {leaf: item for item in siblings for leaf in item.leaves()}
    readers, sources = defaultdict[Item, list[Item]](list), defaultdict[Item, list[Item]](list)
    for leaf, item in owner.items():
        for link in leaf.incoming:
            if (source := owner.get(link.source, item)) is not item:
                readers[source].append(item)
                sources[item].append(source)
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
