"""The training and evaluation graphs of a session."""

from collections.abc import Collection, Sequence

import numpy as np
from onnx import helper

from ortlab.errors import ModelError, listing
from ortlab.graph import modes
from ortlab.graph.signature import Array
from ortlab.lowering.backward import backward
from ortlab.lowering.shapes import Type
from ortlab.lowering.values import FLOAT, Origin, Value
from ortlab.model.contents import Tensor
from ortlab.model.diagnosis import describe
from ortlab.model.model import Model
from ortlab.model.traced import Traced
from ortlab.runtime.bound import BoundGraph
from ortlab.training.losses.base import Form
from ortlab.training.objective import Batch, Term


class LossGraph(Traced):
    """The model with its losses on top."""

    def __init__(
        self,
        model: Model,
        terms: Sequence[Term],
        forms: Sequence[Form],
        training: bool,
        learning: Collection[str] = (),
        fixed_noise: bool = False,
    ) -> None:
        skeleton = model._to_run().skeleton
        super().__init__(
            skeleton if training else modes.for_inference(skeleton),
            model._contents,
            learning,
            fixed_noise,
        )
        g = self.g
        g.phase, g.origin = "loss", Origin("loss", "loss")
        self.targets: list[Value] = []
        self.parts: list[Value] = []
        for (loss, heads), form in zip(terms, forms, strict=True):
            for head, rank in zip(heads, form.ranks, strict=True):
                if (scores := self.scores(head.name)).shape is None:
                    scores.dtype, scores.shape = FLOAT, tuple(g.symbols.fresh() for _ in range(rank))
            own = []
            for name, dtype, rank in form.inputs:
                own.append(
                    g.value(Type(helper.np_dtype_to_tensor_dtype(dtype), (None,) * rank), self.unused(name))
                )
                self.targets.append(own[-1])
            self.parts.append(loss._build(self, heads, own, form))
        scaled = [
            part if term.loss.scale == 1 else part * term.loss.scale
            for part, term in zip(self.parts, terms, strict=True)
        ]
        self.loss = scaled[0] if len(scaled) == 1 else g.Sum(*scaled)

    def unused(self, name: str) -> str:
        while name in self.values or any(name == target.name for target in self.targets):
            name += "_"
        return name

    def differentiate(self) -> dict[Tensor, Value]:
        """The gradient of each learning weight that the loss depends on."""
        g, forward = self.g, list(self.g.nodes)
        g.phase = "backward"
        gradients, blocked = backward(g, forward, [(self.loss, g.tensor(1.0))])
        for blocker in describe(self, forward, blocked):
            raise ModelError(f"{blocker} Freeze {listing(blocker.weights)}. {blocker.way_out}")
        return {tensor: gradients[value] for tensor, value in self.weights.items() if value in gradients}

    def statistics(self) -> dict[Tensor, Value]:
        """The value after this batch of each BatchNorm statistic that changes."""
        return {
            tensor: self.g.updates[value] for tensor, value in self.weights.items() if value in self.g.updates
        }

    def bind(self, outputs: dict[str, Value], buffers: dict[str, Array], threads: int | None) -> BoundGraph:
        arrays = {tensor.initializer: tensor.array for tensor in self.weights}
        return BoundGraph(self.to_model(outputs, self.targets), arrays, buffers, threads)


class TrainingProgram:
    """Forward and backward in one run. It writes only to its own buffers, so a bad step can be dropped."""

    def __init__(self, graph: LossGraph, threads: int | None) -> None:
        g, gradients, statistics = graph.g, graph.differentiate(), graph.statistics()
        self._names = [value.name for value in graph.targets]
        self.weights = {tensor.name: tensor.array for tensor in gradients}
        self.gradients = {name: np.zeros_like(array) for name, array in self.weights.items()}
        self.statistics = {tensor: np.zeros_like(tensor.array) for tensor in statistics}
        self.changes = [*gradients, *statistics]
        with g.tracked(False):
            squares = [
                g.ReduceSumSquare(value, keepdims=0) for value in (*gradients.values(), *statistics.values())
            ]
        # The loss, its parts, and each result's sum of squares, which shows any NaN or infinity.
        scalars = [graph.loss, *graph.parts, *squares]
        self._scalars = np.zeros(len(scalars), np.float32)
        self._parts = len(graph.parts)
        values = [*scalars, *gradients.values(), *statistics.values()]
        arrays = [
            *(self._scalars[at : at + 1].reshape(()) for at in range(len(scalars))),
            *self.gradients.values(),
            *self.statistics.values(),
        ]
        names = [f"ortlab~result{at}" for at in range(len(values))]
        self._bound = graph.bind(
            dict(zip(names, values, strict=True)), dict(zip(names, arrays, strict=True)), threads
        )

    def run(self, batch: Batch, seed: int) -> tuple[float, list[float], list[float]]:
        """The loss, its parts, and the sums of squares of `changes`' new gradients and statistics."""
        self._bound.run(batch.named(self._names), seed)
        loss, *rest = self._scalars.tolist()
        return loss, rest[: self._parts], rest[self._parts :]


class EvalProgram:
    def __init__(self, graph: LossGraph, terms: Sequence[Term], threads: int | None) -> None:
        self._names = [value.name for value in graph.targets]
        values = [graph.loss, *graph.parts, *(graph.scores(term.heads[0].name) for term in terms)]
        self._bound = graph.bind(
            {f"ortlab~result{at}": value for at, value in enumerate(values)}, {}, threads
        )

    def run(self, batch: Batch) -> tuple[float, list[float], list[Array]]:
        """The loss, its parts, and the output that each part is on."""
        loss, *rest = self._bound.run(batch.named(self._names)).values()
        count = len(batch.terms)
        return float(loss), [float(part) for part in rest[:count]], rest[count:]
