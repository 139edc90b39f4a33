"""Notices the changes to a module and to its inputs that call for a new export."""

import contextlib
import enum
import threading
import types
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

_PLAIN = frozenset({bool, int, str, bytes, type(None), torch.dtype, torch.device})
_TORCHS_OWN = frozenset(dir(nn.Module()))
_RECORDING = threading.RLock()


class Identity:
    """Equal only to the same object, which it keeps alive so that its id is not used again."""

    def __init__(self, item: object) -> None:
        self.item = item

    def __hash__(self) -> int:
        return id(self.item)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and other.item is self.item


def frozen(item: Any, depth: int = 4) -> Any:
    """A snapshot that compares equal for as long as `item` means the same."""
    kind = type(item)
    if kind in _PLAIN or isinstance(item, enum.Enum):
        return kind, item
    if isinstance(item, float | np.generic):
        return kind, repr(item)  # NaN is unequal to itself.
    if isinstance(item, torch.Tensor):
        if item.numel() <= 16:
            return frozen(item.tolist(), 99)
        return Identity(item), item._version  # noqa: SLF001 (nothing public tells of a change in place)
    if isinstance(item, np.ndarray):
        return item.shape, hash(item.tobytes())
    if isinstance(item, types.MethodType):
        return item.__func__, Identity(item.__self__)
    if depth and isinstance(item, tuple | list):
        return kind, tuple([frozen(part, depth - 1) for part in item])
    if depth and isinstance(item, set | frozenset):
        return frozenset(item)
    if depth and isinstance(item, Mapping):
        return kind, tuple([(key, frozen(part, depth - 1)) for key, part in item.items()])
    if depth and hasattr(item, "__dict__") and not callable(item) and not isinstance(item, types.ModuleType):
        return kind, frozen(vars(item), depth - 1)  # A configuration object.
    return Identity(item)


def input_form(item: Any, order: list[Any]) -> Any:
    """All about a call but its tensors' sizes and contents. Each dict's keys are added to `order`."""
    if isinstance(item, torch.Tensor):
        return item.dtype, item.ndim, item.requires_grad
    if isinstance(item, Mapping):
        order += item
        return type(item), frozenset([(key, input_form(part, order)) for key, part in item.items()])
    if isinstance(item, tuple | list):
        return type(item), tuple([input_form(part, order) for part in item])
    if hasattr(item, "__dataclass_fields__") and not isinstance(item, type):
        return type(item), tuple(
            [input_form(getattr(item, name), order) for name in item.__dataclass_fields__]
        )
    return frozen(item)


class Inventory(NamedTuple):
    """A module's layers and float tensors by path, and a snapshot of its structure and modes."""

    layers: dict[str, nn.Module]
    tensors: dict[str, torch.Tensor]
    structure: Hashable


def inventory(module: nn.Module) -> Inventory:
    layers, tensors, facts, first = (
        dict[str, nn.Module](),
        dict[str, torch.Tensor](),
        list[Hashable](),
        dict[int, str](),
    )

    def visit(prefix: str, layer: nn.Module) -> None:
        layers[prefix] = layer
        own = layer.__dict__
        facts.append(
            (prefix, type(layer), own["training"], *own["_forward_hooks"], *own["_forward_pre_hooks"])
        )
        if prefix and "forward" in own:
            facts.append(frozen(own["forward"]))
        for members in (own["_parameters"], own["_buffers"]):
            for name, tensor in members.items():
                if tensor is not None and tensor.is_floating_point():
                    tensors[prefix + name] = tensor
                    facts.append(
                        (
                            name,
                            tensor.shape,
                            tensor.dtype,
                            tensor.requires_grad,
                            first.setdefault(id(tensor), prefix + name),
                        )
                    )
                elif name != "num_batches_tracked":  # Other tensors become constants of the graph.
                    facts.append((name, frozen(tensor)))
        for name, child in own["_modules"].items():
            if child is not None:
                visit(f"{prefix}{name}.", child)

    visit("", module)
    return Inventory(layers, tensors, tuple(facts))


@contextlib.contextmanager
def recording_reads(layers: Mapping[str, nn.Module]) -> Iterator[set[tuple[str, str]]]:
    """Collects the (path, name) of each plain attribute that is read. The others cannot shape the graph."""
    paths, reads = {id(layer): path for path, layer in layers.items()}, set[tuple[str, str]]()

    def read(layer: nn.Module, name: str) -> Any:
        if id(layer) in paths and name not in _TORCHS_OWN and not name.startswith("__"):
            reads.add((paths[id(layer)], name))
        return object.__getattribute__(layer, name)

    with _RECORDING:
        nn.Module.__getattribute__ = read  # type: ignore[method-assign, assignment]
        try:
            yield reads
        finally:
            del nn.Module.__getattribute__


def plain_attributes(layer: nn.Module) -> list[str]:
    return [name for name in vars(layer) if name not in _TORCHS_OWN]


def attribute_values(layers: Mapping[str, nn.Module], names: list[tuple[str, str]]) -> list[Hashable]:
    seen: dict[int, Hashable] = {}  # Many layers share one configuration.
    values = []
    for path, name in names:
        layer = layers[path]
        value = layer.__dict__[name] if name in layer.__dict__ else getattr(type(layer), name, None)
        if id(value) not in seen:
            seen[id(value)] = frozen(value)
        values.append(seen[id(value)])
    return values
