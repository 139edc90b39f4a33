"""A loss on particular outputs: all that the other layers know of losses."""
# ruff: noqa: SLF001  # A loss's private methods are for this file.

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import helper

from ortlab.analysis.axis_flow import follow_samples
from ortlab.analysis.subscripts import BATCH
from ortlab.autodiff import emitting
from ortlab.autodiff.builder import Builder
from ortlab.autodiff.shapes import Type
from ortlab.autodiff.tensors import move_axis, nonzero
from ortlab.autodiff.values import Unsupported, Value
from ortlab.base.arrays import numbers
from ortlab.base.errors import DataError, Error, UsageError
from ortlab.graph.index import GraphIndex
from ortlab.graph.signature import Array
from ortlab.losses import torch_tracing
from ortlab.losses.base import Loss, Needs, Values
from ortlab.losses.classification import BALANCED, CrossEntropy, balancing
from ortlab.losses.heads import Head
from ortlab.losses.targets import CLASS_WEIGHTS, FLOAT32, Form, Predictions, Sizes, Target
from ortlab.losses.torch_loss import Torch, TorchCall, boxed, rows_of, unboxed
from ortlab.model.tensor import Tensor
from ortlab.model.traced import Traced
from ortlab.runtime.executable import Executable

SAMPLE_WEIGHT = "sample_weight"
Feeds = Mapping[str, Any]


def needs_of(loss: Loss) -> Needs:
    return loss._needs


def tensors_of(loss: Loss) -> Sequence[Tensor]:
    """The loss's own parameters, which learn with the model's."""
    return loss._tensors()


def detached(loss: Loss) -> Loss:
    """The same loss, with copies of any parameters, for a run that must leave this one alone."""
    return loss._detached()


def outputs_for(loss: Loss, heads: list[Head]) -> list[Head]:
    """Those of a model's outputs that a loss reads if it names none."""
    return loss._choose_outputs(heads)


def is_unsettled(loss: Loss) -> bool:
    """Whether its class weights are still to follow from the training data."""
    return isinstance(loss, CrossEntropy) and isinstance(loss.weight, str) and loss.weight == BALANCED


class _Proof(NamedTuple):
    """What a formula's nodes show: where its result has the samples, and whether they stay apart."""

    sample_axis: int | None
    apart: bool


