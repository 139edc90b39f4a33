"""Computes a wrapper's traces, with the graphs that it has exported so far."""

import functools
import re
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import nn

from ortlab.base.errors import DataError, Error, ModelError, listing, warn
from ortlab.pytorch import operations, pieces, recording, structure
from ortlab.pytorch.capture import Call
from ortlab.pytorch.form import Form
from ortlab.pytorch.operations import Layout, Operation, Slot
from ortlab.pytorch.pieces import Piece, Site
from ortlab.pytorch.recording import Recorder, Trace, UnrecordableError

MOST_SIGNATURES, MOST_FORMS, MOST_TRACES = 64, 8, 256
# An export takes seconds. Each piece of a call may have this many, and one more for every 100 calls.
FREE_EXPORTS, CALLS_PER_EXPORT = 12, 100
_REMEMBERED_NUMBERS = 8


class TorchError(DataError, RuntimeError, IndexError):
    """A torch function refused its arguments. It is still caught as the error that torch raised."""


class _Variants:
    """The exports of pieces with one signature, and the numbers that the latest of those pieces had."""

    def __init__(self) -> None:
        self.forms: list[Form] = []
        self.numbers: list[dict[Site, Any]] = []
        self.refusal = ""


class Exports:
    """Each cache changes by a single assignment, so an interrupt cannot leave one half updated.

    `used` are the forms that the last call ran, with their sizes, and `in_torch` tells if it fell back.
    """

    def __init__(self, module: nn.Module, fallback: bool) -> None:
        self.module, self.fallback = module, fallback
        self.input_names: list[str] = []
        self.used: list[tuple[int, Form]] = []
        self.in_torch = False
        self.count = Counter[int]()  # Of exports, by the place of the piece in its call.
        self._calls, self._unrecordable, self._warned = 0, False, set[str]()
        self._variants: dict[Hashable, _Variants] = {}
        self._plans: dict[Hashable, list[tuple[Piece | Operation, list[Form]]]] = {}

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        run = functools.partial(self.module, *args, **kwargs)
        if self._unrecordable or recording.is_recording():  # Inside another wrapper, that one does the work.
            return run()
        inputs = structure.tensors_of(Call.of(self.module, args, kwargs).arguments)
        self.input_names, self.used, self.in_torch = list(inputs), [], False
        self._calls += 1
        recorder = Recorder(functools.partial(self._compute, inputs), self._fall_back)
        try:
            result = recorder.run(run)
        except (UnrecordableError, RuntimeError, IndexError) as error:
            if isinstance(error, UnrecordableError) or re.search(r"\bmeta\b", str(error), re.IGNORECASE):
                return self._give_up(run, error)
            if error is not recorder.failure or isinstance(error, Error):
                raise
            raise TorchError(f"{error} {_sizes(inputs)}") from error
        finally:
            recorder.failure = None  # Its traceback holds the recorder, and the frames of `forward`.
        if any(each.is_meta for each in structure.tensors_of(result).values()):
            return self._give_up(run, None)
        return result

    def _give_up(self, run: Any, error: Exception | None) -> Any:
        try:
            self._fall_back(
                f"{type(self.module).__name__} hands a computed tensor to code that Python cannot follow, "
                "such as torch.func, a C++ extension, another thread, or a checkpoint that needs its values."
            )
        except ModelError as refusal:
            raise refusal from error
        self._unrecordable = True
        return run()

    def _fall_back(self, cause: str) -> None:
        if not self.fallback:
            raise ModelError(
                f"{cause} With ORTModule(module, fallback=True), such a part runs in torch. "
                f"(Inputs: {listing(self.input_names, 20)}.)"
            )
        self._warn_once(cause, cause)

    def _warn_once(self, key: str, cause: str) -> None:
        self.in_torch = True
        if key not in self._warned:
            self._warned.add(key)
            warn(f"This call runs in torch, not on ONNX Runtime. {cause}")

    def _compute(self, inputs: dict[str, torch.Tensor], trace: Trace, held: dict[Slot, torch.Tensor]) -> None:
        """Turns each held placeholder into the real tensor."""
        key = tuple(trace.operations), tuple(trace.layouts), frozenset(trace.members), frozenset(held)
        if (plan := self._plans.get(key)) is None:
            plan = [(each, []) for each in pieces.cut(trace, held)]
            _remember(self._plans, key, plan, MOST_TRACES)
        values, done = dict(trace.values), 0

        def keep(made: dict[Slot, torch.Tensor]) -> None:
            for slot, tensor in made.items():
                values[slot] = _become(held.pop(slot), tensor) if slot in held else tensor

        def run(step: Piece | Operation, chosen: list[Form] | None) -> None:
            if isinstance(step, Piece):
                tensors = [_own(trace, step, slot, values[slot]) for slot in step.inputs]
                if chosen is not None and not chosen and (step.members or step.is_foreign or len(plan) == 1):
                    chosen[:] = self._form_for(step, tensors, inputs, trace, values)
                if not chosen:  # Autograd may hold these tensors, and one that is held cannot be swapped.
                    outputs: Sequence[torch.Tensor] = [each.clone() for each in step.in_torch(tensors)]
                else:
                    outputs = chosen[0].run(step, tensors)
                    self.used.append((len(step.graph), chosen[0]))
                keep({s: _laid_out(y, trace.layouts[s]) for s, y in zip(step.outputs, outputs, strict=True)})
            for operation in step.views if isinstance(step, Piece) else [step]:
                keep(pieces.run_in_torch(operation, values))

        records = any(step.grad_enabled for step in trace.operations)
        inference = torch.is_inference_mode_enabled() and not records
        with (
            torch.inference_mode(inference),
            torch.set_grad_enabled(records),
            torch.autocast("cpu", enabled=False),
        ):
            try:
                for step, chosen in plan:
                    run(step, chosen)
                    done += 1
            except DataError as error:
                raise TorchError(f"{error} {_sizes(inputs)}") from error
            except BaseException:
                # The module may have stored a placeholder, which its next call would read.
                with operations.without_checkpoints():
                    for step, _ in plan[done:]:
                        run(step, None)
                raise

    def _form_for(
        self,
        piece: Piece,
        tensors: list[torch.Tensor],
        inputs: dict[str, torch.Tensor],
        trace: Trace,
        values: dict[Slot, torch.Tensor],
    ) -> list[Form]:
        """One form, or none if the piece runs in torch."""
        if not piece.outputs:
            return []
        variants = self._variants.get(piece.signature) or _Variants()
        _remember(self._variants, piece.signature, variants, MOST_SIGNATURES)
        if variants.refusal:
            self._fall_back(variants.refusal)
            return []
        if form := next((each for each in variants.forms if each.serves(piece)), None):
            return [form]
        if self.count[place := len(self.used)] >= FREE_EXPORTS + self._calls // CALLS_PER_EXPORT:
            self._warn_once("changing", f"{_what_changes(piece, variants)}, and each export takes seconds.")
            return []
        sources = [trace.sources.get(slot, values[slot]) for slot in piece.inputs]
        try:
            with torch.inference_mode(False), operations.without_checkpoints():
                form = _exported(piece, tensors, self._names(piece, sources, inputs), variants.numbers)
                if difference := form.disagreement(piece, tensors):
                    raise ModelError(difference)
        except ModelError as error:
            variants.refusal = str(error)
            self._fall_back(variants.refusal)
            return []
        self.count[place] += 1
        variants.forms = [form, *variants.forms][:MOST_FORMS]
        variants.numbers = [*variants.numbers, piece.numbers][-_REMEMBERED_NUMBERS:]
        return [form]

    def _names(
        self, piece: Piece, sources: Sequence[torch.Tensor], inputs: dict[str, torch.Tensor]
    ) -> list[str]:
        """Arguments, parameters and buffers keep their names. Other tensors are numbered."""
        members = {id(x): name for name, x in (*self.module.named_parameters(), *self.module.named_buffers())}
        others = members | {id(x): name for name, x in inputs.items()}
        names: list[str] = []
        for at, (slot, tensor) in enumerate(zip(piece.inputs, sources, strict=True)):
            name = (members if slot in piece.members else others).get(id(tensor), "")
            taken = name in names or (name in members.values() and id(tensor) not in members)
            names.append(name if name and not taken else f"value~{at}")
        return names


