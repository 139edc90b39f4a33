"""What blocks training, and which weights can learn all the same."""

from __future__ import annotations

import functools
import operator
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ortlab.analysis import naming
from ortlab.analysis.kinds import slot_name
from ortlab.autodiff.backward import refusals, upstream
from ortlab.autodiff.emitting import needed
from ortlab.autodiff.values import BOOL, UNKNOWN_RANK, Node, Origin, Value
from ortlab.base.errors import ModelError, listing
from ortlab.graph import coefficients, walking
from ortlab.graph.index import GraphIndex
from ortlab.model import quantized
from ortlab.model.contents import Contents
from ortlab.model.traced import Traced
from ortlab.model.trials import observe_ranks
from ortlab.runtime import op_support

UNREACHED = "no gradient reaches it from any output"
_STOP = "Identity"  # The operator of a node that stops gradients on purpose.


class Blocker(NamedTuple):
    """A node that no gradient can cross.

    Attributes:
        node: Its name.
        op: Its operator.
        reason: Why no gradient crosses it.
        weights: The weights before it, which it cuts off.
    """

    node: str
    op: str
    reason: str
    weights: tuple[str, ...]

    @property
    def way_out(self) -> str:
        """What can be done about it, in a sentence."""
        if self.reason.endswith("without a backward") or re.match(
            r"(?!com\.microsoft::|ai\.onnx\.ml)\S+::", self.reason
        ):
            return (
                "Give it a backward with ortlab.extensions.define or define_gradient, or train only the "
                "layers after it."
            )
        return "Export the model without this operator or form, or train only the layers after it."

    def __str__(self) -> str:
        return f"No gradient crosses the node '{self.node}' ({self.op}), because {self.reason}."


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """Which weights can learn, and why the others cannot. Made by `model.diagnose`, and shows as text.

    Attributes:
        blockers: Each node that no gradient can cross, as a `Blocker`.
        learnable: The names of the weights that can learn.
        stuck: For each other weight, the reason.
        notes: Remarks on the whole model, such as that it is quantized.
        missing: The operators that need an extension, each with its `domain`, `op` and `advice`.
        ends: For each stuck weight, the nodes at which its gradient ends, the likeliest cause first.
    """

    blockers: tuple[Blocker, ...]
    learnable: tuple[str, ...]
    stuck: Mapping[str, str]
    notes: tuple[str, ...]
    missing: tuple[op_support.Missing, ...]
    ends: Mapping[str, tuple[str, ...]] = field(default_factory=dict)

    @property
    def ok(self) -> bool:
        """Whether some weight can learn, no node blocks a gradient, and no operator is missing."""
        return bool(self.learnable) and not self.blockers and not self.missing

    def __repr__(self) -> str:
        lines = [f"{len(self.learnable)} of {len(self.learnable) + len(self.stuck)} weights can learn."]
        for missing in self.missing:
            lines += ["", str(missing)]
        for blocker in self.blockers:
            lines += ["", str(blocker), f"  It cuts off: {listing(blocker.weights)}.", f"  {blocker.way_out}"]
        if self.blockers and self.learnable:
            lines += ["", f"These can still learn: {listing(self.learnable)}."]
        unreached = defaultdict(list)
        for name, reason in self.stuck.items():
            if reason.startswith(UNREACHED):
                unreached[reason.removeprefix(UNREACHED)].append(name)
        for cause, names in unreached.items():
            lines += ["", f"No gradient reaches {listing(names)} from any output{cause}."]
        for note in self.notes:
            lines += ["", note]
        return "\n".join(lines)


def diagnose(contents: Contents, candidates: Collection[str]) -> Diagnosis:
    """Differentiate every output with respect to `candidates`, and see what stands in the way."""
    names = [tensor.name for tensor in contents.tensors if tensor.name in candidates]
    notes = _notes(contents, contents.uses)
    missing = tuple(op_support.missing_operators(contents.without_weights))
    try:
        traced = Traced(contents.without_weights, contents, candidates)
    except ModelError as error:
        return Diagnosis((), (), dict.fromkeys(names, str(error)), (str(error), *notes), missing)
    g, forward = traced.g, list(traced.g.nodes)
    outputs = [traced.scores(name) for name in traced.outputs]
    blocked = refusals(g, forward, outputs)
    contents.types = traced.types()
    unsure = UNKNOWN_RANK in blocked.values() or op_support.foreign_operators(contents.without_weights)
    if unsure and not contents.observed and (observed := observe_ranks(contents)):
        contents.observed = observed
        return diagnose(contents, candidates)
    reaches, cut = upstream(forward, outputs, blocked)
    blockers = describe(traced, forward, blocked)
    stuck, ends = {}, dict[str, tuple[str, ...]]()
    unreached = {
        value: t.name for t, value in traced.weights.items() if value.active and not reaches.get(value)
    }
    flat = _flat_ends(traced, contents, forward, list(unreached))
    for tensor, value in traced.weights.items():
        if value in unreached:
            stuck[tensor.name] = UNREACHED + (
                f", since {_flat_reason(flat[value][0])}" if value in flat else ""
            )
            ends[tensor.name] = tuple(origin.name for origin in flat.get(value, ()))
        # A partial gradient is a wrong one. But another output may be reached by clear paths only.
        elif value.active and len(cut.get(value, ())) == reaches[value].bit_count():
            node = next(iter(cut[value].values()))
            stuck[tensor.name] = f"no gradient crosses the node '{node.origin.name}' ({node.origin.op})"
            ends[tensor.name] = tuple(dict.fromkeys(node.origin.name for node in cut[value].values()))
    learnable = tuple(name for name in names if name not in stuck)
    stuck |= {each.name: each.reason for each in quantized.quantized_tensors(contents)}
    return Diagnosis(
        blockers, learnable, stuck, notes, missing, {n: found for n, found in ends.items() if found}
    )


