"""Losses and metrics over a whole data set."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ortlab.base.errors import DataError, UsageError
from ortlab.base.typing import Metric
from ortlab.graph.signature import Array
from ortlab.losses.targets import Target
from ortlab.losses.term import Term, is_unsettled
from ortlab.model.state import ModelState
from ortlab.step.objective import Batch
from ortlab.training import metrics as standard
from ortlab.training.sources import Source
from ortlab.training.trainer import Trainer

Key = tuple[str, int]  # An output, and a term's place among those that are on it.


def add_parts(sums: list[list[float]], batch: Batch, parts: Sequence[float], repeats: int = 1) -> None:
    """Each loss counts by what it was divided by, so that a short batch weighs less."""
    sums += [[0.0, 0.0] for _ in range(len(parts) - len(sums))]
    for entry, part, term, target in zip(sums, parts, batch.terms, batch.targets, strict=False):
        if target.denominator:
            entry[0] += term.loss.scale * part * (1 if term.is_sum else target.denominator) / repeats
            entry[1] += target.denominator / repeats


def mean_loss(sums: list[list[float]]) -> float:
    if not sums or not all(denominator for _, denominator in sums):
        raise DataError("Every label in the data is ignored, or has the weight 0, so there is no loss.")
    return sum(total / denominator for total, denominator in sums)


class Seen(NamedTuple):
    """A batch's outputs and target, for the user's metrics, and the sample axis of each."""

    outputs: list[Array]
    target: Any
    output_axes: list[int]
    target_axis: int

    @property
    def output(self) -> Any:
        return self.outputs[0] if len(self.outputs) == 1 else tuple(self.outputs)


@dataclass
class Totals:
    """What batches add up to. `counts` are those of `training.metrics`."""

    sums: list[list[float]] = field(default_factory=list)
    counts: dict[Key, dict[str, Array]] = field(default_factory=dict)
    seen: dict[Key, list[Seen]] = field(default_factory=dict)

    def merge(self, other: "Totals") -> None:
        self.sums += [[0.0, 0.0] for _ in other.sums[len(self.sums) :]]
        for own, (total, denominator) in zip(self.sums, other.sums, strict=False):
            own[:] = own[0] + total, own[1] + denominator
        for key, counts in other.counts.items():
            self.count(key, counts)
        for key, seen in other.seen.items():
            self.seen.setdefault(key, []).extend(seen)

    def count(self, key: Key, counts: dict[str, Array]) -> None:
        """A metric that some batch lacks is dropped."""
        known = self.counts.get(key)
        self.counts[key] = (
            counts
            if known is None
            else {
                name: known[name] + each
                for name, each in counts.items()
                if name in known and known[name].shape == each.shape
            }
        )


def evaluate(trainer: Trainer, source: Source, metrics: Mapping[str, Metric]) -> dict[str, float]:
    return results(collect(trainer, source, bool(metrics)), metrics)


def collect(trainer: Trainer, source: Source, keep_outputs: bool) -> Totals:
    totals = Totals()
    with trainer.model.lock:  # One set of weights for all batches, also during a background run.
        for batch, repeats in whole_batches(trainer, source):
            _, parts, outputs, _ = trainer.eval_program(batch).run(batch)
            add_parts(totals.sums, batch, parts, repeats)
            names: list[str] = []
            for term, own, target in zip(batch.terms, outputs, batch.targets, strict=True):
                if term.reads_data:
                    key = term.heads[0].name, names.count(term.heads[0].name)
                    names.append(key[0])
                    counts = _counts(trainer.model, term, own[0], target)
                    totals.count(key, {name: each / repeats for name, each in counts.items()})
                    if keep_outputs:
                        totals.seen.setdefault(key, []).append(_seen(batch, term, own, target, repeats))
    return totals


def results(totals: Totals, metrics: Mapping[str, Metric]) -> dict[str, float]:
    """With several outputs, each metric's name starts with its output's."""
    found = {"loss": mean_loss(totals.sums)}
    outputs = list(dict.fromkeys(name for name, _ in totals.counts))
    for output in outputs:
        # Of several losses on one output, the one that judges it best speaks for it, whatever their order.
        key = max(
            (key for key in totals.counts if key[0] == output), key=lambda key: _merit(totals.counts[key])
        )
        own = standard.results_of(totals.counts[key])
        own |= {name: _measure(name, function, totals.seen[key]) for name, function in metrics.items()}
        found |= {f"{output}_{name}" if len(outputs) > 1 else name: each for name, each in own.items()}
    return found


def whole_batches(trainer: Trainer, source: Source) -> Iterator[tuple[Batch, int]]:
    """`source.whole()`. If no fit has settled the weights of balanced classes, they are this data's."""
    if not trainer.objective.needs_class_counts:
        yield from source.whole()
        return
    kept = [(batch.copy(), repeats) for batch, repeats in source.whole()] if source.count is None else None
    sizes: dict[Term, Any] = {}
    for batch, repeats in kept or source.whole():
        for term, target in zip(batch.terms, batch.targets, strict=True):
            if is_unsettled(term.loss):
                sizes[term] = sizes.get(term, 0) + term.class_sizes(target) / repeats
    for batch, repeats in kept or source.whole():
        targets = [
            term.rebalanced(target, sizes[term], batch.samples) if term in sizes else target
            for term, target in zip(batch.terms, batch.targets, strict=True)
        ]
        yield batch._replace(targets=tuple(targets)), repeats


