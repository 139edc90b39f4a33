"""Decides whether a user's own network gets a table's columns standardized, and a new head its target."""

from dataclasses import replace

import numpy as np

from ortlab.base.arrays import Array
from ortlab.base.errors import Error, UsageError, listing, warn
from ortlab.data.matching import Interface, arranged
from ortlab.data.preprocessor import TargetInfo
from ortlab.data.table.columns import spread_of
from ortlab.data.table.inputs import Matched
from ortlab.finetuning import scaling, surgery
from ortlab.finetuning.scaling import Units
from ortlab.graph.signature import FLOATS, Port
from ortlab.inference.forward import Forward
from ortlab.model.state import ModelState

# A new network copes with columns up to this size, down to this deviation, and this unlike in deviation.
_LARGEST, _SMALLEST, _MOST_UNLIKE = 20, 0.02, 30
_TRIED_ROWS = 256


def decide(
    model: ModelState,
    matched: Matched | None,
    kept: Array,
    labels: Array,
    target: TargetInfo | None,
    scale: bool | None,
    is_new: bool,
) -> TargetInfo | None:
    """Scales the graph where that is needed and safe, and returns `target` with its spread.

    The model `is_new` if it has not learned from any table yet, so that its scaling can still be replaced.
    A model of texts or pictures has no columns `matched`.
    """
    if scaling.is_scaled(model.contents) and not is_new:
        if scale is False:
            raise UsageError("scale=False comes too late: this model has learned from standardized columns.")
        return target
    if scaling.is_scaled(model.contents):
        if scale and target is model.preprocessor.target is not None:
            return target  # One more table for the same job.
        _adopt(model, {}, {})
        target = target and replace(target, spread=())
    if scale is False:
        return target
    contents, inputs, odd = model.contents, {}, []
    if matched:
        ports = [port for port in matched.ports if port.dtype in FLOATS]
        ports = [port for port in ports if scale or scaling.reaches_layers_as_it_is(contents.uses, port.name)]
        inputs = {port.name: _units(matched.values[port.name], kept, port) for port in ports}
        odd = _oddly_sized(matched, inputs, kept)
    output, outputs = (
        Interface.of(contents.without_weights.graph, contents.types, model.preprocessor).output,
        {},
    )
    if target and target.kind == "numbers" and scaling.ends_in_a_layer(contents, output):
        columns = labels[kept].reshape(len(kept), -1).T.astype(np.float64)
        units = Units(columns.mean(1), np.array([spread_of(each) for each in columns]))
        if (np.hypot(*units) > _LARGEST / 2).any() or (units.std < _SMALLEST).any():
            outputs = {output: units}
    if not (odd or outputs or (scale and inputs)):
        return target
    what = listing([*odd, *(target.columns if target and outputs else ())], 4)
    if not (
        scaling.looks_untrained(contents, model.head) and not _has_skill(model, matched, kept, labels, output)
        if matched
        else scaling.is_as_drawn(contents, model.head)
    ):
        outputs = {}  # What it has learned to predict keeps its units.
        if not scale:
            advice = "If it is new, give scale=True" if matched else "For a new head, call replace_head first"
            warn(
                f"The values of {what} are far from the size of 1, but are not scaled, since the model seems "
                f"to have been trained. {advice}. scale=False ends this warning."
            )
            return target
    inputs = inputs if odd or scale else {}
    _adopt(model, inputs, outputs)
    if not scale:
        warn(
            f"The values of {what} are far from the size of 1, and the {'model' if matched else 'head'} is "
            "untrained. So it now scales them to mean 0 and deviation 1 itself, also in the saved file. "
            "scale=False prevents that."
        )
    return replace(target, spread=tuple(outputs[output].std.tolist())) if target and outputs else target


def _adopt(model: ModelState, inputs: dict[str, Units], outputs: dict[str, Units]) -> None:
    with surgery.operating(model):
        model.adopt(scaling.rescaled(model.contents, inputs, outputs), model.trainable, "")


