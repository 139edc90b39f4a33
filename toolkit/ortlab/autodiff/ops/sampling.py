"""Reading an image at computed places: grids, regions of interest, and deformable convolutions."""

import itertools
import math
from collections.abc import Sequence

from ortlab.autodiff.builder import Builder
from ortlab.autodiff.rules import lowers
from ortlab.autodiff.tensors import (
    along,
    arange,
    clamp,
    floats,
    zeros_like,
)
from ortlab.autodiff.values import Unsupported, Value

Taps = list[tuple[Value, Value]]  # Whole positions along one axis, each with its weight.


def _taps(g: Builder, place: Value, mode: str) -> Taps:
    if mode == "nearest":
        return [(g.as_int(g.Round(place)), g.tensor(1.0))]
    low = g.Floor(place)
    t, index = place - low, g.as_int(low)
    if mode == "linear":
        return [(index, 1 - t), (index + 1, t)]
    a = -0.75
    near = [((a + 2) * d - (a + 3)) * d * d + 1 for d in (t, 1 - t)]
    far = [((a * d - 5 * a) * d + 8 * a) * d - 4 * a for d in (1 + t, 2 - t)]
    return [(index - 1, far[0]), (index, near[0]), (index + 1, near[1]), (index + 2, far[1])]


def _inside(
    g: Builder, index: Value, weight: Value, size: Value, padding: str, align_corners: int
) -> tuple[Value, Value]:
    if padding == "reflection":
        period = g.Max(2 * (size - 1), 1) if align_corners else 2 * size
        index = g.Min(index % period, (period if align_corners else period - 1) - index % period)
    elif padding == "zeros":
        weight = weight * g.as_float((index >= 0) & (index < size))
    return clamp(g, index, 0, size - 1), weight


