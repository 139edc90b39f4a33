"""Compiles a step: the model, its losses, and the backward pass."""

from collections.abc import Collection, Hashable, Sequence
from typing import Any, NamedTuple

from onnx import helper

from ortlab.autodiff import emitting
from ortlab.autodiff.shapes import Type
from ortlab.autodiff.targets import Target
from ortlab.autodiff.values import FLOAT, Origin, Value
from ortlab.graph import modes
from ortlab.losses.base import Form
from ortlab.model.pull_back import pull_back
from ortlab.model.state import ModelState
from ortlab.model.traced import Traced
from ortlab.runtime import api
from ortlab.runtime.bound import BoundGraph
from ortlab.runtime.devices import CPU, Device
from ortlab.step.feature_cache import Reusing
from ortlab.step.objective import Term
from ortlab.step.prepacking import Prepacked
from ortlab.training.sources import Reuse


class StepSpec(NamedTuple):
    """All that a compiled step depends on, and so the key under which it is cached.

    `learning` names the weights and inputs that need a gradient. `training` switches Dropout and BatchNorm
    on. `tuned` gives frozen layers the faster forms too, and `prepack` builds large frozen matrices into the
    graph. `cache` tells feature caches apart.
    """

    revision: int
    terms: tuple[Term, ...]
    forms: tuple[Form, ...]
    learning: frozenset[str]
    training: bool
    target: Target
    tuned: bool = False
    prepack: bool = False
    cache: Hashable = None

    @classmethod
    def of(
        cls, model: ModelState, terms: tuple[Term, ...], forms: tuple[Form, ...], **changes: Any
    ) -> "StepSpec":
        """A training step of all that learns, on this runtime's CPU; except for `changes`."""
        own = {tensor.name for term in terms for tensor in term.loss.tensors()}
        learning = model.trainable | own if own else model.trainable
        spec = cls(model.revision, terms, forms, learning, True, api.cpu_target())
        return spec._replace(**changes)


class StepGraph(Traced):
    """`gradients` is for each learning weight that the loss depends on, and `input_gradients` likewise.
    `statistics` has the next value of each BatchNorm statistic that changes."""

    def __init__(self, model: ModelState, spec: StepSpec, reuse: Reuse | None = None) -> None:
        skeleton = model.runnable().skeleton
        super().__init__(
            skeleton if spec.training else modes.for_inference(skeleton),
            model.contents,
            spec.learning,
            spec.target,
            reuse and dict(reuse.shapes),
            tuned=spec.tuned,
        )
        g, moving = self.g, spec.learning or model.trainable
        self.model, self.spec, self.reuse = model, spec, reuse
        self.frozen = [
            t for t, value in self.weights.items() if t.name not in moving and value not in g.updates
        ]
        self.prepacked = Prepacked(model, self.frozen if spec.prepack else ())
        self.targets: list[Value] = []
        g.phase, g.origin = "loss", Origin("loss", "loss")
        self.parts = [self._add_loss(*pair) for pair in zip(spec.terms, spec.forms, strict=True)]
        scaled = [
            part if term.loss.scale == 1 else part * term.loss.scale
            for part, term in zip(self.parts, spec.terms, strict=True)
        ]
        self.loss = scaled[0] if len(scaled) == 1 else g.Sum(*scaled)
        found = pull_back(self, [(self.loss, g.tensor(1.0))]) if spec.learning else {}
        self.gradients = {tensor: found[value] for tensor, value in self.weights.items() if value in found}
        self.input_gradients = {name: found[value] for name, value in self.inputs.items() if value in found}
        self.statistics = {t: g.updates[value] for t, value in self.weights.items() if value in g.updates}

    def _add_loss(self, term: Term, form: Form) -> Value:
        g = self.g
        for head, rank in zip(term.heads, form.ranks, strict=True):
            if (scores := self.scores(head.name)).shape is None:
                scores.dtype, scores.shape = FLOAT, tuple(g.symbols.fresh() for _ in range(rank))
        for tensor in term.loss.tensors():
            if tensor not in self.weights:
                learns = tensor.name in self.spec.learning
                self.weights[tensor] = g.value(Type(FLOAT, tensor.shape), tensor.initializer, learns)
        first = len(self.targets)
        for name, dtype, rank in form.inputs:
            kind = Type(helper.np_dtype_to_tensor_dtype(dtype), (None,) * rank)
            self.targets.append(g.value(kind, self.unused(name)))
        return term.loss.build(self, term.heads, self.targets[first:], form)

    def unused(self, name: str) -> str:
        while name in self.values or any(name == target.name for target in self.targets):
            name += "_"
        return name

    def arrays(self) -> dict[str, Any]:
        return {tensor.initializer: tensor.array for tensor in self.weights}

    def bind(
        self,
        outputs: dict[str, Value],
        buffers: dict[str, Any],
        threads: int | None,
        weights: dict[str, Any] | None = None,
        device: Device = CPU,
        profiled: bool = False,
    ) -> BoundGraph | Reusing:
        """Something to run. `weights` are the model's own arrays, unless they are given on a `device`."""

        def graph(given: Collection[Value] = ()) -> BoundGraph:
            inputs: Sequence[Value] = [*self.inputs.values(), *self.targets, *self.weights.values(), *given]
            proto = emitting.to_model(self.g, inputs, outputs, {value.name for value in given})
            built_in = self.prepacked.build_into(proto)
            fed = {name: each for name, each in (weights or self.arrays()).items() if name not in built_in}
            return BoundGraph(proto, fed, buffers, threads, profiled, device)

        if self.reuse is None:
            return graph()
        if (reusing := Reusing.of(self, list(outputs.values()), graph, self.reuse, threads)) is None:
            raise NothingToReuse
        return reusing


class NothingToReuse(Exception):
    """The graph was made for a feature cache, and the usual one serves as well."""
