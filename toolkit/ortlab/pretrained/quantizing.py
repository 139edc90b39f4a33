"""Makes a model's int8 twin."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from ortlab.base.errors import DataError, ModelError
from ortlab.finetuning import surgery
from ortlab.graph import editing, reading, walking, writing
from ortlab.graph.signature import FLOATS, Array, inputs_of
from ortlab.inference import input_batches
from ortlab.inference.forward import Forward
from ortlab.model import quantized
from ortlab.model.contents import Contents
from ortlab.model.state import ModelState
from ortlab.model.traced import Traced
from ortlab.pretrained import saving
from ortlab.runtime import quantizer

_PER_CHANNEL_OPSET = 13
_CALIBRATION_SAMPLES, _BATCH = 256, 8
_LAYERS = ("MatMul", "Gemm", "Conv")
# Between convolutions these run on integers too. Elsewhere they would round masks and residual streams.
_BETWEEN_CONVOLUTIONS = ("Relu", "Clip", "Add", "Concat", "MaxPool", "AveragePool", "GlobalAveragePool")
_SMALLEST_TABLE = 2**14  # Elements. Rounding a small table, such as one of token types, saves nothing.
# Columns. The training wheel's quantizer takes time by their square: minutes for a vocabulary.
_WIDEST = 8192


def quantize(model: ModelState, data: Any) -> Contents:
    batches = None
    if data is not None:
        batches = input_batches.some(Forward(model, None), data, _BATCH, _CALIBRATION_SAMPLES)
        if (first := next(batches, None)) is None:
            raise DataError("The data is empty: it has no samples.")
        batches = itertools.chain([first], batches)
    with model.lock:
        if quantized.quantized_tensors(model.contents):
            raise ModelError(
                "This model is quantized already. For its float form, load it with dequantize=True."
            )
        skeleton, tensors = surgery.for_saving(model)
        skeleton = saving.with_free_batch(model, skeleton, tensors)
        if sum(array.nbytes for array in tensors.values()) > writing.EXTERNAL_ABOVE:
            raise ModelError(
                "quantize takes models of up to 2 GB. Save this one, and use onnxruntime's tools."
            )
        whole = _in_float32(skeleton, tensors)
    graph = quantizer.folded(whole)
    del whole
    for at, node in enumerate(graph.graph.node):  # The quantizer knows nodes by their names.
        node.name = node.name or f"{node.op_type}_{at}"
    sizes = {
        tensor.name: tuple(tensor.dims) for tensor in graph.graph.initializer if tensor.data_type in FLOATS
    }
    layers = [node for node in graph.graph.node if node.op_type in _LAYERS and node.input[1] in sizes]
    tables = [node for node in graph.graph.node if _is_table(node, sizes)]
    recurrent = [node for node in graph.graph.node if node.op_type == "LSTM" and batches is None]
    if not layers and not tables and not recurrent:
        raise ModelError(
            "There is nothing to quantize: the model has no matrices, convolutions or embeddings."
        )
    wide = {node.name for node in layers if node.op_type == "MatMul" and _is_wide(sizes[node.input[1]])}
    layers = [node for node in layers if node.name not in wide]
    if batches is None:
        chosen = [node for node in (*layers, *tables, *recurrent) if node.op_type != "Conv"]
        graph = _quantized(graph, chosen, None)
        _store_filters_as_integers(graph)
    else:
        # Tables first: after calibration that pass fails, or leaves a form that aborts ONNX Runtime 1.19.
        chosen = [*layers, *_between_convolutions(graph, layers)]
        graph = _quantized(graph, tables, None)
        for node in graph.graph.node:  # The next pass may want the same name for a node of its own.
            node.name += "_rows" if node.op_type == "DequantizeLinear" else ""
        graph = _quantized(graph, chosen, batches)
    _multiply_as_integers(graph, wide)
    editing.replace(graph.metadata_props, skeleton.metadata_props)
    editing.replace(graph.graph.input, _declared(graph.graph.input, inputs_of(skeleton.graph)))
    editing.replace(graph.graph.output, _declared(graph.graph.output, skeleton.graph.output))
    del graph.graph.value_info[:]
    return Contents.of(reading.read(graph))


def _in_float32(skeleton: ModelProto, tensors: dict[str, Array]) -> ModelProto:
    """One whole graph in a form that the quantizer reads: the user's own, or else the same restated."""
    if writing.runs_as_it_is(skeleton) and walking.opsets(skeleton).get("", 0) >= _PER_CHANNEL_OPSET:
        whole = writing.filled(skeleton, tensors)
        editing.replace(whole.graph.input, inputs_of(whole.graph))
        whole.ir_version = writing.RUNTIME_IR
        return whole
    contents = Contents.of_top_graph(reading.Opened(skeleton, {**tensors}, {}))
    traced = Traced(skeleton, contents)
    whole, weights = traced.to_model(traced.outputs), contents.fed()
    whole.graph.initializer.extend(
        numpy_helper.from_array(weights[port.name], port.name)
        for port in whole.graph.input
        if port.name in weights
    )
    editing.replace(whole.graph.input, inputs_of(whole.graph))
    return whole