def _exported(piece: Piece, tensors: list[torch.Tensor], names: list[str], earlier: list[Any]) -> Form:
    try:
        return Form(piece, tensors, names, earlier)
    except ModelError:  # The exporter takes more with fixed sizes than with free ones.
        return Form(piece, tensors, names, None)


def _own(trace: Trace, piece: Piece, slot: Slot, tensor: torch.Tensor) -> torch.Tensor:
    """The backward pass may read any input, also one that torch would let Python change before then."""
    is_copy = slot in trace.values and not tensor.requires_grad
    return tensor if slot in piece.members or is_copy or not torch.is_grad_enabled() else tensor.clone()


def _laid_out(tensor: torch.Tensor, layout: Layout) -> torch.Tensor:
    """With the strides that Python was told of, on which a later `view` may rely."""
    if tensor.stride() == layout.stride or 0 in layout.stride:
        return tensor
    if all(
        size == 1 or a == b for size, a, b in zip(layout.shape, tensor.stride(), layout.stride, strict=True)
    ):
        return tensor
    return torch.empty_strided(layout.shape, layout.stride, dtype=tensor.dtype).copy_(tensor)


def _become(placeholder: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    vars(tensor).update(vars(placeholder))
    try:
        torch.utils.swap_tensors(placeholder, tensor)  # type: ignore[no-untyped-call]
    except RuntimeError as error:  # Something outside Python holds it.
        raise UnrecordableError from error
    return placeholder


def _remember(cache: dict[Hashable, Any], key: Hashable, value: Any, most: int) -> None:
    """The oldest entry makes room."""
    cache[key] = value
    if len(cache) > most:
        cache.pop(next(iter(cache)), None)


def _what_changes(piece: Piece, variants: _Variants) -> str:
    if not variants.numbers:
        return "The module keeps taking new paths, as with random layer drop or a loop of varying length"
    changed = [site for site, value in piece.numbers.items() if value != variants.numbers[-1][site]]
    functions = {
        operations.name_of(piece.graph[site[1]].function) for site in changed if site[0] == "argument"
    }
    if not functions:
        return "The sizes of the inputs keep changing, where the exporter needs them fixed"
    return (
        f"A number that the module passes to {listing(sorted(functions))} keeps changing, perhaps at random"
    )


def _sizes(inputs: dict[str, torch.Tensor]) -> str:
    return f"The inputs were {', '.join(f'{name} {list(x.shape)}' for name, x in inputs.items())}."
