"""Settings that differ from weight to weight."""

from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

from ortlab.base.errors import UsageError, listing, suggestion
from ortlab.model.tensor import Tensor


class ByPattern(Mapping[str, Any]):
    """A value for each glob over weight names. The first match wins, so the order counts."""

    def __init__(self, setting: str, values: Mapping[str, Any]) -> None:
        if not values or not all(isinstance(pattern, str) for pattern in values):
            raise UsageError(
                f"{setting} by pattern is a dict such as {{'head.*': 0.1, '*': 0.01}}, not {values!r:.60}."
            )
        self._setting, self._values = setting, dict(values)

    def __getitem__(self, pattern: str) -> Any:
        return self._values[pattern]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mapping) and list(self.items()) == list(other.items())

    def __hash__(self) -> int:
        return hash(tuple(self.items()))

    def __repr__(self) -> str:
        return repr(self._values)

    def __or__(self, other: Mapping[str, Any]) -> dict[str, Any]:
        return {**self, **other}

    def pattern_of(self, tensor: Tensor) -> str:
        for pattern in self:
            if _matches(tensor, pattern):
                return pattern
        raise UsageError(
            f"No pattern of {self._setting} matches the weight '{tensor.name}'. They are {listing(self)}. "
            "Add '*' as the last one, or freeze the weight."
        )

    def check_all_match(self, tensors: Iterable[Tensor]) -> None:
        tensors = list(tensors)
        for pattern in self:
            if not any(_matches(tensor, pattern) for tensor in tensors):
                names = [tensor.name for tensor in tensors]
                is_scope = any(name.startswith(f"{pattern}.") for name in names)
                hint = f"Did you mean '{pattern}.*'?" if is_scope else suggestion(pattern, names)
                raise UsageError(f"The pattern '{pattern}' of {self._setting} matches no weight. {hint}")


def _matches(tensor: Tensor, pattern: str) -> bool:
    names = (tensor.name, tensor.initializer, *tensor.copies)
    return any(name == pattern or fnmatchcase(name, pattern) for name in names)
