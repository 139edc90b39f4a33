"""Losses for classes and for yes-or-no answers, with torch's arguments and means."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import Any

import numpy as np

from ortlab.autodiff.ops.likelihood import picked, small_cross_entropy
from ortlab.autodiff.tensors import along, reshape_like
from ortlab.autodiff.values import Value
from ortlab.base.arrays import as_array, numbers
from ortlab.base.errors import real_number, warn
from ortlab.base.typing import ArrayLike
from ortlab.graph.index import GraphIndex
from ortlab.graph.signature import Array
from ortlab.losses.base import Values
from ortlab.losses.classifier import ClassifierLoss
from ortlab.losses.heads import Head
from ortlab.losses.targets import (
    CLASS_WEIGHTS,
    FLOAT32,
    INT64,
    Form,
    Sizes,
    Target,
    differs_by_place,
    factors,
)
from ortlab.model.traced import Traced

BALANCED = "balanced"
_FEW_CLASSES = 128  # For more, the runtime's cross-entropy kernel is the slower one.


class CrossEntropy(ClassifierLoss, name="cross_entropy"):
    """The loss for choosing one of several classes. Its name is "cross_entropy".

        loss = mean(-log(softmax(output)[target]))

    The target holds class indices or text labels, or probabilities in the output's shape. It matches
    `torch.nn.CrossEntropyLoss`, with two differences. An output that already holds probabilities, or their
    logarithms, gets no second softmax. And the classes may lie along the last axis, as well as along axis 1.

    Args:
        output: The output, or tensor inside the graph, that the loss is on. By default the only float output,
            or the one called `logits`.
        scale: The factor of this loss in a sum of several.
        reduction: "mean" or "sum".
        weight: A factor for each class. With class indices, the mean divides by the sum of their factors.
            "balanced" makes all classes count equally, by their numbers in the data of the first `fit`.
        from_logits: True if the output holds raw scores (logits), and False if it holds probabilities. By
            default this is read from the graph.
        ignore_index: The label of a sample that does not count.
        label_smoothing: The share of each label that is spread evenly over all classes.
        class_axis: The axis of the classes. It is needed only if both axis 1 and the last fit the target.

    Example:
        >>> model = ortlab.toys.mlp([1, 4])
        >>> model.parameters["head.bias"].value = [0, 0, 0, 0]  # For x = 0, each class gets 1/4.
        >>> session = ortlab.Session(model, ortlab.losses.CrossEntropy(label_smoothing=0.1))
        >>> round(session.step([[0]], [2]), 3)  # -log(1/4)
        1.386
    """

    _: KW_ONLY
    weight: ArrayLike | str | None = None
    ignore_index: int | None = -100
    label_smoothing: float = 0.0
    class_axis: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (isinstance(self.weight, str) and self.weight == BALANCED):
            self._set(weight=factors("weight", self.weight))
        self._set(label_smoothing=real_number("label_smoothing", self.label_smoothing, below=1 + 1e-9))

    def _beside_tokens(self, given: Any, feeds: Mapping[str, Any], uses: GraphIndex, rows: int | None) -> Any:
        if given is None:
            return given
        ids = feeds["input_ids"]
        labels = as_array(given, "The target")[: len(ids)]
        if labels.shape == ids.shape and ids.ndim == 2 and labels.dtype.kind in "iu":
            counted = labels != self.ignore_index
            if counted.sum() > 1 and (labels == ids)[counted].all():
                warn(
                    "The labels equal input_ids, so cross-entropy teaches the model to repeat each token. To "
                    "predict the next one, use loss='causal_lm', which shifts them."
                )
        return given

    def _prepare(self, given: Any, heads: list[Head], shapes: list[Sizes]) -> Target:
        (head,), (shape,) = heads, shapes
        target = self._one_class_each(as_array(given, "The target"), head, shape)
        if self.weight is None:
            return target
        classes = shape[target.form.class_axis or 0]
        if self.weight == BALANCED:  # No fit has settled the weights, so they are this batch's own.
            target = target._replace(form=target.form._replace(classes=classes))
            return target.with_array(CLASS_WEIGHTS, balancing(self._class_sizes(target)))
        self._check_class_weights(self.weight, classes, head)
        return target._replace(admits=None)

    def _usual_form(self, heads: list[Head]) -> Form:
        form = super()._usual_form(heads)
        return form.with_input(CLASS_WEIGHTS, np.zeros(0, np.float32)) if self.weight == BALANCED else form

    def _count_classes(self, given: Any, head: Head, shape: Sizes) -> Array:
        """`shape` is right in its classes alone. The target may have rows of unequal lengths, as tags do."""
        ragged = isinstance(given, list) or getattr(given, "dtype", None) == np.dtype(object)
        arrays = [as_array(part, "The target") for part in (given if ragged else [given])]
        rank = max(array.ndim for array in arrays) + ragged
        classes = self._class_count(head, shape, rank)
        axis = shape.index(classes, 1) if classes in shape[1:] else 0
        if rank == len(shape) and (array := as_array(given, "The target")).shape[axis] == classes:
            return np.asarray(
                np.moveaxis(numbers(array, FLOAT32, "The target"), axis, 0).reshape(classes, -1).sum(1)
            )
        labels = numbers(
            head.columns(np.concatenate([array.reshape(-1) for array in arrays])), INT64, "The target"
        )
        self._check_range(labels := labels[labels != self.ignore_index], classes, head)
        return np.bincount(labels, minlength=classes)

    def _class_sizes(self, target: Target) -> Array:
        """How many labels each class has."""
        labels, form = target.arrays[0], target.form
        if form.kind == "distribution":
            return np.asarray(np.moveaxis(labels, form.class_axis or 0, 0).reshape(form.classes, -1).sum(1))
        return np.bincount(labels[labels != self.ignore_index], minlength=form.classes)

    def _counts(self, target: Target) -> Array | int:
        labels, form = target.arrays[0], target.form
        if form.kind == "distribution":
            return int(labels.size // labels.shape[form.class_axis or 0])
        counted = np.asarray(labels != self.ignore_index)
        if self.weight is None:
            return counted
        weights = target.arrays[1] if self.weight == BALANCED else np.asarray(self.weight)
        return np.asarray(weights[labels * counted] * counted)

    def _fused(self, traced: Traced, heads: list[Head], targets: list[Value], form: Form) -> Value | None:
        plain = form.kind == "indices" and self.weight is None and not self.label_smoothing
        if not (plain and traced.g.target.checked and self.reduction == "mean" and form.class_axis == 1):
            return None
        scores, normalized = self._logits(traced, heads[0], form)
        if normalized or form.ranks[0] != 2 or scores.sizes[1] not in range(_FEW_CLASSES + 1):
            return None
        return small_cross_entropy(traced.g, scores, targets[0], self.ignore_index)

    def _values(self, traced: Traced, heads: list[Head], targets: list[Value], form: Form) -> Values:
        g, labels, smoothing, axis = traced.g, targets[0], self.label_smoothing, form.class_axis or 0
        logs, samples = self._log_softmax(traced, heads[0], form), heads[0].sample_axis or 0
        samples -= samples > axis
        weights = None
        if self.weight is not None:
            weights = targets[1] if self.weight == BALANCED else g.constant(np.array(self.weight))
        weighted = logs if weights is None else logs * along(g, weights, axis, form.ranks[0])
        if form.kind == "distribution":
            wanted = reshape_like(g, labels, logs) * (1 - smoothing) + smoothing / g.as_float(
                g.dim(logs, axis)
            )
            each = g.ReduceSum(g.Where(wanted > 0, weighted, 0.0) * wanted, [axis], keepdims=0)
            return Values(-each, None, samples)
        chosen, counted = picked(g, logs, labels, axis, weights, self.ignore_index)
        each = chosen if weights is None else chosen * counted
        if smoothing:
            spread = g.ReduceMean(weighted, [axis], keepdims=0)
            if self.ignore_index is not None:
                spread = g.Where(labels.equals(self.ignore_index), 0.0, spread)
            each = (1 - smoothing) * each + smoothing * spread
        return Values(-each, counted, samples)


def balancing(sizes: Array) -> Array:
    """scikit-learn's class weights for classes of these sizes. One that does not occur gets 1."""
    present = sizes > 0
    weights = np.ones(len(sizes), np.float32)
    weights[present] = sizes.sum() / (present.sum() * sizes[present])
    return weights


