"""The values and nodes of a graph under construction."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
import onnx

from ortlab.autodiff.dims import Shape
from ortlab.graph.signature import Array

if TYPE_CHECKING:
    from ortlab.autodiff.builder import Builder
    from ortlab.autodiff.rules import Rule

Phase = Literal["forward", "loss", "backward"]
FLOAT, INT, BOOL = onnx.TensorProto.FLOAT, onnx.TensorProto.INT64, onnx.TensorProto.BOOL
UNKNOWN_RANK = "the rank of an input is unknown"


class Unsupported(Exception):
    """A rule cannot handle this form of its operator. The message completes "... because"."""


class Origin(NamedTuple):
    """The user's node that a node was made for."""

    name: str
    op: str


class Layer(NamedTuple):
    """What a tensor holds at one `position` of an axis, with the axes before and after it flattened."""

    axis: int
    position: int
    rows: "Value"


@dataclass(eq=False, slots=True, repr=False)
class Value:
    g: "Builder"
    name: str
    dtype: int = 0
    shape: Shape | None = None
    node: "Node | None" = None
    # Whether a gradient flows from here to something trainable.
    active: bool = False
    # The contents, as far as they are certain. An object array can hold symbols, and None for gaps.
    known: Array | None = None
    # The type of what is not a tensor, and the items of a sequence that was built in plain sight.
    container: onnx.TypeProto | None = None
    items: "list[Value] | None" = None
    # Set where all the rest is zero.
    only: Layer | None = None

    __array_ufunc__ = None  # So that `array * value` comes here, not to NumPy.

    @property
    def constant(self) -> Array | None:
        return None if self.known is None or self.known.dtype == object else self.known

    @property
    def sizes(self) -> Shape:
        if self.shape is None:
            raise Unsupported(UNKNOWN_RANK)
        return self.shape

    @property
    def rank(self) -> int:
        return len(self.sizes)

    def ints(self, what: str) -> list[int]:
        if self.constant is None:
            raise Unsupported(f"its {what} is computed at run time")
        return [int(entry) for entry in self.constant.reshape(-1)]

    def _apply(self, op: str, other: "Value | float", swapped: bool = False) -> "Value":
        if not isinstance(other, Value):
            kind = onnx.helper.tensor_dtype_to_np_dtype(self.dtype or FLOAT)
            other = self.g.constant(np.asarray(other, kind))
        return self.g.op(op, [other, self] if swapped else [self, other], {})[0]

    def __add__(self, other: "Value | float") -> "Value":
        return self._apply("Add", other)

    def __sub__(self, other: "Value | float") -> "Value":
        return self._apply("Sub", other)

    def __rsub__(self, other: float) -> "Value":
        return self._apply("Sub", other, swapped=True)

    def __mul__(self, other: "Value | float") -> "Value":
        return self._apply("Mul", other)

    def __truediv__(self, other: "Value | float") -> "Value":
        """For integers this rounds towards zero, as ONNX does."""
        return self._apply("Div", other)

    def __rtruediv__(self, other: float) -> "Value":
        return self._apply("Div", other, swapped=True)

    def __pow__(self, other: "Value | float") -> "Value":
        return self._apply("Pow", other)

    def __rpow__(self, other: float) -> "Value":
        return self._apply("Pow", other, swapped=True)

    def __abs__(self) -> "Value":
        return self.g.op("Abs", [self], {})[0]

    def __mod__(self, other: "Value | int") -> "Value":
        return self._apply("Mod", other)

    def __lt__(self, other: "Value | float") -> "Value":
        return self._apply("Less", other)

    def __gt__(self, other: "Value | float") -> "Value":
        return self._apply("Greater", other)

    def __le__(self, other: "Value | float") -> "Value":
        return self._apply("LessOrEqual", other)

    def __ge__(self, other: "Value | float") -> "Value":
        return self._apply("GreaterOrEqual", other)

    def __and__(self, other: "Value") -> "Value":
        return self._apply("And", other)

    def __matmul__(self, other: "Value") -> "Value":
        return self._apply("MatMul", other)

    def equals(self, other: "Value | float") -> "Value":
        return self._apply("Equal", other)

    def __eq__(self, other: object) -> Any:
        """With a number this is a node, as a user's formula expects. Two values compare by identity."""
        return self is other or (isinstance(other, int | float) and self.equals(other))

    def __ne__(self, other: object) -> Any:
        return ~self.equals(other) if isinstance(other, int | float) else self is not other

    __hash__ = object.__hash__

    def __or__(self, other: "Value") -> "Value":
        return self._apply("Or", other)

    def __neg__(self) -> "Value":
        return self.g.op("Neg", [self], {})[0]

    def __invert__(self) -> "Value":
        return self.g.op("Not", [self], {})[0]

    __radd__ = __add__
    __rmul__ = __mul__


Function = Callable[..., Sequence[Value]]


@dataclass(eq=False, slots=True)
class Body:
    """A subgraph. `function` made it, and makes it again where the backward pass needs it."""

    function: Function
    inputs: list[Value]
    nodes: list["Node"]
    outputs: list[Value]
    captures: list[Value]


@dataclass(eq=False, slots=True, repr=False)
class Node:
    """`op` is an operator's name, after its domain and two colons if that is not ONNX's own."""

    op: str
    inputs: list[Value | None]
    attributes: dict[str, Any]
    origin: Origin
    phase: Phase
    outputs: list[Value] = field(default_factory=list)
    captures: list[Value] = field(default_factory=list)
    refusal: str = ""
    rule: "Rule | None" = None  # A gradient of its own, in place of its operator's.
    reads: list[Value] = field(init=False)  # The inputs that are given, and the captures.
    # What running the node takes. Beside that, an Identity reads the inputs of its gradient rule.
    operands: list[Value] = field(init=False)

    def __post_init__(self) -> None:
        self.reads = [value for value in self.inputs if value is not None] + self.captures
        self.operands = self.reads[:1] if self.op == "Identity" else self.reads
