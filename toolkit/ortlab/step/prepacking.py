"""Builds frozen matrices into a graph. The runtime then packs them for its kernel once, not in every step."""

from collections import defaultdict
from collections.abc import Collection

from onnx import ModelProto, numpy_helper

from ortlab.graph import editing, walking
from ortlab.model.state import ModelState
from ortlab.model.tensor import Tensor

_LEAST = 2**15  # Weights in a matrix.
_MOST = 2**24  # Weights in all. Each is held up to three times.


class Prepacked:
    """`stale` tells that a weight has changed since it was built in."""

    def __init__(self, model: ModelState, frozen: Collection[Tensor]) -> None:
        self.stale = False
        self._model, self._frozen = model, frozen
        self._tensors: set[Tensor] = set()

    def build_into(self, proto: ModelProto) -> set[str]:
        """Returns the names that are no longer inputs."""
        multiplied: dict[str, list[bool]] = defaultdict(list)
        for node in proto.graph.node:
            for slot, name in enumerate(walking.reads(node)):
                multiplied[name].append(slot == 1 and node.op_type in ("MatMul", "Gemm"))
        room = _MOST
        for tensor in self._frozen:
            if (
                len(tensor.shape) == 2
                and _LEAST <= tensor.size <= room
                and all(multiplied[tensor.initializer] or [False])
            ):
                self._tensors.add(tensor)
                proto.graph.initializer.append(numpy_helper.from_array(tensor.array, tensor.initializer))
                room -= tensor.size
        if names := {tensor.initializer for tensor in self._tensors}:
            editing.replace(
                proto.graph.input, [entry for entry in proto.graph.input if entry.name not in names]
            )
            self._model.watch(self)
        return names

    def before_change(self, tensors: Collection[Tensor]) -> None:
        self.stale = self.stale or not self._tensors.isdisjoint(tensors)
