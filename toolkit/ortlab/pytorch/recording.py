"""Runs a module's Python on every call, and holds back its arithmetic for the runtime.

A torch function that involves a parameter is only noted, and returns a placeholder: a tensor with a shape and
no values. When the call ends, or when Python asks for a value, the noted operations are computed, and each
placeholder that is still held turns into the real tensor. So nothing that `forward` reads can go stale.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode, handle_torch_function

from ortlab.base.errors import ModelError
from ortlab.pytorch import functions, operations
from ortlab.pytorch.functions import Kind
from ortlab.pytorch.operations import Function, Layout, Operation, Outcome, Slot

_CURRENT = threading.local()


class UnrecordableError(ModelError):
    """A placeholder reached code that torch does not show to Python."""


class Trace:
    """Operations that wait to be computed. `values` are the real tensors that they read.

    `members` are those among them that the graph holds as weights: parameters, and BatchNorm's statistics.
    `sources` are the tensors that `forward` had, of which `values` may hold copies.
    """

    def __init__(self) -> None:
        self.operations: list[Operation] = []
        self.layouts: list[Layout] = []
        self.values: dict[Slot, torch.Tensor] = {}
        self.members: set[Slot] = set()
        self.sources: dict[Slot, torch.Tensor] = {}
        self.roots: list[Slot] = []  # For each slot, the first one with the same memory.

    def add(self, layout: Layout, base: Slot | None = None) -> Slot:
        slot = Slot(len(self.layouts))
        self.layouts.append(layout)
        self.roots.append(slot if base is None else self.roots[base])
        return slot


class Recorder(TorchFunctionMode):
    """For one call. `compute` fills the placeholders of a trace, and `unfit` hears of refusals.

    `failure` is the last error of a torch function.
    """

    def __init__(
        self, compute: Callable[[Trace, dict[Slot, torch.Tensor]], None], unfit: Callable[[str], None]
    ) -> None:
        super().__init__()
        self._compute, self._unfit = compute, unfit
        self.failure: Exception | None = None
        self.listening = False
        self._begin()

    def _begin(self) -> None:
        self._trace = Trace()
        self._placeholders: dict[int, tuple[weakref.ref[torch.Tensor], Slot]] = {}
        self._leaves: dict[int, Slot] = {}
        # The memory that waiting operations read in place, and that which they will write to.
        self._shared, self._updated = set[int](), set[int]()
        self._detached = set[Slot]()  # Roots with a view that has no gradient.

    def run(self, call: Callable[[], Any]) -> Any:
        """If `call` raises, its placeholders are still filled, since it may have stored some."""
        _intercept_opaque_calls()
        _CURRENT.recorder = weakref.ref(self)
        try:
            with self:
                self.listening = True
                return call()
        finally:
            self.listening = False
            self.flush()

    def flush(self) -> None:
        trace = self._trace
        held = {slot: each for ref, slot in self._placeholders.values() if (each := ref()) is not None}
        self._begin()  # A tensor with a weak reference cannot be swapped.
        if trace.operations:
            self._compute(trace, held)

    def __torch_function__(self, func: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kind = functions.kind_of(func)
        if kind is Kind.QUERY or not self.listening:
            return func(*args, **(kwargs or {}))
        if kind is Kind.PLACE:
            return (
                func(*args)
                if self._slot_of(args[0]) is None
                else functions.PLACE_ANSWERS[operations.name_of(func)]
            )
        self.listening = False
        try:
            return self._handle(func, kind, args, kwargs or {})
        finally:
            self.listening = True

    def _handle(self, function: Function, kind: Kind, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if kind is Kind.LIKE and args and self._slot_of(args[0]) is not None:
            args = (torch.empty_like(args[0], device="cpu"), *args[1:])
        atoms: list[Any] = []
        tree = operations.flatten((args, kwargs), atoms)
        tensors = [atom for atom in atoms if isinstance(atom, torch.Tensor)]
        slots = [self._slot_of(tensor) for tensor in tensors]
        real = [tensor for tensor, slot in zip(tensors, slots, strict=True) if slot is None]
        waits = len(real) < len(tensors)
        if function is _call_opaque or (self._updated and _touches(real, self._updated)):
            return self._in_torch(function, args, kwargs, flush=True)
        if kind is Kind.LIKE and not waits:
            return function(*args, **kwargs)
        learns = waits or any(each.requires_grad or type(each) is nn.Parameter for each in real)
        computes = kind is Kind.FOREIGN or (learns and kind in (Kind.ARITHMETIC, Kind.DROPOUT))
        if computes and self._can_wait(atoms, real):
            if kind is Kind.DROPOUT:
                return self._dropout(function, args[0], **kwargs)
            if function is functional.scaled_dot_product_attention and functions.attention_dropout(
                *args, **kwargs
            ):
                return self._listen_to(lambda: functions.noisy_attention(*args, **kwargs))
            known = iter(zip(tensors, slots, strict=True))
            described = tuple(
                [self._layout(*next(known)) if isinstance(a, torch.Tensor) else a for a in atoms]
            )
            outcome = operations.predict(function, tree, described, torch.is_grad_enabled())
            if outcome and self._is_safe(outcome, slots) and functions.runtime_agrees(function, args, kwargs):
                return self._note(function, tree, atoms, outcome)
        if kind is Kind.FOREIGN:
            raise ModelError("torch.onnx.ops.symbolic needs float32 or integer tensors on the CPU here.")
        # It may read a placeholder, or change what waiting operations read.
        flush = waits or bool(self._shared and _touches(real, self._shared))
        return self._in_torch(function, args, kwargs, flush)

    def _in_torch(self, function: Function, args: Sequence[Any], kwargs: dict[str, Any], flush: bool) -> Any:
        with operations.without_checkpoints():
            if flush:
                self.flush()
            try:
                return function(*args, **kwargs)
            except (RuntimeError, IndexError) as error:
                self.failure = error
                raise

    def _listen_to(self, call: Callable[[], Any]) -> Any:
        with self:
            self.listening = True
            return call()

    def _slot_of(self, tensor: torch.Tensor) -> Slot | None:
        ref, slot = self._placeholders.get(id(tensor), (None, None))
        return slot if ref is not None and ref() is tensor else None

    def _layout(self, tensor: torch.Tensor, slot: Slot | None) -> Layout:
        return Layout.of(tensor) if slot is None else self._trace.layouts[slot]

    def _can_wait(self, atoms: list[Any], real: list[torch.Tensor]) -> bool:
        if unfit := [each for each in real if not _is_plain(each)]:
            for tensor in unfit:
                if tensor.is_meta and type(tensor) is torch.Tensor:
                    raise UnrecordableError
                if type(tensor) is nn.Parameter:
                    self._unfit(
                        f"A parameter is {tensor.dtype} on {tensor.device}, but ORTModule computes in "
                        "float32 on the CPU."
                    )
            return False
        if torch.is_autocast_enabled("cpu"):
            self._unfit("Autocast is on, but ORTModule computes in float32.")
            return False
        return all(isinstance(atom, torch.Tensor) or operations.is_constant(atom) for atom in atoms)

    def _is_safe(self, outcome: Outcome, slots: list[Slot | None]) -> bool:
        """A graph changes only its own values in place, and only where autograd sees that."""
        trace = self._trace
        for at in outcome.changes:
            if (slot := slots[at]) is None or (root := trace.roots[slot]) in trace.values:
                return False
            if root in self._detached or (trace.layouts[root].requires_grad and not torch.is_grad_enabled()):
                return False
        return True

    def _dropout(self, function: Function, x: torch.Tensor, p: float, training: bool, inplace: bool) -> Any:
        """torch draws the mask, so a seed gives the same run with and without the wrapper."""
        if not training or p == 0:
            return x
        mask = function(torch.ones_like(x, device="cpu"), p, training, inplace=True)
        self._leaves[id(mask)] = self._leaf(mask, mask)
        return self._handle(
            torch.Tensor.mul_ if inplace else functions.masked, Kind.ARITHMETIC, (x, mask), {}
        )

    def _note(self, function: Function, tree: Any, atoms: list[Any], outcome: Outcome) -> Any:
        """Adds a call to the trace, and returns its result with placeholders."""
        tensors = [atom for atom in atoms if isinstance(atom, torch.Tensor)]
        parts: list[Any] = [tensors[part] if type(part) is int else None for part in outcome.parts]
        if outcome.changes or Layout in map(type, outcome.parts):  # Otherwise it only returns an argument.
            statistics = self._statistics(tree, atoms) if function is functional.batch_norm else set()
            slots = [self._read(tensor, id(tensor) in statistics) for tensor in tensors]
            base = None if outcome.base is None else slots[outcome.base]
            outputs: list[Slot | None] = [None] * len(parts)
            for at, part in enumerate(outcome.parts):
                if type(part) is Layout:
                    parts[at], outputs[at] = self._placeholder(part, base)
            ordered, changes = iter(slots), tuple([slots[at] for at in outcome.changes])
            noted = tuple([next(ordered) if isinstance(atom, torch.Tensor) else atom for atom in atoms])
            step = Operation(function, tree, noted, torch.is_grad_enabled(), tuple(outputs), base, changes)
            self._trace.operations.append(step)
        return parts[0] if outcome.container is None else outcome.container(parts)

    def _statistics(self, tree: Any, atoms: list[Any]) -> set[int]:
        """The ids of a BatchNorm's running statistics."""
        args, kwargs = operations.rebuild(tree, iter(atoms))
        statistics = [each for each in args[1:3] if each is not None]
        if kwargs["training"]:
            self._updated.update(map(_address, statistics))
        return set(map(id, statistics))

    def _placeholder(self, layout: Layout, base: Slot | None) -> tuple[torch.Tensor, Slot]:
        shape, stride, dtype, requires_grad = layout
        placeholder = torch.empty_strided(
            shape, stride, dtype=dtype, device="meta", requires_grad=requires_grad
        )
        root = self._trace.roots[slot := self._trace.add(layout, base)]
        self._placeholders[id(placeholder)] = weakref.ref(placeholder), slot
        if self._trace.layouts[root].requires_grad and not (requires_grad and torch.is_grad_enabled()):
            self._detached.add(root)
        return placeholder, slot

    def _read(self, tensor: torch.Tensor, is_statistic: bool) -> Slot:
        """The slot of an argument. A plain tensor is copied, since Python may change it before it is read."""
        if (slot := self._slot_of(tensor)) is not None:
            return slot
        trace, slot = self._trace, self._leaves.get(id(tensor))
        is_member = is_statistic or type(tensor) is nn.Parameter
        if slot is not None and (slot in trace.members) == is_member:
            known = trace.values[slot]
            if known is tensor or (known.shape == tensor.shape and torch.equal(known, tensor)):
                return slot
        if is_member or tensor.requires_grad:
            slot = self._leaf(tensor, tensor)
            self._shared.add(_address(tensor))
            if is_member:
                trace.members.add(slot)
        else:
            slot = self._leaf(tensor, tensor.clone())
        self._leaves[id(tensor)] = slot
        return slot

    def _leaf(self, source: torch.Tensor, value: torch.Tensor) -> Slot:
        slot = self._trace.add(Layout.of(source))
        self._trace.values[slot], self._trace.sources[slot] = value, source
        return slot


