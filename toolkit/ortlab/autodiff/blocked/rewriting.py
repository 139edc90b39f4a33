"""Moves a graph's convolutions into the blocked layout, and with them what lies between."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence

from ortlab.autodiff.blocked import layout
from ortlab.autodiff.blocked.convolution import Convolution
from ortlab.autodiff.blocked.layout import channels, kernel, size
from ortlab.autodiff.builder import Builder, captures_of
from ortlab.autodiff.targets import CONV_INPUT_GRADIENT, CONV_WEIGHT_GRADIENT, MAX_POOL_GRADIENT
from ortlab.autodiff.values import BOOL, FLOAT, Body, Node, Value

# The channels that fill a last block meet weights of zero, so they must stay finite.
_BOUNDED = frozenset(
    "Abs Add And Cast Clip Elu Equal Erf Greater GreaterOrEqual HardSigmoid LeakyRelu Less LessOrEqual Max "
    "Min Mul Neg Not Relu Sigmoid Softplus Sub Sum Tanh Where".split()
)
_ELEMENTWISE = _BOUNDED | {"Div", "Exp", "Log", "Pow", "Reciprocal", "Sqrt"}


class Blocking:
    """Each rewritten value is also offered in the usual layout. What nothing reads is dropped later."""

    def __init__(self, g: Builder) -> None:
        self.g = g
        self._twins: dict[str, Value] = {}
        self._made: set[str] = set()  # The values that are computed in blocks, not only copied into them.
        self._scaled: dict[str, list[Value]] = {}  # For a product by channels, its two factors.

    def rewritten(self, nodes: Sequence[Node]) -> list[Node]:
        """A later call may read what this one's nodes make."""
        g = self.g
        if not g.target.block:
            return list(nodes)
        before = g.origin, g.phase
        with g.tracked(False):
            found = g.body(lambda: self._add_all(nodes)).nodes
        g.origin, g.phase = before
        return found

    def _rules(self) -> dict[str, Callable[[Node], bool]]:
        """Each returns whether it has replaced the node."""
        return {
            "Conv": self._conv,
            "ConvTranspose": self._conv_transpose,
            CONV_INPUT_GRADIENT: self._input_gradient,
            CONV_WEIGHT_GRADIENT: self._weight_gradient,
            "MaxPool": self._max_pool,
            MAX_POOL_GRADIENT: self._max_pool_gradient,
            "Identity": self._identity,
            "Pad": self._pad,
            **dict.fromkeys(_ELEMENTWISE, self._elementwise),
            **dict.fromkeys(["GlobalAveragePool", "ReduceMean", "ReduceSum"], self._reduced),
            **dict.fromkeys(["Shape", "Size"], self._measured),
            **dict.fromkeys(["Concat", "Split"], self._joined_or_split),
        }

    def _add_all(self, nodes: Sequence[Node]) -> list[Value]:
        g, rules = self.g, self._rules()
        for node in nodes:
            g.origin, g.phase = node.origin, node.phase
            if node.op not in rules or not rules[node.op](node):
                g.nodes.append(self._with_rewritten_bodies(node))
        return []

    def _with_rewritten_bodies(self, node: Node) -> Node:
        bodies = {name: body for name, body in node.attributes.items() if isinstance(body, Body)}
        if not bodies:
            return node
        for name, body in bodies.items():
            outer, self._twins = self._twins, dict(self._twins)  # What a body makes is gone after it.
            bodies[name] = self.g.body(
                lambda *_, own=body: self._add_all(own.nodes) + own.outputs, body.inputs
            )
            self._twins = outer
        return dataclasses.replace(node, attributes=node.attributes | bodies, captures=captures_of(bodies))

    def _twin(self, x: Value) -> Value:
        if x.name not in self._twins:
            self._twins[x.name] = layout.to_blocks(self.g, x)
        return self._twins[x.name]

    def _is(self, y: Value, same: Value) -> bool:
        g = self.g
        g.nodes.append(Node("Identity", [same], {}, g.origin, g.phase, [y]))
        return True

    def _has_twin(self, y: Value, twin: Value) -> bool:
        """Returns False for a mask, which cannot be taken out of its blocks, so that its own node stays."""
        twin.shape = (y.sizes[0], layout.padded(self.g, channels(y)), *[1] * (4 - y.rank), *y.sizes[2:])
        self._twins[y.name] = twin
        self._made.add(y.name)
        return y.dtype == FLOAT and self._is(y, layout.from_blocks(self.g, twin, channels(y), y.rank))

    def _input_of(self, convolution: Convolution, x: Value) -> Value:
        return self._twin(x) if convolution.takes_blocks else layout.as_image(self.g, x)

    def _conv(self, node: Node) -> bool:
        (x, weight, *bias), (y,) = node.reads, node.outputs
        found = Convolution.of(self.g, weight.shape, node.attributes)
        if not found or x.dtype != FLOAT or channels(x) != found.inputs or channels(y) != found.filters:
            return False
        return self._has_twin(
            y, found.forward(self.g, self._input_of(found, x), weight, next(iter(bias), None))
        )

    def _conv_transpose(self, node: Node) -> bool:
        g, (x, weight, *bias), (y,), form = self.g, node.reads, node.outputs, node.attributes
        found = Convolution.of(g, weight.shape, form)
        whole = not bias and not any(form.get("output_padding", ())) and "output_shape" not in form
        if not found or not whole or not found.has_input_gradient or x.dtype != FLOAT:
            return False
        if (channels(x), channels(y)) != (found.filters, found.inputs):
            return False
        twin = self._twin(x)
        sizes = [
            (size(g, twin, axis) - 1) * each.stride + (each.reach + 1 - each.front - each.back)
            for axis, each in enumerate(found.windows, 2)
        ]
        return self._has_twin(y, found.input_gradient(g, twin, weight, sizes))

    def _input_gradient(self, node: Node) -> bool:
        dy, weight, *sizes = node.reads
        found = Convolution.of(self.g, weight.shape, node.attributes)
        assert found is not None
        sizes = [self.g.tensor(1), *sizes][-2:]
        return self._has_twin(node.outputs[0], found.input_gradient(self.g, self._twin(dy), weight, sizes))

    def _weight_gradient(self, node: Node) -> bool:
        (dy, x), (dw,) = node.reads, node.outputs
        found = Convolution.of(self.g, dw.shape, node.attributes)
        assert found is not None
        gradient = found.weight_gradient(self.g, self._twin(dy), self._input_of(found, x))
        return self._is(dw, self.g.Squeeze(gradient, [2]) if dw.rank == 3 else gradient)

    def _max_pool(self, node: Node) -> bool:
        (x,), y, form = node.reads, node.outputs[0], node.attributes
        usual = form.get("auto_pad", "NOTSET") == "NOTSET" and not form.get("ceil_mode")
        if x.name not in self._made or len(node.outputs) > 1 or not usual or not channels(y):
            return False
        ones, pads = [1] * (4 - x.rank), list(form.get("pads", ()))
        window: dict[str, list[int]] = {
            name: [*ones, *form[name]] for name in ("kernel_shape", "strides", "dilations") if name in form
        }
        window["pads"] = [0, pads[0], 0, pads[1]] if ones and pads else pads
        return self._has_twin(y, kernel(self.g, "MaxPool", [self._twin(x)], (), **window))

    def _max_pool_gradient(self, node: Node) -> bool:
        """For windows that tile the input. The first of equal values takes all."""
        g, (left, x, y) = self.g, map(self._twin, node.reads)
        down, across = [1, *node.attributes["kernel_shape"]][-2:]
        ends, shares = [size(g, y, 2) * down, size(g, y, 3) * across], []
        for tap in list(itertools.product(range(down), range(across)))[:-1]:
            read = g.Slice(layout.opened(g, x), tap, ends, [2, 3], [down, across])
            shares.append(left * g.as_float(layout.closed(g, read, channels(x)) >= y))
            left = left - shares[-1]
        shares.append(left)
        for share in shares:
            share.shape = y.shape
        whole = layout.interleaved(g, [shares[at : at + across] for at in range(0, len(shares), across)])
        return self._has_twin(node.outputs[0], layout.fitted(g, whole, [size(g, x, 2), size(g, x, 3)]))

    def _identity(self, node: Node) -> bool:
        x, y = node.reads[0], node.outputs[0]
        if x.name in self._made and x.name in self._twins:
            self._twins[y.name] = self._twins[x.name]
            self._made.add(y.name)
        return False

    def _elementwise(self, node: Node) -> bool:
        g, y = self.g, node.outputs[0]
        count, whole = channels(y), [x for x in node.reads if x.shape != ()]
        if count and len(whole) == 1 < len(node.reads) and y.dtype == FLOAT and set(y.sizes[2:]) == {1}:
            # With a last axis of 1, the runtime would broadcast a scalar one number at a time.
            flat = [x and (g.Flatten(x) if x in whole else x) for x in node.inputs]
            return self._is(y, g.Unsqueeze(g.emit(node.op, flat, node.attributes)[0], range(2, y.rank)))
        if not any(x.name in self._made for x in whole) or not count or y.dtype not in (FLOAT, BOOL):
            return False
        if count % g.target.block and node.op not in _BOUNDED:
            return False
        if self._scaled_or_shifted(node):
            return True
        if any(
            channels(x) != count or x.rank != y.rank or (x.dtype != FLOAT and x.name not in self._made)
            for x in whole
        ):
            return False
        twins = {x: self._twin(x) for x in whole}
        if broadcasts := any(x.sizes[2:] != y.sizes[2:] for x in whole):
            twins = {x: layout.opened(g, twin) for x, twin in twins.items()}
            large = max(whole, key=lambda x: x.sizes == y.sizes)
            for x in whole:  # The runtime would broadcast one block at a time.
                if set(x.sizes[2:]) == {1} and large.sizes == y.sizes:
                    twins[x] = g.Expand(twins[x], g.emit("Shape", [twins[large]], {})[0])
        (result,) = g.emit(node.op, [x and twins.get(x, x) for x in node.inputs], node.attributes)
        return self._has_twin(y, layout.closed(g, result, layout.padded(g, count)) if broadcasts else result)

    def _scaled_or_shifted(self, node: Node) -> bool:
        """By a number for each channel. That is a depthwise convolution with one tap, which can also add a
        bias and another image in passing."""
        g, y = self.g, node.outputs[0]
        if node.op not in ("Add", "Sub", "Mul"):
            return False
        x, other = node.reads if node.reads[0].name in self._made or node.op == "Sub" else node.reads[::-1]
        each = (channels(y), *[1] * (y.rank - 2))
        if x.name not in self._made or x.shape != y.shape:
            return False
        if other.shape in (each, (1, *each)):
            numbers = layout.vector(g, other, channels(y))
            if node.op == "Mul":
                self._scaled[y.name] = inputs = [self._twin(x), g.Reshape(numbers, [-1, 1, 1, 1])]
            else:
                ones = g.Expand(1.0, [layout.padded(g, channels(y)), 1, 1, 1])
                inputs = [
                    *self._scaled.get(x.name, [self._twin(x), ones]),
                    numbers if node.op == "Add" else -numbers,
                ]
        elif node.op == "Add" and other.shape == y.shape and other.name in self._scaled:
            inputs = [*self._scaled[other.name], None, self._twin(x)]  # type: ignore[list-item]
        else:
            return False
        return self._has_twin(y, kernel(g, "Conv", inputs, (), group=layout.padded(g, channels(y))))

    def _reduced(self, node: Node) -> bool:
        """Over all positions."""
        g, (x, *axes), y = self.g, node.reads, node.outputs[0]
        if x.name not in self._made or x.dtype != FLOAT:
            return False
        if node.op != "GlobalAveragePool" and (
            not axes
            or axes[0].constant is None
            or sorted(axis % x.rank for axis in axes[0].ints("axes")) != list(range(2, x.rank))
        ):
            return False
        twin = self._twin(x)
        found = g.Flatten(layout.from_blocks(g, layout.means(g, twin), channels(x)))
        if node.op == "ReduceSum":
            found = found * g.as_float(size(g, twin, 2) * size(g, twin, 3))
        ones = [1] * (x.rank - 2) * node.attributes.get("keepdims", 1)
        return self._is(y, g.Reshape(found, [0, 0, *ones]))

    def _measured(self, node: Node) -> bool:
        """So that a value is not taken out of its blocks for its shape alone."""
        g, (x,), form = self.g, node.reads, node.attributes
        if x.name not in self._made:
            return False
        twin = self._twin(x)
        sizes = [size(g, twin, 0), channels(x), *(size(g, twin, axis) for axis in range(6 - x.rank, 4))]
        shape = g.tensor(sizes[form.get("start", 0) : form.get("end")])
        return self._is(node.outputs[0], g.ReduceProd(shape, keepdims=0) if node.op == "Size" else shape)

    def _joined_or_split(self, node: Node) -> bool:
        """Along the channels, in whole blocks."""
        g, joins = self.g, node.op == "Concat"
        images, parts = (node.reads, node.reads) if joins else (node.reads[:1], node.outputs)
        if not any(x.name in self._made for x in images) or any(
            x.dtype != FLOAT or not channels(x) or channels(x) % g.target.block for x in parts
        ):
            return False
        if node.attributes.get("axis", 0) % parts[0].rank != 1 or not channels(node.outputs[0]):
            return False
        inputs = [*map(self._twin, images), *([] if joins else [[channels(part) for part in parts]])]
        twins = g.emit(node.op, inputs, {"axis": 1}, len(node.outputs))
        return all(itertools.starmap(self._has_twin, zip(node.outputs, twins, strict=True)))

    def _pad(self, node: Node) -> bool:
        x, pads, filler, axes = [*node.inputs, None, None][:4]
        assert x is not None and pads is not None
        if (
            x.name not in self._made
            or x.dtype != FLOAT
            or node.attributes.get("mode", "constant") != "constant"
        ):
            return False
        if filler or (axes and axes.constant is None) or channels(node.outputs[0]) != channels(x):
            return False
        listed = [axis % x.rank for axis in axes.ints("axes")] if axes else list(range(x.rank))
        amounts = [self.g.tensor(0)] * 4
        for at, (side, axis) in enumerate(itertools.product((0, 2), listed)):
            amount = self.g.Gather(pads, at)
            if axis >= 2:
                amounts[side + axis + 2 - x.rank] = amount
            elif amount.constant != 0:
                return False
        return self._has_twin(node.outputs[0], layout.pad(self.g, self._twin(x), amounts))
