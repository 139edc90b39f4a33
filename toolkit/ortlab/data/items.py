"""Tells inputs from the target in what a caller, a loader or a data set gives."""

from collections.abc import Collection, Iterable, Mapping, Sized
from typing import Any, NamedTuple

from ortlab.base.errors import DataError, listing
from ortlab.data.encoder import LABEL_KEYS, Encoder
from ortlab.data.frames import as_pandas, is_frame

WEIGHT_KEY = "sample_weight"
_RAW_KEYS = (
    "text",
    "sentence",
    "tokens",
    "words",
    "image",
    "img",
)  # The usual names of a data set's raw column.
_MASK_KEYS = ("mask", "annotation", "tags", "ner_tags")  # And of its labels by pixel or by word.


class Example(NamedTuple):
    """One sample, one batch or a whole data set, taken apart."""

    inputs: Any
    target: Any = None
    sample_weight: Any = None


class Wanted(NamedTuple):
    """What the loss takes from the data. By default nothing but the inputs, as for `predict`.

    `outputs` may take a target, whose samples lie along `axis`, and may differ in shape if it can be
    `ragged`. With `pairs`, there is no target, and the inputs are a tuple of two or more sets of them.
    """

    outputs: Collection[str] = ()
    axis: int = 0
    ragged: bool = False
    pairs: bool = False


def split_item(item: Any, encoder: Encoder, wanted: Wanted, what: str) -> Example:
    """`item` is a dict with its labels, a pair `(inputs, target)`, or all inputs and the target in a row."""
    if isinstance(item, Mapping):
        return split_pair(item, None, encoder, wanted)
    if not isinstance(item, tuple | list):
        raise _no_pair(item, what)
    if wanted.pairs:
        return split_pair(tuple(item), None, encoder, wanted)
    count = len(encoder.ports)
    if count > 1 and len(item) in (count, count + 1):
        nested = isinstance(item[0], tuple | list | Mapping) or is_frame(item[0])
        if len(item) > 2 or not (nested or encoder.is_raw(item[0])):
            return Example(tuple(item[:count]), item[count] if len(item) > count else None)
    if len(item) not in (1, 2):
        raise _no_pair(item, what)
    return split_pair(item[0], item[1] if len(item) == 2 else None, encoder, wanted)


def split_pair(inputs: Any, target: Any, encoder: Encoder, wanted: Wanted) -> Example:
    """The arguments of `step`. A dict of inputs may hold the target and the samples' weights too."""
    weight = None
    if isinstance(inputs, Mapping) and WEIGHT_KEY in inputs and WEIGHT_KEY not in encoder.ports:
        inputs, weight = {key: part for key, part in inputs.items() if key != WEIGHT_KEY}, inputs[WEIGHT_KEY]
    if wanted.pairs:
        return Example(_columns(inputs, target, encoder), None, weight)
    if isinstance(inputs, Mapping) and (raw := _raw_column(inputs, encoder)) is not None:
        keys = (key for key in (*LABEL_KEYS, *_MASK_KEYS, *wanted.outputs) if key in inputs)
        if target is None and wanted.outputs:
            target = next((inputs[key] for key in keys), None)
        # A preparation may know the dict's own form, as with `text` and `text_pair`.
        return Example(inputs if encoder.is_raw(inputs) else inputs[raw], target, weight)
    if isinstance(inputs, Mapping) and target is None:
        inputs, target = split_labels(inputs, encoder, wanted.outputs)
    return Example(inputs, target, weight)


def split_labels(item: Mapping[str, Any], encoder: Encoder, outputs: Collection[str]) -> tuple[Any, Any]:
    """Hugging Face's form: the target is under `labels`, unless the graph itself takes that as an input.

    Targets may also stand under the names of `outputs`. With no outputs, no target is wanted.
    """
    ports, rest = encoder.ports, {key: part for key, part in item.items() if key not in encoder.ports}
    inputs = {key: part for key, part in item.items() if key in ports}
    target = next((rest.pop(key) for key in LABEL_KEYS if key in rest), None)
    if target is not None and "labels" in ports and "labels" not in inputs:
        inputs["labels"], target = target, None
    elif target is None:  # Question answering has `start_logits` and `start_positions`.
        keys = {
            name: key
            for name in outputs
            for key in (name.replace("logits", "positions"), name)
            if key in rest
        }
        target = {name: rest.pop(key) for name, key in keys.items()} or None
    # Of the other keys, these may be nested inputs, a mask to check, or what an error should name.
    wanted = {name.partition(".")[0] for name in ports} | (
        {"attention_mask"} if "input_ids" in ports else set()
    )
    inputs |= {key: part for key, part in rest.items() if key in wanted or not wanted.intersection(item)}
    return inputs, target if outputs else None


