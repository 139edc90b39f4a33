"""Losses and metrics over a whole data set."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ortlab.base.errors import DataError, UsageError
from ortlab.base.typing import Metric
from ortlab.graph.signature import Array
from ortlab.losses.penalty import Penalty
from ortlab.step.objective import Batch
from ortlab.training.engine import Engine
from ortlab.training.sources import Source


def as_metrics(given: Any) -> dict[str, Metric]:
    """Functions `(output, target)`, alone, in a list or in a dict. Accuracy is always reported."""
    if not isinstance(given, Mapping | list | tuple):
        given = [] if given is None else [given]
    pairs = (
        given.items()
        if isinstance(given, Mapping)
        else [(getattr(each, "__name__", "metric"), each) for each in given]
    )
    metrics: dict[str, Metric] = {}
    for name, function in pairs:
        if isinstance(function, str) and function == "accuracy":
            continue
        if not callable(function):
            raise UsageError(f"A metric is 'accuracy' or a function (output, target), not {function!r:.60}.")
        if name in metrics or name == "loss":
            raise UsageError(f"The name '{name}' is taken. Pass the metrics as a dict by name.")
        metrics[str(name)] = function
    return metrics


def add_parts(sums: list[list[float]], batch: Batch, parts: Sequence[float], repeats: int = 1) -> None:
    """Each loss counts by what it was divided by, so that a short batch weighs less."""
    sums += [[0.0, 0.0] for _ in range(len(parts) - len(sums))]
    for entry, part, term, target in zip(sums, parts, batch.terms, batch.targets, strict=False):
        if target.weight:
            entry[0] += (
                term.loss.scale * part * (1 if term.loss.reduction == "sum" else target.weight) / repeats
            )
            entry[1] += target.weight / repeats


def mean_loss(sums: list[list[float]]) -> float:
    if not sums or not all(weight for _, weight in sums):
        raise DataError("Every label in the data is ignored, so there is no loss.")
    return sum(total / weight for total, weight in sums)


class _Seen(NamedTuple):
    """A batch's output and target, for the metrics, and the sample axis of each."""

    output: Array
    target: Any
    axes: tuple[int, int]

    @classmethod
    def of(cls, output: Array, targets: Sequence[Array], axis: int, repeats: int) -> "_Seen":
        """It copies, since a loader may refill the target's buffer."""
        output = np.atleast_1d(output)
        axis = min(axis, output.ndim - 1)
        share = np.arange(max(output.shape[axis] // repeats, 1))
        target, own = np.atleast_1d(targets[0]) if targets else None, axis
        if target is not None:
            own = axis if target.shape[axis : axis + 1] == (output.shape[axis],) else max(axis - 1, 0)
            target = target.take(np.arange(max(target.shape[own] // repeats, 1)), own)
        return cls(output.take(share, axis), target, (axis, own))


def evaluate(engine: Engine, source: Source, metrics: Mapping[str, Metric]) -> dict[str, float]:
    sums: list[list[float]] = []
    hits: dict[str, Any] = defaultdict(lambda: np.zeros(2))
    kept: dict[str, list[_Seen]] = defaultdict(list)
    with engine.model.lock:  # One set of weights for all batches, also during a background run.
        for batch, repeats in source.whole():
            _, parts, outputs = engine.eval_program(batch).run(batch)
            add_parts(sums, batch, parts, repeats)
            by_output = {
                each[0].heads[0].name: each
                for each in zip(batch.terms, outputs, batch.targets, strict=True)
                if not isinstance(each[0].loss, Penalty)  # It reads no output.
            }
            for name, (term, output, target) in by_output.items():
                prefix = f"{name}_" if len(by_output) > 1 else ""
                if counts := term.loss.hits(output, term.heads[0], target):
                    # An argmax over NaN picks the first class, which would pass for an answer.
                    hits[prefix] += (
                        np.array([np.nan if np.isnan(output).any() else counts[0], counts[1]]) / repeats
                    )
                if metrics:
                    axis = engine.forward.output_axes.get(name) or 0
                    kept[prefix].append(_Seen.of(output, target.arrays[:1], axis, repeats))
    results = {"loss": mean_loss(sums)} | {
        f"{prefix}accuracy": float(right / total) for prefix, (right, total) in hits.items()
    }
    for prefix, pairs in kept.items():
        results |= {prefix + name: _measure(name, function, pairs) for name, function in metrics.items()}
    return results


def _measure(name: str, function: Metric, batches: list[_Seen]) -> float:
    """One call on all the data: F1 is not a mean over batches. Ragged batches are averaged."""
    pairs, (axis, own) = [(each.output, each.target) for each in batches], batches[0].axes
    outputs, targets = zip(*pairs, strict=True)
    if len({output.shape[:axis] + output.shape[axis + 1 :] for output in outputs}) == 1:
        pairs = [
            (np.concatenate(outputs, axis), None if targets[0] is None else np.concatenate(targets, own))
        ]
    values = [function(output, target) for output, target in pairs]
    if any(np.ndim(value) or isinstance(value, str | None) for value in values):
        raise UsageError(f"The metric '{name}' must return one number, not {values[0]!r:.60}.")
    return float(
        np.average([float(value) for value in values], weights=[output.shape[axis] for output, _ in pairs])
    )
