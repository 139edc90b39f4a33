"""From what a user passes or picks to an optimizer."""

from typing import Any

from ortlab.base.errors import UsageError
from ortlab.optim.base import DEFINED, Optimizer
from ortlab.optim.foreign import Block
from ortlab.optim.rules import BUILT_IN
from ortlab.runtime import blocks


def kinds() -> dict[str, type[Optimizer]]:
    """The built-in rules and the user's own, by the name to show."""
    return BUILT_IN | {name + " (yours)" * (name in BUILT_IN): kind for name, kind in DEFINED.items()}


def as_optimizer(given: Any) -> Optimizer:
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
