"""What can be told of a model's graph without its weights. Each part is worked out once, on first use."""

from collections import defaultdict
from collections.abc import Mapping
from functools import cache, cached_property
from typing import NamedTuple

import onnx
from onnx import TensorProto, helper

from ortlab.analysis.outline import Outline
from ortlab.autodiff import costs, emitting
from ortlab.autodiff.dims import Size, Symbol
from ortlab.autodiff.shapes import Type
from ortlab.autodiff.values import Value
from ortlab.errors import ModelError
from ortlab.graph import walking
from ortlab.graph.signature import Port, inputs_of
from ortlab.model.contents import Contents
from ortlab.model.pull_back import pull_back
from ortlab.model.traced import Traced

Shapes = Mapping[str, tuple[int, ...]]
_SHORT_NAMES = {"FLOAT": "float32", "DOUBLE": "float64"}


class Described(NamedTuple):
    """A value's type in the file, or "" if unknown; and its shape, with a name or "?" for a free size."""

    dtype: str
    shape: tuple[int | str, ...] | None

    @property
    def shape_text(self) -> str:
        return (
            "" if self.shape is None else " \N{MULTIPLICATION SIGN} ".join(map(str, self.shape)) or "scalar"
        )

    def __str__(self) -> str:
        return " · ".join(filter(None, [self.shape_text, self.dtype]))


class Measured(NamedTuple):
    """For inputs of given shapes: each value's shape, and each node's multiply-adds, or None if unknown."""

    shapes: dict[str, list[int] | None]
    multiply_adds: dict[str, int | None]


class GraphInfo:
    def __init__(self, contents: Contents) -> None:
        self.contents = contents
        self._measured: tuple[Shapes, Measured] | None = None
        self._kept: tuple[object, int | None] | None = None

    @cached_property
    def outline(self) -> Outline:
        return self.make_outline(shape_nodes=False)

    def make_outline(self, shape_nodes: bool) -> Outline:
        weights = {
            name: tensor.name
            for tensor in self.contents.tensors
            if not tensor.embedded and tensor.kind != "buffer"
            for name in (tensor.initializer, *tensor.copies)
        }
        return Outline.of(self.contents.without_weights, weights, shape_nodes)

    @cached_property
    def values(self) -> dict[str, Described]:
        """Shapes are those that ortlab can prove. ONNX's inference adds types, and what is in bodies."""
        found = self._inferred_by_onnx()
        for name, own in describe_all(self.contents, self.contents.types).items():
            other = found.get(name, own)
            shape = other.shape if own.shape is None else own.shape
            if shape and "?" in shape and len(other.shape or ()) == len(shape):
                shape = tuple(
                    b if a == "?" and isinstance(b, str) else a
                    for a, b in zip(shape, other.shape or (), strict=True)
                )
            found[name] = Described(other.dtype or own.dtype, shape)
        return found

    def measure(self, shapes: Shapes) -> Measured:
        if self._measured is None or self._measured[0] != shapes:
            counts: dict[str, int | None] = defaultdict(int)
            traced = self._trace(shapes)
            for node in traced.g.nodes if traced else ():
                before, count = counts[node.origin.name], costs.multiply_adds(node, {})
                counts[node.origin.name] = None if before is None or count is None else before + count
            sizes = {name: costs.sizes(value, {}) for name, value in traced.values.items()} if traced else {}
            self._measured = shapes, Measured(sizes, dict(counts))
        return self._measured[1]

    def kept_bytes(self, shapes: Shapes, trainable: frozenset[str]) -> int | None:
        """What the forward pass must keep for the backward pass."""
        if self._kept is None or self._kept[0] != (shapes, trainable):
            traced = self._trace(shapes, trainable) if trainable else None
            self._kept = (shapes, trainable), _kept_bytes(traced) if traced else None if trainable else 0
        return self._kept[1]

    def _trace(self, shapes: Shapes, learning: frozenset[str] = frozenset()) -> Traced | None:
        try:
            return Traced(self.contents.without_weights, self.contents, learning, shapes=shapes)
        except ModelError:
            return None  # A faulty graph is still shown, and `diagnose` names the fault.

    def _inferred_by_onnx(self) -> dict[str, Described]:
        model = self.contents.without_weights
        try:
            model = onnx.shape_inference.infer_shapes(model)
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError, RuntimeError):
            model = self.contents.without_weights  # What the file declares is still of use.
        found = {}
        for graph in walking.graphs(model.graph):
            for port in map(Port.of, (*graph.value_info, *graph.output, *graph.input)):
                sizes = (size if isinstance(size, int) else _short(size or "?") for size in port.shape or ())
                found[port.name] = Described(
                    _type_name(port.dtype), None if port.shape is None else tuple(sizes)
                )
            found |= {t.name: Described(_type_name(t.data_type), tuple(t.dims)) for t in graph.initializer}
        return found


def describe_all(contents: Contents, values: Mapping[str, Value | Type]) -> dict[str, Described]:
    """Free sizes get the names that the file gives those of its inputs."""
    names = {
        size: _short(name)
        for port in map(Port.of, inputs_of(contents.without_weights.graph))
        if port.name in values
        for size, name in zip(values[port.name].shape or (), port.shape or (), strict=True)
        if isinstance(name, str)
    }

    @cache
    def text(size: Size | None) -> int | str:
        if not isinstance(size, Symbol):
            return "?" if size is None else size
        if size.factors:
            return "·".join(
                map(str, [*[size.coefficient] * (size.coefficient > 1), *map(text, size.factors)])
            )
        known = (
            {text(part) for part in size.broadcast_of} - {"?"}
            if size.broadcast_of
            else {names.get(size, "?")}
        )
        return known.pop() if len(known) == 1 else "?"

    return {
        name: Described(
            _type_name(value.dtype), None if value.shape is None else tuple(map(text, value.shape))
        )
        for name, value in values.items()
    }


def _short(name: str) -> str:
    return "?" if name.startswith("unk__") else name.removesuffix("_size").removesuffix("_length")


@cache
def _type_name(dtype: int) -> str:
    name = TensorProto.DataType.Name(dtype) if dtype in TensorProto.DataType.values() and dtype else ""
    return _SHORT_NAMES.get(name, name.lower())


def _kept_bytes(traced: Traced) -> int | None:
    g = traced.g
    outputs = [traced.scores(name) for name in traced.outputs]
    gradients = pull_back(traced, [(output, g.detach(output)) for output in outputs], strict=False)
    kept = {}
    for node in emitting.needed(g.nodes, gradients.values()):
        for value in node.operands if node.phase == "backward" and node.op not in ("Shape", "Size") else ():
            while value.node and value.node.op in ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze"):
                value = value.node.reads[0]  # These share their input's memory.
            if value.node and value.node.phase == "forward":
                kept[value.name] = value
    counts = [(costs.elements(value, {}), value.dtype) for value in kept.values()]
    if any(count is None for count, _ in counts):
        return None
    return sum((count or 0) * helper.tensor_dtype_to_np_dtype(dtype or 1).itemsize for count, dtype in counts)
