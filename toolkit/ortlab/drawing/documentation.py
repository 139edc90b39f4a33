"""ONNX's own words for an operator, its inputs, outputs and attributes."""

import re
import textwrap
from collections.abc import Mapping

import onnx
from onnx import NodeProto

from ortlab.drawing.selection import plain_value
from ortlab.graph import walking

_VARIADIC = onnx.defs.OpSchema.FormalParameterOption.Variadic


class Documentation:
    """At the given opsets. All is empty for an operator that ONNX does not define."""

    def __init__(self, node: NodeProto | None, opsets: Mapping[str, int]) -> None:
        domain = walking.domain_of(node) if node else ""
        key = (node.op_type, opsets.get(domain, 1), domain) if node else None
        self._schema = onnx.defs.get_schema(*key) if key and onnx.defs.has(*key) else None
        self.text = _plain(self._schema.doc) if self._schema else ""
        since = f"since opset {self._schema.since_version}" if self._schema else ""
        self.version = ", ".join(filter(None, [domain, since]))

    def role(self, slot: int, of_input: bool) -> tuple[str, str]:
        """The name and the description of an input or an output."""
        formal = (self._schema.inputs if of_input else self._schema.outputs) if self._schema else []
        if not formal or (slot >= len(formal) and formal[-1].option != _VARIADIC):
            return "", ""
        own = formal[min(slot, len(formal) - 1)]
        return own.name, _plain(own.description)

    def attribute(self, name: str) -> str:
        known = self._schema.attributes if self._schema else {}
        return _plain(known[name].description) if name in known else ""

    def defaults(self) -> dict[str, object]:
        known = self._schema.attributes if self._schema else {}
        return {
            name: plain_value(each.default_value) for name, each in known.items() if each.default_value.type
        }


def _plain(markdown: str | None) -> str:
    text = textwrap.dedent(markdown or "").strip()
    text = (
        re.sub(r"\[([^\]]*)\]\([^)]*\)", r"\1", text).replace("**", "").replace("`", "").replace("<br/>", "")
    )
    return re.sub(r"(?<=\S) ?\n ?(?=[\w(])", " ", text)
