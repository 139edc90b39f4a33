"""Sorts a batch's texts by length, and cuts each part to its own longest text.

Most positions in a batch of short texts are padding, and cost as much as words do. They are cut only where
`analysis/masking.py` proves that they change nothing.
"""

import itertools
import math
import weakref
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from ortlab.analysis import masking
from ortlab.autodiff import costs
from ortlab.autodiff.emitting import needed
from ortlab.autodiff.values import Node
from ortlab.graph import modes
from ortlab.graph.signature import Array
from ortlab.losses.term import Term
from ortlab.model.contents import Contents
from ortlab.model.state import ModelState
from ortlab.model.traced import Traced
from ortlab.step.compiling import StepGraph
from ortlab.step.objective import Batch

# What a further part costs, in multiply-adds of the forward pass: for each number in a matrix, which is read
# and packed again; for each number that learns, whose gradient is written and added; and for each node.
_PER_WEIGHT, _PER_GRADIENT, _PER_NODE = 20, 20, 100_000
_LEFT_OF_PADDING = 0.1  # The share of a batch's positions that cutting still spends on padding.


class Proof:
    """That a model ignores padding.

    Attributes:
        has_tokens: Whether each output has an entry for each token.
        token_work: The multiply-adds for one token.
        confirmed: None until the proof has been tried on a real text.
    """

    def __init__(self, has_tokens: dict[str, bool], token_work: int, nodes: int) -> None:
        self.has_tokens, self.token_work, self.nodes = has_tokens, token_work, nodes
        self.confirmed: bool | None = None


class Part(NamedTuple):
    """Some rows of a batch, and the length that they are cut to."""

    rows: Array
    length: int


_PROOFS = weakref.WeakKeyDictionary[Contents, dict[object, Proof | None]]()


class Texts:
    """A step whose model takes tokens and a mask."""

    def __init__(self, model: ModelState, terms: tuple[Term, ...], mask: str, gradients: int) -> None:
        self._model, self._terms, self.mask, self._gradients = model, terms, mask, gradients
        ports = model.runnable().inputs
        self._with_tokens = {p.name for p in ports if p.shape[1:] and not isinstance(p.shape[1], int)}  # type: ignore[index]

    @classmethod
    def of(cls, model: ModelState, terms: tuple[Term, ...], gradients: int) -> "Texts | None":
        runnable = model.runnable()
        if not all(port.shape and runnable.input_axes[port.name] == 0 for port in runnable.inputs):
            return None
        masks = [
            port.name
            for port in runnable.inputs
            if "mask" in port.name.lower() and len(port.shape or ()) == 2
        ]
        return cls(model, terms, masks[0], gradients) if len(masks) == 1 else None

    @property
    def proof(self) -> Proof | None:
        """It outlasts a change of what learns."""
        model, heads = self._model, [h.name for term in self._terms if term.reads_data for h in term.heads]
        known = _PROOFS.setdefault(model.contents, {})
        if (key := (model.revision, *heads)) not in known:
            known[key] = self._prove(heads)
        return known[key]

    @property
    def _proved(self) -> Proof:
        proof = self.proof
        assert proof is not None
        return proof

    def lengths(self, batch: Batch, only_padded: bool) -> Array | None:
        """Each text's number of tokens. None unless all is padded at the end, and no padding has a label."""
        mask = batch.feeds[self.mask]
        if any(batch.feeds[name].shape[:2] != mask.shape for name in self._with_tokens):
            return None
        lengths: Array = np.count_nonzero(mask, 1)
        real = np.arange(mask.shape[1]) < lengths[:, None]
        if not lengths.all() or not np.array_equal(mask, real) or (only_padded and real.all()):
            return None
        if (proof := self.proof) is None or proof.confirmed is False:
            return None
        for term, target in zip(batch.terms, batch.targets, strict=True):
            if self._on_tokens(term) and not real.all():
                labels = target.arrays[0] if target.arrays else np.empty(0)
                if labels.shape != mask.shape or not (real | (labels == term.ignored_label)).all():
                    return None
        return lengths

    @property
    def token_work(self) -> int:
        return self._proved.token_work

    @property
    def part_cost(self) -> float:
        """What a further part costs, in tokens."""
        proof = self._proved
        return _PER_WEIGHT + (_PER_GRADIENT * self._gradients + _PER_NODE * proof.nodes) / proof.token_work

    def parts(self, lengths: Array, lanes: int) -> list[list[Part]]:
        """The parts that cost least together, shared out evenly among threads."""
        order = np.argsort(-lengths, kind="stable")
        return [
            [Part(order[rows], int(lengths[order[rows.start]])) for rows in lane]
            for lane in _shared_out(lengths[order], lanes, self.part_cost)
        ]

    def cut(self, batch: Batch, part: Part) -> Batch:
        rows, length = part
        feeds = {
            name: np.ascontiguousarray(array[rows, :length] if name in self._with_tokens else array[rows])
            for name, array in batch.feeds.items()
        }
        targets = list(batch.targets_of(rows))
        for at, (term, target) in enumerate(zip(batch.terms, targets, strict=True)):
            if self._on_tokens(term) and length < batch.feeds[self.mask].shape[1]:
                labels, *others = target.arrays  # Weights are by class or by row.
                targets[at] = target._replace(arrays=(np.ascontiguousarray(labels[:, :length]), *others))
        return Batch(feeds, batch.terms, tuple(targets), shares=batch.shares)

    def confirmed(self, batch: Batch, lengths: Array, run: Callable[[Batch], float]) -> bool:
        """Guards what the proof takes for granted: once, a text is run with and without its padding."""
        proof = self._proved
        if proof.confirmed is not None:
            return proof.confirmed
        for row in np.argsort(lengths, kind="stable")[:, None]:
            if (length := int(lengths[row[0]])) == self.width(batch):
                break
            if all((padded := self.cut(batch, Part(row, self.width(batch)))).denominators):
                whole, cut = run(padded), run(self.cut(batch, Part(row, length)))
                if math.isfinite(whole):
                    proof.confirmed = math.isclose(whole, cut, rel_tol=1e-3, abs_tol=1e-5)
                return bool(proof.confirmed)
        return bool(lengths.min() == self.width(batch))

    def width(self, batch: Batch) -> int:
        return int(batch.feeds[self.mask].shape[1])

    def _on_tokens(self, term: Term) -> bool:
        proof = self._proved
        return term.reads_data and any(proof.has_tokens[head.name] for head in term.heads)

    def _prove(self, heads: list[str]) -> Proof | None:
        model = self._model
        skeleton = modes.for_inference(model.runnable().skeleton)
        # A fused layer is spelled out only if something before it learns, and that takes longer to trace.
        fused = any(node.domain or node.op_type == "Attention" for node in skeleton.graph.node)
        traced = Traced(skeleton, model.contents, model.diagnose().learnable if fused else ())
        inputs = {value: 1 + (name in self._with_tokens) for name, value in traced.inputs.items()}
        nodes, outputs = traced.g.nodes, [traced.scores(name) for name in heads]
        found = masking.ignores_padding(traced.g.symbols, nodes, inputs, traced.inputs[self.mask], outputs)
        if found is None:
            return None
        return Proof(dict(zip(heads, found, strict=True)), max(_token_work(nodes), 1), len(nodes))


