"""Finds boxes by a few words, a glob, or any name that the file has for them."""

import re
from collections.abc import Callable, Iterable, Mapping
from fnmatch import translate

from ortlab.analysis.items import Item

_LONGEST = 300  # Characters of a query.
_COUNTER = re.compile(r"(_\d+)?(_output)?_\d+(?= |$)")  # What exporters append, as in Add_1_output_0.


def matcher(query: str) -> Callable[[str], bool]:
    """A name matches if it holds the query, fits it as a glob, or holds its words. 3 is not 13 or 30."""
    query = query.strip().casefold()[:_LONGEST]
    if re.search(r"[*?\[]", query):
        glob = re.compile(translate(query))
        return lambda name: query in name or bool(glob.match(name))
    words = [re.compile(rf"(?<!\d){w}(?!\d)" if w.isdecimal() else re.escape(w)) for w in query.split()]
    return lambda name: bool(words) and all(word.search(name) for word in words)


def search(items: Iterable[Item], query: str, file_names: Mapping[str, list[str]]) -> list[Item]:
    """A number means a module's, as in the table of weights. Only if none has it, an exporter's counter."""
    matches, listed, wanted = matcher(query), list(items), query.strip().casefold()
    found = []
    if any(word.isdecimal() for word in wanted.split()):
        found = _ranked(listed, wanted, lambda name: matches(_COUNTER.sub("", name)), file_names)
    return found or _ranked(listed, wanted, matches, file_names)


def _ranked(
    items: list[Item], wanted: str, matches: Callable[[str], bool], file_names: Mapping[str, list[str]]
) -> list[Item]:
    """Exact names first, then matches in an item's own name, outer ones first, and then the rest."""
    found = []
    for item in items:
        own = [item.name, item.op, item.title, *item.paths]
        used = list(item.node.input) if item.node else []
        if not item.children:
            spelled = (name for weight in item.weights for name in file_names.get(weight, ()))
            own_tensors = [*item.weights, *spelled, *item.outputs]
            linked = {link.value for link in item.incoming}
            used = [*own_tensors, *(name for name in used if name not in linked)]
        own, used = [name.casefold() for name in own], [name.casefold() for name in used]
        if wanted and (wanted in own or wanted in used):
            found.append(((0, 0), item))
        elif hits := [name for name in own if matches(name)]:
            found.append(((1, len(re.split("[./]", min(hits, key=len)))), item))
        elif any(map(matches, [*used, f"{own[0]} {own[1]}"])):
            found.append(((2, 0), item))
    return [item for _, item in sorted(found, key=lambda pair: pair[0])]
