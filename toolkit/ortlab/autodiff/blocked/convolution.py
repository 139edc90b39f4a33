"""A convolution and its two gradients, on blocked images."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ortlab.autodiff.blocked import layout
from ortlab.autodiff.blocked.layout import channels, kernel, padded, size
from ortlab.autodiff.builder import Builder
from ortlab.autodiff.dims import Size
from ortlab.autodiff.shapes import Type
from ortlab.autodiff.tensors import either
from ortlab.autodiff.values import FLOAT, Value

_MOST_PHASES = 16
_FEW_POSITIONS = 256
_MOST_PLAIN_CHANNELS = 7  # Fewer than any block. The kernel reads such an input in the usual layout.


class Window(NamedTuple):
    """Along one axis."""

    taps: int
    stride: int = 1
    dilation: int = 1
    front: int = 0
    back: int = 0

    @property
    def reach(self) -> int:
        return (self.taps - 1) * self.dilation

    def positions(self, length: Size) -> int | None:
        if not isinstance(length, int):
            return None
        return (length + self.front + self.back - self.reach - 1) // self.stride + 1


class Convolution(NamedTuple):
    """A dense or a depthwise one. `inputs` and `filters` count channels."""

    inputs: int
    filters: int
    depthwise: bool
    windows: tuple[Window, Window]

    @classmethod
    def of(cls, g: Builder, shape: Sequence[Size] | None, form: dict[str, Any]) -> "Convolution | None":
        """For a weight of this shape, if the target's kernels compute it."""
        sizes = [each for each in shape or () if isinstance(each, int) and each > 0]
        if not g.target.block or len(sizes) != len(shape or ()) or len(sizes) not in (3, 4):
            return None
        (filters, inputs, *taps), groups = sizes, form.get("group", 1)
        depthwise, ones = groups > 1, [1] * len(taps)
        pads = form.get("pads") or [0, 0] * len(taps)
        lists = taps, form.get("strides") or ones, form.get("dilations") or ones
        windows = [Window(*each) for each in zip(*lists, pads, pads[len(taps) :], strict=False)]
        if (
            (depthwise and (inputs, filters) != (1, groups))
            or form.get("auto_pad", "NOTSET") != "NOTSET"
            or len(windows) != len(taps)
            or any(not 0 <= side <= each.reach for each in windows for side in (each.front, each.back))
        ):
            return None
        return cls(
            inputs * groups, filters, depthwise, (windows[0] if len(taps) > 1 else Window(1), windows[-1])
        )

    @property
    def takes_blocks(self) -> bool:
        return self.depthwise or self.inputs > _MOST_PLAIN_CHANNELS

    @property
    def has_input_gradient(self) -> bool:
        few = math.prod(each.stride for each in self.windows) <= _MOST_PHASES
        return few and all(1 in (each.stride, each.dilation) for each in self.windows)

    @property
    def has_weight_gradient(self) -> bool:
        return self.depthwise or not self.takes_blocks or self.windows[1].dilation == 1

    def forward(self, g: Builder, x: Value, weight: Value, bias: Value | None) -> Value:
        filters, taps = padded(g, self.filters), [each.taps for each in self.windows]
        if self.takes_blocks and not self.depthwise:
            weight = layout.to_blocks(g, weight)
        inputs = channels(weight)
        weight = layout.to_blocks(g, g.Reshape(weight, [1, self.filters, 1, inputs * math.prod(taps)]))
        weight = g.Reshape(weight, [filters, inputs, *taps])
        return self._slide(g, x, weight, bias and layout.vector(g, bias, self.filters), self.windows)

    def input_gradient(self, g: Builder, dy: Value, weight: Value, sizes: Sequence[Value]) -> Value:
        """With a stride, each phase of the input is read by other taps. So it is a convolution of its own."""
        turned, (down, across) = self._turned(g, weight), self.windows
        rows, columns = (
            _phases(window, length, dy.sizes[axis])
            for window, length, axis in zip(self.windows, sizes, (2, 3), strict=True)
        )
        shape = [padded(g, self.inputs), 1 if self.depthwise else padded(g, self.filters)]
        absent = down.taps * across.taps
        if any(None in taps for _, taps in (*rows, *columns)):
            turned = g.Pad(turned, [0, 0, 0, 0, 1, 0])

        def phase(row: _Phase, column: _Phase) -> Value:
            taps = [absent if None in (a, b) else a * across.taps + b for a in row[1] for b in column[1]]  # type: ignore[operator]
            own = turned if taps == list(range(turned.sizes[1])) else g.Gather(turned, taps, axis=1)  # type: ignore[arg-type]
            own = g.Reshape(own, [*shape, row[0].taps, column[0].taps])
            return self._slide(g, dy, own, None, (row[0], column[0]))

        whole = layout.interleaved(g, [[phase(row, column) for column in columns] for row in rows])
        return whole if down.stride == across.stride == 1 else layout.fitted(g, whole, sizes)

    def weight_gradient(self, g: Builder, dy: Value, x: Value) -> Value:
        """As [filters, inputs of each, height, width]."""
        shape = (self.filters, 1 if self.depthwise else self.inputs, *(each.taps for each in self.windows))
        by_samples = self._depthwise_gradient if self.depthwise else self._dense_gradient
        samples = size(g, dy, 0)  # A Scan cannot run on none, which a selection of samples may leave.
        if self.depthwise or not self.takes_blocks or self.windows != (Window(1), Window(1)):
            return either(g, samples > 0, lambda: by_samples(g, dy, x), lambda: g.Expand(0.0, shape), shape)
        # With few positions, adding up each sample's matrix would take longer than making it.
        few = size(g, dy, 2) * size(g, dy, 3) <= _FEW_POSITIONS
        few = few if few.constant else g.Or(few, samples.equals(0))
        return either(g, few, lambda: self._one_product(g, dy, x), lambda: by_samples(g, dy, x), shape)

    def _slide(
        self, g: Builder, x: Value, weight: Value, bias: Value | None, windows: Sequence[Window]
    ) -> Value:
        sizes = [each.positions(length) for each, length in zip(windows, x.sizes[2:], strict=True)]
        return kernel(
            g,
            "Conv",
            [x, weight, bias],
            (x.sizes[0], weight.sizes[0], *sizes),
            group=weight.sizes[0] if self.depthwise else 1,
            strides=[each.stride for each in windows],
            dilations=[each.dilation for each in windows],
            pads=[*(each.front for each in windows), *(each.back for each in windows)],
        )

    def _turned(self, g: Builder, weight: Value) -> Value:
        """Blocked, with inputs and filters swapped: [pairs of blocks, taps, the numbers of a tap]."""
        block, taps = g.target.block, self.windows[0].taps * self.windows[1].taps
        if self.depthwise:
            return g.Reshape(layout.to_blocks(g, g.Reshape(weight, [1, -1, 1, taps])), [-1, taps, block])
        weight, filters = layout.to_blocks(g, weight), padded(g, self.filters)
        if filters > self.filters:
            weight = g.Pad(weight, [0, filters - self.filters], None, [0])
        apart = g.Reshape(weight, [filters // block, block, -1, taps, block])
        return g.Reshape(g.Transpose(apart, perm=[2, 0, 3, 1, 4]), [-1, taps, block * block])

    def _one_product(self, g: Builder, dy: Value, x: Value) -> Value:
        def rows(image: Value, count: int) -> Value:
            shape = (None, None, None, count)
            last = kernel(g, "ReorderOutput", [image], shape, channels=count, channels_last=1)
            return g.Reshape(last, [-1, count])

        return g.Unsqueeze(g.Gemm(rows(dy, self.filters), rows(x, self.inputs), transA=1), [2, 3])

    def _depthwise_gradient(self, g: Builder, dy: Value, x: Value) -> Value:
        """A sample's blocked gradient lies just as a filter for its input does."""
        count, taps = channels(x), [each.taps for each in self.windows]
        swapped = []
        for window, length, positions in zip(self.windows, x.sizes[2:], dy.sizes[2:], strict=True):
            back = window.back
            if isinstance(length, int) and isinstance(positions, int):  # A stride can leave the end unread.
                back = max((positions - 1) * window.stride + window.reach + 1 - window.front - length, 0)
            swapped.append(Window(1, window.dilation, window.stride, window.front, back))

        def of_sample(image: Value, filters: Value) -> list[Value]:
            found = self._slide(g, image, filters, None, swapped)
            found.shape = (1, count, g.symbols.fresh(), g.symbols.fresh())
            return [found]

        each = _for_each_sample(g, of_sample, [], [g.Unsqueeze(x, [1]), g.Unsqueeze(dy, [2])])
        total = layout.from_blocks(g, g.ReduceSum(each, [0], keepdims=0), self.filters)
        return g.Reshape(g.Slice(total, [0, 0], taps, [2, 3]), [self.filters, 1, *taps])

    def _dense_gradient(self, g: Builder, dy: Value, x: Value) -> Value:
        """Each block of the input is taken as one wide plane, in which a pixel's channels are neighbours.
        The gradient slides over it as a filter, whose taps are then a block apart."""
        lanes, (down, across) = g.target.block if self.takes_blocks else 1, self.windows
        if down.stride * across.stride > 1:  # A stride can leave the end unread.
            back = [
                (size(g, dy, axis) - 1) * each.stride + (each.reach + 1 - each.front) - size(g, x, axis)
                for axis, each in ((2, down), (3, across))
            ]
        else:
            back = [g.tensor(down.back), g.tensor(across.back)]
        amounts = g.tensor([down.front, across.front, *back])
        if self.takes_blocks:
            x = layout.pad(g, x, [down.front, across.front, *back])
        elif amounts.constant is None or amounts.constant.any():
            x = g.Pad(x, amounts, None, [2, 3])
        count = (padded(g, self.inputs) if self.takes_blocks else self.inputs) // lanes
        planes = g.Reshape(x, [size(g, x, 0), count, 1, size(g, x, 2), size(g, x, 3) * lanes], allowzero=1)
        shape = (count, channels(dy), down.taps, across.taps * lanes)
        form = {
            "strides": [down.dilation, across.dilation],
            "dilations": [down.stride, across.stride * lanes],
        }
        total = _for_each_sample(
            g,
            lambda so_far, image, filters: [kernel(g, "Conv", [image, filters, None, so_far], shape, **form)],
            [g.emit("ConstantOfShape", [shape], {})[0]],
            [planes, g.Unsqueeze(dy, [2])],
        )
        by_filter = g.Transpose(layout.from_blocks(g, total, self.filters), perm=[1, 0, 2, 3])
        if not self.takes_blocks:
            return by_filter
        return layout.from_blocks(
            g, g.Reshape(by_filter, [self.filters, -1, down.taps, across.taps]), self.inputs
        )


_Phase = tuple[Window, list[int | None]]


def _phases(window: Window, length: Value, positions: Size) -> list[_Phase]:
    """For each phase, a window over the output's gradient, and the weight's tap at each of its places."""
    stride, most = window.stride, window.reach - window.front - window.back
    extra = -(-most // stride)  # How many more positions a phase has than the output.
    if length.constant is not None and isinstance(positions, int):
        extra = -(-int(length.constant) // stride) - positions
    found = []
    for phase in range(stride):
        shifts = [phase + window.front - tap * window.dilation for tap in range(window.taps)]
        taps = {shift // stride: tap for tap, shift in enumerate(shifts) if shift % stride == 0}
        places = range(min([0, *taps]), max([-extra, min([0, *taps]), *taps]) + 1, window.dilation)
        own = Window(len(places), 1, window.dilation, -places[0], extra + places[-1])
        found.append((own, [taps.get(place) for place in places]))
    return found


def _for_each_sample(g: Builder, step: Any, states: list[Value], samples: list[Value]) -> Value:
    """The kernel cannot sum over samples, nor take a number of groups that only the run tells."""
    shapes = [*(each.sizes for each in states), *(each.sizes[1:] for each in samples)]
    body = g.body(step, [g.value(Type(FLOAT, shape)) for shape in shapes])
    return g.emit("Scan", [*states, *samples], {"body": body, "num_scan_inputs": len(samples)})[0]