class Term:
    """A loss with the outputs that it reads. Compared by identity, because a loss may be unhashable.

    Attributes:
        is_sum: Whether parts of a batch add up as they are, and not by their denominators.
        reads_data: False for a loss that is the same for every batch.
        call: For a loss that runs in torch, between the graph's halves, what runs it.
    """

    def __init__(self, loss: Loss, heads: list[Head], count_rows: Callable[[Any], int]) -> None:
        self.loss, self.heads, self.needs, self._count_rows = loss, heads, loss._needs, count_rows
        self.is_sum, self.reads_data = loss.reduction == "sum", loss._needs.outputs != "none"
        self.ignored_label, self.assumes_logits = loss._ignored_label(), loss._assumes_logits()
        self.call = TorchCall(loss) if isinstance(loss, Torch) else None
        self._is_formula = type(loss)._values is Loss._values and not self.call
        self._proofs: dict[Form, _Proof] = {}
        self._counters: dict[Form, Executable] = {}
        self._traced: tuple[object, Term, Form] | None = None
        self._ragged = False

    def output_shape(self, head: Head, feeds: Feeds) -> Sizes | None:
        """Where the loss knows it better than shape inference does."""
        return self.loss._output_shape(head, feeds)

    def class_count(self, shape: Sizes, rank: int) -> int | None:
        """How many classes text labels of this rank can name. None if the loss takes no labels."""
        return self.loss._class_count(self.heads[0], shape, rank)

    def beside_tokens(self, given: Any, feeds: Feeds, uses: GraphIndex, rows: int | None) -> Any:
        """The target, checked against a text model's inputs, or made from them."""
        wanted = self.needs.next_token or "input_ids" in feeds
        return self.loss._beside_tokens(given, feeds, uses, rows) if wanted else given

    def prepare(self, given: Any, shapes: list[Sizes], rows: int, sample_weight: Any = None) -> Target:
        """Check and convert the target of `rows` rows, for which the outputs have these `shapes`."""
        if self._ragged and isinstance(given, list):  # Its rows may be equally long by chance.
            given = np.fromiter(given, object)
        target = self.loss._prepare(given, self.heads, shapes)
        if self.call and not self._ragged:
            own = unboxed(target.arrays[0])
            self._ragged = (
                isinstance(own, list)
                and len(own) == rows
                and len({getattr(row, "shape", ()) for row in own}) > 1
            )
        samples = self._samples(rows, target)
        if sample_weight is not None and self.reads_data:
            target = target.with_array(SAMPLE_WEIGHT, _sample_weights(sample_weight, samples))
            target = target._replace(form=target.form._replace(weighted=True))
        return self._with_denominator(target, samples)

    def samples(self, feeds: Feeds, target: Target) -> int:
        return self._samples(self._count_rows(feeds), target)

    def take(self, target: Target, rows: slice | Array, samples: int) -> Target:
        """The target of some of a batch's `samples`."""
        chosen, arrays = np.arange(samples)[rows], []
        for (name, _, _), array in zip(target.form.inputs, target.arrays, strict=True):
            if array.dtype == object:
                array = boxed(rows_of(unboxed(array), chosen))
            elif name != CLASS_WEIGHTS and array.ndim:
                axis = 0 if name == SAMPLE_WEIGHT else self.sample_axis(target.form, array.ndim)
                each = array.shape[axis] // samples  # A graph may merge samples and positions into one axis.
                if each == 1 and not axis:
                    array = np.ascontiguousarray(array[rows])
                else:
                    array = array.take((chosen[:, None] * each + np.arange(each)).reshape(-1), axis)
            arrays.append(array)
        return self._with_denominator(Target(tuple(arrays), target.form), len(chosen))

    def sample_axis(self, form: Form, rank: int) -> int:
        """Where the samples lie in a target or a prediction of this rank, which may lack the class axis."""
        axis = self.heads[0].sample_axis or 0
        if rank >= form.ranks[0]:
            return axis
        if form.class_axis is not None:
            return axis - (axis > form.class_axis)
        return 0 if self.call else min(axis, max(rank - 1, 0))

    def given(self, target: Target) -> Any:
        """The target as a metric gets it."""
        arrays = target.arrays[: len(target.arrays) - target.form.weighted]
        return unboxed(arrays[0]) if arrays else None

    def predictions(self, output: Array, target: Target) -> Predictions | None:
        """With the samples on the first axis."""
        own = target._replace(arrays=target.arrays[: len(target.arrays) - target.form.weighted])
        if not self.reads_data or (found := self.loss._predictions(output, self.heads[0], own)) is None:
            return None
        if axis := self.sample_axis(target.form, found.true.ndim):
            found = found._replace(
                found=np.moveaxis(found.found, axis, 0), true=np.moveaxis(found.true, axis, 0)
            )
        # A formula that compares each sample's scores with its own class is a classifier's.
        sure = found.guessed and self._is_formula and self.separable(target.form)
        return found._replace(guessed=False) if sure else found

    def count_classes(self, given: Any, shape: Sizes | None) -> Array:
        """For a loss that `is_unsettled`: how many labels of each class an unchecked target has."""
        assert isinstance(self.loss, CrossEntropy)
        head = self.heads[0]
        shape = shape or tuple(size or 1 for size in _known(head, head.rank))
        return self.loss._count_classes(given, head, shape)

    def class_sizes(self, target: Target) -> Array:
        """The same, for a checked target."""
        assert isinstance(self.loss, CrossEntropy)
        return self.loss._class_sizes(target)

    def balanced(self, sizes: Array) -> Loss:
        """The loss with the weights that balance classes of these sizes."""
        assert isinstance(self.loss, CrossEntropy)
        return dataclasses.replace(self.loss, weight=balancing(sizes))

    def rebalanced(self, target: Target, sizes: Array, samples: int) -> Target:
        """The target with the class weights of a whole data set, in place of its own."""
        arrays = (target.arrays[0], balancing(sizes), *target.arrays[2:])
        return self._with_denominator(Target(arrays, target.form), samples)

    def usual_form(self) -> Form:
        """The form to export when the session has seen no target."""
        return self.loss._usual_form(self.heads)

    def as_nodes(self, form: Form) -> tuple[Term, Form]:
        """The same term for a graph that runs with no Python."""
        if self.call is None:
            return self, form
        if self._traced is None or self._traced[0] is not self.call.last:
            loss, own = torch_tracing.trace(self.call, self.heads, tensors_of(self.loss))
            self._traced = self.call.last, Term(loss, self.heads, self._count_rows), own
        _, term, own = self._traced
        return term, own._replace(inputs=own.inputs + form.inputs[1:], weighted=form.weighted)

    def separable(self, form: Form) -> bool:
        """Whether the losses of a batch's parts, cut along axis 0, surely add up to the batch's."""
        if not self.reads_data:
            return True
        if form.by_place or any(head.sample_axis != 0 for head in self.heads):
            return False
        if self.loss.samples_meet is not None:
            return not self.loss.samples_meet
        return self._proof(form).apart

    def build(self, traced: Traced, targets: list[Value], form: Form, may_be_empty: bool) -> Value:
        """The loss as a scalar. If it `may_be_empty`, it is 0 where nothing counts, and not NaN."""
        g, loss = traced.g, self.loss
        if not (form.weighted or may_be_empty) and (fused := loss._fused(traced, self.heads, targets, form)):
            return fused
        if form.weighted:
            if (parts := self._by_sample(traced, targets, form, g.dim(targets[-1], 0))) is None:
                raise UsageError(
                    f"{type(loss).__name__} has no value for one sample here, so it takes no sample_weight."
                )
            each, counted = (part * targets[-1] for part in parts)
        else:
            each, counted, _ = loss._values(traced, self.heads, targets, form)  # type: ignore[assignment]
            if counted is None and not self.is_sum:
                return g.ReduceMean(each, keepdims=0)
        total = g.ReduceSum(each, keepdims=0)
        if self.is_sum:
            return total
        denominator = g.ReduceSum(counted, keepdims=0)
        return total / (nonzero(g, denominator) if may_be_empty else denominator)

    def build_each(self, traced: Traced, targets: list[Value], form: Form, rows: Value) -> Value | None:
        """The loss of each sample, without its sample weight. None if the formula does not tell it."""
        g = traced.g
        samples = g.dim(targets[0], 0) if self.needs.target == "pairs" else rows
        if self.call or (parts := self._by_sample(traced, targets, form, samples)) is None:
            return None
        return parts[0] if self.is_sum else parts[0] / nonzero(g, parts[1])

    def _by_sample(
        self, traced: Traced, targets: list[Value], form: Form, samples: Value
    ) -> tuple[Value, Value] | None:
        """What each sample adds to the numerator, and to the denominator."""
        g = traced.g
        each, counted, axis = self._values(traced, targets[: len(targets) - form.weighted], form)
        if axis is None or (counted is not None and not counted.shape):
            return None

        def summed(value: Value, axis: int) -> Value:
            rows = g.Reshape(move_axis(g, value, axis, 0) if axis else value, [samples, -1])
            return g.ReduceSum(rows, [1], keepdims=0)

        if counted is not None:
            return summed(each, axis), summed(counted, axis if counted.rank > axis else 0)
        return summed(each, axis), g.Expand(g.as_float(g.Size(each) / samples), [samples])

    def _values(self, traced: Traced, targets: list[Value], form: Form) -> Values:
        values = self.loss._values(traced, self.heads, targets, form)
        if not self._is_formula or values.each.shape == ():
            return values
        declared = self.heads[0].sample_axis if self.loss.samples_meet is False else None
        proved = self._proof(form).sample_axis
        return values._replace(sample_axis=declared if proved is None else proved)

    def _samples(self, rows: int, target: Target) -> int:
        return len(target.arrays[0]) if self.needs.target == "pairs" else rows

    def _with_denominator(self, target: Target, samples: int) -> Target:
        counts = self._own_counts(target) if self._has_own_denominator else self.loss._counts(target)
        if not target.form.weighted:
            total = (
                samples if counts is None else counts if isinstance(counts, int) else counts.sum(dtype=float)
            )
        elif isinstance(counts, np.ndarray) and counts.ndim:
            rows = np.moveaxis(counts, self.sample_axis(target.form, counts.ndim), 0).reshape(samples, -1)
            total = rows.sum(1, dtype=float) @ target.arrays[-1]
        else:
            total = target.arrays[-1].sum(dtype=float) * (1 if counts is None else counts / samples)
        admits = None if self._has_own_denominator else target.admits
        return Target(target.arrays, target.form, float(total), admits)

    @functools.cached_property
    def _has_own_denominator(self) -> bool:
        return type(self.loss).denominator is not Loss.denominator

    def _own_counts(self, target: Target) -> Array | None:
        """Runs the user's `denominator` by itself, since a step needs the sum before it runs."""
        form, count = target.form, len(target.arrays) - target.form.weighted
        if form not in self._counters:
            g = Builder()
            inputs = [
                g.value(type_of(dtype, (None,) * rank), name) for name, dtype, rank in form.inputs[:count]
            ]
            if (counted := self.loss._counted(g, inputs, form)) is None:
                return None
            self._counters[form] = Executable(emitting.to_model(g, inputs, {"counted": counted}), threads=1)
        feeds = {name: array for (name, _, _), array in zip(form.inputs[:count], target.arrays, strict=False)}
        return np.asarray(self._counters[form].run(feeds)["counted"])

    def _proof(self, form: Form) -> _Proof:
        if form not in self._proofs:
            try:
                self._proofs[form] = self._prove(form)
            except (Unsupported, Error, TypeError, ValueError):  # It may need the sizes of the real graph.
                self._proofs[form] = _Proof(None, False)
        return self._proofs[form]

    def _prove(self, form: Form) -> _Proof:
        """Follows the samples through the formula alone, in a graph in which their number is open."""
        g = Builder()
        samples, axes = g.symbols.fresh(), dict[Value, int | None]()

        def given(dtype: Any, sizes: Sequence[Any], axis: int) -> Value:
            shape = [samples if at == axis else size for at, size in enumerate(sizes)]
            axes[value := g.value(type_of(dtype, tuple(shape)))] = axis if shape else None
            return value

        outputs = [
            given(FLOAT32, _known(head, rank), head.sample_axis or 0)
            for head, rank in zip(self.heads, form.ranks, strict=True)
        ]
        targets = [
            given(
                dtype,
                outputs[0].sizes if form.kind == "values" else [None] * rank,
                self.sample_axis(form, rank),
            )
            for _, dtype, rank in form.inputs[: len(form.inputs) - form.weighted]
        ]
        results = list(filter(None, self.loss._apply(g, outputs, targets, form)))
        flow = follow_samples(g.symbols, axes, g.nodes, results)
        places = [flow.places(result).get(BATCH) for result in results]
        found = [place.axis if place and place.outer == 1 else None for place in places]
        return _Proof(found[0], not flow.mixed and not flow.lost and None not in found)


def type_of(dtype: np.dtype[Any], shape: Any) -> Type:
    return Type(helper.np_dtype_to_tensor_dtype(dtype), shape)


def _known(head: Head, rank: int) -> list[int | None]:
    return [size if isinstance(size, int) else None for size in head.shape or [None] * rank]


def _sample_weights(given: Any, samples: int) -> Array:
    weights = numbers(given, FLOAT32, SAMPLE_WEIGHT)
    if weights.shape[:1] != (samples,) or math.prod(weights.shape) != samples:
        raise DataError(
            f"sample_weight has shape {list(weights.shape)}, but it must have one number for each of the "
            f"{samples} samples."
        )
    if weights.min(initial=0) < 0:
        raise DataError(f"sample_weight holds {weights.min():g}, but it must not be negative.")
    return weights.reshape(samples)
