"""What a file says of itself."""

from collections import Counter
from typing import Any

from ortlab.api.model import Model
from ortlab.graph import walking


def properties_of(model: Model) -> dict[str, Any]:
    proto = model.core.contents.without_weights
    nodes = (node for owner in walking.owners(proto) for node in owner.node)
    return {
        "name": proto.graph.name,
        "producer": f"{proto.producer_name} {proto.producer_version}".strip(),
        "ir_version": proto.ir_version,
        "opsets": {domain or "ai.onnx": version for domain, version in walking.opsets(proto).items()},
        "domain": proto.domain,
        "version": proto.model_version,
        "description": proto.doc_string or proto.graph.doc_string,
        "metadata": {entry.key: entry.value for entry in proto.metadata_props},
        "functions": [function.name for function in proto.functions],
        "operators": dict(Counter(node.op_type for node in nodes).most_common()),
    }
