"""Cross-entropy and binary cross-entropy, with torch's arguments and means."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ortlab.autodiff.ops.likelihood import picked, small_cross_entropy
from ortlab.autodiff.tensors import along, narrow, reshape_like
from ortlab.autodiff.values import Value
from ortlab.base.arrays import as_array, numbers
from ortlab.base.errors import DataError, UsageError, listing, real_number, whole_number
from ortlab.base.typing import ArrayLike
from ortlab.graph.signature import Array
from ortlab.losses.base import (
    FLOAT32,
    INT64,
    Form,
    Loss,
    Sizes,
    Target,
    alike,
    check_broadcasts,
    factors,
    mismatch,
    rank_of,
    shaped_like,
)
from ortlab.losses.heads import Head, probabilities_of
from ortlab.model.traced import Traced


def _indices(given: Array, head: Head) -> Array:
    """For a model that names its classes, the column of each label."""
    if head.classes is None:
        return given
    columns = {label: at for at, label in enumerate(head.classes)}
    labels = given.reshape(-1).tolist()
    for label in labels:
        if label not in columns:
            raise DataError(
                f"The target holds the label {label!r}, but the model's classes are "
                f"{listing(head.classes, 12)}."
            )
    return np.array([columns[label] for label in labels]).reshape(given.shape)


def _all_below(classes: int, labels: Array) -> bool:
    """One comparison checks both bounds: read as unsigned, a negative label is a large one."""
    unsigned = labels.view(np.uint64)
    return labels.size > 0 and bool(unsigned.item(unsigned.argmax()) < classes)


def _without(shape: Sizes, axis: int) -> Sizes:
    return shape[:axis] + shape[axis + 1 :]


@dataclass(frozen=True, kw_only=True)
class _Classification(Loss):
    from_logits: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "weight", factors("weight", self.weight))
        if self.from_logits is not None and not isinstance(self.from_logits, bool):
            raise UsageError(f"from_logits must be True, False or None, not {self.from_logits!r:.40}.")


@dataclass(frozen=True, kw_only=True)
class CrossEntropy(_Classification):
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

    ignore_index: int | None = -100
    label_smoothing: float = 0.0
    class_axis: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(
            self, "label_smoothing", real_number("label_smoothing", self.label_smoothing, below=1 + 1e-9)
        )
        for name in ("ignore_index", "class_axis"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, whole_number(name, getattr(self, name), least=-(2**62)))

    def prepare(self, given: Any, heads: list[Head], shapes: list[Sizes]) -> Target:
        (head,), (shape,), array = heads, shapes, as_array(given, "The target")
        axes = [axis for axis in self._axes(head, len(shape)) if shape[axis] > 1]
        if not axes:
            raise DataError(
                f"Cross-entropy needs two or more classes, but the output '{head.name}' has shape "
                f"{list(shape)}. For one score a sample, use the loss 'bce' or 'mse'."
            )
        if alike(array.shape, shape):
            return self._soft(numbers(array, FLOAT32, "The target").reshape(shape), head, axes)
        fitting = [axis for axis in axes if alike(array.shape, _without(shape, axis))]
        if not fitting:
            raise mismatch(
                array.shape,
                shape,
                head.name,
                "A target has the output's shape without the class axis, or its whole shape for "
                "probabilities.",
            )
        axis = self._only(fitting, head, shape)
        labels = numbers(_indices(array, head), INT64, "The target").reshape(_without(shape, axis))
        counted = labels
        in_range = functools.partial(_all_below, shape[axis])
        if not (plain := in_range(labels) and (self.ignore_index is None or self.ignore_index < 0)):
            counted = labels[labels != self.ignore_index]
            self._check_range(counted, shape[axis], head)
        weight = counted.size if self.weight is None else float(np.asarray(self.weight)[counted].sum())
        form = Form((len(shape),), (("labels", INT64, labels.ndim),), axis)
        return Target(
            (labels,), form, weight, in_range if plain and self.weight is None and not head.classes else None
        )

    def _axes(self, head: Head, rank: int) -> list[int]:
        chosen = head.softmax_axis if self.class_axis is None else self.class_axis
        if chosen is not None and not -rank <= chosen < rank:
            raise DataError(f"class_axis is {chosen}, but the output '{head.name}' has {rank} axes.")
        return [chosen % rank] if chosen is not None else sorted({min(1, rank - 1), rank - 1} - {-1})

    def _only(self, axes: list[int], head: Head, shape: Sizes) -> int:
        if len(axes) > 1 and head.shape:  # An axis of free size cannot hold the classes.
            axes = [axis for axis in axes if isinstance(head.shape[axis], int)] or axes
        if len(axes) > 1:
            raise DataError(
                f"The output '{head.name}' has shape {list(shape)}, so its classes could lie along axis 1 "
                "or the last. Say which: ortlab.losses.CrossEntropy(class_axis=...)."
            )
        if self.weight is not None and np.shape(self.weight) != (shape[axes[0]],):
            raise DataError(
                f"There are {np.asarray(self.weight).size} class weights, but the output '{head.name}' has "
                f"{shape[axes[0]]} classes."
            )
        return axes[0]

    def _soft(self, array: Array, head: Head, axes: list[int]) -> Target:
        axes = [axis for axis in axes if np.allclose(array.sum(axis), 1, atol=1e-2)]
        if not axes or array.min() < 0:
            raise DataError(
                f"The target has the shape of the output '{head.name}', so it must hold probabilities that "
                "sum to 1 over the classes. For several labels a sample, use the loss 'bce'."
            )
        axis = self._only(axes, head, array.shape)
        return Target(
            (array,),
            Form((array.ndim,), (("labels", FLOAT32, array.ndim),), axis),
            array.size // array.shape[axis],
        )

    def _check_range(self, labels: Array, classes: int, head: Head) -> None:
        if (wrong := labels[(labels < 0) | (labels >= classes)]).size:
            hint = " If your labels start at 1, subtract 1." if wrong[0] == classes else ""
            if wrong[0] < 0 and self.ignore_index is not None:
                hint = f" The label that is ignored is {self.ignore_index}."
            raise DataError(
                f"The target holds class {wrong[0]}, but the output '{head.name}' has {classes} classes (0 "
                f"to {classes - 1}).{hint}"
            )

    def usual_form(self, heads: list[Head]) -> Form:
        rank, shape = rank_of(heads[0]), heads[0].shape or ()
        axes = [
            axis for axis in self._axes(heads[0], rank) if isinstance(shape[axis], int) and shape[axis] != 1
        ] or self._axes(heads[0], rank)
        if len(axes) != 1:
            raise UsageError(
                "The class axis follows from the target. Take a step first, or give "
                "CrossEntropy(class_axis=...)."
            )
        return Form((rank,), (("labels", INT64, rank - 1),), axes[0])

    def build(self, traced: Traced, heads: list[Head], targets: list[Value], form: Form) -> Value:
        g, (labels,), smoothing, axis = traced.g, targets, self.label_smoothing, form.axis or 0
        scores, normalized = self._scores(traced, heads[0], form)
        plain = form.inputs[0][1] == INT64 and self.weight is None and not smoothing and axis == 1
        plain = plain and not normalized and self.reduction == "mean"
        # The runtime's kernel is the slower one for many classes.
        if (
            g.target.checked
            and plain
            and scores.shape
            and len(scores.shape) == 2
            and scores.shape[1] in range(129)
        ):
            return small_cross_entropy(g, scores, labels, self.ignore_index)
        logs = scores if normalized else g.LogSoftmax(scores, axis=axis)
        weights = None if self.weight is None else g.constant(np.array(self.weight))
        weighted = logs if weights is None else logs * along(g, weights, axis, form.ranks[0])
        classes = g.as_float(g.dim(logs, axis))
        if form.inputs[0][1] == FLOAT32:
            wanted = reshape_like(g, labels, logs) * (1 - smoothing) + smoothing / classes
            total = -self.reduced(g, g.Where(wanted > 0, weighted, 0.0) * wanted)
            return total if self.reduction == "sum" else total * classes
        chosen, weight = picked(g, logs, labels, axis, weights, self.ignore_index)
        each = chosen if weights is None else chosen * weight
        if smoothing:
            spread = g.ReduceMean(weighted, [axis], keepdims=0)
            if self.ignore_index is not None:
                spread = g.Where(labels.equals(self.ignore_index), 0.0, spread)
            each = (1 - smoothing) * each + smoothing * spread
        total = g.ReduceSum(each, keepdims=0)
        return -total if self.reduction == "sum" else total / -g.ReduceSum(weight, keepdims=0)

    def _scores(self, traced: Traced, head: Head, form: Form) -> tuple[Value, bool]:
        """Scores whose softmax is the prediction, and whether they are its logarithms already."""
        found = probabilities_of(traced, head, self.from_logits)
        if found is None:
            return traced.scores(head.name), False
        if found.kind == "Sigmoid":  # The classes then compete by their logits.
            return found.logits or found.log() - found.log_rest(), False
        if found.logits and found.axis is not None and found.axis % form.ranks[0] == form.axis:
            return found.logits, False
        return found.log(), found.kind == "Softmax" or head.logarithmic

    def hits(self, scores: Array, head: Head, target: Target) -> tuple[int, int]:
        (labels,), axis = target.arrays, target.form.axis
        labels = np.asarray(labels.argmax(axis)) if labels.dtype == FLOAT32 else labels
        counted = labels != self.ignore_index
        return int(np.sum((scores.argmax(axis) == labels) & counted)), int(np.sum(counted))


@dataclass(frozen=True, kw_only=True)
class BCE(_Classification):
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

    pos_weight: ArrayLike | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "pos_weight", factors("pos_weight", self.pos_weight))

    def prepare(self, given: Any, heads: list[Head], shapes: list[Sizes]) -> Target:
        (head,), (shape,), array = heads, shapes, as_array(given, "The target")
        shares = head.squash or head.logarithmic or head.classes or self.from_logits is False
        second_column = bool(shares) and shape[-1:] == (2,) and alike(array.shape, shape[:-1])
        second_column = second_column and (head.squash != "Sigmoid" or bool(head.classes))
        labelled = second_column or (shape[-1:] == (1,) and len(head.classes or ()) == 2)
        array = numbers(_indices(array, head) if labelled else array, FLOAT32, "The target")
        array = shaped_like(array, (*shape[:-1], 1) if second_column else shape, head.name)
        if (wrong := array[(array < 0) | (array > 1)]).size:
            raise DataError(
                f"The target holds {wrong[0]:g}, but binary cross-entropy takes values from 0 to 1."
            )
        check_broadcasts("weight", self.weight, array.shape)
        check_broadcasts("pos_weight", self.pos_weight, array.shape)
        return Target(
            (array,),
            Form((len(shape),), (("target", FLOAT32, array.ndim),), -1 if second_column else None),
            array.size,
        )

    def build(self, traced: Traced, heads: list[Head], targets: list[Value], form: Form) -> Value:
        g, score = traced.g, traced.scores(heads[0].name)
        if found := probabilities_of(traced, heads[0], self.from_logits):
            yes, no = found.log(), found.log_rest()
            if form.axis is not None:
                yes, no = narrow(g, yes, -1, 1), narrow(g, yes, -1, 0, 1)
        else:
            score = score if form.axis is None else narrow(g, score, -1, 1) - narrow(g, score, -1, 0, 1)
            yes, no = -g.Softplus(-score), -g.Softplus(score)
        target = reshape_like(g, targets[0], yes)
        positive = target if self.pos_weight is None else target * g.constant(np.array(self.pos_weight))
        each = positive * yes + (1 - target) * no
        return -self.reduced(g, each if self.weight is None else each * g.constant(np.array(self.weight)))

    def hits(self, scores: Array, head: Head, target: Target) -> tuple[int, int]:
        middle = 0.0
        if target.form.axis is not None:
            scores = scores[..., 1:] - scores[..., :1]
        elif self.from_logits is False or (self.from_logits is None and head.squash):
            middle = 0.5
        elif self.from_logits is None and head.logarithmic:
            middle = math.log(0.5)
        return int(np.sum((scores > middle) == (target.arrays[0] > 0.5))), scores.size
