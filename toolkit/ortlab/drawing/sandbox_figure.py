"""The Playground as a still picture."""

from typing import Any

import numpy as np

from ortlab.apps.sandbox import Sandbox
from ortlab.base.arrays import Array
from ortlab.drawing.figures import new_figure

CLASS_COLOURS = ["#e8790c", "#1976d2", "#2e9d5b", "#9c4dcc", "#d32f2f", "#8d6e63"]
_SIDE = 96
_TILE, _PITCH = 48, 58  # Pixels of a neuron's map, and from one map to the next.


def sandbox_figure(box: Sandbox) -> Any:
    """Each neuron's map, in a column for each layer, and the network's answer under the points."""
    from matplotlib.colors import LinearSegmentedColormap, to_rgb

    answers, *hidden = box.maps(_SIDE)
    figure = new_figure(4.4 + 0.7 * len(hidden), 4)
    scale = LinearSegmentedColormap.from_list("", [CLASS_COLOURS[0], "white", CLASS_COLOURS[1]])
    if hidden:
        neurons, panel = figure.subplots(1, 2, width_ratios=[len(hidden), 6])
        neurons.imshow(_tiled(hidden, scale))
        neurons.set_axis_off()
    else:
        panel = figure.subplots()
    rows, (low, high) = box.points.shown_rows(), box.points.corners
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
    panel.set_title(_title(box), fontsize=9)
    panel.set(xlim=extent[:2], ylim=extent[2:])
    return figure


def _tiled(layers: list[Array], scale: Any) -> Array:
    """All maps as one image. Axes for each would take seconds to lay out, after every stroke of a pen."""
    tallest, every = max(layer.shape[1] for layer in layers), _SIDE // _TILE
    image = np.zeros((tallest * _PITCH, len(layers) * _PITCH, 4), np.uint8)
    for column, layer in enumerate(layers):
        for row, neuron in enumerate(np.nan_to_num(layer.T, posinf=0, neginf=0).astype(float)):
            values = neuron.reshape(_SIDE, _SIDE)[::every, ::every] / max(np.abs(neuron).max(), 1)
            top, left = (2 * row + tallest - layer.shape[1]) * _PITCH // 2, column * _PITCH
            framed = image[top : top + _TILE + 2, left : left + _TILE + 2]
            framed[:] = 90, 90, 90, 255
            framed[1:-1, 1:-1] = scale((values + 1) / 2, bytes=True)
    return image


def _title(box: Sandbox) -> str:
    if box.has_diverged(scores := box.scores()):
        return "diverged"
    # Rounded down, so that 100% means every point.
    parts = (
        f"{name} error {score:.3g}" if box.is_regression else f"{name} accuracy {int(100 * score + 1e-9)}%"
        for name, score in scores.items()
    )
    return ", ".join(parts) or "no points yet"
