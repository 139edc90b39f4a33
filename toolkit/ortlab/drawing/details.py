"""All that there is to say of one box, or of the model, as plain data for the page."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from onnx import NodeProto, numpy_helper

from ortlab.analysis.items import Item
from ortlab.base.errors import Error
from ortlab.base.tables import counted, shown
from ortlab.drawing.documentation import Documentation
from ortlab.drawing.marks import causes_of, marks_of
from ortlab.drawing.properties import properties_of
from ortlab.drawing.selection import Selection, selection_of
from ortlab.drawing.statistics import statistics
from ortlab.drawing.tensor_details import Tensors, link_to
from ortlab.graph import walking
from ortlab.graph.signature import shape_text
from ortlab.graph.writing import RUNTIME_OPSET

_FIRST_LISTED, _MOST_HISTOGRAMS, _MOST_INLINE, _MOST_TENSORS, _MOST_MARKS = 12, 4, 8, 64, 6


def details_of(tensors: Tensors, item: Item, notes: Mapping[str, str], all_weights: bool) -> dict[str, Any]:
    explorer = tensors.explorer
    node = explorer.outline.node_of(item)
    selection, opsets = selection_of(item, node), walking.opsets(explorer.model.core.contents.without_weights)
    words = Documentation(node, opsets if item.node else {"": RUNTIME_OPSET})
    ops = Counter(leaf.op for leaf in item.leaves() if leaf.op) if item.children else Counter()
    boxless = item in explorer.outline.lists
    return {
        "key": explorer.key(item),
        "keys": [explorer.key(each) for each in (_entries(item) if boxless else [item])],
        "title": shown(f"Module {item.paths[0]}" if item.title.isdecimal() and item.paths else item.title),
        "name": shown(item.name),
        "kind": shown(item.op or (counted(item.nodes, "node") if item.children else item.role)),
        "version": shown(words.version),
        "starts_training": item.phase in ("", "forward") and item.role != "output",
        "state": explorer.state(item),
        "marks": [
            {"text": shown(mark.text, 600), "at": None if mark.item is item else link_to(explorer, mark.item)}
            for mark in marks_of(explorer, notes).get(item, [])[:_MOST_MARKS]
        ],
        "causes": [link_to(explorer, each) for each in causes_of(explorer, item)[:_MOST_MARKS]],
        "attributes": _attributes(node, selection, words),
        "inputs": _tensors(tensors, item, node.input if node else selection.inputs, words, True),
        "outputs": _tensors(tensors, item, node.output if node else selection.outputs, words, False),
        "holds": _counts(ops),
        "gradients": [shown(name) for name in item.gradients[:_FIRST_LISTED]],
        "documentation": words.text,
        "about_node": _node_notes(item.node),
        "values": tensors.contents((selection.outputs or selection.inputs)[0]) if _has_values(item) else None,
        **_weights(tensors, item.weights, all_weights),
    }


def model_details(tensors: Tensors, all_weights: bool) -> dict[str, Any]:
    explorer = tensors.explorer
    found = properties_of(explorer.model)
    rows = {
        "Name": found["name"],
        "Producer": found["producer"],
        "IR version": found["ir_version"],
        "Opsets": ", ".join(f"{domain} {version}" for domain, version in found["opsets"].items()),
        "Domain": found["domain"],
        "Version": found["version"],
        "Description": found["description"],
        "Functions": ", ".join(map(str, found["functions"])),
    }
    inputs, outputs = (
        [_tensor(tensors, name, "", "", [explorer.lookup(name)]) for name in list(ports)[:_MOST_TENSORS]]
        for ports in (explorer.model.inputs, explorer.model.outputs)
    )
    weights = [tensor.name for tensor in explorer.model.core.graph_info().weights]
    return {
        "model": True,
        "title": "Model",
        "kind": counted(sum(found["operators"].values()), "node"),
        "properties": _rows((name, value) for name, value in rows.items() if value),
        "metadata": _rows(found["metadata"].items()),
        "inputs": inputs,
        "outputs": outputs,
        "holds": _counts(Counter(found["operators"])),
        **_weights(tensors, weights, all_weights),
    }


def _has_values(item: Item) -> bool:
    return item.is_port and bool(item.outputs or item.incoming)


def _entries(listed: Item) -> list[Item]:
    """The boxes of a list's entries."""
    inside = {scope for item in listed.children for scope in (item, *item.ancestors())}
    return [each for each in inside if any(path.rpartition(".")[0] == listed.name for path in each.paths)]


