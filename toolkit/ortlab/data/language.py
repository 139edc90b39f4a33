"""The inputs of a language model that a tokenizer does not give: empty caches, positions and a mask."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ortlab.base.arrays import as_array
from ortlab.base.errors import DataError, ModelError
from ortlab.graph.signature import Array, Port

PAST, PRESENT = "past_key_values.", "present."


def completed(inputs: Any, ports: Mapping[str, Port], causal: bool = False) -> Any:
    """`inputs` with what `transformers` would assume for those that are left out.

    This concerns a decoder with a cache, and any graph that is known to be `causal`.
    """
    caches = [name for name in ports if name.startswith(PAST)]
    if "input_ids" not in ports or "encoder_hidden_states" in ports or not (caches or causal):
        return inputs
    if hasattr(inputs, "shape") and not hasattr(inputs, "columns"):
        inputs = {"input_ids": inputs}
    if not isinstance(inputs, Mapping) or "input_ids" not in inputs:
        return inputs
    shape = as_array(inputs["input_ids"], "The input 'input_ids'").shape
    if len(shape) != 2:
        raise DataError(f"The input 'input_ids' has shape {list(shape)}, but must be [batch, length].")
    (rows, length), given = shape, dict(inputs)
    if "attention_mask" in given and "attention_mask" not in ports:
        refuse_inner_padding(given.pop("attention_mask"), "has no input 'attention_mask'")
    fed = [np.shape(given[name]) for name in caches if name in given]
    past = fed[0][2] if fed and len(fed[0]) == 4 else 0
    defaults = {
        "attention_mask": np.broadcast_to(np.int64(1), (rows, past + length)),
        "position_ids": np.broadcast_to(np.arange(past, past + length), shape),
        "use_cache_branch": np.array([past > 0]),
        **{name: empty_cache(ports[name], rows) for name in caches if not fed},
    }
    return {name: array for name, array in defaults.items() if name in ports} | given


def empty_cache(port: Port, rows: int) -> Array:
    _, heads, _, width = port.shape if port.shape and len(port.shape) == 4 else (None,) * 4
    if not isinstance(heads, int) or not isinstance(width, int):
        raise ModelError(
            f"The input '{port.name}' must be declared as [batch, heads, length, width], with fixed "
            "heads and width."
        )
    return np.zeros((rows, heads, 0, width), port.numpy_type)


def refuse_inner_padding(mask: Any, because: str) -> None:
    """Padding after the last token is the only kind that a causal model cannot see."""
    seen = as_array(mask, "The input 'attention_mask'") != 0
    if seen.ndim == 2 and (seen[:, 1:] > seen[:, :-1]).any():
        raise DataError(
            f"This graph {because}, so it would attend to padding that comes before a token. Pad on the "
            "right: set tokenizer.padding_side = 'right'."
        )
