"""Everything that a model holds, as plain data."""

import dataclasses
from dataclasses import dataclass, field

import numpy as np
from onnx import ModelProto

from ortlab.errors import ModelError
from ortlab.graph import kinds, naming, ties, walking
from ortlab.graph.reading import Opened
from ortlab.graph.signature import Array, inputs_of, to_float32
from ortlab.graph.uses import Uses


@dataclass(eq=False)
class Tensor:
    """One float tensor. `array` is float32, and is changed in place: the runtime holds its address."""

    name: str
    initializer: str
    kind: kinds.Kind
    reason: str
    array: Array
    # What the file holds, if that is not float32.
    original: Array | None = None
    # The file's other copies of this tensor, and whether each is transposed.
    copies: dict[str, bool] = field(default_factory=dict)
    # A constant is part of the graph, where shape inference can read it, until it is unfrozen.
    embedded: bool = False

    def in_file_type(self) -> Array:
        if self.original is None:
            return self.array
        with np.errstate(over="ignore"):
            rounded = self.array.astype(self.original.dtype)
        if np.any(np.isinf(rounded) & np.isfinite(self.array)):
            raise ModelError(
                f"'{self.name}' has grown past what the file's type, {self.original.dtype}, can hold."
            )
        # What training left alone keeps all its float64 digits.
        return np.where(self.array == to_float32(self.original), self.original, rounded)


@dataclass
class Contents:
    skeleton: ModelProto
    tensors: list[Tensor]
    # The type and rank that a trial run showed for values whose operators ONNX does not know.
    observed: dict[str, tuple[int, int]] = field(default_factory=dict)

    @classmethod
    def of(cls, opened: Opened) -> "Contents":
        skeleton, arrays = opened
        uses = uses_in(skeleton)
        verdicts = kinds.classify(skeleton, arrays, uses)
        tied = ties.find_ties(
            {name: a for name, a in arrays.items() if verdicts[name].kind == "weight"}, uses
        )
        learned = [name for name in arrays if verdicts[name].kind != "constant" and name not in tied]
        names = naming.readable_names(learned, arrays, uses)
        tensors = {}
        for name in _in_order_of_use(arrays, uses):
            if name not in tied:
                (kind, reason), array = verdicts[name], arrays[name]
                original = None if array.dtype == np.float32 else array
                tensors[name] = Tensor(
                    names.get(name, name),
                    name,
                    kind,
                    reason,
                    to_float32(array),
                    original,
                    {},
                    kind == "constant",
                )
        for name, tie in tied.items():
            tensors[tie.owner].copies[name] = tie.transposed
        return cls(skeleton, list(tensors.values()))

    def copy(self) -> "Contents":
        return Contents(
            self.skeleton,
            [dataclasses.replace(each, array=each.array.copy()) for each in self.tensors],
            self.observed,
        )

    def as_stored(self) -> dict[str, Array]:
        """The current value of each of the file's tensors, in the file's type."""
        stored = {}
        for tensor in self.tensors:
            array = stored[tensor.initializer] = tensor.in_file_type()
            stored.update(
                {name: array.T if transposed else array for name, transposed in tensor.copies.items()}
            )
        return stored

    def fed(self) -> dict[str, Array]:
        """The arrays that the runtime reads in place, by their names in the file."""
        return {tensor.initializer: tensor.array for tensor in self.tensors if not tensor.embedded}


def uses_in(skeleton: ModelProto) -> Uses:
    return Uses(walking.flatten(skeleton), [entry.name for entry in inputs_of(skeleton.graph)])


def _in_order_of_use(arrays: dict[str, Array], uses: Uses) -> list[str]:
    """Exporters list renamed weights last. People expect layer order."""
    place = {id(node): at for at, node in enumerate(uses.nodes)}

    def first_use(name: str) -> tuple[int, int]:
        found = [(place[id(use.node)], use.slot) for use in uses.of(name)]
        return min(found, default=(len(place), 0))

    return sorted(arrays, key=first_use)
