"""Compares gradients with finite differences."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ortlab.autodiff import quantized_ops
from ortlab.base.errors import DivergedError, ModelError
from ortlab.graph import modes, walking
from ortlab.graph.signature import Array
from ortlab.inference.forward import Forward
from ortlab.model.state import ModelState
from ortlab.model.traced import Traced
from ortlab.runtime.executable import Executable
from ortlab.step.compiling import StepGraph, StepSpec
from ortlab.step.objective import Batch
from ortlab.step.programs import EvalProgram, TrainingProgram
from ortlab.training.trainer import Trainer

TOLERANCE = 0.01
_STEPS = [1e-3, 3e-3, 3e-4, 1e-4, 3e-5, 1e-5, 1e-2, 3e-2, 1e-1]  # Relative to the weights, best first.
_PIECES = 8


class Comparison(NamedTuple):
    """The loss's slope along one direction of a weight, found in two ways.

    Attributes:
        analytic: The slope by the gradient.
        numeric: The slope by finite differences.
        doubt: A bound on the error of `numeric`.
        scale: The size against which their difference is judged.
    """

    analytic: float
    numeric: float
    doubt: float
    scale: float

    @property
    def error(self) -> float:
        """The difference of the two slopes, as a share of `scale`."""
        return abs(self.analytic - self.numeric) / self.scale if self.scale else 0.0

    @property
    def ok(self) -> bool:
        """Whether they agree to 1% of `scale`, give or take `doubt`."""
        return not abs(self.analytic - self.numeric) > TOLERANCE * self.scale + self.doubt

    @property
    def measurable(self) -> bool:
        """False where the slope is too small or too rough to show in float32, so that `ok` says little."""
        return self.scale > 0 and self.doubt <= 3 * TOLERANCE * self.scale


@dataclass(frozen=True, repr=False)
class GradientReport:
    """What `session.check_gradients` found. It shows as text.

    Attributes:
        tensors: Each trainable weight's worst `Comparison`, by name.
        forward_error: How far the outputs of the graph that trains lie from those of your own graph, as a
            share of their size.
        stops_gradients: Whether the graph stops or reroutes gradients on purpose, as `detach` does. The
            weights before such a place are bound to differ.
    """

    tensors: dict[str, Comparison]
    forward_error: float
    stops_gradients: bool

    @property
    def ok(self) -> bool:
        """Whether something was measured, and nothing was found wrong."""
        return not self._differs and any(each.measurable for each in self.tensors.values())

    @property
    def _differs(self) -> bool:
        return not (self.forward_error <= 1e-3 and all(each.ok for each in self.tensors.values()))

    def _headline(self) -> str:
        if self._differs and self.stops_gradients:
            return (
                "The gradients differ from finite differences. This graph stops some on purpose (detach, "
                "no_grad or padding_idx) or passes them through rounding, so the weights before those places "
                "are bound to differ."
            )
        if self._differs:
            return "The gradients are WRONG."
        measured = sum(each.measurable for each in self.tensors.values())
        if not measured:
            return (
                "Nothing was measured: on this batch, no weight moves the loss enough to show. Try another "
                "batch or target, and look for dead or saturated units."
            )
        rest = f" {len(self.tensors) - measured} of {len(self.tensors)} could not be measured."
        return "The gradients agree with finite differences." + rest * (measured < len(self.tensors))

    def __repr__(self) -> str:
        width, lines = max(map(len, self.tensors), default=0), [self._headline()]
        if not self.forward_error <= 1e-3:
            lines.append(
                f"The training graph's outputs differ from the model's own by {self.forward_error:.1%}."
            )
        for name, each in self.tensors.items():
            verdict = (
                ("differs" if self.stops_gradients else "WRONG")
                if not each.ok
                else "ok"
                if each.measurable
                else "too small to measure"
                if math.isfinite(each.doubt)
                else "not measured: the loss jumps"
            )
            lines.append(f"  {name:<{width}}  {each.analytic:>10.3g} against {each.numeric:<10.3g} {verdict}")
        return "\n".join(lines)


def check(trainer: Trainer, batch: Batch) -> GradientReport:
    """Moves each tensor of a copy along its gradient and along a random direction."""
    model = trainer.model.copy()
    if not model.trainable:
        raise ModelError("Nothing is trainable, so there is no gradient to check.")
    spec = StepSpec.of(model, batch.terms, batch.forms)
    program = TrainingProgram(StepGraph(model, spec), trainer.threads)
    program.run(batch)
    # With nothing learning, the user's nodes are not lowered. One seed gives both graphs the same noise.
    plain = EvalProgram(StepGraph(model, spec._replace(learning=frozenset())), trainer.threads)
    random, tensors = np.random.default_rng(0), {}
    gradients = {name: gradient.copy() for name, gradient in program.gradients.items()}

    def gradient_now(name: str) -> Array:
        program.run(batch)
        return np.asarray(program.gradients.get(name, np.zeros(())))

    for name in model.in_layer_order(model.trainable):
        weight = model.by_any_name[name].array
        gradient = gradients.pop(name, np.zeros_like(weight)).astype(np.float64)
        if not np.isfinite(gradient).all():
            raise DivergedError(
                f"The gradient of '{name}' is not finite on this batch, so it cannot be checked."
            )
        directions = [random.standard_normal(weight.shape), *([gradient] if gradient.any() else [])]
        again = functools.partial(gradient_now, name)
        found = [
            _Line(lambda: plain.run(batch)[0], again, weight, direction).compare(gradient)
            for direction in directions
        ]
        tensors[name] = max(found, key=lambda each: (not each.ok, each.measurable, each.error))
    nodes = (node for graph in walking.owners(model.contents.without_weights) for node in graph.node)
    on_purpose = any(walking.stops_gradient(node) or node.op_type in quantized_ops.STEPWISE for node in nodes)
    return GradientReport(tensors, _forward_error(trainer, model, batch), on_purpose)


class _Line:
    """The loss and its gradient, as one tensor moves along a direction."""

    def __init__(
        self, loss: Callable[[], float], gradient: Callable[[], Array], weight: Array, direction: Array
    ) -> None:
        self._loss, self._gradient, self._weight, self._start = loss, gradient, weight, weight.copy()
        self._direction = direction / math.sqrt(np.mean(direction**2))
        self._size = max(math.sqrt(np.mean(np.square(self._start, dtype=np.float64))), 0.1)
        self._centre = loss()

    def compare(self, gradient: Array) -> Comparison:
        analytic, norm = float(np.sum(gradient * self._direction)), math.sqrt(np.sum(gradient**2))
        rounding, tried = 3e-7 * max(abs(self._centre), 0.1), dict[float, Comparison]()
        for step in (self._size * fraction for fraction in _STEPS):
            numeric = (self._at(step, self._loss) - self._at(-step, self._loss)) / (2 * step)
            if math.isfinite(numeric):
                scale = max(abs(analytic), abs(numeric), norm)
                tried[step] = found = Comparison(analytic, numeric, rounding / step, scale)
                # Over a long step, the loss's bend can cancel an error that a shorter step has shown.
                refuted = any(shorter < step and not each.ok for shorter, each in tried.items())
                if found.error <= TOLERANCE and found.doubt < TOLERANCE * scale and not refuted:
                    return found._replace(doubt=0.0)
        rounding = max(rounding, self._rounding())
        tried = {step: each._replace(doubt=rounding / step) for step, each in tried.items()}
        clear = {step: each for step, each in tried.items() if each.doubt < 0.2 * each.scale}
        if all(each.ok for each in clear.values()):
            return min((clear or tried).values(), key=lambda each: each.doubt, default=_unmeasured(analytic))
        return self._by_integrals(clear, analytic)

    def _by_integrals(self, differences: dict[float, Comparison], analytic: float) -> Comparison:
        """A difference is the mean slope over its step. With kinks in between, that is not the slope at the
        centre. So it is compared with the mean of the gradient over that same step."""
        found = list[Comparison]()
        # Short steps cross the fewest kinks, so they come first, if they are clear of the rounding.
        for step in sorted(
            differences, key=lambda s: (max(differences[s].doubt / differences[s].scale, 3e-3), s)
        ):
            rough = self._integral(step, differences[step], _PIECES)
            # Integrate more finely only if the coarse integral's uncertainty could hide an error.
            hides = rough.ok and rough.error > 2 * TOLERANCE and rough.doubt > 1.5 * differences[step].doubt
            each = self._integral(step, differences[step], 8 * _PIECES) if hides else rough
            if each.ok and each.measurable and each.error + each.doubt / each.scale <= 4 * TOLERANCE:
                return each
            found += [each] if math.isfinite(each.doubt) else []
        agreeing = min(
            (each for each in found if each.ok), key=lambda each: each.doubt / each.scale, default=None
        )
        # A wrong rule is off by about the same over any step. A jump of the loss is not.
        for one, other in itertools.permutations(found, 2):
            gap, again = ((each.analytic - each.numeric) / each.scale for each in (one, other))
            refuted = agreeing and agreeing.error + agreeing.doubt / agreeing.scale < abs(gap) / 2
            if not one.ok and 2 / 3 < again / gap < 3 / 2 and not refuted:
                return one
        return agreeing or _unmeasured(analytic)

    def _integral(self, step: float, difference: Comparison, pieces: int) -> Comparison:
        slopes = [self._at(place, self._slope) for place in np.linspace(-step, step, pieces + 1)]
        mean = (sum(slopes) - (slopes[0] + slopes[-1]) / 2) / pieces
        doubt = difference.doubt + float(np.abs(np.diff(slopes)).sum()) / (2 * pieces)
        return Comparison(mean, difference.numeric, doubt, max(difference.scale, abs(mean)))

    def _rounding(self) -> float:
        """How far the loss strays from a straight line, over steps that are too short for it to bend."""
        places = [self._size * 1e-6 * count for count in (-2, -1, 1, 2)]
        changes = np.array([self._at(place, self._loss) - self._centre for place in places])
        if not np.isfinite(changes).all():
            return math.inf
        return 2 * float(np.abs(changes - np.polyval(np.polyfit(places, changes, 1), places)).max())

    def _slope(self) -> float:
        return float(np.sum(self._gradient() * self._direction))

    def _at(self, place: float, measure: Callable[[], float]) -> float:
        self._weight[...] = self._start + place * self._direction
        try:
            return measure()
        finally:
            self._weight[...] = self._start


def _unmeasured(analytic: float) -> Comparison:
    return Comparison(analytic, math.nan, math.inf, abs(analytic))


def _forward_error(trainer: Trainer, model: ModelState, batch: Batch) -> float:
    """Compares the training graph's outputs with the user's. Finite differences miss a wrong rewrite."""
    traced = Traced(modes.for_inference(model.runnable().skeleton), model.contents, model.trainable)
    if traced.g.draws:
        return 0.0  # Its outputs are random even in inference.
    names = {
        head.name for term in batch.terms for head in term.heads if not head.hidden
    } & traced.outputs.keys()
    if not names:
        return 0.0
    outputs = {name: traced.scores(name) for name in names}
    lowered = Executable(traced.to_model(outputs), model.contents.fed(), threads=trainer.threads).run(
        batch.feeds
    )
    own, errors = Forward(model, trainer.threads).run(batch.feeds), []
    for name in names:
        expected = (
            np.array([list(row.values()) for row in own[name]]) if isinstance(own[name], list) else own[name]
        )
        if isinstance(own[name], list):  # A dict's order is that of its keys, not of the columns.
            expected, lowered[name] = np.sort(expected), np.sort(lowered[name])
        finite = np.isfinite(expected)
        mask = batch.feeds.get("attention_mask")
        if mask is not None and expected.ndim == 3 and mask.shape == expected.shape[:2]:
            finite &= mask[..., None] != 0  # Fused kernels leave arbitrary numbers at the padding.
        same_shape = expected.shape == lowered[name].shape
        errors.append(
            np.abs(lowered[name][finite] - expected[finite]).max(initial=0)
            / np.abs(expected[finite]).max(initial=1e-6)
            if same_shape
            else 1
        )
    return float(np.max(errors))