def _flat_ends(
    traced: Traced, contents: Contents, forward: list[Node], weights: list[Value]
) -> dict[Value, list[Origin]]:
    """For each of `weights` that shapes an output all the same: the nodes at which its slope becomes 0."""
    if not weights:
        return {}
    behind = defaultdict(int, {value: 1 << at for at, value in enumerate(weights)})
    stops: dict[tuple[bool, Origin], int] = defaultdict(int)
    for node in needed(forward, traced.outputs.values()):
        bits = functools.reduce(operator.or_, (behind[value] for value in node.reads), 0)
        behind.update({output: bits for output in node.outputs if output.active})
        reached = [output for output in node.outputs if output.active]
        if bits and (not reached or node.op == "TopK") and node.op not in ("Shape", "Size"):
            stops[node.outputs[0].dtype == BOOL, node.origin] |= bits
    for written in filter(walking.stops_gradient, contents.without_weights.graph.node):
        stops[False, Origin(walking.label(written), _STOP)] |= behind[traced.values[written.input[0]]]
    # The likeliest cause is the node that cuts off the most weights, and rarely a comparison.
    ordered = sorted(stops, key=lambda key: (key[0], -stops[key].bit_count()))
    found = {value: [key[1] for key in ordered if stops[key] >> at & 1] for at, value in enumerate(weights)}
    return {value: origins for value, origins in found.items() if origins}


def _flat_reason(origin: Origin) -> str:
    if origin.op == _STOP:
        return f"the node '{origin.name}' stops it on purpose"
    return f"the node '{origin.name}' ({origin.op}) has a slope of zero"


def describe(traced: Traced, forward: list[Node], blocked: Mapping[Node, str]) -> tuple[Blocker, ...]:
    """One entry for each of the user's nodes that `blocked` ones were made for."""
    if not blocked:
        return ()
    weights = [(tensor.name, value) for tensor, value in traced.weights.items() if value.active]
    behind = defaultdict(int, {value: 1 << at for at, (_, value) in enumerate(weights)})
    found: dict[tuple[str, str, str], int] = defaultdict(int)
    for node in forward:
        bits = 0
        for value in node.reads:
            bits |= behind[value]
        behind.update({output: bits for output in node.outputs if output.active})
        if node in blocked:
            found[(*node.origin, blocked[node])] |= bits
    return tuple(
        Blocker(
            *key,
            tuple(name for (name, _), bit in zip(weights, f"{bits:b}"[::-1], strict=False) if bit == "1"),
        )
        for key, bits in found.items()
    )


def _notes(contents: Contents, uses: GraphIndex) -> tuple[str, ...]:
    ops = sorted({node.op for node in uses.nodes})
    notes = quantized.note(contents)
    if trees := [op for op in ops if op.startswith("TreeEnsemble")]:
        notes.append(
            f"This is a tree model ({listing(trees)}). Trees are grown, not trained by gradients. "
            "Fit it again with the library that made it."
        )
    fixed = (n for n in uses.nodes if n.op.startswith(("SVM", "LinearClassifier", "LinearRegressor")))
    if classic := sorted({node.op for node in fixed if not coefficients.is_lifted(node.outer)}):
        notes.append(
            f"{listing(classic)} keeps its coefficients in attributes, which cannot learn. "
            "Fit it again with the library that made it."
        )
    if merged := [
        t.name
        for t in contents.tensors
        if t.kind == "weight" and _looks_merged(t.initializer, uses) and len(t.shape) == 1
    ]:
        notes.append(
            f"Several modules share each of {listing(merged)}, so each learns as one weight. Exporters "
            "merge tensors that are equal, as in an untrained model; ortlab.from_torch keeps them apart."
        )
    return tuple(notes)


def _looks_merged(name: str, uses: GraphIndex) -> bool:
    readers = [use for use in uses.of(name) if slot_name(use) or use.node.op in ("Add", "Mul")]
    # A module that is called again gets a numbered path: fc, fc_1.
    return len({re.sub(r"_\d+\b", "", naming.module_path(use.node.outer)) for use in readers}) > 1
