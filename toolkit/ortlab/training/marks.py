"""Says in a few words what changed between two steps."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ortlab.base.errors import listing
from ortlab.losses.base import Loss
from ortlab.optim.base import Optimizer

_ARROW = "\N{RIGHTWARDS ARROW}"


def of_optimizer(old: Optimizer, new: Optimizer) -> str:
    before, after = old.get_config(), new.get_config()
    if type(old) is not type(new) or before.get("cls") is not after.get("cls"):
        name = _text(after.get("cls", type(new)))  # A torch optimizer goes by its class there.
        return name + (f" {new.lr:g}" if isinstance(new.lr, float) else "")
    changed = (name for name in {**before, **after} if before.get(name) != after.get(name))
    return ", ".join(
        f"{name} {_text(before.get(name))} {_ARROW} {_text(after.get(name))}" for name in changed
    )


def of_trainable(old: frozenset[str], new: frozenset[str]) -> Iterator[str]:
    for verb, names in (("froze", old - new), ("unfroze", new - old)):
        if names:
            yield f"{verb} {listing(sorted(names), 2)}"


def of_losses(losses: Sequence[Loss]) -> str:
    return f"loss {_ARROW} {' + '.join(type(loss).__name__ for loss in losses)}"


def _text(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:g}"
    if isinstance(value, Mapping):
        return "/".join(map(_text, value.values()))
    if callable(value):
        return str(getattr(value, "__name__", type(value).__name__))
    return "off" if value is None else f"{value!r:.30}"
