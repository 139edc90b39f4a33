"""The usual choices of what learns."""

import re

from ortlab.analysis import kinds
from ortlab.analysis.items import Item, reached
from ortlab.base.errors import UsageError, suggestion, whole_number
from ortlab.model.state import ModelState

PRESETS = ("all", "none", "head", "biases", "norms", "blocks")
_NORM = re.compile(r"(^|[._])(\w*norm|bn|ln)(_\w+|\d*)\.\w+$", re.IGNORECASE)


def chosen_by(model: ModelState, preset: str, blocks: int) -> list[str]:
    if preset not in PRESETS:
        raise UsageError(f"There is no preset {preset!r}. {suggestion(str(preset), PRESETS)}")
    able = [name for name in model.diagnose().learnable if model.by_any_name[name].kind == "weight"]
    if preset in ("all", "none"):
        return able if preset == "all" else []
    if preset in ("biases", "norms"):
        names = [name for name in able if (_is_bias if preset == "biases" else _is_norm)(model, name)]
    else:
        root = model.graph_info().outline.root
        starts = (
            _last_layer(model, root) if preset == "head" else _blocks(root)[-whole_number("blocks", blocks) :]
        )
        names = sorted(from_here(starts).intersection(able))
    if not names:
        raise UsageError(f"The model has no {preset} that can learn.")
    return names


def from_here(starts: list[Item]) -> set[str]:
    """The weights of these items, and of all that comes after them."""
    return {
        name for leaf in reached(leaf for item in starts for leaf in item.leaves()) for name in leaf.weights
    }


def _last_layer(model: ModelState, root: Item) -> list[Item]:
    leaves = [leaf for leaf in root.leaves() if leaf.weights]
    layers = [leaf for leaf in leaves if any(len(model.by_any_name[name].shape) > 1 for name in leaf.weights)]
    return (layers or leaves)[-1:]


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
