"""Compiles a step: the model, its losses, and the backward pass."""

from collections.abc import Collection, Hashable, Sequence
from typing import Any, NamedTuple, cast

from onnx import ModelProto

from ortlab.autodiff import emitting
from ortlab.autodiff.dims import Shape
from ortlab.autodiff.shapes import Type
from ortlab.autodiff.targets import Target
from ortlab.autodiff.values import FLOAT, Origin, Value
from ortlab.graph import modes
from ortlab.losses.targets import Form
from ortlab.losses.term import Term, tensors_of, type_of
from ortlab.model.pull_back import pull_back
from ortlab.model.state import ModelState
from ortlab.model.traced import Traced
from ortlab.runtime import api
from ortlab.runtime.devices import CPU, Device
from ortlab.runtime.executable import Executable
from ortlab.step.feature_cache import FeatureCache, Reuse
from ortlab.step.halves import Halves, Handover


class StepSpec(NamedTuple):
    """All that a compiled step depends on, and so the key under which it is cached.

    `learning` names the weights and inputs that need a gradient. `training` switches Dropout and BatchNorm
    on. `tuned` gives frozen layers the faster forms too.
    `cache` tells feature caches apart. With `shares`, several terms take a factor each as an input.
    `by_sample` asks an evaluation for the loss of each sample.
    """

    revision: int
    terms: tuple[Term, ...]
    forms: tuple[Form, ...]
    learning: frozenset[str]
    training: bool
    target: Target
    tuned: bool = False
    cache: Hashable = None
    shares: bool = False
    by_sample: bool = False

    @classmethod
    def of(
        cls, model: ModelState, terms: tuple[Term, ...], forms: tuple[Form, ...], **changes: Any
    ) -> "StepSpec":
        """A training step of all that learns, on this runtime's CPU; except for `changes`."""
        own = {tensor.name for term in terms for tensor in tensors_of(term.loss)}
        learning = model.trainable | own if own else model.trainable
        spec = cls(model.revision, terms, forms, learning, True, api.cpu_target())
        return spec._replace(**changes)


class StepGraph(Traced):
    """`gradients` is for each learning weight that the loss depends on, and `input_gradients` likewise.
    `statistics` has the next value of each BatchNorm statistic that changes. `targets` are the inputs that
    `Batch.named` feeds."""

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
        self.targets: list[Value] = []
        self.handovers: list[Handover] = []
        self._own_targets: list[list[Value]] = []
        g.phase, g.origin = "loss", Origin("loss", "loss")
        self.parts = [self._add_loss(*pair) for pair in zip(spec.terms, spec.forms, strict=True)]
        scaled = [
            part if term.loss.scale == 1 else part * term.loss.scale
            for part, term in zip(self.parts, spec.terms, strict=True)
        ]
        if spec.shares and len(scaled) > 1:
            self.targets.append(shares := g.value(Type(FLOAT, (len(scaled),)), "ortlab~shares"))
            scaled = [part * g.Gather(shares, at) for at, part in enumerate(scaled)]
        self.loss = scaled[0] if len(scaled) == 1 else g.Sum(*scaled)
        found = pull_back(self, [(self.loss, g.tensor(1.0))]) if spec.learning else {}
        self.gradients = {tensor: found[value] for tensor, value in self.weights.items() if value in found}
        self.input_gradients = {name: found[value] for name, value in self.inputs.items() if value in found}
        self.statistics = {t: g.updates[value] for t, value in self.weights.items() if value in g.updates}

    @property
    def separable(self) -> bool:
        """Whether no samples meet in any loss, and each has them on axis 0."""
        return all(term.separable(form) for term, form in zip(self.spec.terms, self.spec.forms, strict=True))

    def kept_shapes(self) -> list[Shape | None]:
        """Of the forward values that the backward pass reads. Most of a step's memory is theirs."""
        nodes = [
            node for node in self.g.nodes if node.phase == "backward" and node.op not in ("Shape", "Size")
        ]
        kept = {value.name: value for node in nodes for value in node.operands}
        return [value.shape for value in kept.values() if value.node and value.node.phase != "backward"]

    def sample_losses(self) -> Value | None:
        """The loss of each sample. None if some term's formula does not tell it."""
        g, total, axes = self.g, None, self.model.runnable().input_axes
        sizes = (
            g.dim(value, axis) for name, value in self.inputs.items() if (axis := axes[name]) is not None
        )
        rows = next(sizes, g.tensor(1))
        for term, form, targets, part in zip(
            self.spec.terms, self.spec.forms, self._own_targets, self.parts, strict=True
        ):
            if (each := term.build_each(self, targets, form, rows) if term.reads_data else part) is None:
                return None
            total = each * term.loss.scale if total is None else total + each * term.loss.scale
        return total

    def _add_loss(self, term: Term, form: Form) -> Value:
        g = self.g
        if not g.target.checked:  # The graph will run where there is no Python.
            term, form = term.as_nodes(form)
        for head, rank in zip(term.heads, form.ranks, strict=True):
            if (scores := self.scores(head.name)).shape is None:
                scores.dtype, scores.shape = FLOAT, tuple(g.symbols.fresh() for _ in range(rank))
        for tensor in tensors_of(term.loss):
            if tensor not in self.weights:
                learns = tensor.name in self.spec.learning
                self.weights[tensor] = g.value(Type(FLOAT, tensor.shape), tensor.initializer, learns)
        self._own_targets.append(targets := [])
        for name, dtype, rank in form.inputs:
            targets.append(g.value(type_of(dtype, (None,) * rank), self.unused(name)))
            self.targets.append(targets[-1])
        if term.call is None:
            return term.build(self, targets, form, sum(each.reads_data for each in self.spec.terms) > 1)
        reads = [
            *(self.scores(head.name) for head in term.heads),
            *map(self.weights.__getitem__, tensors_of(term.loss)),
        ]
        self.handovers.append(Handover.add(g, term.call, reads, targets))
        return self.handovers[-1].differentiable(g)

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
    ) -> Executable | Halves | FeatureCache:
        """Something to run. `weights` are the model's own arrays, unless they are given on a `device`."""

        def opened(proto: ModelProto, last: bool = True) -> Executable:
            return Executable(
                proto, weights or self.arrays(), buffers if last else {}, threads, profiled, device
            )

        def graph(given: Collection[Value] = ()) -> Any:
            inputs: Sequence[Value] = [*self.inputs.values(), *self.targets, *self.weights.values(), *given]
            names = {value.name for value in given}
            if self.handovers:
                return Halves(self.g, self.handovers, inputs, outputs, names, opened)
            return opened(emitting.to_model(self.g, inputs, outputs, names))

        if self.reuse is None:
            return cast(Executable | Halves, graph())
        if (reusing := FeatureCache.of(self, list(outputs.values()), graph, self.reuse, threads)) is None:
            raise NothingToReuse
        return reusing


class NothingToReuse(Exception):
    """The graph was made for a feature cache, and the usual one serves as well."""
