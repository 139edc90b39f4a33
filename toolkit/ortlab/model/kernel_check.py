"""Compares what ortlab rewrites the runtime's own operators to with their real kernels, on a real batch.

Those operators have no specification but their kernel, which may change with the runtime's version.
"""

import contextlib
import weakref
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from onnx import NodeProto, helper

from ortlab.autodiff import quantized_ops
from ortlab.autodiff.rules import LOWERINGS
from ortlab.autodiff.shapes import Type
from ortlab.autodiff.tensors import arange
from ortlab.autodiff.values import FLOAT, Origin, Value
from ortlab.base.errors import DataError, ModelError
from ortlab.graph import modes, walking
from ortlab.model.contents import Contents
from ortlab.model.runnable import has_faulty_kernel
from ortlab.model.state import ModelState
from ortlab.model.traced import Traced
from ortlab.runtime import api
from ortlab.runtime.executable import Executable

_TOLERANCE = 1e-3  # Of the norm of the kernel's result.
_PASSED = weakref.WeakSet[Contents]()


def check(model: ModelState, feeds: Mapping[str, Any], threads: int | None) -> None:
    """Raises if a rewrite differs from its kernel. Once a graph has passed, this costs nothing."""
    if (contents := model.contents) in _PASSED:
        return
    skeleton = model.runnable().skeleton
    if any(_is_rewritten(node) for node in skeleton.graph.node):
        traced = Traced(modes.for_inference(skeleton), contents)
        # Layers of one form share a rewrite. So the first stands for all, and the later ones need not run.
        forms: dict[Hashable, NodeProto] = {}
        for node in filter(_is_rewritten, skeleton.graph.node):
            forms.setdefault(_form(node, traced.values), node)
        nodes = [node for node in forms.values() if traced.values[node.output[0]].dtype == FLOAT]
        norms = {f"ortlab~norms{at}": _norms(node, traced) for at, node in enumerate(nodes)}
        found = _run(traced, norms, contents, feeds, threads)
        for node, name in zip(nodes, norms, strict=True):
            difference, size = found.get(name, (0, 0))
            if difference > _TOLERANCE * size + 1e-6:
                raise _refusal(node, difference / (size or 1))
    _PASSED.add(contents)


def _op(node: NodeProto) -> str:
    return f"{node.domain}::{node.op_type}" if walking.domain_of(node) else node.op_type


def _is_rewritten(node: NodeProto) -> bool:
    """Quantized operators keep their kernel."""
    own = node.domain == "com.microsoft" or node.op_type == "SimplifiedLayerNormalization"
    if not own or _op(node) not in LOWERINGS or has_faulty_kernel(node):
        return False
    if node.op_type == "MatMulNBits":
        return bool(walking.attribute(node, "bits", 4) != 4)
    return node.op_type == "GatherBlockQuantized" or node.op_type not in quantized_ops.ALL


def _form(node: NodeProto, values: Mapping[str, Value]) -> Hashable:
    """Masks and positions count by their name, and other inputs by their fixed sizes."""

    def described(value: Value) -> Hashable:
        if value.dtype != FLOAT and value.constant is None:
            return value.name
        return tuple(size if isinstance(size, int) else None for size in value.shape or ())

    settings = tuple(entry.SerializeToString() for entry in node.attribute)
    return node.op_type, settings, *(name and described(values[name]) for name in node.input)


def _norms(node: NodeProto, traced: Traced) -> Value:
    """Those of the difference and of the kernel's result, when the kernel reads what the rewrite does."""
    g, rewritten = traced.g, traced.values[node.output[0]]
    g.origin = Origin(walking.label(node), node.op_type)
    inputs = [traced.values[name] if name else None for name in node.input]
    attributes = {entry.name: helper.get_attribute_value(entry) for entry in node.attribute}
    attributes.pop("accuracy_level", None)  # It would round the input too.
    count = len(node.output) if all(node.output) else 1
    types = [Type(FLOAT, rewritten.shape), *[Type()] * (count - 1)]
    kernel = g.emit(_op(node), inputs, attributes, count, types)[0]
    pair: Sequence[Value] = (kernel - rewritten, kernel)
    if node.op_type == "GroupQueryAttention":  # What it gives for padding means nothing.
        last = g.Reshape(g.as_int(traced.values[node.input[5]]), [-1, 1, 1])
        real = g.Unsqueeze(arange(g, g.dim(kernel, 1)), [1]) <= last
        pair = [g.Where(real, each, 0.0) for each in pair]
    return g.Sqrt(g.tensor([g.ReduceSum(each * each, keepdims=0) for each in pair]))


def _run(
    traced: Traced, norms: dict[str, Value], contents: Contents, feeds: Mapping[str, Any], threads: int | None
) -> dict[str, Any]:
    """Leaves out each form that this runtime has no kernel for, or whose kernel rejects the batch: `predict`
    then gives no other result."""
    with contextlib.suppress(ModelError, DataError):
        return Executable(traced.to_model(norms), contents.fed(), threads=threads).run(feeds) if norms else {}
    alone = [{name: value} for name, value in norms.items()] if len(norms) > 1 else []
    return {
        name: found for one in alone for name, found in _run(traced, one, contents, feeds, threads).items()
    }


def _refusal(node: NodeProto, share: float) -> ModelError:
    return ModelError(
        f"The node '{walking.label(node)}' ({node.op_type}) cannot be trained: on this batch, ortlab's form "
        f"of it differs by {share:.1%} from the kernel of ONNX Runtime {api.ort.__version__}, which predict "
        "runs. Export the model without the runtime's fused operators."
    )