def _rows(pairs: Iterable[tuple[object, object]]) -> list[list[str]]:
    return [[shown(str(name)), shown(" ".join(str(value)[:2000].split()), 600)] for name, value in pairs][
        :200
    ]


def _counts(ops: Counter[str]) -> str:
    return ", ".join(f"{count:,} {shown(str(op), 40)}" for op, count in ops.most_common(100))


def _node_notes(node: NodeProto | None) -> list[list[str]]:
    """What the exporter wrote about the node, such as its line of source code."""
    entries = (
        [("doc_string", node.doc_string), *((e.key, e.value) for e in node.metadata_props)] if node else []
    )
    return _rows((name, value) for name, value in entries if value)


def _attributes(node: NodeProto | None, selection: Selection, words: Documentation) -> list[dict[str, Any]]:
    given = selection.attributes | {
        entry.name: numpy_helper.to_array(entry.t).tolist()
        for entry in (node.attribute if node else ())
        if entry.HasField("t") and math.prod(entry.t.dims) <= _MOST_INLINE
    }
    values = given | {name: value for name, value in words.defaults().items() if name not in given}
    return [
        {
            "name": shown(name),
            "value": shown(str(value), 400),
            "about": words.attribute(name),
            "default": name not in given,
        }
        for name, value in values.items()
    ]


def _tensors(
    tensors: Tensors, item: Item, names: Iterable[str], words: Documentation, inwards: bool
) -> list[dict[str, Any]]:
    ends: dict[str, list[Item | None]] = {}
    for link in item.crossing(inwards):
        ends.setdefault(link.value.rpartition(">")[2], []).append(link.source if inwards else link.target)
    return [
        _tensor(tensors, name, *words.role(slot, inwards), ends.get(name.rpartition(">")[2], []))
        for slot, name in itertools.islice(enumerate(names), _MOST_TENSORS)
        if name
    ]


def _tensor(tensors: Tensors, name: str, role: str, about: str, ends: list[Item | None]) -> dict[str, Any]:
    explorer = tensors.explorer
    described = explorer.values.get(name)
    sizes = described.shape if described and described.shape is not None else ("?",)
    small = math.prod(size if isinstance(size, int) else math.inf for size in sizes) <= _MOST_INLINE
    array = tensors.stored(name) if small else None
    return {
        "tensor": explorer.tensor_keys.of(name),
        "name": shown(name),
        "role": role,
        "about": about,
        "type": str(described or ""),
        "value": ""
        if array is None
        else shown(" ".join(np.array2string(array, precision=4, separator=", ").split())),
        "ends": [link_to(explorer, end) for end in dict.fromkeys(ends) if end][:_MOST_MARKS],
    }


def _weights(tensors: Tensors, names: list[str], all_weights: bool) -> dict[str, Any]:
    explorer, listed = tensors.explorer, names if all_weights else names[:_FIRST_LISTED]
    model, rows = explorer.model, []
    for name in listed:
        parameter = model.parameters[name]
        row = {
            "name": name,
            "tensor": explorer.tensor_keys.of(name),
            "file_name": shown(parameter.initializer) if parameter.initializer != name else "",
            "shape": shape_text(parameter.shape),
            "trainable": parameter.trainable,
            "locked": model.diagnose().stuck.get(name, ""),
        }
        try:
            array = tensors.stored(name) if len(names) <= _MOST_HISTOGRAMS else None
        except Error as error:
            array, row["note"] = None, str(error)
        rows.append(row if array is None else row | statistics(array))
    return {"weights": rows, "more": len(names) - len(listed)}
