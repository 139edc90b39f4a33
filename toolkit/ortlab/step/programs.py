"""The training and evaluation graphs of a session."""

import math
from collections.abc import Collection, Iterable, Sequence

import numpy as np
from onnx import helper

from ortlab import packing
from ortlab.arrays import sum_of_squares
from ortlab.autodiff import emitting
from ortlab.autodiff.backward import backward
from ortlab.autodiff.shapes import Type
from ortlab.autodiff.values import FLOAT, Origin, Value
from ortlab.data.batches import Reuse
from ortlab.errors import ModelError, listing
from ortlab.graph import modes
from ortlab.graph.signature import Array
from ortlab.model.diagnosis import describe
from ortlab.model.model import Model
from ortlab.model.tensor import Tensor
from ortlab.model.traced import Traced
from ortlab.runtime.bound import BoundGraph
from ortlab.step.feature_cache import Reusing
from ortlab.step.losses.base import Form
from ortlab.step.objective import Batch, Term
from ortlab.step.prepacking import Prepacked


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
        reuse: Reuse | None = None,
        on_device: bool = False,
        prepack: bool = False,
        profiled: bool = False,
    ) -> None:
        skeleton = model.core.runnable().skeleton
        super().__init__(
            skeleton if training else modes.for_inference(skeleton),
            model.core.contents,
            learning,
            fixed_noise,
            reuse and dict(reuse.shapes),
            tuned=not fixed_noise and not on_device,
        )
        g = self.g
        g.trusts_labels = not on_device
        self.model, self.reuse, moving = model, reuse, learning or model.core.trainable
        self.frozen = [
            t for t, value in self.weights.items() if t.name not in moving and value not in g.updates
        ]
        self._profiled, self.learning = profiled, frozenset(learning)
        self.prepacked = Prepacked(model, self.frozen if prepack else ())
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
            self.parts.append(loss.build(self, heads, own, form))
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
        gradients = self.pull_back()
        return {tensor: gradients[value] for tensor, value in self.weights.items() if value in gradients}

    def pull_back(self) -> dict[Value, Value]:
        g, forward = self.g, list(self.g.nodes)
        g.phase = "backward"
        gradients, blocked = backward(g, forward, [(self.loss, g.tensor(1.0))])
        for blocker in describe(self, forward, blocked):
            way_out = f" Freeze {listing(blocker.weights)}. {blocker.way_out}" if blocker.weights else ""
            raise ModelError(f"{blocker}{way_out}")
        return gradients

    def statistics(self) -> dict[Tensor, Value]:
        """The value after this batch of each BatchNorm statistic that changes."""
        return {
            tensor: self.g.updates[value] for tensor, value in self.weights.items() if value in self.g.updates
        }

    def arrays(self) -> dict[str, Array]:
        return {tensor.initializer: tensor.array for tensor in self.weights}

    def bind(
        self, outputs: dict[str, Value], buffers: dict[str, Array], threads: int | None
    ) -> BoundGraph | Reusing:
        def graph(given: Collection[Value] = ()) -> BoundGraph:
            inputs = [*self.inputs.values(), *self.targets, *self.weights.values(), *given]
            proto = emitting.to_model(self.g, inputs, outputs, {value.name for value in given})
            built_in = self.prepacked.build_into(proto)
            arrays = {name: array for name, array in self.arrays().items() if name not in built_in}
            return BoundGraph(proto, arrays, buffers, threads, self._profiled)

        if self.reuse is None:
            return graph()
        if (reusing := Reusing.of(self, list(outputs.values()), graph, self.reuse, threads)) is None:
            raise NothingToReuse
        return reusing


class NothingToReuse(Exception):
    """The graph was made for reuse, and the usual one serves as well."""


class TrainingProgram:
    """Forward and backward in one run. It writes only to its own buffers, so a bad step can be dropped."""

    def __init__(self, graph: LossGraph, threads: int | None) -> None:
        gradients, statistics = graph.differentiate(), graph.statistics()
        self._names = [value.name for value in graph.targets]
        self.changes = [*gradients, *statistics]
        self.weights = {tensor.name: tensor.array for tensor in gradients}
        self.gradients = dict(zip(self.weights, _zeros(gradients), strict=True))
        self.statistics = dict(zip(statistics, _zeros(statistics), strict=True))
        self._flat_gradients, self._flat_statistics = (
            [piece for (piece,) in packing.pieces(([array] for array in arrays), cut=False)]
            for arrays in (self.gradients.values(), self.statistics.values())
        )
        scalars = (
            [graph.loss, *graph.parts]
            if len(graph.parts) > 1 or graph.loss is not graph.parts[0]
            else [graph.loss]
        )
        self._scalars = np.zeros(len(scalars), np.float32)
        values = [*scalars, *gradients.values(), *statistics.values()]
        arrays = [
            *(self._scalars[at : at + 1].reshape(()) for at in range(len(scalars))),
            *self.gradients.values(),
            *self.statistics.values(),
        ]
        names = [f"ortlab~result{at}" for at in range(len(values))]
        self.bound = graph.bind(
            dict(zip(names, values, strict=True)), dict(zip(names, arrays, strict=True)), threads
        )
        self.draws, self.prepacked, self.trainable = self.bound.draws, graph.prepacked, graph.learning

    def run(self, batch: Batch, seed: int) -> tuple[float, list[float]]:
        """The loss and its parts."""
        self.bound.run(batch.named(self._names), seed)
        scalars = self._scalars.tolist()
        return scalars[0], scalars[1:] or scalars

    def norm(self) -> float:
        """Of all gradients together. It is NaN or infinite if any gradient or statistic is."""
        squares = sum(map(sum_of_squares, self._flat_gradients))
        return math.sqrt(squares + 0 * sum(map(sum_of_squares, self._flat_statistics)))


def _zeros(tensors: Iterable[Tensor]) -> list[Array]:
    return packing.packed([np.zeros(tensor.shape, np.float32) for tensor in tensors])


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
