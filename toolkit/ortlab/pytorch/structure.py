"""Nested inputs and outputs, as flat tensors with readable names."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from typing import Any

import torch

Visitor = Callable[[str, Any], Any]


def map_tensors(function: Visitor, item: Any, path: str = "") -> Any:
    """`item` with each tensor replaced by `function(dotted path, tensor)`, in like containers."""
    if type(item) is Slot or isinstance(item, torch.Tensor):
        return function(path, item)

    def inner(key: object, part: Any) -> Any:
        return map_tensors(function, part, f"{path}.{key}" if path else str(key))

    if type(item) is dict:
        return {key: inner(key, part) for key, part in item.items()}
    if isinstance(item, MutableMapping):
        rebuilt = copy.copy(item)
        for key, part in item.items():
            rebuilt[key] = inner(key, part)
        return rebuilt
    if isinstance(item, Mapping):
        return {key: inner(key, part) for key, part in item.items()}
    if isinstance(item, tuple) and hasattr(item, "_fields"):
        return type(item)(*map(inner, item._fields, item))
    if isinstance(item, tuple | list):
        return type(item)([inner(at, part) for at, part in enumerate(item)])
    if dataclasses.is_dataclass(item) and not isinstance(item, type):
        record = copy.copy(item)
        for field in dataclasses.fields(item):
            object.__setattr__(record, field.name, inner(field.name, getattr(item, field.name)))
        return record
    return item


@dataclasses.dataclass(frozen=True)
class Slot:
    """Where a tensor was."""

    index: int


def flatten(item: Any) -> tuple[dict[str, torch.Tensor], Any]:
    """The tensors by path, and `item` with slots in their place."""
    tensors: dict[str, torch.Tensor] = {}

    def take(path: str, tensor: torch.Tensor) -> Slot:
        while path in tensors:  # {"a.b": x} and {"a": {"b": y}}
            path += "_"
        tensors[path] = tensor
        return Slot(len(tensors) - 1)

    return tensors, map_tensors(take, item)


def tensors_of(item: Any, path: str = "") -> dict[str, torch.Tensor]:
    """The tensors by path. Unlike `flatten`, it takes containers that cannot be rebuilt."""
    if isinstance(item, torch.Tensor):
        return {path: item}
    parts: Iterable[tuple[Any, Any]] = ()
    if isinstance(item, Mapping):
        parts = item.items()
    elif isinstance(item, tuple | list):
        parts = zip(getattr(item, "_fields", range(len(item))), item, strict=True)
    elif dataclasses.is_dataclass(item) and not isinstance(item, type):
        parts = ((field.name, getattr(item, field.name, None)) for field in dataclasses.fields(item))
    found: dict[str, torch.Tensor] = {}
    for key, part in parts:
        found |= tensors_of(part, f"{path}.{key}" if path else str(key))
    return found


def unflatten(template: Any, tensors: Any) -> Any:
    return map_tensors(lambda _, slot: tensors[slot.index], template)
