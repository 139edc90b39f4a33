"""Infers the type and shape of a node's outputs. What it states is certain; the rest is left open."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import onnx
from onnx import TypeProto, helper, numpy_helper

from ortlab.autodiff.dims import Size, Symbol, Symbols
from ortlab.autodiff.folding import LIMIT
from ortlab.autodiff.values import BOOL, Body, Node, Value
from ortlab.graph.writing import RUNTIME_ML_OPSET, RUNTIME_OPSET

_ELEMENTWISE = frozenset(
    "Add Sub Mul Div Pow Mod Max Min Sum Mean PRelu Abs Neg Relu Sigmoid Tanh Exp Log Sqrt Erf Sign "
    "Identity Reciprocal".split()
)
_TESTS = frozenset("Equal Less LessOrEqual Greater GreaterOrEqual And Or Not IsNaN".split())


class Type(NamedTuple):
    dtype: int = 0
    shape: tuple[Size | None, ...] | None = None
    container: TypeProto | None = None


class Inference:
    def __init__(self, symbols: Symbols) -> None:
        self.symbols = symbols
        self._answers: dict[Hashable, list[Type]] = {}

    def outputs(self, node: Node, count: int, attributes_key: Hashable) -> list[Type]:
        inputs = node.reads
        if node.op in _ELEMENTWISE or node.op in _TESTS or node.op == "Where":
            typed = inputs[:1] if node.op == "Pow" else inputs[1:] if node.op == "Where" else inputs
            dtype = BOOL if node.op in _TESTS else max((value.dtype for value in typed), default=0)
            return [Type(dtype, self.symbols.broadcast(value.shape for value in inputs))]
        if node.op == "MatMul" and len(inputs) == 2 and min(len(value.shape or ()) for value in inputs) > 1:
            a, b = (value.sizes for value in inputs)  # ONNX gives up on two free batch dimensions.
            return [Type(inputs[0].dtype, (*(self.symbols.broadcast([a[:-2], b[:-2]]) or ()), a[-2], b[-1]))]
        if node.op == "Cast":
            return [Type(node.attributes["to"], inputs[0].shape)]
        if node.op in ("If", "Loop", "Scan"):
            return self._control_flow(node, count)
        if (answer := self._from_computed_shape(node)) is not None:
            return [answer]
        if node.op in ("Slice", "Pad") and (answer := _with_computed_bounds(node)) is not None:
            return [answer]
        key = (node.op, count, attributes_key, *(value and _key(value) for value in node.inputs))
        if key not in self._answers:
            self._answers[key] = self._ask_onnx(node, count)
        return self._answers[key]

    def _from_computed_shape(self, node: Node) -> Type | None:
        """ONNX reads only constant shapes; these operators often get theirs from Shape."""
        slot = {"Reshape": 1, "Expand": 1, "ConstantOfShape": 0, "Resize": 3, "Range": 1}.get(node.op)
        given = node.inputs[slot] if slot is not None and slot < len(node.inputs) else None
        if given is None:
            return None
        x = node.reads[0]
        if node.op == "Range":
            counts = [value.constant is not None and value.constant.item() for value in node.reads[::2]]
            whole = counts[0] is not False and counts == [0, 1] and given.known is not None
            size = given.known.item() if whole and given.known is not None else None
            return Type(x.dtype, (size,)) if isinstance(size, Symbol) else None
        sizes = _entries(given)
        if sizes is None or (
            node.op == "Resize" and node.attributes.keys() & {"axes", "keep_aspect_ratio_policy"}
        ):
            return None
        if node.op == "ConstantOfShape":
            filler = node.attributes.get("value")
            return Type(filler.data_type if filler else onnx.TensorProto.FLOAT, tuple(sizes))
        if node.op == "Expand":
            wanted = tuple(self.symbols.fresh() if size is None else size for size in sizes)
            return Type(x.dtype, self.symbols.broadcast([x.shape, wanted]))
        if node.op == "Reshape" and not node.attributes.get("allowzero"):
            old = x.shape or ()
            sizes = [
                size if size != 0 else old[at] if at < len(old) else None for at, size in enumerate(sizes)
            ]
        if -1 in sizes:
            others = [size for size in sizes if size is not None and size != -1]
            solvable = x.shape is not None and len(others) == len(sizes) - 1
            rest = self.symbols.product(x.sizes, others) if solvable else None
            sizes = [rest if size == -1 else size for size in sizes]
        return Type(x.dtype, tuple(sizes))

    def _control_flow(self, node: Node, count: int) -> list[Type]:
        bodies = [body for body in node.attributes.values() if isinstance(body, Body)]
        if node.op == "If":
            return [common_type(a, b) for a, b in zip(bodies[0].outputs, bodies[1].outputs, strict=True)]
        if node.op == "Loop":
            first, last = (
                node.reads[len(node.reads) - len(node.captures) - len(node.inputs[2:]) :],
                bodies[0].outputs[1:],
            )
            carried = len(node.inputs[2:])
            types = [common_type(a, b) for a, b in zip(first[:carried], last, strict=False)]
            return types + [_stacked(value) for value in last[carried:]]
        carried = len(node.inputs) - node.attributes["num_scan_inputs"]
        types = [Type(value.dtype, value.shape) for value in node.reads[:carried]]
        if any(any(node.attributes.get(key, ())) for key in ("scan_input_axes", "scan_output_axes")):
            return types + [Type(value.dtype, _loose(value, 1)) for value in bodies[0].outputs[carried:]]
        steps = (node.reads[carried].shape or [None])[0]
        stacked = bodies[0].outputs[carried:]
        return types + [Type(v.dtype, None if v.shape is None else (steps, *v.shape)) for v in stacked]

    def _ask_onnx(self, node: Node, count: int) -> list[Type]:
        domain, _, name = node.op.rpartition("::")
        version = RUNTIME_ML_OPSET if domain else RUNTIME_OPSET
        typed = all(value.dtype or value.container for value in node.reads)
        if not typed or node.captures or not onnx.defs.has(name, version, domain):
            return [Type()] * count
        names = [f"o{at}" for at in range(count)]
        inputs = [value.name if value else "" for value in node.inputs]
        try:
            found = onnx.shape_inference.infer_node_outputs(
                onnx.defs.get_schema(name, version, domain),
                helper.make_node(name, inputs, names, domain=domain, **plain(node.attributes)),
                {value.name: type_proto(value, named=True) for value in node.reads},
                {
                    v.name: numpy_helper.from_array(v.constant)
                    for v in node.reads
                    if v.constant is not None and v.constant.size <= LIMIT
                },
            )
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError, TypeError):
            return [Type()] * count  # If the node is faulty, the runtime says so by name.
        types = [self._read(found.get(output)) for output in names]
        forms = node.attributes
        if forms.get("ceil_mode"):  # ONNX and the runtime disagree on the number of windows.
            return [Type(t.dtype, t.shape and (*t.shape[:2], *[None] * len(t.shape[2:]))) for t in types]
        if (
            node.op in ("Conv", "MaxPool", "AveragePool")
            and types[0].shape
            and forms.get("auto_pad", "NOTSET") == "NOTSET"
        ):
            return [each._replace(shape=self._windows(node, types[0].shape)) for each in types]
        if node.op == "Resize" and (x := node.reads[0]).shape and (scales := node.inputs[2:3]) and scales[0]:
            return [Type(x.dtype, _resized(x.shape, scales[0], forms.get("axes")))]
        return types

    def _windows(self, node: Node, found: tuple[Size | None, ...]) -> tuple[Size | None, ...]:
        """So that the two sides of a residual sum provably have one shape."""
        x, sizes, spatial = node.reads[0], list(found), len(found) - 2
        kernel = (node.reads[1].shape or ())[2:] if node.op == "Conv" else node.attributes["kernel_shape"]
        ones = [1] * spatial
        strides, dilations = (node.attributes.get(name) or ones for name in ("strides", "dilations"))
        pads = node.attributes.get("pads") or [0, 0] * spatial
        for at, (size, taps) in enumerate(zip((x.shape or ())[2:], kernel, strict=False)):
            if isinstance(size, Symbol) and isinstance(taps, int):
                change = pads[at] + pads[at + spatial] - (taps - 1) * dilations[at]
                sizes[at + 2] = self.symbols.windows(size, change, strides[at])
        return tuple(sizes)

    def _read(self, kind: TypeProto | None) -> Type:
        if kind is None or not kind.HasField("tensor_type"):
            return Type(container=kind if kind is not None and kind.WhichOneof("value") else None)
        tensor = kind.tensor_type
        sizes = tuple(
            dim.dim_value if dim.HasField("dim_value") else self.symbols.by_name.get(dim.dim_param)
            for dim in tensor.shape.dim
        )
        return Type(tensor.elem_type, sizes if tensor.HasField("shape") else None)


def _with_computed_bounds(node: Node) -> Type | None:
    """ONNX then forgets every size, also along the axes that the node leaves alone."""
    x, axes = node.reads[0], node.inputs[3] if len(node.inputs) > 3 else None
    if not x.shape or axes is None or axes.constant is None:
        return None
    if all(value.constant is not None for value in node.reads[1:]):
        return None
    changed = {axis % x.rank for axis in axes.ints("axes")}
    return Type(x.dtype, tuple(None if axis in changed else size for axis, size in enumerate(x.shape)))


def type_proto(value: Value, named: bool = False) -> TypeProto:
    if value.container is not None or not value.dtype:
        return value.container or TypeProto()
    if value.shape is None:
        return helper.make_tensor_type_proto(value.dtype, None)
    sizes = [size if isinstance(size, int) else size.name if named else None for size in value.shape]
    return helper.make_tensor_type_proto(value.dtype, sizes)


def plain(attributes: dict[str, Any]) -> dict[str, Any]:
    """The attributes that `make_node` can type: it cannot tell what an empty list holds."""
    return {name: value for name, value in attributes.items() if not isinstance(value, list) or value}


def _key(value: Value) -> Hashable:
    constant = value.constant
    contents = constant.tobytes() if constant is not None and constant.size <= LIMIT else None
    return value.dtype, value.shape, contents, value.container and value.container.SerializeToString()


def _entries(vector: Value) -> list[Any] | None:
    if vector.known is not None and vector.known.ndim == 1:
        return list(vector.known.tolist())
    length = vector.shape[0] if vector.shape else None
    return [None] * length if isinstance(length, int) and length <= LIMIT else None


def common_type(a: Value | Type, b: Value) -> Type:
    """What is certain of a value that may be either."""
    if a.shape is None or b.shape is None or len(a.shape) != len(b.shape):
        return Type(a.dtype, None, a.container)
    return Type(a.dtype, tuple(x if x == y else None for x, y in zip(a.shape, b.shape, strict=True)))


def _stacked(value: Value) -> Type:
    """A Loop's output for each trip. The runtime loses the sizes if there is no trip, but not the rank."""
    return Type(value.dtype, None if value.shape is None else (None, *value.shape))


def _loose(value: Value, extra: int) -> tuple[None, ...] | None:
    return None if value.shape is None else (None,) * (len(value.shape) + extra)


def _resized(shape: Sequence[Size], scales: Value, axes: list[int] | None) -> tuple[Size | None, ...]:
    """Only whole factors are certain: the runtime rounds the others in float32."""
    sizes: list[Size | None] = list(shape)
    for at, axis in enumerate(axes or range(len(shape))):
        scale = 0.5 if scales.constant is None else float(scales.constant[at])
        size = shape[axis]
        whole = isinstance(size, int) and scale.is_integer()
        sizes[axis] = size if scale == 1 else int(size * scale) if whole and isinstance(size, int) else None
    return tuple(sizes)
