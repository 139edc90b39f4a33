"""The notebook's variables that hold a model or data."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ortlab.api.model import Model
from ortlab.api.session import Session
from ortlab.base.errors import UsageError

_MOST_LISTED = 100


def find(variables: Mapping[str, Any], name: str) -> Any:
    if name not in variables:
        raise UsageError(f"The notebook has no variable {name!r:.60}.")
    return variables[name]


def models_in(variables: Mapping[str, Any]) -> list[list[str]]:
    return [
        [name, type(each).__name__] for name, each in variables.items() if isinstance(each, Model | Session)
    ]


def data_in(variables: Mapping[str, Any]) -> list[list[str]]:
    return [[name, text] for name, each in variables.items() if (text := _described(each))][:_MOST_LISTED]


def is_array(value: Any) -> bool:
    kinds = {each.__name__ for each in type(value).__mro__}
    return bool(kinds & {"ndarray", "Tensor", "Series"}) and value.ndim > 0


def is_frame(value: Any) -> bool:
    return type(value).__name__ == "DataFrame"


def is_batches(value: Any) -> bool:
    """Whether it goes to `fit` as it is."""
    kinds = {each.__name__ for each in type(value).__mro__}
    listed = (
        type(value) is list and value and isinstance(value[0], tuple) and value[0] and is_array(value[0][-1])
    )
    return bool(listed or kinds & {"DataLoader", "Dataset"})


def _described(value: Any) -> str:
    if is_array(value) or is_frame(value):
        return f"{'table' if is_frame(value) else 'array'} {list(value.shape)}"
    if isinstance(value, tuple) and len(value) == 2 and is_array(value[1]) and not np.isscalar(value[0]):
        return f"{len(value[1]):,} inputs and targets"
    if isinstance(value, Mapping) and 1 < len(value) < 20 and sum(map(is_array, value.values())) > 1:
        return "arrays by name"
    return type(value).__name__ if is_batches(value) else ""
