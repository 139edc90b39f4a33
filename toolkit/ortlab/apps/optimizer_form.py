"""Between an optimizer and the text fields of a form. The fields come from its own dataclass."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any

from ortlab import schedules
from ortlab.base.config import built_in
from ortlab.base.errors import UsageError
from ortlab.optim.base import Optimizer
from ortlab.optim.choosing import kinds

SCHEDULES: dict[str, Any] = built_in(schedules.Schedule)
CONSTANT, CUSTOM = "constant", "from Python"
BY_PATTERN = ("lr", "weight_decay")
SPAN = ("start", "steps", "step_size")  # The fields that place a schedule in a run.
_OFF, _ON = ("", "off", "none", "no", "false"), ("on", "yes", "true")


def form_of(optimizer: Optimizer) -> dict[str, Any]:
    """`fields` holds [name, text] for the rate and its schedule, and then for the other settings.

    A setting that is by pattern is under `patterns` instead, as rows of [pattern, text].
    """
    kind = next((name for name, each in kinds().items() if each is type(optimizer)), CUSTOM)
    schedule, shared = _schedule_of(optimizer)
    settings = {name: getattr(optimizer, name) for name in _settings(optimizer, kind)}
    rate = (
        _each_rate(optimizer.lr, peak_of) if schedule != CUSTOM or isinstance(optimizer.lr, Mapping) else None
    )
    values = ({} if rate is None else {"lr": rate}) | shared | settings
    return {
        "kind": kind,
        "kinds": [*kinds(), *[CUSTOM] * (kind == CUSTOM)],
        "schedule": schedule,
        "schedules": [CONSTANT, *SCHEDULES, *[CUSTOM] * (schedule == CUSTOM)],
        "fields": [[name, _text(value)] for name, value in values.items() if not isinstance(value, Mapping)],
        "switches": [name for name, value in values.items() if isinstance(value, bool)],
        "patterns": {
            name: [[key, _text(each)] for key, each in values[name].items()]
            if isinstance(values[name], Mapping)
            else []
            for name in BY_PATTERN
            if name in values
        },
    }


def with_kind(optimizer: Optimizer, kind: str, typed: Mapping[str, Any] | None = None) -> Optimizer:
    """It keeps the rate, the clipping, and a weight decay that was `typed` or is not the default."""
    if kind not in kinds():
        return optimizer
    defaults = {field.name: field.default for field in dataclasses.fields(optimizer)}
    kept = dict(typed or {})
    if "weight_decay" in defaults and (decay := vars(optimizer)["weight_decay"]) != defaults["weight_decay"]:
        kept["weight_decay"] = decay
    names = {field.name for field in dataclasses.fields(kinds()[kind])}
    try:
        return kinds()[kind](
            optimizer.lr, clip_norm=optimizer.clip_norm, **{k: kept[k] for k in kept.keys() & names}
        )
    except TypeError as error:
        raise UsageError(
            f"{kind} needs settings that have no default, so make it in Python: {error}"
        ) from error


def with_schedule(optimizer: Optimizer, schedule: str, start: int = 0, steps: int = 1000) -> Optimizer:
    """One that begins at the update `start`, and spans `steps` updates."""
    if schedule == CUSTOM:
        return optimizer
    peaks = _each_rate(optimizer.lr, peak_of)
    if schedule == CONSTANT:
        return optimizer.replace(lr=peaks)
    return spanning(
        optimizer.replace(lr=_each_rate(peaks, lambda peak: SCHEDULES[schedule](peak, 1))), start, steps
    )


def place_of(optimizer: Optimizer) -> tuple[int, int] | None:
    """The start and the steps for which `spanning` gives its schedule, if it has one."""
    for rate in rates_of(optimizer).values():
        if isinstance(rate, schedules.Step):
            return rate.start, 3 * rate.step_size
        if type(rate) in SCHEDULES.values():
            return rate.start, rate.steps * (10 if isinstance(rate, schedules.Warmup) else 1)
    return None


def spanning(optimizer: Optimizer, start: int, steps: int) -> Optimizer:
    def placed(rate: Any) -> Any:
        if isinstance(rate, schedules.Step):
            return dataclasses.replace(rate, start=start, step_size=max(-(-steps // 3), 1))
        length = steps // 10 if isinstance(rate, schedules.Warmup) else steps
        return dataclasses.replace(
            rate, start=start, steps=max(length, 2 if isinstance(rate, schedules.OneCycle) else 1)
        )

    return optimizer.replace(lr=_each_rate(optimizer.lr, placed))


def with_field(optimizer: Optimizer, name: str, text: str) -> Optimizer:
    if name == "lr":
        return optimizer.replace(lr=_with_peak(optimizer.lr, _parse(name, text, 1.0)))
    if name in (shared := _schedule_of(optimizer)[1]):
        value = _parse(name, text, shared[name])
        return optimizer.replace(
            lr=_each_rate(optimizer.lr, lambda rate: dataclasses.replace(rate, **{name: value}))
        )
    optional = any(field.name == name and field.default is None for field in dataclasses.fields(optimizer))
    value = (
        None
        if optional and text.strip().lower() in _OFF
        else _parse(name, text, getattr(optimizer, name, 1.0))
    )
    return optimizer.replace(**{name: value})


def with_patterns(optimizer: Optimizer, name: str, rows: list[list[str]]) -> Optimizer:
    """A new pattern's rate follows the schedule of the last one. A lone "*" is the plain setting again."""
    now = getattr(optimizer, name)
    before = now if isinstance(now, Mapping) else {"*": now}
    values = {pattern.strip(): _parse(name, text, 1.0) for pattern, text in rows}
    if len(values) < len(rows) or not values or "" in values:
        raise UsageError("Each row needs a pattern of its own, such as head.* or *.bias.")
    if name == "lr":
        last = list(before.values())[-1]
        values = {key: _with_peak(before.get(key, last), value) for key, value in values.items()}
    return optimizer.replace(**{name: values["*"] if list(values) == ["*"] else values})


