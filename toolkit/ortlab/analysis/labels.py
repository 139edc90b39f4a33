"""Finds the scores behind a predicted label, and the labels that a classifier gives its classes."""

from typing import Any, NamedTuple

from ortlab.autodiff.recording import Recorder
from ortlab.autodiff.values import FLOAT, Value

_PASSING = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Cast", "Concat")


class Choice(NamedTuple):
    """A value is the place of the best of `scores` along `axis`, or else its entry in `classes`."""

    scores: Value
    axis: int
    classes: list[Any] | None


def choice(g: Recorder, value: Value) -> Choice | None:
    classes = None
    while True:
        op, inputs, form = g.call_of(value)
        ranks = op == "TopK" and form.get("largest", 1) and value.dtype != FLOAT
        if (op == "ArgMax" or ranks) and inputs[0].dtype in (FLOAT, 0):
            return Choice(inputs[0], form.get("axis", -1 if ranks else 0), classes)
        if op == "Gather" and classes is None and (classes := _table(g, inputs[0])) is not None:
            value = inputs[1]
        elif op in _PASSING and (op != "Concat" or len(inputs) == 1):
            value = inputs[0]
        else:
            return None


def _table(g: Recorder, value: Value) -> list[Any] | None:
    if value.constant is not None:
        return list(value.constant.tolist()) if value.constant.ndim == 1 else None
    op, _, form = g.call_of(value)
    texts = form["value"].string_data if op == "Constant" and "value" in form else ()
    return [text.decode(errors="replace") for text in texts] or None


def classes_of(g: Recorder, outputs: dict[str, Value], name: str, scores: Value) -> list[Any] | None:
    """The label of each class of the output `name`, unless they are just 0, 1, 2 and so on."""
    op, _, form = g.call_of(outputs[name])
    if op == "ai.onnx.ml::ZipMap":
        found = form.get("classlabels_int64s") or form.get("classlabels_strings")
    elif op.startswith("ai.onnx.ml::") and op.endswith("Classifier"):
        found = next(
            (labels for key, labels in form.items() if key.startswith("classlabels") and labels), None
        )
    else:
        tables = [each.classes for value in outputs.values() if (each := choice(g, value)) and each.classes]
        own = choice(g, outputs[name])
        floats = sum(value.dtype in (FLOAT, 0) for value in outputs.values())
        found = own.classes if own else tables[0] if len(tables) == floats == 1 else None
        columns = scores.shape[-1] if scores.shape else None  # One score is enough for two classes.
        if found and isinstance(columns, int) and len(found) not in (*(scores.shape or ()), max(columns, 2)):
            return None
    return None if not found or list(found) == list(range(len(found))) else list(found)
