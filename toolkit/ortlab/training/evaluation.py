"""Losses and metrics over a whole data set."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ortlab.data.batches import Arrays, Ready
from ortlab.errors import DataError, UsageError
from ortlab.graph.signature import Array
from ortlab.step.objective import Batch
from ortlab.training.engine import Engine

Metric = Callable[[Array, Any], float]


def as_metrics(given: Any) -> dict[str, Metric]:
    """Functions `(output, target)`, alone, in a list or in a dict. Accuracy needs no asking."""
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
            entry[0] += term.loss.scale * part * target.weight / repeats
            entry[1] += target.weight / repeats


def mean_loss(sums: list[list[float]]) -> float:
    if not sums or not all(weight for _, weight in sums):
        raise DataError("Every label in the data is ignored, so there is no loss.")
    return sum(total / weight for total, weight in sums)


def evaluate(engine: Engine, source: Arrays | Ready, metrics: Mapping[str, Metric]) -> dict[str, float]:
    sums: list[list[float]] = []
    hits: dict[str, Any] = defaultdict(lambda: np.zeros(2))
    kept: dict[str, list[tuple[Array, Any]]] = defaultdict(list)
    with engine.model.core.lock:  # One set of weights for all batches, also during a background run.
        for batch, repeats in source.whole():
            _, parts, outputs = engine.eval_program(batch).run(batch)
            add_parts(sums, batch, parts, repeats)
            by_output = {
                each[0].heads[0].name: each for each in zip(batch.terms, outputs, batch.targets, strict=True)
            }
            for name, (term, output, target) in by_output.items():
                prefix = f"{name}_" if len(by_output) > 1 else ""
                if counts := term.loss.hits(output, term.heads[0], target):
                    hits[prefix] += np.array(counts) / repeats
                if metrics:
                    rows = slice(None if repeats == 1 else 1)
                    kept[prefix].append(
                        (
                            output[rows] if output.ndim else output[None],
                            target.arrays[0][rows] if target.arrays else None,
                        )
                    )
    results = {"loss": mean_loss(sums)} | {
        f"{prefix}accuracy": float(right / total) for prefix, (right, total) in hits.items()
    }
    for prefix, pairs in kept.items():
        results |= {prefix + name: _measure(name, function, pairs) for name, function in metrics.items()}
    return results


def _measure(name: str, function: Metric, pairs: list[tuple[Array, Any]]) -> float:
    """One call on all the data, since F1 and the like are no means. Ragged batches are averaged."""
    outputs, targets = zip(*pairs, strict=True)
    if len({output.shape[1:] for output in outputs}) == 1:
        pairs = [(np.concatenate(outputs), None if targets[0] is None else np.concatenate(targets))]
    values = [function(output, target) for output, target in pairs]
    if any(np.ndim(value) or isinstance(value, str | None) for value in values):
        raise UsageError(f"The metric '{name}' must return one number, not {values[0]!r:.60}.")
    return float(np.average([float(value) for value in values], weights=[len(output) for output, _ in pairs]))
