"""What a graph does with its inputs, as far as that decides which values are valid."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from ortlab.graph import walking
from ortlab.graph.index import GraphIndex
from ortlab.graph.walking import FlatNode

# Operators that hand NaN on in its place: those that pick and join columns, and those that scale them.
_PASSING = frozenset(
    "Identity Cast CastLike Transpose Reshape Unsqueeze Squeeze Flatten Slice Split Concat Gather "
    "ArrayFeatureExtractor Scaler Add Sub Mul Div".split()
)
_LOOKUPS = {("Gather", 1), ("GatherBlockQuantized", 1), ("EmbedLayerNormalization", 0)}


class Roles(NamedTuple):
    """`imputed` inputs may hold NaN, and `tokens` are looked up in a table."""

    imputed: frozenset[str] = frozenset()
    tokens: frozenset[str] = frozenset()

    @classmethod
    def of(cls, uses: GraphIndex, inputs: Iterable[str]) -> "Roles":
        names, imputed = list(inputs), set[str]()
        for node in reversed(uses.nodes):
            if _handles_nan(node) or (node.op in _PASSING and not imputed.isdisjoint(node.outputs)):
                imputed.update(node.inputs)
        return cls(
            frozenset(imputed.intersection(names)), frozenset(n for n in names if _is_looked_up(uses, n))
        )


def _handles_nan(node: FlatNode) -> bool:
    if node.op == "Imputer":
        return math.isnan(walking.attribute(node.outer, "replaced_value_float", 0.0))
    return node.op == "IsNaN" or node.op.startswith("TreeEnsemble")


def _is_looked_up(uses: GraphIndex, name: str) -> bool:
    return any(
        (use.node.op, use.slot) in _LOOKUPS and (use.slot == 0 or use.node.inputs[0] not in uses.from_inputs)
        for use in uses.of(name)
    )
