"""What the losses of classifiers share: their targets, the probabilities of an output, and its answers."""

from __future__ import annotations

import functools
import math
from dataclasses import KW_ONLY
from typing import Any

import numpy as np

from ortlab.autodiff.tensors import narrow
from ortlab.autodiff.values import Value
from ortlab.base.arrays import numbers
from ortlab.base.errors import DataError, UsageError, whole_number
from ortlab.graph.signature import Array
from ortlab.losses.base import Loss, Needs
from ortlab.losses.heads import Head, probabilities_of
from ortlab.losses.targets import (
    FLOAT32,
    IGNORED,
    INT64,
    Form,
    Predictions,
    Sizes,
    Target,
    alike,
    mismatch,
    shaped_like,
    without_axis,
)
from ortlab.model.traced import Traced


class ClassifierLoss(Loss):
    """A subclass that takes class indices has the settings `ignore_index` and `class_axis`."""

    _: KW_ONLY
    from_logits: bool | None = None
    samples_meet = False
    _needs = Needs()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.from_logits is not None and not isinstance(self.from_logits, bool):
            raise UsageError(f"from_logits must be True, False or None, not {self.from_logits!r:.40}.")
        for name in ("ignore_index", "class_axis"):
            if (value := getattr(self, name, None)) is not None:
                self._set(**{name: whole_number(name, value, least=-(2**62))})

    def _ignored_label(self) -> int | None:
        return getattr(self, "ignore_index", None)

    @property
    def _stated_axis(self) -> int | None:
        return getattr(self, "class_axis", None)

    def _assumes_logits(self) -> bool:
        return self.from_logits is None

    def _class_count(self, head: Head, shape: Sizes, rank: int) -> int:
        return head.class_count(shape, rank, self._stated_axis)

    def _one_class_each(self, array: Array, head: Head, shape: Sizes) -> Target:
        """Class indices, or probabilities in the output's shape."""
        axes = [axis for axis in self._axes(head, len(shape)) if shape[axis] > 1]
        if not axes:
            raise DataError(
                f"Cross-entropy needs two or more classes, but the output '{head.name}' has shape "
                f"{list(shape)}. For one score a sample, use the loss 'bce' or 'mse'."
            )
        if alike(array.shape, shape):
            return self._distribution(numbers(array, FLOAT32, "The target").reshape(shape), head, axes)
        fitting = [axis for axis in axes if alike(array.shape, without_axis(shape, axis))]
        if not fitting:
            rule = "A target has the output's shape without the class axis, or with it for probabilities."
            raise mismatch(array.shape, shape, head.name, rule)
        axis = self._only(fitting, head, shape)
        labels = numbers(head.columns(array), INT64, "The target").reshape(without_axis(shape, axis))
        target = Target.of("labels", labels, shape, "indices", class_axis=axis)
        in_range = functools.partial(_all_below, shape[axis])
        if in_range(labels) and self._ignored_label() not in range(shape[axis]):
            return target if head.classes else target._replace(admits=in_range)
        self._check_range(labels[labels != self._ignored_label()], shape[axis], head)
        return target

    def _axes(self, head: Head, rank: int) -> list[int]:
        """Those that may hold the classes."""
        chosen = head.softmax_axis if self._stated_axis is None else self._stated_axis
        if chosen is not None and not -rank <= chosen < rank:
            raise DataError(f"class_axis is {chosen}, but the output '{head.name}' has {rank} axes.")
        return [chosen % rank] if chosen is not None else sorted({min(1, rank - 1), rank - 1} - {-1})

    def _only(self, axes: list[int], head: Head, shape: Sizes) -> int:
        if len(axes) > 1 and head.shape:  # An axis of free size cannot hold the classes.
            axes = [axis for axis in axes if isinstance(head.shape[axis], int)] or axes
        if len(axes) > 1:
            raise DataError(
                f"The output '{head.name}' has shape {list(shape)}, so its classes could lie along axis 1 "
                f"or the last. Say which: ortlab.losses.{type(self).__name__}(class_axis=...)."
            )
        return axes[0]

    def _distribution(self, array: Array, head: Head, axes: list[int]) -> Target:
        axes = [axis for axis in axes if np.allclose(array.sum(axis), 1, atol=1e-2)]
        if not axes or array.min() < 0:
            raise DataError(
                f"The target has the shape of the output '{head.name}', so it must hold probabilities that "
                f"sum to 1 over the classes. For several labels a sample, use {self._for_several_labels()}."
            )
        axis = self._only(axes, head, array.shape)
        return Target.of("labels", array, array.shape, "distribution", class_axis=axis)

    def _for_several_labels(self) -> str:
        return "the loss 'bce'"

    def _check_range(self, labels: Array, classes: int, head: Head) -> None:
        if (wrong := labels[(labels < 0) | (labels >= classes)]).size:
            hint = " If your labels start at 1, subtract 1." if wrong[0] == classes else ""
            if wrong[0] < 0 and self._ignored_label() is not None:
                hint = f" The label that is ignored is {self._ignored_label()}."
            elif wrong[0] == 255 and self._ignored_label() is not None:
                hint = " If that marks what is unlabelled, give the loss ignore_index=255."
            raise DataError(
                f"The target holds class {wrong[0]}, but the output '{head.name}' has {classes} classes (0 "
                f"to {classes - 1}).{hint}"
            )

    def _check_class_weights(self, weights: Any, classes: int, head: Head) -> None:
        if np.shape(weights) != (classes,):
            raise DataError(
                f"There are {np.size(weights)} class weights, but the loss has {classes} classes on the "
                f"output '{head.name}'."
            )

    def _yes_or_no(self, array: Array, head: Head, shape: Sizes) -> Target:
        """Values from 0 to 1: for each element, or for the second of two probabilities."""
        shares = head.activation or head.logarithmic or head.classes or self.from_logits is False
        second = bool(shares) and shape[-1:] == (2,) and alike(array.shape, shape[:-1])
        second = second and (head.activation != "Sigmoid" or bool(head.classes))
        labelled = second or (shape[-1:] == (1,) and len(head.classes or ()) == 2)
        array = numbers(head.columns(array) if labelled else array, FLOAT32, "The target")
        array = shaped_like(array, (*shape[:-1], 1) if second else shape, head.name)
        if (wrong := array[(array < 0) | (array > 1)]).size:
            raise DataError(f"The target holds {wrong[0]:g}, but a yes or no takes values from 0 to 1.")
        return Target.of("target", array, shape, "second" if second else "yes_no")

    def _usual_form(self, heads: list[Head]) -> Form:
        rank, shape = heads[0].rank, heads[0].shape or ()
        possible = self._axes(heads[0], rank)
        axes = [axis for axis in possible if isinstance(shape[axis], int) and shape[axis] != 1] or possible
        if len(axes) != 1:
            raise UsageError(
                "The class axis follows from the target. Take a step first, or give "
                f"{type(self).__name__}(class_axis=...)."
            )
        return Form((rank,), (("labels", INT64, rank - 1),), "indices", axes[0])

    def _yes_or_no_form(self, head: Head) -> Form:
        return Form((head.rank,), (("target", FLOAT32, head.rank),), "yes_no")

    def _logits(self, traced: Traced, head: Head, form: Form) -> tuple[Value, bool]:
        """Scores whose softmax is the prediction, and whether they are its logarithms already."""
        found = probabilities_of(traced, head, self.from_logits)
        if found is None:
            return traced.scores(head.name), False
        if found.kind == "Sigmoid":  # The classes then compete by their logits.
            return found.logits or found.log() - found.log_rest(), False
        if found.logits and found.axis is not None and found.axis % form.ranks[0] == form.class_axis:
            return found.logits, False
        return found.log(), found.kind == "Softmax" or head.logarithmic

    def _log_softmax(self, traced: Traced, head: Head, form: Form) -> Value:
        scores, normalized = self._logits(traced, head, form)
        return scores if normalized else traced.g.LogSoftmax(scores, axis=form.class_axis or 0)

    def _log_yes_and_no(self, traced: Traced, head: Head, form: Form) -> tuple[Value, Value]:
        g, score = traced.g, traced.scores(head.name)
        if found := probabilities_of(traced, head, self.from_logits):
            logs = found.log()
            if form.kind == "second":
                return narrow(g, logs, -1, 1), narrow(g, logs, -1, 0, 1)
            return logs, found.log_rest()
        if form.kind == "second":
            score = narrow(g, score, -1, 1) - narrow(g, score, -1, 0, 1)
        return -g.Softplus(-score), -g.Softplus(score)

    def _predictions(self, output: Array, head: Head, target: Target) -> Predictions:
        given, (kind, axis) = target.arrays[0], (target.form.kind, target.form.class_axis or 0)
        if kind in ("indices", "distribution"):
            true = given.argmax(axis) if kind == "distribution" else given
            true = np.where(true == self._ignored_label(), IGNORED, true) if kind == "indices" else true
            return Predictions(
                "classes", np.asarray(output.argmax(axis)), np.asarray(true), output.shape[axis]
            )
        yes = output[..., 1:] > output[..., :1] if kind == "second" else output > self._threshold(head)
        found, true = yes.astype(np.int64), (given > 0.5).astype(np.int64)
        if found.ndim < 2:
            return Predictions("classes", found, true, 2)
        axis = 1 if found.ndim > 3 else -1  # Images have their labels first, and texts last.
        if found.shape[axis] == 1:
            return Predictions("classes", found.squeeze(axis), true.squeeze(axis), 2)
        if found.ndim == 3:  # It could as well be one mask, with no axis for the labels.
            return Predictions("classes", found, true, 2)
        found, true = np.moveaxis(found, axis, -1), np.moveaxis(true, axis, -1)
        return Predictions("labels", found, true, found.shape[-1])

    def _threshold(self, head: Head) -> float:
        """The output at which yes and no are equally likely."""
        if self.from_logits is False or (self.from_logits is None and head.activation):
            return 0.5
        return math.log(0.5) if self.from_logits is None and head.logarithmic else 0.0


def _all_below(classes: int, labels: Array) -> bool:
    """One comparison checks both bounds: read as unsigned, a negative label is a large one."""
    unsigned = labels.view(np.uint64)
    return labels.size > 0 and bool(unsigned.item(unsigned.argmax()) < classes)
