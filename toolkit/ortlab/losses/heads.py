"""How a model's outputs end. A classifier that ends in probabilities is trained from its logits."""

from typing import Any, NamedTuple

import numpy as np

from ortlab.analysis import labels
from ortlab.analysis.probabilities import Probabilities, Reader
from ortlab.autodiff.dims import Shape
from ortlab.base.errors import DataError, UsageError, listing
from ortlab.graph.signature import Array
from ortlab.model.traced import Traced


class Head(NamedTuple):
    """An output that a loss can work on.

    Attributes:
        activation: For probabilities, their `Probabilities.kind`. Otherwise empty.
        softmax_axis: The axis of the classes, where the graph shows it.
        classes: The labels of the columns, if the graph has its own.
        logarithmic: Whether it holds the logarithms of probabilities.
        doubtful: Whether the graph proves neither that it holds probabilities, nor that it is unbounded.
        hidden: Whether the output itself is only the place of the best score.
        sample_axis: Where its samples lie, if that is known.
    """

    name: str
    shape: Shape | None
    activation: str
    softmax_axis: int | None
    classes: list[Any] | None
    logarithmic: bool = False
    doubtful: bool = False
    hidden: bool = False
    sample_axis: int | None = None

    @property
    def rank(self) -> int:
        if self.shape is None:
            raise UsageError(f"The rank of the output '{self.name}' shows only in a run. Take a step first.")
        return len(self.shape)

    def columns(self, given: Array) -> Array:
        """For a graph that names its classes, the column of each label."""
        if self.classes is None:
            return given
        columns = {label: at for at, label in enumerate(self.classes)}
        found = given.reshape(-1).tolist()
        for label in found:
            if label not in columns:
                raise DataError(
                    f"The target holds the label {label!r}, but the model's classes are "
                    f"{listing(self.classes, 12)}."
                )
        return np.array([columns[label] for label in found]).reshape(given.shape)

    def class_count(self, shape: tuple[int, ...], rank: int, axis: int | None = None) -> int:
        """How many classes labels of this rank can name, where the output has this `shape`."""
        axis = self.softmax_axis if axis is None else axis
        if axis is None or not -len(shape) <= axis < len(shape):
            # Images have their classes first, and texts last.
            last = max((at for at, size in enumerate(shape) if size > 1), default=0)
            axis = 1 if len(shape) > 3 and rank > 1 else last
        return shape[axis] if shape else 1


def head_of(traced: Traced, name: str, sample_axis: int | None = None) -> Head:
    value, reader = traced.scores(name), Reader(traced.g)
    plain = reader.probabilities(value)
    found, choice = plain or reader.logarithms(value), labels.choice(traced.g, traced.values[name])
    hidden = choice is not None and choice.scores is value
    return Head(
        name,
        value.shape,
        plain.kind if plain else "",
        choice.axis if choice and hidden else found.axis if found else None,
        labels.classes_of(traced.g, traced.outputs, name, value) if name in traced.outputs else None,
        logarithmic=found is not plain,
        doubtful=not found and not reader.is_linear(value),
        hidden=hidden,
        sample_axis=sample_axis,
    )


def probabilities_of(traced: Traced, head: Head, from_logits: bool | None) -> Probabilities | None:
    """None for logits. `from_logits` is the user's word, which outranks the graph's."""
    if from_logits:
        return None
    value, reader = traced.scores(head.name), Reader(traced.g)
    if head.logarithmic and from_logits is None:
        return reader.logarithms(value) or reader.taken_as_they_are(traced.g.Exp(value))
    if head.activation or from_logits is False:  # In training, a Dropout after them can hide the proof.
        return reader.probabilities(value) or reader.taken_as_they_are(value)
    return None
