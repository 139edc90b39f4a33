"""`session.health`: how large each layer's activations, gradients and updates are, and what is wrong."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from ortlab.autodiff.values import FLOAT
from ortlab.base import tables
from ortlab.base.arrays import sum_of_squares
from ortlab.base.errors import UnknownNameError, suggestion
from ortlab.graph.signature import Array
from ortlab.inspection.layers import Site, sites_of
from ortlab.step.compiling import StepGraph, StepSpec
from ortlab.step.objective import Batch
from ortlab.step.programs import numbered
from ortlab.training.trainer import Trainer

if TYPE_CHECKING:
    from pandas import DataFrame

_NEARLY_ALL, _MOST = 0.9, 0.7  # Of a layer's units or values.
_ENOUGH = 16  # Values of a unit, below which it may be 0 in all by chance.
_GAIN, _LARGE = 25, 1e3
_FLAT_BEYOND = {
    "Tanh": (-0.99, 0.99),
    "Softsign": (-0.99, 0.99),
    "Sigmoid": (0.005, 0.995),
    "HardSigmoid": (0, 1),
}


class Layer(NamedTuple):
    """One layer in a `Health`. Sizes are root mean squares, and what a layer does not have is None.

    Attributes:
        node: The node's name.
        op: Its operator.
        activation: The size of its output.
        dead: The share of an activation function's units that are 0 for every sample.
        saturated: The share of its values that lie where the function is flat.
        gradient: The size of the gradient of its trainable weights.
        update: The size of their next update, as a share of their own size.
    """

    node: str
    op: str
    activation: float
    dead: float | None
    saturated: float | None
    gradient: float | None
    update: float | None


class Problem(NamedTuple):
    """One thing that `session.health` found wrong.

    Attributes:
        node: The node's name.
        kind: "dead", "saturated" or "exploding"; or "dying", if enough of the layer is left to go on.
        text: What is wrong and what may help, in words.
    """

    node: str
    kind: Literal["dead", "dying", "saturated", "exploding"]
    text: str

    def __str__(self) -> str:
        return self.text


class Health:
    """How each layer fares on one batch. Made by `session.health`, and shows as a table.

    `health[node]` looks up one of `layers` by name.

    Attributes:
        layers: A `Layer` for each node that has weights or is an activation function, in order.
        problems: A `Problem` for each of those that is dead, dying, saturated or exploding.
        step: How many steps the session had taken.
    """

    def __init__(self, layers: list[Layer], problems: list[Problem], step: int) -> None:
        self.layers, self.problems, self.step = layers, problems, step

    def __getitem__(self, node: str) -> Layer:
        by_node = {layer.node: layer for layer in self.layers}
        if node not in by_node:
            raise UnknownNameError(f"There is no layer {node!r}. {suggestion(str(node), by_node)}")
        return by_node[node]

    def to_frame(self) -> DataFrame:
        """Make a table of `layers`. It needs pandas.

        Returns:
            A DataFrame with a row for each layer.

        Example:
            >>> session = ortlab.Session(ortlab.toys.mlp([2, 4, 2]))
            >>> session.health(*ortlab.toys.points("xor")).to_frame().op.tolist()
            ['Gemm', 'Tanh', 'Gemm']
        """
        return tables.as_frame(self.layers, Layer._fields)

    def _table(self) -> tuple[list[list[str]], list[str]]:
        forms, ill = (".3g", ".0%", ".0%", ".2g", ".2g"), {problem.node for problem in self.problems}
        shown = [layer for at, layer in enumerate(self.layers) if at < 30 or layer.node in ill][:60]
        rows = [
            [
                *layer[:2],
                *(
                    "" if each is None else format(each, form)
                    for each, form in zip(layer[2:], forms, strict=True)
                ),
            ]
            for layer in shown
        ]
        more = [f"and {len(self.layers) - len(shown):,} more layers"] * (len(shown) < len(self.layers))
        header = ["Node", "Operator", "Activation", "Dead", "Saturated", "Gradient", "Update"]
        return [header, *rows], more + ([each.text for each in self.problems[:12]] or ["No problem found."])

    def __repr__(self) -> str:
        table, notes = self._table()
        return "\n".join([tables.as_text(table, 2), *(tables.shown(note, 400) for note in notes)])

    def _repr_html_(self) -> str:
        table, notes = self._table()
        return tables.as_html(table, 2, notes)


def examine(trainer: Trainer, batch: Batch) -> Health:
    return Examiner(trainer).examine(batch)


class Examiner:
    """Runs the graph of a training step with each layer's values as outputs, and keeps it for next time."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._key: object = None

    def examine(self, batch: Batch) -> Health:
        trainer, core = self._trainer, self._trainer.model
        with core.lock:
            if (key := (core.revision, core.trainable, batch.terms, batch.forms)) != self._key:
                self._build(batch)
                self._key = key
            results = list(self._bound.run(batch.named(self._targets)).values())
            values = batch.feeds | dict(zip(self._values, results, strict=False))
            gradients = dict(zip(self._learning, results[len(self._values) :], strict=False))
            weights = {name: core.by_any_name[name].array for name in gradients}
            sound = all(math.isfinite(sum_of_squares(each)) for each in gradients.values())
            updated = trainer.trial_update(gradients) if sound and gradients else {}
            norms = {
                name: _Squares(
                    weight.size,
                    sum_of_squares(weight),
                    sum_of_squares(gradients[name]),
                    sum_of_squares(updated[name] - weight) if updated else math.nan,
                )
                for name, weight in weights.items()
            }
            step = trainer.state.steps
        sites = [site for site in self._sites if site.after in values and values[site.after].size]
        with np.errstate(all="ignore"):
            layers = [_measure(site, values[site.after], norms) for site in sites]
            return Health(layers, list(_problems(sites, layers, values, batch)), step)

    def _build(self, batch: Batch) -> None:
        model = self._trainer.model
        graph = StepGraph(model, StepSpec.of(model, batch.terms, batch.forms))
        gradients = {
            tensor: each for tensor, each in graph.gradients.items() if tensor.name in model.trainable
        }
        self._sites, self._learning = sites_of(model.contents), [tensor.name for tensor in gradients]
        wanted = dict.fromkeys(name for site in self._sites for name in (site.before, site.after))
        self._values = [
            name
            for name in wanted
            if name in graph.values and name not in graph.inputs and graph.values[name].dtype == FLOAT
        ]
        outputs = [*(graph.values[name] for name in self._values), *gradients.values(), graph.loss]
        self._targets = [value.name for value in graph.targets]
        self._bound = graph.bind(numbered(outputs), {}, self._trainer.threads)


