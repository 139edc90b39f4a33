"""Between an optimizer and the text fields of a form. The fields come from its own dataclass."""

import dataclasses
from typing import Any

from ortlab.errors import UsageError
from ortlab.step import schedules
from ortlab.step.optimizers.base import Optimizer
from ortlab.step.optimizers.rules import BUILT_IN
from ortlab.training.source_code import SCHEDULES

CONSTANT, CUSTOM = "constant", "from Python"
_FIRST_GUESS = {"steps": 1000, "step_size": 100}  # For fields with no default.


def form_of(optimizer: Optimizer) -> dict[str, Any]:
    """`fields` holds [name, text] for the rate or its schedule, and then for the other settings."""
    kind, rate = type(optimizer).__name__, optimizer.lr
    kind = kind if BUILT_IN.get(kind) is type(optimizer) else CUSTOM
    plain = SCHEDULES.get(type(rate).__name__) is type(rate) and not callable(getattr(rate, "lr", None))
    schedule = type(rate).__name__ if plain else CUSTOM if callable(rate) else CONSTANT
    values = vars(rate) if plain else {} if callable(rate) else {"lr": rate}
    values = values | {name: getattr(optimizer, name) for name in _settings(BUILT_IN.get(kind, Optimizer))}
    return {
        "kind": kind,
        "kinds": [*BUILT_IN, *[CUSTOM] * (kind == CUSTOM)],
        "schedule": schedule,
        "schedules": [CONSTANT, *SCHEDULES, *[CUSTOM] * (schedule == CUSTOM)],
        "fields": [[name, _text(value)] for name, value in values.items()],
    }


def with_kind(optimizer: Optimizer, kind: str) -> Optimizer:
    return BUILT_IN[kind](optimizer.lr, clip_norm=optimizer.clip_norm) if kind in BUILT_IN else optimizer


def with_schedule(optimizer: Optimizer, schedule: str) -> Optimizer:
    if schedule == CUSTOM:
        return optimizer
    peak: Any = optimizer.lr
    while callable(peak):
        peak = vars(peak)["lr"] if isinstance(peak, schedules.Schedule) else schedules.rate_at(peak, 0)
    if schedule == CONSTANT:
        return optimizer.replace(lr=peak)
    length = dataclasses.fields(SCHEDULES[schedule])[1].name
    return optimizer.replace(
        lr=SCHEDULES[schedule](
            peak, 100 if schedule == "Warmup" else getattr(optimizer.lr, length, _FIRST_GUESS[length])
        )
    )


def with_field(optimizer: Optimizer, name: str, text: str) -> Optimizer:
    value, rate = _parse(name, text), optimizer.lr
    if dataclasses.is_dataclass(rate) and not isinstance(rate, type) and name in vars(rate):
        return optimizer.replace(lr=dataclasses.replace(rate, **{name: value}))
    return optimizer.replace(**{name: value})


def _settings(kind: type[Optimizer]) -> list[str]:
    return [
        *(field.name for field in dataclasses.fields(kind) if field.name not in ("lr", "clip_norm")),
        "clip_norm",
    ]


def _text(value: Any) -> str:
    return (
        ""
        if value is None
        else ", ".join(map(_text, value))
        if isinstance(value, tuple)
        else repr(value).removesuffix(".0")
    )


def _parse(name: str, text: str) -> Any:
    if not text.strip():
        return None
    try:
        numbers = [float(part) for part in text.strip("() ").split(",")]
    except ValueError:
        raise UsageError(f"{name} must be a number, not {text[:40]!r}.") from None
    return tuple(numbers) if len(numbers) > 1 else int(numbers[0]) if numbers[0].is_integer() else numbers[0]
