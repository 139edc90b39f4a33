"""Numbers to paint on a graph's boxes."""

import math
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any, NamedTuple

from ortlab.analysis.items import Item
from ortlab.drawing.explorer import Explorer
from ortlab.errors import UsageError, listing
from ortlab.inspection.inside import Profile
from ortlab.tables import count_text

NAMED = ("parameters", "gradients", "time")


class Overlay(NamedTuple):
    number: Callable[[Item], float | None]
    text: Callable[[float], str]


def check(explorer: Explorer, given: Any) -> None:
    if given is None or isinstance(given, Profile) or (isinstance(given, str) and given in NAMED):
        return
    if not isinstance(given, Mapping):
        raise UsageError(
            f"An overlay is None, {listing(NAMED)}, a profile, or numbers by name; not {given!r:.60}."
        )
    for name, number in given.items():
        if name not in explorer.model.parameters:
            explorer.model.core.graph_info().outline.find(name)
        if not isinstance(number, Real) or not math.isfinite(number):
            raise UsageError(f"The overlay's value for {name!r} must be a finite number, not {number!r:.60}.")


def overlay_of(explorer: Explorer, given: str | Mapping[str, float]) -> Overlay:
    """A scope shows the sum of what it holds; for gradients, their joint norm."""
    model, outline = explorer.model, explorer.outline
    if isinstance(given, str):
        sizes = {name: float(each.size) for name, each in model.parameters.items()}
        if given == "parameters":
            return Overlay(lambda item: _sum(sizes, item.weights), count_text)
        squares = {
            name: each.gradient**2
            for name, each in model.core.update_norms.items()
            if name in model.core.trainable
        }
        return Overlay(
            lambda item: (total := _sum(squares, item.weights or item.gradients)) and math.sqrt(total),
            "{:.2g}".format,
        )
    if isinstance(given, Profile):
        totals = outline.totals(lambda item: given.get(item.name) if item.node else None)
        return Overlay(totals.get, lambda milliseconds: f"{milliseconds:.3g} ms")
    by_weight = {
        model.parameters[name].name: float(n) for name, n in given.items() if name in model.parameters
    }
    own: dict[Item, float] = {}
    for name, number in given.items():
        if name not in model.parameters and name in outline.aliases:
            own[outline.aliases[name]] = own.get(outline.aliases[name], 0) + float(number)
    totals = outline.totals(own.get)

    def number_of(item: Item) -> float | None:
        parts = [part for part in (totals.get(item), _sum(by_weight, item.weights)) if part is not None]
        return sum(parts) if parts else None

    return Overlay(number_of, "{:.3g}".format)


def _sum(numbers: Mapping[str, float], names: list[str]) -> float | None:
    found = [numbers[name] for name in names if name in numbers]
    return sum(found) if found else None
