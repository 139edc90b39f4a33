"""The next-token loss of a language model."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import Any

import numpy as np

from ortlab.analysis.padding import hides_tokens
from ortlab.autodiff.ops.likelihood import picked
from ortlab.autodiff.values import Value
from ortlab.base.arrays import numbers
from ortlab.base.errors import DataError
from ortlab.data.language import refuse_inner_padding
from ortlab.graph.index import GraphIndex
from ortlab.graph.signature import Array
from ortlab.losses.base import Needs
from ortlab.losses.classification import CrossEntropy
from ortlab.losses.heads import Head
from ortlab.losses.targets import INT64, Form, Sizes, Target, mismatch
from ortlab.model.traced import Traced


class CausalLM(CrossEntropy, name="causal_lm"):
    """The loss for a language model that predicts the next token. Its name is "causal_lm".

        loss = mean(-log(softmax(output[:, i])[labels[:, i + 1]]))

    Unlike torch's cross-entropy, and as in `transformers`, it shifts the labels itself: they usually equal
    `input_ids`. Without labels, the model learns every token that the attention mask shows. Empty attention
    caches and positions are supplied.

    Args:
        output: The output, or tensor inside the graph, that the loss is on. By default the only float output,
            or the one called `logits`.
        scale: The factor of this loss in a sum of several.
        reduction: "mean" or "sum".
        weight: A factor for each token of the vocabulary.
        from_logits: True if the output holds raw scores (logits), and False if it holds probabilities. By
            default this is read from the graph.
        ignore_index: The label of a token that does not count, such as padding or a prompt.
        label_smoothing: The share of each label that is spread evenly over all tokens.
        class_axis: The axis of the vocabulary. Leave it at the last.

    Example:
        >>> import onnx.parser
        >>> graph = onnx.parser.parse_model('''<ir_version: 10, opset_import: ["": 21]>
        ...     bigram (int64[N, T] input_ids) => (float[N, T, 2] logits)
        ...     <float[2, 2] table = {0.1, -0.1, -0.2, 0.2}> { logits = Gather(table, input_ids) }''')
        >>> session = ortlab.Session(ortlab.load(graph), ortlab.losses.CausalLM(), ortlab.optim.SGD(1.0))
        >>> loss = session.step({"input_ids": [[0, 1, 0, 1, 0]]})
        >>> session.predict([[0, 1]]).argmax(-1).tolist()  # After 0 comes 1, and after 1 comes 0.
        [[1, 0]]
    """

    _: KW_ONLY
    ignore_index: int = -100
    class_axis: int | None = -1
    _needs = Needs(next_token=True)

    def _output_shape(self, head: Head, feeds: Mapping[str, Any]) -> Sizes | None:
        """[batch, length, vocabulary]. The graph's cache hides these sizes from shape inference."""
        if "input_ids" not in feeds or not head.shape or len(head.shape) != 3:
            return None
        length, tokens = head.shape[1:]
        # Some graphs give only the last position's scores.
        return (*feeds["input_ids"].shape, tokens) if isinstance(tokens, int) and length != 1 else None

    def _beside_tokens(self, given: Any, feeds: Mapping[str, Any], uses: GraphIndex, rows: int | None) -> Any:
        ids, mask = feeds.get("input_ids"), feeds.get("attention_mask")
        if mask is not None and not hides_tokens(uses):
            refuse_inner_padding(mask, "reads the attention mask only as a length")
        if given is not None:
            return given
        if ids is None:
            raise DataError("The loss 'causal_lm' needs labels, since the model has no input 'input_ids'.")
        labels = ids.astype(INT64)
        if mask is not None and mask.shape == ids.shape:
            labels[mask == 0] = self.ignore_index
            labels[:, 1:][mask[:, :-1] == 0] = self.ignore_index  # Padding predicts nothing.
        return labels if rows is None else np.broadcast_to(labels[:1], (rows, *labels.shape[1:]))

    def _prepare(self, given: Any, heads: list[Head], shapes: list[Sizes]) -> Target:
        (head,), (shape,), labels = heads, shapes, numbers(given, INT64, "The labels")
        if len(shape) != 3 or labels.shape != shape[:2]:
            rule = "The loss 'causal_lm' needs logits [batch, length, tokens] and labels [batch, length]."
            raise mismatch(labels.shape, shape, head.name, rule)
        # The labels move, and not the logits, which are far larger.
        following = np.full_like(labels, self.ignore_index)
        following[:, :-1] = labels[:, 1:]
        return super()._prepare(following, heads, shapes)._replace(admits=None)

    def _check_range(self, labels: Array, classes: int, head: Head) -> None:
        if labels.max(initial=0) >= classes:
            raise DataError(
                f"The labels hold the token {labels.max()}, but the model knows {classes} tokens (0 to "
                f"{classes - 1}). Use the model's own tokenizer, with no added tokens."
            )
        super()._check_range(labels, classes, head)

    def _fused(self, traced: Traced, heads: list[Head], targets: list[Value], form: Form) -> Value | None:
        """The logits are a step's largest tensor. This gradient keeps two of that size alive, not four."""
        if (
            self.weight is not None
            or self.label_smoothing
            or heads[0].activation
            or self.from_logits is False
        ):
            return None
        g, logits, (labels,) = traced.g, traced.scores(heads[0].name), targets
        with g.tracked(False):
            logs = g.LogSoftmax(logits, axis=-1)
            chosen, counted = picked(g, logs, labels, -1, None, self.ignore_index)
            count = g.tensor(1.0) if self.reduction == "sum" else g.ReduceSum(counted, keepdims=0)

        def backward(dy: Value) -> list[Value]:
            places, share = g.Unsqueeze(labels * g.as_int(counted), [-1]), g.Unsqueeze(counted, [-1])
            excess = g.ScatterElements(g.Exp(logs), places, -share, axis=-1, reduction="add")
            return [excess * (share * (dy / count))]

        return g.as_one(lambda: g.ReduceSum(chosen, keepdims=0) / -count, [logits], backward)
