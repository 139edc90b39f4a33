"""A model's float tensors, as users see them."""

from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any

import numpy as np

from ortlab.arrays import numbers
from ortlab.errors import DataError, UnknownNameError, UsageError, suggestion
from ortlab.graph.kinds import Kind
from ortlab.graph.signature import Array
from ortlab.model.tensor import Tensor

if TYPE_CHECKING:
    from ortlab.model.model import Model


class Parameter:
    """A weight, a buffer or a constant of a model."""

    __slots__ = ("_model", "_tensor")

    def __init__(self, model: "Model", tensor: Tensor) -> None:
        self._model, self._tensor = model, tensor

    @property
    def name(self) -> str:
        return self._tensor.name

    @property
    def initializer(self) -> str:
        """The name in the file."""
        return self._tensor.initializer

    @property
    def shape(self) -> tuple[int, ...]:
        return self._tensor.shape

    @property
    def size(self) -> int:
        return self._tensor.size

    @property
    def kind(self) -> Kind:
        return self._tensor.kind

    @property
    def reason(self) -> str:
        """Why this does not learn by default, or nothing for an ordinary weight."""
        return self._tensor.reason or self._model.diagnose().stuck.get(self.name, "")

    @property
    def trainable(self) -> bool:
        return self.name in self._model._trainable

    @trainable.setter
    def trainable(self, learns: bool) -> None:
        (self._model.unfreeze if learns else self._model.freeze)(self.name)

    @property
    def value(self) -> Array:
        """A float32 copy of the current value. Assign to change it."""
        with self._model._lock:
            return self._tensor.array.copy()

    @value.setter
    def value(self, given: Any) -> None:
        what = f"The new value of '{self.name}'"
        array = numbers(given, np.dtype(np.float32), what, finite=self.kind != "constant")
        if array.shape != self.shape:
            raise DataError(f"{what} has shape {list(array.shape)}, not {list(self.shape)}.")
        self._model._assign({self._tensor: array})

    def __repr__(self) -> str:
        state = "trainable" if self.trainable else "frozen" if self.kind == "weight" else self.kind
        return f"Parameter({self.name!r}, {list(self.shape)}, {state})"


class Parameters(Mapping[str, Parameter]):
    """By readable name, in layer order. A name from the file finds a parameter too."""

    def __init__(self, model: "Model", tensors: list[Tensor]) -> None:
        self._by_name = {tensor.name: Parameter(model, tensor) for tensor in tensors}
        self._by_any_name = {
            alias: self._by_name[tensor.name]
            for tensor in tensors
            for alias in (tensor.name, tensor.initializer, *tensor.copies)
        }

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

    def _select(self, pattern: str) -> list[Parameter]:
        """The parameter with exactly this name, or else the weights that match it as a glob."""
        if not isinstance(pattern, str):
            raise UsageError(f"A pattern is a string, not {pattern!r:.60}. Unpack a list with *.")
        if pattern in self:
            return [self[pattern]]
        found = {
            each.name: each
            for alias, each in self._by_any_name.items()
            if each.kind == "weight" and fnmatchcase(alias, pattern)
        }
        if not found:
            weights = [name for name, each in self.items() if each.kind == "weight"]
            is_scope = any(name.startswith(pattern + ".") for name in weights)
            hint = f"Did you mean '{pattern}.*'?" if is_scope else suggestion(pattern, weights)
            raise UnknownNameError(f"The pattern '{pattern}' matches no weight. {hint}")
        return list(found.values())
