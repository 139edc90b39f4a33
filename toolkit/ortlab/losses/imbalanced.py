"""Losses for classes that are rare: among the samples, or among a picture's pixels."""

from __future__ import annotations

from dataclasses import KW_ONLY
from typing import Any

import numpy as np

from ortlab.autodiff.builder import Builder
from ortlab.autodiff.tensors import along, arange, narrow, reshape_like
from ortlab.autodiff.values import Value
from ortlab.base.arrays import as_array
from ortlab.base.errors import DataError, real_number
from ortlab.base.typing import ArrayLike
from ortlab.graph.signature import Array
from ortlab.losses.base import Values
from ortlab.losses.classifier import ClassifierLoss
from ortlab.losses.heads import Head
from ortlab.losses.targets import Form, Sizes, Target, alike, factors
from ortlab.model.traced import Traced


class _ClassesOrLabels(ClassifierLoss):
    """Takes class indices as well as a value from 0 to 1 for each element of the output."""

    _: KW_ONLY
    ignore_index: int | None = -100
    class_axis: int | None = None

    def _class_count(self, head: Head, shape: Sizes, rank: int) -> int:
        return max(super()._class_count(head, shape, rank), 2)

    def _wanted(self, g: Builder, target: Value, scores: Value, form: Form) -> tuple[Value, Value | None]:
        """The target in the shape of `scores`, and a 1 wherever it counts, if some may not."""
        if form.kind != "indices":
            return reshape_like(g, target, scores), None
        axis = form.class_axis or 0
        labels = g.Unsqueeze(target, [axis])
        hot = g.as_float(labels.equals(along(g, arange(g, g.dim(scores, axis)), axis, form.ranks[0])))
        counted = None if self.ignore_index is None else g.as_float(~labels.equals(self.ignore_index))
        return reshape_like(g, hot if counted is None else hot * counted, scores), counted


class Focal(_ClassesOrLabels, name="focal"):
    """Binary cross-entropy in which easy answers count little, for rare classes. Its name is "focal".

        p = sigmoid(output) where the target is yes, and 1 - sigmoid(output) where it is no
        loss = mean(-a * (1 - p) ** gamma * log(p)), with a = alpha for yes and 1 - alpha for no

    It matches `torchvision.ops.sigmoid_focal_loss` with `reduction="mean"`. The target holds values from 0
    to 1 in the output's shape; or classes, each of which is a yes for its column and a no for the others.

    Args:
        output: The output, or tensor inside the graph, that the loss is on. By default the only float output,
            or the one called `logits`.
        scale: The factor of this loss in a sum of several.
        reduction: "mean" or "sum".
        from_logits: True if the output holds raw scores (logits), and False if it holds probabilities. By
            default this is read from the graph.
        ignore_index: The class of a sample that does not count.
        class_axis: The axis of the classes. It is needed only if both axis 1 and the last fit the target.
        alpha: The weight of the yes answers, from 0 to 1. None, or -1, weighs yes and no alike.
        gamma: How fast an answer's weight falls as it gets easy. With 0, it does not.

    Example:
        >>> model = ortlab.toys.mlp([1, 1])
        >>> model.parameters["head.bias"].value = [0]  # For x = 0, p is 1/2.
        >>> round(ortlab.Session(model, ortlab.losses.Focal()).step([[0]], [[1]]), 3)  # -log(1/2) / 16
        0.043
    """

    _: KW_ONLY
    alpha: float | None = 0.25
    gamma: float = 2.0

    def __post_init__(self) -> None:
        super().__post_init__()
        alpha = None if self.alpha in (None, -1) else real_number("alpha", self.alpha, below=1 + 1e-9)
        self._set(alpha=alpha, gamma=real_number("gamma", self.gamma))

    def _prepare(self, given: Any, heads: list[Head], shapes: list[Sizes]) -> Target:
        (head,), (shape,), array = heads, shapes, as_array(given, "The target")
        if alike(array.shape, shape) or all(shape[axis] == 1 for axis in self._axes(head, len(shape))):
            return self._yes_or_no(array, head, shape)
        target = self._one_class_each(array, head, shape)
        return target._replace(form=target.form._replace(classes=shape[target.form.class_axis or 0]))

    def _counts(self, target: Target) -> Array | int:
        if target.form.kind != "indices":
            return target.arrays[0].size
        return np.asarray((target.arrays[0] != self.ignore_index) * target.form.classes)

    def _usual_form(self, heads: list[Head]) -> Form:
        return self._yes_or_no_form(heads[0])

    def _values(self, traced: Traced, heads: list[Head], targets: list[Value], form: Form) -> Values:
        g, (yes, no) = traced.g, self._log_yes_and_no(traced, heads[0], form)
        wanted, counted = self._wanted(g, targets[0], yes, form)
        each = -(wanted * yes + (1 - wanted) * no)
        if self.gamma:
            missed = wanted * g.Exp(no) + (1 - wanted) * g.Exp(yes)
            # Below a power of 1, the slope at 0 is infinite.
            each = each * g.Pow(missed + 1e-30 if self.gamma < 1 else missed, self.gamma)
        if self.alpha is not None:
            each = each * (self.alpha * wanted + (1 - self.alpha) * (1 - wanted))
        if counted is not None:
            each, counted = each * counted, counted * g.as_float(g.dim(yes, form.class_axis or 0))
        return Values(each, counted, heads[0].sample_axis or 0)