def _units(columns: list[Array], kept: Array, port: Port) -> Units:
    """Pixels share one mean and deviation: a corner that is nearly always blank must not be blown up."""
    means, variances = [], []
    for column in columns:
        for values in column[kept].reshape(len(kept), -1).T.astype(np.float64):
            values = values[~np.isnan(values)] if not np.isnan(values).all() else np.zeros(1)
            means.append(values.mean())
            variances.append(values.var())
    mean, std = np.array(means), np.sqrt(variances)
    shape = arranged(mean[None], port).shape[1:]
    bytes_ = len(mean) >= 64 and all(
        each.dtype.kind in "iu" and 0 <= each.min() <= each.max() < 256 for each in columns
    )
    if bytes_ or len(shape) > 2 or (len(shape) == 2 and min(shape) > 8):
        mean, std, shape = (
            mean.mean(keepdims=True),
            np.sqrt(np.mean(variances) + mean.var(keepdims=True)),
            (1,),
        )
    std = np.where(std > np.maximum(1e-7 * np.abs(mean), 1e-30), std, 1)
    return Units(mean.reshape(shape), std.reshape(shape))


def _oddly_sized(matched: Matched, inputs: dict[str, Units], kept: Array) -> list[str]:
    """The columns that are too large or too small. A rare yes among many no is neither."""
    odd = []
    for port, (mean, std) in inputs.items():
        names, columns = matched.names[port], matched.values[port]
        if mean.size != len(names):
            odd += names if np.hypot(mean, std).max() > _LARGEST or std.max() < _SMALLEST else []
            continue
        least = max(_SMALLEST, min(float(std.max()) / _MOST_UNLIKE, 0.2))
        for name, column, centre, spread in zip(names, columns, mean.flat, std.flat, strict=True):
            if np.hypot(centre, spread) > _LARGEST or (
                spread < least and np.ptp(column[kept] * 1.0) < 10 * least
            ):
                odd.append(name)
    return odd


def _has_skill(model: ModelState, matched: Matched, kept: Array, labels: Array, output: str) -> bool:
    """Whether the model, on the columns as they are, clearly beats always giving the usual answer.

    The weights of a small trained model can look like new ones.
    """
    rows = kept[:: len(kept) // _TRIED_ROWS + 1]
    try:
        found = Forward(model, 1).predict(matched.take(rows))
    except Error:  # `fit` will say what is wrong with the data.
        return False
    scores = np.reshape(found[output] if isinstance(found, dict) else found, (len(rows), -1)).astype(
        np.float64
    )
    truth = labels[rows]
    if len(rows) < 8 or not np.isfinite(scores).all():
        return False
    if truth.dtype.kind == "f" and scores.size == truth.size:
        truth = truth.reshape(scores.shape)
        if set(np.unique(truth)) == {0, 1} and (scores.min() < 0 or scores.max() > 1):
            scores = 0.5 + 0.5 * np.tanh(scores / 2)
        return bool(np.mean((scores - truth) ** 2) < 0.6 * truth.var(0).mean())
    if truth.ndim > 1:
        return False
    names, classes, counts = np.unique(truth, return_inverse=True, return_counts=True)
    classes = truth if truth.dtype.kind in "iu" else classes
    if scores.shape[1] == 1:
        scores = np.hstack([np.zeros_like(scores), scores])
    if not 0 <= classes.min() <= classes.max() < scores.shape[1] or len(names) < 2:
        return False
    are_probabilities = scores.min() >= 0 and np.allclose(scores.sum(1), 1, atol=1e-3)
    logits = np.log(scores + 1e-12) if are_probabilities else scores
    loss = np.mean(np.logaddexp.reduce(logits, 1) - logits[np.arange(len(rows)), classes])
    return bool(loss < 0.8 * -np.sum(counts / len(rows) * np.log(counts / len(rows))))
