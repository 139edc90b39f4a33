"""Dimensions that are unknown until run time, and what can be proved about them.

A file's own names for dimensions are never trusted: two inputs may share a name and differ, or the
reverse. Every free dimension of every input gets a symbol of its own, and two dimensions count as
equal only when they are the same number or the same symbol.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass


@dataclass(eq=False, slots=True)
class Symbol:
    name: str
    broadcast_of: frozenset["Symbol"] = frozenset()
    factors: tuple["Symbol", ...] = ()
    coefficient: int = 1
    windows: "tuple[Symbol, int, int] | None" = None  # The arguments of `Symbols.windows`.
    after_selection: bool = False

    def __repr__(self) -> str:
        return self.name


Size = int | Symbol
Shape = tuple[Size, ...]


class Symbols:
    """Makes symbols, and gives the same one for the same broadcast or product."""

    def __init__(self) -> None:
        self.by_name: dict[str, Symbol] = {}
        # Set once the data has decided a size, as in `x[x > 0]`. Later sizes may then be 0.
        self.after_selection = False
        self._derived: dict[object, Symbol] = {}

    def fresh(self) -> Symbol:
        symbol = Symbol(f"d{len(self.by_name)}", after_selection=self.after_selection)
        self.by_name[symbol.name] = symbol
        return symbol

    def join(self, a: Size, b: Size) -> Size:
        """The dimension that broadcasting two dimensions gives."""
        if a == b or b == 1:
            return a
        if a == 1:
            return b
        if isinstance(a, int) or isinstance(b, int):
            return a if isinstance(a, int) else b
        members = (a.broadcast_of or frozenset([a])) | (b.broadcast_of or frozenset([b]))
        if len(members) > 32:  # Keeps a long chain of broadcasts linear.
            return self.fresh()
        if members not in self._derived:
            self._derived[members] = self.fresh()
            self._derived[members].broadcast_of = members
        return self._derived[members]

    def windows(self, size: Symbol, change: int, stride: int) -> Symbol:
        """The number of places for a sliding window. `change` is its padding less its reach."""
        if change == 0 and stride == 1:
            return size
        if (size, change, stride) not in self._derived:
            made = self._derived[size, change, stride] = self.fresh()
            made.windows = size, change, stride
        return self._derived[size, change, stride]

    def broadcast(self, shapes: Iterable[Shape | None]) -> Shape | None:
        result: Shape = ()
        for shape in shapes:
            if shape is None:
                return None
            if not result:
                result = shape
            elif shape != result and shape != result[len(result) - len(shape) :]:
                rank = max(len(shape), len(result))
                left, right = ((1,) * (rank - len(side)) + side for side in (result, shape))
                result = tuple(map(self.join, left, right))
        return result

    def product(self, sizes: Iterable[Size], over: Iterable[Size] = ()) -> Size | None:
        """The product of `sizes` divided by that of `over`, if it divides for certain."""
        (number, symbols), (divisor, removed) = _factors(sizes), _factors(over)
        if divisor <= 0 or number < 0 or number % divisor or removed - symbols:
            return None
        number //= divisor
        factors = tuple(sorted((symbols - removed).elements(), key=lambda symbol: symbol.name))
        if not factors or not number:
            return number
        if number == 1 and len(factors) == 1:
            return factors[0]
        if len(factors) > 32:
            return None
        if (number, factors) not in self._derived:
            made = self._derived[number, factors] = self.fresh()
            made.coefficient, made.factors = number, factors
        return self._derived[number, factors]


def _factors(sizes: Iterable[Size]) -> tuple[int, Counter[Symbol]]:
    number, symbols = 1, Counter[Symbol]()
    for size in sizes:
        if isinstance(size, Symbol):
            number *= size.coefficient
            symbols.update(size.factors or [size])
        else:
            number *= size
    return number, symbols


def may_be_zero(size: Size) -> bool:
    """An input's own sizes are not, since an empty batch is refused."""
    if isinstance(size, int) or not size.after_selection:
        return size == 0
    parts = size.windows[:1] if size.windows else size.factors or size.broadcast_of
    return not parts or any(map(may_be_zero, parts))


def evaluate(size: Size, given: Mapping[Symbol, int]) -> int | None:
    """The number that a dimension takes for given inputs, if that follows without running."""
    if isinstance(size, int):
        return size
    if size in given:
        return given[size]
    if size.windows:
        length, change, stride = evaluate(size.windows[0], given), *size.windows[1:]
        return None if length is None else (length + change - 1) // stride + 1
    parts = [evaluate(part, given) for part in size.factors or size.broadcast_of]
    numbers = [part for part in parts if part is not None]
    if size.broadcast_of and any(number != 1 for number in numbers):
        return next(number for number in numbers if number != 1)  # The others are the same, or 1.
    if not parts or len(numbers) < len(parts):
        return None
    return size.coefficient * math.prod(numbers) if size.factors else max(numbers)
