"""One call of a torch function as plain data, and what it would make, found without computing it."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

Function = Callable[..., Any]
_CONSTANTS = frozenset(
    {
        bool,
        int,
        float,
        str,
        type(None),
        type(...),
        torch.dtype,
        torch.device,
        torch.layout,
        torch.memory_format,
    }
)
_META = torch.device("meta")


class Slot(int):
    """The number of a tensor in a trace."""


class Layout(NamedTuple):
    """All about a tensor but its values."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Layout":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.requires_grad)


class Operation(NamedTuple):
    """A recorded call. Its arguments are `atoms`, nested as `tree` says, with a slot for each tensor.

    `outputs` has a slot for each part of the result, or None for a part that is no new tensor. If they are
    views, `base` is the slot whose memory they share. `changes` are the slots that it writes to.
    """

    function: Function
    tree: Hashable
    atoms: tuple[Any, ...]
    grad_enabled: bool
    outputs: tuple[Slot | None, ...]
    base: Slot | None
    changes: tuple[Slot, ...]

    @property
    def reads(self) -> list[Slot]:
        return [atom for atom in self.atoms if type(atom) is Slot]

    @property
    def makes(self) -> list[Slot]:
        return [slot for slot in self.outputs if slot is not None]

    def run(self, atoms: Sequence[Any]) -> dict[Slot, torch.Tensor]:
        """Calls the function on these atoms, which have tensors in place of the slots."""
        args, kwargs = rebuild(self.tree, iter(atoms))
        function = self.function
        # The real strides may differ from the predicted ones. Where a view exists, reshape makes one too.
        if function is torch.Tensor.view and not kwargs and not isinstance(args[-1], torch.dtype):
            function = torch.Tensor.reshape
        result = function(*args, **kwargs)
        parts = result if isinstance(result, tuple | list) else [result]
        return {slot: part for slot, part in zip(self.outputs, parts, strict=True) if slot is not None}


class Outcome(NamedTuple):
    """What a call would return and change. Its tensors are counted in the order of the arguments.

    Each of `parts` is a new tensor's layout, the number of an argument that is returned itself, or None.
    `container` is the type that holds them, or None for a single part.
    """

    container: type | None
    parts: tuple[Layout | int | None, ...]
    base: int | None
    changes: tuple[int, ...]


def flatten(item: Any, atoms: list[Any]) -> Any:
    """Appends the leaves of nested arguments to `atoms`, and returns how they were nested."""
    kind = type(item)
    if kind in _CONSTANTS:
        atoms.append(item)
        return kind  # So that 1, 1.0 and True differ.
    if isinstance(item, torch.Tensor):
        atoms.append(item)
        return Slot
    if isinstance(item, tuple | list):
        return list if kind is list else tuple, tuple([flatten(part, atoms) for part in item])
    if kind is dict:
        return dict, tuple([flatten(part, atoms) for part in item.values()]), tuple(item)
    if kind is slice:
        return slice, tuple([flatten(part, atoms) for part in (item.start, item.stop, item.step)])
    if isinstance(item, np.floating | np.integer | np.bool_):
        return flatten(item.item(), atoms)
    atoms.append(item)
    return object


def rebuild(tree: Any, atoms: Iterator[Any]) -> Any:
    if type(tree) is not tuple:
        return next(atoms)
    kind, parts = tree[0], [rebuild(part, atoms) for part in tree[1]]
    if kind is dict:
        return dict(zip(tree[2], parts, strict=True))
    return slice(*parts) if kind is slice else kind(parts)


def is_constant(atom: Any) -> bool:
    return type(atom) in _CONSTANTS


def name_of(function: Function) -> str:
    """For the getter of an attribute such as `x.shape`, that attribute's name."""
    name = getattr(function, "__name__", "")
    return str(getattr(function.__self__, "__name__", "")) if name == "__get__" else name  # type: ignore[attr-defined]


