"""Optimizers and schedules as Python."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from ortlab import schedules
from ortlab.optim.base import DEFINED, Optimizer
from ortlab.optim.rules import BUILT_IN

SCHEDULES = {
    kind.__name__: kind
    for kind in (schedules.Warmup, schedules.Linear, schedules.Cosine, schedules.Step, schedules.OneCycle)
}
_OURS = (*BUILT_IN.values(), *SCHEDULES.values())


def is_writable(value: Any) -> bool:
    """Whether `code_of` gives code that stands on its own."""
    if isinstance(value, Mapping):
        return all(map(is_writable, value.values()))
    return isinstance(value, float) or (type(value) in _OURS and is_writable(value.lr))


def code_of(value: Any) -> str:
    """The Python that makes an optimizer, with the defaults left out. A user's own class goes by its name."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{pattern!r}: {code_of(each)}" for pattern, each in value.items()) + "}"
    own = DEFINED.get(type(value).__name__) is type(value)
    if type(value) not in _OURS and not own:
        return str(getattr(value, "__name__", None) or repr(value))
    fields = sorted(dataclasses.fields(value), key=lambda field: field.name == "clip_norm")
    given = [
        f"{f.name}={code_of(getattr(value, f.name))}"
        for f in fields
        if f.name == "lr" or getattr(value, f.name) != f.default
    ]
    module = "" if own else "ortlab.optim." if isinstance(value, Optimizer) else "ortlab.schedules."
    return f"{module}{type(value).__name__}({', '.join(given)})"