class BCE(ClassifierLoss, name="bce"):
    """Binary cross-entropy: the loss for yes-or-no answers, one or several a sample. Its name is "bce".

        p = sigmoid(output)
        loss = mean(-weight * (pos_weight * target * log(p) + (1 - target) * log(1 - p)))

    The target holds values from 0 to 1, in the output's shape. It matches `torch.nn.BCEWithLogitsLoss`,
    except that an output that already holds probabilities gets no second sigmoid, as in `torch.nn.BCELoss`.

    Args:
        output: The output, or tensor inside the graph, that the loss is on. By default the only float output,
            or the one called `logits`.
        scale: The factor of this loss in a sum of several.
        reduction: "mean" or "sum".
        weight: A factor for each element, broadcast against the output.
        from_logits: True if the output holds raw scores (logits), and False if it holds probabilities. By
            default this is read from the graph.
        pos_weight: The same, for the yes answers alone. Above 1, it makes up for their being rare.

    Example:
        >>> model = ortlab.toys.mlp([1, 1])
        >>> model.parameters["head.bias"].value = [0]  # For x = 0, p is 1/2.
        >>> session = ortlab.Session(model, ortlab.losses.BCE(pos_weight=3))
        >>> round(session.step([[0]], [[1]]), 3)  # -3 * log(1/2)
        2.079
    """

    _: KW_ONLY
    weight: ArrayLike | None = None
    pos_weight: ArrayLike | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(weight=factors("weight", self.weight), pos_weight=factors("pos_weight", self.pos_weight))

    def _class_count(self, head: Head, shape: Sizes, rank: int) -> int:
        return 2

    def _prepare(self, given: Any, heads: list[Head], shapes: list[Sizes]) -> Target:
        target = self._yes_or_no(as_array(given, "The target"), heads[0], shapes[0])
        by_place = [
            differs_by_place(name, getattr(self, name), target.arrays[0].shape, heads[0].sample_axis or 0)
            for name in ("weight", "pos_weight")
        ]
        return target._replace(form=target.form._replace(by_place=any(by_place)))

    def _counts(self, target: Target) -> int:
        return target.arrays[0].size

    def _usual_form(self, heads: list[Head]) -> Form:
        return self._yes_or_no_form(heads[0])

    def _values(self, traced: Traced, heads: list[Head], targets: list[Value], form: Form) -> Values:
        g, (yes, no) = traced.g, self._log_yes_and_no(traced, heads[0], form)
        target = reshape_like(g, targets[0], yes)
        positive = target if self.pos_weight is None else target * g.constant(np.array(self.pos_weight))
        each = positive * yes + (1 - target) * no
        each = each if self.weight is None else each * g.constant(np.array(self.weight))
        return Values(-each, None, heads[0].sample_axis or 0)
