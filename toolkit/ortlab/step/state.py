"""What an optimizer has gathered. It belongs to the weights, whichever graph a step runs."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ortlab.base import packing
from ortlab.graph.signature import Array
from ortlab.model.tensor import Tensor
from ortlab.optim.base import Optimizer, Setting
from ortlab.optim.foreign import Torch
from ortlab.step import formulas


@dataclass
class OptimizerState:
    """`slots` holds each weight's moments and the like. `missed` counts the `updates` that a weight had no
    part in, so that its bias correction follows its own count, as in torch."""

    kind: str = ""
    updates: int = 0
    slots: dict[str, dict[str, Any]] = field(default_factory=dict)
    missed: dict[str, int] = field(default_factory=dict)
    maker: type | None = None  # The class whose `init` the slots are known to fit.

    def fitted(
        self,
        optimizer: Optimizer,
        settings: Mapping[str, Setting],
        tensors: Sequence[Tensor],
        read: Callable[[Tensor], Array],
        learning: Collection[str],
    ) -> "OptimizerState":
        """This state, or a new one with slots for `tensors`, and without those of weights that are frozen.

        This one stays as it is, so that nothing is lost if the update then fails.
        """
        kind = optimizer.state_kind()
        slots = {name: slot for name, slot in self.slots.items() if name in learning and kind == self.kind}
        checked = self.maker is type(optimizer)
        if (
            checked
            and kind == self.kind
            and len(slots) == len(self.slots)
            and settings.keys() <= slots.keys()
        ):
            return self
        missed = {name: self.missed[name] for name in slots}
        for tensor in tensors:
            name = tensor.name
            if name in slots and (checked or isinstance(optimizer, Torch)):
                continue
            first = (
                {}
                if isinstance(optimizer, Torch)
                else formulas.first_state(settings[name].rule, tensor, read)
            )
            # A rule that was defined anew, or a file, may hold other state under the same kind.
            if name not in slots or _shapes(slots[name]) != _shapes(first):
                slots[name], missed[name] = first, self.updates
            slots[name] = {key: slots[name][key] for key in first}  # A kernel takes them by position.
        order = [*settings, *(name for name in slots if name not in settings)]
        slots = {name: dict(slots[name]) for name in order}
        if not isinstance(optimizer, Torch):
            _pack(slots)
        return OptimizerState(kind, self.updates, slots, missed, type(optimizer))


class Group(NamedTuple):
    """Weights that share one rate, one rule and one step count."""

    setting: Setting
    names: list[str]


def groups(state: OptimizerState, settings: Mapping[str, Setting]) -> list[Group]:
    found: dict[tuple[str, int, int], Group] = {}
    for name, setting in settings.items():
        key = setting.pattern, id(setting.rule), state.missed[name]
        found.setdefault(key, Group(setting, [])).names.append(name)
    return list(found.values())


def shape_of(buffer: Any) -> tuple[int, ...]:
    """Of an array, or of a buffer on a device."""
    return tuple(buffer.shape() if callable(buffer.shape) else buffer.shape)


def _shapes(slot: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    return {key: shape_of(each) for key, each in slot.items()}


def _pack(slots: Mapping[str, dict[str, Any]]) -> None:
    for key in {key for slot in slots.values() for key in slot}:
        holders = [slot for slot in slots.values() if hasattr(slot.get(key), "strides")]
        for slot, view in zip(holders, packing.packed([slot[key] for slot in holders]), strict=True):
            slot[key] = view