def with_highest_rate(optimizer: Optimizer, rate: float) -> Optimizer:
    """Rates by pattern keep their ratios."""
    highest = max(map(peak_of, rates_of(optimizer).values()))
    return optimizer.replace(
        lr=_each_rate(
            optimizer.lr,
            lambda own: _with_peak(own, float(f"{rate * peak_of(own) / highest:.6g}") if highest else rate),
        )
    )


def rates_of(optimizer: Optimizer) -> Mapping[str, Any]:
    return optimizer.lr if isinstance(optimizer.lr, Mapping) else {"*": optimizer.lr}


def peak_of(rate: Any) -> float:
    while callable(rate):
        rate = vars(rate)["lr"] if type(rate) in SCHEDULES.values() else schedules.rate_at(rate, 0)
    return float(rate)


def _with_peak(rate: Any, peak: float) -> Any:
    if callable(rate) and peak_of(rate) == peak:
        return rate
    return (
        dataclasses.replace(rate, lr=_with_peak(rate.lr, peak)) if type(rate) in SCHEDULES.values() else peak
    )


def _each_rate(lr: Any, change: Callable[[Any], Any]) -> Any:
    return {pattern: change(rate) for pattern, rate in lr.items()} if isinstance(lr, Mapping) else change(lr)


def _schedule_of(optimizer: Optimizer) -> tuple[str, dict[str, Any]]:
    """Its name and its fields but the rate, if all patterns share them."""
    rates = list(rates_of(optimizer).values())
    if not any(map(callable, rates)):
        return CONSTANT, {}
    if all(type(rate) in SCHEDULES.values() and not callable(rate.lr) for rate in rates):
        first, *others = (dataclasses.replace(rate, lr=1.0) for rate in rates)
        if all(other == first for other in others):
            return type(first).__name__, {name: each for name, each in vars(first).items() if name != "lr"}
    return CUSTOM, {}


def _settings(optimizer: Optimizer, kind: str) -> list[str]:
    own = [] if kind == CUSTOM else [field.name for field in dataclasses.fields(optimizer) if field.init]
    typeable = (
        name
        for name in own
        if isinstance(getattr(optimizer, name), int | float | str | tuple | Mapping | None)
    )
    return [*(name for name in typeable if name not in ("lr", "clip_norm")), "clip_norm"]


def _text(value: Any) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, tuple):
        return ", ".join(map(_text, value))
    return "" if value is None else value if isinstance(value, str) else repr(value).removesuffix(".0")


def _parse(name: str, text: str, like: Any) -> Any:
    """`like` is the present value, whose type the new one gets."""
    text = text.strip()
    if isinstance(like, str):
        return text
    if isinstance(like, bool):
        if text.lower() not in (*_ON, *_OFF):
            raise UsageError(f"{name} is on or off, not {text[:40]!r}.")
        return text.lower() in _ON
    if isinstance(like, tuple):
        # A comma parts two numbers if a space follows it, or if the numbers have points.
        parts = re.split(r"[;\s]+|,\s+" + "|," * ("." in text), text.strip("()[] "))
        return tuple(_number(name, part.rstrip(","), 1.0) for part in parts if part)
    return _number(name, "0" if text and name != "lr" and text.lower() in _OFF else text, like)


def _number(name: str, text: str, like: Any) -> float:
    if re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+", text):
        if not isinstance(like, int):
            raise UsageError(
                f"{text} can be read in two ways. Type {text.replace(',', '.')} or {text.replace(',', '')}."
            )
        text = text.replace(",", "")
    try:
        number = float(text.replace(",", "."))
    except ValueError:
        raise UsageError(f"{name} must be a number, not {text[:40]!r}.") from None
    return int(number) if isinstance(like, int) and number.is_integer() else number
