"""What happened in a session."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ortlab import display, files, tables


@dataclass(repr=False)
class History:
    """`loss` and `lr` have a value for each step.

    `epochs` has a dict for each epoch: its number, the step that it ended at, its mean `loss`, and each
    validation result as `val_loss`, `val_accuracy` and so on. `marks` has (step, what changed there).
    With rates by pattern, `rates` has those of each pattern, or NaN where it was not in use, and
    `lr` the last one's.
    """

    loss: list[float] = field(default_factory=list)
    lr: list[float] = field(default_factory=list)
    epochs: list[dict[str, float]] = field(default_factory=list)
    marks: list[tuple[int, str]] = field(default_factory=list)
    rates: dict[str, list[float]] = field(default_factory=dict)

    def add(self, loss: float, rates: Mapping[str, float], by_pattern: bool) -> None:
        """For the session: record a step."""
        for pattern in {**self.rates, **rates} if by_pattern else self.rates:
            if pattern not in self.rates:
                self.rates[pattern] = [math.nan] * len(self.lr)
            self.rates[pattern].append(rates.get(pattern, math.nan) if by_pattern else math.nan)
        *_, last = rates.values()
        self.lr.append(last)
        self.loss.append(loss)

    def plot(self) -> Any:
        """The curves as a matplotlib figure."""
        return display.presenter().history_figure(self)

    def to_frame(self) -> Any:
        """A pandas DataFrame with a row for each step. An epoch's results stand at its last step."""
        return tables.as_frame(self._columns())

    def to_csv(self, path: files.PathLike) -> None:
        """Write the same table."""
        tables.write_csv(self._columns(), path)

    def _columns(self) -> dict[str, Sequence[Any]]:
        epochs, marks = list(self.epochs), list(self.marks)  # A run may be adding to them.
        first = int(not any(epoch["step"] == 0 for epoch in epochs))
        losses = [None] * (1 - first) + self.loss
        count = len(losses)

        def padded(rates: list[float]) -> list[float | None]:
            return [*[None] * (1 - first), *rates, *[None] * count][:count]

        sparse: dict[str, list[Any]] = defaultdict(lambda: [None] * count)
        for epoch in epochs:
            for name, value in epoch.items():
                if name != "step":
                    sparse["epoch_loss" if name == "loss" else name][int(epoch["step"]) - first] = value
        for step, text in marks:  # A change shows at the first step that had it.
            if (at := step + 1 - first) < count:
                sparse["change"][at] = "; ".join(filter(None, [sparse["change"][at], text]))
        by_pattern = {f"lr {pattern}": padded(each) for pattern, each in list(self.rates.items())}
        return {
            "step": range(first, first + count),
            "loss": losses,
            "lr": padded(self.lr),
            **by_pattern,
            **sparse,
        }

    def __repr__(self) -> str:
        last = self.epochs[-1] if self.epochs else {}
        results = "".join(
            f", {name}={value:.3g}" for name, value in last.items() if name not in ("epoch", "step")
        )
        return f"History({len(self.loss)} steps, {len(self.epochs)} epochs{results})"
