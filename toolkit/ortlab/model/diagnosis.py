"""What blocks training, and which weights can learn all the same."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ortlab.analysis import naming
from ortlab.analysis.kinds import slot_name
from ortlab.analysis.uses import Uses
from ortlab.autodiff.backward import QUANTIZED, refusals, upstream
from ortlab.autodiff.values import UNKNOWN_RANK, Node
from ortlab.errors import ModelError, listing
from ortlab.model.contents import Contents
from ortlab.model.traced import Traced
from ortlab.model.trials import observe_ranks
from ortlab.runtime import op_support

UNREACHED = "no gradient reaches it from any output"
_QUANTIZED_OPS = (
    "Quantize",
    "Dequantize",
    "QLinear",
    "MatMulInteger",
    "ConvInteger",
    "MatMulNBits",
    "DynamicQuantize",
    "QGemm",
)


class Blocker(NamedTuple):
    """A node that no gradient can cross, and the weights before it."""

    node: str
    op: str
    reason: str
    weights: tuple[str, ...]

    @property
    def way_out(self) -> str:
        if self.reason == QUANTIZED:
            return "Train the float model, and quantize it afterwards."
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
    """`learnable` names the weights that can learn. `stuck` gives each of the others with its reason."""

    blockers: tuple[Blocker, ...]
    learnable: tuple[str, ...]
    stuck: Mapping[str, str]
    notes: tuple[str, ...]
    missing: tuple[op_support.Missing, ...]

    @property
    def ok(self) -> bool:
        return bool(self.learnable) and not self.blockers and not self.missing

    def __repr__(self) -> str:
        lines = [f"{len(self.learnable)} of {len(self.learnable) + len(self.stuck)} weights can learn."]
        for missing in self.missing:
            lines += ["", str(missing)]
        for blocker in self.blockers:
            lines += ["", str(blocker), f"  It cuts off: {listing(blocker.weights)}.", f"  {blocker.way_out}"]
        if self.blockers and self.learnable:
            lines += ["", f"These can still learn: {listing(self.learnable)}."]
        if unreached := [name for name, reason in self.stuck.items() if reason == UNREACHED]:
            lines += ["", f"No gradient reaches {listing(unreached)} from any output."]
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
    stuck = {}
    for tensor, value in traced.weights.items():
        if value.active and not reaches.get(value):
            stuck[tensor.name] = UNREACHED
        # A partial gradient is a wrong one. But another output may be reached by clear paths only.
        elif value.active and len(cut.get(value, ())) == reaches[value].bit_count():
            node = next(iter(cut[value].values()))
            stuck[tensor.name] = f"no gradient crosses the node '{node.origin.name}' ({node.origin.op})"
    return Diagnosis(blockers, tuple(name for name in names if name not in stuck), stuck, notes, missing)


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


def _notes(contents: Contents, uses: Uses) -> tuple[str, ...]:
    ops = sorted({node.op for node in uses.nodes})
    notes = []
    if quantized := [op for op in ops if op.startswith(_QUANTIZED_OPS)]:
        notes.append(
            f"This model is quantized ({listing(quantized)}). Integer weights have no gradient. "
            "Train the float model, and quantize it afterwards."
        )
    if trees := [op for op in ops if op.startswith("TreeEnsemble")]:
        notes.append(
            f"This is a tree model ({listing(trees)}). Trees are grown, not trained by gradients. "
            "Fit it again with the library that made it."
        )
    if classic := [op for op in ops if op.startswith(("SVM", "LinearClassifier", "LinearRegressor"))]:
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


def _looks_merged(name: str, uses: Uses) -> bool:
    readers = [use for use in uses.of(name) if slot_name(use) or use.node.op in ("Add", "Mul")]
    # A module that is called again gets a numbered path: fc, fc_1.
    return len({re.sub(r"_\d+\b", "", naming.module_path(use.node.outer)) for use in readers}) > 1
