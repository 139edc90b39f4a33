"""matplotlib figures, which people can save."""

import io
from collections.abc import Mapping
from typing import Any

import numpy as np

from ortlab.base.tables import shown
from ortlab.drawing.curves import Curves, across_seeds, smoothed
from ortlab.experiments.rates import RateSearch
from ortlab.training.history import History


def png_of(figure: Any) -> bytes:
    figure.savefig(file := io.BytesIO(), format="png", metadata={"Software": None})
    return file.getvalue()


def new_figure(width: float, height: float) -> Any:
    from matplotlib.figure import Figure

    class Shown(Figure):
        """A figure that a notebook shows although pyplot does not know it."""

        def __repr__(self) -> str:
            return f"<Figure with {len(self.axes)} Axes>"

        def _repr_png_(self) -> bytes:
            return png_of(self)

    return Shown(figsize=(width, height), layout="constrained", dpi=90)


def _panels(names: list[str], extra: float = 0.0) -> tuple[Any, dict[str, Any]]:
    across = min(max(len(names), 1), 3)
    down = max(-(-len(names) // across), 1)
    figure = new_figure(min(3.8 * across + 1, 11), 2.9 * down + extra)
    panels = {name: figure.add_subplot(down, across, at) for at, name in enumerate(names, 1)}
    for name, panel in panels.items():
        panel.set_title(shown(name, 40), parse_math=False)
        panel.spines[["top", "right"]].set_visible(False)
    return figure, panels


def timing_figure(milliseconds: dict[str, float]) -> Any:
    figure = new_figure(6.5, 1.7)
    panel = figure.subplots()
    panel.bar_label(panel.barh(list(milliseconds)[::-1], list(milliseconds.values())[::-1]), fmt=" {:.3g}")
    panel.set_xlabel("milliseconds a call")
    panel.spines[["top", "right"]].set_visible(False)
    return figure


def history_figure(history: History) -> Any:
    curves = Curves(history, 2000).rows()
    if "lr" in curves and not history.rates and np.ptp(curves["lr"]["training"][:, 1:]) == 0:
        del curves["lr"]
    figure, panels = _panels(list(curves))
    for name, kinds in curves.items():
        panel = panels[name]
        for at, (kind, rows) in enumerate(kinds.items()):
            steps, lowest, mean, highest = rows.T
            colour = {"training": "C0", "validation": "C1"}.get(kind, f"C{at + 2}")
            panel.fill_between(steps, lowest, highest, color=colour, alpha=0.25, linewidth=1)
            if (name, kind) == ("loss", "training"):
                mean = smoothed(mean, min(0.85, len(mean) / 100))
            marker = "o" if kind == "validation" and len(rows) <= 60 else None
            panel.plot(steps, mean, color=colour, linewidth=1.3, marker=marker, markersize=3, label=kind)
        for step, _ in history.marks[-50:]:
            panel.axvline(step, color="gray", linestyle=":", linewidth=1)
        panel.set_xlabel("step")
    panels["loss"].legend(frameon=False)
    if history.rates:
        for text in panels["lr"].legend(frameon=False).get_texts():
            text.set(text=shown(text.get_text().removeprefix("pattern "), 30), parse_math=False)
    return figure


def sweep_figure(runs: Mapping[str, list[History]]) -> Any:
    """By epoch, where each run has them; and else by step."""
    by_epoch = all(
        history.epochs and "loss" in history.epochs[0] for each in runs.values() for history in each
    )

    def rows_of(history: History) -> dict[str, dict[str, Any]]:
        if not by_epoch:
            found = Curves(history).rows()
            return {
                f"val_{name}" if kind == "validation" else name: {"": rows}
                for name in found
                for kind, rows in found[name].items()
                if name != "lr"
            }
        names = [name for name in history.epochs[-1] if name not in ("epoch", "step")]
        return {
            name: {"": np.array([[e["epoch"], *[e[name]] * 3] for e in history.epochs if name in e])}
            for name in names
        }

    joined = {
        label: across_seeds([rows_of(history) for history in histories]) for label, histories in runs.items()
    }
    names = list(dict.fromkeys(name for each in joined.values() for name in each))[:9]
    figure, panels = _panels(names, extra=0.22 * -(-min(len(joined), 30) // 3))
    lines = {}
    for at, (label, curves) in enumerate(joined.items()):
        for name in filter(curves.__contains__, names):
            places, lowest, mean, highest = curves[name][""].T
            form = {"linestyle": ["-", "--", ":"][at // 10 % 3], "marker": "o" if len(mean) == 1 else None}
            (lines[label],) = panels[name].plot(places, mean, color=f"C{at % 10}", linewidth=1.4, **form)
            panels[name].fill_between(places, lowest, highest, color=f"C{at % 10}", alpha=0.2, linewidth=0)
    for panel in panels.values():
        panel.set_xlabel("epoch" if by_epoch else "step")
        panel.xaxis.get_major_locator().set_params(integer=True)
    if lines:
        legend = figure.legend(
            list(lines.values())[:30],
            [" "] * min(len(lines), 30),
            loc="outside lower center",
            ncols=len(panels) + 1 if len(panels) < 3 else 4,
            frameon=False,
        )
        for text, label in zip(
            legend.get_texts(), lines, strict=False
        ):  # A legend drops labels that start with _.
            text.set(text=shown(label, 44), parse_math=False)
    return figure


def rate_figure(search: RateSearch) -> Any:
    figure, panels = _panels(["loss"])
    panel = panels["loss"]
    panel.semilogx(search.rates, search.losses, color="C0", alpha=0.3, linewidth=1)
    panel.semilogx(search.rates, search.smoothed, color="C0")
    low, first = min(search.losses), max(search.smoothed[:5])
    room = max(first - low, abs(first) * 0.1, 1e-9)
    panel.set(xlabel="learning rate", ylim=(low - 0.1 * room, first + 0.7 * room))
    if search.suggestion is not None:
        panel.axvline(search.suggestion, color="C1", linestyle="--", label=f"try {search.suggestion:.1g}")
        panel.legend(frameon=False, loc="lower left")
    return figure
