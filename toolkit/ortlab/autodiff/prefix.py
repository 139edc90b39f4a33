"""Finds the first part of a graph that gives the same for a sample in any batch, and at any step."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from ortlab.autodiff import rules
from ortlab.autodiff.dims import Symbol
from ortlab.autodiff.emitting import needed
from ortlab.autodiff.values import BOOL, INT, Body, Node, Value

# Operators that work along one axis and keep its size, with that axis' default.
_ALONG = {
    "Softmax": -1,
    "LogSoftmax": -1,
    "Hardmax": -1,
    "LpNormalization": -1,
    "TopK": -1,
    "ArgMax": 0,
    "ArgMin": 0,
}
_BATCH_FIRST = frozenset(
    "Conv ConvTranspose MaxPool AveragePool LpPool BatchNormalization InstanceNormalization "
    "LRN GridSample".split()
)
_SHAPED = frozenset("Reshape Expand Slice Tile Resize Gather GatherND".split())
_ELSEWHERE = frozenset("Shape Size CumSum Trilu DFT STFT ReverseSequence DynamicQuantizeLinear".split())


class Prefix(NamedTuple):
    """`results` are what the rest of the graph reads of `nodes`, each with the axis of its samples."""

    nodes: list[Node]
    results: dict[Value, int]


def find(
    nodes: Sequence[Node],
    outputs: Sequence[Value],
    inputs: Iterable[Value],
    changing: Collection[Value],
    batch: Symbol,
) -> Prefix:
    """`batch` must be the only free dimension of `inputs`, so that an axis of known size holds no samples.

    What this cannot see is a fixed shuffle of the samples, such as a reversal. A trial shows that.
    """
    nodes = needed(nodes, outputs)
    axes = {value.name: axis for value in inputs if (axis := _sample_axis(value, batch)) is not None}
    unsteady, first = {value.name for value in changing}, set[Node]()
    counts = set[str]()  # Integers that depend on the number of samples. They may serve as shapes only.
    for node in nodes:
        reads, made = {value.name for value in node.operands}, [value.name for value in node.outputs]
        steady = node.phase == "forward" and reads.isdisjoint(unsteady) and _repeats(node)
        if node.op in ("Shape", "Size") and node.reads[0].node is None:
            counts.update(made)
            continue
        if not reads.isdisjoint(counts) and not (node.op in _SHAPED and node.reads[0].name not in counts):
            counts.update(made if node.op != "ConstantOfShape" else ())
            steady = steady and (node.op == "ConstantOfShape" or node.outputs[0].dtype in (INT, BOOL))
        if steady and reads.isdisjoint(axes):
            continue  # Work on frozen weights and on sizes, which either part can do.
        found = [_sample_axis(value, batch) for value in node.outputs]
        if steady and None not in found and _keeps_samples_apart(node, axes):
            axes.update({name: axis for name, axis in zip(made, found, strict=True) if axis is not None})
            first.add(node)
        else:
            unsteady.update(made)
    later = [*(value for node in nodes if node not in first for value in node.operands), *outputs]
    results = {value.name: value for value in later if value.node in first}
    return Prefix(
        [node for node in nodes if node in first], {value: axes[name] for name, value in results.items()}
    )


def _repeats(node: Node) -> bool:
    """Nothing is known of a custom operator, and a body may hold anything."""
    has_body = any(isinstance(value, Body) for value in node.attributes.values())
    return node.op not in rules.RANDOM and "::" not in node.op and not has_body


def _sample_axis(value: Value, batch: Symbol) -> int | None:
    free = [(axis, size) for axis, size in enumerate(value.shape or ()) if isinstance(size, Symbol)]
    if len(free) != 1 or not 0 < value.dtype < 14 or value.dtype == 8:  # Numbers only.
        return None
    ((axis, size),) = free
    return axis if size is batch or size.factors == (batch,) else None


def _keeps_samples_apart(node: Node, axes: dict[str, int]) -> bool:
    x, form = node.reads[0], node.attributes
    own = axes.get(x.name)
    if node.op in _ELSEWHERE:
        along = node.reads[1].constant if node.op == "CumSum" else None
        return along is not None and int(along.item()) % x.rank != own
    if node.op in _ALONG:
        return bool(form.get("axis", _ALONG[node.op]) % x.rank != own)
    if node.op in _BATCH_FIRST or node.op in ("RNN", "GRU", "LSTM"):
        return own == (0 if node.op in _BATCH_FIRST or form.get("layout") else 1)
    if node.op in ("MatMul", "Gemm"):
        return x.shape is not None and isinstance(x.shape[0 if form.get("transA") else -1], int)
    if node.op.startswith(("Gather", "Scatter")) and own is not None and node.reads[1].name in axes:
        return (
            not node.op.endswith("ND") and form.get("axis", 0) % x.rank != own
        )  # The data chooses what is read.
    return True
