"""What can be painted on a graph's boxes."""

import math
import re
from collections.abc import Callable, Mapping
from functools import cache
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from ortlab.analysis.items import Item
from ortlab.base.errors import UsageError, listing
from ortlab.base.tables import count_text
from ortlab.drawing.explorer import Explorer
from ortlab.drawing.training_outline import TrainingOutline
from ortlab.inspection.inside import Profile

NAMED = ("parameters", "gradients", "moved", "time", "kinds")
_KINDS = {
    "normalization": r".*Norm.*|LRN|Scaler",
    "layer": r".*(Conv|MatMul|Gemm|Attention|LSTM|GRU|RNN|Linear[CR]|SVM|TreeEnsemble).*|Einsum",
    "activation": r".*([Ee]lu|Sigmoid|[Ss]oftmax|Swish|GLU)(Grad)?|Tanh(Grad)?"
    r"|Softplus|Softsign|Mish|Clip|Hardmax",
    "pooling": r".*Pool.*|Reduce.*|Arg(Max|Min)|TopK|Resize|Upsample|RoiAlign",
    "control": r"If|Loop|Scan|Where|Not|And|Or|Xor|Equal|Less.*|Greater.*|Is(NaN|Inf)",
    "rearranging": r"Reshape|Transpose|(Uns|S)queeze|Flatten|Concat.*|Split.*|Slice|Gather.*|Scatter.*"
    r"|Expand|Tile|Pad|Cast.*|Identity|Shape|Size|Range|ConstantOfShape|Trilu"
    r"|DepthToSpace|SpaceToDepth|Compress|OneHot",
    "arithmetic": r"Add|Sub|Mul|Div|Sum|Mean|Pow|Sqrt|Exp|Log|Erf|Neg|Abs|Reciprocal|Min|Max|Mod"
    r"|Ceil|Floor|Round|Sign|CumSum|A?([Ss]in|[Cc]os|[Tt]an)h?",
}


class Numbers(NamedTuple):
    """`note` says what they are, or why there are none."""

    number: Callable[[Item], float | None]
    text: Callable[[float], str]
    note: str


class Kinds(NamedTuple):
    note: str = ""


Overlay = Numbers | Kinds


@cache
def kind_of(op: str) -> str:
    if op.startswith("Random"):
        return "other"
    return next((kind for kind, pattern in _KINDS.items() if re.fullmatch(pattern, op[:60])), "other")


def check(explorer: Explorer, given: Any) -> None:
    if given is None or isinstance(given, Profile) or (isinstance(given, str) and given in NAMED):
        return
    if not isinstance(given, Mapping):
        raise UsageError(
            f"An overlay is None, {listing(NAMED)}, a profile, or numbers by name; not {given!r:.60}."
        )
    for name, number in given.items():
        if name not in explorer.model.parameters and name not in explorer.own.aliases:
            explorer.outline.find(name)
        if not isinstance(number, Real) or not math.isfinite(number):
            raise UsageError(f"The overlay's value for {name!r} must be a finite number, not {number!r:.60}.")


def overlay_of(explorer: Explorer, given: str | Mapping[str, float]) -> Overlay:
    """A scope shows the sum of what it holds; for norms, the joint one."""
    if isinstance(given, Profile):
        return _times(explorer, given)
    if not isinstance(given, str):
        return _own(explorer, given)
    if given == "parameters":
        sizes = {name: float(each.size) for name, each in explorer.model.parameters.items()}
        return Numbers(lambda item: _sum(sizes, item.weights), count_text, "Tags: the number of weights.")
    return Kinds() if given == "kinds" else _gradients(explorer) if given == "gradients" else _moved(explorer)


def _gradients(explorer: Explorer) -> Numbers:
    core = explorer.model.core
    squares = {name: each.gradient**2 for name, each in core.update_norms.items() if name in core.trainable}
    return Numbers(
        lambda item: (total := _sum(squares, item.weights or item.gradients)) and math.sqrt(total),
        "{:.2g}".format,
        "Tags: the norm of the gradient." if squares else "Norms show after the next step.",
    )


def _moved(explorer: Explorer) -> Numbers:
    core, session = explorer.model.core, explorer.session
    first = session.core.first_values if session else core.first_values()
    moves, sizes = dict[str, float](), dict[str, float]()
    for tensor, before in list(first.values.items()) if first else ():
        if tensor.kind != "buffer" and core.by_any_name.get(tensor.name) is tensor:  # Not an earlier head's.
            moves[tensor.name], sizes[tensor.name] = _squares(tensor.array - before), _squares(before)

    def share(item: Item) -> float | None:
        names = item.weights or item.gradients
        moved = _sum(moves, names) or 0.0
        return math.sqrt(moved / (_sum(sizes, names) or moved or 1)) if names and moves else None

    note = "Tags: how far the trained weights are from their first values, relative to those."
    return Numbers(
        share, lambda part: f"{100 * part:.3g}%", note if moves else "No session has moved a weight yet."
    )


def _squares(array: Any) -> float:
    flat = np.ravel(array)
    return float(np.einsum("i,i", flat, flat, dtype=np.float64))


def _times(explorer: Explorer, profile: Profile) -> Numbers:
    outline, note = explorer.outline, "Tags: milliseconds in a run."
    if isinstance(outline, TrainingOutline):
        own, nodes = {}, explorer.own.by_name
        for phase, mirror in outline.mirrors.items():
            for name, milliseconds in profile.of_phase(phase).items():
                of_loss = outline.by_name.get("loss" if phase == "forward" else "backward.loss")
                if item := mirror.get(nodes[name]) if name in nodes else of_loss if name == "loss" else None:
                    own[item] = milliseconds
        totals = outline.totals(own.get)
        note += " For the backward pass, give the view a session, inputs and a target." * (
            not profile.of_phase("backward")
        )
    else:
        totals = outline.totals(lambda item: profile.get(item.name) if item.node else None)
    note += " The inputs were made up, so real ones may rank the parts otherwise." * profile.made_up
    return Numbers(totals.get, lambda milliseconds: f"{_figures(milliseconds)} ms", note)


def _figures(number: float) -> str:
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"


def _own(explorer: Explorer, given: Mapping[str, float]) -> Numbers:
    parameters, outline = explorer.model.parameters, explorer.outline
    by_weight = {parameters[name].name: float(number) for name, number in given.items() if name in parameters}
    own: dict[Item, float] = {}
    for name, number in given.items():
        if name not in parameters and (item := outline.aliases.get(name)):
            own[item] = own.get(item, 0) + float(number)
    totals = outline.totals(own.get)

    def number_of(item: Item) -> float | None:
        parts = [part for part in (totals.get(item), _sum(by_weight, item.weights)) if part is not None]
        return sum(parts) if parts else None

    return Numbers(number_of, "{:.3g}".format, "Tags: your own numbers.")


def _sum(numbers: Mapping[str, float], names: list[str]) -> float | None:
    found = [numbers[name] for name in names if name in numbers]
    return sum(found) if found else None
