"""Ranks that an operator demands of its inputs. After an If whose branches differ in rank, they are all
that is known."""

from collections.abc import Mapping
from typing import Any

from ortlab.autodiff.builder import Builder
from ortlab.autodiff.values import Value

Inputs = list[Value | None]


def with_demanded_ranks(
    g: Builder, op: str, version: int, inputs: Inputs, attributes: Mapping[str, Any]
) -> Inputs:
    """`inputs`, each with a rank if the node can run with only one."""
    if all(value is None or value.shape is not None for value in inputs):
        return inputs
    ranks = _demanded(op, version, inputs, attributes)
    return [
        g.Reshape(value, g.Reshape(g.Shape(value), [ranks[slot]]), allowzero=1)
        if value is not None and value.shape is None and value.dtype and ranks.get(slot)
        else value
        for slot, value in enumerate(inputs)
    ]


def _demanded(op: str, version: int, inputs: Inputs, attributes: Mapping[str, Any]) -> dict[int, int]:
    known = [len(value.shape) if value and value.shape is not None else 0 for value in inputs]
    if op in ("RNN", "GRU", "LSTM"):
        return {0: 3, 1: 3, 2: 3, 3: 2, 4: 1, 5: 3, 6: 3}
    if op in ("Conv", "ConvTranspose", "DeformConv"):
        return dict.fromkeys((0, 1), max(known[:2]))
    if op in ("MaxPool", "AveragePool", "LpPool"):
        return {0: 2 + len(attributes["kernel_shape"])}
    if op == "Transpose":
        return {0: len(attributes.get("perm", ()))}
    if op == "Concat":
        return dict.fromkeys(range(len(inputs)), max(known))
    if op == "Gemm":
        return {0: 2, 1: 2} if version < 29 else {1: 2}
    return {}
