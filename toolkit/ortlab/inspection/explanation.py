"""Which columns, words or patches moved one prediction."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ortlab.base import tables
from ortlab.base.arrays import Array
from ortlab.base.errors import DivergedError, ModelError, UnknownNameError, suggestion
from ortlab.inference.classification import Scores, probabilities_of
from ortlab.inspection import explanation_html
from ortlab.inspection.ablation import Parts, parts_of
from ortlab.training.trainer import Trainer

_BATCH, _LISTED = 16, 12


class Explanation:
    """What each part of a sample added to one prediction. It shows as a picture.

    Attributes:
        kind: "columns", "words" or "patches".
        label: The class or the target that is explained.
        prediction: For the whole sample, that class's probability or that target's value.
        names: The name of each column, each word, or the place of each patch.
        scores: How far `prediction` falls when a part is left out, so a part that speaks for it is positive.
            A pandas Series by name, or for patches an array by row and column.
    """

    def __init__(self, parts: Parts, label: str, values: Array, is_probability: bool) -> None:
        import pandas

        self.kind, self.label, self.prediction, self.names = parts.kind, label, float(values[0]), parts.names
        self._drops, self._is_probability = values[0] - values[1:], is_probability
        self._details, self._pixels = parts.details, parts.pixels
        self.scores: Any = (
            self._drops.reshape(parts.grid) if parts.grid else pandas.Series(self._drops, parts.names)
        )

    def __repr__(self) -> str:
        rows = [(self.names[at], self._change(at)) for at in self._largest(_LISTED)]
        return f"{self._title()}\n{tables.as_text([(self.kind, 'added'), *rows], left=1)}"

    def _repr_html_(self) -> str:
        shares = self._drops / (np.abs(self._drops).max() or 1)
        changes = [self._change(at) for at in range(len(shares))]
        if self._pixels is not None:
            body = explanation_html.patches(self._pixels, shares.reshape(self.scores.shape), changes)
        elif self.kind == "words":
            body = explanation_html.words(self.names, self._details, shares, changes)
        else:
            rows = [
                (self.names[at], self._details[at], shares[at], changes[at])
                for at in self._largest(2 * _LISTED)
            ]
            body = explanation_html.bars(rows, len(shares) - len(rows))
        legend = (
            ("speaks for it", "speaks against it") if self._is_probability else ("raises it", "lowers it")
        )
        return explanation_html.framed(
            self._title(), body, legend, self._change(self._largest(1)[0]).lstrip("+-")
        )

    def _largest(self, count: int) -> list[int]:
        return list(np.argsort(-np.abs(self._drops), kind="stable")[:count].tolist())

    def _title(self) -> str:
        value = f"{self.prediction:.1%}" if self._is_probability else f"{self.prediction:,.5g}"
        prefix = "class " if self._is_probability and self.label.isdecimal() else ""
        return f"{prefix}{tables.shown(self.label, 60)}: {value}"

    def _change(self, part: int) -> str:
        drop = self._drops[part]
        return f"{100 * drop:+.3g} points" if self._is_probability else f"{drop:+,.4g}"


def explain(trainer: Trainer, sample: Any, label: str | int | None) -> Explanation:
    model, record = trainer.model, trainer.model.preprocessor
    with model.lock:  # One set of weights for all parts, also during a background run.
        forward, scores = trainer.forward, Scores.of(model.contents, record)
        if scores.are_features(record):
            raise ModelError(f"explain needs a prediction, and the output '{scores.output}' holds features.")
        parts = parts_of(sample, model, forward.encoder)
        every, size = list(range(-1, len(parts.names))), 1 if scores.one_by_one else _BATCH
        batches = (every[at : at + size] for at in range(0, len(every), size))
        values = np.concatenate(
            [_rows(forward.predict(parts.without(each)), scores, len(each)) for each in batches]
        )
    if not np.isfinite(values).all():
        raise DivergedError("The model's output holds NaN or infinity, so there is nothing to explain.")
    kind = record.target.kind if record.target else None
    if kind is None and scores.form == "logits" and not record.classes:  # Then only the loss can tell.
        term = trainer.objective.terms((scores.output,))[0]
        kind = "numbers" if term.class_count((1, values.shape[1]), 1) in (None, 1) else "classes"
    known: Any = record.columns.get(scores.output) or (record.target.columns if record.target else ())
    if kind != "numbers":
        known = record.classes.get(scores.output) or scores.classes or ()
        values = probabilities_of(values, scores.form, values.shape[1] == 1 or kind == "labels")
        values = np.hstack([1 - values, values]) if values.shape[1] == 1 else values
    names = [str(each) for each in (known if len(known) == values.shape[1] else range(values.shape[1]))]
    if label is not None and str(label) not in names:
        raise UnknownNameError(f"The model predicts no {label!r}. {suggestion(str(label), names)}")
    column = (
        names.index(str(label)) if label is not None else 0 if kind == "numbers" else int(values[0].argmax())
    )
    title = scores.output if kind == "numbers" and names == ["0"] else names[column]
    return Explanation(parts, title, values[:, column], kind != "numbers")


def _rows(result: Any, scores: Scores, count: int) -> Array:
    values = result[scores.output] if isinstance(result, Mapping) else result
    if isinstance(values, list):  # From a ZipMap.
        values = [list(row.values()) for row in values]
    if sum(size > 1 for size in np.shape(values)[1:]) > 1 or np.shape(values)[:1] != (count,):
        raise ModelError(
            f"explain needs one row of scores for a sample, but '{scores.output}' has shape "
            f"{list(np.shape(values))}."
        )
    return np.reshape(values, (count, -1)).astype(np.float64)
