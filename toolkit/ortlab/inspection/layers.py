"""The nodes of a graph that a health check reads: layers with weights, and activation functions."""

from collections.abc import Callable
from typing import NamedTuple

from onnx import NodeProto

from ortlab.graph import walking
from ortlab.model.contents import Contents

_RECTIFIERS = frozenset("Relu Gelu FastGelu BiasGelu QuickGelu HardSwish Mish Softplus Swish Clip".split())
_BOUNDED = frozenset(["Sigmoid", "HardSigmoid", "Tanh", "Softsign"])
_OTHERS = frozenset(["LeakyRelu", "Elu", "Selu", "Celu"])


class Site(NamedTuple):
    """A node, the values before and after it, and the weights that it reads.

    `function` is the activation that it computes, or "". `owner` is the layer with weights that feeds it.
    """

    node: str
    op: str
    before: str
    after: str
    weights: tuple[str, ...]
    function: str
    owner: str
    channels_first: bool
    is_last: bool


def sites_of(contents: Contents) -> list[Site]:
    graph, data = contents.without_weights.graph, contents.uses.from_inputs
    nodes = walking.in_order(graph)
    # The weights behind each value that does not depend on the data, such as a transposed matrix.
    behind = {
        name: (tensor.name,)
        for tensor in contents.tensors
        if tensor.kind == "weight"
        for name in (tensor.initializer, *tensor.copies)
    }
    sites, latest = list[Site](), dict[str, int]()  # `latest`: the last site that each value has passed.
    for node in nodes:
        reads, outputs = walking.reads(node), [name for name in node.output if name]
        weights = tuple(dict.fromkeys(each for name in reads for each in behind.get(name, ())))
        if not (fed := [name for name in reads if name in data]):
            behind |= dict.fromkeys(outputs, weights if node.op_type not in ("Shape", "Size") else ())
            continue
        at = max((latest[name] for name in fed if name in latest), default=None)
        prior = None if at is None else sites[at]
        function, after = _activation(node, contents.uses.consumer_nodes)
        if (
            at is not None
            and prior
            and weights
            and node.op_type == "Add"
            and prior.after == fed[0]
            and prior.weights
        ):
            sites[at] = prior._replace(after=outputs[0], weights=prior.weights + weights)  # Its bias.
        elif outputs and (weights or function):
            keeps_layout = (
                prior is not None and prior.channels_first and node.op_type not in ("MatMul", "Gemm")
            )
            first = node.op_type.startswith("Conv") or node.op_type == "BatchNormalization" or keeps_layout
            owner = walking.label(node) if weights else prior.owner if prior else ""
            at = len(sites)
            sites.append(
                Site(walking.label(node), node.op_type, fed[0], after, weights, function, owner, first, False)
            )
        if at is not None:
            latest |= dict.fromkeys(outputs, at)
    last = {latest[output.name] for output in graph.output if output.name in latest}
    return [site._replace(is_last=at in last) for at, site in enumerate(sites)]


def _activation(node: NodeProto, readers: Callable[[str], list[NodeProto]]) -> tuple[str, str]:
    """The function's name and its result. Exporters write GELU and SiLU as a gate and a product."""
    op, result = node.op_type, next(filter(None, node.output), "")
    if op in ("Erf", "Tanh") and [each.op_type for each in readers(result)] == ["Add"]:
        total = readers(result)[0].output[0]
        if [each.op_type for each in readers(total)] == ["Mul"]:
            return "Gelu", readers(total)[0].output[0]
    if op in _BOUNDED and (products := [each for each in readers(result) if each.op_type == "Mul"]):
        # Any other gate is meant to be shut or open.
        return ("Swish", products[0].output[0]) if node.input[0] in products[0].input else ("", result)
    return op if op in _RECTIFIERS | _BOUNDED | _OTHERS else "", result
