"""Which libraries a graph needs, and which of its operators nothing provides."""

import difflib
from typing import NamedTuple

import onnx

from ortlab.base.errors import listing
from ortlab.graph import walking
from ortlab.runtime import python_ops
from ortlab.runtime.libraries import REGISTERED, Library

EXTENSIONS_DOMAINS = (python_ops.DOMAIN, "com.microsoft.extensions")
_BUILT_IN = (
    "ai.onnx.ml",
    "ai.onnx.preview",
    "ai.onnx.preview.training",
    "com.microsoft",
    "com.microsoft.nchwc",
)
# The runtime has these in ONNX's own domain, though ONNX does not.
_UNLISTED = frozenset(
    "SimplifiedLayerNormalization Affine Crop DynamicSlice ImageScaler "
    "ParametricSoftplus Scale ScaledTanh".split()
)


class Missing(NamedTuple):
    domain: str
    op: str
    advice: str

    def __str__(self) -> str:
        return (
            f"Nothing provides the operator '{self.op}' of the domain '{self.domain or 'ai.onnx'}'. "
            f"{self.advice}"
        )


def foreign_operators(model: onnx.ModelProto) -> list[tuple[str, str]]:
    """The (domain, operator) pairs that the runtime does not have by itself."""
    owners = walking.owners(model)
    used = {(walking.domain_of(node), node.op_type) for owner in owners for node in owner.node}
    used -= {(function.domain, function.name) for function in model.functions}
    return sorted(
        (domain, op)
        for domain, op in used
        if domain not in _BUILT_IN and (domain or not (onnx.defs.has(op) or op in _UNLISTED))
    )


def calls_python(model: onnx.ModelProto) -> bool:
    return any(
        pair in python_ops.FORWARDS or pair[1].startswith(python_ops.DISPATCHER)
        for pair in foreign_operators(model)
    )


def libraries_for(model: onnx.ModelProto) -> list[Library]:
    domains = {domain for domain, _ in foreign_operators(model)} if REGISTERED else set()
    return [library for library in list(REGISTERED.values()) if domains & library.operators.keys()]


def missing_operators(model: onnx.ModelProto) -> list[Missing]:
    provided = {
        (domain, op)
        for each in list(REGISTERED.values())
        for domain, ops in each.operators.items()
        for op in ops
    }
    provided |= python_ops.FORWARDS.keys()
    absent = [
        pair
        for pair in foreign_operators(model)
        if pair not in provided and not pair[1].startswith(python_ops.DISPATCHER)
    ]
    return [Missing(domain, op, _advice(domain, op, provided)) for domain, op in absent]


def _advice(domain: str, op: str, provided: set[tuple[str, str]]) -> str:
    known = {f"{other}::{name}" if other != domain else name: name for other, name in provided}
    if not domain:
        known |= {schema.name: schema.name for schema in onnx.defs.get_all_schemas()}
    close = difflib.get_close_matches(op, set(known.values()), n=3, cutoff=0.75)
    near = sorted(full for full, name in known.items() if name in close)
    hint = f"Near matches: {listing(near)}. " if near else ""
    if domain in EXTENSIONS_DOMAINS and all(other != domain for other, _ in provided):
        hint += (
            "This is a domain of onnxruntime-extensions: install that package, and call "
            "ortlab.extensions.register('onnxruntime_extensions')."
        )
    else:
        hint += "Register the library that has it: ortlab.extensions.register(path)."
    return f"{hint} For a Python op, use ortlab.extensions.define." if domain == python_ops.DOMAIN else hint
