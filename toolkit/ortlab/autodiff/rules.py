"""The allow-list: what each operator is rewritten to, or how it is differentiated.

A rule takes its operator's attributes as keyword arguments. A node with an attribute that the rule
does not name is refused, so that no form passes on trust.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from ortlab.autodiff.values import Unsupported

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Rule:
    function: Callable[..., Any]
    attributes: frozenset[str] | None  # None for any.
    note: str
    always: bool = False
    broadcasts: bool = False
    whole_node: bool = False

    def check(self, attributes: Mapping[str, Any]) -> None:
        if self.attributes is not None and not self.whole_node and not self.attributes.issuperset(attributes):
            unknown = min(attributes.keys() - self.attributes)
            raise Unsupported(f"no rule covers its attribute '{unknown}'")


LOWERINGS: dict[str, Rule] = {}
GRADIENTS: dict[str, Rule] = {}
ON_GPU: dict[str, Rule] = {}

# Steps and noise: the result is locally constant, so the right gradient is zero.
FLAT = frozenset("Ceil Floor Round Sign Hardmax EyeLike RandomNormalLike RandomUniformLike Bernoulli".split())
# Their integers stand for floats. Where no rule passes the gradient on, they block it: zero would mislead.
QUANTIZING = frozenset(["QuantizeLinear", "DynamicQuantizeLinear", "BitCast"])
RANDOM = frozenset(
    "Dropout RandomNormal RandomNormalLike RandomUniform RandomUniformLike Bernoulli Multinomial".split()
)
# Operators that are replaced by the function body in their ONNX schema.
EXPANDED = frozenset(
    "Attention CausalConvWithState CenterCropPad GeGLU GroupedMatMul LinearAttention "
    "LogCumSumExp RotaryEmbedding SwiGLU Swish".split()
)


def lowers(*ops: str, always: bool = False, note: str = "") -> Callable[[F], F]:
    """Rewrite `ops` as `rule(g, *inputs, **attributes)`, which returns the output or outputs.

    Only nodes on a gradient path are rewritten, unless `always`. A rule that returns
    `NotImplemented` leaves the node as it is.
    """
    return _entry(LOWERINGS, ops, note, always=always)


def on_gpu(*ops: str) -> Callable[[F], F]:
    """As `lowers`, for every node of a graph whose target is a GPU."""
    return _entry(ON_GPU, ops, "", always=True)


def differentiates(
    *ops: str, broadcasts: bool = False, whole_node: bool = False, note: str = ""
) -> Callable[[F], F]:
    """Give the gradient of `ops` as `rule(g, dy, y, *inputs, **attributes)`.

    The rule returns one gradient for each input, or a function that makes it on demand. With
    `broadcasts`, each is then summed back to its input's shape. With `whole_node`, the rule is
    `rule(g, node, dys)`, and its results go on past the inputs to the node's captures.
    """
    return _entry(GRADIENTS, ops, note, broadcasts=broadcasts, whole_node=whole_node)


def _entry(table: dict[str, Rule], ops: tuple[str, ...], note: str, **flags: bool) -> Callable[[F], F]:
    def enter(function: F) -> F:
        parameters = inspect.signature(function).parameters.values()
        names = frozenset(each.name for each in parameters if each.kind is each.KEYWORD_ONLY)
        table.update(dict.fromkeys(ops, Rule(function, names, note, **flags)))
        return function

    return enter