def is_foreign(function: Function) -> bool:
    """Whether it is `torch.onnx.ops.symbolic`, which stands for an operator that torch lacks."""
    return name_of(function).startswith("_symbolic")


@functools.lru_cache(maxsize=2**14)
def predict(function: Function, tree: Hashable, atoms: tuple[Any, ...], grad_enabled: bool) -> Outcome | None:
    """Tries a call on tensors without values. `atoms` has a layout for each tensor.

    None if the call needs values, or does more than to make float32, integer or boolean tensors.
    """
    with torch.inference_mode(False), torch.enable_grad():
        given = [_without_values(atom) for atom in atoms]
    tensors = [each for each in given if isinstance(each, torch.Tensor)]
    before = [(version_of(each), Layout.of(each)) for each in tensors]
    args, kwargs = rebuild(tree, iter(given))
    try:
        with torch.inference_mode(False), torch.set_grad_enabled(grad_enabled), without_checkpoints():
            result = args[0] if function is torch.Tensor.cpu else function(*args, **kwargs)
    except Exception:  # The real call tells whether the arguments are wrong.
        return None
    if any(Layout.of(each) != layout for each, (_, layout) in zip(tensors, before, strict=True)):
        return None
    changes = tuple(at for at, each in enumerate(tensors) if version_of(each) != before[at][0])
    places, memory = {id(each): at for at, each in enumerate(tensors)}, _storages(tensors)
    parts, bases = list[Layout | int | None](), set[int | None]()
    for part in result if isinstance(result, tuple | list) else [result]:
        if part is None or id(part) in places:
            parts.append(places.get(id(part)))
        elif type(part) is torch.Tensor and (part.is_meta or is_foreign(function)) and is_supported(part):
            parts.append(Layout.of(part))
            bases.add(memory.get(id(part.untyped_storage())))
        else:
            return None
    if len(bases) > 1 or (changes and bases) or not (changes or any(part is not None for part in parts)):
        return None
    container = type(result) if isinstance(result, tuple | list) else None
    return Outcome(container, tuple(parts), next(iter(bases), None), changes)


@contextlib.contextmanager
def without_checkpoints() -> Iterator[None]:
    """Autograd keeps its tensors here, also inside `torch.utils.checkpoint`.

    That would compute them again in torch alone, and pair them with ours by their order.
    """

    def unpack(packed: tuple[torch.Tensor, int]) -> torch.Tensor:
        if version_of(packed[0]) != packed[1]:
            raise RuntimeError("A tensor that a gradient needs has been modified by an inplace operation.")
        return packed[0]

    with contextlib.ExitStack() as stack:
        with contextlib.suppress(RuntimeError):  # torch.func allows no such hooks, nor any checkpoint.
            hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: (x.detach(), version_of(x)), unpack)
            stack.enter_context(hooks)
        yield


def is_supported(tensor: torch.Tensor) -> bool:
    """Whether the runtime can take a tensor of this type and form."""
    dtype = tensor.dtype
    simple = dtype is torch.float32 or not (
        dtype.is_floating_point or dtype.is_complex or tensor.is_quantized
    )
    return simple and tensor.layout is torch.strided and not tensor.is_nested


def _without_values(atom: Any) -> Any:
    if type(atom) is not Layout:
        return _META if atom in ("cpu", torch.device("cpu")) else atom
    size = 1 + sum((size - 1) * step for size, step in zip(atom.shape, atom.stride, strict=True) if size)
    # A clone, because a leaf that needs a gradient may not be changed in place.
    memory = torch.empty(size, dtype=atom.dtype, device=_META, requires_grad=atom.requires_grad).clone()
    return memory.as_strided(atom.shape, atom.stride)


def _storages(tensors: Sequence[torch.Tensor]) -> Mapping[int, int]:
    return {id(each.untyped_storage()): at for at, each in enumerate(tensors)}


def version_of(tensor: torch.Tensor) -> int:
    return int(tensor._version)  # noqa: SLF001 (nothing public tells of a change in place)