def as_whole(data: Any, encoder: Encoder) -> tuple[Any, ...] | None:
    """The arguments `(inputs, target)` or `(inputs,)`, unless `data` may be an iterable of batches."""
    preparation = encoder.preprocessor.preparation
    if isinstance(data, tuple | Mapping):
        return data if isinstance(data, tuple) else (data,)
    if is_frame(data) and preparation and preparation.per_batch:
        return (as_pandas(data).to_dict("list"),)
    if not (isinstance(data, list) and data and isinstance(data[0], tuple | list | Mapping)):
        return (data,) if encoder.is_raw(data) else None
    parts = data[0].values() if isinstance(data[0], Mapping) else data[0][:1]
    if not any(
        not isinstance(part, Sized) or isinstance(part, str | bytes) for part in parts if encoder.is_raw(part)
    ):
        return None
    columns = transposed(data)  # Each item has one text or picture, so it is a sample.
    return columns if isinstance(columns, tuple) else (columns,)


def transposed(samples: list[Any]) -> dict[Any, list[Any]] | tuple[list[Any], ...]:
    """Dicts as a dict of lists, or tuples as a tuple of lists."""
    try:
        if isinstance(samples[0], Mapping):
            return {key: [sample[key] for sample in samples] for key in samples[0]}
        return tuple(map(list, zip(*samples, strict=True)))
    except (KeyError, TypeError, ValueError) as error:
        raise DataError(f"Every sample must have the parts of the first, {samples[0]!r:.80}.") from error


def gives_batches(given: Any, encoder: Encoder) -> bool:
    """Whether `given`, where bare inputs could stand too, is an iterable of batches."""
    if not isinstance(given, Iterable) or isinstance(given, Mapping | tuple | str | bytes | range):
        return False
    if is_frame(given) or hasattr(given, "shape") or encoder.preparation_for(given):
        return False
    return not isinstance(given, list) or (bool(given) and _is_batch(given[0], encoder))


def inputs_of_batch(item: Any, encoder: Encoder, what: str) -> Any:
    """For `predict`, whose batches need no target."""
    if hasattr(item, "shape") or (isinstance(item, list) and encoder.preparation_for(item)):
        return item
    return split_item(item, encoder, Wanted(), what).inputs


def _is_batch(item: Any, encoder: Encoder) -> bool:
    """For the first item of a list, which could also be a row, or one of several inputs."""
    ports = list(encoder.ports.values())
    if not all(port.dtype for port in ports) or (hasattr(item, "shape") and len(ports) != 1):
        return False
    if isinstance(item, Mapping):
        return True
    try:
        first = next(iter(encoder.by_name(inputs_of_batch(item, encoder, "a batch")).values()), None)
    except DataError:
        return False
    shape = getattr(first, "shape", None)
    return shape is not None and ports[0].shape is not None and len(shape) == len(ports[0].shape)


def _raw_column(item: Mapping[str, Any], encoder: Encoder) -> str | None:
    """The key of the texts or pictures in a dict, unless that has the graph's own inputs."""
    if any(key in encoder.ports and not encoder.is_raw(part) for key, part in item.items()):
        return None
    found = [key for key in item if key not in (*LABEL_KEYS, *_MASK_KEYS) and encoder.is_raw(item[key])]
    found = [key for key in found if key in _RAW_KEYS or key in encoder.ports] or found
    if len(found) > 1:
        raise DataError(
            f"The columns {listing(found)} could each be the model's input. Keep one, or call a pair "
            "of texts 'text' and 'text_pair'."
        )
    return found[0] if found else None


def _columns(inputs: Any, target: Any, encoder: Encoder) -> tuple[Any, ...]:
    """Queries, passages and any negatives. A dict has them in that order, as for sentence-transformers."""

    def several(given: Any) -> tuple[Any, ...]:
        """A tuple may also be one batch of texts, or of a model's several inputs."""
        sets = isinstance(given, tuple) and not any(isinstance(part, str) for part in given)
        return given if sets and (len(encoder.ports) == 1 or all(map(encoder.is_raw, given))) else (given,)

    if target is not None:
        return *several(inputs), *several(target)
    if isinstance(inputs, Mapping) and encoder.ports.keys().isdisjoint(inputs):
        inputs = tuple(part for key, part in inputs.items() if key not in LABEL_KEYS)
    if not isinstance(inputs, tuple) or len(inputs) < 2:
        raise DataError(
            "This loss compares pairs. Pass (queries, passages) or (queries, passages, negatives)."
        )
    return inputs


def _no_pair(item: Any, what: str) -> DataError:
    return DataError(
        f"A batch is a pair (inputs, target) or a dict, but {what} is {type(item).__name__} {item!r:.40}. "
        "For whole arrays, pass a tuple: fit((x, y))."
    )
