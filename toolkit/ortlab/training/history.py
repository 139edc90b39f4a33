"""What happened in a session."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, cast

from ortlab.base import display, tables
from ortlab.base.files import PathLike

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame


@dataclass(repr=False)
class History:
    """The losses and results of a session. `fit` returns it, and it is also `session.history`.

    Attributes:
        loss: The loss of each step.
        lr: The learning rate of each step. With rates by pattern, that of the last pattern.
        epochs: A dict for each epoch, with its number `epoch`, the `step` that it ended at, its mean `loss`,
            and each validation result as `val_loss`, `val_accuracy` and so on.
        marks: `(step, text)` for each change in mid-run, such as another optimizer or a frozen layer.
        rates: With rates by pattern, each pattern's rate at each step, or NaN where it was not in use.
        kept: The dict of the epoch whose weights `EarlyStopping` put back, until the next step; or None.

    Example:
        >>> session = ortlab.Session(ortlab.toys.mlp([2, 2]))
        >>> history = session.fit(ortlab.toys.points("blobs", 400), epochs=2, batch_size=100)
        >>> len(history.loss), history.epochs[-1]["step"]
        (8, 8)
    """

    loss: list[float] = field(default_factory=list)
    lr: list[float] = field(default_factory=list)
    epochs: list[dict[str, float]] = field(default_factory=list)
    marks: list[tuple[int, str]] = field(default_factory=list)
    rates: dict[str, list[float]] = field(default_factory=dict)
    kept: dict[str, float] | None = None

    @property
    def results(self) -> dict[str, float]:
        """The results of the epoch whose weights the run ended with: `kept`, or else the last."""
        return self.kept or (self.epochs[-1] if self.epochs else {})

    def add(self, loss: float, rates: Mapping[str, float], by_pattern: bool) -> None:
        """For the session: record a step."""
        if by_pattern or self.rates:
            self._add_rates(rates if by_pattern else {})
        self.lr.append(list(rates.values())[-1] if by_pattern else rates["*"])
        self.loss.append(loss)
        self.kept = None

    def _add_rates(self, rates: Mapping[str, float]) -> None:
        for pattern in {**self.rates, **rates}:
            if pattern not in self.rates:
                self.rates[pattern] = [math.nan] * len(self.lr)
            self.rates[pattern].append(rates.get(pattern, math.nan))

    def plot(self) -> Figure:
        """Draw the loss and each validation result.

        Returns:
            A matplotlib figure.

        Example:
            >>> history = ortlab.Session(ortlab.toys.mlp([2, 2])).fit(ortlab.toys.points("blobs"))
            >>> history.plot().savefig("curves.png")
        """
        return cast("Figure", display.presenter().history_figure(self))

    def to_frame(self) -> DataFrame:
        """Make a table of the history. It needs pandas.

        Returns:
            A DataFrame with a row for each step. An epoch's results stand at its last step.

        Example:
            >>> history = ortlab.Session(ortlab.toys.mlp([2, 2])).fit(ortlab.toys.points("blobs"))
            >>> list(history.to_frame().columns)
            ['step', 'loss', 'lr', 'epoch', 'epoch_loss']
        """
        return tables.as_frame(self._columns())

    def to_csv(self, path: PathLike) -> None:
        """Write the table of `to_frame` as CSV. This needs no pandas.

        Args:
            path: The file. Text that a spreadsheet would take for a formula gets a `'` in front.

        Example:
            >>> history = ortlab.Session(ortlab.toys.mlp([2, 2])).fit(ortlab.toys.points("blobs"))
            >>> history.to_csv("history.csv")
        """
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
        back = (
            f", back at epoch {self.kept['epoch']}"
            if self.kept and self.kept["step"] != len(self.loss)
            else ""
        )
        results = "".join(
            f", {name}={value:.3g}" for name, value in self.results.items() if name not in ("epoch", "step")
        )
        return f"History({len(self.loss)} steps, {len(self.epochs)} epochs{back}{results})"
