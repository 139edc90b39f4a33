"""Optimizers and schedules as Python."""

import dataclasses
from typing import Any

from ortlab.step import schedules
from ortlab.step.optimizers import BUILT_IN, Optimizer

SCHEDULES = {
    kind.__name__: kind
    for kind in (schedules.Warmup, schedules.Linear, schedules.Cosine, schedules.Step, schedules.OneCycle)
}
_OURS = (*BUILT_IN.values(), *SCHEDULES.values())


def is_writable(value: Any) -> bool:
    """Whether `code_of` gives code that stands on its own."""
    return type(value) in _OURS and (not callable(value.lr) or is_writable(value.lr))


def code_of(value: Any) -> str:
    """The Python that makes an optimizer, with the defaults left out."""
    if type(value) not in _OURS:
        return str(getattr(value, "__name__", None) or repr(value))
    fields = sorted(dataclasses.fields(value), key=lambda field: field.name == "clip_norm")
    given = [
        f"{f.name}={code_of(getattr(value, f.name))}"
        for f in fields
        if f.name == "lr" or getattr(value, f.name) != f.default
    ]
    module = "optim" if isinstance(value, Optimizer) else "schedules"
    return f"ortlab.{module}.{type(value).__name__}({', '.join(given)})"
