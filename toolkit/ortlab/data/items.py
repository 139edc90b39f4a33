"""Tells inputs from the target in what a loader or a data set gives."""

from collections.abc import Collection, Mapping
from typing import Any

from ortlab.base.errors import DataError
from ortlab.data.encoder import LABEL_KEYS, Encoder
from ortlab.data.frames import is_frame


def split_item(item: Any, encoder: Encoder, outputs: Collection[str], what: str) -> tuple[Any, Any]:
    """`item` is a dict with its labels, a pair `(inputs, target)`, or all inputs and the target in a row."""
    if isinstance(item, Mapping):
        return split_labels(item, encoder, outputs)
    if not isinstance(item, tuple | list):
        raise _no_pair(item, what)
    count = len(encoder.ports)
    if count > 1 and len(item) in (count, count + 1):
        nested = isinstance(item[0], tuple | list | Mapping) or is_frame(item[0])
        if len(item) > 2 or not nested:
            return tuple(item[:count]), item[count] if len(item) > count else None
    if len(item) not in (1, 2):
        raise _no_pair(item, what)
    if len(item) == 1 and isinstance(item[0], Mapping):
        return split_labels(item[0], encoder, outputs)
    return item[0], item[1] if len(item) == 2 else None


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


def _no_pair(item: Any, what: str) -> DataError:
    return DataError(
        f"A batch is a pair (inputs, target) or a dict, but {what} is {type(item).__name__} {item!r:.40}. "
        "For whole arrays, pass a tuple: fit((x, y))."
    )
