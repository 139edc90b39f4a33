"""Cuts a trace into the parts that each become one graph."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch.nn import functional

from ortlab.pytorch import operations
from ortlab.pytorch.operations import Layout, Operation, Slot
from ortlab.pytorch.recording import Trace

Site = tuple[str, int, int]  # ("size", input, axis) or ("argument", operation, atom).


class Piece:
    """Consecutive operations of a trace. `graph` are those that make the `outputs` from the `inputs`.

    `views` are the operations that follow in torch, so that their results share memory as they should.
    `signature` is all that a graph depends on but its `numbers`: the sizes of inputs, and numeric arguments.
    """

    def __init__(self, trace: Trace, steps: Sequence[Operation], wanted: Collection[Slot]) -> None:
        made = {slot for step in steps for slot in step.makes}
        self.views: list[Operation] = []
        needed = made.intersection(wanted)
        for step in reversed(steps):
            if step.base is not None and not needed.isdisjoint(step.makes):
                self.views.insert(0, step)
                needed.update(made.intersection(step.reads))
        self.outputs = sorted(needed.difference(slot for step in self.views for slot in step.makes))
        self.graph: list[Operation] = []
        needed, roots = set(self.outputs), set(self.outputs)
        for step in reversed(steps):
            changed = (trace.roots[slot] for slot in step.changes)
            if not needed.isdisjoint(step.makes) or not roots.isdisjoint(changed) or _updates(step):
                self.graph.insert(0, step)
                needed.update(step.reads)
                roots.update(trace.roots[slot] for slot in step.reads)
        self.inputs = list(dict.fromkeys(s for step in self.graph for s in step.reads if s not in made))
        self.members = trace.members.intersection(self.inputs)
        self.layouts: Sequence[Layout] = trace.layouts
        self.statistics = {slot for step in self.graph if _updates(step) for slot in _updates(step)}
        self.is_foreign = any(operations.is_foreign(step.function) for step in self.graph)
        self.learns = any(self.layouts[slot].requires_grad for slot in self.outputs)
        self._describe()

    def stopped(self, step: Operation) -> list[Slot]:
        """The arguments whose gradient ends at this operation, because it is in a `no_grad` block."""
        if step.grad_enabled or not self.learns:
            return []
        return [slot for slot in step.reads if self.layouts[slot].requires_grad]

    def _describe(self) -> None:
        local = {slot: Slot(at) for at, slot in enumerate(self.inputs)}
        self.numbers: dict[Site, Any] = {}
        ports, steps = list[Hashable](), list[Hashable]()
        for at, slot in enumerate(self.inputs):
            shape, _, dtype, _ = self.layouts[slot]
            ports.append((shape if slot in self.members else len(shape), dtype))
            if slot not in self.members:
                self.numbers.update({("size", at, axis): size for axis, size in enumerate(shape)})
        for at, step in enumerate(self.graph):
            atoms = [local[atom] if type(atom) is Slot else atom for atom in step.atoms]
            for place, atom in enumerate(atoms):
                if type(atom) in (int, float):
                    self.numbers["argument", at, place], atoms[place] = atom, None
            for slot in step.makes:
                local[slot] = Slot(len(local))
            stops = tuple([local[slot] for slot in self.stopped(step)])
            steps.append((step.function, step.tree, tuple(atoms), stops, len(step.makes)))
        self.signature = tuple(ports), tuple(steps), tuple(local[slot] for slot in self.outputs)

    def in_torch(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        values = dict(zip(self.inputs, inputs, strict=True))
        for step in self.graph:
            values.update(run_in_torch(step, values))
        return [values[slot] for slot in self.outputs]


def run_in_torch(step: Operation, values: Mapping[Slot, torch.Tensor]) -> dict[Slot, torch.Tensor]:
    """Each result is a tensor of its own, also where torch returns the argument."""
    atoms = [values[atom] if type(atom) is Slot else atom for atom in step.atoms]
    with torch.set_grad_enabled(step.grad_enabled):
        made = step.run(atoms)
        return {
            slot: (each.clone() if step.base is None else each[...])
            if any(each is a for a in atoms)
            else each
            for slot, each in made.items()
        }


def cut(trace: Trace, held: Collection[Slot]) -> list[Piece | Operation]:
    """The pieces, and between them the operations that change an earlier piece's result in place.

    Python may ask for the gradient of a tensor that it holds, or put a hook on it. So a piece ends before
    such a tensor is used, and torch's autograd sees it.
    """
    steps, roots = trace.operations, trace.roots
    last_read = {slot: at for at, step in enumerate(steps) for slot in step.reads}
    last_change = {roots[slot]: at for at, step in enumerate(steps) for slot in step.changes}
    watched = {slot for slot in held if trace.layouts[slot].requires_grad}
    found: list[Piece | Operation] = []
    start, made = 0, set[Slot]()

    def close(end: int) -> None:
        if start < end:
            wanted = {slot for slot in made if slot in held or last_read.get(slot, -1) >= end}
            found.append(Piece(trace, steps[start:end], wanted))

    for at, step in enumerate(steps):
        seen = (slot for slot in step.reads if slot in watched and slot in made and step.grad_enabled)
        if any(last_change.get(roots[slot], -1) < at for slot in seen):
            close(at)
            start, made = at, set()
        if any(roots[slot] not in made for slot in step.changes):
            close(at)
            found.append(step)
            start, made = at + 1, set()
        made.update(step.makes)
    close(len(steps))
    return found


def _updates(step: Operation) -> list[Slot]:
    """The running statistics that an operation moves."""
    if step.function is not functional.batch_norm:
        return []
    args, kwargs = operations.rebuild(step.tree, iter(step.atoms))
    return [slot for slot in args[1:3] if slot is not None and kwargs["training"]]
