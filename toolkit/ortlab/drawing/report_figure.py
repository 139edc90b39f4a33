"""A report as a figure."""

import textwrap
from typing import Any

import numpy as np

from ortlab.base.tables import shown
from ortlab.drawing.figures import new_figure
from ortlab.inspection.report import NO_SAMPLE_LOSSES, Report, caption, has_sample_losses

_MOST_CLASSES, _WORST = 20, 8


def report_figure(report: Report) -> Any:
    figure = new_figure(9.5, 5.8)
    figure.suptitle(repr(report).removeprefix("Report(").removesuffix(")"), fontsize=11)
    top, bottom = figure.subfigures(2, height_ratios=[2.6, 1])
    left, right = top.subplots(1, 2)
    if report.classes:
        _by_class(right, report, chosen := report._tally.busiest(_MOST_CLASSES))
        _confusion(left, report, chosen) if report.task == "classes" else _histogram(left, report)
    else:
        {"values": _scatter, "ranks": _ranks}.get(report.task, _nothing)(left, report)
        _histogram(right, report)
    for panel in (left, right):
        panel.spines[["top", "right"]].set_visible(False)
    _worst(bottom, report)
    return figure


def _names(report: Report, chosen: list[int]) -> list[str]:
    return [shown(str((report.classes or [])[at]), 16) for at in chosen]


def _confusion(panel: Any, report: Report, chosen: list[int]) -> None:
    counts = report._tally.among(chosen)
    names, places = _names(report, chosen), range(len(chosen))
    panel.imshow(counts, cmap="Blues", vmin=0)
    for (row, column), count in np.ndenumerate(counts):
        if count:
            colour = "white" if count > counts.max() / 2 else "black"
            panel.text(
                column, row, count, ha="center", va="center", color=colour, fontsize=9 - len(chosen) // 6
            )
    slant = {"rotation": 45, "ha": "right"} if max(map(len, names)) > 2 else {}
    panel.set_xticks(places, names, parse_math=False, fontsize=8, **slant)
    panel.set_yticks(places, names, parse_math=False, fontsize=8)
    part = f" (the {len(chosen)} most confused classes)" * (len(chosen) < len(report.classes or ()))
    panel.set(xlabel=f"predicted{part}", ylabel="true")


def _by_class(panel: Any, report: Report, chosen: list[int]) -> None:
    places = np.arange(len(chosen))
    measures = {"precision": report.precision, "recall": report.recall, "IoU": report.iou}
    shown_measures = {name: each for name, each in measures.items() if each is not None}
    height = 0.8 / len(shown_measures)
    for at, (name, each) in enumerate(shown_measures.items()):
        panel.barh(places - 0.4 + (at + 0.5) * height, each[chosen], height, label=name)
    panel.set_yticks(places, _names(report, chosen), parse_math=False, fontsize=8)
    panel.set(xlim=(0, 1), ylim=(len(chosen) - 0.5, -0.5))
    panel.legend(frameon=False, ncols=3, loc="lower center", bbox_to_anchor=(0.5, 0.98), fontsize=9)


def _scatter(panel: Any, report: Report) -> None:
    points = report._tally.points()
    panel.scatter(*points.T, s=8, alpha=0.6, linewidths=0)
    panel.axline((points[0, 0],) * 2, slope=1, color="gray", linewidth=1, linestyle="--")
    panel.set(xlabel="true", ylabel="predicted")


def _ranks(panel: Any, report: Report) -> None:
    panel.bar(*np.unique(report.predictions, return_counts=True))
    panel.xaxis.get_major_locator().set_params(integer=True)
    panel.set(xlabel="rank of the right passage in its batch", ylabel="queries")


def _nothing(panel: Any, report: Report) -> None:
    panel.set_axis_off()


def _histogram(panel: Any, report: Report) -> None:
    if not has_sample_losses(report):
        return _nothing(panel, report)
    panel.hist(report.losses[np.isfinite(report.losses)].astype(np.float32).astype(float), 30)
    panel.set(xlabel="loss", ylabel="samples")


def _worst(figure: Any, report: Report) -> None:
    if not has_sample_losses(report):
        figure.suptitle(NO_SAMPLE_LOSSES, fontsize=10)
        return
    most = _WORST if report.iou is None else _WORST // 2  # Each shows two masks.
    sides = " (true → predicted)" if report.task in ("classes", "labels", "values") else ""
    figure.suptitle(f"The worst samples{sides}", fontsize=10)
    worst = report.worst(most).tolist()
    if report._samples[worst[0]].pixels is None:
        lines = (f"{at}: {caption(report, at)}   {report._samples[at].text}" for at in worst)
        text = "\n".join(textwrap.shorten(line, 130, placeholder=" …") for line in lines)
        figure.text(0.03, 0.8, text, va="top", fontsize=8, parse_math=False)
        return
    for place, at in enumerate(worst, 1):
        if (pixels := report._samples[at].pixels) is not None:
            panel = figure.add_subplot(1, most, place, xticks=[], yticks=[])
            panel.imshow(pixels)
            panel.set_xlabel(shown(caption(report, at), 22), fontsize=8, parse_math=False)
