"""New classes for a detector, whose output joins the boxes with the scores of several convolutions."""

import math
from typing import NamedTuple

import numpy as np
from onnx import NodeProto, helper

from ortlab.finetuning.adapters import new_weight
from ortlab.finetuning.graft import Graft
from ortlab.graph import editing, reading, walking
from ortlab.graph.signature import Array
from ortlab.model.contents import Contents
from ortlab.model.tensor import Tensor

_PRIOR = 0.01  # Nearly every place is background, so a new class starts with a low score.


class _Place(NamedTuple):
    """Where a value holds the classes: along `axis`, from `offset` on. `path` is the way there."""

    name: str
    axis: int
    offset: int
    path: tuple[tuple[NodeProto, int, int], ...]  # Each node, with the classes' axis and its output's number.


class DetectorHead(Graft):
    """`layers` are the convolutions that score the classes, one for each scale. The boxes' layers stay."""

    def __init__(self, old: Contents, output: str | None) -> None:
        super().__init__(old, output)
        self._stored = {tensor.initializer: tensor for tensor in old.tensors}
        convolutions = (node for node in old.without_weights.graph.node if self._is_plain(node))
        ends = [(node, place) for node in convolutions if (place := self._follow(node))]
        # YOLOX also scores whether there is any object. Its classes come after that.
        last = max((place.offset for _, place in ends), default=0)
        self._ends = [(node, place) for node, place in ends if place.offset == last]
        self.layers = [node for node, _ in self._ends] if len(ends) > 1 or last else []

    def is_other_detector(self) -> bool:
        """Whether the output is made of decoded scores all the same, so that it is no encoder's."""
        uses = self.old.uses
        behind = editing.needed_for(self.old.without_weights.graph, [self.name])
        nodes = [node for node in uses.nodes if not behind.isdisjoint(node.outputs)]
        readers = {
            use.node.op for n in nodes if n.op == "Sigmoid" for use in uses.direct.get(n.outputs[0], ())
        }
        has_convolutions = any(node.op == "Conv" for node in nodes)
        decodes = not readers.isdisjoint(("Split", "Slice", "Concat", "Transpose", "TopK"))
        return has_convolutions and (decodes or any(node.op == "NonMaxSuppression" for node in nodes))

    def old_rows(self) -> list[Array]:
        """For each of the `added` tensors, the values of the one that it replaces."""
        return [
            self._stored[name].array if name else np.zeros(self._count(node), np.float32)
            for node in self.layers
            for name in (node.input[1], "".join(node.input[2:]))
        ]

    def swap(self, classes: int, seed: int) -> None:
        editor, random = self.editor, np.random.default_rng(seed)
        change = classes - self._count(self.layers[0])
        copies = {node.output[0]: node for node in editor.graph.node}
        replaced = {name for node in self.layers for name in node.input[1:]}
        for node, axis, part in {
            n.output[0]: (n, a, p) for _, place in self._ends for n, a, p in place.path
        }.values():
            self._resize(copies[node.output[0]], axis, part, change)
        editor.taken -= replaced
        declared = len(editor.graph.initializer)
        types = {name: each.data_type for name, each in reading.float_tensors(self.old.without_weights)}
        for node in self.layers:
            old, dtype = self._stored[node.input[1]], types[node.input[1]]
            bound = 1 / math.sqrt(math.prod(old.shape[1:]))
            values = {
                "weight": random.uniform(-bound, bound, (classes, *old.shape[1:])),
                "bias": np.full(classes, math.log(_PRIOR / (1 - _PRIOR))),
            }
            module = old.name.removesuffix(".weight")
            self.added += [
                new_weight(editor, f"{module}.{role}", dtype, each) for role, each in values.items()
            ]
            copies[node.output[0]].input[1:] = [tensor.initializer for tensor in self.added[-2:]]
        graph, stale = editor.graph, self.after(node.output[0] for node in self.layers)
        earlier = [each for each in graph.initializer[:declared] if each.name not in replaced]
        editing.replace(graph.initializer, [*earlier, *graph.initializer[declared:]])
        editing.replace(graph.value_info, [e for e in graph.value_info if e.name not in stale | replaced])
        outputs = [entry.name for entry in graph.output]
        needed = editing.needed_for(self.old.without_weights.graph, outputs)
        editor.finish()
        editor.nodes.clear()
        editing.remove(graph, gone := needed - editing.needed_for(graph, outputs))
        for entry in graph.output:
            sizes = entry.type.tensor_type.shape.dim
            if entry.name == self.name and sizes and sizes[axis := self._ends[0][1].axis].dim_value:
                sizes[axis].dim_value += change
        self.output, self.unread, self.gone = self.name, dict(self.old.unread), gone
        self.kept = [tensor for tensor in self.old.tensors if tensor.initializer not in replaced | gone]

    def _is_plain(self, node: NodeProto) -> bool:
        """A convolution with weights of its own."""
        if node.op_type != "Conv" or walking.attribute(node, "group", 1) != 1:
            return False
        own: list[Tensor | None] = [self._stored.get(name) for name in node.input[1:]]
        return all(each and len(self.old.uses.direct[each.initializer]) == 1 for each in own)

    def _count(self, node: NodeProto) -> int:
        return self._stored[node.input[1]].shape[0]

    def _follow(self, layer: NodeProto) -> _Place | None:
        """Where the output has a convolution's channels, if they only go through a sigmoid on the way."""
        pending, count = [_Place(layer.output[0], 1, 0, ())], self._count(layer)
        while pending:
            place = pending.pop()
            if place.name == self.name and any(node.op_type == "Sigmoid" for node, *_ in place.path):
                return place
            readers = self.old.uses.consumer_nodes(place.name)
            pending += filter(None, (self._through(node, place, count) for node in readers))
        return None

    def _through(self, node: NodeProto, place: _Place, count: int) -> _Place | None:
        op, axis, offset, part = node.op_type, place.axis, place.offset, 0
        if op not in ("Sigmoid", "Identity", "Cast", "Transpose", "Reshape", "Concat", "Split"):
            return None
        shape = self.shape(place.name)
        along = walking.attribute(node, "axis", 0) % len(shape) == axis
        if op == "Transpose":
            axis = list(walking.attribute(node, "perm", range(len(shape))[::-1])).index(axis)
        elif op == "Reshape":  # It joins the rows and columns, so the channels stay second or last.
            after = self.shape(node.output[0])
            axis = 1 if axis == 1 else len(after) - 1 if axis == len(shape) - 1 else 0
            if not 0 < axis < len(after) or self.width(node.output[0], axis) != self.width(
                place.name, place.axis
            ):
                return None
        elif op == "Concat" and along:
            offset += sum(self.width(name, axis) for name in node.input[: list(node.input).index(place.name)])
        elif op == "Split" and along:
            while offset >= (size := self.width(node.output[part], axis)):
                offset, part = offset - size, part + 1
            if offset + count > size:
                return None
        elif op == "Split":
            return None
        return _Place(node.output[part], axis, offset, (*place.path, (node, axis, part)))

    def _resize(self, node: NodeProto, axis: int, part: int, change: int) -> None:
        """Corrects the number of channels where a node spells it out."""
        if node.op_type == "Split":
            sizes = [
                self.width(name, axis) + (change if at == part else 0) for at, name in enumerate(node.output)
            ]
            as_input = walking.opsets(self.old.without_weights)[""] >= 13
            node.input[1:] = [self.editor.integers(sizes)] if as_input else []
            form = {"axis": axis} if as_input else {"axis": axis, "split": sizes}
            editing.replace(node.attribute, [helper.make_attribute(*each) for each in form.items()])
        elif node.op_type == "Reshape":
            node.input[1] = self._changed_shape(node.input[1], axis, change)

    def _changed_shape(self, name: str, axis: int, change: int) -> str:
        if (constant := self.search.traced.values[name].constant) is not None:
            return self.editor.integers(
                [n + change if at == axis and n > 0 else n for at, n in enumerate(constant)]
            )
        joined = self.old.uses.producer_node(name)
        if joined is None or joined.op_type != "Concat":
            return name  # It is read from a tensor's own shape, and follows that.
        parts = list(joined.input)
        for at, part in enumerate(parts):
            if 0 <= axis < (length := self.width(part, 0)):
                parts[at] = self._changed_shape(part, axis, change)
            axis -= length
        return self.editor.add("Concat", *parts, axis=0)
