"""What a loss is: a formula, and what it needs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias

from ortlab.autodiff.builder import Builder
from ortlab.autodiff.tensors import reshape_like
from ortlab.autodiff.values import Value
from ortlab.base.arrays import as_array, numbers
from ortlab.base.config import Configurable
from ortlab.base.errors import UsageError, listing, real_number
from ortlab.base.typing import OnnxBlock
from ortlab.graph.index import GraphIndex
from ortlab.graph.signature import Array
from ortlab.losses.heads import Head
from ortlab.losses.targets import (
    FLOAT32,
    INT64,
    Form,
    Predictions,
    Sizes,
    Target,
    alike,
    mismatch,
    without_axis,
)
from ortlab.model.tensor import Tensor
from ortlab.model.traced import Traced


class Needs(NamedTuple):
    """What a loss reads, for the layers that feed it.

    Attributes:
        target: "arrays" with a row for each sample; "none"; "named" arrays, which may come as a dict;
            anything "raw" with an entry for each sample; or "pairs", which are inputs of the model too.
        outputs: How many outputs it can read.
        next_token: Whether it shifts its labels, and takes them from the tokens if there are none.
    """

    target: Literal["arrays", "none", "named", "raw", "pairs"] = "arrays"
    outputs: Literal["none", "one", "several"] = "one"
    next_token: bool = False


class Values(NamedTuple):
    """The loss is `sum(each) / sum(counted)`, or the mean of `each`.

    The samples lie along `sample_axis`, which is None where that is not known.
    """

    each: Value
    counted: Value | None
    sample_axis: int | None


class Loss(Configurable):
    """The base class of losses. To write your own, list its settings, and put its formula in `formula`.

        loss = mean(formula(output, target))

    Unlike a torch function, it becomes part of the graph, so it runs on a GPU and in an exported step.

    Args:
        output: The output, or tensor inside the graph, that the loss is on, or a list of several. By default
            the only float output, or the one called `logits`.
        scale: The factor of this loss in a sum of several.
        reduction: "mean" or "sum".

    Attributes:
        samples_meet: Whether one sample's loss depends on others in its batch. Threads share out a batch only
            if it does not. By default that must follow from the formula; a class may set it to True or False.

    Example:
        >>> class Quantile(ortlab.losses.Loss):
        ...     q: float = 0.5
        ...
        ...     def formula(self, g, output, target):
        ...         error = target - output
        ...         return g.Max(self.q * error, (self.q - 1) * error)
        >>> session = ortlab.Session(ortlab.toys.mlp([1, 1]), Quantile(q=0.9))
        >>> session.step([[1]], [[5]]) > session.step([[1]], [[5]])
        True
    """

    _: KW_ONLY
    output: str | Sequence[str] | None = None
    scale: float = 1.0
    reduction: str = "mean"
    samples_meet: ClassVar[bool | None] = None
    _needs: ClassVar[Needs] = Needs(outputs="several")
    _package = "ortlab.losses"
    _how_to_change = "Assign a new one to session.loss. A loss of your own lists its settings as annotations."

    def __init_subclass__(cls, **registration: Any) -> None:
        if {"formula", "denominator"} & vars(cls).keys():
            if cls._values is not Loss._values:
                raise UsageError(
                    f"{cls.__name__} cannot change the formula of {cls.__bases__[0].__name__}. Derive it "
                    "from ortlab.losses.Loss."
                )
            cls.samples_meet = vars(cls).get("samples_meet")  # What a base class said was of another formula.
        super().__init_subclass__(**registration)

    def __post_init__(self) -> None:
        self._set(scale=real_number("scale", self.scale))
        if self.reduction not in ("mean", "sum"):
            raise UsageError(
                f"reduction must be 'mean' or 'sum', not {self.reduction!r:.40}: a step needs one number. "
                "For each sample's loss, see session.report(data).losses."
            )
        if self.output is None or isinstance(self.output, str):
            return
        names = tuple(self.output) if isinstance(self.output, list | tuple) else ()
        if not names or not all(isinstance(name, str) for name in names):
            raise UsageError(f"output must be a name or a list of names, not {self.output!r:.60}.")
        if self._needs.outputs != "several" and len(names) > 1:
            raise UsageError(
                f"{type(self).__name__} reads one output, not {listing(names)}. For a loss on each, pass a "
                "dict of losses by output name."
            )
        self._set(output=names if self._needs.outputs == "several" else names[0])

    def formula(self, g: Builder, output: Value, target: Value) -> Value:
        """Give the loss of each sample, or of each element. It runs to build a graph, and not in each step.

        Args:
            g: Makes graph nodes: `g.Abs(x)` is ONNX's operator Abs.
            output: The model's output; a tuple if the loss is on a list of them. It stands for a tensor in
                the graph, and takes `+ - * / ** @` and comparisons.
            target: The target: float32 in the output's shape if it fits that. Otherwise it keeps its shape,
                and whole numbers are int64. A tuple of arrays arrives as a tuple, and no target as None.

        Returns:
            Values with the samples along the same axis as in `output`. Or one number for the whole batch,
            which then is never shared out among threads, and takes no `sample_weight`.

        Example:
            >>> class LogCosh(ortlab.losses.Loss):
            ...     def formula(self, g, output, target):
            ...         return g.Log(g.Cosh(output - target))
            >>> ortlab.Session(ortlab.toys.mlp([1, 1]), LogCosh()).report(([[1], [2]], [0, 0])).losses.shape
            (2,)
        """
        raise UsageError(
            f"{type(self).__name__} has no formula. Give it one; see help(ortlab.losses.Loss.formula)."
        )

    def denominator(self, g: Builder, target: Value) -> Value | None:
        """Say what the mean divides by. Override it if some of a target does not count.

        Accumulated batches and an epoch's mean then weigh each batch by its sum, and not by its samples.

        Args:
            g: Makes graph nodes.
            target: As in `formula`.

        Returns:
            What each sample or element adds to the denominator; or None for the plain mean.

        Example:
            >>> class WhereKnown(ortlab.losses.Loss):  # A negative target is unknown.
            ...     def formula(self, g, output, target):
            ...         return g.Where(target >= 0, abs(output - target), 0.0)
            ...
            ...     def denominator(self, g, target):
            ...         return target >= 0
            >>> session = ortlab.Session(ortlab.toys.mlp([1, 1]), WhereKnown())
            >>> session.evaluate(([[1], [2]], [3, -1])) == session.evaluate(([[1]], [3]))
            True
        """
        return None

    # The built-in losses override what follows. Only `Term` calls it.

    def _choose_outputs(self, heads: list[Head]) -> list[Head]:
        """The outputs to read if `output` names none."""
        return one_of(heads, "logits")

    def _output_shape(self, head: Head, feeds: Mapping[str, Any]) -> Sizes | None:
        """Where the loss knows an output's shape better than shape inference does."""
        return None

    def _beside_tokens(self, given: Any, feeds: Mapping[str, Any], uses: GraphIndex, rows: int | None) -> Any:
        """The target of a model that reads tokens. With `rows`, `feeds` stands for that many samples."""
        return given

    def _class_count(self, head: Head, shape: Sizes, rank: int) -> int | None:
        """How many classes text labels of this rank can name. None if the loss takes no labels."""
        return head.class_count(shape, rank)

    def _prepare(self, given: Any, heads: list[Head], shapes: list[Sizes]) -> Target:
        """Check and convert a target, given the shape that each output will have."""
        ranks = tuple(map(len, shapes))
        if given is None:
            return Target((), Form(ranks, ()))
        several = are_several(given, shapes[0])
        target = Target((), Form(ranks, ()))
        for at, part in enumerate(given if several else [given]):
            own = at if several and len(given) == len(heads) else 0
            array = _converted(as_array(part, "The target"), heads[own], shapes[own])
            target = target.with_array(f"target{at}" if several else "target", array)
        if not several and array.dtype == FLOAT32 and array.shape == shapes[0]:
            return target._replace(form=target.form._replace(kind="values"))
        return target

    def _counts(self, target: Target) -> Array | int | None:
        """What each element adds to the denominator; or their sum if they are equal. None counts samples."""
        return None

    def _usual_form(self, heads: list[Head]) -> Form:
        """The form to export when the session has seen no target."""
        return Form(tuple(head.rank for head in heads), (("target", FLOAT32, heads[0].rank),), "values")

    def _values(self, traced: Traced, heads: list[Head], targets: list[Value], form: Form) -> Values:
        outputs = [traced.scores(head.name) for head in heads]
        return Values(*self._apply(traced.g, outputs, targets, form), None)

    def _apply(
        self, g: Builder, outputs: list[Value], targets: list[Value], form: Form
    ) -> tuple[Value, Value | None]:
        """What `formula` and `denominator` make of these values."""
        if form.kind == "values":
            # The reshape makes a wrong target an error on a device too, where nothing checks it first.
            targets = [reshape_like(g, targets[0], outputs[0])]
        output: Any = tuple(outputs) if isinstance(self.output, tuple) else outputs[0]
        each = self.formula(g, output, _as_given(targets, form))
        if not isinstance(each, Value):
            raise UsageError(
                f"The formula of {type(self).__name__} must return a value that it made from `output`, not "
                f"{each!r:.40}. For a loss in torch, use ortlab.losses.Torch."
            )
        return each, self._counted(g, targets, form)

    def _counted(self, g: Builder, targets: list[Value], form: Form) -> Value | None:
        counted = self.denominator(g, _as_given(targets, form))
        if counted is not None and not isinstance(counted, Value):
            raise UsageError(
                f"The denominator of {type(self).__name__} must return a value that it made from `target`, "
                f"not {counted!r:.40}."
            )
        return None if counted is None else g.as_float(counted)

    def _fused(self, traced: Traced, heads: list[Head], targets: list[Value], form: Form) -> Value | None:
        """The reduced loss in a faster form, where there is one."""
        return None

    def _predictions(self, output: Array, head: Head, target: Target) -> Predictions | None:
        given = target.arrays[0] if target.arrays and output.ndim else None
        if given is not None and given.dtype == FLOAT32 and given.shape == output.shape:
            return Predictions("values", output, given)
        if given is None or given.dtype != INT64:
            return None
        axes = {min(1, output.ndim - 1), output.ndim - 1} - {head.sample_axis or 0}
        axes = {axis for axis in axes if given.shape == without_axis(output.shape, axis)}
        if len(axes) != 1 or given.max(initial=0) >= output.shape[axis := axes.pop()]:
            return None
        return Predictions("classes", output.argmax(axis), given.clip(-1), output.shape[axis], guessed=True)

    def _assumes_logits(self) -> bool:
        """Whether it takes an output for logits unless the graph proves otherwise."""
        return False

    def _ignored_label(self) -> int | None:
        """The label at which a position adds nothing to the loss."""
        return None

    def _tensors(self) -> Sequence[Tensor]:
        """The loss's own parameters, which learn with the model's."""
        return ()

    def _detached(self) -> Loss:
        """The same loss, with copies of any parameters."""
        return self


