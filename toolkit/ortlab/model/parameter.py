"""A model's tensors, as users see them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from ortlab.analysis.kinds import Kind
from ortlab.base.arrays import numbers
from ortlab.base.errors import DataError, ModelError, UnknownNameError, suggestion
from ortlab.base.typing import ArrayLike
from ortlab.graph.signature import Array
from ortlab.model.quantized import QuantizedTensor, quantized_tensors
from ortlab.model.state import ModelState
from ortlab.model.tensor import Tensor


class Parameter:
    """A weight, a buffer or a constant of a model. Get one from `model.parameters`.

    Args:
        core: The model's internal state. `model.parameters` supplies it.
        tensor: The tensor within it.

    Example:
        >>> bias = ortlab.toys.mlp([2, 2]).parameters["head.bias"]
        >>> bias.value, bias.trainable = [0.5, -0.5], False
        >>> bias
        Parameter('head.bias', [2], frozen)
    """

    __slots__ = ("_core", "_tensor")

    def __init__(self, core: ModelState, tensor: Tensor) -> None:
        self._core, self._tensor = core, tensor

    @property
    def name(self) -> str:
        """Its name. In place of a generated one such as `onnx::MatMul_276`, one from its module's path."""
        return self._tensor.name

    @property
    def initializer(self) -> str:
        """Its name in the file. Lookups and patterns take this name too."""
        return self._tensor.initializer

    @property
    def shape(self) -> tuple[int, ...]:
        """Its shape as the file stores it. Exporters often store a Linear's weight transposed."""
        return self._tensor.shape

    @property
    def size(self) -> int:
        """How many numbers it holds."""
        return self._tensor.size

    @property
    def kind(self) -> Kind:
        """One of "weight", "buffer" (a BatchNorm statistic) and "constant", judged from how it is used."""
        return self._tensor.kind

    @property
    def reason(self) -> str:
        """Why it does not learn by default. For an ordinary weight this is empty."""
        return self._tensor.reason or self._core.diagnose().stuck.get(self.name, "")

    @property
    def trainable(self) -> bool:
        """Whether it learns. Assign to freeze or unfreeze it."""
        return self.name in self._core.trainable

    @trainable.setter
    def trainable(self, learns: bool) -> None:
        (self._core.unfreeze if learns else self._core.freeze)(self.name)

    @property
    def value(self) -> Array:
        """A float32 copy of the current value. Assign to change it."""
        with self._core.lock:
            return self._tensor.array.copy()

    @value.setter
    def value(self, given: ArrayLike) -> None:
        if isinstance(self._tensor, QuantizedTensor):
            raise ModelError(f"'{self.name}' cannot be assigned: {self._tensor.reason}.")
        what = f"The new value of '{self.name}'"
        array = numbers(given, np.dtype(np.float32), what, finite=self.kind != "constant")
        if array.shape != self.shape:
            raise DataError(f"{what} has shape {list(array.shape)}, not {list(self.shape)}.")
        self._core.assign({self._tensor: array})

    def __repr__(self) -> str:
        fixed = "quantized" if isinstance(self._tensor, QuantizedTensor) else "frozen"
        state = "trainable" if self.trainable else fixed if self.kind == "weight" else self.kind
        return f"Parameter({self.name!r}, {list(self.shape)}, {state})"


def in_order(core: ModelState) -> list[Tensor]:
    """A quantized weight stands before its scale, which is a float tensor and so has a place."""
    by_scale: dict[str, list[Tensor]] = {}
    for tensor in quantized_tensors(core.contents):
        by_scale.setdefault(tensor.encoding.scales[-1], []).append(tensor)
    floats = core.contents.tensors
    placed = [each for tensor in floats for each in (*by_scale.pop(tensor.initializer, ()), tensor)]
    return placed + [each for rest in by_scale.values() for each in rest]


class Parameters(Mapping[str, Parameter]):
    """A read-only dict of `Parameter` by name, in layer order. A name from the file works as a key too."""

    def __init__(self, core: ModelState) -> None:
        self._by_name = {tensor.name: Parameter(core, tensor) for tensor in in_order(core)}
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