@lowers("GridSample")
def grid_sample(
    g: Builder,
    x: Value,
    grid: Value,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Value:
    n, c, *sizes = g.dims(x)
    points, pixels = g.Reshape(grid, [n, 1, -1, len(sizes)]), g.Reshape(x, [n, c, -1])
    axes = []
    for at, size in enumerate(sizes):
        unit = (g.Gather(points, len(sizes) - 1 - at, axis=3) + 1) / 2
        place = unit * g.as_float(size - 1) if align_corners else unit * g.as_float(size) - 0.5
        axes.append([_inside(g, *tap, size, padding_mode, align_corners) for tap in _taps(g, place, mode)])
    terms = []
    for corner in itertools.product(*axes):
        index, weight = corner[0]
        for size, (inner, factor) in zip(sizes[1:], corner[1:], strict=True):
            index, weight = index * size + inner, weight * factor
        terms.append(g.GatherElements(pixels, g.Expand(index, [1, c, 1]), axis=2) * weight)
    return g.Reshape(g.Sum(*terms), [n, c, *g.dims(grid)[1:-1]])


@lowers("AffineGrid")
def affine_grid(g: Builder, theta: Value, size: Value, *, align_corners: int = 0) -> Value:
    (rank,) = size.sizes
    if not isinstance(rank, int):
        raise Unsupported("the rank of its image is unknown")
    sizes = [g.Gather(size, axis) for axis in range(2, rank)]
    grid = g.Reshape(g.Gather(theta, rank - 2, axis=2), [0, *[1] * len(sizes), -1])
    for at, length in enumerate(sizes):
        steps, count = g.as_float(arange(g, length)), g.as_float(length)
        unit = (2 * steps + 1 - count) / (g.Max(count - 1, 1.0) if align_corners else count)
        slope = g.Reshape(g.Gather(theta, len(sizes) - 1 - at, axis=2), [0, *[1] * len(sizes), -1])
        grid = grid + slope * along(g, unit, at + 1, rank)
    return grid


def _pixels(g: Builder, x: Value, image: Value, rows: Value, columns: Value) -> Value:
    """`x` at [region, bin, sample] rows and columns, as [region, bin, sample, bin, sample, channel]."""
    _, c, h, w = g.dims(x)
    table = g.Reshape(g.Transpose(x, perm=[0, 2, 3, 1]), [-1, c])
    lines = along(g, image, 0, 3) * h + rows
    return g.Gather(table, g.Unsqueeze(lines * w, [3, 4]) + g.Unsqueeze(columns, [1, 2]))


def _both(g: Builder, rows: Value, columns: Value) -> Value:
    return g.Unsqueeze(rows, [3, 4, 5]) * g.Unsqueeze(columns, [1, 2, 5])


def _most(g: Builder, counts: Value) -> Value:
    return g.as_int(g.ReduceMax(g.Concat(g.Reshape(counts, [-1]), floats(g, 1), axis=0), keepdims=0))


@lowers("RoiAlign", always=True)  # The runtime's own warns, and reads out of bounds for a bad index.
def roi_align(
    g: Builder,
    x: Value,
    rois: Value,
    images: Value,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Value:
    shifted = coordinate_transformation_mode == "half_pixel"
    corners = g.Reshape(rois * spatial_scale - 0.5 * shifted, [-1, 4, 1, 1])
    taps, shares = [], []
    for column, bins, size in ((1, output_height, g.dim(x, 2)), (0, output_width, g.dim(x, 3))):
        start = g.Gather(corners, column, axis=1)
        extent = g.Gather(corners, column + 2, axis=1) - start
        step = (extent if shifted else g.Max(extent, 1.0)) / bins
        count = zeros_like(g, step) + sampling_ratio if sampling_ratio > 0 else g.Ceil(step)
        # Every region takes as many samples as the largest. The spare ones repeat its last.
        sample, least = g.as_float(arange(g, sampling_ratio or _most(g, count))), g.Max(count, 1.0)
        place = start + step * (
            along(g, g.as_float(arange(g, bins)), 1, 3) + (g.Min(sample, least - 1) + 0.5) / least
        )
        seen = g.as_float((place >= -1) & (place <= g.as_float(size)) & (count > 0))
        inside = g.Clip(place, 0.0, g.as_float(size - 1))
        taps.append([(g.Min(index, size - 1), weight * seen) for index, weight in _taps(g, inside, "linear")])
        shares.append(g.as_float(sample < count) / least)
    terms = [
        _pixels(g, x, images, row, column) * _both(g, a, b)
        for (row, a), (column, b) in itertools.product(*taps)
    ]
    if mode == "max":
        pooled = g.ReduceMax(g.Max(*terms), [2, 4], keepdims=0)
    else:
        pooled = g.ReduceSum(g.Sum(*terms) * _both(g, *shares), [2, 4], keepdims=0)
    return g.Transpose(pooled, perm=[0, 3, 1, 2])


@lowers("MaxRoiPool")
def max_roi_pool(
    g: Builder, x: Value, rois: Value, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0
) -> Value:
    scaled = g.Reshape(g.detach(rois) * spatial_scale, [-1, 5, 1, 1])
    corners = g.Sign(scaled) * g.Floor(g.Abs(scaled) + 0.5)
    places, filled = [], []
    for column, bins, size in ((2, pooled_shape[0], g.dim(x, 2)), (1, pooled_shape[1], g.dim(x, 3))):
        start, limit = g.Gather(corners, column, axis=1), g.as_float(size)
        step = g.Max(g.Gather(corners, column + 2, axis=1) - start + 1, 1.0) / bins
        number = along(g, g.as_float(arange(g, bins)), 1, 3)
        first = g.Clip(g.Floor(number * step) + start, 0.0, limit)
        end = g.Clip(g.Ceil((number + 1) * step) + start, 0.0, limit)
        place = g.Min(first + g.as_float(arange(g, _most(g, end - first))), end - 1)
        places.append(clamp(g, g.as_int(place), 0, size - 1))
        filled.append(g.as_float(end > first))
    pixels = _pixels(g, x, g.as_int(g.Gather(rois, 0, axis=1)), *places)
    return g.Transpose(g.ReduceMax(pixels * _both(g, *filled), [2, 4], keepdims=0), perm=[0, 3, 1, 2])


@lowers("DeformConv", always=True)  # Older runtimes have no kernel.
def deformable_conv(
    g: Builder,
    x: Value,
    weight: Value,
    offset: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    offset_group: int = 1,
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Value:
    """Interpolation at the shifted places, and one matrix product for each group."""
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