def one_of(heads: list[Head], usual: str, scalar: bool = False) -> list[Head]:
    """The only output that is a scalar, or is none; or among several, the one with the `usual` name."""
    heads = [head for head in heads if (head.shape == ()) == scalar] or heads
    heads = [head for head in heads if head.name == usual] or heads
    if len(heads) > 1:
        raise UsageError(
            f"The model has the outputs {listing(head.name for head in heads)}. Say which the loss is on: "
            f"loss={{{heads[0].name!r}: ...}}, or pass the target as a dict by output name."
        )
    return heads


def are_several(given: Any, shape: Sizes) -> bool:
    """Whether a target is several arrays. A DataLoader turns a tuple of them into a list."""
    if not isinstance(given, tuple | list) or not given or not all(getattr(p, "shape", ()) for p in given):
        return False
    rows = {part.shape[:1] for part in given} == {shape[:1]} and (len(given), *given[0].shape) != shape
    return isinstance(given, tuple) or rows


def _converted(array: Array, head: Head, shape: Sizes) -> Array:
    if alike(array.shape, shape):
        return numbers(array, FLOAT32, "The target").reshape(shape)
    if not head.sample_axis and array.ndim and shape and array.shape[0] != shape[0]:
        raise mismatch(array.shape, shape, head.name, "")
    array = head.columns(array) if array.ndim < len(shape) else array
    return numbers(array, INT64 if array.dtype.kind in "iu" else FLOAT32, "The target")


def _as_given(targets: list[Value], form: Form) -> Any:
    return None if not targets else targets[0] if form.inputs[0][0] == "target" else tuple(targets)


LossLike: TypeAlias = (
    "str | Loss | OnnxBlock | Callable[..., object] | Sequence[LossLike] | Mapping[str, LossLike]"
)
"""A name such as "mse", a loss from `ortlab.losses`, an `onnxblock` loss, or a torch function
`(output, target)`. A list of those, or a dict by output name, is summed."""
