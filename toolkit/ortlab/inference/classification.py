"""Names and probabilities from a classifier's output."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ortlab.analysis import labels
from ortlab.analysis.probabilities import Reader
from ortlab.base.arrays import as_array
from ortlab.base.errors import DivergedError, ModelError
from ortlab.base.packing import SMALL
from ortlab.data.encoder import Feeds
from ortlab.data.preprocessor import Preprocessor
from ortlab.data.text import TextPreparation
from ortlab.data.whole import open_inputs
from ortlab.finetuning.last_layer import main_output
from ortlab.graph import reading, writing
from ortlab.graph.external import glance
from ortlab.graph.signature import Array
from ortlab.inference.calling import Caller
from ortlab.model.contents import Contents
from ortlab.model.traced import Traced

Entry = dict[str, str | float]
_BATCH, _ROWS = 32, 4096
# They round a whole batch by one range, so that a sample's scores would depend on the others.
_DYNAMIC = frozenset({"DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM"})
_FEATURES = ("last_hidden_state", "sentence_embedding", "token_embeddings", "pooler_output")


class Scores(NamedTuple):
    """What the graph shows of a classifier's output.

    Attributes:
        form: "logits", "probabilities" or "logarithms".
        classes: The graph's own labels, as scikit-learn's models have them.
        one_by_one: Whether a sample's scores depend on its batch.
        hidden: Whether the graph gives only the best class, and no scores.
    """

    output: str
    form: str
    classes: list[Any] | None
    one_by_one: bool
    hidden: bool = False

    @classmethod
    def of(cls, contents: Contents, record: Preprocessor) -> "Scores":
        traced = Traced(contents.without_weights, contents)
        output = next((name for name in record.classes if name in traced.outputs), None)
        output = output or main_output(contents)
        if output not in traced.outputs:
            return cls(next(iter(traced.outputs)), "logits", None, False, hidden=True)
        reader, value = Reader(traced.g), traced.scores(output)
        form = "probabilities" if reader.probabilities(value) else "logits"
        if form == "logits" and reader.logarithms(value):
            form = "logarithms"
        one_by_one = any(node.op in _DYNAMIC for node in contents.uses.nodes)
        return cls(output, form, labels.classes_of(traced.g, traced.outputs, output, value), one_by_one)

    def are_features(self, record: Preprocessor) -> bool:
        return self.output in _FEATURES and self.output not in record.classes

    def read(self, result: Any) -> tuple[Array, list[Any] | None]:
        """The output among a call's results, and the graph's own labels."""
        values = result[self.output] if isinstance(result, Mapping) else result
        if isinstance(values, list) and values and isinstance(values[0], Mapping):  # From a ZipMap.
            return np.array([list(row.values()) for row in values]), list(values[0])
        array = as_array(values, "The output")
        return array if self.hidden else array.astype(np.float64), self.classes


class Outline:
    """Enough of a file for `Scores`: its graph, and its small tensors."""

    def __init__(self, opened: reading.Opened) -> None:
        self._skeleton, tensors, self._unread = opened
        self._large = {name for name, each in tensors.items() if each.size > SMALL}
        self._arrays = {
            name: np.broadcast_to(np.float32(0), each.shape) if name in self._large else glance(each)
            for name, each in tensors.items()
        }

    def contents(self) -> Contents:
        graph = writing.with_weights_as_inputs(self._skeleton, self._arrays, self._large)
        for output, declared in zip(graph.graph.output, self._skeleton.graph.output, strict=True):
            output.type.CopyFrom(declared.type)
        return Contents(graph, [], self._unread)


def classify(caller: Caller, scores: Scores, raw: Any, top: int | None) -> list[list[Entry]]:
    record, preparation = caller.encoder.preprocessor, caller.encoder.preparation_for(raw)
    if scores.hidden:
        raise ModelError("The model gives only its best class, and no scores. Call the predictor itself.")
    if scores.are_features(record):
        raise ModelError(
            f"The model's output '{scores.output}' holds features, and no classes. Call the predictor "
            "itself, or give the model classes with replace_head, and train it."
        )
    if record.target is not None and record.target.kind == "numbers":
        raise ModelError("This model predicts numbers, and no classes. Call the predictor itself.")
    if isinstance(raw, list) and not raw:
        return []
    if isinstance(preparation, TextPreparation):
        if preparation.causal:
            raise ModelError("This is a language model, with no classes. For text, use ortlab.Generator.")
        return _classify_texts(caller, scores, preparation, raw, top)
    results = []
    for inputs in _batches(caller, raw, scores.one_by_one):
        values, own = scores.read(caller(inputs, None))
        results += _ranked(_for_each_sample(values, scores), scores, record, own, top)
    return results


def _batches(caller: Caller, raw: Any, one_by_one: bool) -> Iterator[Feeds]:
    encoder = caller.encoder
    inputs = open_inputs(encoder, [raw] if isinstance(raw, str) else raw)
    small = all(len(port.shape or "NCHW") < 3 for port in encoder.ports.values())  # Rows of a table.
    size = encoder.only_batch or (1 if one_by_one else _ROWS if small else _BATCH)
    return (
        inputs.take(slice(start, min(start + size, inputs.rows))) for start in range(0, inputs.rows, size)
    )


def _classify_texts(
    caller: Caller, scores: Scores, preparation: TextPreparation, raw: Any, top: int | None
) -> list[list[Entry]]:
    samples, record = preparation.checked(raw), caller.encoder.preprocessor
    size = 1 if scores.one_by_one or "attention_mask" not in preparation.inputs else _BATCH
    order = sorted(range(len(samples)), key=lambda row: len("".join(samples[row])))  # For less padding.
    results: list[list[Entry]] = [[] for _ in samples]
    for start in range(0, len(order), size):
        rows = order[start : start + size]
        encodings = preparation.encode([samples[row] for row in rows])
        inputs = preparation.padded(encodings)
        values, own = scores.read(caller(inputs, None))
        if values.ndim != 3 or values.shape[:2] != inputs["input_ids"].shape:
            ranked = _ranked(_for_each_sample(values, scores), scores, record, own, top)
            for row, entries in zip(rows, ranked, strict=True):
                results[row] = entries
            continue
        for row, encoding, by_token in zip(rows, encodings, values, strict=True):
            words = preparation.words(samples[row], encoding, len(by_token))
            ranked = _ranked(by_token[[place for place, _ in words]], scores, record, own, top)
            results[row] = [
                about | entry for (_, about), entries in zip(words, ranked, strict=True) for entry in entries
            ]
    return results


def _for_each_sample(values: Array, scores: Scores) -> Array:
    if not values.ndim or sum(size > 1 for size in values.shape[1:]) > 1:
        raise ModelError(
            f"The output '{scores.output}' has shape {list(values.shape)}, which is not one score for each "
            "sample and class. Call the predictor itself."
        )
    return values.reshape(len(values), -1)


def decisions(values: Array, scores: Scores, record: Preprocessor, own: Sequence[Any] | None) -> Array:
    """For each row the name of its class, or else whether it has each of several labels."""
    probabilities, names = _by_name(values, scores, record, own)
    if len(names) == 1 or _has_several_labels(record):
        return np.asarray(probabilities[:, np.argsort(list(map(_text, names)), kind="stable")] > 0.5)
    return np.array([[_text(names[best])] for best in probabilities.argmax(1)])


def _ranked(
    values: Array, scores: Scores, record: Preprocessor, own: Sequence[Any] | None, top: int | None
) -> list[list[Entry]]:
    probabilities, names = _by_name(values, scores, record, own)
    best = np.argsort(-probabilities, axis=1, kind="stable")[:, :top]
    return [
        [{"label": _text(names[column]), "score": float(row[column])} for column in columns]
        for row, columns in zip(probabilities, best.tolist(), strict=True)
    ]


def _by_name(
    values: Array, scores: Scores, record: Preprocessor, own: Sequence[Any] | None
) -> tuple[Array, Sequence[Any]]:
    """Probabilities as [samples, classes], and the names of those classes."""
    names = record.classes.get(scores.output) or own or range(values.shape[1])
    probabilities = probabilities_of(values, scores.form, values.shape[1] == 1 or _has_several_labels(record))
    if np.isnan(probabilities).any():
        raise DivergedError("The model's scores hold NaN. Check its inputs for NaN and infinity.")
    if values.shape[1] == 1 and len(names) == 2:
        probabilities = np.column_stack([1 - probabilities, probabilities])
    if probabilities.shape[1] != len(names):
        raise ModelError(f"The model has {len(names)} names of classes, but gives {values.shape[1]} scores.")
    return probabilities, names


def _has_several_labels(record: Preprocessor) -> bool:
    return record.target is not None and record.target.kind == "labels"


def probabilities_of(values: Array, form: str, independent: bool) -> Array:
    if form != "logits":
        return values if form == "probabilities" else np.exp(values)
    with np.errstate(invalid="ignore"):
        total = np.logaddexp(0, values) if independent else np.logaddexp.reduce(values, 1, keepdims=True)
        return np.asarray(np.exp(values - total))


def _text(label: Any) -> str:
    return label.decode(errors="replace") if isinstance(label, bytes) else str(label)
