"""From what a user passes or picks to an optimizer."""

from typing import Any

from ortlab.base import config
from ortlab.base.errors import UsageError
from ortlab.optim.base import Optimizer
from ortlab.optim.foreign import Block
from ortlab.runtime import blocks


class NamedOptimizer(str):
    """A sweep's name for an optimizer. Where an optimizer is expected, it stands for that one."""

    optimizer: Optimizer


def kinds() -> dict[str, type[Optimizer]]:
    """The built-in rules and the user's own, by the name to show."""
    ours, own = config.built_in(Optimizer), config.defined(Optimizer)
    return ours | {f"{name} (yours)" if name in ours else name: kind for name, kind in own.items()}


def as_optimizer(given: Any) -> Optimizer:
    if isinstance(given, NamedOptimizer):
        return given.optimizer
    if isinstance(given, Optimizer):
        return given
    if blocks.is_block(given):
        return Block(given)
    for name, kind in kinds().items():
        if given is kind or (isinstance(given, str) and given.lower() == name.lower()):
            return kind()
    raise UsageError(
        f"Expected an optimizer such as ortlab.optim.AdamW(), or an onnxblock optimizer, not {given!r:.60}. "
        "For torch's, pass the class to ortlab.optim.Torch."
    )
