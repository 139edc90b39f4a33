"""The state file of an exported step, and `Session.import_step`."""

from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from ortlab.base import files
from ortlab.base.errors import FileError, listing
from ortlab.base.locking import Uninterrupted
from ortlab.graph.signature import Array
from ortlab.optim.base import Optimizer
from ortlab.step.state import OptimizerState
from ortlab.training.trainer import Trainer

FILE = "state.safetensors"
# The steps and the updates so far, the seed, and each weight's own updates in the order of their names.
STEPS, UPDATES, SEED, COUNTS = "ortlab.steps", "ortlab.updates", "ortlab.seed", "ortlab.counts"


def moment_key(weight: str, kind: str, moment: str) -> str:
    """The kind of optimizer is part of it, so that one optimizer never takes another's moments."""
    return f"{weight}:{kind}:{moment}"


def encode(arrays: dict[str, Array], rate: float) -> bytes:
    named = {f"state/{name}": np.asarray(array, order="C") for name, array in arrays.items()}
    return safetensors.numpy.save(named, {"lr": repr(rate)})


def import_step(trainer: Trainer, source: files.PathLike) -> None:
    path = files.as_path(source)
    path = path / FILE if path.is_dir() else path
    with files.reading(path) as file:
        try:
            stored = safetensors.numpy.load(file.read())
        except (safetensors.SafetensorError, KeyError, TypeError) as error:
            raise FileError(f"'{path}' is damaged, or is no safetensors file: {error}") from error
    arrays = {key.removeprefix("state/"): array for key, array in stored.items()}
    core, tensors = trainer.model, trainer.tensors()
    counters = {key: arrays.pop(key, None) for key in (STEPS, UPDATES, SEED, COUNTS)}
    if any(each is None or each.dtype != np.int64 or (each < 0).any() for each in counters.values()):
        raise FileError(f"'{path}' is not the state of an exported step: it lacks sound {listing(counters)}.")
    for name, array in arrays.items():
        if array.dtype != np.float32 or not np.isfinite(array).all():
            raise FileError(f"'{name}' in '{path}' must be finite float32. Nothing was imported.")
    values = {tensors[name]: arrays.pop(name) for name in list(arrays) if name in tensors}
    for tensor, array in values.items():
        if array.shape != tensor.shape:
            raise FileError(
                f"'{path}' is for another model: its '{tensor.name}' has shape {list(array.shape)}, not "
                f"{list(tensor.shape)}. Nothing was imported."
            )
    learned = sorted(tensor.name for tensor in values if tensor.kind != "buffer")
    moments = _optimizer_state(trainer.optimizer, arrays, learned, counters, f"'{path}'")
    with core.lock, Uninterrupted():
        core.write(values)
        state = trainer.state
        state.optimizer, state.pending, state.accumulated = moments, [], 0
        state.steps_elsewhere = counters[STEPS].item() - state.steps  # type: ignore[union-attr]
        state.best, state.history.kept = {}, None
        if state.steps:
            state.history.marks.append((state.steps, "imported weights"))
    core.events.emit("values")


def _optimizer_state(
    optimizer: Optimizer, moments: dict[str, Array], learned: list[str], counters: dict[str, Any], path: str
) -> OptimizerState:
    kind, slots = optimizer.state_kind(), {name: dict[str, Array]() for name in learned}
    for key, array in moments.items():
        weight, _, moment = key.rpartition(f":{kind}:")
        if weight not in slots:
            owner, *rest = key.rsplit(":", 2)
            why = (
                f"It holds the moments of {rest[0]}, and this session's optimizer is {kind}"
                if owner in slots and len(rest) == 2
                else f"It is for another model: this one has no '{key}'"
            )
            raise FileError(f"{path} does not fit. {why}. Nothing was imported.")
        slots[weight][moment] = array.copy()
    if counters[COUNTS].shape != (len(learned),) or counters[UPDATES].size != 1 or counters[STEPS].size != 1:
        raise FileError(f"{path} does not fit: it has lost or gained weights. Nothing was imported.")
    updates = counters[UPDATES].item()
    return OptimizerState(
        kind, updates, slots, dict(zip(learned, (updates - counters[COUNTS]).tolist(), strict=True))
    )
