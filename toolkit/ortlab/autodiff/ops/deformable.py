"""DeformConv, as interpolation at the shifted places and one matrix product for each group."""

import itertools
import math
from collections.abc import Sequence

from ortlab.autodiff.builder import Builder
from ortlab.autodiff.rules import lowers
from ortlab.autodiff.tensors import along, arange, clamp
from ortlab.autodiff.values import Value

Ints = Sequence[int]


@lowers("DeformConv", always=True)  # Older runtimes have no kernel.
def deformable_conv(
    g: Builder,
    x: Value,
    weight: Value,
    offset: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    offset_group: int = 1,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    (n, channels, *sizes), (filters, _, *extents), outputs = g.dims(x), g.dims(weight), g.dims(offset)[2:]
    spatial, kernel = len(sizes), [extent.ints("kernel size")[0] for extent in extents]
    shifts = g.Reshape(offset, [n, offset_group, *kernel, spatial, *outputs])
    neighbours = []  # For each axis, the two whole positions around each place, with their weights.
    for at, size in enumerate(sizes):
        taps = along(g, arange(g, kernel[at]) * (dilations[at] if dilations else 1), at, 2 * spatial)
        starts = arange(g, outputs[at]) * (strides[at] if strides else 1) - (pads[at] if pads else 0)
        regular = g.as_float(taps + along(g, starts, spatial + at, 2 * spatial))
        place = g.Reshape(g.Gather(shifts, at, axis=2 + spatial) + regular, [n, offset_group, 1, -1])
        low = g.Floor(place)
        pairs = ((g.as_int(low), 1 - (place - low)), (g.as_int(low) + 1, place - low))
        neighbours.append(
            [(clamp(g, i, 0, size - 1), share * g.as_float((i >= 0) & (i < size))) for i, share in pairs]
        )
    depth = channels / offset_group
    pixels, terms = g.Reshape(x, [n, offset_group, depth, -1]), []
    for corner in itertools.product(*neighbours):
        index, share = corner[0]
        for size, (inner, factor) in zip(sizes[1:], corner[1:], strict=True):
            index, share = index * size + inner, share * factor
        terms.append(g.GatherElements(pixels, g.Expand(index, [1, 1, depth, 1]), axis=3) * share)
    sampled = g.Sum(*terms)
    if mask is not None:
        sampled = sampled * g.Reshape(mask, [n, offset_group, 1, -1])
    columns = g.Reshape(sampled, [n, group, channels / group * math.prod(kernel), -1])
    y = g.Reshape(g.Reshape(weight, [group, filters / group, -1]) @ columns, [n, filters, *outputs])
    return y if bias is None else y + along(g, bias, 1, x.rank)
