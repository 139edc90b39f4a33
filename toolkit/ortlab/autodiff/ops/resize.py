"""Resize, which filters each axis apart."""

import functools
from typing import Any

from ortlab.autodiff.builder import Builder
from ortlab.autodiff.rules import differentiates
from ortlab.autodiff.tensors import (
    floats,
    transpose_filter,
)
from ortlab.autodiff.values import Node, Unsupported, Value

_TAPS = {"nearest": 1, "linear": 2, "cubic": 4}
_ATTRIBUTES = frozenset(
    "antialias axes coordinate_transformation_mode cubic_coeff_a exclude_outside extrapolation_value "
    "keep_aspect_ratio_policy mode nearest_mode".split()
)


@differentiates("Resize", whole_node=True, note="No gradient for the scales or the region of interest.")
def resize(g: Builder, node: Node, dys: list[Value]) -> Value:
    if unknown := node.attributes.keys() - _ATTRIBUTES:
        raise Unsupported(f"no rule covers its attribute '{min(unknown)}'")
    x, y, dy = node.reads[0], node.outputs[0], dys[0]
    roi, scales, sizes = [*node.inputs[1:], None, None, None][:3]
    form = {**node.attributes, "extrapolation_value": 0.0}
    axes = [axis % x.rank for axis in form.pop("axes", range(x.rank))]
    crops = form.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    linked = (
        sizes is not None and len(axes) > 1 and form.get("keep_aspect_ratio_policy", "stretch") != "stretch"
    )
    if linked and (len(axes) > 2 or crops):
        raise Unsupported("it keeps the aspect ratio of a crop, or of more than two axes")
    if not linked:
        form.pop("keep_aspect_ratio_policy", None)
    for at, axis in enumerate(axes):
        unscaled = (
            scales.constant is not None and scales.constant[at] == 1
            if scales
            else x.sizes[axis] == y.sizes[axis]
        )
        if unscaled and not crops and not linked:
            continue
        length, reach = g.dim(x, axis), g.tensor(_TAPS[form.get("mode", "nearest")])
        if form.get("antialias"):
            reach = reach * 2 * (length / g.Max(g.dim(y, axis), 1) + 1) + 1
        # The rows are tried as images one pixel high. That axis is resized too, because the runtime
        # skips all work when no size changes.
        height, region, factors, target = g.tensor(1), None, None, None
        if crops and roi is not None:
            start, end = g.Gather(roi, [at]), g.Gather(roi, [at + len(axes)])
            region = g.Concat(floats(g, 0), start, floats(g, 1), end, axis=0)
        if scales is not None:
            factors = g.Concat(floats(g, 2), g.Gather(scales, [at]), axis=0)
        elif linked:
            height, target = g.dim(x, axes[1 - at]), g.Gather(sizes, [1 - at, at])
        else:
            target = g.tensor([2, g.dim(y, axis)])
        apply = functools.partial(_resize_rows, g, height, [region, factors, target], form)
        dy = transpose_filter(g, dy, axis, length, reach, apply)
    return dy


def _resize_rows(
    g: Builder, height: Value, how: list[Value | None], form: dict[str, Any], rows: Value
) -> Value:
    images = g.Expand(g.Unsqueeze(rows, [1, 2]), [1, 1, height, 1])
    return g.Squeeze(g.Gather(g.Resize(images, *how, axes=[2, 3], **form), 0, axis=2), [1])
