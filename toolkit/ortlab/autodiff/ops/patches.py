"""A convolution as one matrix product over the whole batch.

The runtime's kernels multiply once for each sample, and read all the weights each time. In the deep layers
of an image model, with many channels and few positions, that takes three to five times as long.
"""

import math
from collections.abc import Callable
from typing import Any

from ortlab.autodiff.builder import Builder
from ortlab.autodiff.tensors import arange, either
from ortlab.autodiff.values import FLOAT, Value

_LEAST_CHANNELS = 128
_MOST_POSITIONS = 64


def may_pay(x: Value, weight: Value, form: dict[str, Any]) -> bool:
    if (
        x.shape is None
        or x.dtype != FLOAT
        or form["group"] != 1
        or not all(isinstance(size, int) for size in weight.sizes)
    ):
        return False
    if x.g.target.block and set(weight.sizes[2:]) == {1}:  # The blocked kernels are as fast there.
        return False
    return weight.rank == 4 and weight.sizes[0] >= _LEAST_CHANNELS  # type: ignore[operator]


class Patches:
    """Images lie as [channels, positions, batch], so that a patch is gathered in blocks, and the weights
    need no transposing."""

    def __init__(self, g: Builder, x: Value, weight: Value, form: dict[str, Any]) -> None:
        self.g, self.x, self.weight, self.form = g, x, weight, form
        self.filters, self.channels, *self.kernel = (int(str(size)) for size in weight.sizes)
        self.batch, _, *self.before = g.dims(x)
        pads = form["pads"]
        self.after = [
            (size + (pads[at] + pads[at + 2] - (taps - 1) * form["dilations"][at] - 1)) / form["strides"][at]
            + 1
            for at, (size, taps) in enumerate(zip(self.before, self.kernel, strict=True))
        ]

    def either(self, like: Value, own: Callable[[], Value], usual: Callable[[], Value]) -> Value:
        """`own()` for few positions and else `usual()`. With free sizes, the run decides."""
        g, positions = self.g, self.after[0] * self.after[1]
        few = (positions <= _MOST_POSITIONS) & (positions > 0)
        if few.constant is None:
            few = few & (g.Min(*self.after, self.batch) > 0)
        return either(g, few, own, usual, like.shape)

    def forward(self, bias: Value | None) -> Value:
        g = self.g
        y = g.Gemm(g.Flatten(self.weight), self._patches(), bias and g.Unsqueeze(bias, [1]))
        return self._batch_first(y, self.filters, self.after)

    def weight_gradient(self, dy: Value) -> Value:
        g = self.g
        rows = g.Flatten(self._batch_last(dy, self.filters, self.after))
        return g.Reshape(g.Gemm(rows, self._patches(), transB=1), list(self.weight.sizes))

    def input_gradient(self, dy: Value) -> Value:
        """Each input position sums what the patches that hold it received."""
        g, taps = self.g, math.prod(self.kernel)
        rows = g.Transpose(g.Flatten(self._batch_last(dy, self.filters, self.after)))
        positions = self.after[0] * self.after[1]
        received = g.Transpose(g.Gemm(rows, g.Flatten(self.weight)))
        received = g.Reshape(received, [self.channels, positions * taps, self.batch], allowzero=1)
        places, inside = [], []
        for at in range(2):
            stride = self.form["strides"][at]
            start = self._on_axis(arange(g, self.before[at]), 2 + at) - self._offsets(at)
            places.append(start / stride)
            inside.append((start >= 0) & (start % stride).equals(0) & (places[at] < self.after[at]))
        tap = g.Reshape(arange(g, taps), [*self.kernel, 1, 1])
        parts = self._gather(received, tap * positions + places[0] * self.after[1] + places[1], inside)
        size = self.before[0] * self.before[1] * self.batch
        summed = g.ReduceSum(g.Reshape(parts, [self.channels, taps, size], allowzero=1), [1])
        return self._batch_first(summed, self.channels, self.before)

    def _patches(self) -> Value:
        g, places, inside = self.g, [], []
        for at in range(2):
            starts = self._on_axis(arange(g, self.after[at]) * self.form["strides"][at], 2 + at)
            places.append(starts + self._offsets(at))
            inside.append((places[at] >= 0) & (places[at] < self.before[at]))
        image = self._batch_last(self.x, self.channels, self.before)
        parts = self._gather(image, places[0] * self.before[1] + places[1], inside)
        shape = [self.channels * math.prod(self.kernel), self.after[0] * self.after[1] * self.batch]
        return g.Reshape(parts, shape, allowzero=1)

    def _gather(self, image: Value, places: Value, inside: list[Value]) -> Value:
        """What lies outside reads an added position of zeros."""
        g = self.g
        return g.Gather(g.Pad(image, [0, 0, 0, 0, 1, 0]), g.Where(inside[0] & inside[1], places, -1), axis=1)

    def _offsets(self, at: int) -> Value:
        dilation, pad = self.form["dilations"][at], self.form["pads"][at]
        return self._on_axis(self.g.tensor([tap * dilation - pad for tap in range(self.kernel[at])]), at)

    def _on_axis(self, vector: Value, axis: int) -> Value:
        return self.g.Unsqueeze(vector, [other for other in range(4) if other != axis])

    def _batch_last(self, images: Value, channels: int, sizes: list[Value]) -> Value:
        g = self.g
        return g.Reshape(
            g.Transpose(g.Flatten(images)), [channels, sizes[0] * sizes[1], self.batch], allowzero=1
        )

    def _batch_first(self, images: Value, channels: int, sizes: list[Value]) -> Value:
        g = self.g
        columns = g.Reshape(images, [sizes[0] * sizes[1] * channels, self.batch], allowzero=1)
        return g.Reshape(g.Transpose(columns), [self.batch, channels, *sizes], allowzero=1)
