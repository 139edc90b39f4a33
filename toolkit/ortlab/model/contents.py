"""Everything that a model holds, as plain data."""

import math
from collections.abc import Mapping

import numpy as np
from onnx import ModelProto

from ortlab.analysis import naming, tensor_kinds
from ortlab.autodiff.shapes import Type
from ortlab.base import packing
from ortlab.base.errors import warn
from ortlab.graph import coefficients, hoisting
from ortlab.graph.external import External
from ortlab.graph.index import GraphIndex
from ortlab.graph.reading import Opened
from ortlab.graph.signature import Array
from ortlab.graph.writing import with_integers
from ortlab.model.tensor import Tensor

_MUCH_LOST = 0.3


class Contents:
    """`without_weights` is the graph without its float tensors, or the integer ones that are `unread`."""

    def __init__(
        self, without_weights: ModelProto, tensors: list[Tensor], unread: Mapping[str, External] | None = None
    ) -> None:
        self.without_weights, self.tensors, self.unread = without_weights, tensors, unread or {}
        # The type and rank that a trial run showed for values whose operators ONNX does not know.
        self.observed: dict[str, tuple[int, int]] = {}
        # What the last diagnosis proved of each value. A faulty graph has none.
        self.types: Mapping[str, Type] = {}
        self._without_floats = None if unread else without_weights
        self._uses: GraphIndex | None = None
        small = [each for each in tensors if each.size <= packing.SMALL and not each.unread]
        small.sort(key=lambda each: each.kind != "weight")
        for tensor, view in zip(small, packing.packed([each.array for each in small]), strict=True):
            tensor.array = view

    @classmethod
    def of(cls, opened: Opened) -> "Contents":
        """Weights that the file keeps in attributes, bodies or functions become the top graph's."""
        opened = coefficients.lifted(opened)
        if (raised := hoisting.hoisted(opened)) is not opened:
            contents = cls.of_top_graph(raised)
            if any(t.kind != "constant" for t in contents.tensors if t.initializer not in opened.tensors):
                return contents  # Mere constants stay where the file has them.
        return cls.of_top_graph(opened)

    @classmethod
    def of_top_graph(cls, opened: Opened) -> "Contents":
        skeleton, arrays, unread = opened
        uses = GraphIndex.of_model(skeleton)
        verdicts = tensor_kinds.classify(skeleton, arrays, uses)
        tied = tensor_kinds.find_ties(
            {name: a for name, a in arrays.items() if verdicts[name].kind == "weight"}, uses
        )
        learned = [name for name in arrays if verdicts[name].kind != "constant" and name not in tied]
        names = naming.readable_names(learned, arrays, uses)
        tensors = {
            name: Tensor(names.get(name, name), name, *verdicts[name], arrays[name])
            for name in _in_order_of_use(list(arrays), uses)
            if name not in tied
        }
        for name, tie in tied.items():
            tensors[tie.owner].copies[name] = tie.transposed
        contents = cls(skeleton, list(tensors.values()), unread)
        contents._uses = uses
        return contents

    @property
    def without_floats(self) -> ModelProto:
        """The graph with all but its float tensors."""
        if self._without_floats is None:
            self._without_floats = with_integers(self.without_weights, self.unread)
        return self._without_floats

    @property
    def uses(self) -> GraphIndex:
        if self._uses is None:
            self._uses = GraphIndex.of_model(self.without_weights)
        return self._uses

    def copy(self) -> "Contents":
        twin = Contents(self.without_weights, [each.copy() for each in self.tensors], self.unread)
        twin.observed, twin._without_floats, twin._uses = self.observed, self._without_floats, self._uses
        twin.types = self.types
        return twin

    def as_stored(self, changed: Mapping[Tensor, Array] | None = None) -> dict[str, Array]:
        """The current or `changed` value of each of the file's tensors, in the file's type."""
        stored, learned, lost = {}, 0.0, 0.0
        for tensor in self.tensors:
            exact = (changed or {}).get(tensor, tensor.array)
            array = stored[tensor.initializer] = tensor.rounded(exact)
            if tensor.original is not None and tensor.original.itemsize < 4 and tensor.kind == "weight":
                learned, lost = learned + _distance(exact, tensor.original), lost + _distance(exact, array)
            stored.update(
                {name: array.T if transposed else array for name, transposed in tensor.copies.items()}
            )
        if lost > _MUCH_LOST**2 * learned:
            warn(
                f"The file keeps its weights in a 16-bit type, and rounding to that is an error of "
                f"{math.sqrt(lost / learned):.0%} of what they have learned. Train for longer or at a higher "
                "rate, or start from a float32 file. Session.save keeps every digit."
            )
        return stored

    def fed(self) -> dict[str, Array]:
        """The arrays that the runtime reads in place, by their names in the file."""
        return {tensor.initializer: tensor.array for tensor in self.tensors if not tensor.embedded}


def _distance(a: Array, b: Array) -> float:
    """Squared."""
    with np.errstate(invalid="ignore"):
        return float(np.nansum(np.square(a - b.astype(np.float32)), dtype=np.float64))


def _in_order_of_use(names: list[str], uses: GraphIndex) -> list[str]:
    """Exporters list renamed weights last. People expect layer order."""
    place = {id(node): at for at, node in enumerate(uses.nodes)}

    def first_use(name: str) -> tuple[int, int]:
        found = [(place[id(use.node)], use.slot) for use in uses.of(name)]
        return min(found, default=(len(place), 0))

    return sorted(names, key=first_use)
