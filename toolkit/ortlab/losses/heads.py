"""How a model's outputs end. A classifier that ends in probabilities is trained from its logits."""

from typing import Any, NamedTuple

from ortlab.analysis import labels
from ortlab.analysis.probabilities import Probabilities, Reader
from ortlab.autodiff.dims import Shape
from ortlab.model.traced import Traced


class Head(NamedTuple):
    """An output that a loss can work on.

    Attributes:
        squash: For probabilities, their `Probabilities.kind`. Otherwise empty.
        softmax_axis: The axis of the classes, where the graph shows it.
        classes: The labels of the columns, if the graph has its own.
        logarithmic: Whether it holds the logarithms of probabilities.
        doubtful: Whether the graph proves neither that it holds probabilities, nor that it is unbounded.
        hidden: Whether the output itself is only the place of the best score.
    """

    name: str
    shape: Shape | None
    squash: str
    softmax_axis: int | None
    classes: list[Any] | None
    logarithmic: bool = False
    doubtful: bool = False
    hidden: bool = False


def head_of(traced: Traced, name: str) -> Head:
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
    )


def probabilities_of(traced: Traced, head: Head, from_logits: bool | None) -> Probabilities | None:
    """None for logits. `from_logits` is the user's word, which outranks the graph's."""
    if from_logits:
        return None
    value, reader = traced.scores(head.name), Reader(traced.g)
    if head.logarithmic and from_logits is None:
        return reader.logarithms(value) or reader.taken_as_they_are(traced.g.Exp(value))
    if head.squash or from_logits is False:  # In training, a Dropout after them can hide the proof.
        return reader.probabilities(value) or reader.taken_as_they_are(value)
    return None