def _declared(ports: Iterable[ValueInfoProto], own: Iterable[ValueInfoProto]) -> list[ValueInfoProto]:
    """The ports with the shapes that the user's graph gives them, and with their types as they now are."""
    shapes = {
        port.name: port.type.tensor_type.shape for port in own if port.type.tensor_type.HasField("shape")
    }
    for port in (ports := list(ports)):
        if port.name in shapes:
            port.type.tensor_type.shape.CopyFrom(shapes[port.name])
    return ports


def _is_table(node: NodeProto, sizes: Mapping[str, tuple[int, ...]]) -> bool:
    shape = sizes.get(node.input[0], ()) if node.op_type == "Gather" else ()
    return len(shape) == 2 and shape[0] * shape[1] >= _SMALLEST_TABLE


def _is_wide(shape: tuple[int, ...]) -> bool:
    return len(shape) == 2 and shape[1] > _WIDEST


def _between_convolutions(graph: ModelProto, layers: list[NodeProto]) -> list[NodeProto]:
    rounded, found = {node.output[0] for node in layers if node.op_type == "Conv"}, []
    for node in graph.graph.node:
        data = node.input[:1] if node.op_type == "Clip" else node.input
        if node.op_type in _BETWEEN_CONVOLUTIONS and rounded.issuperset(data):
            rounded.add(node.output[0])
            found.append(node)
    return found


def _quantized(
    graph: ModelProto, nodes: list[NodeProto], batches: Iterable[Mapping[str, Array]] | None
) -> ModelProto:
    return quantizer.quantized(graph, [node.name for node in nodes], batches) if nodes else graph


def _store_filters_as_integers(graph: ModelProto) -> None:
    """Convolutions go on computing in float. The runtime's dynamic form of them has one scale for all
    channels, which changes many of a ResNet's answers."""
    filters = {node.input[1] for node in graph.graph.node if node.op_type == "Conv"}
    kept, nodes = [], []
    for tensor in graph.graph.initializer:
        if tensor.name not in filters:
            kept.append(tensor)
            continue
        codes, scale = _rounded_rows(numpy_helper.to_array(tensor), 127)
        parts = {f"{tensor.name}_quantized": codes, f"{tensor.name}_scale": scale}
        kept += [numpy_helper.from_array(array, name) for name, array in parts.items()]
        nodes.append(
            helper.make_node("DequantizeLinear", [*parts], [tensor.name], f"{tensor.name}_decode", axis=0)
        )
    editing.replace(graph.graph.initializer, kept)
    editing.replace(graph.graph.node, [*nodes, *graph.graph.node])


def _multiply_as_integers(model: ModelProto, products: set[str]) -> None:
    """Gives the MatMul nodes of these names the form that the runtime's dynamic quantizer would."""
    if not products:
        return
    graph, editor = model.graph, editing.Editor(model)
    stored, nodes = {tensor.name: tensor for tensor in graph.initializer}, []
    for node in graph.node:
        if node.name not in products:
            nodes.append(node)
            continue
        (x, weight), (y,) = node.input, node.output
        rows, scale = _rounded_rows(numpy_helper.to_array(stored[weight]).T, 63)
        parts = {"quantized": rows.T, "scale": scale, "zero_point": np.zeros(len(scale), np.int8)}
        codes, scales, zeros = names = [editor.unused(f"{weight}_{part}") for part in parts]
        graph.initializer.extend(map(numpy_helper.from_array, parts.values(), names))
        own = [editor.unused(f"{y}_input_{part}") for part in parts]
        sums, floats, both = (editor.unused(f"{y}_{part}") for part in ("sums", "floats", "scales"))
        nodes += [
            helper.make_node("DynamicQuantizeLinear", [x], own, f"{node.name}_QuantizeLinear"),
            helper.make_node("MatMulInteger", [own[0], codes, own[2], zeros], [sums], f"{node.name}_quant"),
            helper.make_node("Cast", [sums], [floats], f"{node.name}_quant_cast", to=TensorProto.FLOAT),
            helper.make_node("Mul", [own[1], scales], [both], f"{node.name}_quant_scales_mul"),
            helper.make_node("Mul", [floats, both], [y], f"{node.name}_quant_output_scale_mul"),
        ]
    editing.replace(graph.node, nodes)
    editing.remove(graph, stored.keys() - editing.needed_for(graph, [port.name for port in graph.output]))


def _rounded_rows(weight: Array, largest_code: int) -> tuple[Array, Array]:
    """The codes, and a scale for each entry of the first axis."""
    largest = np.abs(weight).reshape(len(weight), -1).max(1)
    scale = np.maximum(largest / largest_code, np.finfo(np.float32).tiny)
    return np.round(weight.T / scale).T.astype(np.int8), scale
