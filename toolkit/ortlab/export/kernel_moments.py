"""Reads moments as the training wheel's AdamW node holds them: in checkpoints, and in format 1."""

from typing import Any

from ortlab.graph.signature import Array
from ortlab.runtime.optimizer import MOMENTS, SGD


def as_slot(kind: str, first: Array, second: Array, scale: float) -> dict[str, Array]:
    """The node stands in for SGD with momentum, with a first moment that is `scale` times the momentum."""
    if kind == "SGD with momentum":
        return {"momentum": first / scale}
    return {"square": second} if kind == "RMSprop" else {"mean": first, "square": second}


def from_format_1(state: dict[str, Any]) -> dict[str, Any]:
    """A session file's `state`, as format 2 has it."""
    slots, missed = [], []
    for name, pairs in state["slots"]:
        slot = dict(pairs)
        missed.append([name, slot.pop("joined", 0)])
        if state["kind"] == SGD:
            slot = {}
        elif MOMENTS[0] in slot:
            slot = as_slot(state["kind"], slot[MOMENTS[0]], slot[MOMENTS[1]], state["moment_scale"])
        slots.append([name, list(slot.items())])
    return {"kind": state["kind"], "updates": state["updates"], "slots": slots, "missed": missed}
