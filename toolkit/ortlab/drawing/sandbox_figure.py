"""The Playground as a still picture."""

from typing import Any

import numpy as np

from ortlab.drawing.figures import new_figure
from ortlab.experiments.sandbox import Sandbox

CLASS_COLOURS = ["#e8790c", "#1976d2", "#2e9d5b", "#9c4dcc", "#d32f2f", "#8d6e63"]
_SIDE = 96


def sandbox_figure(box: Sandbox) -> Any:
    """Each neuron's map, in a column for each layer, and the network's answer under the points."""
    from matplotlib.colors import LinearSegmentedColormap, to_rgb

    answers, *hidden = box.maps(_SIDE)
    figure, tallest = new_figure(4.4 + 0.7 * len(hidden), 4), max(box.settings.widths, default=1)
    grid = figure.add_gridspec(2 * tallest, len(hidden) + 1, width_ratios=[*[1] * len(hidden), 6])
    scale = LinearSegmentedColormap.from_list("", [CLASS_COLOURS[0], "white", CLASS_COLOURS[1]])
    for column, layer in enumerate(hidden):
        for row, neuron in enumerate(np.nan_to_num(layer.T, posinf=0, neginf=0).astype(float)):
            top, reach = 2 * row + tallest - layer.shape[1], max(np.abs(neuron).max(), 1)
            panel = figure.add_subplot(grid[top : top + 2, column], xticks=[], yticks=[])
            panel.imshow(neuron.reshape(_SIDE, _SIDE), cmap=scale, vmin=-reach, vmax=reach)
    panel, rows, (low, high) = figure.add_subplot(grid[:, -1]), box.points.shown_rows(), box.points.corners
    extent = low[0], high[0], low[1], high[1]
    if box.is_regression:
        from matplotlib.cm import ScalarMappable
        from matplotlib.colors import Normalize

        surface, dots = scale(answers[:, 0])[:, :3], scale(box.on_colour_scale(box.targets[rows]))
        figure.colorbar(ScalarMappable(Normalize(*box.points.value_range()), scale), ax=panel, aspect=30)
    else:
        colours, classes = np.array([to_rgb(each) for each in CLASS_COLOURS]), answers.shape[1]
        sureness = (answers.max(1, keepdims=True) * classes - 1) / (classes - 1)
        surface, dots = 1 - 0.45 * sureness * (1 - colours[answers.argmax(1)]), colours[box.targets[rows]]
        # An unsure network is pale all over, so the border between its answers gets a line.
        for label in range(1, classes) if len(rows) else ():
            lead = (answers[:, label] - np.delete(answers, label, 1).max(1)).reshape(_SIDE, _SIDE)
            if lead.min() < 0 < lead.max():
                panel.contour(lead, [0], colors="#444", linewidths=1, extent=extent, origin="upper")
    if len(rows):
        panel.imshow(surface.reshape(_SIDE, _SIDE, 3), extent=extent, aspect="auto")
        edges = np.where(box.held_out[rows], "#222", "white").tolist()
        panel.scatter(*box.points.x[rows].T, c=dots, s=16, edgecolors=edges, linewidths=0.6)
    form = "error {:.3g}" if box.is_regression else "accuracy {:.0%}"
    title = ", ".join(f"{name} {form.format(score)}" for name, score in box.scores().items())
    panel.set_title(title or "no points yet", fontsize=9)
    panel.set(xlim=extent[:2], ylim=extent[2:])
    return figure
