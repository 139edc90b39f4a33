"""What happened in a session."""

from dataclasses import dataclass, field
from typing import Any

from ortlab import display


@dataclass(repr=False)
class History:
    """`loss` and `lr` have a value for each step.

    `epochs` has a dict for each epoch: its number, the step that it ended at, its mean `loss`, and each
    validation result as `val_loss`, `val_accuracy` and so on. `marks` has (step, what changed there).
    """

    loss: list[float] = field(default_factory=list)
    lr: list[float] = field(default_factory=list)
    epochs: list[dict[str, float]] = field(default_factory=list)
    marks: list[tuple[int, str]] = field(default_factory=list)

    def plot(self) -> Any:
        """The curves as a matplotlib figure."""
        return display.presenter().history_figure(self)

    def __repr__(self) -> str:
        last = self.epochs[-1] if self.epochs else {}
        results = "".join(
            f", {name}={value:.3g}" for name, value in last.items() if name not in ("epoch", "step")
        )
        return f"History({len(self.loss)} steps, {len(self.epochs)} epochs{results})"
