"""What can be told of a model's graph without its weights. Each part is worked out once, on first use."""

from collections import defaultdict
from collections.abc import Mapping
from functools import cache, cached_property
from typing import NamedTuple

import onnx
from onnx import TensorProto, helper

from ortlab.analysis.outline import Outline
from ortlab.analysis.quantization import Quantization
from ortlab.autodiff import costs, quantized_ops
from ortlab.autodiff.dims import Size, Symbol
from ortlab.autodiff.rehearsal import rehearse
from ortlab.autodiff.shapes import Type
from ortlab.autodiff.values import INT, Value
from ortlab.base import gc_pause
from ortlab.base.errors import Error, ModelError
from ortlab.graph import walking
from ortlab.graph.signature import Array, Port, inputs_of
from ortlab.model.contents import Contents
from ortlab.model.quantized import quantized_tensors
from ortlab.model.tensor import Tensor
from ortlab.model.traced import Traced
from ortlab.runtime.executable import Executable

Shapes = Mapping[str, tuple[int, ...]]
Feeds = Mapping[str, Array]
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
    """For inputs of given shapes: each value's shape, and each node's multiply-adds, or None if unknown.

    `failure` says why the example did not run, if sizes stay unknown for that reason.
    """

    shapes: dict[str, list[int] | None]
    multiply_adds: dict[str, int | None]
    failure: str


class GraphInfo:
    def __init__(self, contents: Contents) -> None:
        self.contents = contents
        self._measured: tuple[Shapes, Measured] | None = None
        self._kept: tuple[object, int | None] | None = None

    @cached_property
    def outline(self) -> Outline:
        return self.make_outline(shape_nodes=False)

    @cached_property
    def weights(self) -> list[Tensor]:
        """Those that are stored as integers too."""
        floats = [each for each in self.contents.tensors if not each.embedded and each.kind != "buffer"]
        return [*floats, *quantized_tensors(self.contents)]

    @gc_pause.paused()
    def make_outline(self, shape_nodes: bool) -> Outline:
        weights = {name: each.name for each in self.weights for name in (each.initializer, *each.copies)}
        skeleton, uses = self.contents.without_weights, self.contents.uses
        integers = any(node.op.endswith("Integer") for node in uses.nodes)
        rescaling = Quantization(skeleton, uses).rescaling() if integers else ()
        return Outline.of(skeleton, weights, shape_nodes, rescaling)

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

    def measure(self, shapes: Shapes, feeds: Feeds | None = None) -> Measured:
        """Sizes that depend on the data are those of a run on `feeds`."""
        if feeds is None and self._measured is not None and self._measured[0] == shapes:
            return self._measured[1]
        counts: dict[str, int | None] = defaultdict(int)
        traced, failure = self._trace(shapes, feeds)
        for node in traced.g.nodes if traced else ():
            if node.op.rpartition("::")[2] in quantized_ops.ALL and not node.refusal:
                continue  # Its float form stands beside it, and is counted.
            before, count = counts[node.origin.name], costs.multiply_adds(node, {})
            counts[node.origin.name] = None if before is None or count is None else before + count
        sizes = {name: costs.sizes(value, {}) for name, value in traced.values.items()} if traced else {}
        measured = Measured(sizes, dict(counts), failure)
        if feeds is None:
            self._measured = shapes, measured
        return measured

    def proved_shape(self, name: str, shapes: Shapes) -> list[int] | None:
        """A value's shape for inputs of given shapes, as far as the diagnosis has proved it."""
        types = self.contents.types
        given = {
            symbol: size
            for port in shapes.keys() & types.keys()
            for symbol, size in zip(types[port].shape or (), shapes[port], strict=False)
            if isinstance(symbol, Symbol)
        }
        return costs.sizes(types[name], given) if name in types else None

    def kept_bytes(self, shapes: Shapes, trainable: frozenset[str], feeds: Feeds | None = None) -> int | None:
        """What the forward pass must keep for the backward pass."""
        if feeds is None and self._kept is not None and self._kept[0] == (shapes, trainable):
            return self._kept[1]
        traced = self._trace(shapes, feeds, trainable)[0] if trainable else None
        count = _kept_bytes(traced) if traced else None if trainable else 0
        if feeds is None:
            self._kept = (shapes, trainable), count
        return count

    def _trace(
        self, shapes: Shapes, feeds: Feeds | None, learning: frozenset[str] = frozenset()
    ) -> tuple[Traced | None, str]:
        contents = self.contents
        try:
            traced = Traced(contents.without_weights, contents, learning, shapes=shapes)
        except ModelError as error:
            return None, str(error)  # A faulty graph is still shown.
        if feeds is None or not _open_values(traced):
            return traced, ""
        if contents.unread:
            traced = Traced(contents.without_floats, contents, learning, shapes=shapes)
        try:
            _fix_sizes(traced, contents, feeds)
        except Error as error:
            return traced, str(error)
        return traced, ""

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
            number = [size.coefficient] if size.coefficient > 1 else []
            return "·".join(map(str, [*number, *map(text, size.factors)]))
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


def _open_values(traced: Traced) -> list[Value]:
    """The tensors whose size does not follow from the shapes of the inputs."""
    made = (value for node in traced.g.nodes for value in node.outputs)
    return [value for value in made if value.dtype and costs.sizes(value, {}) is None]


def _fix_sizes(traced: Traced, contents: Contents, feeds: Feeds) -> None:
    values = _open_values(traced)
    asked = {
        f"ortlab~size{at}": traced.g.emit("Shape", [value], {"start": 0}, types=[Type(INT, (None,))])[0]
        for at, value in enumerate(values)
    }
    results = Executable(traced.to_model(asked), contents.fed()).run(dict(feeds))
    for value, name in zip(values, asked, strict=True):
        value.shape = tuple(results[name].tolist())


def _kept_bytes(traced: Traced) -> int | None:
    outputs = [traced.scores(name) for name in traced.outputs]
    read = [value for work in rehearse(traced.g, traced.g.nodes, outputs).values() for value in work.kept]
    kept = {}
    for value in (*read, *(output for output in outputs if output.active)):  # The loss reads the outputs.
        while value.node and value.node.op in ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze"):
            value = value.node.reads[0]  # These share their input's memory.
        if value.node:
            kept[value.name] = value
    counts = [(costs.elements(value, {}), value.dtype) for value in kept.values()]
    if any(count is None for count, _ in counts):
        return None
    return sum((count or 0) * helper.tensor_dtype_to_np_dtype(dtype or 1).itemsize for count, dtype in counts)