def is_recording() -> bool:
    """Whether this thread is inside the `forward` of a wrapped module."""
    recorder = getattr(_CURRENT, "recorder", lambda: None)()
    return recorder is not None and bool(recorder.listening)


def _is_plain(tensor: torch.Tensor) -> bool:
    """Of no subclass, in no transform of torch.func, and of a type that the runtime takes."""
    if type(tensor) not in (torch.Tensor, nn.Parameter) or torch.func.debug_unwrap(tensor) is not tensor:
        return False
    return tensor.is_cpu and operations.is_supported(tensor)


def _address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _touches(tensors: list[torch.Tensor], memory: set[int]) -> bool:
    plain = (each for each in tensors if type(each) in (torch.Tensor, nn.Parameter))
    return any(
        each.layout is torch.strided and _address(torch.func.debug_unwrap(each)) in memory for each in plain
    )


def _call_opaque(call: Callable[[], Any]) -> Any:
    return call()


def _announce(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    if not is_recording():
        return function(*args, **kwargs)
    return handle_torch_function(_call_opaque, (), functools.partial(function, *args, **kwargs))


@functools.cache
def _intercept_opaque_calls() -> None:
    """torch tells a mode of no `autograd.Function` and of no TorchScript, and both need real tensors.

    The first hook is on the base class, so it also catches an `apply` that was bound to a name earlier.
    """
    base: Any = torch.autograd.Function.__base__
    base.apply = classmethod(
        lambda cls, /, *args, **kwargs: _announce(super(base, cls).apply, *args, **kwargs)
    )
    scripts: tuple[Any, ...] = torch.jit.ScriptFunction, torch.ScriptMethod
    for kind in scripts:
        kind.__call__ = _announced(kind.__call__)


def _announced(method: Function) -> Function:
    return lambda *args, **kwargs: _announce(method, *args, **kwargs)
