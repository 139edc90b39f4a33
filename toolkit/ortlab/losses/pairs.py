"""The loss that tunes an embedder on pairs."""

from __future__ import annotations

from dataclasses import KW_ONLY
from typing import Any

import numpy as np

from ortlab.autodiff.ops.likelihood import picked
from ortlab.autodiff.tensors import narrow
from ortlab.autodiff.values import Value
from ortlab.base.errors import DataError, real_number
from ortlab.graph.signature import Array
from ortlab.losses.base import Loss, Needs, Values, one_of
from ortlab.losses.heads import Head
from ortlab.losses.targets import INT64, Form, Predictions, Sizes, Target
from ortlab.model.traced import Traced

EMBEDDING = "sentence_embedding"
_LEAST_SQUARE = 1e-24  # Of a vector's length, as in torch's `normalize`.


class InBatchNegatives(Loss, name="in_batch_negatives"):
    """Teaches an embedder to put each query next to its passage. Its name is "in_batch_negatives".

        scores = cosine(queries, passages and negatives) / temperature
        loss = mean(-log(softmax(scores)[the query's own passage]))

    The data is `(queries, passages)`, or `(queries, passages, negatives)` with a passage for each query that
    looks right and is not. The model embeds them all. The other passages of a batch serve as wrong answers,
    so a larger batch is a harder task, and no passage should occur twice in one. `accuracy` is how often the
    right one comes first. torch has no such loss: it is sentence-transformers' MultipleNegativesRankingLoss.

    Args:
        output: The output with one vector for each sample. By default the only float output, or the one
            called `sentence_embedding`.
        scale: The factor of this loss in a sum of several. It is not sentence-transformers' `scale`.
        reduction: "mean" or "sum".
        temperature: What the cosines are divided by: 1 / `scale` in sentence-transformers.

    Example:
        >>> queries, _ = ortlab.toys.points("blobs", 16)
        >>> session = ortlab.Session(ortlab.toys.mlp([2, 8]), ortlab.losses.InBatchNegatives())
        >>> list(session.evaluate((queries, queries + 0.1)))
        ['loss', 'accuracy']
    """

    _: KW_ONLY
    temperature: float = 0.05
    samples_meet = True
    _needs = Needs(target="pairs")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(temperature=real_number("temperature", self.temperature, positive=True))

    def _choose_outputs(self, heads: list[Head]) -> list[Head]:
        vectors = [head for head in heads if head.shape and len(head.shape) == 2]
        return one_of(vectors or heads, EMBEDDING)

    def _class_count(self, head: Head, shape: Sizes, rank: int) -> None:
        return None

    def _prepare(self, given: Any, heads: list[Head], shapes: list[Sizes]) -> Target:
        """The batch holds all queries, then all passages, and so on. `given` counts those columns."""
        (head,), (shape,) = heads, shapes
        if len(shape) != 2 or head.sample_axis:
            raise DataError(
                f"InBatchNegatives needs one vector for each sample, but the output '{head.name}' has shape "
                f"{list(shape)}. For a model with one for each token, call model.add_pooling('mean') first."
            )
        if not isinstance(given, int) or given < 2 or shape[0] % given:
            raise DataError("InBatchNegatives takes (queries, passages) or (queries, passages, negatives).")
        return Target.of("labels", np.arange(shape[0] // given, dtype=INT64), shape, "")

    def _usual_form(self, heads: list[Head]) -> Form:
        return Form((2,), (("labels", INT64, 1),))

    def _values(self, traced: Traced, heads: list[Head], targets: list[Value], form: Form) -> Values:
        g, vectors, (labels,) = traced.g, traced.scores(heads[0].name), targets
        units = vectors / g.Sqrt(g.Max(g.ReduceSum(vectors * vectors, [1]), _LEAST_SQUARE))
        queries, candidates = narrow(g, units, 0, 0, g.dim(labels, 0)), narrow(g, units, 0, g.dim(labels, 0))
        scores = g.Gemm(queries, candidates, transB=1) / self.temperature
        return Values(-picked(g, g.LogSoftmax(scores, axis=1), labels, 1, None, None)[0], None, 0)

    def _predictions(self, output: Array, head: Head, target: Target) -> Predictions:
        own = target.arrays[0]
        units = output / np.sqrt(np.maximum(np.square(output).sum(1, keepdims=True), _LEAST_SQUARE))
        order = np.argsort(-units[: len(own)] @ units[len(own) :].T, axis=1, kind="stable")
        return Predictions("ranks", (order == own[:, None]).argmax(1) + 1, np.ones_like(own))