class Dice(_ClassesOrLabels, name="dice"):
    """One minus the overlap of each predicted mask with the true one. Its name is "dice".

        p = softmax(output) over the classes, or sigmoid(output) if there is one
        loss = mean(1 - (2 * sum(p * target) + smooth_nr) / (sum(p) + sum(target) + smooth_dr))

    The sums run over a picture's pixels, and the mean over pictures and classes, so a small class counts as
    much as a large one. torch has no such loss. It matches MONAI's `DiceLoss`, except that it applies the
    softmax or sigmoid by itself, and takes a mask of class indices as well as one channel for each class.

    Args:
        output: The output, or tensor inside the graph, that the loss is on. By default the only float output,
            or the one called `logits`.
        scale: The factor of this loss in a sum of several.
        reduction: "mean" or "sum".
        from_logits: True if the output holds raw scores (logits), and False if it holds probabilities. By
            default this is read from the graph.
        ignore_index: The class of a pixel that does not count.
        class_axis: The axis of the classes. It is needed only if both axis 1 and the last fit the target.
        sigmoid: Take each channel for a mask of its own, for classes that may overlap.
        include_background: If False, leave out class 0.
        squared_pred: Square `p` and the target in the denominator.
        jaccard: Use the intersection over the union.
        smooth_nr: Added to the numerator, so that an empty mask can be right.
        smooth_dr: Added to the denominator.
        batch: Sum over the whole batch too. Its samples then meet, and have no loss of their own.
        weight: A factor for each class that is included.

    Example:
        >>> import onnx.parser
        >>> graph = onnx.parser.parse_model('''<ir_version: 10, opset_import: ["": 21]>
        ...     masks (float[N, 1, H, W] x) => (float[N, 1, H, W] y)
        ...     <float[1, 1, 1, 1] w = {0.5}> { y = Conv(x, w) }''')
        >>> session = ortlab.Session(ortlab.load(graph), ortlab.losses.Dice())
        >>> round(session.step([[[[0, 0], [0, 0]]]], [[[1, 1], [0, 0]]]), 3)  # 1 - 2 * 1 / (2 + 2)
        0.5
    """

    _: KW_ONLY
    sigmoid: bool = False
    include_background: bool = True
    squared_pred: bool = False
    jaccard: bool = False
    smooth_nr: float = 1e-5
    smooth_dr: float = 1e-5
    batch: bool = False
    weight: ArrayLike | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(**{name: real_number(name, getattr(self, name)) for name in ("smooth_nr", "smooth_dr")})
        self._set(weight=factors("weight", self.weight), samples_meet=bool(self.batch))

    def _for_several_labels(self) -> str:
        return "Dice(sigmoid=True)"

    def _prepare(self, given: Any, heads: list[Head], shapes: list[Sizes]) -> Target:
        (head,), (shape,), array = heads, shapes, as_array(given, "The target")
        if len(shape) < 3 and not self.batch:
            raise DataError(
                f"Dice sums over a sample's pixels, but the output '{head.name}' has shape {list(shape)}. To "
                "sum over the samples, use Dice(batch=True)."
            )
        if head.sample_axis:
            raise DataError(f"Dice needs the samples of the output '{head.name}' along its first axis.")
        axes = self._axes(head, len(shape))
        single = [axis for axis in axes if shape[axis] == 1]
        if alike(array.shape, shape) and (single or self.sigmoid or head.activation == "Sigmoid"):
            target, axis = self._yes_or_no(array, head, shape), (single or axes)[0]
        else:
            target = self._one_class_each(array, head, shape)
            axis = target.form.class_axis or 0
        classes = shape[axis] if self.include_background else max(shape[axis] - 1, 1)
        if self.weight is not None:
            self._check_class_weights(self.weight, classes, head)
        return Target(target.arrays, target.form._replace(class_axis=axis, classes=shape[axis]))

    def _counts(self, target: Target) -> int:
        form = target.form
        classes = form.classes if self.include_background else max(form.classes - 1, 1)
        return classes * len(target.arrays[0])

    def _usual_form(self, heads: list[Head]) -> Form:
        (head,), axis = heads, self._axes(heads[0], heads[0].rank)[0]
        if self.sigmoid or head.activation == "Sigmoid" or (head.shape or ())[axis] == 1:
            form = self._yes_or_no_form(head)._replace(class_axis=axis)
        else:
            form = super()._usual_form(heads)
        classes = (head.shape or ())[form.class_axis or 0]
        return form._replace(classes=classes if isinstance(classes, int) else 0)

    def _values(self, traced: Traced, heads: list[Head], targets: list[Value], form: Form) -> Values:
        g, (head,), axis = traced.g, heads, form.class_axis or 0
        if form.kind == "yes_no" or self.sigmoid or (head.activation == "Sigmoid" and not self.from_logits):
            found = g.Exp(self._log_yes_and_no(traced, head, form)[0])
        else:
            found = g.Exp(self._log_softmax(traced, head, form))
        wanted, counted = self._wanted(g, targets[0], found, form)
        found = found if counted is None else found * counted
        if not self.include_background and form.classes != 1:
            found, wanted = narrow(g, found, axis, 1), narrow(g, wanted, axis, 1)
        kept = {axis} if self.batch else {0, axis}
        pixels = [at for at in range(form.ranks[0]) if at not in kept]
        overlap = g.ReduceSum(found * wanted, pixels)
        sizes = g.ReduceSum(found * found + wanted * wanted if self.squared_pred else found + wanted, pixels)
        sizes = 2 * (sizes - overlap) if self.jaccard else sizes
        each = 1 - (2 * overlap + self.smooth_nr) / (sizes + self.smooth_dr)
        if self.weight is not None:
            each = each * along(g, g.constant(np.array(self.weight)), axis, form.ranks[0])
        return Values(each, None, None if self.batch else 0)
