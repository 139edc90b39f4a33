"""Images whose channels lie in blocks of one vector register: [batch, blocks, height, width, block].

The runtime calls this NCHWc, and states such a tensor's shape as [batch, padded channels, height, width].
"""

from collections.abc import Sequence
from typing import Any

from ortlab.autodiff.builder import Builder
from ortlab.autodiff.dims import Size
from ortlab.autodiff.shapes import Type
from ortlab.autodiff.tensors import concatenated
from ortlab.autodiff.values import FLOAT, Value


def channels(x: Value) -> int:
    """Of an image or a signal, blocked or not. It is 0 for any other value, or if only the run tells."""
    count = x.shape[1] if x.shape is not None and len(x.shape) in (3, 4) else 0
    return count if isinstance(count, int) else 0


def padded(g: Builder, count: int) -> int:
    return -(-count // g.target.block) * g.target.block


def kernel(
    g: Builder, op: str, inputs: Sequence[Any], shape: Sequence[Size | None], **attributes: Any
) -> Value:
    return g.emit(f"com.microsoft.nchwc::{op}", inputs, attributes, types=[Type(FLOAT, tuple(shape))])[0]


def size(g: Builder, x: Value, axis: int) -> Value:
    """As `g.dim`, which may answer with a node of the graph that is being replaced."""
    known = x.sizes[axis]
    if isinstance(known, int):
        return g.tensor(known)
    return g.once(known, lambda: g.Gather(g.emit("Shape", [x], {})[0], axis))


def as_image(g: Builder, x: Value) -> Value:
    """A signal is an image one pixel high."""
    return g.Unsqueeze(x, [2]) if x.rank == 3 else x


def to_blocks(g: Builder, x: Value) -> Value:
    """The channels that fill the last block are zero."""
    x, count = as_image(g, x), channels(x)
    if x.sizes[2:] == (1, 1):  # One pixel lies alike in both layouts.
        return g.Pad(x, [0, -count % g.target.block], None, [1]) if count % g.target.block else x
    if count % 4:  # The kernel moves four channels at a time.
        x = g.Pad(x, [0, -count % 4], None, [1])
    return kernel(g, "ReorderInput", [x], (x.sizes[0], padded(g, count), *x.sizes[2:]))


def from_blocks(g: Builder, x: Value, count: int, rank: int = 4) -> Value:
    alike = x.sizes[1:] == (count, 1, 1)
    y = x if alike else kernel(g, "ReorderOutput", [x], (x.sizes[0], count, *x.sizes[2:]), channels=count)
    return g.Squeeze(y, [2]) if rank == 3 else y


def vector(g: Builder, x: Value, count: int) -> Value:
    """One number for each channel, with zeros to fill the last block."""
    flat = g.Reshape(x, [count])
    return g.Pad(flat, [0, padded(g, count) - count]) if count % g.target.block else flat


def opened(g: Builder, x: Value) -> Value:
    """With its true five axes, on which ordinary operators work."""
    return g.Reshape(x, [0, channels(x) // g.target.block, 0, 0, g.target.block])


def closed(g: Builder, x: Value, count: int) -> Value:
    return g.Reshape(x, [0, count, 0, 0])


def pad(g: Builder, x: Value, amounts: Sequence[Any], filler: Value | None = None) -> Value:
    """By top, left, bottom and right. A negative amount crops."""
    top, left, bottom, right = map(g.tensor, amounts)
    if all(each.constant == 0 for each in (top, left, bottom, right)):
        return x
    block, count, n = g.target.block, channels(x), size(g, x, 0)
    height, width = size(g, x, 2), size(g, x, 3)
    rows = g.Reshape(x, [n * (count // block), height, width * block], allowzero=1)  # Pad copies by rows.
    rows = g.Pad(rows, [0, top, left * block, 0, bottom, right * block], filler)
    return g.Reshape(rows, [n, count, height + top + bottom, width + left + right], allowzero=1)


def fitted(g: Builder, x: Value, sizes: Sequence[Value]) -> Value:
    """Cropped, or filled with zeros, at the bottom and the right."""
    return pad(g, x, [0, 0, sizes[0] - size(g, x, 2), sizes[1] - size(g, x, 3)])


def interleaved(g: Builder, phases: Sequence[Sequence[Value]]) -> Value:
    """The image whose pixel (y, x) comes from `phases[y % rows][x % columns]`."""
    first, block = phases[0][0], g.target.block
    if len(phases) == len(phases[0]) == 1:
        return first
    n, height, width = (size(g, first, axis) for axis in (0, 2, 3))
    lines = n * height * (channels(first) // block)
    rows = [concatenated(g, [g.Reshape(each, [-1, block]) for each in row], 1) for row in phases]
    flat = [g.Reshape(row, [lines, width * (block * len(phases[0]))], allowzero=1) for row in rows]
    shape = [n, channels(first), height * len(phases), width * len(phases[0])]
    return g.Reshape(concatenated(g, flat, 1), shape, allowzero=1)


def means(g: Builder, x: Value) -> Value:
    """Of each channel of each sample. Rows go first, since the kernel's one long sum would lose digits."""
    n, count, height, width = (size(g, x, axis) for axis in range(4))
    if not isinstance(x.sizes[2], int) or x.sizes[2] > 16:
        rows = g.Reshape(x, [n, count * height, 1, width], allowzero=1)
        rows = kernel(g, "GlobalAveragePool", [rows], (*rows.sizes[:2], 1, 1))
        x = g.Reshape(rows, [n, count, height, 1], allowzero=1)
    return kernel(g, "GlobalAveragePool", [x], (*x.sizes[:2], 1, 1))
