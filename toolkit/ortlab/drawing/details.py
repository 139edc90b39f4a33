"""All that there is to say of one box."""

import re
import textwrap
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, NodeProto

from ortlab.analysis.items import Item
from ortlab.drawing.explorer import Explorer
from ortlab.errors import Error
from ortlab.graph import walking
from ortlab.graph.signature import Array, shape_text
from ortlab.model.tensor import Tensor
from ortlab.tables import shown

_MOST_LISTED, _MOST_HISTOGRAMS = 12, 4
_BINS, _PARTS, _PART = 40, 64, 2**14


@dataclass(frozen=True)
class Selection:
    """A node, a scope or a port. `parameters` can go to `freeze`, and `outputs` to `intermediates`."""

    name: str
    op: str
    attributes: dict[str, Any]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    parameters: tuple[str, ...]

    @classmethod
    def of(cls, item: Item) -> "Selection":
        if item.node is not None:
            inputs, outputs = list(item.node.input), list(item.node.output)
        else:
            inputs = [link.value for link in item.crossing(inwards=True)]
            outputs = item.outputs or [link.value for link in item.crossing(inwards=False)]
        names = (tuple(dict.fromkeys(filter(None, each))) for each in (inputs, outputs, item.weights))
        return cls(item.name, item.op, _attributes(item.node) if item.node else {}, *names)


def _attributes(node: NodeProto) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if isinstance(value, list):
            return [plain(each) for each in value]
        if isinstance(value, float):
            return float(str(np.float32(value)))
        if isinstance(value, onnx.TensorProto):
            return f"a tensor of shape {list(value.dims)}"
        return (
            value.decode(errors="replace")
            if isinstance(value, bytes)
            else value
            if isinstance(value, int)
            else "…"
        )

    return {
        entry.name: f"@{entry.ref_attr_name}"
        if entry.ref_attr_name
        else plain(onnx.helper.get_attribute_value(entry))
        for entry in node.attribute
        if entry.type not in (AttributeProto.GRAPH, AttributeProto.UNDEFINED)
    }


def details_of(explorer: Explorer, item: Item) -> dict[str, Any]:
    """Plain data for the page."""
    model, selection = explorer.model, Selection.of(item)
    parameters = [model.parameters[name] for name in item.weights]

    def tensors(names: tuple[str, ...]) -> list[list[str]]:
        own = [
            name for name in names if name not in model.parameters or model.parameters[name].kind != "weight"
        ]
        return [[shown(name), str(explorer.values.get(name, ""))] for name in own[:_MOST_LISTED]]

    ops = Counter(leaf.op for leaf in item.leaves() if leaf.op) if item.children else Counter()
    return {
        "key": explorer.key(item),
        "title": shown(item.title),
        "name": shown(item.name),
        "kind": shown(item.op or item.role),
        "backward": item.phase in ("loss", "backward") or item.role == "output",
        "state": explorer.state(item),
        "blocked": [str(each) for each in model.diagnose().blockers if each.node == item.name],
        "attributes": [[shown(name), shown(str(value), 120)] for name, value in selection.attributes.items()],
        "inputs": tensors(selection.inputs),
        "outputs": tensors(selection.outputs),
        "holds": ", ".join(f"{count:,} {shown(op, 40)}" for op, count in ops.most_common(_MOST_LISTED)),
        "gradients": [shown(name) for name in item.gradients[:_MOST_LISTED]],
        "documentation": _documentation(explorer, item),
        "weights": [
            {
                "name": each.name,
                "shape": shape_text(each.shape),
                "trainable": each.trainable,
                "locked": model.diagnose().stuck.get(each.name, ""),
                **(statistics(each.tensor) if len(parameters) <= _MOST_HISTOGRAMS else {}),
            }
            for each in parameters[:_MOST_LISTED]
        ],
        "more": max(len(parameters) - _MOST_LISTED, 0),
    }


def _documentation(explorer: Explorer, item: Item) -> str:
    """ONNX's own text for the operator, at the model's opset."""
    domain = walking.domain_of(item.node) if item.node else ""
    version = walking.opsets(explorer.model.core.contents.without_weights).get(domain, 1) if item.node else 21
    if not item.op or not onnx.defs.has(item.op, version, domain):
        return ""
    text = textwrap.dedent(onnx.defs.get_schema(item.op, version, domain).doc or "").strip()
    text = re.sub(r"\[([^\]]*)\]\([^)]*\)", r"\1", text).replace("**", "").replace("```", "").replace("`", "")
    return re.sub(r"(?<=\S) ?\n ?(?=[\w(])", " ", text)


def statistics(tensor: Tensor) -> dict[str, Any]:
    """Without the model's lock, so that a click does not wait for a step. Large tensors are sampled."""
    try:
        unread = tensor.unread
        flat = (unread.glance() if unread else tensor.array).reshape(-1)
    except Error as error:
        return {"note": str(error)}
    sampled = flat.size > _PARTS * _PART
    starts = np.linspace(0, flat.size - _PART, _PARTS).astype(np.int64) if sampled else ()
    values: Array = (np.concatenate([flat[at : at + _PART] for at in starts]) if sampled else flat).astype(
        np.float64
    )
    finite = values[np.isfinite(values)]
    notes = [f"From {values.size:,} of the values."] * sampled
    notes += [f"{values.size - finite.size:,} are not finite."] * (finite.size < values.size)
    if not finite.size:
        return {"note": " ".join(notes)}
    low, high = float(finite.min()), float(finite.max())
    bins = (
        ((finite - low) / (high - low) * _BINS).astype(np.int64)
        if high > low
        else np.full(finite.size, _BINS // 2)
    )
    return {
        "numbers": {"min": low, "max": high, "mean": float(finite.mean()), "std": float(finite.std())},
        "histogram": np.bincount(np.minimum(bins, _BINS - 1), minlength=_BINS).tolist(),
        "note": " ".join(notes),
    }
