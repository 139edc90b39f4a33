"""The usual choices of what learns."""

import re

import numpy as np

from ortlab.analysis import kinds
from ortlab.analysis.items import Item, reached
from ortlab.base.errors import UsageError, suggestion, whole_number
from ortlab.graph.walking import FlatNode
from ortlab.model.quantized import QuantizedTensor
from ortlab.model.state import ModelState
from ortlab.model.tensor import Tensor

PRESETS = ("all", "none", "head", "biases", "norms", "blocks")
_ELEMENTWISE = ("Add", "Sub", "Mul", "Div", "Pow", "PRelu", "Where", "Concat", "Max", "Min", "Sum")
_NORM = re.compile(r"(^|[._])(\w*norm|bn|ln)(_\w+|\d*)\.\w+$", re.IGNORECASE)


def chosen_by(model: ModelState, preset: str, blocks: int) -> list[str]:
    if preset not in PRESETS:
        raise UsageError(f"There is no preset {preset!r}. {suggestion(str(preset), PRESETS)}")
    able = [name for name in model.diagnose().learnable if model.by_any_name[name].kind == "weight"]
    if preset in ("all", "none"):
        return able if preset == "all" else []
    if preset in ("biases", "norms"):
        names = [name for name in able if (_is_bias if preset == "biases" else _is_norm)(model, name)]
    elif preset == "head":
        names = sorted(_head(model, set(able)))
    else:
        starts = _blocks(model.graph_info().outline.root)[-whole_number("blocks", blocks) :]
        names = sorted(from_here(starts).intersection(able))
    if not names:
        raise UsageError(f"The model has no {preset} that can learn.")
    return names


def from_here(starts: list[Item]) -> set[str]:
    """The weights of these items, and of all that comes after them."""
    return {
        name for leaf in reached(leaf for item in starts for leaf in item.leaves()) for name in leaf.weights
    }


def _head(model: ModelState, able: set[str]) -> set[str]:
    """The weights of the last layers before the outputs, and those that come after these layers.

    A detector has several such layers, and so has an actor with a critic.
    """
    uses, graph = model.contents.uses, model.contents.without_weights.graph
    reaching, weights = {entry.name for entry in graph.output}, {}
    for node in reversed(uses.nodes):
        if not reaching.isdisjoint((*node.outputs, *node.outer.output)) and not _passes_nothing(model, node):
            reaching.update(node.inputs)
    # The weights that each value is made from, for values that do not depend on the inputs.
    made_of = {name: {each.name} for name, each in model.by_any_name.items() if each.kind == "weight"}
    nodes = [node for node in uses.nodes if not reaching.isdisjoint((*node.outputs, *node.outer.output))]
    for at, node in enumerate(nodes):
        own = {weight for name in node.inputs for weight in made_of.get(name, ())}
        if _passes_nothing(model, node):
            continue
        if uses.from_inputs.isdisjoint(node.inputs):
            made_of.update({name: own for name in node.outputs if name not in made_of})
        else:
            weights[at] = own
    layers = {at for at, own in weights.items() if _is_layer(model, nodes[at], own, able)}
    layers = layers or {at for at, own in weights.items() if own & able}
    before_a_layer, last = set[str](), set()
    for at in reversed(weights):
        feeds_one = not before_a_layer.isdisjoint((*nodes[at].outputs, *nodes[at].outer.output))
        if at in layers and not feeds_one:
            last.add(at)
        if at in layers or feeds_one:
            before_a_layer.update(nodes[at].inputs)
    after, chosen = set[str](), set[str]()
    for at, own in weights.items():
        if at in last or not after.isdisjoint(nodes[at].inputs):
            after.update(filter(None, nodes[at].outputs))
            chosen |= {name for name in own & able if not _is_ramp(model.by_any_name[name])}
    return chosen


def _passes_nothing(model: ModelState, node: FlatNode) -> bool:
    """Whether a node takes only a size from its inputs, or scales the noise that a policy explores with."""
    noisy = node.op == "Mul" and any(
        model.contents.uses.maker(name).startswith("Random") for name in node.inputs
    )
    return noisy or node.op in ("Shape", "Size") or node.op.startswith("Random")


def _is_layer(model: ModelState, node: FlatNode, weights: set[str], able: set[str]) -> bool:
    """A quantized layer counts too: its bias can learn."""
    tensors = (model.by_any_name[name] for name in weights)
    return node.op not in _ELEMENTWISE and any(
        len(each.shape) > 1
        and (isinstance(each, QuantizedTensor) or (each.name in able and not _is_ramp(each)))
        for each in tensors
    )


def _is_ramp(tensor: Tensor) -> bool:
    """YOLO turns a distribution over distances into its mean with a fixed kernel of 0, 1, 2 and so on."""
    is_kernel = len(tensor.shape) == 4 and tensor.size == tensor.shape[1] > 2
    return is_kernel and np.array_equal(tensor.array.ravel(), np.arange(tensor.size))


def _blocks(root: Item) -> list[Item]:
    """The outermost numbered scopes; or where there are none, whatever holds weights."""

    def numbered(scope: Item) -> list[Item]:
        found = []
        for item in scope.children:
            is_block = item.role == "group" or (item.paths and re.search(r"(^|\.)\d+(\.|$)", item.title))
            found += [item] if is_block and item.weights else numbered(item)
        return found

    return numbered(root) or [item for item in root.children if item.weights]


def _is_bias(model: ModelState, name: str) -> bool:
    parameter = model.by_any_name[name]
    uses = model.contents.uses.of(parameter.initializer)
    added = len(parameter.shape) == 1 and any(use.node.op == "Add" for use in uses)
    return name.endswith("bias") or added or any(kinds.slot_name(use) == "bias" for use in uses)


def _is_norm(model: ModelState, name: str) -> bool:
    uses = model.contents.uses

    def standardized(value: str) -> bool:
        """Whether a written-out norm made `value`, which then divides by a root."""
        maker = uses.producer.get(value)
        if maker is not None and maker.op == "Mul":
            return any(uses.maker(each) == "Div" and standardized(each) for each in maker.inputs)
        return maker is not None and maker.op == "Div" and uses.maker(maker.inputs[-1]) == "Sqrt"

    found = uses.of(model.by_any_name[name].initializer)
    return bool(_NORM.search(name)) or any(
        "Normalization" in use.node.op
        or (use.node.op in ("Mul", "Add") and standardized(uses.other_operand(use)))
        for use in found
    )