def _token_work(nodes: Iterable[Node]) -> int:
    """The multiply-adds of one token with the weights. Attention adds little in short texts."""
    return sum(
        node.attributes["K"] * node.attributes["N"]
        if node.op.endswith("NBits")
        else costs.elements(node.reads[1], {}) or 0
        for node in nodes
        if node.op in ("MatMul", "Gemm", "com.microsoft::MatMulNBits")
    )


def beats_feature_cache(graph: StepGraph) -> bool:
    """Whether cutting saves more than caching the frozen part would. With adapters, that part is small."""
    texts = Texts.of(graph.model, graph.spec.terms, 0)
    if texts is None or graph.reuse is None or not graph.gradients:
        return False
    filled = np.count_nonzero(mask := graph.reuse.trial[texts.mask]) / mask.size + _LEFT_OF_PADDING
    forward = [node for node in needed(graph.g.nodes, [graph.loss]) if node.phase == "forward"]
    trained = 2 * _token_work(node for node in forward if node.outputs[0].active)  # Forward and back.
    frozen = _token_work(node for node in forward if not node.outputs[0].active)
    return bool(filled * (frozen + trained) < trained) and texts.proof is not None


def _shared_out(lengths: Array, lanes: int, fixed: float) -> list[list[slice]]:
    """Runs of rows for each lane. `lengths` are falling, and a part costs `fixed` tokens besides its own."""
    runs = _cheapest_runs(lengths, fixed)
    prices = np.concatenate([np.full(run.stop - run.start, float(lengths[run.start])) for run in runs])
    prices[[run.start for run in runs]] += fixed
    done = np.cumsum(prices)
    # Each further lane is likely to begin inside a run, and so adds a part.
    each = (done[-1] + (lanes - 1) * fixed) / lanes
    inner = [int(np.searchsorted(done - prices / 2, at * (each - fixed) + fixed)) for at in range(1, lanes)]
    edges = sorted({0, *inner, len(lengths)})
    return [_cheapest_runs(lengths[start:end], fixed, start) for start, end in itertools.pairwise(edges)]


def _cheapest_runs(lengths: Array, fixed: float, offset: int = 0) -> list[slice]:
    """By dynamic programming, over the rows at which the length falls."""
    edges = np.array([0, *(np.flatnonzero(np.diff(lengths)) + 1), len(lengths)])
    least, following = np.zeros(len(edges)), np.zeros(len(edges), int)
    for at in reversed(range(len(edges) - 1)):
        totals = fixed + (edges[at + 1 :] - edges[at]) * lengths[edges[at]] + least[at + 1 :]
        following[at], least[at] = at + 1 + totals.argmin(), totals.min()
    runs, at = [], 0
    while at < len(edges) - 1:
        runs.append(slice(offset + int(edges[at]), offset + int(edges[at := following[at]])))
    return runs