class _Squares(NamedTuple):
    """A weight's number of elements, and sums of squares."""

    elements: int
    weight: float
    gradient: float
    update: float


def _measure(site: Site, output: Array, norms: Mapping[str, _Squares]) -> Layer:
    dead = saturated = gradient = update = None
    if site.function and output.ndim:
        dead = float(np.mean(_by_unit(site, np.abs(output) < 1e-6).all(1)))
    if site.function in _FLAT_BEYOND:
        low, high = _FLAT_BEYOND[site.function]
        dead, saturated = dead if low < 0 else None, float(np.mean((output <= low) | (output >= high)))
    if own := [norms[name] for name in site.weights if name in norms]:
        total = _Squares(*map(sum, zip(*own, strict=True)))
        gradient = math.sqrt(total.gradient / total.elements)
        update = (
            math.sqrt(total.update / total.weight)
            if 0 < total.weight < math.inf and total.update >= 0
            else None
        )
    return Layer(site.node, site.op, _size(output), dead, saturated, gradient, update)


def _by_unit(site: Site, array: Array) -> Array:
    axis = 1 if site.channels_first and array.ndim > 1 else -1
    return np.moveaxis(array, axis, 0).reshape(array.shape[axis], -1)


def _size(array: Array) -> float:
    return math.sqrt(np.mean(np.square(array, dtype=np.float64)))


