"""Compares gradients with finite differences."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ortlab.errors import ModelError
from ortlab.graph import modes, walking
from ortlab.graph.signature import Array
from ortlab.inference.forward import Forward
from ortlab.model.model import Model
from ortlab.model.traced import Traced
from ortlab.runtime.bound import BoundGraph
from ortlab.step.compiling import StepGraph, StepSpec
from ortlab.step.objective import Batch
from ortlab.step.programs import EvalProgram, TrainingProgram
from ortlab.training.engine import Engine

TOLERANCE = 0.01
_STEPS = [3e-3, 1e-3, 3e-4, 1e-4, 3e-5, 1e-2, 3e-2, 1e-1]  # Relative to the weights, best first.


class Comparison(NamedTuple):
    """One slope of the loss, by the gradient and by differences. `doubt` bounds the latter's error."""

    analytic: float
    numeric: float
    doubt: float
    scale: float

    @property
    def error(self) -> float:
        return abs(self.analytic - self.numeric) / self.scale if self.scale else 0.0

    @property
    def ok(self) -> bool:
        return abs(self.analytic - self.numeric) <= TOLERANCE * self.scale + self.doubt

    @property
    def measurable(self) -> bool:
        """False where the slope is too small to show in float32, so that `ok` says little."""
        return self.doubt <= 0.2 * self.scale


@dataclass(frozen=True, repr=False)
class GradientReport:
    """`tensors` has each parameter's worst comparison. `forward_error` is how far the graph that
    trains strays from the user's own, relative to the size of the outputs."""

    tensors: dict[str, Comparison]
    forward_error: float
    stops_gradients: bool

    @property
    def ok(self) -> bool:
        return self.forward_error <= 1e-3 and all(each.ok for each in self.tensors.values())

    def __repr__(self) -> str:
        width = max(map(len, self.tensors), default=0)
        lines = ["The gradients agree with finite differences." if self.ok else "The gradients are WRONG."]
        if self.stops_gradients and not self.ok:
            lines[0] = (
                "The gradients differ from finite differences. This graph stops some on purpose "
                "(detach, no_grad or padding_idx), so the weights before those places are bound to differ."
            )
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
            )
            lines.append(f"  {name:<{width}}  {each.analytic:>10.3g} against {each.numeric:<10.3g} {verdict}")
        return "\n".join(lines)


def check(engine: Engine, batch: Batch) -> GradientReport:
    """Moves each tensor of a copy along its gradient and along a random direction."""
    model = engine.model.copy()
    if not model.trainable:
        raise ModelError("Nothing is trainable, so there is no gradient to check.")
    spec = StepSpec.of(model, batch.terms, batch.forms)
    program = TrainingProgram(StepGraph(model, spec), engine.threads)
    program.run(batch)
    # With nothing learning, the user's nodes are not lowered. One seed gives both graphs the same noise.
    plain = EvalProgram(StepGraph(model, spec._replace(learning=frozenset())), engine.threads)
    random, tensors = np.random.default_rng(0), {}
    for name in model.trainable:
        weight = model.parameters[name].tensor.array
        gradient = program.gradients.get(name, np.zeros_like(weight)).astype(np.float64)
        directions = [random.standard_normal(weight.shape), *([gradient] if gradient.any() else [])]
        found = [
            _compare(lambda: plain.run(batch)[0], weight, gradient, direction) for direction in directions
        ]
        tensors[name] = max(found, key=lambda each: (not each.ok, each.measurable, each.error))
    nodes = (node for graph in walking.owners(model.core.contents.without_weights) for node in graph.node)
    return GradientReport(
        tensors, _forward_error(engine, model, batch), any(map(walking.stops_gradient, nodes))
    )


def _compare(loss: Callable[[], float], weight: Array, gradient: Array, direction: Array) -> Comparison:
    direction = direction / math.sqrt(np.mean(direction**2))
    start, centre = weight.copy(), loss()
    analytic, size = float(np.sum(gradient * direction)), max(math.sqrt(np.mean(np.square(start))), 0.1)
    norm = math.sqrt(np.sum(gradient**2))

    def comparison(numeric: float, doubt: float) -> Comparison:
        return Comparison(analytic, numeric, doubt, max(abs(analytic), abs(numeric), norm))

    slopes: dict[float, tuple[float, float]] = {}
    for fraction in _STEPS:
        step, sides = size * fraction, []
        for sign in (1, -1):
            weight[...] = start + sign * step * direction
            sides.append(sign * (loss() - centre) / step)
        weight[...] = start
        central, noise = sum(sides) / 2, 3e-7 * max(abs(centre), 0.1) / step
        if not math.isfinite(central):
            continue
        # With a kink close by, only the other side is smooth. Over a long step one side proves nothing.
        for numeric in (central, *sides) if fraction <= _STEPS[0] else (central,):
            if (result := comparison(numeric, 0.0)).ok and noise < TOLERANCE * result.scale:
                return result
        slopes[step] = central, noise
    # No clean agreement. Take the step that the next longer one, and all shorter ones, confirm best.
    best, ordered = Comparison(analytic, math.nan, math.inf, 1.0), [slopes[step] for step in sorted(slopes)]
    for at, (numeric, noise) in enumerate(ordered[:-1]):
        strays = [abs(numeric - other) - other_noise for other, other_noise in ordered[:at]]
        doubt = 2 * (max([abs(numeric - ordered[at + 1][0]), *strays]) + noise)
        if doubt < best.doubt:
            best = comparison(numeric, doubt)
    return best


def _forward_error(engine: Engine, model: Model, batch: Batch) -> float:
    """A wrong rewrite has a gradient that is right for itself. Only the user's own nodes show it up."""
    traced = Traced(
        modes.for_inference(model.core.runnable().skeleton), model.core.contents, model.core.trainable
    )
    if traced.g.draws:
        return 0.0  # Its outputs are random even in inference.
    names = {head.name for term in batch.terms for head in term.heads}
    outputs = {name: traced.scores(name) for name in names}
    lowered = BoundGraph(traced.to_model(outputs), model.core.contents.fed(), threads=engine.threads).run(
        batch.feeds
    )
    own, errors = Forward(model, engine.threads).run(batch.feeds), []
    for name in names:
        expected = (
            np.array([list(row.values()) for row in own[name]]) if isinstance(own[name], list) else own[name]
        )
        if isinstance(own[name], list):  # A dict's order is that of its keys, not of the columns.
            expected, lowered[name] = np.sort(expected), np.sort(lowered[name])
        finite = np.isfinite(expected)
        same_shape = expected.shape == lowered[name].shape
        errors.append(
            np.abs(lowered[name][finite] - expected[finite]).max(initial=0)
            / np.abs(expected[finite]).max(initial=1e-6)
            if same_shape
            else 1
        )
    return float(np.max(errors))