def class_names(model: ModelState, term: Term) -> list[Any] | None:
    return model.preprocessor.classes.get(term.heads[0].name) or term.heads[0].classes


def _counts(model: ModelState, term: Term, output: Array, target: Target) -> dict[str, Array]:
    found, names = term.predictions(output, target), class_names(model, term)
    if found is None or (found.guessed and not names):
        return {}
    if found.task == "values":  # For a table's numbers, whose loss is in standard deviations.
        in_units = model.preprocessor.target is not None and model.preprocessor.target.kind == "numbers"
        return {"errors": standard.error_sums(found)} if in_units else {}
    counts = {
        "answers": standard.answer_counts(found),
        "one_class": np.array([found.task == "classes"], float),
    }
    if standard.are_masks(found):
        counts["masks"] = standard.class_counts(found)
    elif standard.are_tags(found) and names and not term.needs.next_token:
        counts["tags"] = standard.tag_counts(found, names)
    if np.isnan(output).any():  # An argmax over NaN picks the first class, which would pass for an answer.
        return {name: each * np.nan for name, each in counts.items()}
    return counts


def _merit(counts: Mapping[str, Array]) -> tuple[float, ...]:
    right, counted = np.nan_to_num(counts.get("answers", np.zeros(2)))
    return "answers" in counts, bool(np.any(counts.get("one_class", 0))), counted, right, len(counts)


def _seen(batch: Batch, term: Term, outputs: list[Array], target: Target, repeats: int) -> Seen:
    """It copies, since a loader may refill the target's buffer."""
    outputs = [np.atleast_1d(output) for output in outputs]
    axes = [
        min(head.sample_axis or 0, output.ndim - 1) for head, output in zip(term.heads, outputs, strict=True)
    ]
    if repeats > 1:
        samples = batch.samples
        target = term.take(target, np.arange(max(samples // repeats, 1)), samples)
        outputs = [
            output.take(np.arange(max(output.shape[axis] // repeats, 1)), axis)
            for output, axis in zip(outputs, axes, strict=True)
        ]
    given = term.given(target)
    if not isinstance(given, np.ndarray):
        return Seen(outputs, given, axes, 0)
    return Seen(outputs, np.array(given, ndmin=1), axes, term.sample_axis(target.form, given.ndim))


def _measure(name: str, function: Metric, batches: list[Seen]) -> float:
    """One call on all the data: F1 is not a mean over batches. Batches of unequal lengths are averaged."""
    first = batches[0]
    with contextlib.suppress(ValueError):
        columns = zip(*(each.outputs for each in batches), strict=True)
        outputs = [
            np.concatenate(parts, axis) for parts, axis in zip(columns, first.output_axes, strict=True)
        ]
        batches = [
            first._replace(outputs=outputs, target=_joined([b.target for b in batches], first.target_axis))
        ]
    values = [function(each.output, each.target) for each in batches]
    if any(np.ndim(value) or isinstance(value, str | None) for value in values):
        raise UsageError(f"The metric '{name}' must return one number, not {values[0]!r:.60}.")
    sizes = [each.outputs[0].shape[first.output_axes[0]] for each in batches]
    return float(np.average([float(value) for value in values], weights=sizes))


def _joined(parts: list[Any], axis: int) -> Any:
    """The targets of all batches. A torch function's may be lists, or tuples and dicts of them."""
    first = parts[0]
    if isinstance(first, dict):
        return {key: _joined([part[key] for part in parts], 0) for key in first}
    if isinstance(first, tuple):
        return tuple(_joined(list(column), 0) for column in zip(*parts, strict=True))
    if any(isinstance(part, list) for part in parts):
        return [row for part in parts for row in part]
    return None if first is None else np.concatenate(parts, axis)