def _problems(
    sites: list[Site], layers: list[Layer], values: Mapping[str, Any], batch: Batch
) -> Iterator[Problem]:
    exploded = False  # Only the first layer is blamed: those after it inherit its size.
    wanted = max((_size(a) for each in batch.targets for a in each.arrays if a.dtype.kind == "f"), default=0)
    pairs = list(zip(sites, layers, strict=True))
    blocked = {site.owner for site, each in pairs if (each.dead or each.saturated or 0) >= _NEARLY_ALL}
    for site, layer in pairs:
        output, after = values[site.after], f", after '{site.owner}'," * (site.owner not in ("", site.node))
        name = f"'{site.node}'{after}"
        if not exploded and (how := _explosion(site, layer, values, wanted, site.node in blocked)):
            exploded = True
            yield Problem(site.node, "exploding", f"{name} is exploding: {how}")
        if site.is_last:
            continue  # A confident classifier ends in 0 and 1.
        if layer.dead and layer.dead >= (_NEARLY_ALL if _by_unit(site, output).shape[1] >= _ENOUGH else 1):
            if output.size >= _ENOUGH:
                text = (
                    f"{name} is dead: {layer.dead:.0%} of its units give 0 for every sample, so no gradient "
                    "passes them. Start again with a lower learning rate, or scale the inputs."
                )
                yield Problem(site.node, "dead", text)
        elif layer.dead and layer.dead >= _MOST and _by_unit(site, output).shape[1] >= 2 * _ENOUGH:
            text = (
                f"{name} is dying: {layer.dead:.0%} of its units give 0 for every sample, and the rest do "
                "all the work. If you trained it from the start, a lower learning rate may end better."
            )
            yield Problem(site.node, "dying", text)
        elif layer.saturated and layer.saturated >= _NEARLY_ALL and output.size >= _ENOUGH:
            text = (
                f"{name} is saturated: {layer.saturated:.0%} of its values lie where {site.function} is "
                "flat, so little gradient passes. Scale the inputs, or start again at a lower rate."
            )
            yield Problem(site.node, "saturated", text)
    # Gradients flow backwards, so the last layer with a bad one is nearest to the cause.
    for layer in () if exploded else reversed(layers):
        if layer.gradient is not None and not math.isfinite(layer.gradient):
            yield Problem(
                layer.node, "exploding", f"'{layer.node}' is exploding: its gradient is NaN or overflows."
            )
            break
        if layer.update is not None and layer.update > 3:
            how = f"its next update is {layer.update:.3g} times as large as its weights. Lower the rate."
            yield Problem(layer.node, "exploding", f"'{layer.node}' is exploding: {how}")
            break


def _explosion(site: Site, layer: Layer, values: Mapping[str, Any], target_size: float, blocked: bool) -> str:
    """By the median, since healthy transformers have a few huge activations."""
    if not math.isfinite(layer.activation):
        return "its output holds NaN or infinity. Go back to earlier weights, and lower the learning rate."
    output, given = values[site.after], values.get(site.before)
    if blocked and output.ndim:  # A large bias alone kills what follows, and makes nothing grow.
        output = (units := _by_unit(site, output)) - units.mean(1, keepdims=True)
    output = output.reshape(-1)
    typical = float(np.median(np.abs(output[:: output.size // 50_000 | 1])))
    if not site.weights or typical < _GAIN or (site.is_last and typical < _GAIN * target_size):
        return ""
    before = _size(given) if isinstance(given, np.ndarray) and given.dtype.kind == "f" else 1.0
    if typical > _GAIN * before:
        return (
            f"it turns values of about {before:.3g} into values of about {typical:.3g}. Its weights are too "
            "large: go back to earlier ones, and lower the learning rate or set clip_norm."
        )
    if typical > _LARGE:
        return f"its values have grown to about {typical:.3g}. Scale the inputs, or lower the learning rate."
    return ""
