"""Losses that come as a graph: the model's own, or an onnxblock's."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from dataclasses import KW_ONLY, field
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto

from ortlab.autodiff import tracing
from ortlab.autodiff.values import Value
from ortlab.base.arrays import numbers
from ortlab.base.errors import DataError, UsageError, listing
from ortlab.base.typing import ArrayLike, OnnxBlock
from ortlab.graph import walking
from ortlab.graph.signature import Array, Port, inputs_of, working_type
from ortlab.losses.base import Loss, Needs, Values, one_of
from ortlab.losses.classification import CrossEntropy
from ortlab.losses.heads import Head
from ortlab.losses.targets import IGNORED, Form, Predictions, Sizes, Target, shaped_like
from ortlab.model.traced import Traced
from ortlab.runtime import blocks


class ForeignLoss(Loss):
    """A loss whose formula comes from elsewhere, so that nothing is known of its terms."""

    _: KW_ONLY
    weight: ArrayLike | None = None
    samples_meet = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.weight is not None:
            raise UsageError(
                f"{type(self).__name__} cannot tell what weight= should apply to. Weigh the terms inside the "
                "loss itself, or the whole loss with scale=."
            )

    def _class_count(self, head: Head, shape: Sizes, rank: int) -> int | None:
        return None


def replay(traced: Traced, graph: ModelProto, inputs: list[Value], stored: Mapping[str, Value] = {}) -> Value:
    """Add the nodes of a loss graph, and return its first output. `stored` replaces its initializers."""
    given = {entry.name: value for entry, value in zip(inputs_of(graph.graph), inputs, strict=True)}
    return tracing.trace(traced.g, graph, {**stored, **given})[graph.graph.output[0].name]


class InGraph(ForeignLoss, name="in_graph", offered=False):
    """Uses an output of the model that is a loss already, as a torch model that takes `labels` returns.

        loss = mean(output)

    Any labels are among the model's inputs, so `step` and `fit` get no target.

    Args:
        output: The output's name. By default, the graph's scalar output.
        scale: The factor of this loss in a sum of several.
        reduction: "mean" or "sum".
        weight: Not supported: weigh the terms inside the loss itself.

    Example:
        >>> import onnx.parser
        >>> graph = onnx.parser.parse_model('''<ir_version: 10, opset_import: ["": 21]>
        ...     square (float[N, 2] x) => (float[N, 1] cost) <float[2, 1] w = {1, 2}>
        ...     { y = MatMul(x, w)  cost = Mul(y, y) }''')
        >>> ortlab.Session(ortlab.load(graph), ortlab.losses.InGraph("cost")).step([[1, 1]])
        9.0
    """

    output: str | None = None
    samples_meet = False  # They may in the model, which has a proof of its own.
    _needs = Needs(target="none")

    def _choose_outputs(self, heads: list[Head]) -> list[Head]:
        return one_of(heads, "loss", scalar=True)

    def _prepare(self, given: Any, heads: list[Head], shapes: list[Sizes]) -> Target:
        if given is not None:
            raise DataError(
                f"The output '{heads[0].name}' is the loss, so there is no target. Pass labels among the "
                "inputs."
            )
        return Target((), Form((len(shapes[0]),), ()))

    def _usual_form(self, heads: list[Head]) -> Form:
        return Form((len(heads[0].shape or ()),), ())

    def _values(self, traced: Traced, heads: list[Head], targets: list[Value], form: Form) -> Values:
        return Values(traced.scores(heads[0].name), None, heads[0].sample_axis if form.ranks[0] else None)


class Block(ForeignLoss, name="loss_block", offered=False):
    """A loss that is an ONNX graph, or a block from ONNX Runtime's `onnxblock`.

        loss = mean(block(output, target))

    The formula is the block's own, which may differ from torch's loss of the same name. For several targets,
    pass a tuple.

    Args:
        block: An `onnxblock` loss; or a graph whose inputs are the model's outputs and then the targets.
        reads: How many of the model's outputs it takes, in the model's order. A block's `build` tells this.
        output: The output, or tensor inside the graph, that the loss is on. By default the only float output,
            or the one called `logits`.
        scale: The factor of this loss in a sum of several.
        reduction: "mean" or "sum".
        weight: Not supported: weigh the terms inside the loss itself.

    Example:
        >>> import onnx.parser
        >>> graph = onnx.parser.parse_model('''<ir_version: 10, opset_import: ["": 21]>
        ...     log_cosh (float[N, 1] y, float[N, 1] target) => (float[N, 1] loss)
        ...     { error = Sub(y, target)  cosh = Cosh(error)  loss = Log(cosh) }''')
        >>> session = ortlab.Session(ortlab.toys.mlp([1, 1]), ortlab.losses.Block(graph))
        >>> session.step([[1]], [[5]]) > session.step([[1]], [[5]])
        True
    """

    block: OnnxBlock | ModelProto
    reads: int = 1
    _graphs: dict[tuple[int, ...], ModelProto] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )
    _needs = Needs(target="named")

    def __post_init__(self) -> None:
        super().__post_init__()
        if blocks.is_block(self.block):
            blocks.disarm(self.block)
            arguments = inspect.signature(self.block.build).parameters.values()
            required = [
                each
                for each in arguments
                if each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD
            ]
            self._set(reads=max(len(required), self.reads))
        elif not isinstance(self.block, ModelProto):
            raise UsageError(f"Expected an onnxblock.Block, not {self.block!r:.60}.")

    def get_config(self) -> dict[str, object]:
        graphs = list(self._graphs.values())  # A graph can be stored, and a Python block cannot.
        return super().get_config() | ({"block": graphs[0]} if len(graphs) == 1 else {})

    def _choose_outputs(self, heads: list[Head]) -> list[Head]:
        return heads[: self.reads] if self.reads > 1 else super()._choose_outputs(heads)

    def _graph(self, heads: list[Head], ranks: tuple[int, ...]) -> ModelProto:
        if isinstance(self.block, ModelProto):
            return self.block
        if ranks not in self._graphs:
            self._graphs[ranks] = blocks.loss_graph(
                self.block, {h.name: rank for h, rank in zip(heads, ranks, strict=True)}
            )
        return self._graphs[ranks]

    def _prepare(self, given: Any, heads: list[Head], shapes: list[Sizes]) -> Target:
        ranks = tuple(map(len, shapes))
        graph = self._graph(heads, ranks).graph
        ports = list(map(Port.of, inputs_of(graph)))
        # A block copies a target's shape from the output that it belongs to.
        owners = {port.shape: at for at, port in reversed(list(enumerate(ports[: len(heads)])))}
        ports = ports[len(heads) :]
        if isinstance(given, Mapping):
            keys = (
                [port.name for port in ports]
                if all(port.name in given for port in ports)
                else [head.name for head in heads]
            )
            given = tuple(given.get(key) for key in keys)
        parts = given if isinstance(given, tuple) and len(ports) > 1 else () if given is None else (given,)
        if len(parts) != len(ports):
            raise DataError(
                f"The loss takes {len(ports)} target(s), {listing(port.name for port in ports)}, but got "
                f"{len(parts)}."
            )
        target = Target((), Form(ranks, ()))
        for port, part in zip(ports, parts, strict=True):
            dtype = port._replace(dtype=working_type(port.dtype)).numpy_type
            array, node = numbers(part, dtype, f"The target '{port.name}'"), _cross_entropy(graph, port.name)
            scored = [at for at, head in enumerate(heads) if node and node.input[0] == head.name]
            if node is not None and scored:
                checker = CrossEntropy(class_axis=1, ignore_index=walking.attribute(node, "ignore_index"))
                (array,) = checker._prepare(array, [heads[scored[0]]], [shapes[scored[0]]]).arrays  # noqa: SLF001
                if len(ports) == len(heads) == 1:
                    return Target.of(port.name, array, shapes[0], "indices", class_axis=1)
            elif port.shape in owners:
                array = shaped_like(array, shapes[owners[port.shape]], heads[owners[port.shape]].name)
            target = target.with_array(port.name, array)
        return target

    def _counts(self, target: Target) -> Array | None:
        form = target.form
        if form.kind != "indices":
            return None
        model = self.block if isinstance(self.block, ModelProto) else self._graphs[form.ranks]
        node = _cross_entropy(model.graph, form.inputs[0][0])
        return np.asarray(target.arrays[0] != (node and walking.attribute(node, "ignore_index")))

    def _usual_form(self, heads: list[Head]) -> Form:
        ranks = tuple(head.rank for head in heads)
        ports = list(map(Port.of, inputs_of(self._graph(heads, ranks).graph)))[len(heads) :]
        return Form(ranks, tuple((port.name, port.numpy_type, len(port.shape or ())) for port in ports))

    def _values(self, traced: Traced, heads: list[Head], targets: list[Value], form: Form) -> Values:
        outputs = [traced.scores(head.name) for head in heads]
        return Values(replay(traced, self._graph(heads, form.ranks), [*outputs, *targets]), None, None)

    def _predictions(self, output: Array, head: Head, target: Target) -> Predictions | None:
        if (counted := self._counts(target)) is None:
            return super()._predictions(output, head, target)
        true = np.where(counted, target.arrays[0], IGNORED)
        return Predictions("classes", output.argmax(1), true, output.shape[1])


def _cross_entropy(graph: GraphProto, labels: str) -> NodeProto | None:
    nodes = (node for node in graph.node if node.op_type == "SoftmaxCrossEntropyLoss")
    return next((node for node in nodes if node.input[1] == labels), None)
