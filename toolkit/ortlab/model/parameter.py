"""A model's tensors, as users see them."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ortlab.analysis.kinds import Kind
from ortlab.arrays import numbers
from ortlab.errors import DataError, ModelError, UnknownNameError, suggestion
from ortlab.graph.signature import Array
from ortlab.model.core import ModelCore
from ortlab.model.quantized import QuantizedTensor, quantized_tensors
from ortlab.model.tensor import Tensor


class Parameter:
    """A weight, a buffer or a constant of a model."""

    __slots__ = ("_core", "tensor")

    def __init__(self, core: ModelCore, tensor: Tensor) -> None:
        self._core, self.tensor = core, tensor

    @property
    def name(self) -> str:
        return self.tensor.name

    @property
    def initializer(self) -> str:
        """The name in the file."""
        return self.tensor.initializer

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tensor.shape

    @property
    def size(self) -> int:
        return self.tensor.size

    @property
    def kind(self) -> Kind:
        return self.tensor.kind

    @property
    def reason(self) -> str:
        """Why this does not learn by default, or nothing for an ordinary weight."""
        return self.tensor.reason or self._core.diagnose().stuck.get(self.name, "")

    @property
    def trainable(self) -> bool:
        return self.name in self._core.trainable

    @trainable.setter
    def trainable(self, learns: bool) -> None:
        (self._core.unfreeze if learns else self._core.freeze)(self.name)

    @property
    def value(self) -> Array:
        """A float32 copy of the current value. Assign to change it."""
        with self._core.lock:
            return self.tensor.array.copy()

    @value.setter
    def value(self, given: Any) -> None:
        if isinstance(self.tensor, QuantizedTensor):
            raise ModelError(f"'{self.name}' cannot be assigned: {self.tensor.reason}.")
        what = f"The new value of '{self.name}'"
        array = numbers(given, np.dtype(np.float32), what, finite=self.kind != "constant")
        if array.shape != self.shape:
            raise DataError(f"{what} has shape {list(array.shape)}, not {list(self.shape)}.")
        self._core.assign({self.tensor: array})

    def __repr__(self) -> str:
        fixed = "quantized" if isinstance(self.tensor, QuantizedTensor) else "frozen"
        state = "trainable" if self.trainable else fixed if self.kind == "weight" else self.kind
        return f"Parameter({self.name!r}, {list(self.shape)}, {state})"


def _in_order(core: ModelCore) -> list[Tensor]:
    """A quantized weight stands before its scale, which is a float tensor and so has a place."""
    by_scale: dict[str, list[Tensor]] = {}
    for tensor in quantized_tensors(core.contents):
        by_scale.setdefault(tensor.encoding.scales[-1], []).append(tensor)
    floats = core.contents.tensors
    placed = [each for tensor in floats for each in (*by_scale.pop(tensor.initializer, ()), tensor)]
    return placed + [each for rest in by_scale.values() for each in rest]


class Parameters(Mapping[str, Parameter]):
    """By readable name, in layer order. A name from the file finds a parameter too."""

    def __init__(self, core: ModelCore) -> None:
        self.contents = core.contents
        self._by_name = {tensor.name: Parameter(core, tensor) for tensor in _in_order(core)}
        self._by_any_name = {alias: self._by_name[tensor.name] for alias, tensor in core.by_any_name.items()}

    def __getitem__(self, name: str) -> Parameter:
        if name not in self:
            raise UnknownNameError(f"There is no parameter {name!r}. {suggestion(str(name), self)}")
        return self._by_any_name[name]

    def __contains__(self, name: object) -> bool:
        return name in self._by_any_name

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_name)

    def __len__(self) -> int:
        return len(self._by_name)

    def __repr__(self) -> str:
        return "\n".join(map(repr, self.values())) or "No parameters."
